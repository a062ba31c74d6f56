"""What becomes of the jobs that a batch script leaves behind, and of the script's own job."""

import json
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from skerry.jobspec import build
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.scheduler.fleet.rig import REHEARSE, fleet_in, is_alive
from tests.shapes import SLEEP, shell
from tests.system.nested.rig import batch, inside, running

pytestmark = pytest.mark.slow

IDLE = 'while [ "$(skerry jobs --state=active | grep -c ^f)" != 0 ]; do :; done'


def gate(path):
    return f"until [ -e {path} ]; do sleep 0.02; done"


def awaiting(daemon, owner):
    """The owner's reason, once its script has ended."""
    reason = eventually(lambda: daemon.job(owner)["reason"])
    assert (reason["code"], daemon.job(owner)["state"]) == ("awaiting_jobs", "RUN"), reason
    return reason


def with_script(daemon, tmp_path, **more):
    """An instance whose script exits when the function that comes with it is called."""
    short = {"command": ["sh", "-c", gate(tmp_path / "exit")], "cores": 4, "nested": True, **more}
    return running(daemon, short), (tmp_path / "exit").touch


def stderr(daemon, job):
    return daemon.get(f"/v1/jobs/{job}/stderr").text


def test_the_jobs_that_a_script_leaves_finish_and_still_have_its_files(daemon, tmp_path):
    later = f"{gate(tmp_path / 'go')}; skerry submit cat $SKERRY_JOB_TMPDIR/input"
    script = f'echo kept > $SKERRY_JOB_TMPDIR/input; skerry submit sh -c "{later}"'
    inner = tmp_path / "inner.sh"
    inner.write_text(script)
    outer = batch(daemon, f"skerry batch {inner}")

    assert awaiting(daemon, outer)["jobs"] == 1
    (middle,) = daemon.jobs(instance=outer)
    awaiting(daemon, middle)
    (tmp_path / "go").touch()

    assert (daemon.wait(outer)["result"], daemon.job(outer)["warnings"]) == ("COMPLETED", [])
    last, _ = daemon.jobs(instance=middle["id"])
    assert daemon.stdout(last) == "kept\n"


def test_a_failure_fails_the_script_at_any_depth_and_says_which_and_why(daemon, tmp_path):
    inner = tmp_path / "inner.sh"
    inner.write_text("skerry submit --job-name=early sh -c 'exit 3'; skerry submit sleep 0.2")

    outer = daemon.wait(batch(daemon, f"skerry batch {inner}", "-c2"))

    (middle,) = daemon.jobs(instance=outer["id"])
    slow, early = daemon.jobs(instance=middle["id"])
    assert slow["result"] == "COMPLETED"
    for job in middle, outer:
        assert (job["result"], job["exit_code"]) == ("FAILED", 3)
        assert (
            f"{early['id']} (early) failed: a task exited with code 3" in job["reason"]["message"]
        )
    assert (outer["reason"]["code"], outer["reason"]["job"]) == ("jobs_failed", middle["id"])


def test_what_the_script_has_dealt_with_does_not_fail_it(daemon):
    script = """
        service=$(skerry submit sleep 600)
        skerry run false
        skerry submit --dependency=afternotok:$(skerry submit true) echo cleaning up
        skerry cancel $service
        skerry wait --all || exit 9
        skerry wait $(skerry submit --tag=flaky false) || skerry acknowledge --tag=flaky
        skerry submit --tag=last skerry wait --tag=last
    """

    owner = daemon.wait(batch(daemon, script, "-c2"))

    assert owner["result"] == "COMPLETED", (owner["reason"], stderr(daemon, owner["id"]))


def test_a_script_that_only_looks_at_a_failure_still_fails(daemon):
    script = """
        job=$(skerry submit sh -c 'exit 3')
        skerry events $job; skerry show $job; skerry jobs $job
        echo done
    """

    owner = daemon.wait(batch(daemon, script))

    assert (owner["exit_code"], owner["reason"]["code"]) == (3, "jobs_failed")


