"""Putting a jobspec in its queue: the queue's name, defaults and nodes are written into it."""

from typing import Any

from skerry.jobspec.errors import Fault
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import parse
from skerry.jobspec.wording import quote, suggestion
from skerry.scheduler.model.job import USUAL_GRACE
from skerry.scheduler.model.submission import JobFaultError
from skerry.scheduler.queue.rules import Queue, Rules

_POINTER = "/attributes/system/queue"
NO_QUEUES = Fault(_POINTER, "has no effect: there is one queue")


def apply_queue_defaults(jobspec: Jobspec, rules: Rules, index: int) -> Jobspec:
    if not rules.queues:
        if jobspec.grace is None and rules.grace is not None:
            jobspec = _changed(jobspec, {"grace": min(rules.grace, rules.grace_limit)})
        if jobspec.queue is None:
            return jobspec
        return jobspec._replace(queue=None, warnings=(*jobspec.warnings, NO_QUEUES))
    queue = rules.default_queue if jobspec.queue is None else rules.queues.get(jobspec.queue)
    if queue is None:
        problem = "no queue is the default"
        if jobspec.queue is not None:
            problem = f"there is no queue {quote(jobspec.queue)}"
        hint = suggestion(jobspec.queue or "", rules.queues)
        raise JobFaultError(index, _POINTER, f"{problem}; {hint}")
    changes = _changes(jobspec, queue)
    return _changed(jobspec, changes) if changes else jobspec


def _system(jobspec: Jobspec) -> dict[str, Any]:
    return (jobspec.document["attributes"] or {}).get("system") or {}


def _changed(jobspec: Jobspec, changes: dict[str, Any]) -> Jobspec:
    attributes = (jobspec.document["attributes"] or {}) | {"system": _system(jobspec) | changes}
    return parse(jobspec.document | {"attributes": attributes})


def _changes(jobspec: Jobspec, queue: Queue) -> dict[str, Any]:
    system = _system(jobspec)
    changes: dict[str, Any] = {}
    if jobspec.queue is None:
        changes["queue"] = queue.name
    # Flux writes 0 for a limit that nobody gave, so asking for none takes a word of its own.
    if queue.duration and not jobspec.duration and not system.get("unlimited"):
        changes["duration"] = queue.duration
    if jobspec.grace is None and queue.limits.grace < USUAL_GRACE:
        changes["grace"] = queue.limits.grace
    if queue.requires:
        required, own = {"properties": list(queue.requires)}, system.get("constraints")
        changes["constraints"] = {"and": [own, required]} if own else required
    return changes
