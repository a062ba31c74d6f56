"""Whether a request would start now, given what runs and what is reserved, and if not, why."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from math import inf
from typing import TypeVar

from skerry.jobspec import duration as durations
from skerry.jobspec import jobid
from skerry.jobspec.model import Request
from skerry.scheduler.match.allocation import Allocation, Grant
from skerry.scheduler.match.state import State
from skerry.scheduler.queue.planner import Planner
from skerry.scheduler.reason import Reason
from skerry.scheduler.why import smaller
from skerry.scheduler.why.shortage import Shortage, unknown_host

_Held = tuple[int | str, Allocation]
_Key = TypeVar("_Key", int, str)


class Prospect:
    """A view of the planner. It books nothing there: `suppose` first makes a private copy."""

    def __init__(self, planner: Planner, now: float) -> None:
        self._planner, self._now = planner, now
        self._resources = planner.resources
        self._matcher = planner.resources.matcher
        self._state, self._calendar = planner.resources.state, planner.calendar
        self._supposed: list[_Held] = []

    def place(self, request: Request, duration: float) -> Allocation | None:
        if self._planner.blocker:
            return None
        return self._calendar.match(request, self._now, duration)

    def suppose(self, name: str, allocation: Allocation, duration: float) -> None:
        """Carry on as if a job of that name had started."""
        if not self._supposed:
            self._state = self._state.copy()
            self._calendar = self._calendar.fork(self._state)
        self._state.take(allocation)
        self._calendar.add(name, allocation, self._now + (duration or inf))
        self._supposed.append((name, allocation))

    def why_never(self, request: Request) -> Reason | None:
        if reason := unknown_host(request, self._resources):
            return reason
        if self._matcher.can_ever_fit(request):
            return None
        return self._shortage(request)

    def why_not_now(
        self, request: Request, duration: float, *, is_first: bool, grace: float = 0
    ) -> Reason:
        """`is_first`: no reservation but its own stands ahead. `grace` is part of `duration`."""
        if reason := self._shortage(request):
            if reason["code"] != "unsatisfiable":
                self._suggest_less(reason, request, duration, is_first)
            return reason
        self._planner.estimate(self._now)
        if blocker := self._planner.blocker:
            ahead = jobid.encode(blocker.id)
            if blocker.request.members:
                reason = {"message": "waits until its whole group fits"}
            else:
                reason = self._shortage(blocker.request) or {"message": "is starting"}
            message = f"first come, first served: it is behind {ahead}, which {reason['message']}"
            return reason | {"code": "queued", "behind": ahead, "message": message}
        if self.place(request, duration):
            return {"code": "starting", "message": "it fits, and starts in the next pass"}
        return self._why_reserved(request, duration, grace)

    def _shortage(self, request: Request) -> Reason | None:
        refusal = self._matcher.diagnose(request, self._state)
        if refusal is None:
            return None
        return Shortage(request, refusal, self._resources, self._holders).reason()

    def _holders(self, rank: int | None) -> Iterator[_Held]:
        return chain(_on_node(self._supposed, rank), self._resources.holders(rank))

    def _suggest_less(
        self, reason: Reason, request: Request, duration: float, is_first: bool
    ) -> None:
        def would_start(trial: Request) -> bool:
            if is_first:
                return self._matcher.fits(trial, self._state)
            if self._planner.first_in_line and not self._planner.reserved:
                return False  # There is no telling without that job's reservation.
            return self.place(trial, duration) is not None

        less = smaller.suggest(request, reason["resource"], reason["available"], would_start)
        reason["would_start_with"] = less and {"resource": less.resource, "count": less.count}
        if less:
            reason["message"] += f"; {less}"

    def _why_reserved(self, request: Request, duration: float, grace: float) -> Reason:
        """For a request whose resources are free, but promised to jobs ahead of it."""
        end = self._now + (duration or inf)
        crossed = {
            jobid.encode(job.id): reservation
            for job, reservation in self._planner.reserved.items()
            if reservation.start < end or end == inf
        }
        unreserved = self._state.copy()
        promised = []
        # No further than it takes: the job's own reservation, and later ones, are not in its way.
        for job, reservation in crossed.items():
            taken = _take_what_is_free(unreserved, reservation.allocation)
            promised.append((job, taken))
            if any(taken) and not self._matcher.fits(request, unreserved):
                break
        reason: Reason = {}
        opening = "enough is free"
        if refusal := self._matcher.diagnose(request, unreserved):
            shortage = Shortage(request, refusal, self._resources, partial(_on_node, promised))
            reason, opening = shortage.reason(), f"{shortage.need()}; {opening}"
        behind = next(iter(reason.get("held_by") or crossed), None)
        wait = crossed[behind].start - self._now if behind else inf
        when = f", due to start in {durations.describe(int(wait))}" if 1 <= wait < inf else ""
        message = f"{opening}, but it is reserved for {behind or 'a job ahead of it'}{when}"
        reason |= {"code": "reserved", "cause": "reserved", "behind": behind, "message": message}
        soonest = min((each.start for each in crossed.values()), default=inf) - self._now
        gaps = (int(gap - grace) for gap in (wait, soonest) if 1 <= gap - grace < inf)
        if gap := next((gap for gap in gaps if self.place(request, gap + grace)), None):
            reason["would_start_with"] = {"resource": "duration", "count": gap}
            limit = durations.describe(gap)
            reason["message"] += f"; with a time limit under {limit} it would start now"
        elif "resource" in reason:
            self._suggest_less(reason, request, duration, is_first=False)
        return reason


def _on_node(jobs: Iterable[_Held], rank: int | None) -> Iterator[_Held]:
    for name, allocation in jobs:
        if rank is None or any(grant.rank == rank for grant in allocation.grants):
            yield name, allocation


def _take_what_is_free(state: State, allocation: Allocation) -> Allocation:
    grants = []
    for wanted in allocation.grants:
        free = state.free(wanted.rank)
        room = dict(free.shares)
        room |= {gpu: size for gpu, size in wanted.gpu_shares if free.gpus >> gpu & 1}
        grant = Grant(
            wanted.rank,
            wanted.cores & free.cores,
            wanted.gpus & free.gpus,
            wanted.slices & free.slices,
            _up_to(wanted.gpu_shares, room),
            min(wanted.node_memory, free.memory),
            pools=_up_to(wanted.pools, dict(free.pools)),
        )
        if grant != Grant(wanted.rank, 0):
            grants.append(grant)
    taken = Allocation(tuple(grants), _up_to(allocation.pools, state.free_pools()))
    state.take(taken)
    return taken


def _up_to(
    wanted: Iterable[tuple[_Key, int]], free: dict[_Key, int]
) -> tuple[tuple[_Key, int], ...]:
    return tuple((key, min(amount, free[key])) for key, amount in wanted if free.get(key))
