"""`--add-file`, `--scratch` and `--keep`, as far as the jobspec."""

import json
import os

import pytest

from skerry.jobspec import parse


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d/e").mkdir(parents=True)
    (tmp_path / "d/e/a").write_bytes(b"\xff\r\n")
    (tmp_path / "d/e/a").chmod(0o750)
    (tmp_path / "lr=0.1").write_bytes(b"\xef\xbb\xbfx\r\n")


@pytest.fixture
def jobspec(skerry):
    def read(*options):
        outcome = skerry("submit", "--dry-run", *options, "true")
        assert outcome.returncode == 0, outcome.stderr
        return parse(json.loads(outcome.stdout))

    return read


@pytest.mark.parametrize(
    ("argument", "path", "mode", "data"),
    [
        ("d/e/a", "a", 0o750, b"\xff\r\n"),
        ("in/b=d/e/a", "in/b", 0o750, b"\xff\r\n"),
        ("b:0644=d/e/a", "b", 0o644, b"\xff\r\n"),
        ("d/", "d/e/a", 0o750, b"\xff\r\n"),
        (".=d", "e/a", 0o750, b"\xff\r\n"),
        ("b=one=1\ntwo", "b", 0o600, b"one=1\ntwo"),
        ("b=/dev/null", "b", 0o600, b""),
    ],
)
def test_a_file_is_added_as_in_flux(jobspec, argument, path, mode, data):
    file = jobspec("--add-file", argument).files[-1]

    assert (file.path, file.mode & 0o777, file.data) == (path, mode, data)


def test_a_file_keeps_its_name_and_every_byte(jobspec):
    (file,) = jobspec("--add-file", "lr=0.1").files

    assert (file.path, file.data) == ("lr=0.1", b"\xef\xbb\xbfx\r\n")


@pytest.mark.parametrize("letter", ["я", "\1", '"', "\0"])
def test_no_contents_take_more_room_than_base64(jobspec, tmp_path, letter):
    (tmp_path / "a").write_bytes(data := letter.encode() * 3000)

    (file,) = (spec := jobspec("--scratch", "--add-file=a")).files

    assert file.data == data and len(json.dumps(json.loads(spec.json))) < len(data) * 4 / 3 + 1000


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--add-file="], "the path is empty"),
        (["--add-file=none"], "none: No such file"),
        (["--add-file=b=/dev/zero"], "larger than the limit of 11 MB"),
        (["--add-file=../b=d/e/a"], "expected a relative path"),
        (["--add-file=d/e/a", "--add-file=a=x\n"], "two files are named 'a'"),
        (["--add-file=."], "neither a regular file nor a directory"),
        (["--scratch", "--cwd=/"], "either --scratch or --cwd"),
        (["--keep=/etc/*"], "within the job's directory"),
        (["--keep=a/../../b"], "within the job's directory"),
    ],
)
def test_what_cannot_be_meant_is_refused(skerry, options, said):
    os.mkfifo("fifo")
    outcome = skerry("submit", "--dry-run", *options, "true")

    assert outcome.returncode and said in outcome.stderr


def test_a_scratch_job_takes_nothing_of_this_machine_but_the_umask(jobspec):
    spec = jobspec("--scratch", "--env=A=1", "--error=e[1]", "--output=/abs", "--keep=out")

    assert (spec.cwd, spec.environment, spec.login_environment) == (None, {"A": "1"}, True)
    assert (spec.shell.rlimits, spec.shell.group) == ((), None) and spec.shell.umask is not None
    assert spec.keep == ("e[[]1]", "out")
