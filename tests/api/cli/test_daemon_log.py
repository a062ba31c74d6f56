import json
import logging
import sys

import pytest

from skerry.api.cli.daemon_log import EscapingFormatter, JsonFormatter
from tests.api.rig import MIG_CLUSTER, hold, scrape, token
from tests.daemon import eventually
from tests.scheduler.fleet.rig import REHEARSE, SECRET, fleet_in

pytestmark = pytest.mark.slow

SERVE_OPTIONS = [MIG_CLUSTER]

HOSTILE = 'a\n{"level": "error"} \x1b[2J\u202e" user=root'


def records(text, **wanted):
    lines = (json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{"))
    return [line for line in lines if wanted.items() <= line.items()]


def test_a_jobs_life_is_three_records_with_fields(daemon):
    job = daemon.wait(daemon.submit({"command": ["true"], "name": "step"}))
    eventually(lambda: records(daemon.log, job=job["id"], event="job_ended"))

    submitted, started, ended = records(daemon.log, job=job["id"])

    assert (submitted["level"], submitted["event"]) == ("debug", "job_submitted")
    assert started["node"] == job["placement"][0]["node"]
    expected = {"level": "info", "result": "COMPLETED", "job_name": "step", "queue": "batch"}
    assert (expected | {"user": job["user"]}).items() <= ended.items()


def test_a_users_text_stays_one_field_and_secrets_stay_out(daemon):
    reader = token(daemon, "read-only")
    daemon.http.get("/v1/jobs", headers=reader)
    secrets = {"command": ["train", "--key=s3cret"], "environment": {"KEY": "s3cret"}}
    daemon.wait(daemon.submit(secrets))
    daemon.wait(daemon.cancel(hold(daemon, "held", urgency=0)))
    daemon.http.post("/v1/nodes/node1/drain", json={"reason": HOSTILE})

    assert eventually(lambda: records(daemon.log, event="node_drained", node="node1", why=HOSTILE))
    assert not records(daemon.log, level="error")
    for secret in "s3cret", daemon.token, reader["Authorization"].split()[1], "\x1b", "\u202e":
        assert secret not in daemon.log


def test_as_text_a_field_is_quoted_and_escaped():
    record = logging.makeLogRecord({"msg": "ended", "job": "f2", "why": HOSTILE, "token": "t"})

    assert EscapingFormatter().format(record) == (
        r'ended job=f2 why="a\n{\"level\": \"error\"} \u001b[2J\u202e\" user=root"'
    )


def test_as_json_a_traceback_and_a_broken_name_fit_in_one_line():
    try:
        raise ValueError("two\nlines")
    except ValueError:
        about = {"msg": "caf\udce9", "levelname": "ERROR", "exc_info": sys.exc_info()}
    line = JsonFormatter().format(logging.makeLogRecord(about))

    assert line.isascii() and line.isprintable()
    assert json.loads(line)["exception"].endswith("ValueError: two\nlines")


def test_agents_are_logged_and_counted_as_they_come_and_go(tmp_path):
    with fleet_in(tmp_path, "--head", "--log-level", "info") as fleet:
        daemon = fleet.daemon
        (agent,) = fleet.join(["far"], *REHEARSE, "--log-level", "info", "--log-format", "json")
        assert scrape(daemon)["agents", "connected"] == 1
        failed = daemon.wait(
            daemon.submit({"command": ["/s3cret/missing"], "name": "x", "retries": 1})
        )
        agent.stop()
        agent.until("down")
        now = scrape(daemon)

    assert (now["agents", "disconnected"], now["nodes", "down"]) == (1, 1)
    assert (now["cores", "unavailable"], now["cores", "excluded"]) == (40, 4)
    assert (now["jobs_requeued_total",], now["jobs_ended_total", "failed"]) == (1, 1)
    assert records(agent.log, event="joined", node="far")
    assert "event=node_added node=far" in daemon.log
    assert "INFO far is up event=node_up node=far\n" in daemon.log
    assert f"event=job_requeued job={failed['id']} " in daemon.log
    # A message that crosses the agent's farewell finds the connection closed first.
    whys = "its agent was stopped", "its agent's connection closed"
    assert any(f'event=node_down node=far why="{why}"\n' in daemon.log for why in whys)
    assert daemon.log.count("event=node_down") == 1
    assert "job_started" not in daemon.log
    assert "s3cret" not in daemon.log and SECRET not in daemon.log + agent.log


def test_start_reads_the_same_config(daemon):
    command = [*daemon.command, "run", "true"]
    done = daemon.cli("start", MIG_CLUSTER, "--log-level=info", "--", *command)

    assert done.returncode == 0, done.stderr
    assert [record["event"] for record in records(done.stderr, job_name="true")] == ["job_ended"]
