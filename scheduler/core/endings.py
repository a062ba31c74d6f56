"""How jobs end, and what follows: retries, and the fate of dependants, partners and nested jobs.

Resources come back only when a job's last part has ended, and every job of its instance.
One ending can bring about any number of others, so they wait in a queue instead of recursing.
"""

import signal
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from skerry.jobspec import jobid
from skerry.scheduler.core import leftovers, lifecycle
from skerry.scheduler.core.instance import NestedInstance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.lifecycle import Cause
from skerry.scheduler.model.commands import (
    Command,
    Dismiss,
    ForgetFailures,
    Record,
    RecordChange,
    RecordFailure,
    Stop,
)
from skerry.scheduler.model.events import FailuresReaped, JobChanged, open_parts
from skerry.scheduler.model.job import HOLD_URGENCY, NOT_ITS_FAULT, Job, JobState, Result
from skerry.scheduler.model.parts import Halt
from skerry.scheduler.model.reason import Reason, ReasonCode
from skerry.scheduler.queue import backoff
from skerry.scheduler.queue.dependencies import Verdict

# How a job's other parts can end for want of one that never started.
_FOR_WANT_OF_A_PART: tuple[ReasonCode, ...] = (
    "timeout",
    "exit_timeout",
    "exit_on_error",
    "mpi",
    "mpi_abort",
)
_SKEW_SECONDS = 1.0  # A job whose limit is its instance's end may be seen to reach it first.
_RETRY_CAUSE: dict[ReasonCode, str | None] = {
    "cancel": None,
    "timeout": "timeout",
    "node_lost": "node-loss",
    "lost": "node-loss",
}


def halt_for(job: Job, table: JobTable) -> Halt:
    """A script gets as long as the jobs in its instance, since it may have work after theirs."""
    number = signal.SIGALRM if _code(job) == "timeout" else signal.SIGTERM
    return Halt(int(number), table.longest_grace(job) if job.attributes.nested else 0)


