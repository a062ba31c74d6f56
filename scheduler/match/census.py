"""What is free on every node, in columns, so that a reason need not look at nodes one by one.

Only readers take a census, and starting a job does nothing for it. Each is made from an earlier
one, a column at a time as it is needed, by reading again only the nodes that have changed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import compress, count
from operator import is_not
from typing import NamedTuple
from weakref import WeakKeyDictionary

from skerry.jobspec.model import GpuFilter
from skerry.scheduler.match.column import ZERO, Column
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import ClusterIndex, Index, Measure
from skerry.scheduler.match.request import GPU, GPU_OR_SLICE, MIG, Amounts, MatchOptions
from skerry.scheduler.match.topology import eligible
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
        self._cluster_index = cluster_index
        self._of: WeakKeyDictionary[Index, Census] = WeakKeyDictionary()
        self._latest: Census | None = None  # A new index is likely a copy of that one.
        self.eligible = lru_cache(_FILTERS)(self._eligible)

    def of(self, index: Index) -> "Census":
        census = self._of.get(index, self._latest)
        if census is None or census.free != index.free:
            census = Census(index.free.copy(), census, self)
        self._of[index] = census
        if index is not self._cluster_index.unused:
            self._latest = census
        return census

    @cached_property
    def unified(self) -> int:
        """The nodes that have a GPU with unified memory."""
        return sum(ranks for topo, ranks in self._cluster_index.ranks_of.items() if topo.unified)

    def _eligible(self, wanted: GpuFilter | None, mps: bool) -> _Eligible:
        shapes = self._cluster_index.ranks_of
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
    """What all nodes offer to one request: a `Supply` of each whole node, in columns."""

    def __init__(self, census: Census, options: MatchOptions) -> None:
        self.census, self._options = census, options

    def of(self, key: tuple[str, int]) -> Column:
        kind, size = key
        census = self.census
        if kind == "core":
            return census.column(_cores)
        if kind == "memory":
            return census.column(_memory)
        if kind == "gpu":
            return _count(census.column(_gpus), self._eligible.gpus)
        if kind == "gpu-memory":
            shares = (room // size for room in self._rooms)
            return sum(map(self._within_clients, count(), shares), ZERO)
        if kind == GPU_OR_SLICE:
            return self.of(GPU) + self.of(MIG)
        if kind == "mig" or kind.startswith("mig-"):
            return _count(census.column(_slices), self._eligible.slices.get(kind, ZERO))
        return census.column(_pool, kind)

    def shares_by_memory(self, size: int) -> Column:
        """Return how many shares would fit, if MPS took any number of clients."""
        shares = sum((room // size for room in self._rooms), ZERO)
        if unified := self._eligible.unified & self.census.censuses.unified:
            return shares.replaced(unified, shares.lesser(self.census.column(_memory) // size))
        return shares

    def largest_room(self) -> Column:
        return reduce(Column.greater, self._rooms, ZERO)

    def copies(self, amounts: Amounts) -> Column:
        return reduce(Column.lesser, (self.of(key) // each for key, each in amounts.items()))

    @cached_property
    def _eligible(self) -> _Eligible:
        return self.census.censuses.eligible(self._options.gpu, self._options.mps)

    @cached_property
    def _rooms(self) -> Sequence[Column]:
        """The bytes that shares can have on each GPU."""
        whole, shared = self.census.column(_gpus), self.census.column(_rooms).digits
        rooms = []
        for gpu, usable in enumerate(self._eligible.shareable.digits):
            room = Column(shared[gpu * _ROOM_DIGITS : (gpu + 1) * _ROOM_DIGITS])
            room = room.replaced(whole.digit(gpu), self._eligible.memory[gpu])
            rooms.append(ZERO.replaced(usable, room))
        return rooms

    def _within_clients(self, gpu: int, shares: Column) -> Column:
        if not (served := self._eligible.through_mps.digit(gpu)):
            return shares
        return shares.replaced(served, shares.lesser(self.census.column(_pool, clients_of(gpu))))


def _count(free: Column, usable: Column) -> Column:
    """Return how many devices are both free and usable, from columns of masks."""
    devices = zip(free.digits, usable.digits, strict=False)
    return sum((Column([one & other]) for one, other in devices), ZERO)


def _flags(avail: FreeResources, _: str) -> int:
    is_degraded = bool(avail.out_cores or avail.out_gpus or avail.out_memory)
    return avail.idle << _IDLE | avail.exclusive << _EXCLUSIVE | is_degraded << _DEGRADED


def _cores(avail: FreeResources, _: str) -> int:
    return (avail.cores & ~avail.out_cores).bit_count()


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
