"""Reasons, as sentences and as data."""

from dataclasses import replace

import pytest

from skerry.jobspec import jobid
from skerry.jobspec.constraint import Constraint
from skerry.jobspec.model import GpuFilter
from skerry.scheduler.match.node_timeline import NodeTimeline
from skerry.scheduler.model.cluster import Pool
from skerry.scheduler.model.events import (
    GpuDrained,
    JobsSubmitted,
    NodeDrained,
    PartEnded,
    PartFailed,
    PartKey,
    open_parts,
)
from skerry.scheduler.model.inventory import Exclusion
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import GB, cluster, copies, gpu, machine, racks, with_gpus


def two_nodes_one_drained():
    bench = Bench(copies(machine(8, 4), 2))
    bench.tell(NodeDrained(1, "a bad fan"))
    return bench


@pytest.mark.parametrize(
    ("wanted", "options", "words"),
    [
        ("node>slot>gpu[5]", {}, "needs 5 GPUs on one node; node0 comes closest, with 4; all 2"),
        ("slot[3]>node", {}, "needs 3 nodes; the cluster has 2"),
        ("slot[17]>core", {}, "needs 17 cores in all; the cluster has 16"),
        ("slot>memory[100]", {}, "100 GB of memory on one node; node0 comes closest, with 16 GB"),
        ("slot>gpus", {}, "does not have; did you mean 'gpu'?"),
        ("slot>gpu", {"gpu": GpuFilter("H100")}, "the GPUs here are NVIDIA A100 (40 GB)"),
        (
            "slot>core",
            {"constraint": Constraint("hostlist", (), ("nod7",))},
            "names the host 'nod7', but the nodes here are node[0-1]",
        ),
        (
            "slot>core",
            {"constraint": Constraint("properties", (), ("fast",))},
            "with the constraint 'fast'; none can take it; all 2 nodes fail its constraint",
        ),
    ],
)
def test_what_can_never_fit_is_refused_with_what_there_is(wanted, options, words):
    reason = two_nodes_one_drained().why_never(wanted, **options)

    assert reason["code"] == "unsatisfiable"
    assert words in reason["message"]


def test_a_job_that_needs_a_drained_node_waits_and_names_it():
    bench = two_nodes_one_drained()
    assert bench.why_never("slot[2]>node") is None

    reason = bench.why(bench.submit("slot[2]>node"))

    assert (reason["code"], reason["estimated_start"]) == ("resources_unavailable", None)
    assert "needs 2 nodes; 1 can take it now; node1 is drained (a bad fan)" in reason["message"]


def test_reserved_cores_are_counted_beside_the_held_ones():
    reserved = Exclusion("core", 2, "reserved by --reserve-cpus", cpus=(42, 43))
    bench = Bench(replace(machine(42), excluded=(reserved,)))
    holder = bench.submit("slot>core[24]", 100)

    reason = bench.why(bench.submit("slot>core[20]"))

    assert reason["message"] == (
        f"needs 20 cores on one node; node0 has 18 free: 24 are held by {name(holder)}, and 2 of "
        "its 44 cores are excluded by --reserve-cpus (CPUs 42-43); with 18 cores it would start now"
    )
    assert (reason["requested"], reason["available"], reason["estimated_start"]) == (20, 18, 100)
    assert (reason["held_by"], reason["excluded"][0]["count"]) == ([name(holder)], 2)
    assert reason["would_start_with"] == {"resource": "core", "count": 18}


