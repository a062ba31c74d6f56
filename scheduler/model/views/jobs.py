"""Replies about jobs. They are plain dicts at run time, and the OpenAPI document is made of them.

Times are seconds since 1970, memory is in bytes, and a job's id is in F58.
"""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from skerry.scheduler.model.reason import Reason

# The values of `JobState` and `Result`, as the plain text that a client receives.
StateName = Literal["DEPEND", "SCHED", "RUN", "CLEANUP", "INACTIVE"]
ResultName = Literal["COMPLETED", "FAILED", "CANCELED", "TIMEOUT"]


class GrantedGpuView(TypedDict):
    """A GPU that a job holds, whole or in part."""

    id: int
    uuid: str | None
    pci_bus_id: str | None
    share: NotRequired[int]
    """Bytes of its memory, if the job has only a share."""


class GrantedSliceView(TypedDict):
    """A MIG slice that a job holds."""

    uuid: str
    profile: str
    gpu: int
    """The id of the GPU that it is cut from."""


class PlacementView(TypedDict):
    """What a job has on one node."""

    node: str
    rank: int
    """In the job's instance."""
    tasks: int
    cores: str
    """Logical ids, as in R."""
    cpus: str
    """OS CPU numbers, as an idset."""
    gpus: list[GrantedGpuView]
    mig: list[GrantedSliceView]
    memory: NotRequired[int]
    """Bytes, if it asked for memory."""
    exclusive: NotRequired[bool]
    properties: NotRequired[list[str]]


class PortView(TypedDict):
    """Where one of a job's TCP ports is."""

    node: str
    port: int


class UsageView(TypedDict):
    """What a job has used. Null is unknown, as the figures of AMD GPUs are.

    GPUs are looked at once a second, and whenever a shared one fills by 64 MB: brief peaks are
    missed. Their figures are stored every 30 seconds, and carry on after a restart.
    """

    cpu_seconds: float | None
    """User and system time of all its processes."""
    peak_memory: int | None
    """Resident bytes, on the node that had most."""
    gpu_utilisation: float | None
    """Per cent, as in `nvidia-smi`, averaged over time and over its GPUs. For a share, that of its
    own processes. Null for slices and with `--mps`, where the driver does not tell."""
    peak_gpu_memory: int | None
    """Bytes that its processes held at once, over all its GPUs."""


class PublicJobFields(TypedDict):
    """What anyone who may list jobs sees of another user's."""

    id: str
    """In F58."""
    name: str
    user: str
    state: StateName
    result: ResultName | None
    """Set once it is inactive."""
    exit_code: int | None
    """The greatest of its tasks'; 128 + n for signal n. Null if no task ran."""
    t_submit: float
    """Seconds since 1970, as all times are."""
    t_run: float | None
    """The real start."""
    t_inactive: float | None
    expiration: float | None
    """When its time is up: the limit counts from `t_run`, up to the end of its instance."""
    placement: list[PlacementView]
    """One entry for each node. Until it is allocated, this is empty and its counts are null."""
    nnodes: int | None
    ntasks: int | None
    duration: float
    """Its time limit in seconds; 0 is none."""
    urgency: int
    """From 0, which is held, to 31."""
    tags: list[str]
    usage: UsageView
    instance: str | None
    """The job that owns its instance; null at the top."""
    nested: bool
    """Whether it owns an instance."""
    queue: str | None
    group: str | None
    """The first of the jobs that it starts with."""
    on_end_of: str | None
    """If it runs the `on-end` command of a job: that job, or the first of its array."""
    attempt: int
    """How often it has been allocated. The other fields are those of the latest attempt."""


class JobView(PublicJobFields):
    """A job. Its command, warnings, paths and ports are shown only to its owner and admins."""

    reason: Reason | None
    """Why it waits, or ended badly."""
    command: list[str] | None
    """Null if it is another user's."""
    warnings: list[str]
    """Options that had no effect, output that was cut, and while it runs, nodes that are down."""
    stdout_path: str | None
    """Where it is redirected; null if the daemon keeps it."""
    stderr_path: str | None
    """Where it is redirected; null if the daemon keeps it."""
    ports: dict[str, PortView]
    """By their names, from when its tasks have started until it ends."""


class JobPageView(TypedDict):
    """A page of jobs, newest first."""

    jobs: list[JobView]
    next: str | None
    """The `cursor` of the next page."""
    rehearsal: bool
    """Whether any node is simulated."""


