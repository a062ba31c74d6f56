"""Reasons that come from rules, not from a lack of resources: limits, caps and fair order."""

from math import inf

from skerry.jobspec import duration, jobid
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.reason import Reason, ReasonCode
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.queue.quotas import QuotaViolation
from skerry.scheduler.why import words

_USERS_NAMED = 3


def over_limit(job: Job, planner: BackfillScheduler) -> Reason | None:
    """Why the rules could never let this job run."""
    queue = planner.rules.queues.get(job.attributes.queue or "")
    if (grace := job.attributes.grace) and grace > (
        most := planner.rules.longest_grace(job.attributes.queue)
    ):
        whose = f"the queue {queue.name}" if queue else "this instance"
        message = (
            f"it asks for a grace of {duration.describe(grace)}, but {whose} allows "
            f"{duration.describe(most)} at most (a queue's limits.grace)"
        )
        reason = _beyond("over_limit", message, "grace", grace, most)
        return reason | {"queue": queue.name} if queue else reason
    if queue is None and not planner.rationing.tally.covers(job):
        return None
    size = planner.rationing.sizes.least(job.request)
    if queue and not job.request.members:
        asked = job.duration or inf, size.nodes, size.cores, size.gpus, 0
        for resource, most, wanted in zip(queue.limits._fields, queue.limits, asked, strict=True):
            if wanted > most:
                message = (
                    f"it asks for {_amount(resource, wanted)}, but the queue {queue.name} "
                    f"allows a job {_amount(resource, most)} at most"
                )
                reason = _beyond("over_limit", message, resource, wanted, most)
                return reason | {"queue": queue.name}
    if breach := planner.rationing.tally.breach(job, size, alone=True):
        message = f"it needs {_amount(breach.resource, breach.wanted)}, but {_cap(breach)}"
        return _beyond_cap("over_limit", message, breach)
    return None


def at_cap(breach: QuotaViolation) -> Reason:
    held = words.number(breach.held)
    use = "running" if breach.resource == "jobs" else "in use"
    message = f"{_cap(breach)}, and {held} {'is' if held == '1' else 'are'} {use}"
    if breach.wanted != 1:
        message += f"; it needs {words.number(breach.wanted)}"
    reason = _beyond_cap("cap", message, breach) | {"in_use": breach.held}
    if breach.behind:
        reason["behind"] = ahead = jobid.encode(breach.behind.id)
        reason["message"] = f"{message}; the rest is kept for {ahead}, which is ahead of it"
    return reason


def out_of_time(job: Job, left: float) -> Reason:
    left = max(left, 0)
    grace = (
        f" and its grace {duration.describe(job.attributes.grace)}" if job.attributes.grace else ""
    )
    message = (
        f"its time limit is {duration.describe(job.duration)}{grace}, but this allocation has "
        f"{words.time_within(int(left))} left; it waits for the next"
    )
    return _beyond("no_time_left", message, "duration", job.span, left)


def with_queue(reason: Reason, job: Job, planner: BackfillScheduler) -> Reason:
    if queue := planner.rules.queues.get(job.attributes.queue or ""):
        reason["queue"] = queue.name
        if queue.requires:
            needed = words.series(queue.requires)
            reason["message"] += f"; its queue, {queue.name}, has only the nodes with {needed}"
    return reason


def with_users_ahead(reason: Reason, job: Job, planner: BackfillScheduler) -> Reason:
    if ahead := planner.users_ahead_of(job)[:_USERS_NAMED]:
        reason["users_ahead"] = ahead
        reason["message"] += (
            f"; the jobs of {words.series(ahead)} go first, since {job.attributes.user} "
            "has used more of late"
        )
    return reason


def _cap(breach: QuotaViolation) -> str:
    kind, name = breach.scope
    subject = {"user": name, "queue": f"the queue {name}", "copies": "its submission"}[kind]
    return f"{subject} may have {_amount(breach.resource, breach.cap)} at once"


def _beyond_cap(code: ReasonCode, message: str, breach: QuotaViolation) -> Reason:
    kind, name = breach.scope
    reason = _beyond(code, message, breach.resource, breach.wanted, breach.cap) | {"scope": kind}
    if kind != "copies":
        reason[kind] = str(name)
    return reason


def _beyond(code: ReasonCode, message: str, resource: str, wanted: float, limit: float) -> Reason:
    return {
        "code": code,
        "resource": resource.removesuffix("s"),
        "requested": None if wanted == inf else wanted,
        "limit": limit,
        "message": message,
    }


def _amount(resource: str, amount: float) -> str:
    if resource == "duration":
        return duration.describe(amount) if amount < inf else "no time limit"
    return f"{words.number(amount)} {words.noun(resource[:-1])}{'' if amount == 1 else 's'}"
