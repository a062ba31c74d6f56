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
_COMMENT = re.compile(rb"^[ \t]*#.*", re.MULTILINE)
_NAMED = re.compile(rb"[ \t]['\"]?(?:SIG)?([A-Z]{3,6}[12]?)['\"]?(?=[\s;]|$)", re.IGNORECASE)
_NUMBERED = re.compile(rb"\btrap\b.{0,1000}?((?:[ \t]+[0-9]{1,2})++)[ \t]*(?:;|$)", re.MULTILINE)
_MASKS = re.compile(r"^Sig(?:Blk|Cgt):\s*([0-9a-f]+)$", re.MULTILINE)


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


def to_listeners(
    members: Iterable[Process], tasks: Container[int], signum: int, traps: Container[int] | None
) -> None:
    """Warns those in the tasks' groups that are ready for the signal. Others would die of it.

    Of a shell that cannot always be told. It is taken to be ready, unless the tasks are a script
    whose `traps` are known.
    """
    for member in members:
        if member.group in tasks and member.name != _CLIENT:
            in_doubt = traps is None or (member.pid in tasks and signum in traps)
            with contextlib.suppress(OSError):  # It has exited.
                if _listens(Path(f"/proc/{member.pid}"), signum, in_doubt):
                    processes.send(member, signum)


def _listens(process: Path, signum: int, in_doubt: bool) -> bool:
    status = (process / "status").read_text("ascii", "replace")
    blocked, caught = (int(mask, 16) << 1 for mask in _MASKS.findall(status))
    with contextlib.suppress(OSError):  # Even root may not be let to look.
        if (process / "exe").readlink().name in _SHELLS:
            # It catches SIGINT, and with a trap on EXIT every deadly signal, only to die of them.
            is_telling = signum != signal.SIGINT and not caught >> signal.SIGVTALRM & 1
            return bool(caught >> signum & 1) and (is_telling or in_doubt)
        if b"sigtimedwait" in (process / "wchan").read_bytes():  # which unblocks what it awaits
            return True
    return bool((blocked | caught) >> signum & 1)


def trapped_in(script: bytes) -> list[int]:
    """The signals that a shell script seems to set a trap on."""
    code = _COMMENT.sub(b"", script)
    if (start := code.find(b"trap ")) < 0:
        return []
    names = {f"SIG{name.decode().upper()}" for name in _NAMED.findall(code, start)}
    numbers = {int(each) for listed in _NUMBERED.findall(code, start) for each in listed.split()}
    return sorted(numbers | {each.value for each in signal.Signals if each.name in names})
