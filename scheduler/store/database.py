"""The SQLite connection: one owner, a known format, and commits that are really on disk."""

import fcntl
import logging
import sqlite3
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from typing import TypeVar

from skerry.scheduler.host.state_lock import NO_LOCKS, StateLock
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.migrations import migrate, pragmas
from skerry.scheduler.store.reserve import LOG_HEADER, PIECE, Reserve

log = logging.getLogger(__name__)

LARGEST_ID = 2**63 - 1  # SQLite's largest integer; job ids reach it after 17 years
OLDEST_SQLITE = 3, 26, 0  # that of RHEL 8; the tests run under it
BACKUP_MARK = "backup"  # the name of a setting

# From SQLite's file formats. A frame with other salts than the log's is from an earlier lap.
_HEADER, _JOURNAL_KIND, _CHANGE_COUNTER = 100, slice(18, 19), slice(24, 28)
_LOG_SALTS, _FRAME_HEADER, _FRAME_SALTS = slice(16, 24), 24, slice(8, 16)
_FLOCK = struct.Struct("hhqqi4x")

_Result = TypeVar("_Result")


class Database(sqlite3.Connection):
    """A connection that holds its directory's lock and its reserve of space until it is closed."""

    def __init__(self, path: Path, lock: StateLock) -> None:
        # Only a backup uses the connection from another thread.
        super().__init__(path, isolation_level=None, timeout=0, check_same_thread=False)
        self.path, self.log_path, self.lock = path, path.with_name(f"{path.name}-wal"), lock
        self.reserve, self.row_factory = Reserve(self.log_path), sqlite3.Row

    def transact(self, write: Callable[[], _Result], *, may_use_reserve: bool = True) -> _Result:
        """Commit what `write` writes, or raise StoreError and change nothing.

        While that fails, `write` is called again with more of the reserve.
        """
        piece = 0
        while True:
            try:
                with self:
                    self.execute("BEGIN IMMEDIATE")
                    result = write()
                    self.lock.confirm()
                return result
            except sqlite3.OperationalError as error:
                if not may_use_reserve or (piece and not self.reserve.release(piece)):
                    raise StoreError(f"cannot write to the state directory: {error}") from None
            piece = 2 * (piece or PIECE)
            # After a checkpoint, SQLite writes over its log from the start, which needs no space.
            with suppress(sqlite3.OperationalError):
                self.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def staging(self, *, is_large: bool) -> AbstractContextManager[None]:
        """Shorten commits that count only once a later one has been made.

        That one flushes them too, or, if they are large, copies them out of the log.
        """
        return pragmas(self, {"wal_autocheckpoint": 0} if is_large else {"synchronous": 1})

    def reconnect(self) -> None:
        """Make this object, which everyone holds, stand for the file that is now at its path."""
        path = self.path  # Connecting again clears every attribute.
        try:
            Database.__init__(self, path, self.lock)
            _configure(self)
        except sqlite3.Error as error:
            raise _explain(error, path) from None

    def lock_again(self) -> None:
        """Lock a directory that has lost its database, and perhaps the lock's file with it."""
        self.lock.close()  # First, since that ends all of this process's locks on the file.
        self.lock = StateLock(self.path.parent, "daemon")

    def close(self) -> None:
        self.lock.confirm()  # Closing writes too.
        with self.reserve.keeping_log():
            super().close()
        self.lock.close()


def open_database(path: Path) -> Database:
    """Lock the directory, open or create the database, and bring it to the current format."""
    check_sqlite()
    with ExitStack() as undo:
        lock = undo.enter_context(closing(StateLock(path.parent, "daemon")))
        if not path.exists():
            path.touch(mode=0o600)  # It holds users' environments.
        with path.open("rb") as file:  # Closing it later would drop SQLite's lock.
            header = file.read(_HEADER)
        database = undo.enter_context(closing(Database(path, lock)))
        database.reserve.reuse_log(is_wanted=header[_JOURNAL_KIND] == b"\2")
        try:
            _configure(database)
            _report_torn_log(database)
            _mark_old_backup(database, int.from_bytes(header[_CHANGE_COUNTER]))
            if migrate(database, path):
                _shrink_log(database)
        except sqlite3.Error as error:
            raise _explain(error, path) from None
        undo.pop_all()
    return database


