"""The commands that ask a daemon one thing, against a rehearsal that starts no processes."""

import json

import pytest

from tests.daemon import GPU_NODE

SERVE_OPTIONS = ["--topology", GPU_NODE, "--nodes", "2", "--exec", "none"]
HOSTILE = "a\x1b[2J\r\n\x9b\u202eb"
ESCAPED = r"a\x1b[2J\r\n\x9b\u202eb"


@pytest.fixture
def submit(daemon, skerry):
    def ids(*options):
        outcome = skerry("submit", *options, "simulate")
        assert outcome.returncode == 0, outcome.stderr
        return outcome.stdout.split()

    return ids


def listed(outcome):
    return [job["id"] for job in json.loads(outcome.stdout)["jobs"]]


def test_submit_prints_only_ids_and_keeps_warnings_for_stderr(daemon, skerry):
    for copies in [], ["--cc=4-6"]:
        outcome = skerry(
            "submit", *copies, "--tag=a", "--tag=b c", "--urgency=3", "-o", "mpi=x", "true"
        )
        newest = daemon.jobs(limit=3 if copies else 1)
        assert outcome.stdout == "".join(f"{job['id']}\n" for job in reversed(newest))
        assert outcome.stderr.startswith("skerry: warning: /attributes/system/shell/options/mpi")
        assert (newest[0]["tags"], newest[0]["urgency"]) == (["a", "b c"], 3)


def test_submit_reads_a_jobspec_from_stdin(daemon):
    job = daemon.cli("submit", "-f", "-", input="command: [piped]").stdout.strip()
    assert daemon.job(job)["name"] == "piped"


def test_copies_are_submitted_all_or_none(daemon, skerry):
    outcome = skerry("submit", "--cc=3-5", "--tag=none", "-g{cc}", "true")
    assert (outcome.returncode, outcome.stdout, daemon.jobs(tag="none")) == (1, "", [])
    assert "can never run here" in outcome.stderr


def test_jobs_show_and_why_agree_on_what_runs_and_what_waits(daemon, skerry, submit):
    (done,) = submit()
    daemon.wait(done)
    (running,) = submit("-t10", "-N2", "-n2", "-g4", "--job-name=holder")
    (waiting,) = submit("-t10", "-g1")
    reason = daemon.job(waiting)["reason"]["message"]

    heading, *rows, _, notice = skerry("jobs", "--limit=3").stdout.splitlines()
    assert heading.split() == ["ID", "USER", "NAME", "STATE", "TASKS", "NODES", "TIME", "INFO"]
    assert [(row.split()[0], row.split()[3]) for row in rows] == [
        (waiting, "SCHED"),
        (running, "RUN"),
        (done, "COMPLETED"),
    ]
    assert reason in rows[0]
    assert rows[1].endswith("node[0-1]")
    assert notice.startswith("Rehearsal")

    assert skerry("why", waiting).stdout.startswith(f"{waiting} waits: {reason}")
    assert skerry("why", running).stdout == f"{running} is running on node[0-1]\n"
    assert json.loads(skerry("why", "--json", waiting).stdout)["reason"]["message"] == reason

    shown = dict(
        map(str.strip, line.split("  ", 1)) for line in skerry("show", running).stdout.splitlines()
    )
    assert (shown["name"], shown["time limit"], shown["command"]) == ("holder", "10m", "simulate")
    assert shown["placement"].startswith("node")
    assert "GPU 3" in shown["placement"]
    assert json.loads(skerry("show", "--json", running).stdout) == daemon.job(running)
    assert json.loads(skerry("show", "--R", running).stdout)["execution"]["nodelist"] == [
        "node[0-1]"
    ]
    assert json.loads(skerry("show", "--jobspec", running).stdout)["version"] == 1
    assert json.loads(skerry("show", "--eventlog", done).stdout.splitlines()[-1])["name"] == "clean"


