"""How jobs come into the core: new ones over as many turns as they need, stored ones at once."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby
from operator import attrgetter

from skerry.scheduler.core.agenda import Steps
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.transitions import Transitions, take_step
from skerry.scheduler.model.events import JobsSubmitted
from skerry.scheduler.model.job import Dependency, Job, JobState, Memo

_COST_OF_ARRIVAL = 3  # in the agenda's units; the next pass describes the job too
_QUEUED_AT_ONCE = 100
_ADDED_A_UNIT = 10  # jobs that are made active
_LOOKED_UP_AT_ONCE = 100  # of one job's dependencies
_parent, _dependencies = attrgetter("attributes.parent"), attrgetter("dependencies")


class Arrivals:
    """Makes jobs active, and takes each to where it waits: its queue, or its dependencies."""

    def __init__(self, table: JobTable, transitions: Transitions) -> None:
        self._table, self._transitions = table, transitions
        self._agenda, self._closings = transitions.agenda, transitions.closings

    def current(self, id: int) -> Job | None:
        """Return the job if it is active, once its arrival or its instance's end has reached it.

        So an event about a job has the same effect, however far the agenda has got.
        """
        table = self._table
        if self._closings or table.arriving:
            if job := table.active.get(id):
                self._arrive(job)
            self._agenda.finish_step()
        return table.active.get(id)

    def admit(self, submitted: JobsSubmitted) -> None:
        """Make the jobs active at once, and let them enter their queues by the agenda."""
        table, by_instance = self._table, dict[int, list[Job]]()
        table.outcomes.update(submitted.outcomes)
        self._agenda.left -= len(submitted.jobs) // _ADDED_A_UNIT
        for parent, alike in groupby(submitted.jobs, _parent):
            if parent and (parent not in table.nested or table.nested[parent].is_closed):
                for job in alike:
                    self._transitions.turn_away(job)
            else:
                table.add(jobs := list(alike))
                by_instance.setdefault(parent, []).extend(jobs)
        for jobs in by_instance.values():
            at_once = 1 if any(map(_dependencies, jobs)) else _QUEUED_AT_ONCE
            self._transitions.take_in(jobs, self._arrive, at_once)
        self._forget_outcomes()

    def _arrive(self, *jobs: Job) -> None:
        """Bring up to date one job, or several that have no dependencies."""
        table = self._table
        for job in jobs if self._closings else ():
            self._closings.catch_up(job)
        if new := [job for job in jobs if job.id in table.arriving]:
            table.arriving.difference_update([job.id for job in new])
            self._agenda.left -= _COST_OF_ARRIVAL * len(new)
            if new[0].dependencies:
                self._open_dependencies(new[0])
            else:
                table.scheduler_of(new[0]).enqueue_new(new)
        if table.outcomes:
            self._forget_outcomes()

    def _open_dependencies(self, job: Job) -> None:
        table = self._table
        table.successions.has_new_rivals = True
        take_step(job, "dependency-add", job.t_submit)  # The store has these lines from the outset.
        awaited = table.dependencies.open(job)
        for dependency in awaited[:_LOOKED_UP_AT_ONCE]:
            self._look_up(job, dependency)
        if len(awaited) > _LOOKED_UP_AT_ONCE:
            table.looking_up += 1
            self._agenda.add(self._look_up_all(job, awaited[_LOOKED_UP_AT_ONCE:]))

    def _look_up(self, job: Job, dependency: Dependency) -> None:
        self._agenda.left -= 1
        table = self._table
        if job.state is JobState.DEPEND and (
            verdict := table.dependencies.look_up(job, dependency, table.outcomes)
        ):
            self._transitions.decide_for(verdict, job.t_submit, job)

    def _look_up_all(self, job: Job, dependencies: Iterable[Dependency]) -> Steps:
        yield from map(partial(self._look_up, job), dependencies)
        self._table.looking_up -= 1
        self._forget_outcomes()

    def _forget_outcomes(self) -> None:
        if not (self._table.arriving or self._table.looking_up):
            self._table.outcomes.clear()

    def restore(self, stored: JobsSubmitted, memos: Mapping[int, Memo], now: float) -> None:
        """Take back stored jobs, and put on the agenda what was still to be done about them."""
        table = self._table
        for _, alike in groupby(stored.jobs, _parent):
            table.restore(list(alike), now)
        for job in stored.jobs:
            self._resume(job, memos.get(job.id), now)
        for job in stored.jobs:
            if job.state is JobState.SCHED:
                table.scheduler_of(job).enqueue(job)
            for dependency in table.dependencies.open(job) if job.dependencies else ():
                if verdict := table.dependencies.look_up(job, dependency, stored.outcomes):
                    self._transitions.decide([verdict], now)
        for instance in table.nested.values():
            if instance.is_closed:
                self._closings.end_jobs_of(instance, now)
            self._transitions.pass_end_on(instance.owner, now)

    def _resume(self, job: Job, memo: Memo | None, now: float) -> None:
        if memo:
            self._table.recall(job, memo)
        if job.state is JobState.RUN and job.status is not None:  # Format 2 has no memos.
            self._transitions.start_exit_timeout(job, now)
        if job.open_ranks and not self._table.runs_tasks:
            self._transitions.hold(job, now)
