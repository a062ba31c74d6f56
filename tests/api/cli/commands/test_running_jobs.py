"""`kill`, `cancel -m` and `update -t` of jobs that really run, by command, route and client."""

import time

import pytest

from skerry.api import Client
from tests.daemon import GPU_NODE, eventually
from tests.scheduler.fleet.rig import is_frozen
from tests.shapes import SLEEP, shell
from tests.system.nested.rig import batch, running

SERVE_OPTIONS = "--topology", GPU_NODE, "--nodes", 2
LISTENER = "trap 'echo poked' USR1; echo $$; while :; do sleep 100 & wait; done"


def listening(daemon, tasks=1, *, tag=(), **fields):
    job = daemon.submit(shell(LISTENER, tasks=tasks, **fields), tag=tag)["id"]
    eventually(lambda: len(daemon.stdout(job).split()) == tasks)
    return job


def test_kill_signals_the_tasks_on_all_nodes_and_by_default_ends_them(daemon, skerry):
    job = listening(daemon, 4, nodes=2)

    assert skerry("kill", "-s", "sigusr1", job) == (0, "", "")
    eventually(lambda: daemon.stdout(job).count("poked") == 4)
    assert daemon.job(job)["state"] == "RUN"

    assert skerry("kill", job) == (0, "", "")
    ended = daemon.wait(job)
    assert (ended["result"], ended["reason"]["signal"]) == ("FAILED", 15)
    assert daemon.get(f"/v1/jobs/{job}/eventlog").text.count('"name":"signal"') == 2
    assert skerry("kill", job) == (1, "", f"skerry: job {job} has ended, so it was not signaled\n")


def test_a_selection_passes_over_the_jobs_that_wait_and_an_id_does_not(daemon, skerry):
    job = listening(daemon, tag="poke", name="poke")
    held = daemon.submit({"command": SLEEP, "name": "poke"}, urgency=0, tag="poke")["id"]

    for pokes, option in enumerate(("--tag", "--name"), 1):
        assert skerry("kill", "-s10", option, "poke") == (0, "", "skerry: signaled 1 job\n")
        eventually(lambda pokes=pokes: daemon.stdout(job).count("poked") == pokes)
    assert "has not started" in Client().kill([held])[held].refusal
    assert Client().kill(job, "CONT").state == "RUN"
    assert daemon.http.post(f"/v1/jobs/{held}/signal").status_code == 409


def test_a_signal_sent_with_the_submission_waits_for_the_start(daemon):
    job = daemon.submit({"command": SLEEP})["id"]

    assert daemon.http.post(f"/v1/jobs/{job}/signal", json={"signal": 9}).status_code == 200
    assert daemon.wait(job)["exit_code"] == 137


@pytest.mark.parametrize(
    ("route", "body"),
    [
        *(("signal", {"signal": each}) for each in ("USR3", "", 0, 65, -9, 9.5, True, None, [9])),
        ("cancel", {"message": "x" * 256}),
        ("cancel", {"message": 7}),
        *(("update", {"duration": each}) for each in ("+", "+0", "+inf", "-1h", "+1e30")),
    ],
)
def test_bad_input_is_refused_with_its_pointer(daemon, route, body):
    reply = daemon.http.post(f"/v1/jobs/{route}", json={"ids": []} | body)

    assert reply.status_code == 422
    assert [each["pointer"] for each in reply.json()["errors"]] == [f"/{key}" for key in body]


def test_another_user_may_not_signal_a_job(daemon):
    job = listening(daemon)
    token = daemon.http.post("/v1/tokens", json={"user": "nobody"}).json()["token"]
    headers = {"Authorization": f"Bearer {token}"}

    for route, body in (f"{job}/signal", {}), ("signal", {"ids": [job]}):
        assert daemon.http.post(f"/v1/jobs/{route}", json=body, headers=headers).status_code == 403
    assert daemon.job(job)["state"] == "RUN"


