"""A job's event log, in Flux's format (RFC 18 and RFC 21)."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NotRequired, TypedDict, get_args

import msgspec

from skerry.scheduler.model.job import MAX_URGENCY

# fmt: off
EventName = Literal[
    "submit", "validate", "dependency-add", "dependency-remove", "depend", "priority", "urgency",
    "jobspec-update", "alloc", "start", "exception", "finish", "release", "free", "requeue",
    "clean", "resource-update", "memo", "signal",
]
# fmt: on
EVENT_NAMES: tuple[EventName, ...] = get_args(EventName)
Context = Mapping[str, str | float | bool]

KEY_FIELD = "idempotency-key"  # of the `memo` that follows an addition to a time limit

_EXPEDITED_PRIORITY = 2**32 - 1


class LogEntry(TypedDict):
    """One line of an event log."""

    timestamp: float
    name: EventName
    context: NotRequired[Context]


def submission_entries(at: float, uid: int, urgency: int, *, depends: bool) -> list[LogEntry]:
    """Return a log's first entries, which follow from the job's row and so are not stored."""
    submit = {"userid": uid, "urgency": urgency, "flags": 0, "version": 1}
    entries: list[LogEntry] = [
        {"timestamp": at, "name": "submit", "context": submit},
        {"timestamp": at, "name": "validate"},
        {"timestamp": at, "name": "depend"},
        {"timestamp": at, "name": "priority", "context": priority_context(urgency)},
    ]
    return entries[:2] if depends else entries


def priority_context(urgency: int) -> Context:
    return {"priority": _EXPEDITED_PRIORITY if urgency == MAX_URGENCY else urgency}


as_lines: Callable[[Iterable[LogEntry]], bytes] = msgspec.json.Encoder().encode_lines
