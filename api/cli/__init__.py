"""The `skerry` command: the table of commands, the choice of one, and errors as exit codes.

Only the chosen command is imported, so asking for a status never loads the server or validators.
"""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple, NoReturn

from skerry.api.cli.startup import restore_environment
from skerry.api.text import say
from skerry.api.text.arguments import add_command, all_actions
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.wording import likely, quote, suggestion


class Command(NamedTuple):
    """Where a command is in `commands`, and what the help says of it."""

    module: str
    summary: str
    example: str


COMMANDS = {
    "serve": Command("serve", "run the daemon", "--reserve-cpus 0-1"),
    "agent": Command("agent", "add this machine to a daemon", "--join head:8751"),
    "start": Command(
        "start",
        "run a command with a private instance, as inside an allocation",
        "-- ./workflow.sh",
    ),
    "discover": Command(
        "nodes",
        "show what this machine offers, and what is excluded",
        "--topology machine.xml --nodes 4",
    ),
    "validate": Command("jobspecs", "check jobspec files", "train.yaml"),
    "submit": Command("submit", "submit a job and print its id", "-c 4 -g 1 -t 2h python train.py"),
    "run": Command("submit", "run a job and stream its output", "-n 2 --label-io hostname"),
    "batch": Command(
        "submit", "submit a script that has an instance of its own", "-c 20 -g 4 sweep.sh"
    ),
    "instance": Command("instance", "say which instance this shell is talking to", "--json"),
    "jobs": Command("jobs", "list jobs, newest first", "--state pending"),
    "show": Command("jobs", "show a job in full", "f2B7xYz"),
    "why": Command("jobs", "say why a job waits, or how it ended", "f2B7xYz"),
    "logs": Command("follow", "print a job's output", "-f f2B7xYz"),
    "wait": Command("follow", "wait for jobs to end", "--all"),
    "acknowledge": Command(
        "control", "keep failed jobs from failing their batch script", "f2B7xYz"
    ),
    "cancel": Command("control", "cancel jobs", "--all --tag sweep"),
    "hold": Command("control", "keep waiting jobs from starting", "f2B7xYz"),
    "release": Command("control", "let held jobs start", "f2B7xYz"),
    "update": Command("control", "change a waiting job's urgency or time limit", "-t 4h f2B7xYz"),
    "events": Command("follow", "follow what happens to jobs", "--tag sweep"),
    "queues": Command("instance", "list the queues, with their limits", "--json"),
    "usage": Command("instance", "add up core-hours and GPU-hours", "--since 7d"),
    "fit": Command(
        "jobspecs", "say whether jobspecs would run together, now", "setup.yaml simulate.yaml"
    ),
    "resources": Command("nodes", "draw the nodes, and the jobs on their cores and GPUs", "node0"),
    "drain": Command("nodes", "start no more jobs on some nodes", "'node[2-3]' replacing a fan"),
    "undrain": Command("nodes", "put drained nodes back to work", "'node[2-3]'"),
    "remove": Command("nodes", "forget nodes that have left for good", "node7"),
    "rescan": Command(
        "nodes", "discover the hardware again, as after a change of MIG slices", "node0"
    ),
    "backup": Command("admin", "copy the database while the daemon runs", "monday.db"),
    "token": Command(
        "admin", "create, list, revoke and confirm users' tokens", "create ada --lifetime 90d"
    ),
    "simulate": Command(
        "simulate", "replay a job trace, and compare policies", "trace.swf.gz --load 1.5"
    ),
    "doctor": Command(
        "doctor", "check this machine, and say what to mend", "--state /var/lib/skerry"
    ),
    "completion": Command("completion", "print the code for a shell's Tab key", "bash"),
}
_NOT_CLIENTS = "serve", "agent", "start", "discover", "validate", "completion"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{message}; see `{self.prog} --help`")
        self.exit(2)


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print("skerry", version("skerry"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


def guarded(command: Callable[[], int]) -> int:
    """Run a command, and turn whatever it raises into one line and an exit code."""
    restore_environment()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's name may be in any script
    try:
        try:
            return command()
        finally:
            _flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except SkerryError as error:
        say(str(error))
    except OSError as error:
        message = error.strerror or str(error)
        say(f"{error.filename}: {message}" if error.filename else message)
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        if isinstance(error, MemoryError) or error.args == ("can't start new thread",):
            say("this machine is short of processes or memory (see ulimit -u, and pids.max)")
        else:
            say(f"internal error: {error!r}; set PYTHONDEVMODE=1 to see where")
    return 1


def _dispatch(words: Sequence[str]) -> int:
    if "_ARGCOMPLETE" in os.environ:  # A shell asks what Tab should offer.
        from skerry.api.cli.commands import completion

        typed = [word for word in os.environ.get("COMP_LINE", "").split() if word in COMMANDS]
        completion.answer(build_parser(typed[:1]))
    pairs = pairwise(["", *words])
    name = next((word for before, word in pairs if word[:1] != "-" and before != "--url"), None)
    # Unless an option comes first, such as --help, the other commands need no parser at all.
    parser = build_parser([name or ""], list_all=name not in words[:1])
    if name is not None and name not in COMMANDS:
        parser.error(f"unknown command {quote(name)}; {suggestion(name, COMMANDS)}")
    args, unknown = parser.parse_known_args(words)
    if unknown:
        hint = _hint(parser, unknown[0])
        args.usage_error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    return int(args.run(args) or 0)


def build_parser(chosen: Collection[str], list_all: bool = True) -> argparse.ArgumentParser:
    """Return the parser of `skerry`. Only the `chosen` commands are loaded, and take arguments."""
    parser = _Parser(
        prog="skerry",
        description="Schedule jobs on cores, GPUs and MIG slices.",
        epilog="`skerry COMMAND --help` gives a command's options and an example.",
        allow_abbrev=False,
    )
    parser.set_defaults(usage_error=parser.error)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    _add_url(parser, default=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (module, summary, example) in COMMANDS.items():
        if list_all or name in chosen:
            subparser = add_command(commands.add_parser, name, summary, example)
        if name in chosen:
            if name not in _NOT_CLIENTS:
                _add_url(subparser, default=argparse.SUPPRESS)  # keeps one given before the command
            command = getattr(importlib.import_module(f"{__name__}.commands.{module}"), name)
            subparser.set_defaults(subcommand=name, run=command(subparser))
    return parser


def _hint(parser: argparse.ArgumentParser, argument: str) -> str:
    if not argument.startswith("--"):
        return ""
    word = argument[2:].partition("=")[0]
    flags = (flag for action in all_actions(parser) for flag in action.option_strings)
    names = [flag[2:] for flag in flags if flag.startswith("--") and flag != "--version"]
    longer = (name for name in names if word in name.split("-"))  # --time for --time-limit
    name = next(longer, None) or likely(word, names)
    return f" (did you mean --{name}?)" if name and name != word else ""


def _add_url(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--url",
        default=default,
        help="the daemon, as http://HOST:PORT, https://HOST:PORT or unix:PATH "
        "(default: $SKERRY_URL, else the local socket)",
    )


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        # The interpreter flushes once more as it exits, and would report the same failure itself.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