def test_the_reason_is_one_sentence_on_4000_nodes_and_its_suggestion_starts():
    bench = Bench(copies(machine(8, 4), 4000))
    bench.tell(JobsSubmitted([bench.job("slot>(core[2],gpu[4])", 100) for _ in range(3996)]))
    bench.tell(NodeDrained(3999, "a bad fan"))
    wide = bench.submit("node[64]>slot>gpu[4]", 50)

    reason = bench.why(wide)

    assert reason["nodes"] == {"needed": 64, "fitting": 3, "busy": 3996, "drained": 1}
    assert "of 4,000 nodes, 3,996 are busy; node3999 is drained" in reason["message"]
    assert len(reason["message"]) < 250
    assert reason["would_start_with"] == {"resource": "node", "count": 3}
    bench.cancel(wide)
    assert bench.submit("node[3]>slot>gpu[4]", 50).t_run == 0


def test_a_job_kept_from_free_cores_names_the_reservation_and_the_limit_that_would_do():
    bench = Bench(machine(8))
    bench.submit("slot>core[4]", 100)
    wide = bench.submit("slot>core[8]", 100)

    reason = bench.why(bench.submit("slot>core[2]", 500))

    assert (reason["code"], reason["behind"]) == ("reserved", name(wide))
    assert reason["message"] == (
        f"needs 2 cores on one node; enough is free, but it is reserved for {name(wide)}, due to "
        "start in 1m 40s; with a time limit under 1m 40s it would start now"
    )
    assert bench.submit("slot>core[2]", reason["would_start_with"]["count"]).t_run == 0


def test_the_reservation_that_is_named_is_the_one_in_the_way():
    bench = Bench(machine(8, 1), "conservative")
    bench.submit("slot>gpu", 100)
    bench.submit("slot>core[3]", 200)
    bench.submit("slot>gpu", 10)
    wide = bench.submit("slot>core[8]", 10)

    assert bench.why(bench.submit("slot>core[2]", 500))["behind"] == name(wide)


def test_pools_and_racks_are_explained_in_their_own_terms():
    bench = Bench(racks(machine(), 2, 2, pools=[Pool("licence", 3)]))
    holder = bench.submit("slot[2]>(core,licence)")

    message = bench.why(bench.submit("slot[2]>(core,licence)"))["message"]

    assert f"2 licences in all; the cluster has 1 free: 2 are held by {name(holder)}" in message
    assert bench.why_never("rack>slot[3]>node")["message"] == (
        "needs 1 rack; none of the 2 can take it"
    )


def test_a_failed_gpu_and_a_vanished_cpu_are_named():
    bench = Bench(machine(4, 2))
    failed = bench.submit("slot>core")
    bench.tell(PartFailed(PartKey(failed.id, 1, 0), 0, "exec", "CPU 0 has gone", (0,)))
    bench.finish(failed)
    bench.tell(GpuDrained(0, "GPU-1", "Xid 79"))

    for wanted, words in (
        ("slot>gpu[2]", "GPU 1 is drained: Xid 79"),
        ("slot>core[4]", "discovery (CPU 0)"),
    ):
        reason = bench.why(bench.submit(wanted))
        assert (reason["code"], words in reason["message"]) == ("resources_unavailable", True)


@pytest.mark.parametrize("wanted", ["slot>gpu", "slot>mig-2g.10gb"])
def test_a_refusal_on_a_partitioned_gpu_names_the_slices_on_offer(wanted):
    reason = Bench(with_gpus(gpu(0, "1g.5gb", "3g.20gb"))).why_never(wanted)

    assert "the MIG slices on offer are mig-1g.5gb and mig-3g.20gb" in reason["message"]


def test_a_share_of_an_exclusive_process_gpu_is_refused_with_the_remedy():
    reason = Bench(with_gpus(gpu(0, exclusive_process=True))).why_never("slot>gpu-memory[1]")

    assert "exclusive-process mode" in reason["message"]
    assert "--mps" in reason["message"]


def test_slices_that_one_process_could_not_see_are_refused_with_the_drivers_limit():
    old = replace(with_gpus(gpu(0, "1g.5gb", "1g.5gb")), nvidia_driver="535.104.05")

    message = Bench(old).why_never("slot>mig[2]")["message"]

    assert "needs 2 MIG slices in one process; node0 has 1; CUDA shows a process" in message


