"""Looks at this machine's GPUs every second, for what the core should know.

It also looks as soon as more of a shared GPU's memory is taken, to hold jobs to their shares.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

from skerry.jobspec import idset, size
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.host import Host, failure_of
from skerry.scheduler.discovery.nvml import Report
from skerry.scheduler.host import interpreter
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.inventory import Gpu, Inventory
from skerry.scheduler.model.parts import GpuUsage, GpuUse, HeldGpus
from skerry.scheduler.node.gpu import snapshot
from skerry.scheduler.node.gpu.accounting import GpuProcessOwners, UsageMeter
from skerry.scheduler.node.runner import Runner

log = logging.getLogger(__name__)

_INTERVAL = 1.0  # seconds; the driver measures utilisation over about as long
_LONGEST_PAUSE = 30.0  # between tries at a driver that fails
_REPORT_EVERY = 30.0  # seconds of usage that a crash may lose
_INSPECT_SECONDS = 3.0  # after which a job's GPUs are said to be unknown
_UNSEEN = "failures, other programs and usage go unnoticed"
_LONGEST_LINE = 16 << 20  # from the probe
_DYING_SECONDS = 1.0


class ProbeError(SkerryError):
    """NVML did not say how the GPUs are."""


class NvmlProbeClient:
    """The node's end of the probe, for one caller at a time."""

    def __init__(self, on_xid: Callable[[str, int], None], on_growth: Callable[[], None]) -> None:
        self._on_xid, self._on_growth = on_xid, on_growth
        self._timeout = Host().timeout()
        self._probe: asyncio.subprocess.Process | None = None
        self._listener: asyncio.Task[None] | None = None  # set while the probe is in service
        self._answers: asyncio.Queue[Report] = asyncio.Queue()

    async def look(self, shared: Collection[str]) -> list[Report]:
        """Return each GPU's report. Until the next, `on_growth` tells of the `shared` GPUs."""
        probe = self._probe if self._probe and self._listener else await self._start()
        assert probe.stdin, "the probe was started without a pipe"
        if not probe.stdin.is_closing():
            probe.stdin.write(json.dumps(list(shared)).encode() + b"\n")
        try:
            async with asyncio.timeout(self._timeout):
                answer = await self._answers.get()
        except TimeoutError:
            answer = {"message": f"NVML did not answer within {self._timeout:g} s"}
        if "gpus" not in answer:
            await self.close()
            raise ProbeError(answer["message"])
        return list(answer["gpus"])

    async def close(self) -> None:
        """Close the driver. The next look opens it anew."""
        if self._listener:
            self._listener.cancel()
            self._listener = None
        if probe := self._probe:
            with contextlib.suppress(ProcessLookupError):
                probe.kill()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DYING_SECONDS):
                    await probe.wait()

    async def _start(self) -> asyncio.subprocess.Process:
        if self._probe and self._probe.returncode is None:  # More would only pile up behind it.
            raise ProbeError(f"process {self._probe.pid} is stuck in the driver")
        command = [*interpreter.running(f"{__package__}.probe"), str(self._timeout / 4)]
        try:
            self._probe = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
                limit=_LONGEST_LINE,
            )
        except OSError as error:
            raise ProbeError(f"the probe could not be started ({error.strerror})") from None
        self._answers = asyncio.Queue()
        self._listener = asyncio.create_task(self._listen(self._probe))
        return self._probe

    async def _listen(self, probe: asyncio.subprocess.Process) -> None:
        assert probe.stdout, "the probe was started without a pipe"
        while (line := await probe.stdout.readline()).endswith(b"\n"):
            message = json.loads(line)
            if "xid" in message:
                self._on_xid(message["uuid"], message["xid"])
            elif "grown" in message:
                self._on_growth()
            else:
                self._answers.put_nowait(message)
        failure = failure_of(await probe.wait(), b"") or "gave no answer"
        self._answers.put_nowait({"message": f"NVML {failure}"})


