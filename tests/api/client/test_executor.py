"""The executor, used as any of concurrent.futures' would be."""

import asyncio
import queue
import threading
from concurrent.futures import FIRST_COMPLETED, CancelledError, as_completed, wait

import pytest

from skerry.api import Client, Executor, JobFailedError, SkerryError, UnreachableError
from skerry.scheduler.daemon import retention
from tests.daemon import eventually
from tests.overrides import override, skerry_with
from tests.shapes import SLEEP


def test_commands_run_like_subprocesses_and_failures_are_exceptions(client, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GREETING", "hello")

    with Executor(client, gpus=1) as executor:
        good = executor.submit(["sh", "-c", 'echo $GREETING $CUDA_VISIBLE_DEVICES > "$0"'], "out")
        bad = executor.submit(["sh", "-c", "exit 3"], gpus=0)
        assert set(as_completed([good, bad])) == {good, bad}

    assert (good.result().id, good.result().exit_code) == (good.job, 0)
    assert (tmp_path / "out").read_text() == f"hello {client.job(good.job).placement[0].gpus[0]}\n"
    with pytest.raises(JobFailedError, match="FAILED: a task exited with code 3") as failure:
        bad.result()
    assert failure.value.status.exit_code == 3
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(["true"])


def test_a_future_outlasts_a_failed_attempt(client, tmp_path):
    with Executor(client, retries=1, cwd=tmp_path) as executor:
        future = executor.submit(["sh", "-c", "test -e tried || ! touch tried"])

    assert client.job(future.result().id).raw["attempt"] == 2


def test_map_gives_results_in_order(client, tmp_path):
    with Executor(client) as executor:
        results = list(executor.map(["echo"], range(30), [tmp_path] * 30))

    assert [client.logs(each.id).decode() for each in results] == [
        f"{number} {tmp_path}\n" for number in range(30)
    ]


def test_a_long_map_replaces_a_shared_file_and_keeps_every_line(client, tmp_path):
    (out := tmp_path / "out").write_text("-1\n")
    to_file = {"output": {"stdout": {"path": str(out)}}}
    with Executor(client, shell_options=to_file) as executor:
        list(executor.map(["echo"], range(250)))

    assert sorted(map(int, out.read_text().split())) == list(range(250))
    assert "mode" not in to_file["output"]


def test_a_map_that_times_out_cancels_the_jobs_that_wait(client, tag):
    with Executor(client, urgency=0, tags=[tag]) as executor, pytest.raises(TimeoutError):
        next(executor.map(["echo"], range(250), timeout=0))

    assert [each.result for each in client.status(tag=tag).values()] == ["CANCELED"] * 250


def test_cancel_works_until_a_job_runs(client):
    executor = Executor(client, gpus=4)
    running, mine, anothers, last = (executor.submit(SLEEP) for _ in range(4))
    eventually(running.running)

    assert not running.cancel() and mine.cancel() and mine.cancel()
    assert wait([running, mine], return_when=FIRST_COMPLETED).done == {mine}
    assert client.job(mine.job).result == "CANCELED"
    client.cancel(anothers.job)
    with pytest.raises(CancelledError):
        anothers.result()
    executor.shutdown(wait=False, cancel_futures=True)
    assert last.cancelled() and running.running()
    client.cancel(running.job)
    executor.shutdown()
    assert running.exception().status.result == "CANCELED"


def test_a_callback_can_submit_and_asyncio_can_await(client):
    followers = queue.SimpleQueue()

    async def run(executor):
        return await asyncio.get_running_loop().run_in_executor(executor, ["echo"], "awaited")

    with Executor(client) as executor:
        first = executor.submit(["sleep", "0.02"])
        first.add_done_callback(lambda _: followers.put(executor.submit(["true"])))
        assert followers.get().result().result == "COMPLETED"
        assert client.logs(asyncio.run(run(executor)).id) == b"awaited\n"


def test_mistakes_fail_at_once(client):
    with pytest.raises(TypeError, match="gpu"):
        Executor(client, gpu=1)
    with Executor(client) as executor:
        for command in "echo hello", print:
            with pytest.raises(TypeError, match="a list of a program"):
                executor.submit(command)


def test_futures_outlast_a_restart_unless_patience_runs_out(client, daemon, tmp_path):
    until_told = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.02; done', tmp_path / "go"]
    impatient = Executor(Client(daemon.url, daemon.token, patience=0.05))

    with Executor(client) as patient, impatient:
        kept, lost = patient.submit(until_told), impatient.submit(until_told)
        daemon.stop(kill=True)
        try:
            (tmp_path / "go").touch()
            assert isinstance(lost.exception(), UnreachableError)
            with pytest.raises(UnreachableError):
                impatient.submit(["true"])
        finally:
            daemon.start()

    assert kept.result().result == "COMPLETED"


def test_a_job_that_is_deleted_before_its_end_is_read_does_not_hang_its_future(serve):
    sweep = override(retention, _SWEEP_SECONDS=0.05)
    daemon = serve("--exec", "none", "--keep-for", "0.1s", command=skerry_with(sweep))
    client = Client(daemon.url, daemon.token)
    is_held_up, may_go_on = threading.Event(), threading.Event()

    with Executor(client, urgency=0) as executor:
        first, missed = executor.submit(["true"]), executor.submit(["true"])
        first.add_done_callback(lambda _: is_held_up.set() or may_go_on.wait(60))
        client.cancel(first.job)
        is_held_up.wait()
        daemon.restart(kill=True)  # The executor's thread is busy, so it does not reconnect.
        client.cancel(missed.job)
        eventually(lambda: client.status(missed.job)[missed.job].state == "UNKNOWN")
        may_go_on.set()

    with pytest.raises(SkerryError, match="deleted before its end was seen"):
        missed.result()


def test_a_variable_that_is_not_text_arrives_byte_for_byte(client, monkeypatch):
    monkeypatch.setenv("LATIN", "caf\udce9 100%+é=\n")

    with Executor(client) as executor:
        job = executor.submit(["printenv", "LATIN"]).result()

    assert client.logs(job) == b"caf\xe9 100%+\xc3\xa9=\n\n"
