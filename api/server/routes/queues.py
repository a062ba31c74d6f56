"""Routes about waiting and sharing: hold, release and change a job; the queues; usage."""

import sqlite3
import time
from collections import Counter
from dataclasses import replace
from math import inf
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response

from skerry.api.server import bodies
from skerry.api.server.auth import caller_of, require_admin, require_right_to_urgency
from skerry.api.server.dependencies import body_example, daemon_of, decode, read_body, reply
from skerry.api.server.lookup import (
    InstanceParameter,
    any_job,
    instance_meant,
    owned_job,
    visible_view,
)
from skerry.api.server.problems import ProblemError
from skerry.api.server.routing import make_router
from skerry.jobspec import jobid
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.model.events import JobChanged
from skerry.scheduler.model.job import DEFAULT_URGENCY, HOLD_URGENCY
from skerry.scheduler.queue.rules import Caps, Limits
from skerry.scheduler.store import usage
from skerry.scheduler.why.rules import over_limit

router = make_router("queue", "/v1")

Moment = Annotated[float | None, Query(ge=0, allow_inf_nan=False, description="Seconds since 1970")]


@router.post("/jobs/{id}/hold")
async def hold(request: Request, id: str) -> Response:
    """Keep a waiting job from starting. Its urgency becomes 0."""
    return await _change(request, owned_job(request, id), bodies.Change(HOLD_URGENCY))


@router.post("/jobs/{id}/release")
async def release(request: Request, id: str) -> Response:
    """Give a held job back the urgency that it had. Refused if it is not held.

    A job that a backup has brought back needs an admin, and gets the urgency that it had then.
    """
    row = owned_job(request, id)
    if row["unconfirmed"] is not None and row["state"] != "INACTIVE":
        return await _confirm(request, row)
    if row["urgency"] != HOLD_URGENCY or row["state"] == "INACTIVE":
        why = ": it has ended" if row["state"] == "INACTIVE" else ""
        raise ProblemError(409, f"job {jobid.encode(row['id'])} is not held{why}")
    return await _change(request, row, bodies.Change(row["unheld_urgency"] or DEFAULT_URGENCY))


@router.patch("/jobs/{id}", openapi_extra=body_example({"urgency": 8, "duration": "2h"}))
async def update(request: Request, id: str) -> Response:
    """Change a waiting job's urgency, its time limit, or both."""
    change = await decode(await read_body(request), bodies.read_change)
    row = owned_job(request, id)
    if (change.urgency or 0) > max(DEFAULT_URGENCY, row["urgency"]):
        require_right_to_urgency(request, row["parent"])
    return await _change(request, row, change)


@router.get("/queues")
async def list_queues(request: Request, instance: InstanceParameter = None) -> Response:
    """The named queues with their rules, and the caps on users. A nested instance has none."""
    daemon = daemon_of(request)
    rules = daemon.realm(instance_meant(request)).scheduler.rules
    jobs = daemon.core.active.values() if rules.queues else ()
    counts = Counter((job.attributes.queue, job.allocation is None) for job in jobs)
    queues = [
        {
            "name": queue.name,
            "default": queue.is_default,
            "requires": queue.requires,
            "defaults": {"duration": queue.duration} if queue.duration else {},
            "limits": _finite(queue.limits),
            "caps": _finite(queue.caps),
            "waiting": counts[queue.name, True],
            "running": counts[queue.name, False],
        }
        for queue in rules.queues.values()
    ]
    caps = {user: _finite(caps) for user, caps in rules.user_caps.items()}
    return reply({"queues": queues, "user_caps": caps})


@router.get("/usage")
async def show_usage(
    request: Request,
    since: Moment = None,
    until: Moment = None,
    user: str | None = None,
    by: Literal["user", "queue"] = "user",
    instance: InstanceParameter = None,
) -> Response:
    """Core-hours and GPU-hours held in that time, by running jobs too; the most cores first."""
    now = time.time()
    span = since or 0.0, now if until is None else min(until, now)
    query = usage.UsageQuery(*span, by, user, instance_meant(request))
    totals = await usage.add_up(daemon_of(request).reader.db, query)
    entries = [
        {
            "name": name,
            "jobs": len(total.jobs),
            "core_hours": total.core_seconds / 3600,
            "gpu_hours": total.gpu_seconds / 3600,
        }
        for name, total in sorted(totals.items(), key=lambda item: -item[1].core_seconds)
    ]
    return reply({"since": since, "until": query.until, "by": by, "usage": entries})


async def _confirm(request: Request, row: sqlite3.Row) -> Response:
    daemon, id = daemon_of(request), jobid.encode(row["id"])
    require_admin(request, f"release job {id}, which was restored from a backup")
    if node := daemon.running_unrecorded.get(row["id"]):
        raise ProblemError(
            409,
            f"job {id} is running on {node}, where it started after the backup was made; "
            f"let it end, or end it with `skerry undrain {node}`",
        )
    _set_unconfirmed(daemon, row, None)
    uid = caller_of(request).user.uid
    await daemon.apply(JobChanged(row["id"], time.time(), uid, row["unconfirmed"]))
    return reply(visible_view(request, any_job(request, id)))


def _set_unconfirmed(daemon: Daemon, row: sqlite3.Row, urgency: int | None) -> None:
    daemon.store.health.check_place()
    daemon.store.commit(lambda: daemon.writer.set_unconfirmed(row["id"], urgency))


async def _change(request: Request, row: sqlite3.Row, change: bodies.Change) -> Response:
    daemon, id = daemon_of(request), jobid.encode(row["id"])
    job = daemon.core.active.get(row["id"])
    if job is not None and job.allocation is None:
        if change.duration is not None:
            planner = daemon.realm(job.attributes.parent).scheduler
            if reason := over_limit(replace(job, duration=change.duration), planner):
                raise ProblemError(422, reason["message"], reason=reason)
        if change.urgency is not None and row["unconfirmed"] is not None:
            if change.urgency != HOLD_URGENCY:
                raise ProblemError(
                    409 if caller_of(request).is_admin else 403,
                    f"job {id} was restored from a backup; an admin must release it first",
                )
            _set_unconfirmed(daemon, row, HOLD_URGENCY)
        await daemon.apply(JobChanged(job.id, time.time(), caller_of(request).user.uid, *change))
        # It may have started in the meantime, or because of the change.
        if change.urgency in (None, job.urgency) and change.duration in (None, job.duration):
            return reply(visible_view(request, any_job(request, id)))
    state = "has started" if row["id"] in daemon.core.active else "has ended"
    raise ProblemError(409, f"job {id} {state}; only a waiting job can change")


def _finite(amounts: Caps | Limits | None) -> dict[str, Any]:
    return {key: most for key, most in (amounts._asdict() if amounts else {}).items() if most < inf}