def test_jobs_filters_and_pages(daemon, skerry, submit):
    many = submit("--cc=1-1100", "--tag=many")
    daemon.wait(many[-1])
    named = submit("-t10", "--job-name=a&b=c")

    assert listed(skerry("jobs", "--json", "--limit=0", "--tag=many")) == many[::-1]
    assert listed(skerry("jobs", "--json", "--limit=1050", "--tag=many")) == many[:49:-1]
    assert listed(skerry("jobs", "--json", "--state=running")) == named
    assert listed(skerry("jobs", "--json", "--name=a&b=c")) == named
    assert listed(skerry("jobs", "--json", many[0], many[7])) == [many[7], many[0]]
    (canceled,) = submit("--urgency=hold", "--tag=many")
    daemon.cancel(canceled)
    assert listed(skerry("jobs", "--json", "--tag=many", "--state=CANCELED,failed")) == [canceled]
    two = skerry("jobs", "--json", "--limit=2", "--state=completed,run")
    assert (listed(two), json.loads(two.stdout)["next"]) == ([*named, many[-1]], many[-1])
    assert "these are the newest 100" in skerry("jobs").stderr
    assert "did you mean 'running'?" in skerry("jobs", "--state=runing").stderr


def test_other_peoples_text_cannot_drive_the_terminal(daemon, skerry):
    job = daemon.submit({"command": [f"/bin/{HOSTILE}"], "duration": 60}, tag=HOSTILE)["id"]
    outcomes = [skerry("drain", "node1", HOSTILE), skerry("resources")]
    outcomes += [skerry("jobs"), skerry("show", job)]

    for outcome in outcomes:
        assert ESCAPED in outcome.stdout
        assert outcome.stdout.replace("\n", "").isprintable()


def test_cancel_goes_on_past_an_unknown_id(daemon, skerry, submit):
    (job,) = submit("-t10")
    outcome = skerry("cancel", "f2", job)
    assert (outcome.returncode, outcome.stderr) == (1, "skerry: there is no job 'f2'\n")
    assert daemon.wait(job)["result"] == "CANCELED"


def test_cancel_all_lets_no_waiting_job_start(daemon, skerry, submit):
    (other,) = submit("-t10")
    jobs = submit("-t10", "-g4", "--cc=1-5", "--tag=sweep")
    assert skerry("cancel", "--all", "--tag=sweep").stderr == "skerry: canceled 5 jobs\n"

    assert [daemon.wait(job)["t_run"] is None for job in jobs] == [False] * 2 + [True] * 3
    assert daemon.job(other)["state"] == "RUN"


def test_wait_fails_unless_every_job_completed(daemon, skerry, submit):
    (quick,) = submit("-t", "0.1s")
    (held,) = submit("--urgency=hold")

    assert skerry("wait", quick) == (0, "", "")
    assert skerry("wait", "--timeout=0.05s", quick, held).returncode == 124
    assert "there is no job" in skerry("wait", held, "f2").stderr
    daemon.cancel(held)
    outcome = skerry("wait", "--json", quick, held)
    assert (outcome.returncode, listed(outcome)) == (1, [quick, held])
    assert outcome.stderr.startswith(f"skerry: {held} was canceled")


def test_fit_succeeds_only_if_all_fit_together(daemon, skerry, tmp_path):
    (tmp_path / "big.yaml").write_text("{command: [a], cores: 24}")
    (tmp_path / "never.yaml").write_text("{command: [a], gpus: 5}")
    before = daemon.jobs(limit=1)

    two = skerry("fit", "big.yaml", "big.yaml")
    assert (two.returncode, two.stdout.splitlines()[-1]) == (0, "These can run together now.")
    assert "node1: 1 task, cores " in two.stdout
    three = skerry("fit", "big.yaml", "big.yaml", "big.yaml", "never.yaml")
    statuses = [line.split()[1] for line in three.stdout.splitlines()[:-1]]
    assert (three.returncode, statuses) == (1, ["fits", "fits", "busy", "unsatisfiable"])
    assert json.loads(skerry("fit", "--json", "never.yaml").stdout)["fits"] is False
    assert "it is held" in skerry("fit", "--urgency", "hold", "big.yaml").stdout
    assert "no one node has room" in skerry("fit", "--same-node", "big.yaml", "big.yaml").stdout
    assert daemon.jobs(limit=1) == before


