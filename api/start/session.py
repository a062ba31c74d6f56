"""The life of a private instance once it is complete: the command, the wait, and the end."""

import asyncio
import errno
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple

from skerry.api.start.launchers import (
    ENDING_SIGNALS,
    OTHER_SIGNALS,
    WARNING_SIGNALS,
    Request,
    heeded,
)
from skerry.api.start.reaper import Janitor
from skerry.api.text import counted, say
from skerry.scheduler.core import leftovers
from skerry.scheduler.core.core import Core
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.model.events import InstanceEnding
from skerry.scheduler.model.job import USUAL_GRACE
from skerry.scheduler.node.shepherd import linux, proctrack

_SPARE_SECONDS = 5.0  # beyond the jobs' grace; the janitors kill what is left then
_LAST_WORDS_SECONDS = 2.0
_LINGER_SECONDS = 0.1  # lets a background filter such as tee finish


class Interruption(NamedTuple):
    why: str
    signal: int  # for the command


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


class Life:
    def __init__(self, request: Request, daemon: Daemon, core: Core) -> None:
        self._request = request
        self._daemon, self._core = daemon, core
        self._script: Script | None = None
        self._has_cut_jobs = False  # by an interruption
        loop = asyncio.get_running_loop()
        self.interrupted: asyncio.Future[Interruption] = loop.create_future()
        for number in heeded([*ENDING_SIGNALS, *OTHER_SIGNALS]):
            loop.add_signal_handler(number, self._on_signal, number)
        daemon.crashed.add_done_callback(lambda _: self.interrupt("the daemon has failed"))
        if core.table.end_of(0) < inf:
            left = core.table.stops_at() - time.time()
            loop.call_later(left, self.interrupt, "the allocation's time is up")

    def interrupt(self, why: str, number: int = signal.SIGTERM) -> None:
        if not self.interrupted.done():
            self.interrupted.set_result(Interruption(why, number))
            self._has_cut_jobs = bool(self._core.active)
            # At once: Slurm signals the jobs too, and their deaths must not count as failures.
            self._daemon.post(InstanceEnding(time.time(), why))
            _tell(f"stopping: {why}")

    async def _wait_for_jobs(self, script: Script, janitor: Janitor) -> bool:
        """False if it was interrupted first."""
        active, has_told = self._core.active, False
        if active and not self.interrupted.done():
            _tell(f"the command has ended; waiting for {counted(len(active), 'job')}")
        while not self.interrupted.done():
            if script.group:
                script.send(0)  # It forgets its group once that is empty.
                if not script.group:
                    janitor.note("group", None)
            if not active or (self._request.keeps_state and self._is_stalled()):
                if self._core.table.top.is_closed:  # early, for a job with a long grace
                    self.interrupt("the allocation's time is up")
                return not self.interrupted.done()
            if not (has_told or self._request.keeps_state) and self._is_stalled():
                has_told = True
                _tell(
                    f"still waiting for {counted(len(active), 'job')} that cannot start; "
                    "`skerry jobs` in an attached shell says why"
                )
            await asyncio.wait([self.interrupted], timeout=0.1)
        return False

    async def run(self, environ: Mapping[str, str], janitor: Janitor) -> int:
        script = self._script = Script(self._request.command, environ, self._request.open_files)
        janitor.note("group", script.group)
        either: list[asyncio.Future[Any]] = [script.ended, self.interrupted]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.interrupted.done():
            await self._stop_script(script)
            script.send(signal.SIGKILL)
        code, waits = await script.ended, self._request.waits
        self._script = None
        if waits or (
            waits is None and code == 0 and (self._has_cut_jobs or not self.interrupted.done())
        ):
            is_done = await self._wait_for_jobs(script, janitor)
            if is_done and not self._core.active:
                await _stop_background(script)
            worst = self._report_failures()
            code = code or (worst if is_done else 128 + self.interrupted.result().signal)
        script.send(signal.SIGKILL)  # to what it has left in the background, which jobs may need
        janitor.note("group", None)
        return code

    async def _stop_script(self, script: Script) -> None:
        script.send(self.interrupted.result().signal)
        script.send(signal.SIGCONT)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience()):
                await asyncio.shield(script.ended)
                # A `skerry run` outlives its shell, and shows what its job says while it saves.
                await self._until_jobs_are_gone()
                await _until_gone(script, _LAST_WORDS_SECONDS)

    def _patience(self) -> float:
        running = (job for job in self._core.active.values() if job.allocation)
        return max([USUAL_GRACE, *(job.attributes.grace or 0 for job in running)]) + _SPARE_SECONDS

    async def end(self) -> None:
        active = self._core.active
        unfinished = len(active)
        stopping = asyncio.create_task(self._stop_jobs())
        either = stopping, self._daemon.crashed
        await asyncio.wait(either, timeout=self._patience(), return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        if self._request.keeps_state and active:
            jobs = counted(len(active), "unfinished job")
            _tell(f"the next start with --state {self._request.settings.state} takes over {jobs}")
        elif unfinished and not self._request.keeps_state and not self.interrupted.done():
            _tell(f"canceled {counted(unfinished, 'unfinished job')}; --wait lets jobs finish")

    async def _stop_jobs(self) -> None:
        await self._daemon.apply(InstanceEnding(time.time(), "the command of skerry start ended"))
        await self._until_jobs_are_gone()

    async def _until_jobs_are_gone(self) -> None:
        core = self._core
        while any(
            rank not in core.scheduler.view.resources.down
            for job in core.active.values()
            for rank in job.open_ranks or ()
        ):
            await asyncio.sleep(0.01)

    def _is_stalled(self) -> bool:
        """Nothing runs, and what waits is held, or too long, big or late for this allocation."""
        core = self._core
        due = core.next_tick()
        is_quiet = due is None or due > core.table.end_of(0)
        # A node that was unfit to start a job may be well again in a moment.
        return is_quiet and not any(job.allocation or job.is_void for job in core.active.values())

    def _report_failures(self) -> int:
        """Their history may be about to go. Gives the greatest exit code."""
        failures = leftovers.counted((self._core.table.top.failures or {}).values())
        if failures:
            hint = "" if self._request.keeps_state else "; --state keeps history and output"
            _tell(leftovers.describe_failures(failures) + hint)
        return max((failure.exit_code for failure in failures), default=0)

    def _on_signal(self, number: signal.Signals) -> None:
        is_ours = not self._script and number in (signal.SIGINT, signal.SIGQUIT)
        if is_ours or number in ENDING_SIGNALS:
            self.interrupt(f"skerry start got {number.name}", number)
        elif number in WARNING_SIGNALS:
            self._daemon.warn_all(int(number))
            if self._script:
                self._script.warn(number)
        elif self._script:
            self._script.send(number)


async def _stop_background(script: Script) -> None:
    """A `skerry run` among them may still have its job's output to copy."""
    await _until_gone(script, _LINGER_SECONDS)
    if names := script.names():
        _tell(f"stopping what the command left running in the background: {', '.join(names)}")
        script.send(signal.SIGTERM)
        await _until_gone(script, USUAL_GRACE)


async def _until_gone(script: Script, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while script.names():
                await asyncio.sleep(0.05)


def _tell(message: str) -> None:
    with suppress(OSError):  # The terminal or the launcher may be gone, and the end must go on.
        say(message)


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
