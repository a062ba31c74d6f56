"""Jobspecs and small jobs that several tests use."""

import sys

REPORT = [
    sys.executable,
    "-c",
    "import os; print(*sorted(os.sched_getaffinity(0)), os.environ['CUDA_VISIBLE_DEVICES'])",
]
SLEEP = ["sleep", "600"]
PRINT_GPUS = "echo $CUDA_VISIBLE_DEVICES"


def shell(script, **fields):
    return {"command": ["sh", "-c", script], **fields}


def on_one_node(cores, gpus=0, command=SLEEP, duration=0, **system):
    wanted = [{"type": "core", "count": cores}] + [{"type": "gpu", "count": gpus}] * bool(gpus)
    slot = {"type": "slot", "count": 1, "label": "task", "with": wanted}
    return {
        "version": 1,
        "resources": [{"type": "node", "count": 1, "with": [slot]}],
        "tasks": [{"command": command, "slot": "task", "count": {"per_slot": 1}}],
        "attributes": {"system": {"duration": duration, **system}},
    }


CREATESIM = on_one_node(24)
DDCMD = on_one_node(20, 4, ["sh", "-c", f"{PRINT_GPUS}; sleep 600"])