def test_a_script_that_has_waited_for_a_failure_decides_for_itself(daemon):
    program = (
        "from skerry.api import *; c = Client(); c.wait(c.submit(build(['false'])));"
        "c.wait_all(c.submit_copies(build(['false']), 2)); Executor().submit(['false']).exception()"
    )
    script = f"""
        skerry submit sh -c 'exit 4'; {IDLE}; skerry wait --all; echo all $?
        skerry wait $(skerry submit sh -c 'exit 5'); echo one $?
        skerry wait --all; echo again $?
        {sys.executable} -c "{program}"
    """

    owner = daemon.wait(batch(daemon, script))

    assert owner["result"] == "COMPLETED", (owner["reason"], stderr(daemon, owner["id"]))
    assert daemon.stdout(owner).splitlines()[1:] == ["all 4", "one 5", "again 5"]


def test_a_wait_from_outside_keeps_no_failure_from_the_script(daemon, tmp_path):
    owner, end_script = with_script(daemon, tmp_path)
    job = daemon.submit(shell("exit 3"), **inside(owner))

    assert daemon.cli("wait", "--instance", owner["id"], job["id"]).returncode == 3
    end_script()

    assert daemon.wait(owner)["reason"]["code"] == "jobs_failed"


def test_wait_all_counts_the_failures_before_it_but_for_those_of_run(daemon):
    script = f"skerry run sh -c 'exit 7'; skerry submit sh -c 'exit 3'; {IDLE}; skerry wait --all"

    owner = daemon.wait(batch(daemon, script))

    submitted, run = daemon.jobs(instance=owner["id"])
    assert (owner["exit_code"], owner["reason"]["code"]) == (3, "exit")
    told = stderr(daemon, owner["id"])
    assert f"skerry: {submitted['id']} failed: a task exited with code 3" in told
    assert told.count(run["id"]) == 1


def test_wait_all_counts_them_too_if_the_instance_ends_with_its_last_job(daemon, tmp_path):
    owner, end_script = with_script(daemon, tmp_path)
    daemon.wait(daemon.submit(shell("exit 3"), **inside(owner)))
    warned = build(["sh", "-c", gate(tmp_path / "go")], shell_options={"site.flag": 1})
    running(daemon, warned, owner)
    end_script()
    awaiting(daemon, owner)

    command = [*daemon.command, "wait", "--all", "--instance", owner["id"]]
    with subprocess.Popen(command, env=daemon.env, stderr=subprocess.PIPE, text=True) as waiting:
        assert "warning" in waiting.stderr.readline()  # So the wait has begun.
        (tmp_path / "go").touch()
        assert "exited with code 3" in waiting.stderr.read()
    assert waiting.returncode == 3


def test_a_held_job_is_awaited_and_named_and_a_cancel_from_outside_counts(daemon, tmp_path):
    owner, end_script = with_script(daemon, tmp_path)
    held = daemon.submit(shell("true"), urgency=0, **inside(owner))
    after = {"command": ["true"], "dependencies": [f"afterany:{held['id']}"]}
    dependant = daemon.submit(after, **inside(owner))
    end_script()

    message = awaiting(daemon, owner)["message"]
    assert f"2 jobs; none runs, and {held['id']} waits: it is held" in message
    daemon.cancel(held)

    ended = daemon.wait(owner)
    assert (ended["result"], daemon.job(dependant)["result"]) == ("FAILED", "COMPLETED")
    assert f"{held['id']} (sh) was canceled" in ended["reason"]["message"]


@pytest.mark.parametrize("limit", [0, 600])
def test_the_time_limit_ends_the_wait(daemon, limit):
    owner = daemon.submit({"command": ["sleep", "0.5"], "nested": True, "duration": 1.5})
    job = daemon.submit(build(SLEEP, duration=limit), **inside(owner))

    assert [daemon.wait(each)["result"] for each in (owner, job)] == ["TIMEOUT"] * 2


def test_a_run_in_the_background_is_awaited_and_cannot_hide_the_time_limit(daemon):
    script = "skerry run sleep 600 & until skerry jobs --state=running | grep -q ^f; do :; done"

    assert daemon.wait(batch(daemon, script, "-t3s"))["result"] == "TIMEOUT"


def test_a_retry_begins_with_no_failures(daemon):
    script = 'skerry submit test "$SKERRY_JOB_ATTEMPT" = 2'

    owner = daemon.wait(batch(daemon, script, "--retries=1", "--retry-delay=0"))

    assert (owner["result"], owner["attempt"]) == ("COMPLETED", 2)


