"""Runs each task of a job that names an image in a container of Podman, Docker or Apptainer.

The task becomes the runtime's client, which starts as the job's user like any other task, and so
can do only what that user could. This must be the last launch hook: it moves the job's environment
into the container, and gives the client one of its own.

Every value is joined to its option by "=", and the image follows "--", so that nothing from a
jobspec can be read as an option. Containers are probed for, removed, paused and pinned by shell
scripts, since the job's user may be unable to run our Python. Whatever varies is an argument.
"""

import grp
import json
import os
import posixpath
import pwd
import re
import resource
import shutil
from contextlib import suppress
from pathlib import Path

from skerry.jobspec import idset, jobid
from skerry.jobspec.environment import is_utf8
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Container
from skerry.scheduler.model.inventory import Gpu, Inventory
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.accounts import account
from skerry.scheduler.node.launch import pmi
from skerry.scheduler.node.launch.binding import devices_of
from skerry.scheduler.node.launch.containment import claims_of, shared_limits
from skerry.scheduler.node.launch.hooks.mps import NO_MPS, PIPE_VARIABLE, gate_of
from skerry.scheduler.node.launch.plan import add_file
from skerry.scheduler.node.shepherd.cleanup import WITNESS
from skerry.scheduler.node.shepherd.limits import UMASK
from skerry.scheduler.node.shepherd.linux import boot_id
from skerry.scheduler.node.shepherd.protocol import Plan, TaskPlan

_RUNTIMES = "podman", "docker", "apptainer"  # in order of preference
_CLIENT_SETTINGS = re.compile(
    r"(XDG|DOCKER|CONTAINERS|REGISTRY|APPTAINER)_.*|TMPDIR|(?i:(https?|no)_proxy)"
)
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LONGEST_LINE = 60_000  # bytes; a runtime reads 64 KiB of a line in a file of variables
_NOT_FOR_APPTAINER = "HOME", "UID", "EUID", "GID"  # it sets these itself
_SITE_HOOKS = "/usr/share/containers/oci/hooks.d"  # Podman's default, which --hooks-dir replaces
_PID_MAX = Path("/proc/sys/kernel/pid_max")
_CGROUP_V2 = Path("/sys/fs/cgroup/cgroup.controllers")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_ID_PREFIX = ".skerry-container-"
# If the runtime fails, there may still be proof that nothing runs: a reboot, or the lack of any id.
# A client writes a container's id down before it starts it. The witness was made beside the ids,
# and tells that they have not merely been deleted.
_REMOVE = f"""
boot=$1 witness=$2; shift 2
is_harmless() {{
    read -r now < {_BOOT_ID} && [ "${{boot:-$now}}" != "$now" ] && return
    for id in "${{witness%/*}}"/{_ID_PREFIX}*; do [ -s "$id" ] && return 1; done
    [ -e "$witness" ]
}}
is_harmless || exec "$@"
timeout --signal=KILL 10 "$@"
exit 0
"""
# The verb fails for a container that ends meanwhile, so what counts is that none is left over. One
# that is only created may be about to start. The processes of a local Podman are the shepherd's.
_SWITCH = """
runtime=$1 program=$2 verb=$3 from=$4; shift 4
if [ "$runtime" = podman ]; then
    is_remote=$("$program" version --format='{{if .Server}}yes{{end}}') || exit
    [ "$is_remote" ] || exit 0
fi
ids=$("$program" ps --quiet --filter=status="$from" "$@") || exit
[ -z "$ids" ] || "$program" "$verb" $ids
[ "$verb" = pause ] && set -- --filter=status=created "$@"
ids=$("$program" ps --all --quiet --filter=status="$from" "$@") && [ -z "$ids" ]
"""
# Any other error is left for the job's own client to meet, and to show.
_PROBE = """
said=$(timeout --kill-after=1 20 "$1" version 2>&1 > /dev/null)
case $?:$said in
    0:* | *"ermission denied"*) ;;
    124:* | *onnect*) echo "Docker's engine does not answer" ;;
esac
"""
# An OCI hook reads the container's state, with its pid, as JSON.
_PIN = """
pid=$(sed -n 's/.*"pid": *\\([0-9][0-9]*\\).*/\\1/p')
exec "$1" --all-tasks --pid --cpu-list "$2" "$pid" > /dev/null
"""


