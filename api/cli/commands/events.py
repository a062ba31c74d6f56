"""Print what happens to jobs, a line at a time."""

import argparse
import json
import time

from skerry.api.cli import selection
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import Json
from skerry.api.text import arguments, printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "ids",
        nargs="*",
        type=arguments.job_id,
        metavar="ID",
        help="only these jobs, from their submission until they have ended",
    )
    add("--tag", help="only jobs with this tag")
    add("--user", help="only this user's jobs")
    add("--event", action="append", default=[], metavar="NAME", help="only these: start, clean")
    arguments.add_instance(parser)
    add("--tree", action="store_true", help="with those of nested jobs")
    add("--since", metavar="WHEN", help="now (the default), start, or a `cursor` from --json")
    add("--no-follow", action="store_true", help="stop at the present")
    add("--json", action="store_true", help="print one JSON object a line")


def run(args: argparse.Namespace) -> int:
    if args.ids and (args.tag or args.user or args.tree):
        args.usage_error(
            "ids go without --tag, --user and --tree; --instance ID looks inside a job"
        )
    client = RestClient(args.url, on_outage=say, instance=args.instance)
    names = [name for text in args.event for name in text.split(",")]
    statuses = selection.statuses(client, args.ids)
    active = {job["id"] for job in statuses if job["state"] != "INACTIVE"}
    follow = not args.no_follow and (bool(active) or not args.ids)
    with client.events(
        args.since or ("now" if follow and not args.ids else "start"),
        jobs=args.ids,
        tag=args.tag,
        user=None if args.user == "all" else args.user,
        names=[*names, "clean"] if names and args.ids else names,
        tree=args.tree,
        follow=follow,
    ) as stream:
        for event in stream:
            if not names or event["name"] in (*names, "gap"):
                line = json.dumps(event | {"cursor": stream.cursor}) if args.json else _line(event)
                print(line, flush=True)
            if event["name"] == "clean" and event["job"] in active:
                active.remove(event["job"])
                if not active and follow:
                    break
    return 0


def _line(event: Json) -> str:
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.get("timestamp")))
    if event["job"] is None:
        return printable(f"{moment}  {event['name']}  {event.get('message', '')}".rstrip())
    details = " ".join(
        f"{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in (event.get("context") or {}).items()
    )
    if event["name"] == "clean":
        details = event["result"] + (f": {event['reason']['message']}" if event["reason"] else "")
    return printable(
        f"{moment}  {event['job']}  {event['job_name']}  {event['name']}  {details}"
    ).rstrip()
