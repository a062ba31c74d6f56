"""The cluster as it stands: what is free, who holds the rest, and what is out of service."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from skerry.jobspec import size
from skerry.jobspec.idset import to_mask
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.state import ReadOnlyState, State
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Core, Exclusion, Gpu

_Outage = Literal["drained", "busy"]


class GpuOutage(NamedTuple):
    """Why a GPU is withheld."""

    state: _Outage
    why: str


def name_of(gpu: Gpu) -> str:
    """Return what a GPU is known by across restarts and rescans."""
    return gpu.uuid or gpu.pci_bus_id or str(gpu.id)


class ReadOnlyResources:
    """The read-only side of `Resources`. The mappings are by rank, but for `held`."""

    cluster: Cluster
    matcher: Matcher
    state: ReadOnlyState
    held: Mapping[int, Allocation]  # by job id, in the order in which they started
    drained: Mapping[int, str]  # why
    down: Mapping[int, str]  # why
    down_since: Mapping[int, float]  # where that is known
    withdrawn: Mapping[int, Sequence[Exclusion]]  # cores lost since discovery
    ceded: Mapping[int, Exclusion]  # cores left to other nodes of the machine
    ceded_memory: Mapping[int, tuple[int, str]]  # likewise: bytes, and why
    _held_on: dict[int, dict[int, Allocation]]
    _gpu_outages: dict[int, dict[tuple[str, str], str]]  # why, by (GPU, state)
    _withholding: Sequence[_Outage]

    def copy(self) -> "Resources":
        """Return a copy that no later change reaches, and whose own changes tell nobody."""
        twin = Resources.__new__(Resources)
        vars(twin).update(vars(self), on_outage=lambda: None)
        twin.state, twin.held = self.state.copy(), dict(self.held)
        twin._held_on = {rank: held.copy() for rank, held in self._held_on.items()}
        twin.drained, twin.down = dict(self.drained), dict(self.down)
        twin.down_since = dict(self.down_since)
        twin.ceded, twin.ceded_memory = dict(self.ceded), dict(self.ceded_memory)
        twin.withdrawn = {rank: list(lost) for rank, lost in self.withdrawn.items()}
        twin._gpu_outages = {rank: whys.copy() for rank, whys in self._gpu_outages.items()}
        return twin

    def holders(self, rank: int | None) -> Collection[tuple[int, Allocation]]:
        """Return the jobs on that node, or on any."""
        return (self.held if rank is None else self._held_on.get(rank, {})).items()

    def masks_held(self, rank: int) -> tuple[int, int, int]:
        """Return the node's cores, GPUs (whole or shared) and slices that jobs have."""
        cores = gpus = slices = 0
        for _, allocation in self.holders(rank):
            grant = allocation.grant_on(rank)
            cores, slices = cores | grant.cores, slices | grant.slices
            gpus |= grant.gpus | grant.shared_gpus
        return cores, gpus, slices

    def gpu_outages(self, rank: int) -> dict[int, GpuOutage]:
        """Return the withheld GPUs by id. One that is both drained and busy counts as drained."""
        outages = self._gpu_outages.get(rank, {})
        return {
            gpu.id: GpuOutage(state, outages[name_of(gpu), state])
            for gpu in (self.cluster.nodes[rank].inventory.gpus if outages else ())
            for state in self._withholding
            if (name_of(gpu), state) in outages
        }

    def is_gpu_drained(self, rank: int, gpu: str) -> bool:
        return (gpu, "drained") in self._gpu_outages.get(rank, ())

    def why_gpu_busy(self, rank: int, gpu: str) -> str | None:
        """Return what else uses the GPU, whether or not that keeps it from jobs."""
        return self._gpu_outages.get(rank, {}).get((gpu, "busy"))

    def memory_out(self, rank: int) -> str | None:
        """Return a clause about memory that the node was discovered with, but does not offer."""
        if amount := self.state.outages.memory.get(rank):
            return f"{size.describe(amount)} of its memory is {self.ceded_memory[rank][1]}"
        return None

    def exclusions(self, rank: int) -> list[Exclusion]:
        return [*self.cluster.nodes[rank].inventory.excluded, *self.cores_out(rank)]

    def cores_out(self, rank: int) -> list[Exclusion]:
        """Return the cores that the node was discovered with, but does not offer."""
        return [*self.withdrawn.get(rank, ()), *filter(None, [self.ceded.get(rank)])]


