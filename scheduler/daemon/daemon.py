"""The daemon: it feeds events to the core, commits what the core decides, and only then acts.

All of that happens in one *turn* of the event loop, so no request ever sees an uncommitted job.
Whatever arrives during a commit shares the next one.
"""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import assert_never

from skerry.jobspec import jobid
from skerry.scheduler.core.core import Core
from skerry.scheduler.core.instance import Instance
from skerry.scheduler.daemon import admission, confirmations, event_logging, recovery
from skerry.scheduler.daemon.command_writer import CommandWriter
from skerry.scheduler.daemon.ingest import SubmissionBatch
from skerry.scheduler.daemon.job_tokens import JobTokens
from skerry.scheduler.daemon.launcher import Launcher
from skerry.scheduler.daemon.metrics import Counters
from skerry.scheduler.daemon.waiters import EndWaiters, wake
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.commands import (
    Command,
    Dismiss,
    Fact,
    Forget,
    Record,
    RecordAttempt,
    Start,
    Stop,
)
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import (
    ClockStepped,
    ClockTicked,
    Event,
    JobsSubmitted,
    PartEvent,
    PartStarted,
    open_parts,
)
from skerry.scheduler.model.job import JobState, Outcome
from skerry.scheduler.model.parts import Runner
from skerry.scheduler.model.submission import InstanceGoneError, QueueFullError, Submission
from skerry.scheduler.store.database import commit_with_reserve
from skerry.scheduler.store.store import Store

_WATCH_SECONDS = 1.0  # between looks at the state directory and the clock, and tries of a commit
# Nothing waits for a start to be on disk, so it may wait this long to share another's commit.
_START_SECONDS = 0.01
_GATHERING = 4  # iterations of the event loop; a request takes two to get here


