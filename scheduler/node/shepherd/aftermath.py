"""What is left to do once a part's tasks are gone: its cleanup command, and its directory."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import NotRequired, TypedDict

from . import tmpdir, users
from .failure import LaunchError
from .forking import fork
from .libc import IGNORED_SIGNALS
from .processes import describe, now
from .protocol import Plan

_SWEEP_TRIES = 60
COMMAND_SECONDS = 30.0  # then it is killed
# An empty file in the part's directory, made before any of its processes. It tells the command that
# nobody has emptied the directory.
WITNESS = ".skerry-witness"
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class Command(TypedDict):
    """It goes into the journal, for the sake of a part that is lost with its shepherd."""

    argv: list[str]
    environment: dict[str, str]
    user: NotRequired[int]


def command_in(plan: Plan) -> Command | None:
    if "cleanup" not in plan or not plan["tasks"]:
        return None
    first = plan["tasks"][0]
    environment = plan["environments"][first["environment"]] | first["variables"]
    command: Command = {"argv": plan["cleanup"], "environment": environment}
    if "user" in plan:
        command["user"] = plan["user"]
    return command


class Aftermath:
    def __init__(self) -> None:
        self.command: Command | None = None  # until it has succeeded
        self.failures = 0
        self.due = 0.0  # when it may be tried again
        self.pid = 0  # of the step that is under way
        self._overdue = False
        self._emptied = False

    def start_command(self, warn: Callable[[str], None]) -> bool:
        """Returns whether a process was started, as `start_removal` does."""
        if not self.command or self.pid or now() < self.due:
            return False
        try:
            self.pid, self._overdue = run(self.command), False
        except OSError as error:
            self._put_off(f"did not run ({error.strerror})", warn)
        return bool(self.pid)

    def on_exit(self, status: int, warn: Callable[[str], None]) -> None:
        self.pid = 0
        if status and self.command:
            how = f"did not end within {COMMAND_SECONDS:g} s" if self._overdue else describe(status)
            self._put_off(how, warn)
        else:
            self.command = None

    def _put_off(self, how: str, warn: Callable[[str], None]) -> None:
        """Freed now, its cores would go to another job while its containers use them."""
        self.due = now() + min(_FIRST_PAUSE * 2 ** min(self.failures, 8), _LONGEST_PAUSE)
        self.failures += 1
        if self.failures == 1:
            warn(
                f"the command that removes its containers {how}; it keeps its resources until "
                "that succeeds, or an admin gives up with `skerry undrain`"
            )

    def abandon(self, pid: int) -> None:
        if self.pid == pid:
            self._overdue = True
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)

    def start_removal(
        self, directory: str, spares: tmpdir.Directories | None, warn: Callable[[str], None]
    ) -> bool:
        gone = spares.take_back(directory) if spares else tmpdir.remove_if_empty(directory)
        if gone:
            return False
        if self._emptied:
            warn(f"{directory} could not be removed")
            return False
        self._emptied = True
        try:
            self.pid = fork(partial(_remove, directory))
        except OSError as error:
            warn(f"{directory} was not removed: {error.strerror}")
        return bool(self.pid)


def run(command: Command) -> int:
    """Returns its pid."""
    return fork(partial(_run, command))


def _run(command: Command) -> None:
    os.setsid()
    os.dup2(1, 2)  # both to /dev/null
    for signum in IGNORED_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    try:
        users.become(command.get("user"))
        os.execvpe(command["argv"][0], command["argv"], command["environment"])
    except (OSError, LaunchError):
        os._exit(127)


def remove_all(directories: list[str]) -> None:
    """For a fork, as it may take long. What it gives up on is left to the next shepherd."""
    for _ in range(_SWEEP_TRIES):
        with contextlib.suppress(OSError):  # The node is short of processes or memory.
            for directory in directories:
                if not tmpdir.remove_if_empty(directory):
                    os.waitpid(fork(partial(_remove, directory)), 0)
                    tmpdir.remove_if_empty(directory)
            return
        time.sleep(1)


def _remove(directory: str) -> None:
    # As its owner, who could otherwise steer root through links that are swapped meanwhile.
    with contextlib.suppress(OSError, LaunchError):
        users.become(os.lstat(directory).st_uid)
        tmpdir.remove(directory)
