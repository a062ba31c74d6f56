"""A user's signals, and time limits that change, in a real shepherd."""

import os
from signal import SIGALRM, SIGCONT, SIGSTOP, SIGUSR1, SIGUSR2

from msgspec.structs import replace

from skerry.scheduler.model.events import PartNoted
from skerry.scheduler.model.parts import Delivery, Notice, TimeLimit
from skerry.scheduler.node import local
from skerry.scheduler.node.launch.layout import split
from skerry.scheduler.node.shepherd import linux
from tests.scheduler.fleet.rig import is_frozen
from tests.scheduler.node.rig import job, keys, python

LISTENER = python(
    "import signal; awaited = {10, 12}; signal.pthread_sigmask(signal.SIG_BLOCK, awaited)\n"
    "print('up', flush=True)\n"
    "while True: print(int(signal.sigwait(awaited)), flush=True)"
)


def send(node, launch, signal):
    """Why the job's part has not got the signal, or None."""
    (key,) = keys(launch)
    return node.loop.run_until_complete(node.runner.signal([Delivery(key, int(signal))])).get(key)


def set_limit(node, launch, seconds, *warnings):
    node.runner.set_limit(
        *keys(launch), TimeLimit(seconds, [Notice(int(SIGUSR1), due) for due in warnings])
    )


def warnings_so_far(node, launch):
    """How often it has had SIGUSR1. A SIGUSR2 marks the moment."""
    marks = node.output(launch).count("12")
    send(node, launch, 0)  # so that alarms that are due have rung
    send(node, launch, SIGUSR2)
    node.until(lambda: node.output(launch).count("12") > marks)
    return node.output(launch).count("10")


def test_a_signal_reaches_every_task_and_ends_nothing(node):
    launch = job(LISTENER, LISTENER)
    node.start(launch, words=2)

    assert send(node, launch, SIGUSR1) is None

    node.until(lambda: node.output(launch).count("10") == 2)
    assert send(node, launch, 0) is None


def test_a_part_says_if_it_still_starts_has_ended_or_its_shepherd_is_silent(
    node, tmp_path, monkeypatch
):
    os.mkfifo(tmp_path / "fifo")
    blocked = job("true", stdin=str(tmp_path / "fifo"))
    node.runner.launch(blocked)
    assert send(node, blocked, SIGUSR1) == "starting"
    with (tmp_path / "fifo").open("w"):
        assert node.wait(blocked).status == 0
    assert send(node, blocked, SIGUSR1) == "ended"

    monkeypatch.setattr(local, "_ANSWER_SECONDS", 0.05)
    os.kill(node.shepherd, SIGSTOP)
    try:
        assert send(node, blocked, 0) == "silent"
    finally:
        os.kill(node.shepherd, SIGCONT)


def test_stop_reaches_other_sessions_and_a_stopped_job_still_gets_its_grace(node):
    launch = job(
        "trap 'echo saved; exit' TERM; setsid sh -c 'echo $$ $PPID; sleep 100' & wait", grace=60
    )
    pids = node.start(launch, words=2)

    for signal in SIGSTOP, SIGCONT, SIGSTOP:
        assert send(node, launch, signal) is None
        node.until(lambda signal=signal: {*map(is_frozen, pids)} == {signal == SIGSTOP})
    node.runner.stop(*keys(launch))

    assert node.wait(launch).stdout.endswith("saved\n")


def test_no_signal_continues_a_part_whose_lease_has_lapsed(node):
    launch = job("echo $$; exec sleep 100")
    node.runner.renew_lease(linux.now() + 100)
    local.LocalRunner.launch(node.runner, replace(*split(launch), is_leased=True))
    pid = node.until(lambda: node.output(launch)).strip()

    node.runner.renew_lease(linux.now())
    assert send(node, launch, SIGCONT) == "frozen"

    node.until(lambda: node.heard(PartNoted, *keys(launch)) and is_frozen(pid))


def test_a_part_outlives_its_first_limit_and_ends_at_its_last(node):
    extended, unlimited = (job("echo up; exec sleep 100", duration=0.3) for _ in range(2))
    for launch, seconds in (extended, 100), (unlimited, 0):
        node.runner.launch(launch)
        set_limit(node, launch, seconds)  # before it has started
    assert node.run(job("exec sleep 100", duration=0.6)).status == SIGALRM

    for launch in extended, unlimited:
        assert send(node, launch, 0) is None
        set_limit(node, launch, 0.7)
        assert node.wait(launch).failure.note == "reached its time limit of 0.7 s"


def test_each_limit_has_one_warning_however_often_it_is_said(node):
    launch = replace(job(LISTENER, duration=200), warnings=[Notice(int(SIGUSR1), 100)])
    node.start(launch)

    for seconds, expected in (200, 0), (90, 1), (90, 1), (95, 1), (300, 1), (90, 2):
        set_limit(node, launch, seconds, seconds - 100)
        assert warnings_so_far(node, launch) == expected


def test_a_warning_that_was_overdue_at_the_start_stays_unsent(node):
    launch = replace(job(LISTENER, duration=90), warnings=[Notice(int(SIGUSR1), -10)])
    node.start(launch)

    set_limit(node, launch, 90, -10)

    assert warnings_so_far(node, launch) == 0
