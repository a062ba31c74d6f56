"""Holding parts to their CPUs, memory and GPUs with cgroups, v1 or v2.

    Cgroups       one shepherd's: what they can enforce, their reuse, and their removal
    PartCgroup    one part's: a directory of the same name in each hierarchy that it needs
    MemoryCgroup  the memory controller's files
    OomGuard      the scores by which the kernel chooses whom to kill

The file `cgroups` names every base before it is made, so that the next shepherd can clear up
after a crash, whatever has become of the journal. Shepherds may come to share that file, as when it
is restored from a backup, so a directory's name says whose it is.
"""

import contextlib
import ctypes
import errno
import itertools
import json
import math
import os
import re
import signal
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import hierarchies, linux
from .failure import SHORTAGES, LaunchError, unusable_cpus
from .hierarchies import UNIFIED, Hierarchy, pids_below
from .linux import now, read_or_empty, write
from .protocol import Abilities, Bounds, TaskPlan, json_line

_CONTROLLERS = {"cpus": "cpuset", "memory": "memory", "gpus": "devices"}
_NVIDIA_MAJOR = 195
_NVIDIA_CAPABILITIES = re.compile(r"^ *(\d+) nvidia-caps$", re.MULTILINE)
_NAME = re.compile(r"skerry-(\d+)-\d+-\w+")  # of a base: its shepherd's pid and start, and noise
# Only short jobs gain from reuse, and they have had no time to rearrange their cgroup.
_REUSABLE_SECONDS = 0.25
_SPARE_SECONDS = 5.0
_CLOSING_SECONDS = 2.0
_RULE = re.compile(r"^c (\S+):(\S+) ([rw]\w*)$", re.MULTILINE)
_DRIVER = re.compile(r"^ *(\d+) ", re.MULTILINE)
# The shepherd takes on a job's cgroup and score for a moment, and must not have them when memory
# runs out. With less than this left, a fork starts the job.
_ROOMY = 256 << 20
_FILLING = _ROOMY / 0.02  # bytes a second, faster than anyone can fill memory
_ROOMY_SECONDS = 0.25  # the longest that a look holds, since limits can be lowered
_LARGEST_CHARGE = 1 << 20  # of those whose failure makes the kernel kill
_NO_LIMIT = 1 << 62  # v1 writes it as a number just below 2**63
_SCORE = "/proc/self/oom_score_adj"
_FIRST, _LAST = 1000, -999  # With -1000, a task would hang at its limit instead.


class MemoryCgroup(NamedTuple):
    """One cgroup's files of the memory controller."""

    directory: str
    unified: bool

    def cap(self, limit: int) -> None:
        if self.unified:
            write(f"{self.directory}/memory.max", limit)
            swap = f"{self.directory}/memory.swap.max", 0
        else:
            write(f"{self.directory}/memory.limit_in_bytes", limit)
            write(f"{self.directory}/memory.swappiness", 0)
            swap = f"{self.directory}/memory.memsw.limit_in_bytes", limit
        with contextlib.suppress(FileNotFoundError):  # the kernel does not count swap
            write(*swap)

    def limit(self) -> int:
        """Return the limit in bytes, or 0 if there is none."""
        return self._number("memory.max" if self.unified else "memory.limit_in_bytes")

    def peak(self) -> int:
        """Return the peak, with file cache. In v2 before Linux 5.19 it is 0."""
        return self._number("memory.peak" if self.unified else "memory.max_usage_in_bytes")

    def resident(self) -> int:
        """Return the bytes that its processes have in memory: each page once, no file cache."""
        return self._sum(["anon", "file_mapped", "total_rss", "total_mapped_file"])  # v2's, v1's

    def room(self) -> float:
        """Return the bytes that are left. File cache counts as room where that is short."""
        used = self._number("memory.current" if self.unified else "memory.usage_in_bytes")
        if (left := (self.limit() or math.inf) - used) >= _ROOMY:
            return left
        prefix = "" if self.unified else "total_"
        return left + self._sum(f"{prefix}{n}active_file" for n in ("", "in"))

    def has_oom_kills(self) -> bool:
        """Whether the kernel has killed in it, but for the limit of a cgroup of the job's own."""
        below = self._read("memory.events" if self.unified else "memory.oom_control")
        if "oom_kill 0" in below or "oom_kill " not in below:
            return False
        return not self.unified or any(map(self._own_events().get, ("oom_kill", "oom")))

    def has_run_out(self) -> bool:
        """Return whether it has met its own limit. v1 does not count that, and its peak must do."""
        if self.unified:
            return bool(self._own_events().get("oom"))
        peak = max(self.peak(), self._number("memory.memsw.max_usage_in_bytes"))
        return 0 < self.limit() <= peak + _LARGEST_CHARGE

    def _own_events(self) -> dict[str, int]:
        # They were one before Linux 5.2.
        return self._counts("memory.events.local") or self._counts("memory.events")

    def _sum(self, names: Iterable[str]) -> int:
        counts = self._counts("memory.stat")
        return sum(counts.get(name, 0) for name in names)

    def _counts(self, name: str) -> dict[str, int]:
        return {key: int(count) for key, count in re.findall(r"(\w+) (\d+)", self._read(name))}

    def _number(self, name: str) -> int:
        text = self._read(name).strip()
        return int(text) if text.isdigit() and int(text) < _NO_LIMIT else 0

    def _read(self, name: str) -> str:
        return read_or_empty(f"{self.directory}/{name}")


