"""The public client reaches every route that a user may call."""

import getpass
import os
import re

import pytest
from starlette.routing import compile_path

from skerry.api import Caller, Client, Port, build
from skerry.api.client.transport import Transport
from tests.callers import bearer
from tests.daemon import GPU_NODE, eventually

# What the client does by another route.
STAND_INS = {
    ("POST", "/v1/jobs/{id}/cancel"): ("POST", "/v1/jobs/cancel"),
    ("HEAD", "/healthz"): ("GET", "/healthz"),
}


@pytest.fixture
def sent(monkeypatch):
    """The method and path of each request that any client sends."""
    requests, send = set(), Transport._send

    def noting(transport, connection, request):
        requests.add((request.method, request.path))
        send(transport, connection, request)

    monkeypatch.setattr(Transport, "_send", noting)
    return requests


def ask_about_the_daemon(client):
    assert client.is_alive()
    assert client.whoami() == Caller(user=getpass.getuser(), uid=os.geteuid(), role="user")
    assert (client.instance().id, client.instance().nodes, client.failures()) == (
        None,
        "node0",
        None,
    )
    assert client.node("node0") == client.resources().nodes[0]
    assert [(queue.name, queue.default) for queue in client.queues()] == [("batch", True)]
    assert "shortForm" in client.jobspec_schema()["$defs"]
    assert "# TYPE skerry_" in client.metrics()
    fits, busy, never = client.fit(build(["true"], gpus=gpus) for gpus in (4, 1, 5))
    assert (fits.placement[0].gpus, fits.reason) == ((0, 1, 2, 3), None)
    assert (busy.status, never.status) == ("busy", "unsatisfiable")


def change_a_waiting_job(client):
    (job,) = client.submit_copies(build(["true"], dependencies="begin-time:9999999999"), 1)
    for jobs in job, [job]:
        client.hold(jobs), client.release(jobs), client.update(jobs, urgency=3)
    assert client.status(job)[job].state == "DEPEND"
    assert client.cancel(job)[job].result == client.wait_all(job)[job].result == "CANCELED"
    assert client.acknowledge(job).id == job


def follow_a_job(client):
    script = "echo a; echo b; echo kept > file; exec sleep 600"
    job = client.submit(build(["sh", "-c", script], ports=["web"], scratch=True, keep=["file"]))
    eventually(lambda: [each.command for each in client.processes(job)] == ["sleep"])
    (port,) = eventually(lambda: client.job(job).ports).values()
    assert port == Port(node="node0", port=port.port)
    assert client.jobs(queue="batch", state="running", tree=True) == [client.job(job)]
    assert (client.logs(job, tail=1), client.logs(job, "stderr")) == (b"b\n", b"")
    client.kill([job], "CONT"), client.kill(job)
    assert [each.exit_code for each in client.attempts(client.wait(job))] == [143]
    assert [client.read_file(job, each.path) for each in client.files(job)] == [b"kept\n"]
    assert client.jobspec(job)["tasks"][0]["command"][-1] == script
    assert client.resource_set(job)["execution"]["nodelist"] == ["node0"]
    logged = [entry["name"] for entry in client.eventlog(job)]
    assert logged == [each.name for each in client.events(jobs=job, since="start", follow=False)]
    assert [(each.name, each.jobs) for each in client.usage(by="queue")] == [("batch", 1)]


def test_it_calls_every_route_of_the_document_that_is_not_an_admins(serve, sent, tmp_path):
    (config := tmp_path / "skerry.toml").write_text("[queues.batch]\n")
    daemon = serve("--topology", GPU_NODE, "--config", config)
    headers = bearer(daemon, daemon.get("/v1/whoami").json()["user"])
    client = Client(daemon.url, headers["Authorization"].split()[1])

    for use in ask_about_the_daemon, change_a_waiting_job, follow_a_job:
        use(client)

    paths = daemon.get("/openapi.json").json()["paths"]
    routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    called = sent & routes
    for method, path in sent - routes:
        called |= {(m, p) for m, p in routes if m == method and compile_path(p)[0].match(path)}
    statuses = {
        (method, path): daemon.http.request(method, re.sub("{.*?}", "1", path), headers=headers)
        for method, path in routes
        if STAND_INS.get((method, path), (method, path)) not in called
    }
    assert [route for route, reply in statuses.items() if reply.status_code != 403] == []
    daemon.stop()
    assert not client.is_alive()
