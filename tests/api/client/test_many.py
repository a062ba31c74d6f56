"""Status, wait, cancel and changes for many jobs in one call."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from skerry.jobspec import jobid
from tests.callers import ADA, BOB, bearer
from tests.shapes import SLEEP, shell

WHOLE_NODE = {"command": SLEEP, "nodes": 1}


def ask(daemon, route, headers=None, **body):
    reply = daemon.http.post(f"/v1/jobs/{route}", json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


def copies(daemon, jobspec, count, headers=None, **query):
    bulk = {"jobspec": jobspec, "copies": count}
    return daemon.http.post("/v1/jobs/bulk", json=bulk, params=query, headers=headers).json()["ids"]


def states(reply):
    return [job["state"] for job in reply["jobs"]]


def test_status_keeps_the_order_asked_for_and_names_what_it_does_not_know(daemon):
    failed = daemon.wait(daemon.submit(shell("exit 3")))["id"]
    held = daemon.submit(shell("true"), urgency=0)["id"]
    unknown = ["f111", "no id", str(2**64 - 1)]

    reply = ask(daemon, "status", ids=[held, *unknown, jobid.decode(failed), held])

    assert reply == {
        "jobs": [
            {"id": held, "state": "SCHED", "result": None, "exit_code": None},
            {"id": failed, "state": "INACTIVE", "result": "FAILED", "exit_code": 3},
        ],
        "unknown": unknown,
    }


def test_wait_returns_for_any_then_for_all_and_says_when_time_ran_out(daemon):
    ids = copies(daemon, shell("true"), 2, urgency=0)

    assert not ask(daemon, "wait", ids=ids, until="any", timeout=0.01)["done"]
    with ThreadPoolExecutor() as pool:
        for_any, for_all = (
            pool.submit(ask, daemon, "wait", ids=ids, until=u) for u in ("any", "all")
        )
        daemon.cancel(ids[1])
        assert for_any.result()["done"] and states(for_any.result()) == ["SCHED", "INACTIVE"]
        assert not for_all.done()
        daemon.cancel(ids[0])
        assert for_all.result()["done"] and states(for_all.result()) == ["INACTIVE"] * 2


def test_waiting_for_a_tag_takes_in_jobs_that_get_it_meanwhile(daemon, tag):
    first = daemon.submit(shell("true"), urgency=0, tag=tag)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, daemon, "wait", tag=tag)
        ask(daemon, "wait", tag=tag, timeout=0.05)  # by when the other is most likely waiting too
        daemon.submit(shell("sleep 0.1"), tag=tag)
        daemon.cancel(first)

    assert [job["result"] for job in waiting.result()["jobs"]] == ["CANCELED", "COMPLETED"]


def test_nothing_to_wait_for_is_done_at_once(daemon):
    for body in {"ids": []}, {"ids": ["f111"]}, {"ids": [], "until": "any"}:
        assert ask(daemon, "wait", **body)["done"]


def test_no_waiting_job_starts_on_what_a_canceled_one_gives_up(daemon, tag):
    ids = copies(daemon, WHOLE_NODE, 2500, tag=tag)  # more than one slice, and than one commit
    bystander = daemon.submit(shell("true"), urgency=0)

    canceled = ask(daemon, "cancel", tag=tag)

    assert canceled["canceled"] == 2500
    ended = ask(daemon, "wait", ids=ids)["jobs"]
    assert [(job["id"], job["result"]) for job in ended] == [(id, "CANCELED") for id in ids]
    assert all(job["exit_code"] is None for job in ended[1:])
    assert daemon.job(ids[1])["t_run"] is None
    assert daemon.job(bystander)["state"] == "SCHED"
    assert ask(daemon, "cancel", ids=ids)["canceled"] == 0


def test_a_tag_means_ones_own_jobs_and_only_an_admin_cancels_anothers(daemon, tag):
    ada, bob = bearer(daemon, ADA), bearer(daemon, BOB)
    adas, bobs = (copies(daemon, shell("true"), 1, who, urgency=0, tag=tag) for who in (ada, bob))

    by_ids = daemon.http.post("/v1/jobs/cancel", json={"ids": adas + bobs}, headers=ada)
    by_user = daemon.http.post("/v1/jobs/cancel", json={"tag": tag, "user": "*"}, headers=ada)

    assert (by_ids.status_code, by_ids.json()["forbidden"]) == (403, bobs)
    assert by_user.status_code == 403
    for route in "status", "wait", "cancel":
        of_none = daemon.http.post(f"/v1/jobs/{route}", json={"tag": tag})
        assert (of_none.status_code, "has the tag" in of_none.json()["detail"]) == (404, True)
    assert states(ask(daemon, "status", ada, tag=tag, user="*")) == ["SCHED", "SCHED"]
    assert [job["id"] for job in ask(daemon, "cancel", ada, tag=tag)["jobs"]] == adas
    assert ask(daemon, "cancel", tag=tag, user=BOB)["canceled"] == 1


def test_a_read_only_token_may_look_and_wait_but_not_cancel(daemon):
    reader = bearer(daemon, ADA, "read-only")

    codes = [
        daemon.http.post(f"/v1/jobs/{route}", json={"ids": []}, headers=reader).status_code
        for route in ("status", "wait", "cancel")
    ]

    assert codes == [200, 200, 403]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({}, 'either "ids" or "tag"'),
        ({"ids": [], "tag": "a"}, 'either "ids" or "tag"'),
        ({"ids": "f111"}, "/ids: expected a list"),
        ({"ids": [1] * 100_001}, "at most 100,000"),
        ({"ids": [None]}, "/ids/0: expected text"),
        ({"tag": ""}, "/tag: expected text"),
        ({"ids": [], "user": "ada"}, 'goes with "tag"'),
        ({"tags": "a"}, "unknown key"),
        ({"tag": "a", "until": "first"}, '"all" or "any"'),
        ({"tag": "a", "timeout": "1m"}, "/timeout: expected a number"),
    ],
)
def test_a_bad_body_is_explained(daemon, body, complaint):
    reply = daemon.http.post("/v1/jobs/wait", json=body)

    assert reply.status_code == 422 and complaint in reply.json()["detail"]


def test_the_client_holds_updates_and_releases_many_jobs_in_one_call_each(daemon, client, tag):
    running, *waiting = copies(daemon, WHOLE_NODE, 3, tag=tag)

    held = client.hold([running, *waiting, "none"])
    client.update(tag=tag, duration=60)

    assert [bool(each.refusal) for each in held.values()] == [True, False, False, False]
    assert held["none"].state == "UNKNOWN"
    assert [(job.raw["urgency"], job.raw["duration"]) for job in map(client.job, waiting)] == [
        (0, 60)
    ] * 2
    assert not any(each.refusal for each in client.release(tag=tag).values())
    assert client.hold(waiting[0]).reason.code == "held"