class PartCgroup:
    """One part's cgroup. Where memory is counted, it lies inside the cgroups of its instances."""

    def __init__(self, name: str, by_kind: Mapping[str, Hierarchy], bounds: Bounds) -> None:
        self.bounds = bounds
        self.signature = repr(bounds)  # Parts with the same can have it one after another.
        self.limit = bounds.get("memory", 0)
        # Without a limit, the memory controller still measures.
        kinds = {*bounds, "memory"}
        self._by_kind = {kind: one for kind, one in by_kind.items() if kind in kinds}
        self.directories = {one: f"{one.base}/{name}" for one in self._by_kind.values()}
        self._instance_limits: dict[MemoryCgroup, tuple[str, int]] = {}  # owner and bytes
        self.memory = None
        if hierarchy := by_kind.get("memory"):
            parent = str(hierarchy.base)
            for owner, attempt, limit in bounds.get("instances", ()):
                parent = f"{parent}/instance-{owner}-{attempt}"
                self._instance_limits[MemoryCgroup(parent, hierarchy.unified)] = owner, limit
            self.directories[hierarchy] = f"{parent}/{name}"
            self.memory = MemoryCgroup(f"{parent}/{name}", hierarchy.unified)
        self.instances = tuple(self._instance_limits)  # outermost first
        self.is_limited = bool(self.limit or self.instances)
        self.unified = next((path for one, path in self.directories.items() if one.unified), "")

    def create(self) -> None:
        """Make the directories. Raises OSError, or LaunchError for CPUs that cannot be had."""
        for cgroup, (_, limit) in self._instance_limits.items():
            try:
                os.mkdir(cgroup.directory)
            except FileExistsError:
                continue
            try:
                cgroup.cap(limit)
                self._by_kind["memory"].enable_children(cgroup.directory)
            except OSError:
                os.rmdir(cgroup.directory)
                raise
        for directory in self.directories.values():
            os.mkdir(directory)
        if hierarchy := self._by_kind.get("cpus"):
            _confine(hierarchy, Path(self.directories[hierarchy]), self.bounds["cpus"])
        if self.memory and self.limit:
            self.memory.cap(self.limit)
        if hierarchy := self._by_kind.get("gpus"):
            deny = _attach_device_filter if hierarchy.unified else _deny_devices
            devices = [(major, one) for major, minors in self.bounds["gpus"] for one in minors]
            deny(Path(self.directories[hierarchy]), devices)

    def birthplace_of(self, tasks: list[TaskPlan]) -> str:
        """Return the v2 directory, unless there is none or the tasks must not be born in it."""
        # Some kernels give a child that is born into a cgroup all of that cgroup's CPUs.
        cpus = self.bounds.get("cpus")
        is_split = cpus and any(task["cpus"] not in (None, cpus) for task in tasks)
        return "" if is_split else self.unified

    def enter(self, but: str = "") -> None:
        """Move the calling process into every directory but the given one."""
        for hierarchy, directory in self.directories.items():
            if directory != but:
                write(f"{directory}/{hierarchy.procs_file}", 0)

    def leave(self, but: str = "") -> None:
        for hierarchy, directory in self.directories.items():
            if directory != but:
                os.write(hierarchy.own_procs, b"0")

    def pids(self) -> set[int]:
        return set().union(*map(pids_below, self.directories.values()))

    def out_of_memory(self) -> tuple[str, int] | None:
        """Return why the kernel has killed any of its processes for want of memory, if it has.

        With that comes its peak if it met its own limit, and so had no file cache left; else 0.
        """
        if not (self.memory and self.memory.has_oom_kills()):
            return None
        peak = self.memory.peak()
        asked = f"of the {_in_words(self.limit)} that it asked for"
        if self.limit and self.memory.has_run_out():
            peak = peak or self.limit
            used = f"it had used {_in_words(peak)} {asked}"
            return f"ran out of memory: {used}, and needed more", peak
        peak = peak or self.memory.resident()
        used = f"its own processes had used up to {_in_words(peak)}"
        used += f" {asked}" if self.limit else ""
        for cgroup, (owner, limit) in reversed(self._instance_limits.items()):
            if cgroup.has_run_out():
                whole = f"the instance of {owner} needed more than its {_in_words(limit)}"
                return f"ran out of memory: {whole}; {used}", 0
        advice = "" if self.is_limited else ", and a job without --mem is the first to be killed"
        return f"the node ran out of memory; {used}{advice}", 0


