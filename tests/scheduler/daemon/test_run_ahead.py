"""Successors: short jobs that wait on their nodes. No promise about a waiting job may suffer."""

from collections import Counter
from contextlib import suppress
from random import Random

import pytest

from skerry.jobspec import jobid
from skerry.scheduler.core.run_ahead import ANSWER_SECONDS
from skerry.scheduler.core.waiting import why_waiting
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import LimitChanged, NodeDrained, NodeUndrained
from skerry.scheduler.model.submission import User
from skerry.scheduler.node.shepherd.protocol import PATIENCE, SUCCESSOR_SECONDS
from skerry.scheduler.queue.rules import read_rules
from tests.scheduler.daemon.rig import USER
from tests.scheduler.daemon.sweeps import Agents, OwnNode
from tests.scheduler.fleet.memory import LEASE
from tests.scheduler.fleet.swift import LONG, SwiftShepherd, work

BOB = User("bob", USER.uid)
A_RUN = ["alloc", "start", "finish", "release", "free", "clean"]


@pytest.fixture(params=[OwnNode, Agents])
def rig(request, tmp_path):
    with request.param(tmp_path) as rig:
        yield rig


@pytest.fixture
def own(tmp_path):
    with OwnNode(tmp_path) as rig:
        yield rig


@pytest.fixture
def agents(tmp_path):
    with Agents(tmp_path) as rig:
        yield rig


def share_of_successors(rig):
    return sum(run.is_successor for run in rig.runs) / len(rig.runs)


def why(rig, job):
    return why_waiting(rig.core.active[job], rig.core.table, rig.now)


def after(job):
    return {"dependencies": [f"afterok:{jobid.encode(job)}"]}


def test_a_node_is_never_let_begin_a_successor_once_a_request_stops_waiting():
    assert max(PATIENCE, SUCCESSOR_SECONDS) <= ANSWER_SECONDS / 2


def test_distinct_commands_follow_one_another_and_share_commits(rig):
    jobs = rig.sweep(*(work(name=f"job-{number}") for number in range(200)))
    rig.finish()
    assert share_of_successors(rig) > 0.8
    assert rig.daemon.counters.started == 200 > 2 * sum(rig.daemon.counters.commits.counts)
    assert all(rig.steps(job) == A_RUN for job in jobs)
    rig.check_history(jobs)


def test_a_successor_waits_and_says_why(own):
    own.under_way()
    job = own.successors[-1]
    assert (own.states(job), own.steps(job), own.shown(job)["attempt"]) == (["SCHED"], [], 0)
    assert (why(own, job)["code"], why(own, job)["node"]) == ("sent_ahead", "node0")


def test_a_canceled_successor_never_begins(rig):
    rig.under_way()
    rig.cancel(job := rig.successors[-1])
    assert (rig.states(job), rig.steps(job)) == (["CANCELED"], ["exception", "clean"])
    rig.finish()
    assert job not in rig.began()


def test_a_held_successor_waits_and_the_others_keep_their_turns(rig):
    jobs = rig.under_way()
    rig.change(job := rig.successors[-1], urgency=0)
    assert (why(rig, job)["code"], rig.steps(job)) == ("held", ["urgency", "priority"])
    waiting = [each for each in jobs if each != job and each not in rig.began()]
    answered = rig.now
    rig.time.advance(1)
    assert sorted(rig.began(answered)[:2]) == waiting[:2] and job not in rig.began()
    assert all(rig.steps(each) == A_RUN for each in jobs if each != job)


def test_a_change_comes_too_late_for_a_successor_that_has_begun(own):
    own.under_way()
    own.until(lambda: own.successors[0] in own.began())
    own.change(job := own.successors[0], urgency=0)
    own.finish()
    assert (own.shown(job)["urgency"], own.steps(job)) == (16, A_RUN)


@pytest.mark.parametrize("how", [{"urgency": 17}, {"user": BOB}], ids=["urgent", "fair"])
def test_a_job_that_goes_first_has_successors_recalled_before_it_is_answered(own, how):
    own.under_way()
    (first,) = own.sweep(work(cores=40 if "urgency" in how else 20), **how)
    answered = own.now
    own.until(lambda: first in own.began())
    assert not [run for run in own.runs if run.at > answered and run.is_successor]
    assert first in own.began(answered)[: 1 if "urgency" in how else 2]


def test_nothing_begins_on_a_node_once_its_drain_is_answered(rig):
    rig.under_way()
    rig.run(rig.daemon.apply(NodeDrained(rank := rig.runs[-1].part.rank, "for repair")))
    answered, allocated = rig.now, rig.core.table.running()  # whose launches may be on their way
    rig.time.advance(1)
    later = [run for run in rig.runs if run.at > answered and run.part.rank == rank]
    assert all(run.part.job in allocated and not run.is_successor for run in later)


