"""Use cases about many jobs at once, selected by id or by tag: status, wait, change and reap.

A tag may have any number of jobs, so they are read a slice at a time, at the reader's pace.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from skerry.jobspec import jobid
from skerry.jobspec.errors import FormatError, SkerryError, quote
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.daemon.output_files import ReasonLines
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import FailuresReaped
from skerry.scheduler.model.job import HOLD_URGENCY, JobState, exit_code
from skerry.scheduler.model.views.jobs import (
    CanceledView,
    HeldView,
    JobStatusView,
    ReleasedView,
    SignaledView,
    StatusesView,
    UpdatedView,
    WaitedView,
)
from skerry.scheduler.service import limits
from skerry.scheduler.service.changes import Changes
from skerry.scheduler.service.errors import ForbiddenError, NotApplicableError, NotFoundError
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.service.subscriptions import Subscriptions
from skerry.scheduler.service.time_limits import NewLimit
from skerry.scheduler.store.codec import JobStatus
from skerry.scheduler.store.reader import Reader

EVERYONE = "*"
SLICE = 1000  # jobs; a few milliseconds
_NO_JOB = 2**64  # Text that is no id gets a number from here up, and so is found nowhere.

View = TypeVar("View", bound=StatusesView)


class _Verb(NamedTuple):
    infinitive: str
    participle: str


_CANCEL, _HOLD = _Verb("cancel", "canceled"), _Verb("hold", "held")
_RELEASE, _UPDATE = _Verb("release", "released"), _Verb("update", "updated")
_SIGNAL = _Verb("signal", "signaled")


class Selection(NamedTuple):
    """Jobs by their ids, or else one user's jobs with a tag."""

    ids: dict[int, str]  # in the order given, each as it was written
    tag: str | None = None
    user: str | None = None  # by default the caller; it may be EVERYONE
    instance: int = 0  # in which the tag counts; the service sets it

    @classmethod
    def of_ids(cls, written: Sequence[str | int]) -> "Selection":
        ids: dict[int, str] = {}
        for index, text in enumerate(map(str, written)):
            try:
                ids.setdefault(jobid.decode(text), text)
            except FormatError:
                ids[_NO_JOB + index] = text
        return cls(ids)


class Sliced(NamedTuple, Generic[View]):
    """A view whose lists come a slice at a time, each as the store stands when it is read."""

    frame: View  # with its lists empty
    slices: AsyncIterator[StatusesView]


