"""Sending a request again while a daemon that has answered before is away."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from skerry.api.client.transport import (
    NoConnectionError,
    Reply,
    Request,
    Transport,
    UnreachableError,
)

RESTART_PATIENCE = 600.0  # long enough to upgrade the daemon
_SUBMIT_PATIENCE = 20.0  # long enough to restart it
_SLOWEST_RETRY = 1.0


class Retrier:
    """Repeats requests that do no harm when they arrive twice. Threads may share one."""

    def __init__(
        self, transport: Transport, on_outage: Callable[[str], None] | None, patience: float | None
    ) -> None:
        self._transport = transport
        self._on_outage = on_outage
        self._outage = threading.Lock()
        self._patience = RESTART_PATIENCE if patience is None else patience
        self._submit_patience = _SUBMIT_PATIENCE if patience is None else patience

    def call(self, request: Request[Reply], deadline: float = math.inf) -> Reply:
        return self.with_retries(lambda: self._transport.call(request), deadline)

    def with_retries(self, attempt: Callable[[], Reply], deadline: float = math.inf) -> Reply:
        """Return what `attempt` returns. A daemon that has never answered is not waited for."""
        try:
            return attempt()
        except UnreachableError as error:
            if not self._transport.has_answered:
                raise
            return self._retry(attempt, error, min(deadline, time.monotonic() + self._patience))

    def submit(self, request: Request[Reply]) -> Reply:
        """Send a submission. Even a first request is repeated if it may have made jobs."""
        lost: list[UnreachableError] = []

        def send() -> Reply:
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

    def _retry(
        self, attempt: Callable[[], Reply], error: UnreachableError, deadline: float
    ) -> Reply:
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
