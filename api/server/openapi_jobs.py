"""The schemas of what the API says about jobs, queues and users."""

from skerry.api.server.openapi_parts import (
    CPUS,
    GPU_UUID,
    JOB_ID,
    MOMENT,
    NODE_NAME,
    PCI_ADDRESS,
    SLICE_UUID,
    WARNINGS,
    Json,
    by_name,
    listed,
    one_of,
    or_null,
    record,
    ref,
    value,
)
from skerry.scheduler.model.job import JobState, Result
from skerry.scheduler.model.views.access import Role

USER = value("ada")
ROLE = one_of(Role, example="user")
GPU_SHARE = value(10 << 30, "Bytes of it, if the job has only a share")

_STATE = one_of(JobState, example="RUN")
_RESULT = or_null(one_of(Result, "Set once it has ended"), shown=False)
_EXIT_CODE = or_null(value(0, "The greatest of its tasks'; 128 + n for signal n"), shown=False)
_WHY = or_null(ref("Reason"), shown=False) | {"description": "Why it waits, or ended badly"}
_PLACEMENT = listed(ref("Placement"), "One entry for each node; empty until it is allocated")
_COUNT = value(1, minimum=0)
_TAGS = listed(value("sweep"))
_AMOUNT = value(8.0, minimum=0)

_REASON = record(
    {
        "code": value("resources_busy", "For programs; docs/why.md lists them"),
        "message": value("needs 20 cores on one node; node0 has 16 free", "For people"),
    },
    {
        "resource": or_null(value("core", "What falls short")),
        "requested": or_null(value(20.0, "Memory is in bytes")),
        "available": or_null(value(16.0)),
        "per": or_null(value("node", "Where those numbers count")),
        "cause": value("busy"),
        "node": or_null(value("node0", "The node that comes closest, or that failed")),
        "nodes": by_name(_COUNT, "`needed`, `fitting`, and the others by cause", {"needed": 1}),
        "held_by": listed(JOB_ID, "Up to three jobs that hold most of it"),
        "behind": or_null(JOB_ID) | {"description": "The waiting job that stands in the way"},
        "queue": or_null(value("batch")),
        "instance": JOB_ID,
        "users_ahead": listed(USER),
        "previous": value("exit", "The code with which its last attempt ended"),
        "excluded": listed(
            record(
                {"resource": value("core"), "count": _COUNT, "why": value("outside the cpuset")},
                {"cpus": CPUS, "node": NODE_NAME},
            )
        ),
        "would_start_with": or_null(record({"resource": value("core"), "count": value(16.0)})),
        "estimated_start": or_null(MOMENT),
        "until": MOMENT | {"description": "When a retry stops holding back"},
        "unmet": value(1, "Dependencies"),
        "waiting_for": listed(
            record({"scheme": value("afterok")}, {"job": JOB_ID, "time": MOMENT})
        ),
        "job": JOB_ID,
        "origin": JOB_ID,
        "restored": value(True, "It may have ended otherwise since the backup was made"),
        "node_is_up": value(True, "The node that could not start it runs other jobs"),
        "scope": value("user", "Of a cap"),
        "in_use": _AMOUNT,
        "limit": _AMOUNT,
        "signal": value(9),
    },
    "Why a job waits, was refused or ended badly: a sentence, and the same as data.",
)

_ON_NODE = record(
    {
        "node": NODE_NAME,
        "rank": value(0, "In the job's instance"),
        "tasks": _COUNT,
        "cores": value("0-7", "Logical ids, as in R"),
        "cpus": CPUS,
        "gpus": listed(
            record(
                {"id": value(0), "uuid": or_null(GPU_UUID), "pci_bus_id": or_null(PCI_ADDRESS)},
                {"share": GPU_SHARE},
            )
        ),
        "mig": listed(
            record({"uuid": SLICE_UUID, "profile": value("1g.10gb"), "gpu": value(0)}), shown=False
        ),
    },
    {
        "memory": value(8 << 30, "Bytes"),
        "exclusive": value(True),
        "properties": listed(value("ssd")),
    },
    "What a job has on one node.",
)

_USAGE = record(
    {
        "cpu_seconds": or_null(value(512.4)),
        "peak_memory": or_null(value(2 << 30, "Bytes, on the node that had most")),
        "gpu_utilisation": or_null(value(87.5, "Per cent")),
        "peak_gpu_memory": or_null(value(12 << 30, "Bytes")),
    },
    about="What a job has used. Null is unknown.",
)

_JOB = record(
    {
        "id": JOB_ID,
        "name": value("train"),
        "user": USER,
        "state": _STATE,
        "result": _RESULT,
        "exit_code": _EXIT_CODE,
        "t_submit": MOMENT,
        "t_run": or_null(MOMENT),
        "t_inactive": or_null(MOMENT, shown=False),
        "expiration": or_null(value(1893463200.5, "When its time is up")),
        "reason": _WHY,
        "placement": _PLACEMENT,
        "nnodes": or_null(_COUNT),
        "ntasks": or_null(_COUNT),
        "command": or_null(
            listed({"type": "string"}, "Null if it is another user's")
            | {"examples": [["python", "train.py"]]}
        ),
        "duration": value(7200.0, "Its time limit in seconds; 0 is none"),
        "urgency": value(16, "0 is held", minimum=0, maximum=31),
        "tags": _TAGS,
        "warnings": WARNINGS,
        "usage": ref("Usage"),
        "instance": or_null(value("f2B7xYz", "The job that owns its instance"), shown=False),
        "nested": value(False, "Whether it owns an instance"),
        "queue": or_null(value("batch"), shown=False),
        "group": or_null(value("f2B7xYz", "The first of the jobs it starts with"), shown=False),
        "attempt": value(1, "How often it has been allocated"),
        "stdout_path": or_null(value("/home/ada/out", "Null if the daemon keeps it"), shown=False),
        "stderr_path": or_null(value("/home/ada/err", "Likewise"), shown=False),
    }
)

