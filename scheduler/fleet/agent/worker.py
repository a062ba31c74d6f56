"""An agent's parts: it runs what it is told to, and repeats its reports until they are stored."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from skerry.jobspec import jobid
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet.launch_codec import RefittedError
from skerry.scheduler.fleet.protocol import Link
from skerry.scheduler.fleet.spool import SpoolSender
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.events import (
    PartAtBarrier,
    PartEnded,
    PartFailed,
    PartKey,
    PartNoted,
    PartStarted,
    Report,
)
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.local import LocalRunner
from skerry.scheduler.node.shepherd.protocol import FROZEN, NODE_LOST, NODE_UNFIT

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Part:
    allocation: Allocation | None = None
    reports: dict[object, Report] = field(default_factory=dict)  # the latest of each kind
    is_wanted: bool = False  # by the daemon, in this session

    @property
    def has_ended(self) -> bool:
        return PartEnded in self.reports


class Worker:
    def __init__(
        self,
        runner: LocalRunner,
        state: Path,
        on_run: Callable[[NodeLaunch], None],
        on_end: Callable[[PartKey], None],
        on_cleared: Callable[[], None],
    ) -> None:
        self.parts: dict[PartKey, _Part] = {}  # until they are forgotten
        self._runner, self._on_run, self._on_end = runner, on_run, on_end
        self._on_cleared = on_cleared
        self._shipper = SpoolSender(state, self._ship)
        self._link: Link | None = None
        self._stale: set[PartKey] | None = None  # set from "adopted" until they are gone
        self._has_changed = asyncio.Event()

    async def open(self) -> None:
        await self._runner.open(self._hear, waits=True)
        for key in self._runner.inherited():
            self.parts[key] = _Part()
            self._runner.adopt(key, None, None)

    def running(self) -> list[PartKey]:
        return [key for key, part in self.parts.items() if not part.has_ended]

    def held(self) -> dict[int, Allocation]:
        return {
            key.job: part.allocation or Allocation(())
            for key, part in self.parts.items()
            if not part.has_ended
        }

    def begin_session(self, link: Link) -> None:
        self._link = link

    def end_session(self) -> None:
        self._link = self._stale = None
        self._shipper.reset()
        for part in self.parts.values():
            part.is_wanted = False

    def launch(self, key: PartKey, launch: NodeLaunch | SkerryError) -> None:
        self._want(key, (0, 0), launch)
        if isinstance(launch, SkerryError):
            self._refuse(key, launch)
        else:
            self._runner.launch(launch)

    def adopt(
        self,
        key: PartKey,
        offsets: Sequence[int],
        launch: NodeLaunch | SkerryError | None,
        *,
        may_start: bool,
    ) -> None:
        is_known = key in self.parts
        part = self._want(key, offsets, launch)
        if is_known:
            for report in list(part.reports.values()):
                self._tell(report)
        elif may_start and isinstance(launch, SkerryError):
            self._refuse(key, launch)
        else:
            self._runner.adopt(
                key, launch if may_start and isinstance(launch, NodeLaunch) else None, None
            )

    def adopted(self, strangers: Collection[PartKey]) -> None:
        """The node is ready once every other part is gone."""
        for key in self._runner.strangers - set(strangers):
            self.parts.setdefault(key, _Part())
            self._runner.adopt(key, None, None)
        spared = set(self.running()).intersection(strangers)
        for key in spared:
            del self.parts[key]
            self._on_end(key)
        self._runner.spare(spared)
        self._runner.adopted()
        self._stale = {key for key, part in self.parts.items() if not part.is_wanted}
        self._shipper.discard_all_but(self.parts)
        for key in list(self._stale):
            self._runner.stop(key)
        self._clear_stale(list(self._stale))

    def forget(self, key: PartKey) -> None:
        self.parts.pop(key, None)
        self._runner.forget(key)
        self._shipper.discard(key)
        self._has_changed.set()

    def credit(self, size: int) -> None:
        self._shipper.credit(size)

    def give_up(self, keys: Collection[PartKey], note: str) -> None:
        """They fail, however their tasks take the signal."""
        for key in keys:
            if part := self.parts.get(key):
                failure = PartFailed(key, time.time(), NODE_LOST, note)
                if PartFailed not in part.reports:
                    part.reports = {PartFailed: failure} | part.reports
                    self._tell(failure)
                self._runner.stop(key)

    async def until(self, condition: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._has_changed.clear()
                    await self._has_changed.wait()

    def _want(
        self, key: PartKey, offsets: Sequence[int], launch: NodeLaunch | SkerryError | None
    ) -> _Part:
        part = self.parts.setdefault(key, _Part())
        part.is_wanted = True
        self._shipper.follow(key, offsets)
        if isinstance(launch, NodeLaunch) and not part.allocation and not part.has_ended:
            part.allocation = Allocation((launch.grant,))
            self._on_run(launch)
        return part

    def _refuse(self, key: PartKey, why: SkerryError) -> None:
        kind = NODE_UNFIT if isinstance(why, RefittedError) else "exec"
        self._hear(PartFailed(key, time.time(), kind, str(why)))
        self._hear(PartEnded(key, time.time(), None))

    def _clear_stale(self, keys: Collection[PartKey]) -> None:
        assert self._stale is not None, "stale parts are cleared out of turn"
        for key in keys:
            if self.parts[key].has_ended:
                self._stale.remove(key)
                self.forget(key)
        if not self._stale:
            self._stale = None
            self._on_cleared()

    def _hear(self, report: Report) -> None:
        key = report.part
        if (part := self.parts.get(key)) is None:
            return
        if isinstance(report, PartFailed) and PartFailed in part.reports:
            return
        part.reports[report if isinstance(report, PartNoted) else type(report)] = report
        if isinstance(report, PartNoted) and report.note == FROZEN:
            job = jobid.encode(key.job)
            log.warning("%s: %s", job, report.note, extra={"event": "cut_off", "job": job})
        if isinstance(report, PartEnded):
            part.reports.pop(PartAtBarrier, None)
            self._on_end(key)
            self._has_changed.set()
        self._tell(report)
        if self._stale and key in self._stale:
            self._clear_stale([key])

    def _tell(self, report: Report) -> None:
        link, key = self._link, report.part
        if not link or not self.parts[key].is_wanted:
            return
        match report:
            case PartStarted():
                link.send("started", key, _age(report.at))
            case PartFailed():
                link.send("failed", key, _age(report.at), report.type, report.note, report.bad_cpus)
            case PartNoted():
                link.send("noted", key, report.note, report.is_loss)
            case PartAtBarrier():
                link.send("barrier", key, report.number, report.pairs, report.parties)
            case PartEnded():
                self._shipper.finish(
                    key,
                    lambda: link.send(
                        "ended",
                        key,
                        _age(report.at),
                        report.status,
                        report.notes,
                        report.usage,
                        report.spooled,
                    ),
                )

    def _ship(self, key: PartKey, stream: int, offset: int, data: bytes) -> None:
        assert self._link, "output is shipped without a session"
        self._link.send("output", key, stream, offset, data=data)


def _age(at: float) -> float:
    return max(time.time() - at, 0)
