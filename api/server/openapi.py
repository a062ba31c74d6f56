"""The OpenAPI document, which FastAPI writes from the routes' signatures when first asked.

The routes that serve build no schemas, so that a start does not wait for them. Here each gets a
twin that is declared as FastAPI expects: with a model for its body, and one for its reply.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from importlib.metadata import version
from itertools import pairwise
from operator import or_
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import fastapi
import orjson
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from typing_extensions import get_original_bases, is_typeddict

from skerry.api.server import problems
from skerry.api.server.auth import PUBLIC_PATHS
from skerry.api.server.bodies import EXAMPLE
from skerry.api.server.routing import CONTEXT, Header, Route
from skerry.jobspec.validator import schema as jobspec_schema
from skerry.scheduler.model.views.events import EventView, NoticeView
from skerry.scheduler.model.views.jobs import JobView, PlacementView, UsageView
from skerry.scheduler.model.views.problems import ProblemView

Json = dict[str, Any]  # a piece of the document

_SCHEMAS = "#/components/schemas/"
_TOKEN = fastapi.Security(
    HTTPBearer(
        scheme_name="token",
        description="The owner's is in the file `token` in the daemon's state directory. "
        "On the Unix socket, none is needed.",
    )
)
# Each is declared once, under its name, and all routes refer to it.
_REFUSALS = {
    "401": ("NoToken", "No valid token.", "this route needs the header 'Authorization: ...'"),
    "404": ("NotFound", "There is no such thing.", "there is no job 'f2B7xYz'"),
    "422": ("Invalid", "The request is invalid, or can never be met.", "/cores: is missing"),
    "4XX": ("Refused", "Refused; `detail` says why.", "this token is read-only"),
    "503": ("Busy", "Too busy; try again after `Retry-After`.", "the daemon is too busy"),
    "507": ("StoreFailing", "The disk is failing.", "cannot write to the state directory"),
}


# Examples. Swagger UI makes up the others from their schemas.
_JOBSPEC = {
    "version": 1,
    "resources": [
        {"type": "slot", "count": 1, "label": "task", "with": [{"type": "core", "count": 4}]}
    ],
    "tasks": [{"command": ["python", "train.py"], "slot": "task", "count": {"per_slot": 1}}],
    "attributes": {"system": {"duration": 7200}},
}
_PLACEMENT: PlacementView = {
    "node": "node0",
    "rank": 0,
    "tasks": 1,
    "cores": "0-3",
    "cpus": "0-7",
    "gpus": [{"id": 0, "uuid": "GPU-5b1f0c9e-7c0e-4f3a", "pci_bus_id": "0000:3b:00.0"}],
    "mig": [],
}
_USAGE = UsageView(
    cpu_seconds=512.4, peak_memory=2 << 30, gpu_utilisation=87.5, peak_gpu_memory=12 << 30
)
_JOB: JobView = {
    "id": "f2B7xYz",
    "name": "train",
    "user": "ada",
    "state": "INACTIVE",
    "result": "FAILED",
    "exit_code": 3,
    "reason": {"code": "exit", "message": "a task exited with code 3"},
    "t_submit": 1893456000.5,
    "t_run": 1893456001.5,
    "t_inactive": 1893456130.0,
    "expiration": 1893463201.5,
    "placement": [_PLACEMENT],
    "nnodes": 1,
    "ntasks": 1,
    "command": ["python", "train.py"],
    "duration": 7200.0,
    "urgency": 16,
    "tags": ["sweep"],
    "warnings": [],
    "usage": _USAGE,
    "instance": None,
    "nested": False,
    "queue": None,
    "group": None,
    "on_end_of": None,
    "attempt": 1,
    "stdout_path": None,
    "stderr_path": None,
    "ports": {},
}
_EVENT = EventView(
    job="f2B7xYz", timestamp=1893456001.5, name="start", context={}, job_name="train", user="ada"
)

_EXAMPLES = {
    "JobspecDocument": EXAMPLE,
    "StoredJobspec": _JOBSPEC,
    PlacementView.__name__: _PLACEMENT,
    UsageView.__name__: _USAGE,
    JobView.__name__: _JOB,
    EventView.__name__: _EVENT,
}


def document(routes: Iterable[Route]) -> bytes:
    """Return the document of those routes that are part of the API, as JSON."""
    twins = [_twin(route) for route in routes if route.tag and route.method != "HEAD"]
    # FastAPI makes schemas only of what some route returns as JSON.
    twins.append(APIRoute("/", lambda: None, response_model=ProblemView | EventView | NoticeView))
    whole = get_openapi(
        title="Skerry",
        summary="Schedules Flux jobspecs on cores, GPUs and MIG slices.",
        description="Every route refuses a query parameter that is unknown, or wrongly repeated.",
        version=version("skerry"),
        routes=twins,
        separate_input_output_schemas=False,
    )
    del whole["paths"]["/"]
    for each in _mappings_in([whole["paths"], whole["components"]]):
        if isinstance(each.get("title"), str):  # Pydantic makes them of names, as in "T Submit".
            del each["title"]
    schemas = whole["components"]["schemas"]
    kinds = [twin.response_model for twin in twins]
    kinds += [twin.body_field.field_info.annotation for twin in twins if twin.body_field]
    for model in {model for kind in kinds for model in _models_in(kind)}:
        _describe(schemas[model.__name__].get("properties", {}), model)
    schemas |= _jobspec_schemas()
    for name, example in _EXAMPLES.items():
        schemas[name]["examples"] = [example]
    whole["components"]["responses"] = dict(map(_refusal, _REFUSALS))
    for twin in twins[:-1]:
        for method in twin.methods or ():
            _finish(whole["paths"][twin.path_format][method.lower()], twin)
    # To a reader of the document, a JobView is a Job.
    return re.sub(rb'(?<=[a-z])View(?=")', b"", orjson.dumps(whole))


def _twin(route: Route) -> APIRoute:
    """Return a route of FastAPI's that only describes this one."""

    def endpoint() -> None: ...

    parameters = route.signature.parameters.values()
    declared = [_declared(route, each) for each in parameters if each.annotation not in CONTEXT]
    vars(endpoint)["__signature__"] = inspect.Signature(declared)
    reply = route.signature.return_annotation
    # `Json[View]` stands for a view, and any other response for its media type.
    kinds = get_args(reply) if get_origin(reply) in (Union, UnionType) else (reply,)
    views = [view for kind in kinds for view in get_args(kind)]
    model = reduce(or_, views) if views else None
    status, name = route.status, route.endpoint.__name__
    responses: dict[int | str, Json] = {}
    if route.accepted:
        responses[202] = {"model": model, "description": route.accepted}
    if others := [kind for kind in kinds if not get_args(kind)]:
        responses[status] = {"content": reduce(or_, map(_content, others))}
    is_public = route.path in PUBLIC_PATHS
    return APIRoute(
        route.path,
        endpoint,
        methods=[route.method],
        operation_id=name,
        tags=[str(route.tag)],
        summary=name.replace("_", " ").capitalize(),
        description=inspect.getdoc(route.endpoint),
        dependencies=[] if is_public else [_TOKEN],
        status_code=status,
        response_model=model,
        response_description=_summary((views or others)[0]),
        responses=responses | {code: {} for code in _REFUSALS if code != "401" or not is_public},
    )


