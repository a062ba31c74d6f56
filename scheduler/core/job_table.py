"""The active jobs, the instance that each belongs to, and when each must stop."""

import signal
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import groupby
from math import inf
from operator import attrgetter

from skerry.jobspec import jobid
from skerry.scheduler.core.instance import Instance, NestedInstance
from skerry.scheduler.core.successions import Successions
from skerry.scheduler.match.record import from_record, to_record
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.commands import Start
from skerry.scheduler.model.job import (
    NO_MEMO,
    USUAL_GRACE,
    Job,
    JobSnapshot,
    JobState,
    Memo,
    Outcome,
)
from skerry.scheduler.model.parts import Halt
from skerry.scheduler.model.submission import InstanceGoneError
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.queue.dependencies import Dependencies

_USUAL_LEAD = 15.0  # the usual grace, and room for clocks that differ
_SHRUNK_AT_ONCE = 50_000  # jobs, which take some 10 ms
_FEW_ALARMS = 1024
_Alarm = tuple[float, int, int, Job]  # the time, and the job's id and attempt


class Alarms:
    """When to look at running jobs. An alarm lapses once its job's attempt is no longer in RUN."""

    def __init__(self) -> None:
        self._heap: list[_Alarm] = []
        self._tidied_at = _FEW_ALARMS  # its length, or it would keep every job of a long sweep

    def set(self, job: Job, at: float) -> None:
        if len(self._heap) >= self._tidied_at:
            self._heap = list(filter(_is_live, self._heap))
            heapify(self._heap)
            self._tidied_at = 2 * len(self._heap) + _FEW_ALARMS
        heappush(self._heap, (at, job.id, job.attempt, job))

    def next_due(self) -> float:
        """Return when to look next. That may be too early while many alarms have lapsed."""
        for _ in range(_FEW_ALARMS):
            if not self._heap or _is_live(self._heap[0]):
                break
            heappop(self._heap)
        return self._heap[0][0] if self._heap else inf

    def due(self, now: float) -> Iterator[tuple[float, Job]]:
        """Remove and yield the alarms that have rung, each as its time and its job."""
        while self.next_due() <= now and _is_live(self._heap[0]):
            at, _, _, job = heappop(self._heap)
            yield at, job

    def shift(self, by: float) -> None:
        self._heap = [(at + by, id, attempt, job) for at, id, attempt, job in self._heap]
        heapify(self._heap)  # Rounding may have made two times equal.


def _is_live(alarm: _Alarm) -> bool:
    _, _, attempt, job = alarm
    return job.state is JobState.RUN and job.attempt == attempt


