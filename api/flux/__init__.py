"""A stand-in for the `flux` command, inside the instances that Flux's jobspecs ask for.

It has the commands that everyday batch scripts use, with Flux's options, output and exit codes,
and refuses every other by name. Each is written like a command of `skerry`.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from skerry.api.cli import guarded, survive_warning_signals
from skerry.api.text import say
from skerry.api.text.arguments import Run
from skerry.jobspec.errors import SkerryError

_COMMANDS = {
    "run": "flux.commands.run",
    "submit": "flux.commands.submit",
    "batch": "flux.commands.batch",
    "jobs": "flux.listing.jobs",
    "cancel": "cli.commands.control.cancel",
    "job cancel": "cli.commands.control.cancel",
    "job kill": "cli.commands.control.kill",
    "job info": "flux.commands.job_info",
    "job attach": "flux.commands.job_attach",
    "job status": "flux.commands.job_status",
    "job wait": "flux.commands.job_wait",
    "queue drain": "flux.commands.drain",
    "queue idle": "flux.commands.drain",
    "resource list": "flux.listing.resources",
    "resource info": "flux.listing.resource_counts",
    "resource R": "flux.commands.resource_set",
    "getattr": "flux.commands.attribute",
}
_ABOUT = f"this `flux` is Skerry's stand-in, which has: {', '.join(_COMMANDS)}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: {message}; `{self.prog} --help` lists what Skerry's stand-in takes")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _dispatch(list(sys.argv[1:] if argv is None else argv)))


def _dispatch(words: list[str]) -> int:
    if words[:1] in ([], ["help"], ["-h"], ["--help"]):
        print(_ABOUT)
        return 0 if words else 1
    if words[0] == "mini" and words[1:2] in (["run"], ["submit"], ["batch"]):
        del words[0]
    is_group = any(name.startswith(f"{words[0]} ") for name in (*_COMMANDS, "mini "))
    name, arguments = " ".join(words[: 1 + is_group]), words[1 + is_group :]
    if name not in _COMMANDS:
        raise SkerryError(f"`flux {name}` is not supported: {_ABOUT}")
    module, _, function = _COMMANDS[name].rpartition(".")
    parser = _Parser(prog=f"flux {name}")
    parser.set_defaults(url=None, usage_error=parser.error)
    run: Run = getattr(importlib.import_module(f"skerry.api.{module}"), function)(parser)
    survive_warning_signals()
    return run(parser.parse_args(arguments)) or 0
