"""The cluster after every job with a time limit has ended, and reservations that must wait longer.

A job that waits for jobs without a limit has no known start, but it still claims exact resources,
on the freest nodes. Later jobs without a limit may not take them, and the claim moves only to
resources of which no more is still held. So what it waits for never grows, and it cannot starve.
A wide job that counts describe gets its claim from `Readiness` instead, which keeps the same rule.
"""

from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain, islice
from math import inf

from skerry.jobspec.model import Request
from skerry.scheduler.match.bits import ascending, lowest
from skerry.scheduler.match.compiled import CompiledRequest
from skerry.scheduler.match.free import BookingError, FreeResources
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.policy import freest_buckets
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation, Grant

_EFFORT_OF_JOB = 0.8  # of applying a start or an exit
_EFFORT_OF_MATCHING = 1.5  # on one node
# A grant, and the cores and GPUs that its node will offer -> those that it should take instead.
Choice = Callable[[Grant, int, int], tuple[int, int]]


class OpenEnded:
    """What jobs without a limit hold, and what waiting jobs have claimed of it.

    `catch_up` must have ended before it is asked anything, or given a promise.
    """

    def __init__(self, matcher: Matcher, state: State) -> None:
        self._matcher, self._live = matcher, state
        self._empty = state.emptied()
        self._lasting = state.emptied()  # with only the jobs that have no limit
        self._holders: dict[int, dict[int, Grant]] = {}  # those jobs, by rank
        # Applied only when needed, so that a job that comes and goes in between costs nothing.
        self._arrivals: OrderedDict[int, Allocation] = OrderedDict()
        self._departures: list[tuple[int, Allocation]] = []
        self._promised: tuple[State, State] | None = None  # both, less what is reserved for good
        self._claims: dict[int, tuple[Request, Allocation]] = {}
        self._earlier_claims = self._claims.copy()
        self._claimed_under = state.outages
        self.effort = self.upkeep = 0.0  # as in `Running`

    def copy(self, state: State) -> "OpenEnded":
        """Return the same jobs and claims over the live state, or over a copy of it."""
        twin = copy(self)
        if state is not self._live:
            twin._live, twin._empty, twin._lasting = state, self._empty.copy(), self._lasting.copy()
            twin._holders = {rank: jobs.copy() for rank, jobs in self._holders.items()}
            twin._arrivals, twin._departures = self._arrivals.copy(), self._departures.copy()
        if self._promised:
            twin._promised = self._promised[0].copy(), self._promised[1].copy()
        twin._claims = self._claims.copy()
        return twin

    def add(self, job: int, allocation: Allocation) -> None:
        self._arrivals[job] = allocation
        if self._promised:
            _deduct(self._promised[1], allocation)

    def remove(self, job: int, allocation: Allocation) -> None:
        if self._arrivals.pop(job, None) is None:
            self._departures.append((job, allocation))

    def clear(self) -> None:
        self._promised = None
        if self._claims:
            self._earlier_claims, self._claims = self._claims, {}

    @property
    def behind(self) -> float:
        """About what effort `catch_up` will take."""
        return (len(self._arrivals) + len(self._departures)) * _EFFORT_OF_JOB

    def catch_up(self) -> Iterator[None]:
        """Apply the starts, exits and outages since the last call, with a pause after each."""
        if self._empty.outages is not self._live.outages:
            self._empty.adopt(self._live.outages)
            self._lasting.adopt(self._live.outages)
        while self._departures or self._arrivals:
            if self._departures:
                job, allocation = self._departures.pop()
                self._lasting.release(allocation)
                for grant in allocation.grants:
                    del self._holders[grant.rank][job]
            else:
                job, allocation = self._arrivals.popitem(last=False)
                self._lasting.take(allocation)
                for grant in allocation.grants:
                    self._holders.setdefault(grant.rank, {})[job] = grant
            self.upkeep += _EFFORT_OF_JOB
            yield

    def promise(self, allocation: Allocation) -> None:
        """Note a reservation that has no end."""
        for state in self._unpromised():
            _deduct(state, allocation)

    def in_service(self, request: Request, compiled: CompiledRequest) -> bool:
        self._count_match(compiled)
        return self._matcher.fits(request, self._empty)

    def may_have_a_start(self, request: Request, duration: float) -> bool:
        state = self._promised[1] if duration == inf and self._promised else self._lasting
        return self._matcher.fits(request, state)

    def claim(
        self, job: int, request: Request, compiled: CompiledRequest
    ) -> Generator[None, None, Allocation]:
        """Claim resources for the job; none if earlier reservations have claimed too much.

        It pauses after each match, and nothing may change in a pause.
        """
        ultimate, final = self._unpromised()
        if self._claimed_under is not self._live.outages:
            self._earlier_claims, self._claimed_under = {}, self._live.outages
        if not self._matcher.fits(request, ultimate):
            return Allocation(())
        self._count_match(compiled)
        yield
        allocation = yield from self._freest(request, compiled, ultimate, final)
        self._count_match(compiled)
        yield
        asked, earlier = self._earlier_claims.get(job, (None, allocation))
        # On a tie the fresh choice wins, since a restart would make that one too.
        stays = asked == request and self._still_held(earlier) < self._still_held(allocation)
        if stays and _is_free(earlier, ultimate):
            allocation = earlier
        self._claims[job] = request, allocation
        self.promise(allocation)
        return allocation

    def _freest(
        self, request: Request, compiled: CompiledRequest, ultimate: State, final: State
    ) -> Generator[None, None, Allocation]:
        """Match as if the fewest nodes, freest first, had been vacated."""
        remaining = self._by_freedom(compiled, ultimate, final)
        ranks = [final.cluster_index.pool_rank]

        def vacated(count: int) -> State:
            ranks.extend(islice(remaining, max(count + 1 - len(ranks), 0)))
            view = final.copy()
            for rank in ranks[: count + 1]:
                view.index.put(rank, ultimate.index.free[rank])
            return view

        too_few = compiled.fewest_nodes - 1
        count, found = too_few + 1, None
        while found is None or count > too_few:
            view = vacated(count)
            if allocation := self._matcher.match(request, view):
                found, enough = (allocation, view), count
            elif found is None and count >= len(ranks):
                return Allocation(())  # the search of a composite request gave up
            else:
                too_few = count
            count = (too_few + enough) // 2 if found else count * 2 + 1
            self._count_match(compiled)
            yield
        choose = partial(self._least_missed, final)
        return repack_reservation(self._matcher, request, *found, choose)

    def _by_freedom(
        self, compiled: CompiledRequest, ultimate: State, final: State
    ) -> Iterator[int]:
        chunks = [chunk for chunk, _ in compiled.demands]
        useful = 0
        for chunk in chunks:
            useful |= chunk.hosts & ultimate.index.nodes_in(chunk.buckets)
        index = final.index
        gpus_first = any(chunk.unit.gpus for chunk in chunks)
        buckets = freest_buckets(index, index.grid.all, gpus_first=gpus_first)
        freest = chain.from_iterable(ascending(index.nodes[b] & useful) for b in buckets)
        return chain(freest, ascending(compiled.allowed & ~useful))  # A whole rack needs those too.

    def _least_missed(self, final: State, grant: Grant, cores: int, gpus: int) -> tuple[int, int]:
        holders = [held for _, held in sorted(self._holders.get(grant.rank, {}).items())]
        avail, live = final.index.free[grant.rank], self._live.index.free[grant.rank]
        return least_missed(grant, cores, gpus, avail, live, holders)

    def _still_held(self, allocation: Allocation) -> tuple[int, int, int]:
        devices = cores = memory = 0
        for grant in allocation.grants:
            avail = self._lasting.index.free[grant.rank]
            devices += ((grant.gpus | grant.shared_gpus) & ~avail.gpus).bit_count()
            devices += (grant.slices & ~avail.slices).bit_count()
            cores += (grant.cores & ~avail.cores).bit_count()
            memory += max(grant.node_memory - avail.memory, 0)
        return devices, cores, memory

    def _unpromised(self) -> tuple[State, State]:
        if self._promised is None:
            self._promised = self._empty.copy(), self._lasting.copy()
        return self._promised

    def _count_match(self, compiled: CompiledRequest) -> None:
        self.effort += (2 + compiled.fewest_nodes) * _EFFORT_OF_MATCHING


