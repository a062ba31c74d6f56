"""Bringing a new core to where the last one stood, from the store."""

from collections.abc import Sequence
from functools import cache

import orjson

from skerry.scheduler.core.core import Core, StoredState
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.events import GpuDrained, NodeDrained, PartFailed, open_parts
from skerry.scheduler.model.job import Job, JobState, ending_of
from skerry.scheduler.queue import backoff
from skerry.scheduler.queue.dependencies import jobs_among
from skerry.scheduler.store import codec
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.reader import Reader


def recover(
    core: Core, reader: Reader, jobspecs: JobspecCache, now: float, *, is_local: bool
) -> Sequence[Job]:
    """Give an unused core the stored drains and active jobs, and return the jobs, oldest first.

    With `is_local`, the cluster's first node is this machine.
    """
    cluster = core.table.cluster
    for node, gpu, why in reader.drains():
        if (rank := cluster.rank_of(node)) is not None:
            core.handle(GpuDrained(rank, gpu, why) if gpu else NodeDrained(rank, why))
    core.outbox.clear()  # They are stored already.
    stored = _stored_state(reader, jobspecs)
    running = [job for job in stored.jobs if job.record]
    if core.carries_over:
        # What they held was part of another allocation, even on a node of the same name.
        for job in running:
            job.record = to_record(Allocation(()), Cluster(()))
    elif is_local:
        _follow_renaming(running, cluster)
    core.restore(stored, now)
    for job in () if core.table.runs_tasks else running:  # Else their nodes say what is lost.
        if job.open_ranks and (job.is_restored or is_displaced(job, core.table)):
            note = "its grant could not be taken back"
            core.handle(PartFailed(open_parts(job)[0], now, "lost", note))
    return stored.jobs


def is_displaced(job: Job, table: JobTable) -> bool:
    """Return whether a restored job's grant is no longer all here, as it was."""
    assert job.allocation is not None, f"job {job.id} does not run"
    ranks = {grant.rank for grant in table.top_allocation(job).grants}
    now = to_record(job.allocation, table.cluster_of(job))
    return not (job.open_ranks or set()) <= ranks or orjson.dumps(now) != orjson.dumps(job.record)


def _stored_state(reader: Reader, jobspecs: JobspecCache) -> StoredState:
    jobs, memos, awaited, dependencies = [], {}, set[int](), cache(reader.dependencies)
    for job, memo in codec.decode_jobs(reader.active_jobs(), jobspecs.get, reader.numbering()):
        jobs.append(job)
        if memo:
            memos[job.id] = memo
        if job.attempt > (job.t_run is not None):
            _replay_attempts(job, reader)
        elif job.state is JobState.DEPEND:
            job.dependencies = listed = dependencies(job.jobspec_id)
            if len(listed) > 1 and (met := reader.met_dependencies(job.id)):
                job.dependencies = [each for each in listed if each.description not in met]
            awaited.update(jobs_among(job.dependencies))
    outcomes = reader.outcomes(awaited)
    return StoredState(jobs, outcomes, memos, reader.failures(), reader.recent_use())


def _replay_attempts(job: Job, reader: Reader) -> None:
    """Work out what a job keeps of the attempts after which it was queued again."""
    retried = 0
    for attempt in reader.earlier_attempts(job.id):
        reason, t_end = attempt["reason"], attempt["t_end"]
        assert reason and t_end is not None, "an earlier attempt has not ended"
        ending = ending_of(reason["code"])
        job.t_logged = max(job.t_logged, t_end)
        # Which of them started is not at hand. If in doubt, output is kept.
        job.has_run |= ending.may_have_run or (job.has_started and reason["code"] != "node_unfit")
        if ending.is_blameless:
            backoff.note_refusal(job, attempt["attempt"], reason, t_end)
        else:
            retried += 1
            nodes = [entry["node"] for entry in attempt["placement"]]
            backoff.note_failure(job, retried, reason, nodes, t_end)


def _follow_renaming(jobs: Sequence[Job], cluster: Cluster) -> None:
    """Put this machine's present name in the records, whatever it was called at their start."""
    here = [job.record for job in jobs if job.record and 0 in (job.open_ranks or ())]
    former = {record["nodes"][0][0][0] for record in here}
    former = {name for name in former if cluster.rank_of(name) is None}
    for job in jobs if former else ():
        for names, _ in job.record["nodes"] if job.record else ():
            names[:] = [cluster.nodes[0].name if name in former else name for name in names]
