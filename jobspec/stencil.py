"""A quick way to parse jobspecs that differ only in a few values, as those of a sweep do.

A job's *own* values are its command, name, directory, duration, environment, dependencies, memory,
the paths of its streams, and the user's attributes. With stand-ins for those, a document is a
*stencil*, which the parser reads once. The own values are checked by the schema's and the parser's
rules for them, and filled in. Nothing is refused here: whatever is at fault, or bears on the rest
of the jobspec, goes to the parser.
"""

from functools import lru_cache
from math import inf
from typing import Any

import orjson

from skerry.jobspec import builder, limits, parser, validator, workflow
from skerry.jobspec.count import Count
from skerry.jobspec.document import check_extent, dumps, read_unmeasured, read_with_json
from skerry.jobspec.errors import JobspecError
from skerry.jobspec.model import Jobspec, Request, Resource, ShellOptions, Stream, Task
from skerry.jobspec.notes import Notes
from skerry.jobspec.shell import check_file_path

_Mapping = dict[str, Any]  # of a document that the schema has not seen

_MOST_BYTES = 64 << 10  # of a document: in so few, no string is past its limit
_STENCIL_BYTES = 4096  # These two bound the cache's memory.
_STENCILS = 256

_BACKSLASH = ord("\\")  # One byte is found five times as fast as several.
_COMMAND = ["true"]
_SYSTEM_STAND_INS: dict[str, object] = {
    "duration": 1,
    "cwd": "/",
    "environment": {},
    "job": {},
    "dependencies": [],
}
_SHORT_STAND_INS: dict[str, object] = {
    "duration": 1,
    "cwd": "/",
    "environment": {},
    "name": "true",
    "dependencies": ["singleton"],
}
_STREAMS = ("input", "stdin"), ("output", "stdout"), ("output", "stderr")
_are_valid = validator.accepting("command", "system", "amount")
_last_environment: list[_Mapping] = [{}]  # A sweep mostly has one, which is then held once.
_new = tuple.__new__  # A NamedTuple's own constructor takes twice as long.


class _UnusualError(Exception):
    """The document needs the parser."""


class _Stencil:
    """A jobspec of stand-ins, taken apart for filling in. It compares by identity."""

    def __init__(self, jobspec: Jobspec) -> None:
        self.json, self.request = jobspec.json, jobspec.request
        self.task_rest, self.other_tasks = jobspec.tasks[0][1:], jobspec.tasks[1:]
        self.files, self.shell = jobspec.files, jobspec.shell
        self.rest = jobspec[Jobspec._fields.index("dependencies") + 1 :]


def load(data: bytes) -> Jobspec:
    """Return what `parser.load` does."""
    if len(data) > _MOST_BYTES:
        return parser.load(data)
    document, json = read_unmeasured(data, limits.VALUES)
    if len(json) > _MOST_BYTES or (_BACKSLASH in json and b"\\u0000" in json):
        return parser.load(json)
    try:
        return _read_full(document, json) if "resources" in document else _read_short(document)
    # The last three come of a document that has not even the outline of a jobspec.
    except (_UnusualError, JobspecError, TypeError, LookupError, AttributeError):
        pass
    return parser.load(json)


def _read_full(document: _Mapping, json: bytes) -> Jobspec:
    task, attributes, own = document["tasks"][0], document["attributes"], {}
    system = attributes["system"]
    command, task["command"] = task["command"], _COMMAND
    for key, stand_in in _SYSTEM_STAND_INS.items():
        if key in system:
            own[key], system[key] = system[key], stand_in
    if type(attributes.get("user")) is dict:  # Nothing reads it.
        check_extent(document, json, limits.VALUES)  # No other own value may be deep.
        attributes["user"] = None
    paths = _take_paths(system["shell"].get("options", {})) if "shell" in system else None
    memory = None
    # Named twice, memory has two amounts, or tasks are counted by it.
    if json.count(b'"memory"') == 1 and (vertex := _memory_in(document["resources"])):
        memory, vertex["count"] = vertex["count"], 1
        if type(memory) is not int or "with" in vertex:
            raise _UnusualError
    if not _are_valid([command, own] if memory is None else [command, own, memory]):
        raise _UnusualError
    return _filled(_stencil_of(document), json, command, own, memory, paths)


def _take_paths(options: _Mapping) -> dict[str | None, str]:
    """Put each stream's name in place of its path, and return the paths by those names."""
    paths: dict[str | None, str] = {}
    for group, name in _STREAMS:
        if group in options and "path" in (stream := options[group].get(name, ())):
            paths[name], stream["path"] = stream["path"], name
            check_file_path(paths[name], "", notes := Notes())
            if notes.unsupported:
                raise _UnusualError
    return paths


