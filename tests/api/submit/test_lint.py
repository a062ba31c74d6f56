"""Habits from Slurm and Flux, with which a submission would do something else."""

import json
import shlex

import pytest


@pytest.fixture
def dry_run(skerry, tmp_path):
    def outcome(line, script="true"):
        (tmp_path / "job").write_text(f"#!/bin/sh\n{script}\n")
        command, *rest = shlex.split(line)
        return skerry(command, "--dry-run", *rest)

    return outcome


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run -o out.txt true", "use --output"),
        ("run -o output.txt true", "use --output"),
        ("run -o ./logs/lr=1 true", "use --output"),
        ("run -output=log true", "use --output"),
        ("batch -o slurm-%j job", "use --output"),
        ("run --output %x.out true", "write {{name}}"),
        ("run --error e-%3a true", "{cc} with --cc"),
        ("run --output - true", "./-"),
        ("run --env NONE true", "--env='-*'"),
        ("run --env ALL,A=1 true", "an --env of its own"),
        ("run --rlimit nofiles=1 true", "did you mean 'nofile'"),
        ("run --rlimit stack=8M true", "a whole number"),
        ("run -o umask=088 true", "octal digits"),
    ],
)
def test_what_can_hardly_be_meant_is_refused(dry_run, line, advice):
    outcome = dry_run(line)
    assert (outcome.returncode != 0, advice in outcome.stderr) == (True, True), outcome.stderr


@pytest.mark.parametrize(
    ("line", "script", "advice"),
    [
        ("run ./job", "# skerry: -n4", "only `skerry batch` reads them"),
        ("submit bash -e job", "#flux: -n4", "only `skerry batch` reads them"),
        ("submit ./job", "#SBATCH -n4", "#SBATCH lines have no effect"),
        ("run -o log true", "", "use --output"),
        ("run --env A=1,B=2 true", "", "give B its own --env"),
        ("run --env NO_SUCH_VARIABLE true", "", "it is not set here"),
        ("run echo {cc}", "", "there is no --cc"),
        ("batch --cc 1-2 job", "solve $SLURM_ARRAY_TASK_ID", "read $SKERRY_JOB_CC"),
        ("batch --cc 1-2 job", "solve in.{cc}", "read $SKERRY_JOB_CC"),
        ("submit --cc 1-2 ./job", "solve ${SLURM_ARRAY_TASK_ID}", "read $SKERRY_JOB_CC"),
    ],
)
def test_what_may_be_meant_gets_a_warning(dry_run, line, script, advice):
    outcome = dry_run(line, script)
    assert (outcome.returncode, advice in outcome.stderr) == (0, True), outcome.stderr


@pytest.mark.parametrize(
    ("line", "script"),
    [
        ("run ./job", "skerry batch <<END\n# skerry: -n4\nEND"),
        ("run ./job", "# flux: the flow through a face"),
        ("run cat job", "# skerry: -n4"),
        ("run sh -c job", "# skerry: -n4"),
        ("run ./elsewhere", ""),
        ("run -o torch -o output.stdout.label true", ""),
        ("run --env GODEBUG=a=1,B=2 --env A=x,y --env '/A{1,2}/' true", ""),
        ("run sh -c 'echo ${cc}'", ""),
        ("batch job", "# skerry: --cc=1-2 --output={cc}.out\ntrue"),
        ("batch --cc 1-2 job", "SLURM_ARRAY_TASK_ID=$SKERRY_JOB_CC; solve $SLURM_ARRAY_TASK_ID"),
    ],
)
def test_what_only_looks_like_a_slip_passes_in_silence(dry_run, line, script):
    outcome = dry_run(line, script)
    assert (outcome.returncode, outcome.stderr) == (0, "")


@pytest.mark.parametrize("name", ["none", "kvs"])
def test_fluxs_names_for_no_file_make_none(dry_run, name):
    jobspec = json.loads(dry_run(f"run --output {name} true").stdout)
    assert "output" not in jobspec["attributes"]["system"]["shell"]["options"]
