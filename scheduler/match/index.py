"""Finds the nodes worth trying, without looking at the others.

Every node is in one bucket, by (has GPUs, idle, free GPUs, free cores). Buckets are numbered in
that order, which is the order that `pack` wants, and a set of buckets is an integer too. Amounts
would make too many buckets, so each has a `Gauge`, kept only once a request has asked for it.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import NamedTuple

from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.layout import Layout

# A function of a stock that is never negative, and its second argument.
Measure = tuple[Callable[[FreeResources, str], int], str]


class Counts(NamedTuple):
    has_gpus: bool
    idle: bool
    gpus: int
    cores: int


class Grid:
    """The numbering of buckets. A row is the buckets that differ only in free cores."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.row = 1 + max((layout.cores.bit_count() for layout in layouts), default=0)
        rows = 1 + max((layout.gpus.bit_count() for layout in layouts), default=0)
        self.block = self.row * rows
        self.counts = [
            Counts(has_gpus, idle, gpus, cores)
            for has_gpus in (False, True)
            for idle in (False, True)
            for gpus in range(rows)
            for cores in range(self.row)
        ]
        self.unavailable = len(self.counts)  # the bucket of drained nodes, which nobody wants
        self.all = (1 << self.unavailable) - 1
        self.idle = ((1 << self.block) - 1) * (1 << self.block | 1 << 3 * self.block)
        self.with_room = self.at_least(1, 0, idle=False) | self.idle

    def bucket_of(self, stock: FreeResources) -> int:
        layout, cores, gpus, _, _, _, _, _, out_cores, out_gpus, _ = stock
        block = (2 if layout.gpu else 0) + (cores == layout.cores and stock.idle)
        row = (gpus & ~out_gpus).bit_count()
        return block * self.block + row * self.row + (cores & ~out_cores).bit_count()

    def at_least(self, cores: int, gpus: int, *, idle: bool) -> int:
        if cores >= self.row:
            return 0
        row = (1 << self.row) - (1 << cores)
        block = sum(row << start for start in range(gpus * self.row, self.block, self.row))
        return sum(block << number * self.block for number in ((1, 3) if idle else range(4)))


class Gauge:
    """One number for each node, held as a set of nodes for each binary digit."""

    def __init__(self, measure: Measure, stocks: Sequence[FreeResources]) -> None:
        self._measure = measure
        self._digits: list[int] = []
        self.stale: dict[
            int, FreeResources
        ] = {}  # by rank: the stock that the digits still describe
        alike: dict[FreeResources, int] = {}
        for rank, stock in enumerate(stocks):
            alike[stock] = alike.get(stock, 0) | 1 << rank
        for stock, nodes in alike.items():
            self._flip(measure[0](stock, measure[1]), nodes)

    def copy(self) -> "Gauge":
        twin = copy(self)
        twin._digits, twin.stale = self._digits.copy(), self.stale.copy()
        return twin

    def refresh(self, stocks: Sequence[FreeResources]) -> None:
        read, argument = self._measure
        for rank, before in self.stale.items():
            self._flip(read(before, argument) ^ read(stocks[rank], argument), 1 << rank)
        self.stale.clear()

    def at_least(self, number: int, nodes: int) -> int:
        if number.bit_length() > len(self._digits):
            return 0
        enough = nodes  # by the digits seen so far, from the lowest
        for place, digit in enumerate(self._digits):
            if number >> place & 1:
                enough &= digit
            elif enough is not nodes:
                enough |= digit
        return enough & nodes

    def least_first(self, nodes: int) -> Iterator[int]:
        """The nodes in sets of equal number."""
        while nodes:
            least = nodes
            for digit in reversed(self._digits):
                least = (least ^ least & digit) or least
            yield least
            nodes ^= least

    def _flip(self, digits: int, nodes: int) -> None:
        self._digits += [0] * (digits.bit_length() - len(self._digits))
        for place in ascending(digits):
            self._digits[place] ^= nodes


class Index:
    def __init__(self, grid: Grid, stocks: list[FreeResources]) -> None:
        self.grid = grid
        self.stocks = stocks
        self.nodes = [0] * (grid.unavailable + 1)  # by bucket
        self.filled = 0  # the buckets that have a node
        self._buckets = [grid.bucket_of(stock) for stock in stocks]
        self._gauges: dict[Measure, Gauge] = {}
        for rank, bucket in enumerate(self._buckets):
            self.nodes[bucket] |= 1 << rank
            self.filled |= 1 << bucket

    def copy(self) -> "Index":
        twin = copy(self)
        twin.stocks, twin.nodes = self.stocks.copy(), self.nodes.copy()
        twin._buckets = self._buckets.copy()
        twin._gauges = {measure: gauge.copy() for measure, gauge in self._gauges.items()}
        return twin

    def put(self, rank: int, stock: FreeResources) -> None:
        if self._gauges:
            for gauge in self._gauges.values():
                gauge.stale.setdefault(rank, self.stocks[rank])
        self.stocks[rank] = stock
        if self._buckets[rank] != self.grid.unavailable:
            self._move(rank, self.grid.bucket_of(stock))

    def put_all(self, ranks: list[int], stock: FreeResources) -> None:
        """As `put` for each. The nodes must have equal stocks now."""
        stocks, buckets, grid = self.stocks, self._buckets, self.grid
        for gauge in self._gauges.values():
            for rank in ranks:
                gauge.stale.setdefault(rank, stocks[rank])
        before, after = grid.bucket_of(stocks[ranks[0]]), grid.bucket_of(stock)
        moved, base = 0, min(ranks)
        for rank in ranks:
            stocks[rank] = stock
            if buckets[rank] == before:  # not drained
                buckets[rank] = after
                moved |= 1 << rank - base
        if moved:
            self._shift(moved << base, before, after)

    def kind_of(self, rank: int) -> int:
        """Its block of buckets: whether it has GPUs, and whether it is idle."""
        return self._buckets[rank] // self.grid.block

    def set_available(self, rank: int, available: bool) -> None:
        grid = self.grid
        self._move(rank, grid.bucket_of(self.stocks[rank]) if available else grid.unavailable)

    @property
    def unavailable(self) -> int:
        return self.nodes[self.grid.unavailable]

    @property
    def is_full(self) -> bool:
        """Every slot takes a core or a whole node, so then no request fits."""
        return not self.filled & self.grid.with_room

    def gauge(self, measure: Measure) -> Gauge:
        gauge = self._gauges.get(measure)
        if gauge is None:
            gauge = self._gauges[measure] = Gauge(measure, self.stocks)
        gauge.refresh(self.stocks)
        return gauge

    def nodes_in(self, buckets: int) -> int:
        nodes = 0
        for bucket in ascending(buckets & self.filled):
            nodes |= self.nodes[bucket]
        return nodes

    def _move(self, rank: int, bucket: int) -> None:
        before = self._buckets[rank]
        if before != bucket:
            self._buckets[rank] = bucket
            self._shift(1 << rank, before, bucket)

    def _shift(self, moved: int, before: int, bucket: int) -> None:
        nodes = self.nodes
        nodes[before] ^= moved
        if not nodes[before]:
            self.filled ^= 1 << before
        if nodes[bucket]:
            nodes[bucket] |= moved
        else:
            nodes[bucket] = moved
            self.filled |= 1 << bucket
