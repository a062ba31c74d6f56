import json
import os
import sqlite3
import subprocess
from contextlib import closing

import pytest
from pynvml import NVML_ERROR_LIB_RM_VERSION_MISMATCH as VERSION_MISMATCH

from skerry.api.doctor import Finding, checks
from skerry.api.server.settings import Settings
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.graph.source import ClusterSource
from skerry.scheduler.store.migrations import SCHEMA_VERSION
from tests import needs
from tests.api.rig import MIG_CLUSTER
from tests.daemon import SKERRY
from tests.scheduler.discovery.conftest import driver, machine  # noqa: F401
from tests.scheduler.discovery.fake_nvml import gpu

pytestmark = pytest.mark.usefixtures("no_outside_daemon")
SERVE_OPTIONS = [MIG_CLUSTER]


def troubles(findings):
    found = [each for each in findings if each.status != "ok"]
    assert all(each.advice for each in found), found
    return [(each.check, each.status, f"{each.message} -> {each.advice}") for each in found]


def has(findings, check, status, *words):
    alike = [text for *kind, text in troubles(findings) if kind == [check, status]]
    return any(all(word in text for word in words) for text in alike)


def database(directory, version):
    with closing(sqlite3.connect(directory / "skerry.db")) as made:
        made.executescript(f"PRAGMA journal_mode = WAL; PRAGMA user_version = {version}")


@pytest.fixture
def examine(machine, driver):  # noqa: F811
    def examine(gpus=(), start_status=0):
        driver.set(list(gpus), start_status=start_status)
        environ = driver.environ | {"PATH": str(machine.programs)}
        host = Host(machine.root, environ, frozenset(range(4)))
        return checks.check_hardware(host, ClusterSource())[0]

    return examine


@pytest.fixture
def no_trial(monkeypatch):
    monkeypatch.setattr(checks, "try_jobs", lambda _: ())


def test_with_no_daemon_it_passes_and_makes_nothing(skerry, tmp_path, monkeypatch):
    monkeypatch.setenv("SKERRY_SHARED_DIR", str(tmp_path / "shared"))
    outcome = skerry("doctor", "--state", tmp_path / "state", "--json")
    report = json.loads(outcome.stdout)

    assert (outcome.returncode, report["ok"]) == (0, True)
    checks = {finding["check"] for finding in report["findings"]}
    assert checks >= {"hwloc", "isolation", "gpus", "cgroups", "state", "trial", "daemon"}
    assert report["findings"][-1]["advice"] == "start one with `skerry serve`"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("no_trial")