def test_drain_takes_a_hostlist_and_changes_nothing_if_a_name_is_wrong(daemon, skerry):
    def states():
        return [node["state"] for node in daemon.resources()["nodes"]]

    assert "no such node: node[2-3]" in skerry("drain", "node[0-3]").stderr
    assert states() == ["up", "up"]
    assert skerry("drain", "node[0-1]", "bad", "fan").stdout == "node[0-1] drained: bad fan\n"
    assert skerry("undrain", "node0").stdout == "node0 up\n"
    assert states() == ["up", "drained"]
    assert "drained: bad fan (node1)" in skerry("resources").stdout


def test_resources_is_the_same_listing_in_every_form(daemon, skerry):
    totals, tables = daemon.get("/v1/resources", format="text").text.split("\n\n", 1)
    assert skerry("resources").stdout.startswith(totals)
    assert skerry("resources").stdout.endswith(tables)
    assert json.loads(skerry("resources", "--json").stdout) == daemon.resources()
    assert json.loads(skerry("resources", "--format=R").stdout)["version"] == 1


@pytest.mark.parametrize("command", ["wait", "cancel", "hold", "release", "update --urgency=3"])
def test_a_selection_that_matches_nothing_is_an_error(daemon, skerry, submit, command):
    (job,) = submit("--urgency=hold", "--tag=sweep", "--job-name=train")

    for wrong in (
        "--tag=swep",
        "--name=trian",
        "--tag=",
        "--tag=swep --state=held",
        "--all --user=x",
    ):
        outcome = skerry(*command.split(), *wrong.split())
        assert (outcome.returncode, outcome.stderr.count("\n")) == (1, 1), (wrong, outcome)
    assert "matches --name 'trian'" in skerry(*command.split(), "--name=trian").stderr
    assert "did you mean 'held'" in skerry(*command.split(), "--state=hled").stderr
    assert (daemon.job(job)["state"], daemon.job(job)["urgency"]) == ("SCHED", 0)
    daemon.cancel(job)
    assert skerry(*command.split(), "--all").returncode == 0


def test_an_action_that_can_do_nothing_to_its_jobs_is_an_error(daemon, skerry, submit):
    (running,) = submit("-t10", "-N2", "--tag=runs")
    (waiting,) = submit("-t10", "--tag=waits")

    for job in running, waiting:
        assert skerry("release", job) == (1, "", f"skerry: job {job} is not held\n")
    assert skerry("release", "--tag=waits").stderr.endswith("matches --tag 'waits' is held\n")
    assert skerry("hold", "--tag=runs").returncode == 1
    assert skerry("jobs", running, "f2") == (1, "", "skerry: there is no job 'f2'\n")
    daemon.cancel(waiting)
    assert skerry("cancel", "--state=canceled").returncode == 1
    assert skerry("cancel", "--tag=waits") == (0, "", "skerry: canceled 0 jobs\n")


def test_a_state_or_a_result_selects_jobs(daemon, skerry, submit):
    (done,) = submit("--tag=mixed")
    daemon.wait(done)
    running, waiting, held = submit("-t10", "-N2", "--cc=1-3", "--tag=mixed")
    skerry("hold", held)

    assert [job["id"] for job in daemon.jobs(state="held")] == [held]
    assert skerry("update", "--state=held", "-t1").stderr == "skerry: updated 1 job\n"
    assert skerry("cancel", "--state=pending").stderr == "skerry: canceled 2 jobs\n"
    assert skerry("cancel", "--state=pending").returncode == 0
    assert daemon.job(running)["state"] == "RUN"
    assert skerry("wait", "--tag=mixed", "--state=completed") == (0, "", "")
    outcome = skerry("wait", "--json", "--tag=mixed", "--state=canceled,failed")
    assert (outcome.returncode, listed(outcome)) == (1, [waiting, held])
    assert [job["id"] for job in daemon.jobs(tag="mixed", state="completed")] == [done]
