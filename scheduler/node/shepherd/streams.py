"""Opening the standard streams of a part's tasks."""

import contextlib
import os
from pathlib import Path
from typing import Literal

from .failure import LaunchError
from .protocol import Plan, TaskPlan
from .relay import Channel

OUTPUTS: tuple[Literal["stdout", "stderr"], ...] = ("stdout", "stderr")
# Always appending lets tasks share a file without overwriting each other.
_WRITE = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY


class Streams:
    """Holds the descriptors until the tasks have their own."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._files: dict[str, int] = {}
        self._opened: list[int] = []
        self.channels: dict[int, Channel] = {}  # what a relay must carry, by pipe

    def open(self) -> list[tuple[int, int, int]]:
        """Each task's stdin, stdout and stderr. Blocks on a FIFO until its other end is opened."""
        inputs = [self._input(task["stdin"]) for task in self._plan["tasks"]]
        for path in self._plan.get("truncate", ()):
            # What is missing or is no regular file needs none; other faults show on opening.
            with contextlib.suppress(OSError):
                os.truncate(path, 0)
        return [
            (stdin, self._output(task, "stdout"), self._output(task, "stderr"))
            for stdin, task in zip(inputs, self._plan["tasks"], strict=True)
        ]

    def close(self) -> None:
        for fd in self._opened:
            os.close(fd)

    def _input(self, path: str | None) -> int:
        if path is None:
            return 0  # the shepherd's own is /dev/null
        try:
            self._opened.append(os.open(path, os.O_RDONLY | os.O_NOCTTY))
        except OSError as error:
            raise LaunchError(f"cannot open {path!r} for stdin: {error.strerror}") from error
        return self._opened[-1]

    def _output(self, task: TaskPlan, name: Literal["stdout", "stderr"]) -> int:
        sink = task[name]
        path = sink["path"]
        if path not in self._files:
            try:
                self._files[path] = _open_kept(path) if sink["kept"] else _open_named(path)
            except OSError as error:
                raise LaunchError(f"cannot open {path!r} for {name}: {error.strerror}") from error
            self._opened.append(self._files[path])
        limit = self._plan.get("output_limit") if sink["kept"] else None
        if limit is None and not sink["label"]:
            return self._files[path]
        reading, writing = os.pipe()
        self._opened += reading, writing
        label = b"%d: " % task["rank"] if sink["label"] else b""
        self.channels[reading] = Channel(name, self._files[path], label, limit)
        return writing


def _open_named(path: str) -> int:
    return os.open(path, _WRITE, 0o666)


def _open_kept(path: str) -> int:
    try:
        return os.open(path, _WRITE, 0o600)
    except FileNotFoundError:
        shard = Path(path).parent
        for directory in (shard.parent, shard):
            directory.mkdir(0o700, exist_ok=True)
        return os.open(path, _WRITE, 0o600)
