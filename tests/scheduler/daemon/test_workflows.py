"""Dependencies, groups, retries, preemption, queues and usage, with real processes."""

import json
import time

import pytest

from tests.daemon import GPU_NODE, Daemon, eventually

RULES = """
[queues.batch]
default = true
defaults.duration = "1h"

[queues.debug]
requires = "debug"
limits = { duration = "10m", gpus = 2 }

[[node]]
hosts = "node1"
properties = ["debug"]
"""
SLEEP = {"command": ["sleep", "300"]}


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("daemon")
    (directory / "rules.toml").write_text(RULES.replace("\n", "\r\n"), "utf-8-sig")
    options = ["--topology", GPU_NODE, "--nodes", 2, "--config", directory / "rules.toml"]
    with Daemon(directory, options) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    yield shared_daemon
    shared_daemon.cancel_all()


def shell(script, **fields):
    return {"command": ["sh", "-c", script], **fields}


def bulk(daemon, *jobspecs, **fields):
    return daemon.http.post("/v1/jobs/bulk", json={"jobspecs": jobspecs, **fields})


def log_of(daemon, job):
    return [json.loads(line) for line in daemon.get(f"/v1/jobs/{job}/eventlog").text.splitlines()]


def as_user(daemon, user):
    token = daemon.http.post("/v1/tokens", json={"user": user}).json()["token"]
    return {"Authorization": f"Bearer {token}"}


def test_a_graph_in_one_call_runs_in_order_whatever_order_it_is_written_in(daemon, tmp_path):
    def step(name, *dependencies):
        return shell(f"echo {name} >> {tmp_path}/order", name=name, dependencies=dependencies)

    steps = step("merge", "afterok:#part"), *[step("part", "afterok:#3")] * 2, step("split")
    ids = bulk(daemon, *steps).json()["ids"]

    assert daemon.wait(ids[0])["result"] == "COMPLETED"
    assert (tmp_path / "order").read_text().split() == ["split", "part", "part", "merge"]
    log = log_of(daemon, ids[1])
    names = ["submit", "validate", "dependency-add", "dependency-remove", "depend", "priority"]
    assert [line["name"] for line in log[:7]] == [*names, "alloc"]
    assert log[2]["context"] == {"description": f"after-success={ids[3]}"}


@pytest.mark.parametrize(
    ("dependencies", "fields", "words"),
    [
        ((["afterok:#1"], ["afterany:#0"]), {}, "a circle: #0 waits for #1 waits for #0"),
        ((["afterok:#1"], ["singleton"]), {}, "a circle"),
        (([], ["afterok:#2"]), {}, "no job of this submission is '#2'"),
        (([], ["afterok:f2B7xYz"]), {}, "there is no job 'f2B7xYz'"),
        (([], ["afterok:18446744073709551615"]), {}, "there is no job"),
        (([], ["afterok"]), {}, "job id"),
        (([], ["afterstart:#0"]), {"together": True}, "none can wait for another"),
        (([], []), {"together": "node"}, "same-node"),
        (([], []), {"together": True, "max_running": 1}, "all run at once"),
        (([], []), {"max_running": 0}, "whole number"),
    ],
)
def test_a_faulty_graph_is_refused_whole(daemon, dependencies, fields, words):
    reply = bulk(daemon, *(SLEEP | {"dependencies": each} for each in dependencies), **fields)

    assert reply.status_code == 422 and words in reply.json()["errors"][0]["message"]
    assert not daemon.jobs(state="active")


def test_the_founding_pair_is_refused_as_partners_on_one_node_with_the_cause(daemon):
    pair = SLEEP | {"cores": 24}, SLEEP | {"cores": 20, "gpus": 4}

    refusal = bulk(daemon, *pair, together="same-node").json()
    jobs = daemon.jobs(id=bulk(daemon, *pair, together=True).json()["ids"])

    assert (
        "44 cores and 4 GPUs" in refusal["detail"] and "4 more that are excl" in refusal["detail"]
    )
    assert [(job["state"], job["group"]) for job in jobs] == [("RUN", jobs[1]["id"])] * 2


