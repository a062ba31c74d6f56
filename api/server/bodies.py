"""Request bodies, JSON or YAML, read into what they ask for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from skerry.api.server.body_limits import rationed
from skerry.api.server.fields import optional_text, read_mapping, whole_number
from skerry.jobspec import duration
from skerry.jobspec.errors import Fault, JobspecError, located
from skerry.jobspec.limits import DURATION
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import load, take
from skerry.jobspec.template import COPY_NUMBER
from skerry.scheduler.model.job import HOLD_URGENCY, MAX_URGENCY, Together
from skerry.scheduler.service import limits

_MAX_COPY_NUMBER = 2**31 - 1
_GROUP_JOBS = 256  # Each try at placing a group places them all.


class Bulk(NamedTuple):
    jobspecs: list[Jobspec]
    copies: Sequence[int] | None
    pointer: str  # to a jobspec in the body, with {} for its index
    together: Together | None = None
    max_running: int = 0


class Change(NamedTuple):
    urgency: int | None = None
    duration: float | None = None


def read_jobspec(body: bytes) -> Jobspec:
    return _supported(load(body))


def read_bulk(body: bytes, most: int = limits.BULK_JOBS) -> Bulk:
    fields = read_mapping(body, ("jobspecs", "jobspec", "copies", "cc", "together", "max_running"))
    if ("jobspecs" in fields) == ("jobspec" in fields):
        raise JobspecError.at("", 'expected either "jobspecs", or "jobspec" with "copies"')
    if "jobspecs" in fields:
        if "copies" in fields:
            raise JobspecError.at("/copies", 'goes with "jobspec", not with "jobspecs"')
        jobspecs = _jobspec_list(fields["jobspecs"], most)
        numbers = _copy_numbers(fields.get("cc"), len(jobspecs))
        return _tied(Bulk(jobspecs, numbers, "/jobspecs/{}"), fields)
    count = whole_number(fields.get("copies", 1), "/copies", 1, most)
    jobspec = _jobspec_at("/jobspec", fields["jobspec"])
    _check_numbering(jobspec)
    copies = _copy_numbers(fields.get("cc"), count) or range(count)
    return _tied(Bulk([jobspec] * count, copies, "/jobspec"), fields)


def _check_numbering(jobspec: Jobspec) -> None:
    """With `{cc}` left as it is, all copies would do the same work, or write the same file."""
    shell = jobspec.shell
    words = [word for task in jobspec.tasks for word in task.command]
    if any("_JOB_CC" in word for word in words):  # Then it is the program's own, as in f"{cc}".
        words = []
    for text in *words, shell.stdin, shell.stdout.path, shell.stderr.path:
        if text and COPY_NUMBER.search(text):
            raise JobspecError.at(
                "/jobspec", "{cc} is filled in only on the command line; read SKERRY_JOB_CC"
            )


def _tied(bulk: Bulk, fields: dict[str, Any]) -> Bulk:
    together, most = fields.get("together"), fields.get("max_running")
    if together is None or together is False:
        cap = 0 if most is None else whole_number(most, "/max_running", 1, limits.BULK_JOBS)
        return bulk._replace(max_running=cap)
    if together is not True and together != "same-node":
        raise JobspecError.at("/together", 'expected true, false or "same-node"')
    if most is not None:
        raise JobspecError.at("/max_running", "the jobs of a group all run at once")
    if len(bulk.jobspecs) > _GROUP_JOBS:
        raise JobspecError.at("/together", f"a group may have {_GROUP_JOBS} jobs at most")
    return bulk._replace(together="anywhere" if together is True else "same-node")


def read_change(body: bytes) -> Change:
    fields = read_mapping(body, Change._fields)
    urgency, limit = fields.get("urgency"), fields.get("duration")
    if urgency is None and limit is None:
        raise JobspecError.at("", "expected a new 'urgency' or 'duration'")
    if urgency is not None:
        urgency = whole_number(urgency, "/urgency", HOLD_URGENCY, MAX_URGENCY)
    if isinstance(limit, str):
        with located("/duration"):
            limit = duration.parse_limit(limit, "s")
        limit = 0 if limit == math.inf else limit
    if limit is not None and (type(limit) not in (int, float) or not 0 <= limit <= DURATION):
        raise JobspecError.at(
            "/duration", f"expected seconds up to {DURATION}, or a time such as 30m"
        )
    return Change(urgency, None if limit is None else float(limit))


def read_fit(body: bytes) -> Bulk:
    return read_bulk(body, limits.FIT_JOBS)


def read_drain_reason(body: bytes) -> str:
    reason = read_mapping(body, ("reason",)).get("reason") if body.strip() else None
    return optional_text(reason, "/reason", limits.DRAIN_REASON) or "no reason was given"


def _jobspec_list(items: object, most: int) -> list[Jobspec]:
    if not isinstance(items, list) or not 1 <= len(items) <= most:
        raise JobspecError.at("/jobspecs", f"expected a list of 1 to {most:,} jobspecs")
    in_time = rationed(items, limits.DECODE_SECONDS)
    return [_jobspec_at(f"/jobspecs/{index}", item) for index, item in enumerate(in_time)]


def _jobspec_at(pointer: str, data: object) -> Jobspec:
    try:
        return _supported(take(data))
    except JobspecError as error:
        faults = (Fault(pointer + fault.pointer, fault.message) for fault in error.faults)
        raise JobspecError(faults) from None


def _supported(jobspec: Jobspec) -> Jobspec:
    if jobspec.unsupported:
        raise JobspecError(jobspec.unsupported)
    return jobspec


def _copy_numbers(numbers: object, count: int) -> list[int] | None:
    if numbers is None:
        return None
    if not isinstance(numbers, list) or len(numbers) != count:
        raise JobspecError.at(
            "/cc", f"expected a list with one number for each of the {count:,} jobs"
        )
    return [whole_number(n, f"/cc/{i}", 0, _MAX_COPY_NUMBER) for i, n in enumerate(numbers)]
