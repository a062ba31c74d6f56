"""What the options for workflows write into a jobspec."""

import json
import time
from datetime import datetime

import pytest

from skerry.api.text.arguments import moment

DAY = 86400


@pytest.fixture
def system(skerry):
    def attributes(*options):
        outcome = skerry("submit", "--dry-run", *options, "true")
        assert outcome.returncode == 0, outcome.stderr
        return json.loads(outcome.stdout)["attributes"]["system"]

    return attributes


def test_each_option_reaches_its_attribute(system):
    written = system(
        *("-q", "debug", "--retries=2", "--retry-on=timeout, failure", "--preemptible-after=0"),
        *("--job-name=a", "--dependency=singleton", "--dependency=afterexcept:f2"),
        "--retry-delay=2m",
        "--begin-time=2030-01-01T01:00+01:00",
    )

    assert (written["queue"], written["preemptible-after"]) == ("debug", 0)
    assert (written["retries"], written["retry-on"]) == (2, ["timeout", "failure"])
    assert written["retry-delay"] == 120
    assert [(each["scheme"], each["value"]) for each in written["dependencies"]] == [
        ("singleton", ""),
        ("afterexcept", "f2"),
        ("begin-time", "1893456000.0"),
    ]


@pytest.mark.parametrize(
    ("text", "number", "seconds"),
    [("USR1@60s", 10, 60), ("sigterm@2m", 15, 120), ("@90", 10, 90), ("2", 2, 60)],
)
def test_a_warning_signal_is_written_as_in_flux(system, text, number, seconds):
    options = system("-t10", f"--signal={text}", "-l")["shell"]["options"]
    assert (options["signal"], "output" in options) == (
        {"signum": number, "timeleft": seconds},
        True,
    )


def test_a_time_is_counted_from_now_or_read_from_the_clock():
    now = time.time()

    assert moment("+90m", ahead=True) == pytest.approx(now + 5400, abs=60)
    assert moment("+600", ahead=True) == pytest.approx(now + 600, abs=60)
    assert moment("7d", ahead=False) == pytest.approx(now - 7 * DAY, abs=60)
    assert moment("1893456000", ahead=True) == 1893456000
    for text in "0:00", "9:30", "23:59:59":
        past, future = moment(text, ahead=False), moment(text, ahead=True)
        assert now - DAY - 3600 <= past < time.time() and now <= future < now + DAY + 3660
        assert f"{datetime.fromtimestamp(future):%-H:%M:%S}".startswith(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--begin-time=teatime"], "expected a time such as +90m"),
        (["--begin-time=25:00"], "expected a time such as +90m"),
        (["--begin-time=+inf"], "expected a time such as +90m"),
        (["--retries=-1"], "argument --retries: expected a whole number"),
        (["--retries=1", "--retry-on=timout"], "did you mean 'timeout'?"),
        (["--retry-on=timeout"], "--retry-on goes with --retries"),
        (["--retry-delay=1s"], "--retry-delay goes with --retries"),
        (["--retries=1", "--retry-delay=inf"], "expected a length of time"),
        (["--preemptible-after=10"], "as in 10s or 10m"),
        (["--signal=USR9@1m"], "'USR9' is not a signal"),
        (["--max-running=0", "--cc=1-2"], "at least 1"),
        (["--together"], "need --cc or several jobspecs"),
    ],
)
def test_a_wrong_value_is_refused_by_name(skerry, options, message):
    outcome = skerry("submit", *options, "true")
    assert (outcome.returncode, message in outcome.stderr) == (2, True), outcome


def test_a_file_may_hold_a_list_and_a_fault_names_its_entry(skerry, tmp_path):
    (tmp_path / "good.yaml").write_text("- command: [a]\n- command: [b]\n")
    (tmp_path / "bad.yaml").write_text("- command: [a]\n- {command: [b], cores: 0}\n")

    lines = skerry("submit", "--dry-run", "-f", "good.yaml", "-t1").stdout.splitlines()

    assert [json.loads(line)["attributes"]["system"]["duration"] for line in lines] == [60, 60]
    assert skerry("submit", "-f", "bad.yaml").stderr.startswith("skerry: bad.yaml#1: /cores")
    assert skerry("validate", "bad.yaml").stdout.startswith(
        "bad.yaml#0: valid\nbad.yaml#1: invalid"
    )
    assert "--cc copies one jobspec" in skerry("submit", "-f", "good.yaml", "--cc=1-2").stderr
