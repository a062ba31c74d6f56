"""The commands about the instance as a whole."""

import argparse
import json
import math
import time

from skerry.api.client.rest import RestClient
from skerry.api.text import say
from skerry.api.text.arguments import Run, parsed_by
from skerry.jobspec import duration, hostlist
from skerry.jobspec.errors import SkerryError


def drain(parser: argparse.ArgumentParser) -> Run:
    parser.add_argument(
        "-t", "--timeout", type=parsed_by(duration.parse), default=math.inf, metavar="TIME"
    )

    def run(args: argparse.Namespace) -> None:
        client, deadline = RestClient(on_outage=say), time.monotonic() + args.timeout
        # The newest is likely to end last, so that this takes few turns however many there are.
        while jobs := client.jobs(1, state="active")["jobs"]:
            if client.wait(jobs[0]["id"], deadline - time.monotonic())["state"] != "INACTIVE":
                raise SkerryError(f"jobs are still active after {duration.describe(args.timeout)}")

    return run


def resource_set(_parser: argparse.ArgumentParser) -> Run:
    return lambda _: print(json.dumps(RestClient().resources_as("R")))


def attribute(parser: argparse.ArgumentParser) -> Run:
    parser.add_argument("name", metavar="NAME", help="size, hostlist, jobid or instance-level")

    def run(args: argparse.Namespace) -> None:
        instance = RestClient().instance()
        values = {
            "size": len(hostlist.decode(instance["nodes"])),
            "hostlist": instance["nodes"],
            "jobid": instance["id"],
            "instance-level": instance["depth"],
        }
        if values.get(args.name) is None:
            raise SkerryError(
                f"`flux getattr {args.name}` is not supported; ask for one of: {', '.join(values)}"
            )
        print(values[args.name])

    return run
