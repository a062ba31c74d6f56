"""What the next shepherd must know: which parts were begun, and how they ended.

Each line is a JSON list of records, the first being the format's version, the boot id and the
writer. Nothing is synced: a write survives the shepherd's death, and after a reboot the journal is
not trusted to be complete.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from . import processes
from .protocol import REFUSAL, Key, Message, encode

VERSION = 1
NO_RECORD = "the node has no record of it"
COMPACT_AFTER = 1 << 20  # bytes of growth: some thousands of jobs


class Journal:
    def __init__(self, directory: Path) -> None:
        self.path = directory / "journal"
        self._boot = processes.boot_id()
        self._me = (me := processes.look_up(os.getpid())) and (me.pid, me.began)
        self.unwritten: list[Message] = []
        self._fd = -1
        self._room = 0
        # The last word on each part: ["begun", key, tag, tmpdir, cleanup], or "ended".
        self.records: dict[Key, Message] = {}
        # Why a part with no record may have started all the same; None if it cannot have.
        self.doubt: str | None = None
        self.is_attended = False  # by a daemon
        self._flaw: str | None = None  # found while loading, so no record can dispel it
        self._is_anothers = False  # whether the file was that of a shepherd that still lives
        self._load()
        with contextlib.suppress(OSError):  # On a full disk, lost parts must still be ended.
            self.compact()

    def begin(self, key: Key, tag: int, tmpdir: str, cleanup: object) -> None:
        """Raises OSError if the record is not written, and then the part must not start."""
        record = ["begun", key, tag, tmpdir, cleanup]
        if self._fd < 0:
            self.compact()
        self._append([*self.unwritten, record])
        self.records[key] = record

    def end(self, key: Key, reports: list[Message]) -> None:
        self.records[key] = ["ended", key, reports]
        self.unwritten.append(self.records[key])

    def forget(self, key: Key) -> None:
        if self.records.pop(key, None):
            self.unwritten.append(["forgotten", key])

    def dispel_doubt(self) -> None:
        if self.doubt:
            self.doubt = None
            self.unwritten.append(["trusted"])

    def flush(self) -> None:
        # On a full disk the records wait in memory, and the daemon still hears of them.
        with contextlib.suppress(OSError):
            self.catch_up()

    def catch_up(self) -> None:
        if self.unwritten:
            self._append(self.unwritten)
        if self._room < 0 and is_at(self._fd, self.path):  # Else it may be a successor's.
            self.compact()

    def keep(self) -> None:
        """Writes it again if it is gone."""
        if not is_at(self._fd, self.path):
            self.heed_cleaning()
            self.compact()

    def heed_cleaning(self) -> None:
        """With no daemon, siblings leave. Whoever took this file may have taken all word of one."""
        if not self.is_attended and self._fd >= 0 and not is_at(self._fd, self.path):
            self.doubt = self.doubt or NO_RECORD

    def compact(self) -> None:
        header = {"version": VERSION, "boot": self._boot, "doubt": self.doubt, "writer": self._me}
        records = [header, *self.records.values()]
        text = b"".join(encode([record]) for record in records)
        fresh = self.path.with_suffix(".new")
        fd = os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        try:
            write_all(fd, text)
            fresh.replace(self.path)
        except OSError:
            os.close(fd)
            raise
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._room = fd, COMPACT_AFTER + len(text)
        self.unwritten = []

    def _append(self, records: list[Message]) -> None:
        # The leading newline keeps a torn record from spoiling the next one.
        text = b"\n" + encode(records)
        write_all(self._fd, text)
        self._room -= len(text)
        self.unwritten = []

    def _load(self) -> None:
        try:
            header, *lines = self.path.read_bytes().split(b"\n")
        except FileNotFoundError:
            self.doubt = NO_RECORD
            return
        for line in [header, *filter(None, lines)]:
            try:
                for record in json.loads(line.decode()):
                    self._replay(record)
            except (ValueError, LookupError, TypeError):
                self._flaw = "the shepherd's journal was damaged"
                print(f"{self.path}: skipped a damaged record", file=sys.stderr)
        if self._is_anothers:  # The directory is a copy, and those parts are not lost.
            self.records, self._flaw = {}, NO_RECORD
        self.doubt = self._flaw or self.doubt

    def _replay(self, record: Any) -> None:
        match record:
            case {"version": version} if version > VERSION:
                sys.exit(f"{REFUSAL}{self.path} was written by a newer Skerry (format {version})")
            case {"boot": boot, "doubt": doubt}:
                self.doubt = doubt
                if boot != self._boot:
                    self._flaw = "the node was rebooted"
                elif writer := record.get("writer"):
                    self._is_anothers = _is_shepherd(*writer)
            case ["begun", key, _, _, _] | ["ended", key, _]:
                self.records[tuple(key)] = record
            case ["forgotten", key]:
                self.records.pop(tuple(key), None)
            case ["spares", _]:  # from an earlier release
                pass
            case ["trusted"]:
                self.doubt = None
            case _:
                raise ValueError(record)


def _is_shepherd(pid: int, began: float) -> bool:
    found = processes.look_up(pid)
    return bool(
        found and not found.dead and (found.began, found.name) == (began, processes.SHEPHERD)
    )


def begun_by(pid: int, directory: Path) -> set[Key]:
    """For the daemon. Raises OSError or ValueError unless it has that shepherd's whole journal."""
    lines = filter(None, (directory / "journal").read_bytes().split(b"\n"))
    header, *records = (record for line in lines for record in json.loads(line))
    if not isinstance(header, dict) or header.get("writer", [0])[0] != pid:
        raise ValueError("the journal is another shepherd's")
    return {tuple(record[1]) for record in records if record[0] in ("begun", "ended")}


def is_at(fd: int, path: Path) -> bool:
    try:
        return fd >= 0 and os.path.samestat(os.fstat(fd), path.stat())
    except FileNotFoundError:
        return False


def lay_out(directory: Path) -> None:
    """For a further shepherd. Without a journal, it would doubt that it has started nothing."""
    with contextlib.suppress(FileExistsError):
        directory.mkdir(0o700)
        (directory / "journal").write_bytes(encode([["trusted"]]))
    trace_of(directory).touch(0o600)


def trace_of(directory: Path) -> Path:
    """Shows that a further shepherd has been, should its directory be deleted."""
    return directory.with_name(f".{directory.name}")


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
