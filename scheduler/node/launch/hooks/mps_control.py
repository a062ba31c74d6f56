"""One MPS control daemon, which serves one user on one set of GPUs.

Its directory belongs to Skerry, and holds:

    pipe/    the user's own: the daemon's sockets
    old-N/   the same, of a daemon that was replaced
    log      what the daemon printed
    ready    there while the daemon is known to answer
    failed   why it could not be started
"""

import asyncio
import contextlib
import ctypes
import logging
import os
import pwd
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.shepherd.linux import libc
from skerry.scheduler.node.shepherd.mps import SHORT_NAME, answers, control_variables

log = logging.getLogger(__name__)

PROGRAM = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
NO_MPS = "/dev/null"  # as a pipe directory: nobody can listen below it
_PATIENCE = 8.0  # seconds; it may be busy starting a server
_TRUSTED_FOR = 1.0  # seconds after an answer, so that a burst of launches asks once
_CHECK_EVERY = 60.0  # each question adds to its log
_SYS_PIDFD_OPEN = 434


class MpsError(SkerryError):
    pass


class Control:
    def __init__(
        self, uid: int, gpus: tuple[str, ...], directory: Path, sessions: list[int]
    ) -> None:
        self.uid = uid
        self.gpus = gpus
        self.directory = directory
        self.pipe = directory / "pipe"
        # The pid of each daemon started here, newest last. An older one may still have clients.
        self.sessions = sessions
        self.jobs: Counter[int] = Counter()  # those that may still use it, with their tasks
        self.failure: str | None = None
        self._answered = 0.0
        self._doubt = asyncio.Event()
        self._mending = asyncio.Lock()

    def doubt(self) -> None:
        """Holds new tasks back until the daemon has answered again."""
        if time.monotonic() - self._answered > _TRUSTED_FOR:
            self._unmark()
            self._doubt.set()

    async def keep(self, started: Callable[[], Awaitable[None]]) -> None:
        """Keeps a daemon running until cancelled, and calls `started` after each start."""
        while True:
            self._doubt.clear()
            try:
                await asyncio.shield(self.ensure(started))
            except MpsError as error:
                log.error("%s", error)
            await self._await_doubt()

    async def ensure(self, started: Callable[[], Awaitable[None]]) -> None:
        async with self._mending:
            try:
                if not await self._answers():
                    self._unmark()
                    await asyncio.to_thread(self._start)
                    await started()
                    await self._await_answer()
                (self.directory / "ready").touch()
            except (OSError, KeyError, MpsError) as error:
                self.failure = f"cannot start {PROGRAM}: {error}"
                with contextlib.suppress(OSError):
                    (self.directory / "failed").write_text(f"skerry: {self.failure}\n", "utf-8")
                    (self.directory / "failed").chmod(0o644)
                raise MpsError(self.failure) from None
            self.failure, self._answered = None, time.monotonic()

    async def let_tasks_in(self, started: Callable[[], Awaitable[None]]) -> None:
        """Gives an answer to any task that is held back, as nobody else will."""
        if not (self.directory / "ready").exists():
            with contextlib.suppress(MpsError):
                await self.ensure(started)

    async def stop(self) -> None:
        """Ends the daemon and its servers, which must have no clients."""
        async with self._mending:
            await asyncio.to_thread(self._destroy)

    def _unmark(self) -> None:
        for name in ("ready", "failed"):
            (self.directory / name).unlink(missing_ok=True)

    async def _await_doubt(self) -> None:
        """Returns when the daemon dies, a launch wants it checked, or a check is due."""
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as stack:
            if not self.failure:
                try:
                    death = _open_pidfd(self.sessions[-1])
                except ProcessLookupError:
                    return
                except OSError:  # a kernel before 5.3: the checks will notice
                    pass
                else:
                    stack.callback(os.close, death)
                    loop.add_reader(death, self._doubt.set)
                    stack.callback(loop.remove_reader, death)
            stack.callback(loop.call_later(_CHECK_EVERY, self._doubt.set).cancel)
            await self._doubt.wait()

    def _is_running(self) -> bool:
        return bool(self.sessions) and _session_of(self.sessions[-1]) == self.sessions[-1]

    async def _answers(self) -> bool:
        return self._is_running() and await asyncio.to_thread(
            lambda: answers(PROGRAM, _PATIENCE, **self._as_its_user())
        )

    async def _await_answer(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not await self._answers():
            if not self._is_running():
                said = (self.directory / "log").read_text("utf-8", "replace").strip()
                raise MpsError(said.rpartition("\n")[2] or "it exited without a word")
            if time.monotonic() > deadline:
                raise MpsError(f"it did not answer within {_PATIENCE:g} s")
            await asyncio.sleep(0.02)

    def _start(self) -> None:
        self._claim_directory()
        if self.sessions:
            log.warning("the MPS daemon of %s is dead or stuck; starting another", self.gpus[0])
            # It is not killed, as its clients would fail. They need no path to stay connected.
            with contextlib.suppress(FileNotFoundError):
                self.pipe.rename(self.directory / f"old-{time.time_ns()}")
            self.sessions = sorted(set(_members(self.sessions).values()))
        self.pipe.mkdir(mode=0o700, exist_ok=True)
        os.chown(self.pipe, self.uid, -1)
        with (self.directory / "log").open("wb") as output:
            process = subprocess.Popen(
                [PROGRAM, "-f"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **self._as_its_user(),
            )
        self.sessions.append(process.pid)
        threading.Thread(target=process.wait, daemon=True).start()

    def _claim_directory(self) -> None:
        self.directory.mkdir(mode=0o700, exist_ok=True)
        # A cleaner may have removed it from /tmp, and someone else taken its name.
        if self.directory.lstat().st_uid != os.geteuid():
            raise MpsError(f"{self.directory} belongs to another user")
        self.directory.chmod(0o711)

    def _as_its_user(self) -> dict[str, Any]:
        environment = search_paths() | control_variables(str(self.pipe), ",".join(self.gpus))
        how: dict[str, Any] = {"cwd": "/", "env": environment}
        if self.uid != os.geteuid():
            user = pwd.getpwuid(self.uid)
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
            how |= {"user": self.uid, "group": user.pw_gid, "extra_groups": groups}
        return how

    def _destroy(self) -> None:
        _kill(self.sessions)
        shutil.rmtree(self.directory, ignore_errors=True)


def search_paths() -> dict[str, str]:
    """What a control daemon needs to find its server and the driver."""
    return {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}


def _open_pidfd(pid: int) -> int:
    """As `os.pidfd_open`, which a Python that was built for an old C library lacks."""
    if (fd := int(libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _kill(sessions: list[int]) -> None:
    """Asking a stuck daemon to quit would wait for ever."""
    deadline = time.monotonic() + _PATIENCE
    while (pids := _members(sessions)) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def _members(sessions: list[int]) -> dict[int, int]:
    """The daemons and servers that live in these sessions, each with its session."""
    pids = (int(entry.name) for entry in os.scandir("/proc") if entry.name.isdigit())
    return {pid: session for pid in pids if (session := _session_of(pid)) and session in sessions}


def _session_of(pid: int) -> int | None:
    """None unless the process is a live part of MPS, since a pid may have been reused."""
    try:
        head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")
    except OSError:
        return None
    state, _, _, session, *_ = tail.split()
    return int(session) if head.endswith(f"({SHORT_NAME}".encode()) and state != b"Z" else None
