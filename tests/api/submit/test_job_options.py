import json
import shlex

import pytest

from tests import needs

FILE = """
version: 1
resources: [{type: slot, count: 1, label: task, with: [{type: core, count: 2}]}]
tasks: [{command: [simulate], slot: task, count: {per_slot: 1}}]
attributes:
  system:
    duration: 90
    constraints: {properties: [ssd]}
    environment: {A: "1", SKERRY_TOKEN: secret}
    shell: {options: {cpu-affinity: per-task}}
"""


@pytest.fixture
def dry_run(skerry):
    def jobspec(*args):
        outcome = skerry("submit", "--dry-run", *args)
        assert outcome.returncode == 0, outcome.stderr
        return json.loads(outcome.stdout)

    return jobspec


@pytest.fixture
def system(dry_run):
    return lambda *options: dry_run(*options, "true")["attributes"]["system"]


@pytest.mark.parametrize(
    "case",
    "default n4 n2_c8 n1_c24_node n1_c20_g4_node n4_c2_g1 N1 N2_n8 N2_n3_uneven exclusive "  # noqa: SIM905
    "time_limit requires_property requires_expr dependency output input env cwd affinity".split(),
)
def test_a_flux_command_line_gives_the_jobspec_that_flux_writes(dry_run, case):
    index = needs.shared("flux-cli/index.tsv").read_text()
    command = dict(line.split("\t") for line in index.splitlines())[case]
    expected = json.loads(needs.shared(f"flux-cli/{case}.json").read_text())
    written = dry_run(*shlex.split(command)[3:])
    ours, theirs = (
        each["attributes"]["system"]["shell"]["options"] for each in (written, expected)
    )

    assert ours.pop("rlimit").keys() >= theirs.pop("rlimit").keys()
    del ours["umask"]
    assert written == expected


@pytest.mark.parametrize(
    ("limit", "seconds"), [("2", 120), ("0.5", 30), ("1e1", 600), ("30s", 30), ("inf", 0)]
)
def test_a_time_limit_without_a_unit_is_minutes(system, limit, seconds):
    assert system("-t", limit)["duration"] == seconds


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_what_follows_the_program_is_the_programs(dry_run, separator):
    command = ["sh", "-c", "x", "--", "--url", "-n3", "--help", "--version", ""]
    assert dry_run("-n2", *separator, *command)["tasks"][0]["command"] == command


def test_gpu_and_memory_options_reach_the_jobspec(dry_run):
    jobspec = dry_run("-g1", "--gpu-model=A100", "--gpu-mem=40GB", "--mem=8G", "true")
    assert jobspec["resources"][0]["with"][1:] == [
        {"type": "gpu", "count": 1},
        {"type": "memory", "count": 8, "unit": "GB"},
    ]
    assert jobspec["attributes"]["system"]["gpu"] == {"model": "A100", "min_memory": "40GB"}
    assert dry_run("--mig=1g.10gb", "true")["resources"][0]["with"][1]["type"] == "mig-1g.10gb"


def test_the_job_gets_the_submitters_directory_and_variables_but_no_token(
    system, monkeypatch, tmp_path
):
    for name in "SKERRY_TOKEN", "SKERRY_JOIN_TOKEN", "KEPT":
        monkeypatch.setenv(name, "secret")
    copied = system("--env=SKERRY_*")

    assert [name for name, value in copied["environment"].items() if value == "secret"] == ["KEPT"]
    assert copied["cwd"] == str(tmp_path)
    assert system("--cwd=below")["cwd"] == str(tmp_path / "below")


def test_env_rules_apply_in_order(system, monkeypatch, tmp_path):
    for name in "OMP_A", "OMP_B", "OTHER":
        monkeypatch.setenv(name, name.lower())
    (tmp_path / "rules").write_bytes(b"\xef\xbb\xbfP=/bin\r\n\r\n# a note\r\nP=$P:/$OTHER=$$\r\n")
    rules = ["-*", "OMP_A=mine", "OMP_*", "X1=1", "X2=2", "-/X[2-9]/", "^rules"]

    assert system(*(f"--env={rule}" for rule in rules))["environment"] == {
        "OMP_A": "mine",
        "OMP_B": "omp_b",
        "X1": "1",
        "P": "/bin:/other=$",
    }


