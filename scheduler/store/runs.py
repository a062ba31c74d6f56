"""The attempts that have ended lately, for the page's timeline."""

import heapq
import sqlite3
from contextlib import closing
from itertools import islice

import orjson

from skerry.scheduler.model.views.page import Bar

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


def ended_since(
    db: sqlite3.Connection, instance: int, since: float, most: int, *, named: bool
) -> tuple[list[Bar], float | None]:
    """Return an instance's runs, latest first, with their nodes if `named`.

    Only the `most` latest ends of all instances are read. If that leaves some unread, the time of
    the next is returned too.
    """
    asked, bars = {"since": since, "named": named}, []
    with (
        closing(db.execute(_LAST_ATTEMPTS, asked)) as last,
        closing(db.execute(_EARLIER_ATTEMPTS, asked)) as earlier,
    ):
        rows = heapq.merge(last, earlier, key=lambda row: -row["t_end"])
        for row in islice(rows, most):
            job, name, user, parent, cores, gpus, placement, start, end, result = row
            if start is not None and (parent or 0) == instance:
                nodes = tuple(each["node"] for each in orjson.loads(placement)) if placement else ()
                about = job, name, user, result, nodes
                bars.append(Bar(*about, start, end, cores, gpus, end - start))
        unread = next(rows, None)
    return bars, unread and unread["t_end"]
