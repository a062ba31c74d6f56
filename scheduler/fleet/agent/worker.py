"""An agent's parts: it runs what it is told to, and repeats its reports until they are stored."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from skerry.jobspec import jobid
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet.link import Link
from skerry.scheduler.fleet.protocol import Output, Reported, StaleGrantError
from skerry.scheduler.fleet.spool import SpoolSender
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.events import (
    FailureType,
    PartAtBarrier,
    PartEnded,
    PartFailed,
    PartKey,
    PartNoted,
    Report,
)
from skerry.scheduler.model.parts import HeldGpus, NodeLaunch
from skerry.scheduler.node.runtime import NodeRuntime
from skerry.scheduler.node.shepherd.protocol import FROZEN, NODE_LOST, NODE_UNFIT

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Part:
    reports: dict[object, Report] = field(default_factory=dict)  # the latest of each kind
    is_wanted: bool = False  # by the daemon, in this session

    @property
    def has_ended(self) -> bool:
        return PartEnded in self.reports


class Worker:
    """Keeps each part's reports. `on_cleared` is called in each session, once none is stale."""

    def __init__(self, runtime: NodeRuntime, clock: Clock, on_cleared: Callable[[], None]) -> None:
        self.parts: dict[PartKey, _Part] = {}  # until they are forgotten
        self.spools = SpoolSender(runtime.state, self._send_output)
        self._runtime, self._runner = runtime, runtime.runner
        self._now, self._on_cleared = clock.wall, on_cleared
        self._link: Link | None = None
        self._stale: set[PartKey] | None = None  # set from `Adopted` until they are gone
        self._has_changed = asyncio.Event()

    async def open(self) -> None:
        await self._runtime.open(self._on_report, waits=True)
        for key in self._runner.inherited():
            self.parts[key] = _Part()
            self._runner.adopt(key, None, None)

    def running(self) -> list[PartKey]:
        return [key for key, part in self.parts.items() if not part.has_ended]

    def begin_session(self, link: Link) -> None:
        self._link = link

    def end_session(self) -> None:
        self._link = self._stale = None
        self.spools.reset()
        for part in self.parts.values():
            part.is_wanted = False

    def launch(self, key: PartKey, launch: NodeLaunch | SkerryError | None) -> None:
        """Starts the part, or fails it with the error that came instead of its launch."""
        self._want(key, (0, 0))
        if isinstance(launch, NodeLaunch):
            self._runtime.launch(launch)
        else:
            kind: FailureType = NODE_UNFIT if isinstance(launch, StaleGrantError) else "exec"
            self._on_report(PartFailed(key, self._now(), kind, str(launch)))
            self._on_report(PartEnded(key, self._now(), None))

    def adopt(
        self,
        key: PartKey,
        launch: NodeLaunch | SkerryError | None,
        offsets: Sequence[int],
        gpus: HeldGpus | None,
    ) -> None:
        """Repeats the part's reports. One that never began here is started, if it has a launch."""
        is_known, part = key in self.parts, self._want(key, offsets)
        if not part.has_ended:
            self._runtime.watch_part(key, gpus)
        if is_known:
            for report in list(part.reports.values()):
                self._send_report(report)
        elif isinstance(launch, SkerryError):
            self.launch(key, launch)
        else:
            self._runner.adopt(key, launch, None)

    def adopted(self, strangers: Collection[PartKey]) -> None:
        """Kills every part that is neither wanted nor one of those strangers."""
        for key in self._runner.strangers - set(strangers):
            self.parts.setdefault(key, _Part())
            self._runner.adopt(key, None, None)
        spared = set(self.running()).intersection(strangers)
        for key in spared:
            del self.parts[key]
        self._runtime.spare(spared)
        self._runner.adopted()
        self._stale = {key for key, part in self.parts.items() if not part.is_wanted}
        self.spools.discard_all_but(self.parts)
        for key in list(self._stale):
            self._runner.stop(key)
        self._clear_stale(list(self._stale))

    def forget(self, key: PartKey) -> None:
        self.parts.pop(key, None)
        self._runtime.forget(key)
        self.spools.discard(key)
        self._has_changed.set()

    def give_up(self, keys: Collection[PartKey], note: str) -> None:
        """Stops those parts, which fail however their tasks take the signal."""
        for key in keys:
            if part := self.parts.get(key):
                failure = PartFailed(key, self._now(), NODE_LOST, note)
                if PartFailed not in part.reports:
                    part.reports = {PartFailed: failure} | part.reports
                    self._send_report(failure)
                self._runner.stop(key)

    async def until(self, condition: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._has_changed.clear()
                    await self._has_changed.wait()

    def _want(self, key: PartKey, offsets: Sequence[int]) -> _Part:
        part = self.parts.setdefault(key, _Part())
        part.is_wanted = True
        self.spools.follow(key, offsets)
        return part

    def _clear_stale(self, keys: Collection[PartKey]) -> None:
        assert self._stale is not None, "stale parts are cleared out of turn"
        for key in keys:
            if self.parts[key].has_ended:
                self._stale.remove(key)
                self.forget(key)
        if not self._stale:
            self._stale = None
            self._on_cleared()

    def _on_report(self, report: Report) -> None:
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
            self._has_changed.set()
        self._send_report(report)
        if self._stale and key in self._stale:
            self._clear_stale([key])

    def _send_report(self, report: Report) -> None:
        link = self._link
        if not link or not self.parts[report.part].is_wanted:
            return
        if isinstance(report, PartEnded):
            self.spools.finish(report.part, lambda: link.send(Reported.of(report, self._now())))
        else:
            link.send(Reported.of(report, self._now()))

    def _send_output(self, key: PartKey, stream: int, offset: int, data: bytes) -> None:
        assert self._link, "output is sent without a session"
        self._link.send(Output(key, 1 if stream else 0, offset), data)
