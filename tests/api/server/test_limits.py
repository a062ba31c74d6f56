import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from skerry.api.client.rest import RestClient
from skerry.api.server.http import acceptor
from skerry.jobspec.limits import DOCUMENT_BYTES
from skerry.scheduler.daemon import admission
from skerry.scheduler.service import limits
from tests.callers import connect, head, over_socket, until_closed
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.overrides import override, skerry_with
from tests.shapes import on_one_node, shell

REHEARSAL = ["--topology", GPU_NODE]
TRUE = {"command": ["true"]}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    options = [*REHEARSAL, "--max-jobs", 1200, "--max-output", "1KB"]
    with Daemon(tmp_path_factory.mktemp("daemon"), options) as daemon:
        yield daemon


def peak_megabytes(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


def status_of(reply):
    assert b"application/problem+json" in reply, reply[:200]
    return int(reply.split()[1])


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
PAST_A_LIMIT = {
    "nested JSON": ("/v1/jobs", "[" * 100_000, "limit of 64"),
    "nested YAML": ("/v1/jobs", "- " * 100_000, "limit of 64"),
    "aliases": ("/v1/jobs", ALIAS_BOMB, "limit of 20000"),
    "large YAML": ("/v1/jobs", "a: " + "b" * 300_000, "limit of 256 KB"),
    "values": ("/v1/jobs/bulk", "[" + "{}," * 5_000_000, "limit of 2000000"),
    "count": ("/v1/jobs", on_one_node(2**60), "at most"),
    "tasks": ("/v1/jobs", TRUE | {"tasks": 10**9}, "1048576"),
    "hostlist": ("/v1/jobs", on_one_node(1, constraints={"hostlist": ["n[0-999999999]"]}), "limit"),
    "ranks": ("/v1/jobs", on_one_node(1, constraints={"ranks": ["0-999999999"]}), "262144"),
    "copies": ("/v1/jobs/bulk", {"jobspec": TRUE, "copies": 10**12}, "100,000"),
    "fit": ("/v1/fit", {"jobspecs": [TRUE] * 1001}, "1,000"),
    "tags": ("/v1/jobs?" + "tag=a&" * 33, TRUE, "32"),
    "tags of copies": (
        "/v1/jobs/bulk?tag=a&tag=b&tag=c&tag=d&tag=e",
        {"jobspec": TRUE, "copies": 100_000},
        "400,000",
    ),
    "drain reason": ("/v1/nodes/node0/drain", {"reason": "x" * 1001}, "1,000"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_refusal_names_the_limit_and_takes_little_memory(daemon, case):
    path, body, words = PAST_A_LIMIT[case]
    before = peak_megabytes(daemon)

    response = daemon.http.post(path, content=body if isinstance(body, str) else json.dumps(body))

    assert response.status_code == 422
    assert words in response.json()["detail"]
    assert peak_megabytes(daemon) - before < 100


def test_a_large_body_is_refused_before_it_is_sent_or_as_it_passes_the_limit(daemon):
    declared = head(daemon, "POST /v1/jobs", f"Content-Length: {10**15}", "Connection: close")
    assert status_of(until_closed(connect(daemon, declared))) == 413
    chunks = (b" " * (1 << 20) for _ in range((DOCUMENT_BYTES >> 20) + 1))
    assert daemon.http.post("/v1/jobs", content=chunks).status_code == 413


def test_a_full_queue_refuses_all_of_a_submission(daemon):
    body = {"jobspec": TRUE, "copies": 1201}
    response = daemon.http.post("/v1/jobs/bulk?tag=too-many", json=body)
    assert response.status_code == 429
    assert "--max-jobs" in response.json()["detail"]
    assert daemon.jobs(tag="too-many") == []


@pytest.mark.parametrize("options", [{}, {"output": {"limit": "1G"}}])
def test_stored_output_is_cut_with_a_warning_whatever_the_job_asks(daemon, options):
    noisy = ["head", "-c", "100000", "/dev/zero"]
    job = daemon.wait(daemon.submit(on_one_node(1, command=noisy, shell={"options": options})))
    assert len(daemon.stdout(job)) == 1024
    assert "stdout" in job["warnings"][0]


def test_a_long_command_is_shortened_in_listings_and_whole_in_the_jobspec(daemon):
    command = ["echo", *["x" * 100_000] * 5]
    job = daemon.cancel(daemon.submit({"command": command}, urgency=0))
    assert job["command"] == ["echo", "x" * 8187 + "..."]
    assert daemon.get(f"/v1/jobs/{job['id']}/jobspec").json()["tasks"][0]["command"] == command


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET /healthz HTTP/1.1\r\nA: " + b"a" * 70_000 + b"\r\n\r\n", 431),
        (b"GET /healthz HTTP/1.1\r\n" + b"A: a\r\n" * 12_000, 431),
        (b"GET /" + b"a" * 70_000, 431),
        (b"GET /healthz HTTP/1.1\r\nContent-Length: 1e3\r\n\r\n", 400),
        (b"GET http://[ HTTP/1.1\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
    ],
    ids=["long header", "many headers", "long URL", "bad length", "bad URL", "TLS"],
)
def test_a_bad_head_gets_a_problem_document(daemon, request_bytes, status):
    assert status_of(until_closed(connect(daemon, request_bytes))) == status


def test_a_flood_of_pipelined_requests_is_cut_and_a_few_are_answered(daemon):
    one, last = head(daemon, "GET /healthz"), head(daemon, "GET /healthz", "Connection: close")
    assert until_closed(connect(daemon, one * 9 + last)).count(b"200 OK") == 10
    assert until_closed(connect(daemon, one * 200)).count(b"200 OK") < limits.PIPELINED_REQUESTS


def test_many_large_bodies_at_once_share_a_budget_and_small_ones_still_pass(daemon):
    announced = head(daemon, "POST /v1/jobs", f"Content-Length: {DOCUMENT_BYTES}")
    unfinished = announced + b" " * (DOCUMENT_BYTES - 1)
    before = peak_megabytes(daemon)

    with ThreadPoolExecutor(24) as pool:
        peers = list(pool.map(lambda _: connect(daemon, unfinished), range(24)))
    assert daemon.run(shell("echo served")) == "served\n"

    statuses = []
    for peer in peers:
        with peer:
            peer.sendall(b" ")
            statuses.append(int(peer.recv(12).split()[1]))
    assert set(statuses) == {422, 503}
    assert statuses.count(422) <= limits.HELD_BODY_BYTES // DOCUMENT_BYTES
    assert peak_megabytes(daemon) - before < 200
    assert daemon.http.post("/v1/jobs", content=b" " * DOCUMENT_BYTES).status_code == 422


def test_jobspecs_that_are_each_within_bounds_cannot_add_up_without_bound(serve):
    changes = override(limits, DECODE_BYTES=30 << 20, FIT_SECONDS=0.1)
    command = skerry_with(changes, override(admission, _MOST_SECONDS=0.1))
    daemon = serve(*REHEARSAL, "--nodes", 64, command=command)
    maps = ({"options": {"cpu-affinity": f"map:{n}-8000;0-8000"}} for n in range(2000))
    jobspecs = [on_one_node(1, shell=each) for each in maps]

    response = daemon.http.post("/v1/jobs/bulk", json={"jobspecs": jobspecs})

    assert response.status_code == 413
    assert "took all the memory" in response.json()["detail"]

    tests = ({"hostlist": ["node[0-63]"] * count} for count in range(950, 1000))
    body = {"jobspecs": [on_one_node(1, constraints=each) for each in tests]}
    for path in "/v1/fit", "/v1/jobs/bulk":
        assert "took all the time" in daemon.http.post(path, json=body).json()["detail"]
    assert daemon.jobs() == []


def test_slow_clients_are_cut_and_patient_ones_are_not(serve):
    daemon = serve(*REHEARSAL, command=skerry_with(override(acceptor, TICK_SECONDS=0.04)))
    noisy = daemon.wait(daemon.submit(shell("head -c 50000000 /dev/zero")))["id"]
    held = daemon.submit(TRUE, urgency=0)["id"]
    post = head(daemon, "POST /v1/jobs", "Content-Length: 100000")

    def trickle(start):
        peer = connect(daemon, start)
        peer.settimeout(0.05)
        for _ in range(600):
            with suppress(TimeoutError):
                reply = peer.recv(4096)
                peer.close()
                return reply
            peer.sendall(b"a")
        return b"never cut"

    unread = connect(daemon, head(daemon, f"GET /v1/jobs/{noisy}/stdout"))
    waiting = connect(daemon, head(daemon, f"GET /v1/jobs/{held}?wait=99", "Connection: close"))
    silent = connect(daemon)
    assert status_of(trickle(b"GET /healthz HTTP/1.1\r\nA: ")) == 408
    assert status_of(trickle(post)) == 408
    assert until_closed(silent) == b""
    idle = until_closed(connect(daemon, head(daemon, "GET /healthz")))  # outlasts `unread`

    assert idle.count(b"HTTP/1.1") == 1
    assert len(until_closed(unread)) < 50_000_000
    daemon.cancel(held)
    assert b"CANCELED" in until_closed(waiting)


def test_connections_are_limited_but_idle_ones_give_way_and_the_owner_gets_in(serve):
    changes = override(limits, CONNECTIONS=20, UNREAD_BYTES=1 << 20)
    daemon = serve(*REHEARSAL, command=skerry_with(changes))
    held = daemon.submit(TRUE, urgency=0)["id"]
    healthz = head(daemon, "GET /healthz", "Connection: close")
    # The reply to the first request shows that the second has arrived.
    waiting = head(daemon, "GET /healthz") + head(daemon, f"GET /v1/jobs/{held}?wait=99")

    with ExitStack() as peers:
        for _ in range(60):
            peers.enter_context(connect(daemon))
        for _ in range(20):
            assert b"200 OK" in peers.enter_context(connect(daemon, waiting)).recv(4096)
        assert status_of(until_closed(connect(daemon))) == 503
        assert over_socket(daemon, "/v1/jobs")[0] == 200
    eventually(lambda: b"200 OK" in until_closed(connect(daemon, healthz)))

    large = daemon.submit({"command": ["echo", *["x" * 100_000] * 100]}, urgency=0)["id"]
    ask = head(daemon, f"GET /v1/jobs/{large}/jobspec", "Connection: close")
    first = connect(daemon, ask)
    first.recv(1, socket.MSG_PEEK)
    second = connect(daemon, ask)
    second.recv(1, socket.MSG_PEEK)
    daemon.get("/healthz")  # By now the second lags too, as it might not beside a quick reader.
    assert len(until_closed(second)) > 10_000_000
    assert len(until_closed(first)) < 10_000_000, "the longest unread reply is dropped"


def test_the_client_rides_out_a_busy_daemon_and_its_own_slow_reading(serve):
    changes = override(limits, HELD_BODY_BYTES=1 << 20, UNREAD_SECONDS=2, BODY_SILENCE_SECONDS=600)
    daemon = serve(*REHEARSAL, command=skerry_with(override(acceptor, TICK_SECONDS=0.1), changes))
    hog = connect(daemon, head(daemon, "POST /v1/jobs", "Content-Length: 2000000") + b" " * 10**6)
    large = shell("head -c 30000000 /dev/zero", environment={"A": "a" * 100_000, "PATH": "/bin"})
    daemon.run(TRUE)  # time for the daemon to read all that
    eventually(lambda: daemon.http.post("/v1/fit", json=large).status_code == 503)
    outages = []
    client = RestClient(daemon.url, daemon.token, lambda why: (outages.append(why), hog.close()))

    job = daemon.wait(client.submit(large))

    assert "busy" in outages[0]
    chunks = client.output(job["id"], "stdout")
    first = next(chunks)
    time.sleep(1)
    assert len(first) + sum(map(len, chunks)) == 30_000_000
