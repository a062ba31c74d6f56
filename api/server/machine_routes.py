"""Routes that look at the hardware as it is now: a job's processes, and rescans."""

from fastapi import APIRouter, Request, Response

from skerry.api.server.auth import require_admin
from skerry.api.server.exchange import instance_of, reply
from skerry.api.server.lookup import node_rank, owned_job
from skerry.api.server.problems import ProblemError
from skerry.scheduler import listing
from skerry.scheduler.job_view import view
from skerry.scheduler.watch import processes as live

router = APIRouter(prefix="/v1")


@router.get("/jobs/{id}/processes", tags=["jobs"])
async def processes(request: Request, id: str) -> Response:
    """The CPUs and GPUs that each of the job's processes is on, its placement, and its usage."""
    instance, row = instance_of(request), owned_job(request, id)
    daemon, watch = instance.daemon, instance.machine.gpus if instance.machine else None
    job = view(daemon, row)
    found = await live.describe(row["id"], job, daemon.cluster, instance.runner, watch)
    return reply(found | {"rehearsal": instance.rehearsal})


@router.post("/nodes/{name}/rescan", tags=["resources"])
async def rescan(request: Request, name: str) -> Response:
    """Discover the node's hardware again. Jobs that run there carry on."""
    require_admin(request, "rescan a node")
    instance, rank = instance_of(request), node_rank(request, name)
    if instance.machine is None:
        raise ProblemError(409, "a rehearsal has no hardware to rescan; restart it to change it")
    await instance.machine.rescan()
    return reply(listing.node_entry(instance.daemon.core.planner.resources, rank))
