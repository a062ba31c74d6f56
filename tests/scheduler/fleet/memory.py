"""A real daemon, hub and agents in this process, on virtual time and a network in memory.

    with MemoryFleet(tmp_path) as fleet:
        node = fleet.join("n1")
        job = fleet.submit()
        node.cable.partition()
        fleet.time.advance(61)

Only what is below a `Runner` is pretended. A node's `shepherd` outlives its agent.
"""

import asyncio
import signal
import socket
from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from skerry.scheduler.fleet.agent.agent import Agent
from skerry.scheduler.fleet.agent.session import Route, UnreachableError
from skerry.scheduler.fleet.link import Connection, Link
from skerry.scheduler.fleet.relay import TaskSocket
from skerry.scheduler.model.cluster import Node
from skerry.scheduler.model.events import PartEnded, PartFailed, PartStarted
from skerry.scheduler.model.inventory import Core, Inventory
from skerry.scheduler.model.parts import USUAL_HALT
from skerry.scheduler.node.launch.output import kept_path, spool_stem
from skerry.scheduler.node.options import AgentOptions
from skerry.scheduler.node.runner import Runner
from skerry.scheduler.node.runtime import NodeHome, NodeRole, NodeRuntime
from tests.scheduler.daemon.rig import Rig

TIMEOUT, GRACE = 15, 45
LEASE = TIMEOUT + GRACE
STOPPING = 2  # seconds that a task takes to end after a signal
FOUR_CORES = Inventory(tuple(Core(n, (n,), 0, 0) for n in range(4)))


class Network:
    """The hub's end. Nothing listens while the daemon is away."""

    address = "memory", 1

    def __init__(self):
        self.on_frame = self.on_lost = None
        self.pipes = []

    @contextmanager
    def listen(self, on_frame, on_lost):
        self.on_frame, self.on_lost = on_frame, on_lost
        yield self.address
        self.on_frame = self.on_lost = None
        while self.pipes:
            self.pipes.pop().break_off()


class Pipe(Connection):
    """One connection. As over TCP its frames keep their order, and only its last can be lost."""

    def __init__(self, cable, on_frame):
        super().__init__(partial(self._queue, self._to_hub))
        self._cable, self._network, self._on_frame = cable, cable.network, on_frame
        self._loop = asyncio.get_running_loop()
        self._hub_link = None
        self._under_way = deque()
        self._is_broken = False
        self.note_handshake()

    def close(self, linger=0):
        super().close()
        self._queue(lambda _: self.break_off(), b"")

    def break_off(self):
        """Loses what is under way. Both ends learn that the connection is gone."""
        self._is_broken = True
        self._under_way.clear()
        self.end("the connection closed")
        if self._hub_link and self._hub_link.is_open and self._network.on_lost:
            self._hub_link.abort()
            self._network.on_lost(self._hub_link, "its agent's connection closed")

    def deliver(self):
        while self._under_way and not self._cable.is_cut:
            receive, frame = self._under_way.popleft()
            receive(frame)

    def _queue(self, receive, frame):
        if not self._is_broken:
            self._under_way.append((receive, frame))
            self._loop.call_soon(self.deliver)

    def _to_hub(self, frame):
        if not (self._hub_link and self._hub_link.is_open):
            self._hub_link = Link(partial(self._queue, self._to_agent))
        for _ in range(2 if self._cable.repeats and frame.startswith(self._cable.repeats) else 1):
            self._network.on_frame(self._hub_link, frame)

    def _to_agent(self, frame):
        if self.link.is_open:
            self._on_frame(frame)


class Cable:
    """One node's way to the hub."""

    def __init__(self, network, time):
        self.network, self._time = network, time
        self.is_cut = False
        self.repeats = ()  # The hub gets frames that begin so twice.
        self._pipes = []

    async def connect(self, timeout, on_frame):
        if self.is_cut or not self.network.on_frame:
            raise UnreachableError("memory:1 (no answer)")
        self._pipes.append(pipe := Pipe(self, on_frame))
        self.network.pipes.append(pipe)
        return Route("127.0.0.1", "127.0.0.1", 1), pipe

    def partition(self):
        """Frames wait, and neither end is told."""
        self.is_cut = True

    def heal(self):
        """The frames that waited arrive, late."""
        self.is_cut = False
        self._time.call(lambda: [pipe.deliver() for pipe in self._pipes])

    def reset(self):
        """The frames that waited are dropped with their connections."""
        pipes, self._pipes = self._pipes, []
        self._time.call(lambda: [pipe.break_off() for pipe in pipes])


