"""Streams of the events of all jobs, read from the store on demand.

Nothing is queued for a reader: it has a cursor, and the next page is read when the last has left.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import lru_cache
from typing import Literal

from skerry.jobspec import jobid
from skerry.jobspec.errors import quote, suggestion
from skerry.scheduler.core.core import Core
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.eventlog import EVENT_NAMES
from skerry.scheduler.model.job import exit_code
from skerry.scheduler.model.views.events import EventView, NoticeView
from skerry.scheduler.service import limits
from skerry.scheduler.service.errors import InvalidError
from skerry.scheduler.service.job_view import public_ending
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.service.queries import EventFilter
from skerry.scheduler.service.subscriptions import Subscriptions
from skerry.scheduler.store.feed import Cursor, Feed, Line, LoggedJob, Wanted
from skerry.scheduler.store.reader import Reader

# Writes an event with its id. A notice has no id; with neither, it only keeps a connection alive.
Encoder = Callable[[bytes | None, EventView | NoticeView | None], bytes]

_NAMES = (*EVENT_NAMES, "gap", "nodes")
_GAP = "old jobs have been deleted (--keep-for, --keep-jobs), and some events are missing here"
# Of another user's events, only what their job shows too. Notes quote commands and paths.
_PUBLIC_CONTEXT = {"type", "severity", "status", "urgency"}

_encoded = lru_cache(maxsize=1024)(jobid.encode)  # A job's lines come several at a time.


class EventService:
    """Opens streams of events."""

    def __init__(
        self, core: Core, reader: Reader, clock: Clock, lookup: Lookup, subscriptions: Subscriptions
    ) -> None:
        self.core, self.reader, self.clock, self.lookup = core, reader, clock, lookup
        self.subscriptions = subscriptions
        self.feed = Feed(reader)

    def stream(self, caller: Caller, wanted: EventFilter, encode: Encoder) -> AsyncIterator[bytes]:
        """Return the wanted events, encoded.

        They are encoded here, so that this work too is done within the reader's time slices.
        """
        for name in wanted.name:
            if name not in _NAMES:
                message = f"no event is named {quote(name)}; {suggestion(name, _NAMES)}"
                raise InvalidError(message, "name")
        return _Stream(self, caller, wanted, encode).chunks()


class _Stream:
    """One reader's place among the events, and what it may see of each."""

    def __init__(
        self, service: EventService, caller: Caller, wanted: EventFilter, encode: Encoder
    ) -> None:
        self._service, self._caller, self._filter, self._encode = service, caller, wanted, encode
        self._sent: Cursor | None = None  # where the reader would resume
        if wanted.since in ("now", "start"):
            self._cursor = service.feed.now() if wanted.since == "now" else service.feed.start
            jobs = {service.lookup.any_job(caller, id).id for id in wanted.job}
        else:
            self._cursor = self._sent = service.feed.cursor(wanted.since)
            jobs = {jobid.decode(id) for id in wanted.job}  # They may have been deleted since.
        self._instance = service.lookup.instance(caller, wanted.instance)
        self._wanted = Wanted(self._accepts, set(wanted.name), jobs)
        self._still_stored = list(jobs)
        is_about_jobs = jobs or wanted.tag or wanted.user
        self._wants_nodes = not is_about_jobs and (not wanted.name or "nodes" in wanted.name)
        self._node_changes = service.core.node_changes
        self._committed = service.subscriptions.subscribe(caller.user.name)

    async def chunks(self) -> AsyncIterator[bytes]:
        loop = asyncio.get_running_loop()
        yield self._keep_alive()
        due = loop.time() + limits.KEEP_ALIVE_SECONDS
        while True:
            async with self._service.subscriptions.throttle.slice() as time_slice:
                if self._has_outlasted_its_job():
                    return
                self._committed.clear()
                chunk, is_last = self._read(time_slice)
            if chunk or loop.time() >= due:
                yield chunk or self._keep_alive()
                due = loop.time() + limits.KEEP_ALIVE_SECONDS
            if is_last and not self._filter.follow:
                yield self._keep_alive()
                return
            if is_last:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await self._committed.wait()

    def _read(self, time_slice: TimeSlice) -> tuple[bytes, bool]:
        """Return the next page of events, and whether it is the last for now."""
        messages = []

        def add(line: Line) -> None:
            self._sent = line.cursor
            messages.append(self._encode(bytes(line.cursor), self._view(line)))

        page = self._service.feed.read(self._cursor, self._wanted, time_slice, add)
        self._cursor = page.cursor
        if page.has_gap and self._minds_gap():
            messages = [self._notice("gap", _GAP), *messages, self._keep_alive()]
        if self._wants_nodes and self._node_changes != self._service.core.node_changes:
            self._node_changes = self._service.core.node_changes
            messages.append(self._notice("nodes"))
        return b"".join(messages), page.is_last

    def _view(self, line: Line) -> EventView:
        job, entry, _, ending = line
        is_own = self._service.lookup.may_see_inside(self._caller, job)
        context = entry.get("context", {})
        if not is_own:
            context = {key: value for key, value in context.items() if key in _PUBLIC_CONTEXT}
        event: EventView = {
            "job": _encoded(job.id),
            "timestamp": entry["timestamp"],
            "name": entry["name"],
            "context": context,
            "job_name": job.name,
            "user": job.user,
        }
        if entry["name"] == "submit":
            event["tags"] = job.tags
            event["instance"] = _encoded(job.parent) if job.parent else None
        elif ending:
            ended, reason = ending
            event["result"] = ended.result
            event["exit_code"] = ended.status and exit_code(ended.status)
            event["reason"] = public_ending(reason) if reason and not is_own else reason
            if is_own and (warnings := self._service.reader.warnings([ended])):
                event["warnings"] = warnings[job.id]
        return event

    def _notice(self, name: Literal["nodes", "gap"], message: str = "") -> bytes:
        notice: NoticeView = {"job": None, "timestamp": self._service.clock.wall(), "name": name}
        return self._encode(None, {**notice, "message": message} if message else notice)

    def _keep_alive(self) -> bytes:
        """Return an empty message, which moves the reader past what its filters left out."""
        sent, self._sent = self._sent, self._cursor
        return self._encode(None if sent == self._cursor else bytes(self._cursor), None)

    def _accepts(self, job: LoggedJob) -> bool:
        user, tag, ids = self._filter.user, self._filter.tag, self._wanted.jobs
        if (user and job.user != user) or (tag and tag not in job.tags):
            return False
        return job.id in ids if ids else self._is_within(job.parent)

    def _is_within(self, instance: int) -> bool:
        if not self._filter.tree:
            return instance == self._instance
        # A job is younger than the one that owns its instance.
        while self._instance and instance > self._instance:
            instance = self._service.reader.parent_of(instance)
        return self._instance in (0, instance)

    def _minds_gap(self) -> bool:
        """Whether deleted events may have been wanted. Only for jobs named by id is that known."""
        if not self._wanted.jobs:
            return True
        before = self._still_stored
        self._still_stored = [job.id for job in self._service.reader.statuses(before)]
        return len(self._still_stored) < len(before)

    def _has_outlasted_its_job(self) -> bool:
        """Whether the stream was opened with the token of an attempt that has ended since."""
        if not self._caller.job:
            return False
        job = self._service.core.active.get(self._caller.job)
        return job is None or job.allocation is None or job.attempt != self._caller.attempt
