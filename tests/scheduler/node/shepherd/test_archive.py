"""Keeping files when the node is short of something, or its state directory moves."""

import os
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace

from skerry.scheduler.node import client
from skerry.scheduler.node.launch import output
from tests.disks import small_disk
from tests.scheduler.node.rig import Rig, job, keys


def keeping(line, *patterns):
    launch = job(line)
    return replace(launch, jobspec=launch.jobspec._replace(scratch=True, keep=patterns))


def archive_of(node, launch):
    return output.archive_path(node.state, keys(launch)[0]).read_bytes()


def test_too_many_files_are_a_loss_and_the_first_patterns_come_first(node, monkeypatch):
    monkeypatch.setattr(output, "KEPT_FILES", 1000)
    launch = keeping("seq 1000 | xargs touch; touch wanted", "wanted", "*", "wanted")

    (loss,) = node.run(launch).losses

    assert "the limit is 1,000 files" in loss
    lines = archive_of(node, launch).splitlines()[1:]
    assert len(lines) == 1000 and b"wanted" in lines[0]


@pytest.mark.slow
def test_a_file_that_the_disk_cannot_hold_leaves_its_room_to_the_others(node):
    launch = keeping("truncate -s 20M big; echo little > small", "big", "small")
    with small_disk(node.state / "files"):
        assert node.run(launch).losses == ("not kept (No space left on device): 'big'",)
        assert archive_of(node, launch).endswith(b"]\nlittle\n")


@pytest.mark.parametrize("signum", [signal.SIGSTOP, signal.SIGKILL], ids=["stalled", "killed"])
def test_a_copy_that_is_cut_short_is_a_loss(tmp_path, monkeypatch, signum):
    hasty = "import shepherd.part; shepherd.part.FLUSH_SECONDS = 1; main()"
    monkeypatch.setattr(client, "_BOOT", client._BOOT.replace("main()", hasty))
    node, launch = Rig(tmp_path).open(), keeping("truncate -s 8G big", "big")
    archive = output.archive_path(node.state, keys(launch)[0])
    try:
        node.runner.launch(launch)
        node.until(archive.exists)
        children = Path(f"/proc/{node.shepherd}/task/{node.shepherd}/children").read_text()
        (keeper,) = map(int, children.split())
        os.kill(keeper, signum)

        assert "stalled, or was killed" in node.wait(launch).losses[0]
    finally:
        node.dispose()
        archive.unlink()


def test_a_job_that_never_started_keeps_nothing(node, tmp_path):
    launch = job(["/no/such/program"], cwd=str(tmp_path))
    node.run(replace(launch, jobspec=launch.jobspec._replace(keep=("*",))))

    assert not output.archived_parts(node.state, launch.job)


def test_files_that_are_kept_in_a_former_state_directory_are_brought_over(node, tmp_path_factory):
    launch, new = keeping("echo kept > a", "a"), tmp_path_factory.mktemp("new")
    output.bring_over(key := keys(launch)[0], node.state, new)
    node.run(launch)
    output.replace_links([launch.job], new)

    archive = output.archive_path(new, key)
    assert not archive.is_symlink() and archive.read_bytes().endswith(b"kept\n")
