"""Agents that die or freeze, a daemon that restarts, and nodes that leave."""

import re
import signal
from pathlib import Path

import pytest

from skerry.scheduler.fleet import protocol
from tests.daemon import eventually
from tests.scheduler.fleet.impostor import impostor
from tests.scheduler.fleet.rig import (
    REHEARSE,
    fleet_in,
    is_alive,
    is_all_free,
    is_frozen,
    script,
    start_sleepers,
    waiting_for,
)

pytestmark = pytest.mark.slow

AGENTS = ["node1", "node2", "node3"]
IMPATIENT = "--head", "--node-timeout", "1.5s", "--node-grace", "1.5s"
PATIENT = "--head", "--node-timeout", "1.5s", "--node-grace", "10m"


@pytest.fixture(scope="module")
def module_fleet(tmp_path_factory):
    with fleet_in(tmp_path_factory.mktemp("fleet"), *IMPATIENT) as fleet:
        fleet.join(AGENTS, *REHEARSE)
        yield fleet


def _served_with(fleet, options):
    daemon = fleet.daemon
    if daemon.options[2:] != list(options):
        daemon.restart(*daemon.options[:2], *options)
    for agent in fleet.agents:
        agent.until("up")
    return fleet


@pytest.fixture
def impatient(module_fleet):
    return _served_with(module_fleet, IMPATIENT)


@pytest.fixture
def patient(module_fleet):
    return _served_with(module_fleet, PATIENT)


def test_another_node_tells_a_jobs_file_that_its_node_was_lost(impatient, tmp_path):
    daemon, victim, out = impatient.daemon, impatient.agents[0], tmp_path / "out"
    shell = {"output": {"stdout": {"path": str(out)}}}
    job = daemon.submit(script([victim.name], "echo up; exec sleep 600", shell=shell))
    eventually(lambda: out.exists() and out.read_text())
    victim.stop(signal.SIGKILL)
    why = daemon.wait(job)["reason"]["message"]
    victim.start()
    assert out.read_text() == f"up\nskerry: {job['id']} failed: {why}\n"


def test_a_node_that_is_lost_before_it_empties_a_shared_file_leaves_that_to_another(
    impatient, tmp_path
):
    daemon, victim, out = impatient.daemon, impatient.agents[0], tmp_path / "out"
    out.write_text("old\n")
    shell = {"output": {"stdout": {"path": str(out)}}}
    jobspecs = [script([node], "echo $SKERRY_NODE", shell=shell) for node in AGENTS]
    victim.process.send_signal(signal.SIGSTOP)
    ids = daemon.http.post("/v1/jobs/bulk", json={"jobspecs": jobspecs}).json()["ids"]
    lost, *_ = [daemon.wait(job) for job in ids]
    victim.process.send_signal(signal.SIGCONT)
    daemon.run(script([victim.name], "true"))
    line = f"skerry: {lost['id']} failed: {lost['reason']['message']}"
    assert set(out.read_text().splitlines()) == {*AGENTS[1:], line}


def test_a_job_that_was_lost_on_its_way_to_a_node_never_starts_there(impatient, tmp_path):
    daemon, victim, out = impatient.daemon, impatient.agents[0], tmp_path / "out"
    shell = {"output": {"stdout": {"path": str(out)}}}
    victim.process.send_signal(signal.SIGSTOP)
    lost = daemon.wait(daemon.submit(script([victim.name], "echo stale", shell=shell)))
    daemon.wait(daemon.submit(script([AGENTS[1]], "echo again", shell=shell)))
    victim.process.send_signal(signal.SIGCONT)
    daemon.run(script([victim.name], "true"))
    assert (lost["reason"]["code"], out.read_text()) == ("node_lost", "again\n")


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_node_fails_its_job_frees_the_others_and_clears_up_when_back(impatient, blow):
    daemon, victim = impatient.daemon, impatient.agents[1]
    lingering = "trap 'sleep 0.3; exit' TERM; sleep 600 & wait"
    job, pids = start_sleepers(daemon, AGENTS, lingering)
    retried, twins = start_sleepers(daemon, ["node2"], retries=1)
    victim.process.send_signal(blow)

    ended = daemon.wait(job)
    assert (ended["result"], ended["reason"]["code"]) == ("FAILED", "node_lost")
    assert "node2" in ended["reason"]["message"]
    assert [is_alive(pids[name]) for name in AGENTS] == [False, True, False]
    eventually(lambda: is_frozen(twins["node2"]))  # by its shepherd, for want of an agent
    daemon.cancel(retried)
    nodes = {node["name"]: node for node in daemon.resources()["nodes"]}
    assert [nodes[name]["cores"]["free"] for name in AGENTS] == [40, 0, 40]
    assert "down: " in daemon.get("/v1/resources", format="text").text
    probe = daemon.submit(script(["node2"], f"test ! -e /proc/{pids['node2']}"))
    assert probe["reason"]["code"] == "resources_unavailable"
    assert "node2 is down (" in probe["reason"]["message"]

    victim.process.send_signal(signal.SIGCONT)
    if blow == signal.SIGKILL:
        victim.process.wait()
        victim.start()
    assert daemon.wait(probe)["result"] == "COMPLETED"
    assert is_all_free(daemon) and not is_alive(twins["node2"])


