"""The core on a clock of its own, with its books checked after every event."""

from collections import Counter
from itertools import count
from math import inf

from skerry.jobspec import jobid
from skerry.scheduler.core import Core, open_parts
from skerry.scheduler.graph.cluster import Cluster
from skerry.scheduler.job import Job
from skerry.scheduler.messages import ClockTicked, JobCanceled, JobsSubmitted, Start, Stop
from skerry.scheduler.node.interface import PartEnded, PartStarted
from skerry.scheduler.queue.planner import Planner
from skerry.scheduler.resources import Resources
from skerry.scheduler.why.explainer import Explainer
from tests.match.build import cluster, request


class Bench:
    def __init__(self, nodes, queue="easy", match="pack"):
        self.resources = Resources(nodes if isinstance(nodes, Cluster) else cluster(nodes), match)
        self.planner = Planner(self.resources, queue)
        self.core = Core(self.planner)
        self.explainer = Explainer(self.planner)
        self.now = 0.0
        self.stopping = []  # parts that were told to stop, and have not ended
        self._ids = count(1000)
        self._runs_for = {}

    def job(self, wanted, duration=0, *, runs_for=None, urgency=16, **options):
        wanted = request(wanted, **options) if isinstance(wanted, str) else wanted
        job = Job(next(self._ids), wanted, duration, self.now, urgency)
        self._runs_for[job] = runs_for or duration or inf
        return job

    def submit(self, *args, **options):
        job = self.job(*args, **options)
        self.tell(JobsSubmitted([job]))
        return job

    def cancel(self, job):
        self.tell(JobCanceled(job.id, self.now, 0, "root"))

    def finish(self, *jobs, status=0):
        self.tell(*(PartEnded(part, self.now, status) for job in jobs for part in open_parts(job)))

    def tell(self, *events):
        commands = [command for event in events for command in self.core.handle(event)]
        commands += self.core.handle(ClockTicked(self.now))
        while self.core.next_tick() == 0:
            commands += self.core.handle(ClockTicked(self.now))
        for command in commands:
            if isinstance(command, Start):
                self.core.handle(PartStarted(open_parts(command.job)[0], self.now))
            elif isinstance(command, Stop):
                self.stopping.append(command.part)
        self._check_books()
        return commands

    def run_until(self, moment):
        while (end := min(map(self._end_of, self.running), default=inf)) <= moment and end < inf:
            self.now = end
            self.finish(*(job for job in self.running if self._end_of(job) == end))
        if moment < inf:
            self.now = moment

    @property
    def running(self):
        return [self.core.active[job] for job in self.resources.held]

    @property
    def waiting(self):
        return [job for job in self.core.active.values() if job.allocation is None]

    def why(self, job):
        return self.explainer.why_waiting(job, self.now)

    def why_never(self, text, **options):
        return self.explainer.why_never(request(text, **options))

    def _end_of(self, job):
        return job.t_run + self._runs_for[job]

    def _check_books(self):
        held = Counter()
        for grant in (grant for job in self.running for grant in job.allocation.grants):
            for kind in "cores", "gpus", "slices":
                mask, free = (
                    getattr(grant, kind),
                    getattr(self.resources.state.free(grant.rank), kind),
                )
                assert not mask & (held[grant.rank, kind] | free), f"{kind} are booked twice"
                held[grant.rank, kind] |= mask
        for node in self.resources.cluster.nodes[:16]:
            free, (out, _) = (
                self.resources.state.free(node.rank),
                self.resources.state.withdrawn(node.rank),
            )
            if node.rank not in self.resources.drained:
                cores = free.cores | held[node.rank, "cores"] | out
                assert cores.bit_count() == len(node.inventory.cores), "cores have leaked"


def name(job):
    return jobid.encode(job.id)
