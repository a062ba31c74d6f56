"""`simulate`, which replays a trace of jobs under several policies."""

import argparse
import math
import sys
from collections.abc import Collection, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from skerry.api.cli import serve_options
from skerry.api.cli.render import simulation
from skerry.api.client.rest import RestClient
from skerry.api.client.transport import UnreachableError
from skerry.api.server.settings import Settings
from skerry.api.text import arguments
from skerry.api.text.arguments import Option, command
from skerry.jobspec.errors import FormatError, quote
from skerry.jobspec.model import Request
from skerry.jobspec.parser import load
from skerry.scheduler.graph import config
from skerry.scheduler.graph.jgf import reader
from skerry.scheduler.graph.source import find_cluster
from skerry.scheduler.match.matcher import POLICIES as MATCH_POLICIES
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.cluster import Cluster, ClusterError
from skerry.scheduler.queue.backfill import POLICIES as QUEUE_POLICIES
from skerry.scheduler.queue.backfill import BackfillScheduler
from skerry.scheduler.simulation import files, history
from skerry.scheduler.simulation.replay import Schedule, replay
from skerry.scheduler.simulation.study import Study
from skerry.scheduler.simulation.trace import TimeLimits, Trace, TraceError

_GREATEST_FACTOR = 1_000_000
# SWF does not say where jobs ran, so any processor is as good as another. On large nodes a job has
# few parts, and a replay is some six times quicker than on nodes of one processor.
_PROCESSORS_A_NODE = 64


def _policies(flag: str, known: Collection[str], default: str) -> Option:
    def parse(text: str) -> list[str]:
        names = arguments.words_of("policy", [*known, "all"], text)
        return list(known) if "all" in names else names

    help = f"of {', '.join(known)}, or all; each pair is replayed (default: {default})"
    return Option(f"{flag} P[,P...]", help, parse, action="extend")


def _factor(least: float, text: str, others: str = "") -> float:
    try:
        factor = float(text.removesuffix("x"))
    except ValueError:
        factor = math.nan
    if not least <= factor <= _GREATEST_FACTOR:
        raise FormatError(
            f"expected {others}a factor from {least:g} to {_GREATEST_FACTOR}, such as 1.5, "
            f"not {quote(text)}"
        )
    return factor


def _time_limits(text: str) -> TimeLimits:
    named: dict[str, TimeLimits] = {"recorded": "recorded", "none": "none"}
    return named.get(text) or _factor(1, text, others=f"{', '.join(named)} or ")


@command(
    Option(
        "trace TRACE",
        "SWF or the output of `skerry jobs --json`, plain or gzipped (- is standard input), "
        "or a stopped daemon's state directory (default: the running daemon's history)",
        Path,
        nargs="?",
    ),
    Option("--topology FILE", "a recorded machine or cluster (default: the trace's own)", Path),
    *serve_options.some("nodes"),
    serve_options.CONFIG,
    _policies("--queue-policy", QUEUE_POLICIES, "all"),
    _policies("--match-policy", MATCH_POLICIES, "the config file's, else pack"),
    Option("--limit N", "only the first N jobs (default: all, as does 0)", arguments.whole_number),
    Option(
        "--load FACTOR",
        "jobs arrive this many times as fast (default: 1)",
        partial(_factor, 0.001),
        default=1.0,
    ),
    Option(
        "--time-limits recorded|none|FACTOR",
        "what backfill is told of each job: its recorded limit (the default), "
        "nothing, or a multiple of its run time",
        _time_limits,
        default="recorded",
    ),
    Option(
        "--processor",
        "what an SWF processor becomes: a core (the default), a GPU with a core, or a whole node",
        choices=("core", "gpu", "node"),
    ),
    Option("--per-job", "show every job; in JSON, each result gains a `schedule`"),
    Option("--svg FILE", "also draw the timeline in this file (default: none)", Path),
    Option("--json", "print JSON, with times in seconds from the first submission"),
)
def simulate(args: argparse.Namespace) -> None:
    if args.svg:
        _check_svg_path(args)
    # Its own --queue-policy and --match-policy are lists, and no settings of a daemon.
    as_for_serve = argparse.Namespace(config=args.config, topology=args.topology, nodes=args.nodes)
    settings = serve_options.settings_from(as_for_serve)
    with _progress() as progress:
        source, recorded = _trace_from(args, progress)
        origin, cluster = _cluster_for(recorded, settings, args)
        trace = recorded.at_load(args.load).with_limits(args.time_limits)
        if settings.rules.queues or settings.rules.user_caps:
            trace = trace.noting("the config file's queues and caps are not replayed")
        schedules = list(_replays(trace, cluster, settings, args, progress))
    study = Study(source, trace, args.load, args.time_limits, origin, cluster, schedules)
    try:
        if args.svg:
            args.svg.write_text(simulation.as_svg(study), "utf-8")
    finally:  # A full disk must not cost the results.
        if args.json:
            arguments.print_json(study.to_json(per_job=args.per_job))
        else:
            print(*simulation.report(study, per_job=args.per_job), sep="\n")


