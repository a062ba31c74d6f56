"""Database files: the stored one of each format, and a look into one that no daemon has open."""

import sqlite3
from contextlib import closing
from pathlib import Path

from skerry.scheduler.store.migrations import SCHEMA_VERSION

HERE = Path(__file__).parent
FORMATS = range(1, SCHEMA_VERSION + 1)


def rows_in(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        tables = ["jobs", "jobspecs", "events", "grants", "tags", "idempotency"]
        return {t: database.execute(f"SELECT count(*) FROM {t}").fetchone()[0] for t in tables}
