"""Caps, queues' limits and fair order."""

from collections import Counter

import pytest

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.queue import backfill
from skerry.scheduler.queue.rules import read_rules
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import gpu, machine, with_gpus

ONE, GPU = "slot>core", "slot>(core,gpu)"
FAIR = {"fairness": {"half-life": "1h"}}


def test_copies_run_only_so_many_at_once_and_hold_up_nobody():
    bench = Bench(machine(8), "fcfs")
    copies = bench.submit_all(*(bench.job(ONE) for _ in range(5)), max_running=2)
    other = bench.submit(ONE)
    assert bench.running == [*copies[:2], other]
    reason = bench.why(copies[4])
    assert (reason["code"], reason["scope"], reason["limit"]) == ("cap", "copies", 2)
    assert reason["message"] == "its submission may have 2 jobs at once, and 2 are running"

    bench.finish(copies[1])

    assert bench.running == [copies[0], other, copies[2]]


def test_a_users_cap_on_gpus_leaves_their_cpu_jobs_and_other_users_alone():
    bench = Bench(machine(16, 8), rules={"caps": {"*": {"gpus": 2}, "bob": {"gpus": 3}}})
    jobs = [bench.submit(GPU, user=user) for user in ("ada", "bob") for _ in range(4)]
    bench.submit(ONE, user="ada")

    assert Counter(job.attributes.user for job in bench.running) == {"ada": 3, "bob": 3}
    assert bench.why(jobs[2])["message"] == "ada may have 2 GPUs at once, and 2 are in use"
    assert not bench.scheduler.view.reserved


def test_a_users_small_jobs_do_not_starve_their_large_one_under_a_cap():
    bench = Bench(machine(16), rules={"caps": {"*": {"cores": 4}}})
    first, large, small = (bench.submit(f"slot>core[{n}]", user="ada") for n in (1, 4, 1))
    assert bench.why(small)["behind"] == name(large)
    urgent = bench.submit(ONE, user="ada", urgency=20)

    bench.finish(first, urgent)

    assert (urgent.result, large.state, small.state) == ("COMPLETED", "RUN", "SCHED")


def test_an_urgent_job_at_a_cap_is_not_passed_because_an_older_one_waits_there_too():
    bench = Bench(machine(16), rules={"caps": {"*": {"cores": 4}}})
    bench.submit(ONE, user="ada")
    bench.submit("slot>core[4]", user="ada")
    urgent = bench.submit("slot>core[4]", user="ada", urgency=20)

    assert bench.why(bench.submit(ONE, user="ada", urgency=20))["behind"] == name(urgent)


def behind_a_cap_until_fair_order_turns():
    bench = Bench(machine(16), rules=FAIR | {"queues": {"main": {"caps": {"cores": 4}}}})
    earlier = bench.submit("slot>core[4]", user="bob", queue="main")
    bench.now = 100
    bench.finish(earlier)
    bench.submit("slot>core[3]", user="ada", queue="main")
    large = bench.submit("slot>core[4]", user="ada", queue="main")
    small = bench.submit(ONE, user="bob", queue="main")

    bench.now = 1000
    bench.tell()
    return bench, large, small


def test_a_job_that_waits_behind_another_at_a_cap_starts_once_fair_order_has_turned():
    _, _, small = behind_a_cap_until_fair_order_turns()

    assert small.t_run == 1000


def test_it_still_says_what_it_is_behind_where_reservations_are_too_dear_to_make_again(monkeypatch):
    monkeypatch.setattr(backfill, "_MOST_REDONE", 0)
    bench, large, small = behind_a_cap_until_fair_order_turns()

    assert bench.why(small)["behind"] == name(large)


def test_a_user_does_not_backfill_into_the_part_of_their_cap_that_a_reservation_needs():
    bench = Bench(machine(8), rules={"caps": {"ada": {"cores": 6}}})
    bench.submit("slot>core[5]", 100, user="bob")
    large = bench.submit("slot>core[5]", 10, user="ada")

    first, second = (bench.submit(ONE, 500, user="ada") for _ in range(2))
    assert (first.state, bench.why(second)["behind"]) == ("RUN", name(large))
    bench.run_until(100)

    assert large.t_run == 100


