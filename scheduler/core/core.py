"""The core: events in, commands out.

It reads no clock and does no I/O, so the daemon, the simulator and the tests drive the same code.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple, assert_never

from skerry.jobspec import jobid
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.outbox import Outbox
from skerry.scheduler.core.transitions import Transitions
from skerry.scheduler.match.resources import name_of
from skerry.scheduler.model import events
from skerry.scheduler.model.commands import Forget, RecordDrain, RecordFailure, RecordUndrain
from skerry.scheduler.model.events import PartKey, open_parts
from skerry.scheduler.model.job import Failure, Job, JobState, Memo, Outcome
from skerry.scheduler.model.reason import Reason, code_of_exception
from skerry.scheduler.queue.backfill import BackfillScheduler

_INSTANCES_A_TICK = 64  # so that a tick stays short however many have work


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
        self.active = self.table.active
        self.outbox = Outbox(self.table)
        self.node_changes = 0  # counts changes to the cluster and to what is in service
        self._transitions = Transitions(self.table, self.outbox)
        if is_private:
            self.table.top.failures = {}
        if carries_over:
            scheduler.set_deadline(ends_at or inf)

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.ClockTicked):
            self._on_tick(event.at)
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
            for job in [job for job in self.active.values() if not job.attributes.parent]:
                self._end_with_allocation(job, event.at, event.note)
        elif isinstance(event, events.ClockStepped):
            self.table.shift(event.by)
        else:
            assert_never(event)
        self._transitions.propagate()

    def restore(self, stored: StoredState, now: float) -> None:
        """Take back what an earlier daemon left. Running jobs keep what their records name."""
        jobs = events.JobsSubmitted(stored.jobs, stored.outcomes)
        self._transitions.restore(jobs, stored.memos, now)
        self.scheduler.resume_use(stored.recent_use)
        for owner, failure in stored.failures:
            if instance := self.table.nested.get(owner):
                instance.failures[failure.job] = failure
        self._transitions.propagate()
        if self.carries_over:
            self._interrupt_all(now)
        self.outbox.drop_actions()  # No node is attached yet, and adoption stops what must stop.

    def retract(self, jobs: Sequence[Job]) -> None:
        """Forget new jobs that could not be stored, and the commands about them."""
        self.table.retract(jobs)
        self.outbox.drop({job.id for job in jobs})
        for instance in list(self.table.nested.values()):
            self._transitions.end_wait_if_idle(instance, jobs[0].t_submit)

    def _interrupt_all(self, at: float) -> None:
        """Queue again the jobs that were running when an earlier allocation was taken away."""
        note = "its allocation was taken away"
        running = [job for job in self.active.values() if job.allocation is not None]
        for job in running:
            if not job.attributes.parent:
                self._transitions.abort(job, at, Reason(code="interrupted", message=note))
        self._transitions.propagate()
        for part in [part for job in running for part in open_parts(job)]:
            self.handle(events.PartEnded(part, at, None))

    def next_tick(self) -> float | None:
        """Return when the core wants a tick even if nothing happens; 0 means at once."""
        table = self.table
        soonest = table.top.next_work()
        for owner in list(table.dirty):
            due = table.nested[owner].next_work() if owner in table.nested else inf
            soonest = min(soonest, due)
            if due == inf:
                del table.dirty[owner]
        soonest = min(soonest, table.exit_alarms.next_due(), table.grace_alarms.next_due())
        if (alarm := table.dependencies.next_alarm) is not None:
            soonest = min(soonest, alarm)
        return None if soonest == inf else soonest

    def _on_tick(self, now: float) -> None:
        table, transitions = self.table, self._transitions
        for due, job in table.exit_alarms.due(now):
            transitions.expire_exit_timeout(job, due, now)
        for _, job in table.grace_alarms.due(now):
            table.top.is_closed = True
            note = "the allocation has only time left for its grace"
            self._end_with_allocation([job, *table.owners_above(job)][-1], now, note)
        if table.dependencies.next_alarm is not None:
            transitions.decide(table.dependencies.due(now), now)
        transitions.propagate()
        self._schedule(0, now)
        for owner in list(table.dirty)[:_INSTANCES_A_TICK]:
            table.dirty[owner] = table.dirty.pop(owner)  # to the back
            self._schedule(owner, now)

    def _schedule(self, owner: int, now: float) -> None:
        """Make one bounded pass in that job's instance, and then look for jobs to preempt."""
        table, instance = self.table, self.table.instance(owner)
        if instance is None or instance.is_closed:
            return
        deadline = table.end_of(owner)
        for job, allocation in instance.scheduler.schedule(now):
            self._transitions.allocate(job, allocation, deadline, now)
        if yielding := instance.scheduler.preempt(now, table.longest_grace):
            for job, urgent in yielding:
                self.outbox.record(self.active[urgent.id])  # for its demands
                name = jobid.encode(urgent.id)
                note = f"it yielded to the more urgent {name}"
                self._transitions.abort(job, now, Reason(code="preempted", message=note, job=name))
            self._transitions.propagate()

    def _end_with_allocation(self, job: Job, at: float, note: str) -> None:
        if not self.carries_over:
            self._transitions.cancel(job, at, Reason(code="cancel", message=note))
        elif job.allocation is not None:
            self._transitions.abort(job, at, Reason(code="interrupted", message=note))

    def _on_job_event(self, event: events.JobEvent) -> None:
        match event:
            case events.JobsSubmitted():
                self._transitions.admit(event)
            case events.JobCanceled():
                self._on_canceled(event)
            case events.JobChanged():
                if (job := self.active.get(event.job)) and job.allocation is None:
                    self._transitions.change(job, event)
            case events.FailuresReaped():
                self._on_reaped(event)
            case events.GpuUsageMeasured():
                self._on_gpu_usage(event)
            case _:
                assert_never(event)

    def _on_canceled(self, event: events.JobCanceled) -> None:
        if job := self.active.get(event.job):
            reason = Reason(code="cancel", message=f"canceled by {event.user}")
            # At the time limit, a `skerry run` that is told to stop cancels its job.
            if event.within == job.attributes.parent and event.at < self.table.end_of(event.within):
                reason["by_script"] = True
            self._transitions.cancel(job, event.at, reason, event.uid)

    def _on_reaped(self, event: events.FailuresReaped) -> None:
        instance = self.table.instance(event.instance)
        failures = (instance and instance.failures) or {}
        for old in filter(None, map(failures.get, event.jobs)):
            is_acknowledged = old.is_acknowledged or event.acknowledges
            new = failures[old.job] = old._replace(is_reaped=True, is_acknowledged=is_acknowledged)
            if event.instance and new != old:
                self.outbox.add(RecordFailure(event.instance, new))

    def _on_gpu_usage(self, event: events.GpuUsageMeasured) -> None:
        measured = {"gpu_utilisation": event.utilisation, "peak_gpu_memory": event.peak_memory}
        known = {name: value for name, value in measured.items() if value is not None}
        if (job := self.active.get(event.job)) and not known.items() <= (job.usage or {}).items():
            job.usage = (job.usage or {}) | known
            self.outbox.record(job)

    def _on_part_event(self, event: events.PartEvent) -> None:
        part, job = event.part, self.active.get(event.part.job)
        # Reports are repeated after a reconnection. Freeing twice would give away another's cores.
        if job and job.attempt == part.attempt and part.rank in (job.open_ranks or ()):
            self._on_report(job, event)
        if isinstance(event, events.PartEnded):
            self.outbox.add(Forget(part))

    def _on_report(self, job: Job, event: events.PartEvent) -> None:
        match event:
            case events.PartEnded():
                self._transitions.end_part(job, event)
            case events.PartStarted():
                if not job.started:
                    self._transitions.start(job, event.at)
            case events.PartFailed():
                self._on_failed(job, event)
            case events.ScriptEnded():
                if instance := self.table.nested.get(job.id):  # An agent may say so of any job.
                    self._transitions.end_script(instance, event.at, event.status)
            case events.PartNoted():
                self._on_noted(job, event)
            case events.PartAtBarrier():
                job.uses_mpi = True  # It is not stored, since a part repeats its latest barrier.
                if job.status == 0:
                    self._transitions.start_exit_timeout(job, job.t_logged)
            case _:
                assert_never(event)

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
            self._transitions.judge(instance, event.at)

    def _on_node_lost(self, event: events.NodeLost) -> None:
        rank, at, name = event.rank, event.at, self.table.cluster.nodes[event.rank].name
        reason = Reason(code="node_lost", message=event.note, node=name)
        for job in list(self.table.running_on(rank)):
            if rank in (job.open_ranks or ()):
                self._transitions.lose(job, rank, at, reason)
                self._transitions.propagate()
                self.handle(events.PartEnded(PartKey(job.id, job.attempt, rank), at, None))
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
        running = [self.active[job] for job in self.scheduler.resources.held]
        self.scheduler.change_cluster(event.cluster, running)
        for owner, instance in self.table.nested.items():
            instance.regrant(self.table.top_allocation(instance.owner))
            self.table.dirty[owner] = None

    def _follow_node(self, rank: int) -> None:
        """Tell every instance that holds some of a node that its service has changed."""
        self.node_changes += 1
        for owner, instance in self.table.nested.items():
            if instance.holds(rank):
                instance.follow(rank)
                self.table.dirty[owner] = None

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
