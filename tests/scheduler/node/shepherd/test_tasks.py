"""What a task gets: environment, directory, files, limits, CPUs and a clean process state."""

import os
import pwd
import resource
import signal
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from skerry.jobspec import jobid
from skerry.jobspec.model import Affinity, File
from skerry.scheduler.model.inventory import Core, Inventory
from skerry.scheduler.node import accounts
from skerry.scheduler.node.shepherd.mounts import Mounts
from tests.scheduler.node.rig import CPUS, Rig, grant, job, machine, nvidia, task

SHOW_CPUS = [
    sys.executable,
    "-Sc",
    "import os; os.write(1, b'%a\\n' % sorted(os.sched_getaffinity(0)))",
]
# Each is started by the shepherd itself, and by a fork of it.
both_ways = pytest.mark.parametrize("way", [{}, {"stdin": os.devnull}], ids=["direct", "forked"])


def variables(outcome):
    return dict(line.split("=", 1) for line in outcome.stdout.splitlines())


def test_the_jobspecs_environment_is_the_whole_environment(node):
    given = {"A": "ä b", "GONE": "1", "HOSTNAME": "laptop", "FLUX_URI": "local:///elsewhere"}
    given |= {"PMI_FD": "1", "PMI_PORT": "a:1", "PMIX_RANK": "3", "PMIX_MCA_gds": "hash"}
    entry = task(["env"], environment={"GONE": None, "B": "{{id}}"})
    launch = job(entry, environment=given, copy=7)
    seen = variables(node.run(launch))
    twins = {
        "JOB_ID": jobid.encode(launch.job),
        "JOB_SIZE": "1",
        "JOB_NNODES": "1",
        "JOB_CC": "7",
        "JOB_TMPDIR": seen["SKERRY_JOB_TMPDIR"],
        "TASK_RANK": "0",
        "TASK_LOCAL_ID": "0",
    }
    assert seen == {
        **{f"{name}_{key}": twins[key] for name in ("SKERRY", "FLUX") for key in twins},
        "SKERRY_JOB_ATTEMPT": "1",
        "A": "ä b",
        "B": "{{id}}",
        "PMIX_MCA_gds": "hash",
        "HOSTNAME": "node0",
        "SKERRY_NODE": "node0",
        "SKERRY_URL": "unix:/s",
        "SKERRY_TOKEN": "key",
        "SKERRY_GPU_UUIDS": "",
        "CUDA_VISIBLE_DEVICES": "-1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "PYTHONUNBUFFERED": "1",
        "SKERRY_DEFAULTS": "PYTHONUNBUFFERED=1",
    }


def test_a_job_that_states_nothing_gets_a_logins_minimum_at_home(node):
    account = pwd.getpwuid(os.getuid())
    seen = variables(node.run(job(["env"])))
    plain = {name for name in seen if not name.startswith(("SKERRY", "FLUX", "CUDA", "OMPI"))}
    assert plain == {"PATH", "HOME", "USER", "LANG", "PYTHONUNBUFFERED"}
    home = Path.home() if account.pw_dir == "/nonexistent" else Path(account.pw_dir)
    assert (seen["HOME"], seen["USER"]) == (str(home), account.pw_name)
    at_home = node.run(job(["pwd"], cwd=None))
    if home.is_dir():
        assert at_home.stdout == f"{home.resolve()}\n"
    else:
        assert f"working directory '{home}'" in at_home.failure.note


def test_a_daemon_whose_account_has_no_home_lends_its_own_to_no_one_else(monkeypatch):
    unknown = 2**31 - 7
    monkeypatch.setenv("HOME", "/srv/skerry")
    for daemons_uid, home in (unknown, "/srv/skerry"), (0, "/"):
        monkeypatch.setattr(os, "geteuid", lambda uid=daemons_uid: uid)
        assert accounts.account.__wrapped__(unknown) == (str(unknown), home)


def test_gpus_are_listed_one_by_one_and_hidden_from_a_job_without_any(node):
    four = machine(gpus=map(nvidia, range(4)))
    inherited = {"CUDA_VISIBLE_DEVICES": "0,1"}
    for gpus, expected in ((0b1111, "0,1,2,3"), (0, "-1")):
        launch = job(["env"], grants=[grant((1, gpus))], on=four, environment=inherited)
        assert variables(node.run(launch))["CUDA_VISIBLE_DEVICES"] == expected


def test_one_shepherd_runs_every_node_of_a_rehearsal(node):
    grants = [grant(1, 2, rank=3), grant(1, rank=5)]
    line = "echo $SKERRY_NODE $SKERRY_TASK_RANK $SKERRY_TASK_LOCAL_ID {{node.id}} {{size}}"
    outcome = node.run(job(line, grants=grants, on=machine()))
    assert sorted(outcome.stdout.splitlines()) == [
        "node3 0 0 0 3",
        "node3 1 1 0 3",
        "node5 2 0 1 3",
    ]


