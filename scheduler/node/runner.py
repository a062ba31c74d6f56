"""`--exec none`: a runner that starts nothing. Each job holds its grant for its duration."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence

from skerry.scheduler.model.events import PartEnded, PartFailed, PartKey, PartStarted, Report
from skerry.scheduler.model.parts import USUAL_HALT, Halt, Launch, Lines, Live, unenforced
from skerry.scheduler.model.views.nodes import Enforcement


class NullRunner:
    def __init__(self) -> None:
        self._timers: dict[PartKey, asyncio.Handle] = {}

    async def open(self, report: Callable[[Report], None]) -> None:
        self._report = report
        self._loop = asyncio.get_running_loop()

    def launch(self, launch: Launch) -> None:
        grants = launch.allocation.grants
        self.adopt([PartKey(launch.job, launch.attempt, g.rank) for g in grants], launch, None)

    def adopt(self, parts: Sequence[PartKey], launch: Launch | None, started: float | None) -> None:
        now = time.time()
        if launch is None:
            lost = PartFailed(parts[0], now, "lost", "its grant could not be taken back")
            self._loop.call_soon(self._report, lost)
        elif started is None:
            self._loop.call_soon(self._report, PartStarted(parts[0], now))
        left = (started or now) + launch.jobspec.duration - now if launch else 0
        for part in parts:
            self._end_after(left, part, 0 if launch else None)

    def adopted(self) -> None:
        """Nothing outlives the daemon here, so nothing can be stale."""

    def stop(self, part: PartKey, how: Halt = USUAL_HALT) -> None:
        if timer := self._timers.get(part):
            timer.cancel()
            self._end_after(0, part, None)

    def warn(self, part: PartKey, number: int) -> None:
        """There is no task to hear it."""

    def forget(self, part: PartKey) -> None:
        """No report is repeated here."""

    def pass_barrier(self, part: PartKey, number: int, pairs: dict[str, str]) -> None:
        """No task waits here."""

    async def empty_files(self, rank: int, uid: int, paths: Sequence[str]) -> None:
        """No file is touched here."""

    async def append_lines(self, rank: int | None, lines: Lines) -> None:
        """No file is touched here."""

    async def inspect(self, jobs: Collection[int] | None = None) -> dict[PartKey, Live]:
        return {}

    def enforcement(self) -> Enforcement:
        return unenforced("nothing is run")

    async def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def _end_after(self, seconds: float, part: PartKey, status: int | None) -> None:
        self._timers[part] = self._loop.call_later(max(seconds, 0), self._end, part, status)

    def _end(self, part: PartKey, status: int | None) -> None:
        del self._timers[part]
        self._report(PartEnded(part, time.time(), status))
