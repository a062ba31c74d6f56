"""A request, normalised to `Need`s, and what it asks of one node.

Count ranges are resolved on needs: all must be met at their least, and then each grows in turn.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from skerry.jobspec.count import Count
from skerry.jobspec.errors import FormatError
from skerry.jobspec.model import GpuFilter, Request, Resource
from skerry.jobspec.size import unit_bytes
from skerry.scheduler.match.index import ClusterIndex
from skerry.scheduler.match.selection import Selector
from skerry.scheduler.match.topology import DOMAIN_TYPES
from skerry.scheduler.model.cluster import Pool

ONE = Count(1, 1)
_BEYOND_ANY = 1 << 64  # amount or count, so that a range ends even if nothing seems to bound it
WHOLE = "*"  # as a leaf: the enclosing slots get everything in the enclosing node or domain
SIZED = ("memory", "gpu-memory")
GPU_OR_SLICE = "gpu|mig"  # what a lone `gpu` means with mig_as_gpu

# (type, bytes in each share or else 0) -> how many
Amounts = dict[tuple[str, int], int]
CORE, GPU, MIG, MEMORY = ("core", 0), ("gpu", 0), ("mig", 0), ("memory", 0)
DEVICE = GPU_OR_SLICE, 0


class Need(NamedTuple):
    """A vertex of a request, with every default and implication spelt out."""

    type: str
    count: Count = ONE  # type: ignore[assignment]  # hides tuple.count
    children: tuple["Need", ...] = ()
    label: str | None = None  # a slot without one only groups
    exclusive: bool = False
    scale: Fraction | int = 1  # from the count to bytes, or to the pool's unit
    wide: bool = False  # matched across the cluster: a node, or anything that is not in one
    local: bool = False  # a slot whose locality is required

    @property
    def amount(self) -> int:
        return ceil(self.count.min * self.scale)

    def times(self, count: int) -> "Need":
        return Need(self.type, Count(count, count), *self[2:])

    def walk(self) -> Iterator["Need"]:
        yield self
        for child in self.children:
            yield from child.walk()


Needs = tuple[Need, ...]
Path = tuple[int, ...]  # to a need: its position at each level


class UnknownType(Exception):  # noqa: N818  # a verdict on the request, not an error
    """The graph has no resource of type `kind` below a `parent`."""

    def __init__(self, kind: str, parent: str) -> None:
        self.kind = kind
        self.parent = parent


def _is_device(kind: str) -> bool:
    return kind in ("gpu", "gpu-memory", "mig") or kind.startswith("mig-")


class _Place(NamedTuple):
    parent: str = "cluster"  # the nearest hardware above
    in_node: bool = False
    in_slot: bool = False
    exclusive: bool = False


def normalize(request: Request, cluster_index: ClusterIndex) -> Needs:
    """Return a request's needs. What lies in a node, but under no `node`, gets a slot around it."""
    return _Normalizer(cluster_index, request.locality_required).read(request.resources, _Place())


class _Normalizer:
    def __init__(self, cluster_index: ClusterIndex, locality_required: bool) -> None:
        self._region_types = cluster_index.region_types
        self._shared_pools, self._node_pools = cluster_index.shared_pools, cluster_index.node_pools
        self._local = locality_required

    def read(self, resources: tuple[Resource, ...], place: _Place) -> Needs:
        read = self._inside if place.in_node else self._outside
        return tuple(read(resource, place) for resource in resources)

    def _outside(self, resource: Resource, place: _Place) -> Need:
        kind, below = resource.type, _below(resource, place)
        if kind == "node":
            children = self._contents(resource, below._replace(in_node=True))
            return Need(kind, resource.count, children, exclusive=below.exclusive, wide=True)
        if kind in self._region_types:
            children = self.read(resource.children, below)
            inside = (each for child in children for each in child.walk())
            if below.in_slot and not any(each.type == "node" or not each.wide for each in inside):
                children += (self._outside(Resource("node", ONE), below),)
            return Need(kind, resource.count, children, exclusive=below.exclusive, wide=True)
        if kind in self._shared_pools:
            return _leaf(resource, _scale(resource, self._shared_pools[kind]), wide=True)
        if kind == "slot":
            return self._slot_outside(resource, place)
        need = self._inside(resource, place._replace(in_node=True))
        count = ONE if kind in SIZED or kind in self._node_pools else need.count
        unit = (need,) if count is ONE else (need.times(1),)
        return Need("slot", count, _with_core(unit) if place.in_slot else unit)

    def _slot_outside(self, slot: Resource, place: _Place) -> Need:
        if self._spans(slot):
            children = self.read(slot.children, _below(slot, place))
            return Need("slot", slot.count, children, slot.label, wide=True)
        above = self._shared_pools.keys() - self._node_pools.keys()
        pools = [self._outside(each, _Place()) for each in slot.children if each.type in above]
        others = tuple(each for each in slot.children if each.type not in above)
        need = self._inside(slot._replace(children=others), place._replace(in_node=True))
        return Need("slot", slot.count, (need.times(1), *pools), wide=True) if pools else need

    def _spans(self, resource: Resource) -> bool:
        if resource.type == "slot":
            return any(map(self._spans, resource.children))
        return resource.type == "node" or resource.type in self._region_types

    def _inside(self, resource: Resource, place: _Place) -> Need:
        kind, below = resource.type, _below(resource, place)
        if kind == "slot":
            children = _with_core(self.read(resource.children, below))
            local = self._local and not any(child.children for child in children)
            return Need(kind, resource.count, children, resource.label, local=local)
        if kind in DOMAIN_TYPES and kind != place.parent:
            children = self._contents(resource, below)
            return Need(kind, resource.count, children, exclusive=below.exclusive)
        if kind in SIZED:
            return _leaf(resource, unit_bytes(resource.unit))
        if kind == "core" or _is_device(kind):
            return _leaf(resource, 1)
        if kind in self._node_pools:
            return _leaf(resource, _scale(resource, self._node_pools[kind]))
        raise UnknownType(kind, "node" if place.parent == "cluster" else place.parent)

    def _contents(self, resource: Resource, below: _Place) -> Needs:
        if below.exclusive and not resource.children:
            return (Need(WHOLE),)
        children = self.read(resource.children, below)
        # A bare socket may do without, as long as its slot gets a core somewhere.
        needs_core = below.in_slot and (resource.type == "node" or not children)
        return _with_core(children) if needs_core else children


