"""Accepting jobs: ids, idempotency, and the batch of submissions that one commit stores.

A submission that is too much for one turn is *staged* first. It is given ids far above all others,
and its jobs are made, and its jobspecs stored, a piece at a time. No reader finds those rows until
the batch's commit adds the jobs. A setting names them meanwhile, so that they can be deleted.
"""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import TypeVar

from skerry.jobspec import jobid
from skerry.jobspec.model import Jobspec
from skerry.scheduler.daemon import on_end
from skerry.scheduler.host.collector import spare_the_young
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.job import Dependency, Job, JobAttributes, Outcome
from skerry.scheduler.model.submission import KeyReusedError, Submission, runs
from skerry.scheduler.queue.dependencies import jobs_among
from skerry.scheduler.store.store import Store

_Result = TypeVar("_Result")
_Write = Callable[[], object]

# Of one batch, and of one piece. A job weighs 1, as does a dependency, and takes some 10 µs.
_MOST_WEIGHT = 2500
_BYTES_A_WEIGHT = 512
_FREED_AT_ONCE = 10_000
_IDS_TO_SPARE = 1 << 26  # for other submissions, below a staged one. It is 4 ms of their clock.
_terms_of = attrgetter("queue", "nested", "retry", "preemptible_after", "grace", "waits")


@dataclass(slots=True)
class _Entry:
    submission: Submission
    answers: list[asyncio.Future[list[int]]]  # Retries share the jobs.
    is_staged: bool
    jobs: list[Job] = field(default_factory=list)
    # By jobspec, until they are stored. The core takes them from the jobs.
    dependencies: dict[int, Sequence[Dependency]] = field(default_factory=dict)
    awaited: set[int] = field(default_factory=set)  # older jobs that they depend on
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # of others, read while staging

    def note_dependencies(self, start: int, stop: int) -> set[int]:
        """Keep those of the jobs between these positions, and return the older jobs among them."""
        first, jobs = self.jobs[0].id, self.jobs[start:stop]
        self.dependencies = {job.jobspec_id: job.dependencies for job in jobs if job.dependencies}
        listed = chain.from_iterable(self.dependencies.values())
        return {job for job in jobs_among(listed) if job < first}


