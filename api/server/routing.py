"""How a route says what it takes and what it returns.

    @router.post("/nodes/{name}/drain")
    async def drain_node(
        services: ServicesDep, caller: CallerDep, name: str, why: Annotated[Why, body(Why)]
    ) -> Json[NodeView]:
        return Json(await services.nodes.drain(caller, name, why.reason))

The function's name is the operation's id, and its docstring the description. mypy checks the reply
against the annotation, and `openapi` reads it for the document. No reply is validated at run time.
The docstring of a field, in a view, a body or a query, is its description there.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar, get_origin

import orjson
from fastapi import APIRouter, Depends, Request, Response, params
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails, PydanticCustomError
from typing_extensions import TypeAliasType

from skerry.api.server.body_limits import decode, read_body
from skerry.jobspec import document
from skerry.jobspec.errors import Fault, JobspecError, pointer_to, quote, suggestion
from skerry.scheduler.service import limits
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.caller import Caller
from skerry.scheduler.service.errors import InvalidError

T = TypeVar("T")

# The document takes the schemas of these two from the jobspec's own.
JobspecDocument = TypeAliasType("JobspecDocument", object)  # a jobspec, or its short form
StoredJobspec = TypeAliasType("StoredJobspec", object)

_MOST_FAULTS = 20  # in one reply


class Json(Response, Generic[T]):
    """A reply that holds one view."""

    media_type = "application/json"

    def __init__(
        self, view: T, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(orjson.dumps(view), status, headers)


class JsonStream(StreamingResponse, Generic[T]):
    """A reply that holds one view, which its route writes piece by piece."""

    media_type = "application/json"


async def _services_of(request: Request) -> Services:
    services: Services = request.scope["services"]
    return services


async def _caller_if_any(request: Request) -> Caller | None:
    caller: Caller | None = request.scope["state"]["caller"]
    return caller


async def _caller_of(request: Request) -> Caller:
    caller: Caller | None = request.scope["state"]["caller"]
    assert caller is not None, f"{request.url.path} is open, yet it asks who is calling"
    return caller


ServicesDep = Annotated[Services, Depends(_services_of)]
CallerDep = Annotated[Caller, Depends(_caller_of)]
OptionalCallerDep = Annotated[Caller | None, Depends(_caller_if_any)]  # where a route is open


class Query(BaseModel):
    """The parameters of a route, which takes them as `Annotated[Model, fastapi.Query()]`."""

    model_config = ConfigDict(frozen=True)


class InstanceQuery(Query):
    """The parameters of a route that is about an instance."""

    instance: str | None = None
    """A job, to mean its nested instance instead of the caller's. It must lie within that."""


Within = Annotated[InstanceQuery, params.Query()]

# Pydantic would refuse a bare `?follow`.
Flag = Annotated[bool, BeforeValidator(lambda value: value == "" or value)]


def _split(values: list[str]) -> list[str]:
    split = [part for value in values for part in value.split(",")]
    if len(split) > limits.FILTER_VALUES:
        message = f"a filter may hold {limits.FILTER_VALUES:,} values at most"
        raise PydanticCustomError("too_long", message)
    return split


Several = Annotated[
    list[str],
    AfterValidator(_split),
    Field(description="It may be repeated, or hold values separated by commas: 1,000 at most."),
]


def _is_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) in (list, Sequence)


def _parameters(request: Request, repeatable: Mapping[str, bool]) -> dict[str, str | list[str]]:
    """Return the query, and refuse what FastAPI would drop without a word.

    A misspelt filter would list everything, and a misspelt urgency run a job that was to be held.
    """
    single: dict[str, str] = {}
    several: dict[str, list[str]] = {}
    for name, value in request.query_params.multi_items():
        if name not in repeatable:
            advice = suggestion(name, repeatable) if repeatable else "this route takes none"
            raise InvalidError(f"unknown parameter {quote(name)}; {advice}", name)
        if repeatable[name]:
            several.setdefault(name, []).append(value)
        elif name in single:
            raise InvalidError(f"the parameter {quote(name)} may be given only once", name)
        else:
            single[name] = value
    return {**single, **several}


class Body(BaseModel):
    """A request's body. It comes as JSON or YAML, whatever its content type says."""

    model_config = ConfigDict(extra="forbid", strict=True)


B = TypeVar("B", bound=Body)


def whole_number(least: int, most: int) -> BeforeValidator:
    """Annotate a field that takes the whole numbers in a range."""

    def check(n: object) -> int:
        # Some languages write every number as 8.0.
        if (type(n) is int or type(n) is float) and least <= n <= most and n % 1 == 0:
            return int(n)
        raise ValueError(f"expected a whole number from {least} to {most:,}")

    return BeforeValidator(check, json_schema_input_type=Annotated[int, Field(ge=least, le=most)])


