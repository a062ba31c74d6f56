"""SQLite drops a damaged end of its write-ahead log in silence. The operator should know."""

import logging
import sqlite3
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

# From SQLite's file format. A frame with other salts than the header's is from an earlier lap.
_HEADER, _HEADER_SALTS = 32, slice(16, 24)
_FRAME_HEADER, _FRAME_SALTS = 24, slice(8, 16)


def report_torn_log(connection: sqlite3.Connection, database: Path) -> None:
    """Call this before the first write, which would cover the traces."""
    path = database.with_name(f"{database.name}-wal")
    with suppress(FileNotFoundError, sqlite3.OperationalError):  # A full disk refuses checkpoints.
        _, valid_frames, _ = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        (page_size,) = connection.execute("PRAGMA page_size").fetchone()
        if _is_torn(path, valid_frames, _FRAME_HEADER + page_size):
            log.warning(
                "%s has a damaged end, which was dropped. After a crash that is a write that was "
                "never confirmed; if the disk lost data, the latest changes may be missing",
                path,
            )
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _is_torn(path: Path, valid_frames: int, frame_size: int) -> bool:
    with path.open("rb") as file:
        header = file.read(_HEADER)
        file.seek(_HEADER + valid_frames * frame_size)
        dropped = file.read(_FRAME_HEADER)
    if 0 < len(header) < _HEADER or 0 < len(dropped) < _FRAME_HEADER:
        return True
    return bool(dropped) and dropped[_FRAME_SALTS] in (header[_HEADER_SALTS], bytes(8))
