"""How an instance ends: its script exits or its owner stops, and its jobs are awaited or ended."""

from collections.abc import Callable, Iterable
from itertools import chain

from skerry.jobspec import jobid
from skerry.scheduler.core import leftovers
from skerry.scheduler.core.agenda import Agenda, Steps
from skerry.scheduler.core.instance import NestedInstance
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.outbox import Outbox
from skerry.scheduler.model.commands import Dismiss, RecordFailure
from skerry.scheduler.model.events import open_parts
from skerry.scheduler.model.job import Job, JobState, Result
from skerry.scheduler.model.reason import Reason, ReasonCode

_SKEW_SECONDS = 1.0  # A job whose limit is its instance's end may be seen to reach it first.


class Closings:
    """Judges and closes instances. It is true while the jobs of any are still being ended."""

    def __init__(
        self,
        table: JobTable,
        outbox: Outbox,
        agenda: Agenda,
        abort: Callable[[Job, float, Reason], None],
    ) -> None:
        self._table, self._outbox, self._agenda, self._abort = table, outbox, agenda, abort
        self._endings: dict[int, Callable[[Job], None]] = {}  # by owner: what befalls its jobs

    def __bool__(self) -> bool:
        return bool(self._endings)

    def end_script(self, instance: NestedInstance, at: float, status: int) -> None:
        """Wait for the jobs that a script has left, or cancel them."""
        if instance.owner.state is not JobState.RUN or instance.awaited_on_end:
            return
        if status == 0 and instance.owner.attributes.waits and not instance.is_closed:
            instance.awaits_jobs = True  # This is told again after a restart, so it is not stored.
            self.end_wait_if_idle(instance, at)
        elif instance.is_closed or not self._await_on_end(instance, at):
            self._dismiss(instance, at)

    def _await_on_end(self, instance: NestedInstance, at: float) -> bool:
        """Cancel all that a script has left but its on-end jobs, if it has any. Return whether."""
        jobs = instance.jobs.values()
        instance.awaited_on_end = [job.id for job in jobs if job.attributes.on_end_of]
        if not instance.awaited_on_end:
            return False
        others = [job for job in jobs if not job.attributes.on_end_of]
        self._note_canceled(instance, others)
        # Those that wait go first, or they would start on what the running ones give up.
        others.sort(key=lambda job: (job.allocation is not None, -job.id))
        end = self._ending_in(instance, at)
        self._agenda.add(end(job) for job in others if job.id in instance.jobs)
        return True

    def end_wait_if_idle(self, instance: NestedInstance, at: float) -> None:
        if awaited := instance.awaited_on_end:
            while awaited and awaited[-1] not in instance.jobs:
                awaited.pop()
            if not (awaited or instance.is_closed):
                self._dismiss(instance, at)
        if instance.awaits_jobs and not instance.jobs and not instance.is_closed:
            self.judge(instance, at)
            if instance.owner.state is JobState.RUN:
                self._dismiss(instance, at)

    def judge(self, instance: NestedInstance, at: float) -> None:
        """Fail the owner unless all that its script left behind has completed."""
        owner, failures = instance.owner, leftovers.counted(instance.failures.values())
        is_late = owner.expiration is not None and at > owner.expiration - _SKEW_SECONDS
        if instance.jobs or (is_late and any(f.result is not Result.FAILED for f in failures)):
            note = "reached its time limit while it waited for the jobs that its script left"
            self._abort(owner, at, Reason(code="timeout", message=note))
        elif failures:
            owner.status = max(each.exit_code for each in failures) << 8
            note = f"its script exited with 0, but {leftovers.describe_failures(failures)}"
            first, count = jobid.encode(failures[0].job), len(failures)
            self._abort(
                owner, at, Reason(code="jobs_failed", message=note, job=first, failed=count)
            )

    def end_last_part(self, instance: NestedInstance, at: float) -> None:
        """Close the instance of an owner of which nothing runs any more."""
        owner = instance.owner
        if not instance.is_closed:  # Its time is up, or its shepherd is of an older release.
            if owner.attributes.waits and owner.status == 0:
                self.judge(instance, at)
            else:
                self._dismiss(instance, at)

    def _dismiss(self, instance: NestedInstance, at: float) -> None:
        """Cancel what a script has left, and let its part end."""
        self._note_canceled(instance, instance.jobs.values())
        self.close(instance, at)
        for part in open_parts(instance.owner):
            self._outbox.add(Dismiss(part, instance.last_words))

    def _note_canceled(self, instance: NestedInstance, jobs: Iterable[Job]) -> None:
        if unfinished := [job for job in jobs if job.state is not JobState.CLEANUP]:
            instance.last_words = leftovers.describe_canceled(unfinished)
            instance.owner.add_notes(instance.last_words)
        self._outbox.record(instance.owner)

    def close(self, instance: NestedInstance, at: float) -> None:
        if instance.is_closed:
            return
        instance.is_closed = True
        self.end_jobs_of(instance, at)

    def end_jobs_of(self, instance: NestedInstance, at: float) -> None:
        self.end_all(instance.owner.id, list(instance.jobs), self._ending_in(instance, at))

    def _ending_in(self, instance: NestedInstance, at: float) -> Callable[[Job], None]:
        name, cause = jobid.encode(instance.owner.id), instance.owner.reason
        is_timeout = cause is not None and cause["code"] == "timeout"
        note = f"its instance, {name}, {'ran out of time' if is_timeout else 'ended'}"

        def end(job: Job) -> None:
            code: ReasonCode = "timeout" if is_timeout and job.allocation is not None else "cancel"
            self._abort(job, at, Reason(code=code, message=note, instance=name))

        return end

    def end_all(self, owner: int, waiting: Iterable[int], end: Callable[[Job], None]) -> None:
        """Have `end` called, at least once, for the running jobs of an instance and then for those.

        Until that is done, `catch_up` calls it for any job of the instance.
        """

        def steps(running: Iterable[int]) -> Steps:
            for id in chain(running, waiting):
                if (job := self._table.active.get(id)) and job.attributes.parent == owner:
                    end(job)
                yield
            if self._endings.get(owner) is end:
                del self._endings[owner]

        self._endings[owner] = end
        self._agenda.add(
            steps(sorted(self._table.require_instance(owner).scheduler.resources.held))
        )

    def catch_up(self, job: Job) -> None:
        """Do now what the ends of the instances around the job have in store for it."""
        if self._endings and self._table.active.get(job.id) is job:
            for each in reversed([job, *self._table.owners_above(job)]):
                if end := self._endings.get(each.attributes.parent):
                    end(each)

    def forget(self, owner: int) -> None:
        self._endings.pop(owner, None)

    def note_failure(self, job: Job) -> None:
        instance = self._table.instance_of(job)
        if instance.failures is None or instance.is_closed or instance.awaited_on_end:
            return
        if failure := leftovers.failure_of(job):
            instance.failures[job.id] = failure
            # The top has a script only under `skerry start`, and ends with it.
            if parent := job.attributes.parent:
                self._outbox.add(RecordFailure(parent, failure))
