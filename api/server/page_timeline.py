"""What the page's timeline shows: what ran, what runs and what is reserved, up to a limit."""

import heapq
import sqlite3
from itertools import islice
from math import inf
from typing import Any

import orjson

from skerry.jobspec import jobid
from skerry.scheduler.daemon import Daemon
from skerry.scheduler.job import Job
from skerry.scheduler.match.allocation import Allocation
from skerry.scheduler.queue.planner import Planner
from skerry.scheduler.queue.size import size_of

Json = dict[str, Any]

_MOST_ENDED = 500
_MOST_RUNNING = 300
_MOST_RESERVED = 100
_MOST_LOOKED_AT = 2000  # ended runs, of which any number may be another instance's
_NODES_WITH_A_ROW = 32  # on a larger cluster, a run's nodes are not named

_COLUMNS = "jobs.id, name, user, parent, cores, gpus, iif(:named, placement, NULL) AS placement"
_LAST_ATTEMPTS = f"""
    SELECT {_COLUMNS}, jobs.attempt, t_run, t_inactive AS t_end, result FROM jobs
    LEFT JOIN allocations ON allocations.job = jobs.id AND allocations.attempt = jobs.attempt
    WHERE t_inactive IS NOT NULL AND t_inactive > :since ORDER BY t_inactive DESC
"""
_EARLIER_ATTEMPTS = f"""
    SELECT {_COLUMNS}, attempts.attempt, attempts.t_run, t_end, attempts.result FROM attempts
    CROSS JOIN allocations USING (job, attempt) CROSS JOIN jobs ON jobs.id = attempts.job
    WHERE t_end > :since ORDER BY t_end DESC
"""


def around(daemon: Daemon, owner: int, since: float, now: float) -> Json:
    planner = daemon.realm(owner).planner
    planner.estimate(now)
    named = len(planner.resources.cluster.nodes) <= _NODES_WITH_A_ROW
    ended, known_since = _ended(daemon.reader.db, owner, since, named=named)
    held = planner.resources.held
    shown = heapq.nlargest(_MOST_RUNNING, held, key=lambda job: len(held[job].grants))
    running = [
        _present(job, held[job.id], planner, named, "running", job.t_run, planner.ends[job.id])
        for job in map(daemon.core.active.__getitem__, shown)
    ]
    timed = ((job, booked) for job, booked in planner.reserved.items() if booked.start < inf)
    reserved = [
        _present(job, booked.allocation, planner, named, "reserved", booked.start, booked.end)
        for job, booked in islice(timed, _MOST_RESERVED)
    ]
    return {
        "by_node": named,
        "runs": ended + running + reserved,
        "known_since": known_since,  # Runs that ended before this are left out.
        "more_running": len(held) - len(running),
    }


def _ended(
    db: sqlite3.Connection, owner: int, since: float, *, named: bool
) -> tuple[list[Json], float | None]:
    asked = {"since": since, "named": named}
    cursors = [db.execute(sql, asked) for sql in (_LAST_ATTEMPTS, _EARLIER_ATTEMPTS)]
    runs: list[Json] = []
    try:
        for count, row in enumerate(heapq.merge(*cursors, key=lambda row: -row["t_end"])):
            if count == _MOST_LOOKED_AT or len(runs) == _MOST_ENDED:
                return runs, row["t_end"]
            if row["t_run"] is not None and (row["parent"] or 0) == owner:
                runs.append(_past(row))
    finally:
        for cursor in cursors:
            cursor.close()
    return runs, None


def _past(row: sqlite3.Row) -> Json:
    return {
        "id": jobid.encode(row["id"]),
        "name": row["name"],
        "user": row["user"],
        "attempt": row["attempt"],
        "phase": row["result"].lower(),
        "start": row["t_run"],
        "end": row["t_end"],
        "cores": row["cores"] or 0,
        "gpus": row["gpus"] or 0,
        "nodes": [part["node"] for part in orjson.loads(row["placement"] or "[]")],
    }


def _present(
    job: Job,
    allocation: Allocation,
    planner: Planner,
    named: bool,
    phase: str,
    start: float | None,
    end: float,
) -> Json:
    cluster = planner.resources.cluster
    size = planner.size_of(job) if phase == "running" else size_of(allocation, cluster)
    return {
        "id": jobid.encode(job.id),
        "name": job.terms.name,
        "user": job.terms.user,
        "attempt": job.attempt + (phase == "reserved"),
        "phase": phase,
        "start": start,
        "end": None if end == inf else end,
        "cores": size.cores,
        "gpus": size.gpus,
        "nodes": [cluster.nodes[grant.rank].name for grant in allocation.grants] if named else [],
    }
