"""`run` sends its stdin to every task."""

import hashlib
import os
import random
import shlex
import signal
import socket
import subprocess

import pytest

from skerry.api.cli import stdin
from skerry.scheduler.node.launch import plan
from skerry.scheduler.service import limits
from tests.daemon import GPU_NODE, SKERRY, Daemon, eventually
from tests.disks import fill, small_disk
from tests.overrides import override, skerry_with
from tests.terminals import BASH, CTRL_D, Session

SERVE_OPTIONS = ["--topology", GPU_NODE, "--nodes", 2]
DATA = random.Random(1).randbytes(12 << 20)  # several windows
DIGEST = hashlib.sha256(DATA).hexdigest()
RUN = shlex.join([*SKERRY, "run"])

pytestmark = pytest.mark.slow


def shell(daemon, script):
    how = {"env": daemon.env, "cwd": daemon.directory, "capture_output": True, "text": True}
    return subprocess.run(["bash", "-c", script], check=False, **how)


def feeding(daemon, *args, command=SKERRY):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    how = {"env": daemon.env, "cwd": daemon.directory, "bufsize": 0}
    return subprocess.Popen([*command, "run", *args], **pipes, **how)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("seq 5 | RUN wc -l", "5"),
        ("seq 5 > five; RUN wc -l < five", "5"),
        ("seq 5 > five; { read _; RUN wc -l; } < five", "4"),
        ("RUN cat /dev/stdin <<< hi", "hi"),
        ("(sleep 1; echo late) | RUN cat", "late"),
        ("sleep 1 | RUN wc -c", "0"),
        ("RUN wc -c < /dev/null; RUN wc -c <&-", "0 0"),
        ("yes | RUN head -n2", "y y"),
        ("seq 3 | { RUN head -n3; wc -l; }", "1 2 3 0"),
        ("seq 2 | RUN --scratch wc -l", "2"),
        ('echo \'{"command": ["wc", "-l"]}\' > j.json; seq 2 | RUN -f j.json', "2"),
        ("seq 2 | RUN --input none wc -l", "0"),
        ("RUN --pty wc -c <&-; RUN --pty wc -c 0> /dev/null", "0 0"),
    ],
)
def test_a_job_reads_what_its_command_would_have(daemon, script, said):
    done = shell(daemon, script.replace("RUN", RUN))
    assert (done.stdout.split(), done.stderr, done.returncode) == (said.split(), "", 0)


@pytest.mark.parametrize("script", ["seq 3 | LOOP", "seq 3 > three; LOOP < three"])
def test_a_job_that_never_reads_leaves_a_loop_its_input(daemon, script):
    loop = f"while read n; do {RUN} sh -c 'sleep 0.3; echo $0' $n; done"
    assert shell(daemon, script.replace("LOOP", loop)).stdout.split() == ["1", "2", "3"]


def test_a_job_that_never_reads_takes_nothing_of_a_socket(daemon):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"mine")
        assert daemon.cli("run", "sleep", "0.5", stdin=theirs).returncode == 0
        assert theirs.recv(9, socket.MSG_DONTWAIT) == b"mine"


def test_a_node_whose_tasks_have_closed_their_stdin_holds_up_no_other(serve):
    daemon = serve(*SERVE_OPTIONS, "--max-output=1MB")
    script = """case $SKERRY_TASK_RANK in
        0) exec <&-; until [ -e read ]; do sleep 0.05; done;;
        1) sha256sum; touch read;;
    esac"""
    done = daemon.cli("run", "-N2", "-n2", "sh", "-c", script, input=DATA, text=False, timeout=60)
    assert (done.returncode, done.stdout.decode()) == (0, f"{DIGEST}  -\n")


def test_input_passes_through_a_node_whose_disk_is_full(tmp_path):
    script = f"touch {tmp_path}/up; sha256sum >> {tmp_path}/sums"
    with (
        small_disk(tmp_path / "disk", "size=64m") as disk,
        Daemon(disk, SERVE_OPTIONS) as daemon,
        feeding(daemon, "-n2", "sh", "-c", script) as run,
    ):
        eventually((tmp_path / "up").exists)
        fill(disk / "ballast")
        run.stdin.write(DATA)
        (disk / "ballast").unlink()
        run.communicate()
    assert (run.returncode, (tmp_path / "sums").read_text()) == (0, f"{DIGEST}  -\n" * 2)


def test_input_that_is_refused_cancels_no_job(serve):
    daemon = serve(*SERVE_OPTIONS, command=skerry_with(override(limits, USERS_CHANNELS=1)))
    with feeding(daemon, "-N2", "sh", "-c", "until [ -e go ]; do sleep 0.05; done") as run:
        run.stdin.write(b"a\n")
        assert b"stdin does not reach the job: it needs a channel for each" in run.stderr.readline()
        (daemon.directory / "go").touch()
        assert run.wait() == 0

    taskmap = 'taskmap={"scheme": "manual", "value": "1;0"}'
    last = "--pty", "-N2", "-n2", "-o", taskmap  # A terminal needs only one, wherever it is.
    done = daemon.cli("run", *last, "sh", "-c", "[ ! -t 0 ] || echo on $SKERRY_NODE", input="")
    assert (done.returncode, done.stdout.split()) == (0, ["on", "node1"])


def test_a_job_that_waits_or_has_all_its_input_holds_no_channel(serve):
    daemon = serve(*SERVE_OPTIONS, command=skerry_with(override(limits, USERS_CHANNELS=1)))
    with (
        feeding(daemon, "--urgency=0", "cat") as held,
        feeding(daemon, "sh", "-c", "wc -c; exec sleep 100") as fed,
    ):
        held.stdin.write(b"a")
        assert b"held" in held.stderr.readline()
        fed.stdin.write(b"ab")
        fed.stdin.close()
        assert fed.stdout.readline() == b"2\n"
        assert daemon.cli("run", "wc", "-c", input="abc", timeout=60).stdout == "3\n"
        daemon.cancel_all()