class SubmittedView(TypedDict):
    """The jobs that one request has made."""

    ids: list[str]
    """In the order of the request."""
    warnings: list[str]


class TrialView(TypedDict):
    """What would become of one jobspec."""

    status: Literal["fits", "busy", "unsatisfiable"]
    """`fits`: it would start now, or waits only for another of them to start. `busy`: it would
    wait, or the daemon takes no jobs just now. `unsatisfiable`: it would be refused, or fail at
    once by a dependency. The others are tried without it, though a submission is refused whole."""
    placement: list[PlacementView] | None
    reason: Reason | None


class FitView(TypedDict):
    """What would become of a submission now."""

    fits: bool
    """Whether all of its jobs would start."""
    results: list[TrialView]


class JobStatusView(TypedDict):
    """How a job stands."""

    id: str
    state: StateName
    result: ResultName | None
    """Set once it has ended."""
    exit_code: int | None
    """The greatest of its tasks'; 128 + n for signal n."""
    warnings: NotRequired[list[str]]
    """If it has any, and is yours or you are an admin."""
    refusal: NotRequired[str]
    """Why a hold, release or update has left it as it was, or a signal has not reached it."""


class StatusesView(TypedDict):
    """How the selected jobs stand. A long reply is not a snapshot of one moment."""

    jobs: list[JobStatusView]
    unknown: list[str]
    """Ids of no job, or of a deleted one, as they were written. They are otherwise ignored."""


class WaitedView(StatusesView):
    """How the selected jobs stand after a wait."""

    done: bool
    """False if the time was up first."""


class CanceledView(StatusesView):
    """How the selected jobs stand after a cancel."""

    canceled: int
    """How many of them were active."""


class SignaledView(StatusesView):
    """How the selected jobs stand after a signal."""

    signaled: int
    """How many of them have had it, on all their nodes."""


class HeldView(StatusesView):
    """How the selected jobs stand after a hold."""

    held: int
    """How many of them were waiting, and are now held."""


class ReleasedView(StatusesView):
    """How the selected jobs stand after a release."""

    released: int
    """How many of them were released or confirmed."""


class UpdatedView(StatusesView):
    """How the selected jobs stand after an update."""

    updated: int
    """How many of them now have the new values."""


class AttemptView(TypedDict):
    """One run of a job."""

    attempt: int
    t_run: float
    t_end: float | None
    result: ResultName | None
    exit_code: int | None
    reason: Reason | None
    """Why it ended badly."""
    placement: list[PlacementView]


class AttemptsView(TypedDict):
    """A job's runs, oldest first. The last may not have ended."""

    attempts: list[AttemptView]


class ProcessGpuView(TypedDict):
    """A process's use of one GPU."""

    id: int | None
    uuid: str
    memory: int | None
    """Bytes."""


class ProcessView(TypedDict):
    """A process of a running job."""

    node: str
    pid: int | None
    """Null if the GPU's driver knows it by another pid. Then it has only `node` and `gpus`."""
    command: str | None
    cpus: str | None
    """OS CPU numbers, as an idset."""
    gpus: list[ProcessGpuView] | None
    """Null is unknown."""


class ProcessesView(TypedDict):
    """Where a job's processes are now, and what it has used so far."""

    placement: list[PlacementView]
    processes: list[ProcessView]
    usage: UsageView
    rehearsal: bool
    """Whether any node is simulated."""


class FailureView(TypedDict):
    """A job that did not complete, as its instance remembers it."""

    id: str
    name: str
    result: ResultName
    exit_code: int
    """At least 1."""
    message: str
    reaped: bool
    """Whether a wait has passed it on to the instance's script, which it then does not fail."""
    acknowledged: bool
    """Whether even a later `wait --all` leaves it out."""


class KeptFileView(TypedDict):
    """A file that a job has kept."""

    path: str
    """Relative to the job's directory. Another node's file of the same path has `@NODE` added."""
    size: int
    mode: int
    """Its permissions, such as 420 for 0o644."""
    mtime: float
    node: str


class KeptFilesView(TypedDict):
    """The files that a job has kept. Its warnings say what it could not keep."""

    files: list[KeptFileView]
    total: int
    """How many there are, whatever the `limit`."""
    size: int
    """The bytes of them all."""
    attempt: int | None
    """The one that left them: the last that could keep any. Null if none could."""


class FailuresView(TypedDict):
    """The jobs of an instance that did not complete."""

    failures: list[FailureView] | None
    """Null where the instance has no script."""


class ReapedView(TypedDict):
    """An empty object."""
