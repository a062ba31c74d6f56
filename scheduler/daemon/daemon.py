"""The daemon: it feeds events to the core, commits what the core decides, and only then acts.

All of that happens in one *turn* of the event loop, so no request ever sees an uncommitted job.
Whatever arrives during a commit shares the next one.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from math import inf
from os import geteuid
from time import perf_counter
from typing import assert_never

from msgspec.structs import replace

from skerry.scheduler.core.agenda import Ticket
from skerry.scheduler.core.core import Core
from skerry.scheduler.daemon import admission, confirmations, event_logging, recovery
from skerry.scheduler.daemon.command_writer import CommandWriter
from skerry.scheduler.daemon.ingest import SubmissionBatch, resolve
from skerry.scheduler.daemon.launcher import Launcher
from skerry.scheduler.daemon.metrics import Counters
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model import events
from skerry.scheduler.model.commands import (
    Command,
    Dismiss,
    Fact,
    Forget,
    HandOver,
    NoteStart,
    Recall,
    Record,
    RecordAllocation,
    RecordAttempt,
    RecordUse,
    Retime,
    Start,
    Stop,
    SuccessorAction,
)
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.job import HOLD_URGENCY, Job, JobSnapshot, JobState, Outcome
from skerry.scheduler.model.submission import QueueFullError, Submission
from skerry.scheduler.store.store import Mode, Store

_WATCH_SECONDS = 1.0  # between looks at the state directory and the clock, and tries of a commit
# A report that frees nothing, such as a start, may wait this long to share another's commit.
_START_SECONDS = 0.01
_GATHERING_SECONDS = 0.005  # the longest that a commit waits for more submissions
_IDLE_SECONDS = 25e-6  # An iteration of the event loop that is shorter has served no request.
_ITERATIONS_TIMED = 8  # Idle ones can be longer than that where system calls are slow.

_Posted = tuple[events.Event, asyncio.Future[None] | None]  # with whoever awaits its effects
# These keep their order, but may be passed by others. A node's last words come before its loss.
_MAY_WAIT = events.PartEvent | events.NodeLost


class Daemon:
    """The only caller of the core. It takes submissions and events, and returns what is stored."""

    def __init__(
        self, core: Core, store: Store, launcher: Launcher, router: Router, max_jobs: int
    ) -> None:
        self.counters = Counters()
        self.on_commit: list[Callable[[], None]] = []
        self._core, self._launcher, self._router, self._max_jobs = core, launcher, router, max_jobs
        self._store, self._health, self._timebase = store, store.health, store.timebase
        self._submissions = SubmissionBatch(store, self._turn_soon, self._commit_piece)
        self._command_writer = CommandWriter(store.writer, store.jobspecs)
        self._loop = asyncio.get_running_loop()
        self.crashed: asyncio.Future[None] = self._loop.create_future()
        self._events: list[_Posted] = []
        self._unheard: deque[_Posted] = deque()  # reports for which their turn had no time
        self._waiters: list[tuple[asyncio.Future[None], Ticket | None]] = []  # for a commit
        self._awaited: dict[int, asyncio.Event] = {}  # by job, until it ends
        self._warnings: set[asyncio.Task[None]] = set()  # that are being sent
        self._next_turn: asyncio.Handle | None = None
        self._next_watch: asyncio.Handle | None = None
        self._starts_timer: asyncio.Handle | None = None
        self._store_is_behind = True  # as of the last commit; the last daemon may have left it so
        self._had_unconfirmed = False  # at the start; no job becomes so later
        self._idle_seconds = _IDLE_SECONDS
        self._has_more = False  # The last turn has left work for the next.
        self._turn_is_due = True  # No turn is taken before `start`, or after `close`.

    def is_behind(self) -> bool:
        """Return whether some of what a stored end brings about may not be stored yet."""
        return self._store_is_behind

    def why_full(self, more: int) -> str | None:
        """Return why the daemon cannot take so many more jobs, or None if it can."""
        active = len(self._core.active) + self._submissions.jobs_waiting
        active += self._submissions.jobs_staged
        if active + more <= self._max_jobs:
            return None
        return (
            f"{active:,} jobs are active, and the daemon allows {self._max_jobs:,} "
            "(--max-jobs); submit these when some have ended"
        )

    def outcomes(self, jobs: set[int]) -> dict[int, Outcome]:
        """Return the outcomes of those of the jobs that have ended, stored or not."""
        ended = jobs.difference(self._core.active)
        return self._store.reader.outcomes(ended) | self._core.outbox.outcomes() if ended else {}

    async def open(self) -> None:
        """Take back the jobs that the last daemon left."""
        store, now, is_local = self._store, self._timebase.now(), self._store.mode is Mode.REAL
        jobs = recovery.recover(self._core, store.reader, store.jobspecs, now, is_local=is_local)
        unconfirmed = store.reader.unconfirmed_jobs()
        confirmations.announce(store.reader, len(unconfirmed))
        self._hold(sorted(unconfirmed))
        self._had_unconfirmed = bool(unconfirmed)
        await self._launcher.open(self._on_report, jobs, unconfirmed)
        self._idle_seconds = max(_IDLE_SECONDS, 2 * await _shortest_iteration())

    def start(self) -> None:
        """Take the first turn. Until then, events only gather."""
        self._turn()
        self._submissions.open()
        self._next_watch = self._loop.call_later(_WATCH_SECONDS, self._watch)

    async def close(self) -> None:
        """Stop, and leave jobs running. Their reports are repeated to the next daemon."""
        self._turn_is_due = True
        tasks = *self._warnings, *self._submissions.tasks
        for timer in filter(None, (self._next_turn, self._next_watch, *tasks)):
            timer.cancel()
        await self._launcher.close()
        await self._router.close()

    async def submit(self, submission: Submission) -> list[int]:
        """Return the new jobs' ids, once they are on disk."""
        if earlier := self._submissions.replay(submission):
            return await earlier
        table, exists = self._core.table, self._store.reader.has_job
        submission, has_paused = await admission.validate(submission, table, exists)
        check_open = partial(admission.open_instance, table, submission.parent)
        if await self._submissions.make_room(submission) or has_paused:
            if earlier := self._submissions.replay(submission):  # A retry has come in meanwhile.
                return await earlier
            check_open()
        if full := self.why_full(len(submission.jobspecs)):
            raise QueueFullError(full)
        ids = await self._submissions.add(submission, check_open)
        with suppress(StoreError):  # They are on disk already.
            while ids[-1] in table.arriving:
                self._waiters.append((committed := self._loop.create_future(), None))
                await committed
            await self._until_recalled()
        return ids

    def post(self, event: events.Event) -> None:
        """Queue the event for the next turn."""
        self._events.append((event, None))
        self._turn_soon()

    async def apply(self, event: events.Event) -> None:
        """Post the event, and return once all its effects are on disk."""
        self._events.append((event, committed := self._loop.create_future()))
        self._turn_soon()
        await committed
        await self._until_recalled()

    async def _until_recalled(self) -> None:
        """Return once no successor can begin that a request has had recalled."""
        if (recalls := self._core.run_ahead.recalls).open:
            self._waiters.append((answered := self._loop.create_future(), recalls))
            await answered

    async def wait(self, job: int, seconds: float) -> None:
        """Return when the job is inactive, the time is up, or waiters are released."""
        if job in self._core.active or job in self._core.outbox:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._awaited.setdefault(job, asyncio.Event()).wait()

    def warn_all(self, number: int) -> None:
        """Send that signal to every running job, at any depth."""
        running = self._core.table.running()
        self._warnings.add(task := self._loop.create_task(self._warn(running, number)))
        task.add_done_callback(self._warnings.discard)

    async def _warn(self, jobs: Iterable[int], number: int) -> None:
        running = filter(None, map(self._core.active.get, jobs))
        async for part in TimeSlice().paced(p for job in running for p in events.open_parts(job)):
            self._router.warn(part, number)

    def release_waiters(self) -> None:
        """End every `wait` now."""
        while self._awaited:
            self._awaited.popitem()[1].set()

    def _on_report(self, report: events.Event) -> None:
        self._events.append((report, None))
        if not self._core.run_ahead.can_wait(report):
            self._turn_soon()
        elif not (self._starts_timer or self._turn_is_due):
            self._starts_timer = self._loop.call_later(_START_SECONDS, self._turn_for_starts)

    def _turn_for_starts(self) -> None:
        self._starts_timer = None
        if self._events:
            self._turn_soon()

    def _watch(self) -> None:
        """Look for what no event announces: a lost file, free space, or a clock that has jumped."""
        if self.crashed.done():
            return
        try:
            self._health.mend()
        except Exception as error:
            self.crashed.set_exception(error)
            return
        self._next_watch = self._loop.call_later(_WATCH_SECONDS, self._watch)
        # A timer stands still while the machine is suspended, and knows nothing of steps.
        tick = self._core.next_tick()
        is_due = self._timebase.step() or (tick is not None and tick <= self._timebase.now())
        if is_due or self._health.trouble or self._health.check():
            self._turn_soon()

    def _turn_soon(self) -> None:
        if not self._turn_is_due:
            self._turn_is_due = True
            if self._next_turn:
                self._next_turn.cancel()
            self._next_turn = self._loop.call_soon(self._gather)

    def _gather(self, began: float = inf, last_call: float = -inf) -> None:
        """Take the turn, but first serve the requests on their way, in a rush or a run of turns.

        While the event loop has other work there may be some, however many steps a request takes.
        """
        if self._submissions.jobs_waiting > 1 or self._has_more:
            now = perf_counter()
            if now - last_call > self._idle_seconds and now - began < _GATHERING_SECONDS:
                self._next_turn = self._loop.call_soon(self._gather, min(began, now), now)
                return
        self._turn()

    def _turn(self) -> None:
        self._turn_is_due, self._next_turn = False, None
        if self.crashed.done():
            return
        try:
            delay = self._decide_commit_and_act()
        except Exception as error:
            # Memory and disk may now disagree. The disk is right, and a restart reads it again.
            self.crashed.set_exception(error)
            return
        self._has_more = delay is not None and delay <= 0
        if self._has_more:
            self._turn_soon()
        elif delay is not None and not self._turn_is_due:
            self._next_turn = self._loop.call_later(delay, self._turn)

    def _decide_commit_and_act(self) -> float | None:
        """Take one turn. Return the seconds until the next is needed, even if nothing happens."""
        core, submissions = self._core, self._submissions
        if trouble := self._health.check():
            self.counters.failed_commits += 1  # for alerts, since the reserve hides the fault
            submissions.answer(_closed(trouble))
        new = self._decide(may_start=not (trouble or core.outbox))
        commands = core.outbox.commands()
        try:
            if new or commands or self._timebase.is_moving:
                self._commit(commands, has_new_jobs=bool(new))
        except StoreError as error:
            self.counters.failed_commits += 1
            core.run_ahead.take_back_unsent()
            if new:  # They are refused. Without them there may be room for the rest.
                core.retract(new)
                submissions.answer(error)
                return 0
            self._health.note_commit(error)
            self._stop_canceled_jobs(core.outbox.commands())
            unstored = "the daemon acts on this, but forgets it if it stops before that is mended"
            waiters, self._waiters = self._waiters, []
            resolve((waiter for waiter, _ in waiters), StoreError(f"{error}; {unstored}"))
            return None  # The watch calls for the next try.
        core.outbox.clear()
        self._store_is_behind = core.is_behind
        self._act(new, commands)
        if waiters := self._waiters:
            self._waiters = [(each, ticket) for each, ticket in waiters if ticket and ticket.open]
            resolve((each for each, ticket in waiters if not (ticket and ticket.open)), None)
        for notify in self.on_commit:
            notify()
        if self._unheard or core.is_behind or (self._timebase.is_moving and not trouble):
            return 0
        tick = core.next_tick()
        return None if tick is None or trouble else tick - self._timebase.now()

    def _decide(self, *, may_start: bool) -> Sequence[Job]:
        """Give the core all that has happened, and return the new jobs.

        Unless jobs may start, no scheduling pass is made and no step of the clock is followed.
        """
        core = self._core
        if may_start and not core.is_behind and (step := self._timebase.follow()):
            core.handle(events.ClockStepped(step))
        now = self._timebase.now()
        new = self._submissions.admit(now) if self._submissions.jobs_waiting else ()
        if new:
            outcomes = self._submissions.outcomes(self.outcomes)
            for jobs in self._submissions.apart(new):
                core.handle(events.JobsSubmitted(jobs, outcomes))
        self._hand_over_events(now)
        if self._had_unconfirmed:
            self._hold(filter(self._store.reader.is_unconfirmed, core.outbox.requeued()))
        if may_start:
            began, has_work = perf_counter(), bool(core.table.dirty) or core.scheduler.has_work
            core.handle(events.ClockTicked(now, has_unheard=bool(self._unheard)))
            if has_work:
                self.counters.passes.add(perf_counter() - began)
        else:
            core.catch_up()
            core.run_ahead.recall_from(None)
            core.run_ahead.review(now)
        return new

    def _hand_over_events(self, now: float) -> None:
        """Tell the core all that has happened, but for the reports that it has no time for."""
        core, unheard, batch, self._events = self._core, self._unheard, self._events, []
        if event_logging.is_enabled():
            event_logging.log_events((event for event, _ in batch), core.scheduler.resources)
        while unheard and not core.is_spent:
            self._hand_over(*unheard.popleft(), now)
        for posted in batch:
            if (unheard or core.is_spent) and isinstance(posted[0], _MAY_WAIT):
                unheard.append(posted)
            else:
                self._hand_over(*posted, now)

    def _hand_over(
        self, event: events.Event, waiter: asyncio.Future[None] | None, now: float
    ) -> None:
        if isinstance(event, events.ForEach):
            event = replace(event, event=self._within_bounds(event.event, now))
        ticket = self._core.handle(self._within_bounds(event, now))
        if waiter:
            self._waiters.append((waiter, ticket))

    def _within_bounds(self, event: events.Event, now: float) -> events.Event:
        """Return the event with a time that is neither future nor before its job's last event."""
        if (at := getattr(event, "at", None)) is None:
            return event
        job = self._core.active.get(event.part.job) if isinstance(event, events.PartEvent) else None
        earliest = job.t_logged if job else -inf
        if earliest <= at <= now:
            return event
        return replace(event, at=self._timebase.place(at, earliest, now))

    def _hold(self, jobs: Iterable[int]) -> None:
        """Hold those of the unconfirmed jobs that wait."""
        for job in filter(None, map(self._core.active.get, jobs)):
            if job.allocation is None and job.urgency != HOLD_URGENCY:
                now = self._timebase.now()
                self._core.handle(events.JobChanged(job.id, now, geteuid(), HOLD_URGENCY))

    def _commit(self, commands: Sequence[Command], *, has_new_jobs: bool) -> None:
        def write() -> None:
            if self._timebase.is_moving:
                self._timebase.move_some(c.job.id for c in commands if isinstance(c, Record))
            if has_new_jobs:
                self._submissions.write()
            self._command_writer.write(commands)

        began = perf_counter()
        self._store.commit(write, may_use_reserve=not has_new_jobs)
        self.counters.commits.add(perf_counter() - began)

    def _commit_piece(self, write: Callable[[], object]) -> None:
        """Store a piece of a large submission, between two turns."""
        try:
            if trouble := self._health.check():
                raise _closed(trouble)
            self._store.commit(write, may_use_reserve=False)
        except StoreError:
            self.counters.failed_commits += 1
            raise

    def _stop_canceled_jobs(self, commands: Sequence[Command]) -> None:
        """Stop them with no commit, which they may be preventing. It does no harm twice."""
        for command in commands:
            job = self._core.active.get(command.part.job) if isinstance(command, Stop) else None
            if isinstance(command, Recall) or (
                job and job.reason and job.reason["code"] == "cancel"
            ):
                self._perform(command)

    def _act(self, new: Sequence[Job], commands: Sequence[Command]) -> None:
        """Carry out what has been committed."""
        if self._health.trouble:
            self._health.note_commit(None)
        for command in commands:
            self._perform(command)
        if new:
            self._submissions.answer()
            self.counters.submitted += len(new)
        if event_logging.is_enabled():
            event_logging.log_commit(new, commands, self._core.table)

    def _perform(self, command: Command) -> None:
        if isinstance(command, Record):  # A `match` would take twice as long.
            if command.job.state is JobState.INACTIVE:
                self._note_end(command.job)
        elif isinstance(command, Start):
            self._launcher.launch(command)
            self.counters.count_start(command.job)
        elif isinstance(command, RecordAllocation):
            pass  # Every job has one, which is spared the tests below.
        elif isinstance(command, SuccessorAction):
            self._perform_for_successor(command)
        elif isinstance(command, Forget):
            self._router.forget(command.part)
        elif isinstance(command, RecordUse):
            self._command_writer.note_committed(command)
        elif isinstance(command, Stop | Retime | Dismiss):
            self._perform_for_running(command)
        elif isinstance(command, RecordAttempt):
            self._launcher.attempt_ends(command)
            self.counters.requeued += 1
        elif not isinstance(command, Fact):  # The other facts need only be stored.
            assert_never(command)

    def _note_end(self, job: JobSnapshot) -> None:
        if ended := self._awaited.pop(job.id, None):
            ended.set()
        self._launcher.job_ends(job)
        self.counters.ended[job.result] += 1

    def _perform_for_running(self, command: Stop | Retime | Dismiss) -> None:
        if isinstance(command, Stop):
            self._router.stop(command.part, command.how)
        elif isinstance(command, Retime):
            self._launcher.retime(command.start)
        else:
            self._launcher.dismiss(command.part, command.words)

    def _perform_for_successor(self, command: SuccessorAction) -> None:
        if isinstance(command, HandOver):
            self._launcher.hand_over(command)
        elif isinstance(command, NoteStart):
            self.counters.count_start(command.job)
        else:
            self._router.recall(command.part)


async def _shortest_iteration() -> float:
    """Return how long the event loop takes to come round when it has nothing to do."""
    times = []
    for _ in range(_ITERATIONS_TIMED):
        await asyncio.sleep(0)
        times.append(perf_counter())
    return min(later - earlier for earlier, later in pairwise(times))


def _closed(trouble: str) -> StoreError:
    return StoreError(f"{trouble}; no job is accepted until that is mended")
