"""Every way to say a time limit or a grace, and what a queue makes of it."""

import json
import math

import pytest

from skerry.api import Client
from skerry.jobspec import build
from tests.daemon import GPU_NODE, Daemon

CONFIG = """
[queues.open]
default = true
defaults.duration = "1:00:00"

[queues.short]
limits = { duration = "2m" }

[queues.strict]
limits = { grace = "2s" }

[queues.patient]
limits = { grace = "1h" }
"""


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("daemon")
    (directory / "skerry.toml").write_text(CONFIG)
    with Daemon(directory, ["--topology", GPU_NODE, "--config", "skerry.toml"]) as daemon:
        yield daemon


@pytest.fixture
def held(daemon, skerry):
    def submit(*options):
        outcome = skerry("submit", "--urgency", "hold", *options)
        assert outcome.returncode == 0, outcome.stderr
        return daemon.job(outcome.stdout.strip())

    return submit


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [
        *[("1:30:00", 5400), ("0:10:00", 600), ("48:00:00", 172800), ("2-12", 216000)],
        *[("2-12:30", 217800), ("2-12:30:15", 217815)],
        *[(none, 0) for none in ("inf", "UNLIMITED", "0", "0:00:00")],
    ],
)
def test_a_limit_is_read_as_slurm_would_and_beats_the_queues_default(daemon, held, limit, seconds):
    assert held("-t", limit, "true")["duration"] == seconds
    assert (
        daemon.job(daemon.submit({"command": ["true"], "duration": limit}))["duration"] == seconds
    )


def test_two_fields_are_refused_with_both_readings(daemon, skerry, held):
    job = held("true")["id"]
    answers = [
        skerry("submit", "-t", "10:00", "true").stderr,
        skerry("update", "-t", "10:00", job).stderr,
        skerry("start", "-t", "10:00", "true").stderr,
        daemon.http.post("/v1/jobs", json={"command": ["true"], "duration": "10:00"}).text,
        daemon.http.patch(f"/v1/jobs/{job}", json={"duration": "10:00"}).text,
    ]

    for answer in answers:
        assert "could mean 10m, as in Slurm, or 10h, as in LSF; write 0:10:00 or 10:00:00" in answer
    assert daemon.job(job)["duration"] == 3600


def test_only_a_job_that_says_nothing_gets_the_default(daemon, skerry, held, tmp_path):
    (file := tmp_path / "job.json").write_text(json.dumps(build(["true"], duration=60)))
    changed = held("true")["id"]
    assert skerry("update", "-t", "inf", changed).returncode == 0
    client = Client(daemon.url, token=daemon.token)

    assert daemon.job(daemon.submit(build(["true"])))["duration"] == 3600
    assert daemon.job(daemon.submit(build(["true"], duration=math.inf)))["duration"] == 0
    assert held("-t", "inf", "-f", str(file))["duration"] == 0
    assert daemon.job(changed)["duration"] == 0
    assert daemon.job(client.update(held("true")["id"], duration=math.inf).id)["duration"] == 0


def test_no_limit_is_refused_where_the_queue_has_one(daemon, skerry, held):
    short = {"command": ["true"], "queue": "short", "duration": "inf"}
    answers = [
        skerry("submit", "-q", "short", "-t", "inf", "true").stderr,
        skerry("update", "-t", "inf", held("-q", "short", "true")["id"]).stderr,
        daemon.http.post("/v1/jobs", json=short).text,
    ]

    for answer in answers:
        assert "it asks for no time limit, but the queue short allows a job 2m at most" in answer


@pytest.mark.parametrize(
    ("queue", "most", "said"),
    [("open", 600, "10m"), ("short", 120, "2m"), ("strict", 2, "2s"), ("patient", 3600, "1h")],
)
def test_every_queue_limits_the_grace(daemon, skerry, held, queue, most, said):
    job = held("-q", queue, "--grace", str(most), "true")
    refused = daemon.http.post(
        "/v1/jobs", json={"command": ["true"], "queue": queue, "grace": f"{2 * most}s"}
    )

    assert grace_of(daemon, job) == most
    assert refused.status_code == 422
    assert f"allows {said} at most" in refused.json()["detail"]
    assert refused.json()["reason"]["limit"] == most


def test_a_limit_below_the_usual_grace_holds_for_jobs_that_say_nothing(daemon, held):
    assert grace_of(daemon, held("-q", "strict", "true")) == 2


def test_an_instance_hands_down_its_grace_and_its_queues_limit(daemon, skerry):
    owner = daemon.submit(build(["sleep", "300"], nested=True, queue="short", grace=1))
    inside = "submit", "--instance", owner["id"], "--urgency", "hold"

    assert grace_of(daemon, daemon.job(skerry(*inside, "true").stdout.strip())) == 1
    assert skerry(*inside, "--grace", "2m", "true").returncode == 0
    assert "allows 2m at most" in skerry(*inside, "--grace", "3m", "true").stderr


def grace_of(daemon, job):
    return daemon.get(f"/v1/jobs/{job['id']}/jobspec").json()["attributes"]["system"]["grace"]


@pytest.mark.parametrize("system", [{"grace": "20s"}, {"grace": -1}, {"unlimited": "yes"}])
def test_a_jobspec_with_a_value_of_another_kind_is_refused(daemon, system):
    jobspec = build(["true"])
    jobspec["attributes"]["system"] |= system

    refused = daemon.http.post("/v1/jobs", json=jobspec)

    assert refused.status_code == 422
    assert f"/attributes/system/{next(iter(system))}" in refused.text


def test_a_warning_signal_is_called_useless_only_if_the_job_gets_no_limit(daemon):
    def is_called_useless(*options):
        said = daemon.cli(
            "submit", "--urgency", "hold", "--signal", "USR1", *options, "true"
        ).stderr
        return "no time limit" in said

    owner = daemon.submit(build(["sleep", "300"], nested=True))["id"]

    for copies in [], ["--cc", "1-2"]:
        assert is_called_useless("-t", "inf", *copies)
        assert not is_called_useless(*copies)
        assert not is_called_useless("--instance", owner, *copies)
