"""Holds jobs to their shares of a GPU's memory.

A job that has taken more is killed with no grace. Its memory takes a while to come back, and a
neighbour that asked for its own meanwhile would be refused. So neighbours are paused until then.
"""

from collections.abc import Iterable

from skerry.jobspec import size
from skerry.scheduler.discovery.inventory import Gpu
from skerry.scheduler.node.local import LocalRunner
from skerry.scheduler.watch.meter import Meter
from skerry.scheduler.watch.tenants import Tenants

_PAUSE = 0.5  # seconds from the last look that saw the memory missing
_LONGEST_PAUSE = 10.0  # A process that is stuck in the driver may never give it back.
_RESERVED = 1 << 30  # bytes, at most, that the driver keeps and books to no process


def enforce(
    gpu: Gpu, meters: Iterable[Meter], tenants: Tenants, runner: LocalRunner, now: float
) -> bool:
    """Returns whether jobs are paused, so that the next look must come soon."""
    uuid = str(gpu.uuid)
    sharers = [one for one in meters if uuid in one.shares]
    taken = tenants.memory_on(uuid)
    left = {one: one.shares[uuid] - sum(taken[one.job].values()) for one in sharers}
    greedy = [one for one in sharers if left[one] < 0]
    if not greedy:
        return False
    for one in greedy:
        one.killed_at = one.killed_at or now
    honest = [one for one in sharers if not one.killed_at]
    free = (gpu.memory or 0) - _RESERVED - sum(sum(own.values()) for own in taken.values())
    is_fresh = any(now < one.killed_at + _LONGEST_PAUSE for one in greedy)
    paused = honest if is_fresh and sum(left[one] for one in honest) > free else []
    note = f"paused until a job that had taken more than its share of GPU {gpu.id} was gone"
    for one in paused:
        if pids := list(taken[one.job]):
            runner.pause(one.part, pids, _PAUSE, note)
    for one in greedy:
        runner.kill(one.part, "gpu-oom", _excess(gpu, one.shares[uuid], -left[one]))
    return bool(paused)


def _excess(gpu: Gpu, share: int, excess: int) -> str:
    return (
        f"took {size.describe(share + excess)} of the memory of GPU {gpu.id}, which is "
        f"{size.describe(excess)} more than its share of {size.describe(share)}"
    )
