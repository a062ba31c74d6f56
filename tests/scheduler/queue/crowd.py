"""Seeded histories in which many different jobs wait."""

import random

from skerry.jobspec.model import Retry
from skerry.scheduler.model.events import ClockStepped, GpuDrained, NodeDrained, NodeUndrained
from tests.scheduler.core.bench import Bench
from tests.scheduler.core.untidy import any_cluster, any_wish

CAPS = [{}, {}, {"cores": 12, "gpus": 2}, {"jobs": 3}, {"gpus": 1}, {"jobs": 5, "cores": 8}]


def with_other_memory(rng, resources):
    def changed(each):
        if each.type.endswith("memory"):
            size = rng.randint(each.count.min // 2, each.count.min)
            return each._replace(count=each.count._replace(min=size, max=size))
        return each._replace(children=with_other_memory(rng, each.children))

    return tuple(map(changed, resources))


class Crowd:
    """Untidy jobs of several users on a small cluster, which is soon far too small for them."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.has_caps = rng.random() < 0.6
        taste = rng.choice(["none", "whole", "shares", "slices"])
        rules = {"fairness": {"half-life": rng.choice(["off", "10m"])}}
        if self.has_caps:
            queues = {name: {"caps": rng.choice([{}, *CAPS])} for name in ("one", "two")}
            rules |= {"caps": {"*": rng.choice(CAPS)}, "queues": queues}
        deadline = {"ends_at": 400, "carries_over": True} if rng.random() < 0.15 else {}
        policy = rng.choice(["easy", "easy", "easy", "fcfs", "hybrid"])
        match = rng.choice(["pack", "pack", "pack", "low", "lonodex"])
        options = {"mig_as_gpu": rng.random() < 0.2, "mps": rng.random() < 0.3} | deadline
        self.bench = bench = Bench(any_cluster(rng), policy, match, rules, **options)
        self.state = state = bench.scheduler._state
        state.policy = state.policy._replace(reservations=min(state.policy.reservations, 3))
        drawn = (any_wish(rng, taste)[0] for _ in range(30))
        self.wishes = [each for each in drawn if not bench.explainer.why_never(each)][:12]
        self.users = ["ada", "bob", "cy"][: rng.randint(1, 3)]
        self.preemptible = [None] * 3 + [0] * (rng.random() < 0.3)

    def submit(self):
        rng, jobs = self.rng, []
        shared = {"user": rng.choice(self.users), "urgency": rng.choice([16] * 5 + [8, 20])}
        shared |= {"queue": rng.choice(["one", "two"]) if self.has_caps else None}
        ties = rng.choice([{}] * 9 + [{"together": "anywhere"}, {"max_running": 2}])
        if "together" not in ties:
            shared |= {"retry": Retry(2), "preemptible_after": rng.choice(self.preemptible)}
        for _ in range(2 if "together" in ties else rng.randint(1, 6)):
            wish = rng.choice(self.wishes)
            wish = wish._replace(resources=with_other_memory(rng, wish.resources))
            jobs.append(self.bench.job(wish, rng.choice([0, 30, rng.uniform(5, 200)]), **shared))
        self.bench.submit_all(*jobs, **ties)

    def step(self, *, submits):
        rng, bench = self.rng, self.bench
        bench.advance(bench.now + rng.choice([0, 1, 5]))
        chance, node = rng.random(), rng.choice(bench.resources.cluster.nodes)
        if chance < 0.3 or submits:
            self.submit()
        elif chance < 0.75 and bench.running:
            bench.finish(rng.choice(bench.running), status=rng.choice([0, 0, 0, 256]))
        elif chance < 0.8 and bench.waiting:
            bench.cancel(rng.choice(bench.waiting))
        elif chance < 0.85 and bench.waiting:
            bench.change(rng.choice(bench.waiting), urgency=rng.choice([0, 16, 20]))
        elif chance < 0.88 and node.inventory.gpus:
            bench.tell(GpuDrained(node.rank, node.inventory.gpus[0].uuid, "hot"))
        elif chance < 0.92:
            bench.tell(NodeDrained(node.rank, "repairs"))
        elif chance < 0.93:
            bench.now += 50
            bench.tell(ClockStepped(50))
        elif chance < 0.95 and bench.waiting:
            bench.change(rng.choice(bench.waiting), duration=rng.choice([3, 500]))
        else:
            bench.tell(NodeUndrained(node.rank))
        bench.let_stop()

    def starts(self, steps):
        """Take the steps, and return every start in turn, with its time and place."""
        starts = {}
        for step in range(steps if self.wishes else 0):
            self.step(submits=step < 10)
            for job in self.bench.running:
                starts.setdefault((job.id, job.attempt), (job.t_run, job.allocation))
        return list(starts.items())
