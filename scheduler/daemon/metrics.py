"""The numbers behind the metrics: running counts, and counts of jobs and hardware by state.

The first are on the path of every job, so they are plain numbers: no lock, and no lookup by label.
The second are cheap enough to take every few seconds at any size.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import or_, sub
from typing import NamedTuple
from weakref import WeakKeyDictionary

from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.job import HOLD_URGENCY, Job, JobSnapshot, JobState, Result

_WORK_SECONDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 10.0)
_WAIT_SECONDS = (0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 14400.0, 86400.0, 604800.0)


class Histogram:
    """Counts of values by bucket, and their sum."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # up to each bound, and then beyond the last
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Counters:
    """What the daemon has counted and timed since it started."""

    def __init__(self) -> None:
        self.submitted = 0
        self.started = 0
        self.requeued = 0
        self.ended: dict[Result | None, int] = dict.fromkeys(Result, 0)
        self.failed_commits = 0
        self.waits = Histogram(_WAIT_SECONDS)
        self.passes = Histogram(_WORK_SECONDS)
        self.commits = Histogram(_WORK_SECONDS)

    def count_start(self, job: JobSnapshot) -> None:
        self.started += 1
        if job.attempt == 1 and job.t_run is not None:
            self.waits.add(job.t_run - job.t_submit)


JOB_STATES = ("depend", "held", "sched", "run", "cleanup")

_SLICE_SECONDS, _JOBS_A_BATCH = 0.002, 2500
_NOT_IN_LINE = {state: state.lower() for state in JobState} | {JobState.SCHED: "held"}


class Amounts(NamedTuple):
    """So much hardware."""

    cores: int = 0
    gpus: int = 0  # whole ones: a GPU in MIG mode counts through its slices
    slices: int = 0


class _Hardware(NamedTuple):
    nodes: int
    usable: Amounts
    excluded: Amounts


_hardware: WeakKeyDictionary[Cluster, _Hardware] = WeakKeyDictionary()


async def count_jobs(
    active: Mapping[int, Job], queues: Collection[str]
) -> tuple[Counter[tuple[str, str]], float | None]:
    """Count jobs by state and queue, and say when the first in the state "sched" was submitted.

    Any queue but those given is "", since users may name any.
    """
    # Oldest first. Ids lie closer together in memory than jobs, and so are copied much sooner.
    all_ids, first = list(active), None
    counts: Counter[tuple[str, str]] = Counter()
    sched = JobState.SCHED
    async for ids in TimeSlice(_SLICE_SECONDS).batches(all_ids, _JOBS_A_BATCH):
        some = list(filter(None, map(active.get, ids)))
        # Nearly all of a long queue is in line, and is counted without a call for each job.
        in_line = [job for job in some if job.state is sched and job.urgency != HOLD_URGENCY]
        if in_line and first is None:
            first = in_line[0].t_submit
        found = Counter([job.attributes.queue for job in in_line])
        rows = [("sched", queue, count) for queue, count in found.items()]
        if len(in_line) < len(some):
            others = [j for j in some if j.state is not sched or j.urgency == HOLD_URGENCY]
            rest = Counter([(job.state, job.attributes.queue) for job in others])
            rows += [(_NOT_IN_LINE[state], queue, count) for (state, queue), count in rest.items()]
        for state, queue, count in rows:
            counts[state, queue if queue and queue in queues else ""] += count
    return counts, first


def count_nodes(resources: ReadOnlyResources) -> dict[str, int]:
    nodes = resources.cluster.nodes
    down = sum(not nodes[rank].is_vacant for rank in resources.down)
    drained = sum(not nodes[rank].is_vacant for rank in resources.drained.keys() - resources.down)
    total = _hardware_of(resources.cluster).nodes
    return {"up": total - drained - down, "drained": drained, "down": down}


def count_hardware(resources: ReadOnlyResources) -> dict[str, Amounts]:
    """Count cores, GPUs and slices by state. What a job holds is allocated, even if it is down."""
    hardware, totals = _hardware_of(resources.cluster), resources.state.totals()
    free = Amounts(totals.cores, totals.gpus, totals.slices)
    troubled = {*resources.down, *resources.drained, *resources.state.outages.devices}
    unavailable = _sum(_out_of_service(resources, rank) for rank in troubled)
    rest = zip(hardware.usable, free, unavailable, strict=True)
    return {
        "free": free,
        "allocated": Amounts(*(usable - idle - out for usable, idle, out in rest)),
        "unavailable": unavailable,
        "excluded": hardware.excluded,
    }


def count_gpu_outages(resources: ReadOnlyResources) -> dict[str, int]:
    outages = (resources.gpu_outages(rank) for rank in resources.state.outages.devices)
    found = Counter(outage.state for each in outages for outage in each.values())
    return {"drained": found["drained"], "busy": found["busy"]}


def _out_of_service(resources: ReadOnlyResources, rank: int) -> Amounts:
    """Return what is neither held nor free on that node."""
    state = resources.state
    if rank not in state.outages.devices:
        return _bits(*state.index.free[rank].offered())
    free = state.index.free[rank].offered() if state.is_available(rank) else (0, 0, 0)
    in_service = _bits(*map(or_, free, resources.masks_held(rank)))
    return Amounts(*map(sub, usable_in(resources.cluster.nodes[rank].inventory), in_service))


def _bits(cores: int, gpus: int, slices: int) -> Amounts:
    return Amounts(cores.bit_count(), gpus.bit_count(), slices.bit_count())


def _hardware_of(cluster: Cluster) -> _Hardware:
    if cluster not in _hardware:
        inventories = [node.inventory for node in cluster.nodes if not node.is_vacant]
        usable, excluded = _sum(map(usable_in, inventories)), _sum(map(_excluded, inventories))
        _hardware[cluster] = _Hardware(len(inventories), usable, excluded)
    return _hardware[cluster]


def usable_in(inventory: Inventory) -> Amounts:
    whole = sum(not gpu.mig_mode for gpu in inventory.gpus)
    return Amounts(len(inventory.cores), whole, sum(len(gpu.slices) for gpu in inventory.gpus))


def _excluded(inventory: Inventory) -> Amounts:
    counts = Counter[str]()
    for each in inventory.excluded:
        counts[each.resource] += each.count
    return Amounts(counts["core"], counts["gpu"], counts["mig"])


def _sum(amounts: Iterable[Amounts]) -> Amounts:
    return Amounts(*map(sum, zip(*amounts, strict=True)))