def _confine(hierarchy: Hierarchy, directory: Path, cpus: list[int]) -> None:
    # Asked for CPUs that it cannot give, v2 silently gives all of the parent's.
    name = "cpuset.cpus.effective" if hierarchy.unified else "cpuset.effective_cpus"
    available = (hierarchy.own / name).read_text()
    spans = re.findall(r"(\d+)-?(\d*)", available)
    ranges = (range(int(first), int(last or first) + 1) for first, last in spans)
    if missing := set(cpus).difference(*ranges):
        raise unusable_cpus(missing)
    if not hierarchy.unified:  # where a cpuset starts empty, and never grows by itself
        nodes = (hierarchy.own / "cpuset.effective_mems").read_text()
        if (hierarchy.base / "cpuset.cpus").read_text() != available:
            write(hierarchy.base / "cpuset.cpus", available)
        write(hierarchy.base / "cpuset.mems", nodes)
        write(directory / "cpuset.mems", nodes)
    write(directory / "cpuset.cpus", ",".join(map(str, cpus)))


def _deny_devices(directory: Path, devices: list[tuple[int, int]]) -> None:
    # Where devices are denied by default, a denial removes only the rule with the same numbers,
    # and succeeds all the same. So a wildcard that covers one is first spelt out.
    majors = {str(major) for major, _ in devices}
    for major, minor, access in _RULE.findall((directory / "devices.list").read_text()):
        if major == "*" or (major in majors and minor == "*"):
            write(directory / "devices.deny", f"c {major}:{minor} {access}")
            narrower = (f"c {one} {access}" for one in _spelt_out(major, minor, majors))
            _write_each(directory / "devices.allow", narrower)
    _write_each(directory / "devices.deny", (f"c {a}:{b} rwm" for a, b in devices))


def _spelt_out(major: str, minor: str, majors: set[str]) -> Iterable[str]:
    """Yield rules that cover as much of what exists, with no wildcard for a minor of `majors`."""
    drivers = Path("/proc/devices").read_text().partition("Block devices")[0]
    capabilities = (os.minor(file.stat().st_rdev) for file in Path("/dev/nvidia-caps").glob("*"))
    minors = {*range(256), *capabilities}
    for one in majors.union(_DRIVER.findall(drivers)) if major == "*" else [major]:
        yield from (f"{one}:{n}" for n in (minors if one in majors and minor == "*" else [minor]))


def _write_each(file: Path, rules: Iterable[str]) -> None:
    with file.open("wb", buffering=0) as opened:
        for rule in rules:
            opened.write(rule.encode())


def _in_words(size: int) -> str:
    return f"{size / 2**30:.4g} GiB" if size >= 2**30 else f"{size / 2**20:.4g} MiB"


