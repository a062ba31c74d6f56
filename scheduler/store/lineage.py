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
import sqlite3
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.database import BACKUP_MARK
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.reserve import insist, path_of
from skerry.scheduler.store.writer import Writer

RESTORED = "restored"  # the names of settings
_TENURE = "tenure"
_NOTE = "generation"

# From statx(2).
_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX = struct.Struct("I76xqI164x")  # the mask, and the time of birth


class _Tenure(NamedTuple):
    lineage: str  # A restore begins a new one, so that trying a backup out harms no original.
    generation: int
    is_open: bool
    directory: str
    inode: int
    birth: int | None


class Lineage:
    def __init__(self, database: sqlite3.Connection, runtime: Path) -> None:
        self._db, self._runtime = database, runtime
        self._reader, self._writer = Reader(database), Writer(database)
        self._path = path_of(database)
        stored = self._reader.setting(_TENURE)
        self._tenure = _Tenure(*orjson.loads(stored)) if stored else None

    def begin(self) -> None:
        """If the database was restored, its active jobs and its tokens become unconfirmed."""
        why = self._why_stale()
        tenure = self._next(self._path, is_open=True, is_new=bool(why))

        def write() -> None:
            if why:
                self._writer.set_setting(RESTORED, why)
                self._writer.doubt_everything()
            self._writer.set_setting(BACKUP_MARK, None)
            self._store(tenure)

        try:
            insist(self._db, write)
        except StoreError:
            if why:
                raise
        else:  # A daemon that cannot write can still be asked why, and can stop jobs.
            self._leave_notes(tenure)

    def move_to(self, file: Path) -> None:
        """The database is about to be copied there, and that copy is to be the real one."""
        tenure = self._next(file, is_open=True)
        insist(self._db, lambda: self._store(tenure))
        self._leave_notes(tenure)

    def end(self) -> None:
        tenure = self._next(self._path, is_open=False)
        insist(self._db, lambda: self._store(tenure))
        self._leave_notes(tenure)

    def _why_stale(self) -> str | None:
        last = self._tenure
        if self._reader.setting(BACKUP_MARK):
            return "a backup"
        if last and last.is_open and not _is_same_file(last, self._path):
            return "a copy that was made while a daemon had it open"
        own = _read_note(self._path.with_name(_NOTE))
        notes = [own]
        if last:
            notes += map(_read_note, (Path(last.directory, _NOTE), self._runtime_note(last)))
            if any(
                note and note[0] == last.lineage and note[1] > last.generation for note in notes
            ):
                return "an earlier copy"
        return "an earlier copy" if own and own[0] != (last and last.lineage) else None

    def _next(self, file: Path, *, is_open: bool, is_new: bool = False) -> _Tenure:
        last = None if is_new else self._tenure
        lineage, generation = last[:2] if last else (secrets.token_hex(8), 0)
        directory = os.fsencode(file.parent).decode(errors="replace")
        return _Tenure(
            lineage, generation + 1, is_open, directory, file.stat().st_ino, _birth(file)
        )

    def _store(self, tenure: _Tenure) -> None:
        self._writer.set_setting(_TENURE, orjson.dumps(tuple(tenure)))

    def _leave_notes(self, tenure: _Tenure) -> None:
        """After the commit: a note that is behind, or missing, accuses nothing."""
        self._tenure = tenure
        for path in self._path.with_name(_NOTE), self._runtime_note(tenure):
            with suppress(OSError):
                path.touch(0o600)
                path.write_text(f"{tenure.lineage} {tenure.generation}\n", "ascii")

    def _runtime_note(self, tenure: _Tenure) -> Path:
        """This one outlasts a rollback of the whole state directory, though not a reboot."""
        return self._runtime / f"{tenure.lineage}.{_NOTE}"


def _read_note(path: Path) -> tuple[str, int] | None:
    try:
        lineage, generation = path.read_text("ascii").split()
        return lineage, int(generation)
    except (OSError, ValueError):
        return None


def _is_same_file(tenure: _Tenure, file: Path) -> bool:
    """A copy often gets the inode of a file just deleted, but it cannot get its time of birth."""
    birth = _birth(file)
    return birth == tenure.birth if birth and tenure.birth else file.stat().st_ino == tenure.inode


def _birth(file: Path) -> int | None:
    """In nanoseconds, if the C library and the file system tell."""
    statx, answer = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if statx is None or statx(_AT_FDCWD, os.fsencode(file), 0, _STATX_BTIME, answer):
        return None
    mask, seconds, nanoseconds = _STATX.unpack(answer.raw)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None
