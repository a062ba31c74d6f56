"""Jobs inside an instance get their chance to save, and the script lives to see it."""

import json
import signal
import sys
from pathlib import Path

import pytest

from skerry.jobspec import build
from tests import needs
from tests.api.start.started import Started
from tests.callers import over_socket
from tests.daemon import eventually
from tests.system.nested.rig import BARE_PATH, batch, output_of

pytestmark = pytest.mark.slow

# Says which signal it gets, saves for so many seconds, and exits.
SOLVER = """
import os, signal, sys, time
def save(number, _):
    signal.signal(number, lambda *_: os.write(1, b"twice\\n"))
    time.sleep(float(sys.argv[1]))
    open(sys.argv[2], "w").write(signal.Signals(number).name)
    os.write(1, b"saved\\n")
    os._exit(0)
for name in "USR1", "USR2", "TERM", "ALRM":
    signal.signal(getattr(signal, "SIG" + name), save)
open(sys.argv[2] + ".up", "w")
time.sleep(100)
"""
SOON = 8  # seconds, in which a script must have started its solver


@pytest.fixture
def solver(tmp_path):
    (tmp_path / "solver.py").write_text(SOLVER)

    def command(name, saving=0.2):
        return f"{sys.executable} -S {tmp_path}/solver.py {saving} {tmp_path}/{name}"

    return command


def test_a_warning_reaches_the_jobs_and_kills_nothing(daemon, solver, tmp_path):
    output = f"--output={tmp_path}/{{{{id}}}}.out"

    def script(name, lines, warning="USR1", shell="bash"):
        options = ["-n4", "-t", "100s", f"--signal={warning}@{100 - SOON}s", output]
        return batch(daemon, f"#!/bin/{shell}\n{lines.format(solver(name))}\necho end $?", *options)

    def wrapper(name, traps):
        (tmp_path / f"{name}.sh").write_text(f'{traps}\n"$@"\necho on')
        return f"bash {tmp_path}/{name}.sh {{}}"

    tidy, careful = wrapper("tidy", "trap : EXIT"), "trap : EXIT; s=USR1; trap 'echo told' $s"
    said = {
        script("wrapped", wrapper("careful", careful)): "saved\ntold\non\nend 0\n",
        script("flux", "# flux: -c1\nflux run {} | cat", shell="sh"): "saved\nend 0\n",
        script("trap", "trap 'echo told' USR1\nskerry run {}"): "saved\ntold\nend 0\n",
        script("exit", f"trap : EXIT\nskerry run {tidy}"): "saved\non\nend 0\n",
        script("both", "trap : EXIT\ntrap 'echo told' 10\nskerry run {}"): "saved\ntold\nend 0\n",
        script("term", "skerry run --grace 0 {}", warning="TERM"): "saved\nend 0\n",
        script("left", "skerry submit {} > /dev/null"): "end 0\n",
        script("direct", "{}"): "saved\nend 0\n",
        script("deeper", "skerry wait $(skerry batch --wrap 'skerry run {}')"): "end 0\n",
    }
    own = f"skerry run --signal=USR2@{100 - SOON}s {solver('own')}"
    said[batch(daemon, own, "-t", "100s", output)] = "saved\n"

    for job, expected in said.items():
        assert daemon.wait(job)["result"] == "COMPLETED"
        assert (tmp_path / f"{job}.out").read_text() == expected
    got = {file.stem: file.with_suffix("").read_text() for file in tmp_path.glob("*.up")}
    assert got == dict.fromkeys(got, "SIGUSR1") | {"term": "SIGTERM", "own": "SIGUSR2"}


def test_jobs_and_their_script_get_the_jobs_grace_at_the_limit_or_a_cancel(
    daemon, solver, tmp_path
):
    def script(name, *options):
        run = f"skerry run --grace 30s {solver(name, saving=2)}"
        lines = f"#!/bin/bash\ntrap 'echo copied; exit' TERM ALRM\n{run}"
        return batch(daemon, lines, "--grace", "1s", *options)

    late, canceled = script("late", "-t", f"{SOON}s"), script("canceled")
    submit = f"skerry submit --grace 30s {solver('left', saving=2)}"
    left = batch(daemon, submit, "--grace", "1s", "-t", f"{SOON}s")
    eventually((tmp_path / "canceled.up").exists)
    daemon.cancel(canceled)

    assert [daemon.wait(job)["result"] for job in (late, canceled)] == ["TIMEOUT", "CANCELED"]
    assert [daemon.stdout(job) for job in (late, canceled)] == ["saved\ncopied\n"] * 2
    assert daemon.wait(left)["result"] == "TIMEOUT"
    assert [(tmp_path / name).read_text() for name in ("late", "left")] == ["SIGALRM"] * 2
    assert (tmp_path / "canceled").read_text() == "SIGTERM"


def test_another_users_script_is_warned_only_if_it_traps_the_signal(daemon):
    needs.root()

    def submit(traps):
        command = ["bash", "-c", f"{traps}; sleep 3 & wait; echo end"]
        soon = {"signal": {"timeleft": 98}}
        jobspec = build(command, nested=True, duration=100, cwd="/", shell_options=soon)
        return over_socket(daemon, "/v1/jobs", "-d", json.dumps(jobspec), uid=65534)[1]

    jobs = submit("trap : EXIT"), submit("trap : EXIT; trap 'echo told' USR1")

    assert [output_of(daemon, job) for job in jobs] == ["end\n", "told\nend\n"]


def test_a_warning_that_is_overdue_kills_no_job_at_its_start(daemon):
    late = batch(daemon, "skerry run --signal=USR1@5m sleep 0.2", "-t", "100s")
    short = daemon.cli("run", "-t", "50s", "--signal=USR1", "sleep", "0.2")

    assert daemon.wait(late)["result"] == "COMPLETED"
    assert short.returncode == 0
    assert "signal: has no effect: it would be due before the job starts" in short.stderr


def started(script):
    path = f"{Path(sys.executable).parent}:{BARE_PATH}"
    return Started(command=["sh", "-c", script], env={"PATH": path})


def test_skerry_start_passes_a_warning_on_and_outwaits_a_grace(solver, tmp_path):
    script = f"skerry run {solver('warned')}; skerry run --grace 30s {solver('ended', saving=1)}; :"
    with started(script) as instance:
        for name, number in ("warned", signal.SIGUSR1), ("ended", signal.SIGTERM):
            eventually((tmp_path / f"{name}.up").exists, 90)
            instance.process.send_signal(number)

        assert instance.finish() == 128 + signal.SIGTERM
        assert instance.output == "saved\nsaved\n"
    assert [(tmp_path / name).read_text() for name in ("warned", "ended")] == ["SIGUSR1", "SIGTERM"]
