"""Signals for a part's processes."""

import contextlib
import os
import re
import signal
from collections.abc import Container, Iterable
from pathlib import Path

from . import processes
from .processes import Process

Identity = tuple[int, float]  # a pid, and when it began

_CLIENT = "skerry-client"  # the name of a process that only waits for jobs, which are warned anyway
_SHELLS = frozenset({"bash", "dash", "ash", "busybox", "ksh", "ksh93", "mksh", "zsh"})
_SCRIPT_FD = 255  # on which bash keeps its script open
_LONGEST_SCRIPT = 1 << 20
_COMMENT = re.compile(rb"^[ \t]*#.*", re.MULTILINE)
_MASKS = re.compile(rb"^Sig(?:Blk|Cgt):\s*([0-9a-f]+)$", re.MULTILINE)


def to_tasks(tasks: Iterable[int], signum: int) -> None:
    for pid in tasks:  # not yet reaped, so each still names its own group
        with contextlib.suppress(OSError):
            os.killpg(pid, signum)


def to_strays(
    members: list[Process], tasks: Container[int], signum: int, signalled: set[Identity]
) -> None:
    """Those outside the tasks' groups. Each gets any signal but SIGKILL only once."""
    for member in members:
        identity = member.pid, member.began
        due = identity not in signalled or signum == signal.SIGKILL
        if due and member.group not in tasks:
            processes.send(member, signum)
        signalled.add(identity)


def to_listeners(members: Iterable[Process], tasks: Container[int], signum: int) -> None:
    """Warns those in the tasks' groups that are ready for the signal. Others would die of it.

    It may read a script, so it is for a process of the tasks' user that is free to block.
    """
    ready = []
    for member in members:
        with contextlib.suppress(OSError):  # It has exited.
            if member.group in tasks and member.name != _CLIENT and _listens(member.pid, signum):
                ready.append(member)
    for member in ready:
        processes.send(member, signum)


def _listens(pid: int, signum: int) -> bool:
    process = Path(f"/proc/{pid}")
    status = (process / "status").read_bytes()
    blocked, caught = (int(mask, 16) << 1 for mask in _MASKS.findall(status))
    with contextlib.suppress(OSError):  # In doubt the masks decide.
        if (process / "exe").readlink().name in _SHELLS:
            blocked = 0  # only while it forks
            # With a trap on EXIT, bash catches even this signal, to run that trap and die.
            if caught >> signal.SIGVTALRM & 1 and _traps_only_others(_script_of(process), signum):
                return False
        elif b"sigtimedwait" in (process / "wchan").read_bytes():  # which unblocks what it awaits
            return True
    return bool((blocked | caught) >> signum & 1)


def _script_of(shell: Path) -> bytes:
    if (script := shell / "fd" / str(_SCRIPT_FD)).is_file():
        with script.open("rb") as file:
            return file.read(_LONGEST_SCRIPT)
    return (shell / "cmdline").read_bytes().replace(b"\0", b"\n")


def _traps_only_others(script: bytes, signum: int) -> bool:
    """Whether it sets a trap, and nowhere names that signal."""
    code = _COMMENT.sub(b"", script).decode("latin-1")
    spellings = [rf"^(?>.*?\btrap\b).*[ \t]{signum}(?![^\s;])"]
    spellings += (
        rf"\b(SIG)?{each.name[3:]}\b(?![@=])" for each in signal.Signals if each == signum
    )
    return "trap " in code and not re.search("|".join(spellings), code, re.I | re.M)
