import argparse
import json
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

from skerry.api.cli.render import job_details
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json, RefusedError
from skerry.api.text import arguments, columns, job_text
from skerry.api.text.job_text import moment
from skerry.jobspec import duration

_NESTED_JOBS = 10
_PARTS = {
    "jobspec": "its jobspec",
    "R": "its resources, as R",
    "eventlog": "its event log",
    "processes": "its live processes with their CPUs and GPUs, as JSON",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=arguments.job_id, metavar="ID")
    forms = parser.add_mutually_exclusive_group()
    arguments.add_json(forms)
    for part, what in _PARTS.items():
        forms.add_argument(
            f"--{part}", dest="part", action="store_const", const=part, help=f"print {what}"
        )


def run(args: argparse.Namespace) -> int:
    client = RestClient(args.url)
    if args.part == "eventlog":
        for line in client.read(args.id, args.part).splitlines():
            print(json.dumps(json.loads(line)))  # as ASCII: notes hold other people's text
    elif args.part:
        arguments.print_json(json.loads(client.read(args.id, args.part)))
    elif args.json:
        arguments.print_json(client.job(args.id))
    else:
        job = client.job(args.id)
        rows = [row for row in _rows(client, job) if row[1] not in (None, "")]
        print("\n".join(columns(rows)))
    return 0


def _live(client: RestClient, job: Json) -> Json:
    if job["state"] in ("RUN", "CLEANUP"):
        with suppress(RefusedError):  # It is another user's.
            return dict(json.loads(client.read(job["id"], "processes")))
    return {"placement": [], "processes": [], "usage": job["usage"]}


def _rows(client: RestClient, job: Json) -> Iterator[tuple[str, object]]:
    live = _live(client, job)
    yield "id", job["id"]
    yield "name", job["name"]
    yield "user", job["user"]
    yield "state", job_text.status(job)
    yield "reason", job_text.reason(job)
    yield "exit code", job["exit_code"]
    yield "command", shlex.join(job["command"] or ())
    yield "tasks", job["ntasks"]
    yield "nodes", job["nnodes"]
    yield "instance", job["instance"]
    yield "queue", job["queue"]
    yield "group", job["group"]
    yield from _listed("dependencies", _dependencies(client, job))
    yield "urgency", job["urgency"]
    yield "tags", ", ".join(job["tags"])
    yield "time limit", duration.describe(job["duration"]) if job["duration"] else "none"
    yield "submitted", moment(job["t_submit"])
    yield "started", moment(job["t_run"])
    yield "ended", moment(job["t_inactive"])
    if job["state"] == "RUN":
        yield "expires", moment(job["expiration"])
    yield "run time", job_text.run_time(job)
    yield from _listed("attempts", _attempts(client, job))
    yield from _listed("placement", job_details.placement_lines(job["placement"] or ()))
    yield from _listed("processes", job_details.process_lines(live))
    yield from job_details.usage_rows(live["usage"])
    yield "stdout", job["stdout_path"]
    yield "stderr", job["stderr_path"]
    yield from _listed("nested jobs", _nested_jobs(client, job))
    for warning in job["warnings"]:
        yield "warning", warning


def _listed(label: str, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    return (("" if number else label, line) for number, line in enumerate(lines))


def _dependencies(client: RestClient, job: Json) -> Iterator[str]:
    with suppress(RefusedError):  # It is another user's.
        attributes = json.loads(client.read(job["id"], "jobspec"))["attributes"] or {}
        for each in (attributes.get("system") or {}).get("dependencies", ()):
            value = (
                moment(float(each["value"])) if each["scheme"] == "begin-time" else each["value"]
            )
            yield f"{each['scheme']} {value}"


def _attempts(client: RestClient, job: Json) -> Iterator[str]:
    if job["attempt"] <= (0 if job_text.is_pending(job) else 1):
        return
    try:
        attempts = client.attempts(job["id"])["attempts"]
    except RefusedError:  # It is another user's.
        yield str(job["attempt"])
        return
    for each in attempts:
        where = f"{moment(each['t_run']) or 'never started'} on {job_text.nodelist(each)}"
        yield f"{each['attempt']}. {where}: {job_text.ending(each)}"


def _nested_jobs(client: RestClient, job: Json) -> Iterator[str]:
    if not job["nested"] or job_text.is_pending(job):
        return
    with suppress(RefusedError):
        listing = client.jobs(_NESTED_JOBS, instance=job["id"])
        for each in reversed(listing["jobs"]):
            yield f"{job_text.sentence(each)} ({each['name']})"
        if listing["next"]:
            yield f"and older ones: `skerry jobs --instance {job['id']}`"
