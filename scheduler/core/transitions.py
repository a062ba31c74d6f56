"""A job's life: its states (RFC 21), the steps between them, and what each step brings about.

    (new) ─▶ DEPEND ─▶ SCHED ─▶ RUN ─▶ CLEANUP ─▶ INACTIVE
                         ▲                │
                         └─── requeue ────┘

`TRANSITIONS` says which steps each state allows, and `take_step` alone sets a job's state. A fatal
exception leads from any state to CLEANUP. Resources come back only when a job's last part has
ended, and every job of its instance.
"""

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from os import WIFSIGNALED, WTERMSIG
from typing import Literal
from weakref import proxy

from skerry.jobspec import duration, jobid, size
from skerry.scheduler.core.agenda import Agenda
from skerry.scheduler.core.closings import Closings
from skerry.scheduler.core.intake import Intake
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.outbox import Outbox
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.commands import (
    ForgetFailures,
    NoteStart,
    RecordAllocation,
    RecordAttempt,
    RecordChange,
    Retime,
    Stop,
)
from skerry.scheduler.model.eventlog import (
    KEY_FIELD,
    Context,
    EventName,
    LogEntry,
    priority_context,
)
from skerry.scheduler.model.events import (
    JobChanged,
    JobSignaled,
    LimitChanged,
    PartEnded,
    PartKey,
    open_parts,
)
from skerry.scheduler.model.job import (
    HOLD_URGENCY,
    USUAL_EXIT_TIMEOUT,
    Job,
    JobState,
    Result,
    ending_of,
    exit_code,
)
from skerry.scheduler.model.reason import Reason, ReasonCode, exception_type
from skerry.scheduler.queue import backoff
from skerry.scheduler.queue.dependencies import Verdict, outcome_of

DEPEND, SCHED, RUN = JobState.DEPEND, JobState.SCHED, JobState.RUN
CLEANUP, INACTIVE = JobState.CLEANUP, JobState.INACTIVE

# All but one are entries of the event log. That one is an owner's wait for its instance to empty.
Step = EventName | Literal["close-instance"]

# For each step, the states in which it is allowed, and to which it leads. A new job is in SCHED.
TRANSITIONS: Mapping[Step, Mapping[JobState, JobState]] = {
    "dependency-add": {SCHED: DEPEND, DEPEND: DEPEND},
    "dependency-remove": {DEPEND: DEPEND},
    "depend": {DEPEND: SCHED},
    "priority": {SCHED: SCHED},
    "urgency": {DEPEND: DEPEND, SCHED: SCHED},
    "jobspec-update": {DEPEND: DEPEND, SCHED: SCHED, RUN: RUN},
    "memo": {DEPEND: DEPEND, SCHED: SCHED, RUN: RUN},
    "alloc": {SCHED: RUN},
    "start": {RUN: RUN, CLEANUP: CLEANUP},
    "resource-update": {RUN: RUN},
    "signal": {RUN: RUN, CLEANUP: CLEANUP},
    "exception": {DEPEND: CLEANUP, SCHED: CLEANUP, RUN: CLEANUP, CLEANUP: CLEANUP},
    "close-instance": {RUN: CLEANUP, CLEANUP: CLEANUP},
    "finish": {RUN: CLEANUP, CLEANUP: CLEANUP},
    "release": {RUN: CLEANUP, CLEANUP: CLEANUP},
    "free": {CLEANUP: CLEANUP},
    "requeue": {CLEANUP: SCHED},
    "clean": {CLEANUP: INACTIVE},
}

_MOST_REMEMBERED = 12  # changes of state, for an error's sake
_LATE_SECONDS = 1.0  # An alarm that is seen so late has passed while nothing could be heard.
# In the agenda's units: a line of the event log, and a message to or from a node.
_COST_OF_ENTRY, COST_OF_PART = 5, 8
_COST_OF_RETIMING = 40
_ROUNDING = 0.001  # seconds by which two sums of times may differ, after steps of the clock


class InvalidTransitionError(Exception):
    """The core tried a step that the job's state does not allow. That is a bug in Skerry."""


def take_step(job: Job, step: Step, at: float) -> None:
    """Move the job to the state that the step leads to."""
    state = TRANSITIONS[step].get(job.state)
    if at > job.t_logged:
        job.t_logged = at
    if state is job.state:
        return
    if state is None:
        history = "".join(f", {name} at {when:.3f}" for name, when in job.history)
        raise InvalidTransitionError(
            f"job {jobid.encode(job.id)} cannot take the step {step!r} in {job.state}, in attempt "
            f"{job.attempt}; its history is submit at {job.t_submit:.3f}{history}"
        )
    job.state = state
    job.history = (*job.history[-_MOST_REMEMBERED:], (step, job.t_logged))


