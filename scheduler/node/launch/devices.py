"""The variables that show a task its GPUs and MIG slices, and hide the rest."""

from dataclasses import replace
from typing import NamedTuple

from skerry.scheduler.model.allocation import Grant, Slot
from skerry.scheduler.model.inventory import Gpu, Inventory, MigSlice
from skerry.scheduler.node.launch.layout import whole
from skerry.scheduler.node.shepherd.protocol import TaskPlan

_NONE = "-1"  # to both vendors; HIP takes an empty value to mean all


class Device(NamedTuple):
    """A GPU, or one MIG slice of it."""

    gpu: Gpu
    slice: MigSlice | None = None

    @property
    def uuid(self) -> str | None:
        return (self.slice or self.gpu).uuid


def devices_in(slot: Slot, inventory: Inventory) -> list[Device]:
    found = [Device(gpu) for gpu in inventory.gpus if slot.gpus >> gpu.id & 1]
    if slot.slices:
        found += (Device(*one) for n, one in enumerate(inventory.slices) if slot.slices >> n & 1)
    return found


def devices_of(task: TaskPlan, grant: Grant, inventory: Inventory) -> list[Device]:
    """Returns the GPUs and slices that a task is shown, in its own order."""
    held = devices_in(whole(grant), inventory)
    shown = task["variables"]["SKERRY_GPU_UUIDS"].split(",")
    named = [one for uuid in dict.fromkeys(shown) for one in held if one.uuid == uuid]
    for one in held:
        name = "ROCR_VISIBLE_DEVICES" if one.gpu.vendor == "amd" else "CUDA_VISIBLE_DEVICES"
        if not one.uuid and str(one.gpu.index) in task["variables"][name].split(","):
            named.append(one)
    return named


def gpu_variables(
    devices: list[Device], inventory: Inventory, uuids: bool, unhidden: list[Device] | None = None
) -> dict[str, str]:
    """Returns a task's variables. If other GPUs are hidden, CUDA counts only the `unhidden`."""
    nvidia = [device for device in devices if device.gpu.vendor == "nvidia"]
    if unhidden is not None:
        order = sorted({one.gpu.index for one in unhidden if one.gpu.vendor == "nvidia"})
        nvidia = [
            one._replace(gpu=replace(one.gpu, index=order.index(one.gpu.index))) for one in nvidia
        ]
    # CUDA does not count a GPU in MIG mode in its place.
    uuids_needed = inventory.needs_uuids or any(g.slices or g.mig_mode for g in inventory.gpus)
    variables = {
        "CUDA_VISIBLE_DEVICES": _names(nvidia, uuids or uuids_needed),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "SKERRY_GPU_UUIDS": ",".join(device.uuid for device in devices if device.uuid),
    }
    vendors = {gpu.vendor for gpu in inventory.gpus}
    if "amd" in vendors:
        amd = [device for device in devices if device.gpu.vendor == "amd"]
        variables["ROCR_VISIBLE_DEVICES"] = _names(amd, uuids)
        renumbered = "HIP_VISIBLE_DEVICES" if "nvidia" in vendors else "CUDA_VISIBLE_DEVICES"
        variables[renumbered] = ",".join(map(str, range(len(amd)))) or _NONE
    return variables


def _names(devices: list[Device], uuids: bool) -> str:
    # A list may not mix the two styles, and a recorded machine may lack UUIDs.
    selectors = (one.slice.uuid if one.slice else one.gpu.selector for one in devices)
    known = [name for name in selectors if name and name.startswith(("GPU-", "MIG-"))]
    if uuids and len(known) == len(devices):
        return ",".join(known) or _NONE
    names = (one.slice.uuid if one.slice else str(one.gpu.index) for one in devices)
    return ",".join(names) or _NONE
