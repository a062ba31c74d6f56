"""The one mapping from errors to RFC 9457 problem documents."""

import errno
from collections.abc import Iterable, Mapping
from http import HTTPStatus

import orjson
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from skerry.jobspec.errors import JobspecError, SkerryError
from skerry.jobspec.wording import quote
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.submission import (
    InstanceGoneError,
    QueueFullError,
    TooCostlyError,
    UnsatisfiableError,
)
from skerry.scheduler.model.views.problems import FaultView, ProblemView
from skerry.scheduler.service.errors import (
    BusyError,
    ConflictError,
    ForbiddenError,
    GoneError,
    InvalidError,
    NotFoundError,
    TooManyError,
    UnauthenticatedError,
)

MEDIA_TYPE = "application/problem+json"

# Any other SkerryError is a 422.
_STATUSES: Mapping[type[SkerryError], int] = {
    UnauthenticatedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    InstanceGoneError: 409,
    GoneError: 410,
    TooCostlyError: 413,
    TooManyError: 429,
    QueueFullError: 429,
    BusyError: 503,
    StoreError: 507,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_SHORTAGES = errno.EAGAIN, errno.ENOMEM, errno.ENFILE, errno.EMFILE, errno.EBADF


def document(status: int, detail: str) -> ProblemView:
    title = HTTPStatus(status).phrase
    return {"type": "about:blank", "title": title, "status": status, "detail": detail}


def refusal(error: SkerryError) -> Response:
    """Return the reply that stands for an error which Skerry raised on purpose."""
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)
    problem = document(status, str(error))
    if status == 422:
        problem["errors"] = _faults(error)
    match error:
        case ForbiddenError() if error.jobs:
            problem["forbidden"] = list(error.jobs)
        case UnsatisfiableError():
            problem["reason"], problem["index"] = error.reason, error.index
    return response(problem)


def respond(request: Request, error: Exception) -> Response:
    """Return the reply to a request that raised this error, or raise it if it is a fault."""
    match error:
        case SkerryError():
            return refusal(error)
        case RequestValidationError():
            return _invalid_parameters((each["loc"][1], each["msg"]) for each in error.errors())
        case HTTPException():
            route = f"{request.method} {quote(request.scope['path'])}"
            detail = f"there is no route {route}; /docs lists them"
            return response(document(error.status_code, detail), error.headers)
        case ClientDisconnect():
            return response(document(400, "the request was cut off"))
        case OSError() if error.errno in _SHORTAGES:
            return refusal(BusyError(f"the daemon cannot do that now: {error.strerror}"))
        case _:
            raise error


def _faults(error: SkerryError) -> list[FaultView]:
    match error:
        case JobspecError():
            return [{"pointer": pointer, "message": message} for pointer, message in error.faults]
        case InvalidError() if error.parameter is not None:
            return [{"pointer": "", "message": str(error), "parameter": error.parameter}]
        case _:
            return [{"pointer": "", "message": str(error)}]


def _invalid_parameters(faults: Iterable[tuple[str, str]]) -> Response:
    errors: list[FaultView] = [
        {"pointer": "", "message": message, "parameter": name} for name, message in faults
    ]
    detail = "; ".join(f"{fault['parameter']}: {fault['message']}" for fault in errors)
    return response({**document(422, detail), "errors": errors})


def response(problem: ProblemView, headers: Mapping[str, str] | None = None) -> Response:
    status = problem["status"]
    return Response(orjson.dumps(problem), status, headers or _HEADERS.get(status), MEDIA_TYPE)
