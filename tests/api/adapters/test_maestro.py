"""Studies run by the real Maestro."""

import csv
import os
import re
import signal

from tests import needs
from tests.api.adapters.user import AWKWARD, study
from tests.daemon import EXAMPLES, eventually

pytestmark = needs.maestro

MAESTRO_RUN = "maestro", "run", "-y", "-s", 1, "-o", "out"
WHERE = "sh -c 'echo $SKERRY_NODE $SKERRY_JOB_SIZE $CUDA_VISIBLE_DEVICES'"


def states(user):
    status = user.directory / "out/status.csv"
    rows = csv.DictReader(status.read_text().splitlines() if status.exists() else [])
    return {row["Step Name"]: row["State"] for row in rows}


def test_the_example_runs_to_its_end_under_the_detached_conductor(user):
    user.run(*MAESTRO_RUN, EXAMPLES / "workflows/study.yaml")

    eventually(lambda: list(states(user).values()) == ["FINISHED"] * 4, 90)
    lines = user.read("out/simulate/T.300/result.txt").splitlines()
    assert len(set(lines)) == 2
    assert all(line.startswith("a system at 300 K on GPU ") and "," not in line for line in lines)


def test_steps_get_what_they_ask_for_and_the_launcher_uses_it(user):
    wide = {"nodes": "$(N)", "procs": 4, "cores per task": 3, "gpus": 1, "walltime": "1:30:00"}
    steps = {
        "wide": {
            "cmd": f"echo once\n$(LAUNCHER) {WHERE} >all\n$(LAUNCHER)[1n,2p] {WHERE} [x] >some",
            "priority": "low",
            **wide,
        },
        "loose": {"cmd": f"$(LAUNCHER)[2p] {WHERE}", "procs": 3, "gpus": 1, "priority": 0.5},
        "flat": {"cmd": f"$(LAUNCHER) {WHERE}", "procs": 2, "nested": False, "walltime": 2},
        "whole": {"cmd": f"$(LAUNCHER) {WHERE}", "nodes": 1},
        AWKWARD.replace("$", ""): {"cmd": "echo said >&2", "procs": 1},
        "local": {"cmd": "echo ${SKERRY_JOB_ID-here} >where"},
    }
    user.run(*MAESTRO_RUN, "-fg", study(user, steps, {"N": 2}, queue="special"))

    [job] = user.jobs("wide_N.2")
    assert user.amounts(job) == {"node": 2, "slot": 2, "core": 3, "gpu": 1}
    assert (job["nested"], job["urgency"], user.system(job)["duration"]) == (True, 9, 5400)
    assert job["queue"] == "special"
    assert user.read(f"out/wide/*/wide_N.2.{job['id']}.out") == "once\n"
    gpus = {part["node"]: ",".join(str(g["id"]) for g in part["gpus"]) for part in job["placement"]}
    expected = sorted([f"{node} 4 {ids}" for node, ids in gpus.items()] * 2)
    assert sorted(user.read("out/wide/*/all").splitlines()) == expected
    assert user.read("out/wide/*/some") in [f"{n} 2 {ids}\n" * 2 for n, ids in gpus.items()]

    [job] = user.jobs("loose")
    assert (user.amounts(job), job["urgency"]) == ({"slot": 3, "core": 1, "gpu": 1}, 16)
    assert len(user.read("out/loose/*.out").splitlines()) == 2

    [job] = user.jobs("flat")
    assert (job["nested"], user.system(job)["duration"]) == (False, 120)
    assert [line.split()[1:] for line in user.read("out/flat/*.out").splitlines()] == [
        ["2", "-1"]
    ] * 2

    assert user.read("out/whole/*.out").endswith(" 1 0,1,2,3\n")
    assert user.read("out/it*/*.err") == "said\n"
    assert user.read("out/local/where") == "here\n"


def test_a_time_without_quotes_is_no_number_of_minutes(user):
    limits = {"clock": "1:30:00", "minutes": 90, "unclear": "2:00", "alike": 120}
    steps = {name: {"cmd": "true", "procs": 1, "walltime": limits[name]} for name in limits}
    user.write(study(user, steps), re.sub("'([0-9:]+)'", r"\1", user.read("study.yaml")))

    log = user.run(*MAESTRO_RUN, "-fg", "study.yaml", code=2)

    assert {job["name"]: job["duration"] for job in user.jobs()} == {"clock": 5400, "minutes": 5400}
    assert "YAML reads 2:00 as 120" in log


def test_a_misspelt_setting_submits_nothing(user):
    misspelt = study(user, {"step": {"cmd": "true", "procs": 1}}, qeue="special")

    assert "did you mean 'queue'" in user.run(*MAESTRO_RUN, "-fg", misspelt, code=2)
    assert not user.jobs()


def test_a_timeout_restarts_and_a_refusal_or_failure_says_why(user):
    steps = {
        "slow": {"cmd": "sleep 100", "restart": "echo again", "procs": 1, "walltime": "0.5s"},
        "huge": {"cmd": "true", "nodes": 1, "procs": 1, "gpus": 5},
        "garbled": {"cmd": "true", "procs": 1, "walltime": "soon"},
        "failing": {"cmd": "exit 7", "procs": 1, "reservation": "mine"},
        "after": {"cmd": "true", "procs": 1, "depends": ["failing"]},
    }
    log = user.run(*MAESTRO_RUN, "-fg", study(user, steps), code=2)

    assert states(user) == dict.fromkeys(steps, "FAILED") | {"slow": "FINISHED"}
    first, second = user.jobs("slow")
    assert (first["result"], second["result"]) == ("TIMEOUT", "COMPLETED")
    assert user.read(f"out/slow/slow.{second['id']}.out") == "again\n"
    [failed] = user.jobs("failing")
    assert f"{failed['id']} failed: {failed['reason']['message']}" in log
    assert "Step 'huge' was not submitted" in log and "needs 5 GPUs" in log
    assert "'soon' is not a time limit" in log
    assert "'reservation' has no effect" in log


def test_a_study_outlives_the_daemon_and_a_lost_job_and_cancel_ends_it(user):
    steps = {
        "first": {"cmd": "until [ -e ../../go ]; do sleep 0.05; done", "procs": 1},
        "second": {"cmd": "$(LAUNCHER) sleep 100", "procs": 1, "depends": ["first"]},
    }
    user.env["SKERRY_TOKEN"] = user.daemon.token
    user.env["XDG_RUNTIME_DIR"] = str(user.directory)  # so that only `url` leads to the daemon
    maestro = user.start(*MAESTRO_RUN, "-fg", study(user, steps, url=user.daemon.url))
    user.running("first")

    user.daemon.stop(kill=True)
    user.write("go", "")
    assert any("trying again" in line for line in maestro.stdout)
    user.daemon.start()
    user.running("sleep")
    os.kill(user.daemon.shepherd(), signal.SIGKILL)
    user.sees("sleep", "state", ["INACTIVE", "RUN"])
    user.run("sh", "-c", "yes | maestro cancel out")

    user.finish(maestro, code=3)
    assert states(user) == {"first": "FINISHED", "second": "CANCELLED"}
    assert [job["result"] for job in user.jobs("second")] == ["FAILED", "CANCELED"]
    assert user.jobs("sleep")[-1]["result"] == "CANCELED"
