"""The matcher and the calendar against the oracle, on random clusters and requests."""

import json
import random
from collections import Counter
from copy import copy
from functools import cache, partial
from math import inf

import pytest

from skerry.jobspec.idset import mask_ids
from skerry.scheduler.match import reserver, topology
from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.match.matcher import POLICIES
from skerry.scheduler.match.record import from_record, to_record
from tests.scheduler.match import build
from tests.scheduler.match.build import Scene
from tests.scheduler.match.chance import any_cluster, any_request
from tests.scheduler.match.oracle import World


def check_satisfies(request, allocation, world):
    only_it = copy(world)
    only_it.hold_all_but(allocation)
    assert only_it.fits(request)
    assert not any(map(world.is_withdrawn, world.entries(allocation)[0]))
    assert not world.drained & {grant.rank for grant in allocation.grants}
    assert [grant.rank for grant in allocation.grants] == sorted(
        {g.rank for g in allocation.grants}
    )
    for grant in allocation.grants:
        shared = sum(1 << gpu for gpu, _ in grant.gpu_shares)
        for slot in grant.slots:
            assert slot.cores and not slot.cores & ~grant.cores
            assert not slot.gpus & ~(grant.gpus | shared) and not slot.slices & ~grant.slices
        for label in {slot.label for slot in grant.slots}:
            cores = [c for slot in grant.slots if slot.label == label for c in mask_ids(slot.cores)]
            assert len(cores) == len(set(cores))
    slots = [slot for grant in allocation.grants for slot in grant.slots]
    listed = Counter(slot.label for slot in slots)
    for vertex, least, most in slot_vertices(request.resources):
        assert least <= listed[vertex.label] <= most
        cores = sum(child.count.min for child in vertex.children if child.type == "core")
        assert all(s.cores.bit_count() >= cores for s in slots if s.label == vertex.label)


def slot_vertices(resources, least=1, most=1):
    for each in resources:
        bounds = least * each.count.min, most * each.count.max
        if each.type == "slot":
            yield each, *bounds
        yield from slot_vertices(each.children, *bounds)


def check_free(state, world):
    """What the state offers is exactly what the ledger says nobody holds."""
    counted = Counter()
    for rank, path in world.paths.items():
        free = state.free(rank)
        for kind, mask in ("core", free.cores), ("gpu", free.gpus), ("mig", free.slices):
            expected = {
                vertex[2]
                for vertex in world.of_type(kind, path)
                if not {vertex, path} & world.held and vertex not in world.drawn
                if not world.is_withdrawn(vertex) and not world.graph[vertex]
            }
            assert set(mask_ids(mask)) == expected
            counted[kind] += len(expected) * (rank not in world.drained)
        assert free.memory == world.sizes[rank, "memory"] - world.drawn[rank, "memory"]
    assert state.totals()[1:] == (counted["core"], counted["gpu"], counted["mig"])


def change_service(rng, state, world):
    rank = rng.choice(list(world.paths))
    kind = rng.choice(["node", "core", "gpu"])
    if kind == "node":
        world.drained ^= {rank}
        state.set_available(rank, rank not in world.drained)
    elif vertices := world.of_type(kind, world.paths[rank]):
        vertex = rng.choice(vertices)
        world.withdrawn ^= {vertex}
        change = state.withdraw if vertex in world.withdrawn else state.restore
        change(rank, **{f"{kind}s": 1 << vertex[2]})


@pytest.mark.parametrize("seed", range(40))
def test_a_request_is_granted_exactly_when_the_oracle_finds_a_way(seed, monkeypatch):
    rng = random.Random(seed)
    policy = rng.choice(["pack"] * 4 + list(POLICIES))
    mps = [1, 0, 2, 0][seed % 4]  # so few clients that they run out
    monkeypatch.setattr(topology, "MPS_CLIENTS", mps)
    scene = Scene(any_cluster(rng), policy, mps=bool(mps))
    matcher, state, cluster = scene.matcher, scene.state, scene.cluster
    world, empty, running = World(cluster, mps=mps), World(cluster, mps=mps), []
    for _ in range(40):
        text, request = any_request(rng)
        assert matcher.can_ever_fit(request) == empty.fits(request), text
        allocation = matcher.match(request, state, mix=state.mix)
        assert bool(allocation) == world.fits(request, idle_nodes_only=policy[-1] == "x"), text
        refusal = matcher.diagnose(request, state)
        assert (refusal is None) == bool(allocation)
        if allocation:
            check_satisfies(request, allocation, world)
            stored = json.loads(json.dumps(to_record(allocation, cluster)))
            assert from_record(stored, cluster) == allocation
            world.take(allocation)
            state.take(allocation)
            running.append(allocation)
        else:
            assert refusal.never != matcher.can_ever_fit(request)
            assert refusal.wanted > refusal.available, text
        if running and rng.random() < 0.35:
            ended = running.pop(rng.randrange(len(running)))
            world.release(ended)
            state.release(ended)
        if rng.random() < 0.1:
            change_service(rng, state, world)
        check_free(state, world)
    for allocation in running:
        state.release(allocation)
    assert state.index.free == state.emptied().index.free
    assert state.index.nodes == state.emptied().index.nodes


