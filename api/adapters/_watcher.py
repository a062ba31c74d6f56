"""Tells of jobs' changes from a thread, for tools that do not ask."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from skerry.api.adapters._jobs import Scheduler, Status
from skerry.api.client import UnreachableError
from skerry.jobspec.errors import SkerryError

Listener = Callable[[Status], None]

_LOOK = 0.25  # how late a start may be told; an end is told at once
_AWAITED = 100_000  # the most that one wait takes
_REST_PER_JOB = 50e-6  # between looks, so that many jobs do not keep the daemon busy


class Watcher:
    """Its thread lives only while there are jobs to watch."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._listeners: dict[str, list[Listener]] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, job_id: str, listener: Listener) -> None:
        """The listener hears the job's status again and again, and its end once."""
        with self._lock:
            self._listeners.setdefault(job_id, []).append(listener)
            if not (self._thread and self._thread.is_alive()):  # none survives a fork
                self._thread = threading.Thread(target=self._run, name="skerry", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while ids := self._ids_or_leave():
            for status in self._statuses(ids):
                with self._lock:
                    listeners = list(self._listeners[status.id])
                    if status.has_ended:
                        del self._listeners[status.id]
                for listener in listeners:
                    listener(status)
            time.sleep(len(ids) * _REST_PER_JOB)

    def _ids_or_leave(self) -> list[str]:
        with self._lock:
            if not self._listeners:
                self._thread = None
            return list(self._listeners)

    def _statuses(self, ids: list[str]) -> list[Status]:
        try:
            with suppress(UnreachableError):  # asking for the statuses waits out a restart
                self._scheduler.client.wait_many(ids[:_AWAITED], until="any", timeout=_LOOK)
            return list(self._scheduler.statuses(ids))
        except SkerryError as error:
            return [Status(each, "UNKNOWN", why=f"lost sight of {each}: {error}") for each in ids]