def test_successors_do_not_sit_behind_a_job_that_turns_out_long(rig):
    jobs = rig.sweep(*[work()] * 60, work(60), *[work()] * 60)
    rig.time.advance(0.5)
    assert Counter(rig.states(*jobs)) == {"COMPLETED": 120, "RUN": 1}


def test_the_last_successors_are_recalled_for_a_grant_that_comes_free(own):
    (long,) = own.sweep(work(60, duration=100))
    own.sweep(*[work(0.02)] * 14)
    own.until(lambda: own.successors and not own.core.scheduler.view.waiting)
    last = own.successors[-1]
    own.cancel(long)
    own.finish()
    assert not next(run for run in own.runs if run.part.job == last).is_successor


def test_no_later_job_takes_what_a_successor_could_have(own):
    (long,) = own.sweep(work(60, duration=100))
    *jobs, later = own.sweep(*[work(0.01)] * 24, work(60, cores=19))
    own.until(lambda: len(own.successors) > 2 and own.core.scheduler.view.waiting == 2)
    own.cancel(long)
    own.time.advance(1)
    assert own.began().index(later) >= len(jobs) and own.states(*jobs) == ["COMPLETED"] * 24


def test_a_wide_job_in_the_midst_of_a_sweep_is_not_passed(own):
    jobs = own.sweep(*[work()] * 60, work(cores=40), *[work()] * 60)
    own.finish()
    assert share_of_successors(own) > 0.5 and own.began().index(jobs[60]) == 60


def test_a_dependant_that_goes_first_gets_the_grant_that_releases_it(own):
    own.sweep(work(60, duration=100))
    jobs = own.sweep(*[work()] * 80)
    (early,) = own.sweep(work(**after(jobs[70])), urgency=17)
    own.until(lambda: len(own.successors) > 8)
    (late,) = own.sweep(work(**after(awaited := own.successors[-2])), urgency=17)
    own.time.advance(1)
    began = own.began()
    assert [began[began.index(job) - 1] for job in (early, late)] == [jobs[70], awaited]


def test_a_job_that_collects_a_sweep_does_not_slow_it(own):
    own.sweep(*[work(name="part")] * 100, work(dependencies=["afterok:#part"]))
    own.finish()
    assert share_of_successors(own) > 0.7


def test_two_users_keep_a_grant_each(own):
    own.sweep(work(0.01, cores=40))
    anns, bobs = own.sweep(*[work()] * 100), own.sweep(*[work()] * 100, user=BOB)
    own.time.advance(0.25)
    began = own.began()
    assert abs(len(set(began) & set(anns)) - len(set(began) & set(bobs))) < 10
    assert share_of_successors(own) > 0.7


@pytest.mark.parametrize("cap", ["copies", "user"])
def test_successors_stay_within_a_cap(tmp_path, cap):
    rules = read_rules({"caps": {"ann": {"jobs": 1}}} if cap == "user" else {})
    with OwnNode(tmp_path, rules=rules) as own:
        own.sweep(*[work()] * 60, max_running=int(cap == "copies"))
        while own.core.active:
            assert len(own.nodes.running) <= 1
            own.time.advance(0.002)
        assert share_of_successors(own) > 0.5


def test_jobs_that_run_one_at_a_time_keep_their_order(rig):
    jobs = rig.sweep(*([work()] * 30 + [work(LONG)]) * 3, max_running=1)
    rig.until(lambda: len(rig.runs) > 45 and rig.successors)
    rig.restart(kill=True)
    rig.finish()
    assert share_of_successors(rig) > 0.3 and rig.began() == jobs


@pytest.mark.parametrize(
    ("options", "jobspec"),
    [
        ({"queue_policy": "fcfs"}, {}),
        ({}, {"gpus": 1}),
        ({}, {"preemptible_after": 0}),
        ({}, {"retries": 1, "retry_delay": 0}),
        ({}, {"seconds": 0.05}),
    ],
)
def test_jobs_go_the_usual_way_where_more_than_their_turn_decides(tmp_path, options, jobspec):
    with OwnNode(tmp_path, **options) as own:
        own.sweep(*[work(**jobspec)] * 24)
        own.finish()
        assert not share_of_successors(own)


def test_the_jobs_of_an_instance_run_ahead_and_end_with_it(own):
    (owner,) = own.sweep(work(60, cores=40, nested=True))
    own.time.advance(0.01)
    own.nodes.running.clear()  # Its cores are for its own jobs.
    jobs = own.under_way(parent=owner)
    own.cancel(owner)
    answered = own.now
    own.time.advance(1)
    assert not own.began(answered) and set(own.core.active) <= {owner}
    own.check_history(jobs)


