"""What is written loads again unchanged, and what is damaged gives only Skerry's own errors."""

import copy
import random
import tomllib
from dataclasses import replace

import pytest

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.recording import describe
from skerry.scheduler.graph import config, rset
from skerry.scheduler.graph.jgf import writer as jgf
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.model.cluster import Cluster, Group, Node, Pool
from skerry.scheduler.model.inventory import Core, Gpu, Inventory, MigSlice
from tests import needs
from tests.scheduler.graph.files import GB, distinct_inventories, load

ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 0.5, 10**30, float("nan"), float("inf"), [], {}, [[]], [{}]),
    *("", "0", "1", "*", "0-99999", "a/b", "\0", "\ud800", "~nobody-here/x", "9" * 5000),
    *("node", "core", "gpu", "mig", "memory", "rack", "cluster", "socket", "1GB", {"x": 1}),
]


def some(rng, choices):
    return tuple(each for each in choices if rng.random() < 0.5)


def random_gpu(rng, number, ids, core_count):
    slices = tuple(
        MigSlice(f"MIG-{number}-{piece}", "1g.10gb", rng.choice([None, 10 * GB]), piece, 0)
        for piece in range(rng.choice([0, 0, 3]))
    )
    return Gpu(
        id=number,
        vendor="nvidia" if slices else rng.choice(["nvidia", "amd"]),
        index=number + rng.choice([0, 10]),
        pci_bus_id=rng.choice([None, f"0000:0{number}:00.0"]),
        uuid=rng.choice([None, f"GPU-{number}"]),
        model=rng.choice([None, "Model 9, revised"]),
        memory=rng.choice([None, 81559 << 20]),
        near_cores=some(rng, range(core_count)),
        pci_bridges=some(rng, ["0000:00", "0000:00:01.0"]),
        links=tuple((peer, 50_000) for peer in some(rng, ids) if peer != number),
        minor=rng.choice([None, 0, 5]),
        exclusive_process=rng.random() < 0.3,
        unified_memory=rng.random() < 0.3,
        mig_mode=bool(slices) or rng.random() < 0.1,
        slices=slices,
    )


def random_inventory(rng):
    sockets, numas, count = rng.choice([1, 2, 4]), rng.choice([1, 2, 4]), rng.choice([4, 8])
    threads = rng.choice([1, 2])
    cores = tuple(
        Core(
            core,
            tuple(range(core, count * threads, count)),
            core * sockets // count,
            core * numas // count,
        )
        for core in range(count)
    )
    ids = some(rng, range(4))
    memory = tuple(rng.choice([1000, 16 * GB, rng.randrange(1, 64 * GB)]) for _ in range(numas))
    gpus = tuple(random_gpu(rng, number, ids, count) for number in ids)
    return Inventory(cores, gpus, rng.choice([(), memory]))


def random_cluster(rng):
    def pools():
        return some(rng, [Pool("licence", rng.randint(1, 9)), Pool("ssd", 512, "GB")])

    inventories = [random_inventory(rng) for _ in range(2)]
    first, second = (Group("rack", name, pools()) for name in ("left", "right"))
    homes = [(), (first,), (second,), (second, Group("chassis", "top", pools()))]
    nodes = [
        Node(
            rng.choice([f"n{rank}", f"gpu-{rank:03}", f"{rank}.example.org"]),
            rank,
            rng.choice(inventories),
            frozenset(some(rng, ["debug", "größe@2"])),
            pools(),
            rng.choice(homes),
        )
        for rank in range(rng.randint(1, 5))
    ]
    return Cluster(nodes, name=rng.choice(["cluster", "site7"]), pools=pools())


def test_any_cluster_survives_jgf_whatever_the_order_of_its_vertices(tmp_path):
    for seed in range(150):
        rng = random.Random(seed)
        cluster = random_cluster(rng)
        document = jgf.encode(cluster)
        rng.shuffle(document["graph"]["nodes"])
        rng.shuffle(document["graph"]["edges"])
        again = load(tmp_path, document)
        assert (again.name, again.pools, again.nodes) == (
            cluster.name,
            cluster.pools,
            cluster.nodes,
        ), seed
        assert distinct_inventories(again) <= 2


def test_r_keeps_the_names_cores_whole_gpus_and_properties_of_any_cluster(tmp_path):
    def summary(node):
        gpus = [gpu.id for gpu in node.inventory.gpus if not gpu.mig_mode]
        return node.name, len(node.inventory.cores), gpus, node.properties

    for seed in range(150):
        cluster = random_cluster(random.Random(seed))
        again = load(tmp_path, rset.encode(cluster))
        assert list(map(summary, again.nodes)) == list(map(summary, cluster.nodes)), seed


@pytest.mark.parametrize("path", needs.each_shared("topologies/*.xml"))
def test_a_real_machine_survives_jgf(tmp_path, path):
    cluster = load_cluster(path, nodes=2)
    offered = replace(cluster.nodes[0].inventory, excluded=(), warnings=())
    assert load(tmp_path, jgf.encode(cluster)).nodes[1].inventory == offered


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def damaged(rng, document):
    document = copy.deepcopy(document)
    holder, key = rng.choice(list(places(document)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)
    return document


def outcomes(document, read, rounds=400):
    """Whatever is accepted must be a cluster that can be walked and written."""
    rng, seen = random.Random(0), set()
    for _ in range(rounds):
        try:
            cluster = read(damaged(rng, document))
        except SkerryError as error:
            assert str(error).isprintable()
            seen.add("refused")
        else:
            assert cluster.regions[0].ranks == (1 << len(cluster.nodes)) - 1
            assert all(shape.graph for shape in cluster.shapes)
            assert jgf.encode(cluster) and rset.encode(cluster)
            seen.add("accepted")
    return seen


def listing(cluster):
    return {
        "nodes": [
            {"name": each.name, "rank": each.rank, "properties": ["x"], **describe(each.inventory)}
            for each in cluster.nodes
        ]
    }


def r_with_graph(cluster):
    return rset.encode(cluster) | {"scheduling": jgf.encode(cluster)}


@pytest.mark.parametrize("write", [jgf.encode, rset.encode, r_with_graph, listing])
def test_a_damaged_file_loads_or_gets_one_of_our_errors(tmp_path, write):
    cluster = random_cluster(random.Random(3))
    document = write(Cluster(cluster.nodes[:2], pools=cluster.pools))
    assert outcomes(document, lambda each: load(tmp_path, each)) == {"accepted", "refused"}


def test_a_damaged_config_applies_or_gets_one_of_our_errors(tmp_path):
    tables = tomllib.loads((needs.ROOT / "examples/clusters/mixed.toml").read_text())
    load(tmp_path, rset.encode(Cluster(random_cluster(random.Random(0)).nodes[:1])))
    tables["node"].append({"hosts": "recorded", "topology": "cluster.json"})
    seen = outcomes(tables, lambda each: config.apply(None, each, tmp_path))
    assert seen == {"accepted", "refused"}
