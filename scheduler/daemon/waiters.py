"""Requests that wait for a job to end."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable


class EndWaiters:
    """The futures of those who wait, by job."""

    def __init__(self) -> None:
        self._by_job: defaultdict[int, set[asyncio.Future[None]]] = defaultdict(set)

    async def wait(self, job: int, seconds: float) -> None:
        """Return once the job is released, or after that many seconds."""
        loop = asyncio.get_running_loop()
        ended = loop.create_future()
        self._by_job[job].add(ended)
        timer = loop.call_later(seconds, wake, (ended,))
        try:
            await ended
        finally:
            timer.cancel()
            self._by_job[job].discard(ended)
            if not self._by_job[job]:
                del self._by_job[job]

    def release(self, job: int) -> None:
        wake(self._by_job.get(job, ()))

    def release_all(self) -> None:
        for waiters in self._by_job.values():
            wake(waiters)


def wake(waiters: Iterable[asyncio.Future[None]], error: Exception | None = None) -> None:
    """Resolve the futures that are still awaited, with the error if there is one."""
    for waiter in waiters:
        if waiter.done():
            continue
        if error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)