class SelectionService:
    """Reports on the jobs of a selection, waits for them, and changes them."""

    def __init__(
        self,
        daemon: Daemon,
        reader: Reader,
        lookup: Lookup,
        subscriptions: Subscriptions,
        reason_lines: ReasonLines,
        changes_by: Callable[[Caller], Changes],
    ) -> None:
        self._daemon, self._reader, self._lookup = daemon, reader, lookup
        self._changes_by = changes_by
        self._subscriptions, self._reason_lines = subscriptions, reason_lines

    async def status(
        self, caller: Caller, selection: Selection, instance: str | None = None
    ) -> Sliced[StatusesView]:
        scope = await self._resolve(caller, selection, instance)
        views = self._views(caller, scope, self._reader.last_job_id())
        return Sliced({"jobs": [], "unknown": []}, views)

    async def wait(
        self,
        caller: Caller,
        selection: Selection,
        instance: str | None = None,
        *,
        for_all: bool = True,
        seconds: float = limits.WAIT_SECONDS,
    ) -> Sliced[WaitedView]:
        """Return the jobs' status once all or any of them are inactive, or the time is up."""
        scope = await self._resolve(caller, selection, instance)
        is_done, newest = await self._wait(scope, for_all, min(seconds, limits.WAIT_SECONDS))
        views = self._views(caller, scope, newest)
        return Sliced({"jobs": [], "unknown": [], "done": is_done}, views)

    async def cancel(
        self,
        caller: Caller,
        selection: Selection,
        instance: str | None = None,
        *,
        message: str | None = None,
    ) -> Sliced[CanceledView]:
        """Cancel the jobs that are active, or none if any of the selection is not the caller's."""
        cancel = partial(Changes.cancel, message=message)
        count, views = await self._change(caller, selection, instance, _CANCEL, cancel)
        return Sliced({"jobs": [], "unknown": [], "canceled": count}, views)

    async def signal(
        self, caller: Caller, selection: Selection, instance: str | None = None, *, number: int
    ) -> Sliced[SignaledView]:
        signal = partial(Changes.signal, number=number)
        count, views = await self._change(caller, selection, instance, _SIGNAL, signal)
        return Sliced({"jobs": [], "unknown": [], "signaled": count}, views)

    async def hold(
        self, caller: Caller, selection: Selection, instance: str | None = None
    ) -> Sliced[HeldView]:
        hold = partial(Changes.update, urgency=HOLD_URGENCY)
        count, views = await self._change(caller, selection, instance, _HOLD, hold)
        return Sliced({"jobs": [], "unknown": [], "held": count}, views)

    async def release(
        self, caller: Caller, selection: Selection, instance: str | None = None
    ) -> Sliced[ReleasedView]:
        release = partial(Changes.release, is_named=selection.tag is None)
        count, views = await self._change(caller, selection, instance, _RELEASE, release)
        return Sliced({"jobs": [], "unknown": [], "released": count}, views)

    async def update(
        self,
        caller: Caller,
        selection: Selection,
        instance: str | None = None,
        *,
        urgency: int | None = None,
        limit: NewLimit | None = None,
    ) -> Sliced[UpdatedView]:
        update = partial(Changes.update, urgency=urgency, limit=limit)
        count, views = await self._change(caller, selection, instance, _UPDATE, update)
        return Sliced({"jobs": [], "unknown": [], "updated": count}, views)

    async def reap(self, caller: Caller, selection: Selection) -> None:
        """Keep jobs that the caller has waited for from failing the script of its instance."""
        if (instance := caller.within) is not None:
            await self._daemon.apply(FailuresReaped(instance, list(selection.ids)))

    async def _resolve(self, caller: Caller, asked: Selection, instance: str | None) -> Selection:
        """Return a selection as its caller means it. A tag that no job has is likely misspelt."""
        owner = self._lookup.instance(caller, instance, owned=True)
        scope = asked._replace(user=asked.user or caller.user.name, instance=owner)
        if scope.tag is None:
            return scope
        async for jobs, _ in self._slices(scope, size=1):  # Mostly the first will do.
            if jobs:
                return scope
        whose = "" if scope.user == EVERYONE else f" of {scope.user}"
        raise NotFoundError(f"no job{whose} in this instance has the tag {quote(scope.tag)}")

    async def _slices(
        self, scope: Selection, after: int = 0, up_to: int = _NO_JOB, size: int = SLICE
    ) -> AsyncIterator[tuple[list[JobStatus], list[str]]]:
        """Yield jobs, and the ids among them that name none. The rest applies only to a tag.

        `size` is that of the first slice.
        """
        ids, user, instance = list(scope.ids), scope.user, scope.instance
        for first in range(0, len(ids), SLICE):
            async with self._subscriptions.throttle.slice():
                asked = ids[first : first + SLICE]
                jobs = self._reader.statuses(asked)
                found = {job.id for job in jobs}
            yield jobs, [scope.ids[id] for id in asked if id not in found]
        while scope.tag is not None:
            async with self._subscriptions.throttle.slice():
                jobs = self._reader.statuses_of_tag(scope.tag, after, size)
                meant = [job for job in jobs if job.parent == instance and job.id <= up_to]
                meant = meant if user == EVERYONE else [job for job in meant if job.user == user]
            yield meant, []
            if len(jobs) < size or (after := jobs[-1].id) >= up_to:
                return
            size = SLICE

    async def _views(
        self,
        caller: Caller,
        scope: Selection,
        newest: int,
        refusals: Mapping[int, str] | None = None,
        more_warnings: Mapping[int, list[str]] | None = None,
    ) -> AsyncIterator[StatusesView]:
        async for jobs, unknown in self._slices(scope, up_to=newest):
            ids, views = [job.id for job in jobs], list[JobStatusView]()
            warnings = self._reader.warnings(jobs)
            await self._reason_lines.settled(ids)
            for id, job in zip(jobid.encode_all(ids), jobs, strict=True):
                view: JobStatusView = {
                    "id": id,
                    "state": job.state,
                    "result": job.result,
                    "exit_code": job.status and exit_code(job.status),
                }
                if job.id in warnings and self._lookup.may_see_inside(caller, job):
                    view["warnings"] = warnings[job.id]
                if more_warnings and job.id in more_warnings:
                    view["warnings"] = view.get("warnings", []) + more_warnings[job.id]
                if refusals and job.id in refusals:
                    view["refusal"] = refusals[job.id]
                views.append(view)
            yield {"jobs": views, "unknown": unknown}

    async def _wait(self, scope: Selection, for_all: bool, seconds: float) -> tuple[bool, int]:
        """Return whether the wait came true, and the newest job that it was judged on."""
        deadline, newest = asyncio.get_running_loop().time() + seconds, 0
        with self._subscriptions.awaiting() as awaited:
            while True:
                async for jobs, _ in self._slices(scope, after=newest):
                    active = [job.id for job in jobs if job.state != JobState.INACTIVE]
                    awaited.active.update(active)
                    if len(active) < len(jobs):
                        awaited.some_ended.set()
                newest = self._reader.last_job_id()
                if not awaited.active or (awaited.some_ended.is_set() and not for_all):
                    return True, newest
                try:
                    async with asyncio.timeout_at(deadline):
                        await (awaited.all_ended() if for_all else awaited.some_ended.wait())
                except TimeoutError:
                    return False, self._reader.last_job_id()
                if scope.tag is None:  # A tag may have been given to more jobs meanwhile.
                    return True, newest

    async def _change(
        self,
        caller: Caller,
        selection: Selection,
        instance: str | None,
        verb: _Verb,
        change: Callable[[Changes, JobStatus], None],
    ) -> tuple[int, AsyncIterator[StatusesView]]:
        """Change the jobs, unless one is another's. Return how many changed, and how all stand."""
        if selection.user not in (None, caller.user.name):
            caller.require_admin(f"{verb.infinitive} the jobs of other users")
        scope = await self._resolve(caller, selection, instance)
        changes, newest = self._changes_by(caller), self._reader.last_job_id()
        count, forbidden, refusals = 0, list[str](), dict[int, str]()

        def refuse(job: int, error: SkerryError) -> None:
            if scope.tag is None or not isinstance(error, NotApplicableError):
                refusals[job] = str(error)

        async for jobs, _ in self._slices(scope, up_to=newest):
            async for job in TimeSlice().paced(jobs):
                if not self._lookup.may_see_inside(caller, job):
                    forbidden.append(jobid.encode(job.id))
                elif verb is not _CANCEL or job.state != JobState.INACTIVE:
                    try:
                        change(changes, job)
                        count += 1
                    except SkerryError as error:
                        refuse(job.id, error)
        if forbidden:
            whose = "belongs to another user" + " or instance" * bool(caller.job)
            others = f" (so do {len(forbidden) - 1:,} more)" if len(forbidden) > 1 else ""
            message = f"job {forbidden[0]} {whose}{others}, so nothing was {verb.participle}"
            raise ForbiddenError(message, forbidden)
        async for id, refusal in TimeSlice().paced((missed := await changes.make()).items()):
            refuse(id, refusal)
        return count - len(missed), self._views(caller, scope, newest, refusals, changes.warnings)