class Resources(ReadOnlyResources):
    """One instance's cluster. It calls `on_outage` after anything leaves service or comes back."""

    def __init__(
        self,
        cluster: Cluster,
        policy: str = "pack",
        *,
        mig_as_gpu: bool = False,
        mps: bool = False,
        use_busy_gpus: bool = False,
    ) -> None:
        self.on_outage: Callable[[], None] = lambda: None
        self._withholding = ("drained",) if use_busy_gpus else ("busy", "drained")  # the worse last
        self.drained: dict[int, str] = {}
        self.down: dict[int, str] = {}
        self.down_since: dict[int, float] = {}
        self._gpu_outages = {}
        self.withdrawn: dict[int, list[Exclusion]] = {}
        self.ceded: dict[int, Exclusion] = {}
        self.ceded_memory: dict[int, tuple[int, str]] = {}
        self.cluster, self.matcher = (
            cluster,
            Matcher(cluster, policy, mig_as_gpu=mig_as_gpu, mps=mps),
        )
        self.state: State = State(cluster)
        self.held: dict[int, Allocation] = {}
        self._held_on = {}

    def take_over(self, other: "Resources") -> None:
        """Take the other's cluster, and what jobs hold of it. What is out of service stays so."""
        cluster = other.cluster
        # A node that is the very same object has not been discovered again.
        for rank in [r for r in self.withdrawn if cluster.nodes[r] is not self.cluster.nodes[r]]:
            del self.withdrawn[rank]
        self.cluster = cluster
        for rank in [rank for rank in self._gpu_outages if cluster.nodes[rank].is_vacant]:
            del self._gpu_outages[rank]
        self.matcher, self.state = other.matcher, other.state
        self.held, self._held_on = other.held, other._held_on
        for rank in self.withdrawn.keys() | self.ceded:
            self._withdraw_cores(rank)
        for rank in self.ceded_memory:
            self._withdraw_memory(rank)
        for rank in self.drained | self.down:
            self.state.set_available(rank, False)
        for rank in self._gpu_outages:
            self._withdraw_gpus(rank)

    def take(self, job: int, allocation: Allocation) -> None:
        self.state.take(allocation)
        self.held[job] = allocation
        for grant in allocation.grants:
            self._held_on.setdefault(grant.rank, {})[job] = allocation

    def release(self, job: int) -> None:
        self.state.release(self.held[job])
        for grant in self.held.pop(job).grants:
            del self._held_on[grant.rank][job]

    def drain(self, rank: int, why: str) -> None:
        self.drained[rank] = why
        self._update_node(rank)

    def undrain(self, rank: int) -> None:
        self.drained.pop(rank, None)
        self._update_node(rank)
        for gpu, _ in list(self._gpu_outages.get(rank, ())):
            self.set_gpu_outage(rank, gpu, "drained", None)

    def set_down(self, rank: int, why: str | None, at: float | None = None) -> None:
        if why is None:
            self.down.pop(rank, None)
            self.down_since.pop(rank, None)
        else:
            self.down[rank] = why
            if at is not None:
                self.down_since.setdefault(rank, at)
        self._update_node(rank)

    def set_gpu_outage(self, rank: int, gpu: str, state: _Outage, why: str | None) -> None:
        outages = self._gpu_outages.setdefault(rank, {})
        if why is None:
            outages.pop((gpu, state), None)
        else:
            outages[gpu, state] = why
        self._withdraw_gpus(rank)
        self.on_outage()

    def withdraw_cpus(self, rank: int, cpus: Collection[int]) -> None:
        """Stop offering the cores of CPUs that turned out to be unusable."""
        if rank >= len(self.cluster.nodes):  # reported of a node from before a restart
            return
        gone = {cpu for lost in self.withdrawn.get(rank, ()) for cpu in lost.cpus}
        if cores := self._cores_with(rank, set(cpus) - gone):
            why = "went offline or left the cpuset after discovery"
            advice = "once they are back, run `skerry rescan`"
            threads = tuple(sorted(cpu for core in cores for cpu in core.cpus))
            exclusion = Exclusion("core", len(cores), why, threads, advice=advice)
            self.withdrawn.setdefault(rank, []).append(exclusion)
            self._withdraw_cores(rank)
        self.on_outage()

    def cede(self, rank: int, cpus: Sequence[int], memory: int, why: str) -> None:
        """Leave these to other nodes, instead of what was left before. Jobs keep what they hold."""
        self.ceded.pop(rank, None)
        self.ceded_memory.pop(rank, None)
        if cores := self._cores_with(rank, set(cpus)):
            self.ceded[rank] = Exclusion("core", len(cores), why, cpus=tuple(cpus))
        if memory:
            self.ceded_memory[rank] = memory, why
        self._withdraw_cores(rank)
        self._withdraw_memory(rank)
        self.on_outage()

    def _update_node(self, rank: int) -> None:
        self.state.set_available(rank, rank not in self.down and rank not in self.drained)
        self.on_outage()

    def _cores_with(self, rank: int, cpus: set[int]) -> list[Core]:
        return [one for one in self.cluster.nodes[rank].inventory.cores if cpus & set(one.cpus)]

    def _withdraw_cores(self, rank: int) -> None:
        cpus = {cpu for out in self.cores_out(rank) for cpu in out.cpus}
        now = to_mask(core.id for core in self._cores_with(rank, cpus))
        self.state.restore(rank, cores=self.state.withdrawn(rank)[0] & ~now)
        self.state.withdraw(rank, cores=now)

    def _withdraw_memory(self, rank: int) -> None:
        amount, _ = self.ceded_memory.get(rank, (0, ""))
        whole = sum(self.cluster.nodes[rank].inventory.numa_memory)
        self.state.withdraw_memory(rank, min(amount, whole))

    def _withdraw_gpus(self, rank: int) -> None:
        _, before = self.state.withdrawn(rank)
        now = to_mask(self.gpu_outages(rank))
        self.state.restore(rank, gpus=before & ~now)
        self.state.withdraw(rank, gpus=now)
