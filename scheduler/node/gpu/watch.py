"""Looks at this machine's GPUs every second, and tells its owner what the core should know.

It also looks as soon as more of a shared GPU's memory is taken, to hold jobs to their shares.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Protocol

from skerry.jobspec import idset, size
from skerry.scheduler.discovery.nvml import Report
from skerry.scheduler.model.events import GpuUsageMeasured, PartKey
from skerry.scheduler.model.inventory import Gpu, Inventory
from skerry.scheduler.node.gpu import health, snapshot
from skerry.scheduler.node.gpu.accounting import GpuProcessOwners, UsageMeter
from skerry.scheduler.node.gpu.probe_client import NvmlProbeClient, ProbeError
from skerry.scheduler.node.local import LocalRunner

log = logging.getLogger(__name__)

_INTERVAL = 1.0  # seconds; the driver measures utilisation over about as long
_LONGEST_PAUSE = 30.0  # between tries at a driver that fails
_STORE_EVERY = 30.0  # seconds of usage that a crash may lose
_UNSEEN = "failures, other programs and usage go unnoticed"


class Owner(Protocol):
    """The daemon, or an agent that speaks to it."""

    def is_drained(self) -> bool: ...

    def drain_gpu(self, uuid: str, why: str) -> None:
        """Called again at each look while the fault lasts."""

    def set_gpu_busy(self, uuid: str, why: str | None) -> None: ...

    def set_warnings(self, warnings: list[str]) -> None: ...

    def store_usage(self, reading: GpuUsageMeasured) -> None: ...

    async def take_inventory(self, inventory: Inventory) -> None: ...


class GpuWatch:
    def __init__(
        self,
        owner: Owner,
        runner: LocalRunner,
        *,
        ignored_xids: Collection[int],
        mps_sessions: Callable[[str], Collection[int]],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the GPUs are no longer laid out as at the last look."""
        self.warnings: list[str] = []
        self.faults: dict[str, str] = {}  # that were still there when each GPU last answered
        self.sight: snapshot.Snapshot = {}
        self.tenants = GpuProcessOwners(mps_sessions)
        self.busy: dict[str, str | None] = {}
        self._owner, self._runner = owner, runner
        self._ignored_xids = ignored_xids
        self._on_change = on_change
        self._look_now = asyncio.Event()
        self._lookout = NvmlProbeClient(self._hear_xid, self._look_now.set)
        self._gpus: dict[str, Gpu] = {}
        self._meters: dict[int, UsageMeter] = {}
        self._layouts: dict[str, Hashable] | None = None
        self._looking = asyncio.Lock()
        self._looked_at = self._rested_since = 0.0  # when the last look began, and ended
        self._pause = _INTERVAL
        self._task: asyncio.Task[None] | None = None

    async def follow(self, inventory: Inventory) -> None:
        """Watches these GPUs from now on, and returns after a first look at them."""
        self._gpus = {g.uuid: g for g in inventory.gpus if g.vendor == "nvidia" and g.uuid}
        if self._task is None:
            if inventory.nvidia_driver is None:
                return
            self._task = asyncio.create_task(self._keep_looking())
        await self.look(afresh=True)

    async def look(self, *, afresh: bool = False) -> None:
        """`afresh` opens the driver anew, which it takes to see a GPU that has come back."""
        asked_at = time.monotonic()
        async with self._looking:
            if self._task is None or (self._looked_at > asked_at and not afresh):
                return
            if afresh:
                await self._lookout.let_go()
            self._looked_at = time.monotonic()
            try:
                reports = await self._lookout.look(self._shared_gpus())
            except ProbeError as error:
                self.sight = {}
                self._warn([f"the GPUs are not watched: {error}; {_UNSEEN}"])
                self._check_layouts([])
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            else:
                await self._take_in(reports)
            self._rested_since = time.monotonic()

    async def close(self) -> None:
        if self._task:
            task, self._task = self._task, None
            task.cancel()
            await asyncio.wait([task])
            self._store_usage()
            await asyncio.sleep(0)  # for the daemon's turn
            await self._lookout.let_go()

    def job_runs(
        self,
        part: PartKey,
        whole: Collection[str],
        shared: Mapping[str, int],
        usage: Mapping[str, float],
        seconds: float,
    ) -> None:
        """Devices are named by UUID. `usage` is what is known of the job's first `seconds`."""
        if shared and not shared.keys() <= self._shared_gpus():
            self._look_now.set()
        if whole or shared:
            meter = UsageMeter(part, frozenset(whole), shared, time.monotonic())
            meter.resume(usage, max(seconds, 0))
            self._meters[part.job] = meter
            self.tenants.move_in(part.job, meter.devices)

    def job_ends(self, job: int) -> GpuUsageMeasured | None:
        if not (meter := self._meters.pop(job, None)):
            return None
        self.tenants.move_out(job, meter.devices, time.monotonic())
        return meter.reading()

    def usage_of(self, job: int) -> GpuUsageMeasured | None:
        return self._meters[job].reading() if job in self._meters else None

    async def _keep_looking(self) -> None:
        stored_at = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._look_now.wait(), _INTERVAL)
            self._look_now.clear()
            if self._owner.is_drained() and not self._meters:
                await self._stand_aside()
            elif self._pause == _INTERVAL or time.monotonic() > self._rested_since + self._pause:
                try:
                    await self.look()
                except Exception:
                    log.exception("could not look at the GPUs")
            if time.monotonic() > stored_at + _STORE_EVERY:
                stored_at = time.monotonic()
                self._store_usage()

    async def _stand_aside(self) -> None:
        """A GPU cannot be reset, nor its MIG mode switched, while any process has it open."""
        async with self._looking:
            if time.monotonic() < self._rested_since + _INTERVAL:  # an undrain is under way
                return
            await self._lookout.let_go()
            self.sight = {}
            for uuid in list(self.busy):
                self._set_busy(uuid, None)

    async def _take_in(self, reports: list[Report]) -> None:
        self._check_health(reports)
        self._check_layouts(reports)
        self.sight = snapshot.devices(reports)
        self.tenants.see(self.sight, time.monotonic())
        if self.tenants.has_questions():
            live = await self._runner.inspect()
            self.tenants.identify({key.job: {p.pid for p in live[key].processes} for key in live})
        for meter in self._meters.values():
            meter.add(self.sight, self.tenants, self._looked_at)
            self._hold_to_shares(meter)
        answered = {report["uuid"] for report in reports if "error" not in report}
        for uuid, gpu in self._gpus.items():
            if uuid in answered:
                # Slices that are not ours are their owners' business.
                devices = [uuid, *(piece.uuid for piece in gpu.slices)]
                self._set_busy(uuid, self.tenants.why_busy(devices, self._looked_at))
        if answered:
            self._pause = _INTERVAL
        else:  # The driver may have been reloaded.
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            await self._lookout.let_go()

    def _shared_gpus(self) -> set[str]:
        return {uuid for meter in self._meters.values() for uuid in meter.shares}

    def _hold_to_shares(self, meter: UsageMeter) -> None:
        """With no grace: until the memory is back, a neighbour may be refused its own."""
        for uuid, share in meter.shares.items():
            if (taken := self.tenants.memory_of(meter.job, uuid)) > share and uuid in self._gpus:
                self._runner.kill(meter.part, "gpu-oom", _excess(taken, share, self._gpus[uuid]))

    def _check_health(self, reports: list[Report]) -> None:
        troubles = defaultdict(list)
        deaf = {report["uuid"]: report.get("deaf") for report in reports}
        for uuid, gpu in self._gpus.items():
            fault, blindness, warning = health.of_gpu(uuid, reports, self._ignored_xids)
            if fault:
                self.faults[uuid] = fault
                self._owner.drain_gpu(uuid, fault)
            elif blindness:
                troubles[f"is not watched: {blindness}; {_UNSEEN}"].append(gpu.id)
            else:
                self.faults.pop(uuid, None)
                if warning:
                    troubles[warning].append(gpu.id)
                if deaf[uuid]:
                    troubles[f"is not watched for Xid errors: {deaf[uuid]}"].append(gpu.id)
        self._warn([f"GPU {idset.encode(ids)} {trouble}" for trouble, ids in troubles.items()])

    def _check_layouts(self, reports: list[Report]) -> None:
        before, now = self._layouts, snapshot.layouts(reports)
        # Discovery leaves out a GPU that fails, so the return of one that is not listed is news.
        kept = {uuid: old for uuid, old in (before or {}).items() if uuid in self._gpus}
        self._layouts = kept | now
        if before is not None and not now.items() <= before.items():
            self._on_change()

    def _hear_xid(self, uuid: str, xid: int) -> None:
        if uuid in self._gpus:
            log.warning("GPU %s (%s) reported Xid %s", self._gpus[uuid].id, uuid, xid)
            if fault := health.fault_of_xid(xid, self._ignored_xids):
                self._owner.drain_gpu(uuid, fault)

    def _set_busy(self, uuid: str, why: str | None) -> None:
        if why != self.busy.get(uuid):
            self.busy[uuid] = why
            self._owner.set_gpu_busy(uuid, why)

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                log.warning("%s", warning)
        if warnings != self.warnings:
            self.warnings = warnings
            self._owner.set_warnings(warnings)

    def _store_usage(self) -> None:
        for meter in self._meters.values():
            self._owner.store_usage(meter.reading())


def _excess(taken: int, share: int, gpu: Gpu) -> str:
    return (
        f"took {size.describe(taken)} of the memory of GPU {gpu.id}, which is "
        f"{size.describe(taken - share)} more than its share of {size.describe(share)}"
    )
