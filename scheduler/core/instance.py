"""Instances within the core. Each has its own resources, queue and reasons.

The top instance has the whole cluster. A nested one has what the job that owns it was granted.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from math import inf
from typing import Any

from skerry.jobspec.idset import mask_ids
from skerry.scheduler.core.intake import Intake
from skerry.scheduler.match.record import from_record
from skerry.scheduler.match.resources import Resources, name_of
from skerry.scheduler.model.allocation import Allocation, Grant
from skerry.scheduler.model.cluster import Cluster, Group, Node, Pool
from skerry.scheduler.model.inventory import Gpu, Inventory
from skerry.scheduler.model.job import Failure, Job, JobState
from skerry.scheduler.model.parts import Owner
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.queue.rebooking import Rebooking
from skerry.scheduler.why.explainer import Explainer


class Instance:
    """A scheduler, with its queue and its reasons."""

    def __init__(self, scheduler: BackfillScheduler) -> None:
        self.scheduler = scheduler
        self.explainer = Explainer(scheduler.view)
        self.is_closed = False  # Once it is, nothing more starts.
        self.awaited_on_end: list[int] = []  # Its script has ended, and only these may finish.
        self.intakes: list[Intake] = []
        # By job, in the order of their ends. None where no script answers for the jobs.
        self.failures: dict[int, Failure] | None = None

    @property
    def may_pass(self) -> bool:
        """Whether a pass may go down the whole queue, with no job still to enter in its way."""
        return not self.is_closed and not any(map(Intake.to_come, self.intakes))

    def next_work(self) -> float:
        """Return when it next needs a pass; 0 means at once."""
        return inf if self.is_closed else self.scheduler.next_due

    def owners(self) -> Iterator[int]:
        """Yield the jobs whose instances it is or lies in, from the inside out."""
        instance = self
        while isinstance(instance, NestedInstance):
            yield instance.owner.id
            instance = instance.outer


class NestedInstance(Instance):
    """An instance over what its owner was `granted` of `top`, the whole cluster."""

    def __init__(
        self, owner: Job, granted: Allocation, top: BackfillScheduler, outer: Instance
    ) -> None:
        self.owner, self.outer = owner, outer
        self.jobs: dict[int, Job] = {}  # the active ones
        self.awaits_jobs = False  # Its script has exited with 0, and the rest is up to them.
        self.last_words = ""  # for its script's output
        self.is_retimed = False  # Its end has moved since it opened.
        self._top = top.resources
        self._set_grants(granted)
        outside, cluster = self._top.matcher, self._subcluster(granted)
        policy, mig_as_gpu, mps = outside.policy, outside.mig_as_gpu, outside.mps
        resources = Resources(cluster, policy, mig_as_gpu=mig_as_gpu, mps=mps)
        rules = outer.scheduler.view.rules.inside(owner.attributes)
        super().__init__(BackfillScheduler(resources, top.view.policy, rules))
        self.failures: dict[int, Failure] = {}
        self.is_closed = owner.state is JobState.CLEANUP
        for rank in self._grants:
            if rank in self._top.down or rank in self._top.withdrawn or self._top.gpu_outages(rank):
                self.follow(rank)

    def holders(self, top_rank: int) -> list[int]:
        """Return those of its jobs that hold some of that node."""
        rank = self._ranks.get(top_rank)
        return [] if rank is None else [job for job, _ in self.scheduler.resources.holders(rank)]

    def running(self) -> list[Job]:
        return [self.jobs[job] for job in self.scheduler.resources.held]

    def as_owner(self) -> Owner:
        return Owner(self.owner.id, self.owner.attempt, self._grants)

    def top_allocation(self, record: dict[str, Any]) -> Allocation:
        """Return the allocation of one of its jobs, as the nodes are to run it."""
        allocation = from_record(record, self._top.cluster)
        grants = (grant for grant in allocation.grants if grant.rank in self._grants)
        return allocation._replace(grants=tuple(map(self._within_owner, grants)))

    def follow(self, top_rank: int) -> None:
        """Take out of service what the top has on that node, but for the node's own drain."""
        resources, rank = self.scheduler.resources, self._ranks[top_rank]
        resources.set_down(rank, self._top.down.get(top_rank))
        outages = self._top.gpu_outages(top_rank)
        for gpu in resources.cluster.nodes[rank].inventory.gpus:
            outage = outages.get(gpu.id)
            why = outage.why if outage and outage.state == "drained" else None
            if why or resources.is_gpu_drained(rank, name_of(gpu)):
                resources.set_gpu_outage(rank, name_of(gpu), "drained", why)
        for lost in self._top.withdrawn.get(top_rank, ()):
            resources.withdraw_cpus(rank, lost.cpus)

    def regrant(self, granted: Allocation) -> None:
        """Follow its owner's allocation, after the cluster has changed."""
        before = self._inventories
        self._set_grants(granted)
        if list(map(id, before)) != list(map(id, self._inventories)):
            cluster = self._subcluster(granted)
            self.scheduler.change_cluster(Rebooking(self.scheduler.view, cluster, self.jobs))
            for rank in self._grants:
                self.follow(rank)

    def _subcluster(self, granted: Allocation) -> Cluster:
        grants = (g._replace(memory=g.memory or self._memory_for(g)) for g in granted.grants)
        return subcluster(granted._replace(grants=tuple(grants)), self._top.cluster)

    def _memory_for(self, grant: Grant) -> int:
        """Return memory in proportion to a grant's cores, so that instances never overlap."""
        outer = self.outer
        rank = outer._ranks[grant.rank] if isinstance(outer, NestedInstance) else grant.rank
        whole = outer.scheduler.resources.cluster.nodes[rank].inventory
        return sum(whole.numa_memory) * grant.cores.bit_count() // max(len(whole.cores), 1)

    def _set_grants(self, granted: Allocation) -> None:
        self._grants = {grant.rank: grant for grant in granted.grants}
        self._ranks = {top_rank: rank for rank, top_rank in enumerate(self._grants)}
        self._inventories = [self._top.cluster.nodes[rank].inventory for rank in self._grants]

    def _within_owner(self, grant: Grant) -> Grant:
        """Cut a grant of a whole node or GPU down to as much of it as the owner has."""
        owner = self._grants[grant.rank]
        shares = tuple(share for share in owner.gpu_shares if grant.gpus >> share[0] & 1)
        return grant._replace(
            gpus=grant.gpus & ~owner.shared_gpus,
            gpu_shares=tuple(sorted(grant.gpu_shares + shares)),
            exclusive=grant.exclusive and owner.exclusive,
        )


