"""The history in the state directory of a daemon that is not running."""

from functools import cache
from pathlib import Path

import orjson

from skerry.jobspec.model import Request
from skerry.jobspec.parser import parse
from skerry.scheduler.host.state_dir import DATABASE
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.simulation import history
from skerry.scheduler.simulation.trace import Trace, TraceError
from skerry.scheduler.store.database import lock_holder
from skerry.scheduler.store.reader import JobQuery, Reader, reading


def read(directory: Path, most: int | None) -> Trace:
    """Return the jobs of the top instance. What a nested job used is part of its owner's grant."""
    path = directory.absolute() / DATABASE
    if not path.is_file():
        raise TraceError(f"it has no {DATABASE}, so it is not a daemon's state directory")
    try:
        if lock_holder(path) is not None:
            raise TraceError("a daemon is using it; name no trace, to ask that daemon")
        with reading(path) as reader:
            return _read(reader, most)
    except (StoreError, OSError) as error:
        raise TraceError(str(error)) from None


def _read(reader: Reader, most: int | None) -> Trace:
    jobs, jobspec_ids, query = list[object](), dict[str, int](), JobQuery(10_000, parent=0)
    while page := reader.jobs(query):
        query = query._replace(before=page[-1].id)
        jobspec_ids |= {job.public["id"]: job.jobspec_id for job in page}
        jobs += [{**job.public, "placement": []} for job in page]  # Its jobspec says more.

    @cache
    def stored_request(jobspec_id: int) -> Request:
        return parse(orjson.loads(reader.document(jobspec_id))).request

    return history.read(jobs, most, lambda id: stored_request(jobspec_ids[id]))
