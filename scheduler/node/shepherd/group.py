"""One part's cgroup: a directory of the same name in each hierarchy that it needs.

Where memory is counted, it lies inside the cgroups of its instances.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from . import device_filter
from .failure import unusable_cpus
from .hierarchies import Hierarchy, pids_below, write
from .memory import MemoryCgroup
from .protocol import Bounds

_RULE = re.compile(r"^c (\S+):(\S+) ([rw]\w*)$", re.MULTILINE)
_MAJOR = re.compile(r"^ *(\d+) ", re.MULTILINE)


class Group:
    def __init__(self, name: str, by_kind: Mapping[str, Hierarchy], bounds: Bounds) -> None:
        self.bounds = bounds
        self.limit = bounds.get("memory", 0)
        # Without a limit, the memory controller still measures.
        self._by_kind = {
            kind: one for kind, one in by_kind.items() if kind in bounds or kind == "memory"
        }
        self.directories = {one: f"{one.base}/{name}" for one in self._by_kind.values()}
        self.instances: tuple[MemoryCgroup, ...] = ()
        self._memory = None
        if hierarchy := by_kind.get("memory"):
            parent = str(hierarchy.base)
            for owner, attempt, _ in bounds.get("instances", ()):
                parent = f"{parent}/instance-{owner}-{attempt}"
                self.instances += (MemoryCgroup(parent, hierarchy.unified),)
            self.directories[hierarchy] = f"{parent}/{name}"
            self._memory = MemoryCgroup(f"{parent}/{name}", hierarchy.unified)
        self.unified = next((path for one, path in self.directories.items() if one.unified), "")

    def create(self) -> None:
        """Raises OSError, or LaunchError for CPUs that cannot be had."""
        for cgroup, _, limit in self._instances():
            self._open_instance(cgroup, limit)
        for directory in self.directories.values():
            os.mkdir(directory)  # noqa: PTH102
        if "cpus" in self.bounds:
            self._confine(self.bounds["cpus"])
        if self._memory and self.limit:
            self._memory.cap(self.limit)
        if "gpus" in self.bounds:
            self._deny([(major, one) for major, minors in self.bounds["gpus"] for one in minors])

    def exists(self) -> bool:
        return all(os.access(directory, os.F_OK) for directory in self.directories.values())

    def enter(self, but_unified: bool = False) -> None:
        """Moves the calling process in."""
        for hierarchy, directory in self.directories.items():
            if not (but_unified and hierarchy.unified):
                write(f"{directory}/{hierarchy.door}", 0)

    def leave(self, but_unified: bool = False) -> None:
        for hierarchy in self.directories:
            if not (but_unified and hierarchy.unified):
                write(hierarchy.way_home, 0)

    def pids(self) -> set[int]:
        return set().union(*map(pids_below, self.directories.values()))

    @property
    def is_limited(self) -> bool:
        return bool(self.limit or self.instances)

    def resident(self) -> int | None:
        return self._memory.resident() if self._memory else None

    def out_of_memory(self) -> tuple[str, int] | None:
        """If the kernel has killed any of its processes for want of memory, why.

        With that comes its peak if it met its own limit, and so had no file cache left; else 0.
        """
        if not (self._memory and self._memory.has_oom_kills()):
            return None
        peak = self._memory.peak()
        asked = f"of the {_in_words(self.limit)} that it asked for"
        if self.limit and self._memory.has_run_out():
            peak = peak or self.limit
            return (
                f"ran out of memory: it had used {_in_words(peak)} {asked}, and needed more",
                peak,
            )
        peak = peak or self._memory.resident()
        used = f"its own processes had used up to {_in_words(peak)}"
        used += f" {asked}" if self.limit else ""
        for cgroup, owner, limit in reversed(self._instances()):
            if cgroup.has_run_out():
                whole = f"the instance of {owner} needed more than its {_in_words(limit)}"
                return f"ran out of memory: {whole}; {used}", 0
        advice = "" if self.is_limited else ", and a job without --mem is the first to be killed"
        return f"the node ran out of memory; {used}{advice}", 0

    def _instances(self) -> list[tuple[MemoryCgroup, str, int]]:
        pairs = zip(self.instances, self.bounds.get("instances", ()), strict=False)
        return [(cgroup, owner, limit) for cgroup, (owner, _, limit) in pairs]

    def _open_instance(self, cgroup: MemoryCgroup, limit: int) -> None:
        try:
            os.mkdir(cgroup.directory)  # noqa: PTH102
        except FileExistsError:
            return
        try:
            cgroup.cap(limit)
            self._by_kind["memory"].hand_on(cgroup.directory)
        except OSError:
            os.rmdir(cgroup.directory)  # noqa: PTH106
            raise

    def _place(self, kind: str) -> tuple[Hierarchy, Path]:
        hierarchy = self._by_kind[kind]
        return hierarchy, Path(self.directories[hierarchy])

    def _confine(self, cpus: list[int]) -> None:
        hierarchy, directory = self._place("cpus")
        # Asked for CPUs that it cannot give, v2 silently gives all of the parent's.
        name = "cpuset.cpus.effective" if hierarchy.unified else "cpuset.effective_cpus"
        available = (hierarchy.own / name).read_text()
        if missing := set(cpus).difference(_ids(available)):
            raise unusable_cpus(missing)
        if not hierarchy.unified:  # where a cpuset starts empty, and never grows by itself
            nodes = (hierarchy.own / "cpuset.effective_mems").read_text()
            if (hierarchy.base / "cpuset.cpus").read_text() != available:
                write(hierarchy.base / "cpuset.cpus", available)
            write(hierarchy.base / "cpuset.mems", nodes)
            write(directory / "cpuset.mems", nodes)
        write(directory / "cpuset.cpus", ",".join(map(str, cpus)))

    def _deny(self, devices: list[tuple[int, int]]) -> None:
        hierarchy, directory = self._place("gpus")
        if hierarchy.unified:
            device_filter.deny(str(directory), devices)
            return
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
    """Rules that cover as much of what exists, with no wildcard among the minors of `majors`."""
    drivers = Path("/proc/devices").read_text().partition("Block devices")[0]
    capabilities = (os.minor(file.stat().st_rdev) for file in Path("/dev/nvidia-caps").glob("*"))
    minors = {*range(256), *capabilities}
    for one in majors.union(_MAJOR.findall(drivers)) if major == "*" else [major]:
        yield from (f"{one}:{n}" for n in (minors if one in majors and minor == "*" else [minor]))


def _write_each(file: Path, rules: Iterable[str]) -> None:
    with file.open("wb", buffering=0) as opened:
        for rule in rules:
            opened.write(rule.encode())


def _ids(text: str) -> Iterable[int]:
    for first, last in re.findall(r"(\d+)-?(\d*)", text):
        yield from range(int(first), int(last or first) + 1)


def _in_words(size: int) -> str:
    return f"{size / 2**30:.4g} GiB" if size >= 2**30 else f"{size / 2**20:.4g} MiB"
