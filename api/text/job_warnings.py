"""Telling whoever follows jobs of their warnings: each once, and not for every job of a sweep."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from skerry.api.text import say

_JOBS_NAMED = 3  # for one warning
_MOST_REMEMBERED = 4096
_AGE = re.compile(r"went down .+? ago")  # which is another at each look


class JobWarnings:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told: dict[str, list[str] | None] = {}  # of which jobs; None: of all
        self._lock = threading.Lock()

    def of_submission(self, reply: Mapping[str, Any]) -> None:
        with self._lock:
            for warning in reply["warnings"]:
                if self._jobs_told(warning) is not None:
                    self._told[warning] = None
                    self._tell(warning)

    def of_jobs(self, jobs: Iterable[Mapping[str, Any]]) -> None:
        """Whole jobs, or statuses."""
        for job in jobs:
            for warning in job.get("warnings", ()):
                self._tell_of(job["id"], warning)

    def _tell_of(self, job: str, warning: str) -> None:
        with self._lock:
            told = self._jobs_told(_AGE.sub("", warning))
            if told is not None and job not in told and len(told) <= _JOBS_NAMED:
                told.append(job)
                more = " (no more jobs are named for this)" * (len(told) > _JOBS_NAMED)
                self._tell(f"{job}: {warning}{more}")

    def _jobs_told(self, warning: str) -> list[str] | None:
        if len(self._told) >= _MOST_REMEMBERED and warning not in self._told:
            self._told.clear()
        return self._told.setdefault(warning, [])


on_stderr = JobWarnings(lambda warning: say(f"warning: {warning}"))
