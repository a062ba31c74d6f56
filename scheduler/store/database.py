"""Opening the database: one owner, a known version, and commits that are really on disk."""

import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import resources
from pathlib import Path

from skerry.scheduler.host.state_lock import NO_LOCKS, StateLock
from skerry.scheduler.model.errors import StoreError

# To change the schema, raise this and add migrations/N.sql. A released script never changes.
SCHEMA_VERSION = 3
LARGEST_ID = 2**63 - 1  # SQLite's largest integer; job ids reach it after 17 years
OLDEST_SQLITE = 3, 26, 0  # that of RHEL 8; the tests run under it
BACKUP_MARK = "backup"  # the name of a setting

_CHANGE_COUNTER = slice(24, 28)  # in SQLite's header


class _Database(sqlite3.Connection):
    """It holds its directory's lock until it is closed."""

    def __init__(self, path: Path, lock: StateLock) -> None:
        # Only a backup uses the connection from another thread.
        super().__init__(path, isolation_level=None, timeout=0, check_same_thread=False)
        self.lock, self.row_factory = lock, sqlite3.Row

    def close(self) -> None:
        self.lock.confirm()  # Closing writes too.
        super().close()
        self.lock.close()


def open_database(path: Path) -> sqlite3.Connection:
    check_sqlite()
    with ExitStack() as undo:
        lock = StateLock(path.parent, "daemon")
        undo.callback(lock.close)
        if not path.exists():
            path.touch(mode=0o600)  # It holds users' environments.
        with path.open("rb") as file:  # Closing it later would drop SQLite's lock.
            changes = int.from_bytes(file.read(_CHANGE_COUNTER.stop)[_CHANGE_COUNTER])
        connection = _Database(path, lock)
        undo.callback(connection.close)
        try:
            _configure(connection)
            report_torn_log(connection, path)
            _mark_old_backup(connection, changes)
            migrate(connection, path, scripts())
        except sqlite3.Error as error:
            raise _explain(error, path) from None
        undo.pop_all()
    return connection


def lock_again(connection: sqlite3.Connection, state: Path) -> None:
    """For a directory whose database has been deleted, perhaps along with the lock's file."""
    assert isinstance(connection, _Database), "it was not made by open_database"
    connection.lock.close()  # First, since that ends all of this process's locks on the file.
    connection.lock = StateLock(state, "daemon")


def reconnect(connection: sqlite3.Connection, path: Path) -> None:
    """The same object, which everyone holds, then stands for the file that is now at `path`."""
    assert isinstance(connection, _Database), "it was not made by open_database"
    try:
        _Database.__init__(connection, path, connection.lock)
        _configure(connection)
    except sqlite3.Error as error:
        raise _explain(error, path) from None


def _configure(connection: sqlite3.Connection) -> None:
    # Exclusive locking lets WAL work on NFS: it then needs no shared memory.
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")


def _mark_old_backup(connection: sqlite3.Connection, changes: int) -> None:
    """Backups of formats 1 and 2 have no mark, and the first write wipes out what tells them.

    SQLite starts a backup's counts of changes, to the file and to its schema, at 1. Making the
    tables raises the second, and a daemon that has made a restored file grow raises the first.
    """
    version, schema_changes = connection.execute(
        "SELECT * FROM pragma_user_version, pragma_schema_version"
    ).fetchone()
    if version in (1, 2) and changes == schema_changes == 1:
        connection.execute("REPLACE INTO settings VALUES (?, 'marked')", (BACKUP_MARK,))


def check_sqlite() -> None:
    """Raises StoreError if this Python's SQLite will not do."""
    if sqlite3.sqlite_version_info >= OLDEST_SQLITE:
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(":memory:")) as trial:
            trial.execute("SELECT * FROM json_each('[]')")
            return
    raise StoreError(
        f"Skerry needs SQLite {'.'.join(map(str, OLDEST_SQLITE))} or later, with its JSON "
        f"functions, and this Python has {sqlite3.sqlite_version}; use another Python, such as "
        "conda-forge's"
    )


def _explain(error: sqlite3.Error, path: Path) -> StoreError:
    if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
        return StoreError(
            f"another daemon is using {path.parent}; stop it, or choose another --state"
        )
    if error.sqlite_errorcode in (sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK):
        return StoreError(f"cannot lock {path}; {NO_LOCKS}")
    return StoreError(f"cannot open {path}: {error}")


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    try:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            yield
            if isinstance(connection, _Database):
                connection.lock.confirm()
    except sqlite3.OperationalError as error:
        raise StoreError(f"cannot write to the state directory: {error}") from None


def migrate(connection: sqlite3.Connection, path: Path, steps: Sequence[str]) -> None:
    """Script n takes a database from version n to n + 1, wholly or not at all."""
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found > len(steps):
        raise StoreError(
            f"{path} was written by a newer Skerry (format {found}; this one reads up to "
            f"{len(steps)}); upgrade Skerry, or choose another --state"
        )
    for version, script in enumerate(steps[found:], found + 1):
        with connection:
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {version};")


def scripts() -> list[str]:
    folder = resources.files(__package__) / "migrations"
    return [(folder / f"{n}.sql").read_text("utf-8") for n in range(1, SCHEMA_VERSION + 1)]


log = logging.getLogger(__name__)

# From SQLite's file format. A frame with other salts than the header's is from an earlier lap.
_HEADER, _HEADER_SALTS = 32, slice(16, 24)
_FRAME_HEADER, _FRAME_SALTS = 24, slice(8, 16)


def report_torn_log(connection: sqlite3.Connection, database: Path) -> None:
    """Call this before the first write, which would cover the traces."""
    path = database.with_name(f"{database.name}-wal")
    with suppress(FileNotFoundError, sqlite3.OperationalError):  # A full disk refuses checkpoints.
        _, valid_frames, _ = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        (page_size,) = connection.execute("PRAGMA page_size").fetchone()
        if _is_torn(path, valid_frames, _FRAME_HEADER + page_size):
            log.warning(
                "%s has a damaged end, which was dropped. After a crash that is a write that was "
                "never confirmed; if the disk lost data, the latest changes may be missing",
                path,
            )
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _is_torn(path: Path, valid_frames: int, frame_size: int) -> bool:
    with path.open("rb") as file:
        header = file.read(_HEADER)
        file.seek(_HEADER + valid_frames * frame_size)
        dropped = file.read(_FRAME_HEADER)
    if 0 < len(header) < _HEADER or 0 < len(dropped) < _FRAME_HEADER:
        return True
    return bool(dropped) and dropped[_FRAME_SALTS] in (header[_HEADER_SALTS], bytes(8))
