"""Traces as people save them, and what the command prints and draws."""

import codecs
import gzip
import os
import pty
import subprocess
from xml.etree import ElementTree

import pytest

from skerry.scheduler.simulation import files
from tests.daemon import SKERRY
from tests.scheduler.simulation.traces import MORNING, swf

CLEAN = MORNING.read_bytes()
JOB = (0, 10, 1, 10)


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n"), id="BOM and CRLF"),
        pytest.param(CLEAN.replace(b"   ", b"\t").rstrip(), id="tabs"),
        pytest.param(CLEAN.replace(b" 3600 ", b" 3.6e3 "), id="exponents"),
        pytest.param("; Université\n\n".encode("latin-1") + CLEAN, id="Latin-1 comment"),
        pytest.param(gzip.compress(codecs.BOM_UTF8 + CLEAN), id="gzip"),
    ],
)
def test_a_trace_as_saved_gives_the_clean_ones_result(simulate, tmp_path, saved):
    (tmp_path / MORNING.name).write_bytes(saved)
    assert simulate(MORNING.name) == simulate(MORNING)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "there is no job to replay"),
        (swf((0, -1, 1, 1)), "job 1, which has no run time"),
        (swf((0, 10, 5, 10)), "no job can run on this cluster"),
        (swf(JOB) + "2 0 -1 10\n", "line 3: an SWF job has 18 fields"),
        (swf(JOB).replace(" ", ","), "fields with spaces between"),
        (swf((0, "1,5", 1, 1)), "line 2: field 4, the run time, is"),
        (swf(("nan", 1, 1, 1)), "field 2, the submit time, is"),
        (swf((0, 1, 1.5, 1)), "a whole number of processors"),
        (swf(JOB, processors=10**14), "cannot build the machine in the trace's header"),
        (swf(JOB).encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN)[:-20], "damaged gzip"),
        ('{"jobs": [', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ('{"jobs": [{"id": "f1"}]}', "/jobs/0/t_submit: field required"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_trace_is_refused_with_its_cause(skerry, tmp_path, content, words):
    (tmp_path / "bad").write_bytes(content if isinstance(content, bytes) else content.encode())
    outcome = skerry("simulate", "bad")
    assert (outcome.returncode, outcome.stdout) == (1, "")
    assert words in outcome.stderr


def test_the_size_limit_counts_unpacked_bytes(skerry, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1 << 20)
    (tmp_path / "big.gz").write_bytes(gzip.compress(CLEAN + b"\n" * (1 << 20)))
    assert "larger than the limit of 1 MB" in skerry("simulate", "big.gz").stderr


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["missing.swf"], 1, "missing.swf"),
        (["."], 1, "not a daemon's state directory"),
        ([MORNING, "--queue-policy", "eazy"], 2, "easy"),
        ([MORNING, "--load", "0"], 2, "expected a factor"),
        ([MORNING, "--time-limits", "0.5"], 2, "recorded, none or a factor from 1"),
        (["trace.swf", "--svg", "trace.swf"], 2, "would overwrite"),
        ([MORNING, "--svg", "missing/out.svg"], 2, "a directory that exists"),
    ],
)
def test_a_bad_argument_is_named(skerry, args, code, words):
    outcome = skerry("simulate", *args)
    assert (outcome.returncode, outcome.stdout) == (code, "")
    assert words in outcome.stderr


def test_a_few_jobs_get_a_line_each(skerry, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "52")
    (tmp_path / "two.swf").write_text(swf((0, 30, 4, 30), (10, 10, 2, 10)))

    lines = skerry("simulate", "two.swf", "--queue-policy", "fcfs").stdout.splitlines()

    assert " ".join(lines[5].split()) == "fcfs 87.5% 10s 10s 20s 20s 2.00 40s"
    assert "1  4 cores  " + "█" * 30 in lines
    assert "2  2 cores  " + " " * 10 + "·" * 20 + "█" * 10 in lines


def test_many_jobs_are_drawn_as_the_cores_in_use(skerry, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "46")
    jobs = [(second, 1, 4 if second < 20 else 2, 1) for second in range(40)]
    (tmp_path / "many.swf").write_text(swf(*jobs))
    outcome = skerry("simulate", "many.swf", "--queue-policy", "easy")
    assert "easy  " + "█" * 20 + "▄" * 20 in outcome.stdout.splitlines()


def test_the_picture_has_a_box_for_each_job_and_names_stay_text(skerry, tmp_path):
    trace = swf((0, 30, 4, 30), (10, 10, 2, 10)).replace("\n2 ", "\n<b>&\x1b[2J ")
    (tmp_path / "two.swf").write_text(trace)

    outcome = skerry("simulate", "two.swf", "--queue-policy", "easy", "--svg", "out.svg")

    first, second = ElementTree.parse(tmp_path / "out.svg").findall("{*}g")
    assert second.find("{*}title").text.startswith("job <b>&")
    assert "\x1b" not in outcome.stdout
    (x, width, height), later = (
        [float(job.find("{*}rect").get(name)) for name in ("x", "width", "height")]
        for job in (first, second)
    )
    assert later == [x + width, width / 3, height / 2]


def test_progress_goes_to_the_terminal_while_the_trace_and_the_results_are_piped():
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal, "wb") as stderr:
        done = subprocess.run(
            [*SKERRY, "simulate", "-", "--queue-policy", "easy"],
            input=CLEAN,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=os.environ | {"TERM": "xterm"},
            check=True,
        )
        assert b"7/7" in shown.read(1 << 16)
    assert done.stdout.startswith(b"Trace    standard input: 7 jobs\n")
