"""A real shepherd's successors. A slow machine has any returned, so some tests try many times."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from skerry.scheduler.model.events import PartBegan, PartEnded, PartReturned, PartStarted
from skerry.scheduler.node.launch.layout import split
from skerry.scheduler.node.shepherd.cleanup import TempDirectories
from skerry.scheduler.node.shepherd.journal import Begun, Journal, lay_out, was_used
from tests.scheduler.node.rig import job, keys

pytestmark = pytest.mark.slow


def key(launch):
    return keys(launch)[0]


def line_up(node, first, *others):
    node.runner.launch(first)
    for before, launch in zip((first, *others), others, strict=False):
        node.runner.hand_over(*split(launch), key(before))


def is_returned(node, launch):
    """Wait until the successor is returned, or has begun."""
    return isinstance(node.until(lambda: first_report(node, launch)), PartReturned)


def first_report(node, launch):
    return next((report for report in node.reports if report.part == key(launch)), None)


def until_one_begins(node, *command, after=None, **fields):
    """Return a predecessor, and a successor that has begun."""
    for _ in range(200):
        line_up(node, first := job(after or ["true"]), second := job(*command, **fields))
        if not is_returned(node, second):
            return first, second
    raise AssertionError("every successor was returned")


def as_after_a_reboot(node, damage=bytes):
    path = node.state / "shepherd" / "journal"
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    path.write_bytes(damage(path.read_bytes().replace(boot, b"an earlier boot")))


def test_a_successor_begins_once_its_predecessor_has_ended(node):
    first, second = until_one_begins(node, "echo ran")
    assert node.wait(second).stdout == "ran\n"
    assert node.heard(PartEnded, key(first)).at <= node.heard(PartStarted, key(second)).at


@pytest.mark.parametrize("first", ["exec sleep 100", "sleep 100 & exit", ["no-such-program"]])
def test_successors_are_returned_unless_all_of_the_predecessor_is_gone_soon(node, tmp_path, first):
    others = [job(f"touch {tmp_path}/ran") for _ in range(3)]
    line_up(node, job(first), *others)
    assert all(is_returned(node, launch) for launch in others)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change", ["true", "touch left", "chmod 777 .", "rmdir $PWD", "rmdir $PWD; ln -s /tmp $PWD"]
)
def test_a_successor_has_a_directory_as_good_as_new_and_its_predecessors_is_gone(node, change):
    look = "cd $SKERRY_JOB_TMPDIR; pwd -P; stat -c %a .; ls -A"
    first, second = until_one_begins(node, look, after=f"cd $SKERRY_JOB_TMPDIR; pwd; {change}")
    (own, *found), earlier = node.wait(second).stdout.split(), node.wait(first).stdout.strip()
    assert found == ["700"] and own != earlier and "/skerry-job-" in own
    assert not os.path.lexists(earlier) and not os.path.lexists(own)


def test_a_spare_directory_is_renamed_or_removed_and_one_with_attributes_is_no_spare(tmp_path):
    tmpdirs, first, second = TempDirectories(), tmp_path / "first", tmp_path / "second"
    tmpdirs.make(str(first))
    inode, is_spare = first.stat().st_ino, tmpdirs.keep_spare(str(first))
    if not is_spare:
        pytest.skip("a new directory has attributes or a group of its own here")
    tmpdirs.make(str(second))
    assert second.stat().st_ino == inode and not first.exists()
    os.setxattr(second, "user.mark", b"")
    assert not tmpdirs.keep_spare(str(second))
    os.removexattr(second, "user.mark")
    assert tmpdirs.keep_spare(str(second))
    tmpdirs.remove_spares()
    assert not second.exists()


def test_a_returned_job_can_be_launched_under_the_same_key(node):
    line_up(node, job("exec sleep 100"), second := job("echo once"))
    node.runner.recall(key(second))
    assert is_returned(node, second)
    assert node.run(second).stdout == "once\n"


def test_a_successor_that_waits_for_its_files_is_known_to_have_begun(node, tmp_path):
    os.mkfifo(tmp_path / "input")
    _, second = until_one_begins(node, "cat", stdin=str(tmp_path / "input"))
    assert isinstance(first_report(node, second), PartBegan)
    (tmp_path / "input").write_text("late")
    assert node.wait(second).stdout == "late"


def test_successors_are_taken_back_from_a_frozen_shepherd_which_then_begins_none(node, tmp_path):
    os.kill(node.shepherd, signal.SIGSTOP)
    try:
        line_up(node, first := job(["true"]), second := job(f"echo ran >>{tmp_path}/ran"))
        assert is_returned(node, second)
    finally:
        os.kill(node.shepherd, signal.SIGCONT)
    node.wait(first)
    node.run(second)
    assert (tmp_path / "ran").read_text() == "ran\n"
    assert sum(isinstance(report, PartReturned) for report in node.reports) == 1


def test_the_successors_of_a_killed_shepherd_are_returned(node):
    node.run(job(["true"]))
    os.kill(node.shepherd, signal.SIGSTOP)
    line_up(node, job("exec sleep 100"), second := job("echo ran"))
    node.kill_shepherd()
    assert is_returned(node, second) and not node.output(second)


@pytest.mark.parametrize(
    ("damage", "is_certain"),
    [(bytes, True), (lambda data: data + b'[["forg\0\0\0', True), (lambda _: b"", False)],
    ids=["whole", "torn", "empty"],
)
def test_after_a_reboot_only_the_successors_on_record_are_lost(node, damage, is_certain):
    _, begun = until_one_begins(node, "exec sleep 100")
    node.close()
    node.kill_shepherd()
    as_after_a_reboot(node, damage)
    Journal(node.state / "shepherd").compact()  # as a shepherd that no daemon reached would

    node.open(successors=[key(begun), key(waiting := job("echo ran"))])

    assert node.wait(begun).failure.type == "lost"
    assert is_returned(node, waiting) == is_certain and not node.output(waiting)


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("cleaned", ["shepherd/journal", "shepherd*", "*shepherd*"])
def test_a_successor_is_in_doubt_only_if_the_journal_has_lost_both_names(node, cleaned, is_killed):
    _, begun = until_one_begins(node, "exec sleep 100")
    node.close()
    if is_killed:
        node.kill_shepherd()
    subprocess.run(["rm", "-r", *node.state.glob(cleaned)], check=True)

    node.open(successors=[key(begun), key(waiting := job("echo ran"))])

    assert is_returned(node, waiting) == (cleaned != "*shepherd*") and not node.output(waiting)
    node.runner.stop(key(begun))
    assert bool(node.wait(begun).failure) == is_killed


@pytest.mark.parametrize("failing", [None, "hardlink_to", "replace"])
def test_the_trace_never_passes_for_a_journal_that_has_more(tmp_path, monkeypatch, failing):
    def fail_for_the_new_file(*paths):
        if any(path.suffix == ".new" for path in paths):
            raise PermissionError
        return works(*paths)

    lay_out(directory := tmp_path / "shepherd")
    journal = Journal(directory)
    if failing:
        works = getattr(Path, failing)
        monkeypatch.setattr(Path, failing, fail_for_the_new_file)
    with suppress(PermissionError):
        journal.compact()
    journal.begin_durably(record := Begun((1, 1, 0), 1, "", None))
    journal.path.unlink()

    found = Journal(directory)

    assert (record.key in found.records, found.lacks_successors) == (not failing, bool(failing))


def test_a_shepherd_that_is_cleaned_away_before_it_starts_has_begun_no_successor(tmp_path):
    lay_out(directory := tmp_path / "shepherd-2")
    (directory / "journal").unlink()

    assert not Journal(directory).lacks_successors


def test_a_shepherds_directory_that_is_left_half_made_puts_no_job_in_doubt(tmp_path, monkeypatch):
    def cut_short(path, _):
        path.touch()
        raise PermissionError

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(Path, "write_bytes", cut_short)
        lay_out(tmp_path / "shepherd-2")
    assert not was_used(tmp_path / "shepherd-2")

    lay_out(tmp_path / "shepherd-2")

    assert Journal(tmp_path / "shepherd-2").doubt is None


def test_the_record_of_a_successor_is_synced_over_what_was_written_ahead(tmp_path, monkeypatch):
    synced, journal = [], Journal(tmp_path)
    monkeypatch.setattr(os, "fdatasync", lambda _: synced.append(journal.path.read_bytes()))
    for number in 1, 2:
        journal.begin_durably(Begun((number, 1, 0), 1, "", None))
    assert [text.count(b"begun") for text in synced] == [1, 2]
    assert len(synced[0]) == len(synced[1])
