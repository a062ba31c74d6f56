"""Who holds the resource that a request is short of."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.jobspec.idset import mask_ids
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.gpus import eligible
from skerry.scheduler.match.load import DEVICE
from skerry.scheduler.match.refusal import Basis
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.model.allocation import MPS_CLIENT, Allocation, Grant, clients_of
from skerry.scheduler.why import words

Held = tuple[int | str, Allocation]  # by a job's id, or by the name of a job that is only tried
Holders = Callable[[int | None], Iterable[Held]]  # the jobs on one node, or anywhere

_MOST_NAMED = 3
_MOST_EXAMINED = 500  # a full cluster can run a hundred thousand jobs


class Holding(NamedTuple):
    """Who holds a resource, and how much."""

    largest: list[str]  # the jobs that hold most
    others: int | None  # how many more jobs hold some; None if there were too many to count
    amount: int | None  # what they all hold; None if that is not one number


def find(holders: Holders, resource: str, basis: Basis, state: ReadOnlyState) -> Holding:
    examined = list(islice(_jobs_on(holders, basis.ranks, state), _MOST_EXAMINED + 1))
    meter = _Meter(resource, basis, state)
    amounts = [(amount, job) for job, held in examined if (amount := meter.add(held))]
    amounts.sort(key=lambda pair: -pair[0])
    names = [job if isinstance(job, str) else jobid.encode(job) for _, job in amounts[:_MOST_NAMED]]
    if len(examined) > _MOST_EXAMINED:
        return Holding(names, None, None)
    return Holding(names, len(amounts) - len(names), meter.total)


def describe(holding: Holding, resource: str, *, on_one_node: bool, where: str) -> str | None:
    """Return a clause such as "24 are held by f2B7xYz", or None if no job holds any."""
    if not holding.largest:
        return None
    if holding.others is None:
        more = ["many other jobs"]
    else:
        more = [words.quantity("other job", holding.others)] if holding.others else []
    jobs = words.series(holding.largest + more)
    if holding.amount is None:
        is_the_node = resource == "node" and on_one_node
        return f"{'it runs' if is_the_node else 'the rest is held by'} {jobs}"
    amount = holding.amount
    return f"{words.bare(resource, amount)}{where} {words.verb(resource, amount)} held by {jobs}"


def _jobs_on(holders: Holders, ranks: int, state: ReadOnlyState) -> Iterator[Held]:
    if ranks >> state.site.commons & 1:
        yield from (held for held in holders(None) if held[1].pools)
        return
    seen = set()
    for held in chain.from_iterable(map(holders, ascending(ranks))):
        if held[0] not in seen:
            seen.add(held[0])
            yield held


class _Meter:
    """Adds up what jobs hold of just the things that the refusal counted, in the same unit."""

    def __init__(self, resource: str, basis: Basis, state: ReadOnlyState) -> None:
        self._resource, self._basis, self._state = resource, basis, state
        regions = state.site.region_types
        self._is_a_place = resource in ("slot", "node", "socket", "numanode", *regions)
        self._sum = 0
        self._shared: set[tuple[int, int]] = set()  # (rank, GPU): one GPU, however many shares

    @property
    def total(self) -> int | None:
        return None if self._is_a_place else self._sum + len(self._shared)

    def add(self, allocation: Allocation) -> float:
        """Count one job, and return how much it holds."""
        if self._basis.ranks >> self._state.site.commons & 1:
            suffix = f":{self._resource}"
            amount = sum(amount for vertex, amount in allocation.pools if vertex.endswith(suffix))
            self._sum += amount
            return amount
        grants = (grant for grant in allocation.grants if self._basis.ranks >> grant.rank & 1)
        return sum(map(self._add, grants))

    def _add(self, grant: Grant) -> float:
        resource, terms = self._resource, self._basis.terms
        stock = self._state.index.stocks[grant.rank]
        layout = stock.layout
        if grant.exclusive:  # It also keeps others from what has come back into service since.
            cores, gpus, slices = stock.emptied().offered()
            grant = grant._replace(
                cores=grant.cores | cores, gpus=grant.gpus | gpus, slices=grant.slices | slices
            )
        usable = eligible(layout, terms and terms.gpu, bool(terms and terms.mps))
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
                    fraction += size / (layout.gpu[gpu].memory or size)
        elif resource == "gpu-memory":
            whole = mask_ids(grant.gpus & usable.shareable)
            amount = sum(layout.gpu[gpu].memory or 0 for gpu in whole)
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
