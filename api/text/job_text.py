"""A job's state in words and as an exit code, and its warnings: each once, even in a sweep."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from skerry.api.text import printable, say
from skerry.jobspec import duration, hostlist

if TYPE_CHECKING:
    from skerry.scheduler.model.views.jobs import AttemptView, FailureView, JobStatusView, JobView

    AnyJob = JobView | JobStatusView  # a whole job, or only its status

VERBS = {
    "DEPEND": "waits",
    "SCHED": "waits",
    "RUN": "is running",
    "CLEANUP": "is ending",
    "COMPLETED": "completed",
    "FAILED": "failed",
    "CANCELED": "was canceled",
    "TIMEOUT": "timed out",
}


def status(job: AnyJob) -> str:
    """Return the job's state or, once it has ended, its result."""
    return job["result"] if job["result"] and job["state"] == "INACTIVE" else job["state"]


def is_pending(job: AnyJob) -> bool:
    return job["state"] in ("DEPEND", "SCHED")


def has_ended_badly(job: AnyJob | FailureView) -> bool:
    return job["result"] not in (None, "COMPLETED")


def exit_code(job: AnyJob) -> int:
    """Return 0 only for a completed job, even if a canceled one caught the signal and exited 0."""
    return 0 if job["result"] == "COMPLETED" else job["exit_code"] or 1


def nodelist(job: JobView | AttemptView) -> str:
    return hostlist.encode(entry["node"] for entry in job["placement"])


def run_time(job: JobView) -> float:
    return 0.0 if job["t_run"] is None else (job["t_inactive"] or time.time()) - job["t_run"]


def timestamp(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds)) if seconds else ""


def reason(job: JobView) -> str:
    """Return why the job waits or has ended badly, with its expected start if there is one."""
    if not (why := job["reason"]):
        return ""
    delay = (why.get("estimated_start") or 0) - time.time()
    if is_pending(job) and delay > 0:
        return f"{why['message']} (expected to start in {duration.describe(delay)})"
    return why["message"]


def sentence(job: JobView) -> str:
    """Return the job's id, what the job is doing, and why or where."""
    opening = f"{job['id']} {VERBS.get(status(job), status(job))}"
    if job["reason"]:
        return f"{opening}: {reason(job)}"
    if job["exit_code"]:
        return f"{opening} with exit code {job['exit_code']}"
    return f"{opening} on {nodelist(job)}" if job["placement"] else opening


def ending(attempt: AttemptView) -> str:
    """Return how an attempt ended."""
    if attempt["reason"]:
        return attempt["reason"]["message"]
    code = f" with exit code {attempt['exit_code']}" if attempt["exit_code"] else ""
    return VERBS[attempt["result"] or "RUN"] + code


def report_end(job: JobView) -> None:
    """Print the job's warnings, and how it ended, on stderr."""
    stderr_warnings.report(job["id"], (each for each in job["warnings"] if each != reason(job)))
    say(sentence(job))


_JOBS_NAMED = 3  # for one warning
_MOST_REMEMBERED = 4096
_AGE = re.compile(r"went down .+? ago")  # which is another at each look


class JobWarnings:
    """Passes each new warning, escaped, to `emit`. Threads may share one."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._emit = emit
        self._reported: dict[str, list[str] | None] = {}  # for which jobs; None: for all
        self._lock = threading.Lock()

    def report_submission(self, warnings: Iterable[str]) -> None:
        """Report warnings that hold for every job of a submission."""
        with self._lock:
            for warning in warnings:
                if self._jobs_named(warning) is not None:
                    self._reported[warning] = None
                    self._emit(printable(warning))

    def report_jobs(self, jobs: Iterable[AnyJob]) -> None:
        for job in jobs:
            self.report(job["id"], job.get("warnings", ()))

    def report(self, job_id: str, warnings: Iterable[str]) -> None:
        with self._lock:
            for warning in warnings:
                named = self._jobs_named(_AGE.sub("", warning))
                if named is not None and job_id not in named and len(named) <= _JOBS_NAMED:
                    named.append(job_id)
                    more = " (no more jobs are named for this)" * (len(named) > _JOBS_NAMED)
                    self._emit(printable(f"{job_id}: {warning}{more}"))

    def _jobs_named(self, warning: str) -> list[str] | None:
        if len(self._reported) >= _MOST_REMEMBERED and warning not in self._reported:
            self._reported.clear()
        return self._reported.setdefault(warning, [])


stderr_warnings = JobWarnings(lambda warning: say(f"warning: {warning}"))
