"""What is free on every node, in columns, so that a reason need not look at nodes one by one.

Only readers take a census, and starting a job does nothing for it. Each is made from an earlier
one, a column at a time as it is needed, by reading again only the nodes that have changed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import compress, count
from operator import and_, is_not
from typing import NamedTuple
from weakref import WeakKeyDictionary

from skerry.jobspec.model import GpuFilter
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.column import ZERO, Column
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import ClusterIndex, Index, Measure
from skerry.scheduler.match.request import GPU, GPU_OR_SLICE, MIG, Amounts, MatchOptions
from skerry.scheduler.match.topology import Domain, NodeTopology, eligible
from skerry.scheduler.model.allocation import clients_of

_IDLE, _EXCLUSIVE, _DEGRADED = range(3)  # the digits of `_flags`
_ROOM_DIGITS = 64  # for each GPU in `_rooms`
_REREAD_ALL = 8  # Once one node in so many has changed, reading them all is as quick.
_FILTERS = 256


class _Eligible(NamedTuple):
    """An `Eligible` for each node. In the columns of masks, a digit is a GPU or a slice."""

    gpus: Column
    shareable: Column
    through_mps: Column
    slices: dict[str, Column]  # by profile, and all of them as "mig"
    memory: list[Column]  # of each GPU
    unified: int  # the nodes on which every eligible GPU uses the node's memory


class Censuses:
    """The latest census of each index of one cluster."""

    def __init__(self, cluster_index: ClusterIndex) -> None:
        self.shapes, self._unused = cluster_index.ranks_of, cluster_index.unused
        self._of: WeakKeyDictionary[Index, Census] = WeakKeyDictionary()
        self._latest: Census | None = None  # A new index is likely a copy of that one.
        self._newest: Census | None = None  # of the last new index: the next may be its equal
        self.eligible = lru_cache(_FILTERS)(self._eligible)

    def of(self, index: Index) -> "Census":
        known, newest = self._of.get(index), self._newest
        census = known or (newest if newest and newest.free == index.free else self._latest)
        if census is None or census.free != index.free:
            census = Census(index.free.copy(), census, self)
        self._of[index] = census
        if known is None:
            self._newest = census
        if index is not self._unused:
            self._latest = census
        return census

    @cached_property
    def unified(self) -> int:
        """The nodes that have a GPU with unified memory."""
        return sum(ranks for topo, ranks in self.shapes.items() if topo.unified)

    def _eligible(self, wanted: GpuFilter | None, mps: bool) -> _Eligible:
        shapes = self.shapes
        found = [eligible(topo, wanted, mps) for topo in shapes]

        def column(numbers: Iterable[int]) -> Column:
            alike: dict[int, int] = defaultdict(int)
            for number, ranks in zip(numbers, shapes.values(), strict=True):
                alike[number] |= ranks
            return ZERO.flipped(alike)

        profiles = {profile for each in found for profile in each.profiles}
        slices = {name: column(each.profiles.get(name, 0) for each in found) for name in profiles}
        shareable = column(each.shareable for each in found)
        return _Eligible(
            column(each.gpus for each in found),
            shareable,
            column(each.through_mps for each in found),
            slices | {"mig": column(each.slices for each in found)},
            [
                column((topo.gpu[gpu].memory or 0) if gpu in topo.gpu else 0 for topo in shapes)
                for gpu in range(len(shareable.digits))
            ],
            column(
                not each.gpus & ~topo.unified for topo, each in zip(shapes, found, strict=True)
            ).digit(0),
        )


class Census:
    """The free resources of all nodes at one moment, whether they are available or not."""

    def __init__(
        self, free: list[FreeResources], earlier: "Census | None", censuses: Censuses
    ) -> None:
        self.free, self.censuses = free, censuses
        # Each with the free resources that it describes, which may still be earlier ones.
        self._columns: dict[Measure, tuple[list[FreeResources], Column]] = {}
        if earlier:
            self._columns = earlier._columns.copy()
        self._rooms: tuple[_Eligible, list[Column], Column] | None = None  # the last asked for

    @property
    def idle(self) -> int:
        return self.column(_flags).digit(_IDLE)

    @property
    def exclusive(self) -> int:
        return self.column(_flags).digit(_EXCLUSIVE)

    @property
    def degraded(self) -> int:
        """The nodes of which some part is withdrawn."""
        return self.column(_flags).digit(_DEGRADED)

    @property
    def unheld_cores(self) -> Column:
        """How many cores no job holds, withdrawn or not."""
        return self.column(_unheld_cores)

    def idle_in(self, domain: Domain, topo: NodeTopology) -> int:
        """Return those of the nodes of that shape, not degraded, that have all of a domain free."""
        nodes = self.column(_memory).at_least(domain.memory, self.censuses.shapes[topo])
        masks = domain.cores, domain.gpus & topo.gpus, domain.slices
        for read, mask in zip((_core_ids, _gpus, _slices), masks, strict=True):
            nodes = reduce(and_, map(self.column(read).digit, ascending(mask)), nodes)
        return nodes

    def kinds(
        self, nodes: int, kind_of: Callable[[FreeResources], FreeResources]
    ) -> Iterable[tuple[FreeResources, int]]:
        """Return each kind that is among the nodes, with those that are of it."""
        kinds: dict[FreeResources, int] = defaultdict(int)
        if unused := nodes and nodes & self.idle & ~self.degraded:
            for topo, ranks in self.censuses.shapes.items():
                if ranks & unused:
                    kinds[kind_of(FreeResources.unused(topo))] |= ranks & unused
        for rank in ascending(nodes ^ unused):
            kinds[kind_of(self.free[rank])] |= 1 << rank
        return kinds.items()

    def rooms(self, usable: _Eligible) -> tuple[list[Column], Column]:
        """Return the bytes that shares can have on each GPU, and the most on any one."""
        if self._rooms is None or self._rooms[0] is not usable:
            whole, shared, rooms = self.column(_gpus), self.column(_rooms).digits, []
            for gpu, nodes in enumerate(usable.shareable.digits):
                room = Column(shared[gpu * _ROOM_DIGITS : (gpu + 1) * _ROOM_DIGITS])
                rooms.append(room.replaced(whole.digit(gpu), usable.memory[gpu]).only(nodes))
            self._rooms = usable, rooms, reduce(Column.greater, rooms, ZERO)
        return self._rooms[1:]

    def column(self, read: Callable[[FreeResources, str], int], argument: str = "") -> Column:
        free = self.free
        before, column = self._columns.get((read, argument), ([], ZERO))
        if before is free:
            return column
        changed = list(compress(count(), map(is_not, before, free)))
        if not before or len(changed) * _REREAD_ALL > len(free):
            column = Column.of([read(avail, argument) for avail in free])
        else:
            flips: dict[int, int] = defaultdict(int)
            for rank in changed:
                flips[read(before[rank], argument) ^ read(free[rank], argument)] |= 1 << rank
            column = column.flipped(flips)
        self._columns[read, argument] = free, column
        return column


class Stock:
    """What all nodes offer to one request: a `Supply` of each, in columns."""

    def __init__(self, census: Census, options: MatchOptions, domain: Domain | None = None) -> None:
        self.census, self._options, self._domain = census, options, domain

    def within(self, domain: Domain) -> "Stock":
        """Return what one domain offers. It holds only for the nodes of that domain's shape."""
        return Stock(self.census, self._options, domain)

    def of(self, key: tuple[str, int]) -> Column:
        (kind, size), census, domain = key, self.census, self._domain
        if kind == "core":
            if domain is None:
                return census.column(_cores)
            return Column.counting(map(census.column(_core_ids).digit, ascending(domain.cores)))
        if kind == "memory":
            memory = census.column(_memory)
            if domain is None:
                return memory
            return memory.lesser(ZERO.flipped({domain.memory: (1 << len(census.free)) - 1}))
        if kind == "gpu":
            return _count(census.column(_gpus), self._eligible.gpus, domain.gpus if domain else -1)
        if kind == "gpu-memory":
            shares = (room // size for room in self._rooms)
            return sum(map(self._within_clients, count(), shares), ZERO)
        if kind == GPU_OR_SLICE:
            return self.of(GPU) + self.of(MIG)
        if kind == "mig" or kind.startswith("mig-"):
            usable = self._eligible.slices.get(kind, ZERO)
            return _count(census.column(_slices), usable, domain.slices if domain else -1)
        return census.column(_pool, kind)

    def shares_by_memory(self, size: int) -> Column:
        """Return how many shares would fit, if MPS took any number of clients."""
        shares = sum((room // size for room in self._rooms), ZERO)
        if unified := self._eligible.unified & self.census.censuses.unified:
            return shares.replaced(unified, shares.lesser(self.census.column(_memory) // size))
        return shares

    def largest_room(self) -> Column:
        if self._domain is None:
            return self.census.rooms(self._eligible)[1]
        return reduce(Column.greater, self._rooms, ZERO)

    def gpus_with(self, size: int, nodes: int) -> tuple[Column, Column]:
        """Return how many GPUs have room for so many bytes, and how many of those are unused."""
        having = [room.at_least(size, nodes) for room in self._rooms]
        unused = map(self.census.column(_gpus).digit, count())
        return Column.counting(having), Column.counting(map(and_, having, unused))

    def with_clients(self, clients: int, nodes: int) -> int:
        """Return those of the nodes on which MPS takes so many more clients on every GPU."""
        for gpu, served in enumerate(self._eligible.through_mps.digits):
            nodes &= ~served | self.census.column(_pool, clients_of(gpu)).at_least(clients, nodes)
        return nodes

    def copies(self, amounts: Amounts) -> Column:
        return reduce(Column.lesser, (self.of(key) // each for key, each in amounts.items()))

    @property
    def _eligible(self) -> _Eligible:
        return self.census.censuses.eligible(self._options.gpu, self._options.mps)

    @property
    def _rooms(self) -> Sequence[Column]:
        inside = self._domain.gpus if self._domain else -1
        rooms, _ = self.census.rooms(self._eligible)
        return [room if inside >> gpu & 1 else ZERO for gpu, room in enumerate(rooms)]

    def _within_clients(self, gpu: int, shares: Column) -> Column:
        if not (served := self._eligible.through_mps.digit(gpu)):
            return shares
        return shares.replaced(served, shares.lesser(self.census.column(_pool, clients_of(gpu))))


def _count(free: Column, usable: Column, among: int) -> Column:
    """Return how many of some devices are both free and usable, from columns of masks."""
    devices = ascending(among & (1 << len(usable.digits)) - 1)
    return Column.counting(free.digit(each) & usable.digits[each] for each in devices)


def _flags(avail: FreeResources, _: str) -> int:
    is_degraded = bool(avail.out_cores or avail.out_gpus or avail.out_memory)
    return avail.idle << _IDLE | avail.exclusive << _EXCLUSIVE | is_degraded << _DEGRADED


def _cores(avail: FreeResources, _: str) -> int:
    return (avail.cores & ~avail.out_cores).bit_count()


def _core_ids(avail: FreeResources, _: str) -> int:
    return avail.cores & ~avail.out_cores


def _unheld_cores(avail: FreeResources, _: str) -> int:
    return avail.cores.bit_count()


def _memory(avail: FreeResources, _: str) -> int:
    return max(avail.memory, 0)


def _pool(avail: FreeResources, name: str) -> int:
    return max(avail.pool(name), 0)


def _gpus(avail: FreeResources, _: str) -> int:
    return avail.gpus & ~avail.out_gpus


def _slices(avail: FreeResources, _: str) -> int:
    return avail.offered()[2]


def _rooms(avail: FreeResources, _: str) -> int:
    """Return the bytes left on the GPUs that have a share, side by side."""
    if not avail.shared:
        return 0
    return sum(room << gpu * _ROOM_DIGITS for gpu, room in avail.room_in_shared().items())
