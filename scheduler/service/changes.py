"""Canceling, holding, releasing and updating jobs: one or many, they all go this way."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from skerry.jobspec import jobid
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import confirmations
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import MOST_AT_ONCE, ForEach, JobCanceled, JobChanged
from skerry.scheduler.model.job import DEFAULT_URGENCY, HOLD_URGENCY, Job, JobState
from skerry.scheduler.model.submission import UnsatisfiableError
from skerry.scheduler.service.errors import ConflictError, ForbiddenError
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.store.codec import JobRecord, JobStatus
from skerry.scheduler.store.store import Store
from skerry.scheduler.why.rules import over_limit

StoredJob = JobRecord | JobStatus

_JOBS_A_COMMIT = 1000
_WAITING = JobState.DEPEND, JobState.SCHED


class NotApplicableError(ConflictError):
    """The job is in no state for the change. A selection by tag passes such jobs over."""


class _Values(NamedTuple):
    """What some jobs are to get. None leaves a value as it is."""

    urgency: int | None
    duration: float | None
    is_lowered: bool = False  # their urgency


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
        caller: Caller,
    ) -> None:
        self._daemon, self._table, self._store, self._lookup = daemon, table, store, lookup
        self._running_unrecorded, self._caller = running_unrecorded, caller
        self._waiting: dict[int, int] = {}  # to be canceled, each with its `_standing`
        self._running: list[int] = []  # to be canceled
        self._by_values: dict[_Values, dict[int, int]] = defaultdict(dict)  # like `_waiting`
        self._expected: list[tuple[Job, int | None, float | None]] = []
        self._unconfirmed: list[tuple[int, int | None]] = []  # as `Writer.set_unconfirmed` takes

    def cancel(self, stored: StoredJob) -> None:
        if (job := self._table.active.get(stored.id)) and job.allocation is None:
            self._waiting[job.id] = _standing(job)
        else:
            self._running.append(stored.id)

    def update(
        self, stored: StoredJob, urgency: int | None = None, duration: float | None = None
    ) -> None:
        """Give a waiting job another urgency, time limit, or both."""
        job = self._table.active.get(stored.id)
        if job and job.allocation is None and urgency is not None and urgency > job.urgency:
            self._lookup.check_urgency(self._caller, urgency, stored.parent)
        self._change(stored, urgency, duration)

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
            self._change(stored, stored.unheld_urgency or DEFAULT_URGENCY, None)
        else:
            self._confirm(job, stored.unconfirmed)

    async def make(self) -> dict[int, str]:
        """Make the changes, and return why, for each job that has started, ended or changed since.

        They are made in an order in which no job starts, or fails, because another came first.
        """
        (user, uid), now = self._caller.user, self._store.timebase.now
        async for some in TimeSlice().batches(self._unconfirmed, _JOBS_A_COMMIT):
            self._store.commit(partial(self._set_unconfirmed, some))
        if jobs := _from_the_back(self._waiting) + sorted(self._running, reverse=True):
            await self._apply(jobs, JobCanceled(jobs[0], now(), uid, user, self._caller.within))
        for new in sorted(self._by_values, key=lambda new: (-(new.urgency or 0), new.is_lowered)):
            jobs = (_from_the_back if new.is_lowered else sorted)(self._by_values[new])
            await self._apply(jobs, JobChanged(jobs[0], now(), uid, new.urgency, new.duration))
        missed = {}
        async for job, urgency, duration in TimeSlice().paced(self._expected):
            if urgency not in (None, job.urgency) or duration not in (None, job.duration):
                missed[job.id] = self._why_missed(job)
        return missed

    async def _apply(self, jobs: Sequence[int], event: JobCanceled | JobChanged) -> None:
        await self._daemon.apply(ForEach(jobs, event) if len(jobs) > 1 else event)

    def _change(self, stored: StoredJob, urgency: int | None, duration: float | None) -> None:
        job = self._table.active.get(stored.id)
        if job is None or job.allocation is not None:
            raise self._no_longer_waits(stored.id)
        if duration is not None:
            queue = self._table.instance_of(job).scheduler.view
            if reason := over_limit(replace(job, duration=duration), queue):
                raise UnsatisfiableError(reason["message"], reason)
        if urgency is not None and stored.unconfirmed is not None:
            if urgency != HOLD_URGENCY:
                refusal = ConflictError if self._caller.is_admin else ForbiddenError
                id = jobid.encode(job.id)
                raise refusal(
                    f"job {id} was restored from a backup; an admin must release it first"
                )
            self._unconfirmed.append((job.id, HOLD_URGENCY))
        is_lowered = urgency is not None and urgency <= job.urgency
        self._by_values[_Values(urgency, duration, is_lowered)][job.id] = _standing(job)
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

    def _why_missed(self, job: Job) -> str:
        if job.state in _WAITING and job.id not in self._table.successions.successors:
            return f"job {jobid.encode(job.id)} has run or been changed meanwhile; try again"
        return str(self._no_longer_waits(job.id))

    def _no_longer_waits(self, job: int) -> ConflictError:
        state = "has started" if job in self._table.active else "has ended"
        if job in self._table.successions.successors:
            state = "may have started on a node that does not answer"
        return NotApplicableError(f"job {jobid.encode(job)} {state}; only a waiting job can change")


def _standing(job: Job) -> int:
    """Return how far forward a waiting job stands, but for its age."""
    return -1 if job.state is JobState.DEPEND or job.dependencies else job.urgency


def _from_the_back(standings: Mapping[int, int]) -> list[int]:
    """Return the jobs newest first. If passes come between them, the least urgent go first."""
    jobs = sorted(standings, reverse=True)
    return sorted(jobs, key=standings.__getitem__) if len(jobs) > MOST_AT_ONCE else jobs
