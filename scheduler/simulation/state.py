"""The history in the state directory of a daemon that is not running."""

import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import orjson

from skerry.jobspec import jobid
from skerry.jobspec.model import Request
from skerry.jobspec.parse import parse
from skerry.scheduler.host.state_dir import DATABASE
from skerry.scheduler.simulation import history
from skerry.scheduler.simulation.trace import Trace, TraceError
from skerry.scheduler.store.database import SCHEMA_VERSION
from skerry.scheduler.store.reader import Reader

_COLUMNS = ("name", "user", "t_submit", "t_run", "t_inactive", "duration", "urgency")


def read(directory: Path, most: int | None) -> Trace:
    path = directory.absolute() / DATABASE
    if not path.is_file():
        raise TraceError(f"it has no {DATABASE}, so it is not a daemon's state directory")
    # Even a reader leaves files beside a database, unless it is told that nothing changes. But
    # then it ignores the log, which a daemon that runs, or was killed, has there.
    mode = "mode=ro" if path.with_name(f"{DATABASE}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=0)) as database:
            return _read(database, most)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise TraceError("a daemon is using it; name no trace, to ask that daemon") from None
        raise TraceError(f"cannot read {DATABASE}: {error}") from None


def _read(database: sqlite3.Connection, most: int | None) -> Trace:
    database.row_factory = sqlite3.Row
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if not 1 <= version <= SCHEMA_VERSION:
        raise TraceError(
            f"{DATABASE} has format {version}, and this Skerry reads 1 to {SCHEMA_VERSION}"
        )
    reader = Reader(database)
    # What a nested job used is part of its owner's grant. Format 1 had no nesting.
    at_the_top = "WHERE parent IS NULL" if version > 1 else ""
    sql = f"SELECT id, jobspec, {', '.join(_COLUMNS)} FROM jobs {at_the_top} ORDER BY id DESC"
    rows = {jobid.encode(row["id"]): row for row in database.execute(sql)}
    jobs = [{"id": id} | {column: row[column] for column in _COLUMNS} for id, row in rows.items()]

    @cache
    def stored_request(jobspec_id: int) -> Request:
        return parse(orjson.loads(reader.document(jobspec_id))).request

    return history.read(jobs, most, lambda id: stored_request(rows[id]["jobspec"]))
