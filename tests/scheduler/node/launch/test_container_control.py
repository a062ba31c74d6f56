"""Pinning, pausing and removing containers, with the real clients."""

import os
import shutil
import signal
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from skerry.jobspec.model import Affinity, Container
from skerry.scheduler.node.launch.hooks import containers
from skerry.scheduler.node.launch.hooks.containers import Containers
from skerry.scheduler.node.shepherd.cleanup import WITNESS
from tests import needs
from tests.daemon import eventually
from tests.scheduler.node import runtimes
from tests.scheduler.node.rig import CPUS, grant, job, task

NOBODY = 65534


@contextmanager
def podman_of(uid):
    directory = Path(tempfile.mkdtemp(prefix="podman-", dir="/tmp"))  # short, and for any user
    try:
        yield runtimes.private_podman(directory, uid)
    finally:
        for file in directory.rglob("pause.pid"):  # it keeps a user's namespace open
            os.kill(int(file.read_text()), signal.SIGKILL)
        shutil.rmtree(directory)


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_a_users_containers_are_pinned_though_the_runtime_widens_them(node, monkeypatch):
    script = "echo $SKERRY_TASK_RANK $(grep Cpus_allowed_list /proc/self/status | cut -f2)"
    launch = job(
        task(script),
        grants=[grant(2, 1)],
        cpu_affinity=Affinity("per-task"),
        container=Container(runtimes.IMAGE, runtime="podman"),
    )
    with podman_of(NOBODY) as podman:
        monkeypatch.setenv("PATH", f"{podman.parent}:/usr/bin:/bin")
        monkeypatch.setattr(tempfile, "tempdir", "/tmp")
        node.open(pinned=True, hooks=[Containers(real=True).apply])
        outcome = node.run(replace(launch, uid=NOBODY, url="http://nowhere"))
    assert sorted(outcome.stdout.splitlines()) == [f"0 {CPUS[1]}", f"1 {CPUS[0]}"], outcome


def test_a_job_whose_user_may_not_use_the_engine_fails_and_keeps_nothing(node, monkeypatch):
    needs.root()
    docker = needs.program("docker")
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    with tempfile.TemporaryDirectory(dir="/tmp") as public, runtimes.docker_engine(f"{public}/s"):
        Path(public).chmod(0o755)
        Path(public, "s").chmod(0o600)
        Path(public, "docker").touch(0o755)
        Path(public, "docker").write_text(f'#!/bin/sh\nexec {docker} -H unix://{public}/s "$@"\n')
        monkeypatch.setenv("PATH", f"{public}:/usr/bin:/bin")
        node.open(hooks=[Containers(real=False).apply])
        launch = job("true", container=Container("image", runtime="docker"))
        outcome = node.run(replace(launch, uid=NOBODY, url="http://nowhere"))
    assert outcome.status and not outcome.failure and not outcome.notes
    assert "permission denied" in outcome.stderr


def test_nor_does_one_whose_starter_is_killed_as_it_unpacks(node, monkeypatch, tmp_path):
    needs.program("docker")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    begun = []

    def slow_down(plan, *_):
        plan["files"] = [("slow", stat.S_IFDIR | 0o700, "", None)] * 100_000 + plan["files"]
        del plan["probe"]
        begun.append(Path(plan["tmpdir"], "slow"))

    node.open(hooks=[Containers(real=False).apply, slow_down])
    node.runner.launch(launch := job("true", container=Container("image", runtime="docker")))
    node.until(lambda: begun and begun[0].exists())
    starter = Path(f"/proc/{node.shepherd}/task/{node.shepherd}/children").read_text()
    os.kill(int(starter), signal.SIGKILL)

    assert "the process that starts its tasks" in str(node.wait(launch))


def test_without_its_engine_a_removal_succeeds_only_with_proof(tmp_path, monkeypatch):
    docker, witness = needs.program("docker"), tmp_path / WITNESS
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    id_file = Path(containers.id_file(str(tmp_path), 3))

    def succeeds():
        return subprocess.call(containers.removal("docker", docker, ["a"], str(tmp_path))) == 0

    assert not succeeds()  # someone has emptied the directory
    witness.touch()
    id_file.touch()
    assert succeeds()  # the client was killed before it had a container
    id_file.write_text("c0ffee")
    assert not succeeds()
    monkeypatch.setattr(containers, "boot_id", lambda: "an earlier boot")
    assert succeeds()


def test_the_containers_of_a_remote_podman_are_paused_and_can_be_removed_so(tmp_path):
    with podman_of(0) as podman:
        address, remote = f"unix://{podman.parent}/socket", tmp_path / "podman"
        remote.touch(0o755)
        remote.write_text(f'#!/bin/sh\nexec {podman} --url={address} "$@"\n')
        pause, unpause = containers.pausing("podman", str(remote), ["ours", "ended"])

        def state_after(command):
            subprocess.run(command, check=True)
            shown = [podman, "container", "inspect", "--format={{.State.Status}}", "ours"]
            return subprocess.run(shown, capture_output=True, text=True).stdout.strip()

        run = "run --detach --name=ours --network=host --entrypoint="
        subprocess.run([podman, *run.split(), runtimes.IMAGE, "sleep", "100"], check=True)
        with subprocess.Popen([podman, "system", "service", "--time=0", address]) as service:
            try:
                eventually((podman.parent / "socket").exists)
                assert state_after(pause) == "paused"
                assert state_after(unpause) == "running"
                assert state_after(pause) == "paused"
            finally:
                left = state_after(containers.removal("podman", str(remote), ["ours"], "/none"))
                service.terminate()
        assert left == ""
