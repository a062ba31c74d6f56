"""The GPUs at one moment, arranged by what jobs can hold: whole GPUs and slices."""

from collections.abc import Hashable
from typing import NamedTuple

from skerry.scheduler.discovery import mig
from skerry.scheduler.discovery.nvml import EXCLUSIVE_PROCESS, Report


class GpuProcess(NamedTuple):
    """A process, as the driver lists it."""

    pid: int  # as the driver counts, which may be in another namespace
    memory: int | None
    computes: bool
    draws: bool
    utilisation: float | None = None


class DeviceState(NamedTuple):
    """What runs on a whole GPU or a slice."""

    gpu: str  # its own UUID or, for a slice, its GPU's
    processes: tuple[GpuProcess, ...] | None  # None if the driver does not tell
    utilisation: float | None
    exclusive_process: bool = False


Snapshot = dict[str, DeviceState]  # by UUID, for those that answered


def snapshot_of(reports: list[Report]) -> Snapshot:
    return {
        uuid: DeviceState(
            report["uuid"], _processes(device), device.get("utilisation"), is_exclusive
        )
        for report in reports
        if "error" not in report
        for is_exclusive in [report["compute_mode"] == EXCLUSIVE_PROCESS]
        for uuid, device in _devices_of(report).items()
    }


def layouts(reports: list[Report]) -> dict[str, Hashable]:
    """Returns, for each GPU that answered, what an admin can change and discovery would see."""
    return {
        report["uuid"]: (report["compute_mode"], frozenset(_devices_of(report)))
        for report in reports
        if "error" not in report
    }


def _devices_of(report: Report) -> dict[str, Report]:
    if not report["mig_mode"]:
        return {report["uuid"]: report}
    return {uuid: device for device in report["slices"] if (uuid := mig.uuid_of(device, report))}


def _processes(device: Report) -> tuple[GpuProcess, ...] | None:
    listed = device["processes"]
    return None if listed is None else tuple(GpuProcess(**each) for each in listed)
