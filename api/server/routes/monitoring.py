"""Routes for watching the cluster: metrics, and one node with the jobs on it."""

from fastapi import Request, Response

from skerry.api.server import page_map
from skerry.api.server.dependencies import daemon_of, instance_of, reply
from skerry.api.server.lookup import InstanceParameter, instance_meant
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.jobspec.wording import quote

router = make_router("resources")


@router.get("/metrics", tags=["service"])
async def metrics(request: Request) -> Response:
    """For Prometheus. A read-only token will do."""
    from skerry.api.server.metrics import scrape  # A daemon that nobody scrapes never loads it.

    body = await scrape(instance_of(request))
    return Response(body, media_type="text/plain; version=0.0.4; charset=utf-8")


@router.get("/v1/nodes/{name}", tags=["resources"])
async def show_node(request: Request, name: str, instance: InstanceParameter = None) -> Response:
    """The node as `/v1/resources` has it, and the jobs that hold its parts."""
    found = page_map.nodes(daemon_of(request), instance_meant(request), [name])
    if not found:
        raise ProblemError(404, f"there is no node {quote(name)}; /v1/resources lists them")
    return reply(found[0] | {"rehearsal": instance_of(request).rehearsal})
