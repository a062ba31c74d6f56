"""The command lines of Docker, Podman and Apptainer.

Every value is joined to its option by "=", and the image follows "--", so that nothing from a
jobspec can be read as an option.
"""

import os
import pwd
import resource
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Container

_CGROUP_V2 = Path("/sys/fs/cgroup/cgroup.controllers")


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
    oom_score: int | None
    rlimits: list[tuple[str, int]]
    has_stdin: bool


def docker(box: Box) -> list[str]:
    """Docker's engine starts the container as root, so it inherits nothing of the job's."""
    group, *others = _groups(box.uid)
    user = [f"--user={box.uid}:{group}", *(f"--group-add={other}" for other in others)]
    score = [f"--oom-score-adj={box.oom_score}"] if (box.oom_score or 0) > 0 else []
    return [*_common(box), *_limits(box), *score, *user]


def podman(box: Box) -> list[str]:
    # Its root is whoever starts it; any other user of the image could not reach the job's files.
    options = [*_common(box), "--user=0:0", "--http-proxy=false"]
    if box.uid == 0:
        return [*options, *_limits(box)]
    # Users are seldom given the cpuset controller, so the container stays in the job's cgroup, and
    # a hook pins it. Under cgroup v1 it always stays, and runc, the usual runtime, has no option.
    staying = ["--cgroups=disabled"] if _CGROUP_V2.exists() else []
    return [*options, *staying, "--group-add=keep-groups"]


def apptainer(container: Container, box: Box) -> list[str]:
    """Its container is a child process, with the job's CPUs, cgroup and limits."""
    image = f"docker://{container.image}" if container.in_registry else container.image
    options = ["--cleanenv", "--no-eval", "--no-privs", f"--pwd={box.cwd}", *_mounts(box)]
    return ["--silent", "exec", *options, *box.gpu_options, "--", image]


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
        *_mounts(box),
        *(f"--ulimit={name}={_attainable(name, soft)}" for name, soft in box.rlimits),
        *box.gpu_options,
    ]


def _limits(box: Box) -> list[str]:
    cpus = [f"--cpuset-cpus={box.cpus}"] if box.cpus else []
    return cpus + ([f"--memory={box.memory}", f"--memory-swap={box.memory}"] if box.memory else [])


def _mounts(box: Box) -> list[str]:
    # All three read this option as CSV.
    quoted = (path.replace('"', '""') for path in box.mounts)
    return [f'--mount=type=bind,"source={path}","destination={path}"' for path in quoted]


def _attainable(name: str, soft: int) -> int:
    if name == "as":
        raise SkerryError("Docker and Podman cannot set the rlimit 'as'; ask for memory instead")
    _, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    if hard == resource.RLIM_INFINITY:  # which is not -1 from Python 3.15 on
        return max(soft, -1)
    return hard if soft < 0 or hard < soft else soft


def _groups(uid: int) -> list[int]:
    """The user's own group, and then the others."""
    if uid == os.geteuid():
        return list(dict.fromkeys([os.getegid(), *os.getgroups()]))
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        raise SkerryError(f"the user {uid} has no account on this node") from None
    return list(dict.fromkeys([user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]))
