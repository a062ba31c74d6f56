"""Nodes that share a machine, such as scaled containers, divide the cores and memory that they see.

Neither changes hands until nothing can be using it. A GPU never does: a node that offers a
neighbour's stays down.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from skerry.jobspec import hostlist, idset
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.discovery.sysfs import memory_pools
from skerry.scheduler.fleet.hub.membership import NodeRegistry
from skerry.scheduler.fleet.hub.nodes import OWN_RANK, LocalNode, RemoteNode
from skerry.scheduler.fleet.hub.updater import ClusterUpdater
from skerry.scheduler.match.resources import name_of
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.events import Ceded

_ADVICE = "give each its own cpuset and GPUs"


@dataclass(slots=True)
class _Amount:
    cpus: set[int] = field(default_factory=set)
    memory: int = 0


@dataclass(slots=True, eq=False)
class _Neighbour:
    node: Node
    remote: RemoteNode | None  # None for the daemon's own
    pools: Mapping[str, int]  # see `memory_pools`
    whole: _Amount  # what it would offer by itself
    in_use: _Amount
    portion: _Amount = field(default_factory=_Amount)


class Neighbours:
    """Finds the nodes that are on one machine, and tells the core what each leaves to the rest."""

    def __init__(self, registry: NodeRegistry, updater: ClusterUpdater, own: LocalNode) -> None:
        self.crowded: set[str] = set()  # the machines on which nodes offer the same, by boot id
        self.warnings: dict[str, str] = {}  # by machine
        self._registry, self._updater = registry, updater
        self._own_machine = None if own.runtime.role.is_rehearsal else updater.clock.boot_id()
        self._remotes: dict[str, set[RemoteNode]] = defaultdict(set)  # by machine
        self._ceded: dict[int, Ceded] = {}  # by rank, as the core was last told

    def add(self, remote: RemoteNode) -> None:
        if remote.hardware.rehearsal:  # Its rank may have been a real node's.
            self._cede(Ceded(remote.rank))
        else:
            self._remotes[remote.hardware.boot].add(remote)
            self.crowded.add(remote.hardware.boot)  # until `divide` has looked

    def divide(self, machine: str) -> None:
        """Cede what must be ceded, and take down each node that is left nothing to offer."""
        neighbours = list(self._nodes_on(machine))
        verdicts: dict[RemoteNode, str | None] = {}
        present = []
        for neighbour in neighbours:
            if (remote := neighbour.remote) and remote.ready_ranks:
                rivals = (one.node for one in neighbours if one in present or one.in_use.cpus)
                verdicts[remote] = _gpu_dispute(neighbour.node, rivals)
            if not remote or (remote.ready_ranks and not verdicts[remote]):
                present.append(neighbour)
        _divide_cores(present)
        _divide_memory(present)
        for neighbour in present:
            others = [one for one in neighbours if one is not neighbour and one.whole.cpus]
            self._cede(_left_to(others, neighbour))
            if neighbour.remote and not neighbour.portion.cpus:
                why = f"it shares its machine with {_names(others)}, and no core is left; {_ADVICE}"
                verdicts[neighbour.remote] = why
        self._warn(machine, [one for one in neighbours if not one.remote or one.remote.ready_ranks])
        if not (_disputed(neighbours) or any(_short_pools(neighbours)) or any(verdicts.values())):
            self.crowded.discard(machine)
        for remote, dispute in verdicts.items():
            if dispute != remote.dispute:
                remote.dispute = dispute
                self._updater.update_fitness(remote)

    def _warn(self, machine: str, neighbours: Sequence[_Neighbour]) -> None:
        self.warnings.pop(machine, None)
        if cpus := _disputed(neighbours):
            names = _names(one for one in neighbours if one.whole.cpus & cpus)
            overlap = f"{names} are on one machine and offer the same CPUs, {idset.encode(cpus)}"
            self.warnings[machine] = f"{overlap}, so they divide them"

    def _nodes_on(self, machine: str) -> Iterator[_Neighbour]:
        self._remotes[machine] = {
            remote
            for remote in self._remotes[machine]
            if self._registry.by_name.get(remote.name) is remote
            and (remote.hardware.boot, remote.hardware.rehearsal) == (machine, False)
        }
        if machine == self._own_machine:
            yield self._neighbour(None, memory_pools(Host()))
        for remote in sorted(self._remotes[machine], key=lambda remote: remote.rank):
            yield self._neighbour(remote, remote.hardware.memory_pools)

    def _neighbour(self, remote: RemoteNode | None, pools: Mapping[str, int]) -> _Neighbour:
        resources, rank = self._updater.resources, remote.rank if remote else OWN_RANK
        node = resources.cluster.nodes[rank]
        inventory = node.inventory
        whole = _Amount({cpu for core in inventory.cores for cpu in core.cpus})
        whole.memory = sum(inventory.numa_memory) if whole.cpus else 0
        if node.name in self._updater.strangers.values() or (remote and remote.has_strays):
            ceded = self._ceded.get(rank, Ceded(rank))  # They may hold all that it has offered.
            in_use = _Amount(whole.cpus - set(ceded.cpus), max(whole.memory - ceded.memory, 0))
        else:
            grants = [allocation.grant_on(rank) for _, allocation in resources.holders(rank)]
            cpus = {cpu for grant in grants for cpu in inventory.cpus_of(grant.cores)}
            in_use = _Amount(cpus, sum(grant.node_memory for grant in grants))
        return _Neighbour(node, remote, pools, whole, in_use)

    def _cede(self, ceded: Ceded) -> None:
        if ceded != self._ceded.get(ceded.rank, Ceded(ceded.rank)):
            self._ceded[ceded.rank] = ceded
            self._updater.sink.post(ceded)


def _names(neighbours: Iterable[_Neighbour]) -> str:
    return hostlist.encode(one.node.name for one in neighbours)


def _left_to(others: Sequence[_Neighbour], neighbour: _Neighbour) -> Ceded:
    """Return all but the node's portion, and of that whatever the others still use."""
    cpus = neighbour.portion.cpus.difference(*(one.in_use.cpus for one in others))
    memory = neighbour.portion.memory
    for pool, size in neighbour.pools.items():
        rivals = (one for one in others if pool in one.pools)
        taken = sum(max(one.in_use.memory, one.portion.memory) for one in rivals)
        memory = min(memory, max(size - taken, 0)) if taken else memory
    lost = tuple(sorted(neighbour.whole.cpus - cpus)), neighbour.whole.memory - memory
    why = f"left to {_names(others)}, on the same machine" if any(lost) else ""
    return Ceded(neighbour.node.rank, *lost, why)


