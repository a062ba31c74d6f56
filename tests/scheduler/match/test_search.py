"""Long searches: how far they go, and that they pause."""

import pytest

from skerry.scheduler.match import search
from skerry.scheduler.match.search import in_steps, tally
from skerry.scheduler.model.events import ClockTicked, JobsSubmitted
from skerry.scheduler.queue import backfill
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import Scene, cluster, copies, machine, request

# Each is found only after more than 10,000 choices.
SHARES = "node>(slot:a[5]>gpu-memory[17],slot:b[5]>gpu-memory[23],slot:c[5]>gpu-memory[20])"
SLOTS = "slot:a[11]>core[3],slot:b[12]>core[4],slot:c[7]>core[10]"
hard = pytest.mark.parametrize(
    ("text", "node", "nodes"), [(SHARES, machine(32, 8), 1), (SLOTS, machine(16), 10)]
)


@hard
def test_a_long_search_pauses_and_is_not_made_twice(text, node, nodes):
    scene, marks = Scene(copies(node, nodes)), [tally.choices]

    marks += (tally.choices for _ in in_steps(lambda: scene.ever(text)))

    assert len(marks) > 5 and max(map(int.__sub__, marks[1:], marks)) < 2000
    before = tally.choices
    assert scene.ever(text) and scene.match(text)
    assert tally.choices - before < 500


@hard
def test_a_job_that_needs_it_starts_on_the_idle_cluster_after_short_passes(text, node, nodes):
    bench = Bench(copies(node, nodes))
    job, choices = bench.job(text), []
    bench.handle(JobsSubmitted([job]))

    while job.state == "SCHED":
        before = tally.choices
        bench.handle(ClockTicked(bench.now))
        choices.append(tally.choices - before)
        assert len(choices) < 100

    assert job.state == "RUN" and max(choices) < 2000 and sum(choices) > 10_000


@pytest.mark.parametrize("text", ["slot[1-]>core", "node[1-]>slot>core,slot>(core,memory)"])
def test_a_wide_match_on_nodes_that_all_differ_is_spread_over_passes(monkeypatch, text):
    monkeypatch.setattr(backfill, "_MOST_PLACEMENTS", 10)
    bench, passes = Bench(cluster(*(machine(4, memory=16 + n) for n in range(40)))), 0
    job = bench.job(text)
    bench.handle(JobsSubmitted([job]))

    while job.state == "SCHED" and (passes := passes + 1) < 100:
        bench.handle(ClockTicked(bench.now))

    assert passes > 3 and len(job.allocation.grants) == 40


def test_pausing_does_not_change_what_is_found():
    scene = Scene(copies(machine(16), 10))
    at_once = scene.match(SLOTS)
    search._trails.clear()

    assert list(in_steps(lambda: scene.match(SLOTS)))
    assert scene.match(SLOTS) == at_once


def test_a_request_that_needs_the_long_search_on_an_idle_node_gets_it_on_a_busy_one():
    scene = Scene(cluster(machine(32, 8)))
    scene.start("slot>core")
    assert scene.match(SHARES)


def test_a_request_is_not_admitted_because_a_larger_one_is_easier_to_arrange(monkeypatch):
    matcher, searched = Scene(cluster(machine(32, 8))).matcher, []
    monkeypatch.setattr(matcher, "least", searched.append)

    matcher.can_ever_fit(request(SHARES))

    assert searched == [request(SHARES)]


@pytest.mark.parametrize("nodes", [10, pytest.param(11, marks=pytest.mark.slow)])
def test_backfill_does_not_starve_a_job_that_needs_the_long_search(nodes):
    bench = Bench(copies(machine(16), nodes))
    bench.submit_all(*(bench.job("slot>core[16]", 10) for _ in range(3)))
    job = bench.submit(SLOTS, 100)

    for now in range(1, 12):
        bench.submit("slot>core", 50)
        bench.run_until(now)

    assert job.t_run == 10
