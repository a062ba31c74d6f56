"""Which of a node's GPUs and slices a request may have."""

import re
from functools import lru_cache
from typing import NamedTuple

from skerry.jobspec.idset import to_mask
from skerry.jobspec.model import GpuFilter
from skerry.scheduler.match.layout import Layout
from skerry.scheduler.model.inventory import Gpu, MigSlice

_GB = 2**30
_NAMED_SIZE = re.compile(r"([0-9]{1,4}) ?gb", re.IGNORECASE)
_LARGEST_GDDR = 48 * _GB  # larger cards have HBM, whose error correction costs no capacity


class Eligible(NamedTuple):
    gpus: int
    shareable: int
    through_mps: int  # those of `shareable` whose shares are an MPS server's clients
    slices: int
    profiles: dict[str, int]  # such as "mig-1g.10gb" -> those of `slices` that have it
    smallest_first: tuple[int, ...]  # the masks in `profiles`


@lru_cache(maxsize=1024)
def eligible(layout: Layout, wanted: GpuFilter | None, mps: bool) -> Eligible:
    model, least = wanted or GpuFilter()
    gpus = [
        gpu
        for gpu in layout.gpu.values()
        if not gpu.mig_mode and _is_model(gpu, model) and advertised_memory(gpu) >= least
    ]
    profiles: dict[str, int] = {}
    by_size = sorted(enumerate(layout.slice), key=lambda item: slice_size(item[1][1]))
    for number, (gpu, piece) in by_size:
        if _is_model(gpu, model) and _advertised(piece.profile, piece.memory) >= least:
            name = f"mig-{piece.profile}"
            profiles[name] = profiles.get(name, 0) | 1 << number
    shareable = [gpu for gpu in gpus if gpu.memory and (mps or not gpu.exclusive_process)]
    return Eligible(
        to_mask(gpu.id for gpu in gpus),
        to_mask(gpu.id for gpu in shareable),
        to_mask(gpu.id for gpu in shareable if mps and gpu.vendor == "nvidia"),
        sum(profiles.values()),
        profiles,
        tuple(profiles.values()),
    )


@lru_cache(maxsize=256)
def slice_size(piece: MigSlice) -> int:
    """Orders slices by memory, then by compute units: the number that starts their profile."""
    compute = re.match(r"[0-9]", piece.profile)
    return _advertised(piece.profile, piece.memory) // _GB * 10 + int(compute[0] if compute else 0)


def advertised_memory(gpu: Gpu) -> int:
    """The size on the box, in bytes. Drivers report less: an "80GB" H100 has 81,559 MiB."""
    return _advertised(gpu.model or "", gpu.memory)


def _advertised(name: str, reported: int | None) -> int:
    size = _round_up(reported or 0, _GB)
    named = _NAMED_SIZE.search(name)
    # The 480GB in a GH200's name is its CPU's memory.
    if named and (not reported or int(named[1]) * _GB < 1.25 * size):
        return max(size, int(named[1]) * _GB)
    # Error correction takes a sixteenth of GDDR memory: a "24GB" A10 has 23,028 MiB.
    raw = (reported or 0) * 16 // 15
    nominal = _round_up(raw, 8 * _GB)
    return nominal if nominal <= _LARGEST_GDDR and raw >= 0.98 * nominal else size


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _is_model(gpu: Gpu, model: str | None) -> bool:
    """Any part of the name will do, but "A10" is not an A100, nor "H200" a GH200."""
    if model is None:
        return True
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(_plain(model))}(?![0-9])", _plain(gpu.model)))


def _plain(name: str | None) -> str:
    return re.sub(r"[\s_-]+", " ", (name or "").lower()).strip()
