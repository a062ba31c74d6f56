"""From a machine's /sys, through the queue, to the masks that a shepherd would be told to set."""

from skerry.jobspec.model import Affinity
from skerry.scheduler.model.events import PartFailed, PartKey
from skerry.scheduler.service.listing import of_node
from tests.scheduler.core.bench import Bench
from tests.scheduler.discovery.fake_machine import CPUS, FakeMachine, plain
from tests.scheduler.discovery.test_cores import HYBRID
from tests.scheduler.node import rig
from tests.scheduler.node.launch.test_layout import bindings


def masks(bench, *jobs, **options):
    """One for each task."""
    inventory = bench.resources.cluster.nodes[0].inventory
    launches = (rig.job("x", grants=job.allocation.grants, on=inventory, **options) for job in jobs)
    return sorted(cpus for launch in launches for cpus, _ in bindings(launch))


def one_core_jobs(bench, count):
    return [bench.submit("slot>core") for _ in range(count)]


def test_threads_of_one_core_are_never_given_apart(tmp_path):
    bench = Bench(FakeMachine(tmp_path, [[(n, n + 4) for n in range(4)]]).discover())
    pair = bench.submit("slot[2]>core")
    assert masks(bench, pair, cpu_affinity=Affinity("per-task")) == [[0, 4], [1, 5]]
    bench.finish(pair)

    *four, fifth = one_core_jobs(bench, 5)

    assert masks(bench, *four) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert bench.waiting == [fifth]


def test_isolated_cores_are_named_in_a_refusal_and_go_one_to_a_task_once_taken_in(tmp_path):
    machine = FakeMachine(tmp_path, plain(8))
    machine.write(f"{CPUS}/isolated", "4-7")
    bench = Bench(machine.discover(affinity={0, 1, 2, 3}))
    assert masks(bench, bench.submit("slot>core[4]")) == [[0, 1, 2, 3]]
    assert "core isolation with isolcpus (CPUs 4-7)" in bench.why_never("slot>core[5]")["message"]

    bench = Bench(machine.discover(affinity={0, 1, 2, 3}, use_isolated=True))

    assert masks(bench, bench.submit("slot>core[4]")) == [[0, 1, 2, 3]]
    assert masks(bench, bench.submit("slot[2]>core")) == [[4], [5]]


def test_a_cpu_that_goes_offline_fails_one_job_and_is_withdrawn(tmp_path):
    machine = FakeMachine(tmp_path, [[(0,), (2,), (4,), (6,)]])
    machine.write(f"{CPUS}/present", "0-7")
    bench = Bench(machine.discover())
    *spared, unlucky, next_in_line = one_core_jobs(bench, 5)
    assert masks(bench, *spared, unlucky) == [[0], [2], [4], [6]]

    bench.tell(PartFailed(PartKey(unlucky.id, 1, 0), 0, "exec", "CPU 6 is offline", (6,)))
    bench.finish(unlucky)

    assert bench.waiting == [next_in_line]
    assert "after discovery (CPU 6)" in bench.why(next_in_line)["message"]
    node = of_node(bench.resources, 0)
    assert (node["cores"], node["cpus"]) == ({"total": 3, "free": 0, "excluded": 1}, "0,2,4")
    assert [(each["cpus"], each["why"]) for each in node["excluded"]] == [
        ("1,3,5,7", "offline"),
        ("6", "went offline or left the cpuset after discovery"),
    ]
    bench.finish(*spared)
    one_core_jobs(bench, 5)
    assert masks(bench, *bench.running) == [[0], [2], [4]]


def test_a_full_hybrid_cpu_leaves_the_reserved_core_alone(tmp_path):
    bench = Bench(FakeMachine(tmp_path, HYBRID).discover(reserve_cpus=[0]))

    *running, last = one_core_jobs(bench, 20)

    assert masks(bench, *running) == [list(core) for core in HYBRID[0][1:]]
    assert bench.waiting == [last]
