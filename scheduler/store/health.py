"""Whether the state directory is fit to take new jobs and to start any, and if not, why.

SQLite goes on writing to files that have been deleted or moved. So besides a full disk, the daemon
must notice a database that is no longer where a restart would look, and put it back if it can.
At its start it must notice one that was restored.
"""

import ctypes
import logging
import os
import secrets
import sqlite3
import struct
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.database import BACKUP_MARK, Database
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.writer import Writer

log = logging.getLogger(__name__)

RESTORED = "restored"  # the names of settings
_GENERATION = "tenure"
_NOTE = "generation"

# From statx(2).
_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX = struct.Struct("I76xqI164x")  # the mask, and the time of birth

# Calls of `mend` that leave a missing file alone, so that an `rm -r` can finish.
_MISSES_ALLOWED = 2


class _Generation(NamedTuple):
    """The database as of one start or stop."""

    series: str  # A restore begins a new one, so that trying a backup out harms no original.
    number: int
    is_open: bool
    directory: str
    inode: int
    birth: int | None


class Generations:
    """Records each start and stop of a daemon, to tell a restored database from the last one.

    A restored one has jobs waiting that may have run since, and tokens that may have been revoked.
    Any of three things gives it away, and a restart, a reboot or a rename does none of them:

    - it has the mark that a backup gets;
    - it says that a daemon has it open, and is not the file which that daemon had;
    - its generation, which counts starts and stops, is behind a note that was left outside it.
    """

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


class StoreHealth:
    """Watches the disk and the database's files, and logs when trouble begins and ends."""

    def __init__(self, database: Database, runtime_dir: Path) -> None:
        self.trouble: str | None = None  # as of the last check or commit
        self._db, self._path, self._log = database, database.path, database.log_path
        self._names = str(self._path), str(self._log)  # A Path costs each commit four more calls.
        self._log_size = 0  # as `_why_misplaced` last found it
        self._generations = Generations(database, runtime_dir)
        self._generations.begin()
        self._remember_files()  # After a write, so that there is a log.
        self._misplaced: str | None = None
        self._full: str | None = None
        self._failure: str | None = None  # of the last commit that had to be made
        self._times_missed = 0

    def check(self) -> str | None:
        """Return what keeps new jobs out, other than a commit that has failed."""
        self._misplaced, self._full = self._why_misplaced(), None
        if not self._misplaced and not self._db.reserve.refill(self._log_size):
            self._full = f"the disk that holds {self._path.parent} is full"
        if self.trouble or self._misplaced or self._full:
            self._update_trouble()
        return self._misplaced or self._full

    def check_place(self) -> None:
        """Raise StoreError if, at the last check, a restart would have missed what is written."""
        if self._misplaced:
            raise StoreError(self._misplaced)

    def note_commit(self, failure: StoreError | None) -> None:
        self._failure = str(failure) if failure else None
        self._update_trouble()

    def mend(self) -> None:
        """Write deleted files again. Call it now and then; after an error the daemon must stop."""
        self._db.reserve.recheck()
        self._times_missed = self._times_missed + 1 if self._why_misplaced() else 0
        if self._times_missed > _MISSES_ALLOWED and self._write_files_again():
            message = "%s or its log was deleted, and has been written again, without jobs' output"
            log.warning(message, self._path, extra={"event": "store_rewritten"})

    def close(self) -> None:
        if not self._why_misplaced():
            with suppress(StoreError):
                self._generations.end()
        os.close(self._handle)

    def _update_trouble(self) -> None:
        trouble = self._misplaced or self._full or self._failure
        if trouble and trouble != self.trouble:
            message = "%s; no job is accepted or started until that is mended"
            log.error(message, trouble, extra={"event": "store_failing"})
        elif self.trouble and not trouble:
            log.info("the state directory can be written again", extra={"event": "store_mended"})
        self.trouble = trouble

    def _why_misplaced(self) -> str | None:
        if not _stat_if_same(self._names[0], self._file):
            if os.path.lexists(self._path):
                return (
                    f"{self._path} has been replaced by another file; "
                    "put it back, or restart the daemon to use the new one"
                )
            if self._is_deleted():
                return f"{self._path} has been deleted, and is not yet written again"
            return (
                f"{self._path} has been deleted or moved; "
                "put it back, or restart the daemon with the --state where it now is"
            )
        if not (log_file := _stat_if_same(self._names[1], self._log_file)):
            return f"{self._log} has been deleted or replaced, and is not yet written again"
        self._log_size = log_file.st_size
        return None

    def _write_files_again(self) -> bool:
        """Write again what has been deleted, and return whether that was done.

        A database that was moved is left alone: another daemon could serve it, and both run its
        jobs.
        """
        if _stat_if_same(self._names[0], self._file):
            is_mended = self._begin_a_new_log()
        else:
            is_gone = self._is_deleted() and not os.path.lexists(self._path)
            is_mended = is_gone and self._write_database_again()
        if is_mended:
            self._db.execute("SELECT 1 FROM settings").fetchall()  # This opens the new log.
            os.close(self._handle)
            self._remember_files()
        return is_mended

    def _begin_a_new_log(self) -> bool:
        try:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._log.unlink(missing_ok=True)  # It would be another database's.
            self._db.execute("PRAGMA journal_mode = MEMORY").fetchall()  # The lock is kept.
        except (OSError, sqlite3.OperationalError):
            return False
        self._db.execute("PRAGMA journal_mode = WAL").fetchall()
        return True

    def _write_database_again(self) -> bool:
        state = self._path.parent
        try:
            state.mkdir(0o700, parents=True, exist_ok=True)
            self._db.lock_again()
            self._copy_into_place()
        except (OSError, sqlite3.OperationalError, SkerryError):
            return False
        self._db.reconnect()
        with suppress(OSError):
            state_dir.write_secrets_again(state)
        return True

    def _copy_into_place(self) -> None:
        with tempfile.NamedTemporaryFile(dir=self._path.parent, prefix=".skerry-") as partial:
            self._generations.move_to(Path(partial.name))
            with closing(sqlite3.connect(partial.name)) as copy:
                copy.execute("PRAGMA journal_mode = OFF")
                self._db.backup(copy)
            os.fsync(partial)
            if not os.path.lexists(self._path):
                self._log.unlink(missing_ok=True)
            os.link(partial.name, self._path)  # Unlike a rename, it replaces nothing.

    def _is_deleted(self) -> bool:
        try:
            # NFS and FUSE only rename a file that is deleted while it is open.
            name = Path(f"/proc/self/fd/{self._handle}").readlink().name
            return os.fstat(self._handle).st_nlink == 0 or name.startswith((".nfs", ".fuse_hidden"))
        except OSError:  # Another client of a network file system has deleted it, with its pages.
            return False

    def _remember_files(self) -> None:
        # Closing any other kind of descriptor would drop SQLite's lock.
        self._handle = os.open(self._path, os.O_PATH)
        self._file, self._log_file = os.fstat(self._handle), self._log.stat()


def _stat_if_same(path: str, file: os.stat_result) -> os.stat_result | None:
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return found if found.st_ino == file.st_ino and found.st_dev == file.st_dev else None
