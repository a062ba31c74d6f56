"""One task's end of the PMI-1 wire protocol (Flux's RFC 13): lines of `key=value` words.

Bytes are read as Latin-1, so that whatever a task puts comes back unchanged.
"""

import os
import re
from collections.abc import Iterator

KEY_MAX, VALUE_MAX = 64, 1024
_LINE_MAX = 4096  # also the most that is read at once, so that a flood delays nobody
_TO_END_OF_LINE = re.compile(r"(?:^|\s)(value|message|error_msg)=", re.ASCII)
_WORD = re.compile(r"(?<!\S)([^\s=]+)=(\S*)", re.ASCII)
_SPAWN_COUNTS = "spawnssofar", "totspawns"

Request = dict[str, str]


class ProtocolError(Exception):
    """What a task did wrong, as a clause that follows its name."""


class Wire:
    def __init__(self, rank: int, fd: int) -> None:
        self.rank = rank
        self.fd = fd
        self.is_at_end = False
        self._unread = ""
        self._spawn: Request | None = None  # while one is being read

    def read(self) -> bool:
        """Returns whether there may be more."""
        try:
            chunk = os.read(self.fd, _LINE_MAX)
        except BlockingIOError:
            return False
        except OSError:  # it left a reply unread
            chunk = b""
        self.is_at_end = not chunk
        self._unread += chunk.decode("latin-1")
        return bool(chunk)

    def requests(self) -> Iterator[Request]:
        *lines, self._unread = self._unread.split("\n")
        if max(map(len, [*lines, self._unread])) > _LINE_MAX:
            raise ProtocolError(f"sent a line of over {_LINE_MAX} bytes to PMI_FD")
        for line in lines:
            request = _parse(line)
            if self._spawn is not None:
                # A spawn has a block of lines for each program, and one reply after the last.
                self._spawn |= {key: request[key] for key in _SPAWN_COUNTS if key in request}
                if line.strip() == "endcmd":
                    counts, self._spawn = self._spawn, None
                    if len(set(counts.values())) <= 1:
                        yield {"cmd": "spawn"}
            elif request.get("mcmd") == "spawn":
                self._spawn = {}
            elif "cmd" in request:
                yield request
            else:
                raise ProtocolError(f"sent {line[:40]!a} to PMI_FD, which is no PMI-1 request")

    def reply(self, words: str) -> None:
        line = f"cmd={words}\n".encode("latin-1")
        try:
            is_whole = os.write(self.fd, line) == len(line)
        except BlockingIOError:
            is_whole = False
        except OSError:  # it has gone, which its exit will tell
            return
        if not is_whole:
            raise ProtocolError("sent requests to PMI_FD without reading the replies")


def _parse(line: str) -> Request:
    head, *rest = _TO_END_OF_LINE.split(line, maxsplit=1)
    request = dict(_WORD.findall(head))
    if rest:
        request[rest[0]] = rest[1]
    return request
