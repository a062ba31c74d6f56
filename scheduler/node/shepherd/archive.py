"""The files that a part keeps: finding them, and copying them into its archive.

An archive is a line of JSON with the node's name and then, for each file, a line with its `Entry`
and its bytes. So whatever is left of one that was cut short can still be read. Tar would take fifty
times as long to list, and the daemon has to do that.
"""

import os
import re
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from .failure import LaunchError
from .forking import become, fork
from .linux import write_all
from .output import Dropped, Limit, open_kept
from .protocol import Plan, json_line

LOST = "some of its files could not be kept"
_CHUNK = 1 << 20
_NAMED, _NAME_LENGTH = 10, 200  # in one warning
_TRIES = 3  # for a file that shrinks, as one may that another node is still writing
_ONE_PATH = 256  # So many characters count as one more file, since the daemon holds all the names.
_ALL_BELOW = ("**", "")  # follows a directory that has matched; "" stands for any file, even hidden
_OUR_OWN = ("./.skerry-", "./.mps-")  # in a temporary directory
_WILDCARD = re.compile(r"[*?[]")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class Entry(NamedTuple):
    """A file in an archive."""

    path: str
    size: int
    mode: int  # its permissions
    mtime: int  # nanoseconds
    # Tells that several nodes have seen one file. Like nodes number their own files alike, so it
    # is a checksum of the first bytes as well as of the inode's number.
    fingerprint: int


class _UnkeptError(Exception):
    """Why a file is left out, and whether that is a loss."""


def fork_keeper(plan: Plan, mailbox: int, post: Callable[[Dropped], None]) -> int:
    """Write the part's archive in a fork, which reads as the job's user. Returns its pid."""

    def work() -> None:
        try:
            keeper = _Keeper(plan, open_kept(plan["keep"]["archive"]))
            become(plan.get("user"), plan.get("group"))
            os.chdir(plan["cwd"])
            for dropped in keeper.run():
                post(dropped)
        except (OSError, LaunchError) as error:
            post(Dropped(f"{LOST}: {getattr(error, 'strerror', None) or error}"))

    return fork(work, [mailbox])


