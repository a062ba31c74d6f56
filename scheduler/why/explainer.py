"""Why a job waits or is refused. Worked out only when someone asks, and once for equal jobs."""

from math import inf

from skerry.jobspec import jobid
from skerry.jobspec.model import Request
from skerry.scheduler.model.job import HOLD_URGENCY, Job, JobState
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.why import rules
from skerry.scheduler.why import shortage as groups
from skerry.scheduler.why.fit_check import FitCheck, shortage
from skerry.scheduler.why.forecast import Forecast
from skerry.scheduler.why.shortage import unknown_host

_MOST_KEPT = 4096
_UNEXPLAINED: Reason = {
    "code": "unexplained",
    "message": "this list has too many different jobs to explain them all; ask about this one",
}


class Explainer:
    def __init__(self, planner: BackfillScheduler) -> None:
        self._planner = planner
        self.forecast = Forecast(planner)
        self._reasons: dict[tuple[object, ...], Reason] = {}
        self._valid_for = (-1, 0)  # the planner's revision, and the second

    def why_never(self, request: Request) -> Reason | None:
        if request.members:
            return groups.why_group_never_fits(self._planner, request)
        resources = self._planner.resources
        if (reason := unknown_host(request, resources)) or resources.matcher.can_ever_fit(request):
            return reason
        return shortage(request, resources, resources.state)

    def why_refused(self, job: Job) -> Reason | None:
        """The job need not have been submitted."""
        reason = self.why_never(job.request)
        if reason is None:
            return rules.over_limit(job, self._planner)
        if job.attributes.parent:
            reason["instance"] = owner = jobid.encode(job.attributes.parent)
            reason["message"] += f"; this instance has only what job {owner} was granted"
        return rules.with_queue(reason, job, self._planner)

    def why_waiting(self, job: Job, now: float, *, in_haste: bool = False) -> Reason:
        """`in_haste`: work out nothing new, which takes tens of milliseconds on many nodes."""
        if job.urgency == HOLD_URGENCY:
            return {"code": "held", "message": "it is held, since its urgency is 0"}
        planner = self._planner
        if job.attributes.together:
            if (stand_in := planner.groups.stand_in_for(job)) is None:
                return _partner_not_ready(planner.groups.first_unready(job))
            job = stand_in
        if reason := self._why_withheld(job, now):
            return reason | {"estimated_start": None}
        reservation = self.forecast.reservations(now).get(job)
        reason = self._why_no_room(job, now, in_haste)
        if reason["code"] == "starting" and planner.rationing.tally.covers(job):
            reason = self._why_too_much(job, now) or reason
        start = max(reservation.start, now) if reservation and reservation.start < inf else None
        reason = reason | {"estimated_start": start}
        if planner.rationing.yielding:
            reason["message"] += "; preemptible jobs are stopping to make room"
        return rules.with_users_ahead(rules.with_queue(reason, job, planner), job, planner)

    def _why_withheld(self, job: Job, now: float) -> Reason | None:
        rationing = self._planner.rationing
        if rationing.is_too_long(job, now):
            return rules.out_of_time(job, rationing.last_end - now)
        if rationing.would_take_room(job):
            message = (
                "preemptible jobs are stopping for more urgent ones, and none starts meanwhile"
            )
            return {"code": "preempting", "message": message}
        breach = rationing.breach(job)
        return rules.at_cap(breach) if breach else None

    def _why_too_much(self, job: Job, now: float) -> Reason | None:
        calendar, rationing = self._planner.calendar, self._planner.rationing
        allocation = calendar.match(job.request, now, job.span)
        breach = allocation and rationing.within_caps(job, allocation, calendar, now)[1]
        return rules.at_cap(breach) if breach else None

    def _why_no_room(self, job: Job, now: float, in_haste: bool) -> Reason:
        planner = self._planner
        revision, second = self._valid_for
        is_old = second != int(now) and not in_haste
        if is_old or revision != planner.revision or len(self._reasons) > _MOST_KEPT:
            self._valid_for = planner.revision, int(now)
            self._reasons.clear()
        prospect = FitCheck(planner, job, now)
        if (key := prospect.key) in self._reasons or in_haste:
            return self._reasons.get(key, _UNEXPLAINED)
        never = self.why_never(job.request) if job.request.members else None
        reason = never or prospect.why_not_now()
        self._reasons[key] = reason
        return reason


def _partner_not_ready(partner: Job) -> Reason:
    name = jobid.encode(partner.id)
    waits = "waits for a dependency" if partner.state is JobState.DEPEND else "is held"
    state = waits if partner.allocation is None else "has not stopped yet"
    return {"code": "group", "job": name, "message": f"it starts with {name}, which {state}"}