def _below(resource: Resource, place: _Place) -> _Place:
    if resource.type == "slot":
        return _Place(place.parent, place.in_node, True, resource.exclusive is not False)
    exclusive = place.exclusive if resource.exclusive is None else resource.exclusive
    return _Place(resource.type, place.in_node, place.in_slot, exclusive)


def _leaf(resource: Resource, scale: Fraction | int, *, wide: bool = False) -> Need:
    if resource.children:
        raise UnknownType(resource.children[0].type, resource.type)
    return Need(resource.type, resource.count, scale=scale, wide=wide)


def _scale(resource: Resource, pool: Pool) -> Fraction | int:
    """Return the factor to the pool's unit. A unit that is no size is taken to be the pool's."""
    if resource.unit and pool.unit:
        with suppress(FormatError):
            return Fraction(unit_bytes(resource.unit), unit_bytes(pool.unit))
    return 1


def _with_core(needs: Needs) -> Needs:
    """Add a core to a slot that names none, in its socket if it names one: tasks must run."""
    if any(each.type in ("core", WHOLE) for need in needs for each in need.walk()):
        return needs
    for position, need in enumerate(needs):
        if need.type in DOMAIN_TYPES:
            cored = need._replace(children=_with_core(need.children))
            return (*needs[:position], cored, *needs[position + 1 :])
    return (*needs, Need("core"))


