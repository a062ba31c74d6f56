"""Runs each task of a job that names an image in a container of its own.

The task becomes the runtime's client, which starts as the job's user like any other task, and so
can do only what that user could. This must be the last launch hook: it moves the job's environment
into the container, and gives the client one of its own.
"""

import base64
import grp
import json
import os
import posixpath
import pwd
import re
import resource
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec import idset, jobid
from skerry.jobspec.environment import is_utf8
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Container
from skerry.scheduler.model.inventory import Gpu, Inventory
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.accounts import account
from skerry.scheduler.node.launch import containment, pmi
from skerry.scheduler.node.launch.devices import Device, devices_of
from skerry.scheduler.node.launch.hooks.mps import NO_MPS, PIPE_VARIABLE, gate_of
from skerry.scheduler.node.shepherd.cleanup import WITNESS
from skerry.scheduler.node.shepherd.limits import UMASK
from skerry.scheduler.node.shepherd.protocol import Plan, TaskPlan

_RUNTIMES = "podman", "docker", "apptainer"  # in order of preference
_CLIENT_SETTINGS = re.compile(
    r"(XDG|DOCKER|CONTAINERS|REGISTRY|APPTAINER)_.*|TMPDIR|(?i:(https?|no)_proxy)"
)
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LONGEST_LINE = 60_000  # bytes; a runtime reads 64 KiB of a line in a file of variables
_NOT_FOR_APPTAINER = "HOME", "UID", "EUID", "GID"  # it sets these itself
_SITE_HOOKS = "/usr/share/containers/oci/hooks.d"  # Podman's default, which --hooks-dir replaces


class Box(NamedTuple):
    """One task's container."""

    name: str
    id_file: str
    uid: int
    cwd: str
    mounts: list[str]
    variables: dict[str, str]  # the task's own
    gpu_options: list[str]
    cpus: str  # empty: any
    memory: int  # bytes; 0: any
    oom_score: int  # see victims.py; 0: the runtime's own
    rlimits: list[tuple[str, int]]
    umask: int
    group: str | None
    has_stdin: bool


class Containers:
    """Unless `real`, the job's CPUs, memory and GPUs are another machine's, and are not passed."""

    def __init__(self, *, real: bool, dri: Path = Path("/dev/dri")) -> None:
        self._real = real
        self._dri = dri

    def apply(self, plan: Plan, launch: NodeLaunch) -> None:
        container = launch.jobspec.shell.container
        if not container or not plan["tasks"]:
            return
        runtime, program = _find_runtime(container, launch.host.name)
        inheriting = pmi.into_container(plan, launch, runtime)
        boxes = [self._box(task, plan, launch, runtime) for task in plan["tasks"]]
        client = _client_environment(launch.uid, plan["tmpdir"])
        environments = [_for_image(environment, launch) for environment in plan["environments"]]
        if runtime == "apptainer":
            plan["environments"] = [client | _for_apptainer(each) for each in environments]
            for task, box in zip(plan["tasks"], boxes, strict=True):
                task["variables"] = _for_apptainer(box.variables)
                _wrap(task, [program, *apptainer(container, box)])
            return
        files = [f".skerry-environment-{index}" for index in range(len(environments))]
        rest = [_file_away(plan, *each) for each in zip(files, environments, strict=True)]
        plan["environments"] = [client | each for each in rest]
        options = docker if runtime == "docker" else podman
        for task, box in zip(plan["tasks"], boxes, strict=True):
            task["variables"] = box.variables
            passing = [*inheriting, f"--env-file={plan['tmpdir']}/{files[task['environment']]}"]
            passing += [f"--env={name}" for name in rest[task["environment"]] | box.variables]
            hooks = _pin(plan, task, box) if runtime == "podman" and launch.uid else []
            inside = [container.image, *preamble(runtime, box)]
            _wrap(task, [program, *hooks, "run", *options(box), *passing, "--", *inside])
        _spare_the_client(plan, runtime, launch.uid)
        names = [box.name for box in boxes]
        plan["cleanup"] = removal(runtime, program, names, plan["tmpdir"])
        if runtime == "docker":
            plan["probe"] = docker_probe(program)
        if runtime == "docker" or launch.uid == 0:  # a user's options need a local Podman
            plan["pause"], plan["unpause"] = pausing(runtime, program, names)

    def _box(self, task: TaskPlan, plan: Plan, launch: NodeLaunch, runtime: str) -> Box:
        grant, inventory = launch.grant, launch.host.inventory
        devices = devices_of(task, grant, inventory)
        access = gpu_access(runtime, devices, inventory, self._dri if self._real else None)
        granted = inventory.cpus_of(grant.cores)
        claims = containment.claims_of(launch)
        shared = containment.shared_limits(claims, sum(inventory.numa_memory))
        memory = grant.memory or (shared[-1].memory if shared else 0)
        # Job ids repeat between daemons, but the end of a temporary directory's name does not.
        name = f"skerry-{jobid.encode(launch.key.job)}-{task['rank']}-{plan['tmpdir'][-8:]}"
        return Box(
            name=name,
            id_file=id_file(plan["tmpdir"], task["rank"]),
            uid=launch.uid,
            cwd=plan["cwd"],
            mounts=_mounts(task, plan, launch),
            variables=task["variables"] | access.variables,
            gpu_options=access.options,
            cpus=idset.encode(sorted(task["cpus"] or granted)) if self._real else "",
            memory=memory // len(plan["tasks"]) if self._real else 0,
            oom_score=plan.get("bounds", {}).get("oom_score", 0),
            rlimits=plan.get("rlimits", []),
            umask=plan.get("umask", UMASK),
            group=launch.jobspec.shell.group,
            has_stdin=task["stdin"] is not None,
        )


