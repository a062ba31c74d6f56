"""Whether the state directory is fit to take new jobs and to start any, and if not, why.

SQLite goes on writing to files that have been deleted or moved. So besides a full disk, the daemon
must notice a database that is no longer where a restart would look, and put it back if it can.
"""

import logging
import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.host import state_dir
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.database import Database
from skerry.scheduler.store.generations import Generations

log = logging.getLogger(__name__)

# Calls of `mend` that leave a missing file alone, so that an `rm -r` can finish.
_MISSES_ALLOWED = 2


class StoreHealth:
    """Watches the disk and the database's files, and logs when trouble begins and ends."""

    def __init__(self, database: Database, runtime_dir: Path) -> None:
        self.trouble: str | None = None  # as of the last check or commit
        self._db, self._path, self._log = database, database.path, database.log_path
        self._names = str(self._path), str(self._log)  # A Path costs each commit four more calls.
        self._log_size = 0  # as `_why_misplaced` last found it
        self._generations = Generations(database, runtime_dir)
        self._generations.begin()
        self._remember_files()  # After a write, so that there is a log.
        self._misplaced: str | None = None
        self._full: str | None = None
        self._failure: str | None = None  # of the last commit that had to be made
        self._times_missed = 0

    def check(self) -> str | None:
        """Return what keeps new jobs out, other than a commit that has failed."""
        self._misplaced, self._full = self._why_misplaced(), None
        if not self._misplaced and not self._db.reserve.refill(self._log_size):
            self._full = f"the disk that holds {self._path.parent} is full"
        if self.trouble or self._misplaced or self._full:
            self._update_trouble()
        return self._misplaced or self._full

    def check_place(self) -> None:
        """Raise StoreError if, at the last check, a restart would have missed what is written."""
        if self._misplaced:
            raise StoreError(self._misplaced)

    def note_commit(self, failure: StoreError | None) -> None:
        self._failure = str(failure) if failure else None
        self._update_trouble()

    def mend(self) -> None:
        """Write deleted files again. Call it now and then; after an error the daemon must stop."""
        self._db.reserve.recheck()
        self._times_missed = self._times_missed + 1 if self._why_misplaced() else 0
        if self._times_missed > _MISSES_ALLOWED and self._write_files_again():
            message = "%s or its log was deleted, and has been written again, without jobs' output"
            log.warning(message, self._path, extra={"event": "store_rewritten"})

    def close(self) -> None:
        if not self._why_misplaced():
            with suppress(StoreError):
                self._generations.end()
        os.close(self._handle)

    def _update_trouble(self) -> None:
        trouble = self._misplaced or self._full or self._failure
        if trouble and trouble != self.trouble:
            message = "%s; no job is accepted or started until that is mended"
            log.error(message, trouble, extra={"event": "store_failing"})
        elif self.trouble and not trouble:
            log.info("the state directory can be written again", extra={"event": "store_mended"})
        self.trouble = trouble

    def _why_misplaced(self) -> str | None:
        if not _stat_if_same(self._names[0], self._file):
            if os.path.lexists(self._path):
                return (
                    f"{self._path} has been replaced by another file; "
                    "put it back, or restart the daemon to use the new one"
                )
            if self._is_deleted():
                return f"{self._path} has been deleted, and is not yet written again"
            return (
                f"{self._path} has been deleted or moved; "
                "put it back, or restart the daemon with the --state where it now is"
            )
        if not (log_file := _stat_if_same(self._names[1], self._log_file)):
            return f"{self._log} has been deleted or replaced, and is not yet written again"
        self._log_size = log_file.st_size
        return None

    def _write_files_again(self) -> bool:
        """Write again what has been deleted, and return whether that was done.

        A database that was moved is left alone: another daemon could serve it, and both run its
        jobs.
        """
        if _stat_if_same(self._names[0], self._file):
            is_mended = self._begin_a_new_log()
        else:
            is_gone = self._is_deleted() and not os.path.lexists(self._path)
            is_mended = is_gone and self._write_database_again()
        if is_mended:
            self._db.execute("SELECT 1 FROM settings").fetchall()  # This opens the new log.
            os.close(self._handle)
            self._remember_files()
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

    def _write_database_again(self) -> bool:
        state = self._path.parent
        try:
            state.mkdir(0o700, parents=True, exist_ok=True)
            self._db.lock_again()
            self._copy_into_place()
        except (OSError, sqlite3.OperationalError, SkerryError):
            return False
        self._db.reconnect()
        with suppress(OSError):
            state_dir.write_secrets_again(state)
        return True

    def _copy_into_place(self) -> None:
        with tempfile.NamedTemporaryFile(dir=self._path.parent, prefix=".skerry-") as partial:
            self._generations.move_to(Path(partial.name))
            with closing(sqlite3.connect(partial.name)) as copy:
                copy.execute("PRAGMA journal_mode = OFF")
                self._db.backup(copy)
            os.fsync(partial)
            if not os.path.lexists(self._path):
                self._log.unlink(missing_ok=True)
            os.link(partial.name, self._path)  # Unlike a rename, it replaces nothing.

    def _is_deleted(self) -> bool:
        try:
            # NFS and FUSE only rename a file that is deleted while it is open.
            name = Path(f"/proc/self/fd/{self._handle}").readlink().name
            return os.fstat(self._handle).st_nlink == 0 or name.startswith((".nfs", ".fuse_hidden"))
        except OSError:  # Another client of a network file system has deleted it, with its pages.
            return False

    def _remember_files(self) -> None:
        # Closing any other kind of descriptor would drop SQLite's lock.
        self._handle = os.open(self._path, os.O_PATH)
        self._file, self._log_file = os.fstat(self._handle), self._log.stat()


def _stat_if_same(path: str, file: os.stat_result) -> os.stat_result | None:
    try:
        found = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return found if found.st_ino == file.st_ino and found.st_dev == file.st_dev else None
