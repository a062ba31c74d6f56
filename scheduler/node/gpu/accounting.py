"""Whose each process on a GPU is, and what each job has used of its GPUs.

A pid settles that only if it is one of a job's. The driver's pids may be from another namespace,
and a job may end between two looks. So a process is *suspected* of belonging to the jobs that held
its device when it was first seen, and is an intruder once it has outlived them all.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from statistics import fmean

from skerry.scheduler.discovery.host import children, text
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.parts import GpuUsage, HeldGpus
from skerry.scheduler.node.gpu.snapshot import DeviceState, GpuProcess, Snapshot
from skerry.scheduler.node.shepherd import mps

LINGER = 2.0  # seconds for which the driver may still list a process that has ended
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
_TRIES = 2  # One reading of the process table can miss a child whose parent has just ended.
_LONGEST_SAMPLE = 5.0  # seconds that one look stands for, after a time without any
_DISPLAY_SERVERS = {"X", "Xorg", "Xwayland", "gnome-shell", "kwin_wayland", "kwin_x11"}
_MOST_FOR_A_DESKTOP = 1 << 30  # Compositors and browsers compute a little as they draw.
_MOST_FOR_AN_MPS_SERVER = 128 << 20  # less than any CUDA context
_MOST_FOR_AN_IDLE_MPS_SERVER = 1 << 30  # Before Volta, it also holds its clients' memory.


@dataclass(slots=True)
class SeenProcess:
    """A process on a device, and what is known of whose it is."""

    process: GpuProcess
    suspects: set[int]  # running jobs
    excused_until: float  # on account of jobs that have ended
    name: str  # empty if unknown
    is_beside_us: bool  # and so would be found by its pid, were it a job's
    owner: int | None = None  # the job in which its pid was found
    tries: int = 0  # at finding that
    is_mps_server: bool = False

    @property
    def job(self) -> int | None:
        """The job on whose account it goes."""
        is_plain = self._is_untraceable and len(self.suspects) == 1
        return next(iter(self.suspects)) if is_plain else self.owner

    @property
    def is_disputed(self) -> bool:
        return self._is_untraceable and len(self.suspects) > 1

    @property
    def is_harmless(self) -> bool:
        is_light = self.process.draws and (self.process.memory or 0) < _MOST_FOR_A_DESKTOP
        is_display = not self.process.computes or is_light or self.name in _DISPLAY_SERVERS
        return is_display or self.is_mps_server

    @property
    def _is_untraceable(self) -> bool:
        return self.owner is None and not self.is_beside_us and not self.is_harmless


class GpuProcessOwners:
    """Follows the processes on each device. Devices are named by UUID, and times are monotonic."""

    def __init__(self, mps_sessions: Callable[[str], Collection[int]]) -> None:
        self.processes: dict[str, dict[int, SeenProcess]] = {}  # by device, then pid
        self._mps_sessions = mps_sessions
        self._holders: defaultdict[str, set[int]] = defaultdict(set)
        self._vacated: dict[str, float] = {}

    def add_job(self, job: int, devices: Collection[str]) -> None:
        for device in devices:
            self._holders[device].add(job)

    def remove_job(self, job: int, devices: Collection[str], now: float) -> None:
        for device in devices:
            self._holders[device].remove(job)
            self._vacated[device] = now
            for seen in self.processes.get(device, {}).values():
                if job in seen.suspects:
                    seen.suspects.remove(job)
                    seen.excused_until = now + LINGER

    def update(self, snapshot: Snapshot, now: float) -> None:
        earlier, self.processes = self.processes, {}
        for uuid, device in snapshot.items():
            known = self.processes[uuid] = {}
            for process in device.processes or ():
                seen = earlier.get(uuid, {}).get(process.pid) or self._first_seen(uuid, process)
                seen.process = process
                is_ours = _is_our_mps_server(seen, self._mps_sessions(uuid))
                seen.is_mps_server = is_ours or _is_idle_mps_server(seen, device)
                if seen.is_mps_server:
                    seen.excused_until = now + LINGER
                known[process.pid] = seen

    def has_questions(self) -> bool:
        return any(each.owner is None and each.tries < _TRIES for _, each in self._all())

    def identify(self, pids: Mapping[int, Collection[int]]) -> None:
        """Find owners among the pids of each running job, which were read after the snapshot."""
        owners = {pid: job for job, own in pids.items() for pid in own}
        for device, seen in self._all():
            pid = seen.process.pid
            if seen.owner is not None:
                continue
            owner = owners.get(pid)
            if owner in self._holders[device]:
                seen.owner, seen.suspects = owner, {owner}
                seen.is_mps_server = False  # One that serves this job alone works for it.
            elif owner is not None and _is_same_to_the_driver(pid):
                seen.owner, seen.suspects = owner, set()
            elif seen.suspects <= pids.keys():
                seen.tries += 1
                if seen.tries >= _TRIES and seen.is_beside_us:
                    seen.suspects.clear()

    def memory_of(self, job: int, device: str) -> int:
        """Return the bytes that are certainly the job's. Suspicion must not get it killed."""
        known = self.processes.get(device, {}).values()
        # What an earlier attempt has left keeps its owner, who is no longer a suspect.
        own = (each for each in known if each.owner == job and job in each.suspects)
        return sum(each.process.memory or 0 for each in own)

    def why_busy(self, devices: Collection[str], looked_at: float) -> str | None:
        """Return which intruder uses those devices. Anyone may read it, so it names no job."""
        intruders = sorted(
            (pid, each.name)
            for device in devices
            for pid, each in self.processes.get(device, {}).items()
            if not (each.suspects or each.is_harmless) and looked_at > each.excused_until
        )
        if not intruders:
            return None
        pid, name = intruders[0]
        first = f"process {pid}" + (f" ({name})" if name else "")
        more = f" and {len(intruders) - 1} more" if intruders[1:] else ""
        return f"used without a grant by {first}{more}"

    def _first_seen(self, device: str, process: GpuProcess) -> SeenProcess:
        excused_until = self._vacated.get(device, -inf) + LINGER
        identity = _name_of(process.pid), _is_beside_us(process.pid)
        return SeenProcess(process, set(self._holders[device]), excused_until, *identity)

    def _all(self) -> Iterator[tuple[str, SeenProcess]]:
        return ((uuid, each) for uuid, known in self.processes.items() for each in known.values())


