"""From a document to a Jobspec: first the schema, then what a schema cannot say.

Rare faults are ruled out on the document's JSON text. Equal requests and shell options are read
once, and so are one object. `stencil` spares the daemon the rest of what jobspecs have in common.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain, islice
from math import inf
from typing import Any, TypeVar

import orjson

from skerry.jobspec import duration, limits, validator, workflow
from skerry.jobspec.builder import build
from skerry.jobspec.document import copy_with_json, dumps, read_with_json, to_json, walk
from skerry.jobspec.environment import SECRET_VARIABLES, clean_environment
from skerry.jobspec.errors import Fault, JobspecError, likely, located, pointer_to, quote
from skerry.jobspec.files import check_path, in_scratch, read_files, read_keep, read_scratch
from skerry.jobspec.model import Jobspec, Retry, ShellOptions, Task
from skerry.jobspec.notes import Notes
from skerry.jobspec.ports import read_ports
from skerry.jobspec.request import read_layout
from skerry.jobspec.shell import OPTIONS, read_shell_options
from skerry.jobspec.tasks import read_tasks

_Read = TypeVar("_Read")

NO_TIME_LIMIT = Fault(f"{OPTIONS}/signal", "has no effect: the job has no time limit")

_SYSTEM = "/attributes/system"
_DEFAULT_SHELL = ShellOptions()
_NO_RETRY = Retry()
_WITHOUT_EFFECT = "bank", "project"
_KNOWN = validator.known_keys("system")
_UNREMARKABLE = _KNOWN.difference(_WITHOUT_EFFECT)
_SHARED_BYTES = 2048  # a larger value is read each time, which bounds the caches' memory
_SECRETS = [name.encode() for name in SECRET_VARIABLES]
_ALLOWED_INSIDE = {
    "": (["node"], ["slot"]),
    "node": (["slot"],),
    "slot": (["core"], ["core", "gpu"]),
}
# The short form is such as `{"command": ["python", "train.py"], "cores": 4, "gpus": 1}`.
_SHELL_KEYS = "container", "group", "rlimit", "umask"
_SHORT_ORIGINS = {
    "/tasks/0/command": "/command",
    "/attributes/system/environment": "/environment",
    "/attributes/system/dependencies": "/dependencies",
    "/attributes/system/cwd": "/cwd",
    "/attributes/system/files": "/files",
    "/attributes/system/keep": "/keep",
    "/attributes/system/shell/options/output/stdout/path": "/output",
    "/attributes/system/gpu/model": "/gpu_model",
    "/attributes/system/gpu": "/gpu_model",
    "/attributes/system/no-wait": "/no_wait",
    "/attributes/system/on-end": "/on_end",
    "/attributes/system/ports": "/ports",
    "/attributes/system/retry-delay": "/retry_delay",
    "/attributes/system/job/name": "/name",
    **{f"/attributes/system/shell/options/{key}": f"/{key}" for key in _SHELL_KEYS},
}


def load(data: bytes | str, *, strict_v1: bool = False) -> Jobspec:
    """Read a jobspec or the short form, in JSON or YAML. Raises JobspecError."""
    document, compact = read_with_json(data, limits.VALUES)
    return validate(document, compact, strict_v1)


def parse(data: Any, *, strict_v1: bool = False) -> Jobspec:
    """Validate data that has been read already. The result shares nothing with `data`."""
    document, compact = copy_with_json(data, limits.VALUES)
    return validate(document, compact, strict_v1)


def validate(document: Any, compact: bytes, strict_v1: bool = False) -> Jobspec:
    """Validate plain data, which is kept and may be changed, given its compact JSON."""
    if not validator.accepts(document):
        raise validator.refusal(document)
    if "resources" in document:
        if len(compact) > limits.ARGUMENT_BYTES or compact.find(b"\\u0000") >= 0:
            _check_strings(document)
        return _read_jobspec(document, compact, strict_v1)
    expanded = _expand_short_form(document)
    try:
        return validate(expanded, to_json(expanded, limits.VALUES), strict_v1)
    except JobspecError as error:
        raise JobspecError(map(_as_written, error.faults)) from None


def _check_strings(document: dict[str, Any]) -> None:
    """Refuse what the kernel would: a NUL, or an argument or variable that is too long."""
    for path, value in walk(document):
        is_file_data = len(path) > 4 and path[:3] == ("attributes", "system", "files")
        if not path or is_file_data or path[:2] == ("attributes", "user"):
            continue
        text = value if isinstance(value, str) else ""
        if "\0" in text or "\0" in str(path[-1]):
            raise JobspecError.at(pointer_to("", *path), "a NUL character is not allowed here")
        passed = f"{path[-1]}={text}" if path[-2:-1] == ("environment",) else text
        if len(passed.encode()) > limits.ARGUMENT_BYTES:
            why = f"longer than the limit of {limits.ARGUMENT_BYTES} bytes"
            raise JobspecError.at(pointer_to("", *path), why)


def _shared(read: Callable[..., _Read], most: int) -> Callable[..., _Read]:
    """Memoise a reader, so that arguments that are the same as JSON give the same object."""

    @lru_cache(maxsize=most)
    def from_json(key: bytes) -> _Read:
        return read(*orjson.loads(key))

    def read_shared(*values: Any) -> _Read:
        key = dumps(values)
        return from_json(key) if len(key) <= _SHARED_BYTES else read(*values)

    return read_shared


_read_layout = _shared(read_layout, most=2048)
_read_shell_options = _shared(read_shell_options, most=128)


def _read_jobspec(document: dict[str, Any], compact: bytes, strict_v1: bool) -> Jobspec:
    system = (document["attributes"] or {}).get("system") or {}
    get = system.get
    request, slots, layout_notes = _read_layout(
        document["resources"], get("constraints"), get("gpu"), get("locality")
    )
    notes = Notes()
    if layout_notes.warnings or layout_notes.unsupported:
        notes.include(layout_notes)
    if not _UNREMARKABLE.issuperset(system):
        _note_system_keys(system, notes)
    shell = _read_shell(system, notes) if "shell" in system else _DEFAULT_SHELL
    tasks = read_tasks(document["tasks"], slots, shell, notes)
    keep = read_keep(system["keep"], notes) if "keep" in system else ()
    if scratch := "scratch" in system and read_scratch(system, notes):
        shell, outputs = in_scratch(shell)  # They would go with the directory.
        keep = outputs + keep
    if is_login := scratch or get("login-environment", False):
        # A task's own environment is the one that can unset.
        unset = {name: None for name, value in get("environment", {}).items() if value is None}
        tasks = tuple(task._replace(environment={**unset, **task.environment}) for task in tasks)
    name = _given_name(system["job"], notes) if "job" in system else None
    files = read_files(system["files"], notes) if "files" in system else ()
    listed = get("dependencies")
    dependencies = workflow.read_dependencies(listed, notes) if listed else ()
    has_retry = "retries" in system or "retry-on" in system or "retry-delay" in system
    retry = workflow.read_retry(system, notes) if has_retry else _NO_RETRY
    grace = workflow.read_period(system, "grace", notes) if "grace" in system else None
    has_timeout = "detach-timeout" in system
    detach_timeout = workflow.read_period(system, "detach-timeout", notes) if has_timeout else None
    if not isinstance(get("unlimited", False), bool):
        notes.cannot_honour(f"{_SYSTEM}/unlimited", "expected true or false")
    if document["version"] == 1:
        _check_version_1(system, tasks)
    nested = None
    if "nested" in system or may_be_flux(tasks[0].command):
        nested, tasks = workflow.read_nesting(get("nested", False), tasks, notes)
    if nested:
        if shell.torch:
            why = "an instance's script runs once; give this to the jobs in it"
            notes.cannot_honour(f"{OPTIONS}/torch", why)
        shell = shell._replace(per_resource=None, taskmap=None, exit_timeout=inf)
    cwd = read_cwd(system["cwd"]) if "cwd" in system else None
    environment = read_environment(system["environment"]) if "environment" in system else None
    waits = workflow.read_waiting(system, nested, notes)
    ports = read_ports(system["ports"], notes) if "ports" in system else ()
    on_end = workflow.read_on_end(system["on-end"], notes) if "on-end" in system else None
    spec = Jobspec(
        dumps(document) if any(map(compact.__contains__, _SECRETS)) else compact,
        request,
        tasks,
        name or default_name(tasks[0].command),
        float(get("duration", 0)),
        cwd,
        environment,
        files,
        shell,
        dependencies,
        notes.warnings,
        notes.unsupported,
        nested,
        get("queue"),
        retry,
        get("preemptible-after"),
        grace,
        is_login,
        waits,
        ports,
        scratch,
        keep,
        on_end,
        detach_timeout,
    )
    if strict_v1:
        _check_strict_v1(document)
    return spec


def _check_version_1(system: dict[str, Any], tasks: tuple[Task, ...]) -> None:
    if "duration" not in system:
        if meant := likely("duration", system.keys() - _KNOWN):
            why = "unknown key; did you mean 'duration'?"
            raise JobspecError.at(pointer_to(_SYSTEM, meant), why)
        why = "version 1 requires a duration in seconds; 0 is no limit"
        raise JobspecError.at(f"{_SYSTEM}/duration", why)
    for task in tasks:
        if task.resource:
            why = "version 1 has only 'per_slot' and 'total'; use version 999"
            raise JobspecError.at(f"/tasks/{tasks.index(task)}/count/per_resource", why)


def _note_system_keys(system: dict[str, Any], notes: Notes) -> None:
    notes.refuse_mistaken(_SYSTEM, system, _KNOWN)
    for key in _WITHOUT_EFFECT:
        if key in system:
            notes.warn(f"{_SYSTEM}/{key}", "has no effect: usage is counted by user and by queue")


def _read_shell(system: dict[str, Any], notes: Notes) -> ShellOptions:
    notes.refuse_unknown(f"{_SYSTEM}/shell", system["shell"], ("options",))
    shell, shell_notes = _read_shell_options(system["shell"].get("options", {}))
    notes.include(shell_notes)
    if shell.signal and not system.get("duration"):
        notes.warn(*NO_TIME_LIMIT)
    elif shell.signal and shell.signal[1] >= system["duration"]:
        notes.warn(f"{OPTIONS}/signal", "has no effect: it would be due before the job starts")
    return shell


def _given_name(job: dict[str, Any], notes: Notes) -> str | None:
    notes.refuse_mistaken(f"{_SYSTEM}/job", job, ("name",))
    return job.get("name")


def may_be_flux(command: tuple[str, ...]) -> bool:
    return command[0].endswith("flux")


def default_name(command: tuple[str, ...]) -> str:
    return command[0].rpartition("/")[2][: limits.NAME_LENGTH]


def read_cwd(path: str) -> str:
    if not path.startswith("/"):
        raise JobspecError.at(f"{_SYSTEM}/cwd", f"expected an absolute path, found {quote(path)}")
    check_path(path, f"{_SYSTEM}/cwd")
    return path


def read_environment(variables: dict[str, Any]) -> dict[str, str]:
    clean_environment(variables, f"{_SYSTEM}/environment")
    if None in variables.values():
        return {name: value for name, value in variables.items() if value is not None}
    return variables


def _check_strict_v1(document: dict[str, Any]) -> None:
    """Apply RFC 25's further rules to a jobspec that is otherwise valid."""
    found = chain(
        [Fault("/version", "the version must be 1")] if document["version"] != 1 else [],
        _vertex_faults(document["resources"], "", "/resources"),
        _task_faults(document),
    )
    faults = [Fault(at, f"not strict V1: {why}") for at, why in islice(found, limits.FAULTS)]
    if faults:
        raise JobspecError(faults)


