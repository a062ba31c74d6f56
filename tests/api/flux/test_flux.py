"""Flux's own batch jobspecs, and the stand-in `flux` command inside them."""

import json
import os
import shlex
import shutil

import pytest

from skerry.api.flux import main
from skerry.jobspec import build
from tests import needs
from tests.daemon import GPU_NODE, eventually
from tests.scheduler.fleet.rig import REHEARSE, fleet_in
from tests.shapes import shell
from tests.system.nested.rig import BARE_PATH, batch, output, output_of, running

pytestmark = pytest.mark.slow

SERVE_OPTIONS = ["--topology", GPU_NODE, "--nodes", 3]


@pytest.fixture
def daemon(daemon):
    """A rehearsal of three nodes, which each test must leave with all its resources free."""
    yield daemon
    daemon.cancel_all()
    assert daemon.jobs(state="active", tree=True) == []
    totals = daemon.resources()["totals"]
    assert (totals["cores"]["free"], totals["gpus"]["free"]) == (120, 12)


@pytest.fixture
def flux(capfd, monkeypatch, tmp_path):
    """Runs the stand-in in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKERRY_URL", f"unix:{tmp_path}/none")

    def call(line):
        try:
            code = main(shlex.split(line))
        except SystemExit as exit:
            code = exit.code
        return code, *capfd.readouterr()

    return call


@pytest.fixture
def instance(daemon, flux, monkeypatch):
    """Two nodes with 4 cores and a GPU each, which `flux` reaches as the script would."""
    script = "echo $SKERRY_URL $SKERRY_TOKEN $SKERRY_JOB_TMPDIR; exec sleep 600"
    command = ["flux", "start", "sh", "-c", script]
    job = running(daemon, build(command, nodes=2, tasks=2, cores=4, gpus=1))
    values = eventually(lambda: daemon.stdout(job)).split()
    for name, value in zip(("URL", "TOKEN", "JOB_TMPDIR"), values, strict=True):
        monkeypatch.setenv(f"SKERRY_{name}", value)
    return job


def test_a_job_is_signaled_and_canceled_with_fluxs_options(daemon, flux, instance):
    job = flux("submit sh -c 'trap \"echo poked\" USR1; echo up; while :; do sleep 9; done'")[
        1
    ].strip()
    eventually(lambda: daemon.stdout(job))

    assert flux(f"job kill --signal=SIGUSR1 {job}") == (0, "", "")
    eventually(lambda: "poked" in daemon.stdout(job))
    assert flux(f"cancel -m 'it has saved' {job}") == (0, "", "")
    assert daemon.wait(job)["reason"]["message"].endswith(": it has saved")


def recorded(case):
    """A command line, and what Flux wrote for it."""
    index = needs.shared("flux-cli/index.tsv").read_text()
    line = dict(line.split("\t") for line in index.splitlines())[case]
    return line.removeprefix("flux "), anyones(needs.shared(f"flux-cli/{case}.json").read_text())


def anyones(text):
    """A jobspec, less what it has of its submitter."""
    jobspec = json.loads(text)
    options = jobspec["attributes"]["system"].setdefault("shell", {}).setdefault("options", {})
    for name in "rlimit", "umask":
        options.pop(name, None)
    return jobspec


@pytest.mark.parametrize(("case", "tasks"), [("batch_script", 2), ("batch_directives", 4)])
def test_a_jobspec_from_flux_batch_runs_unchanged(daemon, tmp_path, case, tasks):
    jobspec = json.loads(needs.shared(f"flux-cli/{case}.json").read_text())
    jobspec["attributes"]["system"]["cwd"] = str(tmp_path)

    job = daemon.wait(daemon.submit(jobspec))

    printed = (tmp_path / f"flux-{job['id']}.out").read_text().split()
    assert (job["result"], printed[-tasks:]) == ("COMPLETED", [os.uname().nodename] * tasks)
    assert [each["ntasks"] for each in daemon.jobs(instance=job["id"])] == [tasks]


def test_a_flux_start_that_would_wait_for_a_terminal_is_refused(daemon):
    jobspec = needs.shared("jobspecs/valid/rfc25.use_case_1.1.yaml").read_bytes()
    refusal = daemon.http.post("/v1/jobs", content=jobspec)
    assert (refusal.status_code, "needs a script" in refusal.text) == (422, True)


def test_flux_is_on_the_path_of_flux_instances_and_their_jobs_alone(daemon, tmp_path):
    look = "command -v flux || echo none"
    (tmp_path / "flux").write_text("#!/bin/sh\necho the real one")
    (tmp_path / "flux").chmod(0o755)
    (tmp_path / "json.py").write_text("raise SystemExit('the job has a module of this name')")
    # As on another node, the directory that the job's PATH names is not there.
    elsewhere = "PATH=/tmp/no-such-job/.skerry-flux-bin:/usr/bin:/bin"
    script = f"flux mini run flux getattr size; flux run --env={elsewhere} flux getattr size"
    environment = {"PATH": f"{tmp_path}:{BARE_PATH}", "PYTHONPATH": str(tmp_path)}
    command = ["flux", "start", "sh", "-c", script]

    assert output(daemon, build(command, environment=environment, cwd=str(tmp_path))) == "1\n1\n"
    assert output_of(daemon, batch(daemon, look)) == "none\n"
    assert daemon.run(shell(look, environment={"PATH": BARE_PATH})) == "none\n"
    assert not shutil.which("flux", path=os.path.dirname(daemon.command[0]))  # noqa: PTH120


@pytest.mark.parametrize(
    "case",
    "N1 N2_n3_uneven tasks_per_node tasks_per_core cores gpus_per_node queue signal no_rlimits "  # noqa: SIM905
    "dependency".split(),
)
def test_run_and_submit_write_the_jobspec_that_flux_does(flux, case):
    line, expected = recorded(case)
    assert anyones(flux(line)[1]) == expected


@pytest.mark.parametrize("case", ["batch_script", "batch_directives", "batch_wrap"])
def test_batch_asks_for_what_flux_batch_does(flux, tmp_path, case):
    line, expected = recorded(case)
    system = expected["attributes"]["system"]
    (tmp_path / line.split()[-1]).write_text(system["files"]["script"]["data"])
    # The rest are for Flux's brokers; and Flux passes the wrapped words a second time.
    system["shell"]["options"] = {"output": system["shell"]["options"]["output"]}
    del expected["tasks"][0]["command"][3:]

    assert anyones(flux(line)[1]) == expected


def test_run_and_submit_give_flux_exit_codes(flux, instance):
    assert flux("run -N2 -n2 -l --env-remove='*' echo hi")[1] in (
        "0: hi\n1: hi\n",
        "1: hi\n0: hi\n",
    )
    assert flux("mini run sh -c 'exit 7'")[0] == 7
    assert flux("submit --quiet --cc=1-3 --wait sh -c 'exit {cc}'")[:2] == (3, "")
    assert flux("submit --quiet --cc=1-2 --watch echo {cc}") == (0, "1\n2\n", "")
    job = flux("mini submit sh -c 'echo out; exit 4'")[1].strip()
    assert flux(f"job status {job}") == (4, "", "")
    assert flux(f"job attach {job}")[:2] == (4, "out\n")
    code, _, message = flux("run -n9 true")
    assert (code, "can never run" in message) == (1, True)


def test_job_wait_hands_out_each_result_once(flux, instance):
    job = flux("submit --flags=waitable true")[1]
    assert flux("job wait") == (0, job, "")
    assert flux("job wait")[0] == 2
    flux("submit --flags=waitable --cc=0-1 sh -c 'exit {cc}'")
    assert [flux("job wait --all")[0] for _ in range(2)] == [1, 0]


def test_listings_have_flux_shape(daemon, flux, instance):
    done = flux("submit --wait --job-name=a-rather-long-name true")[1].strip()
    job = flux("submit -N1 -n1 -c3 -g1 sleep 600")[1].strip()
    waiting = flux("submit -N2 -t5 sleep 600")[1].strip()
    busy = daemon.job(job)["placement"][0]["node"]

    heading, *rows = flux("jobs -a")[1].splitlines()
    assert heading == needs.shared("flux-cli/outputs/flux-jobs-a.txt").read_text().split("\n")[0]
    assert [(row[:12].strip(), row[22:32], row[33:35]) for row in rows] == [
        (waiting, "sleep     ", " S"),
        (job, "sleep     ", " R"),
        (done, "a-rather-+", "CD"),
    ]
    assert flux("jobs -no '{id} {status}'")[1] == f"{waiting} SCHED\n{job} RUN\n"
    assert flux("jobs -Ano {id}")[1] == f"{waiting}\n{job}\n"
    assert flux("jobs -f completed -no '{returncode}'")[1] == "0\n"
    assert json.loads(flux(f"jobs --json {job}")[1])["nodelist"] == busy
    granted = json.loads(flux(f"job info {job} R")[1])["execution"]
    assert granted["R_lite"][0]["children"]["core"] == "0-2"
    assert json.loads(flux(f"job info {job} eventlog")[1].split("\n")[0])["name"] == "submit"

    heading, *rows = flux("resource list")[1].splitlines()
    recording = needs.shared("flux-cli/outputs/flux-resource-list.txt").read_text().splitlines()
    assert (heading, rows[2]) == (recording[0], recording[3])
    assert rows[1].split() == ["allocated", "1", "3", "1", busy]
    assert flux("resource list -s free -no '{ncores} {ngpus}'")[1] == "5 1\n"
    assert flux("resource info")[1] == "2 Nodes, 8 Cores, 2 GPUs\n"
    assert (flux("getattr size")[1], flux("getattr jobid")[1]) == ("2\n", f"{instance['id']}\n")

    assert flux("queue drain --timeout=0.05s")[0] == 1
    assert flux(f"cancel {job} {waiting}") == flux("queue drain") == (0, "", "")
    assert flux("jobs -n")[1] == ""


@pytest.mark.parametrize(
    ("line", "code", "named"),
    [
        ("kvs get a", 1, "`flux kvs` is not supported"),
        ("job raise f2", 1, "`flux job raise` is not supported"),
        ("mini alloc", 1, "`flux mini alloc` is not supported"),
        ("run --hostlist=a true", 2, "--hostlist"),
        ("run -n2 --tasks-per-node=2 true", 2, "cannot go with -n"),
        ("run", 2, "command is missing"),
        ("jobs -o cute", 2, "'cute' is not supported"),
    ],
)
def test_anything_else_is_refused_by_name(flux, line, code, named):
    outcome = flux(line)
    assert (outcome[0], outcome[1], named in outcome[2]) == (code, "", True), outcome


def test_a_job_on_an_agents_node_has_flux_too(tmp_path):
    (elsewhere := tmp_path / "tmp").mkdir()
    ask = "echo $SKERRY_NODE $CUDA_VISIBLE_DEVICES $(flux getattr size) $(command -v flux)"
    script = f"#flux: -N2 -n2 -g1 --output=out\nflux run -N2 -n2 -g1 sh -c '{ask}' | sort"
    with fleet_in(tmp_path, *REHEARSE) as fleet:
        fleet.join(["other"], *REHEARSE, env={"TMPDIR": str(elsewhere)})
        job = fleet.daemon.wait(batch(fleet.daemon, script))

    here, there = map(str.split, (tmp_path / "out").read_text().splitlines())
    assert job["result"] == "COMPLETED"
    assert (here[:3], there[:3]) == (["node0", "0", "2"], ["other", "0", "2"])
    assert there[3].startswith(str(elsewhere))
