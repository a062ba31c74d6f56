"""Which reservation keeps a job from resources that are free."""

from collections.abc import Iterator, Mapping
from itertools import count
from math import inf, nextafter

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.calendar import Reservation
from skerry.scheduler.match.state import State
from skerry.scheduler.match.timeline import Timeline
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.backfill import BackfillScheduler


def narrowing(
    planner: BackfillScheduler, reserved: Mapping[Job, Reservation], now: float, end: float
) -> Iterator[tuple[Job, State]]:
    """What stays free from now until the end, as each reservation in turn is added.

    The planner's own timeline can tell only if it has no other: making one takes far longer.
    """
    if len(reserved) == len(planner.reserved) == 1 and planner.calendar.has_reservations:
        yield next(iter(reserved)), planner.calendar.left_until(now, end)
        return
    resources, soon = planner.resources, nextafter(now, inf)
    state = resources.state
    roomy = state.index.nodes_in(state.index.grid.with_room)  # No job could start on the others.
    nodes = sum({1 << g.rank for each in reserved.values() for g in each.allocation.grants}) & roomy

    def there(allocation: Allocation) -> Allocation:
        grants = tuple(grant for grant in allocation.grants if nodes >> grant.rank & 1)
        return Allocation(grants, allocation.pools)

    running = {job: held for rank in ascending(nodes) for job, held in resources.holders(rank)}
    if any(each.allocation.pools for each in reserved.values()):
        running |= {job: held for job, held in resources.holders(None) if held.pools}
    numbers = count()
    ends = sorted((planner.ends[job], next(numbers), there(held)) for job, held in running.items())
    timeline, view = Timeline(state, ends, now), state.copy()
    timeline.reach(max([soon, *(each.start for each in reserved.values() if each.start < inf)]))
    for job, (start, allocation, until) in reserved.items():
        if start == inf:
            changed = timeline.claim(there(allocation))
        else:
            late = max(soon - start, 0)  # if it waits for a job that has overrun
            changed = timeline.book(there(allocation), max(start, soon), until + late)
        timeline.show(view, changed, now, end)
        if changed:
            yield job, view
