"""Would these jobs run together, if they were submitted now?"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from skerry.jobspec.model import Jobspec
from skerry.scheduler.match.allocation import Allocation
from skerry.scheduler.queue.planner import Planner
from skerry.scheduler.reason import Reason
from skerry.scheduler.why.prospect import Prospect


class Trial(NamedTuple):
    status: Literal["fits", "busy", "unsatisfiable"]
    allocation: Allocation | None = None
    reason: Reason | None = None


def try_together(planner: Planner, jobspecs: Iterable[Jobspec], now: float) -> list[Trial]:
    planner.estimate(now)
    prospect = Prospect(planner, now)
    trials = []
    for number, jobspec in enumerate(jobspecs, 1):
        request, duration = jobspec.request, jobspec.duration
        if reason := prospect.why_never(request):
            trials.append(Trial("unsatisfiable", reason=reason))
        elif allocation := prospect.place(request, duration):
            prospect.suppose(f"jobspec {number} ({jobspec.name})", allocation, duration)
            trials.append(Trial("fits", allocation))
        else:
            reason = prospect.why_not_now(request, duration, is_first=False)
            trials.append(Trial("busy", reason=reason))
    return trials
