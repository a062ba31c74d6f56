"""The active jobs, and the instance that each belongs to."""

from collections.abc import Iterator
from math import inf

from skerry.scheduler.core.instance import Instance, NestedInstance
from skerry.scheduler.core.wind_down import WindDown
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.model.parts import Owner
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.queue.dependencies import Dependencies


class JobTable:
    def __init__(
        self, scheduler: BackfillScheduler, ends_at: float = inf, length: float = inf
    ) -> None:
        self.active: dict[int, Job] = {}  # oldest first
        self.top = Instance(scheduler)
        self.nested: dict[int, NestedInstance] = {}  # by owner, each after the one that it is in
        self.dirty: dict[int, None] = {}  # the nests that may have something to do
        self.dependencies = Dependencies(self.active)
        self.wind_down = WindDown(ends_at, length)

    def instance(self, owner: int) -> Instance | None:
        return self.nested.get(owner) if owner else self.top

    def scheduler_of(self, job: Job) -> BackfillScheduler:
        """For whoever is about to change it."""
        if parent := job.attributes.parent:
            self.dirty[parent] = None
            return self.nested[parent].scheduler
        return self.top.scheduler

    def end_of(self, owner: int) -> float:
        """When that instance's time is up."""
        return (self.active[owner].expiration or inf) if owner else self.wind_down.ends_at

    def owners_above(self, job: Job) -> Iterator[Job]:
        """Of the instances that it is in, from the inside out."""
        while job.attributes.parent:
            yield (job := self.active[job.attributes.parent])

    def stopped_at(self, job: Job) -> float:
        """When a running job is told to stop because an instance around it runs out of time."""
        grace = max(each.attributes.grace or 0 for each in (job, *self.owners_above(job)))
        return min(job.deadline, self.wind_down.stops_at(grace))

    def longest_grace(self, job: Job) -> float:
        """That a running job, or any that runs inside it, has asked for."""
        jobs = [job]
        for each in jobs:
            if nest := self.nested.get(each.id):
                jobs += map(nest.jobs.__getitem__, nest.scheduler.resources.held)
        return max(each.attributes.grace or 0 for each in jobs)

    def make_room_for_grace(self, job: Job, now: float) -> None:
        """The instances around a running job keep their resources until it is gone."""
        self.wind_down.note_start(job, now)
        gone_by = (job.expiration or 0) + (job.attributes.grace or 0)
        for owner in self.owners_above(job):
            self.scheduler_of(owner).note_stay(owner, gone_by)

    def top_allocation(self, job: Job) -> Allocation:
        assert job.allocation is not None, f"job {job.id} has no allocation"
        if not job.attributes.parent:
            return job.allocation
        nest = self.nested[job.attributes.parent]
        job.record = job.record or to_record(job.allocation, nest.scheduler.resources.cluster)
        return nest.top_allocation(job.record)

    def owners_of(self, job: Job) -> tuple[Owner, ...]:
        """Of the instances that it is in or owns, outermost first."""
        nest = self.nested.get(job.id) or self.nested.get(job.attributes.parent)
        return nest.lineage() if nest else ()

    def add(self, job: Job) -> None:
        """It is not yet in any line."""
        self.active[job.id] = job
        if job.attributes.parent:
            self.nested[job.attributes.parent].jobs[job.id] = job
        if job.attributes.together:
            self.scheduler_of(job).groups.join(job)

    def remove(self, job: Job) -> None:
        del self.active[job.id]
        if job.attributes.together:
            self.scheduler_of(job).leave_group(job)
        if job.attributes.parent:
            del self.nested[job.attributes.parent].jobs[job.id]

    def withdraw(self, job: Job) -> None:
        """Takes a job that has no allocation out of whatever it waits in."""
        if job.state is JobState.SCHED:
            self.scheduler_of(job).dequeue(job)
        else:
            self.dependencies.drop(job)

    def open_nested(self, owner: Job) -> None:
        outer = self.nested.get(owner.attributes.parent, self.top)
        nest = self.nested[owner.id] = NestedInstance(
            owner, self.top_allocation(owner), self.top.scheduler, outer
        )
        nest.is_closed = owner.state is JobState.CLEANUP

    def release(self, job: Job, at: float) -> None:
        self.scheduler_of(job).release(job, at)
        if job.attributes.nested:
            del self.nested[job.id]

    def shift(self, by: float) -> None:
        """After a step of the clock."""
        self.wind_down.ends_at += by
        for job in self.active.values():
            job.shift(by)
        for instance in self.top, *self.nested.values():
            instance.scheduler.shift(by)
            instance.preemption.shift(by)
            instance.explainer.forecast.forget()
        self.dirty |= dict.fromkeys(self.nested)

    def running_on(self, top_rank: int) -> Iterator[Job]:
        """At any depth, the deepest first."""
        for nest in reversed(self.nested.values()):
            if nest.holds(top_rank):
                running = (nest.jobs[job] for job in nest.scheduler.resources.held)
                yield from (job for job in running if top_rank in (job.open_ranks or ()))
        for job, _ in self.top.scheduler.resources.holders(top_rank):
            yield self.active[job]
