"""Nodes that share a machine, such as scaled containers, divide the cores and memory that they see.

Neither changes hands until nothing can be using it. A GPU never does: a node that offers a
neighbour's stays down.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from skerry.jobspec import hostlist, idset
from skerry.scheduler.daemon.hardware import OWN_RANK, ClusterUpdater
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.discovery.sysfs import memory_pools
from skerry.scheduler.fleet.hub.registry import NodeRegistry
from skerry.scheduler.fleet.hub.remote_node import RemoteNode
from skerry.scheduler.match.resources import name_of
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.events import Ceded
from skerry.scheduler.node.shepherd.linux import boot_id

_ADVICE = "give each its own cpuset and GPUs"


@dataclass(slots=True)
class _Amount:
    cpus: set[int] = field(default_factory=set)
    memory: int = 0


@dataclass(slots=True, eq=False)
class _Tenant:
    node: Node
    member: RemoteNode | None  # None for the daemon's own
    pools: Mapping[str, int]  # see `memory_pools`
    whole: _Amount  # what it would offer by itself
    in_use: _Amount
    share: _Amount = field(default_factory=_Amount)


class Neighbours:
    def __init__(self, roll: NodeRegistry, herald: ClusterUpdater, *, own_is_real: bool) -> None:
        self.crowded: set[str] = set()  # the machines on which nodes offer the same, by boot id
        self._roll, self._herald = roll, herald
        self._own_machine = boot_id() if own_is_real else None
        self._members: dict[str, set[RemoteNode]] = defaultdict(set)  # by machine
        self._ceded: dict[int, Ceded] = {}  # by rank, as the core was last told
        self._warnings: dict[str, str] = {}  # by machine

    def enrol(self, member: RemoteNode) -> None:
        machine = str(member.hardware["boot"])
        if member.hardware["rehearsal"]:  # Its rank may have been a real node's.
            self._cede(Ceded(member.rank))
        else:
            self._members[machine].add(member)
            self.crowded.add(machine)  # until `settle` has looked

    def settle(self, machine: str) -> dict[RemoteNode, str | None]:
        """Cedes what must be ceded. Returns, for each node that is ready, why it must be down."""
        tenants = list(self._tenants_of(machine))
        verdicts: dict[RemoteNode, str | None] = {}
        present = []
        for tenant in tenants:
            if (member := tenant.member) and member.is_ready:
                rivals = (one.node for one in tenants if one in present or one.in_use.cpus)
                verdicts[member] = _gpu_dispute(tenant.node, rivals)
            if not member or (member.is_ready and not verdicts[member]):
                present.append(tenant)
        _divide_cores(present)
        _divide_memory(present)
        for tenant in present:
            others = [one for one in tenants if one is not tenant and one.whole.cpus]
            self._cede(_left_to(others, tenant))
            if tenant.member and not tenant.share.cpus:
                why = f"it shares its machine with {_names(others)}, and no core is left; {_ADVICE}"
                verdicts[tenant.member] = why
        self._warn(machine, [one for one in tenants if not one.member or one.member.is_ready])
        if not (_disputed(tenants) or any(_short_pools(tenants)) or any(verdicts.values())):
            self.crowded.discard(machine)
        return verdicts

    def warnings(self) -> Iterable[str]:
        return self._warnings.values()

    def _warn(self, machine: str, tenants: Sequence[_Tenant]) -> None:
        self._warnings.pop(machine, None)
        if cpus := _disputed(tenants):
            self._warnings[machine] = (
                f"{_names(one for one in tenants if one.whole.cpus & cpus)} are on one machine and "
                f"offer the same CPUs, {idset.encode(cpus)}, so they divide them"
            )

    def _tenants_of(self, machine: str) -> Iterator[_Tenant]:
        self._members[machine] = {
            member
            for member in self._members[machine]
            if self._roll.by_name.get(member.name) is member
            and (member.hardware["boot"], member.hardware["rehearsal"]) == (machine, False)
        }
        if machine == self._own_machine:
            yield self._tenant(OWN_RANK, None, memory_pools(Host()))
        for member in sorted(self._members[machine], key=lambda member: member.rank):
            yield self._tenant(member.rank, member, member.hardware.get("memory_pools", {}))

    def _tenant(self, rank: int, member: RemoteNode | None, pools: Mapping[str, int]) -> _Tenant:
        daemon, resources = self._herald.daemon, self._herald.resources
        node = daemon.cluster.nodes[rank]
        inventory = node.inventory
        whole = _Amount({cpu for core in inventory.cores for cpu in core.cpus})
        whole.memory = sum(inventory.numa_memory) if whole.cpus else 0
        if node.name in daemon.running_unrecorded.values() or (member and member.has_strays):
            ceded = self._ceded.get(rank, Ceded(rank))  # They may hold all that it has offered.
            in_use = _Amount(whole.cpus - set(ceded.cpus), max(whole.memory - ceded.memory, 0))
        else:
            grants = [allocation.grant_on(rank) for _, allocation in resources.holders(rank)]
            cpus = {cpu for grant in grants for cpu in inventory.cpus_of(grant.cores)}
            in_use = _Amount(cpus, sum(grant.node_memory for grant in grants))
        return _Tenant(node, member, pools, whole, in_use)

    def _cede(self, ceded: Ceded) -> None:
        if ceded != self._ceded.get(ceded.rank, Ceded(ceded.rank)):
            self._ceded[ceded.rank] = ceded
            self._herald.daemon.post(ceded)


def _names(tenants: Iterable[_Tenant]) -> str:
    return hostlist.encode(one.node.name for one in tenants)


def _left_to(others: Sequence[_Tenant], tenant: _Tenant) -> Ceded:
    """All but its share, and of that whatever the others still use."""
    cpus = tenant.share.cpus.difference(*(one.in_use.cpus for one in others))
    memory = tenant.share.memory
    for pool, size in tenant.pools.items():
        rivals = (one for one in others if pool in one.pools)
        taken = sum(max(one.in_use.memory, one.share.memory) for one in rivals)
        memory = min(memory, max(size - taken, 0)) if taken else memory
    lost = tuple(sorted(tenant.whole.cpus - cpus)), tenant.whole.memory - memory
    why = f"left to {_names(others)}, on the same machine" if any(lost) else ""
    return Ceded(tenant.node.rank, *lost, why)


def _disputed(tenants: Sequence[_Tenant]) -> set[int]:
    offers = Counter(cpu for tenant in tenants for cpu in tenant.whole.cpus)
    return {cpu for cpu, count in offers.items() if count > 1}


def _short_pools(tenants: Sequence[_Tenant]) -> Iterator[tuple[int, list[_Tenant]]]:
    """Each one's size, and the nodes that together would offer more. The smallest come first."""
    sizes = {pool: size for tenant in tenants for pool, size in tenant.pools.items()}
    for pool in sorted(sizes, key=sizes.__getitem__):
        users = [one for one in tenants if pool in one.pools and one.whole.memory]
        if len(users) > 1 and sum(one.whole.memory for one in users) > sizes[pool]:
            yield sizes[pool], users


