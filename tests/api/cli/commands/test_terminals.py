"""`run --pty`, `alloc` and `attach`, through real pseudo-terminals."""

import os
import re
import signal
import sys

import pytest

from tests import needs
from tests.daemon import GPU_NODE, eventually
from tests.terminals import BASH, CTRL_C, CTRL_Z, DETACH, Session

SERVE_OPTIONS = ["--topology", GPU_NODE]
OTHER_SCREEN, FIRST_SCREEN = "\x1b[?1049h", "\x1b[?1049l"

pytestmark = pytest.mark.slow


def shell(daemon, *options):
    session = Session(daemon, "run", "--pty", *options, *BASH)
    session.expect("ready> ")
    return session


def newest(daemon):
    return daemon.jobs()[0]


def test_a_shell_has_its_gpu_its_size_and_job_control_and_gives_its_exit_code(daemon):
    with shell(daemon, "-g1") as session:
        session.ask("echo gpu=$CUDA_VISIBLE_DEVICES $(stty size)", r"gpu=\d 30 100")
        session.ask("sh -c 'echo $((6*7)); exec sleep 100'", "42")
        session.type(CTRL_C)
        session.ask("echo code $?", "code 130")
        session.ask("sh -c 'echo $((7*7)); exec sleep 100'", "49")
        session.type(CTRL_Z)
        session.expect("Stopped")
        session.resize(40, 120)
        session.ask("until [ \"$(stty size)\" = '40 120' ]; do :; done; echo $((8*8))", "64")
        session.type("kill -9 %1; disown -a; exit 5\r")
        assert (session.wait(), session.modes) == (5, session.modes_at_first)


def test_a_short_job_shows_all_that_it_wrote(daemon):
    with Session(daemon, "run", "--pty", "sh", "-c", "stty size; seq 200000") as session:
        assert session.wait() == 0
        assert session.shown.split() == ["30", "100", *map(str, range(1, 200001))]


def test_only_task_0_has_the_terminal(daemon):
    script = "[ -t 0 ] && echo $SKERRY_TASK_RANK has it || echo $SKERRY_TASK_RANK has none"
    with Session(daemon, "run", "--pty", "-n2", "sh", "-c", script) as session:
        assert session.wait() == 0
        assert sorted(re.findall(r"\d has \w+", session.shown)) == ["0 has it", "1 has none"]


def test_a_pipe_is_typed_and_then_ended(daemon):
    done = daemon.cli("run", "--pty", "sh", "-c", "echo lines=$(wc -l)", input="a\nb\n")
    assert (done.returncode, "lines=2" in done.stdout) == (0, True)


def test_vim_and_top_work(daemon):
    vim, top = needs.program("vim"), needs.program("top")
    with shell(daemon) as session:
        session.ask(f"{vim} -u NONE note", re.escape(OTHER_SCREEN))
        session.ask("iwritten in a job\x1b:wq", "ready> ")
        session.ask(top, "load average")
        session.type("q")
        session.expect("ready> ")
    assert (daemon.directory / "note").read_text() == "written in a job\n"


def test_the_debugger_goes_on_where_it_was_when_the_daemon_is_killed(daemon):
    program = "x = 41\nbreakpoint()\nx += 1\nprint('x is', x)"
    with Session(daemon, "run", "--pty", sys.executable, "-c", program) as session:
        session.expect(r"\(Pdb\)")
        session.ask("x += 100; print(x)", "141")
        daemon.stop(kill=True)
        session.type("x += 1000; print(x)\r")  # It arrives once, when the daemon is back.
        daemon.start()
        session.expect("1141")
        session.ask("continue", "x is 1142")
        assert (session.wait(), session.modes) == (0, session.modes_at_first)


def test_what_is_shown_while_the_daemon_is_away_is_not_lost_even_at_the_end(daemon):
    script = "echo up; until [ -e go ]; do sleep 0.02; done; seq 3000; touch done; exit 3"
    with Session(daemon, "run", "--pty", "sh", "-c", script) as session:
        session.expect("up")
        daemon.stop(kill=True)
        (daemon.directory / "go").touch()
        eventually((daemon.directory / "done").exists)
        daemon.start()
        assert session.wait() == 3
        assert re.findall(r"^\d+(?=\r)", session.shown, re.M) == list(map(str, range(1, 3001)))


def test_one_who_detaches_gets_the_terminal_back_and_later_the_recent_screen(daemon):
    with shell(daemon) as session:
        session.ask(r"kept=here; printf '\e[?1049h\e[6n'; seq 100000; echo $((6*7))!", "42!")
        session.type(DETACH)
        assert (session.wait(), session.modes) == (0, session.modes_at_first)
        job = session.expect(rf"{re.escape(FIRST_SCREEN)}.*skerry attach (\w+)` comes within 1h")[1]

    with Session(daemon, "attach", job, size=(20, 60)) as back:
        back.expect(rf"(?s){re.escape(OTHER_SCREEN)}.*100000\s+42!")
        with Session(daemon, "attach", job, size=(20, 60)) as second:
            second.expect("42!")
            second.ask("echo $kept $(stty size)", "here 20 60")
        back.expect("here 20 60")
        back.type("exit 4\r")
        assert back.wait() == 4


