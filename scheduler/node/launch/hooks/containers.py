"""Runs each task of a job that names an image in a container of its own.

The task becomes the runtime's client, which starts as the job's user like any other task, and so
can do only what that user could. This must be the last launch hook: it moves the job's environment
into the container, and gives the client one of its own.
"""

import base64
import os
import posixpath
import re
import shutil
import stat
from pathlib import Path

from skerry.jobspec import idset, jobid
from skerry.jobspec.environment import is_utf8
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Container
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.accounts import account
from skerry.scheduler.node.launch import victims
from skerry.scheduler.node.launch.devices import devices_of
from skerry.scheduler.node.launch.hooks import containers_control as control
from skerry.scheduler.node.launch.hooks import containers_runtimes as runtimes
from skerry.scheduler.node.launch.hooks import rendezvous
from skerry.scheduler.node.launch.hooks.containers_gpus import gpu_access
from skerry.scheduler.node.launch.hooks.mps_control import NO_MPS, PIPE_VARIABLE
from skerry.scheduler.node.launch.hooks.mps_gate import gate_of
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
        inheriting = rendezvous.into_container(plan, launch, runtime)
        boxes = [self._box(task, plan, launch, runtime) for task in plan["tasks"]]
        client = _client_environment(launch.uid, plan["tmpdir"])
        environments = [_for_image(environment, launch) for environment in plan["environments"]]
        if runtime == "apptainer":
            plan["environments"] = [client | _for_apptainer(each) for each in environments]
            for task, box in zip(plan["tasks"], boxes, strict=True):
                task["variables"] = _for_apptainer(box.variables)
                _wrap(task, [program, *runtimes.apptainer(container, box)])
            return
        files = [f".skerry-environment-{index}" for index in range(len(environments))]
        rest = [_file_away(plan, *each) for each in zip(files, environments, strict=True)]
        plan["environments"] = [client | each for each in rest]
        options = runtimes.docker if runtime == "docker" else runtimes.podman
        for task, box in zip(plan["tasks"], boxes, strict=True):
            task["variables"] = box.variables
            passing = [*inheriting, f"--env-file={plan['tmpdir']}/{files[task['environment']]}"]
            passing += [f"--env={name}" for name in rest[task["environment"]] | box.variables]
            hooks = _pin(plan, task, box) if runtime == "podman" and launch.uid else []
            inside = [container.image, *runtimes.preamble(runtime, box)]
            _wrap(task, [program, *hooks, "run", *options(box), *passing, "--", *inside])
        _spare_the_client(plan, runtime, launch.uid)
        names = [box.name for box in boxes]
        plan["cleanup"] = control.removal(runtime, program, names, plan["tmpdir"])
        if runtime == "docker":
            plan["probe"] = control.docker_probe(program)
        if runtime == "docker" or launch.uid == 0:  # a user's options need a local Podman
            plan["pause"], plan["unpause"] = control.pausing(runtime, program, names)

    def _box(self, task: TaskPlan, plan: Plan, launch: NodeLaunch, runtime: str) -> runtimes.Box:
        grant, inventory = launch.grant, launch.host.inventory
        devices = devices_of(task, grant, inventory)
        access = gpu_access(runtime, devices, inventory, self._dri if self._real else None)
        granted = inventory.cpus_of(grant.cores)
        claims = victims.claims_of(launch)
        shared = victims.shared_limits(claims, sum(inventory.numa_memory))
        memory = grant.memory or (shared[-1].memory if shared else 0)
        # Job ids repeat between daemons, but the end of a temporary directory's name does not.
        name = f"skerry-{jobid.encode(launch.key.job)}-{task['rank']}-{plan['tmpdir'][-8:]}"
        return runtimes.Box(
            name=name,
            id_file=control.id_file(plan["tmpdir"], task["rank"]),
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
            if soft < 0 or 0 <= runtimes.hard_limit(name) < soft
        ]
    if runtime == "podman" and uid:  # newuidmap serves only a process with its user's own group
        plan.pop("group", None)


def _pin(plan: Plan, task: TaskPlan, box: runtimes.Box) -> list[str]:
    """Returns Podman's options for that."""
    if not box.cpus:
        return []
    directory = f".skerry-hooks-{task['rank']}"
    _add_file(plan, f"{directory}/skerry-pin.json", control.pinning_hook(box.cpus))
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