class Containers:
    """The hook. Unless `real`, CPUs, memory and GPUs are another machine's, and are not passed."""

    def __init__(self, *, real: bool, dri: Path = Path("/dev/dri")) -> None:
        self._dri = dri if real else None

    def apply(self, plan: Plan, launch: NodeLaunch) -> None:
        container = launch.jobspec.shell.container
        if not container or not plan["tasks"]:
            return
        runtime, program = _find_runtime(container, launch.host.name)
        inheriting = pmi.into_container(plan, launch, runtime)
        boxes = [_TaskContainer(task, plan, launch, runtime, self._dri) for task in plan["tasks"]]
        client = _client_environment(launch.uid, plan["tmpdir"])
        environments = [_for_image(environment, launch) for environment in plan["environments"]]
        if runtime == "apptainer":
            plan["environments"] = [client | _for_apptainer(each) for each in environments]
            for box in boxes:
                box.wrap([program, *box.apptainer(container)], _for_apptainer(box.variables))
            plan["guest_prefixes"] = ([program, *boxes[0].apptainer(container)],) * 2
            return
        files = [f".skerry-environment-{index}" for index in range(len(environments))]
        rest = [_file_away(plan, *each) for each in zip(files, environments, strict=True)]
        plan["environments"] = [client | each for each in rest]
        for task, box in zip(plan["tasks"], boxes, strict=True):
            passing = [*inheriting, f"--env-file={plan['tmpdir']}/{files[task['environment']]}"]
            passing += [f"--env={name}" for name in rest[task["environment"]] | box.variables]
            run = box.docker() if runtime == "docker" else box.podman()
            inside = [container.image, *_preamble(plan, runtime)]
            box.wrap([program, *run, *passing, "--", *inside], box.variables)
        _spare_the_client(plan, runtime, launch.uid)
        names, enter = [box.name for box in boxes], [program, "exec", "--interactive"]
        plan["guest_prefixes"] = [*enter, names[0]], [*enter, "--tty", "--env=TERM", names[0]]
        plan["cleanup"] = removal(runtime, program, names, plan["tmpdir"])
        if runtime == "docker":
            plan["probe"] = _script(_PROBE, program)
        if runtime == "docker" or launch.uid == 0:  # a user's options need a local Podman
            plan["pause"], plan["unpause"] = pausing(runtime, program, names)


