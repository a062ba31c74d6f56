"""Real agents in network namespaces, under kills, freezes and partitions.

    python -m tests.fleet.chaos --blows 200 --seed 1

The seed fixes the choices; how they fall in time is up to the machine.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from random import Random

from skerry.jobspec import idset
from tests.daemon import eventually
from tests.fleet.rig import REHEARSE, SECRET, Fleet, is_alive, is_all_free, start_sleepers
from tests.netns import Network

TIMEOUT, GRACE = 1.5, 4.0
_LOSS = TIMEOUT + GRACE
_ACTIVE_JOBS = 6
KINDS = ("kill_daemon", "freeze_daemon", "kill_agent", "cut_power")
KINDS += ("freeze", "freeze_for_long", "partition", "partition_for_long")

# All tasks append to one file, so the order of its lines is the order in time, with no clock.
_TASK = """me="$SKERRY_JOB_ID $SKERRY_NODE"
echo "begin $me" >>trace
for beat in $(seq $0); do
    echo "beat $me" >>trace; echo "$SKERRY_NODE $beat"; sleep 0.2
done
echo "exit $me" >>trace; exit $1"""


class Run:
    def __init__(self, network, directory, seed):
        self.random, self.work = Random(seed), directory
        self.planned = {}  # by job: its beats and its exit code
        self.outages = defaultdict(list)  # by node: from when until when it was out of reach
        self.tally = Counter()
        self.head = network.host("head")
        limits = "--node-timeout", f"{TIMEOUT}s", "--node-grace", f"{GRACE}s"
        options = "--head", "--agents", f"{self.head.address}:8751", *limits
        self.daemon = self.head.serve(directory, *options, env={"SKERRY_JOIN_TOKEN": SECRET})
        self.fleet = Fleet(self.daemon)
        self.hosts = {name: network.host(name) for name in ("a", "b", "c")}
        for name, host in self.hosts.items():
            self.fleet.add(name, *REHEARSE, prefix=host.prefix)
        for agent in self.fleet.agents:
            agent.until("up")

    def strike(self, blows, kinds):
        kinds = [getattr(self, kind) for kind in kinds]
        for number in range(blows):
            if number % len(kinds) == 0:  # at random, but so that even a short run has each
                self.random.shuffle(kinds)
            blow, agent = kinds[number % len(kinds)], self.random.choice(self.fleet.agents)
            self.submit()
            time.sleep(self.random.expovariate(10))
            began = time.time()
            blow(agent)
            agent.until("up")
            self.outages[agent.name].append((began, time.time(), blow == self.cut_power))
            self.tally[blow.__name__] += 1

    def submit(self):
        for _ in range(_ACTIVE_JOBS - len(self.daemon.jobs(state="active"))):
            choose = self.random.choice
            beats, code, nodes = choose((1, 2, 5, 12)), choose((0, 0, 3)), choose((1, 1, 2, 3))
            job = {"command": ["sh", "-c", _TASK, str(beats), str(code)], "cwd": str(self.work)}
            job |= {
                "nodes": nodes,
                "tasks": nodes,
                "cores": choose((9, 19)),
                "gpus": choose((1, 2)),
            }
            self.planned[self.daemon.submit(job)["id"]] = beats, code

    def kill_daemon(self, _):
        self.daemon.restart(kill=True)

    def freeze_daemon(self, _):
        self.daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(self.random.uniform(0, 2 * TIMEOUT))
        self.daemon.process.send_signal(signal.SIGCONT)

    def kill_agent(self, agent):
        agent.stop(signal.SIGKILL)
        agent.until("down")
        agent.start()

    def cut_power(self, agent):
        eventually(lambda: not self.hosts[agent.name].signal_all(signal.SIGKILL))
        self.kill_agent(agent)

    def freeze(self, agent, seconds=None):
        """Its tasks run on, as when only the agent is starved."""
        agent.process.send_signal(signal.SIGSTOP)
        self._sit_out(seconds)
        agent.process.send_signal(signal.SIGCONT)

    def freeze_for_long(self, agent):
        self.freeze(agent, _LOSS + 0.3)

    def partition(self, agent):
        self.hosts[agent.name].cut()
        self._sit_out()
        self.hosts[agent.name].mend()

    def partition_for_long(self, agent):
        """The node must end by itself a job that may be retried, and only that."""
        host, retry = self.hosts[agent.name], {"retries": 1, "retry-on": ["failure"]}
        job, pids = start_sleepers(self.daemon, [agent.name], **retry)
        _, others = start_sleepers(self.daemon, [agent.name])
        host.cut()
        self._sit_out(_LOSS)
        eventually(lambda: not is_alive(pids[agent.name]))
        assert self.daemon.wait(job)["reason"]["code"] == "node_lost"
        assert is_alive(others[agent.name])
        host.mend()

    def _sit_out(self, seconds=None):
        self.submit()
        time.sleep(seconds or self.random.uniform(0, 1.3 * TIMEOUT))

    def faults(self):
        """A sentence for every broken promise."""
        eventually(lambda: not self.daemon.jobs(state="active"), 120)
        for agent in self.fleet.agents:
            agent.until("up")
        jobs = {id: self.daemon.job(id) for id in self.planned}
        trace = [tuple(line.split()) for line in (self.work / "trace").read_text().splitlines()]
        lines = Counter(trace)
        for (kind, id, node), times in lines.items():
            if kind == "begin" and times > 1:
                yield f"{id} began {times} times on {node}"
        for job in jobs.values():
            self.tally[f"jobs {(job['reason'] or {}).get('code', 'completed')}"] += 1
            yield from self._untruths(job, lines)
        yield from double_bookings(jobs, trace)
        if not is_all_free(self.daemon):
            yield "cores are still held"
        states = [self.daemon.state, *(agent.state for agent in self.fleet.agents)]
        with suppress(AssertionError):
            eventually(lambda: not [file for state in states for file in state.glob("spool/*")], 10)
        yield from (f"{file} is left" for state in states for file in state.glob("spool/*"))

    def _untruths(self, job, lines):
        id, (beats, code) = job["id"], self.planned[job["id"]]
        nodes = [place["node"] for place in job["placement"]]
        is_lost = (job["reason"] or {}).get("code") in ("node_lost", "lost")
        if is_lost and not any(self._may_have_lost(job, node) for node in nodes):
            yield f"{id} was lost with no outage long enough: {job['reason']}"
        if not is_lost and (
            job["exit_code"] != code or not all(lines["exit", id, n] for n in nodes)
        ):
            yield f"{id} should have exited with {code}, but is {job['result']}: {job['reason']}"
        said = [line.split() for line in self.daemon.stdout(id).splitlines()]
        for node in nodes:
            numbers = [int(number) for name, number in said if name == node]
            if numbers != list(range(1, 1 + (len(numbers) if is_lost else beats))):
                yield f"{id} wrote {beats} lines on {node}, but they read {numbers}"

    def _may_have_lost(self, job, node):
        least = _LOSS - TIMEOUT / 2  # Silence counts from the last ping.
        return f" {node}," in job["reason"]["message"] and any(
            (is_fatal or until - since > least)
            and since < job["t_inactive"]
            and job["t_submit"] < until
            for since, until, is_fatal in self.outages[node]
        )


def double_bookings(jobs, trace):
    """Once a job has begun on a node, no earlier holder of its resources writes another line."""
    held = {
        (id, place["node"]): [
            *idset.decode(place["cores"]),
            *(f"GPU {g['id']}" for g in place["gpus"]),
        ]
        for id, job in jobs.items()
        for place in job["placement"]
    }
    holders, clashes = {}, {}
    for kind, id, node in trace:
        if (id, node) not in held:
            clashes[f"{id} ran on {node}, where it was granted nothing"] = None
        for resource in held.get((id, node), ()):
            if kind == "begin":
                holders[node, resource] = id
            elif (other := holders[node, resource]) != id:
                clashes[f"{id} was still running when {other} began on {node}"] = None
    return clashes


def run(directory, blows, seed, kinds=KINDS):
    """The faults, and a count of what happened."""
    with Network() as network:
        chaos = Run(network, directory, seed)
        try:
            chaos.strike(blows, kinds)
            return list(chaos.faults()), chaos.tally
        finally:
            chaos.fleet.close()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fleet.chaos")
    parser.add_argument("--blows", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    directory, began = Path(tempfile.mkdtemp(prefix="skerry-chaos-")), time.monotonic()
    print(f"{args.blows} blows, seed {args.seed}, in {directory} (kept if it fails)", flush=True)
    faults, tally = run(directory, args.blows, args.seed)
    print(", ".join(f"{count} {name}" for name, count in sorted(tally.items())), *faults, sep="\n")
    print(f"{len(faults)} faults, {time.monotonic() - began:.0f} s")
    if not faults:
        shutil.rmtree(directory)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
