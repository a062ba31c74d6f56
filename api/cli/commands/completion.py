"""Shell completion. For each Tab the shell runs `skerry` again, which asks its own parsers."""

import argparse
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import argcomplete
from argcomplete.completers import ChoicesCompleter, DirectoriesCompleter, FilesCompleter

from skerry.api.client.rest import RestClient
from skerry.api.text import printable
from skerry.api.text.arguments import Run, all_actions
from skerry.jobspec import hostlist
from skerry.jobspec.errors import SkerryError

_Completer = Callable[..., object]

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


def completion(parser: argparse.ArgumentParser) -> Run:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))
    parser.epilog = f"{_WHERE}\n{parser.epilog}"
    shellcode = partial(argcomplete.shellcode, ["skerry"], use_defaults=False)
    return lambda args: print(shellcode(shell=args.shell))


def answer(parser: argparse.ArgumentParser) -> None:
    """Write the candidates where the shell reads them, and exit."""
    for action in all_actions(parser):
        if completer := _completer(action):
            action.completer = completer  # type: ignore[attr-defined]
    nothing = ChoicesCompleter(())
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=nothing)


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
        "ID": _asking(_ids),
        "NODES": _asking(lambda client, *_: hostlist.decode(client.instance()["nodes"])),
    }
    by_name: dict[str, _Completer] = {
        "queue": _asking(lambda client, *_: [each["name"] for each in client.queues()["queues"]]),
        "state": ChoicesCompleter(_STATES),
    }
    return by_metavar.get(metavar) or by_name.get(action.dest)


def _asking(
    ask: Callable[[RestClient, argparse.Namespace, argparse.Action], Iterable[str]],
) -> _Completer:
    """Return a completer that asks the daemon, and offers nothing if that fails."""

    def complete(parsed_args: argparse.Namespace, action: argparse.Action, **_: object) -> object:
        with suppress(SkerryError, OSError):
            client = RestClient(getattr(parsed_args, "url", None), patience=0, timeout=_SECONDS)
            return ask(client, parsed_args, action)
        return []

    return complete


def _ids(client: RestClient, args: argparse.Namespace, action: argparse.Action) -> dict[str, str]:
    """Return the ids of jobs or tokens, each with a few words that zsh and fish show beside it."""
    if args.subcommand == "token":
        return {str(token["id"]): printable(token["user"]) for token in client.tokens()["tokens"]}
    owns = action.dest == "instance"
    state = "running" if owns else _STATES_THAT_MATTER.get(args.subcommand)
    return {
        job["id"]: printable(f"{job['result'] or job['state']} {job['name']}")
        for job in client.jobs(_NEWEST, state=state)["jobs"]
        if not owns or job["nested"]
    }
