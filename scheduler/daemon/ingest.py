"""Accepting jobs: ids, idempotency, and the batch of submissions that one commit stores."""

import asyncio
import secrets
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, repeat
from typing import TypeVar

from skerry.jobspec import jobid
from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.job import Dependency, Job, JobAttributes
from skerry.scheduler.model.submission import KeyReusedError, Submission
from skerry.scheduler.queue.dependencies import jobs_among
from skerry.scheduler.store.store import Store

_Result = TypeVar("_Result")


@dataclass(slots=True)
class _Entry:
    submission: Submission
    answers: list[asyncio.Future[list[int]]] = field(default_factory=list)  # retries share a job
    jobs: list[Job] = field(default_factory=list)


class SubmissionBatch:
    """The submissions that wait for the next commit.

    Each turn of the daemon calls `admit`, `write` and `answer`, in that order.
    """

    def __init__(self, store: Store) -> None:
        self._reader, self._writer = store.reader, store.writer
        self._jobspecs, self._timebase = store.jobspecs, store.timebase
        self._last_id = store.reader.last_job_id()
        self._batch: list[_Entry] = []
        self._by_key: dict[tuple[str, str], _Entry] = {}
        self._dependencies: dict[int, Sequence[Dependency]] = {}  # by jobspec
        self.jobs_waiting = 0

    def replay(self, submission: Submission) -> asyncio.Future[list[int]] | None:
        """Return the jobs that this very request has made or is about to, if it is a repeat."""
        if submission.idempotency is None:
            return None
        key, digest = submission.idempotency
        answer: asyncio.Future[list[int]] = asyncio.get_running_loop().create_future()
        if entry := self._by_key.get((submission.user.name, key)):
            if entry.submission.idempotency != submission.idempotency:
                raise _key_reused("a job")
            entry.answers.append(answer)
        elif earlier := self._reader.earlier_submission(submission.user.name, key):
            if earlier[0] != digest:
                raise _key_reused(f"job {jobid.encode(earlier[1][0])}")
            answer.set_result(earlier[1])
        else:
            return None
        return answer

    def add(self, submission: Submission) -> asyncio.Future[list[int]]:
        entry = _Entry(submission, [asyncio.get_running_loop().create_future()])
        self._batch.append(entry)
        if submission.idempotency:
            self._by_key[submission.user.name, submission.idempotency.key] = entry
        self.jobs_waiting += len(submission.jobspecs)
        return entry.answers[0]

    def admit(self, now: float) -> list[Job]:
        """Give the waiting submissions their ids, and return all their jobs."""
        for entry in self._batch:
            first = jobid.next_id(self._last_id, self._timebase.id_milliseconds(now))
            entry.jobs = list(make_jobs(entry.submission, first, now))
            self._last_id = entry.jobs[-1].id
            for job in map(entry.jobs.__getitem__, entry.submission.dependencies):
                self._dependencies[job.jobspec_id] = job.dependencies
        return [job for entry in self._batch for job in entry.jobs]

    def write(self) -> None:
        jobspecs = {}
        for entry in self._batch:
            for job, jobspec in zip(entry.jobs, entry.submission.jobspecs, strict=True):
                jobspecs[job.jobspec_id] = jobspec
        self._jobspecs.add(jobspecs)
        self._writer.add_jobs([(e.submission, e.jobs) for e in self._batch], _kind_of)
        if self._dependencies:
            self._writer.add_dependencies(self._dependencies)

    def awaited(self) -> set[int]:
        """Return the jobs that the admitted ones depend on."""
        return {job for listed in self._dependencies.values() for job in jobs_among(listed)}

    def answer(self, error: Exception | None = None) -> None:
        """Give each submitter its ids, or the error, and begin a new batch."""
        for entry in self._batch:
            resolve(entry.answers, error or [job.id for job in entry.jobs])
        self._batch, self._by_key, self._dependencies, self.jobs_waiting = [], {}, {}, 0


def resolve(futures: Iterable[asyncio.Future[_Result]], outcome: _Result | Exception) -> None:
    """Give the futures that are still awaited their result, or their error."""
    for future in futures:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def make_jobs(submission: Submission, first: int, now: float) -> Iterator[Job]:
    """Yield the jobs of a validated submission, with consecutive ids from `first` on."""
    urgency, uid, previous, stored = submission.urgency, submission.user.uid, None, first
    copies = submission.copies or repeat(None)
    for id, jobspec, copy in zip(count(first), submission.jobspecs, copies):
        if jobspec is not previous:
            previous, stored, request, limit = jobspec, id, jobspec.request, jobspec.duration
            shell = jobspec.shell
            attributes = _interned(_attributes(jobspec, submission, id - first, first))
            awaited = _dependencies(submission, id - first, first) if attributes.depends else ()
        yield Job(
            id=id,
            request=request,
            duration=limit,
            t_submit=now,
            urgency=urgency,
            uid=uid,
            copy=copy,
            jobspec_id=stored,
            exit_timeout=shell.exit_timeout,
            exit_on_error=shell.exit_on_error,
            t_logged=now,
            attributes=attributes,
            dependencies=awaited,
        )


def _attributes(jobspec: Jobspec, submission: Submission, index: int, first: int) -> JobAttributes:
    return JobAttributes(
        user=submission.user.name,
        name=jobspec.name,
        parent=submission.parent,
        queue=jobspec.queue,
        nested=jobspec.nested is not None,
        depends=bool(jobspec.dependencies),
        retry=jobspec.retry,
        preemptible_after=jobspec.preemptible_after,
        submission_id=first if submission.together or submission.max_running else 0,
        max_running=submission.max_running,
        together=submission.together,
        grace=jobspec.grace,
        shared_files=submission.shared_files.get(index, ()),
        waits=jobspec.waits,
    )


@lru_cache(maxsize=64)
def _interned(attributes: JobAttributes) -> JobAttributes:
    """Return one object for equal attributes, so that a long queue holds them once."""
    return attributes


def _dependencies(submission: Submission, index: int, first: int) -> Sequence[Dependency]:
    """Return a job's dependencies, with ids in place of positions in its own submission."""
    return [
        Dependency(scheme, first - 1 - int(value) if value < 0 else value)
        for scheme, value in submission.dependencies[index]
    ]


def _kind_of(job: Job) -> int:
    """Return a label for all that recovery would otherwise parse the job's own jobspec for."""
    return _label(job.request, job.exit_timeout, job.exit_on_error)


@lru_cache(maxsize=4096)
def _label(*_key: Hashable) -> int:
    return secrets.randbits(63)


def _key_reused(made: str) -> KeyReusedError:
    return KeyReusedError(
        f"this Idempotency-Key made {made} from a different request; use a new key for a new job"
    )
