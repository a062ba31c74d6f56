"""The daemon, the shepherd or the machine goes away while jobs run."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from skerry.scheduler.model.events import PartEnded, PartKey
from skerry.scheduler.node.client import ShepherdError
from skerry.scheduler.node.shepherd.journal import COMPACT_AFTER, Begun, Journal, lay_out
from skerry.scheduler.node.shepherd.protocol import Ended
from tests import needs
from tests.scheduler.node.rig import grant, is_alive, job, keys, machine

pytestmark = pytest.mark.slow

FAMILY = "echo $$; (env -i setsid sleep 100 & echo $!); exec sleep 100"


def again(launch, started=None):
    return keys(launch), launch, started


def shut_down(node):
    node.close()
    node.until(lambda: not is_alive(node.shepherd))


def journal(node):
    return node.state / "shepherd" / "journal"


def gated(tmp_path):
    return job(f"echo once; until [ -e {tmp_path}/go ]; do sleep 0.02; done; exit 7")


def test_a_running_job_is_adopted_even_when_the_runtime_directory_is_gone(node, tmp_path):
    launch = gated(tmp_path)
    node.start(launch)
    shepherd, started = node.shepherd, node.reports[0]
    node.close()
    shutil.rmtree(node.runtime)

    node.open([again(launch)])
    (tmp_path / "go").touch()
    outcome = node.wait(launch)
    assert (outcome.started, outcome.status, outcome.stdout) == (started, 7 << 8, "once\n")
    assert node.shepherd == shepherd


def test_a_job_that_ends_with_no_daemon_keeps_its_exit_code_until_forgotten(node, tmp_path):
    launch = gated(tmp_path)
    node.start(launch)
    node.close()
    (tmp_path / "go").touch()
    for _ in range(2):
        shut_down(node)
        outcome = node.open([again(launch)]).wait(launch)
        assert (outcome.status, outcome.failure, outcome.stdout) == (7 << 8, None, "once\n")

    node.runner.forget(*keys(launch))
    shut_down(node)
    assert str(launch.job) not in journal(node.open()).read_text()


def test_a_time_limit_holds_with_no_daemon(node):
    launch = job("echo up; exec sleep 100", duration=0.5)
    node.start(launch)
    shut_down(node)
    outcome = node.open([again(launch)]).wait(launch)
    assert (outcome.failure.type, outcome.status) == ("timeout", signal.SIGALRM)


def test_only_a_part_that_certainly_never_started_is_started_on_adoption(node):
    shut_down(node)
    fresh, on_record, unwanted = job("echo ran"), job("echo ran"), job("echo ran")
    node.open([again(fresh), again(on_record, 1.0), (keys(unwanted), None, None)])
    assert node.wait(fresh).stdout == "ran\n"
    for launch in (on_record, unwanted):
        outcome = node.wait(launch)
        assert (outcome.failure.type, outcome.stdout) == ("lost", "")


def test_what_the_daemon_does_not_adopt_is_killed(node):
    pids = node.start(job(FAMILY), 2)
    node.open()
    node.until(lambda: not any(map(is_alive, pids)))
    shut_down(node)
    assert node.reports == []


def test_a_killed_shepherd_is_replaced_and_its_jobs_are_killed_before_they_are_lost(node):
    launch, meanwhile = job(FAMILY), job("echo ran")
    pids = node.start(launch, 2)
    with subprocess.Popen(["sleep", "100"]) as bystander:
        node.kill_shepherd()
        node.runner.launch(meanwhile)
        outcome = node.wait(launch)
        survived = bystander.poll() is None
        bystander.kill()
    assert survived
    assert not any(map(is_alive, pids))
    assert (outcome.failure.type, outcome.status) == ("lost", None)
    assert "shepherd" in outcome.failure.note
    assert node.wait(meanwhile).stdout == "ran\n"


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: data[:-9] + bytes(4096), lambda data: b""],
    ids=["cut off", "zero-filled", "empty"],
)
def test_a_damaged_journal_starts_nothing_twice_and_leaves_nothing_running(node, damage, caplog):
    launch = job(f"rmdir $SKERRY_JOB_TMPDIR; {FAMILY}")
    pids = node.start(launch, 2)
    node.close()
    node.kill_shepherd()
    journal(node).write_bytes(damage(journal(node).read_bytes()))

    outcome = node.open([again(launch)]).wait(launch)
    assert (outcome.failure.type, outcome.stdout.split()) == ("lost", pids)
    assert not any(map(is_alive, pids))
    assert "journal was damaged" in outcome.failure.note
    assert "damaged record" in caplog.text
    assert node.run(job("true")).status == 0


def test_after_a_reboot_a_part_with_no_record_is_lost(node):
    shut_down(node)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    journal(node).write_text(journal(node).read_text().replace(boot, "an earlier boot"))
    Journal(journal(node).parent).compact()  # as a shepherd that no daemon reached would
    launch = job("echo ran")
    outcome = node.open([again(launch)]).wait(launch)
    assert (outcome.failure.note, outcome.stdout) == ("the node was rebooted", "")


def test_a_journal_from_a_newer_version_is_refused_and_left_alone(node):
    shut_down(node)
    newer = json.dumps([{"version": 99}])
    journal(node).write_text(newer)
    with pytest.raises(ShepherdError, match="written by a newer Skerry"):
        node.open()
    assert journal(node).read_text() == newer


def test_the_journal_stays_small_and_keeps_what_is_unacknowledged(node):
    kept = job("exit 5")
    node.run(kept)
    shut_down(node)
    book = Journal(journal(node).parent)
    for number in range(5000):
        book.begin(Begun(PartKey(number, 1, 0), 1, "x" * 500, None))
        book.forget(PartKey(number, 1, 0))
        book.flush()
    assert journal(node).stat().st_size < 1.1 * COMPACT_AFTER
    assert node.open([again(kept)]).wait(kept).status == 5 << 8


def test_a_rush_is_shared_among_shepherds_and_each_job_is_adopted_from_its_own(node, tmp_path):
    node.open(shepherds=2)
    line = f"echo $PPID; exec flock -s {tmp_path}/gate false"
    with (tmp_path / "gate").open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        parents = set()
        while len(parents) < 2:
            for _ in range(100):  # they count as launches, and cost nothing
                node.runner.launch(job("true", grants=[grant(0)]))
            launches = [job(line, grants=[grant(core)], on=machine()) for core in (1, 2)]
            for launch in launches:
                node.runner.launch(launch)
            parents = {int(node.until(partial(node.output, launch))) for launch in launches}
        assert parents == set(node.shepherds)
        node.open([again(launch) for launch in launches])
    for launch in launches:
        outcome = node.wait(launch)
        assert (outcome.status, len(outcome.stdout.split())) == (1 << 8, 1)


def test_a_further_shepherd_that_no_daemon_has_reached_yet_loses_no_job(node):
    node.close()
    lay_out(node.state / "shepherd-2")
    unsent = job("echo ran")
    node.open([again(unsent)])
    assert node.wait(unsent).stdout == "ran\n"


def test_a_daemons_last_words_are_obeyed_although_the_next_is_already_calling(node):
    launch = job("echo ready; exec sleep 600")
    node.start(launch)
    os.kill(node.shepherd, signal.SIGSTOP)
    node.runner.stop(keys(launch)[0])
    node.close()
    node.loop.call_later(0.1, os.kill, node.shepherd, signal.SIGCONT)
    node.open([(keys(launch), None, 1.0)])
    assert node.wait(launch).status == signal.SIGTERM


def test_a_dead_shepherds_directories_go_without_its_files_and_a_living_ones_stay(node):
    littering = "cd $SKERRY_JOB_TMPDIR; mkdir a; touch a/b; chmod 0 a; pwd; exec sleep 100"
    (kept,) = node.start(survivor := job(littering))
    node.close()
    lay_out(node.state / "shepherd-2")
    node.open([again(survivor)])
    assert len(node.shepherds) == 2
    node.start(doomed := job(littering))  # The second gets the launches on this core.
    node.run(job("true"))  # which leaves nothing
    scratch = Path(kept).parent
    assert len(list(scratch.iterdir())) == 2
    node.close()
    os.kill(dead := node.shepherds[1], signal.SIGKILL)
    node.until(lambda: not is_alive(dead))
    shutil.rmtree(node.state / "shepherd-2")
    lay_out(node.state / "shepherd-2")

    node.open([again(survivor), again(doomed, 1.0)])

    assert node.wait(doomed).failure.type == "lost"
    node.until(lambda: list(scratch.iterdir()) == [Path(kept)])
    assert Path(kept, "a").exists()


def test_the_spare_directories_of_a_released_shepherd_that_died_are_removed(tmp_path):
    for name in "spare-0", "spare-1", "spare-2", "spare-2/used":
        (tmp_path / name).mkdir()
    (tmp_path / "journal").write_text(f'[["trusted"],["spares","{tmp_path}/spare-"]]\n')
    assert Journal(tmp_path).doubt is None
    assert [one.name for one in tmp_path.glob("spare-*")] == ["spare-2"]


def test_a_short_jobs_end_is_not_journaled_once_the_daemon_has_stored_it(tmp_path):
    book, stored, unstored = Journal(tmp_path), (1, 1, 0), (2, 1, 0)
    for key in stored, unstored:
        book.begin(Begun(key, 1, "", None))
    for key in stored, unstored:
        book.end(key, [Ended(key, 1.0, 0, [], None, [0, 0])])
    book.forget(stored)
    book.flush()
    assert book.path.read_text().count('["ended",[1,') == 0
    assert Journal(tmp_path).records == {unstored: book.records[unstored]}


def test_nodes_that_each_mount_a_remote_directory_name_what_they_put_there_differently():
    needs.root()
    if subprocess.run([needs.program("unshare"), "--mount", "true"]).returncode:
        pytest.skip("needs namespaces")
    source = "from skerry.scheduler.node.shepherd.cleanup import *\n"
    source += "for place in '/', '/proc': print(tmpdir_mark(place, 'state'))"
    (local, remote), (other_local, other_remote) = (
        subprocess.check_output([*apart, sys.executable, "-c", source]).split()
        for apart in ([], ["unshare", "--mount"])
    )
    assert local == other_local and remote != other_remote


HIDDEN_PARENT = """
import os, pathlib, subprocess
from skerry.scheduler.node.shepherd.proctrack import Tags

