"""A job, to and from its row, and the typed records that queries return.

The keys and the defaults here are part of the stored format, and do not follow the model's.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from math import inf
from typing import Any

import msgspec
import orjson

from skerry.jobspec import idset, jobid
from skerry.jobspec.model import Jobspec, Request, Retry
from skerry.scheduler.model.job import (
    PLAIN_ATTRIBUTES,
    Demands,
    Handover,
    Job,
    JobAttributes,
    JobSnapshot,
    JobState,
    Memo,
    Result,
    SharedFile,
    exit_code,
    expiration,
)
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.model.views.jobs import (
    PlacementView,
    PortView,
    PublicJobFields,
    ResultName,
    StateName,
    UsageView,
)
from skerry.scheduler.store import grants
from skerry.scheduler.store.grants import Place
from skerry.scheduler.store.rows import DURATION, URGENCY

# An empty string stands for NULL, since sqlite3 searches for an adapter each time it binds None.
# No placeholder has a number such as ?2: before 3.12.4, Python 3.12 warns each time it binds one.
# A job that is given no place keeps the one that it has, in the same attempt.
SET_PROGRESS = """
    INSERT INTO jobs (
        id, jobspec, t_submit, state, attempt, started, has_started, t_run, open_ranks, deadline,
        memo, grant, node, rank, result, status, t_inactive, reason, notes, usage
    ) VALUES (
        ?, ?, ?, ?, ?, ?, ?, nullif(?, ''), nullif(?, ''), nullif(?, ''),
        nullif(?, ''), nullif(?, ''), nullif(?, ''), nullif(?, ''), nullif(?, ''), nullif(?, ''),
        nullif(?, ''), nullif(?, ''), nullif(?, ''), nullif(?, '')
    ) ON CONFLICT (id) DO UPDATE SET
    more = 0, state = excluded.state, attempt = excluded.attempt, started = excluded.started,
    has_started = excluded.has_started, t_run = excluded.t_run,
    open_ranks = excluded.open_ranks, deadline = excluded.deadline, memo = excluded.memo,
    grant = coalesce(excluded.grant, CASE attempt WHEN excluded.attempt THEN grant END),
    node = coalesce(excluded.node, CASE attempt WHEN excluded.attempt THEN node END),
    rank = coalesce(excluded.rank, CASE attempt WHEN excluded.attempt THEN rank END),
    result = excluded.result, status = excluded.status, t_inactive = excluded.t_inactive,
    reason = excluded.reason, notes = excluded.notes, usage = excluded.usage
"""
# This does the same in half the time, for a job that has just been placed and `is_uneventful`.
SET_PLACED = """
    INSERT INTO jobs (
        id, started, has_started, t_run, open_ranks, memo, jobspec, t_submit, deadline,
        grant, node, rank, state, attempt
    ) VALUES (?, ?, ?, ?, ?, nullif(?, ''), ?, ?, nullif(?, ''), ?, ?, ?, 'RUN', 1)
    ON CONFLICT (id) DO UPDATE SET
    more = 0, started = excluded.started, has_started = excluded.has_started,
    t_run = excluded.t_run, open_ranks = excluded.open_ranks, memo = excluded.memo,
    deadline = excluded.deadline, grant = excluded.grant, node = excluded.node,
    rank = excluded.rank, state = 'RUN', attempt = 1
"""
# The column `terms` holds what has no column of its own, unless it has this value.
_DEFAULTS: dict[str, object] = {
    "nested": False,
    "depends": False,
    "retry": (0, ("failure", "node-loss"), 1.0),
    "preemptible_after": None,
    "call": 0,
    "max_running": 0,
    "together": None,
    "grace": None,
    "waits": False,
    "shared_files": [],
    "on_end_of": 0,
}

# Each column costs a tenth of a row's time, so those that few jobs have come as one.
STATUS_COLUMNS = """
    user, submissions.parent, state, CASE state WHEN 'INACTIVE' THEN result END,
    CASE state WHEN 'INACTIVE' THEN status END, jobspec,
    CASE WHEN coalesce(notes, unheld_urgency, unconfirmed) IS NOT NULL
    THEN json_array(json(CAST(notes AS TEXT)), unheld_urgency, unconfirmed) END
