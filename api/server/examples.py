"""Examples for the OpenAPI document. Swagger UI makes up the others from their schemas."""

from skerry.api.server.bodies import EXAMPLE
from skerry.scheduler.model.views.events import EventView
from skerry.scheduler.model.views.jobs import JobView, PlacementView, UsageView

_JOBSPEC = {
    "version": 1,
    "resources": [
        {"type": "slot", "count": 1, "label": "task", "with": [{"type": "core", "count": 4}]}
    ],
    "tasks": [{"command": ["python", "train.py"], "slot": "task", "count": {"per_slot": 1}}],
    "attributes": {"system": {"duration": 7200}},
}
_PLACEMENT: PlacementView = {
    "node": "node0",
    "rank": 0,
    "tasks": 1,
    "cores": "0-3",
    "cpus": "0-7",
    "gpus": [{"id": 0, "uuid": "GPU-5b1f0c9e-7c0e-4f3a", "pci_bus_id": "0000:3b:00.0"}],
    "mig": [],
}
_USAGE = UsageView(
    cpu_seconds=512.4, peak_memory=2 << 30, gpu_utilisation=87.5, peak_gpu_memory=12 << 30
)
_JOB: JobView = {
    "id": "f2B7xYz",
    "name": "train",
    "user": "ada",
    "state": "INACTIVE",
    "result": "FAILED",
    "exit_code": 3,
    "reason": {"code": "exit", "message": "a task exited with code 3"},
    "t_submit": 1893456000.5,
    "t_run": 1893456001.5,
    "t_inactive": 1893456130.0,
    "expiration": 1893463201.5,
    "placement": [_PLACEMENT],
    "nnodes": 1,
    "ntasks": 1,
    "command": ["python", "train.py"],
    "duration": 7200.0,
    "urgency": 16,
    "tags": ["sweep"],
    "warnings": [],
    "usage": _USAGE,
    "instance": None,
    "nested": False,
    "queue": None,
    "group": None,
    "attempt": 1,
    "stdout_path": None,
    "stderr_path": None,
}
_EVENT = EventView(
    job="f2B7xYz", timestamp=1893456001.5, name="start", context={}, job_name="train", user="ada"
)

BY_SCHEMA = {
    "JobspecDocument": EXAMPLE,
    "StoredJobspec": _JOBSPEC,
    PlacementView.__name__: _PLACEMENT,
    UsageView.__name__: _USAGE,
    JobView.__name__: _JOB,
    EventView.__name__: _EVENT,
}
