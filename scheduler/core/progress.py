"""Jobs that run: what their parts' starts, ends and losses mean for the job as a whole."""

import heapq
from math import inf

from skerry.jobspec import duration
from skerry.scheduler.core import lifecycle
from skerry.scheduler.core.endings import Endings
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.core.lifecycle import Cause
from skerry.scheduler.model.commands import Command, Forget, Record
from skerry.scheduler.model.events import (
    GpuUsageMeasured,
    NodeLost,
    PartAtBarrier,
    PartEnded,
    PartKey,
    PartNoted,
    PartStarted,
    open_parts,
)
from skerry.scheduler.model.job import USUAL_EXIT_TIMEOUT, Job, JobState, exit_code

_LATE_SECONDS = 1.0  # An alarm that is seen so late has passed while nothing could be heard.


class Progress:
    def __init__(self, table: JobTable, endings: Endings) -> None:
        self._table, self._active, self._endings = table, table.active, endings
        self._exit_deadlines: list[tuple[float, int, int]] = []  # a heap of (time, job, attempt)

    def part_started(self, event: PartStarted) -> list[Command]:
        job = self.job_of(event.part)
        if job is None or job.started:
            return []
        entries = lifecycle.start(job, event.at)
        self._table.scheduler_of(job).note_start(job)
        if verdicts := self._table.dependencies.job_starts(job):
            self._endings.decide(verdicts, event.at)
        return [Record(job, entries)]

    def note(self, event: PartNoted | PartAtBarrier | GpuUsageMeasured) -> list[Command]:
        if isinstance(event, GpuUsageMeasured):
            return self._note_gpu_usage(event)
        if isinstance(event, PartAtBarrier):
            self._note_mpi(event)
            return []
        job = self.job_of(event.part)
        if job is None:
            return []
        if event.is_loss and job.reason is None:
            lifecycle.lose_output(job, event.note)
        elif event.note in job.notes:
            return []
        lifecycle.add_notes(job, (event.note,))
        return [Record(job, ())]

    def part_ended(self, event: PartEnded) -> list[Command]:
        job = self.job_of(event.part)
        # Reports are repeated after a reconnection. Freeing twice would give away another's cores.
        if job is None or job.open_ranks is None:
            return [Forget(event.part)]
        job.open_ranks.remove(event.part.rank)
        if event.notes:
            lifecycle.add_notes(job, event.notes)
        if event.usage:
            lifecycle.add_usage(job, event.usage)
        if event.status and job.culprit is None:
            job.culprit = event.part.rank
        before = job.status
        if event.status is not None:
            job.status = max(job.status or 0, event.status)
        if not job.open_ranks:
            self._endings.last_part_ended(job, event.at)
            return [*self._endings.finish(), Forget(event.part)]
        if not before and job.status != before and job.state is JobState.RUN:
            self._after_first_exit(job, event.at)
        return [Record(job, ()), Forget(event.part)]

    def node_lost(self, event: NodeLost) -> list[Command]:
        """An instance outlives the loss of any node but its script's."""
        rank, at, note = event.rank, event.at, event.note
        node = self._table.top.scheduler.resources.cluster.nodes[rank]
        cause = Cause({"code": "node_lost", "message": note, "node": node.name})
        commands: list[Command] = []
        for job in list(self._table.running_on(rank)):
            if rank in (job.open_ranks or ()):
                self._endings.lose(job, rank, at, cause)
                commands += self._endings.finish()
                commands += self.part_ended(PartEnded(PartKey(job.id, job.attempt, rank), at, None))
            elif job.attributes.nested and job.state is JobState.RUN:
                lifecycle.add_notes(job, (note,))
                commands.append(Record(job, ()))
        return commands

    def interrupt_all(self, at: float, note: str) -> list[Command]:
        running = [job for job in self._active.values() if job.allocation is not None]
        for job in running:
            if not job.attributes.parent:
                self._endings.abort(job, at, Cause({"code": "interrupted", "message": note}))
        commands = self._endings.finish()
        for part in [part for job in running for part in open_parts(job)]:
            commands += self.part_ended(PartEnded(part, at, None))
        return commands

    def _note_gpu_usage(self, event: GpuUsageMeasured) -> list[Command]:
        if job := self._active.get(event.job):
            measured = {"gpu_utilisation": event.utilisation, "peak_gpu_memory": event.peak_memory}
            known = {name: value for name, value in measured.items() if value is not None}
            if not known.items() <= (job.usage or {}).items():
                job.usage = (job.usage or {}) | known
                return [Record(job, ())]
        return []

    def await_the_rest(self, job: Job, since: float) -> None:
        """Of a job's parts, once one has ended."""
        if (patience := _exit_timeout(job)) < inf:
            heapq.heappush(self._exit_deadlines, (since + patience, job.id, job.attempt))

    def _note_mpi(self, event: PartAtBarrier) -> None:
        """A restart forgets this, and hears it again: a part repeats its latest barrier."""
        if (job := self.job_of(event.part)) and not job.uses_mpi:
            job.uses_mpi = True
            if job.status == 0:
                self.await_the_rest(job, job.t_logged)

    def next_exit_deadline(self) -> float:
        while self._exit_deadlines:
            due, id, attempt = self._exit_deadlines[0]
            job = self._active.get(id)
            if job and job.state is JobState.RUN and job.attempt == attempt:
                return due
            heapq.heappop(self._exit_deadlines)
        return inf

    def abort_overdue(self, now: float) -> None:
        while self.next_exit_deadline() <= now:
            due, id, _ = heapq.heappop(self._exit_deadlines)
            job = self._active[id]
            down = self._table.top.scheduler.resources.down
            # With a node or the daemon away, the other tasks may have ended long ago, unheard.
            if now - due > _LATE_SECONDS or any(rank in down for rank in job.open_ranks or ()):
                self.await_the_rest(job, now + _LATE_SECONDS)
            else:
                waited = duration.describe(_exit_timeout(job))
                note = f"tasks were still running {waited} after another ended (exit-timeout)"
                self._endings.abort(job, now, Cause({"code": "exit_timeout", "message": note}))

    def shift(self, by: float) -> None:
        self._exit_deadlines = sorted((at + by, job, n) for at, job, n in self._exit_deadlines)

    def job_of(self, part: PartKey) -> Job | None:
        """None if that part has ended, or belongs to an earlier attempt."""
        job = self._active.get(part.job)
        if job and job.attempt == part.attempt and part.rank in (job.open_ranks or ()):
            return job
        return None

    def _after_first_exit(self, job: Job, at: float) -> None:
        """Or the first failure. Each node watches its own tasks; only the core sees across them."""
        if job.exit_on_error and job.status:
            note = f"a task exited with code {exit_code(job.status)} (exit-on-error)"
            self._endings.abort(job, at, Cause({"code": "exit_on_error", "message": note}))
        else:
            self.await_the_rest(job, at)


def _exit_timeout(job: Job) -> float:
    if job.exit_timeout is not None:
        return job.exit_timeout
    return USUAL_EXIT_TIMEOUT if job.status or job.uses_mpi else inf
