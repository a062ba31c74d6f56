"""Which events a stream asked for, and what its reader may see of each."""

import sqlite3
from collections.abc import Set
from functools import lru_cache
from typing import Any

import orjson
from fastapi import Request

from skerry.api.server.dependencies import daemon_of
from skerry.api.server.lookup import instance_meant, may_see_inside
from skerry.jobspec import jobid
from skerry.scheduler.model.eventlog import LogEntry
from skerry.scheduler.model.job import exit_code
from skerry.scheduler.service.job_view import public_ending
from skerry.scheduler.store.feed import Wanted
from skerry.scheduler.store.records import JobStatus, warnings_of

# Of another user's events, only what their job shows too. Notes quote commands and paths.
_PUBLIC_CONTEXT = {"type", "severity", "status", "urgency"}

_encoded = lru_cache(maxsize=1024)(jobid.encode)  # A job's lines come several at a time.


class EventView:
    def __init__(
        self,
        request: Request,
        jobs: Set[int],
        names: Set[str],
        tag: str | None,
        user: str | None,
        *,
        tree: bool,
    ) -> None:
        self.wanted = Wanted(self._accepts, names, jobs)
        self.wants_nodes = not (jobs or tag or user) and (not names or "nodes" in names)
        self._request = request
        self._reader = daemon_of(request).reader
        self._jobs = jobs
        self._not_missed = list(jobs)
        self._tag = tag
        self._user = user
        self._instance = instance_meant(request)
        self._tree = tree

    def minds_gap(self) -> bool:
        """Of deleted jobs nothing is known, except that those asked for by id are gone."""
        if not self._jobs:
            return True
        before = self._not_missed
        self._not_missed = [job.id for job in self._reader.statuses(before)]
        return len(self._not_missed) < len(before)

    def event(self, job: sqlite3.Row, entry: LogEntry) -> dict[str, Any]:
        name, context = entry["name"], entry.get("context", {})
        owned = JobStatus(job["id"], job["user"], job["parent"] or 0, "RUN", None, None, [])
        is_own = may_see_inside(self._request, owned)
        if not is_own:
            context = {key: value for key, value in context.items() if key in _PUBLIC_CONTEXT}
        event = {
            "job": _encoded(job["id"]),
            "timestamp": entry["timestamp"],
            "name": name,
            "context": context,
            "job_name": job["name"],
            "user": job["user"],
        }
        if name == "submit":
            event["tags"] = orjson.loads(job["tags"] or "[]")
            event["instance"] = job["parent"] and _encoded(job["parent"])
        elif name == "clean":
            event |= self._ending(job, is_own=is_own)
        return event

    def _accepts(self, job: sqlite3.Row) -> bool:
        if self._user and job["user"] != self._user:
            return False
        if self._tag and self._tag not in orjson.loads(job["tags"] or "[]"):
            return False
        return job["id"] in self._jobs if self._jobs else self._is_within(job["parent"] or 0)

    def _ending(self, job: sqlite3.Row, *, is_own: bool) -> dict[str, Any]:
        reason = job["reason"] and orjson.loads(job["reason"])
        if reason and not is_own:
            reason = public_ending(reason)
        code = None if job["status"] is None else exit_code(job["status"])
        ending = {"result": job["result"], "exit_code": code, "reason": reason}
        if is_own and (job["notes"] or job["warned"]):
            ending["warnings"] = warnings_of(job)
        return ending

    def _is_within(self, instance: int) -> bool:
        if not self._tree:
            return instance == self._instance
        # A job is younger than the one that owns its instance.
        while self._instance and instance > self._instance:
            instance = self._reader.parent_of(instance)
        return self._instance in (0, instance)
