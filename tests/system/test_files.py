"""Files in and out of jobs, on a daemon's own node and on an agent."""

import hashlib
import json
import os
import signal
import subprocess
from urllib.parse import quote

import pytest

from skerry.api import Client, RefusedError, build
from skerry.jobspec import jobid
from skerry.scheduler.node.launch.output import archive_directory
from tests import needs
from tests.callers import BOB, bearer
from tests.daemon import eventually
from tests.netns import Network
from tests.scheduler.fleet.rig import REHEARSE, SECRET, Fleet, fleet_in, script, waiting_for

pytestmark = pytest.mark.slow

BOTH = ["node0", "node1"]
LIMIT = 64 << 20
on_each_node = pytest.mark.parametrize("node", BOTH)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    needs.a_full_run()
    with fleet_in(tmp_path_factory.mktemp("fleet"), *REHEARSE, "--max-output", "64MB") as fleet:
        fleet.join(BOTH[1:], *REHEARSE)
        yield fleet


@pytest.fixture
def daemon(fleet):
    return fleet.daemon


def submit(daemon, nodes, text, *keep, **system):
    return daemon.submit(script(nodes, text, keep=keep, **{"scratch": True} | system))


def run(daemon, nodes, text, *keep, **system):
    return daemon.wait(submit(daemon, nodes, text, *keep, **system))


def listing(daemon, job):
    return daemon.get(f"/v1/jobs/{job['id']}/files").json()


def kept(daemon, job):
    paths = [file["path"] for file in listing(daemon, job)["files"]]
    return {p: daemon.get(f"/v1/jobs/{job['id']}/files/{quote(p)}").content for p in paths}


@on_each_node
def test_files_go_in_and_come_back_by_the_command_line(daemon, node, tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "data/deep/blob").write_bytes(blob := bytes(range(256)) * 99)
    (program := tmp_path / "work.sh").write_text(
        '#!/bin/sh\nmkdir out; cp data/deep/blob note "$0" out\n'
        'echo "${OF_THE_CLIENT-unset}"; [ "$PWD" = "$SKERRY_JOB_TMPDIR" ]\n'
    )
    program.chmod(0o755)
    adding = "--add-file=work.sh", "--add-file=data", "--add-file=note=a\nb\n"
    options = "--scratch", *adding, "--keep=out/*", "--output=log", f"--requires=host:{node}"
    here = {"cwd": tmp_path, "env": daemon.env | {"OF_THE_CLIENT": "1"}}

    job = daemon.wait(daemon.cli("submit", *options, "./work.sh", **here).stdout.strip())
    fetched = daemon.cli("fetch", job["id"], "back", **here)

    assert (job["result"], job["warnings"], fetched.stderr) == ("COMPLETED", [], "")
    names = ["back/log", "back/out/blob", "back/out/note", "back/out/work.sh"]
    assert fetched.stdout.split() == names
    contents = [b"unset\n", blob, b"a\nb\n", program.read_bytes()]
    assert [(tmp_path / name).read_bytes() for name in names] == contents
    assert [os.access(tmp_path / name, os.X_OK) for name in names] == [False] * 3 + [True]
    assert "out/note (4" in daemon.cli("show", job["id"]).stdout


def test_curl_alone_will_do(daemon):
    def curl(path, *more):
        token = f"Authorization: Bearer {daemon.token}"
        words = [needs.program("curl"), "-sSf", "--noproxy", "*", "-H", token, *more]
        return subprocess.check_output([*words, f"{daemon.url}/v1/jobs{path}"], text=True)

    files = {"run": "#!/bin/sh\necho '<script>' > a.html; echo said\n"}
    short = {"command": ["./run"], "files": files, "scratch": True, "keep": ["*.html"]}
    id = json.loads(curl("", "-d", json.dumps(short | {"output": "log-{{id}}"})))["id"]
    curl(f"/{id}?wait=50")

    assert curl(f"/{id}/files/log-{id}?offset=1&length=2") == "ai"
    head, _, body = curl(f"/{id}/files/a.html", "-i").lower().partition("\n\n")
    assert body == "<script>\n"
    for guard in "type: application/octet-stream", "nosniff", "attachment", "policy: sandbox":
        assert guard in head


def test_the_client_lists_reads_and_fetches(daemon, tmp_path):
    client = Client(daemon.url, daemon.token)
    text = "head -c 20000000 /dev/zero >> in; : > empty; echo 1 | tee a > z"
    job = client.submit(build(["sh", "-c", text], scratch=True, files={"in": b"\xff"}, keep="*"))
    client.wait(job)

    sizes = {"a": 2, "empty": 0, "in": 20_000_001, "z": 2}
    assert [(f.path, f.size) for f in client.files(job)] == [*sizes.items()]
    assert client.fetch(job, tmp_path) == [tmp_path / name for name in sizes]
    assert (tmp_path / "a").read_text() == (tmp_path / "z").read_text() == "1\n"
    whole = b"\xff" + bytes(20_000_000)
    assert client.read_file(job, "in") == (tmp_path / "in").read_bytes() == whole
    with pytest.raises(RefusedError, match="has kept no file"):
        client.read_file(job, "../../token")


