"""How an instance ends, what it leaves on record, and that it outlives the daemon."""

import json

import pytest

from skerry.jobspec import build
from tests.daemon import GPU_NODE, eventually
from tests.shapes import PRINT_GPUS, SLEEP, shell
from tests.system.nested.rig import batch, inside, open_instance, output_of, running

pytestmark = pytest.mark.slow


def gate(path):
    return f"until [ -e {path} ]; do sleep 0.02; done"


def test_a_cancel_ends_every_level_and_frees_the_grant_only_afterwards(daemon, tmp_path):
    top = open_instance(daemon, nodes=3)
    middle = open_instance(daemon, top, cores=1)
    linger = f"trap 'echo asked; {gate(tmp_path / 'go')}; exit' TERM; echo up; sleep 600 & wait"
    slow = running(daemon, shell(linger), middle)
    waiting = daemon.submit(build(SLEEP), **inside(middle))
    successor = daemon.submit(shell("true"))
    eventually(lambda: daemon.stdout(slow))

    daemon.cancel(top)

    eventually(lambda: "asked" in daemon.stdout(slow))
    assert daemon.wait(waiting)["t_run"] is None
    assert daemon.job(top)["state"] == "CLEANUP"
    assert daemon.job(successor)["state"] == "SCHED"
    late = daemon.http.post("/v1/jobs", params=inside(top), json=shell("true"))
    assert late.is_client_error, late.text
    (tmp_path / "go").touch()
    assert daemon.wait(successor)["t_run"] >= daemon.job(slow)["t_inactive"]
    assert {daemon.job(job)["result"] for job in (top, middle, slow, waiting)} == {"CANCELED"}
    assert top["id"] in daemon.job(middle)["reason"]["message"]


def test_the_scripts_end_is_the_instances_and_its_code_is_the_jobs(daemon):
    parent = daemon.wait(batch(daemon, "skerry submit sleep 600; exit 3"))

    child = daemon.job(daemon.stdout(parent).strip())
    assert (parent["result"], parent["exit_code"], parent["nested"]) == ("FAILED", 3, True)
    assert (child["result"], child["instance"]) == ("CANCELED", parent["id"])
    assert parent["id"] in child["reason"]["message"]
    (used,) = json.loads(daemon.cli("usage", "--json", "--instance", parent["id"]).stdout)["usage"]
    assert used["jobs"] == 1 and used["core_hours"] * 3600 < parent["t_inactive"] - parent["t_run"]


def test_a_job_cannot_wait_for_the_end_of_an_instance_that_it_is_in(daemon):
    top = open_instance(daemon, cores=2)
    middle = open_instance(daemon, top, cores=1)

    def submit(scheme, owner):
        short = {"command": ["true"], "dependencies": [f"{scheme}:{owner['id']}"]}
        return daemon.http.post("/v1/jobs", params=inside(middle), json=short)

    for owner in top, middle:
        assert f"inside the instance of {owner['id']}" in submit("afterany", owner).json()["detail"]
    assert daemon.wait(submit("afterstart", top).json())["result"] == "COMPLETED"


def test_a_preempted_script_loses_its_jobs_and_starts_again_in_a_new_instance(daemon):
    sweep = batch(daemon, "skerry run sleep 600", "-N3", "--urgency=4", "--preemptible-after=0")
    (first,) = eventually(lambda: daemon.jobs(instance=sweep, state="running"))

    urgent = daemon.wait(daemon.submit(shell("true")))

    assert urgent["t_run"] >= daemon.job(first)["t_inactive"]
    (second,) = eventually(lambda: daemon.jobs(instance=sweep, state="running"))
    assert (second["id"] != first["id"], daemon.job(sweep)["attempt"]) == (True, 2)


def test_each_shell_can_ask_for_its_instance_and_the_tree_stays_on_record(daemon):
    inner = "skerry run --job-name=leaf skerry instance --json"
    script = f'id=$(skerry batch --job-name=inner --wrap "{inner}"); skerry logs -f $id'
    outer = batch(daemon, script, "-t1h", "--job-name=outer")

    asked = json.loads(output_of(daemon, outer))

    (middle,) = daemon.jobs(instance=outer)
    (leaf,) = daemon.jobs(instance=middle["id"])
    assert (asked["id"], asked["name"], asked["depth"]) == (middle["id"], "inner", 2)
    assert asked["path"] == [outer, middle["id"]]
    assert abs(asked["expiration"] - daemon.job(outer)["expiration"]) < 1
    assert daemon.cli("instance").stdout.split()[:6] == "instance the top one depth 0".split()  # noqa: SIM905
    assert daemon.jobs(limit=1)[0]["id"] == outer
    expected = [outer, f"  {middle['id']}", f"    {leaf['id']}"]
    for selection in [outer], ["--limit=1"]:
        _, *rows, _, _ = daemon.cli("jobs", "--tree", *selection).stdout.splitlines()
        assert [row[: len(start)] for row, start in zip(rows, expected, strict=True)] == expected
    listed = json.loads(daemon.cli("jobs", "--json", "--tree", "--instance", outer).stdout)["jobs"]
    assert [job["instance"] for job in listed] == [middle["id"], outer]
    assert f"nested jobs  {middle['id']} completed" in daemon.cli("show", outer).stdout


def test_an_instance_is_reached_from_outside_by_its_jobs_id(daemon):
    owner = open_instance(daemon, cores=2, gpus=1)
    plain = running(daemon, build(SLEEP))

    job = daemon.cli("submit", "--instance", owner["id"], "sleep", "600").stdout.strip()

    assert daemon.job(job)["instance"] == owner["id"]
    assert "1 of 2 cores free" in daemon.cli("resources", "--instance", owner["id"]).stdout
    assert "canceled 1 job" in daemon.cli("cancel", "--all", "--instance", owner["id"]).stderr
    assert (daemon.wait(job)["result"], daemon.job(plain)["state"]) == ("CANCELED", "RUN")
    refusal = daemon.cli("submit", "--instance", plain["id"], "true")
    assert (refusal.returncode, plain["id"] in refusal.stderr) == (1, True)


def test_running_and_waiting_jobs_go_on_after_the_daemon_is_killed(serve, tmp_path):
    daemon = serve("--topology", GPU_NODE)
    running(daemon, build(SLEEP, gpus=2))
    task = f"{PRINT_GPUS}; {gate(tmp_path / 'go')}"
    inner = tmp_path / "inner.sh"
    inner.write_text(f"skerry run --cc=1-3 -g1 sh -c '{task}'")
    outer = batch(daemon, f"skerry logs -f $(skerry batch -c3 -g2 {inner})", "-c4", "-g2")

    def states():
        return [job["state"] for job in daemon.jobs(name="sh", tree=True)]

    eventually(lambda: states() == ["SCHED", "RUN", "RUN"] and daemon.stdout(outer))
    before = daemon.jobs(tree=True)

    daemon.restart(kill=True)

    after = daemon.jobs(tree=True)
    for key in "id", "state", "instance", "placement":
        assert [job[key] for job in after] == [job[key] for job in before]
    assert daemon.resources()["totals"]["gpus"]["free"] == 0
    (tmp_path / "go").touch()
    first, second, third = output_of(daemon, outer).split()
    assert ({first, second}, third in (first, second)) == ({"2", "3"}, True)
    assert daemon.resources()["totals"]["gpus"]["free"] == 2
