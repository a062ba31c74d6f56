"""One run. The seed fixes the choices; how they fall in time is up to the machine."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from random import Random
from typing import NamedTuple

from skerry.jobspec import idset
from tests import needs
from tests.chaos.blows import KINDS, NODE_GRACE, NODE_TIMEOUT, PORT, MissedError
from tests.chaos.machines import Machine, now
from tests.chaos.workload import LONG, Client, Plan
from tests.daemon import GPU_NODE, eventually
from tests.netns import Network

HEAD = "head"
SETUPS = {  # what the daemon's machine and each agent's offers
    "real": {HEAD: "contained", "a": "uncontained", "b": "rehearsed", "c": "rehearsed"},
    "uncontained": {HEAD: "uncontained", "a": "contained", "b": "rehearsed", "c": "rehearsed"},
    "rehearsal": {HEAD: "rehearsed", "a": "contained", "b": "rehearsed", "c": "rehearsed"},
}
_PACE = 0.3  # seconds from one blow to the next, on average
_LONG = 0.1  # the share of blows that outlast a node's grace
_AIMED = 0.3  # the share that wait a little for jobs to have been sent ahead
_LOSS = NODE_TIMEOUT + NODE_GRACE
_JOBS_A_ROUND = 12  # the fewest to be submitted while each kind is dealt once
_DRAIN_SECONDS = 60


class Blow(NamedTuple):
    kind: str
    machine: str
    began: float
    ended: float
    during_a_start: bool
    amid_successors: bool


class Line(NamedTuple):
    at: float
    kind: str
    job: str
    attempt: int
    task: int
    node: str
    details: list[str]


@dataclass
class Evidence:
    blows: list[Blow]
    trace: list[Line]
    acknowledged: dict[str, Plan]  # This and the next seven are the client's.
    cancels: dict
    added: dict
    in_doubt: dict
    replays: list
    looks: list
    steps: dict
    outages: list
    jobs: list[dict]
    grants: list[tuple[str, float]]
    resources: dict
    machines: dict[str, str]  # by node
    exits: dict[str, list]  # by machine
    left: list[str]
    logs: dict[str, str]
    moves: list[list[str]]  # in the daemon's order: a word, and a job

    def moved(self, word):
        return {job for how, job in self.moves if how == word}


def run(directory, setup, blows, seed, kinds=KINDS):
    """Raises AssertionError if the daemon stops answering, or answers with an error."""
    needs.program("nft")
    work = directory / "work"
    work.mkdir()
    os.mkfifo(work / "silence")
    (work / "trace").touch()
    with Network() as network, ExitStack() as stack:
        machines = []
        for name, arguments in _arguments(SETUPS[setup]):
            machines.append(Machine(network.host(name), directory / name, arguments))
            stack.callback(machines[-1].close)
        client = Client(machines[0], work, Random(f"jobs {setup} {seed}"))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(setattr, client, "patience", 0)
        dealer = _Dealer(machines, client, work, Random(f"blows {setup} {seed}"))
        nodes = ["node0", "node1"] if SETUPS[setup][HEAD] == "rehearsed" else [HEAD]
        nodes = dict.fromkeys(nodes, HEAD) | {each.name: each.name for each in machines[1:]}
        dealer.await_(pool.submit(eventually, lambda: len(client.nodes_up()) == len(nodes), 60))
        working = pool.submit(client.work, list(nodes))
        dealer.deal(blows, kinds, working)
        client.has_enough.set()
        dealer.await_(working)
        dealer.await_(pool.submit(_drain, client, nodes))
        evidence = _gather(machines, client, work, dealer.dealt, nodes)
    kept = {name: value for name, value in vars(evidence).items() if name not in ("trace", "logs")}
    (directory / "evidence.json").write_text(json.dumps(kept))
    return evidence


def _arguments(setup):
    """Each real node has every other core. On a single core, only the first is real."""
    cpus = os.sched_getaffinity(0)
    siblings = (f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
    cores = sorted({tuple(idset.decode(Path(path).read_text().strip())) for path in siblings})
    shares = [cores[0::2], cores[1::2]]
    for name, offer in setup.items():
        arguments = ["agent", "--join", f"{HEAD}:{PORT}"]
        if name == HEAD:
            arguments = ["serve", "--agents", f"0.0.0.0:{PORT}"]
            arguments += "--node-timeout", f"{NODE_TIMEOUT}s", "--node-grace", f"{NODE_GRACE}s"
        if offer == "rehearsed" or not (own := shares.pop(0)):
            arguments += ["--topology", GPU_NODE] + ["--nodes", 2] * (name == HEAD)
        else:
            arguments += "--containment", "auto" if offer == "contained" else "off"
            if others := cpus.difference(*own):
                arguments += "--reserve-cpus", idset.encode(others)
        yield name, arguments


class _Dealer:
    """Blows overlap, on one machine too, but not two of a kind there."""

    def __init__(self, machines, client, work, random):
        self.dealt = []
        self._machines, self._client, self._work, self._random = machines, client, work, random
        self._aim = Random(random.random())  # apart, since what there is to hit depends on timing
        self._jobs_before = 0
        self._lasting = {}  # by kind and machine: the blow as it is planned, and its undoing

    def deal(self, blows, kinds, working):
        self._await_successors(_DRAIN_SECONDS)  # so that even a short run has some
        random, deck, due = self._random, [], now()
        targets = {
            kind: cycle(random.sample(self._machines, len(self._machines))) for kind in kinds
        }
        while len(self.dealt) + len(self._lasting) < blows and not working.done():
            if (
                not deck
            ):  # at random, but so that even a short run has each kind, and in turn everywhere
                self._let_jobs_in()
                deck = [(kind, next(targets[kind])) for kind in random.sample([*kinds], len(kinds))]
            seconds = random.choice((0, 0.1, 0.3, 0.6, 1, 2)) + (random.random() < _LONG) * _LOSS
            self._until(lambda due=due: now() > due)
            if random.random() < _AIMED:
                self._await_successors(4 * _PACE)
            elif random.random() < 0.3:  # around the commit, the reply and the launch
                self._client.submitting.clear()
                self._client.submitting.wait(_PACE)
                time.sleep(random.expovariate(50))
            pause = random.expovariate(1 / _PACE)
            with suppress(MissedError):
                self._strike(*deck.pop(), seconds)
                due = max(due + pause, now() - 1)
        self._until(lambda: not self._lasting)

    def await_(self, future):
        self._until(future.done)
        future.result()

    def _await_successors(self, seconds):
        deadline = now() + seconds
        self._until(lambda: self._client.is_running_ahead or now() > deadline)

    def _let_jobs_in(self):
        """On a slow machine the blows would keep the daemon down, and fall on no job."""
        deadline, jobs = now() + 2 * _LOSS, self._client.acknowledged
        self._until(lambda: len(jobs) >= self._jobs_before + _JOBS_A_ROUND or now() > deadline)
        self._jobs_before = len(jobs)

    def _strike(self, kind, machine, seconds):
        if (kind, machine) in self._lasting:
            raise MissedError
        is_starting = bool(machine.process) and not machine.has_started()
        is_ahead = self._client.is_running_ahead
        began, undoing = now(), KINDS[kind].strike(machine, self._aim)
        next(undoing)
        blow = Blow(kind, machine.name, began, now() + seconds, is_starting, is_ahead)
        self._lasting[kind, machine] = blow, undoing
        self._note(machine, f"{kind} for {seconds} s")

    def _until(self, condition):
        while True:
            for (kind, machine), (blow, undoing) in list(self._lasting.items()):
                if now() > blow.ended:
                    next(undoing, None)
                    del self._lasting[kind, machine]
                    self.dealt.append(blow._replace(ended=now()))
                    self._note(machine, f"{kind} is over")
            for machine in self._machines:
                machine.keep_running()
            if condition():
                return
            time.sleep(0.02)

    def _note(self, machine, text):
        machine.note(text)
        with (self._work / "trace").open("a") as trace:
            trace.write(f"# {now():.2f} {machine.name}: {text}\n")


def _drain(client, nodes):
    """Each node must take one more job. What is still wrong in the end, the checks will say."""
    for job in client.active():
        if client.acknowledged[job["id"]].beats == LONG:  # not worth the wait
            client.cancel(job["id"])
    client.submit([Plan(host=node) for node in nodes])
    deadline = now() + _DRAIN_SECONDS
    while (client.active() or len(client.nodes_up()) < len(nodes)) and now() < deadline:
        time.sleep(0.1)


def _gather(machines, client, work, blows, nodes):
    left = [f"a task, process {pid}" for pid in _tasks(machines, work)]
    jobs, grants, resources = client.all_jobs(), client.grants(), client.get("/v1/resources")
    left += [f"a gap where {each.name}'s socket was" for each in machines if not each.sockets()]
    for machine in reversed(machines):
        machine.stop(signal.SIGTERM)
    with suppress(AssertionError):
        eventually(lambda: not any(machine.host.pids() for machine in machines), 15)
    for machine in machines:
        left += [f"process {pid} on {machine.name}" for pid in machine.host.pids()]
        left += map(str, machine.state.glob("spool/*"))
    lines = (line.split() for line in (work / "trace").read_text().splitlines() if line[0] != "#")
    return Evidence(
        blows,
        [Line(float(t), kind, id, int(n), int(k), at, x) for t, kind, id, n, k, at, *x in lines],
        *(client.acknowledged, client.cancels, client.added, client.in_doubt),
        *(client.replays, client.looks, client.steps),
        *(list(client.outages), jobs, grants, resources, nodes),
        {machine.name: machine.exits for machine in machines},
        [*left, *(str(path) for machine in machines for path in machine.litter())],
        {machine.name: machine.logs() for machine in machines},
        machines[0].moves(),
    )


def _tasks(machines, work):
    for pid in (pid for machine in machines for pid in machine.host.pids()):
        with suppress(OSError):
            if Path(f"/proc/{pid}/cwd").readlink() == work:
                yield pid
