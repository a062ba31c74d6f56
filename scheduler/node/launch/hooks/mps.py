"""GPU shares: tells each task its size, and caps it through NVIDIA's Multi-Process Service.

By default a job gets servers of its own, which its shepherd starts. With `--mps`, a user's shares
go through one server, so that their kernels overlap, and this module keeps its control daemon.
There is one for each user and GPU. One server would make a second user wait for the first to
finish, and would stay on GPUs that have been given out whole.

The matcher keeps a GPU's shares within what one server takes. It does not see a share's tasks, nor
the jobs of a nested instance, so those that would be too many get a further daemon.
"""

import asyncio
import ctypes
import json
import logging
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.inventory import MPS_CLIENTS, Inventory
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.model.views.nodes import Enforced
from skerry.scheduler.node.launch import layout
from skerry.scheduler.node.launch.binding import Device, devices_of
from skerry.scheduler.node.launch.environment import set_defaults
from skerry.scheduler.node.shepherd import linux
from skerry.scheduler.node.shepherd.mps import SHORT_NAME, answers, control_variables
from skerry.scheduler.node.shepherd.protocol import Plan, TaskPlan

log = logging.getLogger(__name__)

SIZE_VARIABLE = "SKERRY_GPU_MEMORY"
_MEMORY_CAP = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
_THREAD_CAP = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_BESIDE_THE_POOL = 1 << 30  # bytes of a share for the CUDA context and the libraries
_OWN_SERVER = 128 << 20  # bytes of a share for the job's own server, which took 66 MB on an H100
_RECORD_VERSION = 1
_SWEEP_EVERY = 2.0  # seconds; an idle server holds GPU memory
_LONGEST_PARENT = 50  # bytes; a socket's whole path may have 107
PROGRAM = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
NO_MPS = "/dev/null"  # as a pipe directory: nobody can listen below it
_TIMEOUT = 8.0  # seconds; it may be busy starting a server
_TRUSTED_FOR = 1.0  # seconds after an answer, so that a burst of launches asks once
_CHECK_EVERY = 60.0  # each question adds to its log
_SYS_PIDFD_OPEN = 434
# A prefix for a task's command, which holds the task back until MPS is ready for it.
# It becomes the task once the path $2 exists, or is gone if $1 is "!". The file $3 may say why not.
# Unlike dash, bash passes on variables of any name; with -p and --norc it obeys none of them.
_GATE = (
    "/bin/bash",
    "--norc",
    "-pc",
    '(n=0; until test $1 -e "$2"; do'
    ' if [ -s "$3" ]; then command -p cat "$3"; exit 1; fi;'
    ' if ((++n > 1500)); then echo "skerry: MPS did not get ready"; exit 1; fi;'
    ' command -p sleep 0.02; done) >&2 || exit 126; shift 3; exec -- "$@"',
    "skerry",
)


class MpsError(SkerryError):
    """MPS cannot be started, or has no room for a task."""