def _declared(route: Route, parameter: inspect.Parameter) -> inspect.Parameter:
    """Return an endpoint's parameter as FastAPI wants it declared."""
    kind, default = parameter.annotation, parameter.default
    if parameter.name == route.query[0]:
        kind = Annotated[kind, fastapi.Query()]
    elif route.body and parameter.name == route.body[0]:
        default = default if getattr(kind, "is_required", True) else None
        kind = Annotated[route.body[1], fastapi.Body()]
    elif get_args(kind) and isinstance(header := get_args(kind)[-1], Header):
        default = None
        kind = Annotated[kind, fastapi.Header(alias=header.name, description=header.description)]
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=kind, default=default)


def _content(response: Any) -> Json:
    """Return the description of a reply that is not JSON, by media type."""
    media_type = response.media_type.partition(";")[0]
    if media_type.startswith("text/"):
        return {media_type: {"schema": {"type": "string"}}}
    # A client's generator knows few media types, and would leave the reply out.
    binary = {"schema": {"type": "string", "format": "binary"}}
    return {media_type: binary, "application/octet-stream": binary}


def _finish(operation: Json, twin: APIRoute) -> None:
    """Describe the query, refer to the shared refusals, and drop a JSON reply that there is not."""
    query = {p["name"]: p for p in operation.get("parameters", ()) if p["in"] == "query"}
    for field in twin.dependant.query_params:
        for model in _models_in(field.field_info.annotation):
            _describe(query, model)
    for code, response in (responses := operation["responses"]).items():
        if code in _REFUSALS:
            responses[code] = {"$ref": f"#/components/responses/{_REFUSALS[code][0]}"}
        elif response["content"].get("application/json") == {"schema": {}}:
            del response["content"]["application/json"]


