"""Reasons other than a lack of resources: limits, caps, fair order, dependencies and retries."""

from collections.abc import Collection
from datetime import UTC, datetime
from itertools import islice
from math import inf

from skerry.jobspec import duration, hostlist, jobid
from skerry.scheduler.model.job import Dependency, Job, JobState
from skerry.scheduler.model.reason import Reason, ReasonCode, UnmetDependency
from skerry.scheduler.queue.quotas import QuotaViolation
from skerry.scheduler.queue.state import Withheld
from skerry.scheduler.queue.view import QueueView
from skerry.scheduler.why import words

_MOST_NAMED = 3  # users, or dependencies
_AWAITED = {
    "afterok": " to complete",
    "afternotok": " to end badly",
    "afterany": " to end",
    "afterarray": " and the rest of its array to end",
    "afterstart": " to start",
    "afterexcept": " to end by an exception",
    "singleton": ", of the same name, to end",
}


def over_limit(job: Job, view: QueueView) -> Reason | None:
    """Return why the rules could never let the job run, or None if they could."""
    queue, grace = view.rules.queues.get(job.attributes.queue or ""), job.attributes.grace
    if grace and grace > (most := view.rules.longest_grace(job.attributes.queue)):
        whose = f"the queue {queue.name}" if queue else "this instance"
        message = (
            f"it asks for a grace of {duration.describe(grace)}, but {whose} allows "
            f"{duration.describe(most)} at most (a queue's limits.grace)"
        )
        reason = _beyond("over_limit", message, "grace", grace, most)
        return reason | {"queue": queue.name} if queue else reason
    if queue is None and not view.has_quota(job):
        return None
    size = view.sizes.least(job.request)
    if queue and not job.request.members:
        asked = job.duration or inf, size.nodes, size.cores, size.gpus, 0, 0
        for resource, most, wanted in zip(queue.limits._fields, queue.limits, asked, strict=True):
            if wanted > most:
                message = (
                    f"it asks for {_amount(resource, wanted)}, but the queue {queue.name} "
                    f"allows a job {_amount(resource, most)} at most"
                )
                reason = _beyond("over_limit", message, resource, wanted, most)
                return reason | {"queue": queue.name}
    if violation := view.violation(job, size, alone=True):
        reason = _beyond_cap("over_limit", violation)
        needs = _amount(violation.resource, violation.wanted)
        return reason | {"message": f"it needs {needs}, but {reason['message']}"}
    return None


def withheld(job: Job, why: Withheld, time_left: float) -> Reason:
    """Return the reason of a job that may not start, whatever room there is."""
    if isinstance(why, QuotaViolation):
        return at_cap(why)
    if why == "preempting":
        message = "preemptible jobs are stopping for more urgent ones, and none starts meanwhile"
        return {"code": why, "message": message}
    left, grace = max(time_left, 0), job.attributes.grace
    more = f" and its grace {duration.describe(grace)}" if grace else ""
    message = (
        f"its time limit is {duration.describe(job.duration)}{more}, but this allocation has "
        f"{words.time_within(int(left))} left; it waits for the next"
    )
    return _beyond(why, message, "duration", job.span, left)


def at_cap(violation: QuotaViolation) -> Reason:
    reason = _beyond_cap("cap", violation) | {"in_use": violation.held}
    held = words.number(violation.held)
    use = "running" if violation.resource == "jobs" else "in use"
    reason["message"] += f", and {held} {'is' if held == '1' else 'are'} {use}"
    if violation.wanted != 1:
        reason["message"] += f"; it needs {words.number(violation.wanted)}"
    if violation.behind:
        reason["behind"] = ahead = jobid.encode(violation.behind.id)
        reason["message"] += f"; the rest is kept for {ahead}, which is ahead of it"
    return reason


def partner_not_ready(partner: Job) -> Reason:
    name = jobid.encode(partner.id)
    waits = "waits for a dependency" if partner.state is JobState.DEPEND else "is held"
    state = waits if partner.allocation is None else "has not stopped yet"
    return {"code": "group", "job": name, "message": f"it starts with {name}, which {state}"}


