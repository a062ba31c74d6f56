"""A consistent copy of the database, made while the daemon carries on."""

import asyncio
import sqlite3
from contextlib import closing
from typing import BinaryIO

from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.database import BACKUP_MARK, Database

_PAGES_A_STEP = 256  # The daemon's own queries wait for one step, of a megabyte.
_RETRY_SECONDS = 0.001  # when a step meets a transaction


class Backups:
    """Makes copies in a thread, one at a time."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._path = database.path.with_name("backup.partial")
        self._one_at_a_time = asyncio.Lock()
        self._is_closing = False
        self._path.unlink(missing_ok=True)

    async def make(self) -> BinaryIO:
        """Return a copy, open and already unlinked, so that closing it frees its space."""
        return await asyncio.shield(self._make())

    async def close(self) -> None:
        """End any copying, lest the database be closed under its thread."""
        self._is_closing = True
        async with self._one_at_a_time:
            pass

    async def _make(self) -> BinaryIO:
        async with self._one_at_a_time:
            try:
                await asyncio.to_thread(self._copy)
                return self._path.open("rb")
            except (sqlite3.Error, OSError) as error:
                message = f"cannot copy the database in the state directory: {error}"
                raise StoreError(message) from None
            finally:
                self._path.unlink(missing_ok=True)

    def _copy(self) -> None:
        self._path.touch(mode=0o600)
        with closing(sqlite3.connect(self._path)) as target:
            target.execute("PRAGMA journal_mode = OFF")
            target.execute("PRAGMA synchronous = OFF")
            self._database.backup(
                target, pages=_PAGES_A_STEP, progress=self._stop_if_closing, sleep=_RETRY_SECONDS
            )
        with closing(sqlite3.connect(self._path, isolation_level=None)) as target:
            target.execute("PRAGMA locking_mode = EXCLUSIVE")  # so that it needs no shared memory
            target.execute("PRAGMA journal_mode = OFF")
            target.execute("REPLACE INTO settings VALUES (?, 'marked')", (BACKUP_MARK,))

    def _stop_if_closing(self, *_progress: int) -> None:
        if self._is_closing:
            raise StoreError("the daemon is stopping")
