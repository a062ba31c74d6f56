"""A shared machine's rules, from the config file.

[queues.NAME]   default, requires, defaults.duration; `limits` on one job, `caps` on all that run
[caps.USER]     on all that a user runs at once; the user "*" is everyone without a table
[fairness]      half-life, of the recent use by which users take turns
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from types import MappingProxyType
from typing import Any, NamedTuple

import orjson

from skerry.jobspec import constraint, duration, limits, stencil
from skerry.jobspec.errors import Fault, FormatError, quote, suggestion
from skerry.jobspec.model import Jobspec
from skerry.scheduler.graph import fields
from skerry.scheduler.graph.fields import located, optional
from skerry.scheduler.model.job import USUAL_GRACE, JobAttributes
from skerry.scheduler.model.submission import JobFaultError

RULE_KEYS = ("queues", "caps", "fairness")
DEFAULT_HALF_LIFE = 86400.0
EVERYONE = "*"
_LONGEST_GRACE = 600.0  # unless a queue says. A cancel or a preemption may have to wait so long.

_QUEUE_NAME = re.compile(r"\w[\w.-]{0,63}")
_amount = fields.whole(0, limits.COUNT)
_POINTER = "/attributes/system/queue"
NO_QUEUES = Fault(_POINTER, "has no effect: there is one queue")
_System = dict[str, Any]  # a jobspec's attributes.system


class Caps(NamedTuple):
    """The most that may run at once, in the order of `Size`."""

    jobs: float = inf
    cores: float = inf
    gpus: float = inf


class Limits(NamedTuple):
    """The most that one job may ask for."""

    duration: float = inf
    nodes: float = inf
    cores: float = inf
    gpus: float = inf
    grace: float = inf  # if so, `Rules.longest_grace` has the default
    detach_timeout: float = inf  # also for a terminal that gives none


class Queue(NamedTuple):
    """A named queue."""

    name: str
    is_default: bool = False
    requires: tuple[str, ...] = ()  # properties of the nodes that its jobs get
    duration: float = 0.0  # for a job that gives none
    limits: Limits = Limits()
    caps: Caps | None = None


class Rules(NamedTuple):
    """One instance's queues, caps and fair order."""

    queues: Mapping[str, Queue] = MappingProxyType({})
    user_caps: Mapping[str, Caps] = MappingProxyType({})
    half_life: float = 0.0  # of recent use; 0 keeps users in the order of submission
    # What a nested instance takes over from its owner:
    grace: float | None = None  # for a job that gives none
    grace_limit: float = _LONGEST_GRACE

    def longest_grace(self, queue: str | None) -> float:
        most = self.queues[queue].limits if queue and queue in self.queues else Limits()
        if most.grace < inf:
            return most.grace
        # A grace must not be a way round a short time limit.
        return min(self.grace_limit, max(most.duration, USUAL_GRACE))

    def inside(self, owner: JobAttributes) -> "Rules":
        """Return the rules of the instance that a job owns."""
        return Rules(grace=owner.grace, grace_limit=self.longest_grace(owner.queue))


def read_rules(tables: Mapping[str, Any]) -> Rules:
    """Read the rules. An error names the table and the key, but not the config file."""
    top = dict(tables)
    queues = {}
    for name, table in (optional(top, "queues", fields.mapping, None) or {}).items():
        with located(f"the queue {quote(name)}"):
            queues[name] = _queue(name, table)
    defaults = [name for name, queue in queues.items() if queue.is_default]
    if len(defaults) > 1:
        raise FormatError(f"only one queue can be the default, not {' and '.join(defaults)}")
    if len(queues) == 1:
        queues = {name: queue._replace(is_default=True) for name, queue in queues.items()}
    given = optional(top, "caps", fields.mapping, None) or {}
    user_caps: dict[str, Caps] = {}
    for user in sorted(given, key=lambda user: user != EVERYONE):
        with located(f"the caps of {quote(user)}"):
            if user in Caps._fields and not isinstance(given[user], dict):
                raise FormatError(f'expected a table for each user, or [caps."{EVERYONE}"] for all')
            user_caps[user] = _caps(given[user], user_caps.get(EVERYONE, Caps()))
    return Rules(queues, user_caps, optional(top, "fairness", _half_life, DEFAULT_HALF_LIFE))


def _half_life(table: Any) -> float:
    fields.refuse_unknown(table, ("half-life",))
    if table.get("half-life") == "off":
        return 0.0
    return min(optional(table, "half-life", _duration, DEFAULT_HALF_LIFE), limits.DURATION)


