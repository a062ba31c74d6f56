"""Output is whole, or the job says that it is not."""

import errno
import json
import subprocess

import pytest

from skerry.api import Client, Executor
from skerry.jobspec import build
from tests.callers import ADA, bearer
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.disks import small_disk
from tests.file_server import file_server
from tests.scheduler.fleet.rig import waiting_for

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
    assert waited.stderr.endswith(f"skerry: {job} failed: {FULL}\n")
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


CUT = "stdout was truncated at the limit of {} bytes"


def test_run_wait_and_logs_show_a_completed_jobs_warnings_once(daemon):
    ran = daemon.cli("run", "-o", "output.limit=2", "-o", "verbose", "seq", 9)
    job = daemon.jobs(limit=1)[0]
    vain, cut = job["warnings"]
    assert (ran.returncode, cut) == (0, CUT.format(2))
    assert ran.stderr == f"skerry: warning: {vain}\nskerry: warning: {job['id']}: {cut}\n"
    for command in "wait", "logs":
        done = daemon.cli(command, job["id"])
        assert done.stderr == "".join(f"skerry: warning: {job['id']}: {w}\n" for w in (vain, cut))
    asked = {"json": {"ids": [job["id"]]}, "headers": bearer(daemon, ADA)}
    assert "warnings" not in daemon.http.post("/v1/jobs/status", **asked).json()["jobs"][0]


def test_run_shows_a_warning_while_the_job_runs(daemon, tmp_path):
    line = f"seq 9; {waiting_for('go')}"
    command = [*daemon.command, "run", "-o", "output.limit=2", "sh", "-c", line]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=daemon.env, cwd=tmp_path, text=True, **streams) as run:
        warning = run.stderr.readline()
        (tmp_path / "go").touch()
        assert (CUT.format(2) in warning, run.stderr.read(), run.wait()) == (True, "", 0)


def test_one_warning_of_a_whole_sweep_does_not_flood_the_terminal(daemon):
    submit(daemon, "seq 9", "--cc", "1-20", "--tag", "noisy", "-o", "output.limit=2")
    *named, last = daemon.cli("wait", "--tag", "noisy").stderr.splitlines()
    assert len(named) == 3 and "no more jobs are named" in last


def test_the_python_client_logs_and_returns_the_warnings_of_what_it_waits_for(daemon, caplog):
    def cut_at(limit):
        return {"shell_options": {"output": {"limit": limit}}}

    client = Client(daemon.url, daemon.token)
    one, many = (client.submit(build(["seq", "9"], **cut_at(limit))) for limit in (3, 4))
    ended = [client.wait(one), client.wait_all([many])[many.id]]
    with Executor(client) as executor:
        ended.append(executor.submit(["seq", "9"], **cut_at(5)).result())
    assert [each.warnings for each in ended] == [(CUT.format(limit),) for limit in (3, 4, 5)]
    told = [each.getMessage() for each in caplog.records if each.name == "skerry"]
    assert told == [f"{each.id}: {each.warnings[0]}" for each in ended]


@pytest.mark.parametrize("text", ["", "\n", "a", "a\n\nb\n", "a\nb\nc", "\n\n\n"])
def test_the_last_lines_are_those_of_tail(daemon, text):
    job = daemon.wait(daemon.submit({"command": ["printf", "%s", text]}))

    for lines in range(5):
        reply = daemon.get(f"/v1/jobs/{job['id']}/stdout", tail=lines)
        last = "".join(text.splitlines(keepends=True)[-lines:]) if lines else ""
        assert (reply.text, int(reply.headers["X-Offset"])) == (last, len(text) - len(last))


def test_a_tail_reads_back_in_pieces_but_not_through_an_endless_line(serve):
    client = Client((daemon := serve()).url, daemon.token)
    counting = client.wait(client.submit(build(["seq", "300000"])))
    endless = client.wait(client.submit(build(["head", "-c", "20M", "/dev/zero"])))

    assert list(map(int, client.logs(counting, tail=99999).split())) == list(range(200002, 300001))
    assert len(client.logs(endless, tail=1)) == (16 << 20) + 1024


def test_a_tail_is_followed_across_a_restart(daemon, tmp_path):
    job = submit(daemon, f"seq 5; {waiting_for('go')}; seq 6 9", cwd=tmp_path)
    eventually(lambda: daemon.stdout(job).endswith("5\n"))
    command = [*daemon.command, "logs", "-f", "--tail", "2", job]

    with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE, text=True) as logs:
        assert [logs.stdout.readline() for _ in range(2)] == ["4\n", "5\n"]
        daemon.stop(kill=True)
        (tmp_path / "go").touch()
        daemon.start()
        assert logs.stdout.read() == "6\n7\n8\n9\n"
