import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from skerry.jobspec import jobid
from tests.daemon import GPU_NODE
from tests.needs import shared
from tests.shapes import SLEEP, on_one_node, shell

HELD = {"command": SLEEP, "duration": "1h"}


@pytest.fixture
def daemon(serve):
    return serve("--topology", GPU_NODE, "--nodes", 2, "--exec", "none")


def test_an_invalid_jobspec_gets_a_problem_with_the_pointer_and_the_likely_key(daemon):
    jobspec = on_one_node(1)
    jobspec["resources"][0]["exclusiv"] = True

    response = daemon.http.post("/v1/jobs", json=jobspec)

    assert response.status_code == 422
    assert response.headers["content-type"] == "application/problem+json"
    (error,) = response.json()["errors"]
    assert error["pointer"].startswith("/resources/0")
    assert "'exclusive'" in error["message"]


def test_what_cannot_be_honoured_is_refused_and_what_has_no_effect_is_a_warning(daemon):
    blob = {"mode": 33188, "encoding": "blobvec", "data": [], "size": 0}
    refused = daemon.http.post("/v1/jobs", json=on_one_node(1, files={"input": blob}))
    assert refused.status_code == 422
    assert "blobvec" in refused.json()["detail"]

    assert "bank" in daemon.submit(on_one_node(1, bank="physics"))["warnings"][0]
    misspelt = daemon.http.post("/v1/jobs?urgncy=0", json=on_one_node(1))
    assert (misspelt.status_code, "'urgency'" in misspelt.json()["detail"]) == (422, True)


def test_every_public_jobspec_is_run_or_refused_with_a_reason(daemon):
    paths = [*shared("jobspecs/valid").iterdir(), *shared("flux-cli").glob("*.json")]
    accepted = 0
    for path in paths:
        response = daemon.http.post("/v1/jobs", content=path.read_bytes())
        if response.status_code == 201:
            accepted += 1
            assert daemon.wait(daemon.cancel(response.json()))["result"] != "FAILED", path.name
        else:
            assert response.status_code == 422, path.name
            assert response.json().keys() & {"reason", "errors"}, path.name
    assert accepted > len(paths) / 3


def test_the_short_form_is_stored_as_the_jobspec_that_it_stands_for(daemon):
    job = daemon.submit({**HELD, "cores": 4, "gpus": 1, "name": "train"})

    stored = daemon.get(f"/v1/jobs/{job['id']}/jobspec").json()

    assert stored["resources"][0]["with"] == [
        {"type": "core", "count": 4},
        {"type": "gpu", "count": 1},
    ]
    assert (job["name"], len(job["placement"][0]["gpus"])) == ("train", 1)


def test_a_bulk_submission_is_all_or_nothing(daemon):
    invalid = daemon.http.post("/v1/jobs/bulk", json={"jobspecs": [HELD, {**HELD, "cores": 0}]})
    too_big = daemon.http.post("/v1/jobs/bulk", json={"jobspecs": [HELD, {**HELD, "gpus": 5}]})

    assert invalid.json()["errors"][0]["pointer"] == "/jobspecs/1/cores"
    assert (too_big.json()["index"], too_big.json()["reason"]["available"]) == (1, 4)
    assert daemon.jobs() == []


@pytest.mark.parametrize(
    "body",
    [
        [],
        {},
        {"jobspecs": []},
        {"jobspecs": [HELD], "copies": 2},
        {"jobspec": HELD, "copies": 0},
        {"jobspec": HELD, "copies": True},
        {"jobspec": HELD, "copies": 10**9},
        {"jobspec": HELD, "copys": 2},
        {"jobspec": HELD, "copies": 2, "cc": [1]},
    ],
)
def test_a_malformed_bulk_body_is_refused(daemon, body):
    assert daemon.http.post("/v1/jobs/bulk", json=body).status_code == 422


def test_copies_know_their_number(serve):
    daemon = serve()
    body = {"jobspec": shell("echo $SKERRY_JOB_CC"), "copies": 3}

    ids = daemon.http.post("/v1/jobs/bulk", json=body).json()["ids"]

    assert [daemon.stdout(daemon.wait(job)) for job in ids] == ["0\n", "1\n", "2\n"]


