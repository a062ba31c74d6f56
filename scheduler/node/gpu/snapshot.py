"""What the probe's reports say: what runs on each GPU or slice, and which troubles drain a GPU.

Xids are classed by their immediate action in NVIDIA's Xid catalogue, as of October 2025.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

from skerry.jobspec import idset
from skerry.scheduler.discovery import nvml
from skerry.scheduler.discovery.nvml import EXCLUSIVE_PROCESS, Report

_GPU_IS_LOST, _RESET_REQUIRED = 15, 16
_RECOVERY_XID = 154  # only announces a recovery action, which every look reads
_HARMLESS_XIDS = frozenset(
    xid
    for xids in (
        # Restart the program.
        "8,11,13,25,31-32,39-41,60,68-72,75-77,80,82-86,88-89,94,96-105,126-135,139",
        # Ignore it.
        "14,37-38,43-44,63,66-67,92-93,106-108,121,137,141,152-153,157,160-161",
        "45",  # a cleanup, after a program was killed or after another Xid
        "162-165",  # notices about power smoothing
        # NVLink 5. NVML does not pass on the subcode that tells the fatal ones from the rest, so
        # the recovery action decides.
        f"144-150,{_RECOVERY_XID}",
    )
    for xid in idset.decode(xids)
)
_MEANINGS = {
    48: "a double-bit memory error",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    119: "its firmware timed out",
    120: "a firmware error",
    140: "an unrecovered memory error",
}
_RESET, _REBOOT = "the driver asks for a reset", "the driver asks for a reboot"
_STOP_PEERS = "the driver asks that its peer-to-peer traffic be stopped"
_RECOVERY_ACTIONS = {1: _RESET, 2: _REBOOT, 3: _STOP_PEERS, 4: _RESET, 6: _RESET, 7: _REBOOT}
_RECOVER_IMEX_DOMAIN = 5  # The driver clears it by itself, and the GPU works meanwhile.
_NO_FABRIC = (
    "cannot share memory with other nodes: the driver asks for its IMEX domain to be recovered"
)
_LOST = "lost by the driver"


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
        uuid: DeviceState(report["uuid"], _processes(each), each.get("utilisation"), is_exclusive)
        for report in reports
        if "error" not in report
        for is_exclusive in [report["compute_mode"] == EXCLUSIVE_PROCESS]
        for uuid, each in _devices_of(report).items()
    }


def layouts(reports: list[Report]) -> dict[str, Hashable]:
    """Return, for each GPU that answered, what an admin can change and discovery would see."""
    return {
        report["uuid"]: (report["compute_mode"], frozenset(_devices_of(report)))
        for report in reports
        if "error" not in report
    }


def _devices_of(report: Report) -> dict[str, Report]:
    if not report["mig_mode"]:
        return {report["uuid"]: report}
    return {uuid: each for each in report["slices"] if (uuid := nvml.slice_uuid(each, report))}


def _processes(device: Report) -> tuple[GpuProcess, ...] | None:
    listed = device["processes"]
    return None if listed is None else tuple(GpuProcess(**each) for each in listed)


class Health(NamedTuple):
    """How one GPU is."""

    fault: str | None = None  # why it must be drained
    unknown: str | None = None  # why nothing is known of it
    warning: str | None = None  # completes "GPU 0 ..."


def fault_of_xid(xid: int, ignored: Collection[int]) -> str | None:
    """Return why that Xid error drains its GPU, if it does."""
    # An unknown one drains. A needless drain says why and can be undone, whereas a broken GPU in
    # service fails job after job, and need not come with a recovery action.
    if xid in ignored or xid in _HARMLESS_XIDS:
        return None
    return f"Xid {xid} ({_MEANINGS[xid]})" if xid in _MEANINGS else f"Xid {xid}"


def health_of(uuid: str, reports: list[Report], ignored_xids: Collection[int]) -> Health:
    report = next((each for each in reports if each["uuid"] == uuid), None)
    if report is None:
        # It could be any GPU that does not give its name.
        nameless = (each for each in reports if not each["uuid"])
        report = next((each for each in nameless if each["error"] != _GPU_IS_LOST), None)
    if report is None or report.get("error") == _GPU_IS_LOST:
        return Health(fault=_LOST)
    if report.get("error") == _RESET_REQUIRED:
        return Health(fault=_RESET)
    if "error" in report:
        return Health(unknown=report["message"])
    if (action := report["recovery"]) and _RECOVERY_XID not in ignored_xids:
        if action == _RECOVER_IMEX_DOMAIN:
            return Health(warning=_NO_FABRIC)
        return Health(_RECOVERY_ACTIONS.get(action, f"the driver asks for recovery ({action})"))
    return Health()
