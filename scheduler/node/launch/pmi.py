"""How a job's tasks find each other: PMI for MPI programs, and variables for PyTorch."""

from collections.abc import Sequence

from skerry.jobspec import idset, jobid, taskmap
from skerry.jobspec.environment import DEFAULTS, as_defaults
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.parts import BootstrapInfo, Launch, NodeLaunch
from skerry.scheduler.node.shepherd.protocol import Plan

_PMI_FD = 31  # 0 to 9 belong to a wrapper script, and shells take their own from 10 up
_NEVER_OPEN = 99999  # as a descriptor
_LONGEST_MAPPING = 990  # MPICH reads a whole reply into 1,024 bytes
# Below the kernel's ephemeral ports, and below the 29400 and 29500 that torchrun takes by itself.
_PORTS_BY_CPU = range(20000, 28192)
_PORTS_BY_JOB = range(28192, 29400)
# FLUX_JOB_ID makes Open MPI 4 look for Flux's PMI library. Without it, even mpirun crashes.
_NOT_UNDER_FLUX = {"OMPI_MCA_schizo": "^flux", "OMPI_MCA_pmix_flux_priority": "0"}
# Open MPI 5 needs no launcher to start. It stops at a component that it lacks, and prints its name.
_NO_OPEN_MPI = {"OMPI_MCA_hook": "Skerry-has-no-PMIx:run-mpirun-in-one-task-or-set-pmi=off"}
_LAUNCHERS = ("mpirun", "mpiexec", "orterun")


def bootstrap_of(launch: Launch, ranks_by_node: Sequence[Sequence[int]]) -> BootstrapInfo | None:
    """Return what each node must know of the whole job, if its tasks are to find each other."""
    size = sum(map(len, ranks_by_node))
    if launch.jobspec.nested or not (_has_pmi(launch.jobspec, size) or launch.jobspec.shell.torch):
        return None
    # MPICH wants nodes numbered without gaps, in the order of their first tasks.
    nodes = sorted((min(ranks), node) for node, ranks in enumerate(ranks_by_node) if ranks)
    task_nodes = [0] * size
    for number, (_, node) in enumerate(nodes):
        for rank in ranks_by_node[node]:
            task_nodes[rank] = number
    first = nodes[0][1]
    address = launch.hosts[first].address
    return BootstrapInfo(size, len(nodes), _mapping(task_nodes), address, _port(launch, first))


def apply(plan: Plan, launch: NodeLaunch, bootstrap: BootstrapInfo) -> None:
    has_pmi, size = _has_pmi(launch.jobspec, bootstrap.size), str(bootstrap.size)
    if has_pmi:
        plan["pmi"] = {
            "fd": _PMI_FD,
            "name": jobid.encode(launch.key.job),
            "size": bootstrap.size,
            "parties": bootstrap.parties,
            "mapping": bootstrap.mapping,
        }
    for index, task in enumerate(plan["tasks"]):
        variables = task["variables"] = dict(task["variables"])  # a binding's are shared
        if has_pmi:
            variables |= {"PMI_FD": str(_PMI_FD), "PMI_RANK": str(task["rank"]), "PMI_SIZE": size}
        if launch.jobspec.shell.torch:
            values = {
                "MASTER_ADDR": bootstrap.address,
                "MASTER_PORT": str(bootstrap.port),
                "RANK": str(task["rank"]),
                "WORLD_SIZE": size,
                "LOCAL_RANK": str(index),
                "LOCAL_WORLD_SIZE": str(len(plan["tasks"])),
                "GROUP_RANK": str(launch.layout.node),
            }
            # Whatever the job says; but they are false in the jobs that this task submits.
            listed = {DEFAULTS: plan["environments"][task["environment"]].get(DEFAULTS, "")}
            variables |= as_defaults(values, listed | variables)


def steer_open_mpi(variables: dict[str, str], jobspec: Jobspec, size: int) -> None:
    """Let Open MPI 4's launcher start, and keep its programs from starting without one.

    Tasks that are meant to be the ranks of one program had better fail than each take itself for
    rank 0 of 1.
    """
    if jobspec.nested or jobspec.tasks[0].command[0].rpartition("/")[2].startswith(_LAUNCHERS):
        for name, value in _NOT_UNDER_FLUX.items():
            variables.setdefault(name, value)
    elif _has_pmi(jobspec, size) and not jobspec.shell.torch:
        for name, value in _NOT_UNDER_FLUX.items():
            if variables.get(name) == value:  # copied from the script that submitted this job
                del variables[name]
        if size > 1 and "FLUX_PMI_LIBRARY_PATH" not in variables:
            variables |= as_defaults(_NO_OPEN_MPI, variables)


def into_container(plan: Plan, launch: NodeLaunch, runtime: str) -> list[str]:
    """Fit PMI to what the runtime can pass on. Returns the options that it needs for that."""
    if "pmi" not in plan or runtime == "apptainer":  # whose container is a child process
        return []
    if runtime == "podman":  # which passes on descriptors from 3 up
        plan["pmi"]["fd"] = 3
        for task in plan["tasks"]:
            task["variables"]["PMI_FD"] = "3"
        return ["--preserve-fds=1"]
    if launch.jobspec.shell.pmi:
        raise SkerryError("Docker cannot pass PMI_FD into a container; use Podman or Apptainer")
    del plan["pmi"]
    for task in plan["tasks"]:  # With no PMI_FD, each MPI program would run as rank 0 of 1.
        task["variables"]["PMI_FD"] = str(_NEVER_OPEN)
    return []


def _has_pmi(jobspec: Jobspec, size: int) -> bool:
    # A lone MPI program starts by itself, and a lone script may then run several in turn.
    wish = jobspec.shell.pmi
    return size > 1 if wish is None else wish


def _mapping(task_nodes: list[int]) -> str:
    mapping = taskmap.to_pmi(task_nodes)
    if len(mapping) > _LONGEST_MAPPING:
        # MPICH repeats a mapping until every task has a node, so one turn of a cycle is enough.
        _, nodes, each, _ = taskmap.encode(task_nodes)[0]
        turn = task_nodes[: nodes * each]
        is_cycle = task_nodes[len(turn) :] == task_nodes[: -len(turn)]
        return taskmap.to_pmi(turn) if is_cycle else ""
    return mapping


def _port(launch: Launch, node: int) -> int:
    """Return a port for the job's first CPU, which no other job has, even under another daemon."""
    grant, host = launch.allocation.grants[node], launch.hosts[node]
    if not grant.cores:
        return _PORTS_BY_JOB[launch.job % 1201]  # a prime, as the low bits of ids are mostly zero
    cores = host.inventory.cores
    cpu = cores[idset.mask_ids(grant.cores)[0]].cpus[0]
    if host.address.startswith("127.") or host.address == "::1":  # Rehearsed nodes share ports.
        cpu += grant.rank * (max(core.cpus[0] for core in cores) + 1)
    return _PORTS_BY_CPU[cpu % len(_PORTS_BY_CPU)]
