"""GPUs and MIG slices as JGF properties, which are strings. Fluxion carries them unread."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from skerry.jobspec import idset, size
from skerry.jobspec.errors import quote
from skerry.scheduler.discovery.hardware import VENDORS
from skerry.scheduler.graph import assembly, fields
from skerry.scheduler.graph.fields import optional
from skerry.scheduler.model.cluster import ClusterError
from skerry.scheduler.model.inventory import Gpu, MigSlice, Vendor

_NUMBER = "[0-9]{1,9}"


def gpu_properties(gpu: Gpu) -> dict[str, str]:
    return _strings(
        vendor=gpu.vendor,
        model=gpu.model,
        memory=size_text(gpu.memory) if gpu.memory else None,
        uuid=gpu.uuid,
        index=None if gpu.index == gpu.id else gpu.index,
        minor=gpu.minor,
        pci_bus_id=gpu.pci_bus_id,
        pci_bridges=",".join(gpu.pci_bridges) or None,
        near_cores=idset.encode(gpu.near_cores) or None,
        links=",".join(f"{peer}:{bandwidth}" for peer, bandwidth in gpu.links) or None,
        compute_mode="exclusive_process" if gpu.exclusive_process else None,
        mig_mode="enabled" if gpu.mig_mode else None,
        unified_memory="true" if gpu.unified_memory else None,
    )


def read_gpu(
    gpu_id: int, given: dict[str, str], near_cores: Iterable[int], slices: tuple[MigSlice, ...]
) -> Gpu:
    return Gpu(
        id=gpu_id,
        vendor=vendor(given.get("vendor", "nvidia")),
        index=optional(given, "index", _number, gpu_id),
        pci_bus_id=given.get("pci_bus_id"),
        uuid=optional(given, "uuid", _word, None),
        model=given.get("model"),
        memory=optional(given, "memory", assembly.amount_of_bytes, None),
        near_cores=tuple(near_cores),
        pci_bridges=tuple(filter(None, given.get("pci_bridges", "").split(","))),
        links=tuple(link for link in optional(given, "links", _links, ()) if link[0] != gpu_id),
        minor=optional(given, "minor", _number, None),
        exclusive_process=given.get("compute_mode") == "exclusive_process",
        mig_mode=bool(slices) or given.get("mig_mode") == "enabled",
        slices=slices,
        unified_memory=given.get("unified_memory") == "true",
    )


def slice_properties(mig: MigSlice) -> dict[str, str]:
    return _strings(
        profile=mig.profile,
        uuid=mig.uuid,
        memory=size_text(mig.memory) if mig.memory else None,
        gpu_instance=mig.gpu_instance,
        compute_instance=mig.compute_instance,
    )


def read_slice(given: Mapping[str, str]) -> MigSlice:
    return MigSlice(
        uuid=fields.field(given, "uuid", _word),
        profile=fields.field(given, "profile", _word),
        memory=optional(given, "memory", assembly.amount_of_bytes, None),
        gpu_instance=optional(given, "gpu_instance", _number, None),
        compute_instance=optional(given, "compute_instance", _number, None),
    )


def refuse_repeats(gpus: Sequence[Gpu]) -> None:
    """Refuse two devices that tasks would know by one name: they would be booked twice."""
    uuids = [gpu.uuid for gpu in gpus] + [mig.uuid for gpu in gpus for mig in gpu.slices]
    labels = Counter(f"UUID {quote(uuid)}" for uuid in uuids if uuid)
    labels.update(f"{gpu.vendor} index {gpu.index}" for gpu in gpus)
    for label, uses in labels.items():
        if uses > 1:
            raise ClusterError(f"{uses} of its devices have the {label}")


def vendor(value: Any) -> Vendor:
    for each in VENDORS.values():
        if fields.text(value).lower() == each:
            return each
    raise fields.unexpected(value, "'nvidia' or 'amd'")


def size_text(amount: int) -> str:
    return "{}{}".format(*size.in_whole_units(amount))


def _strings(**values: object) -> dict[str, str]:
    return {key: str(value) for key, value in values.items() if value is not None}


def _word(text: str) -> str:
    if not re.fullmatch(r"[^\s,]+", text):  # it goes into comma-separated variables
        raise fields.unexpected(text, "a name with no space or comma")
    return text


def _number(text: str) -> int:
    if not re.fullmatch(_NUMBER, text):
        raise fields.unexpected(text, "a whole number")
    return int(text)


def _links(text: str) -> tuple[tuple[int, int], ...]:
    if not re.fullmatch(f"{_NUMBER}:{_NUMBER}(,{_NUMBER}:{_NUMBER})*", text):
        raise fields.unexpected(text, "pairs of a GPU's id and a bandwidth, such as '1:50000'")
    pairs = (pair.split(":") for pair in text.split(","))
    return tuple((int(peer), int(bandwidth)) for peer, bandwidth in pairs)
