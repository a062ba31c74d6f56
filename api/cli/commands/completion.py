"""Shell completion. For each Tab the shell runs `skerry` again, which asks its own parsers."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import argcomplete
from argcomplete.completers import ChoicesCompleter, DirectoriesCompleter, FilesCompleter

from skerry.api.text import printable
from skerry.jobspec.errors import SkerryError

Choices = dict[str, str]  # each with a few words, which zsh and fish show beside it
_Completer = Callable[..., Any]

_SECONDS = 1.0  # A daemon that hangs must not hang the shell.
_NEWEST = 100
_STATES_THAT_MATTER = {
    **dict.fromkeys(("cancel", "wait"), "active"),
    **dict.fromkeys(("hold", "update"), "pending"),
    "release": "held",
}
_STATES = (
    *("pending", "held", "running", "active", "inactive"),
    *("completed", "failed", "canceled", "timeout"),
)
_TAKE_FILES = ("FILE", "SCRIPT", "TRACE")
_WHERE = """\
to turn it on, add a line to
  ~/.bashrc                   eval "$(skerry completion bash)"
  ~/.zshrc, after compinit    eval "$(skerry completion zsh)"
  ~/.config/fish/config.fish  skerry completion fish | source
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    parser.epilog = f"{_WHERE}\n{parser.epilog}"


def run(args: argparse.Namespace) -> int:
    print(argcomplete.shellcode(["skerry"], use_defaults=False, shell=args.shell))
    return 0


def answer(parser: argparse.ArgumentParser) -> None:
    """Writes the candidates where the shell reads them, and exits."""
    for action in _actions(parser):
        if completer := _completer(action):
            action.completer = completer  # type: ignore[attr-defined]
    nothing = ChoicesCompleter(())
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=nothing)


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from _actions(each)


def _completer(action: argparse.Action) -> _Completer | None:
    metavar = str(action.metavar)
    if action.choices or action.nargs == 0:
        return None
    if "|" in metavar:
        return lambda **_: [word for word in metavar.split("|") if word.islower()]
    if metavar in _TAKE_FILES or action.nargs == argparse.REMAINDER:
        return FilesCompleter()
    by_metavar: dict[str, _Completer] = {
        "DIR": DirectoriesCompleter(),
        "ID": _jobs,
        "NODES": _nodes,
    }
    by_name: dict[str, _Completer] = {"queue": _queues, "state": ChoicesCompleter(_STATES)}
    return by_metavar.get(metavar) or by_name.get(action.dest)


def _jobs(parsed_args: argparse.Namespace, action: argparse.Action, **_: Any) -> Choices:
    if parsed_args.subcommand == "token":
        tokens = _ask(parsed_args, "/v1/tokens", "tokens")
        return {str(token["id"]): printable(token["user"]) for token in tokens}
    owns = action.dest == "instance"
    state = "running" if owns else _STATES_THAT_MATTER.get(parsed_args.subcommand)
    jobs = _ask(parsed_args, "/v1/jobs", "jobs", state=state, limit=_NEWEST)
    return {
        job["id"]: printable(f"{job['result'] or job['state']} {job['name']}")
        for job in jobs
        if not owns or job["nested"]
    }


def _nodes(parsed_args: argparse.Namespace, **_: Any) -> list[str]:
    from skerry.jobspec import hostlist

    return hostlist.decode(_ask(parsed_args, "/v1/instance", "nodes") or "")


def _queues(parsed_args: argparse.Namespace, **_: Any) -> list[str]:
    return [queue["name"] for queue in _ask(parsed_args, "/v1/queues", "queues")]


def _ask(args: argparse.Namespace, path: str, field: str, **query: object) -> Any:
    from skerry.api.client import address
    from skerry.api.client.transport import Request, Transport

    with suppress(SkerryError, OSError):
        transport = Transport(address.resolve(getattr(args, "url", None)))
        return transport.call(Request("GET", path, query, timeout=_SECONDS))[field]
    return []