class Shepherd(Runner):
    """Keeps the `Runner`'s promises about parts that run until the test ends them."""

    def __init__(self, state, time):
        super().__init__()
        self.starts = Counter()  # by part
        self.launches = {}  # of the parts that run
        self.reports = {}  # by part, until it is forgotten
        self.limits = {}  # the latest seconds, by part
        self.signals = []  # that it has sent
        self.files = {}  # users' texts, by path
        self._state, self._time = state, time
        self._report = None
        self._lease_ends = 0

    def working(self):
        """The parts that run and are not frozen."""
        has_lease = self._time.clock.uptime() < self._lease_ends
        return [key for key, each in self.launches.items() if has_lease or not each.is_leased]

    def write(self, key, data):
        spool = Path(f"{spool_stem(self._state, key)}.stdout")
        spool.parent.mkdir(exist_ok=True)
        with spool.open("ab") as file:
            file.write(data)

    def end(self, key, status=0):
        if self.launches.pop(key, None):
            self.say(PartEnded(key, self._time.clock.wall(), status))

    async def open(self, report, *, waits=False):
        self._report = report

    async def close(self):
        self._report = None

    def launch(self, launch):
        self.starts[launch.key] += 1
        self.launches[launch.key] = launch
        self.say(PartStarted(launch.key, self._time.clock.wall()))

    def inherited(self):
        return list(self.reports)

    def adopt(self, part, launch, started):
        if part in self.reports:
            for report in self.reports[part]:
                self._time.loop.call_soon(self._send, report)
        elif launch:
            self.launch(launch)
        else:
            self.say(PartFailed(part, self._time.clock.wall(), "lost", "it is not on record"))
            self.say(PartEnded(part, self._time.clock.wall(), None))

    def stop(self, part, how=USUAL_HALT):
        # A frozen part is killed at once, or it would go on when it thaws.
        seconds = STOPPING if part in self.working() else 0
        self._time.loop.call_later(seconds, self.end, part, int(signal.SIGTERM))

    def set_limit(self, part, limit):
        self.limits[part] = limit.seconds

    async def signal(self, deliveries):
        self.signals += [each.signal for each in deliveries if each.signal]
        return {}

    def forget(self, part):
        self.reports.pop(part, None)

    def renew_lease(self, until):
        self._lease_ends = until

    async def read(self, hostfile, uid):
        await asyncio.sleep(1)
        return self.files[hostfile]

    async def empty_files(self, uid, paths):
        self.files |= dict.fromkeys(paths, "")

    def say(self, report):
        self.reports.setdefault(report.part, []).append(report)
        self._time.loop.call_soon(self._send, report)

    def _send(self, report):
        if self._report:
            self._report(report)


class Machine:
    """A node: its cable, its shepherd and, between `start` and `stop`, its agent."""

    def __init__(self, fleet, name, shepherd=Shepherd, **options):
        self.name, self._fleet, self._options = name, fleet, AgentOptions(**options)
        self.state = fleet.state.with_name(name)
        self.state.mkdir()
        self.cable = Cable(fleet.network, fleet.time)
        self.shepherd = shepherd(self.state, fleet.time)
        self.agent = None

    @property
    def why_down(self):
        """None if it is up."""
        resources = self._fleet.core.scheduler.resources
        return resources.down.get(resources.cluster.rank_of(self.name))

    def start(self):
        self.agent = self._fleet.time.start(self._serve())
        self._fleet.time.advance(0.01)
        return self

    def stop(self):
        self.agent.cancel()
        self._fleet.run(asyncio.wait([self.agent]))
        if not self.agent.cancelled():
            self.agent.result()

    async def _serve(self):
        clock, home = self._fleet.time.clock, NodeHome(self.state, self.state, self.name)
        role, node = NodeRole(is_rehearsal=True), Node(self.name, 0, FOUR_CORES)
        runtime = NodeRuntime(self._options, role, FOUR_CORES, home, clock, runner=self.shepherd)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")
            tasks = TaskSocket(listener, self.state / "skerry.sock")
            return await Agent(self._options, node, runtime, tasks, clock).run(self.cable.connect)


class MemoryFleet(Rig):
    """The daemon is a head, so jobs run only on the machines that `join`."""

    def __init__(self, directory, **options):
        timeouts = {"node_timeout": TIMEOUT, "node_grace": GRACE}
        given = {"topology": None, "head": True, "agents": Network.address} | timeouts | options
        super().__init__(directory, **given)
        self.network = Network()
        self.listen = self.network.listen
        self._machines = ExitStack()

    def __exit__(self, *_):
        try:
            self._machines.close()
        finally:
            super().__exit__()

    def join(self, name, **options):
        machine = Machine(self, name, **options)
        self._machines.callback(machine.stop)
        return machine.start()

    def stdout(self, job):
        path = kept_path(self.state, job, "stdout")
        return path.read_bytes() if path.exists() else b""
