"""What an instance's script leaves behind: jobs that are unfinished, or have failed.

`skerry start` and nested instances judge them alike.
"""

from collections.abc import Collection, Iterable
from itertools import islice

from skerry.jobspec import jobid
from skerry.scheduler.model.job import Failure, Job, Result, exit_code
from skerry.scheduler.queue.dependencies import ENDINGS
from skerry.scheduler.why import words

_MOST_NAMED = 5
_MESSAGE_LENGTH = 400  # The reason of a nested instance quotes those of its own jobs.
_HANDLERS = ("afternotok", "afterexcept")


def failure_of(job: Job) -> Failure | None:
    """Return how an ended job failed, or None if it ended as its instance's script meant."""
    reason = job.reason
    if job.result in (None, Result.COMPLETED) or reason is None or reason.get("by_script"):
        return None
    if reason["code"] == "dependency" and reason["scheme"] in _HANDLERS:
        return None  # It was there for a failure that did not come.
    code, message = exit_code(job.status) if job.status else 1, reason["message"][:_MESSAGE_LENGTH]
    return Failure(job.id, job.name, job.result, code, message)


def counted(failures: Iterable[Failure]) -> list[Failure]:
    """Return the failures that fail a script: those that no wait has told it of."""
    return [failure for failure in failures if not failure.is_reaped]


def describe_failures(failures: Collection[Failure]) -> str:
    clauses = (
        f"{jobid.encode(each.job)} ({each.name}) {ENDINGS[each.result]}: {each.message}"
        for each in failures
    )
    jobs = words.quantity("job", len(failures))
    return f"{jobs} did not complete: {_some(clauses, len(failures), '; ')}"


def describe_canceled(jobs: Collection[Job]) -> str:
    names = (f"{jobid.encode(job.id)} ({job.name})" for job in jobs)
    count, verb = words.quantity("job", len(jobs)), "was" if len(jobs) == 1 else "were"
    which = _some(names, len(jobs), ", ")
    return f"the script ended without waiting, so {count} {verb} canceled: {which}"


def _some(items: Iterable[str], count: int, separator: str) -> str:
    more = [f"and {count - _MOST_NAMED:,} more"] * (count > _MOST_NAMED)
    return separator.join([*islice(items, _MOST_NAMED), *more])
