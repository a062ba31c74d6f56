"""Chooses where a part's tasks are started from.

The shepherd starts them itself when nothing can make it wait. Otherwise it forks a *starter*, which
may block as long as it likes. When the starter exits, its tasks become the shepherd's children.
"""

import os
import resource

from . import limits, spawn
from .forking import fork
from .mounts import Mounts
from .protocol import Decoder, Message, Plan, TaskPlan, encode

_FEW_TASKS = 8  # about a millisecond each


def is_quick(plan: Plan, mounts: Mounts) -> bool:
    if "files" in plan or "output_limit" in plan or len(plan["tasks"]) > _FEW_TASKS:
        return False
    return mounts.is_local(plan["cwd"]) and all(
        _has_plain_streams(task) and _has_local_program(plan, task, mounts)
        for task in plan["tasks"]
    )


def _has_plain_streams(task: TaskPlan) -> bool:
    sinks = task["stdout"], task["stderr"]
    return task["stdin"] is None and all(sink["kept"] and not sink["label"] for sink in sinks)


def _has_local_program(plan: Plan, task: TaskPlan, mounts: Mounts) -> bool:
    for candidate in spawn.candidates(task["argv"][0], spawn.environment_of(plan, task)):
        path = candidate if candidate.startswith("/") else f"{plan['cwd']}/{candidate}"
        if not mounts.is_local(path):
            return False
        if spawn.is_program(path):
            break
    return True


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
