"""`run`, `logs` and `wait`: the commands that stay with a job."""

import signal

import pytest

from tests.daemon import GPU_NODE

SERVE_OPTIONS = ["--topology", GPU_NODE]

# Prints a line, and a second one once the test has made the file "go".
GATED = ["sh", "-c", "echo before; until [ -e go ]; do sleep 0.02; done; echo after; exit 3"]


def test_run_passes_on_raw_output_and_the_exit_code(daemon):
    script = r"printf 'a\377\033[0m'; echo oops >&2; head -c 3000000 /dev/zero; exit 7"
    done = daemon.cli("run", "sh", "-c", script, text=False)

    assert (done.returncode, done.stdout) == (7, b"a\xff\x1b[0m" + bytes(3_000_000))
    assert done.stderr.startswith(b"oops\nskerry: f")


def test_run_adds_nothing_to_a_job_that_completes(daemon):
    done = daemon.cli(
        "run", "-g2", "sh", "-c", "echo $PWD $X $CUDA_VISIBLE_DEVICES", env={**daemon.env, "X": "x"}
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{daemon.directory} x 0,1\n", "")


def test_a_dry_run_refuses_what_a_submission_would(skerry):
    done = skerry("run", "--dry-run", "-o", "gpu-afinity=per-task", "true")
    assert done.returncode == 1 and "did you mean 'gpu-affinity'" in done.stderr


def test_run_labels_tasks_reads_input_and_runs_copies(daemon):
    (daemon.directory / "in").write_text("hello\n")
    labeled = daemon.cli("run", "-n2", "--label-io", "--input=in", "cat")
    copies = daemon.cli("run", "--cc=1-3", "sh", "-c", "echo {cc} $SKERRY_JOB_CC; exit $((3-{cc}))")

    assert sorted(labeled.stdout.splitlines()) == ["0: hello", "1: hello"]
    assert (copies.returncode, copies.stdout) == (2, "1 1\n2 2\n3 3\n")


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["-t", "0.1s", "sleep", "60"], "timed out"),
        (["no-such-program"], "no-such-program"),
        (["--cwd=/no/such/place", "true"], "/no/such/place"),
        (["-g5", "true"], "can never run here"),
    ],
)
def test_run_fails_with_the_reason(daemon, args, reason):
    done = daemon.cli("run", *args)
    assert done.returncode != 0
    assert reason in done.stderr


def test_run_says_why_it_waits(daemon, start):
    holder = daemon.submit({"command": ["sleep", "60"], "gpus": 4})
    run = start(daemon, "run", "-g1", "echo", "started")

    line = run.stderr.readline().decode()
    assert " waits: " in line
    assert holder["id"] in line
    daemon.cancel(holder)
    assert run.communicate()[0] == b"started\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_job_and_its_last_words_still_arrive(daemon, start, number):
    script = "trap 'echo bye; exit 0' TERM; echo ready; sleep 60 & wait"
    run = start(daemon, "run", "sh", "-c", script)
    assert run.stdout.readline() == b"ready\n"
    run.send_signal(number)
    stdout, stderr = run.communicate()

    assert (stdout, daemon.jobs()[0]["result"]) == (b"bye\n", "CANCELED")
    assert run.returncode != 0
    assert b"was canceled" in stderr


def test_a_second_interrupt_does_not_wait_for_a_stubborn_job(daemon, start):
    run = start(
        daemon,
        "run",
        "sh",
        "-c",
        "trap 'echo no' TERM; echo ready; until [ -e go ]; do sleep 0.02; done",
    )
    assert run.stdout.readline() == b"ready\n"
    run.send_signal(signal.SIGINT)
    assert run.stdout.readline() == b"no\n"
    run.send_signal(signal.SIGINT)

    assert run.wait() == 130
    (daemon.directory / "go").touch()
    assert daemon.wait(daemon.jobs()[0])["result"] == "CANCELED"


def test_run_cancels_a_job_whose_output_nobody_reads(daemon, start):
    run = start(daemon, "run", "sh", "-c", "while echo more; do sleep 0.02; done")
    run.stdout.readline()
    run.stdout.close()

    assert (run.wait(), run.stderr.read()) == (141, b"")
    assert daemon.wait(daemon.jobs()[0])["result"] == "CANCELED"


@pytest.mark.parametrize("kill", [False, True], ids=["stopped", "killed"])
def test_run_logs_and_wait_ride_out_a_restart(daemon, start, kill):
    run = start(daemon, "run", *GATED)
    assert run.stdout.readline() == b"before\n"
    job = daemon.jobs()[0]["id"]
    logs = start(daemon, "logs", "-f", job)
    assert logs.stdout.readline() == b"before\n"
    failed = daemon.wait(daemon.submit({"command": ["false"]}))["id"]
    wait = start(daemon, "wait", failed, job)
    assert failed in wait.stderr.readline().decode()

    daemon.stop(kill)
    for process in run, logs, wait:
        assert b"trying again" in process.stderr.readline()
    (daemon.directory / "go").touch()
    daemon.start()

    assert [run.communicate()[0], logs.communicate()[0]] == [b"after\n", b"after\n"]
    assert [run.returncode, logs.returncode, wait.wait()] == [3, 0, 3]


def test_interrupting_logs_leaves_the_job_running(daemon, start):
    job = daemon.cli("submit", *GATED).stdout.strip()
    logs = start(daemon, "logs", "-f", job)
    assert logs.stdout.readline() == b"before\n"
    logs.send_signal(signal.SIGINT)

    assert (logs.wait(), logs.stderr.read()) == (130, b"")
    assert daemon.cli("logs", job).stdout == "before\n"
    assert daemon.job(job)["state"] == "RUN"


def test_logs_keeps_the_streams_apart_and_says_where_a_redirected_one_went(daemon):
    both = ["sh", "-c", "echo out; echo err >&2"]
    assert daemon.cli("run", *both).returncode == 0
    assert daemon.cli("run", "--output=all.txt", *both).stdout == ""
    redirected, kept = (job["id"] for job in daemon.jobs(limit=2))

    done = daemon.cli("logs", kept)
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    assert daemon.cli("logs", "--stderr", kept).stdout == "err\n"
    done = daemon.cli("logs", redirected)
    assert (done.returncode, "all.txt" in done.stderr) == (1, True)
    assert (daemon.directory / "all.txt").read_text() == "out\nerr\n"


def test_wait_all_takes_in_jobs_submitted_meanwhile(daemon, start):
    daemon.wait(daemon.submit({"command": ["false"], "name": "step"}))
    first = daemon.submit({"command": ["sleep", "60"], "name": "step"})
    wait = start(daemon, "wait", "--all", "--name=step")
    assert b"failed" in wait.stderr.readline()

    daemon.submit({"command": ["sh", "-c", "exit 200"], "name": "step"})
    daemon.cancel(first)
    assert wait.wait() == 200
    assert daemon.cli("wait", "--all").returncode == 0  # without a name or tag, only active jobs
