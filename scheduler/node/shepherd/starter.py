"""Chooses where a part's tasks are started from.

The shepherd starts them itself when nothing can make it wait. Otherwise it forks a *starter*, which
may block as long as it likes. When the starter exits, its tasks become the shepherd's children.
"""

import os
import resource
from functools import lru_cache
from itertools import takewhile

from . import limits, spawn
from .forking import fork
from .mounts import Mounts
from .protocol import Decoder, Message, Plan, TaskPlan, encode

_FEW_TASKS = 8  # about a millisecond each


def is_quick(plan: Plan, mounts: Mounts) -> bool:
    if "files" in plan or "output_limit" in plan or len(plan["tasks"]) > _FEW_TASKS:
        return False
    cwd = plan["cwd"]
    return mounts.is_local(cwd) and all(
        _has_plain_streams(task, cwd, mounts) and _has_local_program(task, plan, mounts)
        for task in plan["tasks"]
    )


def _has_plain_streams(task: TaskPlan, cwd: str, mounts: Mounts) -> bool:
    if task["stdin"] is not None:
        return False
    return all(
        not sink["label"] and (sink["kept"] or _is_new_local_file(sink["path"], cwd, mounts))
        for sink in (task["stdout"], task["stderr"])
    )


def _is_new_local_file(path: str, cwd: str, mounts: Mounts) -> bool:
    # One that exists may be a FIFO, or so large that truncating it takes seconds.
    path = _absolute(path, cwd)
    return mounts.is_local(path) and not os.access(path, os.F_OK)


def _has_local_program(task: TaskPlan, plan: Plan, mounts: Mounts) -> bool:
    search_path = plan["environments"][task["environment"]].get("PATH")
    paths = _absolute_candidates(task["argv"][0], search_path, plan["cwd"])
    if mounts.are_local(paths):
        return True
    return any(map(spawn.is_program, takewhile(mounts.is_local, paths)))


@lru_cache(maxsize=256)
def _absolute_candidates(program: str, search_path: str | None, cwd: str) -> tuple[str, ...]:
    return tuple(_absolute(path, cwd) for path in spawn.candidates(program, search_path))


def _absolute(path: str, cwd: str) -> str:
    return path if path.startswith("/") else f"{cwd}/{path}"


class Mailbox:
    """Events from a starter and its relay. It is a file in memory, so it never fills up."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("events")
        self._offset = 0

    def post(self, event: Message) -> None:
        os.write(self.fd, encode([event]))

    def collect(self) -> list[Message]:
        text = os.pread(self.fd, os.fstat(self.fd).st_size, self._offset)
        self._offset += text.rfind(b"\n") + 1
        return Decoder().feed(text)


def fork_starter(plan: Plan, harsh: limits.Limits, mailbox: Mailbox) -> int:
    def work() -> None:
        # Whatever the shepherd cannot undo, such as a change of user or cgroup, belongs here.
        os.setsid()
        task_limits = _make_room_for_streams(len(plan["tasks"])) | harsh
        spawn.start_tasks(plan, task_limits, mailbox.post, [mailbox.fd])

    return fork(work, [mailbox.fd])


def _make_room_for_streams(tasks: int) -> limits.Limits:
    """Raises the limit on open files if need be. Returns what the tasks must get back."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limits.apply({resource.RLIMIT_NOFILE: hard}) if 8 * (tasks + 2) > soft else {}