def test_successors_get_the_end_that_their_instance_has_been_given_since_they_were_sent(own):
    (owner,) = own.sweep(work(60, cores=40, nested=True, duration=100))
    own.time.advance(0.01)
    own.nodes.running.clear()
    own.sweep(*[work(duration=500)] * 120, parent=owner)
    own.until(lambda: len(own.successors) >= own.many)
    sent, limits = own.successors, {}
    own.nodes.set_limit = lambda part, limit: limits.update({part.job: limit.seconds})

    own.run(own.daemon.apply(LimitChanged(owner, own.now, 1000)))
    own.time.advance(1)

    assert {limits[job] for job in sent} == {500}


def test_a_successor_that_fails_is_retried_like_any_job(own):
    jobs = own.sweep(*[work(exit_code=1, retries=1)] * 40)
    own.finish()
    assert share_of_successors(own) > 0.2
    assert Counter(own.began()) == dict.fromkeys(jobs, 2)
    own.check_history(jobs)


@pytest.mark.parametrize("kill", [False, True])
def test_after_a_restart_each_successor_has_run_once_or_waits_again(rig, kill):
    jobs = rig.under_way()
    rig.restart(kill=kill)
    rig.finish()
    assert sorted(rig.began()) == jobs and all(rig.steps(job) == A_RUN for job in jobs)


def test_a_step_of_the_clock_moves_what_is_kept_back(own):
    jobs = own.under_way()
    own.nodes.freeze()
    own.start_cancel(canceled := own.successors[-1])
    own.time.step(-1000)
    own.time.advance(2 * ANSWER_SECONDS)
    assert not own.core.run_ahead.recalls.open
    own.time.call(own.nodes.thaw)
    own.finish()
    assert sorted(own.began()) == [job for job in jobs if job != canceled]
    assert own.shown(canceled)["t_inactive"] <= own.now


def test_a_cancel_is_answered_without_a_frozen_node_and_outlasts_a_restart(own):
    own.under_way()
    own.nodes.freeze()
    canceled, held, asked = *own.successors[-2:], own.now
    own.cancel(canceled)
    own.change(held, urgency=0)
    assert own.now - asked < 1.1 * ANSWER_SECONDS
    assert own.states(canceled) == ["SCHED"] and "does not answer" in why(own, canceled)["message"]
    own.restart(kill=True)
    own.nodes.thaw()
    own.finish()
    assert canceled not in own.began() and own.states(canceled, held) == ["CANCELED", "COMPLETED"]


def test_successors_that_could_not_be_stored_are_never_sent(own):
    jobs = own.under_way()
    stored = set(own.successors)
    own.break_disk()
    broken = own.now
    own.time.advance(0.5)
    assert set(own.began(broken)) <= stored
    own.mend_disk()
    own.finish()
    assert sorted(own.began()) == jobs
    own.check_history(jobs)


@pytest.mark.parametrize("how", ["lost", "lost in a restart", "rebooted"])
def test_a_node_costs_at_most_one_job_a_grant_that_never_began(agents, how):
    jobs, machine = agents.under_way(200), agents.machines[0]
    agents.until(lambda: len(agents.runs) > 80 and len(agents.successors) == agents.many)
    machine.cable.partition()
    if how != "rebooted":
        machine.shepherd.freeze()
        if how == "lost in a restart":
            agents.restart(kill=True)
        agents.time.advance(2 * LEASE)
    else:
        machine.stop()
        machine.shepherd.reboot()
        machine.cable.heal()
        machine.start()
    agents.finish()
    failed = [job for job in jobs if agents.states(job) != ["COMPLETED"]]
    assert len(set(failed) - set(agents.began())) <= (0 if how == "rebooted" else 2)
    assert 0 < len(failed) <= 6 and max(Counter(agents.began()).values()) == 1


def test_a_node_that_leaves_fails_only_the_jobs_that_have_begun(tmp_path):
    with Agents(tmp_path) as rig:
        leaving = rig.join("n3", shepherd=SwiftShepherd, leave=True)
        rig.shepherds.append(leaving.shepherd)
        jobs = rig.sweep(*[work(0.02)] * 80)
        rig.until(lambda: len(leaving.shepherd.successors.waiting) == 2)
        leaving.stop()
        rig.finish()
        assert sorted(rig.began()) == jobs
        assert Counter(rig.states(*jobs)) == {"COMPLETED": 78, "FAILED": 2}