class ControlDaemon:
    """One MPS control daemon, which serves one user on one set of GPUs. Its directory holds:

    pipe/    the user's own: the daemon's sockets
    old-N/   the same, of a daemon that was replaced
    log      what the daemon printed
    ready    there while the daemon is known to answer
    failed   why it could not be started
    """

    def __init__(self, uid: int, gpus: Sequence[str], directory: Path, sessions: list[int]) -> None:
        self.uid, self.gpus = uid, tuple(gpus)
        self.directory, self.pipe = directory, directory / "pipe"
        # The pid of each daemon started here, newest last. An older one may still have clients.
        self.sessions = sessions
        self.jobs: Counter[int] = Counter()  # those that may still use it, with their tasks
        self.failure: str | None = None
        self._answered = 0.0
        self._check_due = asyncio.Event()
        self._lock = asyncio.Lock()

    def recheck(self) -> None:
        """Hold new tasks back until the daemon has answered again."""
        if time.monotonic() - self._answered > _TRUSTED_FOR:
            self._unmark()
            self._check_due.set()

    async def keep(self, started: Callable[[], Awaitable[None]]) -> None:
        """Keep a daemon running until cancelled, and call `started` after each start."""
        while True:
            self._check_due.clear()
            try:
                await asyncio.shield(self.ensure(started))
            except MpsError as error:
                log.error("%s", error)
            await self._until_check_due()

    async def ensure(self, started: Callable[[], Awaitable[None]]) -> None:
        async with self._lock:
            try:
                if not await self._answers():
                    self._unmark()
                    await asyncio.to_thread(self._start)
                    await started()
                    await self._await_answer()
                (self.directory / "ready").touch()
            except (OSError, KeyError, MpsError) as error:
                self.failure = f"cannot start {PROGRAM}: {error}"
                with suppress(OSError):
                    (self.directory / "failed").write_text(f"skerry: {self.failure}\n", "utf-8")
                    (self.directory / "failed").chmod(0o644)
                raise MpsError(self.failure) from None
            self.failure, self._answered = None, time.monotonic()

    async def let_tasks_in(self, started: Callable[[], Awaitable[None]]) -> None:
        """Give an answer to any task that is held back, as nobody else will."""
        if not (self.directory / "ready").exists():
            with suppress(MpsError):
                await self.ensure(started)

    async def stop(self) -> None:
        """End the daemon and its servers, which must have no clients."""
        async with self._lock:
            await asyncio.to_thread(self._destroy)

    def _unmark(self) -> None:
        for name in ("ready", "failed"):
            (self.directory / name).unlink(missing_ok=True)

    async def _until_check_due(self) -> None:
        """Return when the daemon dies, a launch wants it checked, or a check is due."""
        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            if not self.failure:
                try:  # A Python that was built for an old C library lacks `os.pidfd_open`.
                    call = map(ctypes.c_long, (_SYS_PIDFD_OPEN, self.sessions[-1], 0))
                    death = linux.checked(linux.libc.syscall(*call))
                except ProcessLookupError:
                    return
                except OSError:  # a kernel before 5.3: the checks will notice
                    pass
                else:
                    stack.callback(os.close, death)
                    loop.add_reader(death, self._check_due.set)
                    stack.callback(loop.remove_reader, death)
            stack.callback(loop.call_later(_CHECK_EVERY, self._check_due.set).cancel)
            await self._check_due.wait()

    def _is_running(self) -> bool:
        return bool(self.sessions) and _session_of(self.sessions[-1]) == self.sessions[-1]

    async def _answers(self) -> bool:
        return self._is_running() and await asyncio.to_thread(
            lambda: answers(PROGRAM, _TIMEOUT, **self._as_its_user())
        )

    async def _await_answer(self) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while not await self._answers():
            if not self._is_running():
                said = (self.directory / "log").read_text("utf-8", "replace").strip()
                raise MpsError(said.rpartition("\n")[2] or "it exited without a word")
            if time.monotonic() > deadline:
                raise MpsError(f"it did not answer within {_TIMEOUT:g} s")
            await asyncio.sleep(0.02)

    def _start(self) -> None:
        self.directory.mkdir(mode=0o700, exist_ok=True)
        # A cleaner may have removed it from /tmp, and someone else taken its name.
        if self.directory.lstat().st_uid != os.geteuid():
            raise MpsError(f"{self.directory} belongs to another user")
        self.directory.chmod(0o711)
        if self.sessions:
            log.warning("the MPS daemon of %s is dead or stuck; starting another", self.gpus[0])
            # It is not killed, as its clients would fail. They need no path to stay connected.
            with suppress(FileNotFoundError):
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

    def _as_its_user(self) -> dict[str, Any]:
        environment = search_paths() | control_variables(str(self.pipe), ",".join(self.gpus))
        how: dict[str, Any] = {"cwd": "/", "env": environment}
        if self.uid != os.geteuid():
            user = pwd.getpwuid(self.uid)
            groups = os.getgrouplist(user.pw_name, user.pw_gid)
            how |= {"user": self.uid, "group": user.pw_gid, "extra_groups": groups}
        return how

    def _destroy(self) -> None:
        # Asking a stuck daemon to quit would wait for ever.
        deadline = time.monotonic() + _TIMEOUT
        while (pids := _members(self.sessions)) and time.monotonic() < deadline:
            for pid in pids:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)
        shutil.rmtree(self.directory, ignore_errors=True)


