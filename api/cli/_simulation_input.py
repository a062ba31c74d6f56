"""Which jobs `skerry simulate` replays, and on which cluster. Each comes with a name to show."""

import argparse
from math import ceil
from pathlib import Path
from typing import Any

from rich.progress import Progress

from skerry.api.client import Client, UnreachableError
from skerry.api.server.settings import Settings
from skerry.jobspec.model import Request
from skerry.jobspec.parse import load
from skerry.scheduler.graph import config, jgf_reader
from skerry.scheduler.graph.source import find_site
from skerry.scheduler.model.cluster import Cluster, ClusterError
from skerry.scheduler.simulation import files, history
from skerry.scheduler.simulation.trace import Trace, TraceError

# SWF does not say where jobs ran, so any processor is as good as another. On large nodes a job has
# few parts, and a replay is some six times quicker than on nodes of one processor.
_PROCESSORS_A_NODE = 64


def trace_from(args: argparse.Namespace, progress: Progress) -> tuple[str, Trace]:
    if args.trace:
        name = "standard input" if args.trace == files.STDIN else args.trace.absolute().name
        return name, files.read_trace(args.trace, args.processor, args.limit)
    files.refuse_processor(args.processor)
    client = Client(args.url)
    try:
        listing = client.jobs()
    except UnreachableError as error:
        raise TraceError(f"no trace is named, so the daemon was asked, but {error}") from None
    task = progress.add_task("jobspecs", total=args.limit or len(listing["jobs"]))

    def request_of(job_id: str) -> Request:
        progress.advance(task)
        return load(client.read(job_id, "jobspec")).request

    trace = history.read(listing, args.limit, request_of)
    progress.remove_task(task)
    return "the daemon's history", trace


def cluster_for(trace: Trace, settings: Settings, args: argparse.Namespace) -> tuple[str, Cluster]:
    source = settings.source
    if source.topology or source.nodes or _defines_nodes(settings):
        return (source.topology or source.config).name, find_site(source).cluster
    if trace.processors:
        origin, cluster = "the trace's header", _machine_of(trace.processors, args.processor)
    elif args.trace is None:
        graph = Client(args.url).resources("jgf")["graph"]
        origin, cluster = "the daemon", jgf_reader.Reader(graph).cluster()
    else:
        return "this machine", find_site(source).cluster
    try:
        return origin, config.apply(cluster, settings.cluster_tables, source.config.parent)
    except ClusterError as error:
        raise ClusterError(f"{source.config}: {error}") from None


def _defines_nodes(settings: Settings) -> bool:
    try:
        return config.defines_nodes(settings.cluster_tables)
    except ClusterError as error:
        raise ClusterError(f"{settings.config}: {error}") from None


def _machine_of(processors: int, processor: str | None) -> Cluster:
    nodes = processors if processor == "node" else ceil(processors / _PROCESSORS_A_NODE)
    each, larger = divmod(processors, nodes)
    tables: list[dict[str, Any]] = [
        {"hosts": f"node[{first}-{end - 1}]", "cores": size}
        | ({"gpus": size} if processor == "gpu" else {})
        for first, end, size in ((0, larger, each + 1), (larger, nodes, each))
        if first < end
    ]
    try:
        return config.apply(None, {"node": tables}, Path())
    except ClusterError as error:
        raise ClusterError(
            f"cannot build the machine in the trace's header, of {processors:,} processors "
            f"({error}); describe one with --topology or --config"
        ) from None
