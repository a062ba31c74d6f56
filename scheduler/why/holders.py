"""Who holds the resource that a request is short of."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from skerry.jobspec import jobid
from skerry.jobspec.idset import mask_ids
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.refusal import Basis
from skerry.scheduler.match.request import DEVICE
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.match.topology import eligible
from skerry.scheduler.model.allocation import MPS_CLIENT, Allocation, Grant, clients_of
from skerry.scheduler.why import words

Held = tuple[int | str, Allocation]  # by a job's id, or by the name of a job that is only tried
Holders = Callable[[int | None], Iterable[Held]]  # the jobs on one node, or anywhere

_MOST_NAMED = 3
_MOST_EXAMINED = 500  # a full cluster can run a hundred thousand jobs


class Holding:
    """Adds up what jobs hold of just the things that a refusal counted, in the same unit."""

    def __init__(self, holders: Holders, resource: str, basis: Basis, state: ReadOnlyState) -> None:
        self._resource, self._basis, self._state = resource, basis, state
        regions = state.cluster_index.region_types
        self._is_a_place = resource in ("slot", "node", "socket", "numanode", *regions)
        self._is_above_nodes = bool(basis.ranks >> state.cluster_index.pool_rank & 1)
        self._sum = 0
        self._shared: set[tuple[int, int]] = set()  # (rank, GPU): one GPU, however many shares
        examined = list(islice(self._jobs(holders), _MOST_EXAMINED + 1))
        amounts = [(amount, job) for job, held in examined if (amount := self._count(held))]
        first = sorted(amounts, key=lambda pair: -pair[0])[:_MOST_NAMED]
        self.largest = [job if isinstance(job, str) else jobid.encode(job) for _, job in first]
        # How many more jobs hold some; None if there were too many to count.
        self._others = None if len(examined) > _MOST_EXAMINED else len(amounts) - len(first)

    def describe(self, *, on_one_node: bool, where: str) -> str | None:
        """Return a clause such as "24 are held by f2B7xYz", or None if no job holds any."""
        if not self.largest:
            return None
        resource, others, amount = self._resource, self._others, self._sum + len(self._shared)
        more = "many other jobs" if others is None else words.quantity("other job", others)
        jobs = words.series(self.largest if others == 0 else [*self.largest, more])
        if others is None or self._is_a_place:  # Then what they hold is not one number.
            is_the_node = resource == "node" and on_one_node
            return f"{'it runs' if is_the_node else 'the rest is held by'} {jobs}"
        verb = words.verb(resource, amount)
        return f"{words.bare(resource, amount)}{where} {verb} held by {jobs}"

    def _jobs(self, holders: Holders) -> Iterator[Held]:
        if self._is_above_nodes:
            yield from (held for held in holders(None) if held[1].pools)
            return
        seen = set()
        for held in chain.from_iterable(map(holders, ascending(self._basis.ranks))):
            if held[0] not in seen:
                seen.add(held[0])
                yield held

    def _count(self, allocation: Allocation) -> float:
        """Count one job, and return how much it holds."""
        if self._is_above_nodes:
            suffix = f":{self._resource}"
            amount = sum(amount for vertex, amount in allocation.pools if vertex.endswith(suffix))
            self._sum += amount
            return amount
        grants = (grant for grant in allocation.grants if self._basis.ranks >> grant.rank & 1)
        return sum(map(self._add, grants))

    def _add(self, grant: Grant) -> float:
        resource, options = self._resource, self._basis.options
        free = self._state.index.free[grant.rank]
        topo = free.topo
        if grant.exclusive:  # It also keeps others from what has come back into service since.
            cores, gpus, slices = free.emptied().offered()
            grant = grant._replace(
                cores=grant.cores | cores, gpus=grant.gpus | gpus, slices=grant.slices | slices
            )
        usable = eligible(topo, options and options.gpu, bool(options and options.mps))
        fraction = 0.0
        if resource == "core" or self._is_a_place:
            amount = grant.cores.bit_count()
        elif resource == "memory":
            amount = grant.node_memory
        elif resource == "gpu":
            amount = (grant.gpus & usable.gpus).bit_count()
            if self._basis.key == DEVICE:
                amount += (grant.slices & usable.slices).bit_count()
            for gpu, size in grant.gpu_shares:
                if usable.gpus >> gpu & 1:
                    self._shared.add((grant.rank, gpu))
                    fraction += size / (topo.gpu[gpu].memory or size)
        elif resource == "gpu-memory":
            whole = mask_ids(grant.gpus & usable.shareable)
            amount = sum(topo.gpu[gpu].memory or 0 for gpu in whole)
            amount += sum(size for gpu, size in grant.gpu_shares if usable.shareable >> gpu & 1)
        elif resource == MPS_CLIENT:
            pools = dict(grant.pools)
            amount = sum(pools.get(clients_of(gpu), 0) for gpu in mask_ids(usable.through_mps))
        elif resource == "mig" or resource.startswith("mig-"):
            slices = usable.slices if resource == "mig" else usable.profiles.get(resource, 0)
            amount = (grant.slices & slices).bit_count()
        else:
            amount = dict(grant.pools).get(resource, 0)
        self._sum += amount
        return amount + fraction
