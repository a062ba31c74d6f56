"""The free resources of one node, and the arithmetic on them."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.match.topology import Domain, NodeTopology
from skerry.scheduler.model.allocation import Grant, added, gpus_in

_Key = TypeVar("_Key", int, str)
_new = tuple.__new__  # a third of the cost of calling the class


class BookingError(SkerryError):
    """A resource was taken twice, or released when nobody held it."""


class FreeResources(NamedTuple):
    """What no job holds on one node. It is a tuple, and so a key for memoised placements."""

    topo: NodeTopology
    cores: int
    gpus: int  # neither held whole nor shared
    slices: int
    memory: int
    shared: tuple[tuple[int, int], ...]  # (GPU id, bytes held), by id
    drawn: tuple[tuple[str, int], ...]  # (pool, amount held), by name
    exclusive: bool  # one job has the node, and the fields above say that nothing is free
    out_cores: int  # withdrawn: never offered, whether held or not
    out_gpus: int
    out_memory: int  # withdrawn too, and already taken from `memory`

    @classmethod
    def unused(
        cls, topo: NodeTopology, out_cores: int = 0, out_gpus: int = 0, out_memory: int = 0
    ) -> "FreeResources":
        whole = topo.cores, topo.gpus, topo.slices, topo.memory - out_memory
        return _new(cls, (topo, *whole, (), (), False, out_cores, out_gpus, out_memory))

    def emptied(self) -> "FreeResources":
        """Return the same node with no jobs, and the same outages."""
        return FreeResources.unused(self.topo, self.out_cores, self.out_gpus, self.out_memory)

    @property
    def idle(self) -> bool:
        topo = self.topo
        return (
            self.cores == topo.cores
            and self.gpus == topo.gpus
            and self.slices == topo.slices
            and self.memory + self.out_memory == topo.memory
            and not (self.drawn or self.exclusive)
        )

    def offered(self) -> tuple[int, int, int]:
        """Return the masks of the cores, whole GPUs and slices that a job can have."""
        if self.out_cores or self.out_gpus:
            slices = self.slices & ~self.topo.slices_on(self.out_gpus)
            return self.cores & ~self.out_cores, self.gpus & ~self.out_gpus, slices
        return self.cores, self.gpus, self.slices

    def memory_of(self, domain: Domain) -> int:
        """Return the domain's memory that is in service, held or not."""
        whole = self.topo.memory
        return domain.memory * (whole - self.out_memory) // whole if whole else 0

    def pool(self, name: str) -> int:
        return 0 if self.exclusive else self.topo.sizes.get(name, 0) - dict(self.drawn).get(name, 0)

    def room_in_shared(self) -> dict[int, int]:
        """Return the bytes left on each GPU that already has a share."""
        return {
            gpu: max((self.topo.gpu[gpu].memory or 0) - held, 0)
            for gpu, held in self.shared
            if not self.out_gpus >> gpu & 1
        }

    def has_devices_of(self, grant: Grant) -> bool:
        """Return whether the grant's cores, GPUs and slices are free, whatever its amounts."""
        if grant.exclusive:
            return self.idle
        if grant.cores & ~self.cores or grant.gpus & ~self.gpus or grant.slices & ~self.slices:
            return False
        if grant.gpu_shares and grant.shared_gpus & ~(self.gpus | gpus_in(self.shared)):
            return False
        return not self.exclusive

    def overdrawn_by(self, grant: Grant) -> bool:
        """Return whether an amount that the grant has just taken is now below zero."""
        if self.memory + self.out_memory < 0 and grant.node_memory:
            return True
        for gpu, _ in grant.gpu_shares:
            if dict(self.shared)[gpu] > (self.topo.gpu[gpu].memory or 0):
                return True
        return bool(grant.pools) and any(self.pool(name) < 0 for name, _ in grant.pools)

    def allocate(self, grant: Grant) -> "FreeResources":
        """Return what is left without the grant. Whatever is already held stays held."""
        topo, cores, gpus, slices, memory, shared, drawn, exclusive, _, _, _ = self
        if exclusive or grant.exclusive:
            return _new(FreeResources, (topo, 0, 0, 0, 0, (), (), True, *self[_OUT:]))
        if grant.gpu_shares or shared:
            shareable = (gpus | gpus_in(shared)) & ~grant.gpus
            shared = added(shared, grant.gpu_shares)
            shared = tuple(share for share in shared if shareable >> share[0] & 1)
            gpus &= ~gpus_in(shared)
        if grant.pools:
            drawn = added(drawn, grant.pools)
        cores &= ~grant.cores
        gpus &= ~grant.gpus
        slices &= ~grant.slices
        memory -= grant.node_memory if grant.pools else grant.memory
        left = topo, cores, gpus, slices, memory, shared, drawn, False
        return _new(FreeResources, left + self[_OUT:])

    def release(self, grant: Grant) -> "FreeResources":
        """Return what is free with the grant back. Raises BookingError if it was not held."""
        topo, cores, gpus, slices, memory, shared, drawn, exclusive, _, _, out_memory = self
        if exclusive and grant.exclusive:
            return self.emptied()
        unheld = grant.cores & cores or grant.gpus & gpus or grant.slices & slices
        cores |= grant.cores
        gpus |= grant.gpus
        slices |= grant.slices
        memory += grant.node_memory if grant.pools else grant.memory
        if grant.gpu_shares:
            shared = added(shared, grant.gpu_shares, -1)
            gpus |= grant.shared_gpus & ~gpus_in(shared)
            unheld = unheld or any(held < 0 for _, held in shared)
        if grant.pools:
            drawn = added(drawn, grant.pools, -1)
            unheld = unheld or any(held < 0 for _, held in drawn)
        if unheld or exclusive or grant.exclusive or memory + out_memory > topo.memory:
            raise BookingError(f"released, but not held: {grant}")
        left = topo, cores, gpus, slices, memory, shared, drawn, False
        return _new(FreeResources, left + self[_OUT:])

    def intersect(self, other: "FreeResources") -> "FreeResources":
        """Return what is free in both, which are the same node at two times."""
        if self.exclusive or other.exclusive:
            return self if self.exclusive else other
        shared, drawn = self.shared + other.shared, self.drawn + other.drawn
        if shared:
            shareable = (self.gpus | gpus_in(self.shared)) & (other.gpus | gpus_in(other.shared))
            shared = tuple(share for share in _most(shared) if shareable >> share[0] & 1)
        masks = self.cores & other.cores, self.gpus & other.gpus, self.slices & other.slices
        left = self.topo, *masks, min(self.memory, other.memory), shared, drawn and _most(drawn)
        return _new(FreeResources, (*left, False, *self[_OUT:]))


_OUT = FreeResources._fields.index("out_cores")


def _most(amounts: Iterable[tuple[_Key, int]]) -> tuple[tuple[_Key, int], ...]:
    return tuple(dict(sorted(amounts)).items())
