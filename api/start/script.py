"""The user's command. It has a process group of its own, so that it gets each signal once."""

import asyncio
import errno
import os
import resource
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from skerry.api.text import say
from skerry.scheduler.node.shepherd import linux, proctrack


class Script:
    def __init__(
        self,
        command: Sequence[str],
        environ: Mapping[str, str],
        open_files: tuple[int, int] | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int] = self._loop.create_future()  # with a shell's exit code
        self.group: int | None = None
        try:
            self._process = _spawn(command, environ, open_files)
        except OSError as error:
            why, is_missing = error.strerror, isinstance(error, FileNotFoundError)
            if is_missing and shutil.which(command[0]):
                why = "its interpreter was not found (check its #! line and line ends)"
            say(f"cannot run {command[0]}: {why}")
            self.ended.set_result(127 if is_missing else 126)
            return
        self.group = self._process.pid
        threading.Thread(target=self._watch, daemon=True).start()

    def send(self, number: int) -> None:
        if self.group:
            try:
                os.killpg(self.group, number)
            except ProcessLookupError:
                self.group = None  # Its number may be given to another.
            except PermissionError:
                pass

    def warn(self, number: int) -> None:
        """Spares the processes that would die of it."""
        if self.group:
            proctrack.to_listeners(self._members(), [self.group], number)

    def names(self) -> list[str]:
        """Of the processes that are left of it."""
        return sorted({one.name for one in self._members()}) if self.group else []

    def _members(self) -> list[linux.Process]:
        everyone = filter(None, map(linux.look_up, linux.all_pids()))
        return [one for one in everyone if one.group == self.group and not one.dead]

    def _watch(self) -> None:
        pid = self._process.pid
        while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
            self._follow_stop(pid, os.WSTOPSIG(status))
        _pass_terminal(pid, os.getpgrp())
        code = self._process.returncode = os.waitstatus_to_exitcode(status)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(
                self.ended.set_result, code if code >= 0 else 128 - code
            )

    def _follow_stop(self, group: int, number: int) -> None:
        """Gives it the terminal only when it asks, since others in a pipeline may need that."""
        if number == signal.SIGSTOP:
            return  # whoever sent that will also continue it
        if number == signal.SIGTSTP or not _pass_terminal(os.getpgrp(), group):
            _pass_terminal(group, os.getpgrp())
            if _is_under_job_control():
                os.killpg(0, signal.SIGSTOP)  # until the shell's fg or bg
            elif number != signal.SIGTSTP:
                return
        self.send(signal.SIGCONT)


def _spawn(
    command: Sequence[str], environ: Mapping[str, str], open_files: tuple[int, int] | None
) -> subprocess.Popen[bytes]:
    restore = open_files and partial(resource.setrlimit, resource.RLIMIT_NOFILE, open_files)
    try:
        # Open files are passed on, as for `bash <(...)`; none of our own is inheritable.
        return subprocess.Popen(
            command, env=environ, process_group=0, close_fds=False, preexec_fn=restore
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # As a shell does with a script that has no #! line.
    script = shutil.which(command[0]) or command[0]
    return _spawn(["/bin/sh", script, *command[1:]], environ, open_files)


def _is_under_job_control() -> bool:
    with suppress(OSError), _terminal():
        return os.getpgrp() != os.getsid(0)
    return False


def _pass_terminal(holder: int, group: int) -> bool:
    with suppress(OSError), _terminal() as terminal:
        if os.tcgetpgrp(terminal) == holder:
            # Else this call would stop us, when it takes the terminal back.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            os.tcsetpgrp(terminal, group)
            return True
    return False


@contextmanager
def _terminal() -> Iterator[int]:
    fd = os.open("/dev/tty", os.O_RDWR)
    try:
        yield fd
    finally:
        os.close(fd)
