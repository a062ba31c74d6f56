"""Steps of the wall clock, suspends and reboots, on virtual time."""

import pytest

from skerry.scheduler.model.events import PartEnded
from tests.virtual_time import START

STEPS = [-30 * 86400, -3600, 3600, 30 * 86400]


@pytest.mark.parametrize("by", STEPS)
@pytest.mark.parametrize("is_stopped", [False, True], ids=["running", "stopped"])
def test_a_step_changes_no_delay_and_no_run_time(in_process, by, is_stopped):
    rig = in_process()
    running, retried = rig.submit(), rig.submit(retries=1, retry_delay=100)
    rig.nodes.start(running)
    rig.nodes.end(retried, exit_code=1)
    rig.time.advance(10)
    if is_stopped:
        rig.stop(kill=True)
    rig.time.step(by)
    if is_stopped:
        rig.start()

    rig.time.advance(89)
    assert rig.states(retried) == ["SCHED"]
    rig.time.advance(2)
    assert rig.states(retried) == ["RUN"]
    rig.nodes.end(running)
    row = rig.stored(running)
    assert (row["t_run"], row["t_inactive"]) == pytest.approx((START + by, rig.now), abs=0.01)
    assert rig.submit() > retried


@pytest.mark.parametrize("by", STEPS)
def test_an_end_that_was_timed_before_a_step_moves_with_it(in_process, by):
    rig = in_process()
    job = rig.submit()
    rig.time.advance(10)
    end = PartEnded(*rig.nodes.parts_of(job), rig.now, 0)
    rig.time.step(by)
    rig.time.advance(5)
    rig.nodes.report(end)

    row = rig.stored(job)
    assert row["t_inactive"] - row["t_run"] == pytest.approx(10, abs=0.01)


def test_a_step_that_cannot_be_stored_is_followed_once_it_can(in_process):
    rig = in_process()
    job = rig.submit()
    rig.break_disk()
    rig.time.step(3600)
    rig.time.advance(10)
    assert rig.store.timebase.now() == pytest.approx(START + 10, abs=0.01)

    rig.mend_disk()
    rig.time.advance(1)
    assert rig.stored(job)["t_run"] == rig.core.active[job].t_run == START + 3600


def test_a_delay_that_passed_while_the_machine_slept_ends_within_a_second(in_process, caplog):
    rig = in_process()
    job = rig.submit(retries=1, retry_delay=3000)
    rig.nodes.end(job, exit_code=1)
    rig.time.suspend(3600)
    rig.time.advance(1)

    assert rig.states(job) == ["RUN"]
    assert "stepped" not in caplog.text


def test_a_reboot_into_a_clock_that_is_behind_keeps_jobs_in_order(in_process):
    rig = in_process()
    first = rig.submit()
    rig.stop()
    rig.time.reboot(-86400)
    rig.start()
    second = rig.submit()

    assert first < second
    assert rig.stored(first)["t_submit"] <= rig.stored(second)["t_submit"] == rig.now
