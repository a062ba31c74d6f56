"""A part's own servers of NVIDIA's Multi-Process Service, which alone can cap GPU memory.

They are processes of the part, so they outlive the daemon as it does, and a fault in them reaches
no other job. A task that finds no server runs as it would without MPS.
"""

import os
import re
import subprocess
import time
from pathlib import Path

from .protocol import MpsPlan

SHORT_NAME = "nvidia-cuda-mps"  # of a control daemon and of its server, in /proc
_PATIENCE = 30.0  # seconds; servers start one at a time, and a hundred may be due
_OLDEST = 7  # compute capability; before Volta, MPS caps nothing and refuses much


def start(plan: MpsPlan) -> str | None:
    """Returns why the part must do without."""
    try:
        for directory in plan["servers"]:  # A container mounts it in any case.
            Path(directory).mkdir(mode=0o700)
        for directory, gpus in plan["servers"].items():
            own = {"CUDA_MPS_PIPE_DIRECTORY": directory, "CUDA_MPS_LOG_DIRECTORY": directory}
            _start(plan["program"], plan["environment"] | own | {"CUDA_VISIBLE_DEVICES": gpus})
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return str(error)
    return None


def _start(program: str, environment: dict[str, str]) -> None:
    def run(*argv: str, question: str = "") -> str:
        return subprocess.run(
            argv,
            input=f"{question}\n",
            env=environment,
            timeout=_PATIENCE,
            capture_output=True,
            text=True,
        ).stdout.strip()

    gpus = environment["CUDA_VISIBLE_DEVICES"]
    found = run("nvidia-smi", f"--id={gpus}", "--query-gpu=compute_cap", "--format=csv,noheader")
    if min(map(int, re.findall(r"^(\d+)\.", found, re.MULTILINE)), default=0) < _OLDEST:
        raise ValueError("nvidia-smi does not say that the GPU is a Volta or later")
    quiet = subprocess.DEVNULL
    control = subprocess.Popen(
        [program, "-f"],
        env=environment,
        stdin=quiet,
        stdout=quiet,
        stderr=quiet,
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + _PATIENCE
        while not run(program, question="get_default_active_thread_percentage")[:1].isdigit():
            if control.poll() is not None or time.monotonic() > deadline:
                raise ValueError("its control daemon did not start")
            time.sleep(0.01)
        # A client whose control daemon cannot start a server would fail.
        run(program, question=f"start_server -uid {os.getuid()}")
        server = run(program, question="get_server_list")
        while (status := run(program, question=f"get_server_status {server}")) != "ACTIVE":
            if status != "INITIALIZING" or time.monotonic() > deadline:
                raise ValueError("its server did not start")
            time.sleep(0.01)
    except Exception:
        control.kill()
        raise