def test_patterns_match_as_in_a_shell_and_a_directory_is_kept_whole(daemon):
    text = """mkdir -p aa/b/c d/.e .f gg; touch aa/b/c/x.log aa/y.log aa/z .f/h.log d/.e/i d/j gg/k
    touch .l m 'n[1]' .o; ln -s ../aa aa/loop; ln -s gg linked; ln -s m to-m"""
    patterns = "**/*.log", "./d/", "linked/*", "?", ".o", "n[1]", "to-m", "none*"
    job = run(daemon, ["node0"], text, *patterns)

    assert list(kept(daemon, job)) == [
        ".o", "aa/b/c/x.log", "aa/y.log", "d/.e/i", "d/j", "linked/k", "m", "n[1]", "to-m"
    ]  # fmt: skip
    assert job["result"] == "COMPLETED"
    assert job["warnings"] == ["no file matches what it was to keep: 'none*'"]


@on_each_node
def test_what_is_no_plain_file_is_named_in_a_warning(daemon, node):
    text = r"""mkfifo fifo; ln -s /dev/zero zero; ln -s none dangling; mkdir d; ln -s .. d/up
    echo 1 > "$(printf 'caf\351')"; echo 2 > 'two
lines?%41'; echo 3 > é"""
    job = run(daemon, [node], text, ".")

    assert kept(daemon, job) == {"caf%E9": b"1\n", "two\nlines?%41": b"2\n", "é": b"3\n"}
    assert job["result"] == "COMPLETED"
    for name in "fifo", "zero", "dangling", "d/up", "caf%E9":
        assert f"'{name}'" in " ".join(job["warnings"])


@on_each_node
def test_a_file_past_the_limit_fails_the_job_and_costs_no_other_file(daemon, node):
    job = run(daemon, [node], "truncate -s 1T huge; echo 1 > small", "huge", "small")

    assert (job["result"], job["reason"]["code"]) == ("FAILED", "output_lost")
    assert job["warnings"] == [f"not kept (past the limit of {LIMIT} bytes, --max-output): 'huge'"]
    assert kept(daemon, job) == {"small": b"1\n"}
    assert "'huge'" in daemon.cli("fetch", job["id"]).stderr


@on_each_node
def test_a_job_that_ends_badly_keeps_its_files(daemon, node):
    failed = submit(daemon, [node], "echo 1 > a; exit 3", "a")
    stubborn = "echo 1 > a; trap '' TERM; echo ready; sleep 600"
    canceled = submit(daemon, [node], stubborn, "a", grace=0.1)
    limited = script([node], "echo 1 > a; sleep 600", scratch=True, keep=["a"])
    limited["attributes"]["system"]["duration"] = 2
    timed_out = daemon.submit(limited)
    eventually(lambda: daemon.stdout(canceled))
    assert daemon.http.get(f"/v1/jobs/{canceled['id']}/files").status_code == 409
    daemon.cancel(canceled)

    for job, result in (failed, "FAILED"), (canceled, "CANCELED"), (timed_out, "TIMEOUT"):
        assert (daemon.wait(job)["result"], kept(daemon, job)) == (result, {"a": b"1\n"})


def test_each_node_keeps_its_own_and_no_file_hides_another(daemon):
    job = run(daemon, BOTH, "echo $SKERRY_NODE | tee same > $SKERRY_NODE", "*", "node0")

    names = {"node0": 0, "node1": 1, "same": 0, "same@node1": 1}
    assert kept(daemon, job) == {name: b"node%d\n" % n for name, n in names.items()}
    assert job["warnings"] == []