def _is_idle_mps_server(seen: SeenProcess, device: DeviceState) -> bool:
    """Whether it is anyone's idle server. Its clients are listed beside it, and judged apart."""
    is_server = seen.name == mps.SHORT_NAME and seen.owner is None
    is_light = (seen.process.memory or 0) < _MOST_FOR_AN_IDLE_MPS_SERVER
    # In exclusive-process mode it shuts out every job that is not its client.
    return is_server and is_light and not device.exclusive_process


def _is_our_mps_server(seen: SeenProcess, sessions: Collection[int]) -> bool:
    process = seen.process
    if not sessions or seen.owner is not None:
        return False
    if seen.is_beside_us:
        with suppress(OSError):
            return os.getsid(process.pid) in sessions
        return False
    return 0 < (process.memory or 0) < _MOST_FOR_AN_MPS_SERVER


def _shares_pids_with_driver() -> bool:
    with suppress(OSError):
        return str(Path("/proc/self/ns/pid").readlink()) == _INITIAL_PID_NAMESPACE
    return False


def _is_same_to_the_driver(pid: int) -> bool:
    """Whether the driver means our process by that pid. In a container it may mean the host's."""
    if _shares_pids_with_driver():
        return True
    for descriptor in children(Path(f"/proc/{pid}/fd"), "*"):
        with suppress(OSError):
            if descriptor.readlink().name == "nvidiactl":
                return True
    return False


def _is_beside_us(pid: int) -> bool:
    """Whether it lives, and in no container: a job's container need not descend from the job."""
    _, found, rest = text(Path(f"/proc/{pid}/status")).partition("\nNSpid:")
    return bool(found) and len(rest.partition("\n")[0].split()) == 1 and _shares_pids_with_driver()


def _name_of(pid: int) -> str:
    name = text(Path(f"/proc/{pid}/comm")) if _is_same_to_the_driver(pid) else ""
    return os.fsencode(name).decode(errors="replace")


class UsageMeter:
    """What one part has used of its GPUs, from snapshots taken now and then."""

    def __init__(self, part: PartKey, gpus: HeldGpus, now: float) -> None:
        self.part, self.job = part, part.job
        self.shares = gpus.shares
        self._whole = frozenset(gpus.whole)
        self.devices = self._whole.union(gpus.shares)
        self._uses_mps = False  # whose server the driver books all the work to
        self._since = now
        utilisation, self._peak_memory = gpus.usage
        self._seconds = 0.0 if utilisation is None else max(gpus.seconds, 0)
        self._percent_seconds = self._seconds * (utilisation or 0)

    def add(self, snapshot: Snapshot, owners: GpuProcessOwners, looked_at: float) -> None:
        known = {uuid: snapshot[uuid] for uuid in self.devices if uuid in snapshot}
        if looked_at <= self._since:  # What was seen is the last job's.
            return
        seconds, self._since = min(looked_at - self._since, _LONGEST_SAMPLE), looked_at
        processes = {uuid: list(owners.processes[uuid].values()) for uuid in known}
        self._uses_mps |= any(
            self._own(on) and any(each.is_mps_server for each in on)
            for uuid, on in processes.items()
            if uuid in self.shares
        )
        rates = [
            device.utilisation if uuid in self._whole else self._own_rate(device, processes[uuid])
            for uuid, device in known.items()
        ]
        if told := [rate for rate in rates if rate is not None]:
            self._seconds += seconds
            self._percent_seconds += seconds * fmean(told)
        sizes = [each.process.memory for on in processes.values() for each in self._own(on)]
        is_told = known and all(device.processes is not None for device in known.values())
        is_clear = not any(each.is_disputed for on in processes.values() for each in on)
        if is_told and is_clear and None not in sizes:
            self._peak_memory = max(self._peak_memory or 0, sum(filter(None, sizes)))

    def reading(self) -> GpuUsage:
        utilisation = round(self._percent_seconds / self._seconds, 1) if self._seconds else None
        # A GPU cannot work in no memory: in some containers the driver hides all processes.
        is_hidden = utilisation and not self._peak_memory
        peak_memory = None if is_hidden else self._peak_memory
        return GpuUsage(None if self._uses_mps else utilisation, peak_memory)

    def _own(self, processes: list[SeenProcess]) -> list[SeenProcess]:
        return [each for each in processes if each.job == self.job]

    def _own_rate(self, device: DeviceState, processes: list[SeenProcess]) -> float | None:
        """Return the job's utilisation of a shared GPU, if that can be told."""
        rates = [each.process.utilisation for each in self._own(processes)]
        is_mixed = any(each.is_mps_server or each.is_disputed for each in processes)
        if device.processes is None or None in rates or is_mixed:
            return None
        return min(100.0, sum(filter(None, rates)))