def _read_short(short: _Mapping) -> Jobspec:
    if not validator.accepts(short):
        raise _UnusualError
    command, short["command"], own = short["command"], _COMMAND, {}
    for key, stand_in in _SHORT_STAND_INS.items():
        if key in short:
            own[key], short[key] = short[key], stand_in
    if "name" in own:
        own["job"] = {"name": own.pop("name")}
    if "duration" in own:
        if type(seconds := own["duration"]) is str:
            seconds = parser.read_seconds(seconds, "/duration")
        if seconds == inf:
            raise _UnusualError
        own["duration"] = seconds or 0
    if "dependencies" in own:
        own["dependencies"] = list(map(builder.as_dependency, own["dependencies"]))
        if not own["dependencies"] or not _are_valid([command, own]):
            raise _UnusualError
    memory = None
    if "memory" in short:
        memory, unit = builder.count_and_unit(short["memory"], "/memory")
        short["memory"] = f"1{unit}"
    stencil = _stencil_of(short)
    document = orjson.loads(stencil.json)
    document["tasks"][0]["command"] = command
    document["attributes"]["system"].update(own)
    if memory:
        _memory_in(document["resources"])["count"] = memory
    return _filled(stencil, dumps(document), command, own, memory, None)


def _filled(
    stencil: _Stencil,
    json: bytes,
    words: list[str],
    own: _Mapping,
    memory: int | None,
    paths: dict[str | None, str] | None,
) -> Jobspec:
    command, environment = tuple(words), own.get("environment")
    name = own["job"].pop("name", None) if "job" in own else None
    if not command[0] or parser.may_be_flux(command) or own.get("job"):
        raise _UnusualError
    if environment == (last := _last_environment[0]):
        environment = last
    elif environment:
        # A secret is taken out of the document, and a variable that is unset goes to the tasks.
        variables = len(environment)
        if len(parser.read_environment(environment)) < variables:
            raise _UnusualError
        _last_environment[0] = environment
    dependencies: tuple[tuple[str, str], ...] = ()
    if "dependencies" in own:
        dependencies = workflow.read_dependencies(own["dependencies"], notes := Notes())
        if notes.warnings or notes.unsupported:
            raise _UnusualError
    fields = (
        json,
        _with_memory(stencil, memory) if memory else stencil.request,
        (_new(Task, (command,) + stencil.task_rest),) + stencil.other_tasks,  # noqa: RUF005
        name or parser.default_name(command),
        float(own.get("duration", 0)),
        parser.read_cwd(own["cwd"]) if "cwd" in own else None,
        environment,
        stencil.files,
        _with_paths(stencil.shell, paths) if paths else stencil.shell,
        dependencies,
    )
    return _new(Jobspec, fields + stencil.rest)


def _stencil_of(document: _Mapping) -> _Stencil:
    key = orjson.dumps(document)
    if len(key) > _STENCIL_BYTES or (stencil := _parsed(key)) is None:
        raise _UnusualError
    return stencil


@lru_cache(maxsize=_STENCILS)
def _parsed(json: bytes) -> _Stencil | None:
    document, _ = read_with_json(json, limits.VALUES)
    jobspec = parser.validate(document, json)
    has_secret = "resources" in document and jobspec.json != json
    # Whether a warning signal comes in time depends on the duration.
    # What a scratch job keeps depends on the paths of its streams.
    return None if has_secret or jobspec.shell.signal or jobspec.scratch else _Stencil(jobspec)


def _with_paths(shell: ShellOptions, paths: dict[str | None, str]) -> ShellOptions:
    stdin, (stdout, labels_stdout), (stderr, labels_stderr) = shell[:3]
    streams = (
        paths.get(stdin),
        _new(Stream, (paths.get(stdout), labels_stdout)),
        _new(Stream, (paths.get(stderr), labels_stderr)),
    )
    return _new(ShellOptions, streams + shell[3:])


@lru_cache(maxsize=1024)  # so that equal requests are mostly one object
def _with_memory(stencil: _Stencil, amount: int) -> Request:
    resources = _with_count(stencil.request.resources, Count(amount, amount))
    return _new(Request, (resources, *stencil.request[1:]))


def _with_count(resources: tuple[Resource, ...], memory: Count) -> tuple[Resource, ...]:
    found = []
    for each in resources:
        if each.children or each.type == "memory":
            count = memory if each.type == "memory" else each.count
            children = each.children and _with_count(each.children, memory)
            each = _new(Resource, (each.type, count, children, *each[3:]))
        found.append(each)
    return tuple(found)


def _memory_in(vertices: list[_Mapping]) -> _Mapping:
    """Return the first vertex of memory, or an empty mapping."""
    for vertex in vertices:
        if vertex["type"] == "memory":
            return vertex
        if "with" in vertex and (found := _memory_in(vertex["with"])):
            return found
    return {}