class GpuWatch:
    """Finds faults, other programs and each part's usage.

    `on_status` is called when `drains`, `busy` or `warnings` may have changed, and
    `on_layout_change` when the GPUs are no longer laid out as at the last look.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        ignored_xids: Collection[int],
        mps_sessions: Callable[[str], Collection[int]],
        is_drained: Callable[[], bool],
        on_status: Callable[[], None],
        on_usage: Callable[[PartKey, GpuUsage], None],
        on_layout_change: Callable[[], None],
    ) -> None:
        self.warnings: list[str] = []
        self.faults: dict[str, str] = {}  # that were still there when each GPU last answered
        self.drains: dict[str, str] = {}  # each GPU's first fault or Xid, until it is cleared
        self.busy: dict[str, str] = {}
        self.meters: dict[int, UsageMeter] = {}  # by job
        self._snapshot: snapshot.Snapshot = {}
        self._owners = GpuProcessOwners(mps_sessions)
        self._runner, self._ignored_xids, self._is_drained = runner, ignored_xids, is_drained
        self._on_status, self._on_usage = on_status, on_usage
        self._on_layout_change = on_layout_change
        self._look_now = asyncio.Event()
        self._probe = NvmlProbeClient(self._on_xid, self._look_now.set)
        self._ids: dict[str | None, int] = {}  # of all GPUs, by UUID
        self._gpus: dict[str, Gpu] = {}  # those that are watched
        self._layouts: dict[str, Hashable] | None = None
        self._looking = asyncio.Lock()
        self._looked_at = self._rested_since = 0.0  # when the last look began, and ended
        self._pause = _INTERVAL
        self._task: asyncio.Task[None] | None = None

    async def follow(self, inventory: Inventory) -> None:
        """Watch these GPUs from now on, and return after a first look at them."""
        self._ids = {gpu.uuid: gpu.id for gpu in inventory.gpus}
        self._gpus = {g.uuid: g for g in inventory.gpus if g.vendor == "nvidia" and g.uuid}
        if self._task is None:
            if inventory.nvidia_driver is None:
                return
            self._task = asyncio.create_task(self._keep_looking())
        await self.look(afresh=True)

    async def look(self, *, afresh: bool = False) -> None:
        """Look at the GPUs. `afresh` opens the driver anew, to see one that has come back."""
        asked_at = time.monotonic()
        async with self._looking:
            if self._task is None or (self._looked_at > asked_at and not afresh):
                return
            if afresh:
                await self._probe.close()
            self._looked_at = time.monotonic()
            try:
                reports = await self._probe.look(self._shared_gpus())
            except ProbeError as error:
                self._snapshot = {}
                self._warn([f"the GPUs are not watched: {error}; {_UNSEEN}"])
                self._check_layouts([])
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            else:
                await self._on_reports(reports)
            self._rested_since = time.monotonic()

    async def close(self) -> None:
        if self._task:
            task, self._task = self._task, None
            task.cancel()
            await asyncio.wait([task])
            self._report_usage()
            await asyncio.sleep(0)  # for the daemon's turn
            await self._probe.close()

    def add_part(self, part: PartKey, gpus: HeldGpus) -> None:
        if earlier := self.meters.get(part.job):
            if earlier.part == part:
                return
            self.remove_part(earlier.part)
        if gpus.shares and not gpus.shares.keys() <= self._shared_gpus():
            self._look_now.set()
        meter = self.meters[part.job] = UsageMeter(part, gpus, time.monotonic())
        self._owners.add_job(part.job, meter.devices)

    def remove_part(self, part: PartKey) -> None:
        """Report the part's usage for the last time, if it is watched."""
        if (meter := self.meters.get(part.job)) and meter.part == part:
            del self.meters[part.job]
            self._owners.remove_job(part.job, meter.devices, time.monotonic())
            self._on_usage(part, meter.reading())

    def sharing_jobs(self) -> set[int]:
        return {job for job, meter in self.meters.items() if meter.shares}

    async def inspect(self, job: int) -> tuple[tuple[GpuUse, ...] | None, GpuUsage | None]:
        """Return the job's processes on the GPUs, if all GPUs tell, and its usage so far."""
        # A slow look is left to finish.
        look = asyncio.create_task(self.look())
        is_seen, _ = await asyncio.wait([look], timeout=_INSPECT_SECONDS)
        usage = self.meters[job].reading() if job in self.meters else None
        told = {device.gpu for device in self._snapshot.values() if device.processes is not None}
        if not (is_seen and told and self._ids.keys() <= told | self.faults.keys()):
            return None, usage
        uses = tuple(
            GpuUse(pid if seen.owner == job else None, gpu, uuid, seen.process.memory)
            for uuid, device in self._snapshot.items()
            for gpu in [self._ids.get(device.gpu)]
            for pid, seen in self._owners.processes[uuid].items()
            if seen.job == job
        )
        return uses, usage

    async def _keep_looking(self) -> None:
        reported_at = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._look_now.wait(), _INTERVAL)
            self._look_now.clear()
            if self._is_drained() and not self.meters:
                await self._stand_aside()
            elif self._pause == _INTERVAL or time.monotonic() > self._rested_since + self._pause:
                try:
                    await self.look()
                except Exception:
                    log.exception("could not look at the GPUs")
            if time.monotonic() > reported_at + _REPORT_EVERY:
                reported_at = time.monotonic()
                self._report_usage()

    async def _stand_aside(self) -> None:
        """Close the driver, since a GPU that is open cannot be reset or repartitioned."""
        async with self._looking:
            if time.monotonic() < self._rested_since + _INTERVAL:  # an undrain is under way
                return
            await self._probe.close()
            self._snapshot = {}
            for uuid in list(self.busy):
                self._set_busy(uuid, None)

    async def _on_reports(self, reports: list[Report]) -> None:
        self._check_health(reports)
        self._check_layouts(reports)
        self._snapshot = snapshot.snapshot_of(reports)
        self._owners.update(self._snapshot, time.monotonic())
        if self._owners.has_questions():
            live = await self._runner.inspect()
            self._owners.identify({key.job: {p.pid for p in live[key].processes} for key in live})
        for meter in self.meters.values():
            meter.add(self._snapshot, self._owners, self._looked_at)
            self._hold_to_shares(meter)
        answered = {report["uuid"] for report in reports if "error" not in report}
        for uuid, gpu in self._gpus.items():
            if uuid in answered:
                # Slices that are not ours are their owners' business.
                devices = [uuid, *(piece.uuid for piece in gpu.slices)]
                self._set_busy(uuid, self._owners.why_busy(devices, self._looked_at))
        if answered:
            self._pause = _INTERVAL
        else:  # The driver may have been reloaded.
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            await self._probe.close()

    def _shared_gpus(self) -> set[str]:
        return {uuid for meter in self.meters.values() for uuid in meter.shares}

    def _hold_to_shares(self, meter: UsageMeter) -> None:
        """Kill a part that exceeds a share, at once: a neighbour may be refused its own."""
        for uuid, share in meter.shares.items():
            if (taken := self._owners.memory_of(meter.job, uuid)) > share and uuid in self._gpus:
                took = f"took {size.describe(taken)} of the memory of GPU {self._gpus[uuid].id}"
                excess, allowed = size.describe(taken - share), size.describe(share)
                note = f"{took}, which is {excess} more than its share of {allowed}"
                self._runner.kill(meter.part, "gpu-oom", note)

    def _check_health(self, reports: list[Report]) -> None:
        troubles = defaultdict(list)
        no_xids = {report["uuid"]: report.get("no_xids") for report in reports}
        for uuid, gpu in self._gpus.items():
            fault, unknown, warning = snapshot.health_of(uuid, reports, self._ignored_xids)
            if fault:
                self.faults[uuid] = fault
                self._drain(uuid, fault)
            elif unknown:
                troubles[f"is not watched: {unknown}; {_UNSEEN}"].append(gpu.id)
            else:
                self.faults.pop(uuid, None)
                if warning:
                    troubles[warning].append(gpu.id)
                if no_xids[uuid]:
                    troubles[f"is not watched for Xid errors: {no_xids[uuid]}"].append(gpu.id)
        self._warn([f"GPU {idset.encode(ids)} {trouble}" for trouble, ids in troubles.items()])

    def _check_layouts(self, reports: list[Report]) -> None:
        before, now = self._layouts, snapshot.layouts(reports)
        # Discovery leaves out a GPU that fails, so the return of one that is not listed is news.
        kept = {uuid: old for uuid, old in (before or {}).items() if uuid in self._gpus}
        self._layouts = kept | now
        if before is not None and not now.items() <= before.items():
            self._on_layout_change()

    def _on_xid(self, uuid: str, xid: int) -> None:
        if uuid in self._gpus:
            log.warning("GPU %s (%s) reported Xid %s", self._gpus[uuid].id, uuid, xid)
            if fault := snapshot.fault_of_xid(xid, self._ignored_xids):
                self._drain(uuid, fault)

    def _drain(self, uuid: str, why: str) -> None:
        self.drains.setdefault(uuid, why)
        self._on_status()

    def _set_busy(self, uuid: str, why: str | None) -> None:
        if why != self.busy.get(uuid):
            if why:
                self.busy[uuid] = why
            else:
                del self.busy[uuid]
            self._on_status()

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                log.warning("%s", warning)
        if warnings != self.warnings:
            self.warnings = warnings
            self._on_status()

    def _report_usage(self) -> None:
        for meter in self.meters.values():
            self._on_usage(meter.part, meter.reading())