def subcluster(allocation: Allocation, cluster: Cluster) -> Cluster:
    """Return a grant as a cluster. Ranks and cores count from 0; GPUs and CPUs keep their names."""
    amounts = dict(allocation.pools)
    inventories: dict[tuple[int, Grant], Inventory] = {}  # so that like nodes share one
    nodes = []
    for rank, grant in enumerate(allocation.grants):
        node = cluster.nodes[grant.rank]
        key = id(node.inventory), grant._replace(rank=0, slots=())
        if key not in inventories:
            inventories[key] = _inventory(grant, node.inventory)
        pools = _pools(node.pools, dict(grant.pools), "")
        groups = _groups(node, f"/{cluster.name}", amounts)
        nodes.append(Node(node.name, rank, inventories[key], node.properties, pools, groups))
    pools = _pools(cluster.pools, amounts, f"/{cluster.name}:")
    return Cluster(nodes, name=cluster.name, pools=pools)


def _groups(node: Node, path: str, amounts: Mapping[str, int]) -> tuple[Group, ...]:
    groups = []
    for group in node.ancestors:
        path = f"{path}/{group.name}"
        groups.append(group._replace(pools=_pools(group.pools, amounts, f"{path}:")))
    return tuple(groups)


def _pools(pools: tuple[Pool, ...], amounts: Mapping[str, int], prefix: str) -> tuple[Pool, ...]:
    by_name = {prefix + pool.type: pool for pool in pools}
    return tuple(pool._replace(amount=amounts[n]) for n, pool in by_name.items() if n in amounts)


def _inventory(grant: Grant, whole: Inventory) -> Inventory:
    held = [whole.cores[core] for core in mask_ids(grant.cores)]
    ids = {core.id: number for number, core in enumerate(held)}
    sockets = {old: new for new, old in enumerate(sorted({core.socket for core in held}))}
    numas = {old: new for new, old in enumerate(sorted({core.numa for core in held}))}
    memory = grant.node_memory  # Its jobs book their GPUs' unified memory again.
    domains = len(numas) if memory else 0
    return Inventory(
        tuple(replace(c, id=ids[c.id], socket=sockets[c.socket], numa=numas[c.numa]) for c in held),
        _gpus(grant, whole, ids),
        tuple((memory + numa) // domains for numa in range(domains)),
        nvidia_driver=whole.nvidia_driver,
    )


def _gpus(grant: Grant, whole: Inventory, core_ids: Mapping[int, int]) -> tuple[Gpu, ...]:
    shares, numbers, gpus = dict(grant.gpu_shares), count(), []
    for gpu in whole.gpus:
        slices = tuple(piece for piece in gpu.slices if grant.slices >> next(numbers) & 1)
        if slices or gpu.id in shares or grant.gpus >> gpu.id & 1:
            near = tuple(core_ids[core] for core in gpu.near_cores if core in core_ids)
            memory = shares.get(gpu.id, gpu.memory)
            gpus.append(replace(gpu, near_cores=near, memory=memory, slices=slices))
    kept = {gpu.id for gpu in gpus}
    return tuple(replace(g, links=tuple(link for link in g.links if link[0] in kept)) for g in gpus)
