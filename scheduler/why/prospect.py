"""Why a job does not start now, given what runs and what is reserved, and what would."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, takewhile
from math import inf

from skerry.jobspec import duration as durations
from skerry.jobspec import jobid
from skerry.jobspec.model import Request
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.match.state import State
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.why import smaller, words
from skerry.scheduler.why.holders import Held
from skerry.scheduler.why.reserved import narrowing
from skerry.scheduler.why.shortage import Shortage

_IN_ITS_PLACE = ", if it kept its place in the queue"


def shortage(
    request: Request, resources: Resources, state: State, partners: Sequence[Held] = ()
) -> Reason | None:
    """None if it fits. `partners` have been placed in the state, but do not run."""

    def holders(rank: int | None) -> Iterator[Held]:
        there = (p for p in partners if rank is None or any(g.rank == rank for g in p[1].grants))
        return chain(there, resources.holders(rank))

    refusal = resources.matcher.diagnose(request, state)
    return Shortage(request, refusal, resources, holders).reason() if refusal else None


class FitCheck:
    """Of one waiting job, or of the stand-in for a group. It books nothing."""

    def __init__(self, planner: BackfillScheduler, job: Job, now: float) -> None:
        self._planner, self._job, self._now = planner, job, now
        self._resources = planner.resources
        self._matcher, self._state = planner.resources.matcher, planner.resources.state
        self._is_first = job is planner.first_in_line
        self._is_wary = bool(job.setback and job.setback.wary_until is not None)
        self._is_capped = planner.rationing.tally.covers(job)
        # A job that is submitted anew goes behind the others, and leaves them what is kept for it.
        is_kept_for = self._is_first or self._is_capped or job in planner.reserved
        self._has_a_place = is_kept_for and planner.waiting > 1

    @property
    def key(self) -> tuple[object, ...]:
        """Jobs with equal keys have equal prospects."""
        job, terms = self._job, self._job.attributes
        caps = self._is_capped and (terms.user, terms.queue, terms.submission_id)
        standing = self._is_first, self._is_wary, self._has_a_place
        return job.request, job.span, terms.grace, standing, caps

    def why_not_now(self) -> Reason:
        request, planner = self._job.request, self._planner
        if reason := self._why_no_room(request, suggest=True):
            return reason
        planner.estimate(self._now)
        if (blocker := planner.blocker) and not self._is_first:
            ahead = jobid.encode(blocker.id)
            if blocker.request.members:
                reason = {"code": "queued", "message": "waits until its whole group fits"}
            else:
                reason = self._why_no_room(blocker.request)
            reason = reason or {"code": "queued", "message": "is starting"}
            said = reason["message"].replace("one of its parts needs", "has a part that needs", 1)
            message = f"first come, first served: it is behind {ahead}, which {said}"
            return reason | {"code": "queued", "behind": ahead, "message": message}
        if self._is_first or planner.calendar.match(request, self._now, self._job.span):
            subject = "its group" if request.members else "it"
            return {"code": "starting", "message": f"{subject} fits, and starts in the next pass"}
        return self._why_reserved()

    def _would_start(self, request: Request, duration: float) -> bool:
        """If the job asked for this instead. False where there is no telling."""
        planner, job, rationing = self._planner, self._job, self._planner.rationing
        if self._is_wary or (not self._is_first and (planner.blocker or planner.is_owing)):
            return False
        if not self._is_first:
            allocation = planner.calendar.match(request, self._now, duration)
        else:
            place = self._matcher.match if self._is_capped else self._matcher.least
            allocation = place(request, self._state)
        if allocation is None or not self._is_capped:
            return allocation is not None
        sizes = rationing.sizes.least(request), rationing.sizes.of(request, allocation)
        return not any(rationing.tally.breach(job, size) for size in sizes)

    def _why_no_room(self, request: Request, *, suggest: bool = False) -> Reason | None:
        if request.members:
            return None if self._matcher.fits(request, self._state) else self._why_apart(request)
        reason = shortage(request, self._resources, self._state)
        if suggest and reason and reason["code"] != "unsatisfiable":
            self._suggest_less(reason, request, lambda less: less)
        return reason

    def _why_apart(self, group: Request) -> Reason:
        """Names the first member that finds no room once those before it have theirs."""
        together = f"its group of {len(group.members)} starts together"
        outage = self._matcher.outage_in_the_way(group, self._state)
        state, partners = self._state.copy(), list[Held]()
        for position, member in enumerate(group.members):
            if allocation := self._matcher.least(member, state):
                state.take(allocation)
                partners.append((f"job {position + 1} of the group", allocation))
            elif reason := shortage(member, self._resources, state, partners):
                self._suggest_less(reason, member, _in_place_of(position, group))
                message = f"{together}, and job {position + 1}: {reason['message']}"
                reason["message"] = message
                break
        else:
            what = "none in service" if outage else "none"
            message = f"{together} on one node, and {what} has room for all of them now"
            reason = {"code": "resources_busy", "cause": "together", "message": message}
        return reason | {"code": "resources_unavailable", "cause": outage} if outage else reason

    def _suggest_less(
        self, reason: Reason, request: Request, whole: Callable[[Request], Request]
    ) -> None:
        def would_start(trial: Request) -> bool:
            return self._would_start(whole(trial), self._job.span)

        less = smaller.suggest(request, reason["resource"], reason["available"], would_start)
        reason["would_start_with"] = None
        if less:
            reason["would_start_with"] = {"resource": less.resource, "count": less.count}
            reason["message"] += f"; {less}{_IN_ITS_PLACE * self._has_a_place}"

    def _why_reserved(self) -> Reason:
        """For a job whose resources are free, but promised to jobs ahead of it."""
        job, now, request = self._job, self._now, self._job.request
        end = now + (job.span or inf)
        ahead = takewhile(lambda entry: entry[0] is not job, self._planner.reserved.items())
        crossed = {other: each for other, each in ahead if each.start < end or end == inf}
        views = narrowing(self._planner, crossed, now, end)
        blocked = (pair for pair in views if not self._matcher.fits(request, pair[1]))
        holder, view = next(blocked, (next(iter(crossed), None), None))
        behind = jobid.encode(holder.id) if holder else None
        reason: Reason = {"code": "reserved", "message": ""}
        opening = "enough is free"
        if request.members:
            opening = f"its group of {len(request.members)} starts together; {opening}"
        elif view and (refusal := self._matcher.diagnose(request, view, self._state)):
            lack = Shortage(request, refusal, self._resources, lambda _: ())
            reason = lack.reason() | {"held_by": [behind] if behind else []}
            if refusal.cause not in ("together", "search_limit"):
                opening = f"{lack.need()}; {opening}"
        wait = crossed[holder].start - now if holder else inf
        when = f", due to start in {durations.describe(int(wait))}" if 1 <= wait < inf else ""
        message = f"{opening}, but it is reserved for {behind or 'a job ahead of it'}{when}"
        reason |= {"code": "reserved", "cause": "reserved", "behind": behind, "message": message}
        soonest = min((each.start for each in crossed.values()), default=inf) - now
        grace = self._grace()
        gaps = (int(gap - grace) for gap in (wait, soonest) if 1 <= gap - grace < inf)
        if gap := next((gap for gap in gaps if self._would_start(request, gap + grace)), None):
            reason["would_start_with"] = {"resource": "duration", "count": gap}
            limit = words.time_within(gap)
            reason["message"] += f"; with a time limit under {limit} it would start now"
        elif "resource" in reason:
            self._suggest_less(reason, request, lambda less: less)
        return reason

    def _grace(self) -> float:
        """What comes on top of its time limit."""
        job = self._job
        members = self._planner.groups.members_with(job) if job.request.members else [job]
        return max(member.attributes.grace or 0 for member in members)


def _in_place_of(position: int, group: Request) -> Callable[[Request], Request]:
    before, after = group.members[:position], group.members[position + 1 :]
    return lambda member: group._replace(members=(*before, member, *after))