def test_each_attempt_is_on_record_with_its_output(daemon):
    script = 'echo "try $SKERRY_JOB_ATTEMPT"; exit $((3 - SKERRY_JOB_ATTEMPT))'
    job = daemon.wait(daemon.submit(shell(script, retries=5)))

    attempts = daemon.get(f"/v1/jobs/{job['id']}/attempts").json()["attempts"]
    assert (job["result"], job["attempt"], job["reason"]) == ("COMPLETED", 3, None)
    assert [(each["exit_code"], len(each["placement"])) for each in attempts] == [
        (2, 1),
        (1, 1),
        (0, 1),
    ]
    assert daemon.stdout(job) == "try 1\ntry 2\ntry 3\n"


def test_a_preempted_job_can_save_its_work_and_comes_back(daemon):
    saving = "trap 'echo saved; exit 0' TERM; echo began; sleep 300 & wait"
    sweep = daemon.submit(shell(saving, nodes=2, preemptible_after=0), urgency=4)
    eventually(lambda: daemon.stdout(sweep).count("began") == 2)

    assert daemon.run({"command": ["echo", "urgent"]}) == "urgent\n"

    eventually(
        lambda: daemon.stdout(sweep).split() == ["began"] * 2 + ["saved"] * 2 + ["began"] * 2
    )
    first, _ = daemon.get(f"/v1/jobs/{sweep['id']}/attempts").json()["attempts"]
    assert first["reason"]["code"] == "preempted"


def test_hold_release_and_change(daemon):
    blocker = daemon.submit(SLEEP | {"nodes": 2})
    job = daemon.submit(SLEEP, urgency=9)
    path = f"/v1/jobs/{job['id']}"

    assert daemon.http.post(f"{path}/hold").json()["reason"]["code"] == "held"
    assert daemon.http.post(f"{path}/hold").is_success
    assert daemon.http.patch(path, json={"duration": "0.1s"}).json()["duration"] == 0.1
    daemon.wait(daemon.cancel(blocker))
    assert daemon.http.post(f"{path}/release").json()["urgency"] == 9

    assert daemon.wait(job)["result"] == "TIMEOUT"
    assert log_of(daemon, job["id"])[0]["context"]["urgency"] == 9
    assert daemon.http.patch(path, json={"urgency": 3}).status_code == 409


def test_a_change_keeps_to_the_rules_of_a_submission(daemon):
    ada, bob = as_user(daemon, "daemon"), as_user(daemon, "bin")
    body = SLEEP | {"queue": "debug"}
    path = daemon.http.post("/v1/jobs?urgency=0", json=body, headers=ada).headers["location"]

    def status(headers, **change):
        return daemon.http.patch(path, json=change, headers=headers).status_code

    assert [status(ada, urgency=17), status(bob, urgency=1)] == [403, 403]
    assert [status(ada, duration=each) for each in ("1h", 0, -1, True, "soon")] == [422] * 5
    assert status(ada, duration="5m") == 200


def test_a_queue_gives_its_nodes_and_defaults_and_refuses_what_is_over_its_limits(daemon):
    usual, debug = daemon.submit(SLEEP), daemon.submit(SLEEP | {"queue": "debug"})
    large, unknown = (
        daemon.http.post("/v1/jobs", json=SLEEP | fields).json()
        for fields in ({"queue": "debug", "gpus": 3}, {"queue": "debg"})
    )

    assert (usual["queue"], usual["duration"], debug["duration"]) == ("batch", 3600, 600)
    assert debug["placement"][0]["node"] == "node1"
    assert (large["reason"]["code"], large["reason"]["limit"]) == ("over_limit", 2)
    assert "did you mean 'debug'" in unknown["detail"]
    assert [job["id"] for job in daemon.jobs(queue="debug", state="active")] == [debug["id"]]
    listed = daemon.get("/v1/queues").json()["queues"]
    assert [(queue["name"], queue["running"]) for queue in listed] == [("batch", 1), ("debug", 1)]


