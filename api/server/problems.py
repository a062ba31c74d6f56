"""The one mapping from errors to RFC 9457 problem documents."""

import errno
from collections.abc import Mapping
from http import HTTPStatus

import orjson
from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from skerry.jobspec.errors import JobspecError, SkerryError
from skerry.scheduler.model import submission
from skerry.scheduler.model.errors import ForeignCursorError, NodeError, StoreError
from skerry.scheduler.model.views.problems import FaultView, ProblemView
from skerry.scheduler.service import errors

MEDIA_TYPE = "application/problem+json"


class UpgradeRequiredError(SkerryError):
    """The route speaks another protocol than HTTP."""


# Any other SkerryError is a 422.
_STATUSES: Mapping[type[SkerryError], int] = {
    errors.UnauthenticatedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    submission.InstanceGoneError: 409,
    NodeError: 409,
    ForeignCursorError: 410,
    submission.TooCostlyError: 413,
    UpgradeRequiredError: 426,
    errors.TooManyError: 429,
    submission.QueueFullError: 429,
    errors.BusyError: 503,
    StoreError: 507,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    426: {"Upgrade": "websocket"},
    503: {"Retry-After": "1"},
}
_SHORTAGES = errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EMFILE, errno.EBADF


def document(status: int, detail: str) -> ProblemView:
    title = HTTPStatus(status).phrase
    return {"type": "about:blank", "title": title, "status": status, "detail": detail}


def of_error(error: Exception) -> Response:
    """Return the reply to a request that raised this error, or raise it if it is our own fault."""
    if isinstance(error, ClientDisconnect):
        return response(document(400, "the request was cut off"))
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return response(document(503, f"the daemon cannot do that now: {error.strerror}"))
    if isinstance(error, RuntimeError) and error.args == ("can't start new thread",):
        return response(document(503, "the daemon cannot do that now: it is short of processes"))
    if not isinstance(error, SkerryError):
        raise error
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)
    problem = document(status, str(error))
    if status == 422:
        problem["errors"] = _faults(error)
    if isinstance(error, errors.ForbiddenError) and error.jobs:
        problem["forbidden"] = list(error.jobs)
    elif isinstance(error, submission.UnsatisfiableError):
        problem["reason"], problem["index"] = error.reason, error.index
    return response(problem)


def of_parameters(error: ValidationError) -> Response:
    """Return the reply to a request with bad values in its path, its query or its headers."""
    faults: list[FaultView] = [
        {"pointer": "", "message": each["msg"], "parameter": str(each["loc"][0])}
        for each in error.errors()
    ]
    detail = "; ".join(f"{each['parameter']}: {each['message']}" for each in faults)
    return response({**document(422, detail), "errors": faults})


def _faults(error: SkerryError) -> list[FaultView]:
    if isinstance(error, JobspecError):
        return [{"pointer": pointer, "message": message} for pointer, message in error.faults]
    if isinstance(error, errors.InvalidError) and error.parameter is not None:
        return [{"pointer": "", "message": str(error), "parameter": error.parameter}]
    return [{"pointer": "", "message": str(error)}]


def response(problem: ProblemView, headers: Mapping[str, str] | None = None) -> Response:
    status = problem["status"]
    return Response(orjson.dumps(problem), status, headers or _HEADERS.get(status), MEDIA_TYPE)
