import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.api.text import columns, printable
from skerry.api.text.resource_text import render_resources
from tests import needs
from tests.daemon import EXAMPLES, GPU_NODE


@given(st.text(st.characters()))
def test_any_text_becomes_printable_and_printable_text_is_unchanged(text):
    assert printable(text).isprintable()
    assert (printable(text) == text) == text.isprintable()


def test_columns_align_wide_characters_and_escapes():
    assert columns([("学習", "", 1), ("a\n", "", 2), ("abcde", "", "")]) == [
        "学習   1",
        r"a\n    2",
        "abcde",
    ]


def test_discover_lists_the_cpus_that_this_process_may_use(skerry):
    (node,) = json.loads(skerry("discover", "--json").stdout)["nodes"]
    text = skerry("discover").stdout

    assert 0 < node["cores"]["total"] <= len(os.sched_getaffinity(0))
    assert f"CPUs {node['cpus']}\n" in text
    assert "Rehearsal" not in text


def test_discover_options_change_what_is_excluded(skerry):
    def cores(*options):
        listing = json.loads(skerry("discover", "--topology", GPU_NODE, "--json", *options).stdout)
        return listing["nodes"][0]["cores"]["total"], listing["nodes"][0]["cpus"]

    total, cpus = cores()
    first = cpus.replace("-", ",").split(",")[0]
    assert cores("--reserve-cpus", first)[0] == total - 1
    assert "needs --topology" in skerry("discover", "--nodes=2").stderr
    assert skerry("discover", "--topology=missing.xml").stderr.count("missing.xml") == 1


def test_four_thousand_nodes_read_like_one(skerry):
    one = skerry("discover", "--topology", GPU_NODE).stdout
    listing = json.loads(skerry("discover", "--topology", GPU_NODE, "--json").stdout)
    nodes = [{**listing["nodes"][0], "name": f"node{rank}"} for rank in range(4000)]
    nodes[7]["gpus"] = [{**gpu, "state": "allocated"} for gpu in nodes[7]["gpus"]]
    nodes[9] |= {"state": "drained", "reason": "fan"}
    many = render_resources({**listing, "nodes": nodes})

    assert one.startswith("Rehearsal")
    assert "node[0-3999] (4,000 nodes)" in many
    assert many.count("1 allocated, 3,999 free") == 4
    assert "up (node[0-8,10-3999])" in many
    assert "drained: fan (node9)" in many
    assert many.count("\n") == render_resources(listing).count("\n") + 1


def test_a_mixed_cluster_lists_each_kind_of_node_with_its_properties_and_pools(serve):
    daemon = serve("--config", EXAMPLES / "clusters" / "mixed.toml", "--exec", "none")
    totals, cpu, gpu = render_resources(daemon.resources()).split("\n\n")

    assert "licence in " in totals
    assert cpu.startswith("cpu[0-5] (6 nodes)")
    assert "debug, water-cooled (cpu[4-5])" in cpu
    assert gpu.startswith("gpu[0-1] (2 nodes)")
    assert "ssd" in gpu


@pytest.mark.parametrize("path", needs.each_shared("topologies/*.xml"))
def test_the_text_has_every_device_exclusion_advice_and_warning(skerry, path):
    listing = json.loads(skerry("discover", "--topology", path, "--json").stdout)
    (node,) = listing["nodes"]
    text = render_resources(listing)

    facts = [gpu[key] for gpu in node["gpus"] for key in ("model", "pci_bus_id", "uuid")]
    facts += [piece["uuid"] for piece in node["mig"]]
    facts += [exclusion[key] for exclusion in node["excluded"] for key in ("why", "advice", "cpus")]
    facts += [*listing["warnings"], node["cpus"]]
    assert [fact for fact in facts if fact and fact not in text] == []