class Endings:
    """Each method leaves its commands, and what follows from it, to `finish`."""

    def __init__(self, table: JobTable) -> None:
        self._table = table
        self._commands: list[Command] = []
        self._next: deque[Callable[[], None]] = deque()

    def finish(self) -> list[Command]:
        while self._next:
            self._next.popleft()()
        commands, self._commands = self._commands, []
        return commands

    def cancel(self, job: Job, at: float, cause: Cause) -> None:
        """Unlike `abort`, this also keeps a job that is already stopping from coming back."""
        if job.state is JobState.CLEANUP and self._would_come_back(job):
            is_tied = _is_tied(job)
            self._overrule(job, at, cause)
            if is_tied:
                self._stop_partners(job, at, cause)
        self.abort(job, at, cause)

    def abort(self, job: Job, at: float, cause: Cause) -> None:
        if job.state in (JobState.CLEANUP, JobState.INACTIVE):
            return
        self._stop(job, at, cause)
        if _is_tied(job) and cause.reason["code"] != "interrupted":
            self._stop_partners(job, at, cause)

    def lose(self, job: Job, rank: int, at: float, cause: Cause) -> None:
        """Its tasks there may live on, so a job that was not leased must not come back."""
        if job.is_void and job.culprit != rank and job.attributes.preemptible_after is None:
            self._overrule(job, at, cause)
        self.abort(job, at, cause)

    def send_back(self, job: Job, at: float, node: str, note: str, *, is_up: bool) -> None:
        """That node was unfit to start its part. The job waits again, and so does its group."""
        reason: Reason = {"code": "node_unfit", "message": note, "node": node}
        cause = Cause(reason | {"node_is_up": True} if is_up else reason)
        if job.state is JobState.RUN:
            self._stop(job, at, cause)
        elif _code(job) in _FOR_WANT_OF_A_PART and not self._is_shut_in(job):
            self._overrule(job, at, cause)
        else:
            return
        name = jobid.encode(job.id)
        note = f"{name} of its group could not start: {note}"
        for partner in self._group_of(job):
            if partner.state is JobState.RUN:
                self._stop(partner, at, Cause(cause.reason | {"message": note, "job": name}))

    def script_ended(self, owner: Job, at: float, status: int) -> None:
        """Told again after each reconnection, so none of it is stored."""
        nest = self._table.nested[owner.id]
        if owner.state is not JobState.RUN:
            return
        if status == 0 and owner.attributes.waits and not nest.is_closed:
            nest.awaits_jobs = True
            self.end_wait_if_idle(nest, at)
        else:
            self._dismiss(nest, at)

    def end_wait_if_idle(self, nest: NestedInstance, at: float) -> None:
        if nest.awaits_jobs and not nest.jobs and not nest.is_closed:
            self._judge(nest, at)
            if nest.owner.state is JobState.RUN:
                self._dismiss(nest, at)

    def wait_timed_out(self, owner: Job, at: float) -> None:
        """A script may have ended in good time, with nothing left, while the daemon was away."""
        nest = self._table.nested[owner.id]
        if nest.awaits_jobs and not nest.is_closed:
            self._judge(nest, at)

    def reap(self, event: FailuresReaped) -> None:
        instance = self._table.instance(event.instance)
        failures = (instance and instance.failures) or {}
        for old in filter(None, map(failures.get, event.jobs)):
            is_acknowledged = old.is_acknowledged or event.acknowledges
            new = failures[old.job] = old._replace(is_reaped=True, is_acknowledged=is_acknowledged)
            if event.instance and new != old:
                self._commands.append(RecordFailure(event.instance, new))

    def last_part_ended(self, job: Job, at: float) -> None:
        if job.attributes.nested and not (nest := self._table.nested[job.id]).is_closed:
            # It was not dismissed: its time is up, or its shepherd is of an older release.
            if job.attributes.waits and job.status == 0:
                self._judge(nest, at)
            else:
                self._dismiss(nest, at)
        if job.attributes.nested and self._table.nested[job.id].jobs:
            job.state = JobState.CLEANUP
            self._commands.append(Record(job, ()))
            self._close_nest(job, at)
        else:
            self._conclude(job, at)

    def decide(self, verdicts: Iterable[Verdict], at: float) -> None:
        self._next.extend(partial(self._decide, verdict, at) for verdict in verdicts)

    def _decide(self, verdict: Verdict, at: float) -> None:
        job, dependencies = verdict.job, self._table.dependencies
        if not dependencies.is_open(verdict):
            return
        if verdict.failure:
            self.abort(job, at, Cause(verdict.failure))
            return
        entries = [lifecycle.note_dependency(job, at, "remove", verdict.dependency)]
        if verdict.holds and job.urgency != HOLD_URGENCY:
            entries += lifecycle.change(job, JobChanged(job.id, at, job.uid, HOLD_URGENCY))
            self._commands.append(RecordChange(job))
        if dependencies.settle(verdict):
            entries += lifecycle.become_eligible(job, at)
            self._table.scheduler_of(job).enqueue(job)
        self._commands.append(Record(job, entries))

    def _stop(self, job: Job, at: float, cause: Cause) -> None:
        if job.allocation is None:
            self._table.withdraw(job)
        self._commands.append(Record(job, lifecycle.fail(job, at, cause)))
        if job.allocation is None:
            self._next.append(partial(self._conclude, job, at))
        else:
            how = halt_for(job, self._table)
            self._commands += (Stop(part, how) for part in open_parts(job))
            if job.attributes.nested:
                self._close_nest(job, at)

    def _stop_partners(self, job: Job, at: float, cause: Cause) -> None:
        name, is_cancel = jobid.encode(job.id), cause.reason["code"] == "cancel"
        note = f"{name} of its group {'was canceled' if is_cancel else 'could not start'}"
        reason: Reason = {"code": "cancel" if is_cancel else "group", "message": note, "job": name}
        if "by_script" in cause.reason:
            reason["by_script"] = True
        for partner in self._group_of(job):
            if partner.state is not JobState.CLEANUP:
                self._stop(partner, at, Cause(reason))
            elif partner.is_void:
                self._overrule(partner, at, Cause(reason))

    def _overrule(self, job: Job, at: float, cause: Cause) -> None:
        """Gives a job that is already stopping another reason for it."""
        job.result = None
        self._commands.append(Record(job, lifecycle.fail(job, at, cause)))

    def _group_of(self, job: Job) -> list[Job]:
        return (
            self._table.scheduler_of(job).groups.members_with(job)
            if job.attributes.together
            else []
        )

    def _judge(self, nest: NestedInstance, at: float) -> None:
        """Fails the owner unless all that its script left behind has completed."""
        owner, failures = nest.owner, leftovers.counted(nest.failures.values())
        is_late = owner.expiration is not None and at > owner.expiration - _SKEW_SECONDS
        if nest.jobs or (is_late and any(each.result is not Result.FAILED for each in failures)):
            note = "reached its time limit while it waited for the jobs that its script left"
            self._stop(owner, at, Cause({"code": "timeout", "message": note}))
        elif failures:
            owner.status = max(each.exit_code for each in failures) << 8
            note = f"its script exited with 0, but {leftovers.describe_failures(failures)}"
            first = jobid.encode(failures[0].job)
            reason: Reason = {"code": "jobs_failed", "message": note, "job": first}
            self._stop(owner, at, Cause(reason | {"failed": len(failures)}))

    def _dismiss(self, nest: NestedInstance, at: float) -> None:
        owner = nest.owner
        words = ""
        if unfinished := [job for job in nest.jobs.values() if job.state is not JobState.CLEANUP]:
            words = leftovers.describe_canceled(unfinished)
            lifecycle.add_notes(owner, (words,))
            self._commands.append(Record(owner, ()))
        self._close_nest(owner, at)
        self._commands += (Dismiss(part, words) for part in open_parts(owner))

    def _note_failure(self, job: Job) -> None:
        parent = job.attributes.parent
        instance = self._table.nested[parent] if parent else self._table.top
        if instance.failures is None or instance.is_closed:
            return
        if failure := leftovers.failure_of(job):
            instance.failures[job.id] = failure
            if parent:  # The top has a script only under `skerry start`, and ends with it.
                self._commands.append(RecordFailure(parent, failure))

    def _close_nest(self, owner: Job, at: float) -> None:
        nest, name = self._table.nested[owner.id], jobid.encode(owner.id)
        if nest.is_closed:
            return
        nest.is_closed = True
        is_timeout = owner.reason is not None and owner.reason["code"] == "timeout"
        note = f"its instance, {name}, {'ran out of time' if is_timeout else 'ended'}"
        for job in nest.jobs.values():
            code: ReasonCode = "timeout" if is_timeout and job.allocation is not None else "cancel"
            cause = Cause({"code": code, "message": note, "instance": name})
            self._next.append(partial(self.abort, job, at, cause))

    def _conclude(self, job: Job, at: float) -> None:
        table = self._table
        if job.allocation is not None:
            comes_back = self._would_come_back(job)
            if job.attributes.nested and table.nested[job.id].failures:
                self._commands.append(ForgetFailures(job.id))
            table.release(job, at)
            if comes_back:
                self._requeue(job, at)
                return
        self._commands.append(Record(job, lifecycle.end(job, at)))
        table.remove(job)
        if job.reason:
            self._note_failure(job)
        if verdicts := table.dependencies.job_ends(job):
            self.decide(verdicts, at)
        if job.attributes.parent:
            nest = table.nested[job.attributes.parent]
            if not nest.jobs and not nest.owner.open_ranks:
                self._next.append(partial(self._conclude, nest.owner, at))
            else:
                self.end_wait_if_idle(nest, at)

    def _requeue(self, job: Job, at: float) -> None:
        assert job.allocation is not None, f"job {job.id} has not run"
        scheduler, grants = self._table.scheduler_of(job), job.allocation.grants
        is_retry, culprit = _code(job) not in NOT_ITS_FAULT, None
        if is_retry and len(grants) > 1 and job.culprit is not None:
            culprit = self._table.top.scheduler.resources.cluster.nodes[job.culprit].name
        job.retried += is_retry
        attempt, entries = lifecycle.requeue(job, at, culprit)
        if is_retry:
            nodes = [scheduler.resources.cluster.nodes[grant.rank].name for grant in grants]
            backoff.note_failure(job, job.retried, attempt.reason, nodes, attempt.t_end)
        else:
            backoff.note_refusal(job, job.attempt, attempt.reason, attempt.t_end)
        self._commands += (attempt, Record(job, entries))
        scheduler.enqueue(job)

    def _would_come_back(self, job: Job) -> bool:
        code = _code(job)
        if code is None or job.allocation is None or self._is_shut_in(job):
            return False
        times, causes, _ = job.attributes.retry
        may_retry = job.retried < times and _RETRY_CAUSE.get(code, "failure") in causes
        return may_retry or code in NOT_ITS_FAULT

    def _is_shut_in(self, job: Job) -> bool:
        """Whether its instance is ending."""
        return bool(job.attributes.parent) and self._table.nested[job.attributes.parent].is_closed


def _is_tied(job: Job) -> bool:
    """Whether it shares its group's fate, as it does until it has really started."""
    return bool(job.attributes.together) and not job.has_run and (job.is_void or not job.started)


def _code(job: Job) -> ReasonCode | None:
    """Why this attempt is ending badly, if it is."""
    return job.reason["code"] if job.reason else "exit" if job.status else None
