"""Starting a part's tasks. They inherit the directory, CPUs and limits of whoever starts them.

The shepherd starts them itself when nothing can make it wait. Otherwise it forks a *starter*, which
may block as long as it likes. When the starter exits, its tasks become the shepherd's children.

Each task is made by the C library's posix_spawn, which can have it born in a v2 cgroup: to move a
process there can take 20 ms. Only limits that are too harsh for the caller to take on itself need a
fork before the exec.
"""

import binascii
import contextlib
import ctypes
import errno
import fcntl
import os
import resource
import shutil
import stat
import subprocess
import time
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from . import limits, mps
from .cgroups import Cgroups, PartCgroup, set_oom_score
from .cleanup import WITNESS
from .failure import SHORTAGES, LaunchError, SpawnFailed, UnpackError, spawn_failure, unusable_cpus
from .forking import Mailbox, become, fork
from .linux import IGNORED_SIGNALS, libc, now
from .mounts import Mounts
from .output import Descriptors, Dropped, OutputHelper, Streams
from .protocol import Codec, Plan, TaskPlan

_OWN_CPUS = os.sched_getaffinity(0)
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_MAY_BLOCK = frozenset({"files", "user", "group", "mps"})  # keys of a plan
_DIRECTORY_VARIABLES = "TMPDIR", "XDG_RUNTIME_DIR"
_SETSIGDEF, _SETSID, _SETCGROUP = 0x04, 0x80, 0x100
_Opaque = ctypes.c_uint64 * 64  # larger than posix_spawn's structures, and than a signal set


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


class Spawner:
    """Starts one part's tasks. It posts what happens as events, since it may run in a starter."""

    def __init__(
        self,
        plan: Plan,
        streams: Streams,
        rlimits: limits.Limits,
        cgroup: PartCgroup | None,
        cgroups: Cgroups,
    ) -> None:
        self._plan, self._streams, self._rlimits = plan, streams, rlimits
        self._cgroup, self._cgroups, self._oom_guard = cgroup, cgroups, cgroups.oom_guard
        self._oom_score = self._oom_guard.score_for(cgroup)
        self._umask = plan.get("umask", limits.UMASK)

    def can_run_in_place(self, mounts: Mounts) -> bool:
        """Whether nothing can block the shepherd, or have it killed for want of memory."""
        plan, cwd, tasks = self._plan, self._plan["cwd"], self._plan["tasks"]
        if not _MAY_BLOCK.isdisjoint(plan) or len(tasks) > limits.FEW_TASKS:
            return False
        named = (one.get(key) for one in plan["environments"] for key in _DIRECTORY_VARIABLES)
        return (
            all(map(mounts.is_local, [cwd, *(_absolute(path, cwd) for path in named if path)]))
            and all(_has_plain_streams(task, cwd, mounts) for task in tasks)
            and all(_has_local_program(task, plan, mounts) for task in tasks)
            and (not self._cgroup or self._oom_guard.can_visit(self._cgroup, len(tasks)))
        )

    def run_in_place(self, post: Post) -> None:
        """Starts the tasks from the shepherd, which visits those cgroups that they must inherit."""
        cgroup, tasks = self._cgroup, self._plan["tasks"]
        birthplace = cgroup.birthplace_of(tasks) if cgroup else ""
        if birthplace and self._cgroups.spawns_directly is None:
            self._cgroups.spawns_directly = can_spawn_into(birthplace)
        birthplace = birthplace if self._cgroups.spawns_directly else ""
        set_oom_score(self._oom_score)
        try:
            descriptors = self._prepare()
            try:
                if cgroup:
                    cgroup.enter(but=birthplace)
                self._start_each(descriptors, post, birthplace)
            finally:
                if cgroup:
                    cgroup.leave(but=birthplace)
        except Exception as error:
            post(spawn_failure(error))
        finally:
            set_oom_score(None if self._oom_score is None else self._oom_guard.own_score)
            os.chdir("/")
            if cgroup or tasks[0]["cpus"]:
                _unpin()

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

    def _run_as_starter(self, mailbox: Mailbox[Event]) -> None:
        plan, streams, post = self._plan, self._streams, mailbox.post
        os.setsid()
        streams.take_channels()  # The shepherd copies those.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 8 * (len(plan["tasks"]) + 2) > soft:  # The tasks get the soft limit back.
            self._rlimits = limits.apply({resource.RLIMIT_NOFILE: hard}) | self._rlimits
        set_oom_score(self._oom_score)
        if self._cgroup:
            self._cgroup.enter()
        if "user" in plan:
            streams.give_to(plan["user"])
        if not become(plan.get("user"), name := plan.get("group")):
            post(Note(f"it may not take the group {name!r} here, so its files get the usual one"))
        if lack := _probe(plan):
            post(Lacking(lack))
            return
        descriptors = self._prepare()
        if channels := streams.take_channels():
            post(HelperForked(OutputHelper(channels, post).fork(mailbox.fd)))
        self._start_each(descriptors, post)

    def _prepare(self) -> list[Descriptors]:
        """Enters the working directory, and returns the descriptors that each task inherits."""
        plan = self._plan
        if "files" in plan:
            _unpack(plan["tmpdir"], plan["files"])
        try:
            os.chdir(plan["cwd"])
        except OSError as error:
            note = f"cannot enter the working directory {plan['cwd']!r}: {error.strerror}"
            raise LaunchError(note) from error
        for environment in plan["environments"]:
            _mend_directories(environment, plan["tmpdir"])
        with limits.umask(self._umask):
            return self._streams.open()

    def _start_each(self, descriptors: list[Descriptors], post: Post, birthplace: str = "") -> None:
        plan, tasks = self._plan, self._plan["tasks"]
        # All of the CPUs are checked before any task starts.
        if pinned := {cpu for task in tasks for cpu in task["cpus"] or ()}:
            _pin(pinned)
        if "mps" in plan and (why := mps.start(plan["mps"])):
            post(Note(f"its share of a GPU is watched, but not capped, for want of MPS: {why}"))
        for task, streams in zip(tasks, descriptors, strict=True):
            if task["cpus"] and pinned != set(task["cpus"]):
                _pin(pinned := set(task["cpus"]))
            moment = time.time(), now()
            environment = plan["environments"][task["environment"]] | task["variables"]
            with limits.umask(self._umask):
                pid = _Task(task["argv"], environment, streams, self._rlimits, birthplace).start()
            post(TaskSpawned(pid, task["rank"], *moment))


