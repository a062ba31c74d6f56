"""`skerry start` with no launcher."""

import os
import pty
import re
import select
import shlex
import signal
from pathlib import Path

import pytest

from tests import needs
from tests.api.start.started import COMMAND, Started, environment
from tests.daemon import GPU_NODE, SKERRY, eventually

pytestmark = pytest.mark.slow


def listening_ports(pid):
    files = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    tables = "".join(table.read_text() for table in Path("/proc/net").glob("tcp*"))
    rows = map(str.split, tables.splitlines())
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files]


def test_the_command_gets_a_private_instance_that_ends_with_it(four_gpus):
    outer = {"CUDA_VISIBLE_DEVICES": "3,1", "SKERRY_TOKEN": "outer", "SKERRY_URL": "unix:/outer"}
    with Started("--containment", "off", env=four_gpus | outer) as started:
        started.attach()
        [node] = started.nodes().values()
        assert [gpu["id"] for gpu in node["gpus"]] == [1, 3]
        show = {"command": ["printenv", "CUDA_VISIBLE_DEVICES"], "gpus": 2}
        assert started.run(show) == "1,3\n"

        token = started.told["SKERRY_TOKEN"]
        me = started.http.get("/v1/whoami", headers={"Authorization": f"Bearer {token}"}).json()
        assert me["role"] == "user" and token not in started.log
        assert started.told["SKERRY_URL"] in started.log
        assert "no daemon" in started.cli("jobs", env=environment(started.directory)).stderr
        assert not listening_ports(started.process.pid)

        started.running({})
        assert started.finish(7) == 7
        assert started.output == ""
        assert "canceled 1 unfinished job; --wait" in started.log


def test_a_rehearsal_passes_signals_on_and_waits_for_its_jobs_and_says_how_they_fare(tmp_path):
    (config := tmp_path / "skerry.toml").write_text(f'topology = "{GPU_NODE}"\nnodes = 3\n')
    (script := tmp_path / "no-first-line").write_text(
        f"trap 'echo signal; exit 2' USR1\n{COMMAND[2]}"
    )
    script.chmod(0o755)
    with Started("--wait", "--config", config, command=[script]) as started:
        started.attach()
        assert "a rehearsal with 120 cores, 12 GPUs on node[0-2]" in started.log
        last = "until [ -e go ]; do sleep 0.1; done; exit 3"
        failing = started.submit({"command": ["sh", "-c", last]})
        held = started.submit({"command": ["false"]}, urgency=0)
        started.process.send_signal(signal.SIGUSR1)
        assert started.process.stdout.readline() == "signal\n"
        eventually(lambda: not [c for c in started.processes().values() if c.startswith("/bin/sh")])
        (started.directory / "go").touch()
        eventually(lambda: "still waiting for 1 job that cannot start" in started.log)
        started.http.post(f"/v1/jobs/{held['id']}/release")
        assert started.finish() == 2
        first = f"{failing['id']} (sh) failed: a task exited with code 3"
        assert f"2 jobs did not complete: {first}; {held['id']} (false)" in started.log


def script(text):
    return ["sh", "-c", f'skerry() {{ {shlex.join(SKERRY)} "$@"; }}\n{text}']


def test_a_script_that_exits_with_0_waits_for_its_jobs_and_answers_for_the_unseen():
    text = """
        set -e
        service=$(skerry submit --urgency=24 sleep 1000)
        held=$(skerry submit --urgency=hold --job-name=late sh -c 'sleep 0.3; touch done; exit 5')
        skerry run sh -c 'exit 9' || true
        skerry cancel $service
        skerry update --urgency=31 $held
    """
    with Started("--topology", GPU_NODE, command=script(text)) as started:
        assert started.finish() == 5
        assert (started.directory / "done").exists()
        assert re.search(r"1 job did not complete: \w+ \(late\) failed", started.log)


def test_a_run_in_the_background_copies_all_its_output_and_other_work_there_is_named():
    text = """
        sleep 1000 &
        skerry run sh -c 'touch began; sleep 0.3; seq 2000000' > numbers &
        until [ -e began ]; do sleep 0.02; done
    """
    with Started(command=script(text)) as started:
        assert started.finish() == 0
        assert (started.directory / "numbers").read_bytes().endswith(b"\n2000000\n")
        assert re.search(r"left running in the background: .*sleep", started.log)


def test_no_wait_cancels():
    with Started("--no-wait", command=script("skerry submit sleep 1000")) as started:
        assert started.finish() == 0
        assert "canceled 1 unfinished job" in started.log


def test_the_command_is_stopped_when_the_time_is_up():
    with Started("-t", "2s", command=["sleep", "1000"]) as started:
        assert started.finish() == 128 + signal.SIGTERM
        assert "stopping: the allocation's time is up" in started.log


def test_without_a_command_a_shell_gets_the_terminal(tmp_path):
    bash = needs.program("bash")
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "start_new_session": False}
    session = [needs.program("setsid"), "--ctty"]
    with Started(launcher=session, command=[], env={"SHELL": bash}, **terminal) as started:
        seen = b""

        def shows(pattern):
            nonlocal seen
            while select.select([ours], [], [], 0)[0]:
                seen += os.read(ours, 4096)
            return re.search(pattern, seen)

        os.write(ours, b"sh -c 'echo at $SKERRY_URL; exec sleep 1000'\n")
        eventually(lambda: shows(rb"at unix:/"))
        os.write(ours, b"\x03")
        eventually(lambda: shows(rb"\^C"))
        os.write(ours, f"echo code $?; {shlex.join(SKERRY)} submit sleep 1000; exit\n".encode())
        assert started.finish() == 0
        assert shows(rb"code 130") and shows(rb"canceled 1 unfinished job")
    os.close(ours)
    os.close(theirs)
