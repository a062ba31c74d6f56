"""The daemon's counters and the present numbers of its jobs and hardware, in Prometheus's format.

Labels take their values from fixed lists or the config file: none names a user or a node.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from functools import cache
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon import metrics
from skerry.scheduler.daemon.metrics import Counters, Histogram
from skerry.scheduler.fleet.hub.hub import Hub, Overview
from skerry.scheduler.match.resources import ReadOnlyResources

_version = cache(lambda: version("skerry"))
_PROCESS = ProcessCollector(namespace="skerry", registry=None)


class _Scrape(list[Metric], Collector):
    def collect(self) -> list[Metric]:
        return self


async def scrape(table: JobTable, counters: Counters, hub: Hub, now: float) -> bytes:
    """Return all metrics, in Prometheus's text format."""
    info = _gauge("info", "Always 1.", ("version", "rehearsal"))
    info.add_metric((_version(), str(hub.rehearsal).lower()), 1)
    jobs = [each async for each in _jobs(table, now)]
    hardware = _hardware(table.top.scheduler.view.resources, hub.overview())
    families = info, *jobs, *_history(counters), *hardware, *_PROCESS.collect()
    return generate_latest(_Scrape(families))


async def _jobs(table: JobTable, now: float) -> AsyncIterator[Metric]:
    queues = table.top.scheduler.view.rules.queues
    counts, first = await metrics.count_jobs(table.active, queues)
    jobs = _gauge("jobs", "Active jobs, nested ones too.", ("state", "queue"))
    for queue in ("", *queues):
        for state in metrics.JOB_STATES:
            jobs.add_metric((state, queue), counts[state, queue])
    yield jobs
    help = "Age of the oldest job that waits for resources; 0 if there is none."
    longest = 0 if first is None else max(now - first, 0)
    yield GaugeMetricFamily("skerry_longest_wait_seconds", help, longest)
    nested = len(table.nested)
    yield GaugeMetricFamily("skerry_nested_instances", "Nested instances that run.", nested)


def _hardware(resources: ReadOnlyResources, overview: Overview) -> Iterator[Metric]:
    devices = metrics.count_hardware(resources).items()
    yield _by_state("nodes", "Nodes.", metrics.count_nodes(resources))
    yield _by_state("cores", "Cores.", {state: n.cores for state, n in devices})
    yield _by_state("gpus", "GPUs not in MIG mode.", {state: n.gpus for state, n in devices})
    yield _by_state("mig_slices", "MIG slices.", {state: n.slices for state, n in devices})
    help = "GPUs kept from new jobs: drained after an error, or busy with other programs."
    yield _by_state("withheld_gpus", help, metrics.count_gpu_outages(resources))
    agents = [each.is_connected for each in (overview.agents or {}).values()]
    counts = {"connected": agents.count(True), "disconnected": agents.count(False)}
    yield _by_state("agents", "Agents that have joined and not left for good.", counts)


def _history(counters: Counters) -> Iterator[Metric]:
    for name, help, count in (
        ("jobs_submitted", "Jobs accepted.", counters.submitted),
        ("jobs_started", "Allocations of resources to jobs, retries too.", counters.started),
        ("jobs_requeued", "Attempts after which the job was queued again.", counters.requeued),
        ("commit_failures", "Failed writes to the state directory.", counters.failed_commits),
    ):
        yield CounterMetricFamily(f"skerry_{name}", help, count)
    ended = CounterMetricFamily("skerry_jobs_ended", "Jobs that have ended.", labels=("result",))
    for result, count in counters.ended.items():
        ended.add_metric((str(result).lower(),), count)
    yield ended
    yield _histogram("job_wait", "From a job's submission to its first allocation.", counters.waits)
    yield _histogram("match", "One pass that matches waiting jobs to resources.", counters.passes)
    yield _histogram("commit", "One write to the state directory, with its sync.", counters.commits)


def _gauge(name: str, help: str, labels: tuple[str, ...]) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"skerry_{name}", help, labels=labels)


def _by_state(name: str, help: str, counts: Mapping[str, int]) -> Metric:
    gauge = _gauge(name, help, ("state",))
    for state, count in counts.items():
        gauge.add_metric((state,), count)
    return gauge


def _histogram(name: str, help: str, histogram: Histogram) -> Metric:
    bounds = [*map(str, histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"skerry_{name}_seconds", help, buckets, histogram.total)