def test_usage_adds_up_every_attempt_and_only_the_time_asked_about(daemon):
    since = time.time()
    job = daemon.wait(daemon.submit(shell("sleep 0.1; false", cores=3, gpus=2, retries=1)))
    attempts = daemon.get(f"/v1/jobs/{job['id']}/attempts").json()["attempts"]
    hours = [(each["t_end"] - each["t_run"]) / 3600 for each in attempts]

    (whole,) = daemon.get("/v1/usage", since=since).json()["usage"]
    (first,) = daemon.get("/v1/usage", since=since, until=job["t_run"], by="queue").json()["usage"]

    assert whole == {
        "name": job["user"],
        "jobs": 1,
        "core_hours": pytest.approx(3 * sum(hours)),
        "gpu_hours": pytest.approx(2 * sum(hours)),
    }
    assert (first["name"], first["gpu_hours"]) == ("batch", pytest.approx(2 * hours[0]))


def test_all_of_it_survives_a_crash(daemon, tmp_path):
    gate = shell(f"until [ -e {tmp_path}/open ]; do sleep 0.05; done")
    done = daemon.wait(daemon.submit({"command": ["true"]}))
    retried = daemon.submit(
        shell(f"[ $SKERRY_JOB_ATTEMPT = 2 ] && {{ {gate['command'][2]}; }}; false", retries=1)
    )
    after = [f"afterok:{done['id']}", f"afternotok:{retried['id']}"]
    group = bulk(daemon, gate | {"dependencies": after}, gate, together="same-node").json()["ids"]
    body = {"jobspec": gate, "copies": 3, "max_running": 1}
    copies = daemon.http.post("/v1/jobs/bulk", json=body).json()["ids"]
    eventually(lambda: daemon.job(retried)["attempt"] == 2)
    before = {job["id"]: job["reason"] for job in daemon.jobs(state="pending")}

    daemon.restart(kill=True)

    assert {job["id"]: job["reason"] for job in daemon.jobs(state="pending")} == before
    assert [before[job]["code"] for job in (*group, copies[2])] == ["dependency", "group", "cap"]
    (tmp_path / "open").touch()
    assert [daemon.wait(job)["result"] for job in (*group, *copies)] == ["COMPLETED"] * 5
    assert daemon.job(retried)["attempt"] == 2
    assert [line["name"] for line in log_of(daemon, group[0])].count("dependency-remove") == 2


def test_a_fault_that_only_the_daemon_sees_points_into_the_body_that_was_sent(daemon):
    job = SLEEP | {"queue": "none"}
    replies = {
        "": daemon.http.post("/v1/jobs", json=job),
        "/jobspec": daemon.http.post("/v1/jobs/bulk", json={"jobspec": job, "copies": 2}),
        "/jobspecs/0": bulk(daemon, job),
        "/jobspecs/1": bulk(daemon, SLEEP, job),
    }

    for where, reply in replies.items():
        assert reply.json()["errors"][0]["pointer"] == f"{where}/attributes/system/queue"


def test_fit_heeds_dependencies_holds_ties_and_queues(daemon):
    running, ended = daemon.submit(SLEEP)["id"], daemon.wait(daemon.submit(shell("true")))["id"]

    def fit(*jobspecs, params=None, **fields):
        body = {"jobspecs": jobspecs, **fields} if jobspecs else fields
        reply = daemon.http.post("/v1/fit", json=body, params=params).json()
        if "results" not in reply:
            return reply["errors"][0]["message"]
        return [each["reason"]["code"] if each["reason"] else "fits" for each in reply["results"]]

    def after(*dependencies):
        return SLEEP | {"dependencies": dependencies}

    waits = after(f"afterok:{running}"), after(f"begin-time:{time.time() + 600}")
    assert fit(*waits, after(f"afternotok:{ended}")) == ["dependency"] * 3
    assert fit(after(f"afterok:{ended}"), after("afterstart:#0")) == ["fits", "fits"]
    assert fit(SLEEP, after("afterok:#0")) == ["fits", "dependency"]
    assert "there is no job" in fit(after("afterok:f2B7xYz"))
    assert "circle" in fit(after("afterok:#0"))
    assert fit(SLEEP, params={"urgency": 0}) == ["held"]
    assert fit(jobspec=SLEEP, copies=3, max_running=2) == ["fits", "fits", "cap"]
    assert fit(jobspec=waits[0], copies=2) == ["dependency"] * 2
    assert fit(jobspec=SLEEP | {"gpus": 3}, copies=2, together="same-node") == ["unsatisfiable"] * 2
    assert fit(SLEEP | {"queue": "debug", "gpus": 3}) == ["over_limit"]
    assert len(daemon.jobs(state="active")) == 1
