"""The work that both matchers are given: the same jobspecs and releases, in the same order."""

import json
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

CORES, GPUS = 44, 4  # of each node
MIX_SIZE, MIX_MATCHES, MIX_FULLNESS = 200, 2_000, 0.9
RESERVATIONS = 1_000


class Ask(NamedTuple):
    """Counts are for each slot, and slots for each node. With no nodes, slots may go anywhere."""

    cores: int
    gpus: int = 0
    slots: int = 1
    nodes: int = 0
    whole: bool = False

    @property
    def total_cores(self) -> int:
        return (self.nodes or 1) * (CORES if self.whole else self.slots * self.cores)

    def jobspec(self, duration: int = 3600) -> bytes:
        leaves = [{"type": "core", "count": self.cores}]
        leaves += [{"type": "gpu", "count": self.gpus}] if self.gpus else []
        top: dict[str, Any] = {"type": "slot", "count": self.slots, "label": "task", "with": leaves}
        if self.nodes:
            top = {"type": "node", "count": self.nodes, "with": [top]}
            top |= {"exclusive": True} if self.whole else {}
        document = {
            "version": 1,
            "resources": [top],
            "tasks": [{"command": ["app"], "slot": "task", "count": {"per_slot": 1}}],
            "attributes": {"system": {"duration": duration}},
        }
        return json.dumps(document, separators=(",", ":")).encode()


class Phase(NamedTuple):
    """A step is a jobspec to match, or a job to release. Jobs count from 1, refused ones too."""

    steps: Sequence[bytes | int]
    timed: bool = True
    reserving: bool = False  # a job that does not fit now gets a reservation


class Work(NamedTuple):
    nodes: int
    phases: Sequence[Phase]


class Outcome(NamedTuple):
    """Of the timed phases."""

    seconds: Sequence[float]  # of each match
    granted: Sequence[bool]  # now, or by a reservation
    cpu_seconds: float  # of all that the process did meanwhile


SMALL = {
    "1 core": Ask(1),
    "24 cores": Ask(24, nodes=1),
    "20 cores + 4 GPUs": Ask(20, 4, nodes=1),
    "2 cores + 1 GPU": Ask(2, 1),
}
WIDE = Ask(CORES, nodes=64, whole=True)


def filling(ask: Ask, nodes: int, matches: int) -> Work:
    """From empty. A cluster that is too small for them all is emptied, untimed, when it is full."""
    each_node = min(CORES // ask.cores, GPUS // ask.gpus if ask.gpus else CORES)
    room = nodes * each_node // (ask.nodes or 1)
    phases: list[Phase] = []
    for done in range(0, matches, room):
        if done:
            phases.append(Phase(range(done - room + 1, done + 1), timed=False))
        phases.append(Phase([ask.jobspec()] * min(room, matches - done)))
    return Work(nodes, phases)


def reserving(nodes: int) -> Work:
    """Jobs of 1 to 8 whole nodes, for 10 minutes to 12 hours, behind a cluster full of the same."""
    rng = random.Random(1)

    def jobspec(width: int) -> bytes:
        return Ask(CORES, nodes=width, whole=True).jobspec(rng.randint(600, 43_200))

    running, left = [], nodes
    while left:
        width = min(rng.randint(1, 8), left)
        running.append(jobspec(width))
        left -= width
    waiting = [jobspec(rng.randint(1, 8)) for _ in range(RESERVATIONS)]
    return Work(nodes, [Phase(running, timed=False), Phase(waiting, reserving=True)])


def churning(nodes: int) -> Work:
    """Random jobs come and go. Before the timing starts, a third of them have gone."""
    rng = random.Random(1)
    jobspecs = [(ask.jobspec(), ask.total_cores) for ask in _mix(rng)]
    steps: list[bytes | int] = []
    running: list[tuple[int, int]] = []
    jobs = held = 0

    def arrive() -> None:
        nonlocal jobs, held
        jobspec, cores = rng.choice(jobspecs)
        while running and held + cores > MIX_FULLNESS * nodes * CORES:
            job, freed = running.pop(rng.randrange(len(running)))
            steps.append(job)
            held -= freed
        jobs, held = jobs + 1, held + cores
        steps.append(jobspec)
        running.append((jobs, cores))

    while jobs <= 1.5 * len(running):
        arrive()
    untimed = len(steps)
    for _ in range(MIX_MATCHES):
        arrive()
    return Work(nodes, [Phase(steps[:untimed], timed=False), Phase(steps[untimed:])])


def novel(nodes: int) -> Work:
    """Each request of the mix once, so that no cache can help."""
    return Work(nodes, [Phase([ask.jobspec() for ask in _mix(random.Random(1))])])


def _mix(rng: random.Random) -> list[Ask]:
    asks: dict[Ask, None] = {}
    while len(asks) < MIX_SIZE:
        cores, gpus = rng.randint(1, rng.choice([4, 12, 24])), rng.choice([0, 0, 0, 0, 1, 1, 2])
        ask = Ask(cores, gpus, rng.choice([1, 1, 1, 2, 2, 4]), rng.choice([0, 0, 0, 1, 1, 2, 4]))
        if ask.slots * cores <= 24 and ask.slots * gpus <= GPUS:
            asks[ask] = None
    return list(asks)
