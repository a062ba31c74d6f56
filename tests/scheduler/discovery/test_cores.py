import json
import os
import shutil
import subprocess
import sys

import pytest

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.host import Host
from skerry.scheduler.discovery.machine import discover
from skerry.scheduler.discovery.recording import describe, explain, inventory_from
from tests import needs
from tests.scheduler.discovery.fake_machine import CPUS, GIB, FakeMachine, plain

HYBRID = [[*((n, n + 1) for n in range(0, 16, 2)), *((n,) for n in range(16, 28))]]
INTERLEAVED = [[(0, 4), (2, 6)], [(1, 5), (3, 7)]]


def masks(inventory):
    return [core.cpus for core in inventory.cores]


def clauses(inventory):
    return [explain(exclusion, inventory) for exclusion in inventory.excluded]


def test_sysfs_and_lstopo_agree_on_this_machine():
    needs.program("lstopo-no-graphics")
    with_lstopo, without = discover(), discover(host=Host(environ={"PATH": ""}))
    assert not [warning for warning in with_lstopo.warnings if "lstopo" in warning]
    assert with_lstopo.cores == without.cores
    assert with_lstopo.numa_memory == pytest.approx(without.numa_memory, rel=0.01)
    assert {cpu for mask in masks(without) for cpu in mask} <= os.sched_getaffinity(0)


@pytest.mark.parametrize("sockets", [HYBRID, INTERLEAVED, plain(70)])
def test_sysfs_and_lstopo_agree_on_other_machines(tmp_path, sockets):
    machine = FakeMachine(tmp_path, sockets)
    machine.card("0000:3b:00.0", near=[cpu for core in sockets[-1] for cpu in core])
    from_sysfs = machine.discover()
    (machine.programs / "lstopo").symlink_to(needs.program("lstopo-no-graphics"))
    assert machine.discover() == from_sysfs
    assert masks(from_sysfs) == [core for cores in sockets for core in cores]
    assert from_sysfs.numa_memory == (8 * GIB,) * len(sockets)
    assert not [warning for warning in from_sysfs.warnings if "lstopo" in warning]


@pytest.mark.parametrize(
    "variable",
    [
        {"HWLOC_SYNTHETIC": "package:8 core:64 pu:2"},
        {"HWLOC_XMLFILE": str(needs.ROOT / "examples/topologies/gpu-node.xml")},
    ],
)
def test_hwlocs_variables_do_not_swap_the_machine(variable):
    needs.program("lstopo-no-graphics")
    swapped, real = discover(host=Host(environ=os.environ | variable)), discover()
    assert (swapped.cores, swapped.excluded) == (real.cores, real.excluded)


@pytest.mark.parametrize(
    ("script", "failure"),
    [
        ("echo no sysfs >&2; exit 3", "exited with 3: 'no sysfs'"),
        ("kill -KILL $$", "crashed"),
        ("echo '<topology'", "truncated XML"),
        ("sleep 600", "did not answer within 2 s"),
        ("""echo '<topology><object type="PU" os_index="0"/></topology>'""", "not list CPUs 1-3"),
    ],
)
def test_a_failing_lstopo_gives_way_to_sysfs(machine, script, failure):
    machine.program("lstopo", script)
    inventory = machine.discover({"SKERRY_DISCOVERY_TIMEOUT": "2"} if "sleep" in script else {})
    assert [core.socket for core in inventory.cores] == [0, 0, 1, 1]
    assert "comes from sysfs" in inventory.warnings[0]
    assert failure in inventory.warnings[0]


def test_a_sandbox_without_sys_has_the_cpus_of_its_mask(machine):
    shutil.rmtree(machine.root / "sys")
    inventory = machine.discover(affinity={3, 9})
    assert (masks(inventory), inventory.excluded) == ([(3,), (9,)], ())
    assert inventory.numa_memory == (16 * GIB,)
    shutil.rmtree(machine.root / "proc")
    assert machine.discover().numa_memory == ()


def test_the_inherited_affinity_mask_is_respected():
    cpu = max(os.sched_getaffinity(0))
    program = f"""
import json, os
from skerry.scheduler.discovery import machine, recording
os.sched_setaffinity(0, [{cpu}])
print(json.dumps(recording.describe(machine.discover())))"""
    listing = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert listing["cpus"] == str(cpu)
    whys = {exclusion["why"] for exclusion in listing["excluded"]}
    assert ("outside the affinity mask" in whys) == (len(os.sched_getaffinity(0)) > 1)


def test_a_core_keeps_the_threads_that_the_mask_leaves(tmp_path):
    inventory = FakeMachine(tmp_path, INTERLEAVED).discover(affinity={1, 3, 7})
    assert [(core.cpus, core.socket, core.numa) for core in inventory.cores] == [
        ((1,), 0, 0),
        ((3, 7), 0, 0),
    ]
    assert clauses(inventory) == [
        "2 of its 4 cores are excluded by the affinity mask (CPUs 0,2,4,6)",
        "CPU 5 is excluded (outside the affinity mask)",
    ]