def test_a_job_is_never_said_to_wait_for_its_own_reservation_or_a_later_one():
    bench = Bench(machine(8), "conservative")
    bench.submit("slot>core[4]", 100)
    wide = bench.submit("slot>core[5]", 100)
    waiting = bench.submit("slot>core[4]", 500)
    bench.submit("slot>core[8]", 10)

    reason = bench.why(waiting)

    assert (reason["behind"], reason["held_by"]) == (name(wide), [name(wide)])


def test_the_job_for_which_a_licence_is_reserved_is_the_one_named():
    bench = Bench(racks(machine(8, 1), 1, 1, pools=[Pool("licence", 2)]), "conservative")
    bench.submit("slot>(gpu,licence)", 100)
    bench.submit("slot>gpu", 10)
    both = bench.submit("slot>licence[2]", 100)

    reason = bench.why(bench.submit("slot>licence", 500))

    assert (reason["resource"], reason["behind"]) == ("licence", name(both))


def test_drained_nodes_keep_their_own_reasons_and_no_job_is_blamed_for_them():
    bench = Bench(racks(machine(), 2, 2))
    bench.submit("slot>core")
    bench.tell(NodeDrained(2, "a bad fan"), NodeDrained(3, "a bad disk"))

    nodes, whole = (bench.why(bench.submit(each)) for each in ("node[4]>slot>core", "slot>rack[2]"))

    drained = "node[2-3] are drained (node2: a bad fan)"
    assert nodes["message"].startswith(f"needs 4 nodes; 2 can take it now; {drained}")
    assert nodes["held_by"] == []
    assert drained in whole["message"]


def test_a_suggestion_says_where_its_count_applies():
    bench = Bench(machine(8))
    bench.submit("slot>core[2]")

    message = bench.why(bench.submit("slot[2]>core[4]"))["message"]

    assert message.endswith("with 3 cores in each slot it would start now")


def test_only_the_job_at_which_the_next_pass_begins_is_told_that_it_starts():
    bench = Bench(machine(4))
    first, second, wide = jobs = [bench.job(f"slot>core[{count}]") for count in (4, 1, 4)]
    bench.handle(JobsSubmitted(jobs))  # with no pass yet

    assert [bench.why(job)["code"] for job in jobs] == ["starting", "queued", "queued"]
    assert bench.why(second)["behind"] == jobid.encode(first.id)
    bench.tell()
    assert (first.state, second.state, wide.state) == ("RUN", "SCHED", "SCHED")


@pytest.mark.parametrize("policy", ["hybrid", "conservative"])
def test_a_job_that_the_walk_has_not_reached_is_told_what_the_next_one_ahead_lacks(policy):
    bench = Bench(machine(4), policy)
    short, _ = bench.submit("slot>core", 100), bench.submit("slot>core[2]", 100)
    wide, long = bench.submit("slot>core[4]", 10), bench.submit("slot>core", 500)
    bench.handle(PartEnded(open_parts(short)[0], 0, 0))  # with no pass yet

    reason = bench.why(long)

    assert (reason["code"], reason["behind"]) == ("queued", jobid.encode(wide.id))
    assert (reason["resource"], reason["requested"], reason["available"]) == ("core", 4, 2)
    assert "which needs 4 cores on one node" in reason["message"]


def test_nothing_is_suggested_that_a_job_ahead_is_about_to_take():
    bench = Bench(machine(4))
    bench.submit("slot>core[2]")
    ahead, wide = bench.job("slot>core[2]"), bench.job("slot>core[4]")
    bench.handle(JobsSubmitted([ahead, wide]))

    assert bench.why(wide)["would_start_with"] is None


