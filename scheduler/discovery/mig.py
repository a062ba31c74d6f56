"""A GPU's MIG slices, from NVML's answers."""

import math
import re
from typing import Any

from skerry.scheduler.model.inventory import MigSlice

_PROFILE = re.compile(r"(?:\d+c\.)?\d+g\.\d+gb\S*")
_MEMORY_SLICES = 8


def slices(parent: dict[str, Any]) -> tuple[tuple[MigSlice, ...], int]:
    """Those that can be named to CUDA, and the number that cannot."""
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
        if report and (uuid := uuid_of(report, parent))
    )
    return found, len(reports) - len(found)


def old_name(
    parent_uuid: str | None, gpu_instance: int | None, compute_instance: int | None
) -> str:
    """What drivers before R470 call a slice."""
    return f"MIG-{parent_uuid}/{gpu_instance}/{compute_instance}"


def uuid_of(report: dict[str, Any], parent: dict[str, Any]) -> str | None:
    uuid: str = report["uuid"] or ""
    if uuid.startswith("MIG-"):
        return uuid
    instances = report["gpu_instance"], report["compute_instance"]
    return None if None in instances else old_name(parent["uuid"], *instances)


def _profile(report: dict[str, Any], parent: dict[str, Any]) -> str:
    if named := _PROFILE.search(report["name"] or ""):
        return named[0]
    gpu_slices, compute_slices = report["gpu_slices"], report["compute_slices"]
    if not (gpu_slices and report["memory"]):
        return "unknown"
    shared = f"{compute_slices}c." if compute_slices != gpu_slices else ""
    return f"{shared}{gpu_slices}g.{_nominal_gigabytes(report['memory'], parent)}gb"


def _nominal_gigabytes(memory: int, parent: dict[str, Any]) -> int:
    """A profile is named after its share of the advertised size: 78.5 GiB of 80 is 7g.80gb."""
    advertised = re.search(r"(\d+)GB", parent["name"] or "")
    whole = int(advertised[1]) if advertised else math.ceil((parent["memory"] or 0) / 2**30)
    if not whole:
        return math.ceil(memory / 2**30)
    eighths = math.ceil(memory / 2**30 / whole * _MEMORY_SLICES)
    return round(eighths * whole / _MEMORY_SLICES)
