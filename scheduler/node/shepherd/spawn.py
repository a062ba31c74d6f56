"""Starting a part's tasks. They inherit the directory, CPUs and limits of whoever starts them.

The shepherd starts them itself when nothing can make it wait. Otherwise it forks a *starter*, which
may block as long as it likes. When the starter exits, its tasks become the shepherd's children.

Each task is made by the C library's posix_spawn, which can have it born in a v2 cgroup: to move a
process there can take 20 ms. Only a terminal, and limits that are too harsh for the caller to take
on itself, need a fork before the exec.
"""

import binascii
import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import shutil
import signal
import stat
import subprocess
import termios
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from . import limits, mps
from .cgroups import Cgroups, PartCgroup
from .cleanup import WITNESS
from .failure import (
    CLEANED,
    SHORTAGES,
    LaunchError,
    SpawnFailed,
    UnpackError,
    spawn_failure,
    unusable_cpus,
)
from .forking import Mailbox, become, fork
from .limits import Limits
from .linux import IGNORED_SIGNALS, affinity, libc, now
from .mounts import Mounts
from .output import Descriptors, Dropped, OutputHelper, Streams
from .protocol import Codec, Plan, TaskPlan

_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_MAY_BLOCK = frozenset({"files", "user", "group", "mps", "terminal"})  # keys of a plan
_PMI = "PMI_FD", "PMI_RANK", "PMI_SIZE"
_SETSIGDEF, _SETSID, _SETCGROUP = 0x04, 0x80, 0x100
_Opaque = ctypes.c_uint64 * 64  # larger than posix_spawn's structures, and than a signal set
_Pid = ctypes.c_int * 1


class TaskSpawned(NamedTuple):
    """One task has started."""

    pid: int
    rank: int
    at: float
    clock: float  # the same time, by `now`


class HelperForked(NamedTuple):
    """The starter has forked an output helper."""

    pid: int


class Note(NamedTuple):
    """A warning for the part's last report."""

    text: str


class Lacking(NamedTuple):
    """What the plan's probe has found the node to lack."""

    what: str


Event = TaskSpawned | HelperForked | Note | Lacking | SpawnFailed | Dropped
EVENTS = Codec[Event](Event)
Post = Callable[[Event], None]
_Execute = Callable[[str, list[str], dict[str, str], Descriptors, Limits], int]


