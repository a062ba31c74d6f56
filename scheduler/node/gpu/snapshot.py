"""A look at the GPUs, arranged by what jobs can hold: whole GPUs and slices."""

from collections.abc import Hashable
from typing import NamedTuple

from skerry.scheduler.discovery import mig
from skerry.scheduler.discovery.nvml import EXCLUSIVE_PROCESS, Report


class GpuProcess(NamedTuple):
    pid: int  # as the driver counts, which may be in another namespace
    memory: int | None
    computes: bool
    draws: bool
    utilisation: float | None = None


class DeviceState(NamedTuple):
    gpu: str  # its own UUID or, for a slice, its GPU's
    processes: tuple[GpuProcess, ...] | None  # None if the driver does not tell
    utilisation: float | None
    exclusive_process: bool = False


Snapshot = dict[str, DeviceState]  # by UUID, for those that answered


def devices(reports: list[Report]) -> Snapshot:
    return {
        uuid: DeviceState(report["uuid"], _processes(part), part.get("utilisation"), is_exclusive)
        for report in reports
        if "error" not in report
        for is_exclusive in [report["compute_mode"] == EXCLUSIVE_PROCESS]
        for uuid, part in _parts(report).items()
    }


def layouts(reports: list[Report]) -> dict[str, Hashable]:
    """For each GPU that answered, what an administrator can change and discovery would see."""
    return {
        report["uuid"]: (report["compute_mode"], frozenset(_parts(report)))
        for report in reports
        if "error" not in report
    }


def _parts(report: Report) -> dict[str, Report]:
    if not report["mig_mode"]:
        return {report["uuid"]: report}
    return {uuid: part for part in report["slices"] if (uuid := mig.uuid_of(part, report))}


def _processes(part: Report) -> tuple[GpuProcess, ...] | None:
    listed = part["processes"]
    return None if listed is None else tuple(GpuProcess(**each) for each in listed)
