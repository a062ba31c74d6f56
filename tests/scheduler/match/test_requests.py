"""What each part of a jobspec's resources means."""

import pytest

from skerry.jobspec.constraint import Constraint
from skerry.jobspec.request import read_layout
from skerry.scheduler.match.composite import Composite
from skerry.scheduler.match.matcher import POLICIES, Matcher, PolicyError
from skerry.scheduler.model.allocation import Slot
from skerry.scheduler.model.cluster import Cluster, ClusterError, Node, Pool
from tests.scheduler.match.build import (
    GB,
    Scene,
    cluster,
    copies,
    cores_by_rank,
    machine,
    racks,
    request,
)


def test_a_slot_never_spans_nodes_unless_it_names_them():
    scene = Scene(copies(machine(4), 2))
    assert not scene.ever("slot>core[5]")
    first, second = scene.start("slot:wide>node[2]>core[3]").grants
    assert (first.slots, second.slots) == ((Slot("wide", 0b111),), ())


@pytest.mark.parametrize(
    "text", ["slot>gpu", "slot>memory[1]", "node>slot>gpu", "slot>node>memory"]
)
def test_a_slot_that_names_no_core_gets_one(text):
    (slot,) = Scene(machine(4, 1)).grant(text).slots
    assert slot.cores.bit_count() == 1


def test_an_exclusive_node_is_granted_whole_but_its_slot_has_what_it_asked_for():
    scene = Scene(machine(4, 2))
    grant = scene.grant("node[1]x>slot>core")
    assert (grant.cores, grant.gpus, grant.memory, grant.exclusive) == (15, 3, 16 * GB, True)
    assert grant.slots == (Slot("task", 1),)
    assert scene.why("slot>core").cause == "exclusive"


def test_a_bare_socket_under_a_slot_gives_the_slot_all_of_it():
    scene = Scene(machine(8, 2, sockets=2))
    scene.start("slot>core")
    grant = scene.grant("slot>socket")
    assert (grant.slots, grant.memory) == ((Slot("task", 0xF0, 0b10),), 8 * GB)


def test_nested_and_sibling_slots_are_each_listed():
    grant = Scene(machine(8, 1)).grant("node>(slot:a>(core,slot:b[2]>core[2]),slot:c>(core,gpu))")
    by_label = {label: [s for s in grant.slots if s.label == label] for label in "abc"}
    assert [[s.cores.bit_count() for s in by_label[x]] for x in "abc"] == [[5], [2, 2], [1]]
    assert all(not inner.cores & ~by_label["a"][0].cores for inner in by_label["b"])


@pytest.mark.parametrize("policy", POLICIES)
def test_one_part_leaves_another_the_only_nodes_that_suit_it(policy):
    nodes = [machine(8, 1)] * 30 + [machine(8)] * 30
    for order in nodes, nodes[::-1]:
        scene = Scene(cluster(*order), policy)
        assert len(scene.start("node[30]>slot:a>core[8],node[30]>slot:b>(core,gpu)").grants) == 60


@pytest.mark.parametrize(
    ("policy", "placed"),
    [
        ("first", [(2, "3"), (1, "3"), (0, "3")]),
        ("low", [(0, "0"), (1, "0"), (2, "0")]),
        ("high", [(2, "3"), (1, "3"), (0, "3")]),
        ("lonode", [(0, "0"), (0, "1"), (0, "2")]),
        ("hinode", [(2, "3"), (2, "2"), (2, "1")]),
        ("lonodex", [(0, "0-3"), (1, "0-3"), (2, "0-3")]),
        ("hinodex", [(2, "0-3"), (1, "0-3"), (0, "0-3")]),
        ("firstnodex", [(2, "0-3"), (1, "0-3"), (0, "0-3")]),
    ],
)
def test_each_of_fluxions_policies_has_its_own_order(policy, placed):
    scene = Scene(copies(machine(4), 3), policy)
    assert [cores_by_rank(scene.start("slot>core")).popitem() for _ in placed] == placed


def test_a_range_takes_the_largest_count_that_is_free():
    scene = Scene(copies(machine(8), 2))
    scene.start("slot>core[5]")
    assert cores_by_rank(scene.match("slot>core[1-]")) == {1: "0-7"}
    assert cores_by_rank(scene.match("slot>core[1-2]")) == {0: "5-6"}
    assert cores_by_rank(scene.match("node[2]>slot>core[1-]")) == {0: "5-7", 1: "0-7"}
    assert sum(len(g.slots) for g in scene.match("slot[1-99*2]>core").grants) == 8
    assert sum(len(g.slots) for g in scene.match("slot[1-]>core").grants) == 11


@pytest.mark.parametrize(
    ("count", "granted"),
    [("3", 3), ("2+", 11), ("2-9:3", 8), ("2-32:2:*", 8), ("3+:2:^", 9), ("4,9,16", 9)],
)
@pytest.mark.parametrize("kind", ["slot", "core"])
def test_a_count_string_gets_the_largest_of_its_counts_that_fits(kind, count, granted):
    counts = {"slot": 1, "core": 1, kind: count}
    cores = [{"type": "core", "count": counts["core"]}]
    slot = {"type": "slot", "count": counts["slot"], "label": "task", "with": cores}
    scene = Scene(machine(11))
    (grant,) = scene.matcher.match(read_layout([slot], *[None] * 3).request, scene.state).grants
    assert grant.cores.bit_count() == granted


