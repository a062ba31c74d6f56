"""A refusal by counts is the one that placing the request on every node would give."""

import random
from collections import Counter

import pytest

from skerry.jobspec.idset import mask_ids, to_mask
from skerry.scheduler.match import refusal, survey, topology
from skerry.scheduler.match.placement import Placement
from skerry.scheduler.match.shortfall import Supply
from skerry.scheduler.model.allocation import Allocation, Grant
from tests.scheduler.match.build import GB, Scene, cluster, copies, machine, request
from tests.scheduler.match.chance import any_machine, any_request

INTRICATE = (
    "slot[{}]>socket>core",
    "slot[{}]>socket[2]",
    "slot[{}]>numanodes>(core,memory[2])",
    "slot[{}]>sockets>(gpu,core[2])",
    "slot[{}]>sockets>gpu-memory[5]",
    "node[{}]>socket[2]>slot>core[2]",
    "slot[{}]>(core,gpu,gpu-memory[9])",
    "slot[{}]>(core,gpu-memory[7],gpu-memory[22])",
    "node[{}]>(slot:a[2]>(core,gpu-memory[15]),slot:b>(core,gpu-memory[26]))",
)


class Total:
    def __init__(self, free, read):
        self.total = lambda nodes: sum(read(free[rank]) for rank in mask_ids(nodes))


class SlowStock:
    def __init__(self, census, options):
        self._free, self._options = census.free, options

    def of(self, key):
        return Total(self._free, lambda a: Supply(a, self._options).of(key, a.topo.node))

    def shares_by_memory(self, size):
        options = self._options
        return Total(self._free, lambda a: Supply(a, options).shares_by_memory(size, a.topo.node))


class SlowSurvey:
    """It takes every node for a kind of its own, and for a candidate to be the closest."""

    intricate = 0

    def __init__(self, chunk, unit, nodes, census):
        self._chunk, self._free, self.stock = chunk, census.free, SlowStock(census, unit.options)
        verdicts = {rank: chunk.context.place(unit, self._free[rank]) for rank in mask_ids(nodes)}
        self.fitting = to_mask(rank for rank in verdicts if isinstance(verdicts[rank], Placement))

    def kinds(self, nodes):
        return [(self._free[rank], 1 << rank) for rank in mask_ids(nodes)]

    closest = kinds

    def room(self, limit):
        return sum(self._chunk.most(avail, limit)[0] for avail, _ in self.kinds(self.fitting))


def slowly(matcher, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refusal, "Survey", SlowSurvey)
        patch.setattr(refusal, "Stock", SlowStock)
        patch.setattr(refusal, "fits_by_counts", lambda *_: False)
        return matcher.diagnose(*arguments)


def live(seed, seen):
    rng = random.Random(seed)
    kinds = [any_machine(rng) for _ in range(2)]
    nodes = cluster(*rng.choices(kinds, k=rng.choice([3, 10, 17])))
    policy = rng.choice(["pack", "low", "lonodex"])
    scene = Scene(nodes, policy, mps=seed % 2 == 0, mig_as_gpu=seed % 3 == 0)
    matcher, state, running, unreserved = scene.matcher, scene.state, [], None
    for rank in range(3):
        state.withdraw(rank, cores=rng.choice([0, 1, 3]), gpus=rng.choice([0, 3]))
    for _ in range(90):
        text, wanted = any_request(rng)
        if rng.random() < 0.3:
            wanted = request(text := rng.choice(INTRICATE).format(rng.choice([1, 3, 12])))
        wanted = wanted._replace(locality_required=rng.random() < 0.3)
        found = matcher.diagnose(wanted, state, unreserved)
        assert found == slowly(matcher, wanted, state, unreserved), (seed, text)
        assert matcher.has_room(wanted, state) == matcher.fits(wanted, state) == (not found)
        seen[found and found.cause] += 1
        if not found:
            unreserved = state.copy() if rng.random() < 0.1 else unreserved
            running.append(matcher.match(wanted, state))
            state.take(running[-1])
        elif running and rng.random() < 0.1:
            state.release(running.pop(rng.randrange(len(running))))
            unreserved = None


def test_counting_finds_the_same_causes_numbers_and_closest_node(monkeypatch):
    monkeypatch.setattr(topology, "MPS_CLIENTS", 2)
    monkeypatch.setattr(survey, "_FEW", 1)
    seen = Counter()

    for seed in range(9):
        live(seed, seen)

    expected = ["busy", "exclusive", "reserved", "locality", "too_small", "withdrawn"]
    assert [cause for cause in expected if not seen[cause]] == []


@pytest.mark.parametrize(
    "text",
    [
        "slot>(core[40],memory[60])",
        "node[290]>slot>(core[8],gpu)",
        "slot[1000]>(core,gpu-memory[30])",
        "node[290]>socket>slot>core[12]",
        "node[290]>slot>(core,gpu,gpu-memory[30])",
        "node[290]>(slot:a>(core,gpu-memory[25]),slot:b>(core,gpu-memory[30]))",
    ],
)
def test_a_refusal_places_the_request_on_few_of_many_different_nodes(text):
    rng, scene = random.Random(1), Scene(copies(machine(44, 4, sockets=2, memory=64), 300))
    for rank in range(300):
        share = ((3, rng.randrange(1, 40 * GB)),)
        held = rng.getrandbits(44), rng.getrandbits(3), 0, share, rng.randrange(60 * GB)
        scene.state.take(Allocation((Grant(rank, *held),)))

    assert scene.ever(text)
    (placed := scene.matcher.compile(request(text)).least.chunk.context.place).cache_clear()

    assert scene.why(text).cause == "busy"
    assert placed.cache_info().misses < 20
