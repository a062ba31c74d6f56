"""NVIDIA's GPUs and MIG slices here, from what nvml_probe prints, and their files in /dev."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from skerry.jobspec.idset import mask_ids
from skerry.scheduler.discovery import causes
from skerry.scheduler.discovery.hardware import (
    Card,
    Cause,
    FoundGpu,
    Links,
    in_pci_order,
    links_between,
    pci_address,
)
from skerry.scheduler.discovery.host import Host, text
from skerry.scheduler.host import interpreter
from skerry.scheduler.model.inventory import Gpu, MigSlice

Report = dict[str, Any]

_RUNS = 2  # one more after a GPU that hangs, for the GPUs behind it
_NO_PERMISSION, _DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND, _GPU_IS_LOST = 4, 9, 12, 15
_PROHIBITED, EXCLUSIVE_PROCESS = 2, 3
_DISPLAY_ADAPTERS = ("DGX Display", "NVIDIA DGX Display")
_LINK_SPEEDS = {1: 20_000, 7: 50_000}  # MB/s each way, by NVML's code for the version
_USUAL_LINK_SPEED = 25_000  # NVLink 2 to 4, and a floor for versions that we do not know
_PROFILE = re.compile(r"(?:\d+c\.)?\d+g\.\d+gb\S*")
_MEMORY_SLICES = 8
_CONTROL_MINOR = 255


@dataclass(frozen=True, slots=True)
class NvmlFindings:
    """What NVML reports of this machine."""

    gpus: tuple[FoundGpu, ...] = ()
    driver: str | None = None
    failure: str | None = None  # why NVML reported nothing
    warnings: tuple[str, ...] = ()
    has_failed_gpus: bool = False


def find_gpus(host: Host, cards: tuple[Card, ...]) -> NvmlFindings:
    """Ask NVML, and place each GPU by its card."""
    cards = tuple(card for card in cards if card.vendor == "nvidia")
    header, reports = _probe(host)
    if "error" in header:
        failure = header["message"]
        unremarkable = header["error"] in (_LIBRARY_NOT_FOUND, _DRIVER_NOT_LOADED) and not cards
        warnings = () if unremarkable else (f"no NVIDIA GPU can be used: {failure}",)
        return NvmlFindings(failure=failure, warnings=warnings)
    _fill_addresses(reports, cards)
    found = [_found(position, report, cards) for position, report in enumerate(reports)]
    peers = _links(reports)
    gpus = []
    ordinal = 0  # CUDA counts, in PCI order, the GPUs that it can open
    for each in in_pci_order(found):
        gpus.append(replace(each, gpu=replace(each.gpu, index=ordinal, links=peers[each.gpu.id])))
        ordinal += each.opens
    version = re.match(r"\d+(\.\d+)*", header["driver"])
    driver = version[0] if version else None
    sick = [report for report in reports if report.get("error", _NO_PERMISSION) != _NO_PERMISSION]
    if not sick:
        return NvmlFindings(tuple(gpus), driver)
    warning = (
        f"{len(sick)} of {len(reports)} NVIDIA GPUs failed ({sick[0]['message']}), so CUDA may "
        "number the others differently; jobs get them by UUID, as with `-o gpu-ids=uuid`"
    )
    return NvmlFindings(tuple(gpus), driver, warnings=(warning,), has_failed_gpus=True)


def _probe(host: Host) -> tuple[Report, list[Report]]:
    header: Report = {}
    reports: list[Report] = []
    for _ in range(_RUNS):
        outcome = host.run([*interpreter.running(f"{__package__}.nvml_probe"), str(len(reports))])
        lines = [json.loads(line) for line in outcome.output.split(b"\n")[:-1]]
        silence: Report = {"error": None, "message": f"NVML {outcome.failure or 'gave no answer'}"}
        header = header or (lines[0] if lines else silence)
        if "error" in header:
            return header, []
        reports += lines[1:]
        if len(reports) < header["count"]:
            reports.append(silence | {"opened": True})
        if len(reports) >= header["count"]:
            break
    unasked = header["count"] - len(reports)
    return header, reports + [silence | {"opened": True} for _ in range(unasked)]


def _address(bus_id: str | None) -> str | None:
    try:
        return pci_address(bus_id or "")
    except ValueError:  # an integrated GPU, or a link to something that is not on the bus
        return None


def _fill_addresses(reports: list[Report], cards: tuple[Card, ...]) -> None:
    """Give a silent GPU its address, if the others show which card it is."""
    for report in reports:
        report["bus_id"] = _address(report.get("bus_id"))
    named = {report["bus_id"] for report in reports}
    spare = [card.bus_id for card in cards if card.bus_id not in named]
    nameless = [report for report in reports if report["bus_id"] is None]
    if len(spare) == len(nameless):
        for report, bus_id in zip(nameless, spare, strict=True):
            report["bus_id"] = bus_id


def _found(position: int, report: Report, cards: tuple[Card, ...]) -> FoundGpu:
    card = next((card for card in cards if card.bus_id == report["bus_id"]), None)
    slices, unreadable = _slices(report)
    gpu = Gpu(
        id=position,
        vendor="nvidia",
        index=position,
        pci_bus_id=report["bus_id"],
        uuid=report.get("uuid"),
        model=report.get("name"),
        memory=report.get("memory"),
        pci_bridges=card.bridges if card else (),
        minor=report.get("minor"),
        exclusive_process=report.get("compute_mode") == EXCLUSIVE_PROCESS,
        mig_mode=report.get("mig_mode", False),
        slices=slices,
        unified_memory=report.get("unified_memory", False) and not report.get("mig_mode"),
    )
    mask = sum(word << 64 * place for place, word in enumerate(report.get("cpu_words", ())))
    return FoundGpu(
        gpu,
        near_cpus=(card.near_cpus if card else None) or frozenset(mask_ids(mask)),
        unusable=_unusable(report, gpu),
        opens="opened" in report and report.get("error") != _GPU_IS_LOST,
        lost_slices=((causes.UNREADABLE_SLICE, None),) * unreadable,
    )


def _unusable(report: Report, gpu: Gpu) -> Cause | None:
    if "error" in report:
        known = {_GPU_IS_LOST: causes.LOST, _NO_PERMISSION: causes.DENIED}
        return known.get(report["error"]) or causes.failing(report["message"])
    if report["compute_mode"] == _PROHIBITED:
        return causes.PROHIBITED
    if gpu.model in _DISPLAY_ADAPTERS:
        return causes.DISPLAY
    if gpu.mig_mode and not gpu.slices:
        return causes.UNREADABLE_SLICES if report["slices"] else causes.NO_SLICES
    return None


def _links(reports: list[Report]) -> list[Links]:
    positions = {
        report["bus_id"]: position
        for position, report in enumerate(reports)
        if report["bus_id"] and not report.get("mig_mode")
    }
    direct: Counter[tuple[int, int]] = Counter()
    to_switches: Counter[int] = Counter()
    for position, report in enumerate(reports):
        for link in report.get("links", ()):
            speed = _LINK_SPEEDS.get(link["version"], _USUAL_LINK_SPEED)
            if (peer := positions.get(_address(link["peer"]))) is not None:
                direct[position, peer] += speed
            elif link["switch"]:
                to_switches[position] += speed
    return links_between(len(reports), direct, to_switches)


def _slices(parent: Report) -> tuple[tuple[MigSlice, ...], int]:
    """Return the slices that can be named to CUDA, and the number that cannot."""
    reports = parent.get("slices", ())
    found = tuple(
        MigSlice(
            uuid,
            _profile(report, parent),
            report["memory"],
            report["gpu_instance"],
            report["compute_instance"],
        )
        for report in reports
        if report and (uuid := slice_uuid(report, parent))
    )
    return found, len(reports) - len(found)


def old_slice_name(
    parent_uuid: str | None, gpu_instance: int | None, compute_instance: int | None
) -> str:
    """Return what drivers before R470 call a slice."""
    return f"MIG-{parent_uuid}/{gpu_instance}/{compute_instance}"


def slice_uuid(report: Report, parent: Report) -> str | None:
    uuid: str = report["uuid"] or ""
    if uuid.startswith("MIG-"):
        return uuid
    instances = report["gpu_instance"], report["compute_instance"]
    return None if None in instances else old_slice_name(parent["uuid"], *instances)


def _profile(report: Report, parent: Report) -> str:
    if named := _PROFILE.search(report["name"] or ""):
        return named[0]
    gpu_slices, compute_slices = report["gpu_slices"], report["compute_slices"]
    if not (gpu_slices and report["memory"]):
        return "unknown"
    shared = f"{compute_slices}c." if compute_slices != gpu_slices else ""
    return f"{shared}{gpu_slices}g.{_nominal_gigabytes(report['memory'], parent)}gb"


def _nominal_gigabytes(memory: int, parent: Report) -> int:
    """Return a slice's fraction of the advertised size: 78.5 GiB of 80 is 7g.80gb."""
    advertised = re.search(r"(\d+)GB", parent["name"] or "")
    whole = int(advertised[1]) if advertised else math.ceil((parent["memory"] or 0) / 2**30)
    if not whole:
        return math.ceil(memory / 2**30)
    eighths = math.ceil(memory / 2**30 / whole * _MEMORY_SLICES)
    return round(eighths * whole / _MEMORY_SLICES)