def dependent(unmet: Collection[Dependency], namesake: int, now: float) -> Reason:
    """Return the reason of a job with open dependencies. A singleton waits for its `namesake`."""
    named: list[UnmetDependency] = []
    clauses = []
    for scheme, value in islice(unmet, _MOST_NAMED):
        if scheme == "begin-time":
            named.append({"scheme": scheme, "time": value})
            clauses.append(_until(value, now))
        else:
            other = jobid.encode(namesake if scheme == "singleton" else int(value))
            named.append({"scheme": scheme, "job": other})
            clauses.append(f"for {other}{_AWAITED[scheme]} ({scheme})")
    if len(unmet) > len(named):
        clauses.append(f"for {len(unmet) - len(named):,} more")
    reason: Reason = {"code": "dependency", "message": f"it waits {words.series(clauses)}"}
    return reason | {"waiting_for": named, "unmet": len(unmet), "estimated_start": None}


def retry_delay(job: Job, now: float) -> Reason | None:
    """Return the reason of a job that pauses after a failure, or None if it does not."""
    if not job.setback or job.setback.paused_until is None:
        return None
    retry = f"before retry {job.retried} of {job.attributes.retry.times}"
    why = "before it tries again" if job.is_void else retry
    return _backing_off("retry_delay", job.setback.paused_until, now, why)


def retry_elsewhere(job: Job, now: float) -> Reason | None:
    """Return the reason of a job that fits but avoids some nodes, or None if it avoids none."""
    if not job.setback or job.setback.wary_until is None:
        return None
    why = f"for a node other than {hostlist.encode(job.setback.failed_on)}, where it has failed"
    return _backing_off("retry_elsewhere", job.setback.wary_until, now, why)


def with_last_attempt(reason: Reason, job: Job) -> Reason:
    """Return the reason, with how the job's last attempt ended if it was queued again."""
    if (ending := job.reason) is None:
        return reason
    if job.is_void:
        what, why = f"could not start on {ending['node']}", ending["message"]
    else:
        what, why = "ended", ending["code"].replace("_", " ")
    message = f"{reason['message']}; attempt {job.attempt} {what}, and it is queued again ({why})"
    return reason | {"previous": ending["code"], "message": message}


def with_queue(reason: Reason, job: Job, view: QueueView) -> Reason:
    """Add the job's named queue to the reason, in place."""
    if queue := view.rules.queues.get(job.attributes.queue or ""):
        reason["queue"] = queue.name
        if queue.requires:
            needed = words.series(queue.requires)
            reason["message"] += f"; its queue, {queue.name}, has only the nodes with {needed}"
    return reason


def with_users_ahead(reason: Reason, job: Job, view: QueueView) -> Reason:
    """Add the users whose jobs go first to the reason, in place."""
    if ahead := view.users_ahead_of(job)[:_MOST_NAMED]:
        reason["users_ahead"] = ahead
        users, own = words.series(ahead), job.attributes.user
        reason["message"] += f"; the jobs of {users} go first, since {own} has used more of late"
    return reason


def _backing_off(code: ReasonCode, until: float, now: float, why: str) -> Reason:
    message = f"it waits {_until(until, now)}, {why}"
    return {"code": code, "until": until, "estimated_start": None, "message": message}


def _until(moment: float, now: float) -> str:
    left = duration.describe(max(round(moment - now), 1))
    return f"until {datetime.fromtimestamp(int(moment), UTC):%F %T} UTC, which is in {left}"


def _beyond_cap(code: ReasonCode, violation: QuotaViolation) -> Reason:
    (kind, name), resource, cap, _, wanted, _ = violation
    subject = {"user": name, "queue": f"the queue {name}", "copies": "its submission"}[kind]
    message = f"{subject} may have {_amount(resource, cap)} at once"
    reason = _beyond(code, message, resource, wanted, cap) | {"scope": kind}
    if kind != "copies":
        reason[kind] = str(name)
    return reason


def _beyond(code: ReasonCode, message: str, resource: str, wanted: float, limit: float) -> Reason:
    reason: Reason = {"code": code, "message": message, "resource": resource.removesuffix("s")}
    return reason | {"requested": None if wanted == inf else wanted, "limit": limit}


def _amount(resource: str, amount: float) -> str:
    if resource == "duration":
        return duration.describe(amount) if amount < inf else "no time limit"
    return f"{words.number(amount)} {words.noun(resource[:-1])}{'' if amount == 1 else 's'}"