def test_an_idempotency_key_makes_one_job_even_from_racing_retries_and_after_a_restart(daemon):
    def post(jobspec):
        return daemon.http.post("/v1/jobs", json=jobspec, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(8) as pool:
        ids = {response.json()["id"] for response in pool.map(post, [HELD] * 8)}
    daemon.restart(kill=True)

    assert ids == {post(HELD).json()["id"]} == {job["id"] for job in daemon.jobs()}
    assert post({**HELD, "cores": 2}).status_code == 422


def test_jobs_are_listed_newest_first_in_pages_and_by_filter(daemon):
    done = daemon.wait(daemon.submit({"command": ["true"]}, tag=["a", "b"]))["id"]
    running = daemon.submit({**HELD, "nodes": 2, "name": "wide"}, tag="a")["id"]
    waiting = daemon.submit(HELD)["id"]

    def ids(**filters):
        return [job["id"] for job in daemon.jobs(**filters)]

    first = daemon.get("/v1/jobs", limit=2).json()
    second = daemon.get("/v1/jobs", limit=2, cursor=first["next"]).json()
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == [waiting, running, done]
    assert (second["next"], second["rehearsal"]) == (None, True)
    assert ids(state="pending") == ids(state="SCHED") == [waiting]
    assert ids(state="running") == ids(name="wide") == ids(tag="a", state="RUN") == [running]
    assert ids(state="active") == [waiting, running]
    assert ids(tag="a") == ids(id=f"{done},{running}") == [running, done]
    assert ids(user="nobody at all") == []
    assert "running" in daemon.http.get("/v1/jobs?state=runing").json()["detail"]


def test_a_job_is_found_by_every_form_of_its_id(daemon):
    job = daemon.submit(HELD)["id"]
    number = jobid.decode(job)

    for form in str(number), jobid.to_hex(number), jobid.to_dothex(number), "ƒ" + job[1:]:
        assert daemon.job(form)["id"] == job
    for unknown in "f2", "nonsense", str(2**64 - 1):
        assert daemon.http.get(f"/v1/jobs/{unknown}").status_code == 404


def test_an_oversized_body_is_refused_whether_or_not_it_declares_its_length(daemon):
    body = json.dumps({**HELD, "name": "x" * (17 << 20)}).encode()

    assert daemon.http.post("/v1/jobs", content=body).status_code == 413
    assert daemon.http.post("/v1/jobs", content=iter([body])).status_code == 413


def test_wait_returns_the_active_job_when_its_time_is_up(daemon):
    job = daemon.submit(HELD)

    assert daemon.get(f"/v1/jobs/{job['id']}", wait=0.05).json()["state"] == "RUN"


def test_variables_that_are_not_utf8_reach_the_jobs_of_a_batch_script(serve):
    daemon = serve()
    env = daemon.env | {"LATIN": "caf\udce9", "N\udce9": "1", "UNWANTED": "\udce9"}
    script = "#!/bin/bash\nskerry run env | grep -a 'LATIN\\|^N.=\\|UNWANTED\\|NOT_UTF8' | sort"

    done = daemon.cli("batch", "--env=-UNWANTED", "--env=LC_ALL=C", input=script, env=env)

    job = daemon.wait(done.stdout.strip())
    assert daemon.get(f"/v1/jobs/{job['id']}/stdout").content == b"LATIN=caf\xe9\nN\xe9=1\n"
    assert done.stderr == ""
    malformed = {"command": ["true"], "environment": {"SKERRY_NOT_UTF8": "A=%00"}}
    assert daemon.http.post("/v1/jobs", json=malformed).status_code == 422


def test_copies_that_expect_their_number_in_the_command_are_refused(daemon):
    def post(script):
        return daemon.http.post("/v1/jobs/bulk", json={"jobspec": shell(script), "copies": 2})

    assert "SKERRY_JOB_CC" in post("./simulate > run-{cc}.txt").json()["detail"]
    assert post("cc=gcc; ${cc} --version").status_code == 201
    assert post("echo {cc} | sed s/{cc}/$SKERRY_JOB_CC/").status_code == 201