def test_the_key_detaches_while_the_daemon_is_away(daemon):
    with shell(daemon) as session:
        daemon.stop()
        session.expect("trying again")
        session.type(DETACH)
        assert (session.wait(), session.modes) == (0, session.modes_at_first)
    daemon.start()
    assert newest(daemon)["state"] == "RUN"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP, signal.SIGTERM])
def test_the_terminal_is_restored_however_the_client_ends(daemon, number):
    job = daemon.submit({"command": ["sh", "-c", r"printf '\33[?1049hup'; cat"], "pty": True})
    script = '"$@" <&1 & echo "pid $!"; sleep 100'
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "skerry.api.cli"]
    with Session(daemon, "attach", job["id"], command=command) as session:
        pid = int(session.expect(r"pid (\d+)")[1])
        session.expect("up")
        assert session.is_raw

        os.kill(pid, number)
        session.expect(re.escape(FIRST_SCREEN))
        eventually(lambda: session.modes == session.modes_at_first)
    assert daemon.job(job)["state"] == "RUN"


def test_ctrl_c_cancels_a_job_that_still_waits(daemon):
    daemon.submit({"command": ["sleep", "100"], "gpus": 4})
    with Session(daemon, "run", "--pty", "-g1", "bash") as session:
        session.expect("waits")
        session.type(CTRL_C)
        assert session.wait() != 0
    assert newest(daemon)["result"] == "CANCELED"


def test_a_retry_gets_a_terminal_again(daemon):
    with shell(daemon, "--retries=1", "--retry-delay=0") as session:
        session.ask("exit 1", "exit 1")
        session.expect("ready> ")
        session.ask("echo attempt $SKERRY_JOB_ATTEMPT; exit", "attempt 2")
        assert session.wait() == 0


def test_a_forgotten_terminal_ends_its_job_after_the_queues_time(serve, tmp_path):
    rules = '[queues.shells.limits]\ndetach-timeout = "2s"\n'
    (tmp_path / "skerry.toml").write_text(rules)
    daemon = serve(*SERVE_OPTIONS, "--config", tmp_path / "skerry.toml")
    assert "at most 2s" in daemon.cli("submit", "--pty", "--detach-timeout=1m", "sh").stderr

    with shell(daemon, "-g4") as session:
        session.ask("sleep 3; echo $((6*7))", "42")
    job = daemon.wait(newest(daemon))
    assert (job["result"], job["reason"]["code"]) == ("FAILED", "abandoned")
    assert "nobody came back" in job["reason"]["message"]


def test_the_shortest_timeout_leaves_the_first_client_time_to_come(daemon):
    done = daemon.cli("run", "--pty", "--detach-timeout=0s", "sh", "-c", "sleep 0.5", input="")
    assert (done.returncode, done.stderr) == (0, "")


def test_several_jobs_cannot_share_a_terminal(daemon):
    done = daemon.cli("run", "--pty", "--cc=1-2", "sh")
    assert (done.returncode, "several jobs" in done.stderr) == (2, True)


def test_flux_job_attach_joins_a_terminal(daemon):
    job = daemon.submit({"command": BASH, "pty": True})
    flux = [sys.executable, "-m", "skerry.api.flux"]
    with Session(daemon, "job", "attach", job["id"], command=flux) as session:
        session.expect("ready> ")
        session.type("exit 7\r")
        assert (session.wait(), session.modes) == (7, session.modes_at_first)


def test_alloc_gives_a_shell_with_an_instance_and_its_end_ends_that(daemon):
    with Session(daemon, "alloc", "-c4", "-g2", env={"PS1": "ready> "}) as session:
        session.expect("ready> ")
        session.ask("skerry run -g2 sh -c 'echo has $CUDA_VISIBLE_DEVICES'", r"has \d,\d")
        session.ask("skerry run -g3 true", "can never run here")
        session.ask(
            "skerry run --pty sh -c 'read x; echo inner $x'\rword", "(?s)inner word.*ready> "
        )
        left = session.ask("skerry submit sleep 100", r"\b(f\w{5,})\r")[1]
        session.type("exit\r")
        assert session.wait() == 0
    assert daemon.job(left)["result"] == "CANCELED"


def test_alloc_without_a_terminal_runs_its_input(daemon):
    done = daemon.cli("alloc", input="skerry run echo inside\n", env=daemon.env | {"SHELL": "sh"})
    assert (done.returncode, done.stdout) == (0, "inside\n")


def test_attach_follows_the_output_of_a_job_without_a_terminal(daemon):
    job = daemon.submit({"command": ["sh", "-c", "echo out; exit 6"]})
    done = daemon.cli("attach", job["id"])
    assert (done.returncode, done.stdout) == (6, "out\n")
