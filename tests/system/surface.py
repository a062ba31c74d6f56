"""Lists what is public, as a user would find it out, and keeps the record in surface.txt.

`python -m tests.system.surface` adds what is new to the record. It removes nothing: a name that
leaves is deleted by hand, in the change that gives the upgrade step.
"""

import importlib
import inspect
import io
import re
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from skerry.api import cli, flux
from tests.daemon import GPU_NODE, Daemon

RECORD = Path(__file__).with_suffix(".txt")
SERVE_OPTIONS = "--exec", "none", "--topology", GPU_NODE


def current(daemon):
    """Returns a pair for each public name: where it stands, and the name."""
    flux_commands = _printed(flux.main, "--help").partition("has: ")[2].strip().split(", ")
    return {
        *_commands(cli.main, "skerry"),
        *(pair for name in flux_commands for pair in _commands(flux.main, "flux", *name.split())),
        *_routes(daemon.get("/openapi.json").json()),
        *_metrics(daemon.get("/metrics").text),
        *_python("skerry.api"),
        *_python("skerry.jobspec"),
    }


def recorded():
    lines = (line.rpartition(": ") for line in RECORD.read_text().splitlines())
    return {(place, name) for place, _, names in lines for name in names.split()}


def as_text(pairs):
    by_place = defaultdict(list)
    for place, name in sorted(pairs):
        by_place[place].append(name)
    return "".join(f"{place}: {' '.join(names)}\n" for place, names in by_place.items())


def _printed(main, *words):
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main(list(words))
    return printed.getvalue()


def _commands(main, program, *words):
    text, place = _printed(main, *words, "--help"), " ".join([program, *words])
    for synopsis in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
        yield from ((place, flag) for flag in re.findall(r"(?:^|, )(--?\w[\w-]*)", synopsis))
    for command in re.findall(r"^    ([a-z]+)(?:  |$)", text, re.MULTILINE):
        yield place, command
        yield from _commands(main, program, *words, command)


def _routes(document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield path, method.upper()
            for parameter in operation.get("parameters", ()):
                yield f"{route} {parameter['in']}", parameter["name"].lower()
            replies = (reply for code, reply in operation["responses"].items() if code < "300")
            bodies = ("body", operation.get("requestBody", {})), *(("reply", r) for r in replies)
            for kind, body in bodies:
                for content in body.get("content", {}).values():
                    yield from _fields(document, f"{route} {kind}", content.get("schema"))


def _fields(document, place, schema, enclosing=()):
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in enclosing:
        target = document
        for step in reference.split("/")[1:]:
            target = target[step]
        yield from _fields(document, place, target, (*enclosing, reference))
    for choice in (each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())):
        yield from _fields(document, place, choice, enclosing)
    for value in *schema.get("enum", ()), schema.get("const"):
        if isinstance(value, str) and value:
            yield f"{place} is", value
    for name, field in schema.get("properties", {}).items():
        yield place, name
        yield from _fields(document, f"{place}.{name}", field, enclosing)
    yield from _fields(document, f"{place}[]", schema.get("items"), enclosing)
    yield from _fields(document, f"{place}.*", schema.get("additionalProperties"), enclosing)


def _metrics(text):
    for family in text_string_to_metric_families(text):
        yield "metrics", family.name
        yield from ((family.name, label) for sample in family.samples for label in sample.labels)


def _python(package):
    def members(place, thing):
        if inspect.isfunction(thing):
            names = inspect.signature(thing).parameters.keys() - {"self", "cls"}
            yield from ((f"{place}()", name) for name in names)
        elif inspect.isclass(thing):
            ours = [base for base in thing.__mro__ if base.__module__.startswith("skerry.")]
            names = {name for c in ours for name in (*vars(c), *inspect.get_annotations(c))}
            yield from members(place, thing.__init__)
            for name in (name for name in names if not name.startswith("_")):
                yield place, name
                yield from members(f"{place}.{name}", getattr(thing, name, None))

    module = importlib.import_module(package)
    for name in module.__all__:
        yield package, name
        yield from members(f"{package}.{name}", getattr(module, name))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Daemon(Path(directory), SERVE_OPTIONS) as d:
        RECORD.write_text(as_text(recorded() | current(d)))