def test_hosts_that_share_no_directory_lose_no_file_however_alike(tmp_path):
    (private := tmp_path / "private").mkdir()
    (tmp_path / "note").write_text("note\n")
    with Network() as network:
        head, *workers = map(network.host, ("head", "a", "b"))
        options = "--head", "--agents", f"{head.address}:8751"
        fleet = Fleet(daemon := head.serve(tmp_path, *options, env={"SKERRY_JOIN_TOKEN": SECRET}))
        try:
            for host in workers:
                (state := tmp_path / f"agent-{host.name}").mkdir()
                for directory in private, state:
                    host.keep_private(directory)
                fleet.add(host.name, *REHEARSE, prefix=host.prefix, env={"TMPDIR": "/dev/shm"})
            for agent in fleet.agents:
                agent.until("up")

            token = {"SKERRY_TOKEN": bearer(daemon, BOB)["Authorization"].split()[1]}
            text = "(cat note; id -un) > same; touch -d @9 same"
            words = "submit", "-N2", "--scratch", "--add-file=note", "--keep=same", "sh", "-c", text
            job = daemon.wait(daemon.cli(*words, env=daemon.env | token).stdout.strip())
            first = job["placement"][0]["node"]
            other, contents = "b" if first == "a" else "a", f"note\n{BOB}\n".encode()
            assert kept(daemon, job) == {"same": contents, f"same@{other}": contents}

            # These two have one inode number, one size and one time.
            text = "hostname > twin; touch -d @9 twin; stat -c %i twin"
            job = run(daemon, ["a", "b"], text, "*", scratch=False, cwd=str(private))
            assert len(set(daemon.stdout(job).split())) == 1
            assert sorted(kept(daemon, job).values()) == [b"a\n", b"b\n"]
        finally:
            for agent in fleet.agents:
                agent.close()


def test_a_file_that_nodes_share_is_listed_once_and_at_its_newest(daemon, tmp_path):
    (tmp_path / "still").write_text("1")
    (tmp_path / "grows").write_text("1")
    go = tmp_path / ".go"
    text = f"[ $SKERRY_NODE = node0 ] || {{ {waiting_for(go)}; printf 2 >> grows; }}"
    job = submit(daemon, BOTH, text, "*", scratch=False, cwd=str(tmp_path))
    first = archive_directory(daemon.state, jobid.decode(job["id"])) / "1.0"
    eventually(first.exists)
    go.touch()

    assert kept(daemon, daemon.wait(job)) == {"grows": b"12", "grows@node0": b"1", "still": b"1"}


@on_each_node
def test_a_retry_replaces_the_files_of_the_attempt_before(daemon, node):
    text = "touch $SKERRY_JOB_ATTEMPT; [ $SKERRY_JOB_ATTEMPT = 2 ]"
    job = run(daemon, [node], text, "*", retries=1, **{"retry-delay": 0})

    assert (list(kept(daemon, job)), listing(daemon, job)["attempt"]) == (["2"], 2)
    directory = archive_directory(daemon.state, jobid.decode(job["id"]))
    eventually(lambda: len(list(directory.iterdir())) == 1)


def test_a_batch_script_keeps_what_its_jobs_have_written(daemon, tmp_path):
    inner = f"{' '.join(daemon.command)} submit cp note copy"
    (tmp_path / "note").write_text("1")
    (tmp_path / "s.sh").write_text(f"#!/bin/sh\n# skerry: --scratch --keep=copy\n{inner}\n")
    job = daemon.cli("batch", "--add-file=note", "s.sh", cwd=tmp_path).stdout.strip()

    assert kept(daemon, daemon.wait(job)) == {"copy": b"1"}


def test_only_its_owner_and_admins_see_them(daemon):
    job = run(daemon, ["node0"], "touch a", "a")
    other = bearer(daemon, "nobody")

    for route in "files", "files/a":
        assert daemon.http.get(f"/v1/jobs/{job['id']}/{route}", headers=other).status_code == 403


@pytest.mark.parametrize("victim", ["daemon", "agent"])
def test_a_kill_in_the_middle_of_the_transfer_loses_nothing(fleet, daemon, victim):
    agent, text = fleet.agents[0], "head -c 60000000 /dev/urandom | tee big | sha256sum"
    job = submit(daemon, ["node1"], text, "big")
    archive = archive_directory(daemon.state, jobid.decode(job["id"])) / "1.1"
    eventually(archive.exists)
    agent.process.send_signal(signal.SIGSTOP)
    assert archive.stat().st_size < 60_000_000 and daemon.job(job)["state"] != "INACTIVE"

    if victim == "daemon":
        daemon.restart(kill=True)
        agent.process.send_signal(signal.SIGCONT)
    else:
        agent.stop(signal.SIGKILL)
        agent.start()

    assert daemon.wait(job)["result"] == "COMPLETED"
    assert hashlib.sha256(kept(daemon, job)["big"]).hexdigest() in daemon.stdout(job)
    eventually(lambda: not list(agent.state.glob("spool/*")))


def test_a_job_that_ends_while_the_daemon_is_dead_keeps_its_files(daemon, tmp_path):
    text = f"echo ready; {waiting_for(tmp_path / 'go')}; echo 1 > a"
    job = submit(daemon, ["node0"], text, "a")
    eventually(lambda: daemon.stdout(job))
    daemon.stop(kill=True)
    (tmp_path / "go").touch()
    eventually(archive_directory(daemon.state, jobid.decode(job["id"])).exists)
    daemon.start()

    assert kept(daemon, daemon.wait(job)) == {"a": b"1\n"}