def _find_runtime(container: Container, host: str) -> tuple[str, str]:
    names = [container.runtime] if container.runtime else _RUNTIMES
    for name in names:
        if program := shutil.which(name):
            return name, str(Path(program).absolute())
    raise SkerryError(f"its image needs {' or '.join(names)}, which is not on the PATH of {host}")


def _wrap(task: TaskPlan, client: list[str]) -> None:
    gate = gate_of(task["argv"])
    task["argv"] = [*gate, *client, *task["argv"][len(gate) :]]


def _spare_the_client(plan: Plan, runtime: str, uid: int) -> None:
    """The limits are for the container: under them, the client might not even pull an image.

    Those above the hard limit stay, since they do it no harm, and the shepherd warns of them.
    """
    if "rlimits" in plan:
        plan["rlimits"] = [
            (name, soft)
            for name, soft in plan["rlimits"]
            if soft < 0 or 0 <= hard_limit(name) < soft
        ]
    if runtime == "podman" and uid:  # newuidmap serves only a process with its user's own group
        plan.pop("group", None)


def _pin(plan: Plan, task: TaskPlan, box: Box) -> list[str]:
    """Returns Podman's options for that."""
    if not box.cpus:
        return []
    directory = f".skerry-hooks-{task['rank']}"
    _add_file(plan, f"{directory}/skerry-pin.json", pinning_hook(box.cpus))
    return [f"--hooks-dir={_SITE_HOOKS}", f"--hooks-dir={plan['tmpdir']}/{directory}"]


def _mounts(task: TaskPlan, plan: Plan, launch: NodeLaunch) -> list[str]:
    assert launch.jobspec.shell.container
    paths = [plan["cwd"], plan["tmpdir"], *launch.jobspec.shell.container.mounts]
    if launch.url.startswith("unix:"):  # its directory, since the next daemon makes a new socket
        paths.append(posixpath.dirname(launch.url.removeprefix("unix:")))
    if task["variables"].get(PIPE_VARIABLE, NO_MPS) != NO_MPS:
        paths.append(task["variables"][PIPE_VARIABLE])
    return sorted({"/" + posixpath.normpath(path).lstrip("/") for path in paths} - {"/"})


def _client_environment(uid: int, tmpdir: str) -> dict[str, str]:
    user, home = account(uid)
    # The shepherd knows a job's detached processes by their temporary directory.
    variables = {"HOME": home, "USER": user, "SKERRY_JOB_TMPDIR": tmpdir}
    variables["PATH"] = os.environ.get("PATH", os.defpath)
    if uid == os.geteuid():  # these may hold the daemon's own credentials
        variables |= {k: v for k, v in os.environ.items() if _CLIENT_SETTINGS.fullmatch(k)}
    return variables


def _for_image(environment: dict[str, str], launch: NodeLaunch) -> dict[str, str]:
    """An image knows best where its programs are, so a default PATH is left out."""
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
    """Writes variables where the client itself will not obey them. Returns those that do not fit.

    No value may go on the command line, which every user can read.
    """
    lines, rest = [], {}
    for name, value in environment.items():
        line = os.fsencode(f"{name}={value}")
        if (
            _SHELL_NAME.fullmatch(name)
            and len(line) < _LONGEST_LINE
            and line.splitlines() == [line]
            and is_utf8(value)  # or Docker would refuse the whole file
        ):
            lines.append(line + b"\n")
        elif not name.endswith("*"):  # to Podman, a pattern for the client's own variables
            rest[name] = value
    _add_file(plan, file, b"".join(lines))
    return rest


