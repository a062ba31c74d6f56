"""`flux jobs`, `flux resource list` and `info`, and their `--format` strings."""

from __future__ import annotations

import argparse
import json
import re
import string
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from skerry.api.cli import selection
from skerry.api.client.rest import RestClient
from skerry.api.text import job_text, printable
from skerry.api.text.arguments import Option, command, job_id, user, whole_number, words_of
from skerry.api.text.resource_text import whole_gpus
from skerry.jobspec import hostlist, idset, jobid
from skerry.jobspec.errors import SkerryError, quote

if TYPE_CHECKING:
    from skerry.scheduler.model.views.jobs import JobView
    from skerry.scheduler.model.views.nodes import NodeView

_Row = Mapping[str, object]

_JOB_FORMAT = (
    "{id.f58:>12} {username:<8} {name:<10.10+} {status_abbrev:>2} {ntasks:>6h} {nnodes:>6h} "
    "{contextual_time!F:>8h} {contextual_info}"
)
_ID_FIELDS = ("id", "id.f58", "id.f58plain", "id.dec", "id.hex", "id.dothex")
_COPIED: Final = ("name", "queue", "urgency", "state", "result", "ntasks", "nnodes", "duration")
_COPIED_TIMES: Final = ("t_submit", "t_run", "t_inactive", "expiration")
_JOB_HEADINGS = {
    **dict.fromkeys(_ID_FIELDS, "JOBID"),
    **{name: name.upper() for name in (*_COPIED, *_COPIED_TIMES)},
    **{name: name.upper() for name in ("status", "nodelist", "ranks", "runtime", "success")},
    "username": "USER",
    "status_abbrev": "ST",
    "returncode": "RC",
    "contextual_time": "TIME",
    "contextual_info": "INFO",
}
_ABBREVIATIONS = {"COMPLETED": "CD", "CANCELED": "CA", "TIMEOUT": "TO"}  # else the first letter

_RESOURCE_FORMAT = "{state:>10} {nnodes:>6} {ncores:>6} {ngpus:>5} {nodelist}"
_RESOURCE_HEADINGS = {
    name: name.upper() for name in ("state", "nnodes", "ncores", "ngpus", "nodelist", "ranks")
}
_RESOURCE_STATES = ("free", "allocated", "down", "up", "all")

# "h" shows nothing as a hyphen, and "+" marks text that was cut.
_SPEC = re.compile(r"(?P<layout>(?:.?[<>^])?\d*)(?P<rest>.*?)(?P<suffixes>[h+]*)")
_SECTION = re.compile(r"(?<!\S)[?+]{1,2}:[?+]?(?=\{)")  # such a column adapts its width in Flux


def _format_options(default: str) -> list[Option]:
    def form(text: str) -> str:
        if text != "default" and "{" not in text:
            raise argparse.ArgumentTypeError(f"the named format {text!r} is not supported")
        return default if text == "default" else text

    header = Option("-n --no-header --suppress-header")
    return [header, Option("-o --format FORMAT", f"default: {default}", form, default=default)]


def _states_option(default: str) -> Option:
    help = f"of {', '.join(_RESOURCE_STATES)} (default: {default})"
    parse = partial(words_of, "state", _RESOURCE_STATES)
    return Option("-s --states STATES", help, parse, default=default)


@command(
    Option("ids ID", parse=job_id, nargs="*"),
    Option("-a", "ended jobs too", dest="all"),
    Option("-f --filter STATES", "or results (default: active)", action="append", default=[]),
    Option("-c --count N", "0 lists all (default: 1000)", whole_number, default=1000),
    Option("-u --user USER"),
    Option("-A", "of all users", dest="user", action="store_const", const="all"),
    Option("--name NAME"),
    Option("-q --queue QUEUE"),
    Option("-R --recursive", "with the jobs of nested instances"),
    Option("--json"),
    *_format_options(_JOB_FORMAT),
)
def jobs(args: argparse.Namespace) -> None:
    client = RestClient()
    if args.ids:
        found = selection.in_full(client, args.ids)
    else:
        listing = client.jobs(
            args.count or None,
            state=args.filter or (None if args.all else "active"),
            name=args.name,
            queue=args.queue,
            user=user(args),
            tree="true" if args.recursive else None,
        )
        found = sorted(listing["jobs"], key=_place_in_list)
    rows = [_job_fields(job) for job in found]
    if args.json:
        objects = [_as_json(row) for row in rows]
        print(json.dumps(objects[0] if len(args.ids) == 1 else {"jobs": objects}))
    else:
        _print_table(args, _JOB_HEADINGS, rows)


def _place_in_list(job: JobView) -> tuple[float, ...]:
    """Return a sort key: waiting jobs in turn, then running and ended ones, the latest first."""
    if job_text.is_pending(job):
        return 0, -job["urgency"], jobid.decode(job["id"])
    return (2, -job["t_inactive"]) if job["t_inactive"] else (1, -(job["t_run"] or 0))