def test_caps_count_what_a_job_would_really_get():
    bench = Bench(machine(8), rules={"caps": {"*": {"cores": 4}}})
    ranged = bench.submit("slot[2-8]>core")
    whole = bench.job("node[1]x>slot>core")

    assert ranged.allocation.grants[0].cores.bit_count() == 2
    assert bench.explainer.why_refused(whole)["message"].startswith("it needs 8 cores, but")


def test_slices_count_as_parts_of_a_gpu():
    bench = Bench(with_gpus(gpu(0, *["1g.10gb"] * 4)), rules={"caps": {"*": {"gpus": 0}}})

    assert bench.explainer.why_refused(bench.job("slot>(core,mig)"))["requested"] == 0.25


def test_a_queue_has_limits_for_one_job_and_caps_for_all():
    debug = {"limits": {"duration": "30m", "cores": 2}, "caps": {"jobs": 1}}
    bench = Bench(machine(8), rules={"queues": {"debug": debug, "long": {}}})
    _, second = (bench.submit(ONE, 60, queue="debug", user=user) for user in ("ada", "bob"))

    def refusal(*args):
        return bench.explainer.why_refused(bench.job(*args, queue="debug"))["message"]

    assert bench.why(second)["message"].startswith("the queue debug may have 1 job at once")
    assert bench.submit(ONE, queue="long").state == "RUN"
    assert refusal(ONE, 3600) == "it asks for 1h, but the queue debug allows a job 30m at most"
    assert refusal("slot>core[3]", 60).endswith("allows a job 2 cores at most")


def test_two_users_with_long_queues_share_the_machine_evenly():
    bench = Bench(machine(8), rules=FAIR)
    bench.submit_all(*(bench.job(ONE, 100, user=user) for user in ["ada"] * 50 + ["bob"] * 50))

    for moment in 0, 100, 200:
        bench.run_until(moment)
        assert Counter(job.attributes.user for job in bench.running) == {"ada": 4, "bob": 4}


def test_who_has_used_more_waits_longer_and_is_told_so_but_urgency_comes_first():
    bench = Bench(machine(1), rules=FAIR)
    heavy = [bench.submit(ONE, 1000, user="ada") for _ in range(2)]
    bench.run_until(900)
    light = [bench.submit(ONE, 10, user="bob") for _ in range(2)]
    assert bench.why(heavy[1])["users_ahead"] == ["bob"]
    assert "users_ahead" not in bench.why(light[1])
    urgent = bench.submit(ONE, 10, user="ada", urgency=17)

    bench.run_until(2000)

    assert [job.t_run for job in (urgent, *light, heavy[1])] == [1000, 1010, 1020, 1030]


def test_use_fades_by_half_in_a_half_life():
    bench = Bench(machine(1), rules=FAIR)
    bench.submit(ONE, 10, user="ada")
    bench.run_until(10)

    fresh = bench.scheduler.view.recent_use("ada")[1]
    bench.now = 3610
    bench.submit(ONE, user="ada")
    faded = bench.scheduler.view.recent_use("ada")[1]

    assert fresh == pytest.approx(10, rel=0.01)
    assert faded == pytest.approx(fresh / 2)


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"queues": {"a": {"limit": {}}}}, "the queue 'a': unknown key 'limit'; did you mean"),
        ({"queues": {"a": {"limits": {"duration": 30}}}}, "with a unit"),
        ({"queues": {"a": {"default": True}, "b": {"default": True}}}, "only one"),
        ({"queues": {"a b": {}}}, "letters, digits"),
        ({"queues": [{"name": "a"}]}, "expected a table"),
        ({"queues": {"a": {"defaults": {"duration": "2h"}, "limits": {"duration": "1h"}}}}, "over"),
        ({"caps": {"gpus": 4}}, 'or [caps."*"] for all'),
        ({"caps": {"ada": {"gpus": -1}}}, "whole number"),
        ({"fairness": {"half-life": 7}}, "with a unit"),
    ],
)
def test_a_fault_in_the_rules_is_named(tables, words):
    with pytest.raises(SkerryError) as refusal:
        read_rules(tables)

    assert words in str(refusal.value)
