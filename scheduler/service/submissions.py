"""Submitting jobs, and trying a submission without making it."""

import hashlib
import mmap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.jobspec.errors import JobspecError
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parser import NO_TIME_LIMIT
from skerry.scheduler.core.fit import FIRST_ID, Trial, try_together
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import admission, ingest, placement
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import JobsSubmitted
from skerry.scheduler.model.job import Together
from skerry.scheduler.model.reason import Reason
from skerry.scheduler.model.submission import (
    Idempotency,
    JobFaultError,
    Submission,
    TooCostlyError,
)
from skerry.scheduler.model.views.jobs import FitView, JobView, SubmittedView, TrialView
from skerry.scheduler.queue.dependencies import jobs_among
from skerry.scheduler.queue.rules import NO_QUEUES
from skerry.scheduler.service import limits
from skerry.scheduler.service.errors import InvalidError
from skerry.scheduler.service.job_view import JobViewer
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.service.queries import FitOptions, SubmitOptions
from skerry.scheduler.store.store import Store

_MOST_WARNINGS = 20

# An idempotency key, and the document that a repeat must come with to get the first one's jobs.
Retry = tuple[str, bytes] | None


class Bulk(NamedTuple):
    """Jobs that are submitted in one request: all of them, or none."""

    jobspecs: Sequence[Jobspec]  # one a job; copies repeat the same object
    copies: Sequence[int] | None = None  # each job's SKERRY_JOB_CC
    together: Together | None = None
    max_running: int = 0
    pointer: str = ""  # to a jobspec in the caller's document, with {} for its index