class SubmissionBatch:
    """The submissions that wait for the next commit.

    Each turn of the daemon calls `admit`, `write` and `answer`, in that order.
    """

    def __init__(
        self, store: Store, call_for_turn: Callable[[], None], commit: Callable[[_Write], None]
    ) -> None:
        """`commit` stores a piece between turns, or raises StoreError."""
        self._database, self._reader, self._writer = store.database, store.reader, store.writer
        self._jobspecs, self._timebase = store.jobspecs, store.timebase
        self._call_for_turn, self._commit = call_for_turn, commit
        self._last_id = max(store.reader.last_job_id(), store.reader.staged_ids().stop - 1)
        self._batch: list[_Entry] = []
        self._weight = 0
        self._by_key: dict[tuple[str, str], _Entry] = {}
        self._is_answered = asyncio.Event()
        self._one_staged = asyncio.Lock()
        self._stays_below = False  # the ids of a staged submission
        self.tasks: set[asyncio.Task[None]] = set()
        self.jobs_waiting = 0  # in the batch
        self.jobs_staged = 0  # on their way there

    def open(self) -> None:
        """Delete what the last daemon had staged."""
        if self._reader.staged_ids():
            self._run(self._tidy())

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

    async def make_room(self, submission: Submission) -> bool:
        """Wait until the batch can take the submission too. Return whether that took a wait."""
        has_waited = False
        while self._weight and _MOST_WEIGHT - self._weight < _weight(submission) <= _MOST_WEIGHT:
            self._is_answered.clear()
            has_waited = await self._is_answered.wait()
        return has_waited

    def add(self, submission: Submission, check: Callable[[], object]) -> asyncio.Future[list[int]]:
        """Take a submission. If it is staged, `check` may still refuse it afterwards."""
        weight, answer = _weight(submission), asyncio.get_running_loop().create_future()
        entry = _Entry(submission, [answer], weight > _MOST_WEIGHT)
        if submission.idempotency:
            self._by_key[submission.user.name, submission.idempotency.key] = entry
        if entry.is_staged:
            self.jobs_staged += len(submission.jobspecs)
            self._run(self._stage(entry, check))
        else:
            self._join(entry, weight)
        return answer

    def admit(self, now: float) -> list[Job]:
        """Give the waiting submissions their ids, and return all their jobs."""
        admitted: list[Job] = []
        for entry in self._batch:
            if entry.is_staged:
                self._stays_below = False
                for job in entry.jobs:
                    job.t_submit = job.t_logged = now
            else:
                entry.jobs += make_jobs(entry.submission, self._next_id(now), now)
                if entry.submission.dependencies or entry.submission.on_end:
                    entry.awaited = entry.note_dependencies(0, len(entry.jobs))
            self._last_id = entry.jobs[-1].id
            admitted += entry.jobs
        return admitted

    def apart(self, admitted: Sequence[Job]) -> list[Sequence[Job]]:
        """Return the admitted jobs in parts, so that none enters the queue behind a staged one."""
        if any(entry.is_staged for entry in self._batch):
            return [entry.jobs for entry in self._batch]
        return [admitted]

    def outcomes(self, find: Callable[[set[int]], dict[int, Outcome]]) -> dict[int, Outcome]:
        """Return the outcomes of the ended jobs that the admitted ones depend on."""
        found = find(set[int]().union(*(entry.awaited for entry in self._batch)))
        for entry in self._batch:
            found.update(entry.outcomes)
        return found

    def write(self) -> None:
        self._write_jobspecs([(e, 0, len(e.jobs)) for e in self._batch if not e.is_staged])
        stored = (on_end.as_stored(entry.submission, entry.jobs) for entry in self._batch)
        self._writer.add_jobs(list(chain.from_iterable(stored)))
        if any(entry.is_staged for entry in self._batch):
            self._writer.set_staged_ids(range(0))

    def answer(self, error: Exception | None = None) -> None:
        """Give each submitter its ids, or the error, and begin a new batch."""
        for entry in self._batch:
            self._answer(entry, error)
        self._batch, self._weight, self.jobs_waiting = [], 0, 0
        self._is_answered.set()

    def _next_id(self, now: float) -> int:
        milliseconds = 0 if self._stays_below else self._timebase.id_milliseconds(now)
        return jobid.next_id(self._last_id, milliseconds)

    def _join(self, entry: _Entry, weight: int) -> None:
        self._batch.append(entry)
        self._weight += weight
        self.jobs_waiting += len(entry.jobs or entry.submission.jobspecs)
        self._call_for_turn()

    def _answer(self, entry: _Entry, error: Exception | None) -> None:
        if idempotency := entry.submission.idempotency:
            del self._by_key[entry.submission.user.name, idempotency.key]
        last = -1 - len(entry.submission.on_end)
        resolve(entry.answers, error or list(range(entry.jobs[0].id, entry.jobs[last].id + 1)))

    def _write_jobspecs(self, stretches: Sequence[tuple[_Entry, int, int]]) -> None:
        """Write what the jobs of each jobspec share, from one position of an entry to another."""
        jobspecs, templates = list[tuple[int, Jobspec]](), list[tuple[Job, int, int]]()
        for entry, start, stop in stretches:
            jobs, first, awaited = entry.jobs, entry.jobs[0].id, entry.submission.on_end
            own = len(entry.submission.jobspecs) - len(awaited)
            for position, jobspec, copies in runs(entry.submission.jobspecs[start:stop]):
                job = jobs[start + position]
                jobspecs.append((job.id, jobspec))
                if ended := job.attributes.on_end_of:
                    self._writer.add_on_end(job.id, ended, len(awaited[start + position - own]))
                templates.append((job, copies, first + own if ended else first))
            if entry.dependencies:
                self._writer.add_dependencies(entry.dependencies)
        self._jobspecs.add(jobspecs, are_next=not any(start for _, start, _ in stretches))
        self._writer.add_templates(templates, _kind_of)

    def _run(self, work: Coroutine[None, None, None]) -> None:
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)

    async def _stage(self, entry: _Entry, check: Callable[[], object]) -> None:
        """Store the entry's pieces, and see it through the batch."""
        ids, number = range(0), len(entry.submission.jobspecs)
        async with self._one_staged:
            try:
                await self._delete_staged()
                self._last_id = self._next_id(self._timebase.now())
                ids = range(first := self._last_id + _IDS_TO_SPARE, first + number)
                self._stays_below = True
                await self._store_pieces(entry, ids)
                await _empty(entry.submission.jobspecs)
                check()
            except Exception as error:  # Whatever it is, the submitter must hear of it.
                self.jobs_staged -= number
                self._answer(entry, error)
            else:
                self.jobs_staged -= number
                self._join(entry, _MOST_WEIGHT)
                self._is_answered.clear()
                await self._is_answered.wait()
            self._last_id, self._stays_below = max(self._last_id, ids.stop - 1), False
        entry.jobs, entry.answers = [], []  # An error's traceback may keep the entry.
        await self._tidy()
        await _empty(entry.submission.jobspecs)

    async def _store_pieces(self, entry: _Entry, ids: range) -> None:
        def write(start: int, stop: int) -> None:
            if not start:
                self._writer.set_staged_ids(ids)
            self._write_jobspecs([(entry, start, stop)])

        submission, jobs, time_slice = entry.submission, entry.jobs, TimeSlice()
        made = make_jobs(submission, ids.start, 0.0)
        for start, stop in _pieces(submission):
            while len(jobs) < stop:
                jobs += islice(made, min(stop - len(jobs), _MOST_WEIGHT))
                spare_the_young()
                if time_slice.is_over:
                    await time_slice.pause()
            depends = submission.dependencies or submission.on_end
            awaited = entry.note_dependencies(start, stop) if depends else set()
            await time_slice.pause()
            last_weight = len(submission.jobspecs[stop - 1].json) // _BYTES_A_WEIGHT
            with self._database.staging(is_large=last_weight > _MOST_WEIGHT):
                self._commit(partial(write, start, stop))
            await time_slice.pause()
            async for some in time_slice.batches(list(awaited), _MOST_WEIGHT):
                entry.outcomes |= (ended := self._reader.outcomes(some))
                entry.awaited |= set(some).difference(ended)

    async def _tidy(self) -> None:
        async with self._one_staged:
            with suppress(StoreError):  # The next staging tries again, and so does the next start.
                await self._delete_staged()

    async def _delete_staged(self) -> None:
        """Delete the pieces of a submission that has come to nothing, if there are any."""
        while ids := self._reader.staged_ids():
            self._commit(partial(self._writer.delete_staged, ids, _MOST_WEIGHT))
            await asyncio.sleep(0)


