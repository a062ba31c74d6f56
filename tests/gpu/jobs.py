"""Jobs that use a real GPU."""

import json
import os
import sys
from pathlib import Path

from tests.daemon import eventually

KERNEL = [sys.executable, str(Path(__file__).with_name("cuda_kernel.py"))]
ENVIRONMENT = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
PROGRAM = [sys.executable, str(Path(__file__).with_name("cuda_share.py"))]
DOUBLED = [0, 2, 4, 6, 8, 10, 12, 14]
WITHIN, BEYOND = 1024, 3072  # MiB, of a share of 2 GB
OUT_OF_MEMORY = "cuMemAlloc_v2 failed with CUDA error 2"


def kernel_job(*arguments, **fields):
    return {"command": [*KERNEL, *map(str, arguments)], "environment": ENVIRONMENT, **fields}


def holding(*arguments, **fields):
    command = [*PROGRAM, *map(str, arguments)]
    return {"command": command, "environment": ENVIRONMENT, **(fields or {"gpu_memory": "2GB"})}


def stderr(daemon, job):
    return daemon.get(f"/v1/jobs/{job['id']}/stderr").text


def report_of(daemon, job):
    eventually(lambda: daemon.stdout(job) or daemon.job(job)["result"])
    assert daemon.stdout(job), (daemon.job(job), stderr(daemon, job), daemon.log)
    return json.loads(daemon.stdout(job))


def assert_capped(daemon):
    greedy = daemon.wait(daemon.submit(holding(BEYOND)))
    assert greedy["result"] == "FAILED"
    assert OUT_OF_MEMORY in stderr(daemon, greedy), daemon.log
