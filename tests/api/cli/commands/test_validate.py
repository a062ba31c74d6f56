import json
import subprocess

from tests import needs
from tests.daemon import SKERRY


def test_every_file_gets_a_verdict_and_one_bad_file_fails_the_call(skerry, tmp_path):
    (tmp_path / "good.yaml").write_text("command: [sleep, '1']\ncores: 2")
    (tmp_path / "typo.json").write_text('{"command": ["true"], "gpu": 1}')

    assert skerry("validate", "good.yaml") == (0, "good.yaml: valid\n", "")
    outcome = skerry("validate", "typo.json", "missing", "good.yaml")
    typo, fault, *rest = outcome.stdout.splitlines()
    assert (outcome.returncode, typo) == (1, "typo.json: invalid")
    assert fault.startswith("  error: /gpu: ")
    assert "'gpus'" in fault
    assert rest == [
        "missing: invalid",
        "  error: cannot be read: No such file or directory",
        "good.yaml: valid",
    ]


def test_a_valid_file_still_shows_what_would_be_ignored_or_refused(skerry, tmp_path):
    jobspec = skerry("submit", "--dry-run", "-o", "pty", "-o", "verbose", "true").stdout
    (tmp_path / "job.json").write_text(jobspec)
    outcome = skerry("validate", "--json", "job.json")
    (verdict,) = json.loads(outcome.stdout)["files"]

    assert (outcome.returncode, verdict["valid"]) == (0, True)
    assert verdict["unsupported"][0]["pointer"].endswith("/pty")
    assert verdict["warnings"][0]["pointer"].endswith("/verbose")


def test_strict_v1_refuses_what_only_the_canonical_form_allows(skerry, tmp_path):
    (tmp_path / "job.json").write_text(skerry("submit", "--dry-run", "--mem=1GB", "true").stdout)
    assert skerry("validate", "job.json").returncode == 0
    assert skerry("validate", "--strict-v1", "job.json").returncode == 1


def test_all_that_fluxs_own_tools_write_is_valid(skerry):
    assert skerry("validate", *needs.shared("flux-cli").glob("*.json")).returncode == 0


def test_an_endless_file_is_refused_at_the_size_limit(skerry):
    outcome = skerry("validate", "/dev/zero")
    assert outcome.returncode == 1
    assert "limit" in outcome.stdout


def test_a_dash_is_standard_input():
    output = subprocess.check_output([*SKERRY, "validate", "-"], input=b"command: ['true']")
    assert output == b"-: valid\n"
