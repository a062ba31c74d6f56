"""What `--add-file` puts into a jobspec: files of this machine, or text that is given with it."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from skerry.api.submit import Document
from skerry.jobspec import limits
from skerry.jobspec.builder import as_file
from skerry.jobspec.environment import is_utf8
from skerry.jobspec.errors import SkerryError, quote

_MOST_BYTES = limits.DOCUMENT_BYTES * 11 // 16  # leaves room for base64, and the environment
_NAMED = re.compile(r"([^=\n]+?)(?::([0-7]{3,4}))?=(.+)", re.DOTALL)
_LAST_TIME = 2**33  # that a jobspec can hold


class AddedFiles:
    """Reads each file once, however many copies carry it. So a pipe serves them all."""

    def __init__(self) -> None:
        self._read: dict[str, list[tuple[str, Document]]] = {}
        self._room = _MOST_BYTES

    def entries(self, arguments: Iterable[str]) -> dict[str, Document]:
        """Return a jobspec's `files`. Each argument is Flux's `[NAME[:MODE]=]PATH`."""
        files: dict[str, Document] = {}
        for argument in arguments:
            if argument not in self._read:
                self._read[argument] = list(self._entries(argument))
            for name, entry in self._read[argument]:
                if files.setdefault(name, entry) != entry:
                    advice = "give one another name, with NAME=PATH"
                    raise SkerryError(f"--add-file: two files are named {quote(name)}; {advice}")
        return files

    def _entries(self, argument: str) -> Iterator[tuple[str, Document]]:
        if not argument:  # as from an unset variable. As a path, it would be this directory.
            raise SkerryError("--add-file: the path is empty")
        # A path may hold "=" too, as in lr=0.1.yaml.
        named = None if os.path.lexists(argument) else _NAMED.fullmatch(argument)
        if named:
            name, mode, source = os.path.normpath(named[1]), named[2], named[3]
        else:
            name, mode, source = Path(argument).name or ".", None, argument
        if named and "\n" in source:
            entries: Iterable[tuple[str, Document]] = [(name, as_file(source))]
        else:
            # A shell leaves the tilde in a.txt=~/b alone. Path's method raises on an unknown user.
            entries = self._below(name, Path(os.path.expanduser(source)), is_named=True)  # noqa: PTH111
        for count, (path, entry) in enumerate(entries):
            if count == limits.FILES:
                raise SkerryError(f"--add-file: {source} has more than {limits.FILES:,} files")
            if mode and stat.S_ISREG(entry["mode"]):
                entry["mode"] = stat.S_IFREG | int(mode, 8)
            yield path, entry

    def _below(self, name: str, path: Path, *, is_named: bool) -> Iterator[tuple[str, Document]]:
        """Yield a file, or a directory and all that is in it. Links are followed."""
        about = path.stat()
        if not is_utf8(name):
            raise SkerryError(f"--add-file: the name of {path} is not UTF-8")
        if stat.S_ISDIR(about.st_mode):
            if name != ".":
                yield name, {"mode": about.st_mode & 0o777 | stat.S_IFDIR | stat.S_IRWXU}
            for inner in sorted(path.iterdir()):
                yield from self._below(str(Path(name, inner.name)), inner, is_named=False)
        elif stat.S_ISREG(about.st_mode):
            mode, mtime = stat.S_IFREG | about.st_mode & 0o777, int(about.st_mtime)
            yield name, self._file(path) | {"mode": mode, "mtime": min(max(mtime, 0), _LAST_TIME)}
        elif is_named:  # such as /dev/stdin
            yield name, self._file(path)
        else:
            raise SkerryError(f"--add-file: {path} is neither a regular file nor a directory")

    def _file(self, path: Path) -> Document:
        with path.open("rb") as file:
            data = file.read(self._room + 1)
        self._room -= len(data)
        if self._room < 0:
            limit = f"the limit of {_MOST_BYTES >> 20} MB"
            raise SkerryError(f"--add-file: with {path}, the files are larger than {limit}")
        return as_file(data)
