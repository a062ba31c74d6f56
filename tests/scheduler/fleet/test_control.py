"""Signals and new time limits on agents that are out of touch."""

import json
import time
from signal import SIGKILL, SIGUSR1

import pytest

from skerry.jobspec import jobid
from skerry.scheduler.service.errors import ConflictError
from skerry.scheduler.service.time_limits import NewLimit
from tests.daemon import eventually
from tests.scheduler.fleet.memory import MemoryFleet
from tests.scheduler.fleet.rig import REHEARSE, fleet_in, script
from tests.scheduler.service.users import ADMIN, submit


@pytest.fixture
def fleet(tmp_path):
    with MemoryFleet(tmp_path) as fleet:
        yield fleet


def ask(fleet, call):
    """The call's result, with time for a node's silence to be noticed."""
    task = fleet.time.start(call)
    fleet.time.advance(6)
    return task.result()


def logged_signals(fleet, job):
    lines = map(json.loads, fleet.store.reader.eventlog(job).splitlines())
    return [line["context"] for line in lines if line["name"] == "signal"]


@pytest.mark.parametrize(("outage", "words"), [("cut", "no answer"), ("stopped", "out of touch")])
def test_a_signal_reaches_all_of_a_jobs_nodes_or_none(fleet, outage, words):
    near, far = fleet.join("near"), fleet.join("far")
    job, jobs = fleet.submit(nodes=2, tasks=2), fleet.runtime.services.jobs
    far.cable.partition() if outage == "cut" else far.stop()

    with pytest.raises(ConflictError, match=f"was not signaled: .*{words}.* far$"):
        ask(fleet, jobs.signal(ADMIN, jobid.encode(job), int(SIGUSR1)))
    far.cable.heal() if outage == "cut" else far.start()
    assert near.shepherd.signals == far.shepherd.signals == logged_signals(fleet, job) == []

    ask(fleet, jobs.signal(ADMIN, jobid.encode(job), int(SIGUSR1)))
    fleet.restart(kill=True)
    fleet.time.advance(10)
    assert near.shepherd.signals == far.shepherd.signals == [SIGUSR1]
    assert logged_signals(fleet, job) == [{"userid": 0, "signum": SIGUSR1}]


@pytest.mark.parametrize("restarts", [False, True], ids=["outage", "and a restart"])
def test_a_node_that_was_away_gets_the_new_limit_when_it_is_back(fleet, restarts):
    node = fleet.join("n1")
    job = jobid.encode(fleet.submit(duration=600))
    node.stop()

    changed = ask(fleet, fleet.runtime.services.jobs.update(ADMIN, job, limit=NewLimit(900)))
    assert "out of touch on n1, so its old time limit holds there" in changed["warnings"][-1]
    if restarts:
        fleet.restart(kill=True)
    node.start()

    assert list(node.shepherd.limits.values()) == [900]


@pytest.mark.slow
def test_real_agents_signal_their_tasks_and_take_a_limit_that_was_set_while_one_was_dead(tmp_path):
    with fleet_in(tmp_path, "--head") as real:
        daemon, (_, killed) = real.daemon, real.join(["n1", "n2"], *REHEARSE)
        traps = "trap 'echo poked' USR1; trap 'echo alarm; exit' ALRM; echo up"
        job = daemon.submit(script(["n1", "n2"], f"{traps}; while :; do sleep 9; done"))["id"]
        eventually(lambda: daemon.stdout(job).count("up") == 2)
        assert daemon.cli("kill", "-s", "USR1", job).returncode == 0
        eventually(lambda: daemon.stdout(job).count("poked") == 2)

        killed.stop(SIGKILL)
        killed.until("down")
        assert "out of touch on n2" in daemon.cli("kill", job).stderr
        assert "old time limit holds there" in daemon.cli("update", "-t", "1h", job).stderr
        limit = time.time() - daemon.job(job)["t_run"] + 3
        assert daemon.http.patch(f"/v1/jobs/{job}", json={"duration": limit}).is_success
        daemon.restart(kill=True)
        killed.start()

        assert daemon.wait(job)["result"] == "TIMEOUT"
        assert daemon.stdout(job).count("alarm") == 2


def test_a_limit_that_changes_while_a_launch_is_prepared_follows_it(fleet):
    node = fleet.join("n1")
    node.shepherd.files["hosts"] = "n1"
    taskmap = {"taskmap": {"scheme": "hostfile", "value": "hosts"}}
    job = submit(fleet, ADMIN, {"duration": 600, "shell_options": taskmap})
    assert not node.shepherd.launches

    ask(fleet, fleet.runtime.services.jobs.update(ADMIN, job, limit=NewLimit(900)))

    assert node.shepherd.launches and list(node.shepherd.limits.values()) == [900]
