"""The page's timeline: what ran, what runs and what is reserved.

Runs that are alike share a bar, and "alike" is taken more loosely until the bars are few enough.
"""

from collections.abc import Mapping
from itertools import islice
from math import inf

from skerry.jobspec import jobid
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.views.page import Bar, TimelineView
from skerry.scheduler.queue.size import Size, size_of
from skerry.scheduler.queue.view import QueueView
from skerry.scheduler.store import runs
from skerry.scheduler.store.reader import Reader

# How many are looked at. Each takes a few microseconds.
_MOST_ENDED = 3000
_MOST_RUNNING = 30_000
_MOST_RESERVED = 100
_BATCH = 2000  # between which other requests may be answered

_NODES_WITH_A_ROW = 32  # A larger cluster has a row for each user instead.
_ENOUGH_BARS = {"node": 150, "user": 60}
_MOST_BARS = 500
# Whether names must be equal, and into how many steps the time is cut within which times must be.
_LIKENESSES = ((True, 100), (True, 20), (False, 20), (False, 6))


async def around(
    queue: QueueView,
    active: Mapping[int, Job],
    reader: Reader,
    instance: int,
    seconds: float,
    now: float,
) -> TimelineView:
    """Return the bars of this instance, from `seconds` before now on."""
    time_slice, resources = TimeSlice(), queue.resources
    is_named = len(resources.cluster.nodes) <= _NODES_WITH_A_ROW
    rows = "node" if is_named else "user"

    def bar(job: Job, phase: str, held: Allocation, size: Size, start: float, end: float) -> Bar:
        nodes = resources.cluster.nodes
        names = tuple(nodes[grant.rank].name for grant in held.grants) if is_named else ()
        about = job.id, job.attributes.name, job.attributes.user, phase, names
        return Bar(*about, start, end, size.cores, size.gpus, end - start)

    ended, known_since = runs.ended_since(
        reader.db, instance, now - seconds, _MOST_ENDED, named=is_named
    )
    bars = [Bar(*run, run.end - run.start) for run in ended]
    for job, (start, held, end) in islice(queue.estimates(now).items(), _MOST_RESERVED):
        if start < inf:
            bars.append(bar(job, "reserved", held, size_of(held, resources.cluster), start, end))
    running = list(islice(resources.held, _MOST_RUNNING))
    unseen = len(resources.held) - len(running)
    async for some in time_slice.batches(running, _BATCH):
        for id in filter(resources.held.__contains__, some):  # Some may have ended meanwhile.
            times = active[id].t_run or 0, queue.end_of(id)
            bars.append(bar(active[id], "running", resources.held[id], queue.size_of(id), *times))
    for by_name, steps in _LIKENESSES:
        if len(bars) > _ENOUGH_BARS[rows]:
            bars = await _merged(bars, seconds / steps, time_slice, by_name=by_name)
    bars.sort(key=lambda each: -each.cores)
    for each in bars[:_MOST_BARS]:
        each.id = jobid.encode(int(each.id))
    return {
        "rows": rows,
        "gpus": sum(len(node.inventory.gpus) for node in resources.cluster.nodes),
        "bars": bars[:_MOST_BARS],
        "known_since": known_since,
        "left_out": unseen + sum(each.runs for each in bars[_MOST_BARS:]),
    }


async def _merged(
    bars: list[Bar], step: float, time_slice: TimeSlice, *, by_name: bool
) -> list[Bar]:
    """Return the bars, with those that are alike added into the first of them."""
    merged: dict[object, Bar] = {}
    async for some in time_slice.batches(bars, _BATCH):
        for bar in some:
            times = bar.start // step, bar.end < inf and bar.end // step
            likeness = bar.user, bar.phase, bar.nodes, times, by_name and bar.name
            if (into := merged.setdefault(likeness, bar)) is not bar:
                into.name = into.name if into.name == bar.name else None
                into.start, into.end = min(into.start, bar.start), max(into.end, bar.end)
                into.cores += bar.cores
                into.gpus += bar.gpus
                into.seconds += bar.seconds
                into.runs += bar.runs
    return list(merged.values())
