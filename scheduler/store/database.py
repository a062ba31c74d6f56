"""Opening the database: one owner, a known version, and commits that are really on disk."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.store.torn_log import report_torn_log

# To change the schema, raise this and add schema-N.sql. A released script never changes.
SCHEMA_VERSION = 2
LARGEST_ID = 2**63 - 1  # SQLite's largest integer; job ids reach it after 17 years


class StoreError(SkerryError):
    """The database cannot be opened or written. Nothing was changed."""


def open_database(path: Path) -> sqlite3.Connection:
    if not path.exists():
        path.touch(mode=0o600)  # It holds users' environments.
    # Only a backup uses the connection from another thread.
    connection = sqlite3.connect(path, isolation_level=None, timeout=0, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    try:
        # Exclusive locking keeps a second daemon out, and lets WAL work on NFS: it then needs no
        # shared memory.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        report_torn_log(connection, path)
        migrate(connection, path, scripts())
    except sqlite3.Error as error:
        connection.close()
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise StoreError(
                f"another daemon is using {path.parent}; stop it, or choose another --state"
            ) from None
        raise StoreError(f"cannot open {path}: {error}") from None
    except StoreError:
        connection.close()
        raise
    return connection


class Whereabouts:
    """SQLite goes on writing to a file that has been deleted, which no restart would find."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._path = Path(connection.execute("PRAGMA database_list").fetchone()[2])
        self._inode = self._path.stat().st_ino

    def check(self) -> None:
        with suppress(OSError):
            if self._path.stat().st_ino == self._inode:
                return
        raise StoreError(
            f"{self._path} has been deleted or moved, so a new job would not survive a restart; "
            "put it back, or let the jobs end and restart the daemon"
        )


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    try:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            yield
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
    folder = resources.files(__package__)
    return [(folder / f"schema-{n}.sql").read_text("utf-8") for n in range(1, SCHEMA_VERSION + 1)]
