"""A pretended shepherd whose jobs end by themselves, and which takes successors as a real one does.

A job's command says how it runs: see `work`.
"""

import signal
from collections import deque
from typing import NamedTuple

from skerry.scheduler.model.events import PartEnded, PartFailed, PartKey, PartReturned, PartStarted
from skerry.scheduler.model.parts import USUAL_HALT
from skerry.scheduler.node.runner import Runner
from skerry.scheduler.node.shepherd.protocol import PATIENCE, SUCCESSOR_SECONDS, Follow
from skerry.scheduler.node.shepherd.successors import Successors

SHORT, LONG = 0.003, 0.4  # seconds
_LATENCY = 0.002  # of a message to it or from it


def work(seconds=SHORT, exit_code=0, **jobspec):
    return {"command": ["work", str(seconds), str(exit_code)], **jobspec}


class Run(NamedTuple):
    at: float
    part: PartKey
    cores: int
    is_successor: bool


class SwiftShepherd(Runner):
    def __init__(self, _state, time):
        super().__init__()
        self.runs = []  # in the order in which they began
        self.running = {}  # by part
        self.successors = Successors(self._give_back, time.loop.time)
        self._reports = {}  # by part, until it is forgotten
        self._loop, self._wall, self._report = time.loop, time.clock.wall, None
        self._claimed = set()
        self._inbox, self._outbox = deque(), deque()
        self._backlog = None  # of all that it does not get round to while it is frozen

    def freeze(self):
        self._backlog = self._backlog or []

    def thaw(self):
        backlog, self._backlog = self._backlog or [], None
        for action in backlog:
            self._do(*action)

    def reboot(self):
        """Its agent must have been stopped. What has begun is on its disk."""
        for part in list(self.running):
            self._say(PartFailed(part, self._wall(), "lost", "the node was rebooted"))
            self._end(part, None)

    async def open(self, report, *, waits=False):
        self._report = report

    async def close(self):
        self._report = None
        self._inbox.clear()
        self._outbox.clear()
        self._claimed.clear()
        self.successors.clear()

    def inherited(self):
        return list(self._reports)

    def launch(self, launch):
        self._ask(self._begin, launch, False)

    def hand_over(self, launch, after):
        follow = Follow(launch.key, after, launch, self._loop.time() + SUCCESSOR_SECONDS)
        self._ask(lambda: self.successors.add(follow, is_queued=False))
        self._loop.call_later(SUCCESSOR_SECONDS + 1e-4, self._do, lambda: None)

    def recall(self, part):
        self._ask(self.successors.give_back, part)

    def reclaim(self, part):
        self._ask(self._adopt, part, lambda: self._tell(PartReturned(part)))

    def adopt(self, part, launch, started):
        def unknown():
            if launch and started is None:
                self._begin(launch, False)
            else:
                self._say(PartFailed(part, self._wall(), "lost", "it is not on record"))
                self._say(PartEnded(part, self._wall(), None))

        self._ask(self._adopt, part, unknown)

    def stop(self, part, how=USUAL_HALT):
        self._ask(self.successors.give_back, part)
        self._ask(self._end, part, int(signal.SIGTERM))

    def forget(self, part):
        self._ask(self._reports.pop, part, None)
        self._ask(self.successors.close, part)

    def _ask(self, *action):
        self._inbox.append(action)
        self._loop.call_later(_LATENCY, self._do, self._read, self._inbox[-1])

    def _read(self, last):
        """Timers that are due together fire in any order, so each takes all up to its own."""
        while any(each is last for each in self._inbox):
            function, *arguments = self._inbox.popleft()
            function(*arguments)

    def _tell(self, report):
        def deliver():
            while any(each is report for each in self._outbox):
                self._report(self._outbox.popleft())

        if self._report:
            self._outbox.append(report)
            self._loop.call_later(_LATENCY, deliver)

    def _do(self, function, *arguments):
        if self._backlog is not None:
            self._backlog.append((function, *arguments))
            return
        function(*arguments)
        self.successors.expire(self._loop.time())
        while self.successors.ready:
            self.successors.take(follow := self.successors.ready.pop())
            self._begin(follow.plan, True)

    def _adopt(self, part, if_unknown):
        self._claimed.add(part)
        for report in self._reports.get(part, ()):
            self._tell(report)
        if part not in self._reports:
            if_unknown()

    def _begin(self, launch, is_successor):
        part, (_, seconds, exit_code) = launch.key, launch.jobspec.tasks[0].command
        assert not any(
            launch.grant.cores & run.cores
            for run in self.running.values()
            if run.part.rank == part.rank
        )
        self.running[part] = run = Run(self._wall(), part, launch.grant.cores, is_successor)
        self.runs.append(run)
        self._claimed.add(part)
        self.successors.note_begin(part)
        self._say(PartStarted(part, run.at))
        self._loop.call_later(float(seconds), self._do, self._end, part, int(exit_code) << 8)
        self._loop.call_later(PATIENCE + 1e-4, self._do, lambda: None)

    def _end(self, part, status):
        if self.running.pop(part, None):
            self._say(PartEnded(part, self._wall(), status))
            self.successors.note_end(part, is_well=status not in (None, signal.SIGTERM))

    def _give_back(self, returned):
        self._tell(PartReturned(returned.key))

    def _say(self, report):
        self._reports.setdefault(report.part, []).append(report)
        if report.part in self._claimed:
            self._tell(report)