def _add_file(plan: Plan, file: str, data: bytes) -> None:
    entry = file, stat.S_IFREG | 0o600, base64.b64encode(data).decode(), None
    plan["files"] = [*plan.get("files", ()), entry]


class GpuAccess(NamedTuple):
    options: list[str]
    variables: dict[str, str]  # laid over the task's


def gpu_access(
    runtime: str, devices: list[Device], inventory: Inventory, dri: Path | None
) -> GpuAccess:
    """`dri` is /dev/dri, or None if these GPUs are not on this machine."""
    # NVIDIA's images say "all", which its runtime would obey.
    access = GpuAccess([], {"NVIDIA_VISIBLE_DEVICES": "void"})
    uuids = [device.uuid or "" for device in devices if device.gpu.vendor == "nvidia"]
    amd = [device.gpu for device in devices if device.gpu.vendor == "amd"]
    if uuids and all(uuids):
        access.variables["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    if uuids and dri:
        _pass_nvidia(access, runtime, uuids)
    if amd and dri:
        _pass_amd(access, runtime, _render_nodes(amd, inventory, dri), dri)
    return access


def _pass_nvidia(access: GpuAccess, runtime: str, uuids: list[str]) -> None:
    if not all(uuids):
        raise SkerryError("a container gets its GPUs by UUID, but NVML has not told theirs")
    if runtime == "docker":
        access.options.append(f'--gpus="device={",".join(uuids)}"')  # one field of CSV
        access.variables["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids)
    elif runtime == "podman":
        access.options.extend(f"--device=nvidia.com/gpu={uuid}" for uuid in uuids)
    else:
        access.options.append("--nv")
        access.variables["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids)


def _pass_amd(access: GpuAccess, runtime: str, nodes: list[Path], dri: Path) -> None:
    if runtime == "apptainer":
        access.options.append("--rocm")
        return
    access.options.extend(f"--device={path}" for path in ["/dev/kfd", *(nodes or [dri])])
    if nodes:  # ROCr counts only the GPUs that it can open
        access.variables["ROCR_VISIBLE_DEVICES"] = ",".join(map(str, range(len(nodes))))


def _render_nodes(gpus: list[Gpu], inventory: Inventory, dri: Path) -> list[Path]:
    """Empty unless each GPU's own is known. Partitions of one card share a PCI address."""
    addresses = [gpu.pci_bus_id for gpu in inventory.gpus]
    links = [dri / "by-path" / f"pci-{gpu.pci_bus_id}-render" for gpu in gpus]
    if all(addresses.count(gpu.pci_bus_id) == 1 for gpu in gpus) and all(map(Path.exists, links)):
        return [link.resolve() for link in links]
    return []


_PID_MAX = Path("/proc/sys/kernel/pid_max")
_CGROUP_V2 = Path("/sys/fs/cgroup/cgroup.controllers")


def docker(box: Box) -> list[str]:
    """Docker's engine starts the container as root, so it inherits nothing of the job's."""
    group, *others = _groups(box.uid, box.group)
    user = [f"--user={box.uid}:{group}", *(f"--group-add={other}" for other in others)]
    return [*_common(box), *_limits(box), *user]


def podman(box: Box) -> list[str]:
    # Its root is whoever starts it; any other user of the image could not reach the job's files.
    options = [*_common(box), "--user=0:0", f"--umask={box.umask:04o}", "--http-proxy=false"]
    if box.uid == 0:
        return [*options, *_limits(box)]
    # Users are seldom given the cpuset controller, so the container stays in the job's cgroup, and
    # a hook pins it. Under cgroup v1 it always stays, and runc, the usual runtime, has no option.
    staying = ["--cgroups=disabled"] if _CGROUP_V2.exists() else []
    return [*options, *staying, "--group-add=keep-groups"]


def apptainer(container: Container, box: Box) -> list[str]:
    """Its container is a child process, with the job's CPUs, cgroup and limits."""
    image = f"docker://{container.image}" if container.in_registry else container.image
    options = ["--cleanenv", "--no-eval", "--no-privs", f"--pwd={box.cwd}", *_mount_options(box)]
    return ["--silent", "exec", *options, *box.gpu_options, "--", image]


def preamble(runtime: str, box: Box) -> list[str]:
    """Goes before the command, to set what the runtime has no option for."""
    # An image may have no shell, and the common umask of 002 is not worth failing for.
    steps = [f"umask {box.umask:03o}"] * (runtime == "docker" and bool(box.umask & ~UMASK))
    steps += [
        f"ulimit -S -v {soft >> 10}" for name, soft in box.rlimits if name == "as" and soft >= 0
    ]
    return ["/bin/sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"] if steps else []


def _common(box: Box) -> list[str]:
    return [
        "--rm",
        f"--name={box.name}",
        f"--cidfile={box.id_file}",
        "--init",  # or the task would be process 1, which ignores signals by default
        "--entrypoint=",
        "--log-driver=none",
        "--network=host",
        "--ipc=host",  # for MPS, and for tasks that share memory
        "--security-opt=no-new-privileges",
        "--security-opt=label=disable",  # SELinux would deny the mounts
        f"--workdir={box.cwd}",
        *["--interactive"] * box.has_stdin,
        *_mount_options(box),
        *(
            f"--ulimit={name}={_soft_and_hard(name, soft)}"
            for name, soft in box.rlimits
            if name != "as"
        ),
        *_oom_score(box),
        *box.gpu_options,
    ]


def _oom_score(box: Box) -> list[str]:
    """Not even Podman passes its own on. A runtime fails if it may not go as low as it is told."""
    if box.oom_score <= 0:
        return []
    own = int(Path("/proc/self/oom_score_adj").read_text())
    return [f"--oom-score-adj={min(max(own, 0) + box.oom_score, 1000)}"]


def _limits(box: Box) -> list[str]:
    cpus = [f"--cpuset-cpus={box.cpus}"] if box.cpus else []
    return cpus + ([f"--memory={box.memory}", f"--memory-swap={box.memory}"] if box.memory else [])


def _mount_options(box: Box) -> list[str]:
    # All three read this option as CSV.
    quoted = (path.replace('"', '""') for path in box.mounts)
    return [f'--mount=type=bind,"source={path}","destination={path}"' for path in quoted]


def _soft_and_hard(name: str, soft: int) -> str:
    hard = hard_limit(name)
    if name == "nproc":  # Podman lowers its own to this, and may be unable to raise it again.
        most = int(_PID_MAX.read_text())
        hard = hard if 0 <= hard < most else most
    return f"{soft if 0 <= soft < hard or hard < 0 else hard}:{hard}"


def hard_limit(name: str) -> int:
    """-1 is none."""
    _, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    return -1 if hard == resource.RLIM_INFINITY else hard  # They differ from Python 3.15 on.


def _groups(uid: int, wanted: str | None) -> list[int]:
    """The job's own group, and then the user's others."""
    groups = _groups_of(uid)
    with suppress(KeyError):
        if wanted and ((gid := grp.getgrnam(wanted).gr_gid) in groups or not uid):
            return list(dict.fromkeys([gid, *groups]))
    return groups


def _groups_of(uid: int) -> list[int]:
    if uid == os.geteuid():
        return list(dict.fromkeys([os.getegid(), *os.getgroups()]))
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        raise SkerryError(f"the user {uid} has no account on this node") from None
    return list(dict.fromkeys([user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]))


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


def id_file(tmpdir: str, rank: int) -> str:
    return f"{tmpdir}/{_ID_PREFIX}{rank}"


def docker_probe(program: str) -> list[str]:
    return _script(_PROBE, program)


def removal(runtime: str, program: str, names: list[str], tmpdir: str) -> list[str]:
    """Exits with 0 once none of them can be running. A container outlives a killed client."""
    at_once = ["--time=0", "--ignore"] if runtime == "podman" else []
    remove = [program, "rm", "--force", "--volumes", *at_once, *names]
    return _script(_REMOVE, _boot_id(), f"{tmpdir}/{WITNESS}", *remove)


def pausing(runtime: str, program: str, names: list[str]) -> tuple[list[str], list[str]]:
    """The commands that pause and unpause them. Each exits with 0 if it has left none out."""
    filters = [f"--filter=name={name}" for name in names]
    return (
        _script(_SWITCH, runtime, program, "pause", "running", *filters),
        _script(_SWITCH, runtime, program, "unpause", "paused", *filters),
    )


def pinning_hook(cpus: str) -> bytes:
    """For Podman's hooks directory. Recent runc and crun give a container all CPUs, before this."""
    arguments = _script(_PIN, shutil.which("taskset") or "taskset", cpus)
    hook = {"path": arguments[0], "args": arguments, "env": ["PATH=/usr/bin:/bin"]}
    when = {"when": {"always": True}, "stages": ["createRuntime"]}
    return json.dumps({"version": "1.0.0", "hook": hook, **when}).encode()


def _script(text: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-c", text, "skerry", *arguments]


def _boot_id() -> str:
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return ""
