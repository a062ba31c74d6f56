"""Writes a jobspec as Flux's command line would, for the short form and for our own."""

import binascii
import json
import math
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from skerry.jobspec import limits, size
from skerry.jobspec.environment import SECRET_VARIABLES, packed
from skerry.jobspec.errors import FormatError, JobspecError

T = TypeVar("T")

_TEXT_BONUS = 64  # bytes of JSON that it is worth to have a small file legible


def build(
    command: Sequence[str],
    *,
    nodes: int | None = None,
    tasks: int | None = None,
    cores: int = 1,
    gpus: int | None = None,
    memory: str | int | None = None,
    gpu_memory: str | int | None = None,
    mig: str | None = None,
    gpu_model: str | None = None,
    exclusive: bool = False,
    duration: float = 0.0,
    grace: float | None = None,
    name: str | None = None,
    cwd: str | None = None,
    scratch: bool = False,
    files: Mapping[str, str | bytes | Mapping[str, object]] | None = None,
    keep: Iterable[str] = (),
    output: str | None = None,
    environment: Mapping[str, str | None] | None = None,
    login_environment: bool = False,
    umask: int | str | None = None,
    rlimit: Mapping[str, int] | None = None,
    group: str | None = None,
    constraint: Mapping[str, Any] | None = None,
    dependencies: Iterable[Mapping[str, Any] | tuple[str, str] | str] = (),
    shell_options: Mapping[str, Any] | None = None,
    queue: str | None = None,
    retries: int | None = None,
    retry_on: Iterable[str] | None = None,
    retry_delay: float | None = None,
    preemptible_after: float | None = None,
    nested: bool = False,
    no_wait: bool = False,
    ports: Iterable[str] = (),
    on_end: str | None = None,
    pty: bool = False,
    detach_timeout: float | None = None,
) -> dict[str, Any]:
    """Return a version 1 jobspec. Amounts are per task; a size is bytes, or text such as "8GB".

    `nodes` without `tasks` asks for whole nodes with one task each, as in Flux, unless a share
    of a node is named with `memory`, `gpu_memory` or `mig`. Alone, `gpu_memory` asks for a share
    of one GPU; beside `gpus`, for whole GPUs with at least that much.

    A `duration` of 0 leaves the time limit to the queue, and `math.inf` asks for none.

    `environment` is the whole environment, or with `login_environment` is laid over a login's.
    A `umask` is a number, such as 0o077, or its octal digits as text.

    `files` has the contents of files for the job's temporary directory, by name. With `scratch` the
    job starts there. What the patterns of `keep` match at its end is kept with it.

    Arguments that contradict each other raise JobspecError, whose pointer names the argument.
    Only `parse` checks the rest.
    """
    if isinstance(command, str):
        raise JobspecError.at("/command", "expected a list of the program and its arguments")
    for pointer, count in ("/nodes", nodes), ("/tasks", tasks), ("/cores", cores):
        if count is not None and count < 1:
            raise JobspecError.at(pointer, f"expected at least 1, found {count}")
    if nodes and tasks is None and memory is None and gpu_memory is None and mig is None:
        exclusive = True
    slot_contents = [{"type": "core", "count": cores}, *_accelerators(gpus or 0, gpu_memory, mig)]
    if gpus == 0 and gpu_memory is None and mig is None:
        gpu_model = None  # a default for a program's other jobs, and no forgotten count
    if memory is not None:
        slot_contents.append(_sized("memory", memory, "/memory"))
    top, task_count = _arrange(slot_contents, nodes, tasks or nodes or 1, exclusive)
    process = {
        "umask": f"{umask:03o}" if isinstance(umask, int) else umask,
        "rlimit": None if rlimit is None else dict(rlimit),
        "group": group,
        "pty": {"interactive": True} if pty else None,
    }
    shell_options = {**(shell_options or {}), **{k: v for k, v in process.items() if v is not None}}
    if output is not None:
        stdout = {"stdout": {"type": "file", "path": output}}
        shell_options["output"] = shell_options.get("output", {}) | stdout
    if environment is not None:
        environment = {k: v for k, v in environment.items() if k not in SECRET_VARIABLES}
    optional = {
        "environment": None if environment is None else packed(environment),
        "login-environment": login_environment or None,
        "cwd": cwd,
        "scratch": scratch or None,
        "files": {path: as_file(each) for path, each in files.items()} if files else None,
        "keep": several(keep) or None,
        "job": {"name": name} if name else None,
        "constraints": constraint or None,
        "gpu": _gpu_filter(gpu_model, gpu_memory if gpus else None) or None,
        "dependencies": [as_dependency(each) for each in several(dependencies)] or None,
        "shell": {"options": shell_options} if shell_options else None,
        "unlimited": duration == math.inf or None,
        "grace": grace,
        "detach-timeout": detach_timeout,
        "queue": queue,
        "retries": retries,
        "retry-on": None if retry_on is None else several(retry_on),
        "retry-delay": retry_delay,
        "preemptible-after": preemptible_after,
        "nested": nested or None,
        "no-wait": no_wait or None,
        "on-end": on_end,
        "ports": several(ports) or None,
    }
    system = {"duration": 0 if duration == math.inf else duration or 0} | {
        key: value for key, value in optional.items() if value is not None
    }
    return {
        "version": 1,
        "resources": [top],
        "tasks": [{"command": list(command), "slot": "task", "count": task_count}],
        "attributes": {"system": system},
    }


