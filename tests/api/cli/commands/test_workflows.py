"""Dependencies, groups, retries and many jobs at once, as they are typed."""

import json
import os
import pty
import subprocess

import pytest

from tests.callers import BOB
from tests.daemon import GPU_NODE, SKERRY, Daemon, eventually

CONFIG = """
[queues.normal]
default = true

[queues.debug]
limits = { duration = "30m" }
defaults = { duration = "5m" }
"""
SLEEP = ("sleep", "600")
# Fails until its third attempt.
FLAKY = ("sh", "-c", "echo >> tries; n=$(wc -l < tries); echo try $n; [ $n = 3 ]")


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("daemon")
    (directory / "skerry.toml").write_text(CONFIG)
    with Daemon(
        directory, ["--topology", GPU_NODE, "--nodes", 2, "--config", "skerry.toml"]
    ) as daemon:
        yield daemon


@pytest.fixture
def submit(daemon, skerry):
    def ids(*args):
        outcome = skerry("submit", *args)
        assert outcome.returncode == 0, outcome.stderr
        return outcome.stdout.split()

    return ids


@pytest.fixture
def on_terminal(daemon):
    """Starts a command on a terminal. Its `until(text)` reads what it shows up to that text."""
    ours, theirs = pty.openpty()
    started = []

    def until(text):
        shown = b""
        while text.encode() not in shown:
            shown += os.read(ours, 65536)
        return shown.decode()

    def start(*args):
        started.append(
            subprocess.Popen([*SKERRY, *args], env=daemon.env, stdout=theirs, stderr=theirs)
        )
        started[-1].until = until
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
    os.close(ours)
    os.close(theirs)


def states(daemon, ids):
    return [daemon.job(job)["state"] for job in ids]


def test_a_failure_cascades_and_the_listings_say_so(daemon, skerry, submit):
    (first,) = submit("--urgency=hold", "false")
    (second,) = submit(f"--dependency=afterok:{first}", "true")
    (rescue,) = submit(f"--dependency=afternotok:{first}", "true")
    assert first in skerry("jobs", second).stdout
    assert f"dependencies  afterok {first}\n" in skerry("show", second).stdout

    assert skerry("release", first) == (0, "", "")

    outcome = skerry("wait", second, rescue)
    assert (outcome.returncode, outcome.stderr.count("\n")) == (1, 1)
    assert outcome.stderr.startswith(f"skerry: {second} failed") and first in outcome.stderr


def test_files_make_one_graph_or_nothing(daemon, skerry, submit, tmp_path):
    (tmp_path / "a.yaml").write_text("{command: [echo, a], name: setup}")
    (tmp_path / "b.yaml").write_text(
        "- {command: [echo, b], dependencies: ['afterok:#setup']}\n"
        "- {command: [echo, c], dependencies: ['afterok:#1']}\n"
    )
    (tmp_path / "never.yaml").write_text("{command: [a], gpus: 5}")

    refused = skerry("submit", "--tag=graph", "-f", "a.yaml", "-f", "b.yaml", "-f", "never.yaml")
    assert (refused.returncode, daemon.jobs(tag="graph")) == (1, [])
    a, b, c = map(daemon.wait, submit("-f", "a.yaml", "-f", "b.yaml"))
    assert a["t_inactive"] <= b["t_run"] <= b["t_inactive"] <= c["t_run"]


def test_a_group_waits_until_all_of_it_fits_on_one_node(daemon, skerry, submit, tmp_path):
    holders = submit("--cc=1-2", "-c30", *SLEEP)
    (tmp_path / "pair.yaml").write_text(
        "[{command: [sleep, '600'], cores: 8}, {command: [sleep, '600'], cores: 8, gpus: 4}]"
    )
    pair = submit("--same-node", "-f", "pair.yaml")
    assert states(daemon, pair) == ["SCHED", "SCHED"]
    assert f"group {pair[0]}" in skerry("jobs", pair[1]).stdout

    skerry("cancel", holders[1])

    eventually(lambda: states(daemon, pair) == ["RUN", "RUN"])
    assert len({daemon.job(job)["placement"][0]["node"] for job in pair}) == 1
    assert states(daemon, submit("--together", "--cc=1-2", "-c8", *SLEEP)) == ["RUN", "RUN"]


def test_a_tag_selects_capped_copies_to_hold_change_and_cancel(daemon, skerry, submit):
    (other,) = submit(*SLEEP)
    jobs = submit("--cc=1-5", "--max-running=2", "--tag=capped", *SLEEP)
    assert states(daemon, jobs).count("RUN") == 2

    assert skerry("hold", "--tag=capped").stderr == "skerry: held 3 jobs\n"
    assert skerry("update", "-t", "10", "--urgency=5", jobs[4]) == (0, "", "")
    refused = skerry("hold", jobs[0], "f2")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 2)
    skerry("cancel", *jobs[:2])

    eventually(lambda: states(daemon, jobs) == ["INACTIVE"] * 2 + ["SCHED"] * 2 + ["RUN"])
    assert (daemon.job(jobs[4])["duration"], daemon.job(jobs[4])["urgency"]) == (600, 5)
    assert skerry("cancel", "--tag=capped").stderr == "skerry: canceled 3 jobs\n"
    assert skerry("wait", "--tag=capped").stderr.count("was canceled") == 5
    assert states(daemon, [other]) == ["RUN"]