def _refusal(code: str) -> tuple[str, Json]:
    name, description, detail = _REFUSALS[code]
    example = problems.document(int(code.replace("XX", "03")), detail)
    if code == "422":
        example["errors"] = [{"pointer": "/cores", "message": "is missing"}]
    content = {"schema": {"$ref": _SCHEMAS + ProblemView.__name__}, "example": example}
    return name, {"description": description, "content": {problems.MEDIA_TYPE: content}}


def _jobspec_schemas() -> Json:
    """Return the definitions of the jobspec's own schema, under names that no view has."""
    text = orjson.dumps(jobspec_schema()["$defs"]).decode()
    text = re.sub(r"#/\$defs/(\w+)", lambda match: _SCHEMAS + _jobspec_name(match[1]), text)
    named = {_jobspec_name(name): each for name, each in orjson.loads(text).items()}
    for name, each in list(named.items()):
        # Client generators stumble over a definition that is an object or of some other type.
        if isinstance(each.get("type"), list) and "properties" in each:
            named[f"{name}Object"] = each | {"type": "object"}
            others = [{"type": kind} for kind in each["type"] if kind != "object"]
            named[name] = {"anyOf": [{"$ref": f"{_SCHEMAS}{name}Object"}, *others]}
    short, whole = {"$ref": _SCHEMAS + "ShortForm"}, {"$ref": _SCHEMAS + "Jobspec"}
    return named | {"JobspecDocument": {"anyOf": [short, whole]}, "StoredJobspec": whole}


def _jobspec_name(definition: str) -> str:
    name = definition[0].upper() + definition[1:]
    return name if name in ("Jobspec", "ShortForm") else f"Jobspec{name}"


def _mappings_in(piece: object) -> Iterator[Json]:
    if isinstance(piece, dict):
        yield piece
        piece = list(piece.values())
    for each in piece if isinstance(piece, list) else ():
        yield from _mappings_in(each)


def _summary(kind: type) -> str:
    return (kind.__doc__ or "").partition("\n")[0] if isinstance(kind, type) else "The document."


def _models_in(kind: Any) -> Iterator[type]:
    """Yield the TypedDicts and the pydantic models that this type is or holds."""
    if is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, BaseModel)):
        yield kind
    for inner in get_type_hints(kind).values() if is_typeddict(kind) else get_args(kind):
        yield from _models_in(inner)


def _describe(fields: Json, model: type) -> None:
    """Give each field its docstring in the model as its description.

    Pydantic can do this, but only while a start waits, and not for what a TypedDict inherits.
    """
    for base in get_original_bases(model):
        if base.__module__.startswith("skerry."):
            _describe(fields, base)
    for field, after in pairwise(_class_bodies(model.__module__).get(model.__name__, ())):
        match field, after:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))) if name in fields:
                of_its_type = fields[name].get("description", "")
                fields[name]["description"] = f"{inspect.cleandoc(text)} {of_its_type}".strip()


@cache
def _class_bodies(module: str) -> dict[str, list[ast.stmt]]:
    statements = ast.parse(inspect.getsource(sys.modules[module])).body
    return {each.name: each.body for each in statements if isinstance(each, ast.ClassDef)}
