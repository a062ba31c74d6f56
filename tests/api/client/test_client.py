"""The public client, against a real daemon."""

import inspect
import pickle
import socket
import subprocess
import sys
import threading
import typing
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import skerry.api
from skerry.api import Amount, Client, RefusedError, SkerryError, Status, UnreachableError, build
from tests.shapes import SLEEP, shell


def modules_loaded_by(code):
    listing = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", listing], text=True).split())


def test_the_public_names_load_nothing_but_the_standard_library_and_only_when_used():
    at_start = modules_loaded_by("pass") | {"_missing_stdlib_info"}  # Python 3.15 lists it nowhere

    assert modules_loaded_by("import skerry.api") - at_start <= {"skerry", "skerry.api"}
    for module in modules_loaded_by("from skerry.api import *") - at_start:
        is_ours = module == "skerry" or module.startswith(("skerry.api", "skerry.jobspec"))
        assert is_ours or module.partition(".")[0] in sys.stdlib_module_names
        assert not module.startswith(("skerry.api.server", "skerry.api.cli."))
    assert [getattr(skerry.api, name).__name__ for name in skerry.api.__all__] == skerry.api.__all__


@pytest.mark.parametrize("name", skerry.api.__all__)
def test_the_type_hints_of_a_public_name_resolve(name):
    public = getattr(skerry.api, name)
    for each in public, *filter(inspect.isfunction, vars(public).values()):
        typing.get_type_hints(each)


def test_a_job_from_submission_to_its_output(client, tag):
    script = "echo $CUDA_VISIBLE_DEVICES; echo oops >&2; exit 3"

    submitted = client.submit(build(["sh", "-c", script], gpus=2, name="pair"), tags=[tag])
    followed = b"".join(client.follow_logs(submitted))
    job = client.wait(submitted)

    assert (job.name, job.tags, job.result, job.exit_code) == ("pair", (tag,), "FAILED", 3)
    assert job.reason.code == "exit" and "code 3" in str(job.reason)
    (placement,) = job.placement
    assert followed == client.logs(job) == b"%d,%d\n" % placement.gpus
    assert client.logs(job.id, "stderr") == b"oops\n"
    assert client.jobs(tag=tag) == [job] == [client.job(job.id)]


def test_many_jobs_and_the_resources_that_they_hold(client, tag):
    with client.events(tag=tag, names=["start"]) as starts:
        ids = client.submit_copies({"command": SLEEP, "gpus": 3}, 2, tags=[tag])
        assert next(starts).job == ids[0]

    resources = client.resources()
    assert resources.gpus == resources.nodes[0].gpus == Amount(total=4, free=1)
    assert [status.state for status in client.status(tag=tag).values()] == ["RUN", "SCHED"]
    with pytest.raises(TimeoutError, match=r"still in SCHED.*GPU"):
        client.wait(ids[1], timeout=0)
    with pytest.raises(TimeoutError, match="2 of the jobs"):
        client.wait_any(ids, timeout=0)
    client.cancel(ids[1])
    assert client.wait_any(ids)[ids[1]] == Status(id=ids[1], state="INACTIVE", result="CANCELED")
    client.cancel(tag=tag)
    ended = client.wait_all([*ids, "f111"])
    assert [each.state for each in ended.values()] == ["INACTIVE", "INACTIVE", "UNKNOWN"]


def test_a_graph_runs_in_order_and_is_canceled_as_a_whole(client, tag):
    def graph(first):
        return [
            build(first, name="prepare"),
            build(["true"], name="run", dependencies=["afterok:#prepare"]),
            build(["true"], name="report", dependencies=["afterany:#1"]),
        ]

    prepare, run, report = map(client.wait, client.submit_many(graph(["true"])))
    client.submit_many(graph(SLEEP), tags=[tag])
    client.cancel(tag=tag)

    assert prepare.t_inactive <= run.t_run and run.t_inactive <= report.t_run
    assert [each.result for each in client.wait_all(tag=tag).values()] == ["CANCELED"] * 3


def test_groups_caps_and_changes_reach_the_daemon(client):
    pair = client.submit_many([build(["true"]), build(["true"], gpus=1)], together="same-node")
    first, capped = client.submit_copies({"command": SLEEP}, 2, max_running=1)

    assert {client.wait(job).raw["group"] for job in pair} == {pair[0]}
    assert (client.job(first).state, client.job(capped).t_run) == ("RUN", None)
    assert client.hold(capped).raw["urgency"] == 0
    assert client.update(capped, duration=90).raw["duration"] == 90
    assert client.release(capped).raw["urgency"] == 16


def test_where_several_are_taken_text_is_one_and_any_iterable_will_do(client, tag):
    first = client.submit(shell("echo one"), tags=(each for each in (tag, "other")))
    jobspec = build(["true"], dependencies=f"afterok:{first.id}", retries=1, retry_on="failure")
    second = client.submit(jobspec, tags=tag)

    statuses = client.wait_all(tag=tag)

    assert (set(first.tags), second.tags) == ({tag, "other"}, (tag,))
    assert client.status(statuses.values()) == statuses
    assert client.logs(statuses[first.id]) == b"one\n"
    assert jobspec["attributes"]["system"]["retry-on"] == ["failure"]
    assert client.job(second).t_run >= client.job(first).t_inactive


