"""Reservations follow from the running jobs alone, whatever is kept, read or paused on the way."""

import random
from itertools import count
from math import inf

import pytest

from skerry.scheduler.match import openings, unreserved
from skerry.scheduler.match.calendar import Calendar
from skerry.scheduler.model.events import ClockTicked, JobsSubmitted
from skerry.scheduler.queue import backfill
from skerry.scheduler.queue import state as queue_state
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.history import for_each_seed
from tests.scheduler.match.build import GB, Scene, copies, machine, request

SMALL = [
    *("slot>core", "slot>core[3]", "slot>(core,gpu)", "slot>(core[2],memory[5])", "slot>node"),
    "slot>(core,gpu-memory[15])",
]
WIDE = [
    *("node[12]>slot>core[4]", "node[20]>slot>(core,gpu)", "node[5]>slot>(core,memory[12])"),
    *("slot[8]>node", "slot[30]>core[2]", "slot[24-40]>(core,memory[3])", "node[2]>slot>core[5]"),
]
PARTICULAR = [
    *("node[9]>socket>slot>core[2]", "node>slot:a>core[6],node[3]>slot:b>(core,gpu)"),
    "node[16]>slot>(core,gpu-memory[20])",
]


class Story:
    """One calendar that lives on, on 24 nodes."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        nodes = copies(machine(6, 2, sockets=2, memory=16), 24)
        self.scene = Scene(nodes, rng.choice(["pack", "pack", "high"]))
        self.calendar = Calendar(self.scene.matcher, self.scene.state)
        self.durations = [10, 20, 35, 50, 90] + [inf] * (seed % 3)
        self.kinds = WIDE + PARTICULAR * (seed % 2)
        self.running, self.ids, self.now = {}, count(), 0
        self.waiting = [self.wish(self.kinds) for _ in range(rng.choice([1, 1, 4]))]

    def wish(self, kinds):
        return request(self.rng.choice(kinds)), self.rng.choice(self.durations)

    def anew(self):
        state = self.scene.state.copy()
        calendar = Calendar(self.scene.matcher, state)
        for job, (allocation, end) in self.running.items():
            calendar.add(job, allocation, end)
        return calendar

    def reserve(self, calendar, budget=inf):
        table = []
        for asked, duration in self.waiting:
            job, made = next(self.ids), None
            while made is None:
                made = calendar.reserve_within(budget, job, asked, self.now, duration)
            table.append(made)
        return table

    def start(self, allocation, duration):
        self.scene.state.take(allocation)
        self.running[job := next(self.ids)] = allocation, self.now + duration
        self.calendar.add(job, *self.running[job])

    def left_by(self, reservations, end):
        """Works out slowly what stays free until the end."""
        left, dated = self.scene.state.copy(), [r for r in reservations if r.start < inf]
        moments = {each.start for each in dated} | ({1e9} if end == inf else set())
        for moment in moments:
            then = self.scene.state.copy()
            for allocation, until in self.running.values():
                if until <= moment:
                    then.release(allocation)
            kept = [each for each in dated if each.start <= moment < each.end]
            kept += [each for each in reservations if each.start == inf and moment == 1e9]
            avails = then.index.free
            for grant in (grant for each in kept for grant in self.calendar.grants_of(each)):
                avails[grant.rank] = avails[grant.rank].allocate(grant)
            for rank, avail in enumerate(avails):
                left.index.put(rank, left.index.free[rank].intersect(avail))
        return left

    def move_on(self):
        rng, state = self.rng, self.scene.state
        self.now += rng.choice([0, 0, 1])
        for job in rng.sample(list(self.running), min(rng.randint(1, 3), len(self.running))):
            state.release(self.running.pop(job)[0])
            self.calendar.remove(job)
        if (chance := rng.random()) < 0.1:
            state.set_available(rng.randrange(24), rng.random() < 0.5)
        elif chance < 0.25:
            change = rng.choice([state.withdraw, state.withdraw, state.restore])
            change(rng.randrange(6), **{rng.choice(["cores", "gpus"]): 1})
        elif chance < 0.3:
            state.withdraw_memory(rng.randrange(6), rng.choice([0, 4 * GB]))
        elif chance < 0.45:
            self.waiting = [*self.waiting[1:], self.wish(self.kinds)]
        elif chance < 0.6:
            job, end = rng.choice(list(self.running)), self.now + rng.choice(self.durations)
            self.running[job] = self.running[job][0], end
            self.calendar.set_end(job, end)
        self.calendar.clear()


def spelt_out(calendar, table):
    return [(each.start, calendar.allocation_of(each)) for each in table]


def with_room(state):
    return [avail for avail in state.index.free if avail.offered()[0]]


def busy_story(seed):
    story = Story(seed)
    for _ in range(55):
        asked, duration = story.wish(SMALL)
        if allocation := story.calendar.match(asked, 0, duration):
            story.start(allocation, duration + story.rng.randrange(1 + seed % 4 * 3))
    return story


def compare_with_a_new_calendar(seed):
    story = busy_story(seed)
    for _ in range(8):
        story.move_on()
        fresh, table = story.anew(), story.reserve(story.calendar, budget=1)
        assert spelt_out(story.calendar, table) == spelt_out(fresh, story.reserve(fresh))
        for end in story.now + 40, inf:
            met = {each: each for each in table if each.start < end or end == inf}
            for last, left in story.calendar.narrowing(met, end, -1):
                added = [each for each in met if table.index(each) <= table.index(last)]
                slowly = story.left_by(added, end)  # Fewer of them might do with other ids.
                assert left.totals().cores >= slowly.totals().cores
                assert len(added) < len(met) or with_room(left) == with_room(slowly)
        for _ in range(4):
            asked, duration = story.wish(SMALL)
            if story.rng.random() < 0.5:
                end = story.now + duration
                assert with_room(story.calendar.free_until(end)) == with_room(fresh.free_until(end))
            allocation = story.calendar.match(asked, story.now, duration)
            assert allocation == fresh.match(asked, story.now, duration)
            if allocation:
                story.start(allocation, duration)
                if not story.calendar.is_settled:
                    break
                fresh = story.anew()
                assert spelt_out(story.calendar, table) == spelt_out(fresh, story.reserve(fresh))


def test_a_calendar_that_lives_on_answers_as_a_new_one_does():
    for_each_seed(range(12), compare_with_a_new_calendar)


def any_wish(story):
    rng = story.rng
    leaves = [f"core[{rng.randint(1, 6)}]"]
    leaves += rng.choice([[], [], ["gpu"], [f"gpu-memory[{rng.randint(10, 30)}]"]])
    leaves += rng.choice([[], [f"memory[{rng.randint(1, 16)}]"]])
    top = rng.choice(["slot[{}]", "node[{}]>slot", "node[{}]x>slot"]).format(rng.randint(1, 9))
    return story.wish([f"{top}>({','.join(leaves)})"] * 50 + SMALL + story.kinds)


def many_reservations(seed):
    """Makes them in rounds, between which jobs start and the clock moves."""
    story, made = busy_story(seed), []
    story.move_on()
    for _ in range(3):
        story.waiting = [any_wish(story) for _ in range(15)]
        horizons = [story.calendar.horizon([wish], story.now, 30, inf) for wish in story.waiting]
        table = story.reserve(story.calendar, budget=1)
        assert all(each.start >= horizon for each, horizon in zip(table, horizons, strict=True))
        made += [(each.start, each.nodes, each.tiers) for each in table]
        story.now += story.rng.choice([0, 1, 12])
        asked, duration = story.wish(SMALL)
        if seed % 2 and (allocation := story.calendar.match(asked, story.now, duration)):
            story.start(allocation, duration)
    return made


def test_earlier_searches_change_no_reservation_and_none_starts_before_its_horizon(monkeypatch):
    def compare(seed):
        with monkeypatch.context() as patched:
            patched.setattr(openings, "_PRECEDENTS", 0)
            slowly = many_reservations(seed)
        assert many_reservations(seed) == slowly

    for_each_seed(range(6), compare)


def test_a_small_reservation_does_not_look_at_all_the_nodes_of_earlier_ones():
    rng, scene = random.Random(1), Scene(copies(machine(2), 400), "pack")
    calendar, efforts = Calendar(scene.matcher, scene.state), []
    for job in range(400):
        scene.state.take(allocation := calendar.match(request("slot>node"), 0, 10))
        calendar.add(job, allocation, 10 + job)
    for job in range(400, 600):
        calendar.reserve(job, request("slot[2]>node"), 0, rng.randrange(1000, 2000))
        efforts.append(calendar.effort)

    assert efforts[-1] - efforts[-101] < 100 * 30


def behind_hundreds(*last):
    """Returns a node with a free core, its queue, and a short job that has just come."""
    bench = Bench(copies(machine(3, 2, memory=1000), 1), "conservative")
    bench.scheduler.keeps_estimates = False
    bench.submit("slot>(core,gpu[2])", 100)
    bench.submit("slot>core", 5)
    waiting = [bench.job(f"slot>(core,gpu,memory[{size}])", 10) for size in range(1, 201)]
    bench.submit_all(*waiting, *(bench.job(*each) for each in last))
    return bench, bench.submit("slot>core", 8)


def test_a_short_job_waits_for_no_reservation_that_would_come_after_its_end():
    bench, short = behind_hundreds()

    assert (short.state, len(bench.scheduler._state.reservations.made)) == ("RUN", 1)


def test_a_short_job_does_not_delay_the_last_of_hundreds_that_are_to_get_a_reservation():
    bench, short = behind_hundreds(("slot>core[2]", 10))

    assert short.state == "SCHED"
    assert list(bench.scheduler.view.reserved.values())[200].start == 5


def test_a_job_finds_the_one_node_that_a_reservation_leaves_it():
    bench = Bench(copies(machine(2), 100))
    bench.submit("node[100]>slot>core", 100)
    bench.submit("node[99]>slot>core[2]", 100)

    assert [grant.rank for grant in bench.submit("slot>core", 500).allocation.grants] == [99]
    assert bench.submit("slot>core", 500).state == "SCHED"


@pytest.mark.parametrize("limit", [0, 100])
@pytest.mark.parametrize("small_limit", [0, 5, 500])
def test_small_jobs_behind_a_wide_one_cost_only_their_own_nodes(limit, small_limit, monkeypatch):
    bench = Bench(copies(machine(4), 200))
    bench.submit_all(*(bench.job("slot>core[3]", limit and limit + n) for n in range(200)))
    bench.submit("node[150]>slot>core[4]", 10)
    running = [bench.submit("slot>core", small_limit) for _ in range(20)]
    calendar, shown, walk = bench.scheduler._state.reservations.calendar, [], unreserved.ascending
    monkeypatch.setattr(unreserved, "ascending", lambda n: shown.append(n.bit_count()) or walk(n))
    before = calendar.effort

    for job in running[:10]:
        bench.finish(job)
        assert bench.submit("slot>core", small_limit).state == "RUN"

    assert calendar.effort - before < 100 and sum(shown) < 100


def test_a_job_that_many_nodes_must_be_worked_out_for_is_tried_over_several_passes(monkeypatch):
    monkeypatch.setattr(backfill, "_PASS_BUDGET", 50)
    bench = Bench(copies(machine(4), 200))
    bench.submit_all(*(bench.job("slot>core[3]", 100 + number) for number in range(200)))
    wide = bench.submit("node[200]>slot>core[4]", 10)
    bench.handle(JobsSubmitted([long := bench.job("slot>core", 500)]), ClockTicked(0))
    assert (bench.why(long)["code"], bench.core.next_tick()) == ("queued", 0)

    bench.tell()

    assert (bench.why(long)["behind"], bench.core.next_tick()) == (name(wide), None)


@pytest.mark.parametrize(
    ("wanted", "limit", "start"),
    [
        ("slot[50]>node", 1, 50),
        ("node>slot:a>core,node[49]>slot:b>core", 1, 50),
        ("node[50]>socket>slot>core", 0, None),
    ],
)
def test_passes_make_a_first_reservation_that_is_too_dear_for_a_reader(
    wanted, limit, start, monkeypatch
):
    monkeypatch.setattr(queue_state, "_MOST_AT_ONCE", 10)
    bench = Bench(copies(machine(1), 100))
    bench.submit_all(*(bench.job("slot>core", limit * (1 + number)) for number in range(100)))
    bench.handle(JobsSubmitted([wide := bench.job(wanted, 10)]))
    list(bench.scheduler.schedule(0, budget=20))
    calendar = bench.scheduler._state.reservations.calendar
    before = calendar.effort
    assert (bench.why(wide)["estimated_start"], bench.core.next_tick()) == (None, 0)
    assert calendar.effort == before

    bench.handle(ClockTicked(0))

    assert (bench.why(wide)["estimated_start"], bench.core.next_tick()) == (start, None)
    assert wide in bench.scheduler._state.reservations.made
