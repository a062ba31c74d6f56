"""Jobs on a daemon's own node and three agents."""

import os
import signal
from pathlib import Path

import httpx
import pytest

from skerry.jobspec import jobid
from skerry.scheduler.node.accounts import account
from tests.daemon import SKERRY, eventually
from tests.scheduler.fleet.rig import (
    REHEARSE,
    across,
    fleet_in,
    is_alive,
    is_all_free,
    script,
    start_sleepers,
    waiting_for,
)

pytestmark = pytest.mark.slow

AGENTS = ["node1", "node2", "node3"]
ALL = ["node0", *AGENTS]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with fleet_in(tmp_path_factory.mktemp("fleet"), *REHEARSE) as fleet:
        fleet.join(AGENTS[:1], *REHEARSE)
        fleet.join(AGENTS[1:], *REHEARSE)
        yield fleet


@pytest.fixture
def daemon(fleet):
    return fleet.daemon


def test_tasks_on_every_node_know_their_place_in_the_whole_job(daemon):
    words = "$SKERRY_TASK_RANK $SKERRY_NODE {{node.id}} $SKERRY_JOB_NNODES $SKERRY_JOB_SIZE"
    job = daemon.wait(daemon.submit(script(ALL, f"echo {words}; echo oh >&2", tasks=2)))
    names = [entry["node"] for entry in job["placement"]]
    assert sorted(daemon.stdout(job).splitlines()) == [
        f"{rank} {names[rank // 2]} {rank // 2} 4 8" for rank in range(8)
    ]
    assert daemon.get(f"/v1/jobs/{job['id']}/stderr").text == "oh\n" * 8
    assert job["result"] == "COMPLETED"


def test_the_submitters_umask_and_limits_reach_every_node(daemon):
    show = "echo $(umask) $(ulimit -Sn) $(printenv OMP_NUM_THREADS)"
    request = "-N4", "-n8", "--env=-OMP_*", "--rlimit=nofile=99"
    ran = daemon.cli("run", *request, "sh", "-c", show, umask=0o27)
    assert ran.stdout == "0027 99 1\n" * 8, ran.stderr