class OomGuard:
    """Keeps the shepherd from being killed in a job's place.

    Tasks inherit their score from whichever process starts them, so none ever runs with another.
    """

    def __init__(self) -> None:
        self.lifts: dict[str, int] = {}  # of all scores in an outermost instance, by its cgroup
        self._given: int | None = None  # the score that the shepherd was started with
        self.own_score = 0
        self._score_file = -1
        self._above: list[MemoryCgroup] = []  # those of its cgroups that have a limit
        self._roomy_until: dict[Sequence[MemoryCgroup], float] = {}

    def open(self, hierarchy: Hierarchy) -> None:
        places = hierarchy.own, *hierarchy.own.parents
        cgroups = (MemoryCgroup(str(place), hierarchy.unified) for place in places)
        self._above = [one for one in cgroups if one.limit()]

    def score_for(self, cgroup: PartCgroup | None) -> int | None:
        """Return the score for a part's tasks, or None if there is none to set."""
        wanted = cgroup.bounds.get("oom_score") if cgroup else None  # above the given score
        if self._given is None:
            if wanted is None:
                return None
            self._given = self.own_score = int(read_or_empty(_SCORE) or 0)
            with contextlib.suppress(OSError):  # It takes CAP_SYS_RESOURCE.
                write(_SCORE, lower := max(self._given + _LAST, _LAST))
                self.own_score = lower
        score, least = self._given + (wanted or 0), self.own_score + 1
        if cgroup and cgroup.instances:
            score += self._lift(cgroup.instances[0].directory, least - score)
        return min(max(score, least), _FIRST)

    def _lift(self, instance: str, needed: int) -> int:
        """Raise the rest of an instance, when a job cannot go as far below them as it must."""
        if (more := needed - self.lifts.get(instance, 0)) > 0:
            self.lifts[instance] = needed
            for pid in pids_below(instance):
                path = f"/proc/{pid}/oom_score_adj"
                with contextlib.suppress(OSError, ValueError):  # It has exited.
                    write(path, min(int(read_or_empty(path)) + more, _FIRST))
        return self.lifts.get(instance, 0)

    def can_visit(self, cgroup: PartCgroup, tasks: int) -> bool:
        """Return whether memory cannot run out while the shepherd is there to be killed for it."""
        if "oom_score" not in cgroup.bounds:
            return True
        if cgroup.is_limited and (tasks > 1 or 0 < cgroup.limit < _ROOMY):
            return False
        instances = cgroup.instances
        if now() < self._roomy_until.get(instances, 0):
            return True
        room = min([available_memory(), *(one.room() for one in (*instances, *self._above))])
        if room < _ROOMY:
            return False
        moment = now()
        self._roomy_until = {key: at for key, at in self._roomy_until.items() if at > moment}
        self._roomy_until[instances] = moment + min(room / _FILLING, _ROOMY_SECONDS)
        return True

    def set_score(self, score: int, *, is_fork: bool = False) -> None:
        """Set this process's score. The file stays open, since the shepherd does so often."""
        try:
            if self._score_file < 0 or is_fork:
                self._score_file = os.open(_SCORE, os.O_WRONLY)
            os.write(self._score_file, b"%d" % score)
        except OSError:  # A sandbox may forbid it.
            return


def available_memory() -> float:
    """Return the bytes that the whole machine has available."""
    found = re.search(r"MemAvailable: +(\d+)", read_or_empty("/proc/meminfo"))
    return int(found[1]) << 10 if found else math.inf


