"""What the kernel holds a job to, through this machine's real cgroups."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from skerry.jobspec.model import Affinity
from skerry.scheduler.model.inventory import Core, Inventory, MigSlice
from skerry.scheduler.node.shepherd.cgroups import Cgroups
from skerry.scheduler.node.shepherd.hierarchies import own_cgroups, remove_tree
from skerry.scheduler.node.shepherd.linux import write
from tests import needs
from tests.daemon import eventually
from tests.scheduler.node.rig import CPUS, HERE, grant, is_alive, job, keys, nvidia, python, task
from tests.scheduler.node.shepherd.jobs import HIDING_PLACES
from tests.scheduler.node.trial import (
    CAPABILITY_MAJOR,
    GPUS,
    MAJOR,
    WIDEN,
    filling,
    make_device,
    make_gpus,
    opening_devices,
)

MIB = 1 << 20
both_ways = pytest.mark.parametrize("way", [{}, {"stdin": os.devnull}], ids=["direct", "forked"])
two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
# It may still read the checkout, wherever that is.
AS_NOBODY = (
    "setpriv --reuid=65534 --regid=65534 --clear-groups"
    " --inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
)


@pytest.fixture
def with_gpus(contained, tmp_path):
    make_gpus(tmp_path)
    return contained.open(pinned=True, containment="auto", inventory=GPUS, device_root=tmp_path)


def cgroups_of(node):
    return [Path(one) for one in json.loads((node.state / "shepherd" / "cgroups").read_text())]


def trial(root):
    root.chmod(0o777)
    return shlex.join([sys.executable, "-m", "tests.scheduler.node.trial", str(root)])


@two_cpus
@both_ways
def test_a_job_that_widens_its_affinity_gains_nothing(confined, way):
    home = Path(f"/proc/{confined.shepherd}/cgroup").read_text()
    for core in (0, 1, 0):
        outcome = confined.run(job(WIDEN, grants=[grant(1 << core)], **way))
        assert outcome.stdout == f"{CPUS[core]}\n"
    unpinned = job(WIDEN, grants=[grant(2)], cpu_affinity=Affinity("off"), **way)
    assert confined.run(unpinned).stdout == f"{CPUS[1]}\n"
    assert Path(f"/proc/{confined.shepherd}/cgroup").read_text() == home
    assert sorted(os.sched_getaffinity(confined.shepherd)) == CPUS


@two_cpus
@both_ways
def test_tasks_keep_their_own_cpus_inside_the_jobs(contained, way):
    show = python("import os; os.write(1, b'%a ' % os.sched_getaffinity(0))")
    launch = job(show, grants=[grant(1, 2)], cpu_affinity=Affinity("per-task"), **way)
    assert set(contained.run(launch).stdout.split()) == {f"{{{cpu}}}" for cpu in CPUS[:2]}


def test_the_shepherd_is_back_in_its_own_cgroup_after_a_launch_that_fails(contained):
    home = Path(f"/proc/{contained.shepherd}/cgroup").read_text()
    assert contained.run(job(["no-such-program"])).status == 127 << 8
    assert Path(f"/proc/{contained.shepherd}/cgroup").read_text() == home


def test_a_contained_task_starts_like_any_other(contained, tmp_path):
    (tmp_path / "script").write_text("echo $A; ls /proc/self/fd; cat /proc/self/status")
    (tmp_path / "script").chmod(0o755)
    launch = job(["./script"], cwd=str(tmp_path), environment={"A": "ä", "PATH": os.defpath})
    lines = contained.run(launch).stdout.splitlines()
    fields = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    assert lines[:5] == ["ä", "0", "1", "2", "3"]
    assert int(fields["SigIgn"], 16) & ~(0b11 << 31) == 0
    assert int(fields["NSsid"].split()[-1]) != contained.shepherd


def test_a_cpu_that_has_gone_is_named(confined):
    outcome = confined.run(job("echo ran", on=Inventory((Core(0, (CPUS[0], 8000), 0, 0),))))
    assert (outcome.failure.bad_cpus, outcome.stdout) == ((8000,), "")


@pytest.mark.parametrize("limit", [40, 256], ids=["forked", "direct"])
def test_a_job_over_its_memory_fails_and_says_so(contained, limit):
    held = [grant(1, memory=limit * MIB)]
    failure = contained.run(job(filling(limit + 20), grants=held)).failure
    assert failure.type == "oom"
    assert failure.note.startswith("ran out of memory: it had used ")
    assert f"of the {limit} MiB that it asked for" in failure.note
    assert contained.run(job(filling(10), grants=held))[1:3] == (None, 0)


def test_a_script_cannot_hide_that_its_child_ran_out_of_memory(contained):
    for rest in ("true", "sleep 100"):
        line = f"{filling(60)}; {rest}"
        assert contained.run(job(line, grants=[grant(1, memory=40 * MIB)])).failure.type == "oom"


def test_a_tiny_limit_harms_only_its_job(contained):
    shepherd = contained.shepherd
    assert contained.run(job(filling(10), grants=[grant(1, memory=65536)])).failure.type == "oom"
    assert contained.run(job("kill -9 $$", grants=[grant(1, memory=40 * MIB)])).failure is None
    assert contained.shepherd == shepherd


@both_ways
def test_a_job_can_open_only_its_own_gpus(with_gpus, tmp_path, way):
    for gpus, minors in ((0b0101, [2, 3]), (0, []), (0b0010, [0])):
        outcome = with_gpus.run(opening_devices(tmp_path / "dev", grant((1, gpus)), **way))
        assert outcome.stdout.split() == [*(f"nvidia{minor}" for minor in minors), "nvidiactl"]


def test_gpus_are_numbered_as_the_contained_task_sees_them(with_gpus):
    def shown(**options):
        line = "echo $SKERRY_GPU_UUIDS=$CUDA_VISIBLE_DEVICES"
        launch = job(task(line, count=2), grants=[grant((1, 0b1010))], on=GPUS, **options)
        return set(with_gpus.run(launch).stdout.split())

    assert shown() == {"GPU-1a,GPU-3a=0,1"}
    assert shown(gpu_affinity=Affinity("per-task")) == {"GPU-1a=0", "GPU-3a=1"}
    assert shown(gpu_affinity=Affinity("map", ((3, 1),))) == {"GPU-3a,GPU-1a=1,0"}
    assert shown(gpu_uuids=True) == {"GPU-1a,GPU-3a=GPU-1a,GPU-3a"}
    with_gpus.open(pinned=True, containment="off")
    assert shown() == {"GPU-1a,GPU-3a=1,3"}


def test_a_slice_comes_with_its_parent_and_its_own_capabilities(with_gpus, tmp_path):
    minors = {"gi1": 147, "gi1/ci0": 148, "gi1/ci1": 149, "gi2": 156, "gi2/ci0": 157}
    table = tmp_path / "proc/driver/nvidia-caps/mig-minors"
    table.parent.mkdir(parents=True)
    table.write_text("".join(f"gpu1/{name}/access {minor}\n" for name, minor in minors.items()))
    for minor in minors.values():
        make_device(tmp_path / f"dev/nvidia-caps/nvidia-cap{minor}", CAPABILITY_MAJOR, minor)
    slices = tuple(MigSlice(f"MIG-{g}{c}", "1g", 0, g, c) for g, c in ((1, 0), (1, 1), (2, 0)))
    on = Inventory(HERE.cores, (nvidia(0, minor=1, mig_mode=True, slices=slices),))

    def opened(directory):
        launch = opening_devices(tmp_path / directory, grant((1, 0, 0b010)), on=on)
        return with_gpus.run(launch).stdout.split()

    assert opened("dev") == ["nvidia1", "nvidiactl"]
    assert opened("dev/nvidia-caps") == ["nvidia-cap147", "nvidia-cap149"]


@pytest.mark.parametrize(
    ("change", "why"),
    [({"minor": None}, "which device file is which GPU"), ({"vendor": "amd"}, "AMD GPUs")],
)
def test_gpus_that_cannot_be_hidden_keep_their_indices(with_gpus, tmp_path, change, why):
    gpus = tuple(replace(gpu, **change) for gpu in GPUS.gpus)
    on = Inventory(HERE.cores, gpus)
    with_gpus.open(pinned=True, containment="auto", inventory=on, device_root=tmp_path)
    state = with_gpus.runner.enforcement()["gpus"]
    assert not state["enforced"]
    assert why in state["how"]
    launch = job(
        "echo ${ROCR_VISIBLE_DEVICES:-$CUDA_VISIBLE_DEVICES}", grants=[grant((1, 4))], on=on
    )
    assert with_gpus.run(launch).stdout == "2\n"


def test_children_with_no_mark_at_all_die_with_their_own_job(contained):
    script = "\n".join([*HIDING_PLACES.values(), "sleep 100"])
    neighbour, launch = job(script), job(script)
    spared = contained.start(neighbour, len(HIDING_PLACES))
    doomed = contained.start(launch, len(HIDING_PLACES))
    doomed += contained.run(job(HIDING_PLACES["no mark at all"])).stdout.split()
    contained.runner.stop(*keys(launch))
    contained.wait(launch)
    assert not any(map(is_alive, doomed))
    assert all(map(is_alive, spared))


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_the_next_shepherd_empties_and_removes_the_cgroups_of_one_that_died(contained, mode):
    launch = job(f"rmdir $SKERRY_JOB_TMPDIR; {HIDING_PLACES['no mark at all']}; exec sleep 100")
    (pid,) = contained.start(launch)
    left = cgroups_of(contained)
    contained.close()
    contained.kill_shepherd()
    (contained.state / "shepherd" / "journal").write_text("")
    with subprocess.Popen(["sleep", "100"]) as bystander:
        contained.open([(keys(launch), None, 1.0)], pinned=True, containment=mode)
        assert contained.wait(launch).failure.type == "lost"
        assert not is_alive(pid)
        contained.until(lambda: not any(map(Path.exists, left)))
        survived = bystander.poll() is None
        bystander.kill()
    assert survived


def test_short_jobs_reuse_a_cgroup(contained):
    def where():
        return contained.run(job(["cat", "/proc/self/cgroup"])).stdout

    assert any(where() == where() for _ in range(50))  # on a busy machine not every job is short


def test_cgroups_lie_below_our_own_and_are_removed(contained):
    seen = contained.run(job(["cat", "/proc/self/cgroup"])).stdout
    bases = cgroups_of(contained)
    assert {base.parent for base in bases} <= set(own_cgroups().values())
    assert f"/{bases[0].name}/job-" in seen
    contained.close()
    contained.until(lambda: not is_alive(contained.shepherd))
    assert not any(map(Path.exists, bases))


@two_cpus
def test_without_privilege_everything_runs_and_the_reasons_are_given(tmp_path):
    needs.root()
    make_gpus(tmp_path)
    command = shlex.split(f"{AS_NOBODY} {trial(tmp_path)}")
    seen = json.loads(subprocess.check_output(command, cwd=needs.ROOT))
    for state in seen["enforcement"].values():
        assert not state["enforced"]
        assert state["how"].startswith("cannot make cgroups in /sys/fs/cgroup")
    assert (seen["memory"], seen["index"], len(seen["devices"])) == (None, "2", 6)
    assert seen["cpus"] != str(CPUS[0])


@two_cpus
def test_a_user_can_contain_jobs_in_a_delegated_cgroup(contained, tmp_path):
    """The cgroup is a job's, and holds the user's shell beside the runner."""
    make_gpus(tmp_path)
    delegate = " ".join(f"{base}/job-*" for base in cgroups_of(contained))
    line = f'chown -fR 65534 {delegate}; exec {AS_NOBODY} sh -c "{trial(tmp_path)}; true"'
    fields = {"cwd": str(needs.ROOT), "environment": dict(os.environ)}
    outcome = contained.run(job(line, grants=[grant(3, memory=2048 * MIB)], **fields))
    assert (outcome.failure, outcome.stderr) == (None, "")  # though one of its own jobs ran out
    seen = json.loads(outcome.stdout)
    cpusets = contained.runner.enforcement()["cpus"]["enforced"]
    enforced = [state["enforced"] for state in seen["enforcement"].values()]
    assert enforced == [cpusets, True, False], seen
    assert (seen["cpus"] == str(CPUS[0])) == cpusets
    assert (seen["memory"], seen["index"]) == ("oom", "2")


def test_gpus_are_hidden_by_cgroup_v2_alone(tmp_path):
    needs.root()
    make_gpus(tmp_path)
    line = f"umount -a -t cgroup; exec {trial(tmp_path)}"
    command = [needs.program("unshare"), "--mount", "--propagation=private", "sh", "-c", line]
    seen = json.loads(subprocess.check_output(command, cwd=needs.ROOT))
    assert seen["enforcement"]["gpus"] == {"enforced": True, "how": "cgroup v2 devices"}
    assert (seen["devices"], seen["index"]) == (["nvidia3", "nvidiactl"], "0")


def test_jobs_are_contained_after_someone_has_removed_the_empty_cgroups(confined):
    for memory in 0, 0, 40 * MIB:  # the second finds that the first one's spare has gone
        assert all(remove_tree(str(base)) for base in cgroups_of(confined))
        outcome = confined.run(job(WIDEN, grants=[grant(1, memory=memory)]))
        assert (outcome.failure, outcome.stdout) == (None, f"{CPUS[0]}\n")


def test_cgroups_need_no_state_directory_and_are_recorded_once_there_is_one(contained, tmp_path):
    home = tmp_path / "missing"
    with closing(Cgroups(home)) as cgroups:
        assert cgroups.open()["memory"][0]
        home.mkdir()
        made = [Path(one).parent for one in cgroups.take({"memory": MIB}).directories.values()]
        assert set(map(str, made)) <= set(json.loads((home / "cgroups").read_text()))
        shutil.rmtree(home)
    assert not any(map(Path.exists, made))


def test_a_shepherd_that_shares_the_record_spares_a_living_ones_jobs(contained):
    launch = job("echo $$; exec sleep 100")
    (pid,) = contained.start(launch)
    theirs = cgroups_of(contained)
    with closing(Cgroups(contained.state / "shepherd")) as other:
        other.open()
        assert not other.left_behind()
    assert is_alive(pid)
    assert cgroups_of(contained) == theirs


@pytest.mark.parametrize("rule", [f"c {MAJOR}:* rwm", "c *:* rw", "c *:* m"])
def test_gpus_are_hidden_below_a_rule_that_allows_them_all(tmp_path, rule):
    needs.root()
    if "devices" not in own_cgroups():
        pytest.skip("needs the devices controller of cgroup v1")
    make_gpus(tmp_path)
    outer = own_cgroups()["devices"] / f"skerry-test-{os.urandom(4).hex()}"
    outer.mkdir()
    try:
        write(outer / "devices.deny", "a")
        listed = (*range(5), 255) if rule.endswith(" m") else ()
        for each in rule, "c 1:* rwm", *(f"c {MAJOR}:{minor} rwm" for minor in listed):
            write(outer / "devices.allow", each)
        line = f"echo $$ > {outer}/cgroup.procs; exec {trial(tmp_path)}"
        seen = json.loads(subprocess.check_output(["sh", "-c", line], cwd=needs.ROOT))
    finally:
        eventually(lambda: remove_tree(str(outer)))
    assert seen["enforcement"]["gpus"]["enforced"]
    assert (seen["devices"], seen["index"]) == (["nvidia3", "nvidiactl"], "0")
