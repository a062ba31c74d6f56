"""Each way of starting a task, forced: whichever a machine would choose, the task is the same."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from skerry.scheduler.node.shepherd import hierarchies, limits, spawn
from skerry.scheduler.node.shepherd.cgroups import Cgroups, PartCgroup
from skerry.scheduler.node.shepherd.part import TRANSITIONS, State
from tests import needs
from tests.scheduler.node.rig import job, task

# Under this limit posix_spawn refuses the shepherd's descriptors, so a task that runs was forked.
FEW_FILES = (("nofile", 12),)
WAYS = {
    "in place": ({}, False),
    "starter": ({"stdin": os.devnull}, True),
    "fork before exec": ({"rlimits": FEW_FILES}, True),
}


@pytest.mark.parametrize(("way", "has_starter"), WAYS.values(), ids=WAYS)
def test_a_task_is_the_same_whichever_way_it_starts(node, tmp_path, way, has_starter):
    def add_probe(plan, _):  # Only a starter runs it.
        plan["probe"] = ["touch", str(tmp_path / "probed")]

    script = tmp_path / "no-interpreter"
    script.write_text(
        "echo $$ $(cut -d' ' -f6 /proc/$$/stat) $(umask) $PWD $1 $(readlink /proc/$$/fd/$PMI_FD)\n"
        "awk '/SigIgn/ {print $2}' /proc/$$/status >&2"
    )
    script.chmod(0o700)
    launch = job(task([str(script), "word"], count=2), cwd=str(tmp_path), umask=0o027, **way)

    outcome = node.open(hooks=[add_probe]).run(launch)

    assert (outcome.status, (tmp_path / "probed").exists()) == (0, has_starter)
    lines = outcome.stdout.splitlines()
    assert len(lines) == 2
    for pid, session, *rest, pmi in map(str.split, lines):
        assert (session, rest, pmi[:7]) == (pid, ["0027", str(tmp_path), "word"], "socket:")
    assert not any(int(mask, 16) >> signal.SIGPIPE - 1 & 1 for mask in outcome.stderr.split())


def test_only_harsh_limits_cost_a_fork():
    assert limits.are_harsh(limits.resolve(FEW_FILES, print))
    assert not limits.are_harsh(limits.resolve([("nofile", 512), ("core", 0)], print))


START_IN_A_CGROUP = """
import os, sys
from pathlib import Path
from types import SimpleNamespace
from skerry.scheduler.node.shepherd import cgroups, hierarchies, output, spawn

base, out, is_born_there = Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "True"
hierarchy = hierarchies.Hierarchy(base.parent, base.name, unified=True)
hierarchy.open()
if is_born_there:
    hierarchy.close()
    hierarchy.procs_file = "not to be written"
cgroup = cgroups.PartCgroup("job", {"gpus": hierarchy}, {"gpus": []})
os.mkdir(cgroup.unified)
sink = {"path": out, "kept": False, "label": False}
task = {"rank": 0, "argv": ["grep", "^0::", "/proc/self/cgroup"], "environment": 0, "variables": {}}
task |= {"cpus": None, "stdin": None, "stdout": sink, "stderr": sink}
plan = {"tasks": [task], "environments": [{}], "cwd": "/", "tmpdir": "", "kept_limit": (0, False)}
node = SimpleNamespace(oom_guard=cgroups.OomGuard(), spawns_directly=is_born_there)
before, events = Path("/proc/self/cgroup").read_text(), []
spawn.Spawner(plan, output.Streams(plan), {}, cgroup, node).run_in_place(events.append)
os.waitpid(events[0].pid, 0)
assert Path("/proc/self/cgroup").read_text() == before
"""


@pytest.mark.parametrize(
    "is_born_there", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["visited", "born in"]
)
def test_a_task_begins_in_its_v2_cgroup_and_its_starter_ends_outside(is_born_there):
    needs.root()
    if not (own := hierarchies.own_cgroups().get(hierarchies.UNIFIED)):
        pytest.skip("needs cgroup v2")
    (base := own / f"skerry-test-{os.getpid()}").mkdir()
    try:
        if is_born_there and not spawn.can_spawn_into(str(base)):
            pytest.skip("needs glibc 2.39")
        arguments = START_IN_A_CGROUP, base, "/dev/stdout", str(is_born_there)
        said = subprocess.check_output([sys.executable, "-c", *arguments], text=True)
    finally:
        assert hierarchies.remove_tree(str(base))
    assert said.endswith(f"/{base.name}/job\n")


def test_tasks_with_fewer_cpus_than_their_cgroup_are_not_born_in_it():
    hierarchy = hierarchies.Hierarchy(Path("/own"), "base", unified=True)
    cgroup = PartCgroup("job", {"cpus": hierarchy}, {"cpus": [0, 1]})
    places = [cgroup.birthplace_of([{"cpus": cpus}]) for cpus in (None, [0, 1], [1])]
    assert places == ["/own/base/job", "/own/base/job", ""]


def test_short_jobs_that_ran_at_once_all_leave_their_cgroups_to_the_next(tmp_path):
    needs.root()
    with closing(Cgroups(tmp_path)) as cgroups:
        is_able, why = cgroups.open()["memory"]
        if not is_able:
            pytest.skip(f"needs containment of memory: {why}")
        first = {cgroups.take({"oom_score": 1000}) for _ in range(3)}
        for cgroup in first:
            cgroups.give_back(cgroup, age=0, was_stopped=False)
        assert {cgroups.take({"oom_score": 1000}) for _ in range(3)} == first


def test_a_part_only_moves_forward_and_can_end_from_every_state():
    assert TRANSITIONS.keys() == set(State) - {State.ENDED}
    assert all(targets and min(targets) > state for state, targets in TRANSITIONS.items())
    assert set().union(*TRANSITIONS.values()) == set(State) - {State.WAITING}
