"""Schedules and figures that can be worked out on paper."""

import gzip

import pytest

from tests import needs
from tests.daemon import GPU_NODE
from tests.scheduler.simulation.traces import MORNING, starts, swf


@pytest.fixture
def replay(simulate, tmp_path):
    def call(text, *options, policy="easy"):
        (tmp_path / "trace.swf").write_text(text)
        return simulate("trace.swf", "--queue-policy", policy, *options)["results"][0]

    return call


def test_the_policies_disagree_on_the_example(simulate):
    results = simulate(MORNING)["results"]

    in_minutes = {one["queue_policy"]: [start / 60 for start in starts(one)] for one in results}
    assert in_minutes == {
        "fcfs": [0, 60, 90, 120, 120, 120, 120],
        # Job 4 does not delay job 2, which alone has a reservation, but it does delay job 3.
        "easy": [0, 60, 135, 15, 20, 40, 90],
        "hybrid": [0, 60, 90, 120, 20, 40, 120],
        "conservative": [0, 60, 90, 120, 20, 40, 120],
    }


def test_the_figures(replay):
    result = replay(swf((1000, 100, 4, 100), (1020, 40, 2, 40), (1050, 2, 1, 2)), policy="fcfs")

    assert starts(result) == [0, 100, 100]
    assert result["makespan"] == 140
    assert result["utilisation"] == {"cores": (400 + 80 + 2) / (4 * 140), "gpus": None}
    assert result["wait"] == pytest.approx({"mean": 130 / 3, "median": 50, "p95": 80, "max": 80})
    # The job of 2 s counts as one of 10.
    assert result["bounded_slowdown"] == pytest.approx({"mean": (1 + 3 + 5.2) / 3, "max": 5.2})


@pytest.mark.parametrize(
    ("limits", "expected"), [("recorded", 110), ("1", 2), ("1.5x", 2), ("none", 110)]
)
def test_backfill_goes_by_time_limits_and_not_by_run_times(replay, limits, expected):
    trace = swf((0, 100, 2, 100), (1, 10, 4, 10), (2, 50, 2, 500))
    assert starts(replay(trace, "--time-limits", limits))[2] == expected


def test_a_job_stops_at_its_limit_and_one_of_no_length_frees_its_cores_at_once(replay):
    result = replay(swf((0, 500, 4, 60), (0, 0, 4, -1), (0, 5, 4, -1)))
    assert (starts(result), result["makespan"]) == ([0, 60, 60], 65)


def test_load_compresses_arrivals_and_limit_takes_the_earliest_jobs(replay):
    trace = swf((300, 1, 1, 1), (100, 1, 1, 1), (200, 1, 1, 1))
    jobs = replay(trace, "--load", 4, "--limit", 2)["schedule"]
    assert [(job["id"], job["submit"]) for job in jobs] == [("2", 0), ("3", 25)]


@pytest.mark.parametrize(
    ("processor", "expected", "gpus_used"),
    [("core", [0, 0, 0], 0), ("gpu", [0, 0, 0], 5 / 8), ("node", [0, 10, 20], 5 / 6)],
)
def test_a_processor_becomes_a_core_a_gpu_or_a_node(replay, processor, expected, gpus_used):
    trace = swf((0, 10, 2, 10), (0, 10, 2, 10), (0, 10, 1, 10))
    result = replay(trace, "--topology", GPU_NODE, "--nodes", 2, "--processor", processor)
    assert starts(result) == expected
    assert result["utilisation"]["gpus"] == pytest.approx(gpus_used)


def test_a_match_policy_that_takes_whole_nodes_makes_small_jobs_wait(simulate, tmp_path):
    (tmp_path / "trace.swf").write_text(swf((0, 10, 1, 10), (0, 10, 1, 10)))
    policies = "--queue-policy", "easy", "--match-policy", "pack,lonodex"
    results = simulate("trace.swf", "--topology", GPU_NODE, *policies)["results"]
    assert list(map(starts, results)) == [[0, 0], [0, 10]]


def test_a_config_file_describes_the_cluster(replay, tmp_path):
    (tmp_path / "site.toml").write_text('[[node]]\nhosts = "n[0-2]"\ncores = 2\n')
    assert starts(replay(swf((0, 10, 6, 10), (0, 10, 1, 10)), "--config", "site.toml")) == [0, 10]


def test_rules_that_are_not_replayed_are_named(simulate, tmp_path):
    (tmp_path / "site.toml").write_text('[caps."*"]\njobs = 1\n')
    (tmp_path / "trace.swf").write_text(swf((0, 10, 1, 10)))
    study = simulate("trace.swf", "--topology", GPU_NODE, "--config", "site.toml")
    assert study["trace"]["notes"] == ["the config file's queues and caps are not replayed"]


def test_a_job_that_can_never_fit_is_counted_and_holds_up_nobody(replay):
    result = replay(swf((0, 10, 5, 10), (1, 10, 4, 10)), policy="fcfs")
    (skipped,) = result["skipped"]
    assert (starts(result), skipped["first"], skipped["why"]) == ([1], "1", "can never fit")
    assert "5" in skipped["detail"]


def test_fcfs_on_a_real_log_agrees_with_counting_processors(simulate):
    log = needs.shared("traces/NASA-iPSC-1993-3.1-cln.swf.gz")
    lines = gzip.decompress(log.read_bytes()).decode().splitlines()
    expected, running, now = [], [], 0
    for fields in [line.split() for line in lines if not line.startswith(";")][:1000]:
        submit, run_time, size = int(fields[1]) / 2, int(fields[3]), int(fields[4])
        now = max(now, submit)
        while sum(held for _, held in running) + size > 128:
            now = max(now, running.pop(0)[0])
        running = sorted([*running, (now + run_time, size)])
        expected.append(now)

    study = simulate(log, "--limit", 1000, "--load", 2, "--queue-policy", "fcfs,easy")

    fcfs, easy = study["results"]
    assert starts(fcfs) == expected
    assert easy["wait"]["mean"] < fcfs["wait"]["mean"] / 2
    assert "no time limit is recorded" in study["trace"]["notes"][0]
