"""Routes about the cluster: the resource listing, drain and undrain."""

import asyncio
from math import inf
from typing import Literal

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from skerry.api.server.auth import require_admin
from skerry.api.server.body_limits import read_body
from skerry.api.server.dependencies import body_example, daemon_of, instance_of, reply
from skerry.api.server.lookup import InstanceParameter, instance_meant, node_rank, path_to
from skerry.api.server.routing import Body, make_router, parse_body
from skerry.api.text.resource_text import render_resources
from skerry.jobspec import hostlist, jobid
from skerry.scheduler import listing
from skerry.scheduler.graph import jgf, rset
from skerry.scheduler.model.events import NodeDrained
from skerry.scheduler.service import limits

router = make_router("resources", "/v1")


@router.get("/resources")
async def resources(
    request: Request,
    format: Literal["json", "R", "jgf", "text"] = "json",
    instance: InstanceParameter = None,
) -> Response:
    """Nodes, cores, GPUs and MIG slices: what is free, and what is excluded and why."""
    parent = instance_meant(request)
    planner = daemon_of(request).realm(parent).scheduler
    if format in ("R", "jgf"):
        encode = rset.encode if format == "R" else jgf.encode
        return reply(await asyncio.to_thread(encode, planner.resources.cluster))
    if parent:
        body = listing.of_planner(planner, rehearsal=instance_of(request).rehearsal)
        body["instance"] = jobid.encode(parent)
    else:
        body = instance_of(request).listing()
    return PlainTextResponse(render_resources(body)) if format == "text" else reply(body)


@router.get("/instance")
async def show_instance(request: Request, instance: InstanceParameter = None) -> Response:
    """The instance that the caller is talking to. The top one has no id, and depth 0."""
    parent, daemon = instance_meant(request), daemon_of(request)
    nodes = daemon.realm(parent).scheduler.resources.cluster.nodes
    path, end = path_to(request, parent), daemon.core.table.end_of(parent)
    return reply(
        {
            "id": jobid.encode(parent) if parent else None,
            "name": daemon.core.active[parent].attributes.name if parent else None,
            "depth": len(path),
            "path": jobid.encode_all(path),
            "expiration": None if end == inf else end,
            "nodes": hostlist.encode([node.name for node in nodes]),
            "rehearsal": instance_of(request).rehearsal,
        }
    )


class Drain(Body):
    reason: str | None = Field(None, max_length=limits.DRAIN_REASON)


@router.post(
    "/nodes/{name}/drain", openapi_extra=body_example({"reason": "a bad fan"}, required=False)
)
async def drain(request: Request, name: str) -> Response:
    """Start no more jobs on the node. Those that run there carry on."""
    require_admin(request, "drain a node")
    why = parse_body(Drain, await read_body(request)).reason or "no reason was given"
    rank = node_rank(request, name)
    await daemon_of(request).apply(NodeDrained(rank, why))
    return _entry(request, rank)


@router.post("/nodes/{name}/undrain")
async def undrain(request: Request, name: str) -> Response:
    require_admin(request, "undrain a node")
    rank = node_rank(request, name)
    await instance_of(request).undrain(rank)
    return _entry(request, rank)


def _entry(request: Request, rank: int) -> Response:
    return reply(listing.node_entry(daemon_of(request).core.scheduler.resources, rank))
