"""Between the core's jobs and the runner's parts: launches and adoptions out, reports in."""

import asyncio
import time
from collections.abc import Callable, Container, Sequence
from math import inf
from typing import Protocol

from skerry.jobspec.model import Jobspec
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import placement, recovery
from skerry.scheduler.daemon.barriers import Barriers
from skerry.scheduler.daemon.job_tokens import JobTokens
from skerry.scheduler.daemon.output_files import ReasonLines, SharedFiles
from skerry.scheduler.model.commands import RecordAttempt, Start
from skerry.scheduler.model.events import (
    Event,
    PartAtBarrier,
    PartEnded,
    PartKey,
    Report,
    ScriptEnded,
    open_parts,
)
from skerry.scheduler.model.job import Job, JobSnapshot, JobState
from skerry.scheduler.model.parts import Halt, Launch, Notice, Runner
from skerry.scheduler.node.launch.output import STREAMS
from skerry.scheduler.store.jobspecs import JobspecCache

_LEAST_SECONDS = 0.001  # A limit of 0 would be none.
_SAME_MOMENT = 1.0  # seconds within which two warnings by one signal are one


class Observer(Protocol):
    """Something that follows jobs as they run."""

    def job_runs(self, start: Start) -> None: ...

    def part_ends(self, part: PartKey) -> Sequence[Event]:
        """What the core should hear just before it hears of this end."""


