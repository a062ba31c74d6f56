"""Routes that look at the hardware as it is now: rescans, and nodes that leave."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request, Response

from skerry.api.server.auth import require_admin
from skerry.api.server.dependencies import instance_of, reply
from skerry.api.server.lookup import node_rank
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.scheduler import listing
from skerry.scheduler.fleet.hub.remote_node import NodeError

router = make_router("resources", "/v1")


@router.post("/nodes/{name}/rescan", tags=["resources"])
async def rescan(request: Request, name: str) -> Response:
    """Discover the node's hardware again. Jobs that run there carry on."""
    require_admin(request, "rescan a node")
    instance, rank = instance_of(request), node_rank(request, name)
    with _as_conflict():
        await instance.rescan(rank)
    return reply(listing.node_entry(instance.daemon.core.scheduler.resources, rank))


@router.delete("/nodes/{name}", tags=["resources"])
async def remove(request: Request, name: str) -> Response:
    """Take an agent's node out of the cluster for good. If it is down, its jobs fail now."""
    require_admin(request, "remove a node")
    instance, rank = instance_of(request), node_rank(request, name)
    entry = listing.node_entry(instance.daemon.core.scheduler.resources, rank)
    with _as_conflict():
        is_gone = await instance.remove(rank)
    if is_gone:
        return reply(entry | {"state": "removed", "reason": None})
    why = "it is removed once the jobs that had a part there have ended"
    return reply(entry | {"state": "down", "reason": why}, 202)


@contextmanager
def _as_conflict() -> Iterator[None]:
    try:
        yield
    except NodeError as error:
        raise ProblemError(409, str(error)) from None
