"""Reads the files that a jobspec carries (RFC 37) and those that it keeps, and checks paths."""

import binascii
import glob
import stat
from typing import Any

import orjson

from skerry.jobspec import limits
from skerry.jobspec.errors import JobspecError, pointer_to, quote
from skerry.jobspec.model import File, ShellOptions, Stream
from skerry.jobspec.notes import Notes

_SYSTEM = "/attributes/system"
_FILES = f"{_SYSTEM}/files"
_SET_ID = stat.S_ISUID | stat.S_ISGID


def read_files(entries: dict[str, Any], notes: Notes) -> tuple[File, ...]:
    """Return the files sorted by path, so that a directory comes before what it holds."""
    paths = sorted(entries, key=lambda path: path.split("/"))
    files = tuple(_read_file(path, entries[path], notes) for path in paths)
    for file, following in zip(files, paths[1:], strict=False):
        if following.startswith(file.path + "/") and not stat.S_ISDIR(file.mode):
            why = f"the path passes through {quote(file.path)}, which is not a directory"
            raise JobspecError.at(pointer_to(_FILES, following), why)
    return files


def _read_file(path: str, entry: dict[str, Any], notes: Notes) -> File:
    pointer = pointer_to(_FILES, path)
    check_path(path, pointer)
    if not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise JobspecError.at(pointer, "expected a relative path with no empty, . or .. parts")
    mode = int(entry["mode"])
    if mode & _SET_ID:
        notes.cannot_honour(f"{pointer}/mode", "the setuid and setgid bits are not supported")
    if stat.S_ISREG(mode):
        data = _contents(entry, pointer, notes)
    elif stat.S_ISLNK(mode):
        if not isinstance(target := entry.get("data"), str) or "\0" in target:
            raise JobspecError.at(f"{pointer}/data", "expected the link's target, as a path")
        check_path(target, f"{pointer}/data")
        data = target.encode()
    elif not stat.S_ISDIR(mode):
        raise JobspecError.at(
            f"{pointer}/mode",
            "expected the whole st_mode of a file, directory or link, "
            "such as 33188 (0o100644) or 33261 (0o100755)",
        )
    elif "data" in entry:
        raise JobspecError.at(f"{pointer}/data", "a directory has no data")
    else:
        data = b""
    return File(path, mode & ~_SET_ID, data, int(entry["mtime"]) if "mtime" in entry else None)


def _contents(entry: dict[str, Any], pointer: str, notes: Notes) -> bytes:
    encoding = entry.get("encoding")
    if encoding == "blobvec":
        why = "blobvec refers to a Flux content store; use utf-8 or base64"
        notes.cannot_honour(f"{pointer}/encoding", why)
        return b""
    if encoding is None and "data" in entry:
        if isinstance(entry["data"], str):
            why = "it would be written as JSON, in quotes; set encoding to utf-8"
            notes.cannot_honour(f"{pointer}/data", why)
        return orjson.dumps(entry["data"])
    text = entry.get("data", "")
    if not isinstance(text, str):
        raise JobspecError.at(f"{pointer}/data", f"expected a string for the encoding {encoding}")
    data = _from_base64(text, f"{pointer}/data") if encoding == "base64" else text.encode()
    if entry.get("size", len(data)) != len(data):
        notes.cannot_honour(f"{pointer}/size", f"the data has {len(data)} bytes")
    return data


def _from_base64(text: str, pointer: str) -> bytes:
    try:
        # The base64 program wraps its lines.
        return binascii.a2b_base64("".join(text.split()), strict_mode=True)
    except ValueError:
        raise JobspecError.at(pointer, "not valid base64") from None


def read_keep(patterns: object, notes: Notes) -> tuple[str, ...]:
    """Return the patterns. A fault is no error, since an older release stored anything here."""
    if not isinstance(patterns, list) or len(patterns) > limits.KEEP_PATTERNS:
        why = f'expected a list of at most {limits.KEEP_PATTERNS} patterns, such as ["out/*"]'
        notes.cannot_honour(f"{_SYSTEM}/keep", why)
        return ()
    for index, pattern in enumerate(patterns):
        if not isinstance(pattern, str) or not 0 < len(pattern.encode()) <= limits.PATH_BYTES:
            why = f"expected a pattern of 1 to {limits.PATH_BYTES} bytes"
        elif pattern.startswith(("/", "~/", "{{tmpdir}}")) or ".." in pattern.split("/"):
            why = f"expected a pattern within the job's directory, found {quote(pattern)}"
        else:
            continue
        notes.cannot_honour(f"{_SYSTEM}/keep/{index}", why)
    return tuple(map(str, patterns))


def read_scratch(system: dict[str, Any], notes: Notes) -> bool:
    if not isinstance(scratch := system["scratch"], bool):
        notes.cannot_honour(f"{_SYSTEM}/scratch", "expected true or false")
    elif scratch and "cwd" in system:
        why = "a scratch job starts in its temporary directory, so it takes no other"
        notes.cannot_honour(f"{_SYSTEM}/cwd", why)
    return scratch is True


def in_scratch(shell: ShellOptions) -> tuple[ShellOptions, tuple[str, ...]]:
    """Put relative output files into the temporary directory. Return patterns that keep them."""
    patterns = []

    def placed(stream: Stream) -> Stream:
        if stream.path is None or stream.path.startswith("/"):
            return stream
        patterns.append(glob.escape(path := stream.path.removeprefix("{{tmpdir}}/")))
        return stream._replace(path=f"{{{{tmpdir}}}}/{path}")

    return shell._replace(stdout=placed(shell.stdout), stderr=placed(shell.stderr)), (*patterns,)


def check_path(path: str, pointer: str) -> None:
    if not path:
        raise JobspecError.at(pointer, "the path is empty")
    encoded = path.encode()
    if len(encoded) <= limits.PATH_COMPONENT_BYTES:
        return
    longest_name = max(map(len, encoded.split(b"/")))
    if len(encoded) > limits.PATH_BYTES or longest_name > limits.PATH_COMPONENT_BYTES:
        raise JobspecError.at(
            pointer,
            f"a path may have {limits.PATH_BYTES} bytes, and each name in it "
            f"{limits.PATH_COMPONENT_BYTES}",
        )