def test_a_lost_nodes_job_is_retried_elsewhere_and_a_passing_node_is_removed(impatient):
    daemon = impatient.daemon

    def states():
        return {node["name"]: node["state"] for node in daemon.resources()["nodes"]}

    with impostor(daemon) as passing:
        passing.join("passing", leaves=True)  # It has no GPUs, so a CPU job goes there.
        eventually(lambda: states()["passing"] == "up")
        job = daemon.submit({"command": ["printenv", "SKERRY_NODE"], "retries": 1})
        passing.next(protocol.Start)
    ended = daemon.wait(job)
    assert (ended["result"], ended["attempt"]) == ("COMPLETED", 2)
    assert daemon.stdout(job).strip() in AGENTS
    eventually(lambda: "passing" not in states())


def test_a_daemon_restarted_without_agents_says_so_and_takes_their_jobs_back_later(
    impatient, tmp_path
):
    daemon, agents = impatient.daemon, impatient.daemon.options[:2]
    job, _ = start_sleepers(daemon, AGENTS, waiting_for(tmp_path / "go"))
    try:
        daemon.prefix = ["env"]  # A forked one has whatever was preloaded.
        daemon.restart(*IMPATIENT[1:])
        why = daemon.cli("why", job["id"]).stdout
        assert re.search(r"running on .*\nwarning: its nodes node\S+ went down \S+ ago", why)
        assert "(the daemon has no --agents)" in why
        assert "zmq" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()
    finally:
        daemon.prefix = []
        daemon.restart(*agents, *PATIENT)
    (tmp_path / "go").touch()
    ended = daemon.wait(job)
    assert (ended["result"], ended["warnings"]) == ("COMPLETED", [])


def test_restarts_of_both_sides_cost_no_job_and_no_byte_of_output(patient, tmp_path):
    daemon, restarted = patient.daemon, patient.agents[0]
    ranks = [node["rank"] for node in daemon.resources()["nodes"]]
    talk = f"n=0; until [ -e {tmp_path}/go ]; do seq $((n+1)) $((n+=200)); sleep 0.02; done"
    labelled = {"output": {"stdout": {"label": True}}}
    job = daemon.submit(script(AGENTS, f"{talk}; echo end $n; exit 3", shell=labelled))
    eventually(lambda: all(f"{task}: 1000\n" in daemon.stdout(job) for task in range(3)))

    restarted.stop(signal.SIGKILL)
    daemon.restart(kill=True)
    assert restarted.node()["state"] == "down"
    (tmp_path / "go").touch()  # Its task ends while nobody listens.
    restarted.start()

    ended = daemon.wait(job)
    assert (ended["exit_code"], ended["reason"]["code"]) == (3, "exit")
    lines = [line.split(": ") for line in daemon.stdout(job).splitlines()]
    for task in "012":
        *numbers, end = [text for label, text in lines if label == task]
        assert numbers == [str(n) for n in range(1, int(end.removeprefix("end ")) + 1)]
    assert [node["rank"] for node in daemon.resources()["nodes"]] == ranks


def test_a_launch_that_its_agent_never_read_starts_once_after_a_restart(patient, tmp_path):
    daemon, agent = patient.daemon, patient.agents[2]
    agent.process.send_signal(signal.SIGSTOP)
    job = daemon.submit(script(AGENTS, f"echo $SKERRY_NODE >> {tmp_path}/ran"))
    agent.stop(signal.SIGKILL)
    agent.start()
    assert daemon.wait(job)["result"] == "COMPLETED"
    assert sorted((tmp_path / "ran").read_text().split()) == AGENTS


def test_nodes_leave_for_good_and_the_others_keep_their_ranks(patient):
    daemon = patient.daemon
    first, second, last = sorted(patient.agents, key=lambda agent: agent.node()["rank"])
    job, _ = start_sleepers(daemon, [first.name, last.name])
    assert "runs 1 job; drain it" in daemon.cli("remove", first.name).stderr
    assert daemon.cli("remove", second.name).stdout == f"{second.name} removed\n"
    assert second.process.wait(30) == 0

    nodes = daemon.resources()["nodes"]
    assert [(node["rank"], node["cores"]["total"]) for node in nodes] == [(0, 0), (1, 40), (3, 40)]
    assert daemon.get("/v1/resources", format="R").json()["execution"]["R_lite"][0]["rank"] == "1,3"
    refusal = daemon.http.post(
        "/v1/jobs", json={"command": ["true"], "nodes": 3, "exclusive": True}
    )
    assert refusal.json()["reason"]["message"] == "needs 3 nodes; the cluster has 2"

    patient.agents.remove(second)
    (visitor,) = patient.join(["visitor"], *REHEARSE, "--leave", "--properties", "ssd, fast")
    assert (visitor.node()["rank"], visitor.node()["properties"]) == (2, ["fast", "ssd"])
    visit, pids = start_sleepers(
        daemon, ["visitor"], "trap 'echo bye; exit' TERM; sleep 600 & wait"
    )
    assert visitor.stop() == 0
    assert daemon.wait(visit)["reason"]["code"] == "node_lost"
    assert daemon.stdout(visit).endswith("bye\n") and not is_alive(pids["visitor"])
    eventually(lambda: not visitor.node())
    patient.agents.remove(visitor)
    assert daemon.job(job)["state"] == "RUN"