def resolve(futures: Iterable[asyncio.Future[_Result]], outcome: _Result | Exception) -> None:
    """Give the futures that are still awaited their result, or their error."""
    for future in futures:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


async def _empty(jobspecs: list[Jobspec]) -> None:
    """Free them in slices, since that takes a twentieth of the time of reading them."""
    while jobspecs:
        del jobspecs[-_FREED_AT_ONCE:]
        await asyncio.sleep(0)


def _weight(submission: Submission) -> int:
    """Return how much work it is to make and store the jobs, or something above `_MOST_WEIGHT`."""
    jobspecs = submission.jobspecs
    if len(jobspecs) > _MOST_WEIGHT:
        return len(jobspecs)
    are_copies = jobspecs[0] is jobspecs[-1]
    size = len(jobspecs[0].json) if are_copies else sum([len(each.json) for each in jobspecs])
    return len(jobspecs) + size // _BYTES_A_WEIGHT + sum(map(len, submission.dependencies.values()))


def _pieces(submission: Submission) -> Iterator[tuple[int, int]]:
    """Yield the positions from and up to which each piece runs. None divides a jobspec's copies."""
    start, weight, dependencies, previous = 0, 0, submission.dependencies, None
    for position, jobspec in enumerate(submission.jobspecs):
        if jobspec is not previous:
            if weight >= _MOST_WEIGHT:
                yield start, position
                start, weight = position, 0
            weight += 1 + len(jobspec.json) // _BYTES_A_WEIGHT
            if jobspec.dependencies:
                weight += len(dependencies[position])
            previous = jobspec
    yield start, len(submission.jobspecs)


def make_jobs(submission: Submission, first: int, now: float) -> Iterator[Job]:
    """Yield the jobs of a validated submission, with consecutive ids from `first` on.

    They get copies of names and durations. Python can give no memory back to the system that lies
    near an object still in use, so the originals would pin all that the jobspecs took.
    """
    urgency, uid, shared_files = submission.urgency, submission.user.uid, submission.shared_files
    copies, previous, last_terms, name = submission.copies or repeat(None), None, None, ""
    ids = range(first, first + len(submission.jobspecs) - len(submission.on_end))
    for id, jobspec, copy in zip(ids, submission.jobspecs, copies, strict=False):
        if jobspec is not previous:
            previous, stored, request = jobspec, id, jobspec.request
            limit, shell = jobspec.duration + 0.0, jobspec.shell
            if (given := jobspec.name) != name:
                name = given.encode().decode()
            files = shared_files and shared_files.get(id - first)
            if (terms := (_terms_of(jobspec), not jobspec.dependencies, files)) != last_terms:
                attributes = _interned(_attributes(jobspec, submission, id - first, first))
                last_terms = terms
            awaited = _dependencies(submission, id - first, first) if attributes.depends else ()
        # By position, which takes half the time.
        # fmt: off
        yield Job(
            id, request, limit, now, urgency, uid, copy, stored, shell.exit_timeout,
            shell.exit_on_error, now, name, attributes, awaited,
        )
        # fmt: on
    if submission.on_end:
        yield from on_end.make_jobs(submission, first, now)


def _attributes(jobspec: Jobspec, submission: Submission, index: int, first: int) -> JobAttributes:
    return JobAttributes(
        user=submission.user.name,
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
        on_end_of=0,
    )


@lru_cache(maxsize=64)
def _interned(attributes: JobAttributes) -> JobAttributes:
    """Return one object for equal attributes, so that a long queue holds them once."""
    return attributes


def _dependencies(submission: Submission, index: int, first: int) -> Sequence[Dependency]:
    """Return a job's dependencies, with ids in place of positions in its own submission."""
    return [
        Dependency._make((each[0], first - 1 - each[1])) if each[1] < 0 else each
        for each in submission.dependencies[index]
    ]


def _kind_of(job: Job) -> int:
    """Return a label for all that recovery would otherwise parse the job's own jobspec for."""
    return _label(job.request, job.exit_timeout, job.exit_on_error)


@lru_cache(maxsize=4096)
def _label(*_key: Hashable) -> int:
    return secrets.randbits(63)  # It must differ from those of earlier daemons too.


def _key_reused(made: str) -> KeyReusedError:
    return KeyReusedError(
        f"this Idempotency-Key made {made} from a different request; use a new key for a new job"
    )
