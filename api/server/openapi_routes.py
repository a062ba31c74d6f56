"""What each route takes and gives. Routes read and write bytes, so FastAPI cannot tell."""

from typing import NamedTuple

from skerry.api.server.openapi_jobs import CAPS, ROLE, TOKEN, USER
from skerry.api.server.openapi_parts import (
    JOB_ID,
    MOMENT,
    REHEARSAL,
    WARNINGS,
    Json,
    by_name,
    closed,
    listed,
    one_of,
    or_null,
    record,
    ref,
    value,
)
from skerry.scheduler.model.job import MAX_URGENCY
from skerry.scheduler.service import limits

JSON = "application/json"


class Reply(NamedTuple):
    description: str
    content: dict[str, Json]  # schemas, by media type


def _json(description: str, schema: Json) -> Reply:
    return Reply(description, {JSON: schema})


def _text(description: str, media_type: str, example: str) -> Reply:
    return Reply(description, {media_type: value(example)})


def _bytes(description: str, media_type: str, example: str) -> Reply:
    return Reply(description, {media_type: value(example, contentMediaType=media_type)})


def _statuses(description: str, **more: Json) -> Reply:
    unknown = listed(value("f2"), "Ids that name no job, as they were written", shown=False)
    return _json(
        description, record({"jobs": listed(ref("JobStatus")), "unknown": unknown, **more})
    )


def _some(items: Json, most: int) -> Json:
    return listed(items, minItems=1, maxItems=most)


def _selection(**more: Json) -> Json:
    by_ids = closed({"ids": listed(JOB_ID, maxItems=limits.MANY_IDS)}, more)
    whose = value("ada", "By default the caller; * is everyone")
    return {"anyOf": [by_ids, closed({"tag": value("sweep")}, {"user": whose, **more})]}


_JOB, _NODE = _json("The job.", ref("Job")), _json("The node.", ref("Node"))
_OUTPUT = _bytes("What its tasks wrote.", "application/octet-stream", "epoch 1: loss 0.42\n")
_SLOT = {"type": "slot", "count": 1, "label": "task", "with": [{"type": "core", "count": 4}]}
_STORED = {
    "version": 1,
    "resources": [_SLOT],
    "tasks": [{"command": ["python", "train.py"], "slot": "task", "count": {"per_slot": 1}}],
    "attributes": {"system": {"duration": 7200}},
}
_EVENT = '{"job":"f2B7xYz","timestamp":1893456000.5,"name":"start","context":{}}'

