"""No query parameter is dropped without a word."""

import re

import pytest

from tests.api.rig import token
from tests.daemon import GPU_NODE, Daemon


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    options = ["--exec", "none", "--topology", GPU_NODE]
    with Daemon(tmp_path_factory.mktemp("daemon"), options) as daemon:
        yield daemon


def test_every_route_refuses_an_unknown_parameter_and_does_nothing(daemon):
    job = daemon.submit({"command": ["true"]}, urgency=0)
    paths = daemon.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/ui/map", "/ui/jobs/{id}/ties", "/openapi.json")]
    assert len(routes) > 30

    for method, path in routes:
        path = re.sub(r"\{\w+\}", job["id"] if "/jobs/" in path else "node0", path)
        reply = daemon.http.request(method, path, params={"nonsense": 1}, json={"command": ["x"]})
        assert reply.status_code == 422, (method, path)
        assert "unknown parameter 'nonsense'" in reply.json()["detail"], (method, path)

    assert [each["state"] for each in daemon.jobs()] == ["SCHED"]
    assert daemon.resources()["nodes"][0]["state"] == "up"


@pytest.mark.parametrize(
    ("path", "detail"),
    [
        ("/v1/jobs?stat=running", "unknown parameter 'stat'; did you mean 'state'?"),
        ("/v1/resources?x", "unknown parameter 'x'; expected one of: format, instance"),
        ("/v1/whoami?user=x", "unknown parameter 'user'; this route takes none"),
        ("/v1/jobs?tag=a&tag=b", "the parameter 'tag' may be given only once"),
    ],
)
def test_the_refusal_says_what_would_do(daemon, path, detail):
    assert daemon.http.get(path).json()["detail"] == detail


def test_a_list_may_be_given_by_repeating_its_name(daemon):
    job = daemon.submit({"command": ["true"]}, tag=["a", "b"], urgency=0)

    assert job["tags"] == ["a", "b"]
    assert job["id"] in [each["id"] for each in daemon.jobs(state=["pending", "inactive"])]
    daemon.cancel(job)


@pytest.mark.parametrize(
    ("request_line", "body", "where"),
    [
        ("GET /v1/jobs?limit=0", None, {"pointer": "", "parameter": "limit"}),
        ("GET /v1/jobs?stat=running", None, {"pointer": "", "parameter": "stat"}),
        ("GET /v1/events?name=nonsense", None, {"pointer": "", "parameter": "name"}),
        ("GET /ui/timeline", None, {"pointer": "", "parameter": "seconds"}),
        ("DELETE /v1/tokens/first", None, {"pointer": "", "parameter": "id"}),
        ("POST /v1/tokens", {"user": "nobody", "role": "king"}, {"pointer": "/role"}),
        ("POST /v1/tokens", {}, {"pointer": "/user"}),
        ("POST /v1/jobs", {"command": ["true"], "cores": "many"}, {"pointer": "/cores"}),
        ("POST /v1/jobs", {"command": ["true"], "cores": 999}, {"pointer": ""}),
    ],
)
def test_every_422_lists_its_faults_in_one_shape(daemon, request_line, body, where):
    reply = daemon.http.request(*request_line.split(), json=body)

    assert (reply.status_code, reply.headers["content-type"]) == (422, "application/problem+json")
    (fault,) = reply.json()["errors"]
    assert fault.pop("message") in reply.json()["detail"]
    assert fault == where


@pytest.mark.parametrize("path", ["/v1/tokens", "/v1/nodes/node0/drain"])
def test_a_body_that_only_an_admin_may_send_is_refused_unread(daemon, path):
    as_user = token(daemon, "user")

    assert daemon.http.post(path, json={"nonsense": 1}, headers=as_user).status_code == 403
    assert daemon.http.post(path, json={"nonsense": 1}).status_code == 422
