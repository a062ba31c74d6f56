"""What the page shows of a job beyond the API: its ties to others, and the end of its output."""

import os
from pathlib import Path
from typing import Any

from skerry.jobspec import jobid
from skerry.jobspec.workflow import JOB_SCHEMES
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.records import JobRecord

_MOST_NAMED = 50
_TAIL_BYTES = 64 << 10


def ties(reader: Reader, job: JobRecord) -> dict[str, Any]:
    """Its reason tells anyone as much while it waits."""
    terms = job.attributes
    awaited = reader.dependencies(job.jobspec_id) if terms.depends else []
    members = reader.group_members(terms.submission_id, _MOST_NAMED) if terms.together else []
    return {
        "dependencies": [
            {"scheme": scheme, "job": jobid.encode(int(value))}
            if scheme in JOB_SCHEMES
            else {"scheme": scheme, "time": value or None}
            for scheme, value in awaited[:_MOST_NAMED]
        ],
        "more_dependencies": len(awaited[_MOST_NAMED:]),
        "group": jobid.encode_all(members),
    }


def tail(path: Path, after: int) -> tuple[int, bytes]:
    """An offset and the bytes from there. It skips ahead, so no job can flood a page."""
    try:
        with path.open("rb", buffering=0) as file:
            offset = max(after, file.seek(0, os.SEEK_END) - _TAIL_BYTES)
            return offset, os.pread(file.fileno(), _TAIL_BYTES, offset)
    except FileNotFoundError:  # The job has not started.
        return after, b""
