"""The daemon's figures and a census of its jobs and hardware, in Prometheus's format.

Labels take their values from fixed lists or the config file: none names a user or a node.
"""

import time
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from skerry.scheduler.daemon import metrics
from skerry.scheduler.daemon.metrics import Counters, Histogram
from skerry.scheduler.runtime import Runtime

_version = cache(lambda: version("skerry"))
_PROCESS = ProcessCollector(namespace="skerry", registry=None)


async def scrape(instance: Runtime) -> bytes:
    core = instance.daemon.core
    jobs = await metrics.count_jobs(core.active.values(), core.scheduler.view.rules.queues)
    registry = CollectorRegistry()
    registry.register(_Scrape(instance, jobs))
    return generate_latest(registry)


class _Scrape(Collector):
    def __init__(self, instance: Runtime, jobs: metrics.JobCounts) -> None:
        self._instance, self._jobs = instance, jobs
        self._core = instance.daemon.core

    def collect(self) -> Iterator[Metric]:
        info = _gauge("info", "Always 1.", ("version", "rehearsal"))
        info.add_metric((_version(), str(self._instance.rehearsal).lower()), 1)
        yield info
        yield from self._queue()
        yield from _history(self._instance.daemon.counters)
        yield from self._hardware()
        yield from _PROCESS.collect()

    def _queue(self) -> Iterator[Metric]:
        counts, first = self._jobs
        jobs = _gauge("jobs", "Active jobs, nested ones too.", ("state", "queue"))
        for queue in ("", *self._core.scheduler.view.rules.queues):
            for state in metrics.JOB_STATES:
                jobs.add_metric((state, queue), counts[state, queue])
        yield jobs
        yield GaugeMetricFamily(
            "skerry_longest_wait_seconds",
            "Age of the oldest job that waits for resources; 0 if there is none.",
            0 if first is None else max(time.time() - first, 0),
        )
        nests = len(self._core.table.nested)
        yield GaugeMetricFamily("skerry_nested_instances", "Nested instances that run.", nests)

    def _hardware(self) -> Iterator[Metric]:
        resources = self._core.scheduler.resources
        parts = metrics.count_hardware(resources).items()
        yield _by_state("nodes", "Nodes.", metrics.count_nodes(resources))
        yield _by_state("cores", "Cores.", {state: n.cores for state, n in parts})
        yield _by_state("gpus", "GPUs not in MIG mode.", {state: n.gpus for state, n in parts})
        yield _by_state("mig_slices", "MIG slices.", {state: n.slices for state, n in parts})
        yield _by_state(
            "withheld_gpus",
            "GPUs kept from new jobs: drained after an error, or busy with other programs.",
            metrics.count_gpu_outages(resources),
        )
        members = self._instance.hub.roll.by_rank.values() if self._instance.hub else ()
        connected = sum(member.link is not None for member in members)
        agents = {"connected": connected, "disconnected": len(members) - connected}
        yield _by_state("agents", "Agents that have joined and not left for good.", agents)


def _history(figures: Counters) -> Iterator[Metric]:
    for name, help, count in (
        ("jobs_submitted", "Jobs accepted.", figures.submitted),
        ("jobs_started", "Allocations of resources to jobs, retries too.", figures.started),
        ("jobs_requeued", "Attempts after which the job was queued again.", figures.requeued),
        ("commit_failures", "Failed writes to the state directory.", figures.failed_commits),
    ):
        yield CounterMetricFamily(f"skerry_{name}", help, count)
    ended = CounterMetricFamily("skerry_jobs_ended", "Jobs that have ended.", labels=("result",))
    for result, count in figures.ended.items():
        ended.add_metric((str(result).lower(),), count)
    yield ended
    yield _histogram("job_wait", "From a job's submission to its first allocation.", figures.waits)
    yield _histogram("match", "One pass that matches waiting jobs to resources.", figures.passes)
    yield _histogram("commit", "One write to the state directory, with its sync.", figures.commits)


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