class Spawner:
    """Starts one part's tasks. It posts what happens as events, since it may run in a starter."""

    def __init__(
        self,
        plan: Plan,
        streams: Streams,
        rlimits: Limits,
        cgroup: PartCgroup | None,
        cgroups: Cgroups,
    ) -> None:
        self._plan, self._streams, self._rlimits = plan, streams, rlimits
        self._cgroup, self._cgroups, self._oom_guard = cgroup, cgroups, cgroups.oom_guard
        self._oom_score = self._oom_guard.score_for(cgroup)
        self._birthplace = ""  # a v2 cgroup; a task that is born there never has to be moved

    def can_run_in_place(self, mounts: Mounts) -> bool:
        """Return whether nothing can block the shepherd, or have it killed for want of memory."""
        plan, cwd, tasks = self._plan, self._plan["cwd"], self._plan["tasks"]
        if plan.keys() & _MAY_BLOCK or len(tasks) > limits.FEW_TASKS:
            return False
        for task in tasks:
            environment = plan["environments"][task["environment"]]
            directories = cwd, environment.get("TMPDIR"), environment.get("XDG_RUNTIME_DIR")
            programs = _candidates(task["argv"][0], environment.get("PATH"))
            if not mounts.are_local(directories + programs, cwd):
                nearer = takewhile(mounts.is_local, map(partial(os.path.join, cwd), programs))
                if not (mounts.are_local(directories, cwd) and _first_program(nearer)):
                    return False
            if task["stdin"] is not None or not _has_plain_output(task, cwd, mounts):
                return False
        return not self._cgroup or self._oom_guard.can_visit(self._cgroup, len(tasks))

    def run_in_place(self, post: Post) -> None:
        """Start the tasks from the shepherd, which visits those cgroups that they must inherit.

        It is left on their CPUs, until `affinity.restore`.
        """
        cgroup, cgroups, tasks = self._cgroup, self._cgroups, self._plan["tasks"]
        if not tasks[0]["cpus"]:
            affinity.restore()
        if cgroup and cgroup.unified and (birthplace := cgroup.birthplace_of(tasks)):
            if cgroups.spawns_directly is None:
                cgroups.spawns_directly = can_spawn_into(birthplace)
            self._birthplace = birthplace if cgroups.spawns_directly else ""
        if self._oom_score is not None:
            self._oom_guard.set_score(self._oom_score)
        try:
            descriptors = self._prepare(post)
            try:
                if cgroup:
                    cgroup.enter(but=self._birthplace)
                self._start_each(descriptors, post)
            finally:
                if cgroup:
                    cgroup.leave(but=self._birthplace)
        except Exception as error:
            post(spawn_failure(error))
        finally:
            if self._oom_score is not None:
                self._oom_guard.set_score(self._oom_guard.own_score)
            if "umask" in self._plan:
                os.umask(limits.UMASK)
            os.chdir("/")
            affinity.is_borrowed |= bool(cgroup or tasks[0]["cpus"])

    def fork_starter(self, mailbox: Mailbox[Event]) -> int:
        plan = self._plan

        def work() -> None:
            try:
                self._run_as_starter(mailbox)
            except Exception as error:
                mailbox.post(spawn_failure(error))

        # The cleanup command needs both, even if the starter is killed at once.
        if "cleanup" in plan:
            Path(plan["tmpdir"], WITNESS).touch()
        if "user" in plan:
            os.chown(plan["tmpdir"], plan["user"], -1, follow_symlinks=False)
        return fork(work, [mailbox.fd, *self._streams.held])

    def fork_guest(self, argv: Sequence[str], term: str, streams: Descriptors) -> int:
        """Fork a client's command. It is the first task's like, with all that the part has."""
        plan, first = self._plan, self._plan["tasks"][0]
        prefix = plan.get("guest_prefixes", ([], []))[os.isatty(streams[0])]
        variables = {name: value for name, value in first["variables"].items() if name not in _PMI}
        variables |= plan.get("guest_variables", {}) | ({"TERM": term} if term else {})
        guest: TaskPlan = {**first, "argv": [*prefix, *argv], "variables": variables}

        def work() -> None:
            os.setsid()
            for number, fd in streams.items():
                os.dup2(fd, number)
            try:
                self._join_part()
                self._enter_directory()
                if cpus := {cpu for task in plan["tasks"] for cpu in task["cpus"] or ()}:
                    _pin(cpus)
                self._start(guest, streams, _become_program)
            except Exception as error:
                failure = spawn_failure(error)
                os.write(2, os.fsencode(f"skerry: {failure.note}\n"))
                os._exit(failure.status >> 8 if failure.status else 126)

        return fork(work, streams.values())

    def _join_part(self) -> bool:
        """Enter the cgroup, and become the user. Return False if the group cannot be had."""
        if self._oom_score is not None:
            self._oom_guard.set_score(self._oom_score, is_fork=True)
        if self._cgroup:
            self._cgroup.enter()
        return become(self._plan.get("user"), self._plan.get("group"))

    def _run_as_starter(self, mailbox: Mailbox[Event]) -> None:
        plan, streams, post = self._plan, self._streams, mailbox.post
        os.setsid()
        streams.take_channels()  # The shepherd copies those.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limits.files_to_start(len(plan["tasks"])) > soft:  # The tasks get the soft limit back.
            self._rlimits = limits.apply({resource.RLIMIT_NOFILE: hard}) | self._rlimits
        if "user" in plan:
            streams.give_to(plan["user"])
        if not self._join_part():
            name = plan["group"]
            post(Note(f"it may not take the group {name!r} here, so its files get the usual one"))
        if "probe" in plan:
            environment = plan["environments"][plan["tasks"][0]["environment"]]
            said = subprocess.run(plan["probe"], env=environment, capture_output=True).stdout
            if lack := said.decode(errors="replace").strip():
                post(Lacking(lack))
                return
        descriptors = self._prepare(post)
        if channels := streams.take_channels():
            post(HelperForked(OutputHelper(channels, post).fork(mailbox.fd)))
        self._start_each(descriptors, post)

    def _prepare(self, post: Post) -> list[Descriptors]:
        """Make and enter the tasks' surroundings, and return the descriptors that each inherits."""
        if "files" in self._plan:
            _unpack(self._plan["tmpdir"], self._plan["files"])
        if note := self._enter_directory():
            post(Note(note))
        return self._streams.open()

    def _enter_directory(self) -> str | None:
        """Take on the directory and umask, and return a warning if it is another directory."""
        plan, note = self._plan, None
        try:
            os.chdir(plan["cwd"])
        except OSError as error:
            note = f"cannot enter the working directory {plan['cwd']!r}: {error.strerror}"
            if "may_lack_cwd" not in plan:
                raise LaunchError(note) from error
            os.chdir(plan["tmpdir"])  # Not its home, where a command that tidies up would do harm.
            note += "; it ran in an empty one"
        for environment in plan["environments"]:
            _mend_directories(environment, plan["tmpdir"])
        if "umask" in plan:
            os.umask(plan["umask"])
        return note

    def _start_each(self, descriptors: list[Descriptors], post: Post) -> None:
        plan, tasks = self._plan, self._plan["tasks"]
        pinned: set[int] = set()
        for task in tasks:
            pinned.update(task["cpus"] or ())
        if pinned:  # All of the CPUs are checked before any task starts.
            _pin(pinned)
        if "mps" in plan and (why := mps.start(plan["mps"])):
            post(Note(f"its share of a GPU is watched, but not capped, for want of MPS: {why}"))
        for index, task in enumerate(tasks):
            if task["cpus"] and pinned != set(task["cpus"]):
                _pin(pinned := set(task["cpus"]))
            at, clock = time.time(), now()
            post(TaskSpawned(self._start(task, descriptors[index]), task["rank"], at, clock))

    def _start(self, task: TaskPlan, streams: Descriptors, execute: _Execute | None = None) -> int:
        """Start the task as a session's leader, and return its pid."""
        environment = self._plan["environments"][task["environment"]] | task["variables"]
        argv, rlimits, birthplace = task["argv"], self._rlimits, self._birthplace
        programs = _candidates(argv[0], environment.get("PATH"))
        if not (path := _first_program(programs)):
            for file in programs:
                if os.access(file, os.F_OK):
                    raise LaunchError(f"{file!r} is not an executable file", 126)
            where = "" if "/" in argv[0] else " in the job's PATH"
            raise LaunchError(f"the program {argv[0]!r} was not found{where}", 127)
        # Only a spawn can put it into a cgroup, and whoever names one has looked at the limits.
        is_harsh = rlimits and not birthplace and limits.are_harsh(rlimits)
        if is_harsh or ("terminal" in self._plan and not task["rank"]):
            execute = execute or _fork_and_execute
        execute = execute or partial(_spawn, birthplace)
        try:
            try:
                return execute(path, argv, environment, streams, rlimits)
            except OSError as error:
                if error.errno != errno.ENOEXEC or not _is_text(path):
                    raise
                # As execvp does for a script with no #! line.
                return execute("/bin/sh", ["sh", path, *argv[1:]], environment, streams, rlimits)
        except FileNotFoundError as error:
            why = "its interpreter was not found (check its #! line and line ends)"
            raise LaunchError(f"cannot run {path!r}: {why}", 127) from error
        except OSError as error:
            raise LaunchError(f"cannot run {path!r}: {error.strerror}", 126) from error