def test_every_task_gets_every_byte_though_one_reads_late_and_one_never(daemon):
    script = """case $SKERRY_TASK_RANK in
        0) sha256sum; touch first;;
        1) until [ -e last ]; do sleep 0.05; done;;
        2) sha256sum;;
        3) until [ -e first ]; do sleep 0.05; done; sha256sum; touch last;;
    esac"""
    done = daemon.cli("run", "-N2", "-n4", "sh", "-c", script, input=DATA, text=False)
    assert (done.returncode, done.stdout.decode()) == (0, f"{DIGEST}  -\n" * 3)


def test_input_goes_on_byte_for_byte_after_the_daemon_is_killed(daemon):
    with feeding(daemon, "-n2", "sha256sum") as run:
        for start in range(0, len(DATA), third := len(DATA) // 3):
            run.stdin.write(DATA[start : start + third])
            if start < 2 * third:
                daemon.restart(kill=True)
        assert run.communicate()[0].decode() == f"{DIGEST}  -\n" * 2


def test_a_retry_reads_its_input_again_but_never_the_rest_of_a_long_pipe(daemon):
    job = f"{RUN} --retries 1 --retry-delay 0 sh -c 'wc -l; [ $SKERRY_JOB_ATTEMPT = 2 ]'"
    again = shell(daemon, f"seq 999999 > long; {job} < long && seq 9999 | {job}")
    assert (again.returncode, again.stdout.split()) == (0, ["999999"] * 2 + ["9999"] * 2)

    spent = shell(daemon, f"seq 999999 | {job}")
    assert (spent.returncode != 0, spent.stdout.split()) == (True, ["999999"])
    assert "give a file" in spent.stderr


def test_several_jobs_say_that_they_get_no_input(daemon):
    assert "--input" in daemon.cli("run", "--cc=1-2", "wc", input="a\n").stderr


def test_lines_that_are_typed_reach_the_job_only_from_the_foreground(daemon):
    with Session(daemon, command=BASH) as session:
        session.ask(f"{RUN} sh -c 'echo up$?; sed s/^/got-/' &", "up0")
        session.ask("echo for-the-$((1+1))nd-shell", "for-the-2nd-shell")
        session.ask("fg", "sed")
        session.ask("one", "got-one|one\r\n")
        session.type(CTRL_D)
        session.expect("got-one")
        session.ask("echo status $?", "status 0")


def test_lines_that_are_typed_reach_a_job_under_start(daemon):
    with Session(daemon, "start", "--", *SKERRY, "run", "sed", "s/^/got-/;q") as session:
        session.ask("one", "got-one")
        assert session.wait() == 0


def test_a_password_that_another_program_asks_for_is_left_to_it(daemon):
    prompt = "read up; stty -echo <&2; echo asks; sleep 1; read word <&2; echo has-$word"
    script = f"{RUN} sh -c 'echo up; cat' | {{ {prompt}; }}"
    with Session(daemon, command=["bash", "-c", script]) as session:
        session.expect("asks")
        session.ask("secret", "has-secret")
    daemon.cancel_all()


def test_a_client_with_nothing_to_send_yet_is_not_taken_for_gone(serve):
    daemon = serve(*SERVE_OPTIONS, command=skerry_with(override(plan, ABSENCE_SECONDS=3.0)))
    caller = skerry_with(override(stdin, _IDLE_SECONDS=0.1))
    with feeding(daemon, "sh", "-c", "sleep 4; echo up; wc -c", command=caller) as run:
        assert run.stdout.readline() == b"up\n"
        assert (run.communicate(b"abc")[0], run.returncode) == (b"3\n", 0)


def test_input_that_breaks_off_never_passes_for_the_whole(serve):
    daemon = serve(*SERVE_OPTIONS, command=skerry_with(override(plan, ABSENCE_SECONDS=1.0)))

    def end_after_kill(data, script):
        with feeding(daemon, "sh", "-c", f"echo up; {script}") as run:
            run.stdin.write(data)
            run.stdout.readline()
            run.kill()
        job = daemon.wait(daemon.jobs()[0])
        return job["result"], job["reason"] and job["reason"]["code"], daemon.stdout(job)

    assert end_after_kill(b"a\n", "wc -l") == ("FAILED", "abandoned", "up\n")
    assert end_after_kill(b"", "wc -l") == ("FAILED", "abandoned", "up\n")
    assert end_after_kill(b"a\n", "sleep 2.5") == ("COMPLETED", None, "up\n")

    with feeding(daemon, "sh", "-c", "head -c 9000 > /dev/null; echo up; sleep 2.5") as run:
        run.stdin.write(DATA[: 1 << 20])
        run.stdout.readline()
        run.kill()
    assert daemon.wait(daemon.jobs()[0])["result"] == "COMPLETED"  # It had all that it wanted.

    late = "until read -t 0; do sleep 0.05; done; echo given up; sleep 1; wc -c"
    with feeding(daemon, "bash", "-c", late) as run:
        run.stdout.readline()
        assert b"its stdin broke off" in run.communicate(b"too late", timeout=60)[1]

    with Session(daemon, "run", "sh", "-c", "echo up; wc -l") as session:
        session.expect("up")
        os.kill(session.process.pid, signal.SIGKILL)
    assert eventually(lambda: daemon.jobs()[0]["result"]) == "COMPLETED"  # as at a hang-up
