"""The command lines of Docker, Podman and Apptainer.

Every value is joined to its option by "=", and the image follows "--", so that nothing from a
jobspec can be read as an option.
"""

import grp
import os
import pwd
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Container
from skerry.scheduler.node.shepherd.limits import UMASK

_PID_MAX = Path("/proc/sys/kernel/pid_max")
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
    oom_score: int  # see victims.py; 0: the runtime's own
    rlimits: list[tuple[str, int]]
    umask: int
    group: str | None
    has_stdin: bool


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
    options = ["--cleanenv", "--no-eval", "--no-privs", f"--pwd={box.cwd}", *_mounts(box)]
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
        *_mounts(box),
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


def _mounts(box: Box) -> list[str]:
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
