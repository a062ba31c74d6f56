"""A step of the clock changes nothing that the core decides, except what a begin-time does."""

import random

import pytest

from skerry.scheduler.model.events import ClockStepped, PartEnded, open_parts
from tests.scheduler.core.bench import Bench
from tests.scheduler.core.mixed import Sweeping
from tests.scheduler.match.build import copies, machine

ONE, START = "slot>core", 2.0**31
STEPS = [-(2.0**30), -3.0, 3.0, 2.0**30]


def step(bench, by):
    bench.now += by
    bench.handle(ClockStepped(by))


def state_of(bench):
    """With times as they stand to the present."""

    def since(moment):
        return None if moment is None else round(bench.now - moment, 2)

    def why(job):
        reason = {} if job.allocation else bench.why(job)
        return reason.get("code"), since(reason.get("until")), since(reason.get("estimated_start"))

    jobs = bench.core.active.values()
    usage = bench.scheduler._state.fairshare.usage
    return (
        [(j.id, j.state, j.open_ranks, since(j.t_run), since(j.expiration), why(j)) for j in jobs],
        pytest.approx([usage(user) for user in "ab"], abs=0.01),
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_history_with_steps_goes_as_it_does_without(seed):
    steady, stepped, rng = Sweeping(seed), Sweeping(seed), random.Random(seed)
    steady.bench.now = stepped.bench.now = START  # long after their jobs' begin-time
    for _ in range(100):
        by = rng.choice(STEPS)
        step(stepped.bench, by if abs(stepped.bench.now + by - START) < 1.5 * 2**30 else -by)
        step(steady.bench, 0)
        steady.step()
        stepped.step()

        (jobs, standings), (expected, usual) = state_of(stepped.bench), state_of(steady.bench)
        assert (jobs, standings.expected) == (expected, usual)


@pytest.mark.parametrize("by", STEPS)
def test_every_kind_of_wait_lasts_as_long_as_it_would_have(by):
    bench = Bench(copies(machine(2), 2), ends_at=START + 100, carries_over=True)
    bench.now = START
    wide = bench.submit("node[2]>slot>core")
    wide.exit_timeout = 30
    sweep = bench.submit("node[2]>slot>core", urgency=8, preemptible_after=20)
    bench.submit("node[2]>slot>core")
    too_long = bench.submit(ONE, 200)
    bench.tell(PartEnded(open_parts(wide)[0], START, 0))

    step(bench, by)

    assert (bench.why(too_long)["code"], wide.expiration) == ("no_time_left", START + by + 100)
    for job, seconds in (sweep, 20), (wide, 30):
        bench.advance(START + by + seconds - 1)
        assert job.state == "RUN"
        bench.advance(START + by + seconds)
        assert job.state == "CLEANUP"


@pytest.mark.parametrize(("by", "state"), [(100, "RUN"), (-100, "DEPEND")])
def test_a_begin_time_is_a_time_on_the_wall_clock(by, state):
    bench = Bench(machine())
    bench.now = START
    job = bench.submit(ONE, after=[("begin-time", START + 50)])

    step(bench, by)
    bench.advance(bench.now + 60)

    assert job.state == state
