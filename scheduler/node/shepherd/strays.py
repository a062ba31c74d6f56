"""Which processes belong to a part.

The shepherd is a subreaper, so each process of a part is one of its children or descends from one.
Only the parts of a shepherd that died have processes elsewhere. An orphan's marks say whose it is,
and if it has shed them, its cgroup does.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Container
from functools import cached_property
from pathlib import Path

from . import processes
from .part import Part
from .processes import Process


class Census:
    """One look at the process table, read only as far as the questions need."""

    def __init__(
        self, parts: Collection[Part], known: Container[int], left_behind: Callable[[], set[int]]
    ) -> None:
        self._parts = parts
        self._known = known  # the children that the shepherd waits for by pid
        self._left_behind = left_behind

    def members(self, part: Part) -> list[Process]:
        """All of the part's processes but its relays."""
        if part.inherited:
            unmarked = (pid for pid in self._in_old_cgroups if not self._owners.get(pid))
            roots = [*self._marked(part), *unmarked]
            return [found for found in self._families(roots) if not found.dead]
        roots = [*part.tasks, *(pid for pid in self._orphans if self._owns(part, pid))]
        if part.starter:
            roots.append(part.starter)
        if part.group and self._orphans:  # which may have forked and exited since they were listed
            roots += (pid for pid in part.group.pids() if pid not in self._known)
        return self._families(roots) if roots else []

    def contained(self, part: Part) -> list[Process]:
        """Those that an engine runs for the part. Anyone can forge its mark, but not its user."""
        try:
            uid = Path(part.tmpdir).stat().st_uid
        except OSError:
            return []
        return [
            process
            for pid, process in self._table.items()
            if processes.uid_of(pid) == uid and processes.tmpdir_of(pid) == part.tmpdir
        ]

    @cached_property
    def _orphans(self) -> dict[int, Part | None]:
        pids = (pid for pid in processes.children() if pid not in self._known)
        return {pid: self._owner(pid) or self._parts_by_pid.get(pid) for pid in pids}

    def _owns(self, part: Part, pid: int) -> bool:
        owner = self._orphans[pid]
        if owner:
            return owner is part
        orphan = processes.look_up(pid)
        if not orphan:
            return False
        if (pid, orphan.began) in part.signalled:
            return True
        # It has shed every mark, so it falls to the last to end of those that could have made it.
        suspects = [one for one in self._parts if one.began < orphan.began + processes.TICK]
        return part in suspects and not any(one.working for one in suspects if one is not part)

    def _owner(self, pid: int) -> Part | None:
        marks = self._parts_by_mark
        return marks.get(processes.tag_of(pid)) or marks.get(processes.tmpdir_of(pid))

    def _marked(self, part: Part) -> list[int]:
        return [
            pid
            for pid, process in self._table.items()
            if self._owners[pid] is part or (pid, process.began) in part.signalled
        ]

    def _families(self, roots: list[int]) -> list[Process]:
        found = {pid: self._table[pid] for pid in roots if pid in self._table}
        unvisited = list(found)
        while unvisited:
            for child in self._children[unvisited.pop()]:
                if child.pid not in found:
                    found[child.pid] = child
                    unvisited.append(child.pid)
        # A root born since the table was read must still hold its part open.
        late = (processes.look_up(pid) for pid in roots if pid not in found)
        return [*found.values(), *filter(None, late)]

    @cached_property
    def _in_old_cgroups(self) -> set[int]:
        # Listed after the table was read, so none of its entries is a stranger with the same pid.
        return self._left_behind()

    @cached_property
    def _parts_by_pid(self) -> dict[int, Part]:
        return {pid: part for part in self._parts if part.group for pid in part.group.pids()}

    @cached_property
    def _parts_by_mark(self) -> dict[int | str | None, Part]:
        return {mark: part for part in self._parts for mark in (part.tag, part.tmpdir) if mark}

    @cached_property
    def _table(self) -> dict[int, Process]:
        found = filter(None, map(processes.look_up, processes.all_pids()))
        return {process.pid: process for process in found if process.pid != os.getpid()}

    @cached_property
    def _owners(self) -> dict[int, Part | None]:
        return {pid: self._owner(pid) for pid in self._table}

    @cached_property
    def _children(self) -> dict[int, list[Process]]:
        children = defaultdict(list)
        for process in self._table.values():
            children[process.parent].append(process)
        return children