class SubmissionService:
    """Takes new jobs. A submission returns once its jobs are on disk."""

    def __init__(
        self, daemon: Daemon, table: JobTable, store: Store, lookup: Lookup, viewer: JobViewer
    ) -> None:
        self._daemon, self._table, self._store = daemon, table, store
        self._lookup, self._viewer = lookup, viewer

    async def submit(
        self, caller: Caller, jobspec: Jobspec, options: SubmitOptions, retry: Retry = None
    ) -> JobView:
        bulk = Bulk((jobspec,))
        submission = self._submission(caller, bulk, options, retry, "/v1/jobs")
        (id,) = await self._submit(submission, bulk)
        job = self._store.reader.job(id)
        assert job is not None, f"job {id} is not in the store"
        return self._viewer.view(job)

    async def submit_bulk(
        self, caller: Caller, bulk: Bulk, options: SubmitOptions, retry: Retry = None
    ) -> SubmittedView:
        submission = self._submission(caller, bulk, options, retry, "/v1/jobs/bulk")
        ids = await self._submit(submission, bulk)
        return {"ids": jobid.encode_all(ids), "warnings": self._warnings(submission)}

    def fit(self, caller: Caller, bulk: Bulk, options: FitOptions) -> FitView:
        """Say whether the jobs would start now, and change nothing.

        A mistake in them raises what it would in `submit_bulk`.
        """
        submission = self._submission(caller, bulk, options)
        try:
            trials = self._try(submission, WorkBudget(limits.FIT_SECONDS).check)
        except JobFaultError as error:
            raise _located(error, bulk) from None
        cluster = self._table.require_instance(submission.parent).scheduler.view.resources.cluster
        results: list[TrialView] = [
            {
                "status": status,
                "placement": allocation and placement.describe(jobspec, allocation, cluster),
                "reason": reason,
            }
            for jobspec, (status, allocation, reason) in zip(bulk.jobspecs, trials, strict=True)
        ]
        return {"fits": all(trial.allocation for trial in trials), "results": results}

    def _submission(
        self, caller: Caller, bulk: Bulk, options: FitOptions, retry: Retry = None, route: str = ""
    ) -> Submission:
        """Return the submission that a request stands for, if the caller may make it."""
        parent = self._lookup.instance(caller, options.instance, owned=True)
        self._lookup.check_urgency(caller, options.urgency, parent)
        tags = list(dict.fromkeys(options.tag)) if isinstance(options, SubmitOptions) else []
        if len(tags) * len(bulk.jobspecs) > limits.BULK_TAGS:
            raise InvalidError(f"tags times jobs may be {limits.BULK_TAGS:,} at most")
        idempotency = None
        if retry:  # Digests are stored, so how they are made must never change.
            key, document = retry
            asked = route + (f" in {parent}" if parent else ""), options.urgency, tags
            digest = hashlib.sha256(repr(asked).encode() + document).digest()
            idempotency = Idempotency(key, digest)
        return Submission(
            jobspecs=bulk.jobspecs,
            user=caller.user,
            urgency=options.urgency,
            tags=tags,
            copies=bulk.copies,
            idempotency=idempotency,
            parent=parent,
            together=bulk.together,
            max_running=bulk.max_running,
            token=caller.token,
        )

    async def _submit(self, submission: Submission, bulk: Bulk) -> list[int]:
        try:
            return await self._daemon.submit(submission)
        except JobFaultError as error:
            raise _located(error, bulk) from None

    def _warnings(self, submission: Submission) -> list[str]:
        jobspecs = submission.jobspecs
        warnings = dict.fromkeys(fault for jobspec in jobspecs for fault in jobspec.warnings)
        if not self._table.top.scheduler.view.rules.queues and any(j.queue for j in jobspecs):
            warnings[NO_QUEUES] = None
        if NO_TIME_LIMIT in warnings and self._all_get_a_limit(submission):
            del warnings[NO_TIME_LIMIT]
        return [str(fault) for fault in warnings][:_MOST_WARNINGS]

    def _all_get_a_limit(self, submission: Submission) -> bool:
        """Whether a queue or the instance gives a time limit to each job that warns of none."""
        by_queue = {j.queue: j for j in submission.jobspecs if NO_TIME_LIMIT in j.warnings}
        return self._table.instance(submission.parent) is None or not any(
            NO_TIME_LIMIT in admission.with_defaults(each, self._table, submission.parent).warnings
            for each in by_queue.values()
        )

    def _try(self, submission: Submission, pace: Callable[[int], None]) -> list[Trial]:
        daemon, table, now = self._daemon, self._table, self._store.timebase.now()
        submission = admission.prepare_trial(submission, table, self._store.reader.has_job, pace)
        jobs = list(ingest.make_jobs(submission, FIRST_ID, now))
        awaited = {job for each in submission.dependencies.values() for job in jobs_among(each)}
        submitted = JobsSubmitted(jobs, daemon.outcomes({job for job in awaited if job > 0}))
        trials = try_together(table, submitted, now, pace, time.thread_time)
        if trouble := self._store.health.trouble:
            reason: Reason = {"code": "store_failing", "message": f"no job is accepted: {trouble}"}
        elif full := daemon.why_full(len(jobs)):
            reason = {"code": "queue_full", "message": full}
        else:
            return trials
        return [t if t.status == "unsatisfiable" else Trial("busy", reason=reason) for t in trials]


class WorkBudget:
    """Bounds the CPU time and the memory that all the jobspecs of one request take together.

    Each jobspec is bounded, but a request could hold thousands that each go to their bounds.
    """

    def __init__(self, seconds: float) -> None:
        self._slice, self._memory = TimeSlice(budget=seconds), 0

    def check(self, done: int) -> None:
        """Raise TooCostlyError if the budget is spent. `done` counts the jobspecs so far."""
        if self._slice.is_over:
            self._slice.renew()
            self._memory = self._memory or _resident_bytes()  # Most requests never get here.
            is_slow = self._slice.is_exhausted
            if is_slow or _resident_bytes() - self._memory > limits.DECODE_BYTES:
                raise TooCostlyError(
                    f"the first {done:,} jobspecs took all the {'time' if is_slow else 'memory'} "
                    "that one request may; send fewer at once"
                )


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


def _located(error: JobFaultError, bulk: Bulk) -> JobspecError:
    return JobspecError.at(bulk.pointer.format(error.index) + error.pointer, str(error))
