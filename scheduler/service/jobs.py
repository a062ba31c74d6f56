"""Use cases about jobs that exist, one at a time: list, read, wait, cancel and change."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path

from skerry.jobspec import jobid
from skerry.jobspec.errors import quote, suggestion
from skerry.jobspec.rset import ResourceSet
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import placement
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.daemon.output_files import ReasonLines
from skerry.scheduler.fleet.hub.hub import Hub
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import FailuresReaped
from skerry.scheduler.model.job import Failure, JobState
from skerry.scheduler.model.views import jobs as views
from skerry.scheduler.node.launch.output import StreamName, kept_path
from skerry.scheduler.service import errors, limits
from skerry.scheduler.service.changes import Changes
from skerry.scheduler.service.job_view import JobViewer
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.service.queries import JobFilter, OutputQuery
from skerry.scheduler.service.time_limits import NewLimit
from skerry.scheduler.store.codec import JobRecord
from skerry.scheduler.store.search import STATE_FILTERS, JobQuery
from skerry.scheduler.store.store import Store

_READ_AGAIN = 100  # jobs of a list at once: about as many as are explained in one time slice
_CHUNK_BYTES = 256 << 10
_TAIL_BYTES = 64 << 10
# How far back the last lines may begin, in all and for each. A progress bar is one endless line.
_LAST_LINES_BYTES, _LINE_BYTES = 16 << 20, 1 << 10
# Tasks write straight to the file, which may be on NFS, where nothing announces a write.
_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 0.25


class JobService:
    """Shows and changes single jobs, each named by its id as a user writes it."""

    def __init__(
        self,
        daemon: Daemon,
        table: JobTable,
        store: Store,
        lookup: Lookup,
        viewer: JobViewer,
        reason_lines: ReasonLines,
        hub: Hub,
        changes_by: Callable[[Caller], Changes],
    ) -> None:
        self._daemon, self._table, self._store, self._hub = daemon, table, store, hub
        self._lookup, self._viewer, self._reason_lines = lookup, viewer, reason_lines
        self._changes_by, self._state = changes_by, store.database.path.parent

    async def page(self, caller: Caller, wanted: JobFilter) -> views.JobPageView:
        """Return the newest jobs that pass the filter."""
        limit = min(wanted.limit, limits.PAGE_JOBS)
        query = JobQuery(
            limit=limit + 1,
            states=list(dict.fromkeys(map(_state_filter, wanted.state))),
            ids=[jobid.decode(id) for id in wanted.id],
            name=wanted.name,
            tag=wanted.tag,
            user=wanted.user,
            before=jobid.decode(wanted.cursor) if wanted.cursor else None,
            queue=wanted.queue,
            parent=None if wanted.id else self._lookup.instance(caller, wanted.instance),
            tree=wanted.tree,
        )
        read_at, time_slice = self._store.reader.revision, TimeSlice()
        found = await self._store.reader.find(query, time_slice)
        following = found[limit - 1].public["id"] if len(found) > limit else None
        current = self._current(found[:limit], read_at, query, time_slice)
        jobs = [self._view(caller, job) async for job in current]
        return {"jobs": jobs, "next": following, "rehearsal": self._hub.rehearsal}

    async def get(self, caller: Caller, id: str, wait: float = 0) -> views.JobView:
        """Return the job once it is inactive, or as it stands after `wait` seconds."""
        job = self._lookup.any_job(caller, id)
        if wait and job.state != JobState.INACTIVE:
            await self._daemon.wait(job.id, min(wait, limits.WAIT_SECONDS))
            job = self._lookup.any_job(caller, id)
        if job.state == JobState.INACTIVE:
            await self._reason_lines.settled([job.id])
        return self._view(caller, job)

    def jobspec(self, caller: Caller, id: str) -> bytes:
        """Return the job's canonical jobspec, as JSON."""
        return self._store.reader.document(self._lookup.owned_job(caller, id).jobspec_id)

    async def eventlog(self, caller: Caller, id: str) -> bytes:
        """Return the job's event log, with one JSON object a line."""
        return await self._store.reader.read_eventlog(self._lookup.owned_job(caller, id).id)

    async def output(
        self, caller: Caller, id: str, stream: StreamName, query: OutputQuery
    ) -> tuple[int, AsyncIterator[bytes]]:
        """Return where the wanted part of the kept output begins, and that part."""
        job = self._lookup.owned_job(caller, id)
        if job.is_redirected and (path := self._viewer.output_path(job, stream)):
            message = f"the {stream} of this job is not kept here: it goes to {path}"
            raise errors.ConflictError(message)
        kept, offset = kept_path(self._state, job.id, stream), query.offset
        if query.tail is not None:
            offset = max(offset, await _start_of_last(query.tail, kept))
        if _size(kept) > offset:
            # Once the reply has begun, a shortage of descriptors or threads can only break it off.
            await asyncio.to_thread(_read, kept, offset, 0)
        return offset, self._chunks(job.id, kept, offset, query.follow)

    async def output_tail(
        self, caller: Caller, id: str, stream: StreamName, after: int
    ) -> tuple[int, bytes]:
        """Return an offset and the output from there. It skips ahead, so no job floods a page."""
        path = kept_path(self._state, self._lookup.owned_job(caller, id).id, stream)
        offset = max(after, (end := _size(path)) - _TAIL_BYTES)
        return offset, await asyncio.to_thread(_read, path, offset, _TAIL_BYTES) if end else b""

    def resource_set(self, caller: Caller, id: str) -> ResourceSet:
        """Return what the job was granted, as Flux's R."""
        job = self._lookup.any_job(caller, id)
        shown = job.public
        if job.nslots is None or shown["t_run"] is None:
            message = f"job {shown['id']} has no R: it has not been granted resources"
            raise errors.NotFoundError(message)
        return placement.to_r(shown["placement"], job.nslots, shown["t_run"], shown["expiration"])

    def attempts(self, caller: Caller, id: str) -> views.AttemptsView:
        job = self._lookup.owned_job(caller, id)
        attempts, shown = self._store.reader.earlier_attempts(job.id), job.public
        if shown["t_run"] is not None:
            last: views.AttemptView = {
                "attempt": shown["attempt"],
                "t_run": shown["t_run"],
                "t_end": shown["t_inactive"],
                "result": shown["result"],
                "exit_code": shown["exit_code"],
                "reason": job.ending,
                "placement": shown["placement"],
            }
            attempts.append(last)
        return {"attempts": attempts}

    async def cancel(self, caller: Caller, id: str, message: str | None = None) -> views.JobView:
        """Cancel the job. That is harmless if it has ended."""
        cancel = partial(Changes.cancel, message=message)
        return await self._change(caller, self._lookup.owned_job(caller, id), cancel)

    async def signal(self, caller: Caller, id: str, number: int) -> views.JobView:
        """Signal the job's tasks, and return once every node has."""
        signal = partial(Changes.signal, number=number)
        return await self._change(caller, self._lookup.owned_job(caller, id), signal)

    async def release(self, caller: Caller, id: str) -> views.JobView:
        """Give a held job back its urgency, or confirm a job that a backup has brought back."""
        return await self._change(caller, self._lookup.owned_job(caller, id), Changes.release)

    async def update(
        self, caller: Caller, id: str, urgency: int | None = None, limit: NewLimit | None = None
    ) -> views.JobView:
        """Change a job's time limit, or a waiting job's urgency, or both."""
        job = self._lookup.owned_job(caller, id)
        if urgency is not None and urgency > job.public["urgency"]:  # whatever its state
            self._lookup.check_urgency(caller, urgency, job.parent)
        update = partial(Changes.update, urgency=urgency, limit=limit)
        return await self._change(caller, job, update)

    async def failures(self, caller: Caller, instance: str | None = None) -> views.FailuresView:
        """Return the jobs of an instance that did not complete, if a script answers for them."""
        if owner := self._lookup.instance(caller, instance):
            self._lookup.owned_job(caller, jobid.encode(owner))
        found = self._table.require_instance(owner)
        if found.is_closed:
            raise errors.ConflictError("the instance is ending")
        if found.failures is None:
            return {"failures": None}
        failures = TimeSlice().paced(list(found.failures.values()))
        return {"failures": [_failure_view(each) async for each in failures]}

    async def acknowledge(self, caller: Caller, id: str) -> views.JobView:
        """Keep an ended job from failing its instance's script, or a later `wait --all` there."""
        job = self._lookup.owned_job(caller, id)
        if job.state != JobState.INACTIVE:
            raise errors.ConflictError(f"job {job.public['id']} has not ended")
        await self._daemon.apply(FailuresReaped(job.parent, [job.id], acknowledges=True))
        return self._view(caller, job)

    async def _current(
        self, found: Sequence[JobRecord], read_at: int, query: JobQuery, time_slice: TimeSlice
    ) -> AsyncIterator[JobRecord]:
        """Yield the jobs in time slices, each as it then stands, if it still passes the query.

        A record from before a commit may not go with the reason that the core gives after it.
        `read_at` is the store's revision from before they were found.
        """
        reader, ids = self._store.reader, [job.id for job in found]
        current, read_until = {job.id: job for job in found}, len(ids)
        for position, id in enumerate(ids):
            if time_slice.is_over:
                await time_slice.pause()
            if position == read_until or reader.revision != read_at:
                read_at, read_until = reader.revision, position + _READ_AGAIN
                again = reader.jobs(query._replace(ids=ids[position:read_until]))
                current = {job.id: job for job in again}
            if id in current:
                yield current[id]

    def _view(self, caller: Caller, job: JobRecord) -> views.JobView:
        return self._viewer.view(job, is_own=self._lookup.may_see_inside(caller, job))

    async def _chunks(
        self, job: int, path: Path, offset: int, follow: bool
    ) -> AsyncIterator[bytes]:
        pause = _FIRST_POLL_SECONDS
        while True:
            is_last = not follow or job not in self._table.active
            end = _size(path)  # A reader that went beyond it could be held for ever by a writer.
            while offset < end:
                size = min(_CHUNK_BYTES, end - offset)
                if not (chunk := await asyncio.to_thread(_read, path, offset, size)):
                    break
                offset, pause = offset + len(chunk), _FIRST_POLL_SECONDS
                yield chunk
            if is_last:
                return
            await self._daemon.wait(job, pause)
            pause = min(pause * 2, _LAST_POLL_SECONDS)

    async def _change(
        self, caller: Caller, job: JobRecord, change: Callable[[Changes, JobRecord], None]
    ) -> views.JobView:
        change(changes := self._changes_by(caller), job)
        for refusal in (await changes.make()).values():
            raise refusal
        view = self._view(caller, self._lookup.any_job(caller, job.public["id"]))
        return view | {"warnings": view["warnings"] + changes.warnings[job.id]}