@pytest.mark.parametrize(
    ("script", "options", "result"),
    [("", ["--no-wait"], "COMPLETED"), ("exit 3", [], "FAILED"), ("# flux: -n1", [], "COMPLETED")],
)
def test_other_scripts_cancel_their_jobs_and_say_so(daemon, tmp_path, script, options, result):
    output, where = tmp_path / "output", [f"--cwd={tmp_path}", "--output=output"]

    owner = daemon.wait(batch(daemon, f"skerry submit sleep 600\n{script}", *where, *options))

    (job,) = daemon.jobs(instance=owner["id"])
    assert (owner["result"], job["result"]) == (result, "CANCELED")
    (warning,) = owner["warnings"]
    assert f"1 job was canceled: {job['id']} (sleep)" in warning
    assert f"skerry: {warning}\n" in output.read_text()


def test_kept_output_says_what_was_canceled_too_and_a_directive_can_ask_for_that(daemon):
    script = "# skerry: --no-wait\nskerry submit sleep 600; printf end >&2"
    owner = daemon.wait(batch(daemon, script))

    assert stderr(daemon, owner["id"]) == f"end\nskerry: {owner['warnings'][0]}\n"


def test_the_wait_and_the_failures_outlast_the_daemon_and_the_records(serve, tmp_path):
    daemon = serve("--topology", GPU_NODE)
    owner, end_script = with_script(daemon, tmp_path)
    failed, excused = (daemon.wait(daemon.submit(shell("exit 3"), **inside(owner))) for _ in "ab")
    daemon.http.post(f"/v1/jobs/{excused['id']}/acknowledge")
    last = running(daemon, shell(gate(tmp_path / "go")), owner)
    end_script()
    awaiting(daemon, owner)

    daemon.restart("--topology", GPU_NODE, "--keep-jobs", 1, kill=True)

    awaiting(daemon, owner)
    eventually(lambda: daemon.http.get(f"/v1/jobs/{failed['id']}").status_code == 404)
    (tmp_path / "go").touch()
    reason = daemon.wait(owner)["reason"]
    assert (reason["job"], reason["failed"]) == (failed["id"], 1)
    assert daemon.job(last)["result"] == "COMPLETED"


def test_a_script_that_ends_in_time_completes_though_the_daemon_is_away(serve, tmp_path):
    daemon = serve("--topology", GPU_NODE)
    owner, end_script = with_script(daemon, tmp_path, duration=2)
    shepherd = daemon.shepherd()
    daemon.stop(kill=True)

    end_script()
    eventually(lambda: daemon.shepherd() != shepherd)  # It leaves when it has no job.

    assert daemon.start().wait(owner)["result"] == "COMPLETED"


def test_on_an_agent_the_wait_ends_with_the_jobs_or_with_the_node(tmp_path):
    impatient = "--head", "--node-timeout", "1.5s", "--node-grace", "1.5s"
    with fleet_in(tmp_path, *impatient) as fleet:
        daemon, (agent,) = fleet.daemon, fleet.join(["n1"], *REHEARSE)
        lucky, doomed = (batch(daemon, "skerry submit --urgency=hold true") for _ in "ab")
        for owner in lucky, doomed:
            awaiting(daemon, owner)

        assert daemon.cli("release", "--all", "--instance", lucky).returncode == 0
        assert daemon.wait(lucky)["result"] == "COMPLETED"

        agent.process.send_signal(signal.SIGSTOP)
        assert daemon.wait(doomed)["reason"]["code"] == "node_lost"

        # The node keeps the script's files for the instance's jobs, until it hears of their end.
        shepherd = json.loads((agent.state / "shepherd" / "address").read_text())["pid"]
        agent.process.send_signal(signal.SIGCONT)
        agent.until("up")
        agent.stop()
        eventually(lambda: not is_alive(shepherd))


def test_a_script_that_no_daemon_knows_of_waits_for_nobody(serve, tmp_path):
    daemon = serve("--topology", GPU_NODE)
    restored = Daemon(tmp_path, ["--topology", GPU_NODE])
    restored.state.mkdir()
    assert daemon.cli("backup", restored.state / "skerry.db").returncode == 0
    awaiting(daemon, batch(daemon, "skerry submit --urgency=hold true"))
    daemon.stop()

    with closing(restored.start()):
        assert restored.run(shell("echo free")) == "free\n"
