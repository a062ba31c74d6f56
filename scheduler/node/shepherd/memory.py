"""Memory cgroups, v1 or v2, and the score by which the kernel chooses whom to kill.

Tasks inherit the score from whichever process starts them, so none ever runs with another.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .hierarchies import Hierarchy, pids_below, write
from .processes import now

# The shepherd takes on a job's cgroup and score for a moment, and must not have them when memory
# runs out. With less than this left, a fork starts the job.
ROOMY = 256 << 20
_ROOMY_SECONDS = 0.02  # too short for anyone to fill it
_LARGEST_CHARGE = 1 << 20  # of those whose failure makes the kernel kill
_NO_LIMIT = 1 << 62  # v1 writes it as a number just below 2**63
_SCORE = "/proc/self/oom_score_adj"
_FIRST, _LAST = 1000, -999  # With -1000, a task would hang at its limit instead.


class MemoryCgroup(NamedTuple):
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
        """0 if it has none."""
        return self._number("memory.max" if self.unified else "memory.limit_in_bytes")

    def peak(self) -> int:
        """With file cache. v2 tells it since Linux 5.19, and before that this is 0."""
        return self._number("memory.peak" if self.unified else "memory.max_usage_in_bytes")

    def resident(self) -> int:
        """The bytes that its processes have in memory, each page once, and no file cache."""
        names = "anon", "file_mapped", "total_rss", "total_mapped_file"  # v2's, and v1's
        return self._sum(names)

    def is_roomy(self) -> bool:
        used = self._number("memory.current" if self.unified else "memory.usage_in_bytes")
        lacking = used + ROOMY - (self.limit() or math.inf)
        prefix = "" if self.unified else "total_"
        return lacking <= 0 or lacking <= self._sum(f"{prefix}{n}active_file" for n in ("", "in"))

    def has_oom_kills(self) -> bool:
        """Not counting those at the limit of a cgroup that the job has made for itself."""
        below = self._read("memory.events" if self.unified else "memory.oom_control")
        if "oom_kill 0" in below or "oom_kill " not in below:
            return False
        return not self.unified or any(map(self._own_events().get, ("oom_kill", "oom")))

    def has_run_out(self) -> bool:
        """At its own limit. v1 does not count that, and its peak must do."""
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
        return _read(f"{self.directory}/{name}")


class Guard:
    """Keeps the shepherd from being killed in a job's place."""

    def __init__(self) -> None:
        self.lifts: dict[str, int] = {}  # of all scores in an outermost instance, by its cgroup
        self._given: int | None = None  # the score that the shepherd was started with
        self._own = 0
        self._above: list[MemoryCgroup] = []  # those of its cgroups that have a limit
        self._roomy_until: dict[Sequence[MemoryCgroup], float] = {}

    def open(self, hierarchy: Hierarchy) -> None:
        places = hierarchy.own, *hierarchy.own.parents
        cgroups = (MemoryCgroup(str(place), hierarchy.unified) for place in places)
        self._above = [one for one in cgroups if one.limit()]

    def score_for(self, wanted: int | None, instances: Sequence[MemoryCgroup]) -> int | None:
        """`wanted` counts from the score that Skerry was given. None: there is nothing to set."""
        if self._given is None:
            if wanted is None:
                return None
            self._given = self._own = int(_read(_SCORE) or 0)
            with contextlib.suppress(OSError):  # It takes CAP_SYS_RESOURCE.
                write(_SCORE, lower := max(self._given + _LAST, _LAST))
                self._own = lower
        score, least = self._given + (wanted or 0), self._own + 1
        if instances:
            score += self._lift(instances[0].directory, least - score)
        return min(max(score, least), _FIRST)

    def _lift(self, instance: str, needed: int) -> int:
        """A job cannot go as far below the rest of its instance as it must, so the rest go up."""
        if (more := needed - self.lifts.get(instance, 0)) > 0:
            self.lifts[instance] = needed
            for pid in pids_below(instance):
                path = f"/proc/{pid}/oom_score_adj"
                with contextlib.suppress(OSError, ValueError):  # It has exited.
                    write(path, min(int(_read(path)) + more, _FIRST))
        return self.lifts.get(instance, 0)

    @contextlib.contextmanager
    def lending(self, score: int | None) -> Iterator[None]:
        set_score(score)
        try:
            yield
        finally:
            set_score(None if score is None else self._own)

    def is_roomy(self, instances: Sequence[MemoryCgroup]) -> bool:
        if now() < self._roomy_until.get(instances, 0):
            return True
        if available() < ROOMY or not all(one.is_roomy() for one in (*instances, *self._above)):
            return False
        moment = now()
        self._roomy_until = {key: at for key, at in self._roomy_until.items() if at > moment}
        self._roomy_until[instances] = moment + _ROOMY_SECONDS
        return True


def set_score(score: int | None) -> None:
    if score is not None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            write(_SCORE, score)


def available() -> float:
    """On the whole machine."""
    found = re.search(r"MemAvailable: +(\d+)", _read("/proc/meminfo"))
    return int(found[1]) << 10 if found else math.inf


def _read(path: str) -> str:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 1 << 14).decode()
        finally:
            os.close(fd)
    except OSError:
        return ""