def _disputed(neighbours: Sequence[_Neighbour]) -> set[int]:
    offers = Counter(cpu for neighbour in neighbours for cpu in neighbour.whole.cpus)
    return {cpu for cpu, count in offers.items() if count > 1}


def _short_pools(neighbours: Sequence[_Neighbour]) -> Iterator[tuple[int, list[_Neighbour]]]:
    """Yield each pool's size and the nodes that together would offer more, smallest first."""
    sizes = {pool: size for neighbour in neighbours for pool, size in neighbour.pools.items()}
    for pool in sorted(sizes, key=sizes.__getitem__):
        users = [one for one in neighbours if pool in one.pools and one.whole.memory]
        if len(users) > 1 and sum(one.whole.memory for one in users) > sizes[pool]:
            yield sizes[pool], users


def _gpus(node: Node) -> set[str]:
    by_gpu = ([piece.uuid for piece in gpu.slices] or [name_of(gpu)] for gpu in node.inventory.gpus)
    return {name for names in by_gpu for name in names}


def _gpu_dispute(node: Node, rivals: Iterator[Node]) -> str | None:
    for rival in rivals:
        if rival is not node and (gpus := ", ".join(sorted(_gpus(node) & _gpus(rival)))):
            return f"{rival.name} is on the same machine, and also offers {gpus}; {_ADVICE}"
    return None


def _divide_cores(neighbours: Sequence[_Neighbour]) -> None:
    """Give each node a core in turn, first those that the fewest others could have."""
    offers = Counter(cpu for neighbour in neighbours for cpu in neighbour.whole.cpus)
    cores = [neighbour.node.inventory.cores for neighbour in neighbours]
    wishes = [iter(sorted(each, key=lambda core: offers[core.cpus[0]])) for each in cores]
    taken: set[int] = set()
    for _ in range(max(map(len, cores), default=0)):
        for neighbour, wish in zip(neighbours, wishes, strict=True):
            free = (core.cpus for core in wish if taken.isdisjoint(core.cpus))
            neighbour.portion.cpus.update(next(free, ()))
            taken |= neighbour.portion.cpus


def _divide_memory(neighbours: Sequence[_Neighbour]) -> None:
    """Divide it in proportion to the nodes' CPUs. What one has no room for goes to the rest."""
    working = [one for one in neighbours if one.portion.cpus]
    for neighbour in working:
        neighbour.portion.memory = neighbour.whole.memory
    for left, users in _short_pools(working):
        portions = [one.portion for one in users]
        cpus = sum(len(portion.cpus) for portion in portions)
        for portion in sorted(portions, key=lambda one: one.memory / len(one.cpus)):
            portion.memory = min(portion.memory, left * len(portion.cpus) // cpus)
            left -= portion.memory
            cpus -= len(portion.cpus)