class JobTable:
    """Keeps the core's indexes of jobs and instances in step. It changes no job's state.

    `ends_at` is when the allocation around the daemon ends, and `length` how long it is in all.
    """

    def __init__(
        self, scheduler: BackfillScheduler, ends_at: float = inf, length: float = inf
    ) -> None:
        self.active: dict[int, Job] = {}  # oldest first
        self.arriving: set[int] = set()  # those of them that wait in no queue yet, and for nothing
        self.looking_up = 0  # jobs that have entered, with dependencies still to be looked up
        self.outcomes: dict[int, Outcome] = {}  # that jobs of either kind may depend on
        self.top = Instance(scheduler)
        self.nested: dict[int, NestedInstance] = {}  # by owner, each after the one that it is in
        self.dirty: dict[int, None] = {}  # the owners of the instances that may need a pass
        self.dependencies = Dependencies(self.active)
        self.successions = Successions()
        self.exit_alarms = Alarms()  # for exit timeouts
        self.grace_alarms = Alarms()  # for jobs whose long grace makes them stop before the others
        self.hold_alarms = Alarms()  # for the ends of jobs, unless it `runs_tasks`
        self.runs_tasks = scheduler.runs_tasks
        self._ends_at, self._length = ends_at, length

    @property
    def cluster(self) -> Cluster:
        return self.top.scheduler.resources.cluster

    def instance(self, owner: int) -> Instance | None:
        """Return the instance that this job owns, or the top one for 0."""
        return self.nested.get(owner) if owner else self.top

    def require_instance(self, owner: int) -> Instance:
        """Return what `instance` does, but raise InstanceGoneError in place of None."""
        if instance := self.instance(owner):
            return instance
        raise InstanceGoneError(f"job {jobid.encode(owner)} has no instance: it is not running")

    def instance_of(self, job: Job) -> Instance:
        return self.nested[job.attributes.parent] if job.attributes.parent else self.top

    def cluster_of(self, job: Job) -> Cluster:
        return self.instance_of(job).scheduler.resources.cluster

    def scheduler_of(self, job: Job) -> BackfillScheduler:
        """Return the job's scheduler, and mark its instance as needing a pass."""
        if parent := job.attributes.parent:
            self.dirty[parent] = None
            return self.nested[parent].scheduler
        return self.top.scheduler

    def group_of(self, job: Job) -> list[Job]:
        return self.scheduler_of(job).view.members_with(job) if job.attributes.together else []

    def owners_above(self, job: Job) -> Iterator[Job]:
        """Yield the owners of the instances that the job is in, from the inside out."""
        while job.attributes.parent:
            yield (job := self.active[job.attributes.parent])

    def running(self) -> list[int]:
        """Return the jobs that hold resources, at any depth."""
        instances = self.top, *self.nested.values()
        return [job for instance in instances for job in instance.scheduler.resources.held]

    def running_on(self, top_rank: int) -> Iterator[Job]:
        """Return the jobs that hold some of a node, at any depth, the newest first.

        So each comes before its owner, and the order is the same after a restart.
        """
        jobs = [job for job, _ in self.top.scheduler.resources.holders(top_rank)]
        for instance in self.nested_on(top_rank):
            inside = map(self.active.__getitem__, instance.holders(top_rank))
            jobs += (job.id for job in inside if top_rank in (job.open_ranks or ()))
        return map(self.active.__getitem__, sorted(jobs, reverse=True))

    def nested_on(self, top_rank: int) -> Iterator[NestedInstance]:
        """Yield the instances that hold some of a node, each after the one that it is in."""
        jobs = [job for job, _ in self.top.scheduler.resources.holders(top_rank)]
        for job in jobs if self.nested else ():
            if instance := self.nested.get(job):
                yield instance
                jobs += instance.holders(top_rank)

    def top_allocation(self, job: Job) -> Allocation:
        """Return a running job's allocation in the ranks and ids of the whole cluster."""
        assert job.allocation is not None, f"job {job.id} has no allocation"
        if not job.attributes.parent:
            return job.allocation
        job.record = job.record or to_record(job.allocation, self.cluster_of(job))
        return self.nested[job.attributes.parent].top_allocation(job.record)

    def start_of(self, job: Job, snapshot: JobSnapshot | None = None) -> Start:
        """Return all that the launch of a running job needs."""
        stops, owners = [(job.jobspec_id, self.stopped_at(job))], []
        if job.attributes.nested:
            owners.append(self.nested[job.id].as_owner())
        for owner in self.owners_above(job) if job.attributes.parent else ():
            stops.append((owner.jobspec_id, min(owner.expiration or inf, self.stopped_at(owner))))
            owners.append(self.nested[owner.id].as_owner())
        snapshot, allocation = snapshot or job.snapshot(), self.top_allocation(job)
        return Start(snapshot, allocation, self.cluster, tuple(owners[::-1]), tuple(stops))

    def is_yielding(self, job: Job) -> bool:
        return self.instance_of(job).scheduler.view.is_yielding(job.id)

    def memo_of(self, job: Job) -> Memo:
        if job.state is JobState.INACTIVE:
            return NO_MEMO
        view = self.instance_of(job).scheduler.view
        if job.allocation is None:
            return Memo(demands=view.demands_of(job.id))
        is_closed = job.attributes.nested and self.nested[job.id].is_closed
        end, is_yielding = view.end_of(job.id), view.is_yielding(job.id)
        succession = self.successions.of.get(job.id)
        successors = succession.handovers() if succession else ()
        return Memo(end, job.exit_due, job.culprit, is_yielding, is_closed, None, successors)

    def recall(self, job: Job, memo: Memo) -> None:
        """Put back what `memo_of` gave, after a restart."""
        job.exit_due, job.culprit = memo.exit_due, memo.culprit
        if not (memo.is_yielding and job.state is JobState.RUN):  # Else it is to be chosen again.
            self.scheduler_of(job).recall(job, memo)
        if memo.exit_due is not None:
            self.exit_alarms.set(job, memo.exit_due)
        if memo.is_closed:
            self.nested[job.id].is_closed = True

    def end_of(self, owner: int) -> float:
        """Return when the time of that job's instance is up, or of the top one for 0."""
        return (self.active[owner].expiration or inf) if owner else self._ends_at

    def stops_at(self, grace: float = 0) -> float:
        """Return when a job with this grace must stop, to be gone before the daemon's time ends."""
        lead = min(_USUAL_LEAD, self._length / 5) + max(grace - USUAL_GRACE, 0)
        return self._ends_at - min(lead, self._length / 2)

    def stopped_at(self, job: Job) -> float:
        """Return when a running job is stopped because an instance around it runs out of time."""
        if self._ends_at == inf:
            return job.deadline
        grace = max(each.attributes.grace or 0 for each in (job, *self.owners_above(job)))
        return min(job.deadline, self.stops_at(grace))

    def longest_grace(self, job: Job) -> float:
        """Return the longest grace that a running job, or any that runs inside it, asks for."""
        jobs = [job]
        for each in jobs:
            if instance := self.nested.get(each.id):
                jobs += instance.running()
        return max(each.attributes.grace or 0 for each in jobs)

    def halt_for(self, job: Job) -> Halt:
        """Return how to stop a job's parts. A script may have work left after its own jobs'."""
        is_timeout = job.reason is not None and job.reason["code"] == "timeout"
        number = signal.SIGALRM if is_timeout else signal.SIGTERM
        return Halt(int(number), self.longest_grace(job) if job.attributes.nested else 0)

    def add(self, jobs: Sequence[Job]) -> None:
        """Add jobs of one instance, oldest first. None is in any queue yet."""
        ids = [job.id for job in jobs]
        self.active.update(zip(ids, jobs, strict=True))
        self.arriving.update(ids)
        if parent := jobs[0].attributes.parent:
            self.nested[parent].jobs.update(zip(ids, jobs, strict=True))
        for attributes, alike in groupby(jobs, attrgetter("attributes")):
            self.dependencies.namesakes.add(some := list(alike))
            for job in some if attributes.together else ():
                self.scheduler_of(job).join_group(job)

    def restore(self, jobs: Sequence[Job], now: float) -> None:
        """Add stored jobs as `add` takes them, and book what those that run hold."""
        self.add(jobs)
        self.arriving.clear()
        for job in jobs:
            if job.record is not None:
                job.allocation = from_record(job.record, self.cluster_of(job))
                self.scheduler_of(job).occupy(job)
                self.note_allocation(job, now)

    def withdraw(self, job: Job) -> None:
        """Take a job that has no allocation out of whatever it waits in."""
        if job.id in self.arriving:
            self.arriving.remove(job.id)
        elif job.state is JobState.SCHED:
            self.scheduler_of(job).withdraw(job)
        else:
            self.dependencies.drop(job)

    def note_allocation(self, job: Job, now: float) -> None:
        """Open the instance of a job that has its resources, and make room for its grace."""
        if job.attributes.nested:
            granted, outer = self.top_allocation(job), self.instance_of(job)
            self.nested[job.id] = NestedInstance(job, granted, self.top.scheduler, outer)
        if grace := job.attributes.grace:
            # One that starts too late for its grace runs for as long as any other.
            if now < self.stops_at(grace) < self.stops_at():
                self.grace_alarms.set(job, self.stops_at(grace))
            self.make_owners_stay(job, grace)

    def make_owners_stay(self, job: Job, grace: float) -> None:
        """Expect the owners around a running job to keep their resources until it is gone."""
        for owner in self.owners_above(job):
            self.scheduler_of(owner).note_stay(owner, (job.expiration or 0) + grace)

    def end_with(self, job: Job, duration: float) -> float:
        """Return when a running job would be gone, if that were its time limit."""
        return (job.t_run or 0) + (duration or inf) + self.longest_grace(job)

    def release(self, job: Job, at: float) -> None:
        self.scheduler_of(job).release(job, at)
        if job.attributes.nested:
            del self.nested[job.id]

    def remove(self, job: Job) -> None:
        del self.active[job.id]
        if job.attributes.together:
            self.scheduler_of(job).leave_group(job)
        if job.attributes.parent:
            del self.nested[job.attributes.parent].jobs[job.id]

    def shrink(self) -> None:
        """Free the room that Python's tables keep after most of their jobs have gone."""
        if len(self.active) <= _SHRUNK_AT_ONCE:
            active = self.active.copy()  # Others hold this very dict.
            self.active.clear()
            self.active.update(active)
            self.arriving = set(self.arriving)
            self.dependencies.namesakes.shrink()

    def retract(self, jobs: Sequence[Job]) -> None:
        """Remove the newest jobs, as if they had never been submitted."""
        for job in jobs:
            if (instance := self.instance(job.attributes.parent)) and instance.failures:
                instance.failures.pop(job.id, None)
        jobs = [job for job in jobs if job.id in self.active]
        for job in jobs:
            if job.allocation is None:
                self.withdraw(job)
            else:
                self.release(job, job.t_submit)
                job.attempt = 0  # Else its alarm would stop a job that was never stored.
        for job in reversed(jobs):
            self.remove(job)
            self.dependencies.job_ends(job)  # Only jobs as new as this one can depend on it.

    def shift(self, by: float) -> None:
        """Move every time by a step of the clock."""
        self._ends_at += by
        for alarms in self.exit_alarms, self.grace_alarms, self.hold_alarms:
            alarms.shift(by)
        for job in self.active.values():
            job.shift(by)
        for instance in self.top, *self.nested.values():
            instance.scheduler.shift(by)
        self.dirty |= dict.fromkeys(self.nested)
