"""The routes about sharing the cluster: the queues, and what users have used."""

from skerry.api.server.routing import Json, Router
from skerry.scheduler.model.views.queues import QueuesView, UsageReportView
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import InstanceQuery, UsageFilter

route = Router("queues")


@route("GET /v1/queues")
async def list_queues(services: Services, caller: Caller, query: InstanceQuery) -> Json[QueuesView]:
    """The named queues with their rules, and the caps on users. A nested instance has none."""
    return Json(await services.queues.queues(caller, query.instance))


@route("GET /v1/usage")
async def get_usage(
    services: Services, caller: Caller, query: UsageFilter
) -> Json[UsageReportView]:
    """Core-hours and GPU-hours held in that time, by running jobs too; the most cores first."""
    return Json(await services.queues.usage(caller, query))
