"""The match policies: the order in which nodes are tried, and how a node's insides are chosen."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from skerry.scheduler.match.bits import ascending, descending
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.selection import ById, Nearest, Picks

# The ranks that are in these buckets and, unless it is None, in this set of nodes.
Order = Callable[[Index, int, int | None], Iterator[int]]


def fullest_first(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    for bucket in ascending(buckets & index.filled):
        nodes = index.nodes[bucket]
        yield from ascending(nodes if among is None else nodes & among)


def fewest_nodes(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    """As `fullest_first`, but with the most free cores first among nodes otherwise alike."""
    buckets &= index.filled
    width = index.grid.row
    while buckets:
        start = next(ascending(buckets)) // width * width
        row = buckets & ((1 << width) - 1) << start
        buckets ^= row
        for bucket in descending(row):
            nodes = index.nodes[bucket]
            yield from ascending(nodes if among is None else nodes & among)


def freest_buckets(index: Index, buckets: int, *, gpus_first: bool) -> list[int]:
    def freedom(bucket: int) -> tuple[int, int, int]:
        counts = index.grid.counts[bucket]
        return counts.gpus if gpus_first else 0, counts.idle, counts.cores

    return sorted(ascending(buckets & index.filled), key=freedom, reverse=True)


def _freest_first(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    for bucket in freest_buckets(index, buckets, gpus_first=False):
        nodes = index.nodes[bucket]
        yield from descending(nodes if among is None else nodes & among)


def _lowest_first(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    return ascending(index.nodes_in(buckets) & (-1 if among is None else among))


def _highest_first(index: Index, buckets: int, among: int | None) -> Iterator[int]:
    return descending(index.nodes_in(buckets) & (-1 if among is None else among))


class Policy(NamedTuple):
    order: Order
    picks: Picks
    high: bool = False
    packs: bool = False
    spreads: bool = False  # slots that name no node go by their cores' ids, whatever the node
    whole_nodes: bool = False


_LOW, _HIGH = ById(high=False), ById(high=True)
BY_NAME = {
    "pack": Policy(fullest_first, Nearest(), packs=True),
    "first": Policy(_freest_first, _HIGH, high=True),
    "low": Policy(_lowest_first, _LOW, spreads=True),
    "high": Policy(_highest_first, _HIGH, high=True, spreads=True),
    "lonode": Policy(_lowest_first, _LOW),
    "hinode": Policy(_highest_first, _HIGH, high=True),
    "lonodex": Policy(_lowest_first, _LOW, whole_nodes=True),
    "hinodex": Policy(_highest_first, _HIGH, high=True, whole_nodes=True),
    "firstnodex": Policy(_freest_first, _HIGH, high=True, whole_nodes=True),
}
