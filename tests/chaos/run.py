"""One run. The seed fixes the choices; how they fall in time is up to the machine."""

import os
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from random import Random

from tests.chaos.victims import Victims, processes_in
from tests.chaos.workload import Client, Plan
from tests.daemon import GPU_NODE, eventually

SETUPS = {
    "rehearsal": ["--topology", GPU_NODE, "--nodes", 2],
    "real": [],
    "uncontained": ["--containment", "off"],
}
_TARGETS = ("daemon", "daemon", "shepherd", "both")
_MOMENTS = ("starting", "submitting", "submitting", "running")
_DRAIN_SECONDS = 90


@dataclass
class Evidence:
    acknowledged: dict[str, Plan]
    cancels: dict[str, str]
    replays: list[tuple[list[str], list[str]]]
    shepherd_kills: list[tuple[float, float]]
    jobs: list[dict]  # as the API lists them, oldest first
    grants: dict[str, list[float]]  # the times of each job's `alloc` events
    resources: dict
    trace: list[list[str]]
    processes_left: list[int]
    directories_left: list[str]
    logs: str
    tally: Counter


def run(directory, setup, kills, seed):
    work = directory.resolve() / "work"
    work.mkdir()
    (work / "trace").touch()
    victims = Victims(directory.resolve(), SETUPS[setup])
    client = Client(victims.socket, work, Random(f"jobs {seed}"))
    victims.spawn()
    with ThreadPoolExecutor(1) as pool:
        try:
            working = pool.submit(client.work)
            tally = _kill(victims, client, working, kills, Random(f"kills {seed}"))
            _wind_down(victims, client, working)
            return _gather(victims, client, work, tally)
        finally:
            client.has_enough.set()
            client.patience = 0
            _clear_up(victims, work)


def _kill(victims, client, working, kills, random):
    tally, hits = Counter(), 0
    aim = Random(random.random())  # apart, since the number of shepherds depends on timing
    for target, moment in zip(_deal(_TARGETS, random), _deal(_MOMENTS, random), strict=True):
        if hits == kills or working.done():
            break
        _await(moment, victims, client, random)
        was_ready = victims.is_ready()
        steps = {"daemon": victims.kill_daemon, "shepherd": partial(victims.kill_shepherds, aim)}
        names = random.sample(list(steps), 2) if target == "both" else [target]
        before = len(victims.shepherd_kills)
        for name in names:
            steps[name]()
            time.sleep(random.choice((0, 0, 0.02)))
        if len(victims.shepherd_kills) == before:  # none had been started yet
            names = [name for name in names if name == "daemon"]
        if names:
            hits += 1
            tally["kills of both" if len(names) == 2 else f"kills of the {names[0]}"] += 1
            tally["kills during a start"] += not was_ready
        if "daemon" in names:
            time.sleep(random.choice((0, 0, 0.1, 0.6)))  # jobs end, and their limits pass
            victims.spawn()
    return tally


def _deal(choices, random):
    """At random, but so that even a short run has each."""
    while True:
        yield from random.sample(choices, len(choices))


def _await(moment, victims, client, random):
    if moment == "starting":
        time.sleep(random.uniform(0, victims.seconds_to_start))
        return
    victims.await_ready()
    time.sleep(random.uniform(0, 0.8))
    if moment == "submitting":  # around the commit, the reply and the launch
        client.submitting.clear()
        client.submitting.wait(1)
        time.sleep(random.expovariate(50))


def _wind_down(victims, client, working):
    victims.await_ready()
    eventually(lambda: len(client.acknowledged) >= 25 or working.done(), _DRAIN_SECONDS)
    client.has_enough.set()
    working.result()
    deadline = time.monotonic() + _DRAIN_SECONDS
    while client.active() and time.monotonic() < deadline:
        time.sleep(0.1)


def _gather(victims, client, work, tally):
    processes_left = processes_in(work)
    jobs, resources = client.all_jobs(), client.get("/v1/resources")
    grants = {job["id"]: _grants(client, job["id"]) for job in jobs}
    victims.process.terminate()
    victims.process.join(30)
    with suppress(AssertionError):
        eventually(lambda: not victims.shepherds(), 15)
    tally["further shepherds killed"] = victims.further_shepherds_killed
    tally["submissions sent again after a break"] = client.retries
    return Evidence(
        client.acknowledged,
        client.cancels,
        client.replays,
        victims.shepherd_kills,
        jobs,
        grants,
        resources,
        [line.split() for line in (work / "trace").read_text().splitlines()],
        [*processes_left, *victims.shepherds().values()],
        victims.directories_left(),
        victims.logs(),
        tally,
    )


def _grants(client, job):
    return [event["timestamp"] for event in client.eventlog(job) if event["name"] == "alloc"]


def _clear_up(victims, work):
    """Only a run that failed leaves anything to do."""
    victims.process.kill()
    victims.process.join()
    while pids := processes_in(work):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    shutil.rmtree(victims.daemon.runtime, ignore_errors=True)
