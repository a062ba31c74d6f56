"""Real processes on this machine, through the REST API."""

import json
import os
from pathlib import Path

import pytest

from skerry.jobspec import idset, jobid, rset
from tests.daemon import GPU_NODE, eventually
from tests.shapes import REPORT, SLEEP, on_one_node, shell


def event_names(daemon, job):
    lines = daemon.get(f"/v1/jobs/{job['id']}/eventlog").text.splitlines()
    times = [json.loads(line)["timestamp"] for line in lines]
    assert times == sorted(times)
    return " ".join(json.loads(line)["name"] for line in lines)


def test_two_jobs_at_once_are_pinned_to_different_cpus_and_see_no_gpu(serve):
    daemon = serve()
    if daemon.resources()["totals"]["cores"]["total"] < 2:
        pytest.skip("needs two cores")
    lingering = ["sh", "-c", '"$@"; sleep 600', "sh", *REPORT]

    jobs = [daemon.submit({"command": lingering}) for _ in range(2)]

    seen = []
    for job in jobs:
        eventually(lambda job=job: daemon.stdout(job).endswith("\n"))
        *cpus, gpus = daemon.stdout(job).split()
        assert list(map(int, cpus)) == idset.decode(job["placement"][0]["cpus"])
        assert gpus == "-1"
        seen.append(set(cpus))
    assert not seen[0] & seen[1]


def test_a_completed_job_has_fluxs_event_log_and_r(serve):
    daemon = serve()

    job = daemon.wait(daemon.submit(shell("echo out; echo err >&2", duration="5m")))

    assert (job["result"], job["exit_code"], job["reason"]) == ("COMPLETED", 0, None)
    assert job["t_submit"] <= job["t_run"] <= job["t_inactive"]
    assert job["expiration"] == pytest.approx(job["t_run"] + 300, abs=0.001)
    assert (daemon.stdout(job), daemon.get(f"/v1/jobs/{job['id']}/stderr").text) == (
        "out\n",
        "err\n",
    )
    assert event_names(daemon, job) == (
        "submit validate depend priority alloc start finish release free clean"
    )
    granted = daemon.get(f"/v1/jobs/{job['id']}/R").json()
    assert rset.decode(granted)
    assert granted["execution"]["nslots"] == 1
    assert granted["execution"]["R_lite"] == [
        {"rank": "0", "children": {"core": job["placement"][0]["cores"]}}
    ]


@pytest.mark.parametrize(
    ("jobspec", "exit_code", "words"),
    [
        (shell("exit 3"), 3, "exited with code 3"),
        (shell("kill -SEGV $$"), 139, "signal 11"),
        ({"command": ["no-such-program"]}, 127, "no-such-program"),
    ],
)
def test_a_failed_job_says_why(serve, jobspec, exit_code, words):
    daemon = serve()

    job = daemon.wait(daemon.submit(jobspec))

    assert (job["result"], job["exit_code"]) == ("FAILED", exit_code)
    assert words in job["reason"]["message"]


def test_cancel_ends_running_and_waiting_jobs_and_is_harmless_afterwards(serve):
    daemon = serve()
    running = daemon.submit(shell("echo up; exec sleep 600", nodes=1, exclusive=True))
    waiting = daemon.submit({"command": SLEEP})
    eventually(lambda: daemon.stdout(running))

    assert daemon.cancel(waiting)["result"] == "CANCELED"
    daemon.cancel(running)

    ended = daemon.wait(running)
    assert (ended["result"], ended["exit_code"]) == ("CANCELED", 143)
    assert daemon.cancel(running) == ended
    assert event_names(daemon, waiting) == "submit validate depend priority exception clean"
    assert daemon.http.get(f"/v1/jobs/{waiting['id']}/R").status_code == 404


def test_the_next_job_starts_only_when_a_stubborn_one_is_really_gone(serve, tmp_path):
    daemon = serve("--topology", GPU_NODE)
    pid = tmp_path / "pid"
    stubborn = f"trap '' TERM ALRM; echo $$ >{pid}; exec sleep 600"
    first = daemon.submit(shell(stubborn, gpus=4, duration=1))
    second = daemon.submit(shell(f"test -e /proc/$(cat {pid}) && echo alive || echo gone", gpus=1))

    assert daemon.wait(second)["result"] == "COMPLETED"

    assert daemon.stdout(second) == "gone\n"
    assert (daemon.job(first)["result"], daemon.job(first)["exit_code"]) == ("TIMEOUT", 137)


def test_a_job_on_several_nodes_runs_its_tasks_on_each(serve):
    daemon = serve("--topology", GPU_NODE, "--nodes", 3)
    script = "echo $SKERRY_TASK_RANK $SKERRY_NODE $FLUX_JOB_NNODES"

    output = daemon.run(shell(script, nodes=2, tasks=3))

    assert sorted(output.splitlines()) == ["0 node0 2", "1 node0 2", "2 node1 2"]