"""
ATTRIBUTE_COLUMNS = "user, submissions.parent, queue, terms"
# The placement of a job on many nodes is large, so it is read by itself.
JOB_COLUMNS = f"""
    jobspec, uid, tags, notes, {DURATION}, {URGENCY}, unheld_urgency, unconfirmed, state,
    attempt, t_submit, t_run, t_inactive, result, status, reason, usage, summary, nslots, deadline,
    name, {ATTRIBUTE_COLUMNS}, ports,
    grants.id, node, rank, CASE WHEN node IS NOT NULL THEN placement END
"""
ACTIVE_COLUMNS = f"""
    jobs.id, more, jobspec, kind, is_array, state, {DURATION}, {URGENCY}, uid, t_submit, t_run,
    unconfirmed, memo, attempt, name, {ATTRIBUTE_COLUMNS},
    retried, started, has_started, status, result, reason, notes, usage, open_ranks, deadline,
    record, node
"""

# sqlite3 binds an exact `str` several times as fast as a subclass.
_NAMES: dict[JobState | Result | None, str] = {None: ""}
_NAMES |= {each: str(each) for each in (*JobState, *Result)}
_STATES = {str(state): state for state in JobState}

_UNKNOWN_USAGE = UsageView(
    cpu_seconds=None, peak_memory=None, gpu_utilisation=None, peak_gpu_memory=None
)


class JobRecord(msgspec.Struct, frozen=True):
    """A job as of the last commit, with its present allocation if it has one."""

    id: int
    user: str
    parent: int  # the job that owns its instance; 0 at the top
    state: StateName
    public: PublicJobFields  # what anyone may see of it
    uid: int
    attributes: JobAttributes
    jobspec_id: int
    command: list[str]  # shortened if it is long
    is_redirected: bool  # whether its stdout or its stderr goes to a file of the user's
    warnings: list[str]
    unheld_urgency: int | None  # the last that it had above 0, once it has been changed
    unconfirmed: int | None  # from a restore until it is confirmed: the urgency that it then gets
    ending: Reason | None  # why it ends badly, from when that is decided
    nslots: int | None
    ports: dict[str, PortView]  # while it runs


class JobStatus(msgspec.Struct, gc=False):
    """How a job stands: its id and `STATUS_COLUMNS` as they are, as millions may be read."""

    id: int
    user: str
    parent: int
    state: StateName
    result: ResultName | None
    status: int | None  # as `wait` gives it
    jobspec_id: int
    rarities: str | None
    more: int = 0  # how many of the following jobs it stands for, until the reader has parted them

    @property
    def notes(self) -> list[str]:
        """The warnings that it has had since its submission."""
        return (self.rarities and orjson.loads(self.rarities)[0]) or []

    @property
    def unheld_urgency(self) -> int | None:
        return orjson.loads(self.rarities)[1] if self.rarities else None

    @property
    def unconfirmed(self) -> int | None:
        return orjson.loads(self.rarities)[2] if self.rarities else None


@lru_cache(maxsize=1024)
def encode_attributes(attributes: JobAttributes) -> bytes | None:
    """Return the value of the column `terms`. It is None for most jobs."""
    fields = {
        "nested": attributes.nested,
        "depends": attributes.depends,
        "retry": (attributes.retry.times, attributes.retry.on, attributes.retry.delay),
        "preemptible_after": attributes.preemptible_after,
        "call": attributes.submission_id,
        "max_running": attributes.max_running,
        "together": attributes.together,
        "grace": attributes.grace,
        "waits": attributes.waits,
        "shared_files": [(file.stream, file.number, file.jobs) for file in attributes.shared_files],
        "on_end_of": attributes.on_end_of,
    }
    unusual = {key: value for key, value in fields.items() if value != _DEFAULTS[key]}
    return msgspec.json.encode(unusual) if unusual else None


@lru_cache(maxsize=1024)
def decode_attributes(
    user: str, parent: int, queue: str | None, terms: bytes | None
) -> JobAttributes:
    """Decode `ATTRIBUTE_COLUMNS`. Equal attributes mostly share an object."""
    if terms is None:
        return JobAttributes(user, parent, queue, *PLAIN_ATTRIBUTES[3:])
    fields = _DEFAULTS | orjson.loads(terms)
    times, on, *delay = fields["retry"]  # Format 2 has no delay.
    files = [SharedFile(stream=s, number=n, jobs=jobs) for s, n, jobs in fields["shared_files"]]
    return JobAttributes(
        user=user,
        parent=parent,
        queue=queue,
        nested=fields["nested"],
        depends=fields["depends"],
        retry=Retry(times=times, on=tuple(on), delay=delay[0] if delay else 1.0),
        preemptible_after=fields["preemptible_after"],
        submission_id=fields["call"],
        max_running=fields["max_running"],
        together=fields["together"],
        grace=fields["grace"],
        waits=fields["waits"],
        shared_files=tuple(files),
        on_end_of=fields["on_end_of"],
    )


def is_uneventful(job: JobSnapshot) -> bool:
    """Return whether the job runs its first attempt on one node, and there is no more to say."""
    is_first = job.state is JobState.RUN and job.attempt == len(job.open_ranks) == 1
    return is_first and job.status is None and not (job.reason or job.notes or job.usage)


def encode_placed(job: JobSnapshot, memo: Memo, place: Place) -> tuple[object, ...]:
    """Return the values for `SET_PLACED`."""
    return (
        job.id,
        1 if job.started else 0,
        1 if job.has_started else 0,
        job.t_run,
        *job.open_ranks,
        _encode_memo(memo, job.t_submit),
        job.jobspec_id,
        job.t_submit,
        "" if job.deadline == inf else job.deadline,
        *place,
    )


def encode_progress(job: JobSnapshot, memo: Memo, place: Place) -> tuple[object, ...]:
    """Return the values for `SET_PROGRESS`."""
    return (
        job.id,
        job.jobspec_id,
        job.t_submit,
        _NAMES[job.state],
        job.attempt,
        1 if job.started else 0,
        1 if job.has_started else 0,
        "" if job.t_run is None else job.t_run,
        idset.encode(job.open_ranks) if job.open_ranks else "",
        "" if job.deadline == inf else job.deadline,
        _encode_memo(memo, job.t_submit),
        *place,
        _NAMES[job.result],
        "" if job.status is None else job.status,
        "" if job.t_inactive is None else job.t_inactive,
        orjson.dumps(job.reason) if job.reason else "",
        orjson.dumps(job.notes) if job.notes else "",
        orjson.dumps(job.usage) if job.usage else "",
    )


def _encode_memo(memo: Memo, t_submit: float) -> bytes | float | str:
    """Return nothing, the expected end if that is all, or else JSON.

    Times count from the job's submission, so that they follow a step of the clock with it.
    """
    end = memo.expected_end - t_submit  # JSON has null for math.inf.
    if memo == Memo(memo.expected_end):
        return "" if end == inf else end
    exit_due = None if memo.exit_due is None else memo.exit_due - t_submit
    demands = memo.demands and (memo.demands.made, memo.demands.next_at - t_submit)
    successors = [(job, stop) if stop else job for job, stop in memo.successors]
    flags = memo.is_yielding, memo.is_closed
    return orjson.dumps((end, exit_due, memo.culprit, *flags, demands, *successors))


def _decode_memo(stored: bytes | float, t_submit: float) -> Memo:
    if isinstance(stored, float):
        return Memo(t_submit + stored)
    end, exit_due, culprit, is_yielding, is_closed, demands, *successors = orjson.loads(stored)
    return Memo(
        expected_end=inf if end is None else t_submit + end,
        exit_due=None if exit_due is None else t_submit + exit_due,
        culprit=culprit,
        is_yielding=is_yielding,
        is_closed=is_closed,
        demands=demands and Demands(made=demands[0], next_at=t_submit + demands[1]),
        successors=tuple(
            Handover(each, None) if isinstance(each, int) else Handover(each[0], tuple(each[1]))
            for each in successors
        ),
    )


def decode_jobs(
    rows: Iterable[sqlite3.Row],
    jobspec_of: Callable[[int], Jobspec],
    number_of: Callable[[int], int],
) -> Iterator[tuple[Job, Memo | None]]:
    """Decode rows of `ACTIVE_COLUMNS`, without dependencies. One jobspec of each kind is parsed."""
    kinds: dict[int, tuple[Request, float | None, bool]] = {}
    name = ""
    for row in rows:
        first, more, jobspec_id, kind, is_array, state, duration, urgency, uid = row[:9]
        t_submit, t_run, unconfirmed, memo, attempt = row[9:14]
        if kind not in kinds:
            jobspec = jobspec_of(jobspec_id)
            kinds[kind] = jobspec.request, jobspec.shell.exit_timeout, jobspec.shell.exit_on_error
        request, exit_timeout, exit_on_error = kinds[kind]
        attributes = decode_attributes(*row[15:19])
        name = name if row[14] == name else row[14]  # Equal names mostly share an object.
        for id in range(first, first + more + 1):
            job = Job(
                id=id,
                request=request,
                duration=duration,
                t_submit=t_submit,
                urgency=urgency,
                uid=uid,
                copy=number_of(id) if is_array else None,
                jobspec_id=jobspec_id,
                exit_timeout=exit_timeout,
                exit_on_error=exit_on_error,
                t_logged=t_run or t_submit,
                name=name,
                attributes=attributes,
                dependencies=(),
                state=_STATES[state],
                is_restored=unconfirmed is not None,
            )
            if attempt:
                _decode_progress(job, row)
            yield job, None if memo is None else _decode_memo(memo, t_submit)


def _decode_progress(job: Job, row: sqlite3.Row) -> None:
    job.attempt, job.retried = row["attempt"], row["retried"]
    job.started, job.has_started = bool(row["started"]), bool(row["has_started"])
    job.t_run, job.status = row["t_run"], row["status"]
    job.result = row["result"] and Result(row["result"])
    job.reason = row["reason"] and orjson.loads(row["reason"])
    job.notes = tuple(orjson.loads(row["notes"] or "[]"))
    job.usage = row["usage"] and orjson.loads(row["usage"])
    if row["record"] is not None:
        job.record = grants.decode_record(row["record"], row["node"])
        job.open_ranks = set(idset.decode(row["open_ranks"] or ""))
        job.deadline = row["deadline"] or inf


def job_record(id: int, row: Sequence[Any], placement: list[PlacementView]) -> JobRecord:
    """Decode `JOB_COLUMNS`. Finding each by its name would take most of the time."""
    jobspec_id, uid, tags, notes, duration, urgency, unheld_urgency, unconfirmed = row[:8]
    state, attempt, t_submit, t_run, t_inactive, result, status, reason, usage = row[8:17]
    summary, nslots, deadline = orjson.loads(row[17]), row[18], row[19]
    name, attributes = row[20], decode_attributes(*row[21:25])
    public: PublicJobFields = {
        "id": jobid.encode(id),
        "name": name,
        "user": attributes.user,
        "state": state,
        "result": result if state == "INACTIVE" else None,
        "exit_code": status and exit_code(status) if state == "INACTIVE" else None,
        "t_submit": t_submit,
        "t_run": t_run,
        "t_inactive": t_inactive,
        "expiration": expiration(t_run, duration, deadline or inf),
        "placement": placement,
        "nnodes": len(placement) or None,
        "ntasks": sum([entry["tasks"] for entry in placement]) or None,
        "duration": duration,
        "urgency": urgency,
        "tags": orjson.loads(tags) if tags else [],
        "usage": _UNKNOWN_USAGE | orjson.loads(usage) if usage else _UNKNOWN_USAGE,
        "instance": jobid.encode(attributes.parent) if attributes.parent else None,
        "nested": attributes.nested,
        "queue": attributes.queue,
        "group": jobid.encode(attributes.submission_id) if attributes.together else None,
        "on_end_of": jobid.encode(attributes.on_end_of) if attributes.on_end_of else None,
        "attempt": attempt,
    }
    return JobRecord(
        id=id,
        user=attributes.user,
        parent=attributes.parent,
        state=state,
        public=public,
        uid=uid,
        attributes=attributes,
        jobspec_id=jobspec_id,
        command=summary["command"],
        is_redirected=summary["redirected"],
        warnings=summary["warnings"] + orjson.loads(notes) if notes else summary["warnings"],
        unheld_urgency=unheld_urgency,
        unconfirmed=unconfirmed,
        # A job that runs on after losing output has a reason in store, but no result yet.
        ending=orjson.loads(reason) if reason and result else None,
        nslots=nslots,
        ports=orjson.loads(row[25]) if row[25] and state != "INACTIVE" else {},
    )
