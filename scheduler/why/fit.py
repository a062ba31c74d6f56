"""Would these jobs run together, if they were submitted now?"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Literal, NamedTuple

from skerry.scheduler.core.nest import Realm
from skerry.scheduler.job import Job
from skerry.scheduler.match.allocation import Allocation
from skerry.scheduler.reason import Reason
from skerry.scheduler.why import rules
from skerry.scheduler.why.prospect import Prospect


class Trial(NamedTuple):
    status: Literal["fits", "busy", "unsatisfiable"]
    allocation: Allocation | None = None
    reason: Reason | None = None


def try_together(realm: Realm, jobs: Iterable[Job], now: float) -> list[Trial]:
    planner = realm.planner
    planner.estimate(now)
    prospect = Prospect(planner, now)
    trials = []
    with ExitStack() as supposed:
        for number, job in enumerate(jobs, 1):
            if reason := realm.explainer.why_refused(job):
                trials.append(Trial("unsatisfiable", reason=reason))
            elif breach := planner.rationing.breach(job):
                trials.append(Trial("busy", reason=rules.at_cap(breach)))
            elif allocation := prospect.place(job.request, job.span):
                prospect.suppose(f"jobspec {number} ({job.terms.name})", allocation, job.span)
                size = planner.rationing.sizes.of(job.request, allocation)
                planner.rationing.tally.add(job, size)
                supposed.callback(planner.rationing.tally.add, job, size, -1)
                trials.append(Trial("fits", allocation))
            else:
                reason = prospect.why_not_now(job.request, job.span, is_first=False)
                trials.append(Trial("busy", reason=reason))
    return trials
