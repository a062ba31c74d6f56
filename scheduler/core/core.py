"""The core: events in, commands out.

It reads no clock and does no I/O, so the daemon, the simulator and the tests drive the same code.
"""

from collections.abc import Sequence
from math import inf

from skerry.jobspec import jobid
from skerry.scheduler.core import arrivals, lifecycle, node_events
from skerry.scheduler.core.endings import Endings
from skerry.scheduler.core.instance import Instance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.lifecycle import Cause
from skerry.scheduler.core.progress import Progress
from skerry.scheduler.model.commands import Command, Record, RecordChange, Start
from skerry.scheduler.model.events import (
    ClockStepped,
    ClockTicked,
    ClusterEvent,
    Event,
    FailuresReaped,
    GpuUsageMeasured,
    HardwareChanged,
    InstanceEnding,
    JobCanceled,
    JobChanged,
    JobsSubmitted,
    NodeLost,
    PartAtBarrier,
    PartEnded,
    PartFailed,
    PartNoted,
    PartStarted,
    ScriptEnded,
)
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.model.reason import Reason, code_of_exception
from skerry.scheduler.node.shepherd.protocol import WAIT_TIMEOUT
from skerry.scheduler.queue.backfill import BackfillScheduler

_NESTS_A_TICK = 64  # so that a tick stays short however many have work