@pytest.mark.slow
def test_a_batch_jobs_signals_reach_its_jobs_and_a_warning_ends_nothing(daemon, skerry):
    owner = batch(daemon, "#!/bin/sh\necho $$\nexec sleep 600\n", "-c4", "--output=none")
    inner = running(daemon, shell(LISTENER), {"id": owner})
    deaf = running(daemon, {"command": SLEEP}, {"id": owner})
    pid = int(eventually(lambda: daemon.stdout(inner)))

    assert skerry("kill", "-s", "USR1", owner).returncode == 0
    eventually(lambda: "poked" in daemon.stdout(inner))
    assert skerry("kill", "-s", "STOP", owner).returncode == 0
    eventually(lambda: is_frozen(pid))
    assert skerry("kill", "-s", "CONT", owner).returncode == 0
    eventually(lambda: not is_frozen(pid))

    assert [daemon.job(job)["state"] for job in (owner, inner, deaf)] == ["RUN"] * 3


def test_a_cancels_message_is_in_the_reason_and_stays_text(daemon, skerry, tmp_path):
    words = "wrong\n\x1b[2J<b>input</b> $(id) é"
    job = skerry("submit", "--output", tmp_path / "out", *SLEEP).stdout.strip()
    held = daemon.submit({"command": SLEEP}, urgency=0)["id"]
    eventually((tmp_path / "out").exists)

    assert skerry("cancel", "-m", words, job).returncode == 0
    Client().cancel(held, message=words)

    assert all(daemon.wait(id)["reason"]["message"].endswith(f": {words}") for id in (job, held))
    shown = [skerry(command, job) for command in ("why", "show", "wait")]
    for text in (tmp_path / "out").read_text(), *(each.stdout + each.stderr for each in shown):
        assert r"wrong\n\x1b[2J<b>input</b>" in text and "\x1b" not in text


def test_update_sets_and_adds_to_the_limits_of_jobs_that_run_or_wait(daemon, skerry):
    ids = [
        listening(daemon, duration=600),
        daemon.submit(shell("true", duration=60), urgency=0)["id"],
    ]

    assert skerry("update", "-t", "+1:00:00", "--all") == (0, "", "skerry: updated 2 jobs\n")
    assert [daemon.job(id)["duration"] for id in ids] == [4200, 3660]
    assert Client().update(ids[0], duration="+30m").raw["duration"] == 6000
    assert skerry("update", "-t", "3d", *ids) == (0, "", "")
    assert [daemon.job(id)["duration"] for id in ids] == [3 * 86400] * 2
    assert "only its time limit" in skerry("update", "--urgency", 3, ids[0]).stderr


def test_a_repeated_addition_counts_once(daemon):
    job = listening(daemon, duration=600)
    how = {"json": {"duration": "+60"}, "headers": {"Idempotency-Key": "once"}}

    replies = [daemon.http.patch(f"/v1/jobs/{job}", **how).json() for _ in range(2)]

    assert [reply["duration"] for reply in replies] == [660, 660]


@pytest.mark.slow
def test_a_shortened_batch_job_warns_its_jobs_and_times_out_with_them(daemon, skerry):
    script = "#!/bin/sh\nexec sleep 600\n"
    owner = batch(daemon, script, "-c4", "-t1h", "--signal=USR1@5m", "--output=none")
    inner = running(daemon, shell(LISTENER), {"id": owner})
    eventually(lambda: daemon.stdout(inner))

    assert skerry("update", "-t", "4m", owner).returncode == 0
    eventually(lambda: "poked" in daemon.stdout(inner))
    daemon.restart(kill=True)
    limit = time.time() - daemon.job(owner)["t_run"] + 3
    assert skerry("update", "-t", f"{limit}s", owner).returncode == 0

    assert [daemon.wait(job)["result"] for job in (owner, inner)] == ["TIMEOUT"] * 2
    assert daemon.stdout(inner).count("poked") == 1
