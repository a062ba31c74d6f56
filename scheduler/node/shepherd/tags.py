"""The *tag* that each task carries as its soft limit on file locks.

Linux ignores that limit, and it survives fork, exec, setsid and an emptied environment, so it tells
whose an orphan is. It follows from the state directory, the lineage and the part's key. So the
tasks of a dead shepherd can be found even when every record of them is lost.
"""

import os
import signal
import zlib
from pathlib import Path

from . import processes
from .processes import Process
from .protocol import Key

_MARK = 1 << 61
_KEY_BITS, _FAMILY_BITS = 33, 14
_LEASED = 1 << _KEY_BITS - 1
_STATE = (1 << _FAMILY_BITS) - 1 << _KEY_BITS
_LINEAGE = _STATE << _FAMILY_BITS


class Tags:
    def __init__(self, state: Path, lineage: str = "") -> None:
        of_state = zlib.crc32(bytes(state)) << _KEY_BITS & _STATE
        of_lineage = zlib.crc32(lineage.encode()) << _KEY_BITS + _FAMILY_BITS & _LINEAGE
        self._family = _MARK | of_lineage | of_state

    def of(self, key: Key, *, leased: bool = False) -> int:
        return self._family | hash(key) % _LEASED | _LEASED * leased

    def kill_abandoned(self, *, only_leased: bool = False) -> None:
        """Kills the tasks of this directory or lineage that have no shepherd, and their children.

        One that only happens to have such a tag would be killed by its own next shepherd.
        """
        killed: set[tuple[int, float]] = set()
        while found := [
            one for one in self._abandoned(only_leased) if (one.pid, one.began) not in killed
        ]:
            for process in found:
                processes.send(process, signal.SIGKILL)
                killed.add((process.pid, process.began))

    def _abandoned(self, only_leased: bool) -> list[Process]:
        # If this node is itself in a job, that job's shepherd has come by the orphans.
        heir = _shepherd_of(os.getppid())
        found = []
        for pid in processes.all_pids():
            tag = processes.tag_of(pid) or 0
            if self._is_kin(tag) and (is_leased(tag) or not only_leased):
                is_ours = tag >> _KEY_BITS == self._family >> _KEY_BITS
                if _shepherd_of(pid) in (0, heir if is_ours else 0):
                    found.append(pid)
        return processes.with_descendants(found) if found else []

    def _is_kin(self, tag: int | None) -> bool:
        if not tag or not _MARK <= tag < 2 * _MARK:
            return False
        difference = tag ^ self._family
        return not difference & _STATE or not difference & _LINEAGE


def is_leased(tag: int | None) -> bool:
    return bool(tag and _MARK <= tag < 2 * _MARK and tag & _LEASED)


def _shepherd_of(pid: int) -> int:
    """The nearest among the process and its ancestors, or 0. One that /proc hides may be one."""
    lineal, vanished = pid, 0
    while lineal > 1:
        if process := processes.look_up(lineal):
            if process.name == processes.SHEPHERD:
                return lineal
            lineal = process.parent
        elif lineal in (pid, vanished):  # It is gone, or is another user's, or setuid.
            return lineal
        else:  # It has a new parent by now.
            lineal, vanished = pid, lineal
    return 0
