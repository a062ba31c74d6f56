"""A campaign shaped like a multiscale molecular simulation. README.md says how to run it.

    set-up (12 cores) -> simulate (1 GPU, 3 cores) -> analyse (2 cores) -> set-up -> ...

Three systems go round this loop for each GPU, so a simulation is always waiting.
"""

import argparse
import os
import queue
import random
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from skerry.api import Client, Event, Events, Job, Resources, build

STAGES_SCRIPT = str(Path(__file__).resolve().with_name("stages.sh"))


class Stage(NamedTuple):
    cores: int
    gpus: int
    length: float  # on average, as a share of a simulation's
    urgency: int


# Simulations go first, so that the cores beside a free GPU are never taken by a CPU job.
STAGES = {
    "set-up": Stage(cores=12, gpus=0, length=0.35, urgency=8),
    "simulate": Stage(cores=3, gpus=1, length=1.0, urgency=16),
    "analyse": Stage(cores=2, gpus=0, length=0.2, urgency=12),
}


class Step(NamedTuple):
    stage: str
    system: int
    parent: int | None = None  # the system whose analysis proposed it


class Campaign:
    """With `pretend`, for a daemon with `--exec none`: there a job lasts as long as its limit."""

    def __init__(self, client: Client, directory: str, seconds: float, *, pretend: bool) -> None:
        self.client = client
        self.tag = f"campaign-{os.urandom(4).hex()}"
        self._directory = directory
        self._seconds = seconds
        self._pretend = pretend
        self._chance = random.Random(1)
        self._active: dict[str, Step] = {}

    def run(self, simulations: int, at_once: int) -> list[Job]:
        systems = iter(range(simulations))
        with self.client.events(tag=self.tag, names=["clean"]) as endings:
            batches = in_batches(endings)
            self._submit([Step("set-up", next(systems)) for _ in range(min(at_once, simulations))])
            while self._active:
                self._submit([step for end in next(batches) for step in self._after(end, systems)])
        return self.client.jobs(tag=self.tag)

    def _after(self, ending: Event, systems: Iterator[int]) -> Iterator[Step]:
        if ending.job is None:  # a notice
            return
        step = self._active.pop(ending.job)
        if ending.result != "COMPLETED":
            raise SystemExit(f"{step.stage} of system {step.system} failed: {ending.reason}")
        if step.stage == "set-up":
            yield Step("simulate", step.system)
        elif step.stage == "simulate":
            yield Step("analyse", step.system)
        elif (system := next(systems, None)) is not None:
            yield Step("set-up", system, parent=step.system)

    def _submit(self, steps: list[Step]) -> None:
        for name, stage in STAGES.items():
            alike = [step for step in steps if step.stage == name]
            jobspecs = map(self._jobspec, alike)
            ids = self.client.submit_many(jobspecs, urgency=stage.urgency, tags=[self.tag])
            self._active.update(zip(ids, alike, strict=True))

    def _jobspec(self, step: Step) -> dict[str, Any]:
        stage = STAGES[step.stage]
        seconds = round(self._seconds * stage.length * self._chance.uniform(0.5, 1.5), 3)
        arguments = [str(each) for each in (seconds, *step) if each is not None]
        return build(
            ["sh", STAGES_SCRIPT, *arguments],
            name=step.stage,
            cores=stage.cores,
            gpus=stage.gpus,
            duration=seconds if self._pretend else 2 * seconds + 60,
            cwd=self._directory,
        )


def in_batches(events: Events) -> Iterator[list[Event]]:
    """All that has come since the last time, so that a busy campaign submits in bulk."""
    arrived: queue.SimpleQueue[Event | Exception] = queue.SimpleQueue()

    def read() -> None:
        try:
            for event in events:
                arrived.put(event)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        batch = []
        while not batch or not arrived.empty():
            if isinstance(event := arrived.get(), Exception):
                raise event
            batch.append(event)
        yield batch


class Run(NamedTuple):
    """When a job was at work, and on what."""

    start: float
    end: float
    cores: int
    gpus: list[tuple[str, int]]


def runs_of(jobs: list[Job]) -> list[Run]:
    """In the order of their starts. A pretended job's work ends when its time is up."""
    runs = []
    for job in jobs:
        assert job.t_run and job.t_inactive, f"job {job.id} has not run"
        end = min(job.t_inactive, job.t_run + job.raw["duration"])
        gpus = [(node.node, gpu) for node in job.placement for gpu in node.gpus]
        runs.append(Run(job.t_run, end, STAGES[job.name].cores, gpus))
    return sorted(runs)


def steady_period(runs: list[Run]) -> tuple[float, float]:
    """From when the last GPU got its first simulation, until no simulation was left to start."""
    first_use: dict[tuple[str, int], float] = {}
    for run in runs:
        for gpu in run.gpus:
            first_use.setdefault(gpu, run.start)
    return max(first_use.values()), max(run.start for run in runs if run.gpus)


def occupancy(runs: list[Run], since: float, until: float, whole: Resources) -> tuple[float, float]:
    """The share of the GPUs' time, and of the cores', in which a job was at work on them."""
    gpus = cores = 0.0
    for run in runs:
        share = max(0, min(run.end, until) - max(run.start, since)) / (until - since)
        gpus += share * len(run.gpus)
        cores += share * run.cores
    return gpus / whole.gpus.total, cores / whole.cores.total


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a campaign, and prints its occupancy.")
    parser.add_argument("--rounds", type=int, default=6, help="simulations for each GPU")
    parser.add_argument("--seconds", type=float, default=2, help="a simulation's average length")
    args = parser.parse_args()
    client = Client()
    whole = client.resources()
    gpus = whole.gpus.total
    if not gpus or args.rounds < 2:
        parser.error("it takes a GPU, real or rehearsed, and at least 2 rounds")
    print(f"{args.rounds * gpus} simulations on {gpus} GPUs and {whole.cores.total} cores")
    # Here rather than in /tmp, which other nodes would not see.
    with tempfile.TemporaryDirectory(prefix="campaign-", dir=Path.cwd()) as directory:
        campaign = Campaign(client, directory, args.seconds, pretend=False)
        try:
            runs = runs_of(campaign.run(args.rounds * gpus, at_once=3 * gpus))
        finally:
            client.cancel(client.jobs(tag=campaign.tag, state="active"))
    periods = {
        "while simulations remained": steady_period(runs),
        "from first job to last": (runs[0].start, max(run.end for run in runs)),
    }
    print(f"{len(runs)} jobs completed. Occupancy:")
    for name, (since, until) in periods.items():
        of_gpus, of_cores = occupancy(runs, since, until, whole)
        print(f"  {name:<27}{until - since:5.1f} s   GPUs {of_gpus:6.1%}   cores {of_cores:6.1%}")


if __name__ == "__main__":
    main()
