"""What ends with a token: its open requests, and the reach of its jobs' tokens."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.callers import bearer
from tests.daemon import GPU_NODE, eventually
from tests.shapes import shell
from tests.system.nested.rig import nested

TELLING = shell("echo $SKERRY_TOKEN; exec sleep 600")


def client(daemon, headers):
    return httpx.Client(base_url=daemon.url, headers=headers, timeout=30, trust_env=False)


def own_token(daemon, **more):
    return bearer(daemon, daemon.get("/v1/whoami").json()["user"], **more)


def submit_as(daemon, headers, jobspec, **params):
    """The job's id, and its own token."""
    made = daemon.http.post("/v1/jobs", json=jobspec, headers=headers, params=params)
    assert made.status_code == 201, made.text
    job = made.json()["id"]
    return job, {"Authorization": f"Bearer {eventually(lambda: daemon.stdout(job)).strip()}"}


def test_revoking_a_token_ends_its_streams_and_waits_and_no_others(serve):
    daemon = serve("--topology", GPU_NODE)
    doomed, spared = own_token(daemon), own_token(daemon)
    job, of_job = submit_as(daemon, doomed, TELLING)
    other, _ = submit_as(daemon, spared, TELLING)
    follow = f"/v1/jobs/{other}/stdout?follow=true"
    with client(daemon, doomed) as http, ThreadPoolExecutor() as pool:
        waits = [
            pool.submit(http.get, f"/v1/jobs/{job}?wait=600"),
            pool.submit(http.post, "/v1/jobs/wait", json={"ids": [job]}),
        ]
        with (
            http.stream("GET", "/v1/events") as events,
            http.stream("GET", follow) as output,
            http.stream("GET", follow, headers=of_job) as through_job,
            http.stream("GET", follow, headers=spared) as spared_output,
            http.stream("GET", f"/v1/jobs/{job}/stdout?follow=true", headers=of_job) as own_output,
        ):
            assert daemon.http.delete("/v1/tokens/1").status_code == 200

            assert [wait.result().status_code for wait in waits] == [401, 401]
            assert b"data:" not in events.read()
            for stream in output, through_job:
                with pytest.raises(httpx.TransportError, match=r"incomplete|reset"):
                    stream.read()
            daemon.cancel_all()
            assert spared_output.read().startswith(b"job.")
            assert own_output.read().startswith(b"job.")
    assert "ASGI" not in daemon.log


def test_a_token_that_expires_ends_its_wait_but_takes_nothing_from_its_jobs(serve):
    daemon = serve("--topology", GPU_NODE)
    brief = own_token(daemon, lifetime="2s")
    job, of_job = submit_as(daemon, brief, TELLING)

    assert daemon.http.get(f"/v1/jobs/{job}?wait=600", headers=brief).status_code == 401
    assert daemon.http.post("/v1/jobs", json=shell("true"), headers=of_job).status_code == 201


def test_the_jobs_of_a_revoked_token_keep_to_their_instances_at_any_depth_and_for_good(serve):
    daemon = serve("--topology", GPU_NODE)
    doomed, batch = own_token(daemon), nested(TELLING["command"], cores=4)
    outside, of_outside = submit_as(daemon, own_token(daemon), batch)
    plain, of_plain = submit_as(daemon, doomed, TELLING)
    _, of_child = submit_as(daemon, of_plain, TELLING)
    script, of_script = submit_as(daemon, of_child, batch)
    _, of_inner = submit_as(daemon, of_script, TELLING)

    def status(headers, method, path, body=None):
        return daemon.http.request(method, path, json=body, headers=headers).status_code

    daemon.http.delete("/v1/tokens/1")

    for restarts in False, True:
        if restarts:
            daemon.restart(kill=True)
        for headers in of_plain, of_child, of_script, of_inner:
            assert status(headers, "POST", f"/v1/jobs?instance={outside}", shell("true")) == 403
            assert status(headers, "POST", f"/v1/jobs/{outside}/cancel") == 403
            assert status(headers, "POST", "/v1/jobs/cancel", {"ids": [outside]}) == 403
            assert status(headers, "GET", f"/v1/jobs/{outside}/jobspec") == 403
            (listed,) = daemon.http.get(f"/v1/jobs?id={outside}", headers=headers).json()["jobs"]
            assert listed["command"] is None
        for headers in of_plain, of_child:
            refused = daemon.http.post("/v1/jobs", json=shell("true"), headers=headers)
            assert (refused.status_code, "revoked" in refused.text) == (403, True)
        assert status(of_plain, "GET", f"/v1/jobs/{plain}") == 200
        for headers in of_script, of_inner:
            inside, of_inside = submit_as(daemon, headers, TELLING)
            assert daemon.job(inside)["instance"] == script
            assert status(of_inside, "GET", f"/v1/jobs/{outside}/stdout") == 403
            assert status(headers, "POST", f"/v1/jobs/{inside}/cancel") == 200
        assert status(of_outside, "GET", f"/v1/jobs/{plain}/stdout") == 200
