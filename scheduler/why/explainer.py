"""Why a job waits or is refused. Worked out only when someone asks, and once for equal jobs."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from math import inf, nextafter

from skerry.jobspec import duration as durations
from skerry.jobspec import jobid, size
from skerry.jobspec.count import Count
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.match.chunk import Single
from skerry.scheduler.match.refusal import Refusal
from skerry.scheduler.match.request import SIZED
from skerry.scheduler.model.job import HOLD_URGENCY, Job
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.queue.view import QueueView
from skerry.scheduler.why import rules, words
from skerry.scheduler.why.shortage import Held, Shortage, Shortages, why_never

_Vertices = tuple[Resource, ...]
_Path = tuple[int, ...]  # to a vertex of a request
_IN_ITS_PLACE = ", if it kept its place in the queue"
_IN_ORDER = "first come, first served: it is behind {}"
_UNLESS_TAKEN = "it fits, and starts unless the jobs ahead of it take or reserve those resources"
_MOST_VERTICES_TRIED = 4
_PRECISION = 32  # A large count is found to within 1/32 of itself: each trial of one is slow.
_MOST_PLACED = 256  # nodes or slots, one by one, in a trial: some ten milliseconds
_MOST_KEPT = 4096


class Explainer:
    """Gives the reasons of one instance's jobs."""

    def __init__(self, queue: QueueView) -> None:
        self._queue = queue
        self._reasons: dict[tuple[object, ...], Reason] = {}
        self._shortages = Shortages(queue.resources)
        self._valid_for = (-1, 0)  # the queue's revision, and the second

    def why_never(self, request: Request) -> Reason | None:
        """Return why the request does not fit the empty cluster, or None if it does."""
        return why_never(request, self._queue)

    def why_refused(self, job: Job) -> Reason | None:
        """Return why the job could never run here, or None. It need not have been submitted."""
        reason = self.why_never(job.request)
        if reason is None:
            return rules.over_limit(job, self._queue)
        if job.attributes.parent:
            reason["instance"] = owner = jobid.encode(job.attributes.parent)
            reason["message"] += f"; this instance has only what job {owner} was granted"
        return rules.with_queue(reason, job, self._queue)

    def why_waiting(self, job: Job, now: float, *, may_pass: bool = True) -> Reason:
        """Return why a job that has no open dependency does not start.

        Unless the queue `may_pass`, its next pass must wait for jobs that could go first.
        """
        if job.urgency == HOLD_URGENCY:
            return {"code": "held", "message": "it is held, since its urgency is 0"}
        if reason := rules.retry_delay(job, now):
            return reason
        queue = self._queue
        if job.attributes.together:
            if (stand_in := queue.stand_in_for(job)) is None:
                return rules.partner_not_ready(queue.first_unready(job))
            job = stand_in
        if why := queue.why_withheld(job, now):
            return rules.withheld(job, why, queue.deadline - now) | {"estimated_start": None}
        reason = self._why_no_room(job, now, may_pass=may_pass)
        if reason["code"] == "starting":
            if queue.has_quota(job) and (violation := queue.violation_now(job, now)):
                reason = rules.at_cap(violation)
            elif elsewhere := rules.retry_elsewhere(job, now):
                return elsewhere
            elif not (may_pass and queue.is_next(job)):
                reason = self._why_not_yet(job)
        reason = reason | {"estimated_start": None}
        if (start := queue.estimate(job, now)) < inf:
            # A job that has overrun is expected to end at the very next instant.
            reason["estimated_start"] = start if start > nextafter(now, inf) else now
        if queue.is_preempting:
            reason["message"] += "; preemptible jobs are stopping to make room"
        return rules.with_users_ahead(rules.with_queue(reason, job, queue), job, queue)

    def _why_not_yet(self, job: Job) -> Reason:
        """Return the reason of a job that fits, while those ahead have not all had their turns."""
        if blocker := self._queue.next_ahead_of(job):
            return _queued(blocker, self._shortages, _UNLESS_TAKEN + ": the next is {}")
        return {"code": "queued", "behind": None, "message": _UNLESS_TAKEN}

    def _why_no_room(self, job: Job, now: float, *, may_pass: bool) -> Reason:
        moment = self._queue.revision, int(now)
        if moment != self._valid_for or len(self._reasons) > _MOST_KEPT:
            self._valid_for = moment
            self._reasons, self._shortages = {}, Shortages(self._queue.resources)
        check = FitCheck(self._queue, self._shortages, job, now, may_pass=may_pass)
        if (key := check.key) in self._reasons:
            return self._reasons[key]
        never = self.why_never(job.request) if job.request.members else None
        reason = self._reasons[key] = never or check.why_not_now()
        return reason


