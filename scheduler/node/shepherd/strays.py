"""Which processes belong to a part.

The shepherd is a subreaper, so each process of a part is one of its children or descends from one.
Only the parts of a shepherd that died have processes elsewhere.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Container
from functools import cached_property

from . import processes
from .part import Part
from .processes import Process


class Census:
    """One look at the process table, read only as far as the questions need."""

    def __init__(self, parts: Collection[Part], known: Container[int]) -> None:
        self._parts = parts
        self._known = known  # the children that the shepherd waits for by pid

    def members(self, part: Part) -> list[Process]:
        """All of the part's processes but its relay."""
        if part.inherited:
            return [found for found in self._families(self._marked(part)) if not found.dead]
        roots = [*part.tasks, *self._orphans(part)]
        if part.starter:
            roots.append(part.starter)
        return self._families(roots) if roots else []

    def _orphans(self, part: Part) -> list[int]:
        return [
            pid
            for pid in processes.pids_since(part.first_pid, part.began)
            if pid not in self._known and processes.is_child(pid) and self._owns(part, pid)
        ]

    def _owns(self, part: Part, pid: int) -> bool:
        owner = self._owner(pid)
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
