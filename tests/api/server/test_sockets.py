"""Unix sockets under long directory names, and under whatever cleans directories."""

import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests import needs
from tests.api.start.started import Started
from tests.callers import BOB, cli_as, not_as_root
from tests.daemon import GPU_NODE, SKERRY, Daemon, eventually
from tests.scheduler.fleet.rig import REHEARSE, fleet_in, script, waiting_for

pytestmark = pytest.mark.slow

CURL = 'curl -fsS --noproxy "*" --unix-socket "${SKERRY_URL#unix:}" http://skerry/v1/jobs'
CALL = f'{CURL} -H "Authorization: Bearer $SKERRY_TOKEN" >&2 && {" ".join(SKERRY)} jobs'
WHOLE = {"cwd": "/", "environment": {"PATH": os.environ["PATH"]}}


def socket_of(daemon):
    return Path(re.search(r"Listening on .* unix:(\S+)", daemon.log)[1])


@pytest.fixture
def long_names(tmp_path):
    """Every directory that can be named, each with a name too long for a socket."""
    needs.program("curl")
    names = "HOME", "TMPDIR", "XDG_RUNTIME_DIR", "XDG_STATE_HOME", "SKERRY_SHARED_DIR"
    env = {name: str(tmp_path / f"{name}-{'é' * 60}") for name in names}
    for directory in env.values():
        Path(directory).mkdir(mode=0o755)
    yield env
    asking = "from skerry.api.client.address import *; print(runtime_path(), shared_dir())"
    for made in subprocess.check_output([sys.executable, "-c", asking], env=env).split():
        shutil.rmtree(made, ignore_errors=True)


def test_long_names_stop_neither_a_daemon_nor_an_agent_nor_start(long_names):
    home = Path(long_names["HOME"])
    with fleet_in(home, "--topology", GPU_NODE, env=long_names) as fleet:
        fleet.join(["other"], *REHEARSE)
        daemon = fleet.daemon

        for node in "node0", "other":
            assert "ID" in daemon.run(script([node], CALL, **WHOLE))
        assert daemon.cli("run", "echo", "found").stdout == "found\n"
        assert daemon.cli("start", *REHEARSE, "--", "sh", "-c", CALL).returncode == 0
        (home / "link").symlink_to(socket_of(daemon))
        assert daemon.cli("jobs", "--url", f"unix:{home}/link").returncode == 0


def test_the_sockets_of_a_daemon_and_an_agent_are_made_again_each_time(tmp_path):
    needs.program("curl")
    with fleet_in(tmp_path, "--topology", GPU_NODE) as fleet:
        fleet.join(["other"], *REHEARSE)
        daemon = fleet.daemon
        call = f"echo; {waiting_for(tmp_path / 'go')}; {CALL}"
        jobs = [daemon.submit(script([node], call, **WHOLE)) for node in ("node0", "other")]
        eventually(lambda: all(map(daemon.stdout, jobs)))

        def modes():
            kept = daemon.runtime, daemon.runtime / "skerry", *daemon.runtime.glob("shared")
            with suppress(FileNotFoundError):
                return {each: each.lstat().st_mode for each in (*kept, *sockets)}

        sockets = list(daemon.runtime.rglob("*.sock"))
        before = modes()
        for number in range(4):
            daemon.runtime.rename(daemon.runtime.with_suffix(".old"))
            shutil.rmtree(daemon.runtime.with_suffix(".old"))
            eventually(lambda: modes() == before)
            assert daemon.log.count("was made again") == number + 1
        (tmp_path / "go").touch()

        assert [daemon.wait(job)["result"] for job in jobs] == ["COMPLETED"] * 2
        assert daemon.cli("jobs").returncode == 0
        assert os.geteuid() or cli_as(daemon, BOB, "jobs").returncode == 0


def test_a_daemon_whose_directory_is_cleaned_as_it_starts_is_found_all_the_same(tmp_path):
    with closing(Daemon(tmp_path, ["--topology", GPU_NODE])) as daemon:
        # It reads its token once it has its socket, and waits there until the FIFO is written.
        daemon.state.mkdir(mode=0o700)
        os.mkfifo(token := daemon.state / "token", 0o600)

        def clean():
            with token.open("w") as fifo:
                shutil.rmtree(daemon.runtime)
                token.unlink()
                token.write_text("x" * 43)
                fifo.write("x" * 43)

        threading.Thread(target=clean, daemon=True).start()
        daemon.start()

        assert daemon.cli("jobs").returncode == 0
        assert "was made again" in daemon.log


def test_a_call_that_comes_before_the_new_socket_waits_for_it():
    program = """if True:
        import os, shutil
        from skerry.api import Client
        shutil.rmtree(os.environ["XDG_RUNTIME_DIR"] + "/skerry")
        print(list(Client().jobs()))
    """
    with Started(*REHEARSE, command=[sys.executable, "-c", program]) as started:
        assert (started.finish(), started.output) == (0, "[]\n"), started.log


def test_after_a_logout_jobs_still_reach_an_instance_that_cannot_make_its_directory():
    text = 'chmod 500 "$TMPDIR/user"; ! test -e "${SKERRY_URL#unix:}" && "$@"'
    text = f'rm -r "$XDG_RUNTIME_DIR"; {text}; chmod 700 "$TMPDIR/user"'
    login = 'export XDG_RUNTIME_DIR="$TMPDIR/user/1"; mkdir -p "$XDG_RUNTIME_DIR"; exec "$@"'
    command = ["sh", "-c", text, "-", *SKERRY, "run", *SKERRY, "run", "echo", "reached"]
    launcher = [*not_as_root(), "sh", "-c", login, "-"]
    with Started(*REHEARSE, launcher=launcher, command=command) as started:
        assert (started.finish(), started.output) == (0, "reached\n"), started.log
        assert not Path(re.search(r"(\S+) stands in", started.log)[1]).exists()


def test_a_directory_that_another_user_has_put_in_its_place_gets_no_socket_and_no_call():
    needs.root()
    stranger = pwd.getpwnam(BOB).pw_uid
    listening = """if True:
        import os, socket, sys
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(sys.argv[1])
        os.setuid(int(sys.argv[2]))
        listener.listen()
        print(flush=True)
        print(listener.accept()[0].recv(100))
    """
    with Started(*REHEARSE) as started:
        url = started.attach().told["SKERRY_URL"]
        ours, theirs = started.directory / "skerry", started.directory / "theirs"
        theirs.mkdir()
        os.chown(theirs, stranger, -1)
        started.process.send_signal(
            signal.SIGSTOP
        )  # so that it does not come between the two steps
        shutil.rmtree(ours)
        theirs.rename(ours)
        started.process.send_signal(signal.SIGCONT)

        eventually(lambda: "now belongs to another user" in started.log)
        assert not list(ours.iterdir())
        assert started.cli("jobs", env=started.told).returncode == 0

        trap = Path(url.removeprefix("unix:"))
        trap.parent.mkdir()
        command = [sys.executable, "-c", listening, trap, str(stranger)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as listener:
            listener.stdout.readline()
            assert started.cli("jobs", env=started.told).returncode == 0
            assert listener.stdout.read() == "b''\n"
        shutil.rmtree(ours)
        eventually(trap.exists)
        assert started.finish(0) == 0
