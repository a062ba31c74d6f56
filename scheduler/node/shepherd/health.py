"""Whether the node can start jobs, and whose fault a failed launch is.

An unfit node refuses every launch, and the jobs go back to the queue. It looks at itself whenever
the daemon asks, and is fit again once it has passed a trial.
"""

import contextlib
import errno
import os
from collections import Counter
from collections.abc import Sized
from pathlib import Path

from . import hierarchies
from .cgroups import available_memory
from .cleanup import TempDirectories, make_parent
from .failure import CLEANED, SHORTAGES
from .home import Home
from .limits import descriptor_budget, most_files
from .linux import now
from .protocol import Plan

TRIAL_FORKS, _TRIAL_DESCRIPTORS = 8, 8
_LEAST_BYTES, _LEAST_FILES = 64 << 10, 8  # on a disk
# These are kept for the jobs that run, which would fail at their next fork or allocation.
_LEAST_MEMORY, _LEAST_PROCESSES = 64 << 20, 256
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_MOST_EXCUSES = 3  # for one job, by trouble that no trial shows


class NodeHealth:
    """The node's `trouble`: why it can start nothing, or None."""

    def __init__(self, home: Home, parts: Sized, tmpdirs: TempDirectories) -> None:
        self.trouble: str | None = None
        self.descriptors = 0  # that the parts hold
        self.temporary = Path("/tmp")  # where jobs get their directories
        self._home, self._parts, self._tmpdirs = home, parts, tmpdirs
        own = hierarchies.own_cgroups()
        place = own.get("pids") or own.get(hierarchies.UNIFIED)
        # Of the cgroups above ours, only those that limit processes now are looked at again.
        self._pids_cgroups = [place, *filter(_pids_limit, place.parents)] if place else []
        self._pause = _FIRST_PAUSE
        self._next_trial = self._next_count = 0.0
        self.has_worked = True  # since it was last unfit
        self._excuses: Counter[int] = Counter()  # by job

    def admits(self, descriptors: int) -> bool:
        """Return whether there is room for another part, which takes so many descriptors."""
        if not self.trouble and (why := self._crowding(descriptors)):
            self.mark_unfit(why)
        return not self.trouble

    def mark_unfit(self, why: str) -> None:
        if self.trouble:
            return
        # A fault that the trial does not show would otherwise draw jobs without a pause.
        self._pause = _FIRST_PAUSE if self.has_worked else min(2 * self._pause, _LONGEST_PAUSE)
        self.trouble, self.has_worked, self._next_trial = why, False, now() + self._pause

    def check(self) -> None:
        if not self.trouble:
            self.trouble = self._look()
        elif now() >= self._next_trial:
            # With room for only one more, the whole queue would come and go for each job's end.
            self.trouble = self._diagnose() or self._crowding(descriptor_budget() // 4)

    def blame(
        self, job: int, plan: Plan, code: int, *, by_starter: bool, is_limited: bool
    ) -> str | None:
        """Return what is wrong with the node, if a launch's errno is the node's fault.

        `is_limited`: whether the job's starter takes on limits of the job's or its user's.
        """
        if why := self._diagnose():
            return why
        why = shortage_of(code) if code in SHORTAGES else None  # of a node that is well again
        if code == CLEANED:
            why = f"{self.temporary} was cleaned while a job's files were put there"
        if code == errno.ENOSPC:
            files = plan.get("files", [])
            size = sum(len(file[2]) + 4096 for file in files)
            with contextlib.suppress(OSError):
                _check_room(self.temporary, size, len(files))
                why = f"it cannot write to {self.temporary}: {os.strerror(code)}"
        if not (why and by_starter):
            return why
        # A starter has only this job's descriptors, and opens whatever the job names.
        self._excuses[job] += 1
        may_be_a_limit = is_limited and code not in (errno.EBADF, errno.ENOSPC, CLEANED)
        met_own_limit = code == errno.EMFILE or may_be_a_limit
        return None if met_own_limit or self._excuses[job] > _MOST_EXCUSES else why

    def _diagnose(self) -> str | None:
        """Try what a launch does, and return what fails."""
        if why := self._look():
            return why
        try:
            with (trial := self._home.directory / "trial").open("wb") as file:
                trial.unlink()
                file.write(bytes(_LEAST_BYTES))
            self._home.journal.catch_up()
        except OSError as error:
            return self.cannot_write(error)
        try:
            self._tmpdirs.try_out(str(self.temporary))
        except OSError as error:
            return f"it cannot write to {self.temporary}: {error.strerror}"
        try:
            with contextlib.ExitStack() as held:
                for _ in range(_TRIAL_DESCRIPTORS):
                    held.callback(os.close, os.dup(0))
                for _ in range(TRIAL_FORKS):  # A child counts until it is waited for.
                    held.callback(os.waitpid, os.fork() or os._exit(0), 0)
        except OSError as error:
            return shortage_of(error.errno)
        return None

    def cannot_write(self, error: OSError) -> str:
        if error.errno in SHORTAGES:
            return shortage_of(error.errno)
        return f"it cannot write to its state directory: {error.strerror}"

    def _look(self) -> str | None:
        try:
            self._home.keep()
            _check_room(self._home.directory, for_root=not os.geteuid())
        except OSError as error:
            return self.cannot_write(error)
        try:
            make_parent(self.temporary)
            _check_room(self.temporary)
        except OSError as error:
            return f"it cannot write to {self.temporary}: {error.strerror}"
        if self._parts and available_memory() < _LEAST_MEMORY:
            return shortage_of(errno.ENOMEM)
        return None

    def _crowding(self, descriptors: int) -> str | None:
        """Return what the running parts have left too little of."""
        if not self.descriptors:
            return None
        if self.descriptors + descriptors > descriptor_budget():
            return f"it is short of open files: its limit is {most_files():,} (ulimit -Hn)"
        if now() < self._next_count:
            return None
        is_roomy = True
        for cgroup in self._pids_cgroups:
            if limit := _pids_limit(cgroup):
                left = limit - int(hierarchies.setting(cgroup / "pids.current") or 0)
                if left < min(_LEAST_PROCESSES, limit // 2):
                    return f"it is short of processes: its cgroup allows {limit:,} (pids.max)"
                is_roomy &= left > 4 * _LEAST_PROCESSES
        self._next_count = now() + 0.1 * is_roomy
        return None


def shortage_of(code: int | None) -> str:
    what = {errno.EAGAIN: "processes", errno.ENOMEM: "memory"}.get(code or 0, "open files")
    return f"it is short of {what}"


def _pids_limit(cgroup: Path) -> int:
    return int(hierarchies.setting(cgroup / "pids.max") or 0)


def _check_room(directory: Path, size: int = 0, files: int = 0, *, for_root: bool = False) -> None:
    """Raise ENOSPC if room is short. Only root may use a disk's reserve; jobs may be anyone's."""
    disk = os.statvfs(directory)
    blocks = disk.f_bfree if for_root else disk.f_bavail
    # A file system that does not count gives 0 for the total, or as CephFS -1 for the free inodes.
    if (disk.f_blocks and blocks * disk.f_frsize < _LEAST_BYTES + size) or (
        disk.f_files and 0 <= disk.f_favail < _LEAST_FILES + files
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
