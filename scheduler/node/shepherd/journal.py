"""What the next shepherd must know: which parts were begun, and how they ended.

The first line holds a `_Header`, and the others records, encoded as messages are. Nothing is
synced: a write survives the shepherd's death, and after a reboot the journal is not trusted to be
complete.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict, assert_never

from . import linux
from .cleanup import Command, remove_if_empty
from .linux import is_at, write_all
from .protocol import REFUSAL, REPLIES, Codec, Key, Report, Unknown, json_line

VERSION = 1
NO_RECORD = "the node has no record of it"
COMPACT_AFTER = 1 << 20  # bytes of growth: some thousands of jobs
_MOST_SPARES = 64


class _Header(TypedDict):
    version: int
    boot: str
    doubt: str | None
    writer: NotRequired[tuple[int, float] | None]  # its pid, and when it began


class Begun(NamedTuple):
    """A part is about to start."""

    key: Key
    tag: int
    tmpdir: str
    cleanup: Command | None


class Ended(NamedTuple):
    """A part has ended, and the daemon may not have stored that."""

    key: Key
    reports: list[Report]  # In the file, each has the form of a message.


class Forgotten(NamedTuple):
    """The daemon is done with a part."""

    key: Key


class Trusted(NamedTuple):
    """From here on, a part with no record has not started."""


class Spares(NamedTuple):
    """Written only by revision 1, which kept empty directories under a prefix and a number."""

    prefix: str


Record = Begun | Ended | Forgotten | Trusted | Spares
RECORDS = Codec[Record](Record)


class Journal:
    """The file, and the latest record of each part that is not forgotten."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "journal"
        self.records: dict[Key, Begun | Ended] = {}
        # Only the latest about each part, so a short job's end is mostly never written.
        self.unwritten: dict[Key | None, Record] = {}
        # Why a part with no record may have started all the same; None if it cannot have.
        self.doubt: str | None = None
        self.is_attended = False  # by a daemon
        self._writer = (me := linux.look_up(os.getpid())) and (me.pid, me.began)
        self._fd = -1
        self._room = 0
        self._flaw: str | None = None  # found while loading, so no record can dispel it
        self._is_anothers = False  # whether the file was that of a shepherd that still lives
        self._load()
        with contextlib.suppress(OSError):  # On a full disk, lost parts must still be ended.
            self.compact()

    def begin(self, record: Begun) -> None:
        """Write the record at once. After an OSError the part must not start."""
        if self._fd < 0:
            self.compact()
        self._append([*self.unwritten.values(), record])
        self.records[record.key] = record

    def end(self, key: Key, reports: list[Report]) -> None:
        self.records[key] = self.unwritten[key] = Ended(key, reports)

    def forget(self, key: Key) -> None:
        if self.records.pop(key, None):
            self.unwritten[key] = Forgotten(key)

    def dispel_doubt(self) -> None:
        if self.doubt:
            self.doubt = None
            self.unwritten[None] = Trusted()

    def flush(self) -> None:
        # On a full disk the records wait in memory, and the daemon still hears of them.
        with contextlib.suppress(OSError):
            self.catch_up()

    def catch_up(self) -> None:
        """Write the waiting records, and compact the file if that is due. Raises OSError."""
        if self.unwritten:
            self._append(self.unwritten.values())
        if self._room < 0 and is_at(self._fd, self.path):  # Else it may be a successor's.
            self.compact()

    def keep(self) -> None:
        """Write the file again if it has been deleted. Raises OSError."""
        if not is_at(self._fd, self.path):
            self.doubt_if_deleted()
            self.compact()

    def doubt_if_deleted(self) -> None:
        """Doubt unknown parts if the file was deleted with no daemon, when idle shepherds exit.

        Whoever deleted it may have taken all trace of those. If not, `was_used` finds them.
        """
        if not self.is_attended and self._fd >= 0 and not is_at(self._fd, self.path):
            self.doubt = self.doubt or NO_RECORD

    def compact(self) -> None:
        boot = linux.boot_id()
        header = _Header(version=VERSION, boot=boot, doubt=self.doubt, writer=self._writer)
        lines = (_encode([record]) for record in self.records.values())
        text = b"".join([json_line([header]), *lines])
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
        self.unwritten.clear()

    def _append(self, records: Iterable[Record]) -> None:
        # The leading newline keeps a torn record from spoiling the next one.
        text = b"\n" + _encode(records)
        write_all(self._fd, text)
        self._room -= len(text)
        self.unwritten.clear()

    def _load(self) -> None:
        try:
            header, *lines = self.path.read_bytes().split(b"\n")
        except FileNotFoundError:
            self.doubt = NO_RECORD
            return
        for line in [header, *filter(None, lines)]:
            try:
                for raw in json.loads(line.decode()):
                    replay = self._read_header if isinstance(raw, dict) else self._replay
                    replay(raw)
            except (ValueError, LookupError, TypeError):
                self._flaw = "the shepherd's journal was damaged"
                print(f"{self.path}: skipped a damaged record", file=sys.stderr)
        if self._is_anothers:  # The directory is a copy, and those parts are not lost.
            self.records, self._flaw = {}, NO_RECORD
        self.doubt = self._flaw or self.doubt

    def _read_header(self, header: _Header) -> None:
        if (version := header["version"]) > VERSION:
            sys.exit(f"{REFUSAL}{self.path} was written by a newer Skerry (format {version})")
        self.doubt = header["doubt"]
        if header["boot"] != linux.boot_id():
            self._flaw = "the node was rebooted"
        elif writer := header.get("writer"):
            pid, began = writer
            if (found := linux.look_up(pid)) and not found.dead:
                self._is_anothers = (found.began, found.name) == (began, linux.SHEPHERD)

    def _replay(self, raw: object) -> None:
        match record := RECORDS.load(raw):
            case Begun(key):
                self.records[key] = record
            case Ended(key, dumped):
                reports = [one for one in map(REPLIES.load, dumped) if isinstance(one, Report)]
                if len(reports) < len(dumped):
                    raise ValueError("an unknown report")
                self.records[key] = Ended(key, reports)
            case Forgotten(key):
                self.records.pop(key, None)
            case Trusted():
                self.doubt = None
            case Spares(prefix):
                for number in range(_MOST_SPARES):
                    remove_if_empty(f"{prefix}{number}")
            case Unknown(what):
                raise ValueError(what)
            case _:
                assert_never(record)


def _encode(records: Iterable[Record]) -> bytes:
    dumped = RECORDS.dump(records)
    for fields in dumped:
        if fields[0] == "ended":
            fields[2] = REPLIES.dump(fields[2])
    return json_line(dumped)


def begun_by(pid: int, directory: Path) -> set[Key]:
    """Return the parts on record. Raises OSError or ValueError unless all is that shepherd's."""
    lines = filter(None, (directory / "journal").read_bytes().split(b"\n"))
    header, *records = (record for line in lines for record in json.loads(line))
    if not isinstance(header, dict) or header.get("writer", [0])[0] != pid:
        raise ValueError("the journal is another shepherd's")
    return {one.key for one in map(RECORDS.load, records) if isinstance(one, Begun | Ended)}


def lay_out(directory: Path) -> None:
    """Make a further shepherd's directory, with a journal that says that it started nothing."""
    with contextlib.suppress(FileExistsError):
        directory.mkdir(0o700)
        (directory / "journal").write_bytes(RECORDS.encode([Trusted()]))
    _trace_of(directory).touch(0o600)


def was_used(directory: Path) -> bool:
    """Return whether a shepherd has had the directory, even if that has since been deleted."""
    return directory.exists() or _trace_of(directory).exists()


def _trace_of(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}")