def _spawn(
    cgroup: str, path: str, argv: list[str], env: dict[str, str], fds: Descriptors, rlimits: Limits
) -> int:
    arguments, variables = _strings(argv), _strings(list(map("=".join, env.items())))
    attributes, actions = _attributes(bool(cgroup)), _FileActions(*fds.items())
    pid, fd = _Pid(), os.open(cgroup, os.O_RDONLY) if cgroup else -1
    own_limits: Limits = {}
    try:
        if cgroup:
            _check(libc.posix_spawnattr_setcgroup_np(attributes, fd))
        if rlimits:
            own_limits = limits.apply(rlimits)
        _check(libc.posix_spawn(pid, os.fsencode(path), actions, attributes, arguments, variables))
    finally:
        if own_limits:
            limits.apply(own_limits)
        if cgroup:
            os.close(fd)
    return int(pid[0])


def _fork_and_execute(
    path: str, argv: list[str], env: dict[str, str], fds: Descriptors, rlimits: Limits
) -> int:
    others = {number: fd for number, fd in fds.items() if number > 2}

    def prepare_child() -> None:
        for number, fd in others.items():
            os.dup2(fd, number)
        _take_terminal(fds)
        limits.apply(rlimits)

    # Each number must be in use here, or Popen could take it for its own pipe.
    fillers = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, number) for number, fd in others.items()]
    popen = partial(subprocess.Popen, argv, executable=path, env=env, start_new_session=True)
    with_streams = partial(popen, stdin=fds[0] or None, stdout=fds[1], stderr=fds[2])
    try:
        child = with_streams(pass_fds=list(others), preexec_fn=prepare_child)
    finally:
        for fd in fillers:
            os.close(fd)
    child.returncode = 0  # or Popen would reap it, and the shepherd never learn its status
    return child.pid


