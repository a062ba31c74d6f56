"""On a large cluster too, an estimate is as current as the rest of its reason."""

import pytest

from skerry.scheduler.model.events import NodeDrained
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import copies, machine

NODES = 1000


@pytest.fixture
def story():
    """A job waits for every node. It was to start at 100, but that job has just ended early."""
    bench = Bench(copies(machine(2), NODES + 1))
    last = bench.submit("slot[2]>node", 100)
    bench.submit(f"slot[{NODES - 1}]>node", 50)
    wide = bench.submit(f"slot[{NODES}]>node", 10)
    assert bench.why(wide)["estimated_start"] == 100
    bench.finish(last)
    return bench, wide


def test_an_early_exit_moves_the_estimate_at_once(story):
    bench, wide = story

    reason = bench.why(wide)

    assert (reason["estimated_start"], reason["available"]) == (50, 2)


def test_it_is_told_that_exactly_the_nodes_that_are_free_would_do():
    bench = Bench(copies(machine(2), 200))
    bench.submit("slot[91]>node")

    assert bench.why(bench.submit("slot[190]>node"))["would_start_with"]["count"] == 109


def test_a_drain_renews_it(story):
    bench, wide = story
    bench.tell(NodeDrained(0, "a bad fan"))

    assert bench.why(wide)["estimated_start"] == 50


def test_no_job_behind_it_is_promised_what_is_reserved(story):
    bench, wide = story

    assert bench.why(bench.submit("slot[3]>node", 500))["would_start_with"]["count"] == 1
    assert bench.why(bench.submit("slot[2]>node", 500))["behind"] == name(wide)
    assert bench.submit("slot>node", 500).state == "RUN"
