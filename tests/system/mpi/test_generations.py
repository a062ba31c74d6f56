"""A shepherd from before an upgrade, and a job's later attempts."""

import subprocess
import sys

import pytest

from skerry.scheduler.node.launch.plan import plan_for
from tests import needs
from tests.scheduler.node.rig import Rig, job, keys, task
from tests.system.mpi.jobs import speaker


def start_outdated_shepherd(rig, directory, release):
    archive = [needs.program("git"), "-C", needs.ROOT, "archive", f"{release}:scheduler/node"]
    if (done := subprocess.run(archive, capture_output=True)).returncode:
        pytest.skip(f"needs commit {release} in git")
    subprocess.run(["tar", "-x", "-C", directory, "shepherd"], input=done.stdout, check=True)
    boot = [sys.executable, "-Sc", "from shepherd.main import main; main()"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    subprocess.run(
        [*boot, rig.state / "shepherd", rig.runtime], cwd=directory, check=True, **streams
    )


def released_plan(*arguments):
    plan = plan_for(*arguments)
    return plan | {"kept_limit": plan["kept_limit"][0]}


@pytest.mark.parametrize("release", ["9a50161", "871f299"])
def test_a_released_shepherd_keeps_its_jobs_and_a_new_one_gets_the_next(
    tmp_path, monkeypatch, release
):
    rig = Rig(tmp_path)
    start_outdated_shepherd(rig, tmp_path, release)
    try:
        old = job(f"echo $PPID; until [ -e {tmp_path}/done ]; do sleep 0.02; done; exit 5")
        with monkeypatch.context() as before_the_upgrade:
            before_the_upgrade.setattr("skerry.scheduler.node.client.REVISION", 0)
            before_the_upgrade.setattr("skerry.scheduler.node.local.plan_for", released_plan)
            assert rig.open().start(old) == [str(rig.shepherd)]

        rig.open(adopt=[(keys(old), old, None)])  # The daemon had not heard that it started.
        new = rig.run(job(task(speaker("barrier(); say(os.getppid())"), count=2)))
        assert new.stdout.split() == [str(rig.shepherds[1])] * 2
        (tmp_path / "done").touch()
        assert rig.wait(old).status == 5 << 8
    finally:
        rig.dispose()


def test_a_later_attempt_adds_to_the_kept_output(node):
    launch = job("echo $SKERRY_JOB_ATTEMPT")
    node.run(launch)
    assert node.run(launch._replace(attempt=2)).stdout == "1\n2\n"
