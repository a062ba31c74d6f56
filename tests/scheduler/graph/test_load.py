import json

import pytest

from skerry.jobspec import limits
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.recording import describe
from skerry.scheduler.graph import assembly
from skerry.scheduler.graph.load import MAX_FILE_BYTES, load_cluster
from skerry.scheduler.model.cluster import Pool
from tests.scheduler.graph.files import (
    GB,
    MACHINE_XML,
    cores,
    distinct_inventories,
    graph,
    load,
    names,
    node,
    r_document,
    vertex,
)

TWO_NODES = r_document("n[0-1]", {"0-1": {"core": "0-3"}})


@pytest.fixture
def machine(tmp_path):
    path = tmp_path / "machine.xml"
    path.write_text(MACHINE_XML)
    return path


def test_a_recorded_machine_is_one_node_by_default(machine):
    (only,) = load_cluster(machine).nodes
    assert only.name == "node0"
    assert [core.cpus for core in only.inventory.cores] == [(0, 2), (1, 3)]
    assert only.inventory.numa_memory == (8 * GB,)


def test_thousands_of_copies_share_one_inventory(machine):
    cluster = load_cluster(machine, nodes=4608)
    assert names(cluster) == [f"node{rank}" for rank in range(4608)]
    assert distinct_inventories(cluster) == 1


def test_reserved_cpus_cost_every_copy_their_core(machine):
    cluster = load_cluster(machine, nodes=2, reserve_cpus=[2])
    assert [core.cpus for core in cluster.nodes[1].inventory.cores] == [(1, 3)]


def test_reserving_cpus_of_a_whole_cluster_is_refused_rather_than_ignored(tmp_path):
    with pytest.raises(SkerryError, match="--reserve-cpus applies to a recorded machine"):
        load(tmp_path, TWO_NODES, reserve_cpus=[0])


@pytest.mark.parametrize("count", [0, -1, assembly.MAX_NODES + 1])
def test_a_count_of_copies_out_of_range_names_the_limit(machine, count):
    with pytest.raises(SkerryError, match="--nodes: expected a whole number from 1 to 100,000"):
        load_cluster(machine, nodes=count)


def test_the_json_of_discover_is_copied_like_xml(machine, tmp_path):
    inventory = load_cluster(machine).nodes[0].inventory
    entry = {"name": "box", "properties": ["quiet"], **describe(inventory)}
    cluster = load(tmp_path, {"nodes": [entry]}, nodes=2)
    assert names(cluster) == ["node0", "node1"]
    assert (cluster.nodes[1].inventory, cluster.nodes[1].properties) == (inventory, {"quiet"})


def test_a_saved_listing_keeps_names_order_and_properties(machine, tmp_path):
    small = describe(load_cluster(machine).nodes[0].inventory)
    entries = [
        {"name": "c", "rank": 9, **small},
        {"name": "a", "rank": 1, "state": "drained", "properties": ["old"], **small},
        {"name": "b", "rank": 4, "cpus": "0-7"},
    ]
    cluster = load(tmp_path, {"nodes": entries})
    assert names(cluster) == ["a", "b", "c"]
    assert [len(each.inventory.cores) for each in cluster.nodes] == [2, 8, 2]
    assert [each.properties for each in cluster.nodes] == [{"old"}, set(), set()]
    assert distinct_inventories(cluster) == 2


def test_a_fault_in_a_listing_names_the_node(tmp_path):
    entries = [{"name": "a", "cpus": "0-1"}, {"name": "b", "cpus": "1-0"}]
    with pytest.raises(SkerryError, match=r"cluster\.json: node 'b': .*cpus"):
        load(tmp_path, {"nodes": entries})


def test_a_whole_cluster_cannot_be_copied(tmp_path):
    with pytest.raises(SkerryError, match="this file describes 2: leave --nodes out"):
        load(tmp_path, TWO_NODES, nodes=2)


def test_a_graph_of_one_node_keeps_its_name_unless_it_is_copied(tmp_path):
    box = node("box", 0, *cores(0), vertex("ssd", 0, size=5), properties={"fast": ""})
    document = graph(box, vertex("licence", 0, size=3))
    assert names(load(tmp_path, document)) == ["box"]

    copies = load(tmp_path, document, nodes=2)
    assert names(copies) == ["node0", "node1"]
    assert (copies.nodes[1].properties, copies.nodes[1].pools) == ({"fast"}, (Pool("ssd", 5),))
    assert copies.pools == (Pool("licence", 3),)


def test_yaml_and_a_file_too_large_for_a_jobspec_load_like_any_other(tmp_path):
    typed, padded = tmp_path / "typed.yaml", tmp_path / "padded.json"
    typed.write_text("nodes:\n- {name: n0, cpus: 0-3}\n- {name: n1, cpus: 0-3}\n")
    padded.write_text(json.dumps(TWO_NODES) + " " * limits.DOCUMENT_BYTES)
    assert (
        load_cluster(typed).nodes == load_cluster(padded).nodes == load(tmp_path, TWO_NODES).nodes
    )


def test_a_file_saved_on_windows_gives_the_same_cluster(tmp_path):
    path = tmp_path / "windows.json"
    path.write_text(json.dumps(TWO_NODES, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert load_cluster(path).nodes == load(tmp_path, TWO_NODES).nodes


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "expected hwloc XML"),
        (b'{"graph": 1, "graph": 2}', "given twice"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
        (b'{"graph": {"nodes": [', "line 1"),
        (b"[1, 2]", "expected hwloc XML"),
        (b'{"version": 1, "resources": []}', "expected hwloc XML"),
        (b"[" * 100_000, "nested"),
        (b'{"nodes": []}', "it describes no nodes"),
        (b'{"nodes": 3}', "nodes: expected a list, not 3"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, fault):
    path = tmp_path / "bad"
    path.write_bytes(content)
    with pytest.raises(SkerryError, match=f"^{path}: .*{fault}"):
        load_cluster(path)


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    with pytest.raises(SkerryError, match="absent: cannot be read: No such file"):
        load_cluster(tmp_path / "absent")
    with pytest.raises(SkerryError, match="cannot be read: Is a directory"):
        load_cluster(tmp_path)


def test_a_file_past_the_limit_is_refused(tmp_path):
    path = tmp_path / "sparse"
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(SkerryError, match="larger than the limit of 512 MB"):
        load_cluster(path)
