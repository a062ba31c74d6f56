"""Why a job waits or is refused. Worked out only when someone asks, and once for equal jobs."""

from math import inf, nextafter

from skerry.jobspec import jobid
from skerry.jobspec.model import Request
from skerry.scheduler.model.job import HOLD_URGENCY, Job
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.queue.view import QueueView
from skerry.scheduler.why import rules, shortage
from skerry.scheduler.why.fit_check import FitCheck

_MOST_KEPT = 4096
_UNEXPLAINED: Reason = {
    "code": "unexplained",
    "message": "this list has too many different jobs to explain them all; ask about this one",
}


class Explainer:
    """Gives the reasons of one instance's jobs."""

    def __init__(self, queue: QueueView) -> None:
        self._queue = queue
        self._reasons: dict[tuple[object, ...], Reason] = {}
        self._valid_for = (-1, 0)  # the queue's revision, and the second

    def why_never(self, request: Request) -> Reason | None:
        """Return why the request does not fit the empty cluster, or None if it does."""
        return shortage.why_never(request, self._queue)

    def why_refused(self, job: Job) -> Reason | None:
        """Return why the job could never run here, or None. It need not have been submitted."""
        reason = self.why_never(job.request)
        if reason is None:
            return rules.over_limit(job, self._queue)
        if job.attributes.parent:
            reason["instance"] = owner = jobid.encode(job.attributes.parent)
            reason["message"] += f"; this instance has only what job {owner} was granted"
        return rules.with_queue(reason, job, self._queue)

    def why_waiting(self, job: Job, now: float, *, cached_only: bool = False) -> Reason:
        """Return why a job that has no open dependency does not start.

        With `cached_only`, match nothing anew: that takes tens of milliseconds on many nodes.
        """
        if job.urgency == HOLD_URGENCY:
            return {"code": "held", "message": "it is held, since its urgency is 0"}
        if reason := rules.retry_delay(job, now):
            return reason
        reason = self._why_pending(job, now, cached_only)
        if reason["code"] == "starting":
            return rules.retry_elsewhere(job, now) or reason
        return reason

    def _why_pending(self, job: Job, now: float, cached_only: bool) -> Reason:
        queue = self._queue
        if job.attributes.together:
            if (stand_in := queue.stand_in_for(job)) is None:
                return rules.partner_not_ready(queue.first_unready(job))
            job = stand_in
        if why := queue.why_withheld(job, now):
            return rules.withheld(job, why, queue.deadline - now) | {"estimated_start": None}
        reservation = queue.estimates(now).get(job)
        reason = self._why_no_room(job, now, cached_only)
        is_capped = reason["code"] == "starting" and queue.has_quota(job)
        if is_capped and (violation := queue.violation_now(job, now)):
            reason = rules.at_cap(violation)
        reason = reason | {"estimated_start": None}
        if reservation and (start := reservation.start) < inf:
            # A job that has overrun is expected to end at the very next instant.
            reason["estimated_start"] = start if start > nextafter(now, inf) else now
        if queue.is_preempting:
            reason["message"] += "; preemptible jobs are stopping to make room"
        return rules.with_users_ahead(rules.with_queue(reason, job, queue), job, queue)

    def _why_no_room(self, job: Job, now: float, cached_only: bool) -> Reason:
        revision, second = self._valid_for
        is_old = second != int(now) and not cached_only
        if is_old or revision != self._queue.revision or len(self._reasons) > _MOST_KEPT:
            self._valid_for = self._queue.revision, int(now)
            self._reasons.clear()
        check = FitCheck(self._queue, job, now)
        if (key := check.key) in self._reasons or cached_only:
            return self._reasons.get(key, _UNEXPLAINED)
        never = self.why_never(job.request) if job.request.members else None
        reason = self._reasons[key] = never or check.why_not_now()
        return reason