def _vertex_faults(vertices: list[Any], parent: str, pointer: str) -> Iterator[Fault]:
    if sorted(vertex["type"] for vertex in vertices) not in _ALLOWED_INSIDE.get(parent, ([],)):
        yield Fault(pointer, "the shape must be [node >] slot > core, with an optional gpu")
        return
    for index, vertex in enumerate(vertices):
        here = f"{pointer}/{index}"
        if isinstance(vertex["count"], str | dict) or vertex["count"] < 1:
            yield Fault(f"{here}/count", "a count must be an integer from 1")
        if "exclusive" in vertex and vertex["type"] != "node":
            yield Fault(f"{here}/exclusive", "only a node may say 'exclusive'")
        yield from _vertex_faults(vertex.get("with", []), vertex["type"], f"{here}/with")


def _task_faults(document: dict[str, Any]) -> Iterator[Fault]:
    task, *others = document["tasks"]
    if others:
        yield Fault("/tasks", "there must be exactly one task")
    if "total" not in task["count"] and task["count"] != {"per_slot": 1}:
        yield Fault("/tasks/0/count", "the count must be 'per_slot: 1' or 'total'")
    if task["slot"] not in _slot_labels(document["resources"]):
        yield Fault("/tasks/0/slot", "the task must name the slot's label")


