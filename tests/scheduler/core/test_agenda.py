"""What one event brings about for many jobs is done in slices, and nobody can tell from the end."""

import random
from contextlib import closing

import orjson
import pytest

from skerry.scheduler.core import agenda, arrivals, intake, job_table
from skerry.scheduler.model import events
from skerry.scheduler.model.commands import Record, Start
from skerry.scheduler.model.events import ClockTicked, JobCanceled, JobsSubmitted, open_parts
from skerry.scheduler.queue.backfill import POLICIES
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.core.store import Store
from tests.scheduler.history import SCHEMES, History, for_each_seed
from tests.scheduler.match.build import copies, machine, request

ONE, MANY, WHOLE_BUDGET = request("slot>core"), 300, agenda._TURN_BUDGET


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(agenda, "_TURN_BUDGET", 100)
    monkeypatch.setattr(arrivals, "_QUEUED_AT_ONCE", 3)
    monkeypatch.setattr(events, "MOST_AT_ONCE", MANY // 2)


def many(bench, **options):
    return bench.submit_all(*(bench.job(ONE, **options) for _ in range(MANY)))


def turns(bench, *happened):
    """The commands of each turn, until the core has nothing left to do."""
    found = [bench.handle(*happened, ClockTicked(bench.now))]
    while bench.core.next_tick() == 0:
        found.append(bench.handle(ClockTicked(bench.now)))
    return found


def canceling(job):
    return JobCanceled(job.id, 0, 0, "root")


def exit_of(job, status=0):
    return events.PartEnded(open_parts(job)[0], 0, status)


def released(bench):
    many(bench, after=[("afterok", root := bench.submit(ONE))])
    return exit_of(root)


def failed(bench):
    many(bench, after=[("afterok", root := bench.submit(ONE))])
    return exit_of(root, 256)


def chain(bench):
    jobs = [bench.job(ONE, urgency=0)]
    for _ in range(MANY):
        jobs.append(bench.job(ONE, after=[("afterok", jobs[-1])]))
    return canceling(bench.submit_all(*jobs)[0])


def one_time(bench):
    many(bench, after=[("begin-time", 5.0)])
    bench.now = 5
    return ClockTicked(0)


def many_times(bench):
    bench.submit_all(*(bench.job(ONE, after=[("begin-time", 1.0 + n)]) for n in range(MANY)))
    bench.now = MANY
    return ClockTicked(0)


def nested_end(bench):
    many(bench, parent=(owner := bench.submit(ONE, nested=True)).id)
    return canceling(owner)


def top_end(bench):
    many(bench)
    return events.InstanceEnding(0, "its time is up")


def all_canceled(bench):
    jobs = many(bench)
    return events.ForEach([job.id for job in reversed(jobs)], canceling(jobs[0]))


def preempted(bench):
    many(bench, urgency=4, preemptible_after=0)
    bench.now = 60
    return JobsSubmitted([bench.job(f"slot[{MANY}]>core")])


CAUSES = released, failed, chain, one_time, many_times, nested_end, top_end, all_canceled, preempted


@pytest.mark.parametrize("cause", CAUSES)
def test_no_turn_changes_more_than_a_few_jobs(cause):
    bench = Bench(copies(machine(MANY // 10), 10) if cause is preempted else machine(1))
    event = cause(bench)

    changed = [[c.job.id for c in turn if isinstance(c, Record)] for turn in turns(bench, event)]

    assert max(map(len, changed)) < 20
    assert len({job for turn in changed for job in turn}) >= MANY


def test_a_cancel_of_few_enough_jobs_is_one_commit_however_short_the_turns():
    bench = Bench(machine(1))
    ids = [job.id for job in many(bench)[: MANY // 2]]

    first, *_ = turns(bench, events.ForEach(ids[::-1], JobCanceled(0, 0, 0, "root")))

    assert {command.job.id for command in first if isinstance(command, Record)} == set(ids)


def test_a_pass_opens_only_a_few_instances_and_later_passes_the_rest():
    bench = Bench(machine(60))

    each_turn = turns(bench, JobsSubmitted([bench.job(ONE, nested=True) for _ in range(60)]))

    starts = [sum(isinstance(command, Start) for command in turn) for turn in each_turn]
    assert max(starts) < 20 and sum(starts) == 60


def test_a_ticket_is_open_until_the_last_job_of_a_chain_has_failed():
    bench = Bench(machine(1))
    ticket = bench.core.handle(chain(bench))

    while ticket.open:
        assert bench.core.active
        bench.handle(ClockTicked(0))

    assert not bench.core.active


def test_the_most_urgent_of_the_released_jobs_starts_first_although_it_is_released_last():
    bench = Bench(machine(1))
    end = released(bench)
    bench.change(last := bench.waiting[-1], urgency=20)

    bench.tell(end)

    assert bench.running == [last]


def test_no_newer_job_passes_those_that_are_still_arriving():
    bench = Bench(machine(1))
    older = [bench.job(ONE, urgency=0) for _ in range(MANY)] + [bench.job(ONE)]

    bench.tell(JobsSubmitted(older), JobsSubmitted([bench.job(ONE)]))

    assert bench.running == older[-1:]


@pytest.mark.parametrize("are_copies", [True, False])
@pytest.mark.parametrize("who", [{"urgency": 17}, {"user": "bob"}, {}])
def test_a_job_starts_amid_a_release_unless_one_to_come_might_go_first(
    are_copies, who, monkeypatch
):
    monkeypatch.setattr(intake, "_LEAD", 10)
    bench = Bench(machine(2), rules={"fairness": {"half-life": "1h"}})
    after = [("afterok", root := bench.submit(ONE))]
    first, *_, last = bench.submit_all(*(bench.job(ONE, after=after) for _ in range(MANY)))
    bench.change(first, duration=0 if are_copies else 60)
    bench.now = 60

    bench.handle(events.PartEnded(open_parts(root)[0], 60, 0))
    bench.handle(JobsSubmitted([other := bench.job(ONE, **who)]))
    while len(bench.running) < 2:
        bench.handle(ClockTicked(60))

    assert last.state == "DEPEND" and first.state == "RUN"
    assert (other.state == "RUN") == bool(who)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_same_jobs_start_amid_a_release_as_if_it_took_one_turn(policy, monkeypatch):
    def started(seed, budget):
        monkeypatch.setattr(agenda, "_TURN_BUDGET", budget)
        rng, bench = random.Random(seed), Bench(copies(machine(8), 3), policy)
        root = bench.submit("node[3]x>slot>core")
        urgencies = rng.choice([[16], [16] * 30 + [0, 8, 20]])

        def job(**options):
            wanted = f"slot>core[{rng.choice([1, 3, 8, 8])}]"
            options |= {"urgency": rng.choice(urgencies), "user": rng.choice(["ada", "bob"])}
            return bench.job(wanted, rng.choice([10, 100]), **options)

        bench.submit_all(*(job(after=[("afterok", root)] * (n % 8 > 0)) for n in range(1, 80)))
        bench.finish(root)
        return {job.id: job.allocation for job in bench.running}

    def check(seed):
        assert started(seed, 40) == started(seed, WHOLE_BUDGET)

    monkeypatch.setattr(intake, "_LEAD", 20)
    for_each_seed(range(6), check)


@pytest.mark.parametrize("policy", POLICIES)
def test_jobs_that_are_queued_together_start_as_if_each_had_been_by_itself(policy, monkeypatch):
    def starts(seed, at_once):
        monkeypatch.setattr(arrivals, "_QUEUED_AT_ONCE", at_once)
        rng, bench, jobs = random.Random(seed), Bench(copies(machine(8), 2), policy), []
        for _ in range(3):
            for _ in range(5):
                who = {"urgency": rng.choice([0, 8, 16, 20]), "user": rng.choice(["ada", "bob"])}
                for cores in rng.choices([1, 3, 8], k=rng.choice([1, 5])):
                    jobs.append(bench.job(f"slot>core[{cores}]", rng.choice([10, 100]), **who))
            bench.submit_all(*(job for job in jobs if job.id not in bench.table.active))
        bench.advance(10**5)
        return [job.t_run for job in jobs]

    def check(seed):
        assert starts(seed, 7) == starts(seed, 1)

    for_each_seed(range(3), check)


@pytest.mark.parametrize("cause", [failed, chain, nested_end])
def test_others_start_while_jobs_are_ending_by_the_hundred(cause):
    bench = Bench(machine(3))
    bench.handle(cause(bench), ClockTicked(0))
    first = bench.job(ONE)
    second = bench.job(ONE, after=[("afterstart", first)])

    bench.handle(JobsSubmitted([first, second]), ClockTicked(0))
    bench.handle(events.PartStarted(open_parts(first)[0], 0), ClockTicked(0))

    assert second.state == "RUN" and bench.core.is_behind


def test_the_end_of_an_instance_holds_for_jobs_that_it_has_not_reached():
    bench = Bench(machine(64))
    outer = bench.submit("slot>core[64]", nested=True)
    bench.submit_all(*(bench.job(ONE, parent=outer.id) for _ in range(63)))
    inner = bench.submit(ONE, nested=True, parent=outer.id)
    running, waiting = bench.submit_all(*(bench.job(ONE, parent=inner.id) for _ in range(2)))

    commands = turns(bench, canceling(outer), exit_of(running, 9))

    assert not any(isinstance(each, Start) for turn in commands for each in turn)
    for job in running, waiting:
        assert (job.result, job.reason["instance"]) == ("CANCELED", name(inner))


def test_an_arriving_job_hears_of_an_end_that_comes_before_it_has_entered():
    bench = Bench(machine(1))
    root = bench.submit(ONE)
    jobs = [bench.job(ONE, after=[("afterok", root)]) for _ in range(MANY)]

    bench.tell(JobsSubmitted(jobs), canceling(jobs[-1]), exit_of(root, 256))

    assert [job.result for job in jobs] == ["FAILED"] * (MANY - 1) + ["CANCELED"]


@pytest.mark.parametrize(("status", "state"), [(0, "RUN"), (256, "INACTIVE")])
def test_a_job_with_many_dependencies_hears_of_an_end_while_they_are_looked_up(status, state):
    bench = Bench(machine(1))
    others, last = many(bench, urgency=0), bench.submit(ONE)
    job = bench.job(ONE, after=[*(("afterany", each) for each in others), ("afterok", last)])

    bench.tell(JobsSubmitted([job]), exit_of(last, status))
    bench.tell(events.ForEach([each.id for each in others], canceling(job)))

    assert job.state == state


def test_a_job_says_that_it_is_still_to_hear_of_its_dependency_or_to_enter_the_queue():
    bench = Bench(machine(1))
    bench.handle(failed(bench), JobsSubmitted([bench.job(ONE), arriving := bench.job(ONE)]))

    assert "is over" in bench.why(bench.waiting[-3])["message"]
    assert bench.why(arriving)["code"] == "queued"


def workflow(seed, restarts):
    """Every job's result, and the names in its event log, after a workflow has run out."""
    rng, bench, jobs = random.Random(seed), Bench(machine(4)), []

    def tell(*happened):
        store.commit(bench.handle(*happened, ClockTicked(0)))
        while bench.core.next_tick() == 0:
            if bench.core.is_behind and restarts():
                store.restart(bench)
            store.commit(bench.handle(ClockTicked(0)))

    def submit(*new):
        store.add(new)
        tell(JobsSubmitted(new))

    with closing(Store()) as store:
        submit(owner := bench.job(ONE, nested=True))
        submit(*(bench.job(ONE, parent=owner.id) for _ in range(30)))
        for _ in range(60):
            awaited = rng.sample([owner, *jobs[:3]], min(len(jobs) + 1, rng.randint(1, 2)))
            after = [(rng.choice(SCHEMES), job) for job in awaited]
            jobs.append(bench.job(ONE, after=after + [("singleton", 0)] * (rng.random() < 0.1)))
        submit(*jobs)
        tell(canceling(owner))
        while running := [job for job in bench.running if job.open_ranks]:
            job = min(running, key=lambda job: job.id)
            tell(events.PartStarted(open_parts(job)[0], 0))
            tell(exit_of(job, 256 * (job.id % 2)))
        # A job with two dependencies that fail may name either.
        outcomes = store.reader.outcomes(range(owner.id, jobs[-1].id + 1)).items()
        ends = {id: (end.result, end.reason and end.reason["code"]) for id, end in outcomes}
        logs = {id: store.reader.eventlog(id) for id, end in outcomes if end.has_started}
        names = {id: [orjson.loads(line)["name"] for line in logs[id].splitlines()] for id in logs}
        return ends, names


def test_a_workflow_ends_the_same_in_slices_and_with_crashes_between_them(monkeypatch):
    def check(seed):
        rng = random.Random(seed)
        monkeypatch.setattr(agenda, "_TURN_BUDGET", WHOLE_BUDGET)
        expected = workflow(seed, restarts=lambda: False)
        monkeypatch.setattr(agenda, "_TURN_BUDGET", 40)
        assert workflow(seed, restarts=lambda: False) == expected
        assert workflow(seed, restarts=lambda: rng.random() < 0.3) == expected

    for_each_seed(range(4), check)


def test_a_restart_finishes_a_release_and_the_end_of_an_instance_that_were_under_way():
    bench = Bench(machine(2))
    with closing(Store()) as store:
        root, owner = bench.job(ONE), bench.job(ONE, nested=True)
        inside = [bench.job(ONE, parent=owner.id) for _ in range(20)]
        dependants = [bench.job(ONE, after=[("afterok", root)]) for _ in range(600)]
        for jobs in [root, owner], inside + dependants:
            store.add(jobs)
            store.commit(bench.tell(JobsSubmitted(jobs)))
        store.commit(bench.handle(exit_of(root), canceling(owner)))

        store.restart(bench)

    assert [(job.id, job.state) for job in bench.waiting] == [(j.id, "SCHED") for j in dependants]


def test_any_history_keeps_its_books_when_every_step_takes_a_turn(monkeypatch):
    def check(seed):
        history = History(seed)
        history.run(40)
        table = history.bench.table
        assert not table.arriving
        assert not any(each.intakes for each in (table.top, *table.nested.values()))
        for job in table.active.values():
            own = job.name, job.attributes[:2]
            alike = (j.id for j in table.active.values() if (j.name, j.attributes[:2]) == own)
            assert table.dependencies.namesakes.oldest(job) == min(alike)

    monkeypatch.setattr(agenda, "_TURN_BUDGET", 1)
    for_each_seed(range(15), check)


def test_lapsed_alarms_are_dropped_in_slices_and_hide_no_live_one(monkeypatch):
    monkeypatch.setattr(job_table, "_FEW_ALARMS", 10)
    bench, alarms = Bench(machine(cores=32)), job_table.Alarms()
    *ended, last = (bench.submit(ONE) for _ in range(26))
    for at, job in enumerate([*ended, last]):
        alarms.set(job, at)
    bench.finish(*ended)

    assert [list(alarms.due(99)) for _ in range(3)] == [[], [], [(25, last)]]