def test_two_nodes_with_gpus_give_the_r_that_flux_writes(daemon):
    request = "-N2", "-n2", "-c2", "-g2", "--requires", "rank:0-1", "-t", "1m"
    ran = daemon.cli("run", *request, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES")
    assert ran.stdout == "0,1\n0,1\n", ran.stderr
    r = daemon.get(f"/v1/jobs/{daemon.jobs(limit=1)[0]['id']}/R").json()
    times = {name: r["execution"].pop(name) for name in ("starttime", "expiration")}
    assert times["expiration"] - times["starttime"] == pytest.approx(60)
    assert r == {
        "version": 1,
        "execution": {
            "R_lite": [{"rank": "0-1", "children": {"core": "0-1", "gpu": "0-1"}}],
            "nodelist": ["node[0-1]"],
            "nslots": 2,
        },
    }


def test_a_program_missing_on_one_node_ends_the_job_at_once(daemon, tmp_path):
    for name in "node1", "node3":
        (tmp_path / name).write_text(f"#!/bin/sh\necho $$ >> {tmp_path}/pids\nexec sleep 600\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "pids").touch()
    job = daemon.wait(daemon.submit(across(AGENTS, f"{tmp_path}/{{{{node.name}}}}")))
    assert (job["result"], job["reason"]["code"]) == ("FAILED", "exec")
    assert "on node2, " in job["reason"]["message"]
    assert str(tmp_path / "node2") in job["reason"]["message"]
    assert not any(map(is_alive, (tmp_path / "pids").read_text().split()))
    assert is_all_free(daemon)


def test_a_cancel_reaches_every_node_and_their_processes_are_listed(daemon):
    job, pids = start_sleepers(daemon, ALL)
    seen = daemon.get(f"/v1/jobs/{job['id']}/processes").json()["processes"]
    assert {each["node"]: each["pid"] for each in seen} == pids
    daemon.cancel(job)
    assert daemon.wait(job)["result"] == "CANCELED"
    assert not any(map(is_alive, pids.values()))


def test_heavy_output_is_complete_at_the_end_and_labelled_lines_stay_whole(daemon, fleet):
    job = daemon.submit(across(ALL, "seq", 100_000, shell={"output": {"stdout": {"label": True}}}))
    daemon.wait(job)
    by_task = {}
    for line in daemon.stdout(job).splitlines():
        task, number = line.split(": ")
        by_task.setdefault(task, []).append(int(number))
    assert by_task == {str(task): list(range(1, 100_001)) for task in range(4)}
    states = [daemon.state, *(agent.state for agent in fleet.agents)]
    eventually(lambda: not [file for state in states for file in state.glob("spool/*")])


def test_the_limit_on_output_is_the_whole_jobs(daemon):
    job = daemon.submit(across(AGENTS, "seq", 200, shell={"output": {"limit": 1000}}))
    assert "stdout was truncated at the limit of 1000 bytes" in str(daemon.wait(job))
    assert len(daemon.stdout(job)) == 1000
    assert daemon.job(job)["result"] == "COMPLETED"


def test_output_that_is_deleted_before_it_has_been_sent_fails_the_job(daemon, fleet, tmp_path):
    agent, go = fleet.agents[0], tmp_path / "go"
    job, _ = start_sleepers(daemon, [agent.name], f"{waiting_for(go)}; echo last")
    agent.stop()
    go.touch()
    journal = agent.state / "shepherd" / "journal"
    eventually(lambda: f'["ended",[{jobid.decode(job["id"])},' in journal.read_text())
    for spool in agent.state.glob("spool/*"):
        spool.unlink()
    agent.start().until("up")
    ended = daemon.wait(job)
    assert ended["reason"]["message"] == "some stdout went missing from a state directory"
    assert ended["result"] == "FAILED"


@pytest.mark.parametrize("name", ["out", "{{node.name}}"])
def test_redirected_output_replaces_the_old_and_loses_no_nodes(daemon, tmp_path, name):
    files = {tmp_path / name.replace("{{node.name}}", node) for node in ALL}
    for file in files:
        file.write_text("old\n")
    output = {"output": {"stdout": {"type": "file", "path": name}}}
    daemon.wait(daemon.submit(script(ALL, "echo $SKERRY_NODE", shell=output, cwd=str(tmp_path))))
    assert sorted(word for file in files for word in file.read_text().split()) == ALL


def test_jobs_on_several_nodes_share_a_file_and_one_line_says_why_one_ended(daemon, tmp_path):
    (out := tmp_path / "out").write_text("old\n")
    shell = {"output": {"stdout": {"path": str(out)}}}
    jobspecs = [script([node], "echo $SKERRY_NODE", shell=shell) for node in reversed(ALL)]
    jobspecs.append(script(AGENTS, "kill $$", shell=shell))
    ids = daemon.http.post("/v1/jobs/bulk", json={"jobspecs": jobspecs}).json()["ids"]
    *_, killed = map(daemon.wait, ids)
    line = f"skerry: {ids[-1]} failed: {killed['reason']['message']}"
    assert sorted(out.read_text().splitlines()) == [*ALL, line]


def test_a_hostfile_places_tasks_across_agents(daemon, tmp_path):
    (tmp_path / "hosts").write_text("node3\nnode1\nnode2\n")
    taskmap = {"taskmap": {"scheme": "hostfile", "value": str(tmp_path / "hosts")}}
    said = daemon.run(script(AGENTS, "echo $SKERRY_TASK_RANK $SKERRY_NODE", shell=taskmap))
    assert sorted(said.splitlines()) == ["0 node3", "1 node1", "2 node2"]
    taskmap["taskmap"]["value"] += "-missing"
    job = daemon.wait(daemon.submit(across(AGENTS, "true", shell=taskmap)))
    assert "cannot read the hostfile" in job["reason"]["message"]


@pytest.mark.parametrize("host", ["node0", "node1"])
def test_a_layout_that_cannot_work_fails_the_job_with_its_reason(daemon, host):
    jobspec = across([host], "true")
    jobspec["tasks"][0]["count"] = {"total": 5000}
    job = daemon.wait(daemon.submit(jobspec))
    assert job["reason"]["code"] == "exec"
    assert f"5000 tasks on {host} are over the limit of 4096 a node" in job["reason"]["message"]


def test_a_hostfile_may_come_from_windows_and_be_named_from_the_jobs_directory(daemon, tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfnode1\r\n# a comment\r\nnode0\r\n")
    options = {"cwd": str(tmp_path), "shell": {"taskmap": {"scheme": "hostfile", "value": "hosts"}}}
    said = daemon.run(script(["node0", "node1"], "echo {{task.id}}$SKERRY_NODE", **options))
    assert sorted(said.split()) == ["0node1", "1node0"]


@pytest.mark.parametrize(
    ("host", "name", "why"),
    [
        ("node0", "missing", "No such file"),
        ("node0", "fifo", "regular file"),
        ("node1", "/dev/zero", "regular file"),
    ],
)
def test_a_hostfile_that_cannot_be_read_fails_its_job(daemon, tmp_path, host, name, why):
    os.mkfifo(tmp_path / "fifo")
    options = {"cwd": str(tmp_path), "shell": {"taskmap": {"scheme": "hostfile", "value": name}}}
    message = daemon.wait(daemon.submit(across([host], "true", **options)))["reason"]["message"]
    assert f"cannot read the hostfile '{tmp_path / name}': " in message
    assert why in message


def test_a_hostfile_of_a_job_with_no_directory_is_named_from_the_home(daemon):
    shell = {"taskmap": {"scheme": "hostfile", "value": "no-such-hosts"}}
    job = daemon.wait(daemon.submit(across(["node1"], "true", shell=shell)))
    path = Path(account(os.geteuid())[1], "no-such-hosts")
    assert f"cannot read the hostfile '{path}'" in job["reason"]["message"]


def test_a_task_submits_and_follows_a_job_through_its_agent(daemon, tmp_path):
    inner = f"echo first; {waiting_for(tmp_path / 'go')}; seq 300000"
    job = daemon.submit(across(["node1"], *SKERRY, "run", "sh", "-c", inner))
    eventually(lambda: daemon.stdout(job) == "first\n")
    (tmp_path / "go").touch()
    assert daemon.wait(job)["result"] == "COMPLETED"
    assert daemon.stdout(job).split() == ["first", *map(str, range(1, 300_001))]


def test_the_relayed_socket_needs_a_token_even_of_the_daemons_own_user(daemon):
    url = daemon.run(script(["node2"], "echo $SKERRY_URL")).strip()
    transport = httpx.HTTPTransport(uds=url.removeprefix("unix:"))
    with httpx.Client(base_url="http://localhost", transport=transport) as relayed:
        assert [relayed.get(f"/v1/{path}").status_code for path in ("jobs", "resources")] == [
            401
        ] * 2
        relayed.headers["Authorization"] = f"Bearer {daemon.token}"
        large = script(
            ["node2"], "echo ${#A0}", environment={f"A{n}": "x" * 9999 for n in range(90)}
        )
        job = relayed.post("/v1/jobs", json=large).json()
    daemon.wait(job)
    assert daemon.stdout(job) == "9999\n"


def test_a_drained_agent_gets_no_job_until_it_is_undrained(daemon):
    daemon.http.post("/v1/nodes/node3/drain", json={"reason": "a bad fan"}).raise_for_status()
    job = daemon.submit(across(["node3"], "true"))
    assert "node3 is drained (a bad fan)" in daemon.job(job)["reason"]["message"]
    assert daemon.http.post("/v1/nodes/node3/undrain").json()["state"] == "up"
    assert daemon.wait(job)["result"] == "COMPLETED"
    refusal = daemon.http.post("/v1/nodes/node3/rescan")
    assert (refusal.status_code, "rehearsal" in refusal.text) == (409, True)


def test_a_hostfile_job_that_had_not_begun_starts_under_the_next_daemon(serve, tmp_path):
    daemon = serve(*REHEARSE, "--nodes", "2")
    (tmp_path / "hosts").write_text("node1 node0")
    options = {"cwd": str(tmp_path), "shell": {"taskmap": {"scheme": "hostfile", "value": "hosts"}}}
    os.kill(shepherd := daemon.shepherd(), signal.SIGSTOP)  # so that the file is not read yet
    try:
        job = daemon.submit(script(["node0", "node1"], "echo {{task.id}}$SKERRY_NODE", **options))
        daemon.stop(kill=True)
    finally:
        os.kill(shepherd, signal.SIGCONT)
    daemon.start()
    assert daemon.wait(job)["result"] == "COMPLETED"
    assert sorted(daemon.stdout(job).split()) == ["0node1", "1node0"]
