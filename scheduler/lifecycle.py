"""A job's steps through Flux's states (RFC 21). Each returns what it adds to the event log."""

import os
import signal
from collections.abc import Iterable
from typing import Any

import orjson

from skerry.scheduler.job import MAX_URGENCY, Job, JobState, Result
from skerry.scheduler.match.allocation import Allocation
from skerry.scheduler.messages import LogEntry
from skerry.scheduler.node.interface import Usage
from skerry.scheduler.reason import Reason

_RESULT_OF_EXCEPTION = {"cancel": Result.CANCELED, "timeout": Result.TIMEOUT}
_EXPEDITED_PRIORITY = 2**32 - 1
_MOST_NOTES = 20  # A job on thousands of nodes could collect one from each.


def submission_entries(at: float, uid: int, urgency: int) -> list[LogEntry]:
    submit = {"userid": uid, "urgency": urgency, "flags": 0, "version": 1}
    priority = _EXPEDITED_PRIORITY if urgency == MAX_URGENCY else urgency
    return [
        {"timestamp": at, "name": "submit", "context": submit},
        {"timestamp": at, "name": "validate"},
        {"timestamp": at, "name": "depend"},
        {"timestamp": at, "name": "priority", "context": {"priority": priority}},
    ]


def as_lines(entries: Iterable[LogEntry]) -> bytes:
    return b"".join([orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE) for entry in entries])


def allocate(job: Job, allocation: Allocation, at: float) -> list[LogEntry]:
    entry = _entry(job, at, "alloc")
    job.state = JobState.RUN
    job.attempt += 1
    job.allocation = allocation
    job.open_ranks = {grant.rank for grant in allocation.grants}
    job.t_run = job.t_logged
    return [entry]


def start(job: Job, at: float) -> list[LogEntry]:
    entry = _entry(job, at, "start")
    job.started = True
    job.t_run = job.t_logged
    return [entry]


def fail(job: Job, at: float, kind: str, note: str, **context: Any) -> list[LogEntry]:
    """A fatal exception. The first one decides the job's result."""
    job.state = JobState.CLEANUP
    if job.result is None:
        job.result = _RESULT_OF_EXCEPTION.get(kind, Result.FAILED)
        job.reason = {"code": kind.replace("-", "_"), "message": note}
    return [_entry(job, at, "exception", {"type": kind, "severity": 0, "note": note, **context})]


def end(job: Job, at: float) -> list[LogEntry]:
    entries = []
    if job.status is not None:
        entries.append(_entry(job, at, "finish", {"status": job.status}))
    if job.allocation is not None:
        entries.append(_entry(job, at, "release", {"ranks": "all", "final": True}))
        entries.append(_entry(job, at, "free"))
    entries.append(_entry(job, at, "clean"))
    job.state = JobState.INACTIVE
    job.t_inactive = job.t_logged
    if job.result is None:
        job.result = Result.FAILED if job.status else Result.COMPLETED
        job.reason = _exit_reason(job.status) if job.status else None
    return entries


def add_notes(job: Job, notes: tuple[str, ...]) -> None:
    job.notes = tuple(dict.fromkeys(job.notes + notes))[:_MOST_NOTES]


def add_usage(job: Job, part: Usage) -> None:
    """CPU time adds up over the nodes; peak memory is that of the node that had most."""
    usage = job.usage = job.usage or {}
    usage["cpu_seconds"] = round(usage.get("cpu_seconds", 0) + part.cpu_seconds, 6)
    usage["peak_memory"] = max(usage.get("peak_memory", 0), part.peak_memory)


def exit_code(status: int) -> int:
    """As a shell reports it: 128 + n for signal n."""
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _exit_reason(status: int) -> Reason:
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        message = f"a task was killed by signal {number} ({signal.strsignal(number)})"
        return {"code": "signal", "signal": number, "message": message}
    return {"code": "exit", "message": f"a task exited with code {exit_code(status)}"}


def _entry(job: Job, at: float, name: str, context: dict[str, Any] | None = None) -> LogEntry:
    job.t_logged = max(job.t_logged, at)
    if context is None:
        return {"timestamp": job.t_logged, "name": name}
    return {"timestamp": job.t_logged, "name": name, "context": context}
