"""The gauges that rule nodes out for a load, or put them in order, beyond their buckets."""

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.gpus import slice_size
from skerry.scheduler.match.index import Measure
from skerry.scheduler.match.load import GPU_OR_SLICE, Amounts

_MB = 20  # sizes are gauged in whole MB, rounded down on both sides, to save digits


def floors(amounts: Amounts) -> list[tuple[Measure, int]]:
    """What a node must at least measure."""
    found: list[tuple[Measure, int]] = []
    for (kind, size), amount in amounts.items():
        if kind == "memory":
            found.append(((_memory, ""), amount >> _MB))
        elif kind == "gpu-memory":
            found.append(((_room_on_any_gpu, ""), size >> _MB))
        elif kind == GPU_OR_SLICE:
            found.append(((_devices, ""), amount))
        elif kind == "mig" or kind.startswith("mig-"):
            found.append(((_slices, kind[4:]), amount))
        elif kind not in ("core", "gpu"):
            found.append(((_pool, kind), amount))
    return found


def preference(amounts: Amounts) -> tuple[Measure, int] | None:
    """Nodes that measure at least this much go first under `pack`, the least first."""
    if sizes := [size for kind, size in amounts if kind == "gpu-memory"]:
        return (_room_on_shared_gpu, ""), max(min(sizes) >> _MB, 1)
    if ("mig", 0) in amounts and not any(kind.startswith("mig-") for kind, _ in amounts):
        return (_smallest_slice, ""), 1
    return None


def _memory(stock: FreeResources, _: str) -> int:
    return max(stock.memory, 0) >> _MB


def _pool(stock: FreeResources, name: str) -> int:
    return max(stock.pool(name), 0)


def _room_on_shared_gpu(stock: FreeResources, _: str) -> int:
    return max(stock.room_in_shared().values(), default=0) >> _MB


def _room_on_any_gpu(stock: FreeResources, _: str) -> int:
    whole = (stock.layout.gpu[gpu].memory or 0 for gpu in ascending(stock.offered()[1]))
    return max(max(whole, default=0) >> _MB, _room_on_shared_gpu(stock, ""))


def _devices(stock: FreeResources, _: str) -> int:
    return stock.offered()[1].bit_count() + _slices(stock, "")


def _slices(stock: FreeResources, profile: str) -> int:
    free = (stock.layout.slice[number][1] for number in ascending(stock.offered()[2]))
    return sum(profile in ("", piece.profile) for piece in free)


def _smallest_slice(stock: FreeResources, _: str) -> int:
    free = (stock.layout.slice[number][1] for number in ascending(stock.offered()[2]))
    return min((1 + slice_size(piece) for piece in free), default=0)
