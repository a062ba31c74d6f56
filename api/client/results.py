"""What the public client returns: frozen snapshots of replies. `raw` is the whole reply.

Their fields name no type of the daemon's. Those do not load with the standard library alone, and
`typing.get_type_hints` would not find them. mypy checks the names below against the daemon's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from skerry.scheduler.model import reason as reasons
    from skerry.scheduler.model.views import jobs as job_views
    from skerry.scheduler.model.views import nodes as node_views
    from skerry.scheduler.model.views import queues as queue_views
    from skerry.scheduler.model.views.events import EventView, NoticeView

State = Literal["DEPEND", "SCHED", "RUN", "CLEANUP", "INACTIVE"]
Result = Literal["COMPLETED", "FAILED", "CANCELED", "TIMEOUT"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Reason:
    """Why a job waits, or ended badly."""

    code: str
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """What a job holds on one node."""

    node: str
    tasks: int
    cpus: str  # OS numbers, such as "8-15,96-103"
    gpus: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Port:
    """Where one of a job's TCP ports is."""

    node: str
    port: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A job as it stood when the daemon replied."""

    id: str
    name: str
    user: str
    state: State
    result: Result | None  # once it is inactive
    exit_code: int | None  # 128 + n for signal n; None if no task ran
    reason: Reason | None
    tags: tuple[str, ...]
    t_submit: float
    t_run: float | None
    t_inactive: float | None
    placement: tuple[Placement, ...]
    warnings: tuple[str, ...]
    ports: dict[str, Port] = field(default_factory=dict, hash=False)  # by name, while it runs
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """How a job stands, in brief. The state is UNKNOWN if there is no such job, or no longer."""

    id: str
    state: State | Literal["UNKNOWN"]
    result: Result | None = None
    exit_code: int | None = None
    warnings: tuple[str, ...] = ()
    refusal: str | None = None  # why a hold, release, update or kill has not taken effect


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """A line of a job's event log or, if `job` is None, a notice: "gap" or "nodes"."""

    job: str | None
    job_name: str | None
    name: str
    timestamp: float
    # These three come with a job's last event, "clean".
    result: Result | None
    exit_code: int | None
    reason: Reason | None
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Amount:
    """How many cores, GPUs or MIG slices there are, and how many of them are free."""

    total: int
    free: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """A node's state, and what it has."""

    name: str
    state: Literal["up", "drained", "down", "removed"]
    cores: Amount
    gpus: Amount
    mig: Amount
    raw: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Resources:
    """What an instance has, in all and on each node."""

    cores: Amount
    gpus: Amount
    mig: Amount
    rehearsal: bool
    nodes: tuple[Node, ...] = field(repr=False)
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class KeptFile:
    """A file that a job has kept."""

    path: str  # relative to the job's directory
    size: int
    mode: int  # its permissions
    mtime: float
    node: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """One run of a job."""

    attempt: int  # from 1
    t_run: float
    t_end: float | None
    result: Result | None
    exit_code: int | None
    reason: Reason | None
    placement: tuple[Placement, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Process:
    """A process of a running job. One that only a GPU's driver knows has no pid."""

    node: str
    pid: int | None
    command: str | None
    cpus: str | None
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """What would become of a jobspec, were it submitted now."""

    status: Literal["fits", "busy", "unsatisfiable"]
    placement: tuple[Placement, ...]  # if it fits
    reason: Reason | None  # if not


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """A job of an instance that did not complete. Its record may have been deleted."""

    id: str
    name: str
    result: Result
    exit_code: int  # at least 1
    message: str
    reaped: bool  # by a wait of the instance's script
    acknowledged: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Instance:
    """The top instance, or a nested one."""

    id: str | None  # of the job that owns it
    name: str | None
    depth: int
    path: tuple[str, ...]  # the owners, from the top down
    expiration: float | None
    nodes: str  # a hostlist
    rehearsal: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Queue:
    """A named queue. `raw` has its defaults, limits and caps."""

    name: str
    default: bool
    waiting: int
    running: int
    raw: dict[str, Any] = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """What the jobs of one user, or of one queue, have held."""

    name: str | None  # None for the jobs that are in no queue
    jobs: int
    core_hours: float
    gpu_hours: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """Whom the daemon takes a client for."""

    user: str
    uid: int  # that their jobs run as
    role: str  # "admin", "user" or "read-only"


def to_attempt(raw: job_views.AttemptView) -> Attempt:
    return Attempt(
        attempt=raw["attempt"],
        t_run=raw["t_run"],
        t_end=raw["t_end"],
        result=raw["result"],
        exit_code=raw["exit_code"],
        reason=_reason(raw["reason"]),
        placement=tuple(map(_placement, raw["placement"])),
    )


def to_process(raw: job_views.ProcessView) -> Process:
    return Process(
        node=raw["node"], pid=raw["pid"], command=raw["command"], cpus=raw["cpus"], raw=dict(raw)
    )


def to_trial(raw: job_views.TrialView) -> Trial:
    placement = tuple(map(_placement, raw["placement"] or ()))
    return Trial(status=raw["status"], placement=placement, reason=_reason(raw["reason"]))


def to_failure(raw: job_views.FailureView) -> Failure:
    return Failure(
        id=raw["id"],
        name=raw["name"],
        result=raw["result"],
        exit_code=raw["exit_code"],
        message=raw["message"],
        reaped=raw["reaped"],
        acknowledged=raw["acknowledged"],
    )


def to_instance(raw: node_views.InstanceView) -> Instance:
    return Instance(
        id=raw["id"],
        name=raw["name"],
        depth=raw["depth"],
        path=tuple(raw["path"]),
        expiration=raw["expiration"],
        nodes=raw["nodes"],
        rehearsal=raw["rehearsal"],
    )


def to_queue(raw: queue_views.QueueSummaryView) -> Queue:
    name, waiting, running = raw["name"], raw["waiting"], raw["running"]
    return Queue(name=name, default=raw["default"], waiting=waiting, running=running, raw=dict(raw))


def to_usage(raw: queue_views.UsageTotalView) -> Usage:
    cores, gpus = raw["core_hours"], raw["gpu_hours"]
    return Usage(name=raw["name"], jobs=raw["jobs"], core_hours=cores, gpu_hours=gpus)


def to_kept_file(raw: job_views.KeptFileView) -> KeptFile:
    return KeptFile(
        path=raw["path"], size=raw["size"], mode=raw["mode"], mtime=raw["mtime"], node=raw["node"]
    )


def to_job(raw: job_views.JobView) -> Job:
    return Job(
        id=raw["id"],
        name=raw["name"],
        user=raw["user"],
        state=raw["state"],
        result=raw["result"],
        exit_code=raw["exit_code"],
        t_submit=raw["t_submit"],
        t_run=raw["t_run"],
        t_inactive=raw["t_inactive"],
        reason=_reason(raw["reason"]),
        tags=tuple(raw["tags"]),
        placement=tuple(map(_placement, raw["placement"])),
        warnings=tuple(raw["warnings"]),
        ports={name: Port(node=at["node"], port=at["port"]) for name, at in raw["ports"].items()},
        raw=dict(raw),
    )


def to_statuses(raw: job_views.StatusesView) -> dict[str, Status]:
    known = {
        job["id"]: Status(
            id=job["id"],
            state=job["state"],
            result=job["result"],
            exit_code=job["exit_code"],
            warnings=tuple(job.get("warnings", ())),
            refusal=job.get("refusal"),
        )
        for job in raw["jobs"]
    }
    return known | {id: Status(id=id, state="UNKNOWN") for id in raw["unknown"]}


def to_event(raw: EventView | NoticeView) -> Event:
    of_job = None if raw["job"] is None else raw
    return Event(
        job=raw["job"],
        job_name=of_job["job_name"] if of_job else None,
        name=raw["name"],
        timestamp=raw["timestamp"],
        result=of_job.get("result") if of_job else None,
        exit_code=of_job.get("exit_code") if of_job else None,
        reason=_reason(of_job.get("reason")) if of_job else None,
        raw=dict(raw),
    )


def to_resources(raw: node_views.ResourceListingView) -> Resources:
    return Resources(
        cores=_amount(raw["totals"]["cores"]),
        gpus=_amount(raw["totals"]["gpus"]),
        mig=_amount(raw["totals"]["mig"]),
        rehearsal=raw["rehearsal"],
        nodes=tuple(map(to_node, raw["nodes"])),
        raw=dict(raw),
    )


def _reason(raw: reasons.Reason | None) -> Reason | None:
    return Reason(code=raw["code"], message=raw["message"]) if raw else None


def _placement(raw: job_views.PlacementView) -> Placement:
    gpus = tuple(gpu["id"] for gpu in raw["gpus"])
    return Placement(node=raw["node"], tasks=raw["tasks"], cpus=raw["cpus"], gpus=gpus)


def to_node(raw: node_views.NodeView) -> Node:
    return Node(
        name=raw["name"],
        state=raw["state"],
        cores=_amount(raw["cores"]),
        gpus=_counted([gpu for gpu in raw["gpus"] if not gpu["mig_mode"]]),
        mig=_counted(raw["mig"]),
        raw=dict(raw),
    )


def _amount(raw: node_views.CountView) -> Amount:
    return Amount(total=raw["total"], free=raw["free"])


def _counted(devices: Sequence[node_views.GpuView | node_views.MigSliceView]) -> Amount:
    return Amount(total=len(devices), free=sum(each["state"] == "free" for each in devices))