class _Keeper:
    """Copies what the patterns match, each file whole or not at all."""

    def __init__(self, plan: Plan, archive: int) -> None:
        self._keep, self._archive = plan["keep"], archive
        self._limit, self._is_spooled = Limit(*plan["kept_limit"]), "spool" in plan
        self._hidden = _OUR_OWN if plan["cwd"] == plan["tmpdir"] else ()
        self._room = self._keep["most"]  # in files
        self._seen: set[str] = set()
        self._troubles: dict[Dropped, dict[str, None]] = defaultdict(dict)  # the paths, by cause
        os.ftruncate(archive, 0)  # A restored backup may number an attempt again.
        write_all(archive, json_line(self._keep["node"]))

    def run(self) -> Iterator[Dropped]:
        """Fill the archive, and yield the warnings."""
        keep = self._keep
        where = f"on {keep['node']}, " if keep["has_peers"] else ""
        for pattern in keep["patterns"]:
            is_idle = True
            for path in self._matches(pattern):
                is_idle = False
                if path not in self._seen:
                    self._room -= 1 + len(path) // _ONE_PATH
                    if self._room < 0:
                        break
                    self._seen.add(path)
                    self._add(path)
            if is_idle and keep["is_first"] and self._room >= 0:
                self._trouble(pattern, "no file matches what it was to keep", False)
        if self._room < 0:
            advice = "pack them into one, as with tar"
            yield Dropped(f"{where}{LOST}: the limit is {keep['most']:,} files; {advice}")
        for (cause, is_loss), paths in self._troubles.items():
            named = ", ".join(
                repr(_as_text(path)[-_NAME_LENGTH:]) for path in islice(paths, _NAMED)
            )
            more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
            yield Dropped(f"{where}{cause}: {named}{more}", is_loss)
        if not os.fstat(self._archive).st_nlink:
            yield Dropped(f"{where}{LOST}: they were deleted from the state directory")
        if not self._is_spooled:  # It is about to be the only copy.
            os.fsync(self._archive)
        os.close(self._archive)  # A file server may refuse what was written only now.

    def _matches(self, pattern: str) -> Iterator[str]:
        """Yield the paths that a shell would match, and all that lies in a directory among them.

        Unlike `glob`, this says what it cannot read, and `**` enters no link, which may be a loop.
        """
        names = [name for name in pattern.split("/") if name not in ("", ".")]
        if ".." in names:  # A tag has brought it in.
            return
        stack: list[tuple[str, Sequence[str]]] = [("", names or _ALL_BELOW)]
        while stack and self._room >= 0:
            directory, wanted = stack.pop()
            try:
                yield from self._search(directory, wanted, stack)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                self._room -= 1 + len(directory) // _ONE_PATH
                # A wildcard may lead to what was never the job's, such as lost+found.
                is_loss = wanted[-1] == "" or not isinstance(error, PermissionError)
                self._trouble(directory or ".", f"not kept ({error.strerror})", is_loss)

    def _search(
        self, directory: str, wanted: Sequence[str], stack: list[tuple[str, Sequence[str]]]
    ) -> Iterator[str]:
        """Yield the files that match in one directory, and stack the directories to search."""
        first, *rest = wanted
        if first == "**":
            stack.append((directory, rest or ["*"]))
        if first in _ALL_BELOW:
            for entry in self._entries(directory):
                path, is_directory = directory + entry.name, entry.is_dir(follow_symlinks=False)
                if not (first or is_directory):
                    yield path
                elif is_directory and rest and (rest == [""] or entry.name[0] != "."):
                    stack.append((f"{path}/", wanted))
            return
        for path in self._named(directory, first):
            if os.path.isdir(path):
                stack.append((f"{path}/", rest or _ALL_BELOW))
            elif not rest:
                yield path

    def _named(self, directory: str, pattern: str) -> Iterator[str]:
        """Yield the paths in the directory whose names match, or are that very text."""
        if not _WILDCARD.search(pattern):  # The directory may be huge, or not open to listing.
            os.lstat(directory + pattern)
            yield directory + pattern
            return
        for entry in self._entries(directory):
            is_shown = entry.name[0] != "." or pattern[0] == "."
            if entry.name == pattern or (is_shown and fnmatchcase(entry.name, pattern)):
                yield directory + entry.name

    def _entries(self, directory: str) -> Iterator[os.DirEntry[str]]:
        with os.scandir(directory or ".") as entries:
            yield from (each for each in entries if not each.path.startswith(self._hidden))

    def _add(self, path: str) -> None:
        start = os.fstat(self._archive).st_size
        try:
            for _ in range(_TRIES):
                if self._copy(path, self._limit.size - start):
                    if _NOT_UTF8.search(path):
                        self._trouble(path, "renamed, for not being UTF-8", False)
                    return
                os.ftruncate(self._archive, start)
            why, is_loss = "it shrank while it was read", True
        except _UnkeptError as error:
            why, is_loss = error.args
        except FileNotFoundError:
            why, is_loss = "it is gone, or is a link to nothing", False
        except OSError as error:
            why, is_loss = str(error.strerror), True
        os.ftruncate(self._archive, start)
        self._trouble(path, f"not kept ({why})", is_loss)

    def _trouble(self, path: str, cause: str, is_loss: bool) -> None:
        self._troubles[Dropped(cause, is_loss)][path] = None

    def _copy(self, path: str, room: int) -> bool:
        """Append a file, and return whether it had all the bytes that its entry says."""
        _regular(os.stat(path))  # Merely opening a device or a FIFO may have an effect.
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            about = _regular(os.fstat(file))
            left, mode = about.st_size, about.st_mode & 0o777
            chunk = os.read(file, min(left, _CHUNK))
            fingerprint = zlib.crc32(chunk, zlib.crc32(b"%d" % about.st_ino))
            line = json_line(Entry(_as_text(path), left, mode, about.st_mtime_ns, fingerprint))
            if len(line) + left > room:
                limit, is_own = self._limit
                option = "output.limit" if is_own else "--max-output"
                raise _UnkeptError(f"past the limit of {limit} bytes, {option}", not is_own)
            write_all(self._archive, line)
            while chunk:
                write_all(self._archive, chunk)
                left -= len(chunk)
                chunk = os.read(file, min(left, _CHUNK))
            return not left
        finally:
            os.close(file)


def _regular(about: os.stat_result) -> os.stat_result:
    if not stat.S_ISREG(about.st_mode):
        raise _UnkeptError("neither a regular file nor a link to one", False)
    return about


def _as_text(path: str) -> str:
    """Write each byte that is not UTF-8 as in a URL, since no reply could hold it."""
    return _NOT_UTF8.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", path)
