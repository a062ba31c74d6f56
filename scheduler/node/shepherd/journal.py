"""What the next shepherd must know: which parts were begun, and how they ended.

The first line holds a `_Header`, and the others records, encoded as messages are. A write survives
the shepherd's death, but most are not synced, so after a reboot the journal is not trusted to be
complete. Successors are the exception: the daemon does not know which of them have begun, so the
record of each is on disk before it does.

The file has a second name, the *trace*, which lies beside the shepherd's directory. So whoever
cleans that away does not take with it the knowledge of which successors have begun.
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
# Empty lines, written ahead. A sync of what is written over them need not wait for the file
# system's own journal.
_PADDING = b"\n" * (128 << 10)


class _Header(TypedDict):
    version: int
    boot: str
    doubt: str | None
    writer: NotRequired[tuple[int, float] | None]  # its pid, and when it began
    has_all_successors: NotRequired[bool]  # in spite of its doubt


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
        self._has_all_successors = False  # in spite of that
        self.is_attended = False  # by a daemon
        self._writer = (me := linux.look_up(os.getpid())) and (me.pid, me.began)
        self._fd = -1
        self._room = 0
        self._padding = 0  # bytes of it that are left
        self._is_path_synced = False
        self._is_rebooted = False  # since the file was written
        self._flaw: str | None = None  # found while loading, so no record can dispel it
        self._is_anothers = False  # whether the file was that of a shepherd that still lives
        self._load()
        with contextlib.suppress(OSError):  # On a full disk, lost parts must still be ended.
            self.compact()

    @property
    def lacks_successors(self) -> bool:
        """Whether a successor with no record may have begun all the same."""
        return bool(self.doubt) and not self._has_all_successors

    def begin(self, *records: Begun) -> None:
        """Write the records at once. After an OSError the parts must not start."""
        if self._fd < 0:
            self.compact()
        self._append([*self.unwritten.values(), *records])
        for record in records:
            self.records[record.key] = record

    def begin_durably(self, *records: Begun) -> None:
        """Do as `begin` does, and return once a reboot would leave the records."""
        self.begin(*records)
        if not self._is_path_synced:
            self._sync_path()
        if self._padding <= 0:
            self._padding = os.pwrite(self._fd, _PADDING, os.lseek(self._fd, 0, os.SEEK_CUR))
        os.fdatasync(self._fd)

    def end(self, key: Key, reports: list[Report]) -> None:
        self.records[key] = self.unwritten[key] = Ended(key, reports)

    def forget(self, key: Key) -> None:
        if self.records.pop(key, None):
            self.unwritten[key] = Forgotten(key)

    def dispel_doubt(self) -> None:
        if self.doubt:
            self.doubt, self._has_all_successors = None, False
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

        Whoever deleted its trace may have taken theirs too. If not, `was_used` finds them.
        """
        if not self.is_attended and self._fd >= 0 and not is_at(self._fd, self.path):
            has_trace = is_at(self._fd, _trace_of(self.path.parent))
            self._has_all_successors = has_trace and not self.lacks_successors
            self.doubt = self.doubt or NO_RECORD

    def compact(self) -> None:
        boot = linux.boot_id()
        header = _Header(version=VERSION, boot=boot, doubt=self.doubt, writer=self._writer)
        header["has_all_successors"] = self._has_all_successors
        lines = (_encode([record]) for record in self.records.values())
        text = b"".join([json_line([header]), *lines])
        fresh = self.path.with_suffix(".new")
        fd = os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            write_all(fd, text)
            os.fsync(fd)
            _leave_trace(fresh)
            fresh.replace(self.path)
        except OSError:
            os.ftruncate(fd, 0)  # It may be the trace by now, and will get no more records.
            os.close(fd)
            raise
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._room, self._padding = fd, COMPACT_AFTER + len(text), 0
        self._is_path_synced = False
        self.unwritten.clear()
        with contextlib.suppress(OSError):  # No successor begins until it has been done.
            self._sync_path()

    def _sync_path(self) -> None:
        for directory in self.path.parents[:2]:
            fd = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)
        self._is_path_synced = True

    def _append(self, records: Iterable[Record]) -> None:
        # The leading newline keeps a torn record from spoiling the next one.
        text = b"\n" + _encode(records)
        write_all(self._fd, text)
        self._room -= len(text)
        self._padding -= len(text)
        self.unwritten.clear()

    def _load(self) -> None:
        try:
            text = self.path.read_bytes()
        except FileNotFoundError:
            text, self._flaw = b"", NO_RECORD
            with contextlib.suppress(FileNotFoundError):
                text = _trace_of(self.path.parent).read_bytes()
            if not text:
                self.doubt = NO_RECORD
                return
        header, *lines = text.split(b"\n")
        is_whole = True
        for line in [header, *filter(None, lines)]:
            try:
                for raw in json.loads(line.decode()):
                    replay = self._read_header if isinstance(raw, dict) else self._replay
                    replay(raw)
            except (ValueError, LookupError, TypeError):
                self._flaw = "the shepherd's journal was damaged"
                # A power cut may tear whatever was not synced, and no successor's record is that.
                is_whole &= self._is_rebooted
                print(f"{self.path}: skipped a damaged record", file=sys.stderr)
        if self._is_anothers:  # The directory is a copy, and those parts are not lost.
            self.records, self._flaw, is_whole = {}, NO_RECORD, False
        self._has_all_successors = is_whole and (self._has_all_successors or not self.doubt)
        self.doubt = self._flaw or self.doubt
        self._has_all_successors &= bool(self.doubt)

    def _read_header(self, header: _Header) -> None:
        if (version := header["version"]) > VERSION:
            sys.exit(f"{REFUSAL}{self.path} was written by a newer Skerry (format {version})")
        self.doubt = header["doubt"]
        self._has_all_successors = header.get("has_all_successors", False)
        if header["boot"] != linux.boot_id():
            self._flaw, self._is_rebooted = "the node was rebooted", True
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
    if not directory.exists():
        # It appears whole or not at all, since one without its journal puts every job in doubt.
        (draft := directory.with_name(f".{directory.name}.new")).mkdir(0o700, exist_ok=True)
        (draft / "journal").write_bytes(RECORDS.encode([Trusted()]))
        _leave_trace(draft.rename(directory) / "journal")
    _trace_of(directory).touch(0o600)


def was_used(directory: Path) -> bool:
    """Return whether a shepherd has had the directory, even if that has since been deleted."""
    return directory.exists() or _trace_of(directory).exists()


def _leave_trace(journal: Path) -> None:
    """Make the trace a name of that file, or else empty: an old journal would lack records."""
    link = journal.with_suffix(".link")
    link.unlink(missing_ok=True)
    try:
        link.hardlink_to(journal)
    except OSError:  # The file system has no hard links.
        link.touch(0o600)
    link.replace(_trace_of(journal.parent))


def _trace_of(directory: Path) -> Path:
    return directory.with_name(f".{directory.name}")
