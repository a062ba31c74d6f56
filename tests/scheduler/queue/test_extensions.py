"""A trial of an extension says what the real queue then does."""

import random
from collections import Counter

from tests.scheduler.core.bench import Bench
from tests.scheduler.history import REQUESTS, for_each_seed
from tests.scheduler.match.build import copies, machine


def verdict_of(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def test_an_extension_passes_exactly_if_the_first_in_line_then_starts_no_later():
    verdicts = Counter()

    def check(seed):
        rng, bench = random.Random(seed), Bench(copies(machine(6, 2, memory=16), 3))
        for _ in range(12):
            bench.submit(rng.choice(REQUESTS), rng.randrange(10, 100, 10))
        view = bench.scheduler.view
        for job in bench.running:
            if first := view.first_in_line:
                before, longer = view.estimate(first, 0), job.duration + rng.choice([5, 30])
                delay = verdict_of(view.extension_trial(0).extend(job, longer))
                assert view.estimate(first, 0) == before, "the trial has changed the queue"
                bench.retime(job, longer)
                assert delay == ((first, before) if view.estimate(first, 0) > before else None)
                verdicts[delay is None] += 1

    for_each_seed(range(40), check)

    assert min(verdicts[True], verdicts[False]) > 20
