"""The environment that a part's tasks have in common, and the defaults that are laid over it."""

import re
from collections.abc import Mapping

from skerry.jobspec import jobid
from skerry.jobspec.environment import DEFAULTS, as_defaults, unpacked, without_defaults
from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.accounts import account, working_directory
from skerry.scheduler.node.launch import pmi
from skerry.scheduler.node.launch.cache import cached
from skerry.scheduler.node.shepherd import limits
from skerry.scheduler.node.shepherd.protocol import Plan, TaskPlan

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# With FLUX_URI, a program would ask the submitter's Flux about a job that it has never seen.
_NEVER = ("FLUX_URI", "SKERRY_JOIN_TOKEN")
# Facts about the submitter's shell, its terminal, or the task that it was.
_OF_THE_SUBMITTER = (
    "_", "OLDPWD", "SSH_TTY", "GPG_TTY",
    "FLUX_JOB_ID_PATH", "FLUX_ENCLOSING_ID", "FLUX_KVS_NAMESPACE", "FLUX_TERMINUS_SESSION",
    "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_NODE_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
)  # fmt: skip
# Each filters again after ROCR_VISIBLE_DEVICES, so a value from the submitter would hide AMD GPUs.
_SECOND_FILTERS = ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_OF_A_SLURM_TASK = re.compile(
    r"SLURMD_NODENAME|SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|NPROCS|NNODES|TASKS_PER_NODE"
    r"|JOB_(NUM_NODES|CPUS_PER_NODE|GPUS)|(NTASKS|STEP|CPUS_PER|CPU_BIND|GPUS|MEM_PER).*)"
)
# With these, an MPI program would look for the submitter's launcher. PMIx's parameters, and the
# places where it is installed, are mere settings.
_OF_A_LAUNCHER = re.compile(r"PMI_|PMIX_(?!MCA_|(\w*PREFIX|\w*(?<!TMP)DIR|HOME|ROOT)$)")
# By these, the mpiexec of MPICH, Intel MPI or Open MPI, or a `skerry start`, finds the submitter's
# allocation. It would start its ranks all over that, outside the job.
_OF_AN_ALLOCATION = frozenset({
    "SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_CPUS_ON_NODE", "SLURM_STEP_ID",
    "PBS_NODEFILE", "PBS_ENVIRONMENT", "LSB_HOSTS", "LSB_MCPU_HOSTS",
    "LSB_AFFINITY_HOSTFILE", "PE_HOSTFILE", "LOADL_HOSTFILE", "COBALT_NODEFILE",
})  # fmt: skip
# Open MPI needs only a job's id. Scripts name their files after those, so it is told to look away.
_JOB_IDS = frozenset({"SLURM_JOB_ID", "SLURM_JOBID", "LSB_JOBID"})
_OPEN_MPI_CHOICES = "OMPI_MCA_plm", "OMPI_MCA_ras", "PRTE_MCA_plm", "PRTE_MCA_ras"
# These tell it outright how to start them. Slurm sets some in every allocation since 23.11.
_STEERING = frozenset({
    "HYDRA_BOOTSTRAP", "HYDRA_LAUNCHER", "HYDRA_RMK", "HYDRA_LAUNCHER_EXTRA_ARGS",
    "I_MPI_HYDRA_BOOTSTRAP", "I_MPI_HYDRA_RMK", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
    *_OPEN_MPI_CHOICES,
})  # fmt: skip
_TO_A_SCHEDULER = re.compile(r"slurm|lsf|pbs|pbsdsh|tm|pals|sge|ll|cobalt|.*--external-launcher.*")
_SUSPECT = _OF_AN_ALLOCATION | _STEERING
# MKL, OpenBLAS, numexpr and PyTorch fall back on the first. Their own variables would override a
# value that a script gives it later.
THREAD_COUNTS = (
    "OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS",
    "GOMAXPROCS", "PYTHON_CPU_COUNT",
)  # fmt: skip


def part_environment(launch: NodeLaunch, entry: int, tmpdir: str) -> dict[str, str]:
    """Return the variables that a node's tasks of one entry in the jobspec have in common."""
    host, size = launch.host, launch.layout.size
    where = host.inventory, host.name, launch.uid, entry, size
    variables = dict(_inherit_cached(launch.jobspec, *where, has_pipes_for_all(launch)))
    variables["SKERRY_JOB_ID"] = variables["FLUX_JOB_ID"] = jobid.encode(launch.key.job)
    variables["SKERRY_JOB_SIZE"] = variables["FLUX_JOB_SIZE"] = str(size)
    variables["SKERRY_JOB_NNODES"] = variables["FLUX_JOB_NNODES"] = str(launch.layout.nodes)
    variables["SKERRY_JOB_TMPDIR"] = variables["FLUX_JOB_TMPDIR"] = tmpdir
    if launch.jobspec.scratch:
        variables["PWD"] = tmpdir
    # Flux's own client puts the copy's number in the jobspec.
    copy = variables.get("FLUX_JOB_CC") if launch.copy is None else str(launch.copy)
    if copy is not None:
        variables["SKERRY_JOB_CC"] = variables["FLUX_JOB_CC"] = copy
    variables["SKERRY_JOB_ATTEMPT"] = str(launch.key.attempt)
    variables["SKERRY_NODE"] = host.name
    variables["SKERRY_URL"] = launch.url
    variables["SKERRY_TOKEN"] = launch.token
    return variables


