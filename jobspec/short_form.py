"""The short form: `{"command": ["python", "train.py"], "cores": 4, "gpus": 1}`."""

import math
from typing import Any

from skerry.jobspec import duration, limits
from skerry.jobspec.builder import build
from skerry.jobspec.errors import Fault, JobspecError, located

_SHELL_OPTIONS = "container", "group", "rlimit", "umask"
_ORIGINS = {
    "/tasks/0/command": "/command",
    "/attributes/system/environment": "/environment",
    "/attributes/system/dependencies": "/dependencies",
    "/attributes/system/cwd": "/cwd",
    "/attributes/system/no-wait": "/no_wait",
    "/attributes/system/retry-delay": "/retry_delay",
    "/attributes/system/job/name": "/name",
    **{f"/attributes/system/shell/options/{key}": f"/{key}" for key in _SHELL_OPTIONS},
}


def expand(short: dict[str, Any]) -> dict[str, Any]:
    """Return the jobspec that a short form stands for. The schema has accepted it."""
    options = dict(short)
    for key in options.keys() & {"tasks", "nodes", "cores", "gpus"}:
        options[key] = int(options[key])  # JSON's 1e3 is a float
    for key in "duration", "grace", "preemptible_after", "retry_delay":
        if isinstance(options.get(key), str):
            options[key] = _seconds(options[key], f"/{key}")
    if options.get("preemptible_after") == math.inf:
        del options["preemptible_after"]
    if options.get("retry_delay", 0) > limits.RETRY_DELAY:
        raise JobspecError.at("/retry_delay", f"expected at most {limits.RETRY_DELAY} seconds")
    if options.get("grace") == math.inf:
        raise JobspecError.at("/grace", "expected a length of time, such as 30s")
    options["shell_options"] = {key: options.pop(key) for key in _SHELL_OPTIONS if key in options}
    options["login_environment"] = "environment" in options
    # Flux gives whole nodes unless tasks are counted, which would override what these keys say.
    if "nodes" in options and not options.keys().isdisjoint(("cores", "gpus", "exclusive")):
        options.setdefault("tasks", options["nodes"])
    return build(**options)


def _seconds(text: str, pointer: str) -> float:
    with located(pointer):
        is_limit = pointer == "/duration"
        seconds = duration.parse_limit(text, "s") if is_limit else duration.parse(text)
    if limits.DURATION < seconds < math.inf:
        raise JobspecError.at(pointer, f"expected at most {limits.DURATION} seconds")
    return seconds


def as_written(fault: Fault) -> Fault:
    """Return a fault of the expanded jobspec, pointing into the short form instead."""
    for expanded, short in _ORIGINS.items():
        if fault.pointer.startswith(expanded):
            return Fault(short + fault.pointer.removeprefix(expanded), fault.message)
    if fault.pointer == "/tasks":
        return fault
    if fault.pointer.endswith("/type"):  # the only type that the user writes
        return Fault("/mig", fault.message)
    return Fault("", fault.message)
