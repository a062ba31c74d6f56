"""Starts a part's tasks from the calling process, which lends them its directory and its CPUs.

What happens is told as events, since the caller may be a fork of the shepherd:

    ["task", pid, rank]    ["started", epoch time, boot time]    ["dropped", note, is a loss]
    ["relay", pid]         ["failed", note, status, bad CPUs, errno]    ["note", text]
"""

import errno
import fcntl
import os
import subprocess
import time
from collections.abc import Callable
from functools import lru_cache

from . import libc, limits, mps, places, tmpdir
from .failure import LaunchError, unusable_cpus
from .processes import now
from .protocol import Message, Plan
from .streams import Descriptors, Streams

Tell = Callable[[Message], None]

_OWN_CPUS = os.sched_getaffinity(0)
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"


def prepare(plan: Plan, streams: Streams) -> list[Descriptors]:
    """Returns what each task inherits."""
    if "files" in plan:
        tmpdir.unpack(plan["tmpdir"], plan["files"])
    try:
        os.chdir(plan["cwd"])
    except OSError as error:
        note = f"cannot enter the working directory {plan['cwd']!r}: {error.strerror}"
        raise LaunchError(note) from error
    for environment in plan["environments"]:
        places.settle(environment, plan["tmpdir"])
    with limits.umask(plan.get("umask", limits.UMASK)):
        return streams.open()


def start_each(
    plan: Plan,
    descriptors: list[Descriptors],
    tell: Tell,
    task_limits: limits.Limits,
    cgroup: str = "",
) -> None:
    tasks = plan["tasks"]
    # All of the CPUs are checked before any task starts.
    pinned = {cpu for task in tasks for cpu in task["cpus"] or ()}
    if pinned:
        _pin(pinned)
    if "mps" in plan and (why := mps.start(plan["mps"])):
        tell(["note", f"its share of a GPU is watched, but not capped, for want of MPS: {why}"])
    for task, streams in zip(tasks, descriptors, strict=True):
        if task["cpus"] and pinned != set(task["cpus"]):
            pinned = set(task["cpus"])
            _pin(pinned)
        started = ["started", time.time(), now()]
        environment = plan["environments"][task["environment"]] | task["variables"]
        with limits.umask(plan.get("umask", limits.UMASK)):
            pid = _start(task["argv"], environment, streams, task_limits, cgroup)
        tell(["task", pid, task["rank"]])
        if task is tasks[0]:
            tell(started)


def _pin(cpus: set[int]) -> None:
    # The kernel silently drops CPUs that it will not give, and refuses only if none is left.
    try:
        os.sched_setaffinity(0, cpus)
        missing = cpus - os.sched_getaffinity(0)
    except OSError:
        missing = cpus
    if missing:
        raise unusable_cpus(missing)


def unpin() -> None:
    try:
        os.sched_setaffinity(0, _OWN_CPUS)
    except OSError:  # all of them have been taken away
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))


@lru_cache(maxsize=256)
def candidates(program: str, search_path: str | None) -> tuple[str, ...]:
    """Where a program is looked for, in order."""
    if "/" in program:
        return (program,)
    directories = (_DEFAULT_PATH if search_path is None else search_path).split(":")
    return tuple(f"{directory or '.'}/{program}" for directory in directories)


def is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and not os.access(f"{path}/", os.F_OK)  # nor a directory


def _find(program: str, environment: dict[str, str]) -> str:
    paths = candidates(program, environment.get("PATH"))
    for path in paths:
        if is_program(path):
            return path
    for path in paths:
        if os.access(path, os.F_OK):
            raise LaunchError(f"{path!r} is not an executable file", 126)
    where = "" if "/" in program else " in the job's PATH"
    raise LaunchError(f"the program {program!r} was not found{where}", 127)


def _start(
    argv: list[str],
    environment: dict[str, str],
    streams: Descriptors,
    task_limits: limits.Limits,
    cgroup: str,
) -> int:
    path = _find(argv[0], environment)
    try:
        try:
            return _execute(path, argv, environment, streams, task_limits, cgroup)
        except OSError as error:
            if error.errno != errno.ENOEXEC or not _is_text(path):
                raise
            # As execvp does for a script with no #! line.
            return _execute(
                "/bin/sh", ["sh", path, *argv[1:]], environment, streams, task_limits, cgroup
            )
    except FileNotFoundError as error:
        note = (
            f"cannot run {path!r}: its interpreter was not found (check its #! line and line ends)"
        )
        raise LaunchError(note, 127) from error
    except OSError as error:
        raise LaunchError(f"cannot run {path!r}: {error.strerror}", 126) from error


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:  # noqa: PTH123
        return b"\0" not in file.readline(256)


def _execute(
    path: str,
    argv: list[str],
    environment: dict[str, str],
    streams: Descriptors,
    task_limits: limits.Limits,
    cgroup: str,
) -> int:
    # Only a spawn can put it into a cgroup, and whoever names one has looked at the limits.
    if task_limits and not cgroup and limits.are_harsh(task_limits):
        return _fork_and_execute(path, argv, environment, streams, task_limits)
    return libc.spawn(path, argv, environment, streams, cgroup, task_limits)


def _fork_and_execute(
    path: str,
    argv: list[str],
    environment: dict[str, str],
    streams: Descriptors,
    task_limits: limits.Limits,
) -> int:
    others = {number: fd for number, fd in streams.items() if number > 2}

    def prepare_child() -> None:
        for number, fd in others.items():
            os.dup2(fd, number)
        limits.apply(task_limits)

    # Each number must be in use here, or Popen could take it for its own pipe.
    fillers = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, number) for number, fd in others.items()]
    try:
        child = subprocess.Popen(
            argv,
            executable=path,
            env=environment,
            stdin=streams[0] or None,
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=list(others),
            start_new_session=True,
            preexec_fn=prepare_child,
        )
    finally:
        for fd in fillers:
            os.close(fd)
    child.returncode = 0  # or Popen would reap it, and the shepherd never learn its status
    return child.pid