def mend_device_files(host: Host, gpus: Sequence[Gpu]) -> list[str]:
    """Have nvidia-modprobe make what a fresh boot lacks. Return a warning about what it cannot."""
    if modprobe := host.which("nvidia-modprobe"):
        for name, arguments in _needed_files(host, gpus).items():
            if not _exists(host, name) and host.run([modprobe, *arguments]).failure:
                break
    return lacking_device_files(host, gpus)


def lacking_device_files(host: Host, gpus: Sequence[Gpu]) -> list[str]:
    """Return a warning if any device file is missing."""
    needed = _needed_files(host, gpus)
    missing = [name for name in needed if not _exists(host, name)]
    if not missing:
        return []
    return [
        f"missing device files: {', '.join(missing)}. CUDA creates them if it may; if GPU jobs "
        f"fail, run `nvidia-modprobe {' '.join(needed[missing[0]])}` or any CUDA program as root"
    ]


def _exists(host: Host, name: str) -> bool:
    return os.access(host.path(name), os.F_OK)


def _needed_files(host: Host, gpus: Sequence[Gpu]) -> dict[str, list[str]]:
    """Return each file that CUDA needs, with the arguments that make it."""
    gpus = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    if not gpus or _exists(host, "/dev/dxg"):  # WSL reaches its GPUs through that file alone
        return {}
    needed = {"/dev/nvidia-uvm": ["-u", "-c", "0"], "/dev/nvidiactl": ["-c", str(_CONTROL_MINOR)]}
    listed = text(host.path("/proc/driver/nvidia-caps/mig-minors"))
    minors = dict(re.findall(r"(\S+) (\d+)", listed))
    for gpu in gpus:
        if gpu.minor is not None:
            needed[f"/dev/nvidia{gpu.minor}"] = ["-c", str(gpu.minor)]
        for mig in gpu.slices:
            instance = f"gi{mig.gpu_instance}"
            for path in (instance, f"{instance}/ci{mig.compute_instance}"):
                if minor := minors.get(f"gpu{gpu.minor}/{path}/access"):
                    access = f"/proc/driver/nvidia/capabilities/gpu{gpu.minor}/mig/{path}/access"
                    needed[f"/dev/nvidia-caps/nvidia-cap{minor}"] = ["-f", access]
    return needed