def test_a_node_with_no_task_ends_at_once(node):
    launch = job(task("echo hi", "total"), grants=[grant(1), grant(1, rank=1)])
    assert node.run(launch).stdout == "hi\n"


@both_ways
def test_a_directory_that_cannot_be_entered_fails_the_job(node, way):
    outcome = node.run(job("echo ran", cwd="/no/such", **way))
    assert (outcome.failure.type, outcome.started, outcome.stdout) == ("exec", None, "")
    assert "working directory '/no/such': No such file" in outcome.failure.note


@both_ways
@pytest.mark.parametrize(
    ("text", "mode", "code", "said"),
    [
        ("#!/bin/sh\nexit 3", 0o755, 3, None),
        ("exit 4", 0o755, 4, None),
        (None, 0, 127, "'tool' was not found in the job's PATH"),
        ("#!/bin/sh\n", 0o644, 126, "is not an executable file"),
        ("#!/bin/sh\r\n", 0o755, 127, "its interpreter was not found"),
        ("\x7fELF\0", 0o755, 126, "Exec format error"),
    ],
)
def test_programs_are_found_by_the_jobs_own_path(node, tmp_path, way, text, mode, code, said):
    if text:
        (tmp_path / "tool").write_text(text)
        (tmp_path / "tool").chmod(mode)
    outcome = node.run(job(["tool"], environment={"PATH": f"/no/such:{tmp_path}"}, **way))
    assert outcome.status == code << 8
    assert said in outcome.failure.note if said else outcome.failure is None


def test_one_missing_program_stops_the_tasks_that_had_started(node):
    outcome = node.run(job(["sleep", "100"], ["no-such-program"]))
    assert (outcome.failure.type, outcome.status) == ("exec", 127 << 8)


def test_files_are_unpacked_into_a_private_directory_that_is_removed(node):
    script = b"#!/bin/sh\ncd $SKERRY_JOB_TMPDIR; pwd; stat -c '%a' .; stat -c '%a %Y' d/f; cat l"
    files = (
        File("script", stat.S_IFREG | 0o700, script),
        File("l", stat.S_IFLNK | 0o777, b"d/f"),
        File("d", stat.S_IFDIR | 0o500, b""),
        File("d/f", stat.S_IFREG | 0o640, b"data", 1000),
    )
    directory, *rest = node.run(job(["{{tmpdir}}/script"], files=files)).stdout.split()
    assert rest == ["700", "640", "1000", "data"]
    assert not Path(directory).exists()


def test_a_directory_that_is_cleaned_as_files_are_unpacked_is_the_nodes_fault(node, tmp_path):
    files = tuple(File(f"f{number:04}", stat.S_IFREG | 0o600, b"x") for number in range(4000))

    def clean():
        while not (first := next(tmp_path.glob("scratch/*/f0000"), None)):
            assert time.monotonic() < deadline
        first.unlink()

    deadline = time.monotonic() + 15
    with ThreadPoolExecutor() as pool:
        cleaning = pool.submit(clean)
        failure = node.run(job("true", files=files)).failure
        cleaning.result()

    assert failure.type == "node-unfit"
    assert "was cleaned" in failure.note


def test_no_file_is_unpacked_through_a_link(node, tmp_path):
    link = stat.S_IFLNK | 0o777
    files = File("out", link, bytes(tmp_path)), File("out/planted", link, b"x")
    assert "lies outside" in node.run(job("true", files=files)).failure.note
    assert not (tmp_path / "planted").is_symlink()


def test_each_job_finds_its_directory_empty_and_private(node):
    for change in ("true", "touch left", "chmod 777 .", "true", "true"):
        line = f"cd $SKERRY_JOB_TMPDIR; pwd; stat -c %a .; ls -A; {change}"
        directory, *rest = node.run(job(line)).stdout.split()
        assert rest == ["700"]
        assert not Path(directory).exists()


def test_limits_reach_the_task_and_leave_the_next_job_alone(node):
    line = "ulimit -Sn; ulimit -St; ulimit -Sv; ulimit -Ss"
    before = node.run(job(line)).stdout.split()
    harsh = (("nofile", 20), ("cpu", 1), ("as", 64 << 20), ("stack", 2 << 20))
    assert node.run(job(line, rlimits=harsh)).stdout.split() == ["20", "1", "65536", "2048"]
    assert node.run(job(line, rlimits=harsh[3:])).stdout.split() == [*before[:3], "2048"]
    assert node.run(job(line)).stdout.split() == before


