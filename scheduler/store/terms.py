"""A job's terms, to and from its row."""

import sqlite3
from functools import lru_cache
from typing import Any

import orjson

from skerry.jobspec.model import Retry
from skerry.scheduler.model.job import JobAttributes, SharedFile

_IN_COLUMNS = 4  # the first fields have a column each
_DEFAULTS = JobAttributes()[_IN_COLUMNS:]


def encode(terms: JobAttributes) -> bytes | None:
    if terms[_IN_COLUMNS:] == _DEFAULTS:
        return None
    fields = zip(JobAttributes._fields[_IN_COLUMNS:], terms[_IN_COLUMNS:], _DEFAULTS, strict=True)
    stored = {
        name.replace("submission_id", "call"): own for name, own, usual in fields if own != usual
    }
    return orjson.dumps(stored, default=list)


def terms_of(row: sqlite3.Row) -> JobAttributes:
    return _decode(row["user"], row["name"], row["parent"], row["queue"], row["terms"])


@lru_cache(maxsize=1024)
def _decode(
    user: str, name: str, parent: int, queue: str | None, rest: bytes | None
) -> JobAttributes:
    if rest is None:
        return JobAttributes(user, name, parent or 0, queue)
    fields: dict[str, Any] = orjson.loads(rest)
    fields["submission_id"] = fields.pop("call", 0)
    if retry := fields.get("retry"):
        fields["retry"] = Retry(retry[0], tuple(retry[1]), *retry[2:])
    fields["shared_files"] = tuple(map(SharedFile._make, fields.get("shared_files", ())))
    return JobAttributes(user, name, parent or 0, queue, **fields)
