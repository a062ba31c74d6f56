"""What the client returns: snapshots, which never change. `raw` has all that the daemon said."""

from dataclasses import dataclass, field
from typing import Literal

from skerry.api.client.transport import Json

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
class Job:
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
    raw: Json = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """The little that is said of each of many jobs. UNKNOWN: no such job, or it was deleted."""

    id: str
    state: State | Literal["UNKNOWN"]
    result: Result | None = None
    exit_code: int | None = None
    warnings: tuple[str, ...] = ()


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
    raw: Json = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Amount:
    total: int
    free: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    name: str
    state: Literal["up", "drained", "down"]
    cores: Amount
    gpus: Amount
    mig: Amount


@dataclass(frozen=True, slots=True, kw_only=True)
class Resources:
    cores: Amount
    gpus: Amount
    mig: Amount
    rehearsal: bool
    nodes: tuple[Node, ...] = field(repr=False)
    raw: Json = field(repr=False, compare=False)


def to_job(raw: Json) -> Job:
    plain = "id", "name", "user", "state", "result", "exit_code", "t_submit", "t_run", "t_inactive"
    return Job(
        **{name: raw[name] for name in plain},
        reason=_reason(raw["reason"]),
        tags=tuple(raw["tags"]),
        placement=tuple(map(_placement, raw["placement"])),
        warnings=tuple(raw["warnings"]),
        raw=raw,
    )


def to_statuses(raw: Json) -> dict[str, Status]:
    known = {
        job["id"]: Status(
            id=job["id"],
            state=job["state"],
            result=job["result"],
            exit_code=job["exit_code"],
            warnings=tuple(job.get("warnings", ())),
        )
        for job in raw["jobs"]
    }
    return known | {id: Status(id=id, state="UNKNOWN") for id in raw["unknown"]}


def to_event(raw: Json) -> Event:
    return Event(
        job=raw["job"],
        job_name=raw.get("job_name"),
        name=raw["name"],
        timestamp=raw["timestamp"],
        result=raw.get("result"),
        exit_code=raw.get("exit_code"),
        reason=_reason(raw.get("reason")),
        raw=raw,
    )


def to_resources(raw: Json) -> Resources:
    return Resources(
        **{kind: _amount(raw["totals"][kind]) for kind in ("cores", "gpus", "mig")},
        rehearsal=raw["rehearsal"],
        nodes=tuple(map(_node, raw["nodes"])),
        raw=raw,
    )


def _reason(raw: Json | None) -> Reason | None:
    return Reason(code=raw["code"], message=raw["message"]) if raw else None


def _placement(raw: Json) -> Placement:
    gpus = tuple(gpu["id"] for gpu in raw["gpus"])
    return Placement(node=raw["node"], tasks=raw["tasks"], cpus=raw["cpus"], gpus=gpus)


def _node(raw: Json) -> Node:
    return Node(
        name=raw["name"],
        state=raw["state"],
        cores=_amount(raw["cores"]),
        gpus=_counted([gpu for gpu in raw["gpus"] if not gpu["mig_mode"]]),
        mig=_counted(raw["mig"]),
    )


def _amount(raw: Json) -> Amount:
    return Amount(total=raw["total"], free=raw["free"])


def _counted(devices: list[Json]) -> Amount:
    return Amount(total=len(devices), free=sum(each["state"] == "free" for each in devices))