def _become_program(
    path: str, argv: list[str], env: dict[str, str], fds: Descriptors, rlimits: Limits
) -> int:
    _take_terminal(fds)
    for signum in IGNORED_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    limits.apply(rlimits)
    os.execve(path, argv, env)


def _take_terminal(fds: Descriptors) -> None:
    """Make a console's terminal, which is all three streams, that of the new session."""
    if fds[0] == fds[1]:
        with contextlib.suppress(OSError):  # A first try has, if this is one with /bin/sh.
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)


@lru_cache(maxsize=64)  # Short jobs get the same few numbers over and over.
class _FileActions:
    """Gives a task its descriptors, each of which is a pair of the task's number and ours."""

    def __init__(self, *streams: tuple[int, int]) -> None:
        self._as_parameter_ = _Opaque()
        _check(libc.posix_spawn_file_actions_init(self))
        weakref.finalize(self, libc.posix_spawn_file_actions_destroy, self._as_parameter_)
        for number, fd in streams:
            if fd != number:
                _check(libc.posix_spawn_file_actions_adddup2(self, fd, number))


@cache
def _attributes(has_cgroup: bool) -> "ctypes.Array[ctypes.c_uint64]":
    attributes, signals = _Opaque(), _Opaque()
    for signum in IGNORED_SIGNALS:
        libc.sigaddset(signals, signum)
    flags = _SETSIGDEF | _SETSID | (_SETCGROUP if has_cgroup else 0)
    _check(libc.posix_spawnattr_init(attributes))
    _check(libc.posix_spawnattr_setflags(attributes, flags))
    _check(libc.posix_spawnattr_setsigdefault(attributes, signals))
    return attributes


