"""Jobs in containers, through a real daemon and the real runtimes."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from skerry.jobspec import idset
from skerry.jobspec.builder import build
from tests import needs
from tests.daemon import Daemon, eventually
from tests.scheduler.discovery.fake_nvml import FakeDriver, gpu, mig_slice
from tests.scheduler.fleet.rig import fleet_in, is_frozen
from tests.scheduler.node import runtimes
from tests.scheduler.node.rig import require
from tests.scheduler.node.runtimes import IMAGE
from tests.terminals import Session

pytestmark = pytest.mark.slow

AWKWARD = {"SECRET": "pass word=$(id) `id` \"'#", "LINES": "one\ntwo\r", "EMPTY": ""}
PRINT_AWKWARD = 'printf "%s|" "$SECRET" "$LINES" "${EMPTY-unset}"'
AWKWARD_PRINTED = "".join(f"{value}|" for value in AWKWARD.values())
PRINT_CPUS = "grep Cpus_allowed_list /proc/self/status | cut -f2"


@pytest.fixture(scope="module")
def podman():
    directory = Path(tempfile.mkdtemp(prefix="podman-"))  # short, for sockets
    try:
        yield runtimes.private_podman(directory)
    finally:
        shutil.rmtree(directory)


@pytest.fixture(scope="module")
def daemon(podman, tmp_path_factory):
    environment = {"PATH": f"{podman.parent}:{os.environ['PATH']}", "DAEMONS_OWN": "1"}
    # Uncontained, so that only Podman's options can hold a job to its resources.
    daemon = Daemon(tmp_path_factory.mktemp("daemon"), ["--containment", "off"], environment)
    with contextlib.closing(daemon):
        yield daemon.start()


def boxed(script, cwd, container=None, options=None, **fields):
    options = {"container": {"image": IMAGE, **(container or {})}, **(options or {})}
    return build(["sh", "-c", script], cwd=str(cwd), shell_options=options, **fields)


def command_lines():
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            yield path.read_bytes().decode(errors="replace")


def containers_of(podman):
    """Those that Podman knows, and those that it has forgotten without telling runc."""
    listed = subprocess.check_output([podman, "ps", "--all", "--quiet"], text=True).split()
    states = subprocess.check_output(["runc", "list"], text=True).splitlines()
    return listed + [line for line in states if str(podman.parent) in line]


@pytest.mark.parametrize("options", [(), ("--pty",)])
def test_a_container_gets_stdin_or_a_terminal_and_commands_run_inside_it(daemon, options):
    script = "touch /inside; [ -t 0 ] && echo up-tty || echo up-pipe; read line; echo got $line"
    with Session(daemon, "run", *options, "--image", IMAGE, "sh", "-c", script) as session:
        session.expect("up-tty" if options else "up-pipe")
        job = daemon.jobs()[0]["id"]
        look = daemon.cli("exec", *options, job, "sh", "-c", "ls /inside; exit 3", input="")
        assert (look.returncode, "/inside\n" in look.stdout) == (3, True), look
        session.ask("word", "got word")
        assert session.wait() == 0


def test_a_container_is_told_its_port(daemon, tmp_path):
    job = daemon.submit(boxed("echo $SKERRY_PORT_WEB; exec sleep 600", tmp_path, ports=["web"]))

    assert int(eventually(lambda: daemon.stdout(job))) == daemon.job(job)["ports"]["web"]["port"]
    daemon.wait(daemon.cancel(job))


def test_a_container_gets_the_jobs_variables_directories_and_input(daemon, tmp_path):
    cwd, data, unnamed = tmp_path / 'a,b:"c" d=e', tmp_path / "data", tmp_path / "unnamed"
    for directory in (cwd, data, unnamed):
        directory.mkdir()
    (data / "file").write_text("mounted\n")
    (unnamed / "input").write_text("piped\n")
    script = f"""set -e; {PRINT_AWKWARD}; echo; cat - {data}/file $SKERRY_JOB_TMPDIR/sent
        echo $PATH $CUDA_VISIBLE_DEVICES $CONTAINER_HOST ${{DAEMONS_OWN-none}} $(ulimit -n)
        test ! -e {unnamed}; test -S ${{SKERRY_URL#unix:}}; touch made; exit 7"""
    limits = {"nofile": 99, "nproc": 999}
    # With CONTAINER_HOST, the client would go to another Podman.
    environment = AWKWARD | {"CONTAINER_HOST": f"unix://{tmp_path}/none"}
    options = {"input": {"stdin": {"path": str(unnamed / "input")}}, "rlimit": limits}
    jobspec = boxed(script, cwd, {"mounts": [str(data)]}, options, environment=environment)
    sent = {"mode": 0o100644, "data": "sent\n", "encoding": "utf-8"}
    jobspec["attributes"]["system"]["files"] = {"sent": sent}

    job = daemon.wait(daemon.submit(jobspec))

    assert job["exit_code"] == 7, daemon.get(f"/v1/jobs/{job['id']}/stderr").text
    assert daemon.stdout(job) == (
        f"{AWKWARD_PRINTED}\npiped\nmounted\nsent\n"
        f"{runtimes.IMAGE_PATH} -1 unix://{tmp_path}/none none 99\n"
    )
    assert (cwd / "made").exists()


def test_a_scratch_container_keeps_its_files_and_none_of_the_runtimes(daemon):
    short = {"command": ["sh", "-c", "cat in > out"], "container": {"image": IMAGE}}
    job = daemon.wait(daemon.submit(short | {"scratch": True, "files": {"in": "1"}, "keep": ["."]}))

    files = daemon.get(f"/v1/jobs/{job['id']}/files").json()["files"]
    assert [(file["path"], file["size"]) for file in files] == [("in", 1), ("out", 1)]
    assert (job["result"], job["warnings"]) == ("COMPLETED", [])


def test_a_container_gets_the_umask_and_soft_limits(daemon, tmp_path):
    script = "umask; ulimit -v; ulimit -f; ulimit -Sn; ulimit -Sn 100 && ulimit -Sn"
    # The client could not work under these.
    limits = {"as": 64 << 20, "fsize": 0, "nofile": 99, "nproc": 999}
    seen = daemon.run(boxed(script, tmp_path, umask=0o27, rlimit=limits))
    assert seen.split() == ["0027", "65536", "0", "99", "100"]


def test_each_task_has_a_container_on_its_own_cpus(daemon, tmp_path):
    if daemon.resources()["totals"]["cores"]["total"] < 2:
        pytest.skip("needs 2 cores")
    script = f"echo $SKERRY_TASK_RANK $({PRINT_CPUS})"

    job = daemon.wait(
        daemon.submit(boxed(script, tmp_path, {}, {"cpu-affinity": "per-task"}, tasks=2))
    )

    cpus = dict(line.split() for line in daemon.stdout(job).splitlines())
    both = idset.decode(cpus["0"]) + idset.decode(cpus["1"])
    assert sorted(both) == idset.decode(job["placement"][0]["cpus"])


def test_a_container_is_held_to_the_jobs_memory(daemon, tmp_path):
    fill = "dd if=/dev/zero of=/dev/null count=1"
    script = f"{fill} bs=8M && echo small && exec {fill} bs=200M"

    job = daemon.wait(daemon.submit(boxed(script, tmp_path, memory="64MB")))

    assert (daemon.stdout(job), job["result"], job["exit_code"]) == ("small\n", "FAILED", 137)


def test_a_container_is_killed_in_its_jobs_turn_and_held_to_its_instances_memory(
    serve, podman, tmp_path
):
    daemon = serve(env={"PATH": f"{podman.parent}:{os.environ['PATH']}"})
    require(daemon.resources()["enforcement"], "memory")
    show = "cat /proc/self/oom_score_adj"
    for fields in {}, {"memory": "1GB"}:
        plain = daemon.run({"command": show.split(), **fields})
        assert daemon.run(boxed(show, tmp_path, **fields)) == plain

    owner = daemon.cli("batch", "--mem", "150MB", "--wrap", "sleep 100").stdout.strip()
    hungry = boxed("dd if=/dev/zero of=/dev/null count=1 bs=200M", tmp_path)
    assert daemon.wait(daemon.submit(hungry, instance=owner))["exit_code"] == 137


def test_cancelling_reaches_the_task_and_no_secret_is_on_a_command_line(daemon, podman, tmp_path):
    script = "trap 'echo saved; exit' TERM; echo $SKERRY_TOKEN; while :; do sleep 0.1; done"
    job = daemon.submit(boxed(script, tmp_path, environment=AWKWARD))
    token = eventually(lambda: daemon.stdout(job)).strip()

    lines = "".join(command_lines())
    assert f"--name=skerry-{job['id']}" in lines
    assert not [secret for secret in (token, AWKWARD["SECRET"], "one\ntwo") if secret in lines]
    daemon.cancel(job)

    assert daemon.wait(job)["result"] == "CANCELED"
    assert daemon.stdout(job) == f"{token}\nsaved\n"
    assert containers_of(podman) == []


def test_a_container_that_ignores_its_time_limit_is_gone_when_the_job_ends(
    daemon, podman, tmp_path
):
    script = f"trap 'echo rang' ALRM; while :; do sleep 0.1; done # {tmp_path}"

    job = daemon.wait(daemon.submit(boxed(script, tmp_path, duration=2)))

    assert not [line for line in command_lines() if f"# {tmp_path}" in line]
    assert (job["result"], daemon.stdout(job)) == ("TIMEOUT", "rang\n")
    assert containers_of(podman) == []


def test_a_leased_container_is_removed_when_its_shepherd_and_its_agent_die(podman, tmp_path):
    with fleet_in(
        tmp_path, "--head", env={"PATH": f"{podman.parent}:{os.environ['PATH']}"}
    ) as fleet:
        daemon, (agent,) = fleet.daemon, fleet.join(["n1"], "--containment", "off")
        job = daemon.submit(boxed("echo up; sleep 100", tmp_path, retries=1))
        eventually(lambda: daemon.stdout(job))
        shepherd = daemon.shepherd(f"../{agent.state.name}/shepherd")
        agent.stop(signal.SIGKILL)
        os.kill(shepherd, signal.SIGKILL)
        daemon.cancel(job)
        try:
            eventually(lambda: not containers_of(podman))
        finally:
            agent.start().until("up")


def test_the_command_line_keeps_the_images_path_and_arguments_stay_arguments(daemon):
    script = 'echo $PATH "$@"'
    done = daemon.cli(
        "run", "--image", IMAGE, "sh", "-c", script, "sh", "--privileged", "-v", "/:/"
    )
    as_program = daemon.cli("run", "--image", IMAGE, "--", "--help")

    assert done.stdout == f"{runtimes.IMAGE_PATH} --privileged -v /:/\n", done.stderr
    assert as_program.returncode != 0
    assert "Usage" not in as_program.stdout


@pytest.mark.parametrize(
    ("container", "key"),
    [
        ({"image": "--privileged"}, "image"),
        ({"image": "docker://-v"}, "image"),
        ({"image": "ubuntu --privileged"}, "image"),
        ({"image": "./a\n.sif"}, "image"),
        ({"image": "a.sif", "runtime": "docker"}, "runtime"),
        ({"image": "a", "runtime": "/bin/sh"}, "runtime"),
        ({"image": "a", "mounts": ["data"]}, "mounts/0"),
        ({"image": "a", "mounts": ["/data", "//data/.."]}, "mounts/1"),
    ],
)
def test_a_bad_container_is_refused_with_its_place(daemon, container, key):
    answer = daemon.http.post("/v1/jobs", json={"command": ["true"], "container": container})

    assert answer.status_code == 422
    assert answer.json()["errors"][0]["pointer"] == f"/container/{key}"


def test_a_missing_runtime_fails_the_job_by_name(serve, tmp_path):
    daemon = serve(env={"PATH": str(tmp_path)})

    job = daemon.wait(daemon.submit({"command": ["true"], "container": {"image": "tool.sif"}}))

    assert job["result"] == "FAILED"
    assert "needs apptainer, which is not on the PATH of" in job["reason"]["message"]


def test_a_root_daemon_runs_the_client_and_the_removal_as_the_jobs_user(serve):
    needs.root()
    with tempfile.TemporaryDirectory(dir="/tmp") as public:
        Path(public).chmod(0o1777)
        client = Path(public, "docker")
        client.write_text(f"#!/bin/sh\necho $1 $(id -un) ${{DOCKER_CONFIG-none}} >> {public}/log\n")
        client.chmod(0o755)
        daemon = serve(env={"PATH": f"{public}:/usr/bin:/bin", "DOCKER_CONFIG": "roots"})
        token = daemon.http.post("/v1/tokens", json={"user": "nobody"}).json()["token"]
        jobspec = boxed(":", public, {"runtime": "docker"})

        theirs = {"Authorization": f"Bearer {token}"}
        job = daemon.wait(daemon.http.post("/v1/jobs", json=jobspec, headers=theirs).json())

        assert job["result"] == "COMPLETED", job
        assert Path(public, "log").read_text().splitlines() == [
            f"{verb} nobody none" for verb in ("version", "run", "rm")
        ]


def test_a_job_waits_for_dockers_engine_and_its_node_runs_other_jobs(serve, tmp_path, short_path):
    needs.program("docker")
    engine = short_path / "s"
    daemon = serve(env={"DOCKER_HOST": f"unix://{engine}", "DOCKER_CONFIG": str(tmp_path)})
    job = daemon.submit(boxed(":", tmp_path, {"runtime": "docker"}, nodes=1))

    def pause():
        reason = daemon.job(job)["reason"] or {}
        return reason.get("code") == "retry_delay" and reason

    assert "Docker's engine does not answer" in eventually(pause)["message"]
    assert daemon.run({"command": ["echo", "plain"]}) == "plain\n"
    assert "no job starts" not in daemon.log
    with runtimes.docker_engine(engine) as requests:
        daemon.wait(job)
    assert [path for method, path, _ in requests if method == "POST" and "/create" in path]


def test_dockers_client_asks_for_the_jobs_gpus_by_uuid_and_for_removal(serve, tmp_path, short_path):
    needs.program("docker")
    driver = FakeDriver(tmp_path)
    piece = mig_slice("1g.10gb", 7)
    driver.set([gpu(0), gpu(1), gpu(2, slices=[piece])])
    engine = short_path / "s"
    address = {"DOCKER_HOST": f"unix://{engine}", "DOCKER_CONFIG": str(tmp_path)}
    daemon = serve(env=driver.environ | address)
    cases = [({"gpus": 2}, [gpu(0).uuid, gpu(1).uuid]), ({"mig": "any"}, [piece.uuid]), ({}, [])]

    with runtimes.docker_engine(engine) as requests:
        for fields, uuids in cases:
            requests.clear()
            environment = AWKWARD | {"NVIDIA_VISIBLE_DEVICES": "all"}
            jobspec = boxed(
                ":",
                tmp_path,
                {"runtime": "docker"},
                memory="1GB",
                environment=environment,
                **fields,
            )
            job = daemon.wait(daemon.submit(jobspec))

            ((path, asked),) = [(path, body) for method, path, body in requests if method == "POST"]
            host, variables = asked["HostConfig"], dict(v.split("=", 1) for v in asked["Env"])
            wanted = [(each["Count"], each["DeviceIDs"]) for each in host["DeviceRequests"] or ()]
            assert wanted == ([(0, uuids)] if uuids else [])
            assert variables["CUDA_VISIBLE_DEVICES"] == (",".join(uuids) or "-1")
            assert variables["NVIDIA_VISIBLE_DEVICES"] == (",".join(uuids) or "void")
            assert AWKWARD.items() <= variables.items()
            assert (host["CpusetCpus"], host["Memory"]) == (job["placement"][0]["cpus"], 1 << 30)
            is_contained = daemon.resources()["enforcement"]["memory"]["enforced"]
            assert (0 < host["OomScoreAdj"] < 1000) == is_contained
            assert (asked["Image"], asked["Cmd"]) == (IMAGE, ["sh", "-c", ":"])
            assert (asked["Entrypoint"], asked["User"]) == ([""], f"{os.getuid()}:{os.getgid()}")
            assert str(tmp_path) in [mount["Source"] for mount in host["Mounts"]]
            method, removed, _ = requests[-1]
            assert method == "DELETE"
            assert f"/containers/{path.partition('name=')[2]}?force=1" in removed


@pytest.fixture(params=["local", "remote"])
def any_engine(request, daemon, podman, serve, tmp_path):
    """A daemon whose containers are its shepherd's descendants, or are not, as with Docker."""
    if request.param == "local":
        yield daemon
        return
    address, client = f"unix://{podman.parent}/socket", tmp_path / "podman"
    client.write_text(f'#!/bin/sh\nexec {podman} --url={address} "$@"\n')
    client.chmod(0o755)
    with subprocess.Popen([podman, "system", "service", "--time=0", address]) as service:
        try:
            eventually((podman.parent / "socket").exists)
            remote = serve("--containment", "off", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
            yield remote
            remote.cancel_all()
        finally:
            service.terminate()


def test_a_signal_reaches_into_a_container_and_so_do_stop_and_cont(any_engine, tmp_path):
    daemon = any_engine
    script = "trap 'echo poked' USR1; echo up; while :; do sleep 100 & wait; done"
    job = daemon.submit(boxed(script, tmp_path))["id"]
    eventually(lambda: daemon.stdout(job))
    processes = daemon.get(f"/v1/jobs/{job}/processes").json()["processes"]
    (pid,) = (each["pid"] for each in processes if each["command"] == "sh")

    for name in "STOP", "CONT", "USR1":
        assert daemon.cli("kill", "-s", name, job).returncode == 0
        eventually(lambda name=name: is_frozen(pid) == (name == "STOP"))

    eventually(lambda: "poked" in daemon.stdout(job))
    assert daemon.cli("kill", "-s", "STOP", job).returncode == 0
    daemon.cancel(job)
    assert daemon.wait(job)["exit_code"] == 143
