"""Active jobs and drains, read back from the store after a restart."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import orjson

from skerry.jobspec import idset
from skerry.jobspec.model import Request
from skerry.scheduler.graph.cluster import Cluster
from skerry.scheduler.job import Job, JobState, Result
from skerry.scheduler.match.record import from_record, to_record
from skerry.scheduler.messages import GpuDrained, NodeDrained
from skerry.scheduler.store.jobspecs import JobspecShelf
from skerry.scheduler.store.reader import Reader


class Recovered(NamedTuple):
    jobs: list[Job]  # oldest first
    displaced: set[int]  # running jobs whose grant is no longer all here, as it was


class _Kind(NamedTuple):
    request: Request
    exit_timeout: float | None
    exit_on_error: bool


def recover(reader: Reader, shelf: JobspecShelf, cluster: Cluster, *, is_local: bool) -> Recovered:
    """`is_local`: the one node is this machine, whatever it was called when the jobs started."""
    recovered = Recovered([], set())
    kinds: dict[int, _Kind] = {}
    for row in reader.active_jobs():
        if row["kind"] not in kinds:
            jobspec = shelf.get(row["jobspec"])
            shell = jobspec.shell
            kinds[row["kind"]] = _Kind(jobspec.request, shell.exit_timeout, shell.exit_on_error)
        job = _as_submitted(row, kinds[row["kind"]])
        recovered.jobs.append(job)
        if row["record"] is not None:
            _add_progress(job, row)
            if not _add_allocation(job, row, cluster, is_local):
                recovered.displaced.add(job.id)
    return recovered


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
    )


def _add_progress(job: Job, row: sqlite3.Row) -> None:
    job.state = JobState(row["state"])
    job.attempt = row["attempt"]
    job.open_ranks = set(idset.decode(row["open_ranks"]))
    job.started = bool(row["started"])
    job.t_run = row["t_run"]
    job.status = row["status"]
    job.result = row["result"] and Result(row["result"])
    job.reason = row["reason"] and orjson.loads(row["reason"])
    job.notes = tuple(orjson.loads(row["notes"] or "[]"))
    job.usage = row["usage"] and orjson.loads(row["usage"])


def _add_allocation(job: Job, row: sqlite3.Row, cluster: Cluster, is_local: bool) -> bool:
    """Whether all of it is still there."""
    record = job.record = orjson.loads(row["record"])
    if is_local:
        record["nodes"] = [[[cluster.nodes[0].name], grant] for _, grant in record["nodes"]]
    job.allocation = from_record(record, cluster)
    same_ranks = (job.open_ranks or set()) <= {grant.rank for grant in job.allocation.grants}
    return same_ranks and orjson.dumps(to_record(job.allocation, cluster)) == orjson.dumps(record)
