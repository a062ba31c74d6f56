"""What the page's timeline shows: what ran, what runs and what is reserved.

Runs that are alike share a bar, and "alike" is taken more loosely until the bars are few enough.
"""

import asyncio
import heapq
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice
from math import inf
from typing import Any

import orjson

from skerry.jobspec import jobid
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.match.calendar import Reservation
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.queue.size import size_of

# How many are looked at. Each takes a few microseconds.
_MOST_ENDED = 3000
_MOST_RUNNING = 30_000
_MOST_RESERVED = 100
_PAGE = 2000  # between which other requests are answered

_NODES_WITH_A_ROW = 32  # A larger cluster has a row for each user instead.
_ENOUGH_BARS = {"node": 150, "user": 60}
_MOST_BARS = 500
# Whether names must be equal, and in how many parts the time is cut within which times must be.
_LIKENESSES = ((True, 100), (True, 20), (False, 20), (False, 6))

_COLUMNS = "jobs.id, name, user, parent, cores, gpus, CASE WHEN :named THEN placement END"
_LAST_ATTEMPTS = f"""
    SELECT {_COLUMNS}, t_run, t_inactive AS t_end, lower(result) FROM jobs
    LEFT JOIN allocations ON allocations.job = jobs.id AND allocations.attempt = jobs.attempt
    WHERE t_inactive IS NOT NULL AND t_inactive > :since ORDER BY t_inactive DESC
"""
_EARLIER_ATTEMPTS = f"""
    SELECT {_COLUMNS}, attempts.t_run, t_end, lower(attempts.result) FROM attempts
    CROSS JOIN allocations USING (job, attempt) CROSS JOIN jobs ON jobs.id = attempts.job
    WHERE t_end > :since ORDER BY t_end DESC
"""


@dataclass(slots=True)
class _Bar:
    id: int  # of its first job
    name: str | None  # None if its jobs' names differ
    user: str
    phase: str  # "running", "reserved", or a result
    nodes: tuple[str, ...]
    start: float
    end: float  # JSON has null for no limit
    cores: float  # These three are sums over its runs.
    gpus: float
    seconds: float
    runs: int = 1


async def around(daemon: Daemon, owner: int, since: float, now: float) -> dict[str, Any]:
    realm = daemon.realm(owner)
    planner, reservations = realm.scheduler, realm.scheduler.view.estimates(now)
    rows = "node" if len(planner.resources.cluster.nodes) <= _NODES_WITH_A_ROW else "user"
    bars, known_since = _ended(daemon.reader.db, owner, since, named=rows == "node")
    bars += _reserved(reservations, planner, named=rows == "node")
    running = list(islice(planner.resources.held, _MOST_RUNNING))
    unseen = len(planner.resources.held) - len(running)
    for first in range(0, len(running), _PAGE):
        bars += _running(daemon, planner, running[first : first + _PAGE], named=rows == "node")
        await asyncio.sleep(0)
    for by_name, parts in _LIKENESSES:
        if len(bars) > _ENOUGH_BARS[rows]:
            bars = await _merged(bars, (now - since) / parts, by_name=by_name)
    bars.sort(key=lambda bar: -bar.cores)
    return {
        "rows": rows,
        # Those in MIG mode too, since a bar counts a slice as its part of one.
        "gpus": sum(len(node.inventory.gpus) for node in planner.resources.cluster.nodes),
        "bars": [asdict(bar) | {"id": jobid.encode(bar.id)} for bar in bars[:_MOST_BARS]],
        "known_since": known_since,  # Runs that ended before this were not looked at.
        "left_out": unseen + sum(bar.runs for bar in bars[_MOST_BARS:]),
    }


def _ended(
    db: sqlite3.Connection, owner: int, since: float, *, named: bool
) -> tuple[list[_Bar], float | None]:
    asked, bars = {"since": since, "named": named}, []
    with (
        closing(db.execute(_LAST_ATTEMPTS, asked)) as last,
        closing(db.execute(_EARLIER_ATTEMPTS, asked)) as earlier,
    ):
        rows = heapq.merge(last, earlier, key=lambda row: -row["t_end"])
        for row in islice(rows, _MOST_ENDED):
            job, name, user, parent, cores, gpus, placement, start, end, result = row
            if start is not None and (parent or 0) == owner:
                nodes = tuple(part["node"] for part in orjson.loads(placement)) if placement else ()
                amounts = cores or 0, gpus or 0, end - start  # Format 1 kept none.
                bars.append(_Bar(job, name, user, result, nodes, start, end, *amounts))
        unread = next(rows, None)
    return bars, unread and unread["t_end"]


def _running(
    daemon: Daemon, planner: BackfillScheduler, jobs: list[int], *, named: bool
) -> Iterator[_Bar]:
    held, active = planner.resources.held, daemon.core.active
    for id in filter(held.__contains__, jobs):  # Some may have ended since they were listed.
        job, end = active[id], planner.view.end_of(id)
        terms, size, start = job.attributes, planner.view.size_of(job.id), job.t_run or 0
        nodes = _names(held[id], planner) if named else ()
        amounts = size.cores, size.gpus, end - start
        yield _Bar(id, terms.name, terms.user, "running", nodes, start, end, *amounts)


def _reserved(
    reservations: Mapping[Job, Reservation], planner: BackfillScheduler, *, named: bool
) -> Iterator[_Bar]:
    for job, (start, allocation, end) in islice(reservations.items(), _MOST_RESERVED):
        if start < inf:
            terms, size = job.attributes, size_of(allocation, planner.resources.cluster)
            nodes = _names(allocation, planner) if named else ()
            amounts = size.cores, size.gpus, end - start
            yield _Bar(job.id, terms.name, terms.user, "reserved", nodes, start, end, *amounts)


def _names(allocation: Allocation, planner: BackfillScheduler) -> tuple[str, ...]:
    return tuple(planner.resources.cluster.nodes[grant.rank].name for grant in allocation.grants)


async def _merged(bars: list[_Bar], step: float, *, by_name: bool) -> list[_Bar]:
    merged: dict[object, _Bar] = {}
    for count, bar in enumerate(bars):
        if count % _PAGE == 0:
            await asyncio.sleep(0)
        times = bar.start // step, bar.end < inf and bar.end // step
        into = merged.setdefault((bar.user, bar.phase, bar.nodes, times, by_name and bar.name), bar)
        if into is not bar:
            into.name = into.name if into.name == bar.name else None
            into.start, into.end = min(into.start, bar.start), max(into.end, bar.end)
            into.cores += bar.cores
            into.gpus += bar.gpus
            into.seconds += bar.seconds
            into.runs += bar.runs
    return list(merged.values())