def _queue(name: str, table: Any) -> Queue:
    if not _QUEUE_NAME.fullmatch(name):
        raise FormatError("a name is up to 64 letters, digits and ._-")
    fields.refuse_unknown(table, ("default", "requires", "defaults", "limits", "caps"))
    most = optional(table, "limits", _limits, Limits())
    seconds = optional(table, "defaults", _default_duration, None) or most.duration
    if seconds > most.duration:
        raise FormatError("its default duration is over its limit")
    is_default = optional(table, "default", _switch, False)
    requires = tuple(optional(table, "requires", _properties, ()))
    caps = optional(table, "caps", lambda given: _caps(given, Caps()), None)
    return Queue(name, is_default, requires, 0.0 if seconds == inf else seconds, most, caps)


def _caps(table: Any, inherited: Caps) -> Caps:
    fields.refuse_unknown(table, Caps._fields)
    return Caps(*(optional(table, key, _cap, most) for key, most in inherited._asdict().items()))


def _cap(value: Any) -> float:
    return inf if value in (inf, "inf") else _amount(value)


def _limits(table: Any) -> Limits:
    fields.refuse_unknown(table, [name.replace("_", "-") for name in Limits._fields])
    amounts = (optional(table, key, _cap, inf) for key in ("nodes", "cores", "gpus"))
    seconds = optional(table, "duration", _duration, inf)
    grace = optional(table, "grace", _grace, inf)
    detached = optional(table, "detach-timeout", _duration, inf)
    return Limits(seconds, *amounts)._replace(grace=grace, detach_timeout=detached)


def _grace(value: Any) -> float:
    if (seconds := _duration(value)) == inf:
        raise FormatError("with no limit on its grace, a job could not be canceled")
    return seconds


def _default_duration(table: Any) -> float | None:
    fields.refuse_unknown(table, ("duration",))
    return optional(table, "duration", _duration, None)


def _duration(value: Any) -> float:
    # A bare number is minutes in `skerry submit -t` and seconds in a jobspec.
    if isinstance(value, str) and (value[-1:].isalpha() or re.search(r"\d[:-]\d", value)):
        seconds = duration.parse_limit(value)
        if seconds <= limits.DURATION or (seconds == inf and value.isalpha()):
            return seconds
    raise fields.unexpected(value, 'a time above zero with a unit, such as "30m"')


def _properties(value: Any) -> list[str]:
    names = fields.texts(value)
    for name in names:
        constraint.check_property_name(name.removeprefix("^"))
    return names


def _switch(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise fields.unexpected(value, "true or false, without quotes")


def apply_queue_defaults(jobspec: Jobspec, rules: Rules, index: int) -> Jobspec:
    """Return the jobspec with its queue's name, defaults and nodes written into it."""
    if not rules.queues:
        if jobspec.grace is None and rules.grace is not None:
            grace = min(rules.grace, rules.grace_limit)
            jobspec = _changed(jobspec, lambda _: {"grace": grace})
        if jobspec.queue is None:
            return jobspec
        return jobspec._replace(queue=None, warnings=(*jobspec.warnings, NO_QUEUES))
    default = next((queue for queue in rules.queues.values() if queue.is_default), None)
    queue = default if jobspec.queue is None else rules.queues.get(jobspec.queue)
    if queue is None:
        problem = "no queue is the default"
        if jobspec.queue is not None:
            problem = f"there is no queue {quote(jobspec.queue)}"
        hint = suggestion(jobspec.queue or "", rules.queues)
        raise JobFaultError(index, _POINTER, f"{problem}; {hint}")
    if (jobspec.detach_timeout or 0) > (most := queue.limits.detach_timeout):
        why = f"the queue {quote(queue.name)} allows at most {duration.describe(most)}"
        raise JobFaultError(index, "/attributes/system/detach-timeout", why)
    return _changed(jobspec, partial(_changes, jobspec, queue))


def _changed(jobspec: Jobspec, changes_to: Callable[[_System], _System]) -> Jobspec:
    document = orjson.loads(jobspec.json)
    attributes = document["attributes"] or {}
    system = attributes.get("system") or {}
    if not (changes := changes_to(system)):
        return jobspec
    document["attributes"] = attributes | {"system": system | changes}
    return stencil.load(orjson.dumps(document))


def _changes(jobspec: Jobspec, queue: Queue, system: _System) -> _System:
    changes: _System = {}
    if jobspec.queue is None:
        changes["queue"] = queue.name
    # Flux writes 0 for a limit that nobody gave, so asking for none takes a word of its own.
    if queue.duration and not jobspec.duration and not system.get("unlimited"):
        changes["duration"] = queue.duration
    if jobspec.grace is None and queue.limits.grace < USUAL_GRACE:
        changes["grace"] = queue.limits.grace
    if jobspec.detach_timeout is None and queue.limits.detach_timeout < inf:
        changes["detach-timeout"] = queue.limits.detach_timeout
    if queue.requires:
        required, own = {"properties": list(queue.requires)}, system.get("constraints")
        changes["constraints"] = {"and": [own, required]} if own else required
    return changes
