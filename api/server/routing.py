"""How a route says what it takes and what it returns.

    @route("POST /v1/nodes/{name}/drain")
    async def drain_node(services: Services, caller: Caller, name: str, why: Why) -> Json[NodeView]:
        return Json(await services.nodes.drain(caller, name, why.reason))

The function's name is the operation's id, and its docstring the description. mypy checks the reply
against the annotation, and `openapi` reads it for the document. No reply is validated at run time.
The docstring of a field, in a view, a body or a query, is its description there.

FastAPI only describes the routes: its solver and middleware would add over half to a submission.
"""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from functools import cache, partial
from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_args, get_origin

import orjson
from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import compile_path

from skerry.api.server import problems
from skerry.api.server.bodies import Body, decode, read_body
from skerry.jobspec.errors import quote, suggestion
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.service.bundle import Services
from skerry.scheduler.service.errors import InvalidError
from skerry.scheduler.service.permissions import Caller
from skerry.scheduler.service.queries import Query

T = TypeVar("T")
Endpoint = Callable[..., Awaitable[Response]]
E = TypeVar("E", bound=Endpoint)


class Json(Response, Generic[T]):
    """A reply that holds one view."""

    media_type = "application/json"

    def __init__(
        self, view: T, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(orjson.dumps(view), status, headers)

    @classmethod
    async def sliced(cls, view: T) -> "Json[T]":
        """Return the reply for a view whose lists grow with the cluster."""
        reply = cls.__new__(cls)
        Response.__init__(reply, b"".join([piece async for piece in in_slices(view)]))
        return reply


class JsonStream(StreamingResponse, Generic[T]):
    """A reply that holds one view, which its route writes piece by piece."""

    media_type = "application/json"


async def in_slices(view: object) -> AsyncIterator[bytes]:
    """Yield the view as JSON, a time slice's worth at once. An iterator in it stands for a list."""
    time_slice, written = TimeSlice(), bytearray()
    for piece in _pieces(view):
        written += piece
        if time_slice.is_over:
            yield bytes(written)
            written.clear()
            await time_slice.pause()
    yield bytes(written)


def _pieces(value: object) -> Iterator[bytes]:
    if value and isinstance(value, dict):
        for position, (key, each) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if position else b"{", orjson.dumps(key))
            yield from _pieces(each)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        yield from (b"," * (n > 0) + orjson.dumps(each) for n, each in enumerate(value))
        yield b"]"
    else:
        yield orjson.dumps(value)


class Header(NamedTuple):
    """The last annotation of a parameter that is a header."""

    name: str
    description: str


def _caller(request: Request) -> Caller:
    caller: Caller | None = request.scope["state"]["caller"]
    assert caller is not None, f"{request.url.path} is open, yet it asks who is calling"
    return caller


CONTEXT: dict[object, Callable[[Request], object]] = {
    Request: lambda request: request,
    Services: lambda request: request.scope["services"],
    Caller: _caller,
    Caller | None: lambda request: request.scope["state"]["caller"],  # where a route is open
}


