"""The `skerry` command: the table of commands, the choice of one, and errors as exit codes.

Only the chosen command is imported, so asking for a status never loads the server or validators.
"""

import argparse
import binascii
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import NoReturn

from skerry.api.text import say
from skerry.api.text.arguments import Option, add_command, all_actions
from skerry.jobspec.errors import SkerryError, likely, quote, suggestion

# Each command's module in `commands`, its summary, and the arguments of an example.
COMMANDS = {
    "serve": ("serve", "run the daemon", "--reserve-cpus 0-1"),
    "agent": ("agent", "add this machine to a daemon", "--join head:8751"),
    "start": ("start", "run a command with a private instance, as in an allocation", "./flow.sh"),
    "discover": ("serve", "show what this machine offers, and what it excludes", "--details"),
    "validate": ("jobspecs", "check jobspec files, with no daemon", "train.yaml"),
    "submit": ("submit", "submit a job and print its id", "-c 4 -g 1 -t 2h python train.py"),
    "run": ("submit", "run a job and stream its output", "-n 2 --label-io hostname"),
    "batch": ("submit", "submit a script that has an instance of its own", "-c 20 -g 4 sweep.sh"),
    "alloc": ("submit", "get a shell with an instance of its own", "-c 8 -g 1 -t 2h"),
    "attach": ("interactive", "join a job's terminal, or else its output", "f2B7xYz"),
    "exec": ("interactive", "run a command inside a running job", "f2B7xYz -- nvidia-smi"),
    "forward": ("interactive", "carry a job's port to this machine", "f2B7xYz --local 8888"),
    "instance": ("instance", "say which instance this shell is talking to", "--json"),
    "jobs": ("jobs", "list jobs, newest first", "--state pending"),
    "show": ("jobs", "show a job in full", "f2B7xYz"),
    "why": ("jobs", "say why a job waits, or how it ended", "f2B7xYz"),
    "logs": ("follow", "print a job's output; exit with 1 if it all went to files", "-f f2B7xYz"),
    "fetch": ("fetch", "download the files that a job has kept", "f2B7xYz results"),
    "wait": ("follow", "wait for jobs to end", "--all"),
    "acknowledge": ("control", "keep failed jobs from failing their batch script", "f2B7xYz"),
    "cancel": ("control", "cancel jobs, and do not wait for them to end", "--all --tag sweep"),
    "kill": ("control", "signal the tasks of running jobs; it cancels nothing", "-s USR1 f2B7xYz"),
    "hold": ("control", "keep waiting jobs from starting", "f2B7xYz"),
    "release": ("control", "let held jobs start", "f2B7xYz"),
    "update": (
        "control",
        "change a time limit, or a waiting job's urgency",
        "-t +2h f2B7xYz",
    ),
    "events": ("follow", "follow what happens to jobs", "--tag sweep"),
    "queues": ("instance", "list the queues, with their limits", "--json"),
    "usage": ("instance", "add up core-hours and GPU-hours", "--since 7d"),
    "fit": ("jobspecs", "say whether jobspecs would run together, now", "setup.yaml run.yaml"),
    "resources": ("nodes", "draw the nodes, and the jobs on their cores and GPUs", "node0"),
    "drain": ("nodes", "start no more jobs on some nodes", "'node[2-3]' replacing a fan"),
    "undrain": ("nodes", "put drained nodes back to work", "'node[2-3]'"),
    "remove": ("nodes", "forget nodes that have left for good", "node7"),
    "rescan": ("nodes", "discover the hardware again, as after a change of MIG slices", "node0"),
    "backup": ("instance", "copy the database while the daemon runs", "monday.db"),
    "token": ("instance", "create, list, revoke and confirm tokens", "create ada --lifetime 90d"),
    "simulate": ("simulate", "replay a job trace, and compare policies", "trace.swf.gz --load 1.5"),
    "doctor": ("doctor", "check this machine, and say what to mend", "--state /var/lib/skerry"),
    "completion": ("completion", "print the code for a shell's Tab key", "bash"),
}
_NOT_CLIENTS = "serve", "agent", "start", "discover", "validate", "completion"
_URL_HELP = "http://HOST:PORT, https://HOST:PORT or unix:PATH (default: $SKERRY_URL, else local)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{message}; see `{self.prog} --help`")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


def guarded(command: Callable[[], int]) -> int:
    """Run a command, and turn whatever it raises into one line and an exit code."""
    _restore_environment()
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
    if "--version" in takewhile(lambda word: word != name, words):
        from importlib.metadata import version

        print("skerry", version("skerry"))
        return 0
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
    Option("--version", "print the version")(parser)
    Option("--url URL", _URL_HELP)(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (module, summary, example) in COMMANDS.items():
        if list_all or name in chosen:
            subparser = add_command(commands.add_parser, name, summary, example)
        if name in chosen:
            if name not in _NOT_CLIENTS:  # With no default, it keeps one given before the command.
                Option("--url URL", _URL_HELP, default=argparse.SUPPRESS)(subparser)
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


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        # The interpreter flushes once more as it exits, and would report the same failure itself.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _restore_environment() -> None:
    """Undo what starting this program did to the environment, which jobs are given."""
    # The launcher saves here what its shell may drop or change.
    pieces: list[str] = []
    while piece := os.environ.pop(f"SKERRY_SAVED_{len(pieces) + 1}", ""):
        pieces.append(piece)
    with suppress(ValueError):
        os.environb.update(_parse_environ(binascii.a2b_base64("".join(pieces))))
    # In the C locale, Python sets this for itself (PEP 538).
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8"):
        with suppress(OSError), open("/proc/self/environ", "rb") as file:  # noqa: PTH123
            given = _parse_environ(file.read()).get(b"LC_CTYPE")
            del os.environ["LC_CTYPE"]
            if given is not None:
                os.environb[b"LC_CTYPE"] = given


def survive_warning_signals() -> None:
    """Make a command that only waits for jobs outlive the signals that give them time to save.

    Its jobs get these from their instance, and its death would fail the script.
    """
    spared = [signal.SIGUSR1, signal.SIGUSR2]
    if "SKERRY_JOB_ID" in os.environ:
        spared.append(signal.SIGALRM)
        # By this name the shepherd spares it a warning that is SIGTERM or SIGINT.
        with suppress(OSError), open("/proc/self/comm", "wb") as name:  # noqa: PTH123
            name.write(b"skerry-client")
    for number in spared:
        signal.signal(number, lambda *_: None)


def _parse_environ(block: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in block.split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}