class FitCheck:
    """Explains why one job, or a group's stand-in, does not start now, and what would."""

    def __init__(
        self, queue: QueueView, shortages: Shortages, job: Job, now: float, *, may_pass: bool
    ) -> None:
        self._queue, self._shortages, self._job, self._now = queue, shortages, job, now
        self._matcher, self._state = queue.resources.matcher, queue.resources.state
        first = queue.first_in_line
        self._is_first = job is first
        self._blocker = None if queue.backfills or self._is_first else first
        self._is_wary = bool(job.setback and job.setback.wary_until is not None)
        self._is_capped = queue.has_quota(job)
        # A job that is submitted anew goes behind the others, and leaves them what is kept for it.
        is_kept_for = self._is_first or self._is_capped or job in queue.reserved
        self._has_a_place = is_kept_for and queue.waiting > 1
        # Whether it is known what the jobs ahead of it will take.
        is_at_rest = may_pass and queue.is_fully_reserved and not queue.next_to_try
        self._is_planned = self._is_first or is_at_rest

    @property
    def key(self) -> tuple[object, ...]:
        """What is equal for jobs that have the same reason."""
        job, attributes = self._job, self._job.attributes
        caps = self._is_capped and (attributes.user, attributes.queue, attributes.submission_id)
        position = self._is_first, self._is_wary, self._has_a_place, self._is_planned
        return job.request, job.span, attributes.grace, position, caps

    def why_not_now(self) -> Reason:
        request = self._job.request
        if request.members and not self._matcher.fits(request, self._state):
            return self._why_apart(request)
        if not request.members and (reason := self._shortages.why_short(request)):
            if reason["code"] != "unsatisfiable":
                self._suggest_less(reason, request)
            return reason
        if self._blocker:
            return _queued(self._blocker, self._shortages, _IN_ORDER)
        if self._is_first or self._queue.has_room(request, self._now, self._job.span):
            subject = "its group" if request.members else "it"
            return {"code": "starting", "message": f"{subject} fits, and starts in the next pass"}
        return self._why_reserved()

    def _why_apart(self, group: Request) -> Reason:
        """Name the first member that finds no room once those before it have theirs."""
        together = f"its group of {len(group.members)} starts together"
        outage = self._matcher.outage_in_the_way(group, self._state)
        state, partners = self._state.copy(), list[Held]()
        for position, member in enumerate(group.members):
            if allocation := self._matcher.least(member, state):
                state.take(allocation)
                partners.append((f"job {position + 1} of the group", allocation))
            elif reason := self._shortages.why_short(member, state, partners):
                self._suggest_less(reason, member, _in_place_of(position, group))
                reason["message"] = f"{together}, and job {position + 1}: {reason['message']}"
                break
        else:
            what = "none in service" if outage else "none"
            message = f"{together} on one node, and {what} has room for all of them now"
            reason = {"code": "resources_busy", "cause": "together", "message": message}
        return reason | {"code": "resources_unavailable", "cause": outage} if outage else reason

    def _why_reserved(self) -> Reason:
        """Return the reason of a job whose resources are free, but promised to jobs ahead of it."""
        job, now, request = self._job, self._now, self._job.request
        end = now + (job.span or inf)
        ahead = takewhile(lambda entry: entry[0] is not job, self._queue.reservations(now).items())
        crossed = {other: each for other, each in ahead if each.start < end or end == inf}
        narrowing = self._queue.narrowing(crossed, now, end, self._nodes_that_count())
        # After each of many small changes, placing a small job is quicker than a new census.
        is_small = self._matcher.units_of(request) <= _MOST_PLACED
        fits = self._matcher.fits if is_small else self._matcher.has_room
        blocked = (pair for pair in narrowing if not fits(request, pair[1]))
        holder, left = next(blocked, (next(iter(crossed), None), None))
        behind = jobid.encode(holder.id) if holder else None
        wait = crossed[holder].start - now if holder else inf
        when = f", due to start in {durations.describe(int(wait))}" if 1 <= wait < inf else ""
        message = f"enough is free, but it is reserved for {behind or 'a job ahead of it'}{when}"
        reason: Reason = {"code": "reserved", "message": message}
        reason |= {"cause": "reserved", "behind": behind}
        if request.members:
            reason["message"] = f"its group of {len(request.members)} starts together; {message}"
        elif behind and left and (refusal := self._matcher.diagnose(request, left, self._state)):
            lack = Shortage(request, refusal, self._shortages, lambda _: ())
            reason = lack.reason() | reason | {"held_by": [behind]}
            if refusal.cause not in ("together", "search_limit"):
                reason["message"] = f"{lack.need()}; {message}"
        soonest = min((each.start for each in crossed.values()), default=inf) - now
        members = self._queue.members_with(job) if request.members else [job]
        grace = max(member.attributes.grace or 0 for member in members)  # on top of its limit
        gaps = (int(gap - grace) for gap in (wait, soonest) if 1 <= gap - grace < inf)
        if gap := next((gap for gap in gaps if self._would_start(request, gap + grace)), None):
            reason["would_start_with"] = {"resource": "duration", "count": gap}
            limit = words.time_within(gap)
            reason["message"] += f"; with a time limit under {limit} it would start now"
        elif "resource" in reason:
            self._suggest_less(reason, request)
        return reason

    def _nodes_that_count(self) -> int:
        """Return the nodes on which reservations bear on the job's reason."""
        request = self._job.request
        compiled = self._matcher.compile(request)
        demands = () if isinstance(compiled, Refusal) else compiled.demands
        if any(count > 1 and not chunk.one_per_node for chunk, count in demands):
            return -1  # Its numbers are sums, over nodes without room for a slot too.
        return self._matcher.with_room(request, self._state)

    def _would_start(self, request: Request, duration: float) -> bool:
        """Return whether the job would start if it asked for this. False if there is no telling."""
        queue = self._queue
        if self._is_wary or self._blocker or not self._is_planned:
            return False
        compiled = self._matcher.compile(request)
        if isinstance(compiled, Refusal):
            return False
        if (
            not isinstance(compiled.least, Single)
            and self._matcher.units_of(request) > _MOST_PLACED
        ):
            return False
        if self._is_first:
            has_room = self._matcher.has_room(request, self._state)
        else:
            has_room = queue.has_room(request, self._now, duration)
        if not (has_room and self._is_capped):
            return has_room
        if queue.violation(self._job, queue.sizes.least(request)):
            return False
        if all(chunk.unit.plain for chunk, _ in compiled.demands):  # Its size is the same anywhere.
            return True
        if self._is_first:
            allocation = self._matcher.match(request, self._state)
        else:
            allocation = queue.match(request, self._now, duration)
        return bool(
            allocation and not queue.violation(self._job, queue.sizes.of(request, allocation))
        )

    def _suggest_less(
        self, reason: Reason, request: Request, whole: Callable[[Request], Request] = lambda r: r
    ) -> None:
        """Add one count to lower, and its largest value that starts. The scarce one goes first."""
        reason["would_start_with"], scarce = None, reason["resource"]
        plural = ((path, v) for path, v in _vertices(request.resources, ()) if v.count.min > 1)
        lowerable = [(path, v) for path, v in plural if v.type == scarce or v.children]
        lowerable.sort(key=lambda entry: entry[1].type != scarce)
        for path, vertex in lowerable[:_MOST_VERTICES_TRIED]:
            unit = size.unit_bytes(vertex.unit) if vertex.type in SIZED else 1
            likely = reason["available"] // unit
            # It tends to be what is available. On a full cluster, 1 settles it.
            guesses = likely, likely + max(1, likely // _PRECISION), 1
            starts, fails = 0, vertex.count.min
            while fails - starts > max(1, starts // _PRECISION):
                trial = next((n for n in guesses if starts < n < fails), (starts + fails) // 2)
                less = request._replace(resources=_with_count(request.resources, path, trial))
                would_start = self._would_start(whole(less), self._job.span)
                starts, fails = (trial, fails) if would_start else (starts, trial)
            if starts:
                reason["would_start_with"] = {"resource": vertex.type, "count": starts * unit}
                amount = words.quantity(vertex.type, words.at_most(vertex.type, starts * unit))
                amount += _in_each(request.resources, path)
                place = _IN_ITS_PLACE * self._has_a_place
                reason["message"] += f"; with {amount} it would start now{place}"
                return


def _queued(blocker: Job, shortages: Shortages, sentence: str) -> Reason:
    """Return the reason of a job that fits, but may not pass the blocker. `{}` stands for that."""
    ahead, lack = jobid.encode(blocker.id), None
    if blocker.request.members:
        said = "waits until its whole group fits"
    elif lack := shortages.why_blocked(blocker.request):
        said = lack["message"].replace("one of its parts needs", "has a part that needs", 1)
    else:
        said = "fits too"
    message = sentence.format(f"{ahead}, which {said}")
    reason: Reason = {"code": "queued", "behind": ahead, "message": message}
    return lack | reason if lack else reason


def _in_place_of(position: int, group: Request) -> Callable[[Request], Request]:
    before, after = group.members[:position], group.members[position + 1 :]
    return lambda member: group._replace(members=(*before, member, *after))


def _in_each(vertices: _Vertices, path: _Path) -> str:
    """Return " in each node" or the like, if the request has several of the vertex's parent."""
    above = []
    for position in path[:-1]:
        above.append(vertices[position])
        vertices = above[-1].children
    is_repeated = any(vertex.count.max != 1 for vertex in above)
    return f" in each {words.noun(above[-1].type)}" if is_repeated else ""


def _vertices(vertices: _Vertices, path: _Path) -> Iterator[tuple[_Path, Resource]]:
    for position, vertex in enumerate(vertices):
        yield (*path, position), vertex
        yield from _vertices(vertex.children, (*path, position))


def _with_count(vertices: _Vertices, path: _Path, count: int) -> _Vertices:
    position, vertex = path[0], vertices[path[0]]
    if path[1:]:
        vertex = vertex._replace(children=_with_count(vertex.children, path[1:], count))
    else:
        vertex = vertex._replace(count=Count(count, count))
    return (*vertices[:position], vertex, *vertices[position + 1 :])
