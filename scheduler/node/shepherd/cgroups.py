"""The shepherd's cgroups: what they can enforce, their reuse, and their removal.

The file `cgroups` names every directory before it is made, so that the next shepherd can clear up
after a crash, whatever has become of the journal.
"""

import contextlib
import itertools
import json
import os
import signal
import time
from pathlib import Path

from . import hierarchies, libc, processes
from .failure import LaunchError
from .group import Group
from .hierarchies import UNIFIED, Hierarchy
from .processes import now
from .protocol import Abilities, Bounds, encode

_CONTROLLERS = {"cpus": "cpuset", "memory": "memory", "gpus": "devices"}
_TRIALS: dict[str, Bounds] = {
    "cpus": {"cpus": [min(os.sched_getaffinity(0))]},
    "memory": {"memory": 1 << 30},
    "gpus": {"gpus": [(195, [0])]},
}
# Only short jobs gain from reuse, and they have had no time to rearrange their cgroup.
_REUSABLE_SECONDS = 0.25
_SPARE_SECONDS = 5.0
_CLOSING_SECONDS = 2.0


class Cgroups:
    def __init__(self, directory: Path) -> None:
        self.spawns_directly = False  # into a v2 cgroup
        self._record = directory / "cgroups"
        self._by_kind: dict[str, Hierarchy] = {}
        self._abilities: Abilities = {}
        self._bases: list[Path] = []
        self._leftovers = self._load()  # the bases of shepherds that died
        self._doomed: list[str] = []
        self._spares: dict[str, tuple[Group, float]] = {}  # by bounds; and when it was given back
        self._numbers = itertools.count()

    def open(self) -> Abilities:
        """Tries each kind of bound once."""
        if not self._abilities:
            self._open_hierarchies()
            for kind in list(self._by_kind):
                self._try_out(kind)
            if "memory" in self._by_kind:
                _become_killable()
        return self._abilities

    def take(self, bounds: Bounds) -> Group:
        """Raises OSError or LaunchError."""
        if spare := self._spares.pop(repr(bounds), None):
            return spare[0]
        for kind in bounds:
            if kind not in self._by_kind:
                raise LaunchError(f"its {kind} cannot be contained: {self.open()[kind][1]}")
        return self._create(self._by_kind, bounds)

    def give_back(self, group: Group, age: float, failed: bool) -> None:
        # What one job left in a tmpfs must not count against the next one's limit.
        if failed or group.limit or age > _REUSABLE_SECONDS or repr(group.bounds) in self._spares:
            self._discard(group)
        else:
            self._spares[repr(group.bounds)] = group, now()

    def left_behind(self) -> set[int]:
        """The processes in the cgroups of earlier shepherds."""
        return set().union(*(hierarchies.pids_below(str(base)) for base in self._leftovers))

    @property
    def is_tidy(self) -> bool:
        return not (self._spares or self._doomed or self._leftovers)

    def tidy(self, spare_seconds: float = _SPARE_SECONDS) -> None:
        for bounds, (group, since) in list(self._spares.items()):
            if now() - since >= spare_seconds:
                del self._spares[bounds]
                self._discard(group)
        for directory in [*self._doomed, *map(str, self._leftovers)]:
            _kill_all(directory)
        self._doomed = [one for one in self._doomed if not hierarchies.remove_tree(one)]
        self._leftovers = [base for base in self._leftovers if not hierarchies.remove(base)]

    def close(self) -> None:
        self._leftovers += self._bases
        deadline = now() + _CLOSING_SECONDS
        self.tidy(0)
        while not self.is_tidy and now() < deadline:
            time.sleep(0.01)
            self.tidy(0)
        if self.is_tidy:
            self._record.unlink(missing_ok=True)

    def _load(self) -> list[Path]:
        try:
            bases = [Path(base) for base in json.loads(self._record.read_bytes())]
        except (OSError, ValueError, TypeError):
            return []
        return [base for base in bases if base.name.startswith("skerry-")]

    def _open_hierarchies(self) -> None:
        own, name = hierarchies.own_cgroups(), f"skerry-{os.urandom(6).hex()}"
        kinds_by_place: dict[Path, list[str]] = {}
        for kind, controller in _CONTROLLERS.items():
            if place := own.get(controller) or own.get(UNIFIED):
                kinds_by_place.setdefault(place, []).append(kind)
            else:
                self._abilities[kind] = False, f"no cgroup with {controller} is mounted"
        for place, kinds in kinds_by_place.items():
            hierarchy = Hierarchy(place, name, unified=place == own.get(UNIFIED))
            try:
                self._open_hierarchy(hierarchy, kinds)
            except OSError as error:
                hierarchies.remove(hierarchy.base)
                why = f"cannot make cgroups in {place}: {error.strerror}"
                self._abilities |= dict.fromkeys(kinds, (False, why))

    def _open_hierarchy(self, hierarchy: Hierarchy, kinds: list[str]) -> None:
        self._bases.append(hierarchy.base)
        fresh = self._record.with_suffix(".new")
        fresh.touch(0o600)
        fresh.write_bytes(encode([str(base) for base in self._leftovers + self._bases]))
        fresh.replace(self._record)
        wanted = [_CONTROLLERS[kind] for kind in kinds if hierarchy.unified and kind != "gpus"]
        offered = [name for name in wanted if name in hierarchy.offered()]
        hierarchy.open(offered)
        for kind in kinds:
            if (name := _CONTROLLERS[kind]) in wanted and name not in offered:
                self._abilities[kind] = False, f"{name} is not delegated to {hierarchy.own}"
            else:
                self._by_kind[kind] = hierarchy

    def _try_out(self, kind: str) -> None:
        hierarchy = self._by_kind[kind]
        how = f"cgroup v{1 + hierarchy.unified} {_CONTROLLERS[kind]}"
        try:
            group = self._create({kind: hierarchy}, _TRIALS[kind])
        except (OSError, LaunchError) as error:
            del self._by_kind[kind]
            self._abilities[kind] = False, f"cannot use {how}: {getattr(error, 'strerror', error)}"
            return
        self._abilities[kind] = True, how
        if group.unified and not self.spawns_directly:
            self.spawns_directly = libc.can_spawn_into(group.unified)
        self._discard(group)

    def _create(self, by_kind: dict[str, Hierarchy], bounds: Bounds) -> Group:
        group = Group(f"job-{next(self._numbers)}", by_kind, bounds)
        try:
            group.create()
        except (OSError, LaunchError):
            self._discard(group)
            raise
        return group

    def _discard(self, group: Group) -> None:
        for directory in group.directories.values():
            try:
                os.rmdir(directory)  # noqa: PTH106
            except OSError:
                self._doomed.append(directory)


def _kill_all(directory: str) -> None:
    found = list(filter(None, map(processes.look_up, hierarchies.pids_below(directory))))
    # A pid may have passed to a stranger before it was looked up.
    still_there = hierarchies.pids_below(directory) if found else set()
    for process in found:
        if process.pid in still_there:
            processes.send(process, signal.SIGKILL)


def _become_killable() -> None:
    """Tasks inherit this, and one that the kernel may not kill would hang at its memory limit."""
    setting = Path("/proc/self/oom_score_adj")
    with contextlib.suppress(OSError):
        if int(setting.read_text()) == -1000:
            setting.write_text("-999")