def lock_holder(path: Path) -> int | None:
    """Return the pid that has locked the database, if any. It is not positive for another host's.

    Only for a process that has not opened the database: closing the file would drop its lock.
    """
    with path.open("rb") as file:
        answer = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def format_of(path: Path) -> int:
    """Return the format of a database that is not in use, without changing any of its files."""
    try:
        # Immutable: it takes no lock, and leaves the write-ahead log as it is.
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
            return int(connection.execute("PRAGMA user_version").fetchone()[0])
    except sqlite3.Error as error:
        raise StoreError(f"{path} cannot be read: {error}") from None


def check_sqlite() -> None:
    """Raise StoreError if this Python's SQLite is too old, or lacks the JSON functions."""
    if sqlite3.sqlite_version_info >= OLDEST_SQLITE:
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(":memory:")) as trial:
            trial.execute("SELECT * FROM json_each('[]')")
            return
    raise StoreError(
        f"Skerry needs SQLite {'.'.join(map(str, OLDEST_SQLITE))} or later, with its JSON "
        f"functions, and this Python has {sqlite3.sqlite_version}; use another Python, such as "
        "conda-forge's"
    )


def _configure(database: Database) -> None:
    # Exclusive locking lets WAL work on NFS: it then needs no shared memory.
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = FULL")


def _shrink_log(database: Database) -> None:
    """Give back the space that a migration took. On a full disk, later checkpoints try again."""
    with suppress(sqlite3.OperationalError):
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _report_torn_log(database: Database) -> None:
    """Log a damaged end of the write-ahead log, which SQLite drops in silence.

    Call this before the first write, which would cover the traces.
    """
    with suppress(OSError, sqlite3.OperationalError):  # A full disk refuses checkpoints.
        _, valid_frames, _ = database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        (page_size,) = database.execute("PRAGMA page_size").fetchone()
        end = LOG_HEADER + valid_frames * (_FRAME_HEADER + page_size)
        with database.log_path.open("r+b") as file:
            header = file.read(LOG_HEADER)
            file.seek(end)
            if _is_torn(header, file.read(_FRAME_HEADER)):
                log.warning(
                    "%s has a damaged end, which was dropped. After a crash that is a write that "
                    "was never confirmed; if the disk lost data, the latest changes may be missing",
                    database.log_path,
                )
                # So that it is reported once. Cutting it off would free the log's reserve.
                file.seek(end)
                left = max(database.log_path.stat().st_size - end, _FRAME_HEADER)
                while left:  # A migration that was killed leaves as much as it had written.
                    left -= file.write(b"\xff" * min(left, PIECE))


def _is_torn(header: bytes, dropped: bytes) -> bool:
    if 0 < len(header) < LOG_HEADER or 0 < len(dropped) < _FRAME_HEADER:
        return True
    return bool(dropped) and dropped[_FRAME_SALTS] in (header[_LOG_SALTS], bytes(8))


def _mark_old_backup(database: Database, changes: int) -> None:
    """Mark a backup of format 1 or 2, before the first write wipes out what gives it away.

    SQLite starts a backup's counts of changes, to the file and to its schema, at 1. Making the
    tables raises the second, and a daemon that has made a restored file grow raises the first.
    """
    sql = "SELECT * FROM pragma_user_version, pragma_schema_version"
    version, schema_changes = database.execute(sql).fetchone()
    if version in (1, 2) and changes == schema_changes == 1:
        database.execute("REPLACE INTO settings VALUES (?, 'marked')", (BACKUP_MARK,))


def _explain(error: sqlite3.Error, path: Path) -> StoreError:
    if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
        message = f"another daemon is using {path.parent}; stop it, or choose another --state"
        return StoreError(message)
    if error.sqlite_errorcode in (sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK):
        return StoreError(f"cannot lock {path}; {NO_LOCKS}")
    return StoreError(f"cannot open {path}: {error}")
