"""Time limits, cancellation, and processes that try to outlive their job."""

import asyncio
import math
import os
import signal

import pytest
from msgspec.structs import replace

from skerry.jobspec.model import Stream
from skerry.scheduler.model.parts import Notice
from skerry.scheduler.node.launch import plan
from tests.scheduler.node.rig import is_alive, job, keys, task
from tests.scheduler.node.shepherd.jobs import DEAF, HIDING_PLACES

pytestmark = pytest.mark.slow


def test_a_part_may_end_in_the_turn_in_which_anothers_orphan_is_looked_for(node):
    refused = job("true", cwd="/nonexistent")
    (pid,) = node.start(orphaning := job("sleep 100 & echo $$; exec sleep 100"))
    os.kill(node.shepherd, signal.SIGSTOP)
    try:
        os.kill(int(pid), signal.SIGKILL)
        node.runner.launch(refused)
        node.until(lambda: not is_alive(pid))
        node.loop.run_until_complete(asyncio.sleep(0))
    finally:
        os.kill(node.shepherd, signal.SIGCONT)
    assert (node.wait(refused).failure.type, node.wait(orphaning).failure) == ("exec", None)


def test_the_greatest_status_is_the_parts(node):
    assert node.run(job("exit 1", "exit 3", "kill -9 $$")).status == 3 << 8
    assert node.run(job("kill -9 $$")).status == signal.SIGKILL
    assert node.run(job("exit 137")).status == 137 << 8


@pytest.mark.parametrize(("prefix", "ending"), [("", signal.SIGTERM), (DEAF, signal.SIGKILL)])
def test_cancel_asks_and_then_kills(node, prefix, ending):
    launch = job(f"{prefix}echo $$; exec sleep 100")
    (pid,) = node.start(launch)
    node.runner.stop(*keys(launch))
    outcome = node.wait(launch)
    assert (outcome.status, outcome.failure, is_alive(pid)) == (ending, None, False)


def test_a_cancelled_job_may_clean_up_and_its_last_words_are_kept(node):
    node.open(grace=30)
    line = "trap 'sleep 0.3 && echo saved; exit 0' TERM; echo up; while :; do sleep 0.05; done"
    launch = job(line, stdout=Stream(label=True))
    node.start(launch)
    node.runner.stop(*keys(launch))
    assert node.wait(launch).stdout == "0: up\n0: saved\n"


def test_a_job_cancelled_as_it_is_launched_still_ends(node):
    launch = job(["sleep", "100"])
    node.runner.launch(launch)
    node.runner.stop(*keys(launch))
    assert node.wait(launch)[:3] == (None, None, None)


@pytest.mark.parametrize(("prefix", "ending"), [("", signal.SIGALRM), (DEAF, signal.SIGKILL)])
def test_a_part_over_its_time_ends_only_when_its_process_is_gone(node, prefix, ending):
    outcome = node.run(job(f"{prefix}echo $$; exec sleep 100", duration=0.5))
    assert (outcome.failure.type, outcome.status) == ("timeout", ending)
    assert outcome.failure.note == "reached its time limit of 0.5 s"
    assert not is_alive(outcome.stdout.strip())


def test_a_warning_signal_comes_before_the_limit(node):
    line = "trap 'echo checkpoint; exit 0' USR1; sleep 100 & wait"
    outcome = node.run(replace(job(line, duration=100), warnings=[Notice(signal.SIGUSR1, 0.5)]))
    assert (outcome.stdout, outcome.status, outcome.failure) == ("checkpoint\n", 0, None)


def test_tasks_may_outlast_the_first_only_by_the_exit_timeout(node):
    outcome = node.run(job("true", ["sleep", "100"], exit_timeout=0.1))
    assert outcome.failure.type == "exit-timeout"
    assert "0.1 s after task 0 exited" in outcome.failure.note
    assert node.run(job("false", ["sleep", "0.2"], exit_timeout=math.inf)).failure is None


def test_unless_it_is_set_the_exit_timeout_runs_from_a_failure(node, monkeypatch):
    monkeypatch.setattr(plan, "USUAL_EXIT_TIMEOUT", 0.1)
    assert node.run(job("true", ["sleep", "0.5"]))[1:3] == (None, 0)
    outcome = node.run(job("true", "sleep 0.3; false", ["sleep", "100"]))
    assert "0.1 s after task 1 exited" in outcome.failure.note


def test_a_job_has_the_grace_that_it_asks_for(node):
    line = "trap 'sleep 1 && echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    for grace, said in (30, "up\nsaved\n"), (0.1, "up\n"):
        node.start(launch := job(line, grace=grace))
        node.runner.stop(*keys(launch))
        assert node.wait(launch).stdout == said


def test_exit_on_error_stops_the_other_tasks(node):
    outcome = node.run(job(["sleep", "100"], "exit 2", exit_on_error=True))
    assert (outcome.failure.type, outcome.status) == ("exit-on-error", 2 << 8)
    assert "task 1 exited with code 2" in outcome.failure.note


@pytest.mark.parametrize("line", HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_children_die_with_a_job_that_succeeds(node, line):
    outcome = node.run(job(line))
    assert (outcome.status, outcome.failure) == (0, None)
    assert not is_alive(int(outcome.stdout))


def test_children_die_with_a_cancelled_job_and_spare_its_neighbours(node):
    script = "\n".join([*HIDING_PLACES.values(), "sleep 100"])
    neighbour, launch = job(script), job(script)
    spared = node.start(neighbour, len(HIDING_PLACES))
    assert node.run(job(HIDING_PLACES["session"])).status == 0
    doomed = dict(zip(HIDING_PLACES, node.start(launch, len(HIDING_PLACES)), strict=True))
    unmarked = doomed.pop("no mark at all")  # it could be the neighbour's

    node.runner.stop(*keys(launch))
    node.wait(launch)
    assert not any(map(is_alive, doomed.values()))
    assert all(map(is_alive, spared))

    node.runner.stop(*keys(neighbour))
    node.wait(neighbour)
    assert not any(map(is_alive, [*spared, unmarked]))


def test_a_child_that_holds_a_labelled_stream_does_not_keep_the_job_alive(node):
    outcome = node.run(job(HIDING_PLACES["session"], stdout=Stream(label=True)))
    assert outcome.status == 0
    assert not is_alive(outcome.stdout.split()[1])


def test_work_that_is_left_in_the_background_is_named_unless_the_job_was_stopped(node):
    forgetful = node.run(job("sleep 100 & until grep -q sleep /proc/$!/comm; do :; done"))
    assert forgetful.notes == ("what its tasks left running in the background was killed: sleep",)

    node.start(launch := job("sleep 100 & echo up; wait"))
    node.runner.stop(*keys(launch))
    assert node.wait(launch).notes == ()


def test_a_burst_of_short_jobs_leaves_no_child_behind(node):
    launches = [job(task(HIDING_PLACES["no environment"], count=2)) for _ in range(30)]
    for launch in launches:
        node.runner.launch(launch)
    for launch in launches:
        pids = node.wait(launch).stdout.split()
        assert [is_alive(pid) for pid in pids] == [False, False]
