"""Active jobs and drains, read back from the store after a restart."""

import sqlite3
from collections.abc import Iterator, Sequence
from functools import cache
from math import inf
from typing import NamedTuple

import orjson

from skerry.jobspec import idset
from skerry.jobspec.model import Request
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.events import GpuDrained, JobsSubmitted, NodeDrained
from skerry.scheduler.model.job import NOT_ITS_FAULT, UNHEARD, Dependency, Job, JobState, Result
from skerry.scheduler.queue import backoff
from skerry.scheduler.queue.dependencies import jobs_among
from skerry.scheduler.store.codec import attributes_of
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.reader import Reader


class _Kind(NamedTuple):
    request: Request
    exit_timeout: float | None
    exit_on_error: bool


def active_jobs(reader: Reader, shelf: JobspecCache) -> JobsSubmitted:
    """Oldest first. One that runs has the record of its allocation."""
    jobs, awaited = [], set[int]()
    kinds: dict[int, _Kind] = {}

    @cache
    def dependencies(jobspec_id: int) -> list[Dependency]:
        listed = reader.dependencies(jobspec_id)
        awaited.update(jobs_among(listed))
        return listed

    for row in reader.active_jobs():
        if row["kind"] not in kinds:
            jobspec = shelf.get(row["jobspec"])
            shell = jobspec.shell
            kinds[row["kind"]] = _Kind(jobspec.request, shell.exit_timeout, shell.exit_on_error)
        jobs.append(job := _as_submitted(row, kinds[row["kind"]]))
        if row["attempt"]:
            _add_progress(job, row)
            if job.attempt > (job.t_run is not None):
                _add_attempts(job, reader.earlier_attempts(job.id))
        elif row["state"] == "DEPEND":
            job.state, job.dependencies = JobState.DEPEND, dependencies(row["jobspec"])
    return JobsSubmitted(jobs, reader.outcomes(awaited))


def follow_renaming(jobs: Sequence[Job], cluster: Cluster) -> None:
    """The first node is this machine, whatever it was called when the jobs started."""
    former = set()
    for job in jobs:
        if job.record and 0 in (job.open_ranks or ()):
            former.add(job.record["nodes"][0][0][0])
    former = {name for name in former if cluster.rank_of(name) is None}
    for job in jobs if former else ():
        for names, _ in job.record["nodes"] if job.record else ():
            names[:] = [cluster.nodes[0].name if name in former else name for name in names]


def leave_behind(jobs: Sequence[Job]) -> None:
    """What these jobs held was part of another allocation, even on a node of the same name."""
    for job in jobs:
        job.record = to_record(Allocation(()), Cluster(()))


def is_displaced(job: Job, roster: JobTable) -> bool:
    """Whether a restored job's grant is no longer all here, as it was."""
    assert job.allocation is not None, f"job {job.id} does not run"
    ranks = {grant.rank for grant in roster.top_allocation(job).grants}
    now = to_record(job.allocation, roster.scheduler_of(job).resources.cluster)
    return not (job.open_ranks or set()) <= ranks or orjson.dumps(now) != orjson.dumps(job.record)


def drains(reader: Reader, cluster: Cluster) -> Iterator[NodeDrained | GpuDrained]:
    for node, gpu, why in reader.drains():
        if (rank := cluster.rank_of(node)) is not None:
            yield GpuDrained(rank, gpu, why) if gpu else NodeDrained(rank, why)


def _as_submitted(row: sqlite3.Row, kind: _Kind) -> Job:
    return Job(
        row["id"],
        kind.request,
        row["duration"],
        row["t_submit"],
        urgency=row["urgency"],
        uid=row["uid"],
        copy=row["copy"],
        jobspec_id=row["jobspec"],
        exit_timeout=kind.exit_timeout,
        exit_on_error=kind.exit_on_error,
        t_logged=row["t_run"] or row["t_submit"],
        attributes=attributes_of(row),
        is_restored=row["unconfirmed"] is not None,
    )


def _add_progress(job: Job, row: sqlite3.Row) -> None:
    job.state = JobState(row["state"])
    job.attempt = row["attempt"]
    job.retried = row["retried"]
    job.started, job.has_started = bool(row["started"]), bool(row["has_started"])
    job.t_run = row["t_run"]
    job.status = row["status"]
    job.result = row["result"] and Result(row["result"])
    job.reason = row["reason"] and orjson.loads(row["reason"])
    job.notes = tuple(orjson.loads(row["notes"] or "[]"))
    job.usage = row["usage"] and orjson.loads(row["usage"])
    if row["record"] is not None:
        job.record = orjson.loads(row["record"])
        job.open_ranks = set(idset.decode(row["open_ranks"] or ""))
        job.deadline = row["deadline"] or inf


def _add_attempts(job: Job, attempts: Sequence[sqlite3.Row]) -> None:
    retried = 0
    for attempt in attempts:
        reason = orjson.loads(attempt["reason"])
        job.t_logged = max(job.t_logged, attempt["t_end"])
        # Which of them started is not at hand. If in doubt, output is kept.
        job.has_run |= job.has_started and reason["code"] != "node_unfit"
        job.has_run |= reason["code"] in UNHEARD
        if reason["code"] not in NOT_ITS_FAULT:
            retried += 1
            nodes = [entry["node"] for entry in orjson.loads(attempt["placement"] or "[]")]
            backoff.note_failure(job, retried, reason, nodes, attempt["t_end"])
        else:
            backoff.note_refusal(job, attempt["attempt"], reason, attempt["t_end"])