subprocess.run("mount -t proc -o hidepid=invisible proc /proc".split(), check=True)
tags = Tags(pathlib.Path("state"))
task = f"prlimit --locks={tags.of((1, 1, 0))}: setpriv --reuid=65534 --regid=65534 --clear-groups"
task += " sh -c 'echo; read word; echo $word'"
orphan, minded = (
    subprocess.Popen(line, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    for line in (f"exec {task}", f"{task}; true")
)
assert orphan.stdout.readline() == minded.stdout.readline() == "\\n"
if not (killer := os.fork()):
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
    tags.kill_abandoned()
    os._exit(0)
os.waitpid(killer, 0)
print(orphan.wait(10), minded.communicate("alive\\n")[0].strip())
"""


def test_a_task_whose_parent_is_hidden_is_not_taken_for_abandoned():
    needs.root()
    apart = [needs.program("unshare"), "--pid", "--fork", "--mount"]
    if subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs namespaces")
    said = subprocess.check_output([*apart, sys.executable, "-c", HIDDEN_PARENT], text=True)
    assert said.split() == ["-9", "alive"]


def test_no_job_runs_twice_or_goes_unanswered_while_shepherds_are_killed(node):
    launches = []
    for _ in range(4):
        batch = [job("echo ran") for _ in range(40)]
        launches += batch
        for launch in batch:
            node.runner.launch(launch)
        node.wait(batch[3])
        node.kill_shepherd()
    for launch in launches:
        outcome = node.wait(launch)
        assert outcome.stdout == "ran\n" or (outcome.stdout, outcome.failure.type) == ("", "lost")
    assert sum(type(report) is PartEnded for report in node.reports) == len(launches)
    node.run(job("true"))


@pytest.mark.parametrize("cleaned", ["*shepherd*", "shepherd-2"])
def test_a_job_does_not_run_again_when_the_files_of_a_shepherd_that_has_left_are_cleaned(
    node, tmp_path, cleaned
):
    node.start(survivor := job("echo up; exec sleep 100"))
    node.close()
    lay_out(node.state / "shepherd-2")
    node.open([again(survivor)])
    node.runner._pool.current.reverse()  # so that the second gets the launches
    go, runs = tmp_path / "go", tmp_path / "runs"
    node.start(once := job(f"echo ran >> {runs}; echo up; until test -e {go}; do sleep .02; done"))
    node.close()
    go.touch()
    node.until(lambda: not is_alive(node.shepherds[1]))
    subprocess.run(["rm", "-r", *node.state.glob(cleaned)], check=True)

    node.open([again(survivor), again(once)])  # Its start was never stored.

    node.wait(once)
    assert runs.read_text() == "ran\n"
