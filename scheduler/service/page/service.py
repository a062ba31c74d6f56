"""The use cases of the web page."""

import asyncio
import os
from pathlib import Path

from skerry.jobspec import jobid
from skerry.jobspec.workflow import JOB_SCHEMES
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.fleet.hub.hub import Hub
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.views.page import MapView, TiesView, TimelineView
from skerry.scheduler.node.launch.output import StreamName, kept_path
from skerry.scheduler.service.caller import Caller
from skerry.scheduler.service.lookup import Lookup
from skerry.scheduler.service.page import timeline
from skerry.scheduler.service.page.map import MapCache
from skerry.scheduler.store.reader import Reader

_MOST_NAMED = 50
_TAIL_BYTES = 64 << 10


class PageService:
    """Answers the page. Every reply stays small, whatever the size of the cluster or of a job."""

    def __init__(
        self, table: JobTable, reader: Reader, hub: Hub, clock: Clock, lookup: Lookup, state: Path
    ) -> None:
        self._table, self._reader, self._hub = table, reader, hub
        self._clock, self._lookup, self._state = clock, lookup, state
        self._maps = MapCache(table.active)

    def map(self, caller: Caller, instance: str | None, known_layout: str) -> MapView:
        """Return the instance's map, without its layout if that has the digest `known_layout`."""
        owner, table = self._lookup.instance(caller, instance), self._table
        queue = self._table.require_instance(owner).scheduler.view
        layout, load = self._maps.of(queue)
        if owner:
            active = len(table.nested[owner].jobs)
        else:
            active = len(table.active) - sum(len(each.jobs) for each in table.nested.values())
        running, first = len(queue.resources.held), queue.first_in_line
        return {
            **load,
            "layout": None if layout["digest"] == known_layout else layout,
            "running": running,
            "waiting": active - running,
            "next": jobid.encode(first.id) if first else None,
            "now": self._clock.wall(),
            "rehearsal": self._hub.rehearsal,
        }

    async def timeline(self, caller: Caller, instance: str | None, seconds: float) -> TimelineView:
        """Return what has run in the last `seconds`, what runs and what is reserved."""
        owner, now = self._lookup.instance(caller, instance), self._clock.wall()
        queue = self._table.require_instance(owner).scheduler.view
        return await timeline.around(queue, self._table.active, self._reader, owner, seconds, now)

    def ties(self, caller: Caller, id: str) -> TiesView:
        """Return a job's dependencies and group, which its reason tells anyone while it waits."""
        job, reader = self._lookup.any_job(caller, id), self._reader
        awaited = reader.dependencies(job.jobspec_id) if job.attributes.depends else []
        first = job.attributes.submission_id
        members = reader.group_members(first, _MOST_NAMED) if job.attributes.together else []
        return {
            "dependencies": [
                {"scheme": scheme, "job": jobid.encode(int(value))}
                if scheme in JOB_SCHEMES
                else {"scheme": scheme, "time": value or None}
                for scheme, value in awaited[:_MOST_NAMED]
            ],
            "more_dependencies": len(awaited[_MOST_NAMED:]),
            "group": jobid.encode_all(members),
        }

    async def tail(
        self, caller: Caller, id: str, stream: StreamName, after: int
    ) -> tuple[int, bytes]:
        """Return an offset and the output from there. It skips ahead, so no job floods a page."""
        path = kept_path(self._state, self._lookup.owned_job(caller, id).id, stream)
        return await asyncio.to_thread(_read_tail, path, after)


def _read_tail(path: Path, after: int) -> tuple[int, bytes]:
    try:
        with path.open("rb", buffering=0) as file:
            offset = max(after, file.seek(0, os.SEEK_END) - _TAIL_BYTES)
            return offset, os.pread(file.fileno(), _TAIL_BYTES, offset)
    except FileNotFoundError:  # The job has not started.
        return after, b""
