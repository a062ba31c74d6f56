"""GET /v1/events, as any reader of server-sent events sees it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import pytest

from skerry.api import Client, build
from skerry.scheduler.daemon import retention
from skerry.scheduler.service import limits
from tests.callers import ADA, BOB, bearer, connect, head, until_closed
from tests.daemon import GPU_NODE, eventually
from tests.overrides import override, skerry_with
from tests.shapes import SLEEP, shell

NOTHING = {"command": ["true"]}


def messages(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(":")
            fields[name] = value.strip()
        else:
            yield fields
            fields = {}


def read(daemon, headers=None, **query):
    """The events up to the present, each with its id."""
    reply = daemon.http.get("/v1/events", params={"follow": False, **query}, headers=headers)
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    found = messages(reply.text.splitlines())
    return [json.loads(each["data"]) | {"id": each.get("id")} for each in found if "data" in each]


def now(daemon):
    return next(messages(daemon.get("/v1/events", follow=False).text.splitlines()))["id"]


def names(events):
    return [event["name"] for event in events]


def eventlog(daemon, job):
    return [json.loads(line) for line in daemon.get(f"/v1/jobs/{job}/eventlog").iter_lines()]


def test_a_jobs_events_are_its_event_log_and_the_last_says_how_it_ended(daemon):
    since = now(daemon)
    job = daemon.wait(daemon.submit(shell("exit 3", name="a\n\ndata: b"), tag="x"))

    events = read(daemon, since=since)

    assert [(e["timestamp"], e["name"], e["context"]) for e in events] == [
        (e["timestamp"], e["name"], e.get("context", {})) for e in eventlog(daemon, job["id"])
    ]
    assert {(e["job"], e["job_name"]) for e in events} == {(job["id"], job["name"])}
    assert (events[0]["tags"], events[0]["instance"]) == (["x"], None)
    ending = {field: events[-1][field] for field in ("name", "result", "exit_code", "reason")}
    assert ending == {"name": "clean", "result": "FAILED", "exit_code": 3, "reason": job["reason"]}


def test_resuming_after_any_event_gives_exactly_the_rest(daemon, client):
    since = now(daemon)
    client.wait(client.submit(NOTHING))
    client.wait_all(client.submit_copies(NOTHING, 2))

    events = read(daemon, since=since)

    assert len({event["id"] for event in events}) == len(events) > 25
    for position, event in enumerate(events, 1):
        # A browser reconnects to the same URL, so the header must win.
        assert read(daemon, {"Last-Event-ID": event["id"]}, since="start") == events[position:]


def test_filters(daemon, client, tag):
    since = now(daemon)
    plain, tagged = client.submit(NOTHING).id, client.submit(NOTHING, tags=["other", tag]).id
    adas = (
        Client(daemon.url, bearer(daemon, ADA)["Authorization"][7:]).submit(NOTHING, urgency=0).id
    )
    client.cancel(client.submit_copies(NOTHING, 300, urgency=0))  # more than a page
    client.wait_all([plain, tagged])

    def jobs(**query):
        return {event["job"] for event in read(daemon, **{"since": since} | query)}

    assert jobs(tag=tag) == {tagged}
    assert jobs(user=ADA) == {adas}
    assert jobs(job=f"{plain},{adas}") == {plain, adas}
    assert jobs(name="start") == {plain, tagged}
    assert names(read(daemon, since="start", job=plain)) == names(eventlog(daemon, plain))
    assert names(read(daemon, since=since, job=plain, name=["clean", "alloc"])) == [
        "alloc",
        "clean",
    ]


def test_a_stream_and_a_tag_are_of_one_instance(daemon, client, tag):
    since = now(daemon)
    owner = client.submit(build(SLEEP, cores=4, nested=True), tags=[tag]).id
    inside = Client(daemon.url, daemon.token, instance=owner)
    middle = inside.submit(build(SLEEP, cores=2, nested=True), tags=[tag]).id
    lowest = Client(daemon.url, daemon.token, instance=middle).submit(NOTHING, tags=[tag]).id

    def submitted(**query):
        return [
            (e["job"], e["instance"]) for e in read(daemon, since=since, name="submit", **query)
        ]

    assert submitted() == [(owner, None)]
    assert submitted(instance=owner) == [(middle, owner)]
    assert submitted(instance=owner, tree=True) == [(middle, owner), (lowest, middle)]
    assert submitted(tree=True) == [(owner, None), (middle, owner), (lowest, middle)]
    assert submitted(job=lowest) == [(lowest, middle)]
    assert (list(client.status(tag=tag)), list(inside.status(tag=tag))) == ([owner], [middle])


def test_another_user_is_not_shown_what_quotes_a_jobs_command(daemon):
    job = daemon.wait(daemon.submit({"command": ["/secret/program"]}))["id"]

    own = read(daemon, since="start", job=job)
    seen = read(daemon, bearer(daemon, BOB), since="start", job=job)

    assert "/secret" in json.dumps(own) and "/secret" not in json.dumps(seen)
    assert names(seen) == names(own)
    assert seen[-1]["reason"]["code"] == own[-1]["reason"]["code"]


def test_a_stream_ends_with_its_token(daemon):
    made = daemon.http.post("/v1/tokens", json={"user": ADA}).json()
    headers = {"Authorization": f"Bearer {made['token']}"}

    with daemon.http.stream("GET", "/v1/events", headers=headers) as stream:
        daemon.http.delete(f"/v1/tokens/{made['id']}").raise_for_status()
        daemon.submit(NOTHING)
        assert b"data" not in stream.read()


def test_a_change_of_a_node_is_announced(daemon):
    with daemon.http.stream("GET", "/v1/events", params={"name": "nodes"}) as stream:
        daemon.http.post("/v1/nodes/node0/drain")
        daemon.http.post("/v1/nodes/node0/undrain")
        notice = next(each for each in messages(stream.iter_lines()) if "data" in each)

    assert (notice["event"], json.loads(notice["data"])["job"]) == ("nodes", None)


@pytest.mark.parametrize(
    ("query", "status", "complaint"),
    [
        ({"since": "yesterday"}, 422, "the id of an event"),
        ({"since": "1-1-0-1-0"}, 410, "another state directory"),
        ({"job": "f111"}, 404, "no job"),
        ({"name": "finished", "tree": ""}, 422, "did you mean 'finish'"),
        ({"jobs": "f111"}, 422, "unknown parameter"),
    ],
)
def test_a_bad_query_is_explained(daemon, query, status, complaint):
    reply = daemon.http.get("/v1/events", params=query)

    assert reply.status_code == status and complaint in reply.json()["detail"]


def test_a_follower_misses_and_repeats_nothing_across_a_kill(daemon, client, tag):
    with client.events(tag=tag) as events, ThreadPoolExecutor() as pool:
        ids = client.submit_copies({"command": ["sleep", "0.05"], "cores": 10}, 24, tags=[tag])
        seen = list(islice(events, 4 * 24 + 10))
        restart = pool.submit(daemon.restart, kill=True)
        while names(event.raw for event in seen).count("clean") < len(ids):
            seen.append(next(events))
        restart.result()

    for job in ids:
        followed = [(event.timestamp, event.name) for event in seen if event.job == job]
        assert followed == [(e["timestamp"], e["name"]) for e in eventlog(daemon, job)]


def test_keep_alives_stalled_readers_the_cap_deleted_history_and_a_stop(serve):
    changes = override(limits, KEEP_ALIVE_SECONDS=0.05, USERS_EVENT_STREAMS=4)
    sweep = override(retention, _SWEEP_SECONDS=0.05)
    options = "--exec", "none", "--topology", GPU_NODE, "--keep-jobs", 1
    daemon = serve(*options, command=skerry_with(changes, sweep))
    client, before = Client(daemon.url, daemon.token), now(daemon)

    # A filtered stream's cursor moves on, although it is sent no event.
    with daemon.http.stream("GET", "/v1/events", params={"tag": "none"}) as stream:
        held = client.submit_copies({**NOTHING, "name": "n" * 255}, 5000, urgency=0)
        assert any(each.get("id", before) != before for each in messages(stream.iter_lines()))

    with ExitStack() as stack:

        def stall():
            peer = stack.enter_context(connect(daemon, head(daemon, "GET /v1/events?since=start")))
            return peer.recv(12) == b"HTTP/1.1 200" and peer

        stalled = [eventually(stall) for _ in range(4)]
        assert daemon.http.get("/v1/events?follow=false").status_code == 429
        for peer in stalled[1:]:
            peer.close()
        for peer in [eventually(stall) for _ in range(3)]:  # Their places have come free.
            peer.close()
        eventually(lambda: daemon.http.get("/v1/events?follow=false").is_success)

        middle = now(daemon)
        deleted, kept = (daemon.cancel(job)["id"] for job in held[:2])
        eventually(lambda: daemon.http.get(f"/v1/jobs/{deleted}").status_code == 404)
        assert names(read(daemon, since=middle)) == ["gap", "exception", "clean"]
        assert names(read(daemon, since=middle, job=deleted)) == ["gap"]
        assert names(read(daemon, since=middle, job=kept)) == ["exception", "clean"]
        assert read(daemon, since=now(daemon)) == []

        assert daemon.stop() == 0
        assert "timeout graceful shutdown exceeded" not in daemon.log
        assert not until_closed(stalled[0]).endswith(b"0\r\n\r\n"), "it must be seen to break off"
        daemon.http = None  # so that it is not started again to end its jobs
