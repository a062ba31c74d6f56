"""The core: events in, commands out.

It reads no clock and does no I/O, so the daemon, the simulator and the tests drive the same code.
Resources come back only when a job's last part has ended: a cancel or a time limit frees nothing.
"""

import heapq
from collections.abc import Iterable, Sequence

from skerry.jobspec import duration
from skerry.scheduler import lifecycle, outages
from skerry.scheduler.job import Job, JobState
from skerry.scheduler.messages import (
    ClockTicked,
    Command,
    Event,
    Forget,
    GpuUsageMeasured,
    JobCanceled,
    JobsSubmitted,
    Record,
    Start,
    Stop,
)
from skerry.scheduler.node.interface import PartEnded, PartFailed, PartKey, PartStarted
from skerry.scheduler.queue.planner import Planner


class Core:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.active: dict[int, Job] = {}
        self._exit_deadlines: list[tuple[float, int]] = []  # a heap of (time, job id)

    def restore(self, jobs: Iterable[Job]) -> None:
        """Take back stored jobs, oldest first. Those that run keep what they were granted."""
        for job in jobs:
            self.active[job.id] = job
            if job.allocation is None:
                self.planner.enqueue(job)
            else:
                self.planner.occupy(job)

    def retract(self, jobs: Sequence[Job]) -> None:
        """Forget new jobs that could not be stored. None of their commands was performed."""
        for job in jobs:
            del self.active[job.id]
            if job.allocation is None:
                self.planner.dequeue(job)
            else:
                self.planner.release(job)

    def handle(self, event: Event) -> list[Command]:
        match event:
            case PartStarted():
                return self._on_started(event)
            case PartEnded():
                return self._on_ended(event)
            case ClockTicked():
                return self._on_tick(event.at)
            case JobsSubmitted():
                self.restore(event.jobs)
                return []
            case PartFailed():
                return self._on_failed(event)
            case JobCanceled():
                return self._on_canceled(event)
            case GpuUsageMeasured():
                return self._on_gpu_usage(event)
            case _:
                return outages.handle(event, self.planner, self.active)

    def next_tick(self) -> float | None:
        """When the core wants a tick even if nothing happens; 0 means at once."""
        if self.planner.has_work:
            return 0.0
        return self._exit_deadlines[0][0] if self._exit_deadlines else None

    def _on_tick(self, now: float) -> list[Command]:
        commands: list[Command] = []
        while self._exit_deadlines and self._exit_deadlines[0][0] <= now:
            job = self.active.get(heapq.heappop(self._exit_deadlines)[1])
            if job and job.state is JobState.RUN:
                waited = duration.describe(job.exit_timeout or 0)
                note = f"tasks were still running {waited} after the first ended (exit-timeout)"
                commands += self._abort(job, now, "exit-timeout", note)
        for job, allocation in self.planner.plan(now):
            commands += (Record(job, lifecycle.allocate(job, allocation, now)), Start(job))
        return commands

    def _on_canceled(self, event: JobCanceled) -> list[Command]:
        job = self.active.get(event.job)
        if job is None or job.state is JobState.CLEANUP:
            return []
        return self._abort(job, event.at, "cancel", f"canceled by {event.user}", userid=event.uid)

    def _on_started(self, event: PartStarted) -> list[Command]:
        job = self._job_running(event.part)
        if job is None or job.started:
            return []
        entries = lifecycle.start(job, event.at)
        self.planner.note_start(job)
        return [Record(job, entries)]

    def _on_failed(self, event: PartFailed) -> list[Command]:
        job = self._job_running(event.part)
        if job is None:
            return []
        if event.bad_cpus:
            self.planner.resources.withdraw_cpus(event.part.rank, event.bad_cpus)
            self.planner.replan()
        if job.state is JobState.CLEANUP:
            return []
        return self._abort(job, event.at, event.type, event.note)

    def _on_ended(self, event: PartEnded) -> list[Command]:
        job = self._job_running(event.part)
        # Reports are repeated after a reconnection. Freeing twice would give away another's cores.
        if job is None or job.open_ranks is None:
            return [Forget(event.part)]
        job.open_ranks.remove(event.part.rank)
        if event.notes:
            lifecycle.add_notes(job, event.notes)
        if event.usage:
            lifecycle.add_usage(job, event.usage)
        is_first_exit = job.status is None and event.status is not None
        if event.status is not None:
            job.status = max(job.status or 0, event.status)
        if not job.open_ranks:
            self.planner.release(job)
            del self.active[job.id]
            return [Record(job, lifecycle.end(job, event.at)), Forget(event.part)]
        commands: list[Command] = [Record(job, ()), Forget(event.part)]
        if is_first_exit and job.state is JobState.RUN:
            commands += self._after_first_exit(job, event.at)
        return commands

    def _after_first_exit(self, job: Job, at: float) -> list[Command]:
        """Each node watches its own tasks; only the core sees across nodes."""
        if job.exit_on_error and job.status:
            note = f"a task exited with code {lifecycle.exit_code(job.status)} (exit-on-error)"
            return self._abort(job, at, "exit-on-error", note)
        if job.exit_timeout is not None:
            heapq.heappush(self._exit_deadlines, (at + job.exit_timeout, job.id))
        return []

    def _abort(self, job: Job, at: float, kind: str, note: str, **context: int) -> list[Command]:
        entries = lifecycle.fail(job, at, kind, note, **context)
        if job.open_ranks is not None:
            return [Record(job, entries), *map(Stop, open_parts(job))]
        self.planner.dequeue(job)
        del self.active[job.id]
        return [Record(job, entries + lifecycle.end(job, at))]

    def _on_gpu_usage(self, event: GpuUsageMeasured) -> list[Command]:
        if job := self.active.get(event.job):
            measured = {"gpu_utilisation": event.utilisation, "peak_gpu_memory": event.peak_memory}
            known = {name: value for name, value in measured.items() if value is not None}
            if not known.items() <= (job.usage or {}).items():
                job.usage = (job.usage or {}) | known
                return [Record(job, ())]
        return []

    def _job_running(self, part: PartKey) -> Job | None:
        job = self.active.get(part.job)
        if job and job.attempt == part.attempt and part.rank in (job.open_ranks or ()):
            return job
        return None


def open_parts(job: Job) -> list[PartKey]:
    return [PartKey(job.id, job.attempt, rank) for rank in sorted(job.open_ranks or ())]
