"""A job's steps through Flux's states (RFC 21). Each returns what it adds to the event log."""

import os
import signal
from math import inf
from typing import Any, NamedTuple

from skerry.jobspec import jobid, size
from skerry.scheduler.model.commands import RecordAttempt
from skerry.scheduler.model.eventlog import LogEntry, priority_context
from skerry.scheduler.model.events import JobChanged, Usage
from skerry.scheduler.model.job import (
    HOLD_URGENCY,
    NOT_ITS_FAULT,
    UNHEARD,
    Dependency,
    Job,
    JobState,
    Result,
    exit_code,
)
from skerry.scheduler.model.reason import Reason, ReasonCode, exception_type

_RESULT_OF_EXCEPTION: dict[ReasonCode, Result] = {
    "timeout": Result.TIMEOUT,
    "cancel": Result.CANCELED,
    **dict.fromkeys(NOT_ITS_FAULT, Result.CANCELED),
}
_MOST_NOTES = 20  # A job on thousands of nodes could collect one from each.
_DESCRIPTIONS = {  # Flux's names for them in the event log
    "afterok": "after-success",
    "afternotok": "after-failure",
    "afterany": "after-finish",
    "afterstart": "after-start",
    "afterexcept": "after-except",
}


class Cause(NamedTuple):
    """Of a fatal exception."""

    reason: Reason
    uid: int | None = None  # who asked for it


def note_dependency(job: Job, at: float, step: str, dependency: Dependency) -> LogEntry:
    """`step` is "add" or "remove"."""
    scheme, value = dependency
    described = _DESCRIPTIONS.get(scheme, scheme)
    if scheme != "singleton":
        described += f"={value:.3f}" if scheme == "begin-time" else f"={jobid.encode(int(value))}"
    return _entry(job, at, f"dependency-{step}", {"description": described})


def become_eligible(job: Job, at: float) -> list[LogEntry]:
    job.state = JobState.SCHED
    return [_entry(job, at, "depend"), _entry(job, at, "priority", priority_context(job.urgency))]


def change(job: Job, event: JobChanged) -> list[LogEntry]:
    entries, at = [], event.at
    if event.duration is not None and event.duration != job.duration:
        job.duration = event.duration
        update = {"attributes.system.duration": job.duration}
        entries.append(_entry(job, at, "jobspec-update", update))
    if event.urgency is not None and event.urgency != job.urgency:
        job.urgency = event.urgency
        job.is_restored &= job.urgency == HOLD_URGENCY  # or an admin has confirmed it
        entries.append(_entry(job, at, "urgency", {"userid": event.uid, "urgency": job.urgency}))
        if job.state is JobState.SCHED:
            entries.append(_entry(job, at, "priority", priority_context(job.urgency)))
    return entries


def allocate(job: Job, ranks: set[int], at: float) -> list[LogEntry]:
    entry = _entry(job, at, "alloc")
    job.state = JobState.RUN
    job.attempt += 1
    job.open_ranks = ranks
    job.reason = job.culprit = None
    job.is_restored = False
    job.t_run = job.t_logged
    return [entry]


def start(job: Job, at: float) -> list[LogEntry]:
    entry = _entry(job, at, "start")
    job.started = job.has_started = True
    job.t_run = job.t_logged
    return [entry]


def fail(job: Job, at: float, cause: Cause) -> list[LogEntry]:
    """A fatal exception. The first one decides the job's result."""
    code, note = cause.reason["code"], cause.reason["message"]
    job.state = JobState.CLEANUP
    if job.result is None:
        job.result = _RESULT_OF_EXCEPTION.get(code, Result.FAILED)
        job.reason = cause.reason
    context = {"type": exception_type(code), "severity": 0, "note": note}
    if cause.uid is not None:
        context["userid"] = cause.uid
    return [_entry(job, at, "exception", context)]


def lose_output(job: Job, note: str) -> None:
    """The job runs on, as its real work may lie elsewhere. It fails when it would complete."""
    job.reason = {"code": "output_lost", "message": note}


