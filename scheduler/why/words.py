"""Amounts and lists, in words."""

from collections.abc import Sequence

from skerry.jobspec import duration, hostlist, size
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.model.cluster import Cluster

_SIZES = {"memory": "of memory", "gpu-memory": "of GPU memory"}
_NOUNS = {"gpu": "GPU", "mig": "MIG slice", "numanode": "NUMA node", "mps-client": "MPS client"}
_MOST_NAME_CHARACTERS = 60


def noun(resource: str) -> str:
    return _NOUNS.get(resource, resource)


def quantity(resource: str, amount: int) -> str:
    """Return an amount with its noun, such as "20 cores" or "8 GB of memory"."""
    if resource in _SIZES:
        return f"{size.describe(amount)} {_SIZES[resource]}"
    if resource.startswith("mig-"):
        return f"{quantity('mig', amount)} ({resource.removeprefix('mig-')})"
    return f"{amount:,} {noun(resource)}{'' if amount == 1 else 's'}"


def bare(resource: str, amount: int) -> str:
    """Return the amount alone, for a sentence that has already named the resource."""
    if not amount:
        return "none"
    return size.describe(amount) if resource in _SIZES else f"{amount:,}"


def number(amount: float) -> str:
    """Return a count without trailing zeros. That of GPUs may be a small fraction."""
    digits = 2 if amount >= 0.1 else 3 if amount >= 0.01 else 5
    return f"{abs(amount):,.{digits}f}".rstrip("0").rstrip(".")


def at_most(resource: str, amount: int) -> int:
    """Round a size down to what is shown of it, so that a job that asks for that much fits."""
    if resource not in _SIZES:
        return amount
    unit = 1 << max(amount.bit_length() - 1, 0) // 10 * 10
    return -(-(amount * 10 // unit) * unit // 10)


def more_than(resource: str, amount: int, other: int) -> int:
    """Round a size up if it would otherwise read the same as the lesser amount."""
    if resource in _SIZES and bare(resource, amount) == bare(resource, at_most(resource, other)):
        return amount + (1 << (amount.bit_length() - 1) // 10 * 10) // 20 + 1
    return amount


def time_within(seconds: int) -> str:
    """Return the duration in words, never rounded up."""
    unit = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 1
    return duration.describe(seconds - seconds % unit)


def too_little(resource: str) -> str:
    if resource in _SIZES:
        return f"too little {_SIZES[resource].removeprefix('of ')}"
    return f"too few {noun('mig' if resource.startswith('mig-') else resource)}s"


def verb(resource: str, amount: int) -> str:
    return "is" if amount == 1 or resource in _SIZES else "are"


def series(items: Sequence[str], last: str = " and ") -> str:
    return last.join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def node_names(cluster: Cluster, ranks: int) -> str:
    """Return a hostlist if that is short, else the first node and a count."""
    names = [cluster.nodes[rank].name for rank in ascending(ranks)]
    folded = hostlist.encode(names)
    if len(names) == 1 or len(folded) <= _MOST_NAME_CHARACTERS:
        return folded
    return f"{names[0]} and {len(names) - 1:,} more"
