"""Telling a database that was restored from the one that the last daemon left.

A restored one has jobs waiting that may have run since, and tokens that may have been revoked.
Any of three things gives it away, and a restart, a reboot or a rename does none of them:

- it has the mark that a backup gets;
- it says that a daemon has it open, and is not the file which that daemon had;
- its generation, which counts starts and stops, is behind a note that was left outside it.
"""

import ctypes
import os
import secrets
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.database import BACKUP_MARK, Database
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.writer import Writer

RESTORED = "restored"  # the names of settings
_GENERATION = "tenure"
_NOTE = "generation"

# From statx(2).
_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX = struct.Struct("I76xqI164x")  # the mask, and the time of birth


class _Generation(NamedTuple):
    """The database as of one start or stop."""

    series: str  # A restore begins a new one, so that trying a backup out harms no original.
    number: int
    is_open: bool
    directory: str
    inode: int
    birth: int | None


class Generations:
    """Records each start and stop of a daemon, in the database and in notes outside it."""

    def __init__(self, database: Database, runtime_dir: Path) -> None:
        self._db, self._path, self._runtime_dir = database, database.path, runtime_dir
        self._reader, self._writer = Reader(database), Writer(database)
        stored = self._reader.setting(_GENERATION)
        self._last = _Generation(*orjson.loads(stored)) if stored else None

    def begin(self) -> None:
        """Record a start. A restored database's active jobs and tokens become unconfirmed."""
        why = self._restored_from()
        try:
            self._record(self._path, is_open=True, restored_from=why)
        except StoreError:
            if why:  # Else a daemon that cannot write can still be asked why, and can stop jobs.
                raise

    def move_to(self, file: Path) -> None:
        """Record that the copy which is about to be made in `file` is to be the real database."""
        self._record(file, is_open=True)

    def end(self) -> None:
        """Record a stop."""
        self._record(self._path, is_open=False)

    def _record(self, file: Path, *, is_open: bool, restored_from: str | None = None) -> None:
        """Store the next generation, and then leave the notes: one that is behind does no harm."""
        last = None if restored_from else self._last
        series, number = (last.series, last.number + 1) if last else (secrets.token_hex(8), 1)
        directory = os.fsencode(file.parent).decode(errors="replace")
        new = _Generation(series, number, is_open, directory, file.stat().st_ino, _birth(file))

        def write() -> None:
            if restored_from:
                self._writer.set_setting(RESTORED, restored_from)
                self._writer.set_setting(BACKUP_MARK, None)
                self._writer.doubt_everything()
            self._writer.set_setting(_GENERATION, orjson.dumps(tuple(new)))

        self._db.transact(write)
        self._last = new
        for path in self._path.with_name(_NOTE), self._runtime_note(new):
            with suppress(OSError):
                path.touch(0o600)
                path.write_text(f"{series} {number}\n", "ascii")

    def _restored_from(self) -> str | None:
        last = self._last
        if self._reader.setting(BACKUP_MARK):
            return "a backup"
        if last and last.is_open and not _is_same_file(last, self._path):
            return "a copy that was made while a daemon had it open"
        own = _read_note(self._path.with_name(_NOTE))
        notes = [own]
        if last:
            notes += map(_read_note, (Path(last.directory, _NOTE), self._runtime_note(last)))
            if any(note and note[0] == last.series and note[1] > last.number for note in notes):
                return "an earlier copy"
        return "an earlier copy" if own and own[0] != (last and last.series) else None

    def _runtime_note(self, generation: _Generation) -> Path:
        """Return the note that outlasts a rollback of the state directory, though not a reboot."""
        return self._runtime_dir / f"{generation.series}.{_NOTE}"


def _read_note(path: Path) -> tuple[str, int] | None:
    try:
        series, number = path.read_text("ascii").split()
        return series, int(number)
    except (OSError, ValueError):
        return None


def _is_same_file(generation: _Generation, file: Path) -> bool:
    # A copy often gets the inode of a file just deleted, but it cannot get its time of birth.
    birth = _birth(file)
    if birth and generation.birth:
        return birth == generation.birth
    return file.stat().st_ino == generation.inode


def _birth(file: Path) -> int | None:
    """Return when the file was made, in nanoseconds, if libc and the file system know."""
    statx, answer = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if statx is None or statx(_AT_FDCWD, os.fsencode(file), 0, _STATX_BTIME, answer):
        return None
    mask, seconds, nanoseconds = _STATX.unpack(answer.raw)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None