class Route:
    """An endpoint, and where in a request each of its arguments comes from.

    That is told by the parameter's type, which is one in `CONTEXT`, a `Query`, a `Body`,
    `Annotated[bytes, schema]` for a body that the endpoint decodes, or `Annotated[..., Header]`;
    or else by its name, which is in the path. Any other endpoint is a TypeError on import.
    """

    def __init__(
        self,
        tag: str | None,
        line: str,
        endpoint: Endpoint,
        status: int = 200,
        accepted: str | None = None,
        admin_to: str | None = None,
    ) -> None:
        """`accepted` describes a 202. With `admin_to`, only an admin's body is read at all."""
        self.tag, self.endpoint, self.status, self.accepted = tag, endpoint, status, accepted
        self.method, self.path = line.split()
        self.pattern, _, in_path = compile_path(self.path)
        self.signature = inspect.signature(endpoint, eval_str=True)
        self.query: tuple[str, type[Query]] = "", Query  # the parameter's name, and its model
        self.body: tuple[str, Any] | None = None  # the parameter's name, and its schema
        self._getters: dict[str, Callable[[Request], object]] = {}
        self._admin_to, self._model = admin_to, None
        if not inspect.iscoroutinefunction(endpoint):
            raise TypeError(f"{line}: its endpoint must be async")
        for name, parameter in self.signature.parameters.items():
            kind = parameter.annotation
            first, *_, last = get_args(kind) if get_origin(kind) is Annotated else (None, None)
            if name in in_path:
                self._getters[name] = partial(_from_path, name, _adapter(kind))
            elif isinstance(last, Header):
                self._getters[name] = partial(_from_header, last.name, _adapter(kind))
            elif kind in CONTEXT:
                self._getters[name] = CONTEXT[kind]
            elif first is bytes and not self.body:
                self.body = name, last
            elif Body in getattr(kind, "__mro__", ()) and not self.body:
                self.body, self._model = (name, kind), kind
            elif Query in getattr(kind, "__mro__", ()) and not self.query[0]:
                self.query = name, kind
            else:
                raise TypeError(f"{line}: nothing in a request gives the parameter {name!r}")
        fields = self.query[1].model_fields
        self._repeatable = {name: get_origin(f.annotation) is list for name, f in fields.items()}
        is_needed = any(field.is_required() for field in fields.values())
        self._empty_query = None if is_needed else self.query[1]()

    async def respond(self, request: Request) -> Response:
        """Check the request's parameters, read its body, and call the endpoint."""
        (name, model), query = self.query, self._empty_query
        try:
            if query is None or request.scope["query_string"]:
                query = model.model_validate(self._parameters(request))
            arguments = {each: get(request) for each, get in self._getters.items()}
        except ValidationError as error:
            return problems.of_parameters(error)
        if name:
            arguments[name] = query
        if self._admin_to:
            _caller(request).require_admin(self._admin_to)
        if self.body:
            data = await read_body(request)
            arguments[self.body[0]] = await decode(data, self._model.read) if self._model else data
        return await self.endpoint(**arguments)

    def _parameters(self, request: Request) -> dict[str, str | list[str]]:
        """Return the query, and refuse any part of it that would go unread.

        A misspelt filter would list everything, and a misspelt urgency run a job that was to wait.
        """
        known, given = self._repeatable, dict[str, list[str]]()
        for name, value in request.query_params.multi_items():
            if name not in known:
                advice = suggestion(name, known) if known else "this route takes none"
                raise InvalidError(f"unknown parameter {quote(name)}; {advice}", name)
            if name in given and not known[name]:
                raise InvalidError(f"the parameter {quote(name)} may be given only once", name)
            given.setdefault(name, []).append(value)
        return {name: values if known[name] else values[0] for name, values in given.items()}


@cache
def _adapter(kind: Any) -> TypeAdapter[dict[str, object]]:
    """Return what checks a value as part of a mapping, so that a fault has the parameter's name."""
    return TypeAdapter(dict[str, kind])


def _from_path(name: str, adapter: TypeAdapter[dict[str, object]], request: Request) -> object:
    return adapter.validate_python({name: request.scope["path_params"][name]})[name]


def _from_header(name: str, adapter: TypeAdapter[dict[str, object]], request: Request) -> object:
    value = request.headers.get(name)
    return None if value is None else adapter.validate_python({name: value})[name]


class Router(list[Route]):
    """A decorator that collects routes. The document lists them under `tag`, or not at all."""

    def __init__(self, tag: str | None) -> None:
        self._tag = tag

    def __call__(
        self, line: str, status: int = 200, accepted: str | None = None, admin_to: str | None = None
    ) -> Callable[[E], E]:
        def add(endpoint: E) -> E:
            self.append(Route(self._tag, line, endpoint, status, accepted, admin_to))
            return endpoint

        return add
