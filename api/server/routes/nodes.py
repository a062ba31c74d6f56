"""The routes about hardware: the listing of resources, the caller's instance, and each node."""

import asyncio
from typing import Literal

from starlette.responses import PlainTextResponse

from skerry.api.server.bodies import DrainRequest
from skerry.api.server.routing import Json, JsonStream, Router, in_slices
from skerry.api.text.resource_text import render_resources
from skerry.jobspec.rset import ResourceSet
from skerry.scheduler.model.views import nodes as views
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import InstanceQuery

route = Router("resources")


class ResourcesQuery(InstanceQuery):
    """The parameters of a listing."""

    format: Literal["json", "R", "jgf", "text"] = "json"
    """Besides the listing, there are Flux's R, Fluxion's graph, and text for people."""


@route("GET /v1/resources")
async def list_resources(
    services: Services, caller: Caller | None, query: ResourcesQuery
) -> (
    Json[views.ResourceListingView]
    | Json[ResourceSet]
    | JsonStream[views.GraphView]
    | PlainTextResponse
):
    """Nodes, cores, GPUs and MIG slices: what is free, and what is excluded and why.

    By default it needs no token from a client on the daemon's machine; see `--open-resources`.
    """
    if query.format == "R":
        return Json(await services.nodes.resource_set(caller, query.instance))
    if query.format == "jgf":
        return JsonStream(in_slices({"graph": services.nodes.graph(caller, query.instance)}))
    listing = await services.nodes.resources(caller, query.instance)
    if query.format == "text":
        return PlainTextResponse(await asyncio.to_thread(render_resources, listing))
    return await Json.sliced(listing)


@route("GET /v1/instance")
async def get_instance(
    services: Services, caller: Caller, query: InstanceQuery
) -> Json[views.InstanceView]:
    """The instance that the caller is talking to. The top one has no id, and depth 0."""
    return Json(services.nodes.instance(caller, query.instance))


@route("GET /v1/nodes/{name}")
async def get_node(
    services: Services, caller: Caller, name: str, query: InstanceQuery
) -> Json[views.NodeWithJobsView]:
    """The node as `/v1/resources` has it, and the jobs that hold its hardware."""
    return Json(services.nodes.node(caller, name, query.instance))


@route("POST /v1/nodes/{name}/drain", admin_to="drain a node")
async def drain_node(
    services: Services, caller: Caller, name: str, drain: DrainRequest
) -> Json[views.NodeView]:
    """Start no more jobs on the node. Those that run there carry on."""
    return Json(await services.nodes.drain(caller, name, drain.reason))


@route("POST /v1/nodes/{name}/undrain")
async def undrain_node(services: Services, caller: Caller, name: str) -> Json[views.NodeView]:
    """Put the node and its drained GPUs back in service."""
    return Json(await services.nodes.undrain(caller, name))


@route("POST /v1/nodes/{name}/rescan")
async def rescan_node(services: Services, caller: Caller, name: str) -> Json[views.NodeView]:
    """Discover the node's hardware again. Its jobs carry on. 409 in a rehearsal."""
    return Json(await services.nodes.rescan(caller, name))


@route("DELETE /v1/nodes/{name}", accepted="It goes once its jobs end.")
async def remove_node(services: Services, caller: Caller, name: str) -> Json[views.NodeView]:
    """Take an agent's node out of the cluster for good. If it is down, its jobs fail now.

    It needs an admin, as every change to a node does. 409 if the node is connected and runs jobs,
    or is the daemon's own.
    """
    node = await services.nodes.remove(caller, name)
    return Json(node, 200 if node["state"] == "removed" else 202)
