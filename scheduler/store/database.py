"""Opening the database: one owner, a known version, and commits that are really on disk."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from skerry.jobspec.errors import SkerryError

# schema-N.sql takes a database from version N - 1 to N. A released script never changes.
SCHEMA_VERSION = 1


class StoreError(SkerryError):
    """The database cannot be opened or written. Nothing was changed."""


def open_database(path: Path) -> sqlite3.Connection:
    path.touch(mode=0o600)  # It holds users' environments.
    connection = sqlite3.connect(path, isolation_level=None, timeout=0)
    connection.row_factory = sqlite3.Row
    try:
        # Exclusive locking keeps a second daemon out, and lets WAL work on NFS: it then needs no
        # shared memory.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        _migrate(connection, path)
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


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    try:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            yield
    except sqlite3.OperationalError as error:
        raise StoreError(f"cannot write to the state directory: {error}") from None


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    (found,) = connection.execute("PRAGMA user_version").fetchone()
    if found > SCHEMA_VERSION:
        raise StoreError(
            f"{path} was written by a newer Skerry (format {found}; this one reads up to "
            f"{SCHEMA_VERSION}); upgrade Skerry, or choose another --state"
        )
    for version in range(found + 1, SCHEMA_VERSION + 1):
        script = resources.files(__package__).joinpath(f"schema-{version}.sql").read_text("utf-8")
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT;")
