"""What the first rank tells the user: what it has, and what of the allocation goes unused."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence

from skerry.api.start.launchers import slurm_step
from skerry.api.start.request import Request
from skerry.api.text import counted
from skerry.jobspec import hostlist
from skerry.scheduler.discovery import causes
from skerry.scheduler.model.cluster import Node


def summary(nodes: Sequence[Node], ends_at: float | None, *, rehearsal: bool) -> str:
    gpus = [gpu for node in nodes for gpu in node.inventory.gpus]
    amounts = [
        counted(sum(len(node.inventory.cores) for node in nodes), "core"),
        counted(sum(not gpu.mig_mode for gpu in gpus), "GPU"),
    ]
    if slices := sum(len(gpu.slices) for gpu in gpus):
        amounts.append(counted(slices, "MIG slice"))
    until = time.strftime(", until %F %T", time.localtime(ends_at)) if ends_at else ""
    names = hostlist.encode([node.name for node in nodes])
    return (
        f"{'a rehearsal' if rehearsal else 'started'} with {', '.join(amounts)} on {names}{until}"
    )


def warnings(request: Request, nodes: Sequence[Node], hosts: Sequence[str]) -> Iterator[str]:
    """`hosts` has an entry for each of the launcher's ranks."""
    launcher, environ = request.place.launcher, request.environ
    if request.settings.head:
        nodes, hosts = nodes[1:], hosts[1:]
    if len(set(hosts)) < len(hosts):
        idle = len(hosts) - len(nodes)
        yield (
            "ranks that share a host have divided it, and a task cannot span their nodes"
            + (f" (no core was left for {counted(idle, 'rank')})" if idle else "")
            + "; launch one rank on each host to keep it whole"
        )
    elif launcher == "srun":
        bound = [node.name for node in nodes if len(node.inventory.cores) == 1]
        if bound and max(len(node.inventory.cores[0].cpus) for node in nodes) < _slurm_cpus(
            environ
        ):
            yield (
                f"srun bound {hostlist.encode(bound)} to one core, of up to {_slurm_cpus(environ)} "
                "CPUs a node in the allocation; for all of them use srun --whole --cpu-bind=none"
            )
    elif launcher in _UNBINDING:
        # Open MPI binds unasked, also to whole sockets.
        bound = [
            node.name
            for node in nodes
            if any(each.why == causes.AFFINITY.why for each in node.inventory.excluded)
            and (launcher == "mpirun" or len(node.inventory.cores) == 1)
            and not 0 < _slurm_cpus(environ) <= sum(len(c.cpus) for c in node.inventory.cores)
        ]
        if bound:
            yield (
                f"{launcher} bound {hostlist.encode(bound)} to a part of the cores, and only that "
                f"part is offered; for all of them use {_UNBINDING[launcher]}"
            )
    if not (launcher or slurm_step(environ)) and environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
        yield (
            f"only this host is used, of the allocation's {environ['SLURM_JOB_NUM_NODES']}; "
            "for all of them use srun --ntasks-per-node=1 skerry start"
        )
    yield from dict.fromkeys(each for node in nodes for each in node.inventory.warnings)


def _slurm_cpus(environ: Mapping[str, str]) -> int:
    """The most on any node. The variable reads like 72(x2),36."""
    counts = re.findall(r"(?:^|,)(\d+)", environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return max(map(int, counts), default=0)


_UNBINDING = {
    "mpirun": "mpirun --bind-to none",
    "mpiexec": "mpiexec -bind-to none",
    "PALS": "mpiexec --cpu-bind none",
    "jsrun": "jsrun -c ALL_CPUS --bind=none",
}