class Transitions:
    """Takes jobs through their lives, and notes in the outbox what must be stored and done.

    What one step brings about for any number of other jobs goes on the `agenda`.
    """

    def __init__(self, table: JobTable, outbox: Outbox) -> None:
        self._table, self._outbox = table, outbox
        self.agenda = Agenda()
        # Open parts with no process left. It is not stored, since a part repeats its reports.
        self.exited: set[PartKey] = set()
        # Weakly, or a fit's copy of the queue would wait for the garbage collector.
        abort = partial(Transitions.abort, proxy(self))
        self.closings = Closings(table, outbox, self.agenda, abort)

    def _log(self, job: Job, at: float, name: EventName, context: Context | None = None) -> None:
        take_step(job, name, at)
        entry: LogEntry = {"timestamp": job.t_logged, "name": name}
        if context:
            entry["context"] = context
        self._outbox.record(job).append(entry)
        self.agenda.left -= _COST_OF_ENTRY

    # Waiting

    def turn_away(self, job: Job) -> None:
        """End a job whose instance ended while the job was on its way in."""
        name = jobid.encode(job.attributes.parent)
        note = f"its instance, {name}, ended"
        self._raise(job, job.t_submit, Reason(code="cancel", message=note, instance=name))
        self._end(job, job.t_submit)
        self._table.outcomes[job.id] = outcome_of(job)

    def take_in(self, jobs: Sequence[Job], take: Callable[..., None], at_once: int = 1) -> None:
        """Put on the agenda what may bring those jobs, of one instance, into its queue."""
        if len(jobs) == 1:
            self.agenda.then(partial(take, jobs[0]))
        elif jobs and (instance := self._table.instance(jobs[0].attributes.parent)):
            self.agenda.add(Intake(jobs, instance.intakes).steps(take, at_once))

    def decide(self, verdicts: Iterable[Verdict], at: float) -> None:
        """Put on the agenda what has become of dependencies."""
        for verdict in verdicts:
            decide = partial(self.decide_for, verdict, at)
            if verdict.failure:
                self.agenda.add(map(decide, _emptying(verdict.jobs)))
            else:
                self.take_in(verdict.jobs, decide)

    def decide_for(self, verdict: Verdict, at: float, job: Job) -> None:
        """Apply a verdict to one of its jobs at once."""
        dependencies = self._table.dependencies
        self.closings.catch_up(job)
        if not dependencies.is_open(job, verdict.dependency):
            return
        if verdict.failure:
            self.abort(job, at, verdict.failure)
            return
        self._log(job, at, "dependency-remove", {"description": verdict.dependency.description})
        if verdict.holds:
            self.change(job, JobChanged(job.id, at, job.uid, HOLD_URGENCY))
        if dependencies.close(job, verdict.dependency):
            self._log(job, at, "depend")
            self._log(job, at, "priority", priority_context(job.urgency))
            self._table.scheduler_of(job).enqueue(job)

    def change(self, job: Job, event: JobChanged) -> None:
        """Give a waiting job another time limit or urgency."""
        successions = self._table.successions
        if job.id in successions.successors:
            successions.put_off_change(job, event)
            return
        successions.has_new_rivals |= job.state is DEPEND
        scheduler, before = self._table.scheduler_of(job), (job.urgency, job.duration)
        if job.state is SCHED:
            scheduler.dequeue(job)
        if event.duration is not None and event.duration != job.duration:
            self._set_duration(job, event.duration, event.at, event.key)
        if event.urgency is not None and event.urgency != job.urgency:
            job.urgency = event.urgency
            job.is_restored &= job.urgency == HOLD_URGENCY  # or an admin has confirmed it
            self._log(job, event.at, "urgency", {"userid": event.uid, "urgency": job.urgency})
            if job.state is SCHED:
                self._log(job, event.at, "priority", priority_context(job.urgency))
        if job.state is SCHED:
            scheduler.enqueue(job)
        if (job.urgency, job.duration) != before:
            self._outbox.add(RecordChange(job.id, job.urgency, job.duration))

    def _set_duration(self, job: Job, seconds: float, at: float, key: str | None) -> None:
        job.duration = seconds
        self._log(job, at, "jobspec-update", {"attributes.system.duration": seconds})
        if key:
            self._log(job, at, "memo", {KEY_FIELD: key})

    # Running

    def allocate(self, job: Job, allocation: Allocation, deadline: float, now: float) -> None:
        """Begin an attempt, on resources that the scheduler has booked."""
        self._begin_attempt(job, allocation, deadline, now)
        job.open_ranks = {grant.rank for grant in self._table.top_allocation(job).grants}
        self._outbox.start(job)
        self.agenda.left -= COST_OF_PART * len(job.open_ranks)
        if not self._table.runs_tasks:
            self.hold(job, now)

    def succeed(self, job: Job, allocation: Allocation, rank: int, at: float) -> None:
        """Begin the attempt of a successor, which that node has launched on a grant just freed."""
        table = self._table
        self._begin_attempt(job, allocation, table.end_of(job.attributes.parent), at)
        job.open_ranks = {rank}
        table.scheduler_of(job).occupy(job)
        snapshot = job.snapshot()  # By the commit it may have ended.
        self._outbox.add(RecordAllocation(snapshot, allocation, table.cluster_of(job)))
        self._outbox.add(NoteStart(snapshot, table.cluster))
        if job.attributes.parent and table.nested[job.attributes.parent].is_retimed:
            self._outbox.add(Retime(table.start_of(job)))  # It may have been sent before that.

    def _begin_attempt(self, job: Job, allocation: Allocation, deadline: float, now: float) -> None:
        self._log(job, now, "alloc")
        job.attempt += 1
        job.allocation, job.deadline, job.t_run = allocation, deadline, job.t_logged
        job.reason = job.culprit = job.exit_due = None
        job.is_restored = False
        self._table.note_allocation(job, now)
        self._outbox.users.add(job.attributes.user)
        for owner in self._table.owners_above(job) if job.attributes.grace else ():
            self._outbox.record(owner)  # It is now expected to end later.

    def start(self, job: Job, at: float) -> None:
        self._log(job, at, "start")
        job.started = job.has_started = True
        if job.t_run != job.t_logged:
            job.t_run = job.t_logged
            self._table.scheduler_of(job).note_start(job)
            if job.attributes.nested:
                self.pass_end_on(job, at)
        if verdicts := self._table.dependencies.job_starts(job):
            self.decide(verdicts, at)

    def note_signal(self, job: Job, event: JobSignaled) -> None:
        self._log(job, event.at, "signal", {"userid": event.uid, "signum": event.signal})

    def change_limit(self, job: Job, event: LimitChanged) -> None:
        """Give a running job another time limit. Its later attempts keep that."""
        scheduler = self._table.scheduler_of(job)
        scheduler.preserve(job)
        self._set_duration(job, event.duration, event.at, event.key)
        self._outbox.add(RecordChange(job.id, job.urgency, job.duration))
        scheduler.expect_end(job, self._table.end_with(job, job.duration))
        self._retime(job, event.at)

    def _retime(self, job: Job, at: float) -> None:
        """Pass a running job's new end on: to its nodes, and to the instances around and in it."""
        table = self._table
        self._log(job, at, "resource-update", {"expiration": job.expiration or 0.0})
        if table.runs_tasks:
            self._outbox.add(Retime(table.start_of(job)))
        else:
            self.hold(job, at)
        self.agenda.left -= _COST_OF_RETIMING + COST_OF_PART * len(job.open_ranks or ())
        if grace := job.attributes.grace:
            table.make_owners_stay(job, grace)
            for owner in table.owners_above(job):
                self._outbox.record(owner)
        if job.attributes.nested:
            table.nested[job.id].is_retimed = True
            self.pass_end_on(job, at)

    def pass_end_on(self, owner: Job, at: float) -> None:
        """Have the jobs that run in the owner's instance follow the end which that now has."""
        if running := self._table.nested[owner.id].running():
            self.agenda.add(map(partial(self._follow_instance, at=at), running))

    def _follow_instance(self, job: Job, at: float) -> None:
        if job.state is RUN:
            end = self._table.end_of(job.attributes.parent)
            if end != job.deadline and abs(end - job.deadline) > _ROUNDING:
                job.deadline = end
                self._retime(job, at)

    def end_part(self, job: Job, event: PartEnded) -> None:
        assert job.open_ranks, f"job {job.id} has no part to end"
        job.open_ranks.remove(event.part.rank)
        self.exited.discard(event.part)
        self._outbox.record(job)
        if event.notes:
            job.add_notes(*event.notes)
        if event.usage:  # CPU time adds up; peak memory is that of the node that had most.
            usage = job.usage or {}
            job.usage = usage | {
                "cpu_seconds": round(usage.get("cpu_seconds", 0) + event.usage.cpu_seconds, 6),
                "peak_memory": max(usage.get("peak_memory", 0), event.usage.peak_memory),
            }
        if event.status and job.culprit is None:
            job.culprit = event.part.rank
        before = job.status
        if event.status is not None:
            job.status = max(before or 0, event.status)
        if not job.open_ranks and job.attributes.nested:
            self._end_owner(job, event.at)
        elif not job.open_ranks:
            self._conclude(job, event.at)
        elif not before and job.status != before and job.state is RUN:
            # The first exit, or the first failure. Only the core sees across a job's nodes.
            if job.exit_on_error and job.status:
                note = f"a task exited with code {exit_code(job.status)} (exit-on-error)"
                self.abort(job, event.at, Reason(code="exit_on_error", message=note))
            else:
                self.start_exit_timeout(job, event.at)

    def hold(self, job: Job, now: float) -> None:
        """Where no task is run, let a job that has its resources keep them for its duration."""
        if job.state is not RUN:
            self.agenda.then(partial(self.end_hold, job, now, None))
            return
        if not job.started:
            self.start(job, now)
        self._table.hold_alarms.set(job, _end_of_hold(job, now))

    def expire_hold(self, job: Job, due: float, now: float) -> None:
        if _end_of_hold(job, now) <= due + _ROUNDING:  # Else it has been given more time.
            self.end_hold(job, now, 0)

    def end_hold(self, job: Job, at: float, status: int | None) -> None:
        """End all the job's parts at once."""
        if job.open_ranks:
            self.agenda.left -= COST_OF_PART * len(job.open_ranks)
            job.open_ranks = {rank := job.open_ranks.pop()}
            self.end_part(job, PartEnded(PartKey(job.id, job.attempt, rank), at, status))

    def _end_owner(self, job: Job, at: float) -> None:
        """Conclude an owner whose last part has ended, once its instance is empty."""
        instance = self._table.nested[job.id]
        self.closings.end_last_part(instance, at)
        if instance.jobs:
            take_step(job, "close-instance", at)
        else:
            self._conclude(job, at)

    def start_exit_timeout(self, job: Job, since: float) -> None:
        """Limit the wait for a job's other parts, now that one has ended."""
        if job.exit_due is None and (timeout := _exit_timeout(job)) < inf:
            job.exit_due = since + timeout
            self._outbox.record(job)
            self._table.exit_alarms.set(job, job.exit_due)

    def expire_exit_timeout(self, job: Job, due: float, now: float) -> None:
        down = self._table.top.scheduler.resources.down
        # With a node or the daemon away, the other tasks may have ended long ago, unheard.
        if now - due > _LATE_SECONDS or any(rank in down for rank in job.open_ranks or ()):
            job.exit_due = None
            self.start_exit_timeout(job, now + _LATE_SECONDS)
        elif not self.exited.issuperset(open_parts(job)):
            waited = duration.describe(_exit_timeout(job))
            note = f"tasks were still running {waited} after another ended (exit-timeout)"
            self.abort(job, now, Reason(code="exit_timeout", message=note))

    # Stopping

    def abort(self, job: Job, at: float, reason: Reason, uid: int | None = None) -> None:
        """Stop the job, and a group that shares its fate. `uid` is who asked for that."""
        if job.state in (CLEANUP, INACTIVE):
            return
        if job.id in self._table.successions.successors:  # Only its node knows if it has begun.
            self._outbox.record(self._table.successions.put_off_stop(job, at, reason, uid))
            return
        self._stop(job, at, reason, uid)
        if _is_tied(job) and reason["code"] != "interrupted":
            self._stop_partners(job, at, reason)

    def cancel(self, job: Job, at: float, reason: Reason, uid: int | None = None) -> None:
        """Abort the job, or keep one that is already stopping from being queued again."""
        if job.state is CLEANUP and self._would_requeue(job):
            is_tied = _is_tied(job)
            self._overrule(job, at, reason, uid)
            if is_tied:
                self._stop_partners(job, at, reason)
        self.abort(job, at, reason, uid)

    def lose(self, job: Job, rank: int, at: float, reason: Reason) -> None:
        """Abort a job that had a part on a node that is given up."""
        # Its tasks there may live on, so a job that was not leased must not come back.
        if job.is_void and job.culprit != rank and job.attributes.preemptible_after is None:
            is_tied = _is_tied(job)
            self._overrule(job, at, reason)
            if is_tied:
                self._stop_partners(job, at, reason)
        self.abort(job, at, reason)

    def send_back(self, job: Job, at: float, reason: Reason) -> None:
        """Void an attempt that a node was unfit to start. The job and its group wait again."""
        code = _failure_code(job)
        if job.state is RUN:
            self._stop(job, at, reason)
        elif code and ending_of(code).may_be_for_want_of_a_part and not self._is_shut_in(job):
            self._overrule(job, at, reason)
        else:
            return
        name = jobid.encode(job.id)
        note = f"{name} of its group could not start: {reason['message']}"
        for partner in self._table.group_of(job):
            if partner.state is RUN:
                self._stop(partner, at, reason | {"message": note, "job": name})

    def _stop(self, job: Job, at: float, reason: Reason, uid: int | None = None) -> None:
        if job.allocation is None:
            if unmet := (dependencies := self._table.dependencies).unmet.get(job.id):
                self.agenda.add(map(partial(dependencies.stop_waiting, job), unmet))
            self._table.withdraw(job)
            self._raise(job, at, reason, uid)
            self.agenda.then(partial(self._conclude, job, at))
            return
        self._table.scheduler_of(job).preserve(job)
        self._raise(job, at, reason, uid)
        if self._table.runs_tasks:
            halt = self._table.halt_for(job)
            for part in open_parts(job):
                self._outbox.add(Stop(part, halt))
                self.agenda.left -= COST_OF_PART
        else:
            self.hold(job, at)
        if job.attributes.nested:
            self.closings.close(self._table.nested[job.id], at)

    def _stop_partners(self, job: Job, at: float, cause: Reason) -> None:
        name, is_cancel = jobid.encode(job.id), cause["code"] == "cancel"
        note = f"{name} of its group {'was canceled' if is_cancel else 'could not start'}"
        reason = Reason(code="cancel" if is_cancel else "group", message=note, job=name)
        if "by_script" in cause:
            reason["by_script"] = True
        for partner in self._table.group_of(job):
            if partner.state is not CLEANUP:
                self._stop(partner, at, reason)
            elif partner.is_void:
                self._overrule(partner, at, reason)

    def _overrule(self, job: Job, at: float, reason: Reason, uid: int | None = None) -> None:
        """Give a job that is already stopping another reason for it."""
        job.result = None
        self._raise(job, at, reason, uid)

    def _raise(self, job: Job, at: float, reason: Reason, uid: int | None = None) -> None:
        """Log a fatal exception. The first one decides the job's result."""
        code, user = reason["code"], {} if uid is None else {"userid": uid}
        context: Context = {"type": exception_type(code), "severity": 0, "note": reason["message"]}
        self._log(job, at, "exception", {**context, **user})
        if job.result is None:
            job.result, job.reason = ending_of(code).result, reason

    # Ending, or coming back

    def _conclude(self, job: Job, at: float) -> None:
        """Requeue or end a job of which nothing runs any more."""
        table, parent = self._table, job.attributes.parent
        if job.allocation is not None:
            comes_back = self._would_requeue(job)
            if job.attributes.nested and table.nested[job.id].failures:
                self._outbox.add(ForgetFailures(job.id))
            table.release(job, at)
            self.closings.forget(job.id)  # Its next attempt has another instance.
            self._outbox.users.add(job.attributes.user)
            if comes_back:
                self._requeue(job, job.allocation, at)
                return
        self._end(job, at)
        table.remove(job)
        if table.arriving or table.looking_up:
            table.outcomes[job.id] = outcome_of(job)
        if job.reason:
            self.closings.note_failure(job)
        if verdicts := table.dependencies.job_ends(job):
            self.decide(verdicts, at)
        if parent:
            instance = table.nested[parent]
            if not instance.jobs and not instance.owner.open_ranks:
                self.agenda.then(partial(self._conclude, instance.owner, at))
            else:
                self.closings.end_wait_if_idle(instance, at)

    def _end(self, job: Job, at: float) -> None:
        self._end_attempt(job, at)
        self._log(job, at, "clean")
        job.t_inactive = job.t_logged
        if job.is_restored and job.reason:
            # An admin cancels the waiting jobs that have run since the backup.
            code, has_waited = job.reason["code"], job.allocation is None
            if code == "cancel" if has_waited else ending_of(code).may_have_run:
                job.reason = job.reason | {"restored": True}

    def _end_attempt(self, job: Job, at: float) -> None:
        if job.result is None and job.reason and not job.status:  # It has lost output.
            self._raise(job, at, job.reason)
        if job.status is not None:
            self._log(job, at, "finish", {"status": job.status})
        if job.allocation is not None:
            self._log(job, at, "release", {"ranks": "all", "final": True})
            self._log(job, at, "free")
        if job.result is None:
            job.result = Result.FAILED if job.status else Result.COMPLETED
            job.reason = _exit_reason(job, job.status) if job.status else None

    def _would_requeue(self, job: Job) -> bool:
        code = _failure_code(job)
        if code is None or job.allocation is None or self._is_shut_in(job):
            return False
        ending, retry = ending_of(code), job.attributes.retry
        return ending.is_blameless or (job.retried < retry.times and ending.retry_on in retry.on)

    def _requeue(self, job: Job, allocation: Allocation, at: float) -> None:
        """Queue the job again. It keeps the reason for which this attempt ended."""
        self._end_attempt(job, at)
        assert job.t_run is not None and job.result and job.reason, f"job {job.id} has not failed"
        table, ending, t_end = self._table, ending_of(job.reason["code"]), job.t_logged
        if ending.is_blameless:
            backoff.note_refusal(job, job.attempt, job.reason, t_end)
        else:
            job.retried += 1
            if len(allocation.grants) > 1 and job.culprit is not None and "node" not in job.reason:
                job.reason = job.reason | {"node": table.cluster.nodes[job.culprit].name}
            nodes = [table.cluster_of(job).nodes[grant.rank].name for grant in allocation.grants]
            backoff.note_failure(job, job.retried, job.reason, nodes, t_end)
        t_run = t_end if job.is_void else job.t_run  # Usage is worked out from these times.
        outcome = job.status, job.result, job.reason
        self._outbox.add(RecordAttempt(job.id, job.attempt, t_run, t_end, *outcome, job.retried))
        job.has_run |= (job.started and not job.is_void) or ending.may_have_run
        if not job.has_run:
            job.usage = None
        self._log(job, at, "requeue", {"attempt": job.attempt, "type": job.reason["code"]})
        job.started, job.deadline = False, inf
        job.allocation = job.open_ranks = job.record = job.t_run = job.status = job.result = None
        table.scheduler_of(job).enqueue(job)

    def _is_shut_in(self, job: Job) -> bool:
        """Return whether the job is in a nested instance that is ending."""
        instance = self._table.instance_of(job)
        is_unwanted = bool(instance.awaited_on_end) and not job.attributes.on_end_of
        return bool(job.attributes.parent) and (instance.is_closed or is_unwanted)


