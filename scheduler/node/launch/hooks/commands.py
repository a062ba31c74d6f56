"""Puts `skerry`, and in a Flux instance the stand-in for `flux`, on the PATH of a nested script.

Each is a launcher in the job's temporary directory, so nothing is installed, and it starts this
node's own Python. Jobs inside the instance inherit the script's PATH. On another node that names
a directory which is not there, so they get a launcher of their own.
"""

import os
import posixpath
import shlex
from pathlib import Path

from skerry.scheduler.host import interpreter
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.launch.plan import add_file
from skerry.scheduler.node.shepherd.protocol import Plan

_SKERRY_DIRECTORY, _FLUX_DIRECTORY = "/.skerry-bin", "/.skerry-flux-bin"
# Of the installed launcher, the lines that save the variables which a shell drops or changes.
_INSTALLED = Path(interpreter.__file__).parents[2].joinpath("api/cli/skerry").read_text("ascii")
[_SAVING] = [paragraph for paragraph in _INSTALLED.split("\n\n") if "SKERRY_SAVED_" in paragraph]


def apply(plan: Plan, launch: NodeLaunch) -> None:
    nested = launch.jobspec.nested
    if launch.jobspec.shell.container:  # An image has neither this Python nor this package.
        return
    for environment in plan["environments"]:
        if not nested and _FLUX_DIRECTORY not in environment.get("PATH", ""):
            continue
        entries = environment.get("PATH", f"/usr/local/bin:{os.defpath}").split(":")
        inherited = [entry for entry in entries if entry.endswith(_FLUX_DIRECTORY)]
        if not nested and all(_is_here(entry, plan) for entry in inherited):
            continue
        # A real `flux` must be hidden, but the user's own `skerry` comes first.
        first = [_add(plan, _FLUX_DIRECTORY, "flux")] if inherited or nested == "flux" else []
        others = [one for one in entries if not one.endswith((_FLUX_DIRECTORY, _SKERRY_DIRECTORY))]
        environment["PATH"] = ":".join([*first, *others, _add(plan, _SKERRY_DIRECTORY, "skerry")])


def _is_here(directory: str, plan: Plan) -> bool:
    """Return whether a job's directory exists. No other path is looked at: its server may hang."""
    tmpdir = posixpath.dirname(directory)
    is_temporary = posixpath.dirname(tmpdir) == posixpath.dirname(plan["tmpdir"])
    return is_temporary and os.access(directory, os.F_OK, follow_symlinks=False)


def _add(plan: Plan, directory: str, command: str) -> str:
    """Add a command's launcher to the plan, and return the directory that it will be in."""
    package = "flux" if command == "flux" else "cli"
    python = interpreter.running(f"skerry.api.{package}", in_a_job=True)
    script = f'#!/bin/sh\n{_SAVING}\nexec {shlex.join(python)} "$@"\n'
    add_file(plan, f"{directory[1:]}/{command}", os.fsencode(script), 0o700)
    return plan["tmpdir"] + directory
