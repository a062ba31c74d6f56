"""The routes about hardware: the listing of resources, the caller's instance, and each node."""

from typing import Annotated, Literal

import fastapi
from fastapi.responses import PlainTextResponse
from pydantic import Field

from skerry.api.server.routing import (
    Body,
    CallerDep,
    InstanceQuery,
    Json,
    OptionalCallerDep,
    ServicesDep,
    Within,
    body,
    make_router,
)
from skerry.api.text.resource_text import render_resources
from skerry.jobspec.rset import ResourceSet
from skerry.scheduler.model.views import nodes as views
from skerry.scheduler.service import limits

router = make_router("resources", "/v1")


class ResourcesQuery(InstanceQuery):
    """The parameters of a listing."""

    format: Literal["json", "R", "jgf", "text"] = "json"
    """Besides the listing, there are Flux's R, Fluxion's graph, and text for people."""


class DrainRequest(Body, json_schema_extra={"examples": [{"reason": "a bad fan"}]}):
    """Why a node is drained."""

    reason: str | None = Field(None, max_length=limits.DRAIN_REASON)


@router.get("/resources")
async def list_resources(
    services: ServicesDep,
    caller: OptionalCallerDep,
    query: Annotated[ResourcesQuery, fastapi.Query()],
) -> (
    Json[views.ResourceListingView] | Json[ResourceSet] | Json[views.GraphView] | PlainTextResponse
):
    """Nodes, cores, GPUs and MIG slices: what is free, and what is excluded and why.

    By default it needs no token from a client on the daemon's machine; see `--open-resources`.
    """
    match query.format:
        case "json":
            return Json(services.nodes.resources(caller, query.instance))
        case "R":
            return Json(await services.nodes.resource_set(caller, query.instance))
        case "jgf":
            return Json(await services.nodes.graph(caller, query.instance))
        case "text":
            listing = services.nodes.resources(caller, query.instance)
            return PlainTextResponse(render_resources(listing))


@router.get("/instance")
async def get_instance(
    services: ServicesDep, caller: CallerDep, query: Within
) -> Json[views.InstanceView]:
    """The instance that the caller is talking to. The top one has no id, and depth 0."""
    return Json(services.nodes.instance(caller, query.instance))


@router.get("/nodes/{name}")
async def get_node(
    services: ServicesDep, caller: CallerDep, name: str, query: Within
) -> Json[views.NodeWithJobsView]:
    """The node as `/v1/resources` has it, and the jobs that hold its hardware."""
    return Json(services.nodes.node(caller, name, query.instance))


@router.post("/nodes/{name}/drain")
async def drain_node(
    services: ServicesDep,
    caller: CallerDep,
    name: str,
    drain: Annotated[DrainRequest, body(DrainRequest, required=False)],
) -> Json[views.NodeView]:
    """Start no more jobs on the node. Those that run there carry on."""
    return Json(await services.nodes.drain(caller, name, drain.reason))


@router.post("/nodes/{name}/undrain")
async def undrain_node(services: ServicesDep, caller: CallerDep, name: str) -> Json[views.NodeView]:
    """Put the node and its drained GPUs back in service."""
    return Json(await services.nodes.undrain(caller, name))


@router.post("/nodes/{name}/rescan")
async def rescan_node(services: ServicesDep, caller: CallerDep, name: str) -> Json[views.NodeView]:
    """Discover the node's hardware again. Its jobs carry on. 409 in a rehearsal."""
    return Json(await services.nodes.rescan(caller, name))


@router.delete("/nodes/{name}", responses={202: {"description": "It goes once its jobs end."}})
async def remove_node(services: ServicesDep, caller: CallerDep, name: str) -> Json[views.NodeView]:
    """Take an agent's node out of the cluster for good. If it is down, its jobs fail now.

    409 if it is connected and runs jobs, or is the daemon's own.
    """
    node = await services.nodes.remove(caller, name)
    return Json(node, 200 if node["state"] == "removed" else 202)
