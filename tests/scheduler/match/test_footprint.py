"""Counting rules out only what the matcher refuses."""

import random

import pytest

from skerry.scheduler.match.footprint import Footprints, Room
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.queue.groups import joint_request
from skerry.scheduler.queue.size import GRAIN, Sizes
from tests.scheduler.core import untidy
from tests.scheduler.match import chance
from tests.scheduler.match.build import cluster, machine, request


def drawn(seed):
    rng = random.Random(seed)
    if seed % 2:
        nodes, wishes = chance.any_cluster(rng), [chance.any_request(rng)[1] for _ in range(25)]
    else:
        nodes, taste = untidy.any_cluster(rng), rng.choice(["whole", "shares", "slices"])
        wishes = [untidy.any_wish(rng, taste)[0] for _ in range(25)]
    wishes += [joint_request(rng.sample(wishes, 2), "anywhere") for _ in range(3)]
    policy = rng.choice(["pack", "pack", "low", "lonodex"])
    return Resources(nodes, policy, mig_as_gpu=rng.random() < 0.3, mps=rng.random() < 0.3), wishes


@pytest.mark.parametrize("seed", range(16))
def test_no_request_that_covers_a_lack_fits(seed):
    resources, wishes = drawn(seed)
    matcher, state, footprints = resources.matcher, resources.state, Footprints(resources.matcher)
    read = {wish: footprints.read(wish).footprint for wish in wishes}
    for job, taken in enumerate(wishes[:8]):
        if allocation := matcher.least(taken, state):
            resources.take(job, allocation)
        room, fitting = Room(state), [wish for wish in wishes if matcher.fits(wish, state)]
        for footprint in read.values():
            if lack := room.lack(footprint, footprints.ranks(footprint.hosts)):
                assert footprint.covers(lack)
                assert [wish for wish in fitting if read[wish].covers(lack)] == []


@pytest.mark.parametrize("seed", range(16))
def test_a_requests_least_size_is_within_its_bounds(seed):
    resources, wishes = drawn(seed)
    sizes, footprints = Sizes(resources), Footprints(resources.matcher)
    for wish in filter(resources.matcher.can_ever_fit, wishes):
        least, most = sizes.bounds(footprints.read(wish))
        for low, amount, high in zip(least, sizes.least(wish), most, strict=False):
            assert low - 1 < amount * GRAIN < high + 1, wish


def test_a_lack_names_only_what_is_missing():
    resources = Resources(cluster(machine(8, 1), machine(8)))
    resources.take(1, resources.matcher.least(request("slot>(core,gpu)")))
    footprints = Footprints(resources.matcher)

    def lack(text):
        return Room(resources.state).lack(footprints.read(request(text)).footprint, -1).amounts

    assert lack("slot>(core[3],gpu,memory[2])") == {"gpus": 1}
    assert lack("node[2]>slot>(core[8],memory[2])") == {"nodes": 2, "cores": 8}
    assert lack("slot[9]>core[3]") == {"units": 5, "cores": 3}
