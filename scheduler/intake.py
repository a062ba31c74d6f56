"""Accepting jobs: ids, idempotency, and one commit for all the submissions that are waiting."""

import asyncio
import secrets
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.scheduler.job import Job
from skerry.scheduler.store.database import StoreError
from skerry.scheduler.store.jobspecs import JobspecShelf
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.writer import Writer
from skerry.scheduler.submission import Idempotency, KeyReusedError, Submission, User

_MOST_KINDS = 4096


class _Waiting(NamedTuple):
    submission: Submission
    answer: asyncio.Future[list[int]]


class Intake:
    def __init__(self, reader: Reader, writer: Writer, shelf: JobspecShelf) -> None:
        self._reader = reader
        self._writer = writer
        self._shelf = shelf
        self._epoch: float = reader.setting("epoch")  # job ids count milliseconds from here
        self._last_id = reader.last_job_id()
        self._waiting: list[_Waiting] = []
        self._kinds: dict[Hashable, int] = {}
        self.jobs_waiting = 0

    def add(self, submission: Submission) -> asyncio.Future[list[int]]:
        answer: asyncio.Future[list[int]] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(submission, answer))
        self.jobs_waiting += len(submission.jobspecs)
        return answer

    def replay(self, user: User, idempotency: Idempotency | None) -> list[int] | None:
        """The jobs that this very request made before, if it did."""
        earlier = idempotency and self._reader.earlier_submission(user.name, idempotency.key)
        if not idempotency or not earlier:
            return None
        digest, ids = earlier
        if digest != idempotency.digest:
            raise KeyReusedError(
                f"this Idempotency-Key made job {jobid.encode(ids[0])} from a different request; "
                "use a new key for a new job"
            )
        return ids

    def commit(self, now: float) -> list[Job]:
        """Store what is waiting, answer each submitter, and return the new jobs."""
        if not self._waiting:
            return []
        batch = [waiting for waiting in self._waiting if not waiting.answer.cancelled()]
        self._waiting, self.jobs_waiting = [], 0
        jobs: list[Job] = []
        outcomes: list[list[int] | Exception]
        try:
            with self._writer.transaction():
                outcomes = [self._store(waiting.submission, now, jobs) for waiting in batch]
        except StoreError as error:
            jobs, outcomes = [], [error] * len(batch)
        for waiting, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Exception):
                waiting.answer.set_exception(outcome)
            else:
                waiting.answer.set_result(outcome)
        return jobs

    def _store(self, submission: Submission, now: float, new: list[Job]) -> list[int] | Exception:
        try:
            # Checked again here, since a retry can arrive in the same batch as its original.
            if earlier := self.replay(submission.user, submission.idempotency):
                return earlier
        except KeyReusedError as error:
            return error
        jobs = list(self._jobs_of(submission, now))
        jobspecs = submission.jobspecs
        self._shelf.add(
            {job.jobspec_id: jobspec for job, jobspec in zip(jobs, jobspecs, strict=True)}
        )
        self._writer.add_jobs(submission, jobs, [self._kind_of(job) for job in jobs])
        new += jobs
        return [job.id for job in jobs]

    def _jobs_of(self, submission: Submission, now: float) -> Iterator[Job]:
        milliseconds = max(0, int((now - self._epoch) * 1000))
        previous, jobspec_id = None, 0
        for index, jobspec in enumerate(submission.jobspecs):
            self._last_id = jobid.next_id(self._last_id, milliseconds)
            if jobspec is not previous:
                previous, jobspec_id = jobspec, self._last_id
            job = Job.of(self._last_id, jobspec, now)
            job.jobspec_id = jobspec_id
            job.urgency = submission.urgency
            job.uid = submission.user.uid
            job.copy = submission.copies[index] if submission.copies else None
            yield job

    def _kind_of(self, job: Job) -> int:
        """A label for all that recovery would otherwise parse the job's own jobspec for."""
        key = job.request, job.exit_timeout, job.exit_on_error
        kind = self._kinds.get(key)
        if kind is None:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds.clear()
            kind = self._kinds[key] = secrets.randbits(63)
        return kind
