"""What will be free on one node, as its jobs end and its reservations come and go.

Most requests take any cores and GPUs, so counts tell whether they fit. Their ids are chosen only
when someone needs them, in order of start. That always succeeds, and takes no more of what is free
now than the counts say. Any other request is placed on the exact ids that earlier ones leave.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from copy import copy
from functools import cached_property
from math import inf
from operator import ge, itemgetter
from typing import NamedTuple

from skerry.scheduler.match.bits import highest, lowest
from skerry.scheduler.match.chunk import Chunk
from skerry.scheduler.match.free import FreeResources
from skerry.scheduler.match.index import Index
from skerry.scheduler.match.open_ended import first_of, least_missed, swapped
from skerry.scheduler.match.placement import Placement
from skerry.scheduler.match.policy import floors
from skerry.scheduler.match.request import MEMORY, SIZED
from skerry.scheduler.match.topology import NodeTopology, eligible
from skerry.scheduler.model.allocation import Grant

NOW = -inf  # as a start: before any job has ended, even one that has overrun
Held = tuple[float, int, Grant]  # until when, and by which job
Lack = tuple[int, int, int]  # GPUs, memory and cores
# From a time on: the cores, whole GPUs and bytes that are free, and how vacant the node is.
_Counts = tuple[float, int, int, int, int]
_TAKEN_WHOLE, _SHARED, _IDLE = -1, 0, 1
_NO_GRANT = Grant(0, 0)
_since, _least = itemgetter(0), itemgetter(1)
_new = tuple.__new__


class Portion:
    """One unit of a chunk as counts, and the kinds of node on which they alone tell if it fits."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, unit = chunk, chunk.unit
        self.cores, self.gpus = unit.cores, unit.gpus
        self.memory = unit.vertex.total.get(MEMORY, 0)
        self.vacancy = _IDLE if unit.exclusive else _SHARED if unit.vertex.total else _TAKEN_WHOLE
        self.hosts, self.is_one_per_node = chunk.hosts, chunk.one_per_node
        self._buckets = chunk.buckets
        self._floors = dict(sorted([] if unit.exclusive else floors(unit.vertex.total), key=_least))
        shapes = chunk.context.cluster_index.ranks_of.items()
        hosts = [topo for topo, ranks in shapes if ranks & chunk.hosts]
        self.counted_on = frozenset(filter(self._is_counted_on, hosts))
        self.is_counted_everywhere = len(self.counted_on) == len(hosts)

    @staticmethod
    def weakest(portions: Sequence["Portion"], hosts: int, *, is_any: bool) -> "Portion":
        """Return counts that a node must have to be of use to any of them; if `is_any`, none."""
        weakest = copy(portions[0])
        weakest.hosts, weakest._floors = hosts, {}
        weakest.cores = 0 if is_any else min(portion.cores for portion in portions)
        weakest.gpus = 0 if is_any else min(portion.gpus for portion in portions)
        weakest.memory = 0 if is_any else min(portion.memory for portion in portions)
        weakest.vacancy = _TAKEN_WHOLE if is_any else min(portion.vacancy for portion in portions)
        grid = weakest.chunk.context.grid
        weakest._buckets = grid.at_least(weakest.cores, weakest.gpus, idle=weakest.vacancy == _IDLE)
        return weakest

    def passing(self, index: Index, nodes: int) -> int:
        """Return those of the nodes that the index does not rule out."""
        nodes &= index.nodes_in(self._buckets) if nodes else 0
        for measure, least in self._floors.items():
            nodes = nodes and index.gauge(measure).at_least(least, nodes)
        return nodes

    def covers(self, other: "Portion") -> bool:
        """Return whether this asks for no less than the other, of counts, gauges and hosts."""
        if self.cores < other.cores or self.memory < other.memory or self.gpus < other.gpus:
            return False
        if self.vacancy < other.vacancy or self.hosts | other.hosts != other.hosts:
            return False
        return all(self._floors.get(gauge, 0) >= least for gauge, least in other._floors.items())

    def implies(self, other: "Portion") -> bool:
        """Return whether the other, which this covers, surely fits wherever this does."""
        # On a degraded node, counts do not tell whether a whole one fits.
        if other is self or (other.is_counted_everywhere and other.vacancy != _IDLE):
            return True
        (form, sizes), (its_form, its_sizes) = self._parts, other._parts
        return form == its_form and all(map(ge, sizes, its_sizes))

    @cached_property
    def _parts(self) -> tuple[Hashable, list[int]]:
        """The unit but for its amounts of memory and GPU memory, and those."""
        unit = self.chunk.unit
        needs = [need for top in unit.needs for need in top.walk()]
        form = [
            need.type if need.type in SIZED else (*need[:2], len(need.children), *need[3:])
            for need in needs
        ]
        sizes = [need.amount for need in needs if need.type in SIZED]
        return (unit.exclusive, unit.options, *form), sizes

    def is_counted(self, avail: FreeResources) -> bool:
        if self.vacancy == _IDLE and (avail.out_cores or avail.out_gpus or avail.out_memory):
            return False
        return avail.topo in self.counted_on

    def units_in(self, cores: int, gpus: int, memory: int, vacancy: int) -> int:
        """Return how many units the counts allow."""
        if cores < self.cores or gpus < self.gpus or vacancy < self.vacancy:
            return 0
        if self.memory and memory < self.memory:
            return 0
        if self.is_one_per_node:
            return 1
        units = cores // self.cores if self.cores else 1
        units = min(units, gpus // self.gpus) if self.gpus else units
        return min(units, memory // self.memory) if self.memory else units

    def place(self, units: int, avail: FreeResources) -> Grant | None:
        placement = self.chunk.context.place(self.chunk.request(units), avail)
        return _new(Grant, (0, *placement)) if isinstance(placement, Placement) else None

    def _is_counted_on(self, topo: NodeTopology) -> bool:
        unit = self.chunk.unit
        if unit.exclusive:
            return self.is_one_per_node and bool(self.place(1, FreeResources.unused(topo)))
        if unit.plain and (wanted := unit.options.gpu):
            return not topo.unified and eligible(topo, wanted, unit.options.mps).gpus == topo.gpus
        return bool(unit.plain)


class Booking(NamedTuple):
    """A reservation's part on one node: so many units of a portion, or else exactly a grant."""

    turn: int  # of the reservation
    since: float  # NOW; or math.inf for a claim, which hinders only what never ends
    end: float
    portion: Portion | None = None
    units: int = 0
    grant: Grant = _NO_GRANT

    def amounts(self) -> tuple[int, int, int, bool]:
        """Return the least cores, whole GPUs and bytes that it takes, and whether it takes all."""
        if portion := self.portion:
            units = self.units
            is_whole = portion.vacancy == _IDLE
            return portion.cores * units, portion.gpus * units, portion.memory * units, is_whole
        grant = self.grant
        return grant.cores.bit_count(), grant.gpus.bit_count(), grant.node_memory, grant.exclusive


class _Steps:
    """Exactly what is free on a node, from each of some times on."""

    def __init__(self, times: list[float], avails: list[FreeResources]) -> None:
        self.times, self.avails = times, avails
        self.claims: tuple[Grant, ...] = ()

    def copy(self) -> "_Steps":
        twin = _Steps(self.times.copy(), self.avails.copy())
        twin.claims = self.claims
        return twin

    def take(self, booking: Booking, grant: Grant) -> None:
        if booking.since == inf:
            self.claims += (grant,)
            return
        avails = self.avails
        for step in range(self._split(booking.since), self._split(booking.end)):
            avails[step] = avails[step].allocate(grant)

    def throughout(self, since: float, end: float) -> FreeResources:
        """Return what stays free from one time until just before the other."""
        first = bisect_right(self.times, since) - 1
        avail = self.avails[first]
        for later in self.avails[first + 1 : bisect_left(self.times, end)]:
            avail = avail.intersect(later)
        for grant in self.claims if end == inf else ():
            avail = avail.allocate(grant)
        return avail

    def _split(self, time: float) -> int:
        step = bisect_left(self.times, time)
        if time != inf and (step == len(self.times) or self.times[step] != time):
            self.times.insert(step, time)
            self.avails.insert(step, self.avails[step - 1])
        return step


class NodeTimeline:
    """One node's running jobs and bookings, and the counts that are free from each change on.

    It never changes, so equal nodes share one. The ranks in its grants mean nothing.
    """

    __slots__ = (
        *("_counted", "_has_claim", "_laid", "_running", "avail"),
        *("bookings", "counts", "held", "is_counted"),
    )

    def __init__(self, avail: FreeResources, held: Sequence[Held]) -> None:
        """Make it of what is free now, and of the running jobs in order of their ends."""
        self.avail, self.held = avail, held
        self.bookings: tuple[Booking, ...] = ()  # in turn
        self.is_counted = True  # No booking with a start needs particular ids.
        self._counted = 0  # how many bookings came before the first that does
        self._has_claim = False
        self._running: _Steps | None = None
        self._laid: tuple[_Steps, dict[int, Grant]] | None = None
        self.counts = self._count_running()

    def booked(self, booking: Booking) -> "NodeTimeline":
        """Return the node with one more booking, which must fit."""
        twin = NodeTimeline.__new__(NodeTimeline)
        twin.avail, twin.held, twin._running = self.avail, self.held, self._running
        twin.bookings, twin._laid = (*self.bookings, booking), None
        is_claim = booking.since == inf
        twin._has_claim = self._has_claim or is_claim
        twin.is_counted = self.is_counted if is_claim else self.counts_tell(*booking[2:4])
        twin._counted = self._counted + twin.is_counted
        twin.counts = self.counts if is_claim else _less(self.counts, booking)
        if self._laid and (is_claim or not twin.is_counted):  # The earlier ones keep their ids.
            twin._laid = self._laid[0].copy(), self._laid[1].copy()
            twin._lay(booking, *twin._laid)
        return twin

    def rebooked(self, earlier: "NodeTimeline") -> "NodeTimeline":
        """Return the node with the bookings that it had before a job started beside them."""
        node = self
        for booking in earlier.bookings:
            node = node.booked(earlier.booking_of(booking.turn))
        return node

    @property
    def is_particular(self) -> bool:
        """Whether it matters which ids the bookings have."""
        return self._has_claim or not self.is_counted

    @property
    def grants(self) -> dict[int, Grant]:
        """The ids and amounts of each booking, by its turn. Slots may be missing."""
        return self._layout()[1]

    @property
    def exact(self) -> _Steps:
        return self._layout()[0] if self.bookings else self.running

    @property
    def running(self) -> _Steps:
        """What the running jobs alone leave."""
        if self._running is None:
            times, avails = [NOW], [self.avail]
            for end, _, grant in self.held:
                if end == times[-1]:
                    avails[-1] = avails[-1].release(grant)
                elif end != inf:
                    times.append(end)
                    avails.append(avails[-1].release(grant))
            self._running = _Steps(times, avails)
        return self._running

    def counts_tell(self, end: float, portion: Portion | None) -> bool:
        """Return whether counts alone tell if the portion fits until then."""
        if portion is None or not self.is_counted or (self._has_claim and end == inf):
            return False
        return portion.is_counted(self.avail)

    def changes_at(self, time: float, soon: float) -> bool:
        """Return whether something ends or starts then. What has overrun ends `soon`."""
        step = bisect_right(self.counts, time, key=_since) - 1
        return step > 0 and time in (soon, self.counts[step][0])

    def opening(
        self, portion: Portion, since: float, now: float, soon: float, duration: float
    ) -> tuple[float, float] | None:
        """Return the first start from `since` on at which counts allow a unit, and until when."""
        cores, gpus, memory, vacancy = portion.cores, portion.gpus, portion.memory, portion.vacancy
        memory_or_any, counts, start, end = memory or -inf, self.counts, NOW, NOW
        if since != NOW:
            counts = counts[bisect_right(counts, since, key=_since) - 1 :]
        for time, has_cores, has_gpus, has_memory, has_vacancy in counts:
            if (
                has_cores < cores
                or has_gpus < gpus
                or has_memory < memory_or_any
                or has_vacancy < vacancy
            ):
                if time >= end != NOW:
                    return start, time
                end = NOW
            elif end == NOW:
                start = since if time <= since else time if time > soon else soon
                end = (start if start > now else now) + duration
        return None if end == NOW else (start, inf)

    def capacity(self, portion: Portion, since: float, end: float, limit: int) -> int:
        """Return how many units, up to the limit, fit from one time until the other."""
        first = bisect_right(self.counts, since, key=_since) - 1
        window = self.counts[first : max(bisect_left(self.counts, end, key=_since), first + 1)]
        if self.counts_tell(end, portion):
            return min(limit, *[portion.units_in(*counts[1:]) for counts in window])
        return portion.chunk.most(self.exact.throughout(since, end), limit)[0]

    def change_after(self, time: float, *, inclusive: bool = False) -> float:
        """Return when the counts next change; math.inf if never."""
        step = (bisect_left if inclusive else bisect_right)(self.counts, time, key=_since)
        return self.counts[step][0] if step < len(self.counts) else inf

    def lacks(self, portion: Portion, limit: int) -> list[tuple[Lack, int]]:
        """Return how many units could be claimed, by what jobs without a limit hold of them.

        Each entry has the units of those before it too.
        """
        _, cores, gpus, memory, vacancy = self.counts[-1]
        _, all_cores, all_gpus, all_memory, all_vacancy = _count(NOW, self.avail.emptied())
        for booking in self.bookings:
            if booking.end == inf:
                less_cores, less_gpus, less_memory, is_whole = booking.amounts()
                all_cores, all_gpus = all_cores - less_cores, all_gpus - less_gpus
                all_memory -= less_memory
                all_vacancy = min(all_vacancy, _TAKEN_WHOLE if is_whole else _SHARED)
                if booking.since == inf:
                    cores, gpus, memory = cores - less_cores, gpus - less_gpus, memory - less_memory
        most = min(portion.units_in(all_cores, all_gpus, all_memory, all_vacancy), limit)
        if most and not (self.is_counted and portion.is_counted(self.avail)):
            most = portion.chunk.most(self._ultimate(self.grants), most)[0]
        if not most:
            return []
        cores, gpus, memory = max(cores, 0), max(gpus, 0), max(memory, 0)
        if portion.vacancy:
            return [((all_gpus - gpus, all_memory - memory, all_cores - cores), most)]
        free = min(portion.units_in(cores, gpus, memory, vacancy), most)
        lack = (
            max(portion.gpus * (free + 1) - gpus, 0),
            max(portion.memory * (free + 1) - memory, 0),
            max(portion.cores * (free + 1) - cores, 0),
        )
        whole = portion.gpus, portion.memory, portion.cores
        return [((0, 0, 0), free), (lack, min(free + 1, most)), (whole, most)]

    def needs_ids(self, end: float) -> bool:
        """Return whether counts do not tell what stays free until the end."""
        # A share could join a GPU that is shared now, and that a booking will need whole.
        return not self.is_counted or (self._has_claim and end == inf) or bool(self.avail.shared)

    def left_until(self, end: float) -> FreeResources:
        """Return what stays free from now until just before the end."""
        if self.needs_ids(end):
            return self.exact.throughout(NOW, end)
        avail = self.avail
        _, cores, gpus, memory, vacancy = first = self.counts[0]
        for time, has_cores, has_gpus, has_memory, has_vacancy in self.counts:
            if time >= end:
                break
            cores = has_cores if has_cores < cores else cores
            gpus = has_gpus if has_gpus < gpus else gpus
            memory = has_memory if has_memory < memory else memory
            vacancy = has_vacancy if has_vacancy < vacancy else vacancy
        if vacancy == _TAKEN_WHOLE:
            return avail.allocate(Grant(0, 0, exclusive=True))
        if (NOW, cores, gpus, memory, vacancy) == first == _count(NOW, avail):
            return avail
        free_cores, free_gpus, _ = avail.offered()
        take = highest if self._takes_highest() else lowest
        taken_cores = take(free_cores, free_cores.bit_count() - cores) if cores else free_cores
        taken_gpus = take(free_gpus, free_gpus.bit_count() - gpus) if gpus else free_gpus
        left = avail.topo, avail.cores ^ taken_cores, avail.gpus ^ taken_gpus, avail.slices, memory
        return _new(FreeResources, left + avail[len(left) :])

    def booking_of(self, turn: int) -> Booking:
        """Return a booking with its ids, where they matter: a new choice of them might fail."""
        booking = self._booking(turn)
        if self.is_particular:
            return booking._replace(portion=None, grant=self.grants[turn])
        return booking

    def grant_of(self, turn: int, portion: Portion | None) -> Grant | None:
        """Return all of a booking's grant, with its slots."""
        booking, grant = self._booking(turn), self.grants[turn]
        if portion is None or grant.slots or grant is _NO_GRANT:
            return None if grant is _NO_GRANT else grant
        avail = self.avail.emptied()
        if not grant.exclusive:
            avail = avail._replace(cores=grant.cores, gpus=grant.gpus)
        return portion.place(booking.units, avail)

    def _booking(self, turn: int) -> Booking:
        return self.bookings[bisect_left(self.bookings, turn, key=itemgetter(0))]

    def _count_running(self) -> list[_Counts]:
        avail = self.avail
        counts = [last := _count(NOW, avail)]
        _, cores, gpus, memory, _ = last
        if avail.shared or avail.drawn or avail.exclusive or avail.out_cores or avail.out_gpus:
            return list(map(_count, self.running.times, self.running.avails))
        for end, _, grant in self.held:
            if end == inf:
                return counts
            cores += grant.cores.bit_count()
            gpus += grant.gpus.bit_count()
            memory += grant.memory
            if end == counts[-1][0]:
                counts.pop()
            counts.append((end, cores, gpus, memory, _SHARED))
        counts[-1] = counts[-1][0], cores, gpus, memory, _IDLE
        return counts

    def _takes_highest(self) -> bool:
        portion = next((booking.portion for booking in self.bookings if booking.portion), None)
        return portion is not None and portion.chunk.context.policy.high

    def _layout(self) -> tuple[_Steps, dict[int, Grant]]:
        if self._laid is None:
            self._laid = self.running.copy(), {}
            counted, others = self.bookings[: self._counted], self.bookings[self._counted :]
            dated = sorted((each for each in counted if each.since != inf), key=itemgetter(1))
            for booking in dated:
                self._laid[1][booking.turn] = grant = self._any_ids(booking, self._laid[0])
                self._laid[0].take(booking, grant)
            for booking in (*(each for each in counted if each.since == inf), *others):
                self._lay(booking, *self._laid)
        return self._laid

    def _lay(self, booking: Booking, steps: _Steps, grants: dict[int, Grant]) -> None:
        if booking.portion is None:
            grant = booking.grant
        elif booking.since == inf:
            grant = self._claimed(booking, steps, grants)
        else:
            grant = self._placed(booking.portion, booking.units, steps.throughout(*booking[1:3]))
        grants[booking.turn] = grant
        steps.take(booking, grant)

    def _any_ids(self, booking: Booking, steps: _Steps) -> Grant:
        """Choose what is busy now or reserved before, and only then what has stayed free."""
        cores, gpus, memory, is_whole = booking.amounts()
        if is_whole:
            return Grant(0, 0, exclusive=True)
        step = bisect_right(steps.times, booking.since) - 1
        free_cores, free_gpus, _ = steps.avails[step].offered()
        kept_cores, kept_gpus = free_cores, free_gpus
        for earlier in steps.avails[: step + 1]:
            kept_cores &= earlier.cores
            kept_gpus &= earlier.gpus
        take = highest if self._takes_highest() else lowest
        own_cores = take(free_cores ^ kept_cores, cores)
        own_cores |= take(kept_cores, cores - own_cores.bit_count())
        own_gpus = take(free_gpus ^ kept_gpus, gpus)
        own_gpus |= take(kept_gpus, gpus - own_gpus.bit_count())
        return Grant(0, own_cores, own_gpus, 0, (), memory)

    def _placed(self, portion: Portion, units: int, avail: FreeResources) -> Grant:
        """Place the units, on what is busy now if they can go there."""
        grant = portion.place(units, avail)
        if grant is None or grant.exclusive:
            return grant or _NO_GRANT
        cores, gpus, _ = avail.offered()
        cores = swapped(grant.cores, cores, ~self.avail.cores)
        gpus = avail.gpus if grant.gpu_shares else swapped(grant.gpus, gpus, ~self.avail.gpus)
        if cores == grant.cores and (grant.gpu_shares or gpus == grant.gpus):
            return grant
        return portion.place(units, avail._replace(cores=cores, gpus=gpus)) or grant

    def _claimed(self, booking: Booking, steps: _Steps, grants: dict[int, Grant]) -> Grant:
        count, gpu_count, memory, is_whole = booking.amounts()
        if is_whole:
            return Grant(0, 0, exclusive=True)
        cores, gpus, _ = self._ultimate(grants).offered()
        wanted = Grant(0, (1 << count) - 1, first_of(gpu_count, gpus), 0, (), memory)
        lasting = [grant for end, _, grant in self.held if end == inf]
        final = steps.throughout(inf, inf)
        cores, gpus = least_missed(wanted, cores, gpus, final, self.avail, lasting)
        return Grant(0, cores, gpus, 0, (), memory)

    def _ultimate(self, grants: dict[int, Grant]) -> FreeResources:
        """Return what the bookings that are laid leave for good, once every job has ended."""
        avail = self.avail.emptied()
        for booking in self.bookings:
            if booking.end == inf and booking.turn in grants:
                avail = avail.allocate(grants[booking.turn])
        return avail


def _count(since: float, avail: FreeResources) -> _Counts:
    topo, cores, gpus, _, memory, _, _, exclusive, out_cores, out_gpus, _ = avail
    vacancy = (
        _TAKEN_WHOLE if exclusive else _IDLE if cores == topo.cores and avail.idle else _SHARED
    )
    return since, (cores & ~out_cores).bit_count(), (gpus & ~out_gpus).bit_count(), memory, vacancy


def _less(before: list[_Counts], booking: Booking) -> list[_Counts]:
    counts = before.copy()
    first = bisect_left(counts, booking.since, key=_since)
    last = bisect_left(counts, booking.end, key=_since)
    for step, time in (last, booking.end), (first, booking.since):
        if time != inf and (step == len(before) or before[step][0] != time):
            _, cores, gpus, memory, vacancy = before[step - 1]
            counts.insert(step, (time, cores, gpus, memory, vacancy))
            last += time == booking.since
    less_cores, less_gpus, less_memory, is_whole = booking.amounts()
    for step in range(first, last):
        time, cores, gpus, memory, _ = counts[step]
        if is_whole:
            counts[step] = time, 0, 0, 0, _TAKEN_WHOLE
        else:
            counts[step] = time, cores - less_cores, gpus - less_gpus, memory - less_memory, _SHARED
    return counts
