"""Steps of the wall clock, suspends and reboots, on virtual time."""

import pytest

from skerry.scheduler.model.events import JobCanceled, JobChanged, PartEnded
from skerry.scheduler.store import timebase
from skerry.scheduler.store.appends import entries_of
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


@pytest.mark.parametrize("commits", [1, 3, 100], ids=["killed soon", "killed later", "alive"])
def test_each_job_moves_once_whatever_happens_during_the_move(in_process, monkeypatch, commits):
    monkeypatch.setattr(timebase, "_MOVED_AT_ONCE", 2)
    rig = in_process()
    rig.nodes.end(ended := rig.submit())
    jobs = [rig.submit(retries=1, retry_delay=9000) for _ in range(8)]
    rig.nodes.end(*jobs[::2], exit_code=1)
    (copies := rig.submission({}, urgency=0)).jobspecs[:] *= 9
    jobs += rig.run(rig.daemon.submit(copies))
    jobs += [rig.submit() for _ in range(6)]
    touched, made = [jobs[number] for number in (8, 12, 2, 16, 13, 4)], []

    def disturb():
        if rig.store.timebase.is_moving and len(made) < len(touched):
            made.append(job := touched[len(made)])
            events = JobCanceled(job, rig.now, 0, "root"), JobChanged(job, rig.now, 0, None, 60)
            rig.daemon.post(events[len(made) % 2])
            if len(made) == commits:
                rig.break_disk()

    rig.daemon.on_commit.append(disturb)
    rig.time.step(3600)
    rig.time.advance(2)
    rig.restart(kill=True)

    reader = rig.store.reader
    assert len(made) >= min(commits, len(touched))
    assert rig.stored(ended)["t_submit"] == START
    for job in jobs:
        times = [entry["timestamp"] for entry in entries_of(reader.eventlog(job))]
        times += [each["t_end"] for each in reader.earlier_attempts(job)]
        times += filter(None, [rig.stored(job)["t_run"]])
        assert times == pytest.approx([START + 3600] * len(times), abs=3, rel=0)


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
