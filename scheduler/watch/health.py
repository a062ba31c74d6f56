"""Which troubles drain a GPU, and the words for them."""

from collections.abc import Collection
from typing import NamedTuple

from skerry.scheduler.discovery.nvml import Report

_GPU_IS_LOST, _RESET_REQUIRED = 15, 16
_RECOVERY_XID = 154  # only announces a recovery action, which every look reads
_APPLICATION_XIDS = {8, 11, 13, 31, 32, 43, 45, 68, 69, 94}
_ADVISORY_XIDS = {63, 92, 121, _RECOVERY_XID}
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
_RECOVERY_ACTIONS = {1: _RESET, 2: _REBOOT, 4: _RESET, 6: _RESET, 7: _REBOOT}
_LOST = "lost by the driver"


class Health(NamedTuple):
    fault: str | None = None  # why it must be drained
    blindness: str | None = None  # why nothing is known of it


def fault_of_xid(xid: int, ignored: Collection[int]) -> str | None:
    """An error that is not known to be harmless counts as fatal."""
    if xid in ignored or xid in _APPLICATION_XIDS or xid in _ADVISORY_XIDS:
        return None
    return f"Xid {xid} ({_MEANINGS[xid]})" if xid in _MEANINGS else f"Xid {xid}"


def of_gpu(uuid: str, reports: list[Report], ignored_xids: Collection[int]) -> Health:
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
        return Health(blindness=report["message"])
    if (action := report["recovery"]) and _RECOVERY_XID not in ignored_xids:
        return Health(_RECOVERY_ACTIONS.get(action, f"the driver asks for recovery ({action})"))
    return Health()
