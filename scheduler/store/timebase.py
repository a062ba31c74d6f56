"""The wall clock as the store knows it, and what a step of it does there.

The boot clock never steps, so a change in the difference between the two is a step, and as long as
the machine stays up that can be told between starts too. The times of active jobs then move by as
much, as if the clock had always been so: no wait, limit or run time changes. Ended jobs keep their
times, and the steps are listed so that their true ages can be worked out. The gap across a reboot
is listed too: only the wall clock vouches for it, so it makes no job older.

The stored jobs move a few thousand a commit, and each before anything more is stored of it. A
setting names those that are still to, so that the next start can finish.
"""

import logging
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf

import orjson

from skerry.jobspec import duration
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.eventlog import as_lines
from skerry.scheduler.store import appends
from skerry.scheduler.store.database import Database
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.rows import IS_ACTIVE, Span, as_json
from skerry.scheduler.store.writer import Writer

log = logging.getLogger(__name__)

_CALIBRATION, _UNMOVED = "clock", "unmoved"  # the names of settings
_MOVED_AT_ONCE = 2000  # rows, which take some 12 ms

_LEAST_STEP = 0.5  # seconds; smaller ones add up, and slewing moves both clocks alike
_LONGEST_OUTAGE = 10 * 365 * 86400  # A longer gap across a reboot is a clock that was not set.
# An id has room for 17 years of milliseconds. Beyond that, ids count up one by one.
_LAST_MILLISECOND = 2**39 - 2**20
_ACTIVE = f"SELECT id FROM jobs WHERE {IS_ACTIVE}"
_LISTED = "(SELECT value FROM json_each(:jobs))"
_NEWEST = f"SELECT id, {IS_ACTIVE} FROM jobs WHERE id BETWEEN ? AND ? ORDER BY id DESC LIMIT ?"


@dataclass(frozen=True, slots=True)
class _Calibration:
    """How the store's times relate to the boot clock."""

    boot: str
    offset: float  # from the boot clock to the store's time
    at: float  # when this was written
    id_epoch: float  # job ids count milliseconds from here
    moved: float = 0.0  # all steps and gaps together
    steps: tuple[tuple[int, float], ...] = ()  # the last `seq` before each, and `moved`

    def after_step(self, by: float, seq: int) -> "_Calibration":
        return replace(self, moved=self.moved + by, steps=(*self.steps, (seq, self.moved)))