@pytest.mark.parametrize(("kind", "cores"), [("numanode", 2), ("socket", 4), ("node", 8)])
def test_an_exclusive_vertex_keeps_other_jobs_out_of_it_and_no_further(kind, cores):
    scene = Scene(copies(machine(8, sockets=2, numas=2), 2))
    assert scene.grant(f"{kind}[1]x>slot>core").cores.bit_count() == cores
    assert sum(len(grant.slots) for grant in scene.start("slot[1-]>core").grants) == 16 - cores


def test_an_inner_range_leaves_enough_for_every_slot():
    assert [s.cores.bit_count() for s in Scene(machine(9)).grant("slot[2]>core[1-]").slots] == [
        4,
        4,
    ]


def test_memory_is_an_amount_in_any_unit():
    scene = Scene(machine(4, memory=2))
    assert scene.grant("slot>(core,memory[1536MB])").memory == 1536 * 2**20
    assert scene.match("slot>(core,memory[513MB])") is None
    assert scene.match("slot>(core,memory[512MB])") is not None


def test_the_one_node_with_memory_left_is_found_among_many():
    scene = Scene(copies(machine(4), 50))
    holders = [scene.start("slot>(core,memory[15])") for _ in range(50)]
    assert scene.match("slot>(core,memory[2])") is None
    scene.state.release(holders[37])
    assert scene.grant("slot>(core,memory[2])").rank == 37


@pytest.mark.parametrize(("cores", "usable"), [(1, 60), (2, 30)])
def test_a_range_of_racks_tries_each_node_only_a_few_times(cores, usable):
    scene = Scene(racks(machine(4, sockets=2), 60, 2))
    for rank in range(0, 120, 4):  # Two cores stay free there, but in different sockets.
        scene.state.take(scene.matcher.match(request("socket[2]>core"), scene.state, 1 << rank))
    place = scene.matcher._context.place
    place.cache_clear()

    allocation = scene.match(f"rack[1-]>node[2]>socket>slot>core[{cores}]")

    assert len(allocation.grants) == 2 * usable
    assert place.cache_info().hits < 2 * 120


def test_a_rack_keeps_its_nodes_together():
    scene = Scene(racks(machine(2), 3, 2))
    scene.start("slot>node")
    assert list(cores_by_rank(scene.start("rack>slot[2]>node"))) == [2, 3]
    assert list(cores_by_rank(scene.start("rack[1]x>slot>core"))) == [4, 5]
    refusal = scene.why("rack[1]x>slot>core")
    assert (refusal.resource, refusal.wanted, refusal.available) == ("rack", 1, 0)


def test_licences_are_shared_by_the_whole_cluster():
    scene = Scene(racks(machine(4), 1, 2, pools=[Pool("license", 3)]))
    first = scene.start("slot[2]>(core,license)")
    assert first.pools == (("/cluster:license", 2),)
    refusal = scene.why("slot[2]>(core,license)")
    assert (refusal.resource, refusal.wanted, refusal.available) == ("license", 2, 1)
    scene.state.release(first)
    assert scene.state.free_pools() == {"/cluster:license": 3}


def test_a_racks_pool_serves_the_nodes_in_it():
    scene = Scene(racks(machine(2), 2, 2, rack_pools=(Pool("ssd", 1, "TB"),)))
    scene.start("rack>(ssd[1],slot>node)")
    second = scene.start("rack>(ssd[1],slot>node)")
    assert (second.grants[0].rank, second.pools) == (2, (("/cluster/rack1:ssd", 1),))


def test_a_nodes_pool_is_counted_in_its_own_unit():
    inventory = machine(4)
    scene = Scene(
        Cluster(
            [Node("a", 0, inventory), Node("b", 1, inventory, pools=(Pool("ssd", 2048, "GB"),))]
        )
    )
    grant = scene.grant("slot>(core,ssd[1TB])")
    assert (grant.rank, grant.pools) == (1, (("ssd", 1024),))
    assert scene.state.free(1).pools == (("ssd", 1024),)


def test_a_constraint_chooses_the_nodes():
    scene = Scene(copies(machine(), 4))
    assert scene.grant("slot>core", constraint=Constraint("hostlist", (), ("node[2-3]",))).rank == 2


@pytest.mark.parametrize(
    "text", ["slot[{}]>core", "slot>core[{}]", "node[{}]>slot>core", "rack[{}]>slot[{}]>node"]
)
def test_an_absurd_count_is_refused_without_counting_to_it(text):
    scene = Scene(racks(machine(), 2, 2))
    assert scene.why(text.format(10**15, 10**15)).never


def test_nothing_fits_a_cluster_without_nodes():
    assert Scene(cluster()).why("slot>core").never


def test_an_unknown_policy_is_named():
    with pytest.raises(PolicyError, match="'best': expected pack, first"):
        Matcher(cluster(), "best")


def test_a_cluster_needs_unique_names_and_unbroken_ranks():
    with pytest.raises(ClusterError, match="two nodes are named a"):
        Cluster.of([("a", machine()), ("a", machine())])
    with pytest.raises(ClusterError, match="has rank 1 where 0 is due"):
        Cluster([Node("a", 1, machine())])


@pytest.mark.parametrize(
    ("text", "slots"), [("slot[1-]>(core,license)", 300), ("rack[1-]>node[1-]>slot>core", 80)]
)
def test_an_open_range_is_counted_rather_than_searched_for(text, slots, monkeypatch):
    scene, matches = Scene(racks(machine(4), 8, 10, pools=(Pool("license", 300),))), []
    match = Composite.match
    monkeypatch.setattr(Composite, "match", lambda *args: matches.append(args) or match(*args))
    assert sum(len(grant.slots) for grant in scene.match(text).grants) == slots
    assert len(matches) <= 3