def test_a_key_lets_a_program_that_starts_again_find_its_jobs(client, daemon):
    ids = client.submit_many([shell("true"), shell("false")], key="run ☃")

    again = Client(daemon.url, daemon.token).submit_many(
        [shell("true"), shell("false")], key="run ☃"
    )

    assert again == ids


def test_a_stream_goes_on_from_a_cursor_and_another_thread_can_close_it(client, tag):
    with client.events(tag=tag) as events:
        job = client.wait(client.submit(shell("true"), tags=[tag]))
        assert next(events).name == "submit"

    rest = list(client.events(since=events.cursor, jobs=job, follow=False))

    assert (rest[0].name, rest[-1].name, rest[-1].result) == ("validate", "clean", "COMPLETED")
    idle = client.events(tag=tag)
    threading.Timer(0.02, idle.close).start()
    assert list(idle) == []


def test_errors_say_what_is_wrong(client, tmp_path):
    with pytest.raises(UnreachableError, match="no daemon at"):
        Client(f"unix:{tmp_path}/none")
    with pytest.raises(TypeError, match="either jobs or a tag"):
        client.cancel()
    with pytest.raises(TypeError, match="such as `build` gives"):
        client.submit(["true"])
    with pytest.raises(TypeError, match="a job's id as text, found 7"):
        client.status(7)
    with pytest.raises(ValueError, match="found 'R'"):
        client.logs("f111", "R")
    with pytest.raises(TypeError, match=r"found datetime\.timedelta"):
        client.submit(build(["true"], duration=timedelta(hours=1)))
    with pytest.raises(SkerryError, match="afterok:JOBID"):
        build(["true"], dependencies=[Status(id="f111", state="RUN")])
    with pytest.raises(RefusedError, match="can never run") as refusal:
        client.submit(build(["true"], gpus=5))
    assert pickle.loads(pickle.dumps(refusal.value)).problem["reason"]["resource"] == "gpu"


def relay_but_kill_at_the_first_201(listener, daemon):
    """The job is then on disk, and its submitter has not been told."""
    has_killed = False
    while True:
        with listener.accept()[0] as peer, socket.socket() as upstream:
            request = peer.recv(1 << 16)
            if request.startswith(b"POST") and not request.endswith(b"}"):
                request += peer.recv(1 << 16)
            upstream.connect(("127.0.0.1", daemon.port))
            upstream.sendall(request.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
            reply = b"".join(iter(lambda: upstream.recv(1 << 16), b""))
            is_accepted = reply.startswith(b"HTTP/1.1 201")
            if is_accepted and not has_killed:
                has_killed = daemon.restart(kill=True)
                continue
            peer.sendall(reply)
            if is_accepted:
                return has_killed


def test_a_kill_between_the_commit_and_the_reply_makes_one_job(daemon, tag):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        relay = pool.submit(relay_but_kill_at_the_first_201, listener, daemon)
        client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", daemon.token)

        job = client.submit(shell("true"), tags=[tag])

    assert relay.result()
    assert [each["id"] for each in daemon.jobs(tag=tag)] == [job.id]


def test_calls_made_while_the_daemon_is_down_wait_for_it(client, daemon, tag):
    impatient = Client(daemon.url, daemon.token, patience=0.05)
    earlier = client.submit(shell("echo done"))
    daemon.stop(kill=True)

    with ThreadPoolExecutor() as pool:
        try:
            submitting = pool.submit(client.submit, shell("true"), tags=[tag])
            waiting, listing = pool.submit(client.wait_all, earlier), pool.submit(client.resources)
            with pytest.raises(UnreachableError, match="no daemon at"):
                impatient.submit(shell("true"), tags=[tag])
            with pytest.raises(UnreachableError):
                impatient.wait(earlier, timeout=60)
            for wait in client.wait, client.wait_all:
                with pytest.raises(TimeoutError, match="no daemon at"):
                    wait(earlier, timeout=0)
        finally:
            daemon.start()

    assert [job.id for job in client.jobs(tag=tag)] == [submitting.result().id]
    assert waiting.result()[earlier.id].result == "COMPLETED"
    assert listing.result().cores.total == 40


def test_what_a_job_asks_for_in_vain_is_logged_once(client, caplog):
    jobspec = build(["true"], shell_options={"site-plugin": 1})

    job = client.submit(jobspec)
    client.submit_copies(jobspec, 2)
    client.submit_many([build(["true"], shell_options={"another-plugin": 1})])

    first, second = (each.getMessage() for each in caplog.records if each.name == "skerry")
    assert job.warnings == (first,) and "site-plugin" in first and "another-plugin" in second
