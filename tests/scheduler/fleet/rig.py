"""Real `skerry agent` processes around a real daemon."""

import re
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.daemon import GPU_NODE, SKERRY, Daemon, eventually

SECRET = "a secret for the tests"
REHEARSE = "--topology", GPU_NODE


class Agent:
    def __init__(self, daemon, name, *options, address=None, prefix=(), env=None):
        self.daemon, self.name = daemon, name
        self.state = daemon.directory / f"agent-{name}"
        self.address = address or agents_address(daemon)
        self.options = [str(option) for option in options]
        self.prefix = list(prefix)
        self.env = daemon.env | (env or {})
        self.process = None
        self._log = daemon.directory / f"agent-{name}-{id(self)}.log"

    def start(self):
        where = ["--join", self.address, "--name", self.name, "--state", str(self.state)]
        with self._log.open("ab") as output:
            self.process = subprocess.Popen(
                [*self.prefix, *SKERRY, "agent", *where, *self.options],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        return self

    @property
    def log(self):
        return self._log.read_text()

    def node(self):
        nodes = self.daemon.resources()["nodes"]
        return next((node for node in nodes if node["name"] == self.name), {})

    def until(self, state):
        def has_it():
            assert state != "up" or self.process.poll() is None, self.log
            if (node := self.node()).get("state") == state:
                return node
            time.sleep(0.1)  # Listings cost more than the start that they wait for.
            return None

        return eventually(has_it, 60)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(30)

    def close(self):
        self.process.send_signal(signal.SIGCONT)
        self.stop()
        assert "Traceback" not in self.log, self.log


class Fleet:
    """Closing it ends the jobs before the agents, so that their shepherds leave too."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.agents = []

    def add(self, name, *options, **how):
        self.agents.append(Agent(self.daemon, name, *options, **how).start())
        return self.agents[-1]

    def join(self, names, *options, **how):
        agents = [self.add(name, *options, **how) for name in names]
        for agent in agents:
            agent.until("up")
        return agents

    def close(self):
        with ExitStack() as stack:
            for agent in self.agents:
                stack.callback(agent.close)
                agent.process.send_signal(signal.SIGCONT)
            self.daemon.close()


@contextmanager
def fleet_in(directory, *options, env=None):
    options = "--agents", f"127.0.0.1:{free_port()}", *options
    fleet = Fleet(Daemon(directory, options, {"SKERRY_JOIN_TOKEN": SECRET} | (env or {})).start())
    try:
        yield fleet
    finally:
        fleet.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def agents_address(daemon):
    return re.search(r"Agents may join at (\S+)\.", daemon.log)[1]


def across(hosts, *command, tasks=1, gpus=0, shell=None, **system):
    """A job with so many tasks on each of those nodes."""
    wanted = [{"type": "core", "count": 1}] + [{"type": "gpu", "count": gpus}] * bool(gpus)
    slot = {"type": "slot", "count": tasks, "label": "t", "with": wanted}
    system |= {"duration": 0, "constraints": {"hostlist": [",".join(hosts)]}}
    if shell:
        system["shell"] = {"options": shell}
    return {
        "version": 1,
        "resources": [{"type": "node", "count": len(hosts), "with": [slot]}],
        "tasks": [{"command": list(map(str, command)), "slot": "t", "count": {"per_slot": 1}}],
        "attributes": {"system": system},
    }


def script(hosts, text, **options):
    return across(hosts, "sh", "-c", text, **options)


def start_sleepers(daemon, hosts, then="exec sleep 600", **options):
    """The job, and its task's pid on each node."""
    job = daemon.submit(script(hosts, f"echo $SKERRY_NODE $$; {then}", **options))
    eventually(lambda: daemon.stdout(job).count("\n") >= len(hosts))
    lines = daemon.stdout(job).splitlines()[: len(hosts)]
    return job, {node: int(pid) for node, pid in map(str.split, lines)}


def waiting_for(file):
    return f"until [ -e {file} ]; do sleep 0.05; done"


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def is_frozen(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def is_all_free(daemon):
    cores = daemon.resources()["totals"]["cores"]
    return cores["free"] == cores["total"]
