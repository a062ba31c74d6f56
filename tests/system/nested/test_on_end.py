"""`--on-end` through the command line, at the top and in instances whose scripts end."""

import shlex

import pytest

from tests.daemon import SKERRY, eventually
from tests.system.nested.rig import batch, output_of

pytestmark = pytest.mark.slow

SKERRY_WORDS = shlex.join(SKERRY)


def noting(file):
    return f"echo $SKERRY_ENDED_JOB $SKERRY_ENDED_RESULT $WORD >> {file.name}"


def test_it_is_told_what_has_ended_and_is_awaited_but_not_printed(daemon, tmp_path):
    file = tmp_path / "told"
    inner = f"{SKERRY_WORDS} run sh -c 'echo ${{SKERRY_ENDED_JOB-none}}' >> {file}"
    options = "--cc", "1-3", "--env", "WORD=kept", "--on-end", f"{noting(file)}; {inner}"
    ids = daemon.cli("submit", *options, "test", "{cc}", "!=", "2", cwd=tmp_path).stdout.split()

    daemon.cli("wait", "--all")

    assert len(ids) == 3
    assert file.read_text() == f"{ids[0]} FAILED kept\nnone\n"


def test_without_its_directory_it_runs_in_an_empty_one(daemon, tmp_path):
    options = "--cwd", tmp_path / "gone", "--on-end", 'echo $SKERRY_ENDED_RESULT "[$(ls -A)]"'
    daemon.cli("submit", *options, "true")

    told = daemon.wait(daemon.jobs(name="on-end")[0]["id"])

    assert (told["result"], daemon.stdout(told)) == ("COMPLETED", "FAILED []\n")
    assert "it ran in an empty one" in told["warnings"][0]


def test_canceling_all_spares_it_and_canceling_it_by_name_does_not(daemon, tmp_path):
    file = tmp_path / "told"
    submit = "submit", "--urgency", 0, "--on-end", noting(file), "true"
    daemon.cli(*submit, cwd=tmp_path)
    assert daemon.cli("cancel", "--name", "on-end").stderr == "skerry: canceled 1 job\n"
    job = daemon.cli(*submit, cwd=tmp_path).stdout.strip()

    daemon.cli("hold", "--all")
    assert daemon.cli("cancel", "--all").stderr == "skerry: canceled 2 jobs\n"

    eventually(lambda: not daemon.jobs(state="active"))
    assert file.read_text() == f"{job} CANCELED\n"


@pytest.mark.parametrize(("code", "result"), [(0, "COMPLETED"), (3, "CANCELED")])
def test_it_runs_in_an_instance_whose_script_has_ended(daemon, tmp_path, code, result):
    file, command = tmp_path / "told", "sleep 600" if code else "true"
    script = f"{SKERRY_WORDS} submit --on-end '{noting(file)}' {command}; exit {code}"

    owner = daemon.wait(batch(daemon, f"#!/bin/sh\n{script}", "-t", "5m", "--cwd", tmp_path))

    inner = daemon.stdout(owner).strip()
    assert (owner["exit_code"], file.read_text()) == (code, f"{inner} {result}\n")
    canceled = f"the script ended without waiting, so 1 job was canceled: {inner} (sleep)"
    assert owner["warnings"] == [canceled] * bool(code)


def test_it_runs_under_a_start_whose_command_has_failed(daemon, tmp_path):
    file = tmp_path / "told"
    script = f"{SKERRY_WORDS} submit --on-end '{noting(file)}' sleep 600; exit 3"

    done = daemon.cli("start", "--containment", "off", "--", "sh", "-c", script, cwd=tmp_path)

    assert (done.returncode, file.read_text()) == (3, f"{done.stdout.strip()} CANCELED\n")
    assert "canceled 1 unfinished job" in done.stderr


def test_after_a_scratch_job_it_has_a_directory_of_its_own(daemon):
    command = 'test "$PWD" = "$SKERRY_JOB_TMPDIR" && ls && echo $SKERRY_ENDED_RESULT'
    daemon.run({"command": ["touch", "file"], "scratch": True, "on_end": command})

    assert output_of(daemon, daemon.jobs(name="on-end")[0]) == "COMPLETED\n"
