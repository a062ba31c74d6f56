"""Whether the state directory is fit to take new jobs and to start any, and if not, why."""

import logging
import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.database import lock_again, reconnect
from skerry.scheduler.store.lineage import Lineage
from skerry.scheduler.store.reserve import Reserve, path_of


class DatabaseFileCheck:
    def __init__(self, database: sqlite3.Connection) -> None:
        """Something must have been written, so that there is a log."""
        self._db = database
        self.path = path_of(database)
        self._log = self.path.with_name(f"{self.path.name}-wal")
        self._note()

    def close(self) -> None:
        os.close(self._handle)

    def trouble(self) -> str | None:
        if not _is_at(self.path, self._file):
            if self._is_deleted() and not os.path.lexists(self.path):
                return f"{self.path} has been deleted, and is not yet written again"
            if os.path.lexists(self.path):
                return (
                    f"{self.path} has been replaced by another file; "
                    "put it back, or restart the daemon to use the new one"
                )
            return (
                f"{self.path} has been deleted or moved; "
                "put it back, or restart the daemon with the --state where it now is"
            )
        if not _is_at(self._log, self._log_file):
            return f"{self._log} has been deleted or replaced, and is not yet written again"
        return None

    def mend(self, lineage: Lineage) -> bool:
        """Writes again what has been deleted. Returns whether it has.

        A database that was moved is left alone: another daemon could serve it, and both run its
        jobs. Raises an error if it fails half way, after which the daemon must stop.
        """
        if _is_at(self.path, self._file):
            is_mended = self._begin_a_new_log()
        else:
            is_gone = self._is_deleted() and not os.path.lexists(self.path)
            is_mended = is_gone and self._write_again(lineage)
        if is_mended:
            self._db.execute("SELECT 1 FROM settings").fetchall()  # This opens the new log.
            self.close()
            self._note()
        return is_mended

    def _begin_a_new_log(self) -> bool:
        try:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._log.unlink(missing_ok=True)  # It would be another database's.
            self._db.execute("PRAGMA journal_mode = MEMORY").fetchall()  # The lock is kept.
        except (OSError, sqlite3.OperationalError):
            return False
        self._db.execute("PRAGMA journal_mode = WAL").fetchall()
        return True

    def _write_again(self, lineage: Lineage) -> bool:
        state = self.path.parent
        try:
            state.mkdir(0o700, parents=True, exist_ok=True)
            lock_again(self._db, state)
            self._copy_into_place(lineage)
        except (OSError, sqlite3.OperationalError, SkerryError):
            return False
        reconnect(self._db, self.path)
        with suppress(OSError):
            state_dir.write_secrets_again(state)
        return True

    def _copy_into_place(self, lineage: Lineage) -> None:
        with tempfile.NamedTemporaryFile(dir=self.path.parent, prefix=".skerry-") as partial:
            lineage.move_to(Path(partial.name))
            with closing(sqlite3.connect(partial.name)) as copy:
                copy.execute("PRAGMA journal_mode = OFF")
                self._db.backup(copy)
            os.fsync(partial)
            if not os.path.lexists(self.path):
                self._log.unlink(missing_ok=True)
            os.link(partial.name, self.path)  # Unlike a rename, it replaces nothing.

    def _is_deleted(self) -> bool:
        try:
            # NFS and FUSE only rename a file that is deleted while it is open.
            name = Path(f"/proc/self/fd/{self._handle}").readlink().name
            return os.fstat(self._handle).st_nlink == 0 or name.startswith((".nfs", ".fuse_hidden"))
        except OSError:  # Another client of a network file system has deleted it, with its pages.
            return False

    def _note(self) -> None:
        # Closing any other kind of descriptor would drop SQLite's lock.
        self._handle = os.open(self.path, os.O_PATH)
        self._file, self._log_file = os.fstat(self._handle), self._log.stat()


def _is_at(path: Path, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), file)
    except OSError:
        return False


log = logging.getLogger(__name__)

# Looks that must find a file missing before it is written again, so that an `rm -r` can finish.
_PATIENCE = 2


class StoreHealth:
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