def test_shell_options_nest_and_take_json(system):
    options = ["--output=out", "-l", "-o", "output.mode=append", "-o", "exit-on-error"]
    options += ["--rlimit=-*", "-o", "umask=27"]
    assert system(*options, "-o", "rlimit.core=-1")["shell"]["options"] == {
        "umask": "27",
        "output": {
            "stdout": {"type": "file", "path": "out", "label": True},
            "stderr": {"label": True},
            "mode": "append",
        },
        "exit-on-error": 1,
        "rlimit": {"core": -1},
    }


def test_each_requires_must_hold(system):
    assert system("--requires=a or b", "--requires=c")["constraints"] == {
        "and": [{"or": [{"properties": ["a"]}, {"properties": ["b"]}]}, {"properties": ["c"]}]
    }


def test_each_copy_has_its_number_wherever_cc_stands(skerry):
    options = ["--cc=2,5", "-n{cc}", "--output={{id}}-{cc}", "--env=SEED={cc}"]
    lines = skerry("submit", "--dry-run", *options, "awk", "{print {cc}}").stdout.splitlines()

    for number, jobspec in zip((2, 5), map(json.loads, lines), strict=True):
        system = jobspec["attributes"]["system"]
        assert jobspec["resources"][0]["count"] == number
        assert jobspec["tasks"][0]["command"] == ["awk", f"{{print {number}}}"]
        assert system["environment"]["SEED"] == str(number)
        assert system["shell"]["options"]["output"]["stdout"]["path"] == f"{{{{id}}}}-{number}"


def test_a_file_is_submitted_as_written_less_its_tokens(dry_run, tmp_path):
    (tmp_path / "job.yaml").write_text(FILE)
    system = dry_run("-f", "job.yaml")["attributes"]["system"]
    assert (system["duration"], system["environment"], "cwd" in system) == (90, {"A": "1"}, False)


def test_options_other_than_resources_are_laid_over_a_file(dry_run, tmp_path):
    (tmp_path / "job.yaml").write_text(FILE)
    options = ["-t5", "--job-name=again", "--env=B=$A", "--requires=big", "-o", "gpu-ids=uuid"]
    assert dry_run("-f", "job.yaml", *options)["attributes"]["system"] == {
        "duration": 300,
        "job": {"name": "again"},
        "environment": {"A": "1", "B": "1"},
        "constraints": {"and": [{"properties": ["ssd"]}, {"properties": ["big"]}]},
        "shell": {"options": {"cpu-affinity": "per-task", "gpu-ids": "uuid"}},
    }


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "give either a command or -f FILE"),
        ("-f job.yaml true", "give either a command or -f FILE"),
        ("job.yaml", "job.yaml is not a program; give a jobspec with -f"),
        ("-f job.yaml -g1 -x", "-g, -x cannot go with -f"),
        ("-f missing.yaml", "missing.yaml: No such file or directory"),
        ("-n0 true", "argument -n: expected a whole number of at least 1"),
        ("-N2 -n1 true", "-N: 2 nodes need at least 2 tasks"),
        ("-t 1:30 true", "argument -t: '1:30' could mean 1m 30s"),
        ("--mem 8 true", "argument --mem"),
        ("--mig any -g1 true", "--mig: ask for a MIG slice, or for GPUs"),
        ("--urgency 32 true", "expected 0 to 31"),
        ("--cc 3-1 true", "is not an idset"),
        ("--cc 0-999999 true", "expected 1 to 100,000 numbers"),
        ("--requires (a true", "argument --requires"),
        ("-o =1 true", "expected KEY or KEY=VALUE"),
        ("-o cpu-affinity=pertask true", "did you mean 'per-task'?"),
        ("--env A=$NO_SUCH_VARIABLE true", "NO_SUCH_VARIABLE is not set"),
        ("--env A=$ true", "write $$ for a dollar sign"),
        ("--env A={{id}} true", "templates are not expanded"),
        ("--env /( true", "not a regular expression"),
        ("--env ^loop true", "loop includes itself"),
        ("echo caf\udce9", "is not UTF-8"),
    ],
)
def test_a_bad_option_is_named(skerry, tmp_path, args, message):
    (tmp_path / "job.yaml").write_text(FILE)
    (tmp_path / "loop").write_text("^loop")
    outcome = skerry("submit", "--dry-run", *args.split())
    assert outcome.returncode != 0
    assert outcome.stdout == ""
    assert message in outcome.stderr
