"""Canceling, signaling, holding, releasing and updating jobs: one or many, all go this way."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import confirmations
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import (
    MOST_AT_ONCE,
    ForEach,
    JobCanceled,
    JobChanged,
    LimitChanged,
)
from skerry.scheduler.model.job import DEFAULT_URGENCY, HOLD_URGENCY, Job, JobState
from skerry.scheduler.service.errors import ConflictError, ForbiddenError, NotApplicableError
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.service.signals import Outcome, Signals
from skerry.scheduler.service.time_limits import LimitLocks, LimitRules, NewLimit
from skerry.scheduler.store.codec import JobRecord, JobStatus
from skerry.scheduler.store.store import Store

StoredJob = JobRecord | JobStatus

_JOBS_A_COMMIT = 1000
_FEW_JOBS = 200  # that get values of their own in one commit, or whose nodes must all be told
_WAITING = JobState.DEPEND, JobState.SCHED


class _Values(NamedTuple):
    """What some jobs are to get. None leaves a value as it is."""

    urgency: int | None
    duration: float | None
    is_lowered: bool = False  # their urgency
    key: str | None = None


class Changes:
    """One request's changes to jobs that are the caller's. Each is checked, and then all are made.

    `running_unrecorded` gives the node of each job that runs unknown to a restored store.
    """

    def __init__(
        self,
        daemon: Daemon,
        table: JobTable,
        store: Store,
        lookup: Lookup,
        running_unrecorded: Mapping[int, str],
        signals: Signals,
        locks: LimitLocks,
        caller: Caller,
    ) -> None:
        self._daemon, self._table, self._store, self._lookup = daemon, table, store, lookup
        self._running_unrecorded, self._caller = running_unrecorded, caller
        self._signals, self._locks = signals, locks
        self.warnings: dict[int, list[str]] = defaultdict(list)  # by job, for the reply alone
        self._refusals: dict[int, SkerryError] = {}
        self._waiting: dict[int, int] = {}  # to be canceled, each with its `_standing`
        self._running: list[int] = []  # to be canceled
        self._message: str | None = None  # for those
        self._signaled: dict[int, list[Job]] = defaultdict(list)  # by signal
        self._limits: list[tuple[Job, StoredJob, int | None, NewLimit]] = []  # still to be judged
        self._retimed: dict[tuple[float, str | None], list[int]] = defaultdict(list)  # that run
        self._by_values: dict[_Values, dict[int, int]] = defaultdict(dict)  # like `_waiting`
        self._expected: list[tuple[Job, int | None, float | None]] = []
        self._unconfirmed: list[tuple[int, int | None]] = []  # as `Writer.set_unconfirmed` takes

    def cancel(self, stored: StoredJob, message: str | None = None) -> None:
        self._message = message
        if (job := self._table.active.get(stored.id)) and job.allocation is None:
            self._waiting[job.id] = _standing(job)
        else:
            self._running.append(stored.id)

    def signal(self, stored: StoredJob, number: int) -> None:
        job = self._table.active.get(stored.id)
        if job is None or job.allocation is None:
            state = "has not started" if job else "has ended"
            raise NotApplicableError(
                f"job {jobid.encode(stored.id)} {state}, so it was not signaled"
            )
        self._signaled[number].append(job)

    def update(
        self, stored: StoredJob, urgency: int | None = None, limit: NewLimit | None = None
    ) -> None:
        """Give a job another time limit, or if it waits another urgency, or both."""
        job = self._table.active.get(stored.id)
        if job and job.allocation is None and urgency is not None and urgency > job.urgency:
            self._lookup.check_urgency(self._caller, urgency, stored.parent)
        if job and limit:
            self._limits.append((job, stored, urgency, limit))
        else:
            self._change(stored, urgency)

    def release(self, stored: StoredJob, *, is_named: bool = True) -> None:
        """Give a held job back its urgency, or confirm a job that a backup has brought back.

        One that depends on a job whose result a restore has lost must be named.
        """
        job = self._table.active.get(stored.id)
        if job is None or stored.state == JobState.INACTIVE:
            raise NotApplicableError(f"job {jobid.encode(stored.id)} is not held: it has ended")
        if stored.unconfirmed is None and job.urgency != HOLD_URGENCY:
            raise NotApplicableError(f"job {jobid.encode(job.id)} is not held")
        if not is_named and (other := confirmations.awaited_in_vain(self._store.reader, job)):
            raise ConflictError(
                f"job {jobid.encode(job.id)} depends on {jobid.encode(other)}, whose result is not "
                "known since a restore; release it by its id if it is still to run"
            )
        if stored.unconfirmed is None:
            self._change(stored, stored.unheld_urgency or DEFAULT_URGENCY)
        else:
            self._confirm(job, stored.unconfirmed)

    async def make(self) -> dict[int, SkerryError]:
        """Make the changes, and return why, for each job that is refused only now."""
        for number, jobs in self._signaled.items():
            self._refusals |= await self._signals.send(jobs, number, self._caller.user.uid)
        if self._limits:
            await self._change_limits()
        else:
            await self._commit()
        return self._refusals

    async def _change_limits(self) -> None:
        running = [(job, limit) for job, *_, limit in self._limits if job.state is JobState.RUN]
        outcomes = await self._signals.probe(job for job, _ in running)
        to_try = [] if self._caller.is_admin else [one for one in running if one[1].extends(one[0])]
        async with self._locks.trying if to_try else nullcontext():
            rules = LimitRules(self._table, self._store)
            async for job, limit in rules.time_slice.paced(to_try):
                with self._noting_refusal(job):
                    await rules.try_extension(job, limit)
            async with self._locks.changing:
                async for job, stored, urgency, limit in TimeSlice().paced(self._limits):
                    with self._noting_refusal(job):
                        if job.state is JobState.RUN and urgency is None:
                            self._retime(job, limit, rules, outcomes.get(job))
                        elif job.state in _WAITING:
                            rules.check_queue(job, seconds := rules.total(job, limit))
                            self._change(stored, urgency, seconds, limit.key)
                        else:
                            raise self._no_longer_waits(job.id)
                await self._commit()

    @contextmanager
    def _noting_refusal(self, job: Job) -> Iterator[None]:
        try:
            yield
        except SkerryError as error:
            self._refusals[job.id] = error.with_traceback(None)

    def _retime(self, job: Job, limit: NewLimit, rules: LimitRules, probed: Outcome | None) -> None:
        if job.id in self._refusals or (seconds := rules.total(job, limit)) == job.duration:
            return
        missed = probed.missed if probed else {}
        if "outdated" in missed:
            why = self._signals.describe("outdated", missed["outdated"])
            raise ConflictError(f"job {jobid.encode(job.id)} cannot have another limit: {why}")
        if not limit.extends(job):
            rules.check_is_ahead(job, seconds)
        elif not self._caller.is_admin:
            rules.check_was_tried(job, seconds)
        if cut := rules.why_cut(job, seconds):
            self.warnings[job.id].append(cut)
        for miss in missed.keys() & {"down", "silent"}:
            why = self._signals.describe(miss, missed[miss])
            self.warnings[job.id].append(f"{why}, so its old time limit holds there for now")
        self._retimed[seconds, limit.key].append(job.id)
        self._expected.append((job, None, seconds))

    async def _commit(self) -> None:
        """Make the changes in an order in which no job starts, or fails, as another came first."""
        async for some in TimeSlice().batches(self._unconfirmed, _JOBS_A_COMMIT):
            self._store.commit(partial(self._set_unconfirmed, some))
        for events in _in_commits(self._events()):
            await asyncio.gather(*map(self._daemon.apply, events))
        async for job, urgency, duration in TimeSlice().paced(self._expected):
            if urgency not in (None, job.urgency) or duration not in (None, job.duration):
                self._refusals[job.id] = self._why_missed(job, urgency)

    def _events(self) -> Iterator[ForEach]:
        (user, uid), now = self._caller.user, self._store.timebase.now
        if jobs := _from_the_back(self._waiting) + sorted(self._running, reverse=True):
            within = self._caller.within
            yield ForEach(jobs, JobCanceled(0, now(), uid, user, within, self._message))
        for (seconds, key), jobs in self._retimed.items():
            for first in range(0, len(jobs), _FEW_JOBS):
                yield ForEach(jobs[first : first + _FEW_JOBS], LimitChanged(0, now(), seconds, key))
        for new in sorted(self._by_values, key=lambda new: (-(new.urgency or 0), new.is_lowered)):
            jobs = (_from_the_back if new.is_lowered else sorted)(self._by_values[new])
            yield ForEach(jobs, JobChanged(0, now(), uid, new.urgency, new.duration, new.key))

    def _change(
        self,
        stored: StoredJob,
        urgency: int | None,
        duration: float | None = None,
        key: str | None = None,
    ) -> None:
        job = self._table.active.get(stored.id)
        if job is None or job.allocation is not None:
            raise self._no_longer_waits(stored.id)
        if urgency is not None and stored.unconfirmed is not None:
            if urgency != HOLD_URGENCY:
                refusal = ConflictError if self._caller.is_admin else ForbiddenError
                id = jobid.encode(job.id)
                raise refusal(
                    f"job {id} was restored from a backup; an admin must release it first"
                )
            self._unconfirmed.append((job.id, HOLD_URGENCY))
        is_lowered = urgency is not None and urgency <= job.urgency
        self._by_values[_Values(urgency, duration, is_lowered, key)][job.id] = _standing(job)
        self._expected.append((job, urgency, duration))

    def _confirm(self, job: Job, urgency: int) -> None:
        id = jobid.encode(job.id)
        self._caller.require_admin(f"release job {id}, which was restored from a backup")
        if node := self._running_unrecorded.get(job.id):
            raise ConflictError(
                f"job {id} is running on {node}, where it started after the backup was made; "
                f"let it end, or end it with `skerry undrain {node}`"
            )
        self._unconfirmed.append((job.id, None))
        self._by_values[_Values(urgency, None)][job.id] = _standing(job)

    def _set_unconfirmed(self, urgencies: Sequence[tuple[int, int | None]]) -> None:
        for job, urgency in urgencies:
            self._store.writer.set_unconfirmed(job, urgency)

    def _why_missed(self, job: Job, urgency: int | None) -> ConflictError:
        could_change = job.state in _WAITING or (job.state is JobState.RUN and urgency is None)
        if could_change and job.id not in self._table.successions.successors:
            name = jobid.encode(job.id)
            return ConflictError(f"job {name} has run or been changed meanwhile; try again")
        return ConflictError(str(self._no_longer_waits(job.id)))

    def _no_longer_waits(self, id: int) -> ConflictError:
        if id in self._table.successions.successors:
            state = "may have started on a node that does not answer"
        elif (job := self._table.active.get(id)) and job.state is JobState.RUN:
            state = "has started, so only its time limit can change"
        else:
            state = f"{'is ending' if job else 'has ended'}, and cannot change"
        return NotApplicableError(f"job {jobid.encode(id)} {state}")


def _in_commits(events: Iterable[ForEach]) -> Iterator[list[ForEach]]:
    """Yield the events in turn, with those about few jobs together."""
    together, count = list[ForEach](), 0
    for event in events:
        if together and count + len(event.jobs) > _FEW_JOBS:
            yield together
            together, count = [], 0
        together.append(event)
        count += len(event.jobs)
    if together:
        yield together


def _standing(job: Job) -> int:
    """Return how far forward a waiting job stands, but for its age."""
    return -1 if job.state is JobState.DEPEND or job.dependencies else job.urgency


def _from_the_back(standings: Mapping[int, int]) -> list[int]:
    """Return the jobs newest first. If passes come between them, the least urgent go first."""
    jobs = sorted(standings, reverse=True)
    return sorted(jobs, key=standings.__getitem__) if len(jobs) > MOST_AT_ONCE else jobs
