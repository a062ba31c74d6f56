"""A job's state in words, and as an exit code."""

import time

from skerry.api.client.transport import Json
from skerry.api.text import job_warnings, say
from skerry.jobspec import duration, hostlist

_VERBS = {
    "DEPEND": "waits",
    "SCHED": "waits",
    "RUN": "is running",
    "CLEANUP": "is ending",
    "COMPLETED": "completed",
    "FAILED": "failed",
    "CANCELED": "was canceled",
    "TIMEOUT": "timed out",
}


def status(job: Json) -> str:
    return str(job["result"] if job["state"] == "INACTIVE" else job["state"])


def is_pending(job: Json) -> bool:
    return job["state"] in ("DEPEND", "SCHED")


def nodelist(job: Json) -> str:
    return hostlist.encode(part["node"] for part in job["placement"] or ())


def run_time(job: Json) -> str:
    if job["t_run"] is None:
        return ""
    return duration.describe((job["t_inactive"] or time.time()) - job["t_run"])


def moment(timestamp: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timestamp)) if timestamp else ""


def reason(job: Json) -> str:
    if not job["reason"]:
        return ""
    message: str = job["reason"]["message"]
    delay = (job["reason"].get("estimated_start") or 0) - time.time()
    if is_pending(job) and delay > 0:
        return f"{message} (expected to start in {duration.describe(delay)})"
    return message


def sentence(job: Json) -> str:
    opening = f"{job['id']} {_VERBS.get(status(job), status(job))}"
    if job["reason"]:
        return f"{opening}: {reason(job)}"
    if job["exit_code"]:
        return f"{opening} with exit code {job['exit_code']}"
    return f"{opening} on {nodelist(job)}" if job["placement"] else opening


def tell_end(job: Json) -> None:
    """Its warnings and how it ended, on stderr."""
    others = [each for each in job["warnings"] if each != reason(job)]
    job_warnings.on_stderr.of_jobs([job | {"warnings": others}])
    say(sentence(job))


def ending(attempt: Json) -> str:
    """How an attempt ended."""
    if attempt["reason"]:
        return str(attempt["reason"]["message"])
    code = f" with exit code {attempt['exit_code']}" if attempt["exit_code"] else ""
    return f"{_VERBS.get(attempt['result'], 'is running')}{code}"


def exit_code(job: Json) -> int:
    """Zero only for a completed job, even if a canceled one caught the signal and exited 0."""
    return 0 if job["result"] == "COMPLETED" else job["exit_code"] or 1
