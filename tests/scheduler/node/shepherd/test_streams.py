import os
import resource
import stat
import time

import pytest
from msgspec.structs import replace

from skerry.jobspec import jobid
from skerry.jobspec.model import Stream
from skerry.scheduler.model.events import PartNoted
from skerry.scheduler.node.launch.output import kept_path, redirected_path
from tests.file_server import file_server
from tests.scheduler.node.rig import grant, is_alive, job, keys, task

pytestmark = pytest.mark.slow


def redirected(path, label=False):
    return dict.fromkeys(("stdout", "stderr"), Stream(str(path), label))


def test_kept_output_is_raw_and_private(node):
    launch = job(r"printf '\377\0'; cat")
    node.runner.launch(launch)
    node.until(lambda: len(node.reports) == 2)
    path = kept_path(node.state, launch.job, "stdout")
    assert path.read_bytes() == b"\xff\0"
    modes = [stat.S_IMODE(one.stat().st_mode) for one in (path, *path.parents[:2])]
    assert modes == [0o600, 0o700, 0o700]


@pytest.mark.parametrize("way", [{}, {"stdin": os.devnull}], ids=["direct", "forked"])
def test_opening_a_stream_again_loses_nothing(node, tmp_path, way):
    line = "echo a; echo b >&2; sleep 0.05; echo c > /dev/stdout; echo d > /dev/stderr"
    outcome = node.run(job(line, **way))
    assert (outcome.stdout, outcome.stderr) == ("a\nc\n", "b\nd\n")
    node.run(job(line, **redirected(tmp_path / "out"), **way))
    assert (tmp_path / "out").read_text() == "a\nb\nc\nd\n"


def test_a_flood_arrives_whole_and_does_not_pass_through_the_shepherd(node):
    outcome = node.run(job("echo first >&2; seq 2000000; echo last >&2"))
    assert outcome.stdout.split() == list(map(str, range(1, 2000001)))
    assert outcome.stderr == "first\nlast\n"
    with open(f"/proc/{node.shepherd}/task/{node.shepherd}/io") as counts:  # noqa: PTH123
        written = dict(line.split(": ") for line in counts)["wchar"]
    assert int(written) < len(outcome.stdout) / 4


def test_more_jobs_can_write_than_the_soft_limit_on_open_files_allows(node):
    node.close()
    node.until(lambda: not is_alive(node.shepherd))
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, before[1]))
    try:
        node.open()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    launches = [job("ulimit -Sn; echo >&2; exec sleep 100") for _ in range(90)]
    for launch in launches:
        node.runner.launch(launch)
    node.until(lambda: all(node.output(launch) == "300\n" for launch in launches))


def test_paths_are_templates_that_start_at_the_working_directory(node, tmp_path):
    for rank in (0, 1):
        (tmp_path / f"in{rank}").write_text(f"for {rank}\n")
    streams = redirected("{{name}}-{{id}}.{{task.id}}") | {"stdin": "in{{taskid}}"}
    launch = job(task("cat; echo oops >&2", count=2), cwd=str(tmp_path), **streams)
    assert node.run(launch).stdout == ""
    stem = f"{tmp_path}/demo-{jobid.encode(launch.job)}"
    assert (tmp_path / f"{stem}.1").read_text() == "for 1\noops\n"
    told = redirected_path(launch.jobspec, launch.job, "stderr", launch.uid)
    assert told == stem + ".{{task.id}}"


def test_a_later_attempt_adds_to_the_kept_output(node):
    launch = job("echo $SKERRY_JOB_ATTEMPT")
    node.run(launch)
    assert node.run(replace(launch, attempt=2)).stdout == "1\n2\n"


def test_errors_can_be_sent_to_the_jobs_stdout(node):
    assert node.run(job("echo oops >&2", stderr=Stream("/dev/stdout"))).stdout == "oops\n"


def test_labels_mark_whole_lines(node):
    entry = task("printf a; echo b; seq 20000; printf end; echo plain >&2", count=2)
    outcome = node.run(job(entry, stdout=Stream(label=True)))
    for label in ("0: ", "1: "):
        own = [line[3:] for line in outcome.stdout.splitlines() if line.startswith(label)]
        assert own == ["ab", *map(str, range(1, 20001)), "end"]
    assert outcome.stderr == "plain\nplain\n"


