"""A complete instance's session: the user's command, the wait for its jobs, and the end."""

import asyncio
import errno
import os
import resource
import select
import shutil
import signal
import subprocess
import termios
import threading
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path

from skerry.api.start import launchers
from skerry.api.start.launchers import ENDING_SIGNALS, OTHER_SIGNALS, WARNING_SIGNALS, Request
from skerry.api.start.reaper import Reaper
from skerry.api.text import counted, say
from skerry.scheduler.model.job import USUAL_GRACE
from skerry.scheduler.node.shepherd import linux, proctrack
from skerry.scheduler.service.lifetime import LifetimeService

_Limit = tuple[int, int]  # soft and hard
_TERMINAL = Path("/dev/tty")
_SPARE_SECONDS = 5.0  # beyond the jobs' grace; the reapers kill what is left then
_OUTPUT_SECONDS = 2.0
_UNREAD_SECONDS = 0.2  # Then nobody in the foreground waits for a typed line.
_LINGER_SECONDS = 0.1  # lets a background filter such as tee finish


class Command:
    """The user's command. It has a process group of its own, so that it gets each signal once."""

    def __init__(
        self, command: Sequence[str], environ: Mapping[str, str], open_files: _Limit | None = None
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
        if os.isatty(0):
            threading.Thread(target=self._offer_terminal, daemon=True).start()

    def send(self, number: int) -> None:
        if self.group:
            try:
                os.killpg(self.group, number)
            except ProcessLookupError:
                self.group = None  # Its number may be given to another.
            except PermissionError:
                pass

    def warn(self, number: int) -> None:
        """Signal only those of the command's processes that would not die of it."""
        if self.group:
            proctrack.to_listeners(self._members(), [self.group], number)

    def names(self) -> list[str]:
        """Return the names of the processes that are left of the command."""
        return sorted({one.name for one in self._members()}) if self.group else []

    def _members(self) -> list[linux.Process]:
        everyone = linux.Snapshot().values()
        return [one for one in everyone if one.group == self.group and not one.dead]

    def _watch(self) -> None:
        pid = self._process.pid
        while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
            self._follow_stop(pid, os.WSTOPSIG(status))
        _pass_terminal(pid, os.getpgrp())
        code = self._process.returncode = os.waitstatus_to_exitcode(status)
        code = code if code >= 0 else 128 - code
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.ended.set_result, code)

    def _offer_terminal(self) -> None:
        """Hand it over once a typed line lies unread. `skerry run` waits for it, and never asks."""
        while select.select([0], [], []) and self._process.returncode is None:
            time.sleep(_UNREAD_SECONDS)
            with suppress(termios.error):  # It has hung up.
                if select.select([0], [], [], 0)[0] and termios.tcgetattr(0)[3] & termios.ICANON:
                    _pass_terminal(os.getpgrp(), self._process.pid)

    def _follow_stop(self, group: int, number: int) -> None:
        """Hand over the terminal only when asked, since others in a pipeline may need it."""
        if number == signal.SIGSTOP:
            return  # whoever sent that will also continue it
        if number == signal.SIGTSTP or not _pass_terminal(os.getpgrp(), group):
            _pass_terminal(group, os.getpgrp())
            if _is_under_job_control():
                os.killpg(0, signal.SIGSTOP)  # until the shell's fg or bg
            elif number != signal.SIGTSTP:
                return
        self.send(signal.SIGCONT)


