"""Where the cluster comes from: this machine, a recording, or the config file."""

import socket
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.machine import discover
from skerry.scheduler.graph import config
from skerry.scheduler.graph.fields import located
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.model.cluster import NO_HARDWARE, Cluster


class Machines(NamedTuple):
    """A cluster, and whether it is only described, so that jobs on it are a rehearsal."""

    cluster: Cluster
    rehearsal: bool


class ClusterSource(NamedTuple):
    """The options that say which cluster to schedule on."""

    topology: Path | None = None
    nodes: int | None = None
    reserve_cpus: Collection[int] = ()
    use_isolated: bool = False
    tables: Mapping[str, Any] | None = None  # the cluster's part of the config file
    config: Path = Path()  # that file
    name: str | None = None
    memory: int | None = None
    head: bool = False


def host_name() -> str:
    return socket.gethostname().partition(".")[0]


def find_cluster(source: ClusterSource) -> Machines:
    usable: dict[str, Any] = {
        "reserve_cpus": source.reserve_cpus,
        "use_isolated": source.use_isolated,
    }
    if source.nodes is not None and source.topology is None:
        raise SkerryError(
            "--nodes makes copies of a recorded machine, so it needs --topology; "
            "to record this one: skerry discover --json > machine.json"
        )
    with located(str(source.config)):
        described = bool(source.tables and config.defines_nodes(source.tables))
    if source.head and (described or source.topology):
        raise SkerryError("--head offers no cores, so it cannot rehearse on a described machine")
    cluster = None
    if source.topology:
        cluster = load_cluster(source.topology, nodes=source.nodes, **usable)
    elif not described:
        inventory = NO_HARDWARE if source.head else discover(memory=source.memory, **usable)
        cluster = Cluster.of([(source.name or host_name(), inventory)])
    if cluster is None or source.tables:
        with located(str(source.config)):
            cluster = config.apply(cluster, source.tables or {}, source.config.parent, **usable)
    return Machines(cluster, rehearsal=described or source.topology is not None)
