"""A part's own servers of NVIDIA's Multi-Process Service, which alone can cap GPU memory.

They are processes of the part, so they outlive the daemon as it does, and a fault in them reaches
no other job. A task that finds no server runs as it would without MPS.
"""

import os
import re
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

from .limits import UMASK
from .protocol import MpsPlan

SHORT_NAME = "nvidia-cuda-mps"  # of a control daemon and of its server, in /proc
_TIMEOUT = 30.0  # seconds; servers start one at a time, and a hundred may be due
_OLDEST = 7  # compute capability; before Volta, MPS caps nothing and refuses much


def control_variables(pipe_directory: str, gpus: str) -> dict[str, str]:
    """Return the variables that tie a control daemon, or a question to it, to its GPUs."""
    places = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"
    return dict.fromkeys(places, pipe_directory) | {"CUDA_VISIBLE_DEVICES": gpus}


def answers(program: str, timeout: float, **options: Any) -> bool:
    """Whether a control daemon answers in time. The options are those of `subprocess.run`."""
    try:
        said = _ask([program], "get_default_active_thread_percentage", timeout=timeout, **options)
    except subprocess.TimeoutExpired:
        return False
    return said[:1].isdigit()


def _ask(argv: list[str], question: str = "", **options: Any) -> str:
    done = subprocess.run(argv, input=f"{question}\n".encode(), capture_output=True, **options)
    return "" if done.returncode else str(done.stdout.decode(errors="replace").strip())


def start(plan: MpsPlan) -> str | None:
    """Start the plan's servers. Returns why the part must do without, if it must."""
    jobs_umask = os.umask(UMASK)
    try:
        for directory in plan["servers"]:  # A container mounts it in any case.
            Path(directory).mkdir(mode=0o700)
        for directory, gpus in plan["servers"].items():
            _start(plan["program"], plan["environment"] | control_variables(directory, gpus))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return str(error)
    finally:
        os.umask(jobs_umask)
    return None


def _start(program: str, environment: dict[str, str]) -> None:
    ask = partial(_ask, env=environment, timeout=_TIMEOUT)
    gpus = environment["CUDA_VISIBLE_DEVICES"]
    found = ask(["nvidia-smi", f"--id={gpus}", "--query-gpu=compute_cap", "--format=csv,noheader"])
    if min(map(int, re.findall(r"^(\d+)\.", found, re.MULTILINE)), default=0) < _OLDEST:
        raise ValueError("nvidia-smi does not say that the GPU is a Volta or later")
    quiet = subprocess.DEVNULL
    detach = partial(subprocess.Popen, env=environment, start_new_session=True)
    control = detach([program, "-f"], stdin=quiet, stdout=quiet, stderr=quiet)
    try:
        deadline = time.monotonic() + _TIMEOUT
        while not answers(program, _TIMEOUT, env=environment):
            if control.poll() is not None or time.monotonic() > deadline:
                raise ValueError("its control daemon did not start")
            time.sleep(0.01)
        # A client whose control daemon cannot start a server would fail.
        ask([program], f"start_server -uid {os.getuid()}")
        server = ask([program], "get_server_list")
        while (status := ask([program], f"get_server_status {server}")) != "ACTIVE":
            if status != "INITIALIZING" or time.monotonic() > deadline:
                raise ValueError("its server did not start")
            time.sleep(0.01)
    except Exception:
        control.kill()
        raise
