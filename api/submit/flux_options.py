"""Flux's further options, for the `flux` stand-in and for `# flux:` directives.

Each is another way to write one of ours, or has nothing to act on here.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial

from skerry.api.text.arguments import at_least_one, parsed_by, parsed_later, whole_number
from skerry.jobspec.errors import FormatError
from skerry.jobspec.wording import quote

WAITABLE = "waitable"  # the tag that stands for Flux's flag

_PER_RESOURCE = ("cores", "tasks-per-node", "tasks-per-core", "gpus-per-node")
_FLAGS = (WAITABLE, "debug", "novalidate")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Flux's other options").add_argument

    def synonym(*flags: str, dest: str, rewrite: Callable[[str], str], metavar: str) -> None:
        add(*flags, dest=dest, action="append", type=parsed_by(rewrite), metavar=metavar)

    synonym("-S", "--setattr", dest="setattr", rewrite=str, metavar="KEY[=VALUE]")
    synonym("-B", "--bank", dest="setattr", rewrite='bank="{}"'.format, metavar="NAME")
    synonym("--env-remove", dest="env", rewrite="-{}".format, metavar="PATTERN")
    synonym("--env-file", dest="env", rewrite="^{}".format, metavar="FILE")
    synonym("--taskmap", dest="setopt", rewrite=_taskmap, metavar="SCHEME[:VALUE]")
    add("--flags", dest="tag", action="extend", type=parsed_by(_tags), metavar=WAITABLE)
    add("--quiet", action="store_true", help="print no ids")
    add("-u", "--unbuffered", "-v", "--verbose", action="store_true", help="no effect")


def add_per_resource(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("resources in all (not with -n, -c or -g)").add_argument
    for name in _PER_RESOURCE:
        add(f"--{name}", dest=f"all {name}", metavar="N")


def rewrite_per_resource(args: argparse.Namespace) -> None:
    """Turn the per-resource options into slots, and the shell option that counts the tasks."""
    counts = {
        name: parsed_later(args, f"--{name}", partial(whole_number, least="gpus" not in name), text)
        for name in _PER_RESOURCE
        if (text := getattr(args, f"all {name}")) is not None
    }
    if not counts:
        return
    if args.tasks or args.cores or args.gpus:
        args.usage_error(f"--{next(iter(counts))} cannot go with -n, -c or -g")
    if {"tasks-per-node", "tasks-per-core"} <= counts.keys():
        args.usage_error("give either --tasks-per-node or --tasks-per-core")
    for kind in ("node", "core"):
        if count := counts.get(f"tasks-per-{kind}"):
            args.setopt = [f"per-resource.type={kind}", f"per-resource.count={count}", *args.setopt]
    if args.nodes is None:
        if "gpus-per-node" in counts or "cores" not in counts:
            args.usage_error(f"--{list(counts)[-1]} needs -N")
        args.tasks = str(counts["cores"])
        return
    args.gpus = str(counts.get("gpus-per-node", 0))
    if "cores" in counts:
        nodes = parsed_later(args, "-N", at_least_one, args.nodes)
        if counts["cores"] % nodes:
            args.usage_error(f"{counts['cores']} cores cannot be divided between {nodes} nodes")
        args.tasks, args.cores = args.nodes, str(counts["cores"] // nodes)


def _taskmap(text: str) -> str:
    scheme, has_value, value = text.partition(":")
    return "taskmap=" + json.dumps({"scheme": scheme} | ({"value": value} if has_value else {}))


def _tags(text: str) -> list[str]:
    flags = text.split(",")
    for flag in flags:
        if flag not in _FLAGS:
            raise FormatError(f"unknown flag {quote(flag)}")
    return [WAITABLE] if WAITABLE in flags else []