@pytest.mark.parametrize(("limit", "spare"), [(0, 0), (100, 2)])
def test_trying_jobs_together_respects_reservations_and_leaves_them_as_they_were(limit, spare):
    bench = Bench(machine(8))
    bench.submit("slot>core[4]", limit)
    bench.submit("slot>core[6]", 100)
    jobs = [bench.job("slot>core", seconds) for seconds in (0, 0, 0, 50, 50, 50)]

    trials = bench.fit(jobs)

    fitting = [number for number, trial in enumerate(trials) if trial.status == "fits"]
    assert fitting == ([0, 1, 3, 4] if spare else [3, 4, 5])
    assert trials[2].reason["code"] == ("resources_busy" if spare else "reserved")
    assert [bench.submit("slot>core").t_run for _ in range(3)].count(0) == spare


def test_a_request_of_several_parts_that_lacks_nodes_names_their_holders():
    bench = Bench(copies(machine(4, 1), 2))
    holder = bench.submit("slot>node")

    message = bench.why(bench.submit("node>slot:a>core,node>slot:b>gpu"))["message"]

    assert message == f"needs 2 nodes; 1 can take it now: the rest is held by {name(holder)}"


def test_ten_shares_on_two_gpus_hold_two_gpus():
    bench = Bench(machine(16, 4))
    for _ in range(10):
        bench.submit("slot>gpu-memory[8]")

    message = bench.why(bench.submit("slot>gpu[3]"))["message"]

    assert "node0 has 2 free: 2 are held by " in message and "and 7 other jobs" in message


@pytest.mark.parametrize(
    ("nodes", "wanted", "words"),
    [
        (
            [machine(64, memory=90), machine(64, 4, memory=80)],
            "slot>(memory[100],gpu[4])",
            "node1 comes closest, with 80 GB; node0 has more, but too few GPUs",
        ),
        (
            [machine(2, 4), machine(32, 3)],
            "slot>(core[32],gpu[5])",
            "node1 comes closest, with 3; node0 has more, but too few cores",
        ),
    ],
)
def test_the_closest_node_is_judged_by_all_that_a_job_needs(nodes, wanted, words):
    assert words in Bench(cluster(*nodes)).why_never(wanted)["message"]


def test_a_node_with_too_few_of_the_right_gpus_is_closer_than_one_with_none():
    bench = Bench(cluster(machine(8, 2), with_gpus(gpu(0, model="H100"))))

    reason = bench.why_never("slot>gpu[2]", gpu=GpuFilter("H100"))

    assert (reason["node"], reason["available"]) == ("node1", 1)


def test_a_job_that_waits_for_a_drained_node_is_not_pointed_to_one_that_is_too_small():
    bench = Bench(cluster(machine(4), machine(8)))
    bench.tell(NodeDrained(1, "a bad fan"))

    assert bench.why(bench.submit("slot>core[8]"))["node"] == "node1"


def test_a_size_that_just_falls_short_does_not_read_as_enough():
    bench = Bench(replace(machine(), numa_memory=(16 * GB - 2**20,)))

    assert bench.why_never("slot>memory[16]")["message"].endswith("node0 has 15.9 GB")


def test_a_reservation_is_blamed_only_for_what_it_leaves_too_little_of():
    bench = Bench(machine(8, memory=16))
    bench.submit("slot>(core[4],memory[8])", 100)
    bench.submit("slot>(core[8],memory[10])", 100)

    reason = bench.why(bench.submit("slot>(core,memory[4])", 500))

    assert (reason["code"], reason["resource"]) == ("reserved", "core")


def test_a_lone_reservation_is_explained_from_the_plan_that_is_there(monkeypatch):
    bench = Bench(machine(8))
    bench.submit("slot>core[4]", 100)
    wide, long = bench.submit("slot>core[7]", 100), bench.submit("slot>core[2]", 500)
    # Every submission is given its reason, and choosing ids is slow on a large cluster.
    monkeypatch.delattr(NodeTimeline, "grants")

    reason = bench.why(long)

    assert (reason["behind"], reason["available"]) == (name(wide), 1)