class Diary:
    """Every booking, as (start, end, allocation), with slow answers about them."""

    def __init__(self, scene, world):
        self.scene, self.bookings = scene, {}
        self.check_satisfies = cache(partial(check_satisfies, world=world))
        self.holding = cache(self._holding)

    def _holding(self, *allocations):
        state = self.scene.state.emptied()
        for allocation in allocations:
            state.take(allocation)  # raises if two bookings overlap
        return state

    def at(self, time):
        return self.holding(
            *(held for start, end, held in self.bookings.values() if start <= time < end)
        )

    def note(self, calendar, reserved):
        """Takes the ids that the reservations now have. Those that they trade for must do too."""
        for job, (request, own) in reserved.items():
            self.check_satisfies(request, allocation := calendar.allocation_of(own))
            self.bookings[job] = own.start, own.end, allocation

    def check(self):
        for start, _, _ in self.bookings.values():
            self.at(start)

    def earliest(self, request, now, duration):
        ends = {end for _, end, _ in self.bookings.values() if end != inf}
        for time in sorted(ends | {now}):
            state = self.at(time).copy()
            for start, _, _ in self.bookings.values():
                if time < start < time + duration:
                    for rank, avail in enumerate(self.at(start).index.free):
                        state.index.put(rank, state.index.free[rank].intersect(avail))
            if self.scene.matcher.fits(request, state):
                return time
        return inf


# Jobs that ask for the same GPUs in different ways, which counts of whole GPUs cannot tell apart.
RIVALS = [
    build.request(f"{where}>(core,{what})")
    for where in ("slot", "slot[2]", "node[2]>slot")
    for what in ("gpu", "gpu-memory[2]", "gpu-memory[3]", "mig", "memory[3]")
]


@pytest.mark.parametrize("seed", range(30))
def test_backfill_never_delays_a_reservation_and_each_is_the_earliest(seed, monkeypatch):
    monkeypatch.setattr(reserver, "_WIDE_NODES", 1 + seed // 3 % 2 * 3)
    rng, has_rivals = random.Random(seed), seed % 30 >= 24
    scene = Scene(any_cluster(rng), rng.choice(["pack", "pack", "low", "first"]))
    world = World(scene.cluster)
    calendar, diary = Calendar(scene.matcher, scene.state), Diary(scene, world)
    asked = (rng.choice(RIVALS) if has_rivals else any_request(rng)[1] for _ in range(70))
    durations = [10, 20, 35, 90] + [inf] * (seed % 3)
    waiting = {
        job: (request, rng.choice(durations))
        for job, request in enumerate(filter(scene.matcher.can_ever_fit, asked))
    }
    running, now = {}, 0
    while waiting:
        calendar.clear()
        diary.bookings, claims, reserved = dict(running), [], {}
        for job, (request, duration) in list(waiting.items())[:10]:
            earliest = diary.earliest(request, now, duration)
            exact = duration != inf or not claims
            if allocation := calendar.match(request, now, duration):
                scene.state.take(allocation)
                calendar.add(job, allocation, now + duration)
                running[job] = diary.bookings[job] = now, now + duration, allocation
                del waiting[job]
            elif not (own := calendar.reserve(job, request, now, duration)):
                assert not world.fits(request)
                del waiting[job]
            else:
                start, allocation, end = own.start, calendar.allocation_of(own), own.end
                diary.note(calendar, reserved)
                earliest = min(earliest, diary.earliest(request, now, duration))
                assert start > now and (start == earliest or not exact)
                if start == inf:
                    claims.append(allocation)
                else:
                    reserved[job] = request, own
                if allocation.grants:
                    diary.check_satisfies(request, allocation)
            diary.note(calendar, reserved)
            if job in diary.bookings and duration == inf:
                held = world.entries(allocation)[0]
                assert not any(held & world.entries(claim)[0] for claim in claims)
            diary.check()
        if seed % 4 == 3 and rng.random() < 0.2:
            change_service(rng, scene.state, world)
            diary.check_satisfies.cache_clear()
            diary.holding.cache_clear()
        if not running:
            continue
        ended = min(running, key=lambda job: running[job][1])
        _, end, allocation = running.pop(ended)
        now = now + 1 if end == inf else max(now, end - rng.choice([0, 0, 5]))
        over = [(ended, allocation)]
        over += [(job, running.pop(job)[2]) for job in list(running) if running[job][1] <= now]
        for job, allocation in over:
            scene.state.release(allocation)
            calendar.remove(job)


@pytest.mark.parametrize("policy", ["pack", "low", "high"])
def test_the_quick_way_to_place_plain_slots_chooses_as_the_general_way_does(policy):
    rng, compared = random.Random(policy), 0
    for _ in range(40):
        scene = Scene(any_cluster(rng), policy)
        for _ in range(10):
            leaves = f"core[{rng.randint(1, 3)}]" + rng.choice(["", ",gpu", ",gpu[2]", ",memory"])
            slots = f"slot[{rng.randint(1, 2)}]>({leaves})"
            if found := scene.match(f"node>{slots}"):
                there, nested = 1 << found.grants[0].rank, build.request(f"node>slot:outer>{slots}")
                general = scene.matcher.match(nested, scene.state, there).grants[0]
                quick = scene.grant(f"node>{slots}")
                assert quick == general._replace(slots=general.slots[1:])
                compared += 1
    assert compared > 100
