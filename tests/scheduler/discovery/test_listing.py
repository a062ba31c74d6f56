import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.machine import read_topology
from skerry.scheduler.discovery.recording import describe, explain, inventory_from
from tests import needs
from tests.scheduler.discovery.fake_machine import GIB

EXAMPLES = needs.ROOT / "examples/topologies"
MIG_NODE = (EXAMPLES / "mig-node.json").read_bytes()


def edited(pointer, value):
    node = target = json.loads(MIG_NODE)["nodes"][0]
    *steps, last = (int(step) if step.isdigit() else step for step in pointer.split("/")[1:])
    for step in steps:
        target = target[step]
    target[last] = value
    return node


def pointers(value, prefix=""):
    children = enumerate(value) if isinstance(value, list) else ()
    for key, child in value.items() if isinstance(value, dict) else children:
        yield f"{prefix}/{key}"
        yield from pointers(child, f"{prefix}/{key}")


def test_the_example_has_a_whole_gpu_and_a_sliced_one():
    whole, sliced = read_topology(codecs.BOM_UTF8 + MIG_NODE).gpus
    assert (whole.mig_mode, whole.slices, sliced.mig_mode) == (False, (), True)
    assert [each.profile for each in sliced.slices] == ["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"]


def test_a_listing_with_only_the_documented_fields_is_enough():
    inventory = inventory_from(
        {
            "cores": {"total": 40, "free": 16, "excluded": 4},
            "cpus": "8-87,96-175",
            "gpus": [{"id": 0, "uuid": None, "model": "V100", "state": "free"}, {"id": 2}],
            "mig": [{"uuid": "MIG-1", "profile": "1g.10gb", "gpu": 2}],
            "excluded": [{"resource": "core", "cpus": "0-7,88-95", "why": "outside the cpuset"}],
        }
    )
    assert [core.cpus for core in inventory.cores[19:21]] == [(84, 85, 86, 87), (96, 97, 98, 99)]
    assert [(gpu.index, gpu.mig_mode) for gpu in inventory.gpus] == [(0, False), (2, True)]
    assert explain(inventory.excluded[0], inventory).startswith("4 of its 44 cores")


def test_edited_memory_is_spread_over_the_numa_nodes():
    assert inventory_from(edited("/memory", 64 * GIB)).numa_memory == (32 * GIB, 32 * GIB)


def test_a_link_written_at_one_end_counts_for_both():
    gpus = inventory_from(edited("/gpus/0/links", [{"gpu": 1, "bandwidth": 5}])).gpus
    assert [gpu.links for gpu in gpus] == [((1, 5),), ((0, 5),)]


def test_reserving_cpus_of_a_listing_equals_reserving_them_on_the_machine():
    xml = (EXAMPLES / "gpu-node.xml").read_bytes()
    listing = json.dumps({"nodes": [describe(read_topology(xml))]}).encode()
    from_listing = read_topology(listing, reserve_cpus=[0, 2, 43])
    assert from_listing == read_topology(xml, reserve_cpus=[0, 2, 43])
    assert from_listing.gpus[2].near_cores == tuple(range(19, 38))


def test_a_listing_of_several_nodes_is_not_taken_for_one():
    with pytest.raises(SkerryError, match="lists 2 nodes"):
        read_topology(json.dumps({"nodes": [edited("/rank", rank) for rank in (0, 1)]}).encode())


@pytest.mark.parametrize(
    ("pointer", "value", "complaint"),
    [
        ("/topology/version", 2, "/topology/version: this Skerry reads 1, not 2"),
        ("/topology/groups/0/cores/0", "1", "CPU 1 is listed more than once"),
        ("/topology/groups/1/socket", 8, "socket numbers must start at 0 and have no gaps"),
        ("/topology/numa_memory", [1], "expected 2 sizes"),
        ("/cpus", "0-99", "/cpus: /topology/groups has CPUs 0-15; change both"),
        ("/cores/total", 64, "/cores/total: /topology/groups has 16 cores"),
        ("/gpus/1/id", 0, "id 0 is listed more than once"),
        ("/gpus/1/index", 0, "nvidia index 0 is listed more than once"),
        ("/gpus/0/near_cores", "0-16", "/gpus/0/near_cores: core ids end at 15"),
        ("/gpus/0/memory", "80GB", "/gpus/0/memory: .* integer"),
        ("/gpus/0/model", "\x1b[2J", "/gpus/0/model: .* not allowed"),
        ("/gpus/0", "H100", "/gpus/0: expected an object"),
        ("/mig/0/uuid", "MIG-a,0", "/mig/0/uuid: .* not allowed"),
        ("/mig/0/gpu", 7, "/mig/0/gpu: no NVIDIA GPU has the id 7"),
    ],
)
def test_a_bad_edit_is_pointed_at(pointer, value, complaint):
    with pytest.raises(SkerryError, match=complaint):
        inventory_from(edited(pointer, value))


@given(
    st.sampled_from(list(pointers(json.loads(MIG_NODE)["nodes"][0]))),
    st.sampled_from([None, -1, 0, 1, 2**70, 1.5, True, "", "x", "0-3", [], [0], [{}], {}]),
)
def test_any_edit_is_refused_or_survives_a_round_trip(pointer, value):
    try:
        inventory = inventory_from(edited(pointer, value))
    except SkerryError as error:
        assert "not valid at /" in str(error)
    else:
        assert inventory_from(describe(inventory)) == inventory
