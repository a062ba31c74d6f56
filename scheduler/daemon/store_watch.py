"""Whether the state directory is fit to take new jobs and to start any, and if not, why."""

import logging
import sqlite3
from contextlib import suppress
from pathlib import Path

from skerry.scheduler.store.database import StoreError
from skerry.scheduler.store.lineage import Lineage
from skerry.scheduler.store.reserve import Reserve
from skerry.scheduler.store.whereabouts import DatabaseFileCheck

log = logging.getLogger(__name__)

# Looks that must find a file missing before it is written again, so that an `rm -r` can finish.
_PATIENCE = 2


class StoreWatch:
    def __init__(self, database: sqlite3.Connection, runtime: Path) -> None:
        self.trouble: str | None = None
        self._reserve = Reserve(database)
        self._lineage = Lineage(database, runtime)
        self._lineage.begin()
        self._whereabouts = DatabaseFileCheck(database)
        self._misplaced: str | None = None
        self._is_full = False
        self._failure: str | None = None  # of the last commit that had to be made
        self._times_missed = 0

    def look(self) -> str | None:
        """Returns what keeps new jobs out, other than a commit that has failed."""
        self._misplaced = self._whereabouts.trouble()
        self._is_full = not self._misplaced and not self._reserve.refill()
        self._tell()
        return self._misplaced or self._fullness()

    def mend(self) -> None:
        """To be called now and then. After a StoreError the daemon cannot go on."""
        self._times_missed = self._times_missed + 1 if self._whereabouts.trouble() else 0
        if self._times_missed > _PATIENCE and self._whereabouts.mend(self._lineage):
            message = "%s or its log was deleted, and has been written again, without jobs' output"
            log.warning(message, self._whereabouts.path, extra={"event": "store_rewritten"})

    def check_place(self) -> None:
        """Raises StoreError if, at the last look, a restart would have missed what is written."""
        if self._misplaced:
            raise StoreError(self._misplaced)

    def note_commit(self, failure: StoreError | None) -> None:
        self._failure = str(failure) if failure else None
        self._tell()

    def close(self) -> None:
        if not self._whereabouts.trouble():
            with suppress(StoreError):
                self._lineage.end()
        self._whereabouts.close()

    def _fullness(self) -> str | None:
        return (
            f"the disk that holds {self._whereabouts.path.parent} is full"
            if self._is_full
            else None
        )

    def _tell(self) -> None:
        trouble = self._misplaced or self._fullness() or self._failure
        if trouble and trouble != self.trouble:
            message = "%s; no job is accepted or started until that is mended"
            log.error(message, trouble, extra={"event": "store_failing"})
        elif self.trouble and not trouble:
            log.info("the state directory can be written again", extra={"event": "store_mended"})
        self.trouble = trouble
