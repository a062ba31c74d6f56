import tomllib

import pytest

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.machine import discover
from skerry.scheduler.graph.config import defines_nodes
from skerry.scheduler.model.cluster import Cluster, Group, Pool
from tests.needs import ROOT
from tests.scheduler.graph.files import (
    GB,
    MACHINE_XML,
    configured,
    cores,
    distinct_inventories,
    graph,
    load,
    names,
    node,
    vertex,
)

TWO_NODES = '[[node]]\nhosts = "cpu[0-1]"\ncores = 4\n'


def test_the_example_is_a_mixed_cluster_with_racks_and_licences(tmp_path):
    toml = (ROOT / "examples/clusters/mixed.toml").read_text()
    cluster = configured(tmp_path, toml)
    assert defines_nodes(tomllib.loads(toml))
    assert names(cluster) == [*(f"cpu{number}" for number in range(6)), "gpu0", "gpu1"]
    assert distinct_inventories(cluster) == 2
    assert cluster.pools == (Pool("licence", 10),)
    assert [region.ranks for region in cluster.regions] == [0xFF, 0x0F, 0xF0]
    assert cluster.nodes[5].properties == {"debug", "water-cooled"}

    last = cluster.nodes[7]
    assert last.pools == (Pool("ssd", 2048, "GB"),)
    assert last.inventory.numa_memory == (512 * GB, 512 * GB)
    assert [gpu.near_cores[0] for gpu in last.inventory.gpus] == [0, 0, 24, 24]
    assert {(gpu.model, gpu.memory) for gpu in last.inventory.gpus} == {
        ("NVIDIA H100 80GB HBM3", 80 * GB)
    }


def test_a_topology_is_found_beside_the_config_and_obeys_reserved_cpus(tmp_path):
    (tmp_path / "machine.xml").write_text(MACHINE_XML)
    toml = '[[node]]\nhosts = ["a", "b[1-2]"]\ntopology = "machine.xml"'
    cluster = configured(tmp_path, toml, reserve_cpus=[0])
    assert names(cluster) == ["a", "b1", "b2"]
    assert [core.cpus for core in cluster.nodes[2].inventory.cores] == [(1, 3)]


def test_the_real_machine_gains_properties_and_pools_and_stays_real(tmp_path):
    toml = """
        pools = {licence = 1e3, power = {amount = 40, unit = "kW"}}
        node = [{hosts = "*", properties = ["quiet"], pools = {scratch = "512MB"}}]
    """
    inventory = discover()
    cluster = configured(tmp_path, toml, Cluster.of([("here", inventory)]))
    (only,) = cluster.nodes
    assert not defines_nodes(tomllib.loads(toml))
    assert (only.name, only.inventory, only.properties) == ("here", inventory, {"quiet"})
    assert only.pools == (Pool("scratch", 512, "MB"),)
    assert cluster.pools == (Pool("licence", 1000), Pool("power", 40, "kW"))


def test_a_file_with_only_other_keys_changes_nothing(tmp_path):
    cluster = configured(tmp_path, TWO_NODES)
    assert configured(tmp_path, 'listen = "127.0.0.1:1"', cluster) is cluster


def test_a_loaded_rack_gains_nodes_and_its_pools_are_replaced(tmp_path):
    pools = vertex("ssd", 0, size=5), vertex("tape", 0)
    loaded = load(
        tmp_path, graph(vertex("row", 0, vertex("rack", 0, node("a", 0, *cores(0)), *pools)))
    )
    rack = (
        '[[rack]]\nname = "rack0"\nhosts = "cpu0"\nproperties = "old"\npools = {ssd = 7, tape = 0}'
    )
    cluster = configured(tmp_path, TWO_NODES + rack, loaded)
    racked = (Group("row", "row0"), Group("rack", "rack0", (Pool("ssd", 7),)))
    assert [(each.name, each.ancestors, each.properties) for each in cluster.nodes] == [
        ("a", racked, {"old"}),
        ("cpu0", racked, {"old"}),
        ("cpu1", (), set()),
    ]


def test_a_table_may_add_to_nodes_that_are_defined_further_down(tmp_path):
    cluster = configured(tmp_path, '[[node]]\nhosts = "cpu1"\nproperties = "x"\n' + TWO_NODES)
    assert [each.properties for each in cluster.nodes] == [set(), {"x"}]


@pytest.mark.parametrize(
    ("toml", "fault"),
    [
        ("gpu_model = 'A100'", "number 1: unknown key 'gpu_model'; did you mean 'gpu-model'"),
        ("gpu-model = 'A100'", "gpu-model: say how many GPUs"),
        ("gpus = true", "gpus: expected a whole number from 0 to 8,192, not true"),
        ("gpus = '2'", "gpus: expected a whole number .* not '2'"),
        ("gpus = 1\ngpu-vendor = 'acme'", "gpu-vendor: expected 'nvidia' or 'amd'"),
        ("memory = 64", 'memory: expected a size with its unit, such as "64GB", not 64'),
        ("sockets = 3", "sockets: 4 cores do not divide evenly among 3"),
        ("topology = 'x.xml'", "cores: the topology file says that already"),
        ("properties = ['a|b']", "properties: 'a|b' is not a property name"),
        ("pools = {gpu = 2}", "pools: 'gpu' is one of Skerry's own resource types"),
        ("[pools]\nlicence = -1", "pools: licence: expected a whole number"),
        ("[[node]]\nhosts = 'cpu2'", "number 2: hosts: no node is named 'cpu2'; did you mean"),
        ("[[node]]\nhosts = 'cpu1'\ncores = 2", "already a node named 'cpu1'"),
        ("[[node]]\nhosts = 'g'\ngpus = 2", "need 'cores' or 'topology'"),
        ("[[node]]\nhosts = '*'\ncores = 2", "cannot name new ones"),
        ("[[node]]\nhosts = 'g[0-'\ncores = 2", "hosts: .* is not a hostlist"),
        ("[[node]]\nhosts = 'g[1-99999]'\ncores = 2", "more than the limit of 100,000"),
        ("[[node]]\ncores = 2", "'hosts' is missing"),
        ("[[node]]\nhosts = 'g'\ntopology = 'x.xml'", r"topology: .*x\.xml: cannot be read"),
        ("[rack]\nname = 'r'", r"expected \[\[rack\]\] tables, with double brackets"),
        ("[[rack]]\nname = 'r'", "'hosts' is missing"),
        ("[[rack]]\nname = 'cpu0'\nhosts = 'cpu1'", "'cpu0' is a node's name"),
        (
            "[[rack]]\nname = 'r'\nhosts = '*'\n[[rack]]\nname = 's'\nhosts = 'cpu1'",
            "number 2: hosts: cpu1 is already in the rack 'r'",
        ),
    ],
)
def test_a_mistake_is_named_with_its_table_and_key(tmp_path, toml, fault):
    with pytest.raises(SkerryError, match=fault):
        configured(tmp_path, TWO_NODES + toml)


def test_pools_alone_make_no_cluster(tmp_path):
    with pytest.raises(SkerryError, match="there are no nodes"):
        configured(tmp_path, "[pools]\nlicence = 1")
