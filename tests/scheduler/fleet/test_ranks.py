"""The core on a cluster whose nodes come and go."""

from dataclasses import replace

import pytest

from skerry.jobspec.parser import parse
from skerry.scheduler.graph.load import load_cluster
from skerry.scheduler.match.matcher import POLICIES
from skerry.scheduler.model.cluster import NO_HARDWARE, Cluster, Node
from skerry.scheduler.model.events import HardwareChanged, NodeCameUp, NodeUndrained
from tests.daemon import GPU_NODE
from tests.scheduler.core.bench import Bench, reserved_ids

MACHINE = load_cluster(GPU_NODE).nodes[0].inventory
HEAD = Cluster([Node("head", 0, NO_HARDWARE)])
SPARSE = HEAD.with_nodes([Node("a", 1, MACHINE), Node("b", 3, MACHINE)])


@pytest.mark.parametrize("policy", POLICIES)
def test_neither_a_head_nor_a_vacancy_is_ever_granted_or_reserved(policy):
    bench = Bench(SPARSE, "conservative", policy)
    bench.tell(*(event(rank) for event in (NodeUndrained, NodeCameUp) for rank in (0, 2)))
    whole_node = parse({"command": ["true"], "nodes": 1, "exclusive": True}).request
    jobs = [bench.submit(whole_node, 60) for _ in range(4)]
    assert len(bench.running) == 2
    view = bench.scheduler.view
    reserved = [reserved_ids(view, each) for each in view.reserved.values()]
    bench.run_until(120)
    for allocations in reserved, [job.allocation for job in jobs]:
        assert {grant.rank for each in allocations for grant in each.grants} == {1, 3}


def test_a_join_brings_back_no_other_nodes_withdrawn_cores_but_a_rescan_does():
    bench = Bench(SPARSE)
    bench.resources.withdraw_cpus(1, MACHINE.cores[0].cpus)
    bench.tell(HardwareChanged(grown := SPARSE.with_nodes([Node("c", 2, MACHINE)])))
    assert bench.resources.state.free(1).cores.bit_count() == 39
    bench.tell(HardwareChanged(grown.with_nodes([replace(grown.nodes[1])])))
    assert bench.resources.state.free(1).cores.bit_count() == 40