class Cgroups:
    """All the cgroups of one shepherd, and those that dead ones have left."""

    def __init__(self, directory: Path) -> None:
        self.spawns_directly: bool | None = None  # into a v2 cgroup; None until it is known
        self.oom_guard = OomGuard()
        self.instances: set[str] = set()  # their cgroups
        self._record = directory / "cgroups"
        self._by_kind: dict[str, Hierarchy] = {}
        self._abilities: Abilities = {}
        self._bases: dict[Path, Hierarchy] = {}
        self._leftovers = [base for base in self._load() if not _is_in_use(base)]
        self._inherited = set(self._leftovers)
        self._is_recorded = True
        self._doomed: list[str] = []
        # By signature, each with the time at which it was given back.
        self._spares: dict[str, list[tuple[PartCgroup, float]]] = defaultdict(list)
        self._numbers = itertools.count()

    def open(self) -> Abilities:
        """Return which kinds of bound can be enforced. Each is tried out once."""
        if not self._abilities:
            try:
                self._open_hierarchies()
                for kind in list(self._by_kind):
                    self._try_out(kind)
            except OSError:  # A shortage, which must not pass for what the machine can do.
                self._close_hierarchies()
                self._abilities, self._by_kind, self._bases = {}, {}, {}
                raise
            if "memory" in self._by_kind:
                self.oom_guard.open(self._by_kind["memory"])
        return self._abilities

    def take(self, bounds: Bounds) -> PartCgroup:
        """Return a spare cgroup with these bounds, or a new one. Raises OSError or LaunchError."""
        if spares := self._spares.get(repr(bounds)):
            spare, _ = spares.pop()
            if all(map(os.access, spare.directories.values(), itertools.repeat(os.F_OK))):
                return spare
            self._discard(spare)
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
        """Write the file again if it has been deleted, or the shepherd has moved."""
        self._record = directory / self._record.name
        if self._bases and not os.access(self._record, os.F_OK):
            self._record_bases()

    def give_back(self, cgroup: PartCgroup, age: float, was_stopped: bool) -> None:
        # What one job left in a tmpfs must not count against the next one's limit, nor may a kill
        # that nobody has looked for.
        if was_stopped or cgroup.limit or age > _REUSABLE_SECONDS:
            self._discard(cgroup)
        else:
            self._spares[cgroup.signature].append((cgroup, now()))

    def left_behind(self) -> set[int]:
        """Return the processes in the cgroups of earlier shepherds."""
        return set().union(*(pids_below(str(base)) for base in self._leftovers))

    @property
    def is_tidy(self) -> bool:
        return not (self._spares or self._doomed or self._leftovers or self.instances)

    def tidy(self, spare_seconds: float = _SPARE_SECONDS) -> None:
        for signature, spares in list(self._spares.items()):
            while spares and now() - spares[0][1] >= spare_seconds:
                self._discard(spares.pop(0)[0])
            if not spares:
                del self._spares[signature]
        for directory in [*self._doomed, *map(str, self._leftovers)]:
            _kill_all(directory)
        self._doomed = [one for one in self._doomed if not hierarchies.remove_tree(one)]
        for directory in sorted(self.instances, reverse=True):  # the inner ones first
            with contextlib.suppress(OSError):  # A part's cgroup is still inside.
                os.rmdir(directory)
        self._leftovers = [base for base in self._leftovers if not hierarchies.remove(base)]
        self.instances = {one for one in self.instances if os.access(one, os.F_OK)}
        for gone in self.oom_guard.lifts.keys() - self.instances:
            del self.oom_guard.lifts[gone]

    def sweep(self) -> None:
        """Remove dead shepherds' empty cgroups. With no record, one may be another daemon's."""
        with contextlib.suppress(OSError):
            for base in (one for own in self._bases for one in own.parent.glob("skerry-*")):
                if _NAME.fullmatch(base.name) and not _is_in_use(base):
                    hierarchies.remove_tree(str(base))

    def close(self) -> None:
        self.sweep()
        self._close_hierarchies()
        deadline = now() + _CLOSING_SECONDS
        self.tidy(0)
        while not self.is_tidy and now() < deadline:
            time.sleep(0.01)
            self.tidy(0)
        if self.is_tidy:
            self._save(self._load() - self._inherited - set(self._bases))

    def _close_hierarchies(self) -> None:
        self._leftovers += self._bases
        for hierarchy in self._bases.values():
            hierarchy.close()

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
                fresh.write_bytes(json_line(sorted(map(str, bases))))
                fresh.replace(self._record)
            else:
                self._record.unlink()
        except OSError:
            with contextlib.suppress(OSError):
                fresh.unlink()
            return False
        return True

    def _record_bases(self) -> None:
        """Save the bases. A failure may leave some behind, but is no reason to contain no job."""
        self._is_recorded = self._save(self._load() | {*self._leftovers, *self._bases})

    def _open_hierarchies(self) -> None:
        own, veto = hierarchies.own_cgroups(), None
        if UNIFIED in own and not own.keys() >= set(_CONTROLLERS.values()):
            veto = hierarchies.secure_delegation(own[UNIFIED])
            own = hierarchies.own_cgroups()
        name = f"{_base_prefix(os.getpid())}{os.urandom(4).hex()}"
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
        self._bases[hierarchy.base] = hierarchy
        self._record_bases()
        wanted = [_CONTROLLERS[kind] for kind in kinds if hierarchy.unified and kind != "gpus"]
        offered = (hierarchy.own / "cgroup.controllers").read_text().split() if wanted else []
        hierarchy.controllers = [name for name in wanted if name in offered]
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
            cgroup = self._create({kind: hierarchy}, _trial(kind))
        except (OSError, LaunchError) as error:
            if getattr(error, "errno", None) in SHORTAGES:
                raise
            del self._by_kind[kind]
            self._abilities[kind] = False, f"cannot use {how}: {getattr(error, 'strerror', error)}"
            return
        self._abilities[kind] = True, how
        self._discard(cgroup)

    def _create(self, by_kind: dict[str, Hierarchy], bounds: Bounds) -> PartCgroup:
        cgroup = PartCgroup(f"job-{next(self._numbers)}", by_kind, bounds)
        self.instances.update(one.directory for one in cgroup.instances)
        try:
            cgroup.create()
        except (OSError, LaunchError):
            self._discard(cgroup)
            raise
        return cgroup

    def _discard(self, cgroup: PartCgroup) -> None:
        for directory in cgroup.directories.values():
            try:
                os.rmdir(directory)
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


