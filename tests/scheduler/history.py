"""Seeded histories with everything in them, for tests that compare two runs of the same one.

They have every queue policy, jobs that overrun, groups, dependencies, retries, preemption, caps,
fair order, nested instances, slow launches and outages.
Jobs are known by id, so a hook may replace the core.
"""

import random
from math import inf
from operator import attrgetter

from skerry.jobspec.model import Retry
from skerry.scheduler.model.commands import Dismiss, Start
from skerry.scheduler.model.events import (
    GpuDrained,
    NodeCameUp,
    NodeDrained,
    NodeLost,
    NodeUndrained,
    NodeWentDown,
    PartEnded,
    PartFailed,
    PartStarted,
    ScriptEnded,
    open_parts,
)
from skerry.scheduler.queue.backfill import POLICIES
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import copies, machine

REQUESTS = [
    *("slot>core", "slot>core[2]", "slot>core[3]", "slot>core[5]", "slot[1-3]>core"),
    *("slot>(core,gpu)", "slot>(core[2],gpu[2])", "slot>(core,memory[5])"),
    *("node[2]>slot>core", "node[2]>slot>core[4]", "slot>node", "slot[4]>core[2]"),
]
SCHEMES = ["afterok", "afternotok", "afterany", "afterstart", "afterexcept"]
FAIR = {"fairness": {"half-life": "1m"}}
RULES = [None, None, FAIR, FAIR | {"caps": {"*": {"cores": 12, "gpus": 3}}}]


def for_each_seed(seeds, check):
    """Call `check` with each seed, and name the seed if it fails."""
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


class _HookedBench(Bench):
    def handle(self, *events):
        commands, history = [], self.history
        for event in events:
            if isinstance(event, PartStarted) and history.starts_later(event.part):
                continue
            history.before_event(event)
            history.commands = super().handle(event)
            commands += history.commands
            history.after_event(history)
        for command in commands:
            if isinstance(command, Start):
                history.starts.append((self.now, command.job.id, command.allocation))
            elif isinstance(command, Dismiss) and command.part not in history.dismissed:
                history.dismissed.append(command.part)
        return commands


