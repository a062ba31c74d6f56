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
from skerry.api.text.arguments import TIME_LIMIT_HELP, Option, command, command_words
from skerry.jobspec import duration
from skerry.jobspec.errors import FormatError

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_TAKE_A_VALUE = ("--rcfile", "--init-file", "-o", "-O")  # of their options
_OTHER_HELP = {
    "listen": "serve on TCP too; port 0 takes a free one (default: only on a Unix socket)",
    "state": "keep history and output here, and carry unfinished jobs over to the next start; "
    "only the first rank uses it (default: under $TMPDIR, and deleted at the end)",
    "agents": "where the other ranks join (default: any interface, a free port)",
    "topology": "rehearse on a recorded machine or cluster; under a launcher, each rank is one "
    "copy of it (default: none)",
}


def _checked(seconds: float) -> float:
    if not 0 < seconds < 10**9:
        raise FormatError("expected a time above zero, such as 90s or 2h")
    return seconds


def _time_limit(text: str) -> float | None:
    seconds = duration.parse_limit(text)
    return None if seconds == math.inf else _checked(seconds)


@command(
    command_words("[srun|mpirun|...] %(prog)s [options] [--] [COMMAND...]"),
    Option(
        "--wait",
        "when the command ends, let its jobs finish, and fail if one does; or cancel them "
        "(default: wait if it exits with 0, and is no interactive shell)",
        action=argparse.BooleanOptionalAction,
    ),
    Option(
        "-t --time-limit TIME",
        "end then, if the allocation does not end sooner; for schedulers that cannot be asked, "
        f"such as PBS; {TIME_LIMIT_HELP} (default: with the allocation)",
        _time_limit,
    ),
    Option("--alone", "ignore the launcher's other ranks, as in `srun -N 2 --pty bash`"),
    Option(
        "--join-timeout TIME",
        "how long to wait for all ranks before naming the missing; seconds, or with a unit "
        "(default: 2m)",
        lambda text: _checked(duration.parse(text)),
        default=120.0,
    ),
    Option(
        "--rendezvous DIR",
        "a directory that all hosts share, for launchers without PMI-1 "
        "(default: ~/.cache/skerry/rendezvous)",
        Path,
    ),
    serve_options.CONFIG,
    *(each.with_help(_OTHER_HELP.get(name)) for name, each in serve_options.OPTIONS.items()),
)
def start(args: argparse.Namespace) -> int:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    given = serve_options.given(args)
    os.environ.pop("SKERRY_JOIN_TOKEN", None)  # It would be that of an outer instance.
    words = words or [os.environ.get("SHELL") or "/bin/sh"]
    request = Request(
        words,
        dict(os.environ),
        resource.getrlimit(resource.RLIMIT_NOFILE),
        World() if args.alone else find_world(os.environ),
        Settings(**given),
        keeps_state="state" in given,
        listens="listen" in given,
        waits=False if args.wait is None and _is_interactive(words) else args.wait,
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


def _is_interactive(words: list[str]) -> bool:
    """Return whether the command is a shell that reads typed commands, and not a script."""
    program, *arguments = words
    if Path(program).name not in (*_SHELLS, Path(os.environ.get("SHELL", "")).name):
        return False
    letters = ""
    for before, word in zip([program, *arguments], arguments, strict=False):
        if not word.startswith(("-", "+")) and before not in _TAKE_A_VALUE:
            return False
        letters += "" if word.startswith("--") or before in _TAKE_A_VALUE else word
    return "c" not in letters and ("i" in letters or os.isatty(0))
