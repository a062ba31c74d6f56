import pytest

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.graph import rset
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Core, Gpu, Inventory, MigSlice
from tests import needs
from tests.scheduler.graph.files import (
    configured,
    cores,
    distinct_inventories,
    graph,
    load,
    names,
    node,
    r_document,
    vertex,
)

RACKED = graph(vertex("rack", 0, node("a", 0, *cores(0, 1)), node("b", 1, *cores(0, 1))))


def test_ranks_with_gaps_are_renumbered_and_keep_their_properties(tmp_path):
    children = {"7": {"core": "0-7"}, "2,5": {"core": "0-3", "gpu": "0"}}
    cluster = load(tmp_path, r_document("a,b,c", children, properties={"ssd": "5,7"}))
    assert [
        (each.name, each.rank, len(each.inventory.cores), each.properties) for each in cluster.nodes
    ] == [("a", 0, 4, set()), ("b", 1, 4, {"ssd"}), ("c", 2, 8, {"ssd"})]
    assert distinct_inventories(cluster) == 2


def test_an_allocation_renumbers_its_cores_aloud_and_keeps_its_gpu_ids(tmp_path):
    cluster = load(tmp_path, r_document("a", {"3": {"core": "8-9,12", "gpu": "3"}}))
    inventory = cluster.nodes[0].inventory
    assert [(core.id, core.cpus) for core in inventory.cores] == [(0, (8,)), (1, (9,)), (2, (12,))]
    assert [(gpu.id, gpu.index) for gpu in inventory.gpus] == [(3, 3)]
    assert inventory.warnings == (
        "the file's cores 8-9,12 are numbered 0-2 here, and shown as CPUs 8-9,12",
    )


def test_several_ranks_on_one_host_get_names_of_their_own(tmp_path):
    cluster = load(tmp_path, r_document("box,box,other", {"0-2": {"core": "0"}}))
    assert names(cluster) == ["box-0", "box-1", "other"]
    assert "repeats host names" in cluster.nodes[0].inventory.warnings[0]


def test_children_that_have_no_amount_are_left_out_aloud(tmp_path):
    cluster = load(tmp_path, r_document("a", {"0": {"core": "0", "memory": "0-7"}}))
    assert cluster.nodes[0].inventory.warnings == (
        "R gives no amount for 'memory', so it is left out",
    )


def test_a_node_without_cores_is_refused_by_name(tmp_path):
    with pytest.raises(SkerryError, match="node 'a': it has no cores"):
        load(tmp_path, r_document("a", {"0": {"core": "", "gpu": "0"}}))


def test_the_graph_inside_r_gives_the_racks_and_r_the_properties(tmp_path):
    document = r_document("a,b", {"0-1": {"core": "0-1"}}, properties={"debug": "1"})
    first, second = load(tmp_path, document | {"scheduling": RACKED}).nodes
    assert [group.name for group in second.ancestors] == ["rack0"]
    assert (first.properties, second.properties) == (set(), {"debug"})
    assert first.inventory.warnings == ()


def test_a_graph_that_contradicts_its_r_wins_aloud(tmp_path):
    document = r_document("a,b", {"0-1": {"core": "0-7"}}) | {"scheduling": RACKED}
    inventory = load(tmp_path, document).nodes[0].inventory
    assert len(inventory.cores) == 2
    assert "R_lite and the graph differ" in inventory.warnings[0]


def test_r_without_names_needs_a_graph_to_give_them(tmp_path):
    document = {"version": 1, "execution": {"R_lite": [{"rank": "0-1", "children": {"core": "0"}}]}}
    assert names(load(tmp_path, document | {"scheduling": RACKED})) == ["a", "b"]
    with pytest.raises(SkerryError, match='its nodes have no names: add "nodelist"'):
        load(tmp_path, document)


def test_a_shorthand_graph_lacks_cores_so_r_is_used(tmp_path):
    scheduling = graph(node("a", 0)) | {"writer": "fluxion:jgf_shorthand"}
    document = r_document("a", {"0": {"core": "0-7"}}) | {"scheduling": scheduling}
    assert len(load(tmp_path, document).nodes[0].inventory.cores) == 8


def test_the_inventory_of_a_real_flux_instance_loads():
    (only,) = load_cluster(needs.shared("flux-cli/outputs/instance.R.json")).nodes
    assert len(only.inventory.cores) == 2


def test_written_r_groups_like_nodes_and_lists_properties(tmp_path):
    cluster = configured(
        tmp_path,
        """node = [{hosts = "c[0-2]", cores = 8},
                   {hosts = "g0", cores = 4, gpus = 2},
                   {hosts = "c2,g0", properties = "ssd"}]""",
    )
    execution = rset.encode(cluster)["execution"]
    assert execution["R_lite"] == [
        {"rank": "0-2", "children": {"core": "0-7"}},
        {"rank": "3", "children": {"core": "0-3", "gpu": "0-1"}},
    ]
    assert (execution["nodelist"], execution["properties"]) == (["c[0-2],g0"], {"ssd": "2-3"})
    assert "nslots" not in execution


def test_written_r_does_not_offer_a_gpu_in_mig_mode_as_a_whole_one():
    sliced = Gpu(0, "nvidia", 0, mig_mode=True, slices=(MigSlice("MIG-a", "1g.10gb"),))
    inventory = Inventory((Core(0, (0,), 0, 0),), (sliced, Gpu(1, "nvidia", 1)))
    (entry,) = rset.encode(Cluster.of([("a", inventory)]))["execution"]["R_lite"]
    assert entry["children"]["gpu"] == "1"