def _emptying(jobs: list[Job]) -> Iterator[Job]:
    """Yield the jobs as they are taken out. To free them all at the end would be one long step."""
    jobs.reverse()
    while jobs:
        yield jobs.pop()


def _end_of_hold(job: Job, now: float) -> float:
    return min((now if job.t_run is None else job.t_run) + job.duration, job.deadline)


def _is_tied(job: Job) -> bool:
    """Return whether the job shares its group's fate, as it does until it has really started."""
    return bool(job.attributes.together) and not job.has_run and (job.is_void or not job.started)


def _failure_code(job: Job) -> ReasonCode | None:
    """Return why the job's present attempt is ending badly, if it is."""
    return job.reason["code"] if job.reason else "exit" if job.status else None


def _exit_timeout(job: Job) -> float:
    if job.exit_timeout is not None:
        return job.exit_timeout
    return USUAL_EXIT_TIMEOUT if job.status or job.uses_mpi else inf


def _exit_reason(job: Job, status: int) -> Reason:
    hint, grants = "", job.allocation.grants if job.allocation else ()
    # Only the task itself learns that CUDA has refused it memory.
    if shares := [share for grant in grants for _, share in grant.gpu_shares]:
        hint = f"; it may not take more GPU memory than its share of {size.describe(min(shares))}"
    if WIFSIGNALED(status):
        number = WTERMSIG(status)
        message = f"a task was killed by signal {number} ({signal.strsignal(number)}){hint}"
        return Reason(code="signal", signal=number, message=message)
    return Reason(code="exit", message=f"a task exited with code {exit_code(status)}{hint}")
