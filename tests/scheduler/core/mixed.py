"""Random histories that check the books between instances, groups and caps."""

import random
from collections import Counter

from skerry.jobspec.model import Retry
from skerry.scheduler.model.events import (
    NodeCameUp,
)
from tests.scheduler.core.bench import Bench, lose
from tests.scheduler.match.build import copies, machine

REQUESTS = ["slot>core", "slot>(core,gpu)", "slot[1-3]>core", "node[2]>slot>core", "slot>core[3]"]
SCHEMES = ["afterok", "afternotok", "afterany", "afterstart", "afterexcept"]
RULES = {"caps": {"*": {"cores": 8, "gpus": 3}}, "fairness": {"half-life": "1m"}}


class History:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        policy = self.rng.choice(["easy", "fcfs", "hybrid"])
        self.bench = Bench(copies(machine(4, 2), 3), policy, rules=RULES)
        self.jobs = []

    def new_jobs(self):
        rng, bench = self.rng, self.bench
        ties = rng.choice([{}, {}, {"max_running": 1}, {"together": "anywhere"}])
        shared = {"user": rng.choice("ab"), "parent": rng.choice([0, 0, *bench.table.nested])}
        jobs = [
            self._job(shared, is_alone="together" not in ties) for _ in range(rng.randint(1, 3))
        ]
        for job in jobs if ties else ():
            job.attributes = job.attributes._replace(submission_id=jobs[0].id, **ties)
        return jobs

    def _job(self, terms, is_alone):
        rng = self.rng
        after = [(rng.choice(SCHEMES), rng.choice(self.jobs[-8:]))] if self.jobs else []
        extras = [{}, {}, {"after": after}, {"nested": True}, {"after": [("begin-time", 300.0)]}]
        if is_alone:
            extras += [{"retry": Retry(2)}, {"preemptible_after": rng.choice([0, 5]), "urgency": 4}]
            extras.append({"after": [("singleton", 0)]})
        options = terms | rng.choice(extras) | rng.choice(extras)
        return self.bench.job(rng.choice(REQUESTS), rng.choice([0, 20, 100]), **options)

    def step(self):
        rng, bench = self.rng, self.bench
        bench.advance(bench.now + rng.choice([0, 1, 10]))
        draw, job = rng.random(), rng.choice([None, *bench.core.active.values()])
        running = [job for job in bench.running if job.open_ranks]
        if draw < 0.35 or job is None:
            self.jobs += bench.submit_all(*self.new_jobs())
        elif draw < 0.7 and running:
            bench.finish(rng.choice(running), status=rng.choice([0, 0, 256]))
        elif draw < 0.8:
            bench.cancel(job)
        elif draw < 0.83:
            bench.retime(job, rng.choice([0, 20, 200]))
        elif draw < 0.88:
            bench.change(job, urgency=rng.choice([0, 4, 16, 20]))
        elif draw < 0.9:
            lose(bench, rank := rng.randrange(3))
            bench.tell(NodeCameUp(rank))
        else:
            bench.let_stop()

    def check(self):
        bench, cores = self.bench, Counter()
        for job in bench.running:
            mine = {grant.rank: grant for grant in bench.table.top_allocation(job).grants}
            if job.attributes.parent:
                owner = bench.table.top_allocation(bench.core.active[job.attributes.parent])
                outer = {grant.rank: grant for grant in owner.grants}
                for rank, grant in mine.items():
                    assert not grant.cores & ~outer[rank].cores | grant.gpus & ~outer[rank].gpus
            else:
                cores[job.attributes.user] += sum(
                    grant.cores.bit_count() for grant in mine.values()
                )
        assert max(cores.values(), default=0) <= 8
        capped = Counter(
            job.attributes.submission_id for job in bench.running if job.attributes.max_running
        )
        assert max(capped.values(), default=0) <= 1
        for job in bench.waiting:
            assert bench.why(job)["code"] != "starting", "it fits, yet it was passed over"
        starts = {}
        for job in self.jobs:
            if job.attributes.together:
                assert starts.setdefault(job.attributes.submission_id, job.attempt) == job.attempt


class Sweeping(History):
    """Half of its jobs are preemptible, at several urgencies."""

    def __init__(self, seed):
        self.rng, self.jobs = random.Random(seed), []
        policy = self.rng.choice(["easy", "easy", "fcfs", "hybrid"])
        rules = RULES if self.rng.random() < 0.5 else {"fairness": RULES["fairness"]}
        self.bench = Bench(copies(machine(4, 2), 3), policy, rules=rules)

    def _job(self, terms, is_alone):
        rng = self.rng
        if not is_alone or rng.random() >= 0.5:
            return super()._job(terms, is_alone)
        asked = rng.choice(REQUESTS), rng.choice([0, 0, 100])
        urgency = rng.choice([2, 4, 8, 16])
        return self.bench.job(*asked, **terms, preemptible_after=0, urgency=urgency)