def expecting(words: str) -> WrapValidator:
    """Annotate a field with what it takes, in place of pydantic's faults for each rule of it."""

    def check(value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError as error:
            if any(type(step) is int for step in error.errors(include_input=False)[0]["loc"]):
                raise  # An item of a list is at fault, and has its own pointer.
            raise ValueError(f"expected {words}") from None

    return WrapValidator(check)


def parse_body(model: type[B], data: bytes) -> B:
    """Return the model that a body holds, or raise JobspecError with a pointer to each fault."""
    fields = document.read(data) if data.strip() else {}
    if not isinstance(fields, dict):
        keys = " or ".join(map(repr, model.model_fields))
        raise JobspecError.at("", f"expected a mapping with {keys}")
    for key in fields:  # before pydantic, which would list a million of them
        if key not in model.model_fields:
            message = f"unknown key {quote(key)}; {suggestion(key, model.model_fields)}"
            raise JobspecError.at(pointer_to("", key), message)
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)[:_MOST_FAULTS]
        raise JobspecError(each for fault in faults for each in _worded(fault)) from None


def _worded(fault: ErrorDetails) -> Sequence[Fault]:
    """Return pydantic's fault in the words and with the pointers that a jobspec's have."""
    pointer, cause = pointer_to("", *fault["loc"]), fault.get("ctx", {}).get("error")
    if isinstance(cause, JobspecError):
        return [Fault(pointer + each.pointer, each.message) for each in cause.faults]
    if fault["type"] == "missing":
        return [Fault(pointer, "is missing")]
    if most := fault.get("ctx", {}).get("max_length"):
        unit = "characters" if fault["type"] == "string_too_long" else "items"
        return [Fault(pointer, f"expected at most {most:,} {unit}")]
    _, _, wanted = fault["msg"].partition(" should ")
    wanted = wanted.removeprefix("be ").removeprefix("have ").partition(" after validation")[0]
    return [Fault(pointer, str(cause or (f"expected {wanted}" if wanted else fault["msg"])))]


@dataclass(frozen=True, eq=False)
class BodyReader:
    """The dependency that reads a route's body, and says what the document is to say of it."""

    schema: object
    read: Callable[[Request], Awaitable[object]]
    is_required: bool = True

    async def __call__(self, request: Request) -> object:
        return await self.read(request)


def body(model: type[Body], *, required: bool = True) -> params.Depends:
    """Declare a parameter to be the request's body, read into this model."""

    async def read(request: Request) -> Body:
        return await decode(await read_body(request), lambda data: parse_body(model, data))

    return params.Depends(BodyReader(model, read, required))


def raw_body(schema: object) -> params.Depends:
    """Declare a parameter to be the bytes of a body, which the document describes as `schema`."""
    return params.Depends(BodyReader(schema, read_body))


class Route(APIRoute):
    """A route whose function FastAPI reads and describes, and `respond` calls.

    FastAPI's own solver would add half to the cost of a submission. So the function must be a
    coroutine that returns a response, and a dependency a coroutine that takes only the request.
    """

    def __init__(self, path: str, endpoint: Callable[..., object], **options: Any) -> None:
        options["response_model"] = None  # Its schema would slow the start.
        super().__init__(path, endpoint, **options)
        signature = self.dependant
        self._dependencies = [(each.name, each.call) for each in signature.dependencies]
        self._fields = [("path", field) for field in signature.path_params]
        self._fields += [("header", field) for field in signature.header_params]
        self._repeatable: dict[str, bool] = {}  # for each query parameter that it takes
        self._defaults: dict[str, object] = {}
        for field in signature.query_params:
            kind = field.field_info.annotation
            if isinstance(kind, type) and issubclass(kind, Query):
                self._fields.append(("model", field))
                self._repeatable |= {name: _is_list(f) for name, f in kind.model_fields.items()}
                with suppress(ValidationError):
                    self._defaults[field.name] = kind()
            else:
                self._fields.append(("query", field))
                self._repeatable[field.alias] = _is_list(field.field_info)
        for _, field in self._fields:
            if not field.field_info.is_required():
                self._defaults[field.name] = field.default

    async def respond(self, request: Request, path: Mapping[str, str]) -> Response:
        """Check the request's parameters, of which `path` has those in its path, and serve it."""
        query = _parameters(request, self._repeatable) if request.scope["query_string"] else {}
        places = {"path": path, "header": request.headers, "query": query}
        arguments = self._defaults.copy()
        for place, field in self._fields:
            given = (query or None) if place == "model" else places[place].get(field.alias)
            if given is not None or field.name not in arguments:
                if place == "model":
                    arguments[field.name], faults = field.validate(query, loc=("query",))
                else:
                    arguments[field.name], faults = field.validate(given, loc=(place, field.alias))
                if faults:
                    raise RequestValidationError(faults)
        for name, solve in self._dependencies:
            assert name and solve, "a dependency is no parameter of its route"
            arguments[name] = await solve(request)
        if name := self.dependant.request_param_name:
            arguments[name] = request
        response: Response = await self.endpoint(**arguments)
        return response


def make_router(tag: str | None, prefix: str = "") -> APIRouter:
    """Return a router whose routes the document lists under this tag, or not at all."""
    tags = [tag] if tag else []
    return APIRouter(prefix=prefix, tags=[*tags], include_in_schema=bool(tag), route_class=Route)
