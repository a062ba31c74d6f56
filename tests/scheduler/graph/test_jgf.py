import pytest

from skerry.jobspec import limits
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.graph.jgf import writer as jgf
from skerry.scheduler.model.cluster import Group, Pool
from tests.scheduler.graph.files import (
    GB,
    configured,
    cores,
    distinct_inventories,
    graph,
    load,
    names,
    node,
    vertex,
)


def inside(folder, *children):
    return load(folder, graph(node("a", 0, *children))).nodes[0].inventory


def memory(number, size, unit="GB"):
    return vertex("memory", number, size=size, unit=unit)


def test_a_socket_is_a_numa_node_with_its_gpus_and_summed_memory(tmp_path):
    inventory = inside(
        tmp_path,
        vertex("socket", 1, *cores(2, 3), vertex("gpu", 0), memory(2, 512, "MB")),
        vertex("socket", 0, *cores(1, 0), vertex("gpu", 1), memory(0, 2), memory(1, 2)),
    )
    assert [(core.socket, core.numa) for core in inventory.cores] == [(0, 0)] * 2 + [(1, 1)] * 2
    assert [(gpu.id, gpu.near_cores) for gpu in inventory.gpus] == [(0, (2, 3)), (1, (0, 1))]
    assert inventory.numa_memory == (4 * GB, GB // 2)
    assert inventory.warnings == ()


def test_caches_and_threads_are_looked_through_and_shared_memory_is_spread(tmp_path):
    def numa(number):
        core = vertex("core", number, vertex("pu", number))
        return vertex("numanode", number, vertex("cache", number, core))

    document = graph(node("a", 0, vertex("socket", 0, numa(0), numa(1)), memory(0, 8)))
    (only,) = load(tmp_path, document).nodes
    assert [(core.socket, core.numa) for core in only.inventory.cores] == [(0, 0), (0, 1)]
    assert (only.inventory.numa_memory, only.pools) == ((4 * GB, 4 * GB), ())


def test_core_ids_with_an_offset_are_renumbered_aloud(tmp_path):
    inventory = inside(tmp_path, *cores(36, 37))
    assert [(core.id, core.cpus) for core in inventory.cores] == [(0, (36,)), (1, (37,))]
    assert "cores 36-37 are numbered 0-1" in inventory.warnings[0]


def test_ids_that_restart_in_each_socket_lose_no_core(tmp_path):
    inventory = inside(tmp_path, *(vertex("socket", number, *cores(0, 1)) for number in (1, 0)))
    assert [core.socket for core in inventory.cores] == [0, 0, 1, 1]
    assert "core ids repeat" in inventory.warnings[0]


def test_one_vertex_can_stand_for_many_cores(tmp_path):
    assert len(inside(tmp_path, vertex("core", 0, size=18)).cores) == 18


def test_a_core_without_an_id_takes_the_number_in_its_path(tmp_path):
    document = graph(node("a", 0, *cores(0, 1)))
    for each in document["graph"]["nodes"]:
        del each["metadata"]["id"]
    assert load(tmp_path, document).nodes[0].inventory.warnings == ()


def test_groups_nest_and_pools_add_up_where_they_hang(tmp_path):
    disks = [vertex("ssd", 0, size=1, unit="TiB"), vertex("ssd", 1, size=512, unit="GiB")]
    box = node("a", 0, *cores(0), vertex("fpga", 0), vertex("fpga", 1), properties={"new": ""})
    chassis = vertex("chassis", 4, box, *disks)
    cluster = load(tmp_path, graph(vertex("rack", 0, chassis), vertex("licence", 0, size=9)))
    (only,) = cluster.nodes
    assert (cluster.name, cluster.pools) == ("cluster0", (Pool("licence", 9),))
    assert only.ancestors == (
        Group("rack", "rack0"),
        Group("chassis", "chassis4", (Pool("ssd", 1536, "GB"),)),
    )
    assert (only.pools, only.properties) == ((Pool("fpga", 2),), {"new"})


def test_an_empty_chassis_is_left_out_aloud_and_is_no_pool(tmp_path):
    full = vertex("chassis", 0, node("a", 0, *cores(0)))
    cluster = load(tmp_path, graph(full, vertex("chassis", 1)))
    assert cluster.pools == ()
    assert "left out: 'chassis1'" in cluster.nodes[0].inventory.warnings[0]


def test_nodes_follow_their_ranks_and_like_ones_share_an_inventory(tmp_path):
    boxes = [node(name, rank, *cores(0, 1)) for name, rank in [("x", -1), ("b", 7), ("a", 2)]]
    storage = vertex("storage_node", 0, *cores(1, 0), name="s", rank=8)
    cluster = load(tmp_path, graph(*boxes, storage))
    assert names(cluster) == ["a", "b", "s", "x"]
    assert cluster.nodes[2].properties == {"storage_node"}
    assert distinct_inventories(cluster) == 1


def test_the_old_style_with_edges_back_up_gives_the_same_cluster(tmp_path):
    document = graph(vertex("rack", 0, node("a", 0, *cores(0, 1))))
    expected = load(tmp_path, document).nodes
    for each in document["graph"]["nodes"]:
        each["metadata"] |= {"uniq_id": int(each["id"]), "size": 1, "unit": "", "exclusive": True}
    document["graph"]["edges"] = [
        {"source": edge[one], "target": edge[other], "metadata": {"name": {"containment": name}}}
        for edge in document["graph"]["edges"]
        for one, other, name in [("source", "target", "contains"), ("target", "source", "in")]
    ]
    assert load(tmp_path, document).nodes == expected


def test_another_subsystem_is_left_out_aloud(tmp_path):
    document = graph(node("a", 0, *cores(0)))
    document["graph"]["nodes"].append(
        {"id": "9", "metadata": {"type": "pdu", "paths": {"power": "/pdu0"}}}
    )
    document["graph"]["edges"].append(
        {"source": "9", "target": "1", "metadata": {"subsystem": "power"}}
    )
    assert "left out: 'power'" in load(tmp_path, document).nodes[0].inventory.warnings[0]


def with_edges(*pairs):
    document = graph(node("a", 0, *cores(0, 1)))
    document["graph"]["edges"] = [{"source": one, "target": other} for one, other in pairs]
    return document


@pytest.mark.parametrize(
    ("document", "fault"),
    [
        (graph(), "it describes no nodes"),
        (graph(node("a", 0)), "node 'a': it has no cores"),
        (graph(node("a b", 0, *cores(0))), "expected a name .* not 'a b'"),
        (graph(node("a\x1b", 0, *cores(0))), r"expected a printable string, not '.*a\\x1b'"),
        (graph(node("a", 0, vertex("core", "0"))), r"graph.nodes\[2\]: id: expected a whole"),
        (graph(node("a", 0, vertex("core", 0, size=10**9))), "limit of 8,192 cores"),
        (graph(node("a", 0, *cores(0), memory(0, 1, "kW"))), "memory0: 'kW' is not a unit"),
        (graph(node("a", 0, *cores(0), node("b", 1, *cores(0)))), "'node' vertex cannot stand"),
        (graph(node("a", 0, *cores(0), properties={"a|b": ""})), "not a property name"),
        (
            graph(*(vertex("rack", 0, node(name, 0, *cores(0))) for name in "ab")),
            "'cluster0' holds 'rack0' twice",
        ),
        (
            graph(vertex("power", 0, unit="kW"), vertex("power", 1, unit="W")),
            "power pools in 'kW' and 'W' cannot be added up",
        ),
        (graph(node("a", 0, *cores(0), memory(0, 2000, "PB"))), "memory exceeds the limit"),
        (
            graph(
                node(
                    "a", 0, *cores(0), vertex("gpu", 0), vertex("gpu", 1, properties={"index": "0"})
                )
            ),
            "2 of its devices have the nvidia index 0",
        ),
        (graph(node("a", 0, *cores(0), vertex("GPU", 0))), "did you mean 'gpu'"),
        (with_edges("01", "12", "17"), r"graph.edges\[2\]: no vertex has the id '7'"),
        (with_edges("01", "12"), "no edge leads to 'cluster0' or to 'core1'"),
        (with_edges("01", "12", "13", "03"), "'core1' is inside both 'a' and 'cluster0'"),
        (with_edges("01", "23", "32"), "form a cycle"),
    ],
)
def test_a_faulty_graph_says_what_is_wrong(tmp_path, document, fault):
    with pytest.raises(SkerryError, match=fault):
        load(tmp_path, document)


def written_paths(folder, toml):
    vertices = jgf.encode(configured(folder, toml))["graph"]["nodes"]
    return {each["metadata"]["paths"]["containment"]: each["metadata"] for each in vertices}


def test_written_vertices_hang_where_fluxion_expects_them(tmp_path):
    paths = written_paths(
        tmp_path,
        """node = [{hosts = "a", cores = 2, sockets = 2, gpus = 1, memory = "9GB"},
                   {hosts = "a", properties = "x"}]
           rack = [{name = "r", hosts = "a", pools = {ssd = "1TB"}}]""",
    )
    below = ["", "/core0", "/gpu0", "/memory0"], ["", "/core1", "/memory1"]
    assert set(paths) == {"/cluster", "/cluster/r", "/cluster/r/ssd0", "/cluster/r/a"} | {
        f"/cluster/r/a/socket{socket}{end}" for socket in (0, 1) for end in below[socket]
    }
    assert paths["/cluster/r/a"].items() >= {"rank": 0, "properties": {"x": ""}}.items()
    assert paths["/cluster/r/ssd0"].items() >= {"rank": -1, "size": 1024, "unit": "GB"}.items()
    assert paths["/cluster/r/a/socket1/memory1"].items() >= {"size": 4, "unit": "GB"}.items()


@pytest.mark.parametrize(
    ("sockets", "numas", "path"),
    [(1, 2, "socket0/numanode1/core1"), (2, 1, "numanode0/socket1/core1")],
)
def test_numa_nodes_are_written_where_they_differ_from_sockets(tmp_path, sockets, numas, path):
    toml = f'node = [{{hosts = "a", cores = 2, sockets = {sockets}, numa-nodes = {numas}}}]'
    assert f"/cluster/a/{path}" in written_paths(tmp_path, toml)


def test_a_graph_too_large_for_a_jobspec_loads_and_fails_like_a_small_one(tmp_path):
    document = graph(vertex("rack", 0, node("a", 0, *cores(0, 1), memory(0, 4))))
    padding = {"comment": " " * limits.DOCUMENT_BYTES}
    assert load(tmp_path, document | padding).nodes == load(tmp_path, document).nodes

    del document["graph"]["nodes"][3]["metadata"]["type"]
    with pytest.raises(SkerryError, match=r"graph.nodes\[3\]: 'type' is missing"):
        load(tmp_path, document | padding)


def test_an_edited_memory_size_overrides_the_exact_one_written_beside_it(tmp_path):
    edited = vertex("memory", 0, size=64, unit="GB", properties={"exact": "4608MB"})
    assert inside(tmp_path, *cores(0), edited).numa_memory == (64 * GB,)
