"""A validated jobspec, as the later stages read it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import orjson

from skerry.jobspec.constraint import Constraint
from skerry.jobspec.count import Count
from skerry.jobspec.errors import Fault

Nested = Literal["skerry", "flux"]


class Resource(NamedTuple):
    """A vertex of a jobspec's `resources`."""

    type: str
    count: Count  # type: ignore[assignment]  # hides tuple.count
    children: tuple["Resource", ...] = ()
    label: str | None = None
    exclusive: bool | None = None  # None: not stated
    unit: str | None = None


class GpuFilter(NamedTuple):
    """Which GPUs a job accepts."""

    model: str | None = None
    min_memory: int = 0  # bytes


class Request(NamedTuple):
    """All that decides where a job fits. Hashable, so that equal requests share their work."""

    resources: tuple[Resource, ...]
    constraint: Constraint | None = None
    gpu: GpuFilter | None = None
    locality_required: bool = False
    members: tuple["Request", ...] = ()  # of a group that starts together; it has nothing else
    same_node: bool = False


class Task(NamedTuple):
    """An entry of a jobspec's `tasks`."""

    command: tuple[str, ...]
    slot: str  # always the label of a slot in the request
    per: Literal["per_slot", "total", "per_resource"]
    count: int  # type: ignore[assignment]  # hides tuple.count
    resource: str | None  # the type that `per_resource` counts
    environment: Mapping[str, str | None]  # laid over the job's; None unsets


class File(NamedTuple):
    """A file, directory or link that a jobspec carries."""

    path: str  # relative to the job's temporary directory
    mode: int  # a whole st_mode, type bits included
    data: bytes  # a link's target; empty for a directory
    mtime: int | None = None


class Stream(NamedTuple):
    """Where stdout or stderr goes."""

    path: str | None = None  # a template; None keeps the output with the job
    label: bool = False


class Affinity(NamedTuple):
    """How tasks are bound to CPUs or GPUs."""

    mode: Literal["on", "off", "per-task", "map"] = "on"
    map: tuple[tuple[int, ...], ...] = ()  # OS CPU numbers or GPU ids, one entry a local task


class Container(NamedTuple):
    """The image that each task runs in."""

    image: str
    in_registry: bool = True  # as opposed to a file, or an address that only Apptainer knows
    runtime: Literal["podman", "docker", "apptainer"] | None = None  # None: any that the node has
    mounts: tuple[str, ...] = ()


class ShellOptions(NamedTuple):
    """A jobspec's `attributes.system.shell.options`."""

    stdin: str | None = None  # a path template
    stdout: Stream = Stream()
    stderr: Stream = Stream()  # already follows stdout where only that is redirected
    append: bool = False
    output_limit: int | None = None  # bytes of kept output
    cpu_affinity: Affinity = Affinity()
    gpu_affinity: Affinity = Affinity()
    gpu_uuids: bool = False  # gpu-ids=uuid
    per_resource: tuple[Literal["node", "core"], int] | None = None
    rlimits: tuple[tuple[str, int], ...] = ()  # soft limits by lower-case name; -1 is unlimited
    umask: int | None = None
    group: str | None = None  # by name; None: the user's own
    exit_timeout: float | None = None  # None: only after a failure or with MPI; inf: never
    exit_on_error: bool = False
    signal: tuple[int, float] | None = None  # signal number, seconds before the time limit
    taskmap: tuple[str, str] | None = None  # scheme, value
    container: Container | None = None
    pmi: bool | None = None  # whether its tasks are offered PMI-1; None: if there are several
    torch: bool = False  # whether they get the variables of PyTorch's distributed start-up
    sent_stdin: Literal["piped", "typed"] | None = None  # by a client, to every task
    terminal: tuple[int, int] | None = None  # task 0's rows and columns at first; 0 is the usual


class Retry(NamedTuple):
    """When, and how often, a job is queued again."""

    times: int = 0
    on: tuple[str, ...] = ("failure", "node-loss")
    delay: float = 1.0  # seconds before the first; the later pauses grow


class _JobspecFields(NamedTuple):
    json: bytes  # what is stored and served: never the short form, never a token
    request: Request
    tasks: tuple[Task, ...]
    name: str
    duration: float  # seconds; 0 is no limit
    cwd: str | None
    environment: Mapping[str, str] | None  # None: the jobspec gives none
    files: tuple[File, ...]
    shell: ShellOptions
    dependencies: tuple[tuple[str, str], ...]  # scheme, value
    warnings: tuple[Fault, ...]  # valid, but without effect here
    unsupported: tuple[Fault, ...]  # valid, but Skerry cannot honour it: submission is refused
    nested: Nested | None = None  # its task owns an instance; whose commands
    queue: str | None = None
    retry: Retry = Retry()
    preemptible_after: float | None = None
    grace: float | None = None  # seconds from the signal that stops it to SIGKILL
    login_environment: bool = False  # whether `environment` is laid over a login's
    waits: bool = False  # for the jobs of its instance, once its script has exited with 0
    ports: tuple[str, ...] = ()  # their names
    scratch: bool = False  # whether it starts in its temporary directory
    keep: tuple[str, ...] = ()  # patterns for the files to keep, relative to where it starts
    on_end: str | None = None  # a shell command, for when it or its array has ended
    detach_timeout: float | None = None  # seconds for which its terminal may have no client


class Jobspec(_JobspecFields):
    """A valid jobspec, and the document that it was read from."""

    @cached_property
    def document(self) -> dict[str, Any]:
        """`json` as data, which takes ten times the memory and is then kept."""
        return dict(orjson.loads(self.json))
