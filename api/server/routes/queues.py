"""The routes about sharing the cluster: the queues, and what users have used."""

from typing import Annotated

import fastapi
from pydantic import Field

from skerry.api.server.routing import CallerDep, InstanceQuery, Json, ServicesDep, make_router
from skerry.scheduler.model.views.queues import QueuesView, UsageKey, UsageReportView

router = make_router("queues", "/v1")

_Moment = Annotated[float, Field(ge=0, allow_inf_nan=False, description="Seconds since 1970.")]


class _UsageQuery(InstanceQuery):
    since: _Moment | None = None
    until: _Moment | None = None
    user: str | None = None
    by: UsageKey = "user"


@router.get("/queues")
async def list_queues(
    services: ServicesDep, caller: CallerDep, query: Annotated[InstanceQuery, fastapi.Query()]
) -> Json[QueuesView]:
    """The named queues with their rules, and the caps on users. A nested instance has none."""
    return Json(services.queues.queues(caller, query.instance))


@router.get("/usage")
async def get_usage(
    services: ServicesDep, caller: CallerDep, query: Annotated[_UsageQuery, fastapi.Query()]
) -> Json[UsageReportView]:
    """Core-hours and GPU-hours held in that time, by running jobs too; the most cores first."""
    report = await services.queues.usage(
        caller, query.instance, since=query.since, until=query.until, by=query.by, user=query.user
    )
    return Json(report)