def _strings(texts: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = os.fsencode("\0".join(texts)).split(b"\0") if texts else []
    if len(encoded) != len(texts):
        raise ValueError("embedded null byte")
    return (ctypes.c_char_p * (len(texts) + 1))(*encoded)


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


def can_spawn_into(cgroup: str) -> bool | None:
    """Return whether a task can be born in a v2 cgroup; None if a shortage keeps us from knowing.

    It takes glibc 2.39 and Linux 5.7, and a container's seccomp filter may forbid it.
    """
    if not hasattr(libc, "posix_spawnattr_setcgroup_np"):
        return False
    try:
        _spawn(cgroup, "/dev/null/none", ["none"], {}, {}, {})
    except OSError as error:
        return None if error.errno in SHORTAGES else error.errno == errno.ENOTDIR
    return False


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.readline(256)


def _pin(cpus: set[int]) -> None:
    # The kernel silently drops CPUs that it will not give, and refuses only if none is left.
    try:
        os.sched_setaffinity(0, cpus)
        missing = cpus - os.sched_getaffinity(0)
    except OSError:
        missing = cpus
    if missing:
        raise unusable_cpus(missing)


@lru_cache(maxsize=256)
def _candidates(program: str, search_path: str | None) -> tuple[str, ...]:
    """Return where a program is looked for, in order."""
    if "/" in program:
        return (program,)
    directories = (_DEFAULT_PATH if search_path is None else search_path).split(":")
    return tuple(f"{directory or '.'}/{program}" for directory in directories)


def _first_program(paths: Iterable[str]) -> str | None:
    for path in paths:
        if os.access(path, os.X_OK) and not os.access(f"{path}/", os.F_OK):  # nor a directory
            return path
    return None


def _has_plain_output(task: TaskPlan, cwd: str, mounts: Mounts) -> bool:
    """Return whether the task's output has no labels, and is kept or goes to new local files."""
    for sink in task["stdout"], task["stderr"]:
        if sink["label"]:
            return False
        if not sink["kept"]:
            path = os.path.join(cwd, sink["path"])
            # One that exists may be a FIFO, or so large that truncating it takes seconds.
            if not mounts.is_local(path) or os.access(path, os.F_OK):
                return False
    return True


def _unpack(directory: str, files: list[tuple[str, int, str, int | None]]) -> None:
    """Make the jobspec's files in the part's temporary directory."""
    try:
        # Links come last, so that no file is written through one.
        for name, mode, data, _ in sorted(files, key=lambda file: stat.S_ISLNK(file[1])):
            path = Path(directory, name)
            if not path.parent.resolve().is_relative_to(Path(directory).resolve()):
                raise LaunchError(f"the file {name!r} lies outside the job's temporary directory")
            path.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISDIR(mode):
                path.mkdir(exist_ok=True)
            elif stat.S_ISLNK(mode):
                path.symlink_to(os.fsdecode(binascii.a2b_base64(data)))
            else:
                path.write_bytes(binascii.a2b_base64(data))
        # Deepest first, since a directory's mode may shut us out of it.
        for name, mode, _, mtime in sorted(files, key=lambda file: file[0], reverse=True):
            if mtime is not None:
                os.utime(Path(directory, name), (mtime, mtime), follow_symlinks=False)
            if not stat.S_ISLNK(mode):
                Path(directory, name).chmod(mode & 0o777)
    except OSError as error:
        # All that is named here was made here, so only a cleaner can have taken it away.
        if error.errno == errno.ENOENT or not os.path.isdir(directory):
            error.errno = CLEANED
        shutil.rmtree(directory, ignore_errors=True)  # Or the disk would seem to have been full.
        raise UnpackError(f"cannot unpack the file {name!r}: {error.strerror}") from error
    except RuntimeError as error:
        raise LaunchError(f"cannot unpack the file {name!r}: its links form a loop") from error


def _mend_directories(environment: dict[str, str], job_tmpdir: str) -> None:
    """Mend variables that name directories of the submitter's machine, which this one may lack."""
    if (runtime := environment.get("XDG_RUNTIME_DIR")) and not _is_usable(runtime):
        del environment["XDG_RUNTIME_DIR"]
    if not (wanted := environment.get("TMPDIR")) or _is_usable(wanted):
        return
    # It is made, as by Slurm and Flux. But nobody would remove another job's.
    if "/skerry-job-" not in wanted:
        with contextlib.suppress(OSError):
            os.mkdir(wanted, 0o700)
    if not _is_usable(wanted):
        for name in "TMPDIR", "TMP", "TEMP", "TEMPDIR":
            if environment.get(name) == wanted:
                environment[name] = job_tmpdir


def _is_usable(directory: str) -> bool:
    return os.access(f"{directory}/", os.W_OK | os.X_OK)
