"""Whose memory a part counts against, and in which order the kernel kills when that runs out.

It kills the process with the most points: the thousandths of that memory that the process holds,
plus its `oom_score_adj`. So a job that asked for none starts with as many points as one that asked
can reach. An instance does the same within the points that its owner may reach.
"""

import math

from skerry.scheduler.model.parts import MemoryClaim, NodeLaunch

_FIRST = 1000
_UNCHARGED = 32 << 20  # Shared libraries count for points, but may not against a job's limit.
_DAEMON = 1 << 30  # While it is smaller, any job is killed before it.


Claims = tuple[MemoryClaim, ...]  # The last is the job's own, in the instances of the others.


def claims_of(launch: NodeLaunch) -> Claims:
    owners, grant = launch.owners, launch.grant
    if owners and owners[-1].owner == launch.key.job:
        return owners
    return *owners, MemoryClaim(grant.memory, grant.exclusive)


def shared_limits(claims: Claims, node_memory: int) -> list[MemoryClaim]:
    """Those of instances that are smaller than what is around them."""
    limits, size = [], node_memory or math.inf
    for claim in claims:
        if claim.owner and 0 < claim.memory < size:
            limits.append(claim)
            size = claim.memory
    return limits


def oom_score(claims: Claims, node_memory: int) -> int:
    """The job's `oom_score_adj`.

    It is negative where the usual range is too narrow. A shepherd that may not set that raises the
    rest of the instance instead.
    """
    score, size = _FIRST, node_memory
    for memory, exclusive, *_ in claims:
        if memory and not exclusive:  # else there is nobody to be killed in its place
            score -= _points(memory + _UNCHARGED, size)
        size = memory or size
    # What a job books in an instance that asked for none is not kept from the jobs outside.
    is_booked = all(claim.memory for claim in claims)
    return min(score, _points(_DAEMON, node_memory)) if is_booked else score


def _points(memory: int, size: int) -> int:
    return -(-_FIRST * memory // max(size, 1))
