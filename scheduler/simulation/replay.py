"""One trace under one policy. This stands in for the daemon's clock and for the nodes."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import inf
from typing import NamedTuple

from skerry.jobspec import idset
from skerry.scheduler.core.core import Core
from skerry.scheduler.model import events
from skerry.scheduler.model.allocation import Grant
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.job import Job, plain_job
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.simulation.trace import Skipped, TracedJob, TraceError, explain_first

_MOST_WITH_GRANTS = 2000  # jobs; more are too small to draw, and their grants fill the memory


class Run(NamedTuple):
    """When and where one job ran."""

    job: TracedJob
    start: float
    cores: int
    gpus: float  # a slice or a share counts as its fraction of a GPU
    grants: tuple[Grant, ...]  # empty in a long trace

    @property
    def wait(self) -> float:
        return self.start - self.job.submit

    @property
    def end(self) -> float:
        return self.start + self.job.run_time


class Schedule(NamedTuple):
    """What became of a trace under one policy."""

    queue_policy: str
    match_policy: str
    runs: Sequence[Run]  # in order of submission; never empty
    skipped: Sequence[Skipped]


def replay(
    jobs: Sequence[TracedJob], scheduler: BackfillScheduler, on_done: Callable[[int], None]
) -> Schedule:
    """Run the jobs through an unused scheduler. `on_done` is told how many more are done."""
    core, runs = Core(scheduler), {}
    explainer = core.table.top.explainer
    why_never = cache(explainer.why_never)
    accepted, skipped = [], []
    for job in jobs:
        if reason := why_never(job.request):
            skipped.append(Skipped(job.id, "can never fit", reason["message"]))
        else:
            accepted.append(job)
    on_done(len(skipped))

    scheduler.keeps_estimates = False  # Nobody asks when a job will start.
    for started in _starts(accepted, core):
        assert started.allocation and started.t_run is not None, "a started job has both"
        grants = started.allocation.grants
        cores = sum(grant.cores.bit_count() for grant in grants)
        gpus = _gpus_in(grants, scheduler.resources.cluster)
        kept = grants if len(accepted) <= _MOST_WITH_GRANTS else ()
        runs[started.id] = Run(accepted[started.id], started.t_run, cores, gpus, kept)
        on_done(1)
    for left in core.active.values():
        why = explainer.why_waiting(left, left.t_submit)["message"]
        skipped.append(Skipped(accepted[left.id].id, "never starts", why))
    if not runs:
        raise TraceError(f"no job can run on this cluster{explain_first(skipped)}")
    in_order = [runs[id] for id in sorted(runs)]
    return Schedule(scheduler.view.policy, scheduler.resources.matcher.policy, in_order, skipped)


def _starts(jobs: Sequence[TracedJob], core: Core) -> Iterator[Job]:
    """Yield each job as it starts, with its position as its id. Ends come before arrivals."""
    arrivals = deque(enumerate(jobs))
    ends: list[tuple[float, int]] = []
    while arrivals or ends:
        now = min(arrivals[0][1].submit if arrivals else inf, ends[0][0] if ends else inf)
        while ends and ends[0][0] == now:
            for part in events.open_parts(core.active[heapq.heappop(ends)[1]]):
                core.handle(events.PartEnded(part, now, 0))
        while arrivals and arrivals[0][1].submit == now:
            id, job = arrivals.popleft()
            new = plain_job(id, job.request, job.limit or 0, now, job.urgency)
            core.handle(events.JobsSubmitted([new]))
        while core.next_tick() == 0:
            core.handle(events.ClockTicked(now))
            for started in core.outbox.starting():
                core.handle(events.PartStarted(events.open_parts(started)[0], now))
                heapq.heappush(ends, (now + jobs[started.id].run_time, started.id))
                yield started
            core.outbox.clear()


def _gpus_in(grants: Sequence[Grant], cluster: Cluster) -> float:
    return sum(
        sum(gpu_fractions(grant, cluster.nodes[grant.rank].inventory).values())
        for grant in grants
        if grant.gpus or grant.slices or grant.gpu_shares
    )


def gpu_fractions(grant: Grant, inventory: Inventory) -> dict[int, float]:
    """Return how much of each GPU, by id, the grant holds. Slices and shares go by memory."""
    fractions = dict.fromkeys(idset.mask_ids(grant.gpus), 1.0)
    shares, slices = dict(grant.gpu_shares), grant.slices
    for gpu in inventory.gpus:
        if gpu.id in shares and gpu.memory:
            fractions[gpu.id] = min(shares[gpu.id] / gpu.memory, 1)
        sizes = [piece.memory or 1 for piece in gpu.slices]
        if held := sum(size for number, size in enumerate(sizes) if slices >> number & 1):
            fractions[gpu.id] = held / sum(sizes)
        slices >>= len(sizes)
    return fractions
