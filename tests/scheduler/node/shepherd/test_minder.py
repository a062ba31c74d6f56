"""A leased part's containers follow its lease, whatever becomes of the shepherd."""

import os
import signal

import pytest

from skerry.scheduler.node.shepherd.linux import now
from tests.scheduler.node.rig import job, keys

LONG = 600


@pytest.fixture
def engine(node, tmp_path):
    """What the engine has been told so far. It refuses whatever has a file named `no-VERB`."""
    log = tmp_path / "engine"
    log.touch()

    def amend(plan, *_):
        for verb in "pause", "unpause", "cleanup":
            plan[verb] = ["sh", "-c", f"echo {verb} >> {log}; test ! -e {tmp_path}/no-{verb}"]
        plan["lease"] = True

    node.open(hooks=[amend]).runner.renew_lease(now() + LONG)
    return lambda: log.read_text().split()


@pytest.fixture
def launch(node, engine):
    launch = job("echo up; exec sleep 600")
    node.start(launch)
    return launch


def test_they_are_paused_though_the_shepherd_hangs_and_go_on_when_it_is_renewed(
    node, engine, launch
):
    node.runner.renew_lease(now() + 1)
    node.loop.run_until_complete(node.runner.inspect())
    os.kill(node.shepherd, signal.SIGSTOP)
    try:
        node.until(lambda: engine() == ["pause"])
    finally:
        os.kill(node.shepherd, signal.SIGCONT)
    node.runner.renew_lease(now() + LONG)
    node.until(lambda: engine() == ["pause", "unpause"])


def test_those_that_were_given_up_are_removed_without_running_again(node, engine, launch):
    node.runner.renew_lease(now())
    node.until(lambda: engine() == ["pause"])
    node.runner.stop(*keys(launch))
    node.runner.renew_lease(now() + LONG)
    assert (node.wait(launch).status, engine()) == (signal.SIGKILL, ["pause", "cleanup"])


def test_they_are_removed_if_they_cannot_be_paused(node, engine, launch, tmp_path):
    (tmp_path / "no-pause").touch()
    node.runner.renew_lease(now())
    assert node.wait(launch).failure.type == "node-lost"
    assert engine()[:2] == ["pause", "cleanup"]


def test_they_are_removed_if_the_shepherd_dies_with_nobody_to_replace_it(node, engine, launch):
    node.close()
    node.kill_shepherd()
    node.until(lambda: engine() == ["cleanup"])
    assert node.open([(keys(launch), None, 1.0)]).wait(launch).failure.type == "lost"
