"""Finding a part's processes, and signalling them.

The shepherd is a subreaper, so each process of a part is one of its children or descends from one.
Only the parts of a shepherd that died have processes elsewhere. An orphan's marks say whose it is,
and if it has shed them, its cgroup does.

The chief mark is the *tag*, which each task carries as its soft limit on file locks. Linux ignores
that limit, and it survives fork, exec, setsid and an emptied environment.
"""

import contextlib
import math
import os
import re
import signal
import zlib
from collections.abc import Callable, Collection, Container, Iterable
from functools import cached_property
from pathlib import Path

from . import linux
from .linux import Process
from .protocol import Key

Identity = tuple[int, float]  # a pid, and when it began

_MARK = 1 << 61
_KEY_BITS, _FAMILY_BITS = 33, 14
_LEASED = 1 << _KEY_BITS - 1
_STATE = (1 << _FAMILY_BITS) - 1 << _KEY_BITS
_LINEAGE = _STATE << _FAMILY_BITS

_CLIENT = "skerry-client"  # the name of a process that only waits for jobs, which are warned anyway
_SHELLS = frozenset({"bash", "dash", "ash", "busybox", "ksh", "ksh93", "mksh", "zsh"})
_SCRIPT_FD = 255  # on which bash keeps its script open
_LONGEST_SCRIPT = 1 << 20
_COMMENT = re.compile(rb"^[ \t]*#.*", re.MULTILINE)
_MASKS = re.compile(rb"^Sig(?:Blk|Cgt):\s*([0-9a-f]+)$", re.MULTILINE)


class Tags:
    """Makes tags from the state directory, the lineage and a part's key.

    So the tasks of a dead shepherd can be found even when every record of them is lost.
    """

    def __init__(self, state: Path, lineage: str = "") -> None:
        of_state = zlib.crc32(bytes(state)) << _KEY_BITS & _STATE
        of_lineage = zlib.crc32(lineage.encode()) << _KEY_BITS + _FAMILY_BITS & _LINEAGE
        self._family = _MARK | of_lineage | of_state

    def of(self, key: Key, *, leased: bool = False) -> int:
        return self._family | hash(key) % _LEASED | _LEASED * leased

    def kill_abandoned(self, *, only_leased: bool = False) -> None:
        """Kill the tasks of this directory or lineage that have no shepherd, and their children.

        One that only happens to have such a tag would be killed by its own next shepherd.
        """
        killed: set[Identity] = set()
        while found := [
            one for one in self._abandoned(only_leased) if (one.pid, one.began) not in killed
        ]:
            for process in found:
                linux.send(process, signal.SIGKILL)
                killed.add((process.pid, process.began))

    def _abandoned(self, only_leased: bool) -> list[Process]:
        # If this node is itself in a job, that job's shepherd has come by the orphans.
        heir = _shepherd_of(os.getppid())
        found = []
        for pid in linux.all_pids():
            tag = linux.tag_of(pid) or 0
            differs = tag ^ self._family
            is_kin = _MARK <= tag < 2 * _MARK and not (differs & _STATE and differs & _LINEAGE)
            if is_kin and (is_leased(tag) or not only_leased):
                is_ours = tag >> _KEY_BITS == self._family >> _KEY_BITS
                if _shepherd_of(pid) in (0, heir if is_ours else 0):
                    found.append(pid)
        return linux.Snapshot().with_descendants(found) if found else []


def is_leased(tag: int | None) -> bool:
    return bool(tag and _MARK <= tag < 2 * _MARK and tag & _LEASED)


def _shepherd_of(pid: int) -> int:
    """Return the nearest shepherd at or above a process, or 0. A hidden process may be one."""
    lineal, vanished = pid, 0
    while lineal > 1:
        if process := linux.look_up(lineal):
            if process.name == linux.SHEPHERD:
                return lineal
            lineal = process.parent
        elif lineal in (pid, vanished):  # It is gone, or is another user's, or setuid.
            return lineal
        else:  # It has a new parent by now.
            lineal, vanished = pid, lineal
    return 0


class ProcessTree:
    """One part's processes: their roots, and the marks by which its orphans are known."""

    def __init__(self, tag: int) -> None:
        self.tag = tag
        self.tmpdir = ""
        self.began = math.inf
        self.starter = 0
        self.tasks: dict[int, int] = {}  # the ranks of the living, by pid
        self.guests: Collection[int] = ()  # the commands that clients run
        self.cgroup_pids: Callable[[], set[int]] = set
        self.is_working = False  # whether its part is in a state that may make more processes
        self.is_paused = False  # by a user's SIGSTOP
        self.why_lost = ""  # if it is inherited from a shepherd that died
        self.signalled: set[Identity] = set()

    def signal_tasks(self, signum: int) -> None:
        for pid in self.tasks:  # not yet reaped, so each still names its own group
            with contextlib.suppress(OSError):
                os.killpg(pid, signum)

    def pause_or_continue(self, processes: list[Process], signum: int) -> None:
        """Signal them all, since no launcher or container's client can pass SIGSTOP on."""
        others = [one for one in processes if one.group not in self.tasks]
        self.is_paused = signum == signal.SIGSTOP
        # Parents stop first and go on last, so that no shell sees its child stop.
        if self.is_paused:
            self.signal_tasks(signum)
        for process in others if self.is_paused else reversed(others):
            linux.send(process, signum)
        if not self.is_paused:
            self.signal_tasks(signum)

    def signal_strays(self, members: list[Process], signum: int) -> None:
        """Signal the members outside the tasks' groups: each only once, unless with SIGKILL."""
        for member in members:
            identity = member.pid, member.began
            is_due = identity not in self.signalled or signum == signal.SIGKILL
            if is_due and member.group not in self.tasks:
                linux.send(member, signum)
            self.signalled.add(identity)


