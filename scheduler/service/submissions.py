"""Submitting jobs, and trying a submission without making it."""

import asyncio
import hashlib
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.jobspec.errors import JobspecError
from skerry.jobspec.model import Jobspec
from skerry.jobspec.parser import NO_TIME_LIMIT
from skerry.scheduler.core.fit import FIRST_ID, DryRun, Trial
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import admission, ingest, placement
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.host.memory import resident_bytes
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
from skerry.scheduler.store.codec import JobRecord
from skerry.scheduler.store.store import Store

_MOST_WARNINGS = 20
_READ_AT_ONCE = 32
_FIT_SLICE = 0.01  # seconds; short, since every fit in progress has one before others go on

# An idempotency key, and the document that a repeat must come with to get the first one's jobs.
Retry = tuple[str, bytes] | None


class Bulk(NamedTuple):
    """Jobs that are submitted in one request: all of them, or none."""

    jobspecs: list[Jobspec]  # as in a `Submission`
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
        self._fitting = asyncio.Semaphore(limits.FITS_AT_ONCE)
        self._records: dict[int, JobRecord] = {}
        self._records_as_of = 0

    async def submit(
        self, caller: Caller, jobspec: Jobspec, options: SubmitOptions, retry: Retry = None
    ) -> JobView:
        bulk = Bulk([jobspec])
        submission = self._submission(caller, bulk, options, retry, "/v1/jobs")
        (id,) = await self._submit(submission, bulk)
        # Those that shared its commit are about to be answered too.
        changes = self._store.reader.revision
        if id not in self._records or changes != self._records_as_of:
            self._records = self._store.reader.jobs_from(id, _READ_AT_ONCE)
            self._records_as_of = changes
        return self._viewer.view(self._records.pop(id))

    async def submit_bulk(
        self, caller: Caller, bulk: Bulk, options: SubmitOptions, retry: Retry = None
    ) -> SubmittedView:
        submission = self._submission(caller, bulk, options, retry, "/v1/jobs/bulk")
        # One of each that bears on the warnings, before the daemon changes the list.
        samples = {(j.warnings, j.queue): j for j in bulk.jobspecs if j.warnings or j.queue}
        ids = await self._submit(submission, bulk)
        warnings = self._warnings(samples.values(), submission.parent)
        return {"ids": jobid.encode_all(ids), "warnings": warnings}

    async def fit(self, caller: Caller, bulk: Bulk, options: FitOptions) -> FitView:
        """Say whether the jobs would start now, and change nothing.

        A mistake in them raises what it would in `submit_bulk`.
        """
        submission = self._submission(caller, bulk, options)
        try:
            submission = await admission.prepare_trial(
                submission, self._table, self._store.reader.has_job
            )
        except JobFaultError as error:
            raise _located(error, bulk) from None
        async with self._fitting:
            results = await self._try(submission)
        return {"fits": all(each["status"] == "fits" for each in results), "results": results}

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
            (digest := hashlib.sha256(repr(asked).encode())).update(document)
            idempotency = Idempotency(key, digest.digest())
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

    def _warnings(self, jobspecs: Collection[Jobspec], parent: int) -> list[str]:
        warnings = dict.fromkeys(fault for jobspec in jobspecs for fault in jobspec.warnings)
        if not self._table.top.scheduler.view.rules.queues and any(j.queue for j in jobspecs):
            warnings[NO_QUEUES] = None
        if NO_TIME_LIMIT in warnings and self._all_get_a_limit(jobspecs, parent):
            del warnings[NO_TIME_LIMIT]
        return [str(fault) for fault in islice(warnings, _MOST_WARNINGS)]

    def _all_get_a_limit(self, jobspecs: Iterable[Jobspec], parent: int) -> bool:
        """Whether a queue or the instance gives a time limit to each job that warns of none."""
        by_queue = {j.queue: j for j in jobspecs if NO_TIME_LIMIT in j.warnings}
        return self._table.instance(parent) is None or not any(
            NO_TIME_LIMIT in admission.with_defaults(each, self._table, parent).warnings
            for each in by_queue.values()
        )

    async def _try(self, submission: Submission) -> list[TrialView]:
        """Return what would become of each job, were it submitted before anything else happens."""
        time_slice = TimeSlice(_FIT_SLICE, budget=limits.FIT_SECONDS)
        await time_slice.pause()  # Taking the copy may need a whole slice.
        # Jobs that are on their way into the queue would be missing from the copy.
        while self._table.require_instance(submission.parent).intakes and not self._why_closed(0):
            await _go_on(time_slice)
        now = self._store.timebase.now()
        jobs = list(ingest.make_jobs(submission, FIRST_ID, now))
        awaited = {job for each in submission.dependencies.values() for job in jobs_among(each)}
        outcomes = self._daemon.outcomes({job for job in awaited if job > 0})
        dry_run = DryRun(self._table, JobsSubmitted(jobs, outcomes), now)
        closed, results = self._why_closed(len(jobs)), list[TrialView]()
        for trial in dry_run.steps():
            if trial:
                is_shut_out = closed and trial.status != "unsatisfiable"
                status, allocation, reason = Trial("busy", reason=closed) if is_shut_out else trial
                jobspec = submission.jobspecs[len(results)]
                placed = allocation and placement.describe(jobspec, allocation, dry_run.cluster)
                results.append({"status": status, "placement": placed, "reason": reason})
            if time_slice.is_over:
                await _go_on(time_slice)
        return results

    def _why_closed(self, more: int) -> Reason | None:
        """Return why the daemon would take no submission of so many jobs, or None."""
        if trouble := self._store.health.trouble:
            return {"code": "store_failing", "message": f"no job is accepted: {trouble}"}
        full = self._daemon.why_full(more)
        return {"code": "queue_full", "message": full} if full else None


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
            self._memory = self._memory or resident_bytes()  # Most requests never get here.
            is_slow = self._slice.is_exhausted
            if is_slow or resident_bytes() - self._memory > limits.DECODE_BYTES:
                raise TooCostlyError(
                    f"the first {done:,} jobspecs took all the {'time' if is_slow else 'memory'} "
                    "that one request may; send fewer at once"
                )


async def _go_on(time_slice: TimeSlice) -> None:
    if time_slice.is_exhausted:
        message = "trying these jobs took all the time that one request may; send fewer at once"
        raise TooCostlyError(message)
    await time_slice.pause()


def _located(error: JobFaultError, bulk: Bulk) -> JobspecError:
    return JobspecError.at(bulk.pointer.format(error.index) + error.pointer, str(error))