def several(given: Iterable[T]) -> list[T | str]:
    """Return the items as a list. Text is one item, not its letters."""
    return [given] if isinstance(given, str) else list(given)


def as_file(contents: str | bytes | Mapping[str, object]) -> dict[str, object]:
    """Return an entry for a jobspec's `files`. Contents that begin with #! may be executed."""
    if isinstance(contents, Mapping):
        return dict(contents)
    if not isinstance(contents, str | bytes):
        raise JobspecError.at("/files", "expected each file's contents, as text or bytes")
    data = contents if isinstance(contents, bytes) else contents.encode(errors="surrogateescape")
    mode = stat.S_IFREG | (0o700 if data.startswith(b"#!") else 0o600)
    encoded = binascii.b2a_base64(data, newline=False).decode()
    with suppress(UnicodeDecodeError):
        text = data.decode()
        # JSON may take six bytes for one, so that a file well within the limit would not fit.
        fits = isinstance(contents, str) or len(json.dumps(text)) <= len(encoded) + _TEXT_BONUS
        if fits and "\0" not in text:
            return {"mode": mode, "data": text, "encoding": "utf-8"}
    return {"mode": mode, "data": encoded, "encoding": "base64"}


def _accelerators(gpus: int, memory: str | int | None, mig: str | None) -> list[dict[str, Any]]:
    if gpus < 0:
        raise JobspecError.at("/gpus", f"expected at least 0, found {gpus}")
    if mig is not None:
        if gpus or memory is not None:
            why = "ask for a MIG slice, or for GPUs or GPU memory, not both"
            raise JobspecError.at("/mig", why)
        return [{"type": "mig" if mig == "any" else f"mig-{mig.removeprefix('mig-')}", "count": 1}]
    if gpus:
        return [{"type": "gpu", "count": gpus}]
    return [] if memory is None else [_sized("gpu-memory", memory, "/gpu_memory")]


def _sized(kind: str, amount: str | int, pointer: str) -> dict[str, Any]:
    count, unit = count_and_unit(amount, pointer)
    return {"type": kind, "count": count, "unit": unit}


def count_and_unit(amount: str | int, pointer: str) -> tuple[int, str]:
    try:  # `located` is slow
        total = size.parse(amount) if isinstance(amount, str) else amount
    except FormatError as error:
        raise JobspecError.at(pointer, str(error)) from None
    if not 0 < total <= limits.COUNT:
        why = f"expected above 0, and at most {size.describe(limits.COUNT)}"
        raise JobspecError.at(pointer, why)
    return size.in_whole_units(total)


def _arrange(
    contents: list[dict[str, Any]], nodes: int | None, tasks: int, exclusive: bool
) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the top vertex, and the task count that goes with it."""
    if exclusive and not nodes:
        if tasks > 1:
            raise JobspecError.at("/exclusive", "say how many whole nodes these tasks need")
        nodes = 1
    slot = {"type": "slot", "count": -(-tasks // (nodes or 1)), "label": "task", "with": contents}
    if not nodes:
        return slot, {"per_slot": 1}
    if nodes > tasks:
        raise JobspecError.at("/nodes", f"{nodes} nodes need at least {nodes} tasks, not {tasks}")
    whole = {"exclusive": True} if exclusive else {}
    node = {"type": "node", "count": nodes, **whole, "with": [slot]}
    return node, {"total": tasks} if tasks % nodes else {"per_slot": 1}


def _gpu_filter(model: str | None, min_memory: str | int | None) -> dict[str, str]:
    wanted = {"model": model} if model else {}
    if min_memory is not None:
        count, unit = count_and_unit(min_memory, "/gpu_memory")
        wanted["min_memory"] = f"{count}{unit}"
    return wanted


def as_dependency(given: Mapping[str, Any] | tuple[str, str] | str) -> dict[str, Any]:
    if isinstance(given, str):
        scheme, _, value = given.partition(":")
        given = scheme, value
    if isinstance(given, Mapping):
        return dict(given)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise JobspecError.at("/dependencies", 'expected each as text, such as "afterok:JOBID"')
    return {"scheme": given[0], "value": given[1]}
