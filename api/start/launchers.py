"""How this process was started: by which launcher, as which rank, and with what request."""

import os
import re
import signal
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from skerry.api.server.settings import Settings
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.node.launch.environment import without_outer_launch

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # batch scripts and salloc's shell, which run once
# With these, a job's MPI library or framework would take itself for a task of the outer launcher.
_MISLEADING = re.compile(
    r"(HYDI|JSM|PALS|SLURM|SRUN|FLUX_TASK|SKERRY_TASK)_.*"
    r"|(FLUX|SKERRY)_JOB_(ID|ID_PATH|SIZE|NNODES|TMPDIR|CC)"
    r"|FLUX_(URI|ENCLOSING_ID|KVS_NAMESPACE|PMI_LIBRARY_PATH|PROXY_REMOTE)"
    r"|SKERRY_(NODE|GPU_UUIDS|JOIN_TOKEN)|SLURMD_NODENAME|I_MPI_PMI_LIBRARY"
    r"|MPI_LOCAL(RANKID|NRANKS)|MPIR_CVAR_CH3_INTERFACE_HOSTNAME"
    r"|(OMPI|PRTE)_(?!(CC|CXX|FC|\w+FLAGS|LIBS|PREFIX|HOME|ROOT|DIR|ALLOW_RUN_AS_ROOT.*|MCA_.*)$).*"
    r"|PRTE_MCA_(ess.*|prte_(hnp|parent|local_daemon)_uri)"
    r"|OMPI_MCA_(ess.*|orte_.*|pmix|num_procs|initial_wdir|cpu_type|shmem_RUNTIME_QUERY_hint)"
)
# Scripts name their files after these, and nothing joins a launch because of them.
_HARMLESS = re.compile(
    r"SLURM_(JOB_ID|JOB_NAME|CLUSTER_NAME|SUBMIT_DIR|ARRAY_.*|RESTART_COUNT|CONF|CONF_SERVER)"
)
# Launchers send these to every rank. The leader passes them on to the command.
ENDING_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGALRM
WARNING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2  # and these to the jobs too
OTHER_SIGNALS = signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, *WARNING_SIGNALS
# Each one's variables for the rank, the size and the world's id, and any that add to that id.
# Inner launchers come first: they inherit the variables of the allocation around them.
_LAUNCHERS = {
    "jsrun": ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "PMIX_NAMESPACE", "LSB_JOBID"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE",
               "SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID"),
    "skerry": ("SKERRY_TASK_RANK", "SKERRY_JOB_SIZE", "SKERRY_JOB_ID"),
    "flux": ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID",
             "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"),
    # Last, since Slurm and Flux set these too on Cray's machines.
    "PALS": ("PALS_RANKID", "PMI_SIZE", "PALS_APID", "PBS_JOBID"),
}  # fmt: skip


class World(NamedTuple):
    """The processes that a launcher has started together, and this one's rank among them."""

    rank: int = 0
    size: int = 1
    launcher: str | None = None
    id: str | None = None  # the same for all ranks, and for no other world at this time
    pmi_fd: int | None = None


class Request(NamedTuple):
    """What the user has asked of `skerry start`."""

    command: Sequence[str]
    environ: Mapping[str, str]  # as the launcher gave it
    open_files: tuple[int, int]  # that limit likewise, which the instance raises for itself
    world: World
    settings: Settings
    keeps_state: bool
    listens: bool  # on TCP
    waits: bool | None  # for the jobs that the command leaves; None: if it exits with 0
    time_limit: float | None
    join_timeout: float
    rendezvous_dir: Path | None


def find_world(environ: Mapping[str, str]) -> World:
    """Return the world of the innermost launcher. Raises SkerryError if it cannot be joined."""
    # A world of one may be only the shell in which another launcher was called.
    world = max(_worlds(environ), key=lambda each: each.size > 1, default=World())
    if (fd := _pmi_socket(environ)) is not None:
        told = _read(environ, "PMI_RANK", "PMI_SIZE")
        # Under Slurm, mpiexec starts its own helpers with srun, and its ranks inherit from those.
        if world[:2] != told[:2] or "MPI_LOCALRANKID" in environ:
            world = told._replace(launcher="mpiexec")
        return world._replace(pmi_fd=fd)
    if "PMI_PORT" in environ and "PMI_ID" in environ:
        raise SkerryError("this launcher offers PMI on a port; run mpiexec without -pmi-port")
    if "PALS_RANKID" in environ and world.launcher is None:
        raise SkerryError(
            "PALS does not say how many ranks it has started; set PMI_SIZE to their number, "
            "or pass --alone"
        )
    if "PMI_SIZE" in environ and (told := _read(environ, "PMI_RANK", "PMI_SIZE")).size > world.size:
        raise SkerryError(
            f"this is rank {told.rank} of {told.size}, but the launcher's PMI socket is closed; "
            "run skerry start directly under the launcher, or pass --alone"
        )
    return world


def without_launcher(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables, less those that tie a process to this one's launcher."""
    return {
        name: value
        for name, value in without_outer_launch(dict(environ)).items()
        if not _MISLEADING.fullmatch(name) or _HARMLESS.fullmatch(name)
    }


def slurm_step(environ: Mapping[str, str]) -> str | None:
    step = environ.get("SLURM_STEP_ID", "")
    return step if step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP else None


def _worlds(environ: Mapping[str, str]) -> Iterator[World]:
    for name, (rank, size, *ids) in _LAUNCHERS.items():
        if rank not in environ or size not in environ:
            continue
        if name == "srun" and slurm_step(environ) is None:
            continue
        world = _read(environ, rank, size)._replace(launcher=name)
        if ids[0] in environ:
            parts = filter(None, map(environ.get, ids))
            world = world._replace(id="-".join([name, *parts]))
        yield world


def _read(environ: Mapping[str, str], *names: str) -> World:
    rank, size = (environ.get(name, "") for name in names)
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise SkerryError(
            f"the launcher's variables make no sense ({names[0]}={rank!r:.40}, "
            f"{names[1]}={size!r:.40}); unset them, or pass --alone"
        )
    return World(int(rank), int(size))


def _pmi_socket(environ: Mapping[str, str]) -> int | None:
    try:
        fd = int(environ["PMI_FD"])
        return fd if stat.S_ISSOCK(os.fstat(fd).st_mode) else None
    except (KeyError, ValueError, OverflowError, OSError):
        return None


def not_ignored(numbers: Sequence[signal.Signals]) -> list[signal.Signals]:
    """Leave out the signals that nohup or a shell's & ignores, so the command ignores them too."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