class _TaskContainer:
    """One task's container. `dri` is /dev/dri, or None if the hardware is another machine's."""

    def __init__(
        self, task: TaskPlan, plan: Plan, launch: NodeLaunch, runtime: str, dri: Path | None
    ) -> None:
        self._task, self._plan, self._launch, self._runtime = task, plan, launch, runtime
        grant, inventory = launch.grant, launch.host.inventory
        # Job ids repeat between daemons, but the end of a temporary directory's name does not.
        self.name = f"skerry-{jobid.encode(launch.key.job)}-{task['rank']}-{plan['tmpdir'][-8:]}"
        # NVIDIA's images say "all", which its runtime would obey.
        self.variables = task["variables"] | {"NVIDIA_VISIBLE_DEVICES": "void"}
        self._gpu_options: list[str] = []
        self._cpus, self._memory = "", 0  # any
        devices = devices_of(task, grant, inventory)
        uuids = [device.uuid or "" for device in devices if device.gpu.vendor == "nvidia"]
        if uuids and all(uuids):
            self.variables["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
        if not dri:
            return
        self._cpus = idset.encode(sorted(task["cpus"] or inventory.cpus_of(grant.cores)))
        shared = shared_limits(claims_of(launch), sum(inventory.numa_memory))
        self._memory = (grant.memory or (shared[-1].memory if shared else 0)) // len(plan["tasks"])
        if uuids:
            self._pass_nvidia(uuids)
        if amd := [device.gpu for device in devices if device.gpu.vendor == "amd"]:
            self._pass_amd(_render_nodes(amd, inventory, dri), dri)

    def wrap(self, client: list[str], variables: dict[str, str]) -> None:
        """Make the task run the runtime's client, once MPS is ready for it."""
        task, at = self._task, len(gate_of(self._task["argv"]))
        task["argv"][at:at], task["variables"] = client, variables

    def docker(self) -> list[str]:
        # Docker's engine starts the container as root, so it inherits nothing of the job's.
        group, *others = _groups(self._launch.uid, self._launch.jobspec.shell.group)
        user = [f"--user={self._launch.uid}:{group}", *(f"--group-add={each}" for each in others)]
        return [*self._run(), *self._limits(), *user]

    def podman(self) -> list[str]:
        umask = self._plan.get("umask", UMASK)
        # Its root is whoever starts it; any other user of the image could not reach the files.
        run = [*self._run(), "--user=0:0", f"--umask={umask:04o}", "--http-proxy=false"]
        if self._launch.uid == 0:
            return [*run, *self._limits()]
        # Users are seldom given the cpuset controller, so the container stays in the job's cgroup,
        # and a hook pins it. Under cgroup v1 it always stays, and runc has no option for that.
        staying = ["--cgroups=disabled"] if _CGROUP_V2.exists() else []
        return [*self._pin(), *run, *staying, "--group-add=keep-groups"]

    def apptainer(self, container: Container) -> list[str]:
        # Its container is a child process, with the job's CPUs, cgroup and limits.
        image = f"docker://{container.image}" if container.in_registry else container.image
        options = ["--cleanenv", "--no-eval", "--no-privs", f"--pwd={self._plan['cwd']}"]
        return ["--silent", "exec", *options, *self._mounts(), *self._gpu_options, "--", image]

    def _run(self) -> list[str]:
        plan = self._plan
        rlimits = [(name, soft) for name, soft in plan.get("rlimits", ()) if name != "as"]
        has_terminal = "terminal" in plan and not self._task["rank"]
        options = [
            "run",
            "--rm",
            f"--name={self.name}",
            f"--cidfile={id_file(plan['tmpdir'], self._task['rank'])}",
            "--init",  # or the task would be process 1, which ignores signals by default
            "--entrypoint=",
            "--log-driver=none",
            "--network=host",
            "--ipc=host",  # for MPS, and for tasks that share memory
            "--security-opt=no-new-privileges",
            "--security-opt=label=disable",  # SELinux would deny the mounts
            f"--workdir={plan['cwd']}",
            *["--interactive"] * (has_terminal or "stdin" in plan or bool(self._task["stdin"])),
            *["--tty"] * has_terminal,
            *self._mounts(),
            *(f"--ulimit={name}={_soft_and_hard(name, soft)}" for name, soft in rlimits),
        ]
        # Not even Podman passes its own on. A runtime fails if it may not go as low as it is told.
        if (score := plan.get("bounds", {}).get("oom_score", 0)) > 0:
            own = int(Path("/proc/self/oom_score_adj").read_text())
            options.append(f"--oom-score-adj={min(max(own, 0) + score, 1000)}")
        return options + self._gpu_options

    def _limits(self) -> list[str]:
        memory = [f"--memory={self._memory}", f"--memory-swap={self._memory}"]
        return [f"--cpuset-cpus={self._cpus}"] * bool(self._cpus) + memory * bool(self._memory)

    def _mounts(self) -> list[str]:
        url, container = self._launch.url, self._launch.jobspec.shell.container
        paths = [self._plan["cwd"], self._plan["tmpdir"], *(container.mounts if container else ())]
        if url.startswith("unix:"):  # its directory, since the next daemon makes a new socket
            paths.append(posixpath.dirname(url.removeprefix("unix:")))
        if (pipe := self.variables.get(PIPE_VARIABLE, NO_MPS)) != NO_MPS:
            paths.append(pipe)
        paths = sorted({"/" + posixpath.normpath(path).lstrip("/") for path in paths} - {"/"})
        quoted = (path.replace('"', '""') for path in paths)  # All three runtimes read this as CSV.
        return [f'--mount=type=bind,"source={path}","destination={path}"' for path in quoted]

    def _pin(self) -> list[str]:
        """Add an OCI hook that pins, and return Podman's options. Recent runc and crun unpin."""
        if not self._cpus:
            return []
        arguments = _script(_PIN, shutil.which("taskset") or "taskset", self._cpus)
        hook = {"path": arguments[0], "args": arguments, "env": ["PATH=/usr/bin:/bin"]}
        when = {"when": {"always": True}, "stages": ["createRuntime"]}
        text = json.dumps({"version": "1.0.0", "hook": hook, **when})
        directory = f".skerry-hooks-{self._task['rank']}"
        add_file(self._plan, f"{directory}/skerry-pin.json", text.encode())
        return [f"--hooks-dir={_SITE_HOOKS}", f"--hooks-dir={self._plan['tmpdir']}/{directory}"]

    def _pass_nvidia(self, uuids: list[str]) -> None:
        if not all(uuids):
            raise SkerryError("a container gets its GPUs by UUID, but NVML has not told theirs")
        if self._runtime == "podman":
            self._gpu_options += [f"--device=nvidia.com/gpu={uuid}" for uuid in uuids]
            return
        listed = self.variables["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids)
        option = f'--gpus="device={listed}"'  # one field of CSV
        self._gpu_options.append(option if self._runtime == "docker" else "--nv")

    def _pass_amd(self, nodes: list[Path], dri: Path) -> None:
        if self._runtime == "apptainer":
            self._gpu_options.append("--rocm")
            return
        self._gpu_options += [f"--device={path}" for path in ["/dev/kfd", *(nodes or [dri])]]
        if nodes:  # ROCr counts only the GPUs that it can open
            self.variables["ROCR_VISIBLE_DEVICES"] = ",".join(map(str, range(len(nodes))))


def _preamble(plan: Plan, runtime: str) -> list[str]:
    """Return what goes before the command, to set what the runtime has no option for."""
    umask, rlimits = plan.get("umask", UMASK), plan.get("rlimits", ())
    # An image may have no shell, and the common umask of 002 is not worth failing for.
    steps = [f"umask {umask:03o}"] if runtime == "docker" and umask & ~UMASK else []
    steps += [f"ulimit -S -v {soft >> 10}" for name, soft in rlimits if name == "as" and soft >= 0]
    return ["/bin/sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"] if steps else []


def _find_runtime(container: Container, host: str) -> tuple[str, str]:
    names = [container.runtime] if container.runtime else _RUNTIMES
    for name in names:
        if program := shutil.which(name):
            return name, str(Path(program).absolute())
    raise SkerryError(f"its image needs {' or '.join(names)}, which is not on the PATH of {host}")


def _spare_the_client(plan: Plan, runtime: str, uid: int) -> None:
    """Lift the job's limits from the client, which might not even pull an image under them.

    Those above the hard limit stay, since they do it no harm, and the shepherd warns of them.
    """
    if "rlimits" in plan:
        asked = plan["rlimits"]
        plan["rlimits"] = [(name, n) for name, n in asked if n < 0 or 0 <= _hard_limit(name) < n]
    if runtime == "podman" and uid:  # newuidmap serves only a process with its user's own group
        plan.pop("group", None)


def _client_environment(uid: int, tmpdir: str) -> dict[str, str]:
    user, home = account(uid)
    # The shepherd knows a job's detached processes by their temporary directory.
    variables = {"HOME": home, "USER": user, "SKERRY_JOB_TMPDIR": tmpdir}
    variables["PATH"] = os.environ.get("PATH", os.defpath)
    if uid == os.geteuid():  # these may hold the daemon's own credentials
        variables |= {k: v for k, v in os.environ.items() if _CLIENT_SETTINGS.fullmatch(k)}
    return variables


def _for_image(environment: dict[str, str], launch: NodeLaunch) -> dict[str, str]:
    """Leave out a default PATH, since an image knows best where its programs are."""
    jobspec = launch.jobspec
    given = [jobspec.environment or {}, *(task.environment for task in jobspec.tasks)]
    if any("PATH" in each for each in given):
        return environment
    return {name: value for name, value in environment.items() if name != "PATH"}


def _for_apptainer(variables: dict[str, str]) -> dict[str, str]:
    # It sets them through a shell script, which one bad name ends.
    return {
        f"APPTAINERENV_{name}": value
        for name, value in variables.items()
        if _SHELL_NAME.fullmatch(name) and name not in _NOT_FOR_APPTAINER
    }


def _file_away(plan: Plan, file: str, environment: dict[str, str]) -> dict[str, str]:
    """Write variables where the client itself will not obey them. Returns those that do not fit.

    No value may go on the command line, which every user can read.
    """
    lines, rest = [], {}
    for name, value in environment.items():
        line = os.fsencode(f"{name}={value}")
        fits = _SHELL_NAME.fullmatch(name) and len(line) < _LONGEST_LINE
        # Docker would refuse the whole file for a value that is not UTF-8.
        if fits and line.splitlines() == [line] and is_utf8(value):
            lines.append(line + b"\n")
        elif not name.endswith("*"):  # to Podman, a pattern for the client's own variables
            rest[name] = value
    add_file(plan, file, b"".join(lines))
    return rest


def _render_nodes(gpus: list[Gpu], inventory: Inventory, dri: Path) -> list[Path]:
    """Return each GPU's own device file, or none. Partitions of one card share a PCI address."""
    addresses = [gpu.pci_bus_id for gpu in inventory.gpus]
    links = [dri / "by-path" / f"pci-{gpu.pci_bus_id}-render" for gpu in gpus]
    if all(addresses.count(gpu.pci_bus_id) == 1 for gpu in gpus) and all(map(Path.exists, links)):
        return [link.resolve() for link in links]
    return []


def _soft_and_hard(name: str, soft: int) -> str:
    hard = _hard_limit(name)
    if name == "nproc":  # Podman lowers its own to this, and may be unable to raise it again.
        most = int(_PID_MAX.read_text())
        hard = hard if 0 <= hard < most else most
    return f"{soft if 0 <= soft < hard or hard < 0 else hard}:{hard}"


def _hard_limit(name: str) -> int:
    """Return this process's hard limit, or -1 for none."""
    _, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    return -1 if hard == resource.RLIM_INFINITY else hard  # They differ from Python 3.15 on.


def _groups(uid: int, wanted: str | None) -> list[int]:
    """Return the job's own group, and then the user's others."""
    groups = [os.getegid(), *os.getgroups()]
    if uid != os.geteuid():
        try:
            user = pwd.getpwuid(uid)
        except KeyError:
            raise SkerryError(f"the user {uid} has no account on this node") from None
        groups = [user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]
    with suppress(KeyError):
        if wanted and ((gid := grp.getgrnam(wanted).gr_gid) in groups or not uid):
            groups.insert(0, gid)
    return list(dict.fromkeys(groups))


def id_file(tmpdir: str, rank: int) -> str:
    return f"{tmpdir}/{_ID_PREFIX}{rank}"


def removal(runtime: str, program: str, names: list[str], tmpdir: str) -> list[str]:
    """Return a command that succeeds once no such container runs. One outlives a killed client."""
    at_once = ["--time=0", "--ignore"] if runtime == "podman" else []
    remove = [program, "rm", "--force", "--volumes", *at_once, *names]
    boot = boot_id() if os.access(_BOOT_ID, os.R_OK) else ""
    return _script(_REMOVE, boot, f"{tmpdir}/{WITNESS}", *remove)


def pausing(runtime: str, program: str, names: list[str]) -> tuple[list[str], list[str]]:
    """Return commands that pause and unpause containers. Each succeeds if it has left none out."""
    filters = [f"--filter=name={name}" for name in names]
    switch = _script(_SWITCH, runtime, program)
    return [*switch, "pause", "running", *filters], [*switch, "unpause", "paused", *filters]


def _script(text: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-c", text, "skerry", *arguments]
