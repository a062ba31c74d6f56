"""The wall clock as the store knows it, and what a step of it does there.

The boot clock never steps, so a change in the difference between the two is a step, and as long as
the machine stays up that can be told between starts too. The times of active jobs then move by as
much, as if the clock had always been so: no wait, limit or run time changes. Ended jobs keep their
times, and the steps are listed so that their true ages can be worked out. The gap across a reboot
is listed too: only the wall clock vouches for it, so it makes no job older.
"""

import logging
import sqlite3
import time
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf

import orjson

from skerry.jobspec import duration
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.eventlog import LogEntry, as_lines
from skerry.scheduler.node.shepherd.processes import boot_id
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.reserve import insist
from skerry.scheduler.store.writer import Writer

log = logging.getLogger(__name__)

RECENT_USE = "recent_use"  # the names of settings
_RECKONING = "clock"

_LEAST_STEP = 0.5  # seconds; smaller ones add up, and slewing moves both clocks alike
_LONGEST_OUTAGE = 10 * 365 * 86400  # A longer gap across a reboot is a clock that was not set.
# An id has room for 17 years of milliseconds. Beyond that, ids count up one by one.
_LAST_MILLISECOND = 2**39 - 2**20
_ACTIVE = "SELECT id FROM jobs WHERE state != 'INACTIVE'"


@dataclass(frozen=True, slots=True)
class _Reckoning:
    """How the store's times relate to the boot clock."""

    boot: str
    offset: float  # from the boot clock to the store's time
    at: float  # when this was written
    id_epoch: float  # job ids count milliseconds from here
    moved: float = 0.0  # all steps and gaps together
    steps: tuple[tuple[int, float], ...] = ()  # the last row of `events` before each, and `moved`

    def now(self) -> float:
        return _uptime() + self.offset

    def after_step(self, by: float, seq: int) -> "_Reckoning":
        return replace(self, moved=self.moved + by, steps=(*self.steps, (seq, self.moved)))


class Timebase:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db, self._reader, self._writer = database, Reader(database), Writer(database)
        stored = self._reader.setting(_RECKONING)
        self._reckoning = self._resume(_Reckoning(**orjson.loads(stored)) if stored else None)
        self._last_step = 0.0
        with suppress(StoreError):  # A daemon that cannot write can still stop jobs.
            insist(database, self.write)
        self.follow()

    @property
    def step(self) -> float:
        """What the wall clock has jumped by, and the store has not yet followed; mostly 0."""
        step = _offset() - self._reckoning.offset
        return step if abs(step) >= _LEAST_STEP else 0.0

    def now(self) -> float:
        """The wall clock's time, less any step that the store has not followed."""
        wall, steady = time.time(), self._reckoning.now()
        return wall if abs(wall - steady) < _LEAST_STEP else steady

    def age(self, moment: float, seq: int) -> float:
        """Of an ended job's time that was written with that row of `events`."""
        steps = self._reckoning.steps
        step = bisect_left(steps, seq, key=lambda each: each[0])
        since = self._reckoning.moved - steps[step][1] if step < len(steps) else 0.0
        return self.now() - moment - since

    def id_milliseconds(self, now: float) -> int:
        return min(int((now - self._reckoning.id_epoch) * 1000), _LAST_MILLISECOND)

    def place(self, moment: float, earliest: float, now: float) -> float:
        """For a time that may have been read on the other side of a step."""
        moved = moment - self.step if self.step else moment + self._last_step
        if earliest <= moved <= now:
            return moved
        return min(max(moment, earliest), now)

    def follow(self) -> float:
        """Moves the store by the step, and returns it. If it cannot be written, that waits."""
        if not (by := self.step):
            return 0.0
        before = self._reckoning
        self._reckoning = replace(
            before.after_step(by, self._reader.last_seq()),
            offset=before.offset + by,
            id_epoch=before.id_epoch + by,
        )
        try:
            with self._writer.transaction():
                self._move(by)
                self.write()
        except StoreError:
            self._reckoning = before
            return 0.0
        self._last_step = by
        way = "forwards" if by > 0 else "backwards"
        message = "the clock has stepped %s by %s; the times of active jobs have moved with it"
        log.warning(message, way, duration.describe(abs(by)), extra={"event": "clock_stepped"})
        return by

    def write(self) -> None:
        """Inside a transaction."""
        reckoning = replace(self._reckoning, at=self._reckoning.now())
        self._writer.set_setting(_RECKONING, orjson.dumps(reckoning))

    def _resume(self, last: _Reckoning | None) -> _Reckoning:
        boot = boot_id()
        last = last or _Reckoning("", 0.0, -inf, self._reader.setting("epoch"))
        offset = last.offset if last.boot == boot else _offset()
        now, latest = _uptime() + offset, self._latest_time(last)
        # After a reboot nothing says how long it took, so only what cannot be so is a step.
        if latest > -inf and not -_LEAST_STEP < now - latest < _LONGEST_OUTAGE:
            offset, now = offset + latest - now, latest
        if last.boot != boot and latest > -inf:
            last = last.after_step(now - latest, self._reader.last_seq())
        id_epoch = last.id_epoch
        if not 0 <= (now - id_epoch) * 1000 < _LAST_MILLISECOND:  # from before steps were followed
            id_epoch = now - (self._reader.last_job_id() >> 24) / 1000
        return replace(last, boot=boot, offset=offset, id_epoch=id_epoch)

    def _latest_time(self, last: _Reckoning) -> float:
        """Of those in the store that no step has come after."""
        since = last.steps[-1][0] if last.steps else 0
        logged = "SELECT lines FROM events WHERE seq > ? ORDER BY seq DESC LIMIT 1"
        submitted = "SELECT t_submit FROM jobs WHERE state != 'INACTIVE' ORDER BY id DESC LIMIT 1"
        times = [last.at, *(moment for (moment,) in self._db.execute(submitted))]
        for (lines,) in self._db.execute(logged, (since,)):
            times += (entry["timestamp"] for entry in _entries(lines))
        return max(times)

    def _move(self, by: float) -> None:
        def moved(lines: bytes) -> bytes:
            return as_lines(
                entry | {"timestamp": entry["timestamp"] + by} for entry in _entries(lines)
            )

        self._db.create_function("moved", 1, moved)
        for change in (
            "jobs SET t_submit = t_submit + :by, t_run = t_run + :by WHERE state != 'INACTIVE'",
            f"attempts SET t_run = t_run + :by, t_end = t_end + :by WHERE job IN ({_ACTIVE})",
            f"allocations SET deadline = deadline + :by WHERE job IN ({_ACTIVE})",
            f"events SET lines = moved(lines) WHERE job IN ({_ACTIVE})",
        ):
            self._db.execute(f"UPDATE {change}", {"by": by})
        use = orjson.loads(self._reader.setting(RECENT_USE) or "{}")
        use = {user: (at + by, used) for user, (at, used) in use.items()}
        self._writer.set_setting(RECENT_USE, orjson.dumps(use))


def _entries(lines: bytes) -> list[LogEntry]:
    return [orjson.loads(line) for line in lines.splitlines()]


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _offset() -> float:
    while True:
        before, wall, after = _uptime(), time.time(), _uptime()
        if after - before < _LEAST_STEP / 10:  # Else the process was held up between the readings.
            return wall - after