@pytest.mark.parametrize(("version", "name"), [(1, "cpuset.cpus"), (2, "cpuset.cpus.effective")])
def test_a_containers_cpuset_is_respected(tmp_path, version, name):
    machine = FakeMachine(tmp_path, plain(64))
    machine.cgroup(version, {name: "12,52"})
    inventory = machine.discover(affinity={12, 52})
    assert masks(inventory) == [(12,), (52,)]
    assert clauses(inventory) == [
        "62 of its 64 cores are excluded by the cpuset (CPUs 0-11,13-51,53-63)"
    ]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("where", ["", "../"])
@pytest.mark.parametrize(("quota", "cores"), [(2.0, 2), (2.5, 2), (0.5, 1), (9.0, 4), (None, 4)])
def test_a_cpu_quota_caps_the_cores_but_never_to_none(machine, version, where, quota, cores):
    microseconds = quota and int(quota * 50_000)
    files = {
        1: {"cpu.cfs_quota_us": microseconds or -1, "cpu.cfs_period_us": 50_000, "cpu.shares": 2},
        2: {"cpu.max": f"{microseconds or 'max'} 50000", "cpu.weight": 1},
    }[version]
    machine.cgroup(version, {where + name: value for name, value in files.items()})
    inventory = machine.discover()
    assert len(inventory.cores) == cores
    if cores < 4:
        assert [(e.count, e.why) for e in inventory.excluded] == [
            (4 - cores, "beyond the CPU quota")
        ]
        assert f"quota of {quota:g} limits Skerry to {cores} of 4 cores" in inventory.warnings[0]
    else:
        assert (inventory.excluded, inventory.warnings) == ((), ())


def test_a_cgroup_mounted_as_the_top_is_found(machine):
    machine.write("proc/self/cgroup", "3:cpu,cpuacct:/docker/abc")
    machine.write(
        "proc/self/mountinfo", r"9 8 0:3 /docker/abc /c\040g ro - cgroup x rw,cpu,cpuacct"
    )
    machine.write("c g/cpu.cfs_quota_us", 300_000)
    machine.write("c g/cpu.cfs_period_us", 100_000)
    assert len(machine.discover().cores) == 3


@pytest.mark.parametrize(
    ("version", "files", "memory"),
    [
        (1, {"memory.limit_in_bytes": 9223372036854771712}, (8, 8)),
        (1, {"memory.limit_in_bytes": 4 * GIB}, (2, 2)),
        (2, {"memory.max": "max", "../memory.max": 6 * GIB}, (3, 3)),
        (2, {"cpuset.mems.effective": "1"}, (0, 8)),
    ],
)
def test_memory_is_what_the_cgroup_allows_and_never_a_gpus(machine, version, files, memory):
    machine.memory_node(252, [], 16 * GIB)
    machine.cgroup(version, files)
    assert machine.discover().numa_memory == tuple(size * GIB for size in memory)


def test_isolated_cores_are_left_out_until_asked_for(tmp_path):
    machine = FakeMachine(tmp_path, plain(8))
    machine.write(f"{CPUS}/isolated", "4-7")
    as_booted = {0, 1, 2, 3}

    inventory = machine.discover(affinity=as_booted)
    assert masks(inventory) == [(0,), (1,), (2,), (3,)]
    assert clauses(inventory) == [
        "4 of its 8 cores are excluded by core isolation with isolcpus (CPUs 4-7)"
    ]

    inventory = machine.discover(affinity=as_booted, use_isolated=True)
    assert [core.isolated for core in inventory.cores] == [False] * 4 + [True] * 4
    assert inventory_from(describe(inventory)) == inventory
    assert masks(machine.discover(affinity={0, 5}, use_isolated=True)) == [(0,), (5,)]
    with pytest.raises(SkerryError, match=r"no core left .* pass --use-isolated"):
        machine.discover(affinity={4, 5})


def test_offline_cpus_are_listed_and_empty_slots_are_not(tmp_path):
    machine = FakeMachine(tmp_path, [[(0,), (2,), (4,), (6,)]])
    machine.write(f"{CPUS}/present", "0-7")
    inventory = machine.discover()
    assert masks(inventory) == [(0,), (2,), (4,), (6,)]
    assert clauses(inventory) == ["CPUs 1,3,5,7 are excluded (offline)"]

    machine.write(f"{CPUS}/online", "0,2,4")
    assert clauses(machine.discover(affinity={0, 2, 4})) == ["CPUs 1,3,5-7 are excluded (offline)"]


def test_a_reserved_thread_takes_its_whole_core_on_a_hybrid_cpu(tmp_path):
    machine = FakeMachine(tmp_path, HYBRID)
    assert [len(mask) for mask in masks(machine.discover())] == [2] * 8 + [1] * 12

    inventory = machine.discover(reserve_cpus=[0, 99])
    assert (len(inventory.cores), describe(inventory)["cpus"]) == (19, "2-27")
    assert clauses(inventory) == ["1 of its 20 cores is excluded by --reserve-cpus (CPUs 0-1)"]
    assert inventory.warnings == ("--reserve-cpus names CPUs that this machine lacks: 99",)


def test_a_timeout_that_is_no_number_is_refused(machine):
    with pytest.raises(SkerryError, match="SKERRY_DISCOVERY_TIMEOUT is 'soon'"):
        machine.discover({"SKERRY_DISCOVERY_TIMEOUT": "soon"})
