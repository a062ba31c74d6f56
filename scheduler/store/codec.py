"""A job's attributes, to and from its row.

The keys and the defaults here are part of the stored format, and do not follow the model's.
"""

import sqlite3
from functools import lru_cache

import orjson

from skerry.jobspec.model import Retry
from skerry.scheduler.model.job import JobAttributes, SharedFile

# The column `terms` holds what has no column of its own, unless it has this value.
_DEFAULTS: dict[str, object] = {
    "nested": False,
    "depends": False,
    "retry": (0, ("failure", "node-loss"), 1.0),
    "preemptible_after": None,
    "call": 0,
    "max_running": 0,
    "together": None,
    "grace": None,
    "waits": False,
    "shared_files": [],
}


@lru_cache(maxsize=1024)
def encode_attributes(attributes: JobAttributes) -> bytes | None:
    """Return the value of the column `terms`. It is None for most jobs."""
    fields = {
        "nested": attributes.nested,
        "depends": attributes.depends,
        "retry": (attributes.retry.times, attributes.retry.on, attributes.retry.delay),
        "preemptible_after": attributes.preemptible_after,
        "call": attributes.submission_id,
        "max_running": attributes.max_running,
        "together": attributes.together,
        "grace": attributes.grace,
        "waits": attributes.waits,
        "shared_files": [(file.stream, file.number, file.jobs) for file in attributes.shared_files],
    }
    unusual = {key: value for key, value in fields.items() if value != _DEFAULTS[key]}
    return orjson.dumps(unusual) if unusual else None


def attributes_of(row: sqlite3.Row) -> JobAttributes:
    """Decode the attributes in a row of `jobs`. Equal ones mostly share an object."""
    return _decode(row["user"], row["name"], row["parent"] or 0, row["queue"], row["terms"])


@lru_cache(maxsize=1024)
def _decode(
    user: str, name: str, parent: int, queue: str | None, terms: bytes | None
) -> JobAttributes:
    fields = _DEFAULTS | orjson.loads(terms or "{}")
    times, on, delay = fields["retry"]
    files = [SharedFile(stream=s, number=n, jobs=jobs) for s, n, jobs in fields["shared_files"]]
    return JobAttributes(
        user=user,
        name=name,
        parent=parent,
        queue=queue,
        nested=fields["nested"],
        depends=fields["depends"],
        retry=Retry(times=times, on=tuple(on), delay=delay),
        preemptible_after=fields["preemptible_after"],
        submission_id=fields["call"],
        max_running=fields["max_running"],
        together=fields["together"],
        grace=fields["grace"],
        waits=fields["waits"],
        shared_files=tuple(files),
    )