def least_missed(
    grant: Grant,
    cores: int,
    gpus: int,
    final: FreeResources,
    live: FreeResources,
    holders: Sequence[Grant],
) -> tuple[int, int]:
    """Choose among the cores and GPUs for a claim, given what the holders without a limit leave.

    It gathers what the job lacks as that comes free, but leaves the cores that it does not.
    """
    count, gpus = grant.cores.bit_count(), swapped(grant.gpus, gpus, final.gpus)
    if (final.cores & cores).bit_count() < count:
        return first_of(count, cores, final.cores, *(held.cores for held in holders)), gpus
    wanted, slices = gpus | grant.shared_gpus, grant.slices
    awaited = [h for h in holders if (h.gpus | h.shared_gpus) & wanted or h.slices & slices]
    if grant.node_memory > final.memory:
        awaited += [held for held in holders if held.node_memory]
    busy = final.cores & ~live.cores
    return first_of(count, cores, *(held.cores for held in awaited), busy, final.cores), gpus


def _deduct(state: State, allocation: Allocation) -> None:
    for grant in state.cluster_index.bookings(allocation):
        state.index.put(grant.rank, state.index.free[grant.rank].allocate(grant))


def _is_free(allocation: Allocation, state: State) -> bool:
    try:
        state.copy().take(allocation)
    except BookingError:
        return False
    return True


def repack_reservation(
    matcher: Matcher, request: Request, allocation: Allocation, view: State, choose: Choice
) -> Allocation:
    """Move a reservation, within its nodes, onto what `choose` picks if it can. Modifies `view`."""
    nodes, differs = 0, False
    for grant in allocation.grants:
        nodes |= 1 << grant.rank
        if grant.exclusive:
            continue
        avail = view.index.free[grant.rank]
        cores, gpus = choose(grant, *avail.offered()[:2])
        differs |= (cores, gpus) != (grant.cores, grant.gpus)
        if grant.gpu_shares:
            gpus = avail.gpus
        view.index.put(grant.rank, avail._replace(cores=cores, gpus=gpus))
    return (differs and matcher.match(request, view, nodes)) or allocation


def first_of(count: int, offered: int, *preferences: int) -> int:
    """Return that many of the offered bits, from each mask in turn."""
    taken = 0
    for mask in (*preferences, offered):
        missing, here = count - taken.bit_count(), offered & mask & ~taken
        if here.bit_count() >= missing:
            return taken | lowest(here, missing)
        taken |= here
    return taken


def swapped(taken: int, offered: int, preferred: int) -> int:
    """Return as many bits as were taken, with as many preferred ones as are offered."""
    return first_of(taken.bit_count(), offered, taken & preferred, preferred, taken)
