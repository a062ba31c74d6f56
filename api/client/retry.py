"""Sending a request again while a daemon that has answered before is away."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from skerry.api.client.transport import (
    Json,
    NoConnectionError,
    Request,
    Transport,
    UnreachableError,
)

T = TypeVar("T")

_RESTART_PATIENCE = 600.0  # long enough to upgrade the daemon
_SUBMIT_PATIENCE = 20.0  # long enough to restart it
_SLOWEST_RETRY = 1.0


class PatientCaller:
    """Only for requests that do no harm when they arrive twice. Threads may share one."""

    def __init__(
        self, transport: Transport, on_outage: Callable[[str], None] | None, seconds: float | None
    ) -> None:
        self._transport = transport
        self._on_outage = on_outage
        self._outage = threading.Lock()
        self._patience = _RESTART_PATIENCE if seconds is None else seconds
        self._submit_patience = _SUBMIT_PATIENCE if seconds is None else seconds

    def call(self, request: Request, deadline: float = math.inf) -> Json:
        return self.riding_out(lambda: self._transport.call(request), deadline)

    def riding_out(self, attempt: Callable[[], T], deadline: float = math.inf) -> T:
        try:
            return attempt()
        except UnreachableError as error:
            if not self._transport.has_answered:
                raise
            return self._retry(attempt, error, min(deadline, time.monotonic() + self._patience))

    def submit(self, request: Request) -> Json:
        """Also tries again after a first request whose reply was lost: it may have made jobs."""
        lost: list[UnreachableError] = []

        def send() -> Json:
            try:
                return self._transport.call(request)
            except UnreachableError as error:
                if not lost and not isinstance(error, NoConnectionError):
                    lost.append(error)
                raise

        try:
            return send()
        except UnreachableError as error:
            if not lost and not self._transport.has_answered:
                raise
            first = error
        try:
            return self._retry(send, first, time.monotonic() + self._submit_patience)
        except UnreachableError as error:
            if lost:
                raise UnreachableError(f"{lost[0]}; the job may have been submitted") from error
            raise

    def _retry(self, attempt: Callable[[], T], error: UnreachableError, deadline: float) -> T:
        # Of the threads that meet one outage, only the first reports it.
        with ExitStack() as reporting:
            if self._on_outage and self._outage.acquire(blocking=False):
                reporting.callback(self._outage.release)
                self._on_outage(f"{error}; trying again")
            pause = 0.05
            while time.monotonic() < deadline:
                time.sleep(pause := min(1.5 * pause, _SLOWEST_RETRY))
                with suppress(UnreachableError):
                    return attempt()
        raise error
