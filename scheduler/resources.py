"""The cluster as it stands: what is free, who holds the rest, and what is out of service."""

from collections.abc import Collection, Iterable

from skerry.jobspec.idset import to_mask
from skerry.scheduler.discovery.inventory import Exclusion
from skerry.scheduler.graph.cluster import Cluster
from skerry.scheduler.match.allocation import Allocation
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.state import State


class Resources:
    def __init__(self, cluster: Cluster, policy: str = "pack", *, mig_as_gpu: bool = False) -> None:
        self.cluster = cluster
        self.matcher = Matcher(cluster, policy, mig_as_gpu=mig_as_gpu)
        self.state = State(cluster)
        self.drained: dict[int, str] = {}  # why, by rank
        self.withdrawn: dict[int, list[Exclusion]] = {}  # what has failed since discovery, by rank
        self.held: dict[int, Allocation] = {}  # by job id, in the order in which they started
        self._held_on: dict[int, dict[int, Allocation]] = {}  # the same, for each rank

    def take(self, job: int, allocation: Allocation) -> None:
        self.state.take(allocation)
        self.held[job] = allocation
        for grant in allocation.grants:
            self._held_on.setdefault(grant.rank, {})[job] = allocation

    def release(self, job: int) -> None:
        self.state.release(self.held[job])
        for grant in self.held.pop(job).grants:
            del self._held_on[grant.rank][job]

    def holders(self, rank: int | None) -> Iterable[tuple[int, Allocation]]:
        """The jobs on that node, or anywhere."""
        return (self.held if rank is None else self._held_on.get(rank, {})).items()

    def set_drained(self, rank: int, why: str | None) -> None:
        self.state.set_available(rank, why is None)
        if why is None:
            self.drained.pop(rank, None)
        else:
            self.drained[rank] = why

    def withdraw_cpus(self, rank: int, cpus: Collection[int]) -> None:
        """Stop offering the cores of CPUs that turned out to be unusable."""
        if rank >= len(self.cluster.nodes):  # reported of a node from before a restart
            return
        gone, _ = self.state.withdrawn(rank)
        cores = [
            core
            for core in self.cluster.nodes[rank].inventory.cores
            if not gone >> core.id & 1 and any(cpu in cpus for cpu in core.cpus)
        ]
        if cores:
            self.state.withdraw(rank, cores=to_mask(core.id for core in cores))
            exclusion = Exclusion(
                "core",
                len(cores),
                "went offline or left the cpuset after discovery",
                cpus=tuple(sorted(cpu for core in cores for cpu in core.cpus)),
                advice="once they are back, restart the daemon; running jobs carry on",
            )
            self.withdrawn.setdefault(rank, []).append(exclusion)

    def exclusions(self, rank: int) -> list[Exclusion]:
        return [*self.cluster.nodes[rank].inventory.excluded, *self.withdrawn.get(rank, ())]