class _Task(NamedTuple):
    argv: list[str]
    environment: dict[str, str]
    streams: Descriptors
    rlimits: limits.Limits
    birthplace: str = ""  # a v2 cgroup; a task that is born there never has to be moved

    def start(self) -> int:
        """Starts the task as a session's leader, and returns its pid."""
        path = _find(self.argv[0], self.environment)
        try:
            try:
                return self._execute(path)
            except OSError as error:
                if error.errno != errno.ENOEXEC or not _is_text(path):
                    raise
                # As execvp does for a script with no #! line.
                return self._replace(argv=["sh", path, *self.argv[1:]])._execute("/bin/sh")
        except FileNotFoundError as error:
            why = "its interpreter was not found (check its #! line and line ends)"
            raise LaunchError(f"cannot run {path!r}: {why}", 127) from error
        except OSError as error:
            raise LaunchError(f"cannot run {path!r}: {error.strerror}", 126) from error

    def _execute(self, path: str) -> int:
        # Only a spawn can put it into a cgroup, and whoever names one has looked at the limits.
        if self.rlimits and not self.birthplace and limits.are_harsh(self.rlimits):
            return self._fork_and_execute(path)
        return self.spawn(path)

    def spawn(self, path: str) -> int:
        arguments = _strings(self.argv)
        variables = _strings(list(map("=".join, self.environment.items())))
        attributes, actions, pid = _attributes(bool(self.birthplace)), _Opaque(), ctypes.c_int()
        fd = os.open(self.birthplace, os.O_RDONLY) if self.birthplace else -1
        try:
            if fd >= 0:
                _check(libc.posix_spawnattr_setcgroup_np(attributes, fd))
            _check(libc.posix_spawn_file_actions_init(actions))
            for number, stream in self.streams.items():
                if stream != number:
                    _check(libc.posix_spawn_file_actions_adddup2(actions, stream, number))
            call = ctypes.byref(pid), os.fsencode(path), actions, attributes, arguments, variables
            own_limits = limits.apply(self.rlimits)
            try:
                code = libc.posix_spawn(*call)
            finally:
                limits.apply(own_limits)
            _check(code)
        finally:
            libc.posix_spawn_file_actions_destroy(actions)
            if fd >= 0:
                os.close(fd)
        return pid.value

    def _fork_and_execute(self, path: str) -> int:
        others = {number: fd for number, fd in self.streams.items() if number > 2}

        def prepare_child() -> None:
            for number, fd in others.items():
                os.dup2(fd, number)
            limits.apply(self.rlimits)

        # Each number must be in use here, or Popen could take it for its own pipe.
        fillers = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, number) for number, fd in others.items()]
        try:
            child = subprocess.Popen(
                self.argv,
                executable=path,
                env=self.environment,
                stdin=self.streams[0] or None,
                stdout=self.streams[1],
                stderr=self.streams[2],
                pass_fds=list(others),
                start_new_session=True,
                preexec_fn=prepare_child,
            )
        finally:
            for fd in fillers:
                os.close(fd)
        child.returncode = 0  # or Popen would reap it, and the shepherd never learn its status
        return child.pid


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
    """Whether a task can be born in a v2 cgroup; None if a shortage keeps us from knowing.

    It takes glibc 2.39 and Linux 5.7, and a container's seccomp filter may forbid it.
    """
    if not hasattr(libc, "posix_spawnattr_setcgroup_np"):
        return False
    try:
        _Task(["none"], {}, {}, {}, cgroup).spawn("/dev/null/none")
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


