"""Finding the job that a path names, and deciding whether the caller may see inside it."""

import sqlite3

from fastapi import Request

from skerry.api.server.auth import caller_of
from skerry.api.server.exchange import daemon_of
from skerry.api.server.problems import ProblemError
from skerry.jobspec import jobid
from skerry.jobspec.errors import FormatError
from skerry.jobspec.wording import quote


def any_job(request: Request, id: str) -> sqlite3.Row:
    try:
        row = daemon_of(request).reader.job(jobid.decode(id))
    except FormatError as error:
        raise ProblemError(404, str(error)) from None
    if row is None:
        raise ProblemError(404, f"there is no job {quote(id)}")
    return row


def owned_job(request: Request, id: str) -> sqlite3.Row:
    """The job, if the caller is its owner or an admin."""
    row, caller = any_job(request, id), caller_of(request)
    if not caller.is_admin and caller.user.name != row["user"]:
        raise ProblemError(403, f"job {id} belongs to {row['user']}; ask them or an admin")
    return row