_R = record(
    {
        "version": value(1, const=1),
        "execution": record(
            {
                "R_lite": listed(
                    record(
                        {
                            "rank": value("0"),
                            "children": by_name(value(""), "Idsets", {"core": "0-7", "gpu": "0"}),
                        }
                    )
                ),
                "nodelist": listed(NODE_NAME, "Hostlists"),
                "starttime": MOMENT,
                "expiration": value(0.0, "0 is never"),
            },
            {"nslots": _COUNT, "properties": by_name(value(""), "Ranks", {"ssd": "0"})},
        ),
    },
    {"scheduling": {"type": "object"}},
    "Flux's resource set, version 1 (RFC 20).",
)

CAPS = record({}, dict.fromkeys(("jobs", "cores", "gpus"), _AMOUNT), "The most at once")

TOKEN = {
    "id": value(3),
    "user": USER,
    "role": ROLE,
    "label": or_null(value("laptop")),
    "t_created": MOMENT,
    "t_expires": or_null(MOMENT, shown=False),
    "confirmed": value(True, "False: it is off, since a backup was restored"),
}

SCHEMAS: dict[str, Json] = {
    "Job": _JOB,
    "Reason": _REASON,
    "Placement": _ON_NODE,
    "Usage": _USAGE,
    "R": _R,
    "Token": record(TOKEN),
    "JobStatus": record(
        {"id": JOB_ID, "state": _STATE, "result": _RESULT, "exit_code": _EXIT_CODE},
        {"warnings": WARNINGS},
    ),
    "Failure": record(
        {
            "id": JOB_ID,
            "name": value("train"),
            "result": one_of(("FAILED", "CANCELED", "TIMEOUT")),
            "exit_code": value(3, "At least 1"),
            "message": value("a task exited with code 3"),
            "reaped": value(False),
            "acknowledged": value(False),
        }
    ),
    "Attempt": record(
        {
            "attempt": _COUNT,
            "t_run": MOMENT,
            "t_end": or_null(MOMENT, shown=False),
            "result": _RESULT,
            "exit_code": _EXIT_CODE,
            "reason": _WHY,
            "placement": _PLACEMENT,
        }
    ),
    "Trial": record(
        {
            "status": one_of(("fits", "busy", "unsatisfiable")),
            "placement": or_null(listed(ref("Placement"))),
            "reason": or_null(ref("Reason"), shown=False),
        }
    ),
    "Process": record(
        {
            "node": NODE_NAME,
            "pid": or_null(value(4242, "Null for a user of a GPU that has no known pid")),
            "command": or_null(value("python")),
            "cpus": or_null(CPUS),
            "gpus": or_null(
                listed(
                    record(
                        {
                            "id": or_null(value(0)),
                            "uuid": GPU_UUID,
                            "memory": or_null(value(12 << 30, "Bytes")),
                        }
                    ),
                    "Null is unknown",
                )
            ),
        }
    ),
    "Queue": record(
        {
            "name": value("batch"),
            "default": value(True),
            "requires": listed(value("ssd"), "Properties of its nodes", shown=False),
            "defaults": record({}, {"duration": value(3600.0)}),
            "limits": record(
                {},
                dict.fromkeys(("duration", "grace", "nodes", "cores", "gpus"), _AMOUNT),
                "Of one job",
            ),
            "caps": CAPS,
            "waiting": _COUNT,
            "running": _COUNT,
        }
    ),
    "Event": record(
        {"job": or_null(JOB_ID), "timestamp": MOMENT, "name": value("start")},
        {
            "context": {"type": "object"},
            "job_name": value("train"),
            "user": USER,
            "tags": _TAGS,
            "instance": or_null(JOB_ID),
            "result": _RESULT,
            "exit_code": _EXIT_CODE,
            "reason": _WHY,
            "warnings": WARNINGS,
            "message": value("some events are no longer on record"),
        },
        "The `data` of a server-sent event. The notices `nodes` and `gap` have no job.",
    ),
    "Problem": record(
        {
            "type": value("about:blank"),
            "title": value("Not Found"),
            "status": value(404),
            "detail": value("there is no job 'f2B7xYz'", "What went wrong, and what to do"),
        },
        {
            "errors": listed(
                record({"pointer": value("/resources/0/count"), "message": value("is missing")}),
                "For an invalid body",
            ),
            "reason": ref("Reason") | {"description": "For a job that can never run"},
            "index": or_null(value(0, "Which job of the submission that is")),
            "forbidden": listed(JOB_ID, "Other users' jobs"),
        },
        "An RFC 9457 problem document.",
    ),
}