def test_hundreds_of_labelled_tasks_all_report(node):
    outcome = node.run(job(task(["echo", "{{task.id}}"], count=200), stdout=Stream(label=True)))
    assert set(outcome.stdout.splitlines()) == {f"{rank}: {rank}" for rank in range(200)}


def test_output_past_its_limit_is_dropped_and_that_is_stated(node):
    grants = [grant(1), grant(1, rank=1)]
    outcome = node.run(job("head -c 500000 /dev/zero; echo e >&2", grants=grants, output_limit=999))
    assert (outcome.status, len(outcome.stdout), outcome.stderr) == (0, 999, "e\ne\n")
    told = {(one.note, one.is_loss) for one in node.reports if isinstance(one, PartNoted)}
    assert told == {("stdout was truncated at the limit of 999 bytes", False)}


def test_kept_output_has_a_limit_by_default(node):
    node.open(kept_limit=5)
    launch = job("echo 123456789; exec sleep 100")
    node.start(launch)
    node.until(lambda: node.output(launch) == "12345")
    node.runner.stop(*keys(launch))
    (loss,) = node.wait(launch).losses
    assert loss.startswith("stdout was truncated at the limit of 5 bytes (--max-output)")


def test_a_full_disk_under_labelled_output_is_a_loss(node):
    outcome = node.run(job("echo hi", **redirected("/dev/full", label=True)))
    assert outcome.losses == ("some stdout could not be written: No space left on device",)


@pytest.mark.parametrize("streams", [{"stdin": "/no/such"}, redirected("/no/such")])
def test_a_file_that_cannot_be_opened_fails_the_job(node, streams):
    assert "cannot open '/no/such' for std" in node.run(job("true", **streams)).failure.note


def test_a_fifo_holds_up_only_its_own_job_and_not_its_time_limit(node, tmp_path):
    for name in ("in", "out"):
        os.mkfifo(tmp_path / name)
    reading = job(["cat"], stdin=f"{tmp_path}/in", duration=2)
    writing = job("echo hi", **redirected(tmp_path / "out"))
    node.runner.launch(reading)
    node.runner.launch(writing)
    other = node.run(job("echo free"))
    assert other.stdout == "free\n"

    (tmp_path / "in").write_text("at last")
    outcome = node.wait(reading)
    assert (outcome.stdout, outcome.failure) == ("at last", None)
    assert outcome.started.at > other.started.at
    node.runner.stop(*keys(writing))
    assert node.wait(writing)[:3] == (None, None, None)


def test_a_reader_that_never_reads_cannot_keep_a_finished_job_alive(node, tmp_path):
    os.mkfifo(tmp_path / "out")
    reader = os.open(tmp_path / "out", os.O_RDONLY | os.O_NONBLOCK)
    outcome = node.run(job("yes | head -c 60000", **redirected(tmp_path / "out", label=True)))
    os.close(reader)
    assert (outcome.status, outcome.losses) == (0, ("some output was not written",))


def test_an_outsider_that_holds_a_jobs_stdout_costs_it_nothing(node, tmp_path):
    line = "echo $$; until [ -e held ]; do sleep 0.01; done; printf last"
    launch = job(line, cwd=str(tmp_path), **redirected(out := tmp_path / "out", label=True))
    node.runner.launch(launch)
    pid = node.until(lambda: out.exists() and out.read_text()).split()[1]
    with open(f"/proc/{pid}/fd/1", "wb"):  # noqa: PTH123
        (tmp_path / "held").touch()
        assert node.wait(launch).losses == ()
    assert out.read_text() == f"0: {pid}\n0: last\n"


def test_a_file_server_that_stalls_for_longer_than_the_grace_loses_nothing(node, tmp_path):
    line = "echo $$; until [ -e stalled ]; do sleep 0.01; done; echo last"
    with file_server(tmp_path / "far") as server:
        launch = job(line, cwd=str(tmp_path), **redirected("far/out"))
        node.runner.launch(launch)
        pid = int(node.until(lambda: server.data))
        server.is_up.clear()
        (tmp_path / "stalled").touch()
        node.until(lambda: not is_alive(pid))
        time.sleep(0.8)
        server.is_up.set()
        assert node.wait(launch).losses == ()
    assert server.data == b"%d\nlast\n" % pid
