"""What one job has used of its GPUs, from looks taken now and then."""

from collections.abc import Mapping
from statistics import fmean

from skerry.scheduler.model.events import GpuUsageMeasured, PartKey
from skerry.scheduler.node.gpu.sight import Device, Sight
from skerry.scheduler.node.gpu.tenants import Sighting, Tenants

_LONGEST_SAMPLE = 5.0  # seconds that one look stands for, after a time without any


class Meter:
    def __init__(
        self, part: PartKey, whole: frozenset[str], shares: Mapping[str, int], now: float
    ) -> None:
        self.part, self.job = part, part.job
        self.shares = shares  # bytes, by GPU
        self.devices = whole.union(shares)
        self._whole = whole
        self._uses_mps = False  # whose server the driver books all the work to
        self._since = now
        self._seconds = self._percent_seconds = 0.0
        self._peak_memory: int | None = None

    def resume(self, usage: Mapping[str, float], seconds: float) -> None:
        """Carries on from what an earlier daemon stored of a job that has run for so long."""
        if "gpu_utilisation" in usage:
            self._seconds, self._percent_seconds = seconds, seconds * usage["gpu_utilisation"]
        if "peak_gpu_memory" in usage:
            self._peak_memory = int(usage["peak_gpu_memory"])

    def add(self, sight: Sight, tenants: Tenants, looked_at: float) -> None:
        seen = {uuid: sight[uuid] for uuid in self.devices if uuid in sight}
        if looked_at <= self._since:  # What was seen is the last job's.
            return
        seconds, self._since = min(looked_at - self._since, _LONGEST_SAMPLE), looked_at
        sightings = {uuid: list(tenants.sightings[uuid].values()) for uuid in seen}
        self._uses_mps |= any(
            self._own(on) and any(each.is_mps_server for each in on)
            for uuid, on in sightings.items()
            if uuid in self.shares
        )
        rates = [
            device.utilisation if uuid in self._whole else self._own_rate(device, sightings[uuid])
            for uuid, device in seen.items()
        ]
        if known := [rate for rate in rates if rate is not None]:
            self._seconds += seconds
            self._percent_seconds += seconds * fmean(known)
        sizes = [each.process.memory for on in sightings.values() for each in self._own(on)]
        is_told = seen and all(device.processes is not None for device in seen.values())
        is_clear = not any(each.is_disputed for on in sightings.values() for each in on)
        if is_told and is_clear and None not in sizes:
            self._peak_memory = max(self._peak_memory or 0, sum(filter(None, sizes)))

    def reading(self) -> GpuUsageMeasured:
        utilisation = round(self._percent_seconds / self._seconds, 1) if self._seconds else None
        # A GPU cannot work in no memory: in some containers the driver hides all processes.
        is_hidden = utilisation and not self._peak_memory
        return GpuUsageMeasured(
            self.job,
            None if self._uses_mps else utilisation,
            None if is_hidden else self._peak_memory,
        )

    def _own(self, sightings: list[Sighting]) -> list[Sighting]:
        return [each for each in sightings if each.job == self.job]

    def _own_rate(self, device: Device, sightings: list[Sighting]) -> float | None:
        """On a shared GPU."""
        rates = [each.process.utilisation for each in self._own(sightings)]
        if device.processes is None or None in rates:
            return None
        if any(each.is_mps_server or each.is_disputed for each in sightings):
            return None
        return min(100.0, sum(filter(None, rates)))