def test_a_daemon_that_answers_adds_its_lock_and_its_drains(daemon, skerry, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    daemon.http.post("/v1/nodes/node1/drain", json={"reason": "a bad\x1b fan"})

    outcome = skerry("doctor", "--state", daemon.state)

    assert outcome.returncode == 0
    assert f"locked by process {daemon.process.pid}" in outcome.stdout
    assert r"node1 is drained: a bad\x1b fan" in outcome.stdout
    assert skerry("doctor", "--state", daemon.state, "--strict").returncode == 1


@pytest.mark.usefixtures("no_trial")
def test_a_daemon_that_was_named_must_answer(skerry, tmp_path):
    outcome = skerry("doctor", "--state", tmp_path, "--url", f"unix:{tmp_path}/none")
    assert outcome.returncode == 1 and "1 problem," in outcome.stdout


def test_a_trial_job_that_fails_is_a_problem_with_its_reason(skerry, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_trials", lambda _: [checks._Trial("a job", "exit 3", {})])

    outcome = skerry("doctor", "--state", tmp_path, "--json")

    (found,) = (each for each in json.loads(outcome.stdout)["findings"] if each["check"] == "trial")
    assert (outcome.returncode, found["status"]) == (1, "problem")
    assert found["message"].startswith("a job failed: ") and "3" in found["message"]


def test_a_python_in_which_no_instance_starts_is_a_problem(tmp_path, monkeypatch):
    (tmp_path / "uvloop.py").write_text("raise ImportError('built for another Python')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert has(checks.try_jobs(Settings()), "trial", "problem", "built for another Python")


def test_isolated_cores_and_a_broken_lstopo_come_with_advice(examine, machine):  # noqa: F811
    assert has(examine(), "hwloc", "note", "install hwloc")
    machine.write("sys/devices/system/cpu/isolated", "3")
    machine.program("lstopo", "exit 3")

    findings = examine()

    assert has(findings, "isolation", "note", "1 of its 4 cores", "--use-isolated")
    assert has(findings, "hwloc", "warning", "exited with 3")


def test_a_driver_that_does_not_answer_is_a_warning(examine, machine):  # noqa: F811
    machine.write("proc/driver/nvidia/version", "NVRM version: 580.105.08")
    machine.card("0000:10:00.0")

    findings = examine([gpu(0)], VERSION_MISMATCH)

    assert has(findings, "driver", "warning", "NVML does not answer", "nvidia-smi")
    assert has(findings, "gpus", "warning", "on the PCI bus")


def test_missing_device_files_are_reported_and_not_made(examine, machine):  # noqa: F811
    (machine.root / "dev/nvidia0").unlink()
    machine.program("nvidia-modprobe", f": > {machine.root}/dev/nvidia0")

    findings = examine([gpu(0)])

    assert has(findings, "discovery", "warning", "/dev/nvidia0", "nvidia-modprobe -c 0")
    assert ("driver", "ok", "NVIDIA 580.105.08 answers through NVML", None) in findings
    assert not (machine.root / "dev/nvidia0").exists()


def test_on_cgroups_it_agrees_with_a_daemon_and_what_is_required_is_a_problem(serve, tmp_path):
    needs.root()
    hiding = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none /sys/fs/cgroup; exec "$@"',
        "-",
    ]
    command = [*SKERRY, "doctor", "--json", "--state", tmp_path, "--containment", "required"]

    def findings(*prefix):
        report = json.loads(subprocess.run([*prefix, *command], capture_output=True).stdout)
        return [Finding(**each) for each in report["findings"]]

    hidden, plain = findings(*hiding), findings()

    assert has(hidden, "cgroups", "problem", "more memory", "no cgroup with memory is mounted")
    assert {each.status for each in hidden if each.check == "trial"} == {"ok"}
    enforcement = serve().get("/v1/resources").json()["enforcement"]
    told = [each for each in plain if each.check == "cgroups"]
    for kind, finding in zip(("cpus", "memory"), told, strict=False):
        assert finding.message.endswith(enforcement[kind]["how"])
        assert (finding.status == "ok") == enforcement[kind]["enforced"]


def test_the_trial_runs_on_the_login_node_of_an_allocation(tmp_path, monkeypatch):
    (tmp_path / "scontrol").touch(0o755)
    (tmp_path / "scontrol").write_text(
        "#!/bin/sh\necho 'JobId=7\n  Nodes=elsewhere CPU_IDs=0 Mem=0 GRES='\n"
    )
    told = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "elsewhere"}
    monkeypatch.setattr(os, "environ", os.environ | told)
    monkeypatch.setattr(checks, "_trials", lambda _: [checks._Trial("a job", "true", {})])
    assert list(checks.try_jobs(Settings()))[-1].message == "a job ran"


def test_a_state_directory_that_others_can_use_is_a_problem(tmp_path):
    tmp_path.chmod(0o777)
    (tmp_path / "token").touch(0o644)

    findings = list(checks.check_state(tmp_path))

    assert has(findings, "state", "problem", f"chmod 700 {tmp_path}")
    assert has(findings, "state", "warning", f"chmod 600 {tmp_path}/token")
    assert has(checks.check_state(tmp_path / "token" / "x"), "state", "problem", "not a directory")


@pytest.mark.parametrize(
    ("version", "status", "word"),
    [(SCHEMA_VERSION + 1, "problem", "upgrade"), (1, "note", "migrates")],
)
def test_another_format_is_told_and_left_as_it_is(tmp_path, version, status, word):
    database(tmp_path, version)
    before = (tmp_path / "skerry.db").read_bytes()

    assert has(checks.check_state(tmp_path), "state", status, word)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_damaged_database_is_a_problem(tmp_path):
    (tmp_path / "skerry.db").write_bytes(b"not a database" * 100)
    assert has(checks.check_state(tmp_path), "state", "problem", "backup")


@pytest.mark.parametrize(
    ("kind", "status"), [("tmpfs", "warning"), ("nfs4", "note"), ("xfs", "ok")]
)
def test_the_file_system_is_that_of_the_nearest_mount(tmp_path, kind, status):
    table = tmp_path / "mounts"
    disk = f"2 1 8:2 / {tmp_path}/my\\040disk rw - {kind} b rw"
    table.write_text(f"1 0 8:1 / / rw - ext4 a rw\n{disk}\n")
    finding = checks._file_system(tmp_path / "my disk" / "state", table)
    assert finding.status == status and kind in finding.message


def test_a_full_disk_is_a_problem(tmp_path, monkeypatch):
    nearly_full = os.statvfs_result((4096, 4096, 1000, 10, 10, 100, 50, 50, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: nearly_full)
    assert has(checks.check_state(tmp_path), "state", "problem", "only 40 KB", "--keep-for")
