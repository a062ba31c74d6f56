"""Submit a script, to run once in an instance of its own. Only ids go to stdout."""

import argparse
import posixpath
from typing import NoReturn

from skerry.api.client.transport import Json
from skerry.api.submit import batch_script, flux_options, lint
from skerry.api.submit import submission as _submission
from skerry.api.submit.submission import Submission
from skerry.api.text import say

_SCRIPT = "{{tmpdir}}/script"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [options] [SCRIPT [ARGUMENT...]]\n       %(prog)s [options] --wrap COMMAND..."
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument(
        "--wrap", action="store_true", help="make a script for /bin/sh of the words that follow"
    )
    _add_options(parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    """Those that a directive can give too."""
    parser.add_argument(
        "--no-wait",
        action="store_true",
        help="cancel the jobs that the script leaves behind, instead of waiting for them",
    )
    _submission.add_options(parser, unit="slot")


def run(args: argparse.Namespace) -> int:
    _submission.submit(args, prepare(args))
    return 0


def prepare(args: argparse.Namespace, *, is_for_flux: bool = False) -> Submission:
    """A script with `# flux:` directives is written for Flux too."""
    words = args.command[args.command[:1] == ["--"] :]
    name, arguments = "batch", []
    if args.wrap and words:
        script = batch_script.Script("--wrap", " ".join(words) + "\n")
        args.wrapped = words  # so that a {cc} among them gives each copy a jobspec of its own
        name = (words[0].split() or [name])[0]
    else:
        script = batch_script.read(None if words[:1] in ([], ["-"]) else words[0])
        is_for_flux |= _take_directives(script, args)
        if args.cc and not args.wrap:
            lint.check_copies(script.name, script.text)
        name, arguments = words[0] if words and words[0] != "-" else name, words[1:]
    if args.wrap:
        script = script._replace(text=f"#!/bin/sh\n{script.text}")
    args.job_name = args.job_name or posixpath.basename(name)[:255]
    args.command = ["flux", "broker"] * is_for_flux + [_SCRIPT, *arguments]
    if is_for_flux and args.output is None:
        args.output = "flux-{{id}}.out"
    submission = _submission.from_options(args)
    file = script.as_file()
    for jobspec, number in zip(submission.jobspecs, submission.copies or [0], strict=False):
        if args.cc and "wrapped" in args:
            file = script._replace(text=_submission.with_number(script.text, number)).as_file()
        system: Json = jobspec["attributes"]["system"]
        system["files"] = {**system.get("files", {}), "script": file}
        if not is_for_flux:
            system["nested"] = True
        if args.no_wait:
            system["no-wait"] = True
    return submission


def _take_directives(script: batch_script.Script, args: argparse.Namespace) -> bool:
    """Lays the command line over them. Returns whether any was Flux's."""
    directives = list(script.directives())
    if not directives:
        if foreign := script.foreign_directive():
            say(
                f"warning: {script.name}: {foreign} lines have no effect; write `# skerry: OPTIONS`"
            )
        return False

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            args.usage_error(f"{directive.where}: {message}")
            raise AssertionError

    parser = Parser(add_help=False)
    _add_options(parser)
    flux_options.add_arguments(parser)
    written = argparse.Namespace()
    for directive in directives:
        parser.parse_args(directive.arguments, written)
    for name, value in vars(written).items():
        given = getattr(args, name, None)
        if isinstance(given, list) and name != "cc":
            setattr(args, name, (value or []) + given)
        elif given is None or given is False:
            setattr(args, name, value)
    return any(directive.is_for_flux for directive in directives)
