"""Bringing a database to the current format. A new one goes through every format too.

To change the schema, raise SCHEMA_VERSION and add N.sql. A released step never changes.
"""

import logging
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from time import monotonic

from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.migrations import format3

log = logging.getLogger(__name__)

SCHEMA_VERSION = 3

# What follows a format's script. Each yields how many jobs it has done, and how many there are.
_CONVERSIONS: dict[int, Callable[[sqlite3.Connection], Iterator[tuple[int, int]]]] = {
    3: format3.convert
}
_REPORT_SECONDS = 2.0
_SETTINGS = {
    "cache_size": -64 << 10,  # KiB
    "secure_delete": 0,  # Some builds would write zeros over every table that is dropped.
    "temp_store": 2,  # in memory, lest a small /tmp fill up
}


def migrate(connection: sqlite3.Connection, name: Path | str) -> bool:
    """Run the steps that are due, in one transaction. Return whether it had an earlier format.

    So after a kill or a failure the database is as it was, and its own release can still open it.
    """
    (found,), to = connection.execute("PRAGMA user_version").fetchone(), SCHEMA_VERSION
    if found > to:
        raise StoreError(
            f"{name} was written by a newer Skerry (format {found}; this one reads up to {to}); "
            "upgrade Skerry, or choose another --state"
        )
    if found == to:
        return False
    try:
        with pragmas(connection, _SETTINGS), connection:
            connection.execute("BEGIN")
            for version in range(found + 1, to + 1):
                for statement in _statements(version):
                    connection.execute(statement)
                if conversion := _CONVERSIONS.get(version):
                    _report(conversion(connection), name, version)
            connection.execute(f"PRAGMA user_version = {to}")
    except sqlite3.OperationalError as error:
        if not found:
            raise
        raise StoreError(
            f"cannot bring {name} from format {found} to {to}: {error}. It is as it was. This "
            "needs free space beside it, of up to its own size"
        ) from None
    return bool(found)


def _statements(version: int) -> Iterator[str]:
    """Yield a script's statements one by one, since `executescript` would commit."""
    statement = ""
    script = (resources.files(__package__) / f"{version}.sql").read_text("utf-8")
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


def _report(progress: Iterator[tuple[int, int]], name: Path | str, version: int) -> None:
    due = 0.0
    for done, jobs in progress:
        if monotonic() >= due or done == jobs:
            due = monotonic() + _REPORT_SECONDS
            message = f"bringing %s to format %d: {done:,} of {jobs:,} jobs"
            log.warning(message, name, version, extra={"event": "store_migrating"})


@contextmanager
def pragmas(connection: sqlite3.Connection, settings: Mapping[str, int]) -> Iterator[None]:
    """Change some of SQLite's settings for a while."""
    usual = {name: connection.execute(f"PRAGMA {name}").fetchone()[0] for name in settings}
    try:
        for name, value in settings.items():
            connection.execute(f"PRAGMA {name} = {value}").fetchall()
        yield
    finally:
        for name, value in usual.items():
            connection.execute(f"PRAGMA {name} = {value}").fetchall()