class Session:
    """Runs the command, takes the signals, and stops the instance's jobs at the end."""

    def __init__(self, request: Request, instance: LifetimeService, reaper: Reaper) -> None:
        self._request, self._instance, self._reaper = request, instance, reaper
        self._command: Command | None = None
        self._has_cut_jobs = False  # by an interruption
        loop = asyncio.get_running_loop()
        self.interrupted: asyncio.Future[int] = loop.create_future()  # with the command's signal
        for number in launchers.not_ignored([*ENDING_SIGNALS, *OTHER_SIGNALS]):
            loop.add_signal_handler(number, self._on_signal, number)
        instance.crashed.add_done_callback(lambda _: self.interrupt("the daemon has failed"))
        if (left := instance.time_left()) < inf:
            loop.call_later(left, self.interrupt, "the allocation's time is up")

    def interrupt(self, why: str, number: int = signal.SIGTERM) -> None:
        if not self.interrupted.done():
            self.interrupted.set_result(number)
            self._has_cut_jobs = bool(self._instance.active)
            # At once: Slurm signals the jobs too, and their deaths must not count as failures.
            self._instance.interrupt(why)
            _say(f"stopping: {why}")

    async def _wait_for_jobs(self, command: Command) -> bool:
        """Wait for the jobs that the command has left. Returns False if it is interrupted."""
        instance, has_said = self._instance, False
        if instance.active and not self.interrupted.done():
            _say(f"the command has ended; waiting for {counted(instance.active, 'job')}")
        while not self.interrupted.done():
            if command.group:
                command.send(0)  # It forgets its group once that is empty.
                if not command.group:
                    self._reaper.note("group", None)
            if not instance.active or (self._request.keeps_state and instance.is_stalled()):
                if instance.is_closed:  # early, for a job with a long grace
                    self.interrupt("the allocation's time is up")
                return not self.interrupted.done()
            if not (has_said or self._request.keeps_state) and instance.is_stalled():
                has_said = True
                _say(
                    f"still waiting for {counted(instance.active, 'job')} that cannot start; "
                    "`skerry jobs` in an attached shell says why"
                )
            await asyncio.wait([self.interrupted], timeout=0.1)
        return False

    async def _wait_for_on_end(self, command: Command) -> None:
        if (canceled := await self._instance.leave_only_on_end()) is not None:
            if canceled:
                _say_canceled(canceled)
            await self._wait_for_jobs(command)

    async def run(self, environ: Mapping[str, str]) -> int:
        """Run the command and wait for its jobs, as requested. Returns the exit code."""
        command = self._command = Command(self._request.command, environ, self._request.open_files)
        self._reaper.note("group", command.group)
        await asyncio.wait([command.ended, self.interrupted], return_when=FIRST_COMPLETED)
        if self.interrupted.done():
            await self._stop_command(command)
            command.send(signal.SIGKILL)
        code, waits = await command.ended, self._request.waits
        self._command = None
        if waits is None:
            waits = code == 0 and (self._has_cut_jobs or not self.interrupted.done())
        if waits:
            is_done = await self._wait_for_jobs(command)
            if is_done and not self._instance.active:
                await _stop_background(command)
            worst = self._report_failures()
            code = code or (worst if is_done else 128 + self.interrupted.result())
        elif not (self.interrupted.done() or self._request.keeps_state):
            await self._wait_for_on_end(command)
        command.send(signal.SIGKILL)  # to what it has left in the background, which jobs may need
        self._reaper.note("group", None)
        return code

    async def _stop_command(self, command: Command) -> None:
        command.send(self.interrupted.result())
        command.send(signal.SIGCONT)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._stop_timeout()):
                await asyncio.shield(command.ended)
                # A `skerry run` outlives its shell, and shows what its job says while it saves.
                await self._instance.until_idle()
                await _until_gone(command, _OUTPUT_SECONDS)

    def _stop_timeout(self) -> float:
        return self._instance.longest_grace() + _SPARE_SECONDS

    async def end(self) -> None:
        """Stop the jobs that are left, and tell the user what becomes of them."""
        instance, unfinished = self._instance, self._instance.active
        stopping = asyncio.create_task(instance.end("the command of skerry start ended"))
        either = stopping, instance.crashed
        await asyncio.wait(either, timeout=self._stop_timeout(), return_when=FIRST_COMPLETED)
        stopping.cancel()
        if self._request.keeps_state and instance.active:
            jobs = counted(instance.active, "unfinished job")
            _say(f"the next start with --state {self._request.settings.state} takes over {jobs}")
        elif unfinished and not self._request.keeps_state and not self.interrupted.done():
            _say_canceled(unfinished)

    def _report_failures(self) -> int:
        """Name the failed jobs, whose history may be about to go. Returns the worst exit code."""
        worst, words = self._instance.verdict()
        if words:
            _say(
                words + ("" if self._request.keeps_state else "; --state keeps history and output")
            )
        return worst

    def _on_signal(self, number: signal.Signals) -> None:
        is_ours = not self._command and number in (signal.SIGINT, signal.SIGQUIT)
        if is_ours or number in ENDING_SIGNALS:
            self.interrupt(f"skerry start got {number.name}", number)
        elif number in WARNING_SIGNALS:
            self._instance.warn_all(int(number))
            if self._command:
                self._command.warn(number)
        elif self._command:
            self._command.send(number)


async def _stop_background(command: Command) -> None:
    """Stop what the command has left, after a moment for a `skerry run` to copy its output."""
    await _until_gone(command, _LINGER_SECONDS)
    if names := command.names():
        _say(f"stopping what the command left running in the background: {', '.join(names)}")
        command.send(signal.SIGTERM)
        await _until_gone(command, USUAL_GRACE)


async def _until_gone(command: Command, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while command.names() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def _say_canceled(jobs: int) -> None:
    _say(f"canceled {counted(jobs, 'unfinished job')}; --wait lets jobs finish")


def _say(message: str) -> None:
    with suppress(OSError):  # The terminal or the launcher may be gone, and the end must go on.
        say(message)


def _spawn(
    command: Sequence[str], environ: Mapping[str, str], open_files: _Limit | None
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
    with suppress(OSError), _TERMINAL.open("r+b", 0):
        return os.getpgrp() != os.getsid(0)
    return False


def _pass_terminal(holder: int, group: int) -> bool:
    with suppress(OSError), _TERMINAL.open("r+b", 0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == holder:
            # Else this call would stop us, when it takes the terminal back.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            os.tcsetpgrp(terminal.fileno(), group)
            return True
    return False