def _unpin() -> None:
    try:
        os.sched_setaffinity(0, _OWN_CPUS)
    except OSError:  # all of them have been taken away
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))


@lru_cache(maxsize=256)
def _candidates(program: str, search_path: str | None) -> tuple[str, ...]:
    """Returns where a program is looked for, in order."""
    if "/" in program:
        return (program,)
    directories = (_DEFAULT_PATH if search_path is None else search_path).split(":")
    return tuple(f"{directory or '.'}/{program}" for directory in directories)


def _is_program(path: str) -> bool:
    return os.access(path, os.X_OK) and not os.access(f"{path}/", os.F_OK)  # nor a directory


def _find(program: str, environment: dict[str, str]) -> str:
    paths = _candidates(program, environment.get("PATH"))
    for path in paths:
        if _is_program(path):
            return path
    for path in paths:
        if os.access(path, os.F_OK):
            raise LaunchError(f"{path!r} is not an executable file", 126)
    where = "" if "/" in program else " in the job's PATH"
    raise LaunchError(f"the program {program!r} was not found{where}", 127)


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
    return any(map(_is_program, takewhile(mounts.is_local, paths)))


@lru_cache(maxsize=256)
def _absolute_candidates(program: str, search_path: str | None, cwd: str) -> tuple[str, ...]:
    return tuple(_absolute(path, cwd) for path in _candidates(program, search_path))


def _absolute(path: str, cwd: str) -> str:
    return path if path.startswith("/") else f"{cwd}/{path}"


def _probe(plan: Plan) -> str:
    """Returns what the node lacks for this part, if anything."""
    if "probe" not in plan:
        return ""
    environment = plan["environments"][plan["tasks"][0]["environment"]]
    done = subprocess.run(plan["probe"], env=environment, capture_output=True)
    return done.stdout.decode(errors="replace").strip()


def _unpack(directory: str, files: list[tuple[str, int, str, int | None]]) -> None:
    """Makes the jobspec's files in the part's temporary directory."""
    try:
        # Links come last, so that no file is written through one.
        for name, mode, data, _ in sorted(files, key=lambda file: stat.S_ISLNK(file[1])):
            path = Path(directory, name)
            if not path.parent.resolve().is_relative_to(Path(directory).resolve()):
                raise LaunchError(f"the file {name!r} lies outside the job's temporary directory")
            _create(path, mode, binascii.a2b_base64(data))
        # Deepest first, since a directory's mode may shut us out of it.
        for name, mode, _, mtime in sorted(files, key=lambda file: file[0], reverse=True):
            if mtime is not None:
                os.utime(Path(directory, name), (mtime, mtime), follow_symlinks=False)
            if not stat.S_ISLNK(mode):
                Path(directory, name).chmod(mode & 0o777)
    except OSError as error:
        shutil.rmtree(directory, ignore_errors=True)  # Or the disk would seem to have been full.
        raise UnpackError(f"cannot unpack the file {name!r}: {error.strerror}") from error
    except RuntimeError as error:
        raise LaunchError(f"cannot unpack the file {name!r}: its links form a loop") from error


def _create(path: Path, mode: int, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(mode):
        path.mkdir(exist_ok=True)
    elif stat.S_ISLNK(mode):
        path.symlink_to(os.fsdecode(data))
    else:
        path.write_bytes(data)


def _mend_directories(environment: dict[str, str], job_tmpdir: str) -> None:
    """Mends variables that name directories of the submitter's machine, which this one may lack."""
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
