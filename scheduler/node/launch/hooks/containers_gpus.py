"""How each runtime is told to give a container its own GPUs, and no others."""

from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.inventory import Gpu, Inventory
from skerry.scheduler.node.launch.devices import Device


class GpuAccess(NamedTuple):
    options: list[str]
    variables: dict[str, str]  # laid over the task's


def gpu_access(
    runtime: str, devices: list[Device], inventory: Inventory, dri: Path | None
) -> GpuAccess:
    """`dri` is /dev/dri, or None if these GPUs are not on this machine."""
    # NVIDIA's images say "all", which its runtime would obey.
    access = GpuAccess([], {"NVIDIA_VISIBLE_DEVICES": "void"})
    uuids = [device.uuid or "" for device in devices if device.gpu.vendor == "nvidia"]
    amd = [device.gpu for device in devices if device.gpu.vendor == "amd"]
    if uuids and all(uuids):
        access.variables["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    if uuids and dri:
        _pass_nvidia(access, runtime, uuids)
    if amd and dri:
        _pass_amd(access, runtime, _render_nodes(amd, inventory, dri), dri)
    return access


def _pass_nvidia(access: GpuAccess, runtime: str, uuids: list[str]) -> None:
    if not all(uuids):
        raise SkerryError("a container gets its GPUs by UUID, but NVML has not told theirs")
    if runtime == "docker":
        access.options.append(f'--gpus="device={",".join(uuids)}"')  # one field of CSV
        access.variables["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids)
    elif runtime == "podman":
        access.options.extend(f"--device=nvidia.com/gpu={uuid}" for uuid in uuids)
    else:
        access.options.append("--nv")
        access.variables["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids)


def _pass_amd(access: GpuAccess, runtime: str, nodes: list[Path], dri: Path) -> None:
    if runtime == "apptainer":
        access.options.append("--rocm")
        return
    access.options.extend(f"--device={path}" for path in ["/dev/kfd", *(nodes or [dri])])
    if nodes:  # ROCr counts only the GPUs that it can open
        access.variables["ROCR_VISIBLE_DEVICES"] = ",".join(map(str, range(len(nodes))))


def _render_nodes(gpus: list[Gpu], inventory: Inventory, dri: Path) -> list[Path]:
    """Empty unless each GPU's own is known. Partitions of one card share a PCI address."""
    addresses = [gpu.pci_bus_id for gpu in inventory.gpus]
    links = [dri / "by-path" / f"pci-{gpu.pci_bus_id}-render" for gpu in gpus]
    if all(addresses.count(gpu.pci_bus_id) == 1 for gpu in gpus) and all(map(Path.exists, links)):
        return [link.resolve() for link in links]
    return []
