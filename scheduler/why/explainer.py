"""Why a job waits or is refused. Worked out only when someone asks, and once for equal jobs."""

from math import inf

from skerry.jobspec.model import Request
from skerry.scheduler.job import HOLD_URGENCY, Job
from skerry.scheduler.queue.planner import Planner
from skerry.scheduler.reason import Reason
from skerry.scheduler.why.prospect import Prospect

_MOST_KEPT = 4096
_UNEXPLAINED: Reason = {
    "code": "unexplained",
    "message": "this list has too many different jobs to explain them all; ask about this one",
}


class Explainer:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._reasons: dict[tuple[Request, float, bool], Reason] = {}
        self._valid_for = (-1, 0)  # the planner's revision, and the second

    def why_never(self, request: Request) -> Reason | None:
        return Prospect(self._planner, 0).why_never(request)

    def why_waiting(self, job: Job, now: float, *, in_haste: bool = False) -> Reason:
        """`in_haste`: work out nothing new, which takes tens of milliseconds on many nodes."""
        if job.urgency == HOLD_URGENCY:
            return {"code": "held", "message": "it is held, since its urgency is 0"}
        planner = self._planner
        planner.estimate(now)
        revision, second = self._valid_for
        is_old = second != int(now) and not in_haste
        if is_old or revision != planner.revision or len(self._reasons) > _MOST_KEPT:
            self._valid_for = planner.revision, int(now)
            self._reasons.clear()
        is_first = job is next(iter(planner.reserved), None)
        key = job.request, job.duration, is_first
        if key not in self._reasons and not in_haste:
            prospect = Prospect(planner, now)
            self._reasons[key] = prospect.why_not_now(job.request, job.duration, is_first=is_first)
        reservation = planner.reserved.get(job)
        start = max(reservation.start, now) if reservation and reservation.start < inf else None
        return self._reasons.get(key, _UNEXPLAINED) | {"estimated_start": start}
