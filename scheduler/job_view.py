"""A job as the API shows it: its stored row, and while it waits, the reason as of now."""

import sqlite3
import time
from typing import Any

import orjson

from skerry.jobspec import jobid
from skerry.scheduler import lifecycle
from skerry.scheduler.daemon import Daemon
from skerry.scheduler.job import JobState
from skerry.scheduler.node.output import redirected_path
from skerry.scheduler.reason import Reason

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
    has_status = status is not None and row["state"] == JobState.INACTIVE
    job = {
        "id": jobid.encode(row["id"]),
        "name": row["name"],
        "user": row["user"],
        "state": row["state"],
        "result": row["result"] if row["state"] == JobState.INACTIVE else None,
        "exit_code": lifecycle.exit_code(status) if has_status else None,
        "t_submit": row["t_submit"],
        "t_run": t_run,
        "t_inactive": row["t_inactive"],
        "expiration": t_run + duration if t_run and duration else None,
        "reason": _reason(daemon, row, in_haste),
        "placement": placement,
        "nnodes": len(tasks) or None,
        "ntasks": sum(tasks) or None,
        "command": summary["command"],
        "duration": duration,
        "urgency": row["urgency"],
        "tags": _decoded(row["tags"]),
        "warnings": summary["warnings"] + _decoded(row["notes"]),
        "usage": UNKNOWN_USAGE | orjson.loads(row["usage"]) if row["usage"] else UNKNOWN_USAGE,
        "stdout_path": None,
        "stderr_path": None,
    }
    if summary["redirected"]:
        jobspec = daemon.jobspecs.get(row["jobspec"])
        job["stdout_path"] = redirected_path(jobspec, row["id"], "stdout", row["uid"], tasks)
        job["stderr_path"] = redirected_path(jobspec, row["id"], "stderr", row["uid"], tasks)
    return job


def _reason(daemon: Daemon, row: sqlite3.Row, in_haste: bool) -> Reason | None:
    if row["state"] != JobState.SCHED:
        return orjson.loads(row["reason"]) if row["reason"] else None
    job = daemon.core.active.get(row["id"])
    if job is None or job.state is not JobState.SCHED:
        return {
            "code": "store_failing",
            "message": "the daemon cannot write to its state directory",
        }
    return daemon.explainer.why_waiting(job, time.time(), in_haste=in_haste)


def _decoded(column: bytes | None) -> list[Any]:
    return orjson.loads(column) if column else []
