"""Putting a jobspec in its queue: the queue's name, defaults and nodes are written into it."""

from typing import Any

from skerry.jobspec.errors import Fault
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parse import parse
from skerry.jobspec.wording import quote, suggestion
from skerry.scheduler.queue.rules import Queue, Rules
from skerry.scheduler.submission import JobFaultError

_POINTER = "/attributes/system/queue"
NO_QUEUES = Fault(_POINTER, "has no effect: there is one queue")


def enrol(jobspec: Jobspec, rules: Rules, index: int) -> Jobspec:
    if not rules.queues:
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
    attributes = jobspec.document["attributes"] or {}
    system = attributes.get("system") or {}
    if not (changes := _changes(jobspec, system, queue)):
        return jobspec
    return parse(jobspec.document | {"attributes": attributes | {"system": system | changes}})


def _changes(jobspec: Jobspec, system: dict[str, Any], queue: Queue) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if jobspec.queue is None:
        changes["queue"] = queue.name
    if queue.duration and not jobspec.duration:
        changes["duration"] = queue.duration
    if queue.requires:
        required, own = {"properties": list(queue.requires)}, system.get("constraints")
        changes["constraints"] = {"and": [own, required]} if own else required
    return changes
