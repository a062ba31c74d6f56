"""The core: events in, commands out.

It reads no clock and does no I/O, so the daemon, the simulator and the tests drive the same code.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from math import inf
from typing import NamedTuple, assert_never

from msgspec.structs import replace

from skerry.jobspec import jobid
from skerry.scheduler.core import intake
from skerry.scheduler.core.agenda import Steps, Ticket
from skerry.scheduler.core.arrivals import Arrivals
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.outbox import Outbox
from skerry.scheduler.core.run_ahead import RunAhead
from skerry.scheduler.core.transitions import COST_OF_PART, Transitions
from skerry.scheduler.match.resources import name_of
from skerry.scheduler.model import events
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.commands import (
    Forget,
    RecordDrain,
    RecordFailure,
    RecordPorts,
    RecordUndrain,
)
from skerry.scheduler.model.events import PartKey, open_parts
from skerry.scheduler.model.job import Failure, Job, JobState, Memo, Outcome
from skerry.scheduler.model.reason import Reason, code_of_exception
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.queue.rebooking import Rebooking

_INSTANCES_A_TICK = 64  # so that a tick stays short however many have work
_OPENED_A_PASS = 16  # nested instances, of which each takes about a millisecond
_COST_OF_FULL_PASS, _COST_OF_FACT = 2000, 2  # in the agenda's units


class StoredState(NamedTuple):
    """What a new core needs of the store, besides drains."""

    jobs: Sequence[Job]  # the active ones, oldest first
    outcomes: Mapping[int, Outcome]  # of the ended jobs that they depend on
    memos: Mapping[int, Memo]
    failures: Iterable[tuple[int, Failure]]  # each with the owner of its instance
    recent_use: Mapping[str, tuple[float, float]]


class Core:
    """Applies events to jobs and nodes, and leaves the commands that follow in its `outbox`.

    `ends_at` is when the top instance's time is up, and `length` how long it had in all.
    If its queue `carries_over`, the jobs that run then are queued again, and none starts that
    would need longer. If it `is_private`, a script answers for its jobs, as in a nested one.
    Unless it `runs_tasks`, no node hears of a job, which holds its resources for its duration.
    """

    def __init__(
        self,
        scheduler: BackfillScheduler,
        *,
        ends_at: float | None = None,
        length: float = inf,
        carries_over: bool = False,
        is_private: bool = False,
        runs_tasks: bool = True,
    ) -> None:
        self.scheduler = scheduler
        self.carries_over, scheduler.runs_tasks = carries_over, runs_tasks
        self.table = JobTable(scheduler, ends_at or inf, length)
        self.active = self.table.active
        self.outbox = Outbox(self.table)
        self.node_changes = 0  # counts changes to the cluster and to what is in service
        self._transitions = Transitions(self.table, self.outbox)
        self._arrivals = Arrivals(self.table, self._transitions)
        self._agenda, self._closings = self._transitions.agenda, self._transitions.closings
        self._rebooking: Rebooking | None = None
        self.run_ahead = RunAhead(self.table, self.outbox, self._transitions, self._hear)
        if is_private:
            self.table.top.failures = {}
        if carries_over:
            scheduler.set_deadline(ends_at or inf)

    @property
    def is_behind(self) -> bool:
        """Whether some of what earlier events bring about is still to be done."""
        return bool(self._agenda)

    @property
    def is_spent(self) -> bool:
        """Whether it has done a turn's work since the last tick, so that what can wait should."""
        return self._agenda.left <= 0

    def handle(self, event: events.Event) -> Ticket | None:
        """Apply the event. Return a ticket if some of what follows is left to later ticks."""
        self._apply(event)
        ticket = self._agenda.work_on_new()
        if isinstance(event, events.ClockTicked):
            self.run_ahead.review(event.at)
            self.run_ahead.hand_over(event.at)
            self._agenda.renew()
        return ticket

    def catch_up(self) -> None:
        """Go on with what is left of earlier events, in a turn that has no tick."""
        self._agenda.work_on_new()  # A failed commit may have left a step unfinished.
        self._agenda.work_on_old()
        self._agenda.renew()

    def prepare_for(self, cluster: Cluster) -> Steps:
        """Return steps that do most of a `HardwareChanged` ahead, and change nothing."""
        self._rebooking = Rebooking(self.scheduler.view, cluster, self.active)
        return self._rebooking.steps()

    def _apply(self, event: events.Event) -> None:
        if isinstance(event, events.ClockTicked):
            self._on_tick(event)
        elif isinstance(event, events.PartEvent):
            self._on_part_event(event)
        elif isinstance(event, events.JobEvent):
            self._on_job_event(event)
        elif isinstance(event, events.ClusterEvent):
            self._on_cluster_event(event)
        elif isinstance(event, events.NodeLost):
            self._on_node_lost(event)
        elif isinstance(event, events.InstanceEnding):
            self.table.top.is_closed = True
            end = partial(self._end_with_allocation, at=event.at, note=event.note)
            self._closings.end_all(0, () if self.carries_over else list(self.active), end)
        elif isinstance(event, events.ClockStepped):
            self._agenda.work_on_all()  # The agenda holds times that cannot be moved.
            self.table.shift(event.by)
            self.run_ahead.shift(event.by)
        else:
            assert_never(event)

    def restore(self, stored: StoredState, now: float) -> None:
        """Take back what an earlier daemon left. Running jobs keep what their records name."""
        jobs = events.JobsSubmitted(stored.jobs, stored.outcomes)
        self._arrivals.restore(jobs, stored.memos, now)
        self.run_ahead.restore(stored.memos, now)
        self.scheduler.resume_use(stored.recent_use)
        for owner, failure in stored.failures:
            if instance := self.table.nested.get(owner):
                instance.failures[failure.job] = failure
        self._agenda.work_on_all()
        if self.carries_over:
            self._interrupt_all(now)
        self.outbox.drop_actions()  # No node is attached yet, and adoption stops what must stop.

    def retract(self, jobs: Sequence[Job]) -> None:
        """Forget new jobs that could not be stored, and the commands about them."""
        self.table.retract(jobs)
        self.outbox.drop({job.id for job in jobs})
        for instance in list(self.table.nested.values()):
            self._closings.end_wait_if_idle(instance, jobs[0].t_submit)
        self._agenda.work_on_new()

    def _interrupt_all(self, at: float) -> None:
        """Queue again the jobs that were running when an earlier allocation was taken away."""
        note = "its allocation was taken away"
        running = [job for job in self.active.values() if job.allocation is not None]
        for job in running:
            if not job.attributes.parent:
                self._transitions.abort(job, at, Reason(code="interrupted", message=note))
        self._agenda.work_on_all()
        for part in [part for job in running for part in open_parts(job)]:
            self._on_part_event(events.PartEnded(part, at, None))
            self._agenda.work_on_all()

    def next_tick(self) -> float | None:
        """Return when the core wants a tick even if nothing happens; 0 means at once."""
        if self._agenda:
            return 0.0
        table = self.table
        holds_up = self.run_ahead.holds_up
        soonest = min(self.run_ahead.next_due, inf if holds_up(0) else table.top.next_work())
        for owner in list(table.dirty):
            if not soonest:
                return 0.0
            due = table.nested[owner].next_work() if owner in table.nested else inf
            soonest = soonest if holds_up(owner) else min(soonest, due)
            if due == inf:
                del table.dirty[owner]
        soonest = min(soonest, table.exit_alarms.next_due(), table.grace_alarms.next_due())
        soonest = min(soonest, table.hold_alarms.next_due(), table.dependencies.next_alarm)
        return None if soonest == inf else soonest

    def _on_tick(self, tick: events.ClockTicked) -> None:
        table, agenda, now = self.table, self._agenda, tick.at
        agenda.top_up()
        for _ in self._ring_alarms(tick):
            agenda.work_on_new()
            if self.is_spent:
                break
        agenda.work_on_old()
        if table.dependencies.next_alarm <= now:
            return  # The jobs whose time has come may go first.
        self.run_ahead.review(now)
        self._schedule(0, now)
        agenda.top_up()
        for owner in list(islice(table.dirty, _INSTANCES_A_TICK)):
            table.dirty[owner] = table.dirty.pop(owner)  # to the back
            self._schedule(owner, now)
            if self.is_spent:
                break

    def _ring_alarms(self, tick: events.ClockTicked) -> Steps:
        table, transitions, now = self.table, self._transitions, tick.at
        for _, job in table.grace_alarms.due(now):
            table.top.is_closed = True
            note = "the allocation has only time left for its grace"
            if outermost := self._arrivals.current([job, *table.owners_above(job)][-1].id):
                self._end_with_allocation(outermost, now, note)
            yield
        # The end of the tasks that an exit timeout is about may be among what is unheard.
        for due, job in () if tick.has_unheard else table.exit_alarms.due(now):
            self._arrivals.current(job.id)
            if job.state is JobState.RUN:
                transitions.expire_exit_timeout(job, due, now)
            yield
        for due, job in table.hold_alarms.due(now):
            self._arrivals.current(job.id)
            if job.state is JobState.RUN:
                transitions.expire_hold(job, due, now)
            yield
        for verdict in table.dependencies.due(now):
            transitions.decide([verdict], now)
            yield

    def _schedule(self, owner: int, now: float) -> None:
        """Make one bounded pass in that job's instance, and then look for jobs to preempt."""
        if owner:
            self._arrivals.current(owner)  # An instance around it may be ending.
        table, instance = self.table, self.table.instance(owner)
        if instance is None or instance.is_closed or self.run_ahead.holds_up(owner):
            return
        deadline, instances = table.end_of(owner), len(table.nested)
        to_come = intake.to_come(instance.intakes)
        for job, allocation in instance.scheduler.schedule(now, to_come=to_come):
            self._transitions.allocate(job, allocation, deadline, now)
            if not self.run_ahead.note_start(job, now):
                return
            if len(table.nested) - instances >= _OPENED_A_PASS and not job.attributes.together:
                self._agenda.left -= _COST_OF_FULL_PASS
                return
        if not to_come and (yielding := instance.scheduler.preempt(now, table.longest_grace)):
            self._agenda.add(self._preempt(yielding, now))
            self._agenda.top_up()
            self._agenda.work_on_new()
        if owner and instance.scheduler.has_work:
            self._agenda.left -= _COST_OF_FULL_PASS

    def _preempt(self, yielding: Iterable[tuple[Job, Job]], now: float) -> Steps:
        for job, urgent in yielding:
            if waiting := self.active.get(urgent.id):
                self.outbox.record(waiting)  # for its demands
            # Its attempt may have ended since it was chosen.
            if self._arrivals.current(job.id) and self.table.is_yielding(job):
                name = jobid.encode(urgent.id)
                note = f"it yielded to the more urgent {name}"
                self._transitions.abort(job, now, Reason(code="preempted", message=note, job=name))
            yield

    def _end_with_allocation(self, job: Job, at: float, note: str) -> None:
        if not self.carries_over:
            self._transitions.cancel(job, at, Reason(code="cancel", message=note))
        elif job.allocation is not None:
            self._transitions.abort(job, at, Reason(code="interrupted", message=note))

    def _on_job_event(self, event: events.JobEvent) -> None:
        match event:
            case events.JobsSubmitted():
                self._arrivals.admit(event)
            case events.JobCanceled():
                self._on_canceled(event)
            case events.JobChanged():
                if (job := self._arrivals.current(event.job)) and job.allocation is None:
                    self._transitions.change(job, event)
            case events.LimitChanged():
                job = self._arrivals.current(event.job)
                if job and job.state is JobState.RUN and job.duration != event.duration:
                    self._transitions.change_limit(job, event)
            case events.JobSignaled():
                if (job := self._arrivals.current(event.job)) and job.allocation is not None:
                    self._transitions.note_signal(job, event)
            case events.ForEach():
                self._agenda.add(self._for_each(event))
            case events.FailuresReaped():
                self._agenda.add(self._reap(event))
            case events.GpuUsageMeasured():
                self._on_gpu_usage(event)
            case _:
                assert_never(event)

    def _for_each(self, event: events.ForEach) -> Steps:
        for job in event.jobs:
            self._on_job_event(replace(event.event, job=job))
            self._agenda.finish_step()
            if len(event.jobs) > events.MOST_AT_ONCE:
                yield

    def _on_canceled(self, event: events.JobCanceled) -> None:
        if job := self._arrivals.current(event.job):
            words = f": {event.message}" if event.message else ""
            reason = Reason(code="cancel", message=f"canceled by {event.user}{words}")
            # At the time limit, a `skerry run` that is told to stop cancels its job.
            if event.within == job.attributes.parent and event.at < self.table.end_of(event.within):
                reason["by_script"] = True
            self._transitions.cancel(job, event.at, reason, event.uid)

    def _reap(self, event: events.FailuresReaped) -> Steps:
        instance = self.table.instance(event.instance)
        failures = (instance and instance.failures) or {}
        for old in filter(None, map(failures.get, event.jobs)):
            if self.table.instance(event.instance) is not instance:
                return  # Its failures have been forgotten, and must not be stored again.
            is_acknowledged = old.is_acknowledged or event.acknowledges
            new = failures[old.job] = old._replace(is_reaped=True, is_acknowledged=is_acknowledged)
            if event.instance and new != old:
                self.outbox.add(RecordFailure(event.instance, new))
                self._agenda.left -= _COST_OF_FACT
            yield

    def _on_gpu_usage(self, event: events.GpuUsageMeasured) -> None:
        measured = {"gpu_utilisation": event.utilisation, "peak_gpu_memory": event.peak_memory}
        known = {name: value for name, value in measured.items() if value is not None}
        if (job := self.active.get(event.job)) and not known.items() <= (job.usage or {}).items():
            job.usage = (job.usage or {}) | known
            self.outbox.record(job)

    def _on_part_event(self, event: events.PartEvent) -> None:
        self._arrivals.current(event.part.job)
        self._agenda.left -= COST_OF_PART
        if not self.run_ahead.takes(event):
            self._hear(event)

    def _hear(self, event: events.PartEvent) -> None:
        part, job = event.part, self.active.get(event.part.job)
        # Reports are repeated after a reconnection. Freeing twice would give away another's cores.
        if job and job.attempt == part.attempt and part.rank in (job.open_ranks or ()):
            self._on_report(job, event)
        if isinstance(event, events.PartEnded):
            self.outbox.add(Forget(part))

    def _on_report(self, job: Job, event: events.PartEvent) -> None:
        match event:
            case events.PartEnded():
                self.run_ahead.note_end(job, event.at)
                self._transitions.end_part(job, event)
            case events.PartStarted():
                if not job.started:
                    self._transitions.start(job, event.at)
                if event.ports:
                    node = self.table.cluster.nodes[event.part.rank].name
                    self.outbox.add(RecordPorts(job.id, node, event.ports))
            case events.PartFailed():
                self._on_failed(job, event)
            case events.ScriptEnded():
                if instance := self.table.nested.get(job.id):  # An agent may say so of any job.
                    self._closings.end_script(instance, event.at, event.status)
            case events.PartNoted():
                self._on_noted(job, event)
            case events.PartExited():
                self._transitions.exited.add(event.part)
            case events.PartAtBarrier():
                self._on_barrier(job)
            case events.PartBegan() | events.PartReturned():
                pass  # It is no successor any more.
            case _:
                assert_never(event)

    def _on_barrier(self, job: Job) -> None:
        job.uses_mpi = True  # It is not stored, since a part repeats its latest barrier.
        if job.status == 0:
            self._transitions.start_exit_timeout(job, job.t_logged)

    def _on_noted(self, job: Job, event: events.PartNoted) -> None:
        if event.is_loss and job.reason is None:
            # The job runs on, as its real work may lie elsewhere. It fails when it would complete.
            job.reason = Reason(code="output_lost", message=event.note)
        elif event.note in job.notes:
            return
        self._add_note(job, event.note)

    def _on_failed(self, job: Job, event: events.PartFailed) -> None:
        rank, resources = event.part.rank, self.scheduler.resources
        if job.culprit is None:
            job.culprit = rank
            self.outbox.record(job)
        if event.bad_cpus:
            resources.withdraw_cpus(rank, event.bad_cpus)
            self._follow_node(rank)
        reason = Reason(code=code_of_exception(event.type), message=event.note)
        if event.type == "node-unfit":
            reason["node"] = resources.cluster.nodes[rank].name
            if not event.bad_cpus and rank not in resources.down:
                reason["node_is_up"] = True
            self._transitions.send_back(job, event.at, reason)
        elif event.type != "wait-timeout" or not job.attributes.nested:
            self._transitions.abort(job, event.at, reason)
        # A script may have ended in good time, with nothing left, while the daemon was away.
        elif (instance := self.table.nested[job.id]).awaits_jobs and not instance.is_closed:
            self._closings.judge(instance, event.at)

    def _on_node_lost(self, event: events.NodeLost) -> None:
        rank, at, name = event.rank, event.at, self.table.cluster.nodes[event.rank].name
        reason = Reason(code="node_lost", message=event.note, node=name)

        def jobs() -> Iterator[Job]:
            yield from self.run_ahead.give_up(rank, at)
            yield from list(self.table.running_on(rank))  # One may end with another.

        for job in jobs():
            self._arrivals.current(job.id)
            if rank in (job.open_ranks or ()):
                self._transitions.lose(job, rank, at, reason)
                self._agenda.finish_step()
                self._on_part_event(events.PartEnded(PartKey(job.id, job.attempt, rank), at, None))
                self._agenda.finish_step()
            elif job.attributes.nested and job.state is JobState.RUN:
                self._add_note(job, event.note)  # It outlives the loss of any but its script's.

    def _on_cluster_event(self, event: events.ClusterEvent) -> None:
        """Change what is in service. Running jobs are never disturbed."""
        resources, nodes = self.scheduler.resources, self.table.cluster.nodes
        match event:
            case events.NodeDrained(rank, why):
                resources.drain(rank, why)
                self.outbox.add(RecordDrain(nodes[rank].name, "", why))
            case events.NodeUndrained(rank):
                resources.undrain(rank)
                self.outbox.add(RecordUndrain(nodes[rank].name))
            case events.NodeWentDown(rank, why, at):
                resources.set_down(rank, why, at)
            case events.NodeCameUp(rank):
                resources.set_down(rank, None)
            case events.Ceded(rank, cpus, memory, why):
                resources.cede(rank, cpus, memory, why)
            case events.GpuDrained(rank, gpu, why):
                resources.set_gpu_outage(rank, gpu, "drained", why)
                self.outbox.add(RecordDrain(nodes[rank].name, gpu, why))
                self._warn_gpu_users(event)
            case events.GpuUseChanged(rank, gpu, why_busy):
                resources.set_gpu_outage(rank, gpu, "busy", why_busy)
            case events.HardwareChanged():
                self._on_hardware_changed(event)
                return
            case _:
                assert_never(event)
        self._follow_node(rank)

    def _on_hardware_changed(self, event: events.HardwareChanged) -> None:
        self.node_changes += 1
        self.run_ahead.recall_from(None)
        rebooking, self._rebooking = self._rebooking, None
        clusters = rebooking and (rebooking.before, rebooking.resources.cluster)
        if rebooking is None or clusters != (self.table.cluster, event.cluster):
            rebooking = Rebooking(self.scheduler.view, event.cluster, self.active)
        moved = self.scheduler.change_cluster(rebooking)
        for owner, instance in self.table.nested.items():
            if owner in moved or instance.owner.attributes.parent in moved:
                moved.add(owner)
                instance.regrant(self.table.top_allocation(instance.owner))
                self.table.dirty[owner] = None

    def _follow_node(self, rank: int) -> None:
        """Tell every instance that holds some of a node that its service has changed."""
        self.node_changes += 1
        self.run_ahead.recall_from(rank)
        for instance in self.table.nested_on(rank):
            instance.follow(rank)
            self.table.dirty[instance.owner.id] = None

    def _warn_gpu_users(self, event: events.GpuDrained) -> None:
        inventory = self.table.cluster.nodes[event.rank].inventory
        gpus = sum(1 << gpu.id for gpu in inventory.gpus if name_of(gpu) == event.gpu)
        slices = sum(1 << n for n, (gpu, _) in enumerate(inventory.slices) if gpus >> gpu.id & 1)
        note = f"its GPU {event.gpu} was drained while it ran: {event.why}"
        for job, allocation in self.scheduler.resources.holders(event.rank):
            grant = allocation.grant_on(event.rank)
            if (grant.gpus | grant.shared_gpus) & gpus or grant.slices & slices:
                self._add_note(self.active[job], note)

    def _add_note(self, job: Job, note: str) -> None:
        job.add_notes(note)
        self.outbox.record(job)
