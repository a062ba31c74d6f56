"""A request's resources, with every default and implication spelt out."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from skerry.jobspec.count import Count
from skerry.jobspec.errors import FormatError
from skerry.jobspec.model import Resource
from skerry.jobspec.size import unit_bytes
from skerry.scheduler.match.layout import DOMAIN_TYPES
from skerry.scheduler.match.site import Site
from skerry.scheduler.model.cluster import Pool

ONE = Count(1, 1)
WHOLE = "*"  # as a leaf: the enclosing slots get everything in the enclosing node or domain
SIZED = ("memory", "gpu-memory")


class Need(NamedTuple):
    """Matching reads `count.min`; ranges.py raises it as far as the rest of the range allows."""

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


class Misplaced(Exception):  # noqa: N818  # a verdict on the request, not an error
    """The graph has no resource of this type below that one."""

    def __init__(self, kind: str, parent: str) -> None:
        self.kind = kind
        self.parent = parent


def is_device(kind: str) -> bool:
    return kind in ("gpu", "gpu-memory", "mig") or kind.startswith("mig-")


class _Place(NamedTuple):
    parent: str = "cluster"  # the nearest hardware above
    in_node: bool = False
    in_slot: bool = False
    exclusive: bool = False


class Reader:
    def __init__(self, site: Site, locality_required: bool) -> None:
        self._site = site
        self._local = locality_required

    def read(self, resources: tuple[Resource, ...]) -> tuple[Need, ...]:
        """Whatever lies within one node, but is not under a `node`, comes out as a narrow slot."""
        return self._all(resources, _Place())

    def _all(self, resources: tuple[Resource, ...], place: _Place) -> tuple[Need, ...]:
        read = self._inside if place.in_node else self._outside
        return tuple(read(resource, place) for resource in resources)

    def _outside(self, resource: Resource, place: _Place) -> Need:
        kind, below = resource.type, _below(resource, place)
        if kind == "node":
            children = self._contents(resource, below._replace(in_node=True))
            return Need(kind, resource.count, children, exclusive=below.exclusive, wide=True)
        if kind in self._site.region_types:
            children = self._all(resource.children, below)
            if below.in_slot and not any(map(_reaches_nodes, children)):
                children += (self._outside(Resource("node", ONE), below),)
            return Need(kind, resource.count, children, exclusive=below.exclusive, wide=True)
        if kind in self._site.shared_pools:
            return _leaf(resource, _scale(resource, self._site.shared_pools[kind]), wide=True)
        if kind == "slot":
            return self._slot_outside(resource, place)
        need = self._inside(resource, place._replace(in_node=True))
        count = ONE if kind in SIZED or kind in self._site.node_pools else need.count
        unit = (need,) if count is ONE else (need.times(1),)
        return Need("slot", count, _with_core(unit) if place.in_slot else unit)

    def _slot_outside(self, slot: Resource, place: _Place) -> Need:
        if self._spans(slot):
            children = self._all(slot.children, _below(slot, place))
            return Need("slot", slot.count, children, slot.label, wide=True)
        pools = tuple(self._shared_pools(slot))
        need = self._inside(self._without_shared_pools(slot), place._replace(in_node=True))
        return Need("slot", slot.count, (need.times(1), *pools), wide=True) if pools else need

    def _spans(self, resource: Resource) -> bool:
        if resource.type == "slot":
            return any(map(self._spans, resource.children))
        return resource.type == "node" or resource.type in self._site.region_types

    def _is_only_shared(self, resource: Resource) -> bool:
        site = self._site
        return resource.type in site.shared_pools and resource.type not in site.node_pools

    def _shared_pools(self, slot: Resource) -> Iterator[Need]:
        pools = filter(self._is_only_shared, slot.children)
        return (self._outside(pool, _Place()) for pool in pools)

    def _without_shared_pools(self, slot: Resource) -> Resource:
        return slot._replace(
            children=tuple(c for c in slot.children if not self._is_only_shared(c))
        )

    def _inside(self, resource: Resource, place: _Place) -> Need:
        kind, below = resource.type, _below(resource, place)
        if kind == "slot":
            children = _with_core(self._all(resource.children, below))
            local = self._local and not any(child.children for child in children)
            return Need(kind, resource.count, children, resource.label, local=local)
        if kind in DOMAIN_TYPES and kind != place.parent:
            children = self._contents(resource, below)
            return Need(kind, resource.count, children, exclusive=below.exclusive)
        if kind in SIZED:
            return _leaf(resource, unit_bytes(resource.unit))
        if kind == "core" or is_device(kind):
            return _leaf(resource, 1)
        if kind in self._site.node_pools:
            return _leaf(resource, _scale(resource, self._site.node_pools[kind]))
        raise Misplaced(kind, "node" if place.parent == "cluster" else place.parent)

    def _contents(self, resource: Resource, below: _Place) -> tuple[Need, ...]:
        if below.exclusive and not resource.children:
            return (Need(WHOLE),)
        children = self._all(resource.children, below)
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
        raise Misplaced(resource.children[0].type, resource.type)
    return Need(resource.type, resource.count, scale=scale, wide=wide)


def _scale(resource: Resource, pool: Pool) -> Fraction | int:
    """Sizes are converted; any other unit is taken to be the pool's own."""
    if resource.unit and pool.unit:
        with suppress(FormatError):
            return Fraction(unit_bytes(resource.unit), unit_bytes(pool.unit))
    return 1


def _with_core(needs: tuple[Need, ...]) -> tuple[Need, ...]:
    """Tasks really run, so a slot that names no core gets one, in its socket if it names that."""
    if any(each.type in ("core", WHOLE) for need in needs for each in need.walk()):
        return needs
    for position, need in enumerate(needs):
        if need.type in DOMAIN_TYPES:
            cored = need._replace(children=_with_core(need.children))
            return (*needs[:position], cored, *needs[position + 1 :])
    return (*needs, Need("core"))


def _reaches_nodes(need: Need) -> bool:
    return any(each.type == "node" or not each.wide for each in need.walk())
