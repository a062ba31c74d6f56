"""Request bodies, JSON or YAML, read into jobspecs that Skerry can honour."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from skerry.api.server import limits
from skerry.api.server.effort import rationed
from skerry.api.server.problems import faults_under
from skerry.jobspec import document, duration
from skerry.jobspec.errors import Fault, JobspecError, located
from skerry.jobspec.limits import DURATION
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import load, take
from skerry.jobspec.wording import pointer_to, quote, suggestion
from skerry.scheduler.job import HOLD_URGENCY, MAX_URGENCY, Together
from skerry.scheduler.store.tokens import Role

_MAX_COPY_NUMBER = 2**31 - 1
_GROUP_JOBS = 256  # Each try at placing a group places them all.
_USER_NAME = re.compile(r"\w[\w.@$\\-]{0,63}")  # Active Directory's names hold @, $ and \


class Bulk(NamedTuple):
    jobspecs: list[Jobspec]
    copies: Sequence[int] | None
    together: Together | None = None
    max_running: int = 0


class Change(NamedTuple):
    urgency: int | None = None
    duration: float | None = None


class NewToken(NamedTuple):
    user: str
    role: Role
    label: str | None
    lifetime: float | None


def read_jobspec(body: bytes) -> Jobspec:
    return _supported(load(body))


def read_bulk(body: bytes) -> Bulk:
    fields = _mapping(body, ("jobspecs", "jobspec", "copies", "cc", "together", "max_running"))
    if ("jobspecs" in fields) == ("jobspec" in fields):
        raise _invalid("", 'expected either "jobspecs", or "jobspec" with "copies"')
    if "jobspecs" in fields:
        if "copies" in fields:
            raise _invalid("/copies", 'goes with "jobspec", not with "jobspecs"')
        jobspecs = _jobspec_list(fields["jobspecs"], limits.BULK_JOBS)
        return _tied(Bulk(jobspecs, _copy_numbers(fields.get("cc"), len(jobspecs))), fields)
    count = _whole_number(fields.get("copies", 1), "/copies", 1, limits.BULK_JOBS)
    jobspec = _jobspec_at("/jobspec", fields["jobspec"])
    copies = _copy_numbers(fields.get("cc"), count) or range(count)
    return _tied(Bulk([jobspec] * count, copies), fields)


def _tied(bulk: Bulk, fields: dict[str, Any]) -> Bulk:
    together, most = fields.get("together"), fields.get("max_running")
    if together is None or together is False:
        cap = 0 if most is None else _whole_number(most, "/max_running", 1, limits.BULK_JOBS)
        return bulk._replace(max_running=cap)
    if together is not True and together != "same-node":
        raise _invalid("/together", 'expected true, false or "same-node"')
    if most is not None:
        raise _invalid("/max_running", "the jobs of a group all run at once")
    if len(bulk.jobspecs) > _GROUP_JOBS:
        raise _invalid("/together", f"a group may have {_GROUP_JOBS} jobs at most")
    return bulk._replace(together="anywhere" if together is True else "same-node")


def read_change(body: bytes) -> Change:
    fields = _mapping(body, Change._fields)
    urgency, limit = fields.get("urgency"), fields.get("duration")
    if urgency is None and limit is None:
        raise _invalid("", "expected a new 'urgency' or 'duration'")
    if urgency is not None:
        urgency = _whole_number(urgency, "/urgency", HOLD_URGENCY, MAX_URGENCY)
    if isinstance(limit, str):
        with located("/duration"):
            limit = duration.parse(limit)
        limit = 0 if limit == math.inf else limit
    if limit is not None and (type(limit) not in (int, float) or not 0 <= limit <= DURATION):
        raise _invalid("/duration", f"expected seconds up to {DURATION}, or a time such as 30m")
    return Change(urgency, None if limit is None else float(limit))


def read_fit(body: bytes) -> list[Jobspec]:
    return _jobspec_list(_mapping(body, ("jobspecs",)).get("jobspecs"), limits.FIT_JOBS)


def read_drain_reason(body: bytes) -> str:
    reason = _mapping(body, ("reason",)).get("reason") if body.strip() else None
    return _text(reason, "/reason", limits.DRAIN_REASON) or "no reason was given"


def read_new_token(body: bytes) -> NewToken:
    fields = _mapping(body, NewToken._fields)
    user, role = fields.get("user"), fields.get("role", Role.USER)
    if not (isinstance(user, str) and _USER_NAME.fullmatch(user)):
        raise _invalid("/user", "expected a user's name: up to 64 letters, digits and ._-@$")
    if role not in list(Role):
        raise _invalid("/role", f"expected one of: {', '.join(Role)}")
    label = _text(fields.get("label"), "/label", limits.TOKEN_LABEL)
    return NewToken(user, Role(role), label, _lifetime(fields.get("lifetime")))


def _lifetime(written: object) -> float | None:
    if written is None:
        return None
    # A bare number is minutes in `skerry submit -t` and seconds in a jobspec.
    if isinstance(written, str) and written[-1:].isalpha():
        with located("/lifetime"):
            if 0 < (seconds := duration.parse(written)) <= DURATION:
                return seconds
    raise _invalid("/lifetime", "expected a time above zero with a unit, such as 90d or 12h")


def _text(value: object, pointer: str, most: int) -> str | None:
    if value is None or (isinstance(value, str) and len(value) <= most):
        return value
    raise _invalid(pointer, f"expected text of at most {most:,} characters")


def _mapping(body: bytes, keys: Collection[str]) -> dict[str, Any]:
    fields = document.read(body)
    if not isinstance(fields, dict):
        raise _invalid("", f"expected a mapping with {' or '.join(map(repr, keys))}")
    for key in fields:
        if key not in keys:
            raise _invalid(
                pointer_to("", key), f"unknown key {quote(key)}; {suggestion(key, keys)}"
            )
    return fields


def _jobspec_list(items: object, most: int) -> list[Jobspec]:
    if not isinstance(items, list) or not 1 <= len(items) <= most:
        raise _invalid("/jobspecs", f"expected a list of 1 to {most:,} jobspecs")
    in_time = rationed(items, limits.DECODE_SECONDS)
    return [_jobspec_at(f"/jobspecs/{index}", item) for index, item in enumerate(in_time)]


def _jobspec_at(pointer: str, data: object) -> Jobspec:
    try:
        return _supported(take(data))
    except JobspecError as error:
        raise faults_under(pointer, error.faults) from None


def _supported(jobspec: Jobspec) -> Jobspec:
    if jobspec.unsupported:
        raise JobspecError(jobspec.unsupported)
    return jobspec


def _copy_numbers(numbers: object, count: int) -> list[int] | None:
    if numbers is None:
        return None
    if not isinstance(numbers, list) or len(numbers) != count:
        raise _invalid("/cc", f"expected a list with one number for each of the {count:,} jobs")
    return [_whole_number(n, f"/cc/{i}", 0, _MAX_COPY_NUMBER) for i, n in enumerate(numbers)]


def _whole_number(value: object, pointer: str, least: int, most: int) -> int:
    if (type(value) is int or type(value) is float) and least <= value <= most and value % 1 == 0:
        return int(value)
    raise _invalid(pointer, f"expected a whole number from {least} to {most:,}")


def _invalid(pointer: str, message: str) -> JobspecError:
    return JobspecError([Fault(pointer, message)])
