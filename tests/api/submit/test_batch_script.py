"""The jobspec that `skerry batch` writes. tests/system/nested runs them."""

import base64
import json
import subprocess

import pytest

from tests.daemon import SKERRY

SCRIPT = """#!/bin/bash
# skerry: -n 2 --cores-per-slot=4   # it's a comment
# An ordinary comment.

# skerry: --job-name 'run #1' --output=a#b --env=A=1 --env=B=1
# skerry: # -g 4
echo "skerry: hello"
"""


@pytest.fixture
def batch(skerry, tmp_path):
    def outcome(script, *options):
        (tmp_path / "job.sh").write_bytes(script if isinstance(script, bytes) else script.encode())
        return skerry("batch", "--dry-run", "--env=-*", *options)

    return outcome


def jobspec_of(outcome):
    assert (outcome.returncode, outcome.stderr) == (0, "")
    return json.loads(outcome.stdout)


def system_of(outcome):
    return jobspec_of(outcome)["attributes"]["system"]


def test_the_script_travels_in_the_jobspec_with_its_arguments(batch):
    jobspec = jobspec_of(batch("echo $1\n", "./job.sh", "-n", "two words"))

    system = jobspec["attributes"]["system"]
    assert jobspec["tasks"][0]["command"] == ["{{tmpdir}}/script", "-n", "two words"]
    assert system["files"]["script"] == {"mode": 0o100700, "data": "echo $1\n", "encoding": "utf-8"}
    assert (system["nested"], system["job"]["name"]) == (True, "job.sh")
    assert "output" not in system["shell"]["options"]


def test_the_command_line_is_laid_over_the_directives(batch):
    jobspec = jobspec_of(batch(SCRIPT, "-c8", "--env=B=2", "job.sh"))

    system, (slot,) = jobspec["attributes"]["system"], jobspec["resources"]
    assert (slot["count"], slot["with"]) == (2, [{"type": "core", "count": 8}])
    assert (system["job"]["name"], system["environment"]) == ("run #1", {"B": "2"})
    assert system["shell"]["options"]["output"]["stdout"]["path"] == "a#b"


def test_a_script_written_for_slurm_is_told_that_its_options_are_not_read(batch):
    done = batch("#!/bin/sh\n#SBATCH --gres=gpu:4\n./train\n", "job.sh")

    assert done.returncode == 0 and "job.sh: #SBATCH lines have no effect" in done.stderr


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_script_saved_on_another_system_gives_the_same_job(batch, line_end):
    saved = b"\xef\xbb\xbf" + SCRIPT.replace("\n", line_end).encode()
    assert jobspec_of(batch(saved, "job.sh")) == jobspec_of(batch(SCRIPT, "job.sh"))


def test_bytes_that_are_not_utf8_are_carried_as_they_are(batch):
    file = system_of(batch(b"echo caf\xe9\n", "job.sh"))["files"]["script"]
    assert (file["encoding"], base64.b64decode(file["data"])) == ("base64", b"echo caf\xe9\n")


def test_an_archive_at_the_end_of_a_script_is_carried_byte_for_byte(batch):
    script = b"#!/bin/sh\ntail -n +3 $0 | gunzip; exit\n\x1f\x8b\0\r\n\xff"
    assert base64.b64decode(system_of(batch(script, "job.sh"))["files"]["script"]["data"]) == script


def test_a_command_that_is_commented_out_is_no_directive(batch):
    assert system_of(batch("# skerry --help\n#flux --version\ntrue\n#flux -n\n", "job.sh"))[
        "nested"
    ]


def test_flux_directives_ask_for_a_flux_instance(batch):
    jobspec = jobspec_of(batch("#FLUX: -N2 --setattr=user.study=7\nflux run true\n", "job.sh"))

    assert jobspec["tasks"][0]["command"] == ["flux", "broker", "{{tmpdir}}/script"]
    assert (jobspec["resources"][0]["count"], jobspec["attributes"]["user"]) == (2, {"study": 7})


def test_wrap_makes_a_script_of_words_or_of_stdin(batch):
    wrapped = system_of(batch("", "--wrap", "echo a;", "echo", "b"))
    piped = subprocess.check_output([*SKERRY, "batch", "--dry-run", "--wrap"], input=b"echo a\n")

    assert wrapped["files"]["script"]["data"] == "#!/bin/sh\necho a; echo b\n"
    assert wrapped["job"]["name"] == "echo"
    system = json.loads(piped)["attributes"]["system"]
    assert (system["files"]["script"]["data"], system["job"]["name"]) == (
        "#!/bin/sh\necho a\n",
        "batch",
    )


def test_each_copy_of_wrapped_words_has_its_number(batch):
    copies = map(json.loads, batch("", "--cc=4-5", "--wrap", "echo {cc}").stdout.splitlines())
    scripts = [each["attributes"]["system"]["files"]["script"]["data"] for each in copies]
    assert scripts == ["#!/bin/sh\necho 4\n", "#!/bin/sh\necho 5\n"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "# skerry: -n1\necho\n# skerry: -c2\n",
            "job.sh, line 3: directives must come before line 2",
        ),
        ("# skerry: -n1\n## skerry: -c2\n", "line 2: the other directives start with '#'"),
        ("#!/bin/sh\n#SKERRY -g 4\n", "line 2: a directive is written `# skerry: OPTIONS`"),
        ("# skerry --nodes=2\n", "`# skerry: OPTIONS`"),
        ("# Flux: -N2\n", "`# flux: OPTIONS`"),
        ("\n# skerry: --colour\n", "job.sh, line 2: unrecognized arguments: --colour"),
        ("# skerry: --job-name 'a\n", "line 1: no closing quotation"),
        ('# flux: --setattr=user.a="""\n', "triple quotes are not supported"),
        ("# skerry: -t soon\ntrue\n", "'soon' is not a time limit"),
        ("echo hi".encode("utf-16"), "job.sh is in UTF-16"),
        (b"\x7fELF\2\1\1\0\0", "put --wrap before it"),
        ("\n", "job.sh is empty"),
    ],
)
def test_a_faulty_script_is_refused_with_the_cause(batch, script, message):
    outcome = batch(script, "job.sh")
    assert (bool(outcome.returncode), outcome.stdout, message in outcome.stderr) == (
        True,
        "",
        True,
    ), outcome


def test_an_endless_or_missing_script_is_refused(skerry):
    assert "is not a script" in skerry("batch", "/dev/zero").stderr
    assert skerry("batch", "gone.sh").stderr == "skerry: gone.sh: No such file or directory\n"