class Mps:
    """The hook for GPU shares, and the keeper of the control daemons that `--mps` enables."""

    def __init__(
        self, state: Path, runtime: Path, inventory: Inventory, *, is_real: bool, enabled: bool
    ) -> None:
        self._record, self._runtime_dir = state / "mps.json", runtime.absolute()
        self._uuids = [gpu.uuid for gpu in inventory.gpus if gpu.vendor == "nvidia" and gpu.uuid]
        self._enabled = enabled and is_real
        self._is_watched = is_real and bool(inventory.nvidia_driver)
        self._program = shutil.which(PROGRAM) if self._is_watched else None
        self._running: dict[ControlDaemon, asyncio.Task[None]] = {}
        self._stopping: dict[ControlDaemon, asyncio.Task[None]] = {}
        self._saving = asyncio.Lock()
        self._held: Callable[[], Collection[int]] | None = None

    async def open(self) -> None:
        """Take over the daemons that were left running. Raises MpsError if MPS does not work."""
        if self._enabled:
            await self._try_out()
        for control in await asyncio.to_thread(self._load):
            self._running[control] = asyncio.create_task(control.keep(self._save))

    async def sweep(self, held: Callable[[], Collection[int]]) -> None:
        """End each daemon after its jobs, until cancelled. `held` lists the jobs with shares."""
        self._held = held
        sharing = held()
        for control in self._running:
            for job in sharing:  # any of them may use a daemon that was taken over
                control.jobs.setdefault(job, 0)
        while self._enabled or self._running:
            self._retire_idle()
            await asyncio.sleep(_SWEEP_EVERY)

    def apply(self, plan: Plan, launch: NodeLaunch) -> None:
        grant, inventory = launch.grant, launch.host.inventory
        for environment in plan["environments"]:
            # One that was submitted from a share has caps that are not its own.
            if environment.pop(SIZE_VARIABLE, None) and environment.pop(_MEMORY_CAP, None):
                if environment.get(PIPE_VARIABLE) != NO_MPS:  # which only the user would put there
                    environment.pop(PIPE_VARIABLE, None)
                environment.pop(_THREAD_CAP, None)
        if grant.gpu_shares:
            self._divide(plan, launch)
        if inventory.gpus and any(gpu.vendor == "nvidia" for gpu in inventory.gpus):
            for task in plan["tasks"]:
                set_defaults(plan, task, {PIPE_VARIABLE: NO_MPS})
        if self._running or self._stopping:
            self._vacate(plan, layout.whole(grant).gpus, inventory)

    def sessions_on(self, gpu: str) -> list[int]:
        """Return the sessions in which Skerry's servers run on the GPU of this UUID."""
        controls = (*self._running, *self._stopping)
        return [session for one in controls if gpu in one.gpus for session in one.sessions]

    def describe(self) -> Enforced:
        """Return how shares are held to their size on this node."""
        if not self._enabled:
            if not self._is_watched:
                return {"enforced": False, "how": "only real NVIDIA GPUs are watched"}
            how = "a job that takes more than its share is killed"
            if self._program:
                return {"enforced": True, "how": f"MPS caps each process, and {how}"}
            return {"enforced": True, "how": f"{how}; a cap would need {PROGRAM} on PATH"}
        if failure := next((one.failure for one in self._running if one.failure), None):
            return {"enforced": False, "how": f"shares fail to start: {failure}"}
        return {"enforced": True, "how": "MPS caps each share's memory and threads"}

    async def close(self) -> None:
        """Stop the idle control daemons. Those in use stay for the next Skerry daemon."""
        had_any = self._running or self._stopping
        self._retire_idle()
        for control, task in self._running.items():
            task.cancel()
            await control.let_tasks_in(self._save)
        await asyncio.gather(*self._stopping.values())
        if had_any:
            await self._save()

    async def _try_out(self) -> None:
        if not self._uuids:
            raise MpsError("--mps needs an NVIDIA GPU, and this node offers none")
        if not shutil.which(PROGRAM):
            raise MpsError(f"--mps needs {PROGRAM} on PATH; it comes with NVIDIA's driver")
        control = self._create(os.geteuid(), self._uuids[:1])
        try:
            await control.ensure(lambda: asyncio.sleep(0))
        finally:
            await control.stop()

    def _divide(self, plan: Plan, launch: NodeLaunch) -> None:
        """Size and cap each task that sees a share. Those that see one share divide it."""
        grant, inventory = launch.grant, launch.host.inventory
        seen = [devices_of(task, grant, inventory) for task in plan["tasks"]]
        users = Counter(device.gpu.id for devices in seen for device in devices)
        split = {gpu: size // users[gpu] for gpu, size in grant.gpu_shares if users[gpu]}
        for control in self._running:
            control.jobs.pop(launch.key.job, None)  # of an earlier attempt
        clients: Counter[str] = Counter()  # of the job's own servers, by their GPUs
        for task, devices in zip(plan["tasks"], seen, strict=True):
            if not any(device.gpu.id in split for device in devices):
                continue
            sizes = {one: split.get(one.gpu.id, _memory(one)) for one in devices}
            listed = ",".join(map(str, sizes.values()))
            task["variables"] = task["variables"] | {SIZE_VARIABLE: listed}
            _tell_frameworks(plan, task, {one: sizes[one] for one in sizes if one.gpu.id in split})
            nvidia = {one: size for one, size in sizes.items() if one.gpu.vendor == "nvidia"}
            if not any(one.gpu.id in split for one in nvidia):
                continue
            if self._enabled:
                self._cap(task, launch, nvidia)
            elif self._program and PIPE_VARIABLE not in plan["environments"][task["environment"]]:
                room = {one: size - _OWN_SERVER for one, size in nvidia.items()}
                _cap_alone(plan, task, room, self._program, clients)

    def _cap(self, task: TaskPlan, launch: NodeLaunch, sizes: dict[Device, int]) -> None:
        uuids = tuple(str(one.uuid) for one in sizes)
        # CUDA takes one percentage for all of a process's GPUs.
        percentage = max(100 * size // (_memory(one) or size or 1) for one, size in sizes.items())
        control = self._control(launch, sizes)
        control.jobs[launch.key.job] += 1
        control.recheck()
        task["variables"] |= {
            "CUDA_VISIBLE_DEVICES": ",".join(uuids),
            PIPE_VARIABLE: str(control.pipe),
            _MEMORY_CAP: _memory_cap(sizes),
            _THREAD_CAP: str(min(100, max(1, percentage))),
        }
        # A client that finds no daemon runs uncapped, and says nothing.
        task["argv"][:0] = *_GATE, "", f"{control.directory}/ready", f"{control.directory}/failed"

    def _control(self, launch: NodeLaunch, devices: Collection[Device]) -> ControlDaemon:
        """Return a control daemon with room for another task, which may be a new one."""
        wanted = launch.uid, tuple(str(one.uuid) for one in devices)
        held = self._held() if self._held else ()
        found = None
        for control in self._running:
            tasks = [n for job, n in control.jobs.items() if job in held or job == launch.key.job]
            if (control.uid, control.gpus) == wanted and sum(tasks) < MPS_CLIENTS:
                found = found or control
            elif tasks:
                _check_room_beside(control, launch.uid, devices)
        if not found:
            found = self._create(*wanted)
            self._running[found] = asyncio.create_task(found.keep(self._save))
        return found

    def _create(self, uid: int, gpus: Sequence[str]) -> ControlDaemon:
        # Other users cannot enter the runtime directory.
        parent, own = Path("/tmp"), self._runtime_dir
        with suppress(OSError):  # A logout may have removed it, and anyone may take a name in /tmp.
            if uid == os.geteuid() == own.lstat().st_uid and len(bytes(own)) <= _LONGEST_PARENT:
                parent = own
        try:
            made = tempfile.mkdtemp(prefix="skerry-mps-", dir=parent)
        except OSError as error:
            raise MpsError(f"cannot make a pipe directory for MPS: {error}") from None
        return ControlDaemon(uid, gpus, Path(made), [])

    def _vacate(self, plan: Plan, granted: int, inventory: Inventory) -> None:
        """Clear the job's GPUs of idle servers. One in exclusive mode admits nobody until then."""
        gpus = [gpu for gpu in inventory.gpus if granted >> gpu.id & 1]
        self._retire_idle(lambda control: any(gpu.uuid in control.gpus for gpu in gpus))
        for control in self._stopping:
            if any(gpu.exclusive_process and gpu.uuid in control.gpus for gpu in gpus):
                for task in plan["tasks"]:
                    task["argv"][:0] = *_GATE, "!", str(control.directory), ""

    def _retire_idle(self, chosen: Callable[[ControlDaemon], bool] = lambda _: True) -> None:
        if not self._held:  # the jobs have not been recovered
            return
        held = self._held()
        for control in list(filter(chosen, self._running)):
            control.jobs = Counter({job: n for job, n in control.jobs.items() if job in held})
            if not control.jobs:
                self._running.pop(control).cancel()
                self._stopping[control] = asyncio.create_task(self._stop(control))

    async def _stop(self, control: ControlDaemon) -> None:
        await control.stop()
        await self._save(without=control)
        del self._stopping[control]

    def _load(self) -> list[ControlDaemon]:
        try:
            record = json.loads(self._record.read_bytes())
            if (record["version"], record["boot"]) != (_RECORD_VERSION, linux.boot_id()):
                return []
            daemons = record["daemons"]
            return [ControlDaemon(uid, gpus, Path(path), pids) for uid, gpus, path, pids in daemons]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("cannot take over the MPS daemons in %s: %r", self._record, error)
            return []

    async def _save(self, without: ControlDaemon | None = None) -> None:
        async with self._saving:
            controls = [one for one in (*self._running, *self._stopping) if one is not without]
            daemons = [(one.uid, one.gpus, str(one.directory), one.sessions) for one in controls]
            record = {"version": _RECORD_VERSION, "boot": linux.boot_id(), "daemons": daemons}
            try:
                await asyncio.to_thread(self._write, json.dumps(record))
            except OSError as error:
                log.warning("cannot record the MPS daemons in %s: %s", self._record, error)

    def _write(self, text: str) -> None:
        draft = self._record.with_suffix(".new")
        draft.write_text(text, "utf-8")
        draft.replace(self._record)


def _cap_alone(
    plan: Plan, task: TaskPlan, sizes: dict[Device, int], program: str, clients: Counter[str]
) -> None:
    """Make the task a client of a server of the job's own, and count it in `clients`."""
    if any(one.slice or not one.uuid for one in sizes):
        return
    gpus = ",".join(str(one.uuid) for one in sizes)
    clients[gpus] += 1
    name = f"{list(clients).index(gpus)}-{(clients[gpus] - 1) // MPS_CLIENTS}"
    directory = f"{plan['tmpdir']}/.mps-{name}"
    own = plan.setdefault("mps", {"program": program, "environment": search_paths(), "servers": {}})
    own["servers"][directory] = gpus
    task["variables"] |= {PIPE_VARIABLE: directory, _MEMORY_CAP: _memory_cap(sizes)}
    # A server numbers its GPUs from 0, and CUDA without one numbers all. UUIDs suit both.
    if task["variables"]["CUDA_VISIBLE_DEVICES"] != ",".join(map(str, range(len(sizes)))):
        task["variables"]["CUDA_VISIBLE_DEVICES"] = gpus


def _memory_cap(sizes: Mapping[Device, int]) -> str:
    """Return the cap by ordinal, which the server has too. Some drivers ignore one by UUID."""
    return ",".join(f"{n}={max(1, size >> 20)}M" for n, size in enumerate(sizes.values()))


def _tell_frameworks(plan: Plan, task: TaskPlan, sizes: Mapping[Device, int]) -> None:
    """Limit JAX and TensorFlow, which take most of a GPU at once. Each has one limit for all."""
    pools = {one: max(size - _BESIDE_THE_POOL, size // 2) for one, size in sizes.items()}
    fraction = min(pool / _memory(one) for one, pool in pools.items())
    values = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_PER_DEVICE_MEMORY_LIMIT_MB": str(max(1, min(pools.values()) >> 20)),
    }
    # JAX refuses to start if it has both of its names for this.
    if "XLA_CLIENT_MEM_FRACTION" not in plan["environments"][task["environment"]]:
        values["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.6f}"
    set_defaults(plan, task, values)


def _check_room_beside(control: ControlDaemon, uid: int, devices: Collection[Device]) -> None:
    """Refuse a second server in exclusive mode, where CUDA would fail with no word of why."""
    for one in devices:
        if one.gpu.exclusive_process and one.uuid in control.gpus:
            whose = "the shares of another user"
            if control.uid == uid:
                is_full = control.gpus == tuple(each.uuid for each in devices)
                whose = f"{MPS_CLIENTS} tasks" if is_full else "the shares of another set of GPUs"
            raise MpsError(
                f"GPU {one.gpu.id} admits one MPS server, being in exclusive-process mode, and has "
                f"one for {whose}; submit again when those have ended, or have the GPU put in the "
                "default compute mode"
            )


def _memory(device: Device) -> int:
    return (device.slice or device.gpu).memory or 0


def search_paths() -> dict[str, str]:
    """Return what a control daemon needs to find its server and the driver."""
    return {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}


def _members(sessions: list[int]) -> dict[int, int]:
    """Return the daemons and servers that live in these sessions, each with its session."""
    return {pid: its for pid in linux.all_pids() if (its := _session_of(pid)) in sessions}


def _session_of(pid: int) -> int:
    """Return a live MPS process's session, or 0 for any other: a pid may have been reused."""
    with suppress(OSError):
        if (found := linux.look_up(pid)) and found.name == SHORT_NAME and not found.dead:
            return os.getsid(pid)
    return 0


def gate_of(argv: list[str]) -> list[str]:
    """Return the words at the start of a command that wait for MPS, and belong on the host."""
    if tuple(argv[: len(_GATE)]) != _GATE:
        return []
    own = len(_GATE) + 3
    return argv[:own] + gate_of(argv[own:])
