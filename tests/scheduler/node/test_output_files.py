"""Files that output is sent to: no job erases its fellows' lines, and each says why it ended."""

import os
import pwd
import time

import pytest

from skerry.jobspec.builder import build
from tests import needs
from tests.callers import ADA, bearer
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.file_server import file_server

ME = pwd.getpwuid(os.getuid()).pw_name


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), ["--topology", GPU_NODE]) as daemon:
        yield daemon


def writing(cwd, line, stdout="out", stderr=None, mode="truncate", **options):
    paths = {"stdout": stdout, "stderr": stderr}
    output = {name: {"path": str(path)} for name, path in paths.items() if path} | {"mode": mode}
    command = ["sh", "-c", line] if isinstance(line, str) else line
    return build(command, cwd=str(cwd), shell_options={"output": output}, **options)


def bulk(daemon, *jobspecs, params=None, **body):
    body |= {"jobspec": jobspecs[0]} if "copies" in body else {"jobspecs": jobspecs}
    response = daemon.http.post("/v1/jobs/bulk", json=body, params=params)
    assert response.status_code == 201, response.text
    return response.json()["ids"]


def wait(daemon, ids):
    assert daemon.http.post("/v1/jobs/wait", json={"ids": ids}).json()["done"]


def lines(path):
    return path.read_text().splitlines()


@pytest.mark.parametrize("rules", [{}, {"max_running": 1}], ids=["at once", "in turn"])
def test_copies_replace_an_earlier_sweeps_lines_and_keep_each_others(daemon, tmp_path, rules):
    for sweep in "first", "second":
        jobspec = writing(tmp_path, f"echo {sweep} $SKERRY_JOB_CC")
        wait(daemon, bulk(daemon, jobspec, copies=20, **rules))
        assert sorted(lines(tmp_path / "out")) == sorted(f"{sweep} {n}" for n in range(20))


def test_tasks_on_several_nodes_share_a_file(serve, tmp_path):
    daemon, out = serve("--topology", GPU_NODE, "--nodes", 4), tmp_path / "out"
    for mode, left in ("truncate", []), ("truncate", []), ("append", ["old"]):
        jobspec = writing(tmp_path, "echo $SKERRY_TASK_RANK", mode=mode, nodes=4, tasks=8)
        assert daemon.wait(daemon.submit(jobspec))["result"] == "COMPLETED"
        assert sorted(lines(out)) == [*"01234567", *left]
        out.write_text("old\n")


def test_jobs_share_a_file_however_they_spell_it_and_still_empty_their_own(daemon, tmp_path):
    for name in "out", "a.err", "b.err", "0.txt", "1.txt":
        (tmp_path / name).write_text("old\n")
    jobspecs = [
        writing(tmp_path, "echo a; echo A >&2", "./out", "{{name}}.err", name="a"),
        writing("/", "echo b; echo B >&2", tmp_path / "out", tmp_path / "b.err"),
        writing(tmp_path, "echo c >&2", "{{task.id}}.txt", "{{name}}", name="out"),
        writing(tmp_path, "echo d", "{{task.id}}.txt", tasks=2),
    ]
    wait(daemon, bulk(daemon, *jobspecs, max_running=1))
    found = {file.name: "".join(lines(file)) for file in tmp_path.iterdir()}
    assert found == {"out": "abc", "a.err": "A", "b.err": "B", "0.txt": "d", "1.txt": "d"}


def test_a_restart_neither_erases_a_shared_file_nor_forgets_to_empty_one(daemon, tmp_path):
    sweeps = {}
    for name in "begun", "waiting":
        (tmp_path / name).write_text("old\n")
        jobspec = writing(tmp_path, "echo $SKERRY_JOB_CC", name)
        sweeps[name] = bulk(daemon, jobspec, copies=2, params={"urgency": 0})
    first, *others = (job for ids in sweeps.values() for job in ids)
    daemon.cli("release", first)
    daemon.wait(first)
    daemon.restart(kill=True)
    daemon.cli("release", *others)
    wait(daemon, others)
    assert [sorted(lines(tmp_path / name)) for name in sweeps] == [["0", "1"]] * 2


def test_a_copy_that_never_begins_erases_nothing_and_its_line_is_kept(daemon, tmp_path):
    (out := tmp_path / "out").write_text("old")
    canceled, other = bulk(daemon, writing(tmp_path, "echo new"), copies=2, params={"urgency": 0})
    daemon.cancel(canceled)
    daemon.wait(canceled)
    line = f"skerry: {canceled} never began: canceled by {ME}"
    assert lines(out) == ["old", line]
    daemon.cli("release", other)
    daemon.wait(other)
    assert lines(out) == [line, "new"]


