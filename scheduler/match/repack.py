"""Moving a reservation, within its nodes, onto the cores and GPUs that others will miss least."""

from collections.abc import Callable

from skerry.jobspec.model import Request
from skerry.scheduler.match.bits import lowest
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation, Grant

# A grant, and the cores and GPUs that its node will offer -> those that it should take instead.
Choice = Callable[[Grant, int, int], tuple[int, int]]


def repack_reservation(
    matcher: Matcher, request: Request, allocation: Allocation, view: State, choose: Choice
) -> Allocation:
    """Place the request on what `choose` picks, or else return the allocation. Modifies `view`."""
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
        taken |= lowest(offered & mask & ~taken, count - taken.bit_count())
    return taken


def swapped(taken: int, offered: int, preferred: int) -> int:
    """Return as many bits as were taken, with as many preferred ones as are offered."""
    return first_of(taken.bit_count(), offered, taken & preferred, preferred, taken)
