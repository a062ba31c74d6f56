"""A program that prints what NVML knows: a line of JSON for the driver, then one for each GPU.

It runs apart from the daemon, because a sick driver hangs or crashes its callers, and because an
open handle keeps an administrator from changing MIG modes. Its argument is the first GPU to ask.
"""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import pynvml

Report = dict[str, Any]

UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_CPU_WORDS = 8192 // 64
_SWITCH = 2  # a link's remote device type


def _reports(first: int) -> Iterator[Report]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        yield described(error)
        return
    yield {"driver": driver, "count": count}
    for index in range(first, count):
        yield _gpu(index)


def described(error: Any) -> Report:
    return {"error": error.value, "message": f"NVML says {str(error)!r}"}


def optional(query: str, *arguments: object) -> Any:
    """Ask NVML, and return None if this GPU, this driver or this user has no answer."""
    try:
        return getattr(pynvml, f"nvmlDeviceGet{query}")(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _gpu(index: int) -> Report:
    report: Report = {}
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        report["opened"] = True
        report["bus_id"] = getattr(optional("PciInfo", handle), "busId", None)
        report["uuid"] = pynvml.nvmlDeviceGetUUID(handle)
        report["name"] = optional("Name", handle)
        report["minor"] = optional("MinorNumber", handle)
        report |= _memory(handle)
        report["compute_mode"] = optional("ComputeMode", handle)
        report["cpu_words"] = list(optional("CpuAffinity", handle, _CPU_WORDS) or ())
        report["mig_mode"] = is_in_mig_mode(handle)
        report["slices"] = list(_slices(handle)) if report["mig_mode"] else []
        report["links"] = [] if report["mig_mode"] else _links(handle)
    except pynvml.NVMLError as error:
        report |= described(error)
    return report


def _memory(handle: object) -> Report:
    try:
        return {"memory": pynvml.nvmlDeviceGetMemoryInfo(handle).total}
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        # That is the documented answer of a GPU that uses the system's memory, such as the GB10.
        return {"unified_memory": error.value == pynvml.NVML_ERROR_NOT_SUPPORTED}


def is_in_mig_mode(handle: object) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError as error:
        # After any other error it may be in MIG mode, and then must not be handed out whole.
        if error.value in UNSUPPORTED:
            return False
        raise
    return bool(current)


def slice_handles(parent: object) -> Iterator[object | None]:
    """Yield a handle for each slice, or None for one that cannot be opened."""
    holes = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        try:
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
        except pynvml.NVMLError as error:
            if error.value not in holes:
                yield None


def slice_names(handle: object) -> Report:
    return {
        "uuid": optional("UUID", handle),
        "gpu_instance": optional("GpuInstanceId", handle),
        "compute_instance": optional("ComputeInstanceId", handle),
    }


def _slices(parent: object) -> Iterator[Report | None]:
    for handle in slice_handles(parent):
        if handle is None:
            yield None
            continue
        attributes = optional("Attributes", handle)
        memory = getattr(optional("MemoryInfo", handle), "total", None)
        yield slice_names(handle) | {
            "name": optional("Name", handle),
            "memory": memory or (attributes and attributes.memorySizeMB << 20),
            "gpu_slices": attributes and attributes.gpuInstanceSliceCount,
            "compute_slices": attributes and attributes.computeInstanceSliceCount,
        }


def _links(handle: object) -> list[Report]:
    links = [
        {
            "version": optional("NvLinkVersion", handle, link),
            "peer": getattr(optional("NvLinkRemotePciInfo", handle, link), "busId", None),
            "switch": optional("NvLinkRemoteDeviceType", handle, link) == _SWITCH,
        }
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
        if optional("NvLinkState", handle, link)
    ]
    if links and not any(link["switch"] for link in links):
        # Older drivers, and guests that cannot see the switches, only count such links.
        for link in links[: _switch_link_count(handle)]:
            link["switch"] = True
    return links


def _switch_link_count(handle: object) -> int:
    fields = optional("FieldValues", handle, [pynvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT])
    return int(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == 0 else 0


def main() -> None:
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)  # the CUDA toolkit's stub of the library prints a warning
        for report in _reports(int(sys.argv[1])):
            print(json.dumps(report), file=output, flush=True)


if __name__ == "__main__":
    main()
