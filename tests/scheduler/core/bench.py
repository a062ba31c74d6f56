"""The core on a clock of its own, with its books checked after every event."""

from collections import Counter
from itertools import count
from math import inf

from pytest import approx

from skerry.jobspec import jobid
from skerry.scheduler.core.core import Core
from skerry.scheduler.core.fit import DryRun
from skerry.scheduler.core.waiting import why_waiting
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.commands import Record, Start, Stop
from skerry.scheduler.model.events import (
    ClockTicked,
    JobCanceled,
    JobChanged,
    JobsSubmitted,
    LimitChanged,
    NodeLost,
    NodeWentDown,
    PartEnded,
    PartFailed,
    PartStarted,
    open_parts,
)
from skerry.scheduler.model.job import PLAIN_ATTRIBUTES, Dependency, JobAttributes, plain_job
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.queue.dependencies import outcome_of
from skerry.scheduler.queue.rules import read_rules
from tests.scheduler.match.build import cluster, request


def reserved_ids(view, reservation):
    """The allocation of one of a queue's reservations, which may be a draft."""
    return view._known().calendar.allocation_of(reservation)


class Bench:
    def __init__(self, nodes, queue="easy", match="pack", rules=None, **options):
        gpus = {key: options.pop(key) for key in ("mig_as_gpu", "mps") if key in options}
        nodes = nodes if isinstance(nodes, Cluster) else cluster(nodes)
        rules = read_rules(rules) if rules else None
        self._new_core = lambda: Core(
            BackfillScheduler(Resources(nodes, match, **gpus), queue, rules), **options
        )
        self.replace_core()
        self.now = 0.0
        self.stopping = []  # parts that were told to stop, and have not ended
        self._ids = count(1000)
        self._runs_for = {}
        self.outcomes = {}  # as the store would have them

    def replace_core(self):
        """Go on with a core that knows nothing."""
        self.core = self._new_core()
        self.scheduler, self.table = self.core.scheduler, self.core.table
        self.resources, self.explainer = self.scheduler.resources, self.table.top.explainer

    def job(self, wanted, duration=0, *, runs_for=None, urgency=16, after=(), **options):
        """`options` are its request's and its terms; `after` has (scheme, job or time)."""
        terms = PLAIN_ATTRIBUTES._replace(
            **{key: options.pop(key) for key in JobAttributes._fields if key in options}
        )
        name = options.pop("name", "")
        wanted = request(wanted, **options) if isinstance(wanted, str) else wanted
        job = plain_job(next(self._ids), wanted, duration, self.now, urgency, attributes=terms)
        job.name = name
        job.dependencies = [Dependency(scheme, getattr(on, "id", on)) for scheme, on in after]
        self._runs_for[job] = runs_for or duration or inf
        return job

    def submit(self, *args, **options):
        return self.submit_all(self.job(*args, **options))[0]

    def submit_all(self, *jobs, **ties):
        """`ties` are `together` or `max_running`."""
        for job in jobs if ties else ():
            job.attributes = job.attributes._replace(submission_id=jobs[0].id, **ties)
        self.tell(JobsSubmitted(jobs, self.outcomes))
        return jobs

    def change(self, job, **changes):
        self.tell(JobChanged(job.id, self.now, 0, **changes))

    def retime(self, job, duration):
        self.tell(LimitChanged(job.id, self.now, duration))

    def fail(self, job, kind):
        self.tell(PartFailed(open_parts(job)[0], self.now, kind, "it was made to fail"))
        self.finish(job, status=15)

    def let_stop(self):
        while self.stopping:
            self.tell(PartEnded(self.stopping.pop(), self.now, 15))

    def advance(self, moment):
        """Ends no job."""
        while (due := self.core.next_tick()) is not None and due <= moment:
            self.now = max(due, self.now)
            self.tell()
        self.now = moment

    def cancel(self, job):
        self.tell(JobCanceled(job.id, self.now, 0, "root"))

    def finish(self, *jobs, status=0):
        self.tell(*(PartEnded(part, self.now, status) for job in jobs for part in open_parts(job)))

    def handle(self, *events):
        """Return the commands of these events, with no pass made and no part started."""
        for event in events:
            self.core.handle(event)
        commands = self.core.outbox.commands()
        self.core.outbox.clear()
        return commands

    def tell(self, *events):
        commands = self.handle(*events, ClockTicked(self.now))
        while self.core.next_tick() == 0:
            commands += self.handle(ClockTicked(self.now))
        started = [command.job for command in commands if isinstance(command, Start)]
        for command in commands:
            if isinstance(command, Stop):
                self.stopping.append(command.part)
            elif isinstance(command, Record) and command.job.t_inactive is not None:
                self.outcomes[command.job.id] = outcome_of(command.job)
        if started:
            commands += self.tell(*(PartStarted(open_parts(job)[0], self.now) for job in started))
        for instance in self.table.top, *self.table.nested.values():
            self._check_books(instance.scheduler.resources)
        for owner, instance in self.table.nested.items():
            end = approx(self.table.end_of(owner))
            assert all(job.deadline == end for job in instance.running() if job.state == "RUN")
        return commands

    def run_until(self, moment):
        while (end := min(map(self._end_of, self.running), default=inf)) <= moment and end < inf:
            self.now = end
            self.finish(*(job for job in self.running if self._end_of(job) == end))
        if moment < inf:
            self.now = moment

    @property
    def running(self):
        realms = self.table.top, *self.table.nested.values()
        return [self.core.active[job] for each in realms for job in each.scheduler.resources.held]

    @property
    def waiting(self):
        return [job for job in self.core.active.values() if job.allocation is None]

    def why(self, job):
        return why_waiting(job, self.table, self.now)

    def fit(self, jobs, now=None):
        dry_run = DryRun(self.table, JobsSubmitted(jobs, self.outcomes), now or self.now)
        return list(filter(None, dry_run.steps()))

    def why_never(self, text, **options):
        return self.explainer.why_never(request(text, **options))

    def _end_of(self, job):
        return job.t_run + self._runs_for[job]

    def _check_books(self, resources):
        held, running = Counter(), map(self.core.active.get, resources.held)
        for grant in (grant for job in running for grant in job.allocation.grants):
            for kind in "cores", "gpus", "slices":
                mask, free = (
                    getattr(grant, kind),
                    getattr(resources.state.free(grant.rank), kind),
                )
                assert not mask & (held[grant.rank, kind] | free), f"{kind} are booked twice"
                held[grant.rank, kind] |= mask
        for node in resources.cluster.nodes[:16]:
            free, (out, _) = (
                resources.state.free(node.rank),
                resources.state.withdrawn(node.rank),
            )
            if node.rank not in resources.drained:
                cores = free.cores | held[node.rank, "cores"] | out
                assert cores.bit_count() == len(node.inventory.cores), "cores have leaked"


def name(job):
    return jobid.encode(job.id)


def lose(bench, rank):
    bench.tell(NodeWentDown(rank, "silent"), NodeLost(rank, bench.now, f"node{rank} was lost"))


def granted(bench, job):
    (grant,) = bench.table.top_allocation(job).grants
    return grant
