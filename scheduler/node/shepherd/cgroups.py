"""The shepherd's cgroups: what they can enforce, their reuse, and their removal.

The file `cgroups` names every directory before it is made, so that the next shepherd can clear up
after a crash, whatever has become of the journal. Shepherds may come to share that file, as when it
is restored from a backup, so a directory's name says whose it is.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import time
from pathlib import Path

from . import hierarchies, libc, processes, systemd
from .failure import SHORTAGES, LaunchError
from .group import Group
from .hierarchies import UNIFIED, Hierarchy
from .memory import Guard
from .processes import now
from .protocol import Abilities, Bounds, encode

_CONTROLLERS = {"cpus": "cpuset", "memory": "memory", "gpus": "devices"}
_NVIDIA_MAJOR = 195
_NVIDIA_CAPABILITIES = re.compile(r"^ *(\d+) nvidia-caps$", re.MULTILINE)
_NAME = re.compile(r"skerry-(\d+)-\d+-\w+")  # of a base: its shepherd's pid and start, and noise
# Only short jobs gain from reuse, and they have had no time to rearrange their cgroup.
_REUSABLE_SECONDS = 0.25
_SPARE_SECONDS = 5.0
_CLOSING_SECONDS = 2.0


class Cgroups:
    def __init__(self, directory: Path) -> None:
        self.spawns_directly = False  # into a v2 cgroup
        self.guard = Guard()
        self.instances: set[str] = set()  # their cgroups
        self._record = directory / "cgroups"
        self._by_kind: dict[str, Hierarchy] = {}
        self._abilities: Abilities = {}
        self._bases: list[Path] = []
        self._leftovers = [base for base in self._load() if not _is_in_use(base)]
        self._inherited = set(self._leftovers)
        self._is_recorded = True
        self._doomed: list[str] = []
        self._spares: dict[str, tuple[Group, float]] = {}  # by bounds; and when it was given back
        self._numbers = itertools.count()

    def open(self) -> Abilities:
        """Tries each kind of bound once."""
        if not self._abilities:
            try:
                self._open_hierarchies()
                for kind in list(self._by_kind):
                    self._try_out(kind)
            except OSError:  # A shortage, which must not pass for what the machine can do.
                self._leftovers += self._bases
                self._abilities, self._by_kind, self._bases = {}, {}, []
                raise
            if "memory" in self._by_kind:
                self.guard.open(self._by_kind["memory"])
        return self._abilities

    def take(self, bounds: Bounds) -> Group:
        """Raises OSError or LaunchError."""
        if spare := self._spares.pop(repr(bounds), None):
            if spare[0].exists():
                return spare[0]
            self._discard(spare[0])
        for kind in _CONTROLLERS.keys() & bounds:
            if kind not in self._by_kind:
                raise LaunchError(f"its {kind} cannot be contained: {self.open()[kind][1]}")
        if not self._is_recorded:
            self._record_bases()
        try:
            return self._create(self._by_kind, bounds)
        except FileNotFoundError:  # Anyone who tidies cgroups may remove a base while it is empty.
            for hierarchy in dict.fromkeys(self._by_kind.values()):
                hierarchy.open()
            return self._create(self._by_kind, bounds)

    def keep_record(self, directory: Path) -> None:
        """In case it has been cleaned away, or the shepherd has moved."""
        self._record = directory / self._record.name
        if self._bases and not os.access(self._record, os.F_OK):
            self._record_bases()

    def give_back(self, group: Group, age: float, was_stopped: bool) -> None:
        # What one job left in a tmpfs must not count against the next one's limit, nor may a kill
        # that nobody has looked for.
        is_spoilt = was_stopped or group.limit or age > _REUSABLE_SECONDS
        if is_spoilt or repr(group.bounds) in self._spares:
            self._discard(group)
        else:
            self._spares[repr(group.bounds)] = group, now()

    def left_behind(self) -> set[int]:
        """The processes in the cgroups of earlier shepherds."""
        return set().union(*(hierarchies.pids_below(str(base)) for base in self._leftovers))

    @property
    def is_tidy(self) -> bool:
        return not (self._spares or self._doomed or self._leftovers or self.instances)

    def tidy(self, spare_seconds: float = _SPARE_SECONDS) -> None:
        for bounds, (group, since) in list(self._spares.items()):
            if now() - since >= spare_seconds:
                del self._spares[bounds]
                self._discard(group)
        for directory in [*self._doomed, *map(str, self._leftovers)]:
            _kill_all(directory)
        self._doomed = [one for one in self._doomed if not hierarchies.remove_tree(one)]
        for directory in sorted(self.instances, reverse=True):  # the inner ones first
            with contextlib.suppress(OSError):  # A part's cgroup is still inside.
                os.rmdir(directory)  # noqa: PTH106
        self._leftovers = [base for base in self._leftovers if not hierarchies.remove(base)]
        self.instances = {one for one in self.instances if os.access(one, os.F_OK)}
        for gone in self.guard.lifts.keys() - self.instances:
            del self.guard.lifts[gone]

    def sweep(self) -> None:
        """Removes dead shepherds' that are empty. With no record, one may be another daemon's."""
        with contextlib.suppress(OSError):
            for base in (one for own in self._bases for one in own.parent.glob("skerry-*")):
                if _NAME.fullmatch(base.name) and not _is_in_use(base):
                    hierarchies.remove_tree(str(base))

    def close(self) -> None:
        self.sweep()
        self._leftovers += self._bases
        deadline = now() + _CLOSING_SECONDS
        self.tidy(0)
        while not self.is_tidy and now() < deadline:
            time.sleep(0.01)
            self.tidy(0)
        if self.is_tidy:
            self._save(self._load() - self._inherited - set(self._bases))

    def _load(self) -> set[Path]:
        try:
            bases = {Path(base) for base in json.loads(self._record.read_bytes())}
        except (OSError, ValueError, TypeError):
            return set()
        return {base for base in bases if base.name.startswith("skerry-")}

    def _save(self, bases: set[Path]) -> bool:
        fresh = self._record.with_suffix(f".{os.getpid()}")
        try:
            if bases:
                fresh.touch(0o600)
                fresh.write_bytes(encode(sorted(map(str, bases))))
                fresh.replace(self._record)
            else:
                self._record.unlink()
        except OSError:
            with contextlib.suppress(OSError):
                fresh.unlink()
            return False
        return True

    def _record_bases(self) -> None:
        """If it fails, a crash may leave cgroups behind. That is no reason to contain no job."""
        self._is_recorded = self._save(self._load() | {*self._leftovers, *self._bases})

    def _open_hierarchies(self) -> None:
        own, veto = hierarchies.own_cgroups(), None
        if UNIFIED in own and not own.keys() >= set(_CONTROLLERS.values()):
            veto = systemd.secure_delegation(own[UNIFIED])
            own = hierarchies.own_cgroups()
        name = f"{_signature(os.getpid())}{os.urandom(4).hex()}"
        kinds_by_place: dict[Path, list[str]] = {}
        for kind, controller in _CONTROLLERS.items():
            if veto and controller not in own and kind != "gpus":  # a device filter needs none
                self._abilities[kind] = False, veto
            elif place := own.get(controller) or own.get(UNIFIED):
                kinds_by_place.setdefault(place, []).append(kind)
            else:
                self._abilities[kind] = False, f"no cgroup with {controller} is mounted"
        for place, kinds in kinds_by_place.items():
            hierarchy = Hierarchy(place, name, unified=place == own.get(UNIFIED))
            try:
                self._open_hierarchy(hierarchy, kinds)
            except OSError as error:
                if error.errno in SHORTAGES:
                    raise
                hierarchies.remove(hierarchy.base)
                why = f"cannot make cgroups in {place}: {error.strerror}"
                self._abilities |= dict.fromkeys(kinds, (False, why))

    def _open_hierarchy(self, hierarchy: Hierarchy, kinds: list[str]) -> None:
        self._bases.append(hierarchy.base)
        self._record_bases()
        wanted = [_CONTROLLERS[kind] for kind in kinds if hierarchy.unified and kind != "gpus"]
        hierarchy.controllers = [name for name in wanted if name in hierarchy.offered()]
        hierarchy.open()
        for kind in kinds:
            if (name := _CONTROLLERS[kind]) in wanted and name not in hierarchy.controllers:
                self._abilities[kind] = False, f"{name} is not delegated to {hierarchy.own}"
            else:
                self._by_kind[kind] = hierarchy

    def _try_out(self, kind: str) -> None:
        hierarchy = self._by_kind[kind]
        how = f"cgroup v{1 + hierarchy.unified} {_CONTROLLERS[kind]}"
        try:
            group = self._create({kind: hierarchy}, _trial(kind))
        except (OSError, LaunchError) as error:
            if getattr(error, "errno", None) in SHORTAGES:
                raise
            del self._by_kind[kind]
            self._abilities[kind] = False, f"cannot use {how}: {getattr(error, 'strerror', error)}"
            return
        self._abilities[kind] = True, how
        if group.unified and not self.spawns_directly:
            self.spawns_directly = libc.can_spawn_into(group.unified)
        self._discard(group)

    def _create(self, by_kind: dict[str, Hierarchy], bounds: Bounds) -> Group:
        group = Group(f"job-{next(self._numbers)}", by_kind, bounds)
        self.instances.update(one.directory for one in group.instances)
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


def _trial(kind: str) -> Bounds:
    if kind == "cpus":
        return {"cpus": [min(os.sched_getaffinity(0))]}
    if kind == "memory":
        return {"memory": 1 << 30}
    majors = [_NVIDIA_MAJOR]
    with contextlib.suppress(OSError):
        majors += map(int, _NVIDIA_CAPABILITIES.findall(Path("/proc/devices").read_text()))
    return {"gpus": [(major, [0]) for major in majors]}


def _signature(pid: int) -> str:
    """How the names of that process's bases begin, for as long as it lives."""
    found = processes.look_up(pid)
    began = round(found.began / processes.TICK) if found and not found.dead else 0
    return f"skerry-{pid}-{began}-"


def _is_in_use(base: Path) -> bool:
    named = _NAME.fullmatch(base.name)
    return bool(named and base.name.startswith(_signature(int(named[1]))))


def _kill_all(directory: str) -> None:
    found = list(filter(None, map(processes.look_up, hierarchies.pids_below(directory))))
    # A pid may have passed to a stranger before it was looked up.
    still_there = hierarchies.pids_below(directory) if found else set()
    for process in found:
        if process.pid in still_there:
            processes.send(process, signal.SIGKILL)
