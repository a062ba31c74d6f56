"""The route into a running job: who may use it, and what a client can do to others through it."""

import json
import socket
import struct
from contextlib import ExitStack, contextmanager, suppress

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from skerry.scheduler.service import limits
from tests.callers import ADA, BOB, bearer, head
from tests.callers import connect as connect_plainly
from tests.daemon import GPU_NODE, eventually
from tests.overrides import override, skerry_with

SERVE_OPTIONS = ["--topology", GPU_NODE]
UPGRADE = (
    *("Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"),
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
)

pytestmark = pytest.mark.slow


def sleeper(daemon, headers=None, **more):
    jobspec = {"command": ["sleep", "100"], "cwd": "/", **more}
    return daemon.http.post("/v1/jobs", json=jobspec, headers=headers).json()["id"]


@contextmanager
def channel(daemon, job, headers=None, **how):
    headers = {"Authorization": f"Bearer {daemon.token}"} if headers is None else headers
    url = f"ws://127.0.0.1:{daemon.port}/v1/jobs/{job}/channel"
    with connect(url, additional_headers=headers, proxy=None, close_timeout=0.1, **how) as peer:
        yield peer
        with suppress(ConnectionClosed):
            peer.send('["detach"]')


def leave(daemon, job):
    """Ends the console of a client that was cut off, which would wait for it."""
    with channel(daemon, job) as peer:
        peer.send(opening("true"))
        peer.recv(30)


def refusal(daemon, job, headers=None, **how):
    with pytest.raises(InvalidStatus) as raised, channel(daemon, job, headers, **how):
        pass
    assert json.loads(raised.value.response.body)["detail"]
    return raised.value.response.status_code


def opening(*command, client="me", offset=0):
    return json.dumps(["open", client, 1, offset, command])


def test_a_client_that_follows_the_manual_runs_a_command(daemon):
    with channel(daemon, sleeper(daemon)) as peer:
        peer.send(opening("sh", "-c", "tr a b; exit 2"))
        assert json.loads(peer.recv(30))[:3] == ["window", 0, 0]
        peer.send(struct.pack("!BQ", 0, 0) + b"aa")
        peer.send(struct.pack("!BQ", 0, 1))  # This is not where the input ends.
        peer.send(struct.pack("!BQ", 0, 1) + b"aa")  # Its first byte is a repeat.
        peer.send(struct.pack("!BQ", 0, 3))
        said = [peer.recv(30)]
        while not said[-1].startswith(b'["end"'):
            said.append(peer.recv(30))
    assert [each for each in said if b"window" not in each] == [
        struct.pack("!BQ", 1, 0) + b"bbb",
        b'["end",512]',
    ]


def test_only_the_owner_and_admins_get_in_and_no_other_site(daemon):
    ada = bearer(daemon, ADA)
    job = sleeper(daemon, ada)
    assert refusal(daemon, job, {}) == 401
    assert refusal(daemon, job, bearer(daemon, BOB)) == 403
    assert refusal(daemon, job, bearer(daemon, ADA, "read-only")) == 403
    assert refusal(daemon, job, ada, origin="http://elsewhere.example") == 403
    assert refusal(daemon, "f1111", ada) == 404
    assert daemon.http.get(f"/v1/jobs/{job}/channel").status_code == 426
    for headers in ada, bearer(daemon, BOB, "admin"):
        with channel(daemon, job, headers) as peer:
            peer.send(opening("true", client=headers["Authorization"]))
            assert json.loads(peer.recv(30))[0] == "window"


def test_a_revoked_token_closes_it(daemon):
    made = daemon.http.post("/v1/tokens", json={"user": ADA, "role": "user"}).json()
    ada = {"Authorization": f"Bearer {made['token']}"}
    with channel(daemon, job := sleeper(daemon, ada), ada) as peer:
        peer.send(opening("cat"))
        peer.recv(30)
        daemon.http.delete(f"/v1/tokens/{made['id']}")
        with pytest.raises(ConnectionClosed):
            peer.recv(30)
    assert refusal(daemon, job, ada) == 401
    leave(daemon, job)


@pytest.mark.parametrize(
    "messages",
    [
        [b""],
        ["not JSON"],
        ["[" * 5000],
        ['["ack", 1]'],
        ['["open", "", 1]'],
        ['["open", 5, 1]'],
        ['["open", "me", 1, -5]'],
        [opening("true", offset=1 << 64)],
        [opening("a\0b")],
        ['["open", "me", 1, 0, "text"]'],
        ['["open", "me", 1, 0, ["cat"], null, [70000, 1]]'],
        [opening("cat"), '["signal", 0]'],
        [opening("cat"), '["resize", -1, 5]'],
        [opening("cat"), '["end", 0]'],
        [opening("cat"), opening("cat")],
        [opening("cat"), struct.pack("!BQ", 0, 5) + b"a gap"],
    ],
    ids=lambda messages: str(messages[-1])[:50],
)
def test_a_wrong_message_is_refused_and_the_job_goes_on(daemon, messages):
    with channel(daemon, job := sleeper(daemon)) as peer:
        for message in messages:
            peer.send(message)
            said = json.loads(peer.recv(30))
        assert said[0] == "refused"
    assert daemon.job(job)["state"] == "RUN"
    leave(daemon, job)


def test_a_reader_that_reads_nothing_holds_up_neither_the_job_nor_another_reader(daemon):
    script = "read _; seq 2000000; echo finished; sleep 100"
    job = sleeper(daemon, command=["sh", "-c", script], pty=True)
    with connect_plainly(daemon, head(daemon, f"GET /v1/jobs/{job}/channel", *UPGRADE)) as stuck:
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        assert stuck.recv(4096).startswith(b"HTTP/1.1 101")
        stuck.sendall(b"\x82%c\0\0\0\0" % (128 + len(first := opening().encode())) + first)
        with channel(daemon, job) as peer:
            peer.send(opening(client="other"))
            peer.recv(30)
            peer.send(struct.pack("!BQ", 0, 0) + b"\r")
            shown = b""
            while b"finished" not in shown:
                if (message := peer.recv(30))[0] == 1:
                    shown = shown[-20:] + message[9:]
                    end = int.from_bytes(message[1:9]) + len(message) - 9
                    peer.send(json.dumps(["ack", end]))
    assert end > 16_000_000


def test_one_user_cannot_take_all_channels(serve):
    daemon = serve(*SERVE_OPTIONS, command=skerry_with(override(limits, USERS_CHANNELS=2)))
    ada = bearer(daemon, ADA)
    job = sleeper(daemon, ada)

    def gets_in(headers):
        try:
            with channel(daemon, job, headers):
                return True
        except InvalidStatus:
            return False

    with ExitStack() as held:
        for _ in range(2):
            held.enter_context(channel(daemon, job, ada))
        assert (refusal(daemon, job, ada), gets_in(None)) == (503, True)
    eventually(lambda: gets_in(ada))