def _check_svg_path(args: argparse.Namespace) -> None:
    if args.svg.is_dir() or not args.svg.parent.is_dir():
        args.usage_error(f"--svg needs a file in a directory that exists, not {args.svg}")
    inputs = filter(None, (args.trace, args.topology, args.config))
    if args.svg.resolve() in map(Path.resolve, inputs):
        args.usage_error(f"--svg would overwrite {args.svg}, which this command reads")


def _replays(
    trace: Trace, cluster: Cluster, settings: Settings, args: argparse.Namespace, progress: Progress
) -> Iterator[Schedule]:
    matchers = args.match_policy or [settings.match_policy]
    for queue, match in dict.fromkeys(product(args.queue_policy or QUEUE_POLICIES, matchers)):
        resources = Resources(cluster, match, mig_as_gpu=settings.mig_as_gpu)
        scheduler = BackfillScheduler(resources, queue)
        task = progress.add_task(f"{queue}/{match}", total=len(trace.jobs))
        yield replay(trace.jobs, scheduler, partial(progress.advance, task))


def _progress() -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (sys.stderr and sys.stderr.isatty()),
    )


def _trace_from(args: argparse.Namespace, progress: Progress) -> tuple[str, Trace]:
    """Return the jobs to replay, and a name to show for them."""
    if args.trace:
        name = "standard input" if args.trace == files.STDIN else args.trace.absolute().name
        return name, files.read_trace(args.trace, args.processor, args.limit)
    files.refuse_processor(args.processor)
    client = RestClient(args.url)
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


def _cluster_for(trace: Trace, settings: Settings, args: argparse.Namespace) -> tuple[str, Cluster]:
    """Return the cluster to replay on, and a name to show for it."""
    source = settings.source
    try:
        is_given = source.topology or source.nodes or config.defines_nodes(settings.cluster_tables)
    except ClusterError as error:
        raise ClusterError(f"{settings.config}: {error}") from None
    if is_given:
        return (source.topology or source.config).name, find_cluster(source).cluster
    if trace.processors:
        origin, cluster = "the trace's header", _machine_of(trace.processors, args.processor)
    elif args.trace is None:
        graph = RestClient(args.url).resources_as("jgf")["graph"]
        origin, cluster = "the daemon", reader.Reader(graph).cluster()
    else:
        return "this machine", find_cluster(source).cluster
    try:
        return origin, config.apply(cluster, settings.cluster_tables, source.config.parent)
    except ClusterError as error:
        raise ClusterError(f"{source.config}: {error}") from None


def _machine_of(processors: int, processor: str | None) -> Cluster:
    nodes = processors if processor == "node" else math.ceil(processors / _PROCESSORS_A_NODE)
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