def _job_fields(job: JobView) -> _Row:
    number, status = jobid.decode(job["id"]), job_text.status(job)
    runtime = job_text.run_time(job)
    is_pending, nodelist = job_text.is_pending(job), job_text.nodelist(job)
    if (code := job["exit_code"]) is None and job["state"] == "INACTIVE":
        code = -128 if job["result"] == "CANCELED" else 1
    return {
        **dict.fromkeys(_ID_FIELDS, job["id"]),
        "id.dec": number,
        "id.hex": jobid.to_hex(number),
        "id.dothex": jobid.to_dothex(number),
        **{name: job[name] for name in _COPIED},
        **{name: job[name] or 0.0 for name in _COPIED_TIMES},
        "username": job["user"],
        "status": status,
        "status_abbrev": _ABBREVIATIONS.get(status, status[0]),
        "nodelist": nodelist,
        "ranks": idset.encode(sorted(entry["rank"] for entry in job["placement"])),
        "runtime": runtime,
        "success": job["result"] and job["result"] == "COMPLETED",
        "returncode": code,
        "contextual_time": job["duration"] if is_pending else runtime,
        "contextual_info": job_text.reason(job) if is_pending else nodelist,
    }


def _as_json(row: _Row) -> _Row:
    """Return a job as Flux prints it, without the fields that are not set."""
    fields = {
        name: value
        for name, value in row.items()
        if not name.startswith(("id", "contextual_", "status_")) and value not in (None, "")
        if value or name not in (*_COPIED_TIMES, "runtime")
    }
    return {"id": row["id.dec"], "jobid": row["id"], **fields}


@command(_states_option("free,allocated,down"), *_format_options(_RESOURCE_FORMAT))
def resources(args: argparse.Namespace) -> None:
    nodes = RestClient().resources()["nodes"]
    rows = [_resources_in(nodes, state) for state in args.states]
    if "{state" not in args.format:  # Flux adds up the rows that nothing else tells apart.
        rows = [_resources_in(nodes, *args.states)]
    _print_table(args, _RESOURCE_HEADINGS, rows)


@command(_states_option("all"))
def resource_counts(args: argparse.Namespace) -> None:
    row = _resources_in(RestClient().resources()["nodes"], *args.states)
    counts = {"Node": row["nnodes"], "Core": row["ncores"], "GPU": row["ngpus"]}
    print(", ".join(f"{n} {noun}{'s' * (n != 1)}" for noun, n in counts.items()))


def _resources_in(nodes: list[NodeView], *states: str) -> _Row:
    wanted = set(states) | ({"up", "down"} if "all" in states else set())
    if "up" in wanted:
        wanted |= {"free", "allocated"}
    counted = [(node, *_counts(node, wanted)) for node in nodes]
    counted = [each for each in counted if any(each[1:])]
    return {
        "state": states[0],
        "nnodes": len(counted),
        "ncores": sum(cores for _, cores, _ in counted),
        "ngpus": sum(gpus for _, _, gpus in counted),
        "nodelist": hostlist.encode(node["name"] for node, _, _ in counted),
        "ranks": idset.encode(node["rank"] for node, _, _ in counted),
    }


def _counts(node: NodeView, states: set[str]) -> tuple[int, int]:
    """Return how many of the node's cores and GPUs are in any of these states."""
    cores, gpus = node["cores"], whole_gpus(node)
    if node["state"] != "up":
        return (cores["total"], len(gpus)) if "down" in states else (0, 0)
    free_gpus = sum(gpu["state"] == "free" for gpu in gpus)
    free, allocated = "free" in states, "allocated" in states
    return (
        free * cores["free"] + allocated * (cores["total"] - cores["free"]),
        free * free_gpus + allocated * (len(gpus) - free_gpus),
    )


def _in_one_unit(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.3f}s"
    units = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
    return next(f"{seconds / size:.4g}{unit}" for unit, size in units if seconds >= size)


def _as_clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


_CONVERSIONS: dict[str, Callable[[Any], str]] = {
    "F": _in_one_unit,
    "H": _as_clock,
    "D": lambda moment: time.strftime("%FT%T", time.localtime(moment)) if moment else "",
    "s": str,
}


def _print_table(args: argparse.Namespace, headings: Mapping[str, str], rows: list[_Row]) -> None:
    for line in _lines(args.format, headings, rows, header=not args.no_header):
        print(line)


def _lines(form: str, headings: Mapping[str, str], rows: list[_Row], header: bool) -> Iterator[str]:
    """Yield a table by a `--format` string: Python's, with Flux's own conversions and suffixes."""
    try:
        pieces = list(string.Formatter().parse(_SECTION.sub("", form)))
        for _, name, _, conversion in pieces:
            if name is not None and name not in headings:
                raise ValueError(f"{quote(name)} is not among {', '.join(headings)}")
            if conversion and conversion not in _CONVERSIONS:
                raise ValueError(f"the conversion !{conversion} is not supported")
        if header:
            yield "".join(
                text + (format(headings[name], _parse_spec(spec)["layout"]) if name else "")
                for text, name, spec, _ in pieces
            )
        for row in rows:
            yield "".join(
                text + (_cell(row[name], spec, conversion) if name else "")
                for text, name, spec, conversion in pieces
            )
    except (ValueError, TypeError) as error:
        raise SkerryError(f"--format: {error}") from None


def _parse_spec(spec: str | None) -> re.Match[str]:
    return _SPEC.fullmatch(spec or "") or _parse_spec("")


def _cell(value: Any, spec: str | None, conversion: str | None) -> str:
    parsed = _parse_spec(spec)
    if "h" in parsed["suffixes"] and not value:
        return format("-", parsed["layout"])
    if value is None:
        return format("", parsed["layout"])
    if conversion:
        value = _CONVERSIONS[conversion](value)
    if isinstance(value, str):
        value = printable(value)
        if "+" in parsed["suffixes"] and (cut := format(value, parsed["rest"])) != value:
            value = f"{cut[:-1]}+"
    return format(value, parsed["layout"] + parsed["rest"])