class Timebase:
    """The time that the store and the core keep: the wall clock's, but for steps yet to follow."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._clock = clock
        self._db, self._reader, self._writer = database, Reader(database), Writer(database)
        while self._unmoved()[1]:
            database.transact(lambda: self.move_some(()))
        self.is_moving = False  # Some stored jobs may still have to follow the last step.
        stored = self._reader.setting(_CALIBRATION)
        self._calibration = self._resume(_Calibration(**orjson.loads(stored)) if stored else None)
        self._last_step = 0.0
        with suppress(StoreError):  # A daemon that cannot write can still stop jobs.
            self.save()
        self.follow(at_once=True)

    def step(self) -> float:
        """Return what the wall clock has jumped by, and the store has not followed; mostly 0."""
        clock, offset = self._clock, self._calibration.offset
        if -_LEAST_STEP < clock.wall() - clock.uptime() - offset < _LEAST_STEP:
            return 0.0
        step = _offset(clock) - offset
        return step if abs(step) >= _LEAST_STEP else 0.0

    def now(self) -> float:
        """Return the wall clock's time, less any step that the store has not followed."""
        wall, steady = self._clock.wall(), self._clock.uptime() + self._calibration.offset
        return wall if -_LEAST_STEP < wall - steady < _LEAST_STEP else steady

    def age(self, moment: float, seq: int) -> float:
        """Return how long ago an ended job's `moment` was. `seq` is that of its end."""
        jumps = self._calibration.steps
        first = bisect_left(jumps, seq, key=lambda each: each[0])
        since = self._calibration.moved - jumps[first][1] if first < len(jumps) else 0.0
        return self.now() - moment - since

    def id_milliseconds(self, now: float) -> int:
        return min(int((now - self._calibration.id_epoch) * 1000), _LAST_MILLISECOND)

    def place(self, moment: float, earliest: float, now: float) -> float:
        """Bring a time within bounds, allowing that it was read on the other side of a step."""
        moved = moment - step if (step := self.step()) else moment + self._last_step
        if earliest <= moved <= now:
            return moved
        return min(max(moment, earliest), now)

    def follow(self, *, at_once: bool = False) -> float:
        """Begin to move the stored times by the step, and return it; or 0, if that must wait."""
        if self.is_moving:
            self.is_moving = bool(self._unmoved()[1])
        if self.is_moving or not (by := self.step()):
            return 0.0
        before = self._calibration
        after = before.after_step(by, self._reader.last_seq())
        self._calibration = replace(after, offset=before.offset + by, id_epoch=before.id_epoch + by)
        try:
            begin = partial(self._begin_move, by, at_once)
            self.is_moving = self._db.transact(begin, may_use_reserve=False)
        except StoreError:
            self._calibration = before
            return 0.0
        self._last_step = by
        way = "forwards" if by > 0 else "backwards"
        message = "the clock has stepped %s by %s; the times of active jobs move with it"
        log.warning(message, way, duration.describe(abs(by)), extra={"event": "clock_stepped"})
        return by

    def move_some(self, changing: Iterable[int]) -> bool:
        """In a transaction, move the jobs that it is about to store, and some others.

        Return whether any are left.
        """
        by, spans = self._unmoved()
        jobs, left = [job for job in sorted(changing) if _take(spans, job)], _MOVED_AT_ONCE
        self._writer.split_runs(jobs)
        while spans and left > 0:
            first, last = spans.pop()
            rows = self._db.execute(_NEWEST, (first, last, left)).fetchall()
            jobs += (id for id, is_active in rows if is_active)
            if len(rows) == left and first < rows[-1][0]:
                spans.append((first, rows[-1][0] - 1))
            left -= max(len(rows), 1)
        self._move(jobs, by)
        self._writer.set_setting(_UNMOVED, orjson.dumps((by, spans)))
        return bool(spans)

    def save(self) -> None:
        """Store the present time, which the next start takes for the latest that was seen."""
        self._db.transact(self._write)

    def _write(self) -> None:
        calibration = replace(self._calibration, at=self._clock.uptime() + self._calibration.offset)
        self._writer.set_setting(_CALIBRATION, orjson.dumps(calibration))

    def _resume(self, last: _Calibration | None) -> _Calibration:
        boot = self._clock.boot_id()
        last = last or _Calibration("", 0.0, -inf, self._reader.setting("epoch"))
        offset = last.offset if last.boot == boot else _offset(self._clock)
        now, latest = self._clock.uptime() + offset, self._latest_time(last)
        # After a reboot nothing says how long it took, so only what cannot be so is a step.
        if latest > -inf and not -_LEAST_STEP < now - latest < _LONGEST_OUTAGE:
            offset, now = offset + latest - now, latest
        if last.boot != boot and latest > -inf:
            last = last.after_step(now - latest, self._reader.last_seq())
        id_epoch = last.id_epoch
        if not 0 <= (now - id_epoch) * 1000 < _LAST_MILLISECOND:  # from before steps were followed
            id_epoch = now - (self._reader.last_job_id() >> 24) / 1000
        return replace(last, boot=boot, offset=offset, id_epoch=id_epoch)

    def _latest_time(self, last: _Calibration) -> float:
        """Return the latest stored time that no step has come after."""
        since = last.steps[-1][0] if last.steps else 0
        submitted = f"SELECT t_submit FROM jobs WHERE id = (SELECT max(id) FROM ({_ACTIVE}))"
        times = [last.at, *(moment for (moment,) in self._db.execute(submitted))]
        logged = appends.entries_of(appends.latest_lines(self._db, since))
        return max(times + [entry["timestamp"] for entry in logged])

    def _unmoved(self) -> tuple[float, list[Span]]:
        """Return the last step, and the ids of the jobs that have still to follow it, in order."""
        by, spans = orjson.loads(self._reader.setting(_UNMOVED) or "[0, []]")
        return by, list(map(tuple, spans))

    def _begin_move(self, by: float, at_once: bool) -> bool:
        self._db.execute("UPDATE recent_use SET at = at + ?", (by,))
        self._writer.set_setting(_UNMOVED, orjson.dumps((by, [(0, self._reader.last_job_id())])))
        self._write()
        while (is_moving := self.move_some(())) and at_once:
            pass
        return is_moving

    def _move(self, jobs: Sequence[int], by: float) -> None:
        def moved(lines: bytes) -> bytes:
            for entry in (entries := appends.entries_of(lines)):
                entry["timestamp"] += by
            return as_lines(entries)

        values = {"by": by, "jobs": as_json(jobs)}
        times = "t_submit = t_submit + :by, t_run = t_run + :by, deadline = deadline + :by"
        for change in (
            f"jobs SET {times} WHERE id IN {_LISTED}",
            f"attempts SET t_run = t_run + :by, t_end = t_end + :by WHERE job IN {_LISTED}",
        ):
            self._db.execute(f"UPDATE {change}", values)
        logged = self._db.execute(f"SELECT seq FROM appends WHERE job IN {_LISTED}", values)
        appends.rewrite(self._db, [seq for (seq,) in logged], moved)


def _take(spans: list[Span], job: int) -> bool:
    """Take the job out of the spans, and return whether it was in one."""
    position = bisect_left(spans, (job + 1,)) - 1
    if position < 0 or spans[position][1] < job:
        return False
    first, last = spans[position]
    parts = (first, job - 1), (job + 1, last)
    spans[position : position + 1] = [part for part in parts if part[0] <= part[1]]
    return True


def _offset(clock: Clock) -> float:
    """Return how far the wall clock is ahead of the boot clock."""
    while True:
        before, wall, after = clock.uptime(), clock.wall(), clock.uptime()
        if after - before < _LEAST_STEP / 10:  # Else the process was held up between the readings.
            return wall - after
