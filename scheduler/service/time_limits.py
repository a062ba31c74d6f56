"""The rules for a job's new time limit, whether the job waits or runs."""

import asyncio
from dataclasses import replace
from math import inf
from typing import NamedTuple

from skerry.jobspec import duration, jobid
from skerry.jobspec.limits import DURATION
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.model.submission import UnsatisfiableError
from skerry.scheduler.queue.extensions import Delay, ExtensionTrial
from skerry.scheduler.service import limits
from skerry.scheduler.service.errors import ConflictError, InvalidError, NotApplicableError
from skerry.scheduler.store.store import Store
from skerry.scheduler.why.rules import over_limit


class NewLimit(NamedTuple):
    """A time limit that a request asks for, or so much more time."""

    seconds: float  # 0 is no limit, unless they are added
    is_added: bool = False
    key: str | None = None  # by which a repeat of an addition is known

    def extends(self, job: Job) -> bool:
        return self.is_added or (self.seconds or inf) > (job.duration or inf)


class LimitLocks:
    """What requests about time limits take turns at. One that needs both takes `trying` first."""

    def __init__(self) -> None:
        # Two owners' extensions may each delay nobody, and together somebody. It can take seconds.
        self.trying = asyncio.Lock()
        self.changing = asyncio.Lock()  # A new limit builds on the last.


class LimitRules:
    """Judges the limits of one request. Each refusal is a SkerryError."""

    def __init__(self, table: JobTable, store: Store) -> None:
        self._table, self._store, self._now = table, store, store.timebase.now
        self._trials: dict[int, ExtensionTrial] = {}  # by instance
        self._tried: dict[int, float] = {}  # the limits that have passed those, by job
        self.time_slice = TimeSlice(budget=limits.EXTENSION_SECONDS)

    def total(self, job: Job, new: NewLimit) -> float:
        """Return the limit that the job is to have."""
        if not new.is_added:
            return new.seconds
        if trouble := self._store.health.trouble:  # The log may lack the key of a first try.
            raise StoreError(f"{trouble}; no time can be added until that is mended")
        if new.key and self._store.reader.has_logged_key(job.id, new.key):
            return job.duration
        if not job.duration:
            raise NotApplicableError(f"job {jobid.encode(job.id)} has no time limit to add to")
        if job.duration + new.seconds > DURATION:
            raise InvalidError(f"a time limit may be {duration.describe(DURATION)} at most")
        return job.duration + new.seconds

    def check_queue(self, job: Job, seconds: float) -> None:
        """Refuse a limit with which the job could not have been submitted."""
        queue = self._table.instance_of(job).scheduler.view
        if reason := over_limit(replace(job, duration=seconds), queue):
            raise UnsatisfiableError(reason["message"], reason)

    def check_is_ahead(self, job: Job, seconds: float) -> None:
        """Refuse a limit that has passed. It is likelier a slip for `+TIME` than a way to end."""
        if 0 < seconds <= (ran := self._now() - (job.t_run or 0)):
            raise ConflictError(
                f"job {jobid.encode(job.id)} has run for {duration.describe(ran)} already; give "
                "a longer limit, or add to its limit with a +, or cancel it"
            )

    async def try_extension(self, job: Job, new: NewLimit) -> None:
        """Refuse more time that only an admin may give, counting the extensions tried before."""
        if job.state is JobState.RUN and (seconds := self.total(job, new)) != job.duration:
            self.check_queue(job, seconds)
            await self._check_reservations(job, seconds)
            self._tried[job.id] = seconds or inf

    def check_was_tried(self, job: Job, seconds: float) -> None:
        if (seconds or inf) > self._tried.get(job.id, 0):
            name = jobid.encode(job.id)
            raise ConflictError(f"job {name} has started or been changed meanwhile; try again")

    async def _check_reservations(self, job: Job, seconds: float) -> None:
        name, parent = jobid.encode(job.id), job.attributes.parent
        if self.time_slice.is_exhausted:
            raise ConflictError(f"job {name} was not reached in time; extend fewer jobs at once")
        if parent not in self._trials:
            queue = self._table.instance_of(job).scheduler.view
            self._trials[parent] = queue.extension_trial(self._now())
        if job not in (trial := self._trials[parent]):
            raise ConflictError(f"job {name} has started meanwhile; try again")
        steps = trial.extend(job, self._table.end_with(job, seconds))
        try:
            while True:
                next(steps)
                if self.time_slice.is_over:
                    await self.time_slice.pause()
        except StopIteration as end:
            delay: Delay | None = end.value
        if delay:
            other, wait = delay.job, delay.start - self._now()
            when = f", due to start in {duration.describe(int(wait))}" if 1 <= wait < inf else ""
            raise ConflictError(
                f"more time for job {name} would delay {jobid.encode(other.id)} of "
                f"{other.attributes.user}{when}; only an admin may do that"
            )

    def why_cut(self, job: Job, seconds: float) -> str | None:
        """Return a warning if a running job's instance ends before that limit would."""
        if seconds and job.deadline < (job.t_run or 0) + seconds:
            left = duration.describe(max(job.deadline - self._now(), 0))
            return f"it will not have all of its new time limit: its instance ends in {left}"
        return None
