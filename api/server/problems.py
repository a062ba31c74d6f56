"""Errors, as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from skerry.jobspec.errors import JobspecError, SkerryError
from skerry.jobspec.wording import quote
from skerry.scheduler.model.submission import InstanceGoneError, QueueFullError, TooCostlyError
from skerry.scheduler.node.shepherd.failure import SHORTAGES
from skerry.scheduler.store.database import StoreError

MEDIA_TYPE = "application/problem+json"
RETRY_SOON = {"Retry-After": "1"}


class ProblemError(SkerryError):
    def __init__(
        self, status: int, detail: str, headers: Mapping[str, str] | None = None, **members: Any
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.headers = headers
        self.members = members

    def response(self) -> Response:
        document = {
            "type": "about:blank",
            "title": HTTPStatus(self.status).phrase,
            "status": self.status,
            "detail": str(self),
            **self.members,
        }
        return Response(orjson.dumps(document), self.status, self.headers, MEDIA_TYPE)


def install(app: FastAPI) -> None:
    for kind in SkerryError, HTTPException, RequestValidationError, ClientDisconnect, OSError:
        app.add_exception_handler(kind, respond)


async def respond(request: Request, error: Exception) -> Response:
    return _as_problem(request, error).response()


def _as_problem(request: Request, error: Exception) -> ProblemError:
    match error:
        case ProblemError():
            return error
        case JobspecError():
            return ProblemError(422, str(error), errors=[f._asdict() for f in error.faults])
        case InstanceGoneError():
            return ProblemError(409, str(error))
        case QueueFullError():
            return ProblemError(429, str(error))
        case TooCostlyError():
            return ProblemError(413, str(error))
        case StoreError():
            return ProblemError(507, str(error))
        case OSError() if error.errno in SHORTAGES:
            return ProblemError(503, f"the daemon cannot do that now: {error.strerror}", RETRY_SOON)
        case OSError():
            raise error
        case HTTPException():
            route = f"{request.method} {quote(request.scope['path'])}"
            detail = f"there is no route {route}; /docs lists them"
            return ProblemError(error.status_code, detail, error.headers)
        case RequestValidationError():
            faults = (f"{fault['loc'][1]}: {fault['msg']}" for fault in error.errors())
            return ProblemError(422, "; ".join(faults))
        case ClientDisconnect():
            return ProblemError(400, "the request was cut off")
        case _:
            return ProblemError(422, str(error))
