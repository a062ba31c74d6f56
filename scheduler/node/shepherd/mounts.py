"""Whether a path can be touched without waiting on a server, found out without touching one."""

import os
import re
from pathlib import Path

from .processes import now

_LOCAL_TYPES = frozenset(
    b"ext2 ext3 ext4 xfs btrfs zfs bcachefs tmpfs ramfs devtmpfs overlay squashfs erofs".split()
)
_FRESH_SECONDS = 2.0
_MAX_LINKS = 40  # the kernel's own limit


class Mounts:
    def __init__(self, table: Path = Path("/proc/self/mounts")) -> None:
        self._table = table
        self._remote: set[str] = set()
        self._answers: dict[str | tuple[str, ...], bool] = {}
        self._stale_at = 0.0

    def is_local(self, path: str) -> bool:
        if now() > self._stale_at:
            self._refresh()
        if path not in self._answers:
            self._answers[path] = self._walk(path)
        return self._answers[path]

    def are_local(self, paths: tuple[str, ...]) -> bool:
        if now() > self._stale_at or paths not in self._answers:
            answer = all(map(self.is_local, paths))
            self._answers[paths] = answer
        return self._answers[paths]

    def _refresh(self) -> None:
        rows = (line.split(b" ") for line in self._table.read_bytes().splitlines())
        self._remote = {unescape(row[1]) for row in rows if row[2] not in _LOCAL_TYPES}
        self._answers = {}
        self._stale_at = now() + _FRESH_SECONDS

    def _walk(self, path: str) -> bool:
        """Follows the path a name at a time, stopping short of any mount that is not local."""
        here, names, links = "", path.split("/")[::-1], 0
        while names and links < _MAX_LINKS:
            name = names.pop()
            if name == "..":
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                step = f"{here}/{name}"
                if step in self._remote:
                    return False
                try:
                    target = os.readlink(step)  # noqa: PTH115
                except OSError:
                    here = step
                else:
                    here = "" if target.startswith("/") else here
                    names += target.split("/")[::-1]
                    links += 1
        return not names


def unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
