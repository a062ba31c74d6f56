"""Output is whole, or the job says that it is not."""

import errno
import json

import pytest

from tests.daemon import GPU_NODE, Daemon, eventually
from tests.disks import small_disk
from tests.file_server import file_server
from tests.fleet.rig import waiting_for

FULL = "some stdout could not be written: No space left on device"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    options = "--topology", GPU_NODE, "--max-output", "10KB"
    with Daemon(tmp_path_factory.mktemp("daemon"), options) as daemon:
        yield daemon


def submit(daemon, line, *options, cwd=None):
    done = daemon.cli("submit", *options, "sh", "-c", line, cwd=cwd or daemon.directory)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def ending(job):
    return job["result"], job["exit_code"], job["reason"] and job["reason"]["code"]


def test_a_job_whose_disk_fills_is_warned_runs_on_and_fails_after_a_restart(daemon, tmp_path):
    with small_disk(tmp_path / "disk", "size=1m") as disk:
        line = f"head -c 9000000 /dev/zero; {waiting_for('go')}; touch done"
        job = submit(daemon, line, "--output", disk / "out", cwd=tmp_path)
        eventually(lambda: daemon.job(job)["warnings"] == [FULL])
        assert daemon.job(job)["reason"] is None
        daemon.restart(kill=True)
        (tmp_path / "go").touch()
        waited = daemon.cli("wait", job)
    assert waited.returncode == 1
    assert waited.stderr == f"skerry: {job} failed: {FULL}\n"
    assert ending(daemon.job(job)) == ("FAILED", 0, "output_lost")
    assert (tmp_path / "done").exists()
    log = map(json.loads, daemon.get(f"/v1/jobs/{job}/eventlog").text.splitlines())
    assert [e["context"]["type"] for e in log if e["name"] == "exception"] == ["output-lost"]


@pytest.mark.parametrize(
    ("then", "options", "expected"),
    [
        ("true", [], ("FAILED", 0, "output_lost")),
        ("exit 3", [], ("FAILED", 3, "exit")),
        ("true", ["-o", "output.limit=1M"], ("FAILED", 0, "output_lost")),
        ("true", ["-o", "output.limit=100"], ("COMPLETED", 0, None)),
    ],
)
def test_only_a_job_that_asked_for_a_limit_completes_beyond_it(daemon, then, options, expected):
    job = daemon.wait(submit(daemon, f"seq 10000; {then}", *options))
    assert ending(job) == expected
    assert "stdout was truncated" in job["warnings"][0]


def test_a_retry_starts_afresh_after_lost_output(daemon, tmp_path):
    with small_disk(tmp_path / "disk", "size=64k") as disk:
        line = "if [ $SKERRY_JOB_ATTEMPT -lt 3 ]; then head -c 99999 /dev/zero; fi"
        options = "--output", disk / "out", "--retries", 5, "--retry-delay", 0
        job = daemon.wait(submit(daemon, line, *options))
    assert (job["result"], job["attempt"], job["warnings"]) == ("COMPLETED", 3, [FULL])


def test_an_error_that_shows_only_at_close_fails_the_job(daemon, tmp_path):
    with file_server(tmp_path / "far") as server:
        server.error_at_close = errno.EDQUOT
        job = daemon.wait(submit(daemon, "echo hi", "--output", tmp_path / "far/out"))
    assert job["reason"]["message"] == "some stdout could not be written: Disk quota exceeded"