def has_pipes_for_all(launch: NodeLaunch) -> bool:
    """Return whether the node's limit on open files lets each task have pipes of its own."""
    tasks = len(launch.layout.ranks)
    return tasks <= limits.FEW_TASKS or limits.files_to_start(tasks) <= limits.most_files()


def _inherit(
    jobspec: Jobspec,
    inventory: Inventory,
    node: str,
    uid: int,
    entry: int,
    size: int,
    has_pipes: bool,
) -> dict[str, str]:
    """Return the jobspec's variables, less those that would be false or misleading on a node."""
    variables = unpacked(without_defaults(jobspec.environment or {}))
    if jobspec.environment is None or jobspec.login_environment:
        user, home = account(uid)
        variables = {"PATH": _PATH, "HOME": home, "USER": user, "LANG": "C.UTF-8"} | variables
    if changes := jobspec.tasks[entry].environment:
        variables = {k: v for k, v in {**variables, **changes}.items() if v is not None}
    filters = _SECOND_FILTERS if any(gpu.vendor == "amd" for gpu in inventory.gpus) else ()
    for name in variables.keys() & (_NEVER + _OF_THE_SUBMITTER + filters):
        del variables[name]
    if "SLURM_JOB_NODELIST" in variables:  # Else they were not copied, but written for this job.
        variables = {k: v for k, v in variables.items() if not _OF_A_SLURM_TASK.fullmatch(k)}
    variables = without_outer_launch(variables)
    if variables.keys() & _JOB_IDS:
        variables |= {name: _no_scheduler(variables.get(name, "")) for name in _OPEN_MPI_CHOICES}
    _correct(variables, jobspec, node, uid)
    pmi.steer_open_mpi(variables, jobspec, size)
    if has_pipes:  # It writes a line in pieces, which in one pipe would mingle with others'.
        variables |= as_defaults({"PYTHONUNBUFFERED": "1"}, variables)
    return variables


_inherit_cached = cached(_inherit, 32, by_id=2)  # Few, since each holds a jobspec and its files.


def _correct(variables: dict[str, str], jobspec: Jobspec, node: str, uid: int) -> None:
    """Make true what was copied from another directory, machine or account."""
    if "PWD" in variables:
        variables["PWD"] = working_directory(jobspec, uid)
    # To tcsh, which also sets HOSTTYPE, HOST is this machine. To compilers and servers it is not.
    named = variables.get("HOST")
    is_of_tcsh = "HOSTTYPE" in variables and named != variables.get("CONDA_TOOLCHAIN_HOST")
    if named and (is_of_tcsh or named == variables.get("HOSTNAME")):
        variables["HOST"] = node
    if "HOSTNAME" in variables:
        variables["HOSTNAME"] = node
    user, home = account(uid)
    if user != (other := variables.get("LOGNAME", user)) == variables.get("USER"):
        variables["USER"] = variables["LOGNAME"] = user
        if variables.get("HOME", "").endswith(f"/{other}"):
            variables["HOME"] = home


def set_defaults(plan: Plan, task: TaskPlan, values: Mapping[str, str]) -> None:
    """Give a task the values that the user has not set. Jobs that it submits inherit none."""
    common, own = plan["environments"][task["environment"]], task["variables"]
    taken = {name: common[name] for name in (*values, DEFAULTS) if name in common} | own
    task["variables"] = own | as_defaults(values, taken)  # a copy, as a binding's are shared


def set_regardless(plan: Plan, values: Mapping[str, str]) -> None:
    """Give every task the values, over the user's. Jobs that it submits inherit none."""
    for environment in plan["environments"]:
        for name in values:
            environment.pop(name, None)
    for task in plan["tasks"]:
        set_defaults(plan, task, values)


def without_outer_launch(variables: dict[str, str]) -> dict[str, str]:
    """Drop what would lead MPI to the launcher or the allocation that was copied from."""
    if "PMI" not in "".join(variables) and _SUSPECT.isdisjoint(variables):
        return variables  # faster than a look at each
    return {
        name: value
        for name, value in variables.items()
        if not (_OF_A_LAUNCHER.match(name) or name in _OF_AN_ALLOCATION)
        and not (name in _STEERING and _TO_A_SCHEDULER.fullmatch(value))
    }


def _no_scheduler(components: str) -> str:
    """Exclude Slurm and LSF from Open MPI's list of components to use or, after a ^, not to."""
    if components and not components.startswith("^"):
        return components
    left_out = {*filter(None, components[1:].split(",")), "lsf", "slurm"}
    return f"^{','.join(sorted(left_out))}"
