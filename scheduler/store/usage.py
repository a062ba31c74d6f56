"""What attempts have held: in all over a span of time, and run by run for the page's timeline."""

import heapq
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.views.page import Bar
from skerry.scheduler.model.views.queues import UsageKey
from skerry.scheduler.store.grants import decode_placement
from skerry.scheduler.store.rows import STATE_OR_RESULT, WITH_GRANT, WITH_SHARED

_PAGE = 1000  # rows

_COLUMNS = "jobs.id, user, queue, parent, cores, gpus"
_LAST = f"jobs {WITH_SHARED} CROSS JOIN grants ON grants.id = jobs.grant"
_EARLIER = f"""
    attempts CROSS JOIN grants ON grants.id = attempts.grant
    CROSS JOIN jobs ON jobs.id = attempts.job {WITH_SHARED}
"""
# Each goes through its rows in the order of an index, from a given place in it on.
_RUNNING = f"""
    SELECT {_COLUMNS}, attempt > 1, t_run, NULL FROM {_LAST}
    WHERE {STATE_OR_RESULT} = ? AND jobs.id > ? ORDER BY jobs.id LIMIT {_PAGE}
"""
# Those that never ran are read too, since a page of runs might have to pass a million of them.
_LAST_ATTEMPTS = f"""
    SELECT {_COLUMNS}, attempt > 1, t_run, t_inactive FROM jobs {WITH_SHARED} {WITH_GRANT}
    WHERE t_inactive IS NOT NULL AND (t_inactive, jobs.id) > (?, ?)
    ORDER BY t_inactive, jobs.id LIMIT {_PAGE}
"""
_EARLIER_ATTEMPTS = f"""
    SELECT {_COLUMNS}, 1, attempts.t_run, t_end FROM {_EARLIER}
    WHERE (t_end, attempts.job) > (?, ?) ORDER BY t_end, attempts.job LIMIT {_PAGE}
"""

_BAR_COLUMNS = """
    jobs.id, name, user, parent, cores, gpus, {0}.node,
    CASE WHEN :named AND {0}.node IS NULL THEN placement END, {0}.t_run, lower({0}.result)
"""
_LAST_BARS = f"""
    SELECT {_BAR_COLUMNS.format("jobs")}, t_inactive AS t_end FROM jobs {WITH_SHARED} {WITH_GRANT}
    WHERE t_inactive IS NOT NULL AND t_inactive > :since ORDER BY t_inactive DESC
"""
_EARLIER_BARS = f"""
    SELECT {_BAR_COLUMNS.format("attempts")}, t_end FROM {_EARLIER}
    WHERE t_end > :since ORDER BY t_end DESC
"""


class UsageQuery(NamedTuple):
    """Whose use to add up, and in what span of time."""

    since: float
    until: float  # not in the future
    by: UsageKey
    user: str | None
    parent: int  # A nested job counts in its instance; at the top, its owner has paid for it.


@dataclass(slots=True)
class Total:
    """What the jobs of one user, or of one queue, have held."""

    jobs: int = 0
    core_seconds: float = 0.0
    gpu_seconds: float = 0.0


async def add_up(db: sqlite3.Connection, query: UsageQuery) -> dict[str | None, Total]:
    """Return the totals by user or by queue. Other requests are answered meanwhile."""
    totals: defaultdict[str | None, Total] = defaultdict(Total)
    counted = set()  # what runs now, and may have ended by the time that the later pages are read
    retried, time_slice = set[int](), TimeSlice()
    for page in _pages(db, query.since):
        for job, user, queue, parent, cores, gpus, is_retried, t_run, t_end in page:
            if cores is None or parent != query.parent or query.user not in (None, user):
                continue
            seconds = min(t_end or query.until, query.until) - max(t_run, query.since)
            if seconds <= 0 or (job, t_run) in counted:
                continue
            if t_end is None:
                counted.add((job, t_run))
            total = totals[user if query.by == "user" else queue]
            total.jobs += job not in retried
            total.core_seconds += cores * seconds
            total.gpu_seconds += gpus * seconds
            if is_retried:
                retried.add(job)
        if time_slice.is_over:
            await time_slice.pause()
    return totals


def _pages(db: sqlite3.Connection, since: float) -> Iterator[list[sqlite3.Row]]:
    for state in "RUN", "CLEANUP":  # In this order, no job slips between the two.
        job = -1
        while rows := db.execute(_RUNNING, (state, job)).fetchall():
            yield rows
            job = rows[-1]["id"]
    for sql in _LAST_ATTEMPTS, _EARLIER_ATTEMPTS:
        position = since, 0
        while rows := db.execute(sql, position).fetchall():
            yield rows
            position = rows[-1][-1], rows[-1]["id"]


def ended_since(
    db: sqlite3.Connection, instance: int, since: float, most: int, *, named: bool
) -> tuple[list[Bar], float | None]:
    """Return an instance's runs, latest first, with their nodes if `named`.

    Only the `most` latest ends of all instances are read. If that leaves some unread, the time of
    the next is returned too.
    """
    asked, bars = {"since": since, "named": named}, []
    with (
        closing(db.execute(_LAST_BARS, asked)) as last,
        closing(db.execute(_EARLIER_BARS, asked)) as earlier,
    ):
        rows = heapq.merge(last, earlier, key=lambda row: -row["t_end"])
        for row in islice(rows, most):
            job, name, user, parent, cores, gpus, node, placement, start, result, end = row
            if cores is not None and parent == instance:  # Some have ended without a grant.
                wide = (each["node"] for each in decode_placement(placement, None, 0))
                about = job, name, user, result, (node,) if named and node else tuple(wide)
                bars.append(Bar(*about, start, end, cores, gpus, end - start))
        unread = next(rows, None)
    return bars, unread and unread["t_end"]