class Daemon:
    def __init__(
        self, store: Store, core: Core, runner: Runner, *, url: str, max_jobs: int
    ) -> None:
        """`url` is where tasks reach the daemon."""
        self.store = store
        self.core = core
        # Jobs that run although the store, being older than they, does not say so: on which node.
        self.running_unrecorded: dict[int, str] = {}
        self.clock = store.timebase
        self.reader = store.reader
        self.writer = store.writer
        self.job_tokens = JobTokens(self.reader, core.active)
        self.jobspecs = store.jobspecs
        self.figures = Counters()
        self.on_commit: list[Callable[[], None]] = []
        self._runner = runner
        self.launcher = Launcher(runner, core.table, self.jobspecs, self.job_tokens, url)
        self._ledger = CommandWriter(
            self.reader, self.writer, self.jobspecs, core.table, self.clock
        )
        self._max_jobs = max_jobs
        self._intake = SubmissionBatch(self.reader, self.writer, self.jobspecs, self.clock)
        self._loop = asyncio.get_running_loop()
        self.crashed: asyncio.Future[None] = self._loop.create_future()
        self._events: list[Event] = []
        self._commit_waiters: list[asyncio.Future[None]] = []
        self._end_waiters = EndWaiters()
        self._next_turn: asyncio.Handle | None = None
        self._next_watch: asyncio.Handle | None = None
        self._turn_is_due = True  # No turn is taken before `start`, or after `close`.

    @property
    def cluster(self) -> Cluster:
        return self.core.scheduler.resources.cluster

    def realm(self, owner: int) -> Instance:
        """The instance that this job owns, or the top one for 0."""
        if realm := self.core.table.instance(owner):
            return realm
        raise InstanceGoneError(f"job {jobid.encode(owner)} has no instance: it is not running")

    def open_realm(self, owner: int) -> Instance:
        """As `realm`, for one that is to take jobs."""
        if (realm := self.realm(owner)).is_closed and owner:
            raise InstanceGoneError(f"the instance of {jobid.encode(owner)} is ending")
        return realm

    def why_full(self, more: int) -> str | None:
        """If the daemon cannot take so many more jobs."""
        active = len(self.core.active) + self._intake.jobs_waiting
        if active + more <= self._max_jobs:
            return None
        return (
            f"{active:,} jobs are active, and the daemon allows {self._max_jobs:,} "
            "(--max-jobs); submit these when some have ended"
        )

    def outcomes(self, jobs: set[int]) -> dict[int, Outcome]:
        """Of those that have ended."""
        return self.reader.outcomes(jobs) | self.core.outbox.outcomes() if jobs else {}

    async def open(self, *, is_local: bool) -> None:
        """Takes back what the last daemon left."""
        now = self.clock.now()
        jobs = recovery.recover(self.core, self.reader, self.jobspecs, now, is_local=is_local)
        confirmations.announce(self.reader)
        unconfirmed = self.reader.unconfirmed_jobs()
        self._hold(sorted(unconfirmed))
        await self.launcher.open(self._hear, jobs, unconfirmed)

    def start(self) -> None:
        self._turn()
        self._next_watch = self._loop.call_later(_WATCH_SECONDS, self._watch)

    async def close(self) -> None:
        """Leaves jobs running. What they do meanwhile is heard at the next start."""
        self._turn_is_due = True
        for timer in filter(None, (self._next_turn, self._next_watch)):
            timer.cancel()
        with suppress(StoreError), self.writer.transaction():
            self._ledger.write_recent_use()
        await self.launcher.close()
        await self._runner.close()

    async def submit(self, submission: Submission) -> list[int]:
        """The new jobs' ids, once they are on disk."""
        if earlier := self._intake.replay(submission):
            return await earlier
        realm = self.open_realm(submission.parent)
        ends_at = self.core.table.end_of(submission.parent)
        submission, gave_way = await admission.validate(
            submission, realm, ends_at, self.reader.has_job
        )
        # While it gave way to others, a retry of this very submission may have come in.
        if gave_way and (earlier := self._intake.replay(submission)):
            return await earlier
        if full := self.why_full(len(submission.jobspecs)):
            raise QueueFullError(full)
        answer = self._intake.add(submission)
        self._turn_soon()
        return await answer

    def post(self, event: Event) -> None:
        self._events.append(event)
        self._turn_soon()

    async def apply(self, event: Event) -> None:
        """Returns once the event's effects are on disk."""
        committed = self._loop.create_future()
        self._commit_waiters.append(committed)
        self.post(event)
        await committed

    async def wait(self, job: int, seconds: float) -> None:
        """Returns when the job is inactive, the time is up, or waiters are released."""
        if job in self.core.active or job in self.core.outbox:
            await self._end_waiters.wait(job, seconds)

    def warn_all(self, number: int) -> None:
        """Sends that signal to every running job, at any depth."""
        for job in self.core.active.values():
            for part in open_parts(job):
                self._runner.warn(part, number)

    def release_waiters(self) -> None:
        self._end_waiters.release_all()

    def _hear(self, report: Event) -> None:
        if not isinstance(report, PartStarted):
            self.post(report)
            return
        if not self._events:
            self._loop.call_later(_START_SECONDS, self._turn_for_late_events)
        self._events.append(report)

    def _watch(self) -> None:
        try:
            self.store.health.mend()
        except Exception as error:
            if not self.crashed.done():
                self.crashed.set_exception(error)
            return
        self._next_watch = self._loop.call_later(_WATCH_SECONDS, self._watch)
        # A timer stands still while the machine is suspended, and knows nothing of steps.
        tick = self.core.next_tick()
        is_due = self.clock.step or (tick is not None and tick <= self.clock.now())
        if is_due or self.store.health.trouble or self.store.health.check():
            self._turn_soon()

    def _turn_for_late_events(self) -> None:
        if self._events:
            self._turn_soon()

    def _turn_soon(self) -> None:
        if not self._turn_is_due:
            self._turn_is_due = True
            if self._next_turn:
                self._next_turn.cancel()
            self._next_turn = self._loop.call_soon(self._gather, _GATHERING)

    def _gather(self, iterations: int) -> None:
        """Where several submissions have come at once, more are on their way to the same commit."""
        if iterations and self._intake.jobs_waiting > 1:
            self._next_turn = self._loop.call_soon(self._gather, iterations - 1)
        else:
            self._turn()

    def _turn(self) -> None:
        if self._next_turn:
            self._next_turn.cancel()
        self._turn_is_due = False
        if self.crashed.done():
            return
        try:
            delay = self._decide_commit_and_act()
        except Exception as error:
            # Memory and disk may now disagree. The disk is right, and a restart reads it again.
            self.crashed.set_exception(error)
            return
        if delay is not None and not self._turn_is_due:
            self._next_turn = self._loop.call_later(max(delay, 0), self._turn)

    def _decide_commit_and_act(self) -> float | None:
        """One turn. Returns the seconds until the next is needed, even if nothing happens."""
        if trouble := self.store.health.check():
            self.figures.failed_commits += 1  # for alerts, since the reserve hides the fault
            self._intake.answer(StoreError(f"{trouble}; no job is accepted until that is mended"))
        may_start = not (trouble or self.core.outbox)
        if may_start and (step := self.clock.follow()):
            self.core.handle(ClockStepped(step))
        now = self.clock.now()
        new = self._intake.admit(now)
        events, self._events = [self._placed(event, now) for event in self._events], []
        if new:
            events.insert(0, JobsSubmitted(new, self.outcomes(self._intake.awaited())))
        waiters, self._commit_waiters = self._commit_waiters, []
        self._decide(events, now if may_start else None)
        commands = self.core.outbox.commands()
        try:
            if new or commands:
                self._commit(commands, has_new_jobs=bool(new))
        except StoreError as error:
            self.figures.failed_commits += 1
            if new:  # They are refused. Without them there may be room for the rest.
                self.core.retract(new)
                self._intake.answer(error)
                self._commit_waiters = waiters
                return 0
            self.store.health.note_commit(error)
            self._stop_the_canceled(commands)
            unstored = "the daemon acts on this, but forgets it if it stops before that is mended"
            wake(waiters, StoreError(f"{error}; {unstored}"))
            return None  # The watch calls for the next try.
        self.store.health.note_commit(None)
        self.core.outbox.clear()
        for command in commands:
            self._perform(command)
        self._intake.answer()
        self.figures.submitted += len(new)
        if event_logging.is_kept():
            event_logging.note_commit(new, commands, self.core.table)
        wake(waiters)
        for notify in self.on_commit:
            notify()
        tick = self.core.next_tick()
        return None if tick is None or trouble else tick - self.clock.now()

    def _placed(self, event: Event, now: float) -> Event:
        """The core never hears of a time in the future, or of one before a job's last event."""
        if (at := getattr(event, "at", None)) is None:
            return event
        job = self.core.active.get(event.part.job) if isinstance(event, PartEvent) else None
        earliest = job.t_logged if job else -inf
        if earliest <= at <= now:
            return event
        return replace(event, at=self.clock.place(at, earliest, now))  # type: ignore[arg-type]

    def _decide(self, events: Sequence[Event], now: float | None) -> None:
        """With no time, no pass is made."""
        core = self.core
        if event_logging.is_kept():
            event_logging.note_events(events, core.scheduler.resources)
        for event in events:
            core.handle(event)
        self._hold([job for job in core.outbox.requeued() if self.reader.is_unconfirmed(job)])
        if now is not None:
            began = time.perf_counter()
            has_work = bool(core.table.dirty) or core.scheduler.has_work
            core.handle(ClockTicked(now))
            if has_work:
                self.figures.passes.add(time.perf_counter() - began)

    def _hold(self, jobs: Sequence[int]) -> None:
        for hold in confirmations.holds(
            map(self.core.active.get, jobs), self.clock.now(), os.geteuid()
        ):
            self.core.handle(hold)

    def _stop_the_canceled(self, commands: Sequence[Command]) -> None:
        """Without a commit, which these very jobs may be what prevents. It does no harm twice."""
        for command in commands:
            job = self.core.active.get(command.part.job) if isinstance(command, Stop) else None
            if job and job.reason and job.reason["code"] == "cancel":
                self._perform(command)

    def _commit(self, commands: Sequence[Command], *, has_new_jobs: bool) -> None:
        began = time.perf_counter()
        self.store.health.check_place()
        if has_new_jobs:
            with self.writer.transaction():
                self._intake.write()
                self._ledger.write(commands)
        else:
            commit_with_reserve(self.store.database, lambda: self._ledger.write(commands))
        self.figures.commits.add(time.perf_counter() - began)

    def _perform(self, command: Command) -> None:
        match command:
            case Record(job):
                if job.state is JobState.INACTIVE:
                    self._end_waiters.release(job.id)
                    self.launcher.job_ends(job)
                    self.figures.ended[job.result] += 1
            case Start():
                self.launcher.launch(command)
                self.figures.count_start(command.job)
            case Forget(part):
                self._runner.forget(part)
            case Stop(part, how):
                self.launcher.stop(part, how)
            case Dismiss(part, words):
                self.launcher.dismiss(part, words)
            case RecordAttempt():
                self.launcher.attempt_ends(command)
                self.figures.requeued += 1
            case _:
                if not isinstance(command, Fact):  # The other facts need only be stored.
                    assert_never(command)
