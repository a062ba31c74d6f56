"""`start`, which runs a command with a private instance."""

import argparse
import math
import os
import resource
from contextlib import closing
from pathlib import Path

from skerry.api.cli import daemon_log, serve_options
from skerry.api.server.settings import Settings
from skerry.api.start.launchers import Request, World, find_world
from skerry.api.start.reaper import Reaper
from skerry.api.submit import lint
from skerry.api.text.arguments import TIME_LIMIT_HELP, Run, option
from skerry.jobspec import duration
from skerry.jobspec.errors import FormatError

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_TAKE_A_VALUE = ("--rcfile", "--init-file", "-o", "-O")  # of their options
_OTHER_DEFAULTS = {
    "listen": "also serve on TCP; port 0 takes a free one",
    "state": "keep history and output here, and carry unfinished jobs over to the next start",
    "agents": "where the other ranks join (default: any interface, a free port)",
}


def start(parser: argparse.ArgumentParser) -> Run:
    parser.usage = "[srun|mpirun|...] %(prog)s [options] [--] [COMMAND...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    option(
        parser,
        "--wait",
        "when the command ends, let its jobs finish, and fail if one does; or cancel them "
        "(default: wait if it exits with 0, and is no interactive shell)",
        action=argparse.BooleanOptionalAction,
    )
    help = f"end then, if the allocation does not end sooner; {TIME_LIMIT_HELP}"
    option(parser, "-t --time-limit TIME", help, _time_limit)
    option(parser, "--alone", "ignore the launcher's other ranks, as in srun --pty")
    option(
        parser,
        "--join-timeout TIME",
        "how long to wait for all ranks (default 2m); seconds, or with a unit",
        lambda text: _checked(duration.parse(text)),
        default=120.0,
    )
    option(
        parser,
        "--rendezvous DIR",
        "a directory that all hosts share, for launchers without PMI-1 "
        "(default ~/.cache/skerry/rendezvous)",
        Path,
    )
    option(parser, "--config FILE", "a TOML file, as for serve", Path)
    serve_options.add_to(parser, helps=_OTHER_DEFAULTS)
    return _start


def _start(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    given = serve_options.given(args)
    os.environ.pop("SKERRY_JOIN_TOKEN", None)  # It would be that of an outer instance.
    command = command or [os.environ.get("SHELL") or "/bin/sh"]
    request = Request(
        command,
        dict(os.environ),
        resource.getrlimit(resource.RLIMIT_NOFILE),
        World() if args.alone else find_world(os.environ),
        Settings(**given),
        keeps_state="state" in given,
        listens="listen" in given,
        waits=False if args.wait is None and _is_interactive(command) else args.wait,
        time_limit=args.time_limit,
        join_timeout=args.join_timeout,
        rendezvous_dir=args.rendezvous,
    )
    if request.world.rank == 0:
        lint.check_command(list(request.command))
    if request.world.pmi_fd is not None:
        os.set_inheritable(request.world.pmi_fd, False)
    if request.world.size > 1 and "join_token_file" in given:
        args.usage_error("under a launcher the ranks make their own secret; drop --join-token-file")
    with closing(Reaper()) as reaper:
        import uvloop

        daemon_log.start(given.get("log_format"), given.get("log_level"))
        if request.world.rank == 0:
            from skerry.api.start.leader import lead as take_part
        else:
            from skerry.api.start.follower import follow as take_part
        return uvloop.run(take_part(request, reaper))


def _time_limit(text: str) -> float | None:
    seconds = duration.parse_limit(text)
    return None if seconds == math.inf else _checked(seconds)


def _is_interactive(command: list[str]) -> bool:
    """Return whether the command is a shell that reads typed commands, and not a script."""
    program, *arguments = command
    if Path(program).name not in (*_SHELLS, Path(os.environ.get("SHELL", "")).name):
        return False
    letters = ""
    for before, word in zip([program, *arguments], arguments, strict=False):
        if not word.startswith(("-", "+")) and before not in _TAKE_A_VALUE:
            return False
        letters += "" if word.startswith("--") or before in _TAKE_A_VALUE else word
    return "c" not in letters and ("i" in letters or os.isatty(0))


def _checked(seconds: float) -> float:
    if not 0 < seconds < 10**9:
        raise FormatError("expected a time above zero, such as 90s or 2h")
    return seconds