def _gpus(node: Node) -> set[str]:
    return {
        name
        for gpu in node.inventory.gpus
        for name in [piece.uuid for piece in gpu.slices] or [name_of(gpu)]
    }


def _gpu_dispute(node: Node, rivals: Iterator[Node]) -> str | None:
    for rival in rivals:
        if rival is not node and (gpus := ", ".join(sorted(_gpus(node) & _gpus(rival)))):
            return f"{rival.name} is on the same machine, and also offers {gpus}; {_ADVICE}"
    return None


def _divide_cores(tenants: Sequence[_Tenant]) -> None:
    """They take a core each in turn, first those that the fewest others could have."""
    offers = Counter(cpu for tenant in tenants for cpu in tenant.whole.cpus)
    cores = [tenant.node.inventory.cores for tenant in tenants]
    wishes = [iter(sorted(each, key=lambda core: offers[core.cpus[0]])) for each in cores]
    taken: set[int] = set()
    for _ in range(max(map(len, cores), default=0)):
        for tenant, wish in zip(tenants, wishes, strict=True):
            tenant.share.cpus.update(next((c.cpus for c in wish if taken.isdisjoint(c.cpus)), ()))
            taken |= tenant.share.cpus


def _divide_memory(tenants: Sequence[_Tenant]) -> None:
    """In proportion to their CPUs. What one has no room for goes to the rest."""
    working = [one for one in tenants if one.share.cpus]
    for tenant in working:
        tenant.share.memory = tenant.whole.memory
    for left, users in _short_pools(working):
        shares = sorted((one.share for one in users), key=lambda one: one.memory / len(one.cpus))
        cpus = sum(len(share.cpus) for share in shares)
        for share in shares:
            share.memory = min(share.memory, left * len(share.cpus) // cpus)
            left -= share.memory
            cpus -= len(share.cpus)