def _failure_view(failure: Failure) -> views.FailureView:
    return {
        "id": jobid.encode(failure.job),
        "name": failure.name,
        "result": failure.result.value,
        "exit_code": failure.exit_code,
        "message": failure.message,
        "reaped": failure.is_reaped,
        "acknowledged": failure.is_acknowledged,
    }


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # The job has not started.
        return 0


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), size, offset)


async def _start_of_last(lines: int, path: Path) -> int:
    """Return the offset of a file's last so many lines."""
    if not (end := _size(path)) or not lines:
        return end
    floor = max(end - _LAST_LINES_BYTES - lines * _LINE_BYTES, 0)
    end -= 1  # The last byte belongs to the last line, whether or not it ends that.
    while end > floor:
        start = max(end - _CHUNK_BYTES, floor)
        chunk = await asyncio.to_thread(_read, path, start, end - start)
        if (found := chunk.count(b"\n")) >= lines:
            return start + len(chunk.rsplit(b"\n", lines)[0]) + 1
        end, lines = start, lines - found
    return floor


def _state_filter(name: str) -> str:
    if name.lower() not in STATE_FILTERS:
        message = f"unknown state {quote(name)}; {suggestion(name, STATE_FILTERS)}"
        raise errors.InvalidError(message, "state")
    return name.lower()