def _base_prefix(pid: int) -> str:
    """Return how the names of that process's bases begin, for as long as it lives."""
    found = linux.look_up(pid)
    began = round(found.began / linux.TICK) if found and not found.dead else 0
    return f"skerry-{pid}-{began}-"


def _is_in_use(base: Path) -> bool:
    named = _NAME.fullmatch(base.name)
    return bool(named and base.name.startswith(_base_prefix(int(named[1]))))


def _kill_all(directory: str) -> None:
    found = list(filter(None, map(linux.look_up, pids_below(directory))))
    # A pid may have passed to a stranger before it was looked up.
    still_there = pids_below(directory) if found else set()
    for process in found:
        if process.pid in still_there:
            linux.send(process, signal.SIGKILL)


# In v2, denying character devices takes a BPF program rather than a file.

_SYSCALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}  # all little-endian
_PROG_LOAD, _PROG_ATTACH = 5, 8
_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_ALLOW_MULTI = 2  # the filters of ancestors go on applying, and descendants may add more
_CHARACTER_DEVICE = 2
_TRIES = 5

_LOAD_WORD, _AND, _SET, _SKIP_IF_EQUAL, _SKIP_UNLESS_EQUAL = 0x61, 0x57, 0xB7, 0x15, 0x55
_RETURN = 0x95
_VERDICT, _REQUEST, _KIND, _MAJOR, _MINOR = range(5)  # registers


def _attach_device_filter(directory: Path, devices: list[tuple[int, int]]) -> None:
    """Deny devices, given as (major, minor), for as long as the cgroup lasts."""
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, program := load_device_filter(devices))
        opened.callback(os.close, cgroup := os.open(directory, os.O_RDONLY))
        _bpf(_PROG_ATTACH, struct.pack("4I", cgroup, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))


def load_device_filter(devices: Iterable[tuple[int, int]]) -> int:
    """Return a descriptor of the filter."""
    code = _program(devices)
    text, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache-2.0")
    addresses = ctypes.addressof(text), ctypes.addressof(licence)
    attributes = struct.pack("IIQQ", _TYPE_CGROUP_DEVICE, len(code) // 8, *addresses)
    # The kernel's verifier gives up with EAGAIN at any signal, such as another job's SIGCHLD.
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        for _ in range(_TRIES - 1):  # for a stop or a freeze, which cannot be blocked
            with contextlib.suppress(BlockingIOError):
                return _bpf(_PROG_LOAD, attributes)
        return _bpf(_PROG_LOAD, attributes)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)


def _program(devices: Iterable[tuple[int, int]]) -> bytes:
    code = [
        _op(_LOAD_WORD, _KIND, source=_REQUEST, offset=0),
        _op(_AND, _KIND, value=0xFFFF),  # the upper half is the kind of access
        _op(_LOAD_WORD, _MAJOR, source=_REQUEST, offset=4),
        _op(_LOAD_WORD, _MINOR, source=_REQUEST, offset=8),
        _op(_SET, _VERDICT, value=1),
        _op(_SKIP_IF_EQUAL, _KIND, offset=1, value=_CHARACTER_DEVICE),
        _op(_RETURN),
    ]
    for major, minor in devices:
        code += [
            _op(_SKIP_UNLESS_EQUAL, _MAJOR, offset=3, value=major),
            _op(_SKIP_UNLESS_EQUAL, _MINOR, offset=2, value=minor),
            _op(_SET, _VERDICT, value=0),
            _op(_RETURN),
        ]
    return b"".join([*code, _op(_RETURN)])


def _op(code: int, register: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhi", code, source << 4 | register, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    if (number := _SYSCALL.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, f"no device filter for {os.uname().machine}")
    long = ctypes.c_long
    arguments = long(number), long(command), attributes, long(len(attributes))
    return linux.checked(linux.libc.syscall(*arguments))