class History:
    """`after_event` gets the history after each event, even a pass. `options` are the core's."""

    def __init__(
        self, seed, after_event=lambda history: None, before_event=lambda event: None, **options
    ):
        self.rng = random.Random(seed)
        self.after_event, self.before_event = after_event, before_event
        self.policy = ("easy", *POLICIES)[seed % 5]  # the usual one twice as often
        self.rules = self.rng.choice(RULES)
        self.is_plain = self.rng.random() < 0.3  # Reservations last long only if little happens.
        self.bench = _HookedBench(
            copies(machine(6, 2, memory=16), 3), self.policy, rules=self.rules, **options
        )
        self.bench.history = self
        self.starts = []  # (time, job id, allocation)
        self.commands = []  # of the latest event, for the hook
        self.script_ends = []  # which nodes repeat after a restart
        self.dismissed = []  # the parts of scripts that are about to end
        self._runs_for = {}  # by job id
        self._slow_starts = {}  # by part: when it starts, or infinity once it has

    def starts_later(self, part):
        """Whether the launch of this part is a slow one that has only just begun."""
        if part in self._slow_starts or not (delay := self.rng.choice([0, 0, 0, 0.5, 2])):
            return False
        self._slow_starts[part] = self.bench.now + delay
        return True

    def run(self, steps, after_step=lambda history: None):
        """Return the starts, and how the jobs that have ended did so."""
        for _ in range(steps):
            self._pass_time(self.bench.now + self.rng.choice([0, 1, 5]))
            self._act()
            after_step(self)
        self._pass_time(self.bench.now + 200)
        return self.starts, self.bench.outcomes

    def new_jobs(self, rng):
        """Return the jobs of one submission, and its ties. Only `submit_all` changes anything."""
        open_ones = [owner for owner, each in self.bench.table.nested.items() if not each.is_closed]
        shared = {"user": rng.choice("ab"), "parent": rng.choice([0, 0, *sorted(open_ones)])}
        ties = rng.choice([{}] * 6 + [{"max_running": 1}, {"together": "anywhere"}])
        count = rng.randint(2, 3) if ties else 1
        return [self._job(rng, shared, "together" in ties) for _ in range(count)], ties

    def _job(self, rng, shared, is_in_group):
        bench, limit = self.bench, rng.choice([0, *range(5, 45, 5)])
        others = sorted([*bench.core.active, *bench.outcomes])
        extras = [{}] * 4 + [
            {"nested": True, "waits": rng.random() < 0.7},
            {"grace": 5},
            {"urgency": 20},
        ]
        after = [(rng.choice(SCHEMES), rng.choice(others)) for _ in range(2 if others else 0)]
        after.insert(rng.randrange(3), ("begin-time", bench.now + 10))
        extras += [{"after": after[:1]}, {"after": after[1:]}]
        if not is_in_group:
            extras += [{"retry": Retry(2, delay=rng.choice([0, 3]))}, {"after": [("singleton", 0)]}]
            extras += [{"preemptible_after": rng.choice([0, 5]), "urgency": 4}] * 2
        options = {} if self.is_plain else rng.choice(extras) | rng.choice(extras)
        return bench.job(rng.choice(REQUESTS), limit, **shared, **options)

    def _act(self):
        rng, bench = self.rng, self.bench
        draw, rank = rng.random(), rng.randrange(3)
        job = rng.choice([None, *bench.core.active.values()])
        if draw < 0.7 or job is None or self.is_plain:
            jobs, ties = self.new_jobs(rng)
            for job in jobs:
                limit = job.duration or 40
                self._runs_for[job.id] = rng.choice([limit / 2, limit, limit + 10])
            bench.submit_all(*jobs, **ties)
        elif draw < 0.74:
            bench.cancel(job)
        elif draw < 0.78:
            bench.change(job, **rng.choice([{"urgency": rng.choice([0, 16, 20])}, {"duration": 9}]))
        elif draw < 0.82:
            bench.retime(job, rng.choice([0, 10, 30, 60]))
        elif draw < 0.88 and (running := [job for job in bench.running if job.open_ranks]):
            self._disturb(rng.choice(sorted(running, key=attrgetter("id"))))
        elif draw < 0.9:
            bench.tell(NodeWentDown(rank, "silent"), NodeLost(rank, bench.now, "it was lost"))
        elif draw < 0.93:
            gpu = bench.core.scheduler.resources.cluster.nodes[rank].inventory.gpus[0]
            bench.tell(
                rng.choice([NodeDrained(rank, "repairs"), GpuDrained(rank, gpu.uuid, "hot")])
            )
        else:
            bench.tell(NodeUndrained(rank), NodeCameUp(rank))

    def _disturb(self, job):
        """End a script, or fail one of the job's parts."""
        bench, part = self.bench, self.rng.choice(open_parts(job))
        if not job.started:
            bench.tell(PartFailed(part, bench.now, "node-unfit", "its disk is full"))
        elif job.attributes.nested:
            self.script_ends.append(ScriptEnded(part, bench.now, 0))
            bench.tell(self.script_ends[-1])
        else:
            bench.tell(PartEnded(part, bench.now, 256))

    def _pass_time(self, until):
        """End each job when it has run for its time, which may be beyond its limit."""
        bench = self.bench
        while True:
            bench.let_stop()
            while self.dismissed:
                bench.tell(PartEnded(self.dismissed.pop(), bench.now, 0))
                bench.let_stop()
            running = [job for job in bench.running if job.open_ranks]
            start, part = min(
                ((at, part) for part, at in self._slow_starts.items()), default=(inf, 0)
            )
            ends = [(job.t_run + self._runs_for[job.id], job.id) for job in running]
            end, id = min(ends, default=(inf, 0))
            due = bench.core.next_tick()
            moment = min(start, end, inf if due is None else due)
            if moment > until:
                break
            bench.now = max(moment, bench.now)
            if moment == start:
                self._slow_starts[part] = inf
                bench.tell(PartStarted(part, bench.now))
                continue
            parts = open_parts(bench.core.active[id]) if moment == end else []
            bench.tell(*(PartEnded(part, bench.now, 0) for part in parts))
        bench.now = until