class Core:
    """`ends_at` is when the top instance's time is up, and `length` how long it had in all.

    If its queue `carries_over`, the jobs that run then are queued again, and none starts that
    would need longer. If it `is_private`, a script answers for its jobs, as in a nested one.
    """

    def __init__(
        self,
        scheduler: BackfillScheduler,
        *,
        ends_at: float | None = None,
        length: float = inf,
        carries_over: bool = False,
        is_private: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.carries_over = carries_over
        self.table = JobTable(scheduler, ends_at or inf, length)
        self.node_changes = 0  # counts changes to the cluster and to what is in service
        self.active = self.table.active
        self._endings = Endings(self.table)
        self._progress = Progress(self.table, self._endings)
        if is_private:
            self.table.top.failures = {}
        if carries_over:
            scheduler.rationing.last_end = ends_at or inf

    def handle(self, event: Event) -> list[Command]:
        commands: list[Command] = []
        match event:
            case PartStarted():
                commands = self._progress.part_started(event)
            case PartEnded():
                commands = self._progress.part_ended(event)
            case ClockTicked():
                return self._on_tick(event.at)
            case JobsSubmitted():
                commands = arrivals.admit(event, self.table, self._endings)
            case PartFailed() | JobCanceled() | ScriptEnded() | FailuresReaped():
                self._on_ending(event)
            case JobChanged():
                commands = self._on_changed(event)
            case PartNoted() | PartAtBarrier() | GpuUsageMeasured():
                commands = self._progress.note(event)
            case NodeLost():
                commands = self._progress.node_lost(event)
            case InstanceEnding():
                self._on_instance_ending(event)
            case ClockStepped():
                self.table.shift(event.by)
                self._progress.shift(event.by)
            case _:
                commands = self._on_cluster_event(event)
        return commands + self._endings.finish()

    def restore(self, stored: JobsSubmitted, now: float) -> list[Command]:
        """Take back stored jobs, oldest first. Those that run keep what their records name."""
        arrivals.restore(stored, self.table, self._endings, now)
        for job in stored.jobs:
            if job.state is JobState.RUN and job.status is not None:
                self._progress.await_the_rest(job, now)
            if job.allocation is not None and job.attributes.grace:
                self.table.make_room_for_grace(job, now)
        return self._endings.finish()

    def retract(self, jobs: Sequence[Job]) -> None:
        """Forget new jobs that could not be stored. None of their commands was performed."""
        arrivals.retract(jobs, self.table)
        for nest in list(self.table.nested.values()):
            self._endings.end_wait_if_idle(nest, jobs[0].t_submit)

    def interrupt_all(self, at: float, note: str) -> list[Command]:
        """For jobs that were running when an earlier allocation was taken away."""
        return self._progress.interrupt_all(at, note)

    def next_tick(self) -> float | None:
        """When the core wants a tick even if nothing happens; 0 means at once."""
        table = self.table
        soonest = _next_work(table.top)
        for owner in list(table.dirty):
            due = _next_work(table.nested[owner]) if owner in table.nested else inf
            soonest = min(soonest, due)
            if due == inf:
                del table.dirty[owner]
        soonest = min(soonest, self._progress.next_exit_deadline(), table.wind_down.next_due)
        if (alarm := table.dependencies.next_alarm) is not None:
            soonest = min(soonest, alarm)
        return None if soonest == inf else soonest

    def _on_tick(self, now: float) -> list[Command]:
        table = self.table
        self._progress.abort_overdue(now)
        for job in table.wind_down.due(now):
            table.top.is_closed = True
            note = "the allocation has only time left for its grace"
            self._end_with_allocation([job, *table.owners_above(job)][-1], now, note)
        if table.dependencies.next_alarm is not None:
            self._endings.decide(table.dependencies.due(now), now)
        commands = self._endings.finish() + self._plan(0, now)
        for owner in list(table.dirty)[:_NESTS_A_TICK]:
            table.dirty[owner] = table.dirty.pop(owner)  # to the back
            commands += self._plan(owner, now)
        return commands

    def _plan(self, owner: int, now: float) -> list[Command]:
        table, instance = self.table, self.table.instance(owner)
        if instance is None or instance.is_closed:
            return []
        deadline = table.end_of(owner)
        commands: list[Command] = []
        for job, allocation in instance.scheduler.plan(now):
            job.allocation, job.deadline = allocation, deadline
            ranks = {grant.rank for grant in table.top_allocation(job).grants}
            commands += (Record(job, lifecycle.allocate(job, ranks, now)), Start(job))
            if job.attributes.nested:
                table.open_nested(job)
            if job.attributes.grace:
                table.make_room_for_grace(job, now)
        if instance.scheduler.rationing.preemptible:
            for job, urgent in instance.preemption.choose(now):
                name = jobid.encode(urgent.id)
                instance.scheduler.note_yield(job, now + table.longest_grace(job))
                note = f"it yielded to the more urgent {name}"
                cause = Cause({"code": "preempted", "message": note, "job": name})
                self._endings.abort(job, now, cause)
            commands += self._endings.finish()
        return commands

    def _on_ending(self, event: PartFailed | JobCanceled | ScriptEnded | FailuresReaped) -> None:
        if isinstance(event, PartFailed):
            self._on_failed(event)
        elif isinstance(event, JobCanceled):
            self._on_canceled(event)
        elif isinstance(event, FailuresReaped):
            self._endings.reap(event)
        elif job := self._progress.job_of(event.part):
            self._endings.script_ended(job, event.at, event.status)

    def _on_canceled(self, event: JobCanceled) -> None:
        if job := self.active.get(event.job):
            # At the time limit, a `skerry run` that is told to stop cancels its job.
            parent = job.attributes.parent
            is_meant = event.within == parent and event.at < self.table.end_of(parent)
            reason: Reason = {"code": "cancel", "message": f"canceled by {event.user}"}
            cause = Cause(reason | {"by_script": True} if is_meant else reason, event.uid)
            self._endings.cancel(job, event.at, cause)

    def _on_changed(self, event: JobChanged) -> list[Command]:
        job = self.active.get(event.job)
        if job is None or job.allocation is not None:
            return []
        scheduler, is_in_line = self.table.scheduler_of(job), job.state is JobState.SCHED
        if is_in_line:
            scheduler.dequeue(job)
        entries = lifecycle.change(job, event)
        if is_in_line:
            scheduler.enqueue(job)
        return [RecordChange(job), Record(job, entries)] if entries else []

    def _on_failed(self, event: PartFailed) -> None:
        job = self._progress.job_of(event.part)
        if job is None:
            return
        if job.culprit is None:
            job.culprit = event.part.rank
        if event.bad_cpus:
            self.node_changes += 1
            self.scheduler.resources.withdraw_cpus(event.part.rank, event.bad_cpus)
            self.scheduler.replan()
            self._tell_nests(event.part.rank)
        if event.type == "node-unfit":
            node = self.scheduler.resources.cluster.nodes[event.part.rank]
            is_up = not event.bad_cpus and event.part.rank not in self.scheduler.resources.down
            self._endings.send_back(job, event.at, node.name, event.note, is_up=is_up)
        elif event.type == WAIT_TIMEOUT:
            self._endings.wait_timed_out(job, event.at)
        else:
            reason: Reason = {"code": code_of_exception(event.type), "message": event.note}
            self._endings.abort(job, event.at, Cause(reason))

    def _on_instance_ending(self, event: InstanceEnding) -> None:
        self.table.top.is_closed = True
        for job in [job for job in self.active.values() if not job.attributes.parent]:
            self._end_with_allocation(job, event.at, event.note)

    def _end_with_allocation(self, job: Job, at: float, note: str) -> None:
        if not self.carries_over:
            self._endings.cancel(job, at, Cause({"code": "cancel", "message": note}))
        elif job.allocation is not None:
            self._endings.abort(job, at, Cause({"code": "interrupted", "message": note}))

    def _on_cluster_event(self, event: ClusterEvent) -> list[Command]:
        self.node_changes += 1
        commands = node_events.handle(event, self.scheduler, self.active)
        if isinstance(event, HardwareChanged):
            for nest in self.table.nested.values():
                nest.regrant(self.table.top_allocation(nest.owner))
                self.table.dirty[nest.owner.id] = None
        else:
            self._tell_nests(event.rank)
        return commands

    def _tell_nests(self, rank: int) -> None:
        for nest in self.table.nested.values():
            if nest.holds(rank):
                nest.follow(rank)
                self.table.dirty[nest.owner.id] = None


def _next_work(instance: Instance) -> float:
    if instance.is_closed:
        return inf
    if instance.scheduler.has_work:
        return 0.0
    return min(instance.preemption.next_look, instance.scheduler.backoff.next_alarm)
