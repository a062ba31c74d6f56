"""What a part has used."""

import resource

from .linux import Exit

_RSS_SLACK = 1.1  # the kernel's counts of resident pages are not exact


class UsageMeter:
    """A part's CPU time and peak memory."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0  # of the processes that have exited
        self._largest = 0  # the most that any one of them held
        self._together = 0  # the most that all were seen to hold at once

    def add(self, end: Exit) -> None:
        self.cpu_seconds += end.cpu_seconds
        self._largest = max(self._largest, end.peak_memory)

    def sample(self, resident: int) -> None:
        self._together = max(self._together, resident)

    @property
    def peak_memory(self) -> int:
        if not self._together:
            return self._largest
        # A task's own peak includes the shepherd's memory, which it had until it called exec.
        inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return max(self._together, self._largest if self._largest > _RSS_SLACK * inherited else 0)