def test_thousands_of_ids_are_listed_canceled_and_waited_for(daemon, skerry, submit):
    jobs = submit("--cc=1-1200", "--urgency=hold", "true")

    assert [
        job["id"] for job in json.loads(skerry("jobs", "--json", *jobs).stdout)["jobs"]
    ] == jobs[::-1]
    assert skerry("cancel", *jobs) == (0, "", "")
    assert skerry("wait", *jobs).stderr.count("was canceled") == 1200


def test_run_and_logs_go_on_across_retries(daemon, skerry, start, tmp_path):
    (job,) = skerry("submit", "--retries=5", "--urgency=hold", *FLAKY).stdout.split()
    logs = start(daemon, "logs", "-f", job)
    run = daemon.cli("run", "--retries=1", *FLAKY)
    skerry("release", job)

    assert (run.returncode, run.stdout) == (1, "try 1\ntry 2\n")
    assert run.stderr.count("was queued again after attempt 1") == 1
    assert (logs.stdout.read(), logs.wait()) == (b"try 1\ntry 2\ntry 3\n", 0)
    assert skerry("jobs", job).stdout.splitlines()[1].endswith("attempt 3")
    shown = skerry("show", job).stdout
    assert all(f" {number}. " in shown for number in (1, 2, 3)), shown


def test_another_user_sees_a_job_but_cannot_enter_or_cancel_it(daemon, skerry, submit, monkeypatch):
    owner = skerry("batch", "--wrap", *SLEEP).stdout.strip()
    (retried,) = submit("--retries=1", "false")
    daemon.wait(retried)
    monkeypatch.setenv("SKERRY_TOKEN", skerry("token", "create", BOB).stdout.strip())
    (own,) = submit("--urgency=hold", "true")

    assert skerry("submit", "--instance", owner, "true").returncode == 1
    assert skerry("show", owner).returncode == 0
    assert ["attempts", "2"] in map(str.split, skerry("show", retried).stdout.splitlines())
    outcome = skerry("cancel", owner, own)
    assert (outcome.returncode, owner in outcome.stderr) == (1, True)
    assert states(daemon, [owner, own]) == ["RUN", "INACTIVE"]


def test_queues_and_usage_are_tables(daemon, skerry, submit):
    (job,) = submit("-q", "debug", "-c2", "-g1", *SLEEP)

    assert "30m" in skerry("submit", "-q", "debug", "-t1h", "true").stderr
    assert skerry("jobs", "-q", "debug").stdout.splitlines()[1].split()[:2] == [job, "debug"]
    rows = {row.split()[0]: row for row in skerry("queues").stdout.splitlines()}
    assert rows["debug"].split()[1:3] == ["0", "1"] and "30m" in rows["debug"]
    assert "(default)" in rows["normal"]
    skerry("cancel", job)
    daemon.wait(job)
    assert "\ndebug " in skerry("usage", "--by=queue", "--since=1h").stdout
    used = json.loads(skerry("usage", "--json", "--by=queue").stdout)["usage"]
    (debug,) = (row for row in used if row["name"] == "debug")
    assert debug["core_hours"] == pytest.approx(2 * debug["gpu_hours"], abs=1e-3)


def test_events_tell_a_jobs_story_and_resume_at_a_cursor(daemon, skerry, submit, start):
    (job,) = submit("--urgency=hold", "--tag=told", "--job-name=a\x1bb", "false")
    following = start(daemon, "events", job)
    assert following.stdout.readline().split()[2:5] == [job.encode(), rb"a\x1bb", b"submit"]

    skerry("release", job)

    assert b"clean  FAILED" in following.stdout.read().splitlines()[-1]
    assert following.wait() == 0
    lines = skerry("events", "--json", "--no-follow", "--tag=told").stdout.splitlines()
    cursor = json.loads(lines[2])["cursor"]
    assert skerry("events", "--json", f"--since={cursor}", job).stdout.splitlines() == lines[3:]
    assert skerry("events", "--event=start", job).stdout.split()[4:] == ["start"]


def test_on_a_terminal_wait_shows_progress_and_watch_redraws(daemon, skerry, submit, on_terminal):
    jobs = submit("--cc=1-3", "--urgency=hold", "--tag=shown", "true")
    wait = on_terminal("wait", *jobs)
    wait.until("0 of 3 ended, 0 running, 3 waiting")
    skerry("cancel", jobs[0])
    assert "was canceled" in wait.until("1 of 3 ended (1 badly), 0 running, 2 waiting")
    wait.kill()

    watch = on_terminal("jobs", "--watch", jobs[2])
    watch.until("SCHED")
    skerry("release", jobs[2])
    assert "\x1b[H" in watch.until("COMPLETED")