def test_a_submitters_limits_and_umask_cost_no_fork_and_leave_the_shepherd_as_it_was(node):
    line = "echo $PPID; umask"
    shepherd, usual = node.run(job(line)).stdout.split()
    before = Path(f"/proc/{shepherd}/limits").read_text()
    threads = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    limits = {"nofile": 256, "cpu": 3600, "as": 4 << 30, "fsize": 1, "nproc": threads + 2000}
    for _ in range(5):  # The child of a starter may find that gone already.
        outcome = node.run(job(line, rlimits=tuple(limits.items()), umask=0o77))
        assert outcome.stdout.split() == [shepherd, "0077"]
    assert node.run(job(line)).stdout.split() == [shepherd, usual]
    assert Path(f"/proc/{shepherd}/limits").read_text() == before


def test_a_limit_above_the_hard_one_is_a_note(node):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    outcome = node.run(job("ulimit -Sn", rlimits=(("nofile", -1),)))
    assert (outcome.status, outcome.stdout) == (0, f"{hard}\n")
    assert outcome.notes == (f"rlimit nofile was lowered to the hard limit, {hard}",)


@both_ways
def test_a_task_inherits_nothing_of_the_daemons_process_state(tmp_path, way):
    rig = Rig(tmp_path)
    handler, umask = signal.signal(signal.SIGHUP, signal.SIG_IGN), os.umask(0o077)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        rig.open()
        status = rig.run(job(["cat", "/proc/self/status"], **way)).stdout
        descriptors = rig.run(job(["ls", "/proc/self/fd"], **way)).stdout.split()
    finally:
        signal.signal(signal.SIGHUP, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.umask(umask)
        rig.dispose()
    fields = dict(line.split(":", 1) for line in status.splitlines())
    assert int(fields["SigBlk"], 16) == 0
    assert int(fields["SigIgn"], 16) & ~(0b11 << 31) == 0  # 32 and 33 are the C library's own
    assert fields["Umask"].strip() == "0022"
    assert fields["NSpid"] == fields["NSpgid"] == fields["NSsid"]
    assert descriptors == ["0", "1", "2", "3"]  # the last is the listing itself


@both_ways
@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (Affinity("on"), [CPUS[:2], CPUS[:2]]),
        (Affinity("per-task"), [CPUS[:1], CPUS[1:2]]),
        (Affinity("map", (tuple(CPUS[1:2]),)), [CPUS[1:2], CPUS[1:2]]),
        (Affinity("off"), [CPUS, CPUS]),
    ],
)
def test_tasks_really_run_on_their_cpus(node, way, option, expected):
    if len(CPUS) < 2:
        pytest.skip("needs two CPUs")
    node.open(pinned=True)
    outcome = node.run(job(SHOW_CPUS, grants=[grant(1, 2)], cpu_affinity=option, **way))
    assert sorted(outcome.stdout.splitlines()) == sorted(map(str, expected))
    assert sorted(os.sched_getaffinity(node.shepherd)) == CPUS


@both_ways
@pytest.mark.parametrize("cpus", [(8000,), (CPUS[0], 8000)])
def test_a_cpu_that_has_gone_is_named_and_the_next_job_runs(node, way, cpus):
    node.open(pinned=True)
    outcome = node.run(job("echo ran", on=Inventory((Core(0, cpus, 0, 0),)), **way))
    assert (outcome.failure.bad_cpus, outcome.stdout) == ((8000,), "")
    assert outcome.failure.note == "CPU 8000 is offline or outside the cpuset"
    assert node.run(job(SHOW_CPUS)).stdout == f"{CPUS[:1]}\n"


def test_a_binding_that_cannot_work_fails_the_job_with_its_reason(node):
    outcome = node.run(job("true", grants=[grant(0)]))
    assert (outcome.failure.type, outcome.status) == ("exec", None)
    assert outcome.failure.note == "it has no core on node0 to run a task on"


def test_paths_on_a_file_server_are_recognised_through_links(tmp_path):
    table = tmp_path / "mounts"
    table.write_text(
        "1 0 8:1 / / rw shared:1 - ext4 a rw\n"
        f"2 1 0:9 / {tmp_path}/my\\040home rw - nfs4 b:/home rw\n"
    )
    (tmp_path / "link").symlink_to("my home/ada")
    (tmp_path / "loop").symlink_to("loop")
    local = Mounts(table).is_local
    names = ["my home/x", "link/bin", "other/../my home", "loop", "my homework", "mounts"]
    assert [local(f"{tmp_path}/{name}") for name in names] == [False] * 4 + [True] * 2