REPLIES: dict[str, Reply] = {
    "POST /v1/jobs": _json("The job, which is on disk.", ref("Job")),
    "POST /v1/jobs/bulk": _json(
        "Their ids, in order.", record({"ids": listed(JOB_ID), "warnings": WARNINGS})
    ),
    "POST /v1/fit": _json(
        "One result for each.", record({"fits": value(True), "results": listed(ref("Trial"))})
    ),
    "POST /v1/jobs/status": _statuses("How they stand."),
    "POST /v1/jobs/wait": _statuses("How they stand.", done=value(False, "False: the time is up")),
    "POST /v1/jobs/cancel": _statuses("How they stand.", canceled=value(1)),
    "GET /v1/jobs": _json(
        "A page of jobs.",
        record(
            {
                "jobs": listed(ref("Job")),
                "next": or_null(value("f2B7xYz", "The `cursor` of the next page"), shown=False),
                "rehearsal": REHEARSAL,
            }
        ),
    ),
    "GET /v1/jobs/{id}": _JOB,
    "PATCH /v1/jobs/{id}": _JOB,
    "POST /v1/jobs/{id}/cancel": _JOB,
    "POST /v1/jobs/{id}/acknowledge": _JOB,
    "POST /v1/instance/failures/reap": _json("An empty object.", record({})),
    "GET /v1/instance/failures": _json(
        "Null where the instance has no script.",
        record({"failures": or_null(listed(ref("Failure")))}),
    ),
    "POST /v1/jobs/{id}/hold": _JOB,
    "POST /v1/jobs/{id}/release": _JOB,
    "GET /v1/jobs/{id}/jobspec": _json(
        "As it is stored.", ref("jobspec") | {"examples": [_STORED]}
    ),
    "GET /v1/jobs/{id}/R": _json("Its grant.", ref("R")),
    "GET /v1/jobs/{id}/attempts": _json("Its runs.", record({"attempts": listed(ref("Attempt"))})),
    "GET /v1/jobs/{id}/eventlog": _text(
        "Flux's RFC 18.", "application/x-ndjson", '{"timestamp":1893456000.5,"name":"alloc"}\n'
    ),
    "GET /v1/jobs/{id}/stdout": _OUTPUT,
    "GET /v1/jobs/{id}/stderr": _OUTPUT,
    "GET /v1/jobs/{id}/processes": _json(
        "As they are now.",
        record(
            {
                "placement": listed(ref("Placement")),
                "processes": listed(ref("Process")),
                "usage": ref("Usage"),
                "rehearsal": REHEARSAL,
            }
        ),
    ),
    "GET /v1/queues": _json(
        "The queues.",
        record(
            {
                "queues": listed(ref("Queue")),
                "user_caps": by_name(CAPS, "By user", {"ada": {"gpus": 8}}),
            }
        ),
    ),
    "GET /v1/usage": _json(
        "The totals.",
        record(
            {
                "since": or_null(MOMENT, shown=False),
                "until": MOMENT,
                "by": one_of(("user", "queue")),
                "usage": listed(
                    record(
                        {
                            "name": or_null(USER),
                            "jobs": value(12),
                            "core_hours": value(96.5),
                            "gpu_hours": value(24.0),
                        }
                    )
                ),
            }
        ),
    ),
    "GET /v1/events": _text(
        "Server-sent events. Each `data` has the schema Event.",
        "text/event-stream",
        f"id: CURSOR\ndata: {_EVENT}\n\n",
    ),
    "GET /v1/resources": Reply(
        "The listing, or with `format`, R, a graph or text.",
        {
            JSON: {"anyOf": [ref("Resources"), ref("R"), ref("Graph")]},
            "text/plain": value("1 node: 2 of 2 cores free, 1 of 1 GPU free\n"),
        },
    ),
    "GET /v1/instance": _json(
        "The instance.",
        record(
            {
                "id": or_null(JOB_ID),
                "name": or_null(value("sweep.sh")),
                "depth": value(1),
                "path": listed(JOB_ID, "The owners, from the top down"),
                "expiration": or_null(MOMENT),
                "nodes": value("node[0-3]", "A hostlist"),
                "rehearsal": REHEARSAL,
            }
        ),
    ),
    "GET /v1/nodes/{name}": _json("The node.", ref("NodeWithJobs")),
    "POST /v1/nodes/{name}/drain": _NODE,
    "POST /v1/nodes/{name}/undrain": _NODE,
    "POST /v1/nodes/{name}/rescan": _NODE,
    "DELETE /v1/nodes/{name}": _json("The node as it was.", ref("Node")),
    "GET /v1/whoami": _json(
        "The caller.", record({"user": USER, "uid": value(1000), "role": ROLE})
    ),
    "POST /v1/tokens": _json(
        "The token, with its secret.",
        record(TOKEN | {"token": value("SECRET", "It is never shown again"), "warnings": WARNINGS}),
    ),
    "GET /v1/tokens": _json("Without their secrets.", record({"tokens": listed(ref("Token"))})),
    "DELETE /v1/tokens/{id}": _json("The token that was revoked.", ref("Token")),
    "POST /v1/tokens/{id}/confirm": _json("The token.", ref("Token")),
    "GET /v1/backup": _bytes("An SQLite file.", "application/vnd.sqlite3", "SQLite format 3..."),
    "GET /v1/schema/jobspec": _json(
        "A JSON Schema.",
        {
            "type": "object",
            "examples": [{"$schema": "https://json-schema.org/draft/2020-12/schema"}],
        },
    ),
    "GET /healthz": _json("It is alive.", record({"status": one_of(("ok",))})),
    "GET /metrics": _text(
        "Prometheus's text format.", "text/plain", 'skerry_jobs{queue="",state="sched"} 12.0\n'
    ),
}

OTHER_REPLIES = {
    ("DELETE /v1/nodes/{name}", "202"): _json("It goes once its jobs have ended.", ref("Node")),
}

_JOBSPEC = {"anyOf": [ref("shortForm"), ref("jobspec")]}
_BULK = {
    "cc": _some(value(0, minimum=0), limits.BULK_JOBS) | {"description": "Each job's copy number"},
    "together": {"enum": [True, False, "same-node"], "description": "They start all at once"},
    "max_running": value(8, "The most that run at once", minimum=1, maximum=limits.BULK_JOBS),
}


def _bulk(most: int) -> Json:
    copies = value(8, minimum=1, maximum=most)
    listed_out = closed({"jobspecs": _some(_JOBSPEC, most)}, _BULK)
    return {"anyOf": [listed_out, closed({"jobspec": _JOBSPEC}, {"copies": copies, **_BULK})]}


# Their examples are beside the routes.
BODIES: dict[str, Json] = {
    "POST /v1/jobs": _JOBSPEC,
    "POST /v1/jobs/bulk": _bulk(limits.BULK_JOBS),
    "POST /v1/fit": _bulk(limits.FIT_JOBS),
    "POST /v1/jobs/status": _selection(),
    "POST /v1/jobs/wait": _selection(
        until=one_of(("all", "any")), timeout=value(0.0, "Seconds", minimum=0)
    ),
    "POST /v1/jobs/cancel": _selection(),
    "POST /v1/instance/failures/reap": closed({"ids": listed(JOB_ID, maxItems=limits.MANY_IDS)}),
    "PATCH /v1/jobs/{id}": closed(
        {},
        {
            "urgency": value(8, minimum=0, maximum=MAX_URGENCY),
            "duration": {"anyOf": [value("2h"), value(7200.0, "Seconds", minimum=0)]},
        },
    )
    | {"minProperties": 1},
    "POST /v1/nodes/{name}/drain": closed(
        {}, {"reason": value("a bad fan", maxLength=limits.DRAIN_REASON)}
    ),
    "POST /v1/tokens": closed(
        {"user": USER},
        {
            "role": ROLE,
            "label": value("laptop", maxLength=limits.TOKEN_LABEL),
            "lifetime": value("90d", "By default, until it is revoked"),
        },
    ),
}
