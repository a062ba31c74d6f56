"""Active jobs, read back from the store after a restart."""

import sqlite3
from typing import NamedTuple

import orjson

from skerry.jobspec import idset
from skerry.scheduler.graph.cluster import Cluster
from skerry.scheduler.job import Job, JobState, Result
from skerry.scheduler.match.record import from_record, to_record
from skerry.scheduler.store.jobspecs import JobspecShelf
from skerry.scheduler.store.reader import Reader


class Recovered(NamedTuple):
    jobs: list[Job]  # oldest first
    displaced: set[int]  # running jobs whose grant is no longer all here, as it was


def recover(reader: Reader, shelf: JobspecShelf, cluster: Cluster) -> Recovered:
    recovered = Recovered([], set())
    for row in reader.active_jobs():
        job = _job_from(row, shelf)
        recovered.jobs.append(job)
        if row["record"] is None:
            continue
        record = orjson.loads(row["record"])
        job.allocation = from_record(record, cluster)
        job.open_ranks = set(idset.decode(row["open_ranks"]))
        same_ranks = job.open_ranks <= {grant.rank for grant in job.allocation.grants}
        if not same_ranks or orjson.dumps(to_record(job.allocation, cluster)) != row["record"]:
            recovered.displaced.add(job.id)
    return recovered


def _job_from(row: sqlite3.Row, shelf: JobspecShelf) -> Job:
    job = Job.of(row["id"], shelf.get(row["jobspec"]), row["t_submit"])
    job.jobspec_id = row["jobspec"]
    job.urgency = row["urgency"]
    job.uid = row["uid"]
    job.copy = row["copy"]
    job.state = JobState(row["state"])
    job.attempt = row["attempt"]
    job.started = bool(row["started"])
    job.t_run = row["t_run"]
    job.t_logged = job.t_run or job.t_submit
    job.status = row["status"]
    job.result = row["result"] and Result(row["result"])
    job.reason = row["reason"] and orjson.loads(row["reason"])
    job.notes = tuple(orjson.loads(row["notes"])) if row["notes"] else ()
    return job
