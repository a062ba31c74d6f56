"""Routes about the cluster: the resource listing, drain and undrain."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from skerry.api.server import bodies
from skerry.api.server.auth import require_admin
from skerry.api.server.exchange import (
    body_example,
    daemon_of,
    decode,
    instance_of,
    read_body,
    replies_with,
    reply,
)
from skerry.api.server.lookup import node_rank
from skerry.api.text import render_resources
from skerry.scheduler import listing
from skerry.scheduler.graph import jgf, rset
from skerry.scheduler.messages import NodeDrained

router = APIRouter(prefix="/v1", tags=["resources"])


@router.get("/resources", **replies_with("application/json", "text/plain"))
async def resources(
    request: Request, format: Literal["json", "R", "jgf", "text"] = "json"
) -> Response:
    """Nodes, cores, GPUs and MIG slices: what is free, and what is excluded and why."""
    if format in ("R", "jgf"):
        encode = rset.encode if format == "R" else jgf.encode
        return reply(await asyncio.to_thread(encode, daemon_of(request).cluster))
    if format == "text":
        return PlainTextResponse(render_resources(instance_of(request).listing()))
    return reply(instance_of(request).listing())


@router.post(
    "/nodes/{name}/drain", openapi_extra=body_example({"reason": "a bad fan"}, required=False)
)
async def drain(request: Request, name: str) -> Response:
    """Start no more jobs on the node. Those that run there carry on."""
    require_admin(request, "drain a node")
    why = await decode(await read_body(request), bodies.read_drain_reason)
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
    return reply(listing.node_entry(daemon_of(request).core.planner.resources, rank))
