"""The `skerry` command.

Each command is the module of its name, with `add_arguments(parser)` and `run(args) -> int`.
Only the chosen one is imported, so asking for a status never loads the server or the validators.
"""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from skerry.api.cli.startup import restore_environment
from skerry.api.text import say
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.wording import likely, quote, suggestion


class _Command(NamedTuple):
    summary: str
    example: str
    is_client: bool = True


_COMMANDS = {
    "serve": _Command("run the daemon", "--reserve-cpus 0-1", is_client=False),
    "agent": _Command("add this machine to a daemon", "--join head:8751", is_client=False),
    "start": _Command(
        "run a command with a private instance, as inside an allocation",
        "-- ./workflow.sh",
        is_client=False,
    ),
    "discover": _Command(
        "show what this machine offers, and what is excluded",
        "--topology machine.xml --nodes 4",
        is_client=False,
    ),
    "validate": _Command("check jobspec files", "train.yaml", is_client=False),
    "submit": _Command("submit a job and print its id", "-c 4 -g 1 -t 2h python train.py"),
    "run": _Command("run a job and stream its output", "-n 2 --label-io hostname"),
    "batch": _Command("submit a script that has an instance of its own", "-c 20 -g 4 sweep.sh"),
    "instance": _Command("say which instance this shell is talking to", "--json"),
    "jobs": _Command("list jobs, newest first", "--state pending"),
    "show": _Command("show a job in full", "f2B7xYz"),
    "why": _Command("say why a job waits, or how it ended", "f2B7xYz"),
    "logs": _Command("print a job's output", "-f f2B7xYz"),
    "wait": _Command("wait for jobs to end", "--all"),
    "acknowledge": _Command("keep failed jobs from failing their batch script", "f2B7xYz"),
    "cancel": _Command("cancel jobs", "--all --tag sweep"),
    "hold": _Command("keep waiting jobs from starting", "f2B7xYz"),
    "release": _Command("let held jobs start", "f2B7xYz"),
    "update": _Command("change a waiting job's urgency or time limit", "-t 4h f2B7xYz"),
    "events": _Command("follow what happens to jobs", "--tag sweep"),
    "queues": _Command("list the queues, with their limits", "--json"),
    "usage": _Command("add up core-hours and GPU-hours", "--since 7d"),
    "fit": _Command("say whether jobspecs would run together, now", "setup.yaml simulate.yaml"),
    "resources": _Command("draw the nodes, and the jobs on their cores and GPUs", "node0"),
    "drain": _Command("start no more jobs on some nodes", "'node[2-3]' replacing a fan"),
    "undrain": _Command("put drained nodes back to work", "'node[2-3]'"),
    "remove": _Command("forget nodes that have left for good", "node7"),
    "rescan": _Command("discover the hardware again, as after a change of MIG slices", "node0"),
    "backup": _Command("copy the database while the daemon runs", "monday.db"),
    "token": _Command(
        "create, list, revoke and confirm users' tokens", "create ada --lifetime 90d"
    ),
    "simulate": _Command("replay a job trace, and compare policies", "trace.swf.gz --load 1.5"),
    "doctor": _Command("check this machine, and say what to mend", "--state /var/lib/skerry"),
    "completion": _Command("print the code for a shell's Tab key", "bash", is_client=False),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{message}; see `{self.prog} --help`")
        self.exit(2)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.metavar == "COMMAND" and action.choices and value not in action.choices:
            self.error(f"unknown command {quote(value)}; {suggestion(value, action.choices)}")
        super()._check_value(action, value)


class _LazyParser(_Parser):
    """A command's parser, which learns its arguments only if it is the one chosen."""

    def learn(self) -> None:
        if not self.get_default("run"):
            module = importlib.import_module(
                f"{__name__}.commands.{self.get_default('subcommand')}"
            )
            module.add_arguments(self)
            self.set_defaults(run=module.run, usage_error=self.error)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.learn()
        namespace, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self._hint(unknown[0])}")
        return namespace, unknown

    def _hint(self, argument: str) -> str:
        if not argument.startswith("--"):
            return ""
        word = argument[2:].partition("=")[0]
        names = [flag[2:] for flag in self._option_string_actions if flag.startswith("--")]
        longer = (name for name in names if word in name.split("-"))  # --time for --time-limit
        name = next(longer, None) or likely(word, names)
        return f" (did you mean --{name}?)" if name else ""


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version

        print("skerry", version("skerry"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _dispatch(argv))


def guarded(command: Callable[[], int]) -> int:
    """Runs it, and turns whatever it raises into one line and an exit code."""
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


def _dispatch(argv: Sequence[str] | None) -> int:
    if "_ARGCOMPLETE" in os.environ:  # A shell asks what Tab should offer.
        from skerry.api.cli.commands import completion

        typed = [word for word in os.environ.get("COMP_LINE", "").split() if word in _COMMANDS]
        completion.answer(_parser(learnt=typed[:1]))
    parser = _parser()
    args = parser.parse_args(argv)
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    return int(args.run(args))


def _parser(learnt: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="skerry",
        description="Schedule jobs on cores, GPUs and MIG slices.",
        epilog="`skerry COMMAND --help` gives a command's options and an example.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    _add_url(parser, default=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", parser_class=_LazyParser)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            epilog=f"example:\n  skerry {name} {command.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(subcommand=name)
        if command.is_client:
            _add_url(subparser, default=argparse.SUPPRESS)  # keeps one given before the command
        if name in learnt:
            subparser.learn()
    return parser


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
