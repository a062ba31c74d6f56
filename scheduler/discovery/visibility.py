"""The GPUs that an inherited CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES leaves to us.

The list is read as the driver reads it: it ends silently at the first entry that is not valid.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from skerry.scheduler.discovery import causes, nvml
from skerry.scheduler.discovery.hardware import Cause, FoundGpu
from skerry.scheduler.model.inventory import Gpu

_CUDA, _ROCR, _HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
_INDEX = re.compile(r"\+?0*([0-9]{1,9})")  # as in strtol, what follows is ignored: 0-3 is 0
_MEANT_AS_NONE = ("", "-1", "NoDevFiles")


class _Device(NamedTuple):
    gpu: int
    slice: str | None = None


def apply(
    gpus: Sequence[FoundGpu], environ: Mapping[str, str]
) -> tuple[tuple[FoundGpu, ...], list[str]]:
    """Return the GPUs with the hidden ones marked, and any warnings."""
    nvidia = [found for found in gpus if found.gpu.vendor == "nvidia"]
    amd = [found for found in gpus if found.gpu.vendor == "amd"]
    marked: list[FoundGpu] = []
    warnings = _order_warnings(nvidia, environ)
    for own, variable in ((nvidia, _CUDA), (amd, _amd_variable(environ, bool(nvidia)))):
        if own and variable in environ:
            visible, problem = _parse(environ[variable], [f.gpu for f in own if f.opens], variable)
            own = [_restrict(found, visible, causes.hidden_by(variable)) for found in own]
            if problem:
                warnings.append(f"{variable}={environ[variable]!r:.200} {problem}")
        marked += own
    return tuple(marked), warnings


def _amd_variable(environ: Mapping[str, str], with_nvidia: bool) -> str:
    """Return the one variable to apply, since launchers set several. To HIP, empty is unset."""
    stand_ins = (_HIP,) if with_nvidia else (_HIP, _CUDA)
    return _ROCR if _ROCR in environ else next(filter(environ.get, stand_ins), _ROCR)


def _parse(value: str, gpus: list[Gpu], variable: str) -> tuple[set[_Device], str | None]:
    entries = [entry.strip() for entry in value.split(",")]
    # CUDA takes indices or UUIDs, whichever comes first. AMD's runtime takes a mixture.
    strict = variable == _CUDA
    visible: set[_Device] = set()
    for entry in entries:
        device = _resolve(entry, gpus)
        if device is None:
            meant = entry in _MEANT_AS_NONE
            return visible, None if meant else f"ends at {entry!r:.60}, which names no single GPU"
        if strict and bool(_INDEX.match(entry)) != bool(_INDEX.match(entries[0])):
            return visible, "ends where it changes between indices and UUIDs"
        if device in visible:
            if strict:
                return set(), "names a GPU twice, which hides them all"
            return visible, "ends where it names a GPU again"
        visible.add(device)
    if any(re.match(r"\d+-\d", entry) for entry in entries):
        return visible, "has a range, which stands for its first GPU alone"
    return visible, None


def _resolve(entry: str, gpus: list[Gpu]) -> _Device | None:
    if index := _INDEX.match(entry):
        return next((_Device(gpu.id) for gpu in gpus if gpu.index == int(index[1])), None)
    if not entry.startswith(("GPU-", "MIG-")) or entry in ("GPU-", "MIG-"):
        return None
    matches = {device for gpu in gpus for name, device in _names(gpu) if _abbreviates(entry, name)}
    return matches.pop() if len(matches) == 1 else None


def _names(gpu: Gpu) -> list[tuple[str, _Device]]:
    names = [(gpu.selector or "", _Device(gpu.id))]
    for mig in gpu.slices:
        old_name = nvml.old_slice_name(gpu.uuid, mig.gpu_instance, mig.compute_instance)
        names += [(name, _Device(gpu.id, mig.uuid)) for name in (mig.uuid, old_name)]
    return names


def _abbreviates(entry: str, name: str) -> bool:
    prefix, *instances = entry.lower().split("/")
    uuid, *own_instances = name.lower().split("/")
    return uuid.startswith(prefix) and instances == own_instances


def _restrict(found: FoundGpu, visible: set[_Device], hidden: Cause) -> FoundGpu:
    gpu = found.gpu
    if found.unusable or _Device(gpu.id) in visible:
        return found
    kept = tuple(mig for mig in gpu.slices if _Device(gpu.id, mig.uuid) in visible)
    if not kept:
        return replace(found, unusable=hidden)
    lost = tuple((hidden, mig.uuid) for mig in gpu.slices if mig not in kept)
    return replace(found, gpu=replace(gpu, slices=kept), lost_slices=found.lost_slices + lost)


def _order_warnings(nvidia: list[FoundGpu], environ: Mapping[str, str]) -> list[str]:
    by_index = _INDEX.match(environ.get(_CUDA, "").strip())
    models = {found.gpu.model for found in nvidia if found.gpu.model}
    if not by_index or len(models) < 2 or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return []
    return [
        f"the indices in {_CUDA} are ambiguous, since the GPUs differ and CUDA puts the fastest "
        "first; they were read in PCI order. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs"
    ]