def rounded_up(resources: tuple[Resource, ...], bits: int) -> tuple[Resource, ...]:
    """Return the resources with amounts of memory rounded up to so many significant bits.

    If none changes, the result is the same object.
    """
    found = resources
    for position, (kind, count, children, label, exclusive, unit) in enumerate(resources):
        if children:
            if (inside := rounded_up(children, bits)) is children:
                continue
            changed = Resource(kind, count, inside, label, exclusive, unit)
        elif kind in SIZED and count.min % (step := 1 << max(count.min.bit_length() - bits, 0)):
            amount = (count.min // step + 1) * step
            changed = Resource(kind, Count(amount, amount), (), label, exclusive, unit)
        else:
            continue
        found = (*found[:position], changed, *found[position + 1 :])
    return found


def ranges_in(needs: Needs) -> Iterator[Path]:
    """Yield the path of each count range, innermost first, as Fluxion resolves them."""
    for position, need in enumerate(needs):
        yield from ((position, *path) for path in ranges_in(need.children))
        if need.count.min != need.count.max:
            yield (position,)


def at(needs: Needs, path: Path) -> Need:
    need = needs[path[0]]
    return at(need.children, path[1:]) if path[1:] else need


def at_least(needs: Needs) -> Needs:
    """Return the needs with every range fixed at its least."""
    return tuple(n.times(n.count.min)._replace(children=at_least(n.children)) for n in needs)


def with_count(needs: Needs, path: Path, count: Count) -> Needs:
    position, need = path[0], needs[path[0]]
    if path[1:]:
        need = need._replace(children=with_count(need.children, path[1:], count))
    else:
        need = need._replace(count=count)
    return (*needs[:position], need, *needs[position + 1 :])


def grow(needs: Needs, path: Path, fits: Callable[[Needs], bool]) -> Needs:
    """Raise the least of one range, which must fit already, to the largest count that fits."""
    count = at(needs, path).count

    def raised(limit: int) -> Needs:
        return with_count(needs, path, count._replace(min=count.largest(limit)))

    good, bad = count.min, None
    while good != count.max and bad != good + 1:
        if bad is None:
            trial = good * 2 if count.max is None else min(good * 2, count.max)
        else:
            trial = (good + bad) // 2
        is_same = count.largest(trial) == count.largest(good)
        if trial < _BEYOND_ANY and (is_same or fits(at_least(raised(trial)))):
            good = trial
        else:
            bad = trial
    return raised(good)


class MatchOptions(NamedTuple):
    """The settings that apply to a whole request."""

    selector: Selector
    gpu: GpuFilter | None
    mig_as_gpu: bool
    mps: bool  # through it, even a GPU in exclusive-process mode can be shared
    whole_nodes: bool


class RequestVertex:
    """A requested slot, socket, NUMA node or node: its own leaves, and the vertices in it."""

    def __init__(self, need: Need, options: MatchOptions) -> None:
        self.type, self.label, self.exclusive = need.type, need.label, need.exclusive
        self.count, self.local = need.count.min, need.local
        self.children: list[RequestVertex] = []
        self.whole = False
        own: Counter[tuple[str, int]] = Counter()
        for child in need.children:
            if child.type == "slot" or child.type in DOMAIN_TYPES:
                self.children.append(RequestVertex(child, options))
            elif child.type == WHOLE:
                self.whole = True
                own[CORE] += 1
            elif child.type == "gpu-memory":
                own[child.type, child.amount] += 1
            else:
                own[child.type, 0] += child.amount
        # CUDA may show a process only one slice, so several GPUs always means whole ones.
        if options.mig_as_gpu and own[GPU] == 1:
            own[DEVICE] = own.pop(GPU)
        self.cores, self.memory = own[CORE], own[MEMORY]
        self.devices = sorted((item for item in own.items() if is_any_device(item[0])), key=_turn)
        self.total: Amounts = _implied(own)  # of one instance, and all that is in it
        # Here and below: the slices that are asked for beside other devices, with those devices.
        self.bundles: list[Amounts] = []
        if MIG in self.total and sum(count for _, count in self.devices) > 1:
            self.bundles.append(_implied(dict(self.devices)))
        # The domains and local slots in it, looking through other slots, with their numbers.
        self.confined: list[tuple[RequestVertex, int]] = []
        for nested in self.children:
            self.bundles += nested.bundles
            for key, amount in nested.total.items():
                self.total[key] = self.total.get(key, 0) + amount * nested.count
            if nested.type in DOMAIN_TYPES or nested.local:
                self.confined.append((nested, nested.count))
            else:
                self.confined += [(inner, count * nested.count) for inner, count in nested.confined]
        self.needs_devices = any(map(is_any_device, self.total))


class NodeRequest:
    """All that is asked of one node. It compares by identity, to be a cheap key for memos."""

    def __init__(self, needs: Needs, exclusive: bool, options: MatchOptions) -> None:
        self.needs = needs
        self.options = options
        self.exclusive = exclusive or options.whole_nodes
        self.ranges = tuple(ranges_in(needs))
        self.vertex = RequestVertex(Need("node", children=needs), options)
        total = self.vertex.total
        self.cores, self.gpus = total.get(CORE, 0), total.get(GPU, 0)
        self.plain = None if self.exclusive or self.ranges else _plain_slot(self.vertex)
        pools = (key for key in total if key not in (CORE, MEMORY) and not is_any_device(key))
        self.pools = tuple(sorted((key[0], total[key]) for key in pools))


def _plain_slot(node: RequestVertex) -> RequestVertex | None:
    """Return the slot of a request for equal slots of cores, whole GPUs and memory; else None."""
    if len(node.children) != 1 or node.cores or node.devices or node.confined:
        return None
    slot = node.children[0]
    if slot.children or slot.whole or slot.label is None or node.total.keys() - {CORE, GPU, MEMORY}:
        return None
    return slot


def is_any_device(key: tuple[str, int]) -> bool:
    return key == DEVICE or _is_device(key[0])


def _turn(item: tuple[tuple[str, int], int]) -> tuple[int, int]:
    """Return a key that puts a profile before any slice, and large shares before small."""
    kind, size = item[0]
    return {"gpu": 1, "gpu-memory": 2, "mig": 3, GPU_OR_SLICE: 4}.get(kind, 0), -size


def _implied(own: Amounts) -> Amounts:
    """Return the amounts, with each slice of one profile also counted as a slice."""
    total = dict(own)
    for (kind, _), count in own.items():
        if kind.startswith("mig-"):
            total[MIG] = total.get(MIG, 0) + count
    return total