def test_a_task_that_ends_early_on_one_node_ends_the_others_after_the_exit_timeout(serve):
    daemon = serve("--topology", GPU_NODE, "--nodes", 2)
    command = ["sh", "-c", "[ $SKERRY_TASK_RANK = 0 ] || sleep 600"]
    jobspec = on_one_node(1, command=command, shell={"options": {"exit-timeout": "0.1s"}})
    jobspec["resources"][0]["count"] = 2

    job = daemon.wait(daemon.submit(jobspec))

    assert (job["result"], job["reason"]["code"]) == ("FAILED", "exit_timeout")


def test_yaml_values_reach_the_job_as_written_and_a_refusal_harms_no_later_job(serve):
    daemon = serve()
    ambiguous = daemon.http.post("/v1/jobs", content="command: [env]\nduration: 12:00\n")
    assert ambiguous.json()["errors"][0]["pointer"] == "/duration"

    text = "\ufeffcommand: [/usr/bin/env]\r\nduration: 1e3\r\nenvironment: {B: no}\r\n"
    job = daemon.wait(daemon.http.post("/v1/jobs", content=text).json())

    assert job["duration"] == 1000
    assert "B=no" in daemon.stdout(job).splitlines()


def test_output_is_raw_bytes_that_can_be_followed_and_read_by_offset(serve, tmp_path):
    daemon = serve()
    go = tmp_path / "go"
    job = daemon.submit(
        shell(rf"printf 'a\377\000'; until [ -e {go} ]; do sleep .02; done; echo z")
    )
    route = f"/v1/jobs/{job['id']}/stdout"

    with daemon.http.stream("GET", f"{route}?follow") as response:
        chunks = response.iter_bytes()
        assert next(chunks) == b"a\xff\0"
        go.touch()
        assert b"".join(chunks) == b"z\n"

    assert daemon.job(job)["state"] == "INACTIVE"
    assert daemon.get(route, offset=2).content == b"\0z\n"
    assert daemon.get(route, offset=99).content == b""


def test_redirected_output_is_pointed_to(serve, tmp_path):
    daemon = serve()
    output = {"output": {"stdout": {"type": "file", "path": "out-{{id}}.txt"}}}
    jobspec = on_one_node(1, command=["echo", "hi"], cwd=str(tmp_path), shell={"options": output})

    job = daemon.wait(daemon.submit(jobspec))

    assert Path(job["stdout_path"]).read_text() == "hi\n"
    assert job["stdout_path"] in daemon.http.get(f"/v1/jobs/{job['id']}/stdout").json()["detail"]


def test_a_gigabyte_of_output_and_a_stalled_reader_cost_the_daemon_no_memory(serve):
    daemon = serve()
    gigabyte = 1 << 30

    def peak_memory():
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10

    before = peak_memory()
    job = daemon.submit(shell(f"head -c {gigabyte} /dev/zero; printf end"))
    route = f"/v1/jobs/{job['id']}/stdout"
    with daemon.http.stream("GET", route, params={"follow": True}) as stalled:
        chunks = stalled.iter_bytes()
        received = len(next(chunks))
        eventually(lambda: daemon.jobs()[0]["state"] == "INACTIVE", timeout=100)
        assert daemon.get(route, offset=gigabyte - 1).content == b"\0end"
        assert received + sum(map(len, chunks)) == gigabyte + 3

    assert peak_memory() - before < 50 << 20
    for kept in daemon.state.rglob("*"):
        if kept.stat().st_size > gigabyte:
            kept.unlink()


def test_a_task_can_reach_the_daemon_but_inherits_nothing_else_from_it(serve):
    daemon = serve(env={"SKERRY_TOKEN": "the-owners", "PRIVATE": "the-daemons"})
    environment = {"SKERRY_TOKEN": "the-owners", "PATH": os.defpath}
    job = daemon.submit(shell("env; echo done; sleep 600", environment=environment))
    eventually(lambda: daemon.stdout(job).endswith("done\n"))
    seen = dict(line.split("=", 1) for line in daemon.stdout(job).splitlines()[:-1])

    inside = daemon.cli("show", "--json", seen["SKERRY_JOB_ID"], env=seen)

    assert jobid.decode(json.loads(inside.stdout)["id"]) == jobid.decode(job["id"])
    assert "PRIVATE" not in seen
    stored = b"".join(file.read_bytes() for file in daemon.state.glob("skerry.db*"))
    assert b"the-owners" not in stored
    assert seen["SKERRY_TOKEN"].encode() not in stored
