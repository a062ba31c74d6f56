import argparse
import json
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress

from skerry.api.cli import _arguments, _job_text, _placement_text, _process_text
from skerry.api.client import Client, Json, RefusedError
from skerry.api.text import columns
from skerry.jobspec import duration

_PARTS = {
    "jobspec": "its jobspec",
    "R": "its resources, as R",
    "eventlog": "its event log",
    "processes": "its live processes with their CPUs and GPUs, as JSON",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=_arguments.job_id, metavar="ID")
    forms = parser.add_mutually_exclusive_group()
    _arguments.add_json(forms)
    for part, what in _PARTS.items():
        forms.add_argument(
            f"--{part}", dest="part", action="store_const", const=part, help=f"print {what}"
        )


def run(args: argparse.Namespace) -> int:
    client = Client(args.url)
    if args.part == "eventlog":
        for line in client.read(args.id, args.part).splitlines():
            print(json.dumps(json.loads(line)))  # as ASCII: notes hold other people's text
    elif args.part:
        _arguments.print_json(json.loads(client.read(args.id, args.part)))
    elif args.json:
        _arguments.print_json(client.job(args.id))
    else:
        job = client.job(args.id)
        rows = [row for row in _rows(job, _live(client, job)) if row[1] not in (None, "")]
        print("\n".join(columns(rows)))
    return 0


def _live(client: Client, job: Json) -> Json:
    if job["state"] in ("RUN", "CLEANUP"):
        with suppress(RefusedError):  # It is another user's.
            return dict(json.loads(client.read(job["id"], "processes")))
    return {"placement": [], "processes": [], "usage": job["usage"]}


def _rows(job: Json, live: Json) -> Iterator[tuple[str, object]]:
    yield "id", job["id"]
    yield "name", job["name"]
    yield "user", job["user"]
    yield "state", _job_text.status(job)
    yield "reason", _job_text.reason(job)
    yield "exit code", job["exit_code"]
    yield "command", shlex.join(job["command"] or ())
    yield "tasks", job["ntasks"]
    yield "nodes", job["nnodes"]
    yield "urgency", job["urgency"]
    yield "tags", ", ".join(job["tags"])
    yield "time limit", duration.describe(job["duration"]) if job["duration"] else "none"
    yield "submitted", _moment(job["t_submit"])
    yield "started", _moment(job["t_run"])
    yield "ended", _moment(job["t_inactive"])
    if job["state"] == "RUN":
        yield "expires", _moment(job["expiration"])
    yield "run time", _job_text.run_time(job)
    for number, line in enumerate(_placement_text.describe(job["placement"] or ())):
        yield "" if number else "placement", line
    for number, line in enumerate(_process_text.describe(live)):
        yield "" if number else "processes", line
    yield from _process_text.usage(live["usage"])
    yield "stdout", job["stdout_path"]
    yield "stderr", job["stderr_path"]
    for warning in job["warnings"]:
        yield "warning", warning


def _moment(timestamp: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timestamp)) if timestamp else ""