def end(job: Job, at: float) -> list[LogEntry]:
    entries = _end_attempt(job, at)
    entries.append(_entry(job, at, "clean"))
    # An admin cancels the waiting jobs that have run since the backup.
    blind_ends = ("cancel",) if job.allocation is None else ("lost", "node_lost")
    if job.is_restored and job.reason and job.reason["code"] in blind_ends:
        job.reason = job.reason | {"restored": True}
    job.state = JobState.INACTIVE
    job.t_inactive = job.t_logged
    return entries


def requeue(job: Job, at: float, node: str | None) -> tuple[RecordAttempt, list[LogEntry]]:
    """The job keeps the reason for which this attempt ended. `node` is where it failed first."""
    entries = _end_attempt(job, at)
    assert job.t_run is not None and job.result and job.reason, f"job {job.id} has not failed"
    if node and "node" not in job.reason:
        job.reason = job.reason | {"node": node}
    ending = job.status, job.result, job.reason
    t_run = job.t_logged if job.is_void else job.t_run  # Usage is worked out from these times.
    attempt = RecordAttempt(job.id, job.attempt, t_run, job.t_logged, *ending, job.retried)
    job.has_run |= (job.started and not job.is_void) or job.reason["code"] in UNHEARD
    if not job.has_run:
        job.usage = None
    entries.append(_entry(job, at, "requeue", {"attempt": job.attempt, "type": job.reason["code"]}))
    job.state, job.started, job.deadline = JobState.SCHED, False, inf
    job.allocation = job.open_ranks = job.record = job.t_run = job.status = job.result = None
    return attempt, entries


def _end_attempt(job: Job, at: float) -> list[LogEntry]:
    entries = []
    if job.result is None and job.reason and not job.status:
        entries += fail(job, at, Cause({"code": "output_lost", "message": job.reason["message"]}))
    if job.status is not None:
        entries.append(_entry(job, at, "finish", {"status": job.status}))
    if job.allocation is not None:
        entries.append(_entry(job, at, "release", {"ranks": "all", "final": True}))
        entries.append(_entry(job, at, "free"))
    if job.result is None:
        job.result = Result.FAILED if job.status else Result.COMPLETED
        job.reason = _exit_reason(job, job.status) if job.status else None
    return entries


def add_notes(job: Job, notes: tuple[str, ...]) -> None:
    job.notes = tuple(dict.fromkeys(job.notes + notes))[:_MOST_NOTES]


def add_usage(job: Job, part: Usage) -> None:
    """CPU time adds up over the nodes; peak memory is that of the node that had most."""
    usage = job.usage = job.usage or {}
    usage["cpu_seconds"] = round(usage.get("cpu_seconds", 0) + part.cpu_seconds, 6)
    usage["peak_memory"] = max(usage.get("peak_memory", 0), part.peak_memory)


def _exit_reason(job: Job, status: int) -> Reason:
    hint = _share_hint(job)
    if os.WIFSIGNALED(status):
        number = os.WTERMSIG(status)
        message = f"a task was killed by signal {number} ({signal.strsignal(number)}){hint}"
        return {"code": "signal", "signal": number, "message": message}
    return {"code": "exit", "message": f"a task exited with code {exit_code(status)}{hint}"}


def _share_hint(job: Job) -> str:
    """Only the task itself hears that CUDA has refused it memory."""
    grants = job.allocation.grants if job.allocation else ()
    if not (shares := [share for grant in grants for _, share in grant.gpu_shares]):
        return ""
    return f"; it may not take more GPU memory than its share of {size.describe(min(shares))}"


def _entry(job: Job, at: float, name: Any, context: Any = None) -> LogEntry:
    job.t_logged = max(job.t_logged, at)
    if context is None:
        return {"timestamp": job.t_logged, "name": name}
    return {"timestamp": job.t_logged, "name": name, "context": context}
