import random
import sys

import pytest

from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import machine

ONE = "slot>core"
ENDINGS = {
    "completed": lambda bench, job: bench.finish(job),
    "exited 1": lambda bench, job: bench.finish(job, status=256),
    "timed out": lambda bench, job: bench.fail(job, "timeout"),
    "canceled": lambda bench, job: (bench.cancel(job), bench.let_stop()),
}
MET_BY = {
    "afterok": ["completed"],
    "afternotok": ["exited 1", "timed out", "canceled"],
    "afterany": list(ENDINGS),
    "afterstart": list(ENDINGS),
    "afterexcept": ["timed out", "canceled"],
}


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("scheme", MET_BY)
def test_a_dependant_fares_the_same_whether_it_came_before_or_after_the_end(
    scheme, ending, is_late
):
    bench = Bench(machine())
    first = bench.submit(ONE)
    if is_late:
        ENDINGS[ending](bench, first)
    second = bench.submit(ONE, after=[(scheme, first)])
    if not is_late:
        assert second.state == ("RUN" if scheme == "afterstart" else "DEPEND")
        ENDINGS[ending](bench, first)

    if ending in MET_BY[scheme]:
        assert second.state == "RUN"
    else:
        assert (second.result, second.reason["code"]) == ("FAILED", "dependency")
        assert f"{name(first)} ({scheme})" in second.reason["message"]


def test_afterstart_waits_for_the_start_and_fails_if_none_comes():
    bench = Bench(machine(4))
    blocker, first, second = (bench.submit("slot>core[3]") for _ in range(3))
    follower, orphan = (bench.submit(ONE, after=[("afterstart", on)]) for on in (first, second))
    assert bench.why(follower)["message"] == f"it waits for {name(first)} to start (afterstart)"

    bench.cancel(second)
    bench.finish(blocker)

    assert follower.state == "RUN"
    assert orphan.reason["message"].endswith("which was canceled before it started")


def test_a_failure_runs_down_a_long_chain_and_each_job_names_its_origin():
    bench = Bench(machine())
    chain = [bench.job(ONE)]
    for _ in range(3000):
        chain.append(bench.job(ONE, after=[("afterok", chain[-1])]))
    rescue = bench.job(ONE, after=[("afternotok", chain[-1])])
    bench.submit_all(*chain, rescue)

    bench.finish(chain[0], status=256)

    assert {job.result for job in chain} == {"FAILED"}
    assert chain[-1].reason["origin"] == name(chain[0])
    assert f"never ran, because of {name(chain[0])}" in chain[-1].reason["message"]
    assert list(bench.core.active) == [rescue.id] and rescue.state == "RUN"


def test_a_job_waits_for_all_its_dependencies_and_says_which_are_left():
    bench = Bench(machine(8))
    firsts = [bench.submit(ONE) for _ in range(5)]
    last = bench.submit(ONE, after=[*(("afterok", job) for job in firsts), ("begin-time", 90.0)])
    assert bench.why(last)["unmet"] == 6 and "and for 3 more" in bench.why(last)["message"]

    bench.finish(*firsts)
    assert bench.why(last)["message"].startswith("it waits until 1970-01-01 00:01:30 UTC")
    bench.advance(100)

    assert last.t_run == 90


def test_singletons_run_one_at_a_time_even_if_one_between_is_canceled():
    bench = Bench(machine(8))
    plain = bench.submit(ONE, name="sync", user="ada")
    alone = {"name": "sync", "after": [("singleton", 0)]}
    first, second, third = (bench.submit(ONE, user="ada", **alone) for _ in range(3))
    other_users = bench.submit(ONE, user="bob", **alone)
    assert name(plain) in bench.why(third)["message"]

    bench.cancel(second)
    assert bench.running == [plain, other_users]
    bench.finish(plain)
    assert (first.state, third.state) == ("RUN", "DEPEND")
    bench.finish(first, status=256)
    assert third.state == "RUN"


def test_a_job_whose_dependency_is_met_takes_its_turn_by_age():
    bench = Bench(machine(1))
    running, oldest = bench.submit(ONE), bench.submit(ONE)
    older = bench.submit(ONE, after=[("afterok", running)])
    newer = bench.submit(ONE)

    bench.finish(running)
    bench.finish(oldest)

    assert (older.state, newer.state) == ("RUN", "SCHED")


def test_changing_a_waiting_job_moves_it_in_the_line():
    bench = Bench(machine(2))
    bench.submit(ONE, 100)
    wide, long = bench.submit("slot>core[2]", 10), bench.submit(ONE, 500)

    bench.change(long, urgency=0)
    bench.change(long, duration=50)
    assert bench.why(long)["code"] == "held"
    bench.change(long, urgency=16)
    bench.change(long, duration=5000)  # too late

    assert (long.state, long.expiration, wide.state) == ("RUN", 50, "SCHED")


def test_the_oldest_namesake_is_known_in_whatever_order_jobs_end():
    bench, rng = Bench(machine()), random.Random(1)
    for _ in range(300):
        if rng.random() < 0.6 and bench.waiting:
            bench.cancel(rng.choice(bench.waiting))
        else:
            options = {"name": rng.choice("ab"), "urgency": 0}
            bench.submit_all(*(bench.job(ONE, **options) for _ in range(rng.choice([1, 1, 3]))))
        for job in bench.waiting:
            oldest = min(each.id for each in bench.waiting if each.name == job.name)
            assert bench.table.dependencies.namesakes.oldest(job) == oldest


def test_a_canceled_job_is_not_kept_until_what_it_waited_for_comes():
    bench = Bench(machine())
    after = [("afterok", held := bench.submit(ONE, urgency=0)), ("begin-time", 1000.0)]
    plain, dependant = bench.submit(ONE, urgency=0), bench.submit(ONE, after=after)

    for job in plain, dependant, held:
        bench.cancel(job)
        if job is dependant:
            assert sys.getrefcount(dependant) == sys.getrefcount(plain) + 1  # which is `job`
    later = bench.submit(ONE, after=after[1:])
    bench.advance(1000)

    assert later.state == "RUN"