def _slot_labels(vertices: list[Any]) -> Iterator[str]:
    for vertex in vertices:
        if vertex["type"] == "slot":
            yield vertex["label"]
        yield from _slot_labels(vertex.get("with", []))


def _expand_short_form(short: dict[str, Any]) -> dict[str, Any]:
    """Return the jobspec that a short form stands for. The schema has accepted it."""
    options = dict(short)
    for key in options.keys() & {"tasks", "nodes", "cores", "gpus"}:
        options[key] = int(options[key])  # JSON's 1e3 is a float
    for key in "duration", "grace", "detach_timeout", "preemptible_after", "retry_delay":
        if isinstance(options.get(key), str):
            options[key] = read_seconds(options[key], f"/{key}")
    if options.get("preemptible_after") == inf:
        del options["preemptible_after"]
    if options.get("retry_delay", 0) > limits.RETRY_DELAY:
        raise JobspecError.at("/retry_delay", f"expected at most {limits.RETRY_DELAY} seconds")
    for key in "grace", "detach_timeout":
        if options.get(key) == inf:
            raise JobspecError.at(f"/{key}", "expected a length of time, such as 30s")
    options["shell_options"] = {key: options.pop(key) for key in _SHELL_KEYS if key in options}
    options["login_environment"] = "environment" in options
    # Flux gives whole nodes unless tasks are counted, which would override what these keys say.
    if "nodes" in options and not options.keys().isdisjoint(("cores", "gpus", "exclusive")):
        options.setdefault("tasks", options["nodes"])
    return build(**options)


def read_seconds(text: str, pointer: str) -> float:
    with located(pointer):
        is_limit = pointer == "/duration"
        seconds = duration.parse_limit(text, "s") if is_limit else duration.parse(text)
    if limits.DURATION < seconds < inf:
        raise JobspecError.at(pointer, f"expected at most {limits.DURATION} seconds")
    return seconds


def _as_written(fault: Fault) -> Fault:
    """Return a fault of the expanded jobspec, pointing into the short form instead."""
    for expanded, short in _SHORT_ORIGINS.items():
        if fault.pointer.startswith(expanded):
            return Fault(short + fault.pointer.removeprefix(expanded), fault.message)
    if fault.pointer == "/tasks":
        return fault
    if fault.pointer.endswith("/type"):  # the only type that the user writes
        return Fault("/mig", fault.message)
    return Fault("", fault.message)