def test_both_streams_keep_their_order_in_a_file_with_two_names(daemon, tmp_path):
    (tmp_path / "link").symlink_to("out")
    line = "for n in $(seq 200); do echo $n; echo $n >&2; done"
    daemon.wait(daemon.submit(writing(tmp_path, line, "out", "link")))
    assert lines(tmp_path / "out") == [str(n // 2) for n in range(2, 402)]


@pytest.mark.parametrize(
    ("line", "options", "verb"),
    [
        ("printf half; exec sleep 60", {"duration": 0.3}, "timed out"),
        ("printf half; kill -SEGV $$", {}, "failed"),
        (["./missing"], {}, "never began"),
    ],
)
def test_a_file_ends_with_why_its_job_was_ended(daemon, tmp_path, line, options, verb):
    (tmp_path / "out").write_text("old\n")
    job = daemon.wait(daemon.submit(writing(tmp_path, line, **options)))
    last = f"skerry: {job['id']} {verb}: {job['reason']['message']}"
    assert lines(tmp_path / "out") == ["half"] * (verb != "never began") + [last]


def test_a_job_that_exits_gets_no_line_but_its_dependant_does(daemon, tmp_path):
    failed = daemon.submit(writing(tmp_path, "echo oops; exit 3"))["id"]
    after = writing(tmp_path, "true", "{{id}}.{{task.id}}", dependencies=[f"afterok:{failed}"])
    job = daemon.wait(daemon.submit(after))["id"]
    assert lines(tmp_path / "out") == ["oops"]
    assert lines(tmp_path / f"{job}.0") == [
        f"skerry: {job} never began: it depends on {failed} (afterok), which failed"
    ]


def test_the_line_goes_where_each_tasks_errors_go_after_their_last_words(daemon, tmp_path):
    line = "trap 'echo bye >&2; exit' TERM; echo up; sleep 60 & wait"
    job = daemon.submit(writing(tmp_path, line, "out", "err{{task.id}}", tasks=2))["id"]
    eventually(lambda: (tmp_path / "out").exists() and lines(tmp_path / "out") == ["up", "up"])
    daemon.cancel(job)
    wait(daemon, [job])
    told = ["bye", f"skerry: {job} was canceled: canceled by {ME}"]
    assert [lines(tmp_path / name) for name in ("out", "err0", "err1")] == [["up"] * 2, told, told]


def test_attempts_follow_each_other_with_the_reason_between_them(daemon, tmp_path):
    line = "echo try $SKERRY_JOB_ATTEMPT; [ $SKERRY_JOB_ATTEMPT = 2 ] || kill -KILL $$"
    job = daemon.wait(daemon.submit(writing(tmp_path, line, retries=1, retry_delay=0)))["id"]
    why = "was queued again after attempt 1: a task was killed by signal 9 (Killed)"
    assert lines(tmp_path / "out") == ["try 1", f"skerry: {job} {why}", "try 2"]


def test_the_line_is_written_with_the_users_rights_alone(daemon, short_path):
    needs.root()
    short_path.chmod(0o1777)
    (roots := short_path / "roots").write_text("root's\n")
    ada = bearer(daemon, ADA)
    for name in "roots", "hers":
        jobspec = writing(short_path, "true", name)
        job = daemon.http.post("/v1/jobs?urgency=0", json=jobspec, headers=ada).json()
        daemon.cancel(job)
        daemon.wait(job)
    assert (lines(roots), (short_path / "hers").owner()) == (["root's"], ADA)


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o600), (0o002, 0o664)])
def test_a_file_made_for_the_line_follows_the_submitters_umask(daemon, tmp_path, umask, mode):
    options = "--urgency", 0, "--output", tmp_path / "out"
    job = daemon.cli("submit", *options, "true", umask=umask).stdout.strip()
    daemon.cancel(job)
    daemon.wait(job)
    assert (tmp_path / "out").stat().st_mode & 0o777 == mode


def test_a_file_server_that_hangs_holds_up_no_other_job_and_no_cancel(daemon, tmp_path):
    with file_server(tmp_path / "far") as server:
        server.is_up.clear()
        ids = bulk(daemon, writing(tmp_path, "true", "far/out"), copies=2)
        time.sleep(0.2)
        for job in ids:
            daemon.cancel(job)
        other = daemon.wait(daemon.submit(writing(tmp_path, ["./missing"])))
        assert other["id"] in (tmp_path / "out").read_text()
        assert [daemon.wait(job)["result"] for job in ids] == ["CANCELED"] * 2
        server.is_up.set()
        eventually(lambda: server.data.count(b"never began") >= 2)
