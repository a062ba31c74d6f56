"""A job as the API shows it: its stored row, and while it waits, the reason as of now."""

import sqlite3
import time
from math import inf
from typing import Any

import orjson

from skerry.jobspec import duration as durations
from skerry.jobspec import hostlist, jobid
from skerry.scheduler.core.waiting import why_still_running, why_waiting
from skerry.scheduler.daemon import confirmations
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.model.job import HOLD_URGENCY, JobState, exit_code, expiration
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.node.launch.output import redirected_path
from skerry.scheduler.store.codec import attributes_of

UNKNOWN_USAGE: dict[str, float | None] = dict.fromkeys(
    ("cpu_seconds", "peak_memory", "gpu_utilisation", "peak_gpu_memory")
)


def view_of(daemon: Daemon, job: int) -> dict[str, Any]:
    row = daemon.reader.job(job)
    assert row is not None, f"job {job} is not in the store"
    return view(daemon, row)


def view(daemon: Daemon, row: sqlite3.Row, *, in_haste: bool = False) -> dict[str, Any]:
    summary = orjson.loads(row["summary"])
    placement = _decoded(row["placement"])
    tasks = [entry["tasks"] for entry in placement]
    t_run, duration, status = row["t_run"], row["duration"], row["status"]
    terms = attributes_of(row)
    job = {
        "id": jobid.encode(row["id"]),
        "name": row["name"],
        "user": row["user"],
        "state": row["state"],
        "result": row["result"] if row["state"] == JobState.INACTIVE else None,
        "exit_code": _exit_code(status) if row["state"] == JobState.INACTIVE else None,
        "t_submit": row["t_submit"],
        "t_run": t_run,
        "t_inactive": row["t_inactive"],
        "expiration": expiration(t_run, duration, row["deadline"] or inf),
        "reason": _reason(daemon, row, in_haste),
        "placement": placement,
        "nnodes": len(tasks) or None,
        "ntasks": sum(tasks) or None,
        "command": summary["command"],
        "duration": duration,
        "urgency": row["urgency"],
        "tags": _decoded(row["tags"]),
        "warnings": summary["warnings"] + _decoded(row["notes"]) + _outages(daemon, row, placement),
        "usage": UNKNOWN_USAGE | orjson.loads(row["usage"]) if row["usage"] else UNKNOWN_USAGE,
        "instance": jobid.encode(terms.parent) if terms.parent else None,
        "nested": terms.nested,
        "queue": terms.queue,
        "group": jobid.encode(terms.submission_id) if terms.together else None,
        "attempt": row["attempt"],
        "stdout_path": None,
        "stderr_path": None,
    }
    if summary["redirected"]:
        jobspec = daemon.jobspecs.get(row["jobspec"])
        job["stdout_path"] = redirected_path(jobspec, row["id"], "stdout", row["uid"], tasks)
        job["stderr_path"] = redirected_path(jobspec, row["id"], "stderr", row["uid"], tasks)
    return job


def attempts(daemon: Daemon, row: sqlite3.Row) -> list[dict[str, Any]]:
    """Oldest first; the last may still run."""
    rows = [dict(earlier) for earlier in daemon.reader.earlier_attempts(row["id"])]
    if row["t_run"] is not None:
        rows.append(dict(row) | {"t_end": row["t_inactive"]})
    return [
        {
            "attempt": each["attempt"],
            "t_run": each["t_run"],
            "t_end": each["t_end"],
            "result": each["t_end"] and each["result"],
            "exit_code": _exit_code(each["status"]) if each["t_end"] else None,
            "reason": _ending(each),
            "placement": _decoded(each["placement"]),
        }
        for each in rows
    ]


def _outages(daemon: Daemon, row: sqlite3.Row, placement: list[Any]) -> list[str]:
    """A running job's nodes that are down just now: one sentence for each cause."""
    resources = daemon.core.scheduler.resources
    if not resources.down or row["state"] not in (JobState.RUN, JobState.CLEANUP):
        return []
    names: dict[str, list[str]] = {}
    since: dict[str, float] = {}
    now = time.time()
    for entry in placement:
        rank = resources.cluster.rank_of(entry["node"])  # A nested job has ranks of its own.
        if rank is not None and (why := resources.down.get(rank)):
            names.setdefault(why, []).append(entry["node"])
            since[why] = min(since.get(why, now), resources.down_since.get(rank, now))
    return [
        f"its node{'s' * (len(down) > 1)} {hostlist.encode(down)} went down "
        f"{durations.describe(round(now - since[why]))} ago ({why})"
        for why, down in names.items()
    ]


def _ending(row: sqlite3.Row | dict[str, Any]) -> Reason | None:
    """A job that runs on after losing output has a reason in store, but no result yet."""
    return orjson.loads(row["reason"]) if row["reason"] and row["result"] else None


def _exit_code(status: int | None) -> int | None:
    return None if status is None else exit_code(status)


def _reason(daemon: Daemon, row: sqlite3.Row, in_haste: bool) -> Reason | None:
    nest = daemon.core.table.nested.get(row["id"])
    if nest and nest.awaits_jobs and not nest.is_closed and nest.jobs:
        return why_still_running(nest, daemon.core.table, time.time(), in_haste=in_haste)
    if row["state"] not in (JobState.SCHED, JobState.DEPEND):
        ending: Reason | None = _ending(row)
        if ending and ending.get("restored"):
            since = f"{confirmations.describe(daemon.reader)}, and it may have ended well since"
            return ending | {"message": f"{ending['message']}; {since}"}
        return ending
    job = daemon.core.active.get(row["id"])
    trouble = daemon.store.health.trouble
    if job is None or job.allocation is not None:
        return _store_failing(trouble or "the daemon cannot write to its state directory")
    is_idle = job.urgency == HOLD_URGENCY and job.id not in daemon.running_unrecorded
    if is_idle and (other := confirmations.awaited_in_vain(daemon.reader, job)):
        reason = _in_doubt(daemon, jobid.encode(other))
    elif row["unconfirmed"] is not None:
        reason = _restored(daemon, job.id)
    elif trouble and job.state is JobState.SCHED and job.urgency != HOLD_URGENCY:
        return _store_failing(trouble)
    else:
        reason = why_waiting(job, daemon.core.table, time.time(), in_haste=in_haste)
    return reason | {"message": f"{reason['message']}; also, {trouble}"} if trouble else reason


def _store_failing(trouble: str) -> Reason:
    return {"code": "store_failing", "message": f"no job can start: {trouble}"}


def _in_doubt(daemon: Daemon, other: str) -> Reason:
    message = (
        f"it is held: it depends on {other}, whose result is not known, since "
        f"{confirmations.describe(daemon.reader)}; release it by its id if it is still to run"
    )
    return {"code": "restored", "job": other, "message": message}


def _restored(daemon: Daemon, job: int) -> Reason:
    held = f"it is held, since {confirmations.describe(daemon.reader)}"
    if node := daemon.running_unrecorded.get(job):
        return {"code": "restored", "node": node, "message": f"{held}, and it is running on {node}"}
    advice = "an admin can confirm it with `skerry release`"
    return {"code": "restored", "message": f"{held}, and it may have run since; {advice}"}


def _decoded(column: bytes | None) -> list[Any]:
    return orjson.loads(column) if column else []