class Launcher:
    def __init__(
        self, runner: Runner, roster: JobTable, shelf: JobspecCache, tokens: JobTokens, url: str
    ) -> None:
        self.observer: Observer | None = None
        self._runner, self._roster, self._shelf = runner, roster, shelf
        self._tokens, self._url = tokens, url
        self._barriers = Barriers(runner.pass_barrier)
        self._shared_files = SharedFiles(runner)
        self.reason_lines = ReasonLines(runner, shelf, self._shared_files)
        self._redirected: dict[int, Launch] = {}  # the attempts that write to files
        self._staged: set[PartKey] = set()  # while their files are made ready
        self._stagings: set[asyncio.Task[None]] = set()

    async def open(
        self, tell: Callable[[Event], None], jobs: Sequence[Job], restored: Container[int]
    ) -> None:
        """Takes back the jobs that an earlier daemon left running.

        One that a backup has `restored` is never launched: it may have run, and been forgotten.
        """
        self._tell, self._restored = tell, restored
        self._shared_files.restore(jobs, restored)
        await self._runner.open(self._hear)
        for job in jobs:
            if job.open_ranks:
                self._adopt(job, is_restored=job.id in restored)
        self._runner.adopted()

    async def close(self) -> None:
        """What is staged is launched by the next daemon."""
        for staging in self._stagings:
            staging.cancel()
        await self.reason_lines.close()

    def launch(self, start: Start) -> None:
        job = start.job
        if len(job.open_ranks) > 1:
            self._barriers.expect(open_parts(job))
        launch = self._launch_of(start)
        self._follow_files(launch)
        if job.attributes.shared_files or job.id in self.reason_lines.unwritten:
            parts = open_parts(job)
            self._staged.update(parts)
            staging = asyncio.create_task(self._stage(start, launch, parts))
            self._stagings.add(staging)
            staging.add_done_callback(self._stagings.discard)
        else:
            self._runner.launch(launch)
        if self.observer:
            self.observer.job_runs(start)

    def stop(self, part: PartKey, how: Halt) -> None:
        if part in self._staged:
            self._staged.remove(part)
            asyncio.get_running_loop().call_soon(self._hear, PartEnded(part, time.time(), None))
        else:
            self._runner.stop(part, how)

    def attempt_ends(self, attempt: RecordAttempt) -> None:
        self._barriers.drop(attempt.job)
        launch = self._redirected.pop(attempt.job, None)
        if job := self._roster.active.get(attempt.job):
            self.reason_lines.attempt_ends(job.snapshot(), launch, attempt)

    def job_ends(self, job: JobSnapshot) -> None:
        self._barriers.drop(job.id)
        launch = self._redirected.pop(job.id, None)
        # After a backup's time, a job that counts as lost may well have completed.
        if job.reason and not (job.reason["code"] == "lost" and job.id in self._restored):
            self.reason_lines.job_ends(job, launch)
        if job.attributes.shared_files:
            self._shared_files.job_ends(job)

    async def _stage(self, start: Start, launch: Launch, parts: list[PartKey]) -> None:
        """It is not cut short by a stop: a file must not be emptied after others have begun."""
        job = start.job

        def running() -> Job | None:
            live = self._roster.active.get(job.id)
            is_same = live and live.state is JobState.RUN and live.attempt == job.attempt
            return live if is_same else None

        await self.reason_lines.settled([job.id])
        if self._staged.issuperset(parts):
            await self._shared_files.prepare(job, launch, lambda: bool(running()))
        if self._staged.issuperset(parts):
            self._staged.difference_update(parts)
            if live := running():  # Its times have moved on, and the clock may have stepped.
                start = self._roster.start_of(live)
            self._runner.launch(self._launch_of(start))

    def _follow_files(self, launch: Launch) -> None:
        if launch.jobspec.shell.stdout.path or launch.jobspec.shell.stderr.path:
            self._redirected[launch.job] = launch

    def dismiss(self, part: PartKey, words: str) -> None:
        self._runner.pass_barrier(part, 0, {"words": words})

    def _hear(self, heard: Report) -> None:
        if isinstance(heard, PartAtBarrier) and heard.is_scripts_end:
            self._tell(ScriptEnded(heard.part, time.time(), int(heard.pairs["status"])))
            return
        if isinstance(heard, PartAtBarrier):
            job = self._roster.active.get(heard.part.job)
            if job and not job.uses_mpi:
                self._tell(heard)
        for report in self._barriers.hear(heard):
            if self.observer and isinstance(report, PartEnded):
                for event in self.observer.part_ends(report.part):
                    self._tell(event)
            if not isinstance(report, PartAtBarrier):
                self._tell(report)

    def _adopt(self, job: Job, *, is_restored: bool) -> None:
        parts, start = open_parts(job), self._roster.start_of(job)
        may_start = job.state is JobState.RUN and not recovery.is_displaced(job, self._roster)
        launch = self._launch_of(start) if may_start and not is_restored else None
        if launch:
            self._follow_files(launch)
        self._barriers.expect(parts)
        self._runner.adopt(parts, launch, job.t_run if job.started else None)
        if self.observer:
            self.observer.job_runs(start)
        if job.state is JobState.CLEANUP:
            for part in parts:
                self._runner.stop(part, self._roster.halt_for(job))

    def _launch_of(self, start: Start) -> Launch:
        job, allocation = start.job, start.allocation
        jobspec = self._shelf.get(job.jobspec_id)
        # One without a limit of its own is stopped by the core, when its instance ends.
        left = max(job.deadline - (job.t_run or 0), _LEAST_SECONDS)
        if (seconds := min(job.duration, left)) != jobspec.duration:
            jobspec = jobspec._replace(duration=seconds)
        # An earlier attempt's last words must not be lost, nor other jobs'.
        appends = STREAMS if job.has_run else [file.stream for file in job.attributes.shared_files]
        return Launch(
            job=job.id,
            attempt=job.attempt,
            jobspec=jobspec,
            allocation=allocation,
            hosts=placement.hosts_of(allocation, start.cluster),
            uid=job.uid,
            copy=job.copy,
            url=self._url,
            token=self._tokens.issue(job),
            warnings=self._warnings_for(start, jobspec),
            appends=appends,
            owners=start.owners,
        )

    def _warnings_for(self, start: Start, jobspec: Jobspec) -> list[Notice]:
        """Its own, and those of the instances around it. Its nodes need no daemon to send them."""
        warnings: list[Notice] = []
        for position, (jobspec_id, stopped_at) in enumerate(start.stops):
            is_own = not position
            asked = (jobspec if is_own else self._shelf.get(jobspec_id)).shell.signal
            if not asked:
                continue
            (number, ahead), now = asked, time.time()
            limit = now + (start.job.duration or inf) if is_own else inf
            due = min(limit, stopped_at) - ahead - now
            # One that is overdue would kill a task that has had no time to set its handler.
            if 0 < due < inf and not any(
                number == other and abs(due - at) < _SAME_MOMENT for other, at, _ in warnings
            ):
                warnings.append(Notice(number, due, is_own))
        return warnings
