"""Booking jobs on a changed cluster ahead, while they come and go, ends as doing it all at once."""

import random
from dataclasses import replace
from itertools import islice

from skerry.scheduler.match.record import from_record, to_record
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.events import HardwareChanged
from tests.scheduler.history import History, for_each_seed
from tests.scheduler.match.build import machine


def check(seed):
    history, rng, under_way = History(seed), random.Random(seed), []
    bench = history.bench

    def move(cluster):
        running = [bench.core.active[job] for job in bench.resources.held]
        records = [job.record or to_record(job.allocation, bench.table.cluster) for job in running]
        ends = [bench.scheduler.view.end_of(job.id) for job in running]
        expected = Resources(cluster)
        for job, record in zip(running, records, strict=True):
            expected.take(job.id, from_record(record, cluster))

        bench.core.handle(HardwareChanged(cluster))

        assert bench.resources.held == expected.held == {job.id: job.allocation for job in running}
        assert [bench.scheduler.view.end_of(job.id) for job in running] == ends
        for rank in range(3):
            assert bench.resources.state.free(rank).cores == expected.state.free(rank).cores

    def after_step(_):
        if not under_way:
            node = rng.choice(bench.table.cluster.nodes)
            changed = replace(node, inventory=machine(rng.choice([4, 6]), 2, memory=16))
            cluster = bench.table.cluster.with_nodes([changed])
            under_way.extend([cluster, bench.core.prepare_for(cluster)])
        list(islice(under_way[1], 2))
        if rng.random() < 0.3:
            move(under_way[0])
            under_way.clear()

    history.run(40, after_step)


def test_the_books_are_those_of_booking_every_job_anew():
    for_each_seed(range(6), check)