class ProcessTable:
    """One look at the kernel's process table, read only as far as the questions need."""

    def __init__(
        self,
        trees: Callable[[], list[ProcessTree]],
        is_awaited: Callable[[int], bool],
        left_behind: Callable[[], set[int]],
    ) -> None:
        self._trees = trees  # of the parts that have not ended, which some may between questions
        self._is_awaited = is_awaited  # of a child: whether the shepherd knows it by its pid
        self._left_behind = left_behind

    def members(self, tree: ProcessTree) -> list[Process]:
        """Return all of a part's processes but its output helpers."""
        if tree.why_lost:
            known = {pid for pid, one in self._table.items() if (pid, one.began) in tree.signalled}
            roots = [pid for pid in self._table if self._owners[pid] is tree or pid in known]
            roots += (pid for pid in self._in_old_cgroups if not self._owners.get(pid))
            return [found for found in self._with_descendants(roots) if not found.dead]
        roots = [*tree.tasks, *tree.guests, *(p for p in self._orphans if self._owns(tree, p))]
        if tree.starter:
            roots.append(tree.starter)
        if self._orphans:  # which may have forked and exited since they were listed
            roots += (pid for pid in tree.cgroup_pids() if not self._is_awaited(pid))
        return self._with_descendants(roots) if roots else []

    def contained(self, tree: ProcessTree) -> list[Process]:
        """Return those that an engine runs for a part. Anyone can forge its mark, not its user."""
        if (uid := linux.owner_of(tree.tmpdir)) is None:
            return []
        own = (one for one in self._table.values() if linux.owner_of(f"/proc/{one.pid}") == uid)
        return [one for one in own if linux.tmpdir_of(one.pid) == tree.tmpdir]

    def _owns(self, tree: ProcessTree, pid: int) -> bool:
        if owner := self._orphans[pid]:
            return owner is tree
        orphan = linux.look_up(pid)
        if not orphan:
            return False
        if (pid, orphan.began) in tree.signalled:
            return True
        # It has shed every mark, so it falls to the last to end of those that could have made it.
        suspects = [one for one in self._trees() if one.began < orphan.began + linux.TICK]
        return tree in suspects and not any(one.is_working for one in suspects if one is not tree)

    def _owner(self, pid: int) -> ProcessTree | None:
        return self._by_mark.get(linux.tag_of(pid)) or self._by_mark.get(linux.tmpdir_of(pid))

    def _with_descendants(self, roots: list[int]) -> list[Process]:
        found = self._table.with_descendants(roots)
        # A root born since the table was read must still hold its part open.
        late = (linux.look_up(pid) for pid in roots if pid not in self._table)
        return [*found, *filter(None, late)]

    @cached_property
    def _orphans(self) -> dict[int, ProcessTree | None]:
        pids = (pid for pid in linux.children() if not self._is_awaited(pid))
        return {pid: self._owner(pid) or self._by_cgroup.get(pid) for pid in pids}

    @cached_property
    def _in_old_cgroups(self) -> set[int]:
        # Listed after the table was read, so none of its entries is a stranger with the same pid.
        return self._left_behind()

    @cached_property
    def _by_cgroup(self) -> dict[int, ProcessTree]:
        return {pid: tree for tree in self._trees() for pid in tree.cgroup_pids()}

    @cached_property
    def _by_mark(self) -> dict[int | str | None, ProcessTree]:
        return {mark: tree for tree in self._trees() for mark in (tree.tag, tree.tmpdir) if mark}

    @cached_property
    def _table(self) -> linux.Snapshot:
        return linux.Snapshot(without=os.getpid())

    @cached_property
    def _owners(self) -> dict[int, ProcessTree | None]:
        return {pid: self._owner(pid) for pid in self._table}


def to_listeners(members: Iterable[Process], tasks: Container[int], signum: int) -> None:
    """Warn those in the tasks' groups that are ready for the signal. Others would die of it.

    It may read a script, so it is for a process of the tasks' user that is free to block.
    """
    ready = []
    for member in members:
        with contextlib.suppress(OSError):  # It has exited.
            if member.group in tasks and member.name != _CLIENT and _listens(member.pid, signum):
                ready.append(member)
    for member in ready:
        linux.send(member, signum)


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
    """Return whether the script sets a trap, and nowhere names that signal."""
    code = _COMMENT.sub(b"", script).decode("latin-1")
    spellings = [rf"^(?>.*?\btrap\b).*[ \t]{signum}(?![^\s;])"]
    spellings += (rf"\b(SIG)?{one.name[3:]}\b(?![@=])" for one in signal.Signals if one == signum)
    return "trap " in code and not re.search("|".join(spellings), code, re.I | re.M)