class Storm:
    """Does things at random to sweeps that are under way, and notes what each answer promised."""

    def __init__(self, rig, random):
        self.rig, self.random, self.jobs = rig, random, []
        self.barred = {}  # by job or by rank: from when no such successor may begin
        self.bars = []  # of those that are over: the same, and until when
        self.canceled = set()

    def submit(self):
        random, seconds = self.random, [0.001, 0.003, 0.01, LONG]
        shape = random.choice(
            [{}, {}, {"duration": 60}, {"retries": 1}, {"cores": self.rig.cores // 2}]
        )
        sweep = (
            work(*random.choices(seconds, (50, 50, 5, 1)), random.choice([0] * 20 + [1]), **shape)
            for _ in range(random.choice((1, 40, 80)))
        )
        how = random.choice([{}, {}, {}, {"user": BOB}, {"urgency": 17}, {"max_running": 2}])
        self.jobs += self.rig.sweep(*sweep, **how)
        self.rig.check_turns(is_answered=True)

    def _some_job(self):
        return self.random.choice(self.rig.successors or list(self.rig.core.active) or self.jobs)

    def cancel(self):
        self.rig.cancel(job := self._some_job())
        self.barred.setdefault(job, self.rig.now)
        if job in self.rig.core.active:
            self.canceled.add(job)

    def hold(self):
        self.rig.change(job := self._some_job(), urgency=0)
        if self.rig.shown(job)["urgency"] == 0:
            self.barred.setdefault(job, self.rig.now)
        self.rig.time.advance(0.02)
        if job not in self.canceled and job in self.barred and job in self.rig.core.active:
            self.bars.append((job, self.barred.pop(job), self.rig.now))
            self.rig.change(job, urgency=16)

    def update(self):
        how = self.random.choice([{"urgency": 15}, {"urgency": 18}, {"duration": 30}])
        self.rig.change(self._some_job(), **how)
        self.rig.check_turns(is_answered=True)

    def drain(self):
        rank = self.random.choice((1, 2)) if self.rig.machines else 0
        self.rig.run(self.rig.daemon.apply(NodeDrained(rank, "for a while")))
        answered = self.rig.now
        self.rig.time.advance(0.03)
        self.bars.append((rank, answered, self.rig.now))
        self.rig.run(self.rig.daemon.apply(NodeUndrained(rank)))

    def restart(self):
        self.rig.restart(kill=True)

    def fill_disk(self):
        self.rig.break_disk()
        with suppress(StoreError):
            self.rig.sweep(work())
        self.rig.time.advance(0.02)
        self.rig.mend_disk()
        self.rig.time.advance(1.1)

    def freeze(self):
        (shepherd := self.random.choice(self.rig.shepherds)).freeze()
        self.random.choice((self.cancel, self.hold, self.drain, self.submit, self.restart))()
        self.rig.time.call(shepherd.thaw)

    def cut_off(self):
        (cable := self.random.choice(self.rig.machines).cable).partition()
        self.random.choice((self.cancel, self.hold, self.drain, self.submit))()
        if self.random.random() < 0.5:
            cable.reset()
        cable.heal()

    def restart_agent(self):
        (machine := self.random.choice(self.rig.machines)).stop()
        machine.start()

    def blow(self):
        if len(self.rig.core.active) < 60:
            self.submit()
        kinds = [self.submit, self.cancel, self.hold, self.update, self.drain, self.freeze]
        kinds += self.restart, self.fill_disk
        kinds += (self.cut_off, self.restart_agent) if self.rig.machines else ()
        for _ in range(20):
            if len(self.rig.successors) < 4:
                self.rig.time.advance(self.random.uniform(0.01, 0.1))
        self.random.choice(kinds)()
        self.rig.check_books()
        self.rig.check_turns()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_every_promise_holds_whatever_befalls_a_sweep(rig, seed):
    storm = Storm(rig, Random(seed))
    for _ in range(16):
        storm.blow()
    rig.finish()

    assert share_of_successors(rig) > 0.05
    rig.check_history(storm.jobs)
    bars = [*storm.bars, *((job, since, rig.now) for job, since in storm.barred.items())]
    for at, part, _, is_successor in rig.runs:
        for barred, since, until in bars if is_successor else ():
            assert not (barred in (part.job, part.rank) and since < at < until)
    began = Counter(rig.began())
    for job in storm.jobs:
        shown, ending = rig.shown(job), rig.store.reader.job(job).ending
        if job in storm.canceled:
            assert shown["result"] == "CANCELED"
        elif job not in storm.barred:
            assert began[job] == shown["attempt"] and (not ending or ending["code"] == "exit")
