"""Why a job does not start now, given what runs and what is reserved, and what would."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, count, takewhile
from math import inf, nextafter
from typing import NamedTuple

from skerry.jobspec import duration as durations
from skerry.jobspec import jobid, size
from skerry.jobspec.count import Count
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.calendar import Reservation
from skerry.scheduler.match.need import SIZED
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.match.state import State
from skerry.scheduler.match.timeline import Timeline
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.why import words
from skerry.scheduler.why.holders import Held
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

        less = suggest(request, reason["resource"], reason["available"], would_start)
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


def narrowing(
    planner: BackfillScheduler, reserved: Mapping[Job, Reservation], now: float, end: float
) -> Iterator[tuple[Job, State]]:
    """What stays free from now until the end, as each reservation in turn is added.

    The planner's own timeline can tell only if it has no other: making one takes far longer.
    """
    if len(reserved) == len(planner.reserved) == 1 and planner.calendar.has_reservations:
        yield next(iter(reserved)), planner.calendar.left_until(now, end)
        return
    resources, soon = planner.resources, nextafter(now, inf)
    state = resources.state
    roomy = state.index.nodes_in(state.index.grid.with_room)  # No job could start on the others.
    nodes = sum({1 << g.rank for each in reserved.values() for g in each.allocation.grants}) & roomy

    def there(allocation: Allocation) -> Allocation:
        grants = tuple(grant for grant in allocation.grants if nodes >> grant.rank & 1)
        return Allocation(grants, allocation.pools)

    running = {job: held for rank in ascending(nodes) for job, held in resources.holders(rank)}
    if any(each.allocation.pools for each in reserved.values()):
        running |= {job: held for job, held in resources.holders(None) if held.pools}
    numbers = count()
    ends = sorted((planner.ends[job], next(numbers), there(held)) for job, held in running.items())
    timeline, view = Timeline(state, ends, now), state.copy()
    timeline.reach(max([soon, *(each.start for each in reserved.values() if each.start < inf)]))
    for job, (start, allocation, until) in reserved.items():
        if start == inf:
            changed = timeline.claim(there(allocation))
        else:
            late = max(soon - start, 0)  # if it waits for a job that has overrun
            changed = timeline.book(there(allocation), max(start, soon), until + late)
        timeline.show(view, changed, now, end)
        if changed:
            yield job, view


_Path = tuple[int, ...]
_MOST_VERTICES_TRIED = 4
_PRECISION = 32  # A large count is found to within this part of it: each trial of one is slow.


class Suggestion(NamedTuple):
    resource: str
    count: int  # type: ignore[assignment]  # hides tuple.count
    within: str | None  # the type of the vertex above it, if the request has several of those

    def __str__(self) -> str:
        each = f" in each {words.noun(self.within)}" if self.within else ""
        amount = words.quantity(self.resource, words.at_most(self.resource, self.count))
        return f"with {amount}{each} it would start now"


def suggest(
    request: Request, short_of: str, available: int, would_start: Callable[[Request], bool]
) -> Suggestion | None:
    """One count to lower, and its largest value that starts: first that of the scarce resource."""
    lowerable = [
        (path, vertex)
        for path, vertex in _vertices(request.resources, ())
        if vertex.count.min > 1 and (vertex.type == short_of or vertex.children)
    ]
    lowerable.sort(key=lambda entry: entry[1].type != short_of)
    for path, vertex in lowerable[:_MOST_VERTICES_TRIED]:
        unit = size.unit_bytes(vertex.unit) if vertex.type in SIZED else 1
        likely = available // unit
        if count := _largest_that_starts(request, path, vertex.count.min, likely, would_start):
            return Suggestion(vertex.type, count * unit, _repeated_above(request.resources, path))
    return None


def _repeated_above(resources: tuple[Resource, ...], path: _Path) -> str | None:
    above = []
    for position in path[:-1]:
        above.append(resources[position])
        resources = above[-1].children
    return above[-1].type if any(vertex.count.max != 1 for vertex in above) else None


def _largest_that_starts(
    request: Request, path: _Path, asked: int, likely: int, would_start: Callable[[Request], bool]
) -> int:
    starts, fails, trial = 0, asked, 1  # On a full cluster the first trial settles it.
    while fails - starts > max(1, starts // _PRECISION):
        if would_start(request._replace(resources=_with_count(request.resources, path, trial))):
            starts = trial
        else:
            fails = trial
        trial = likely if starts < likely < fails else (starts + fails) // 2
    return starts


def _vertices(resources: tuple[Resource, ...], path: _Path) -> Iterator[tuple[_Path, Resource]]:
    for position, vertex in enumerate(resources):
        yield (*path, position), vertex
        yield from _vertices(vertex.children, (*path, position))


def _with_count(resources: tuple[Resource, ...], path: _Path, count: int) -> tuple[Resource, ...]:
    position, vertex = path[0], resources[path[0]]
    if path[1:]:
        vertex = vertex._replace(children=_with_count(vertex.children, path[1:], count))
    else:
        vertex = vertex._replace(count=Count(count, count))
    return (*resources[:position], vertex, *resources[position + 1 :])
