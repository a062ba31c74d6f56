"""Takes whole jobs from the daemon, and sends each part to its node. Reports come back this way.

A job that stays on the daemon's machine writes its kept output itself. Of any other job, even the
part that runs here is spooled, so that the file has a single writer.
"""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from socket import socket
from typing import TypeVar

from msgspec import Raw
from msgspec.structs import replace

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import protocol
from skerry.scheduler.fleet.hub import nodes
from skerry.scheduler.fleet.hub.membership import NodeRegistry
from skerry.scheduler.fleet.hub.output import OutputCollector
from skerry.scheduler.fleet.protocol import Request, User
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.events import (
    PartEnded,
    PartFailed,
    PartKey,
    PartReturned,
    Report,
    open_parts,
)
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.parts import (
    Delivery,
    Halt,
    HeldGpus,
    Host,
    Launch,
    Lines,
    Live,
    Miss,
    NodeLaunch,
    TimeLimit,
)
from skerry.scheduler.node.accounts import account
from skerry.scheduler.node.launch import layout, output
from skerry.scheduler.node.launch.layout import hostfile_path, split
from skerry.scheduler.node.runtime import NodeRuntime
from skerry.scheduler.node.shepherd.channel import Call
from skerry.scheduler.node.shepherd.output import Limit

_ASK_AGAIN_SECONDS = 0.5
_PARTS_AT_ONCE = 128  # Each is a message, which takes some 50 µs to make.
_SLICE_SECONDS = 0.002  # short, since the turn that has started a wide job was long already
_MOST_STAND_INS = 2  # agents that are asked for a file which may be on no node but another

T = TypeVar("T")
Prepare = Callable[[], Awaitable[Launch]]


class Router:
    """Routes by rank. Methods that are not async return at once, and never call `report`."""

    def __init__(
        self,
        runtime: NodeRuntime,
        registry: NodeRegistry,
        jobs: Mapping[int, Job],
        max_output: int,
        clock: Clock,
    ) -> None:
        own = registry.own.nodes
        ranks = range(0 if runtime.role.is_head else len(own))
        self.local = nodes.LocalNode(own[0].name, ranks, runtime)
        self.output = OutputCollector(runtime.state)
        self._runtime, self._registry, self._jobs = runtime, registry, jobs
        self._max_output, self.clock = max_output, clock
        # Where no task is run, no agent is needed to hold a grant.
        self._remote = registry.by_rank if runtime.role.runs_tasks else {}
        self._staged: dict[PartKey, asyncio.Task[None]] = {}  # that no node has been told to start
        self._staged_limits: dict[PartKey, TimeLimit] = {}  # that are to follow those launches
        self._pairs = nodes.LastEncoded()
        self._loop = asyncio.get_running_loop()

    async def open(self, report: Callable[[Report], None]) -> None:
        self._report = self.output.report = report
        await self._runtime.open(self.output.on_report)

    def drop_staged(self) -> None:
        """Leave the launches that no node has been told of to the next daemon."""
        for staging in self._staged.values():
            staging.cancel()

    async def close(self) -> None:
        """Leave jobs running."""
        await self._runtime.close()
        self.output.close()

    def launch(self, launch: Launch, prepare: Prepare | None = None) -> None:
        """Start the job's parts. `prepare` is awaited first, and returns the launch anew."""
        needs_files = hostfile_path(launch) or output.shares_files(launch)
        if prepare or needs_files or len(launch.hosts) > _PARTS_AT_ONCE:
            staging = self._loop.create_task(self._stage(launch, prepare))
            self._staged |= dict.fromkeys(launch.keys, staging)
            return
        try:
            self._start(self._split(launch))
        except SkerryError as error:
            self._fail(launch, error)

    def hand_over(self, launch: Launch, after: PartKey) -> None:
        """Send a successor to its predecessor's node. One that needs more is simply returned."""
        launches = []
        with contextlib.suppress(SkerryError):
            launches = [] if hostfile_path(launch) else self._split(launch)
        for each in launches:
            if each.is_spooled:
                self._collect_output(each.key, each)
            self._node(after.rank).hand_over(each, after, self.output.on_report)
        if not launches:
            self._loop.call_soon(self._report, PartReturned(launch.keys[0]))

    def recall(self, part: PartKey) -> None:
        self._node(part.rank).order(protocol.Recall(part))

    def reclaim(self, part: PartKey) -> None:
        """Ask what has become of a successor that an earlier daemon handed over."""
        if part.rank in self._remote:
            self._collect_output(part, None)
        unheard = nodes.Part(None, None, self._is_leased(part), is_successor=True)
        self._node(part.rank).adopt(part, unheard)

    async def reread_hostfiles(self, launches: Iterable[Launch]) -> dict[int, str]:
        """Return, by job, the hostfiles without which `adopt` could not start those launches."""
        # A file may have changed, so it must not number the rest of a job of which a part began.
        begun = {job for job, *_ in self._runtime.runner.inherited()}
        texts = {}

        async def read(launch: Launch) -> None:
            with contextlib.suppress(SkerryError):
                texts[launch.job] = await self._read_hostfile(launch)

        wide = (each for each in launches if len(each.hosts) > 1 and hostfile_path(each))
        await asyncio.gather(*(read(each) for each in wide if each.job not in begun))
        return texts

    def adopt(
        self,
        parts: Sequence[PartKey],
        launch: Launch | None,
        hostfile: str | None,
        started: float | None,
        gpus: Mapping[int, HeldGpus],
    ) -> None:
        """Take back the parts of one job that an earlier daemon committed to.

        A part that certainly never started is started now, if `launch` is given. `started` is the
        job's start on record, and `gpus` are those that it holds, by rank.
        """
        launches = self._split_to_adopt(launch, hostfile) if launch else {}
        for key in parts:
            own, node = launches.get(key.rank), self._node(key.rank)
            may_be_spooled = own.is_spooled if own else bool(self._remote)
            if may_be_spooled:
                self._collect_output(key, own)
            # One machine's start says nothing of another's. Each shepherd's journal will tell.
            since = None if own and own.is_spooled and own.layout.nodes > 1 else started
            node.adopt(key, nodes.Part(own, gpus.get(key.rank), self._is_leased(key), since))

    def adopted(self) -> None:
        """Note that every job has been adopted. Whatever else is left here is stale."""
        self.output.discard_stale()
        self._runtime.runner.adopted()

    def stop(self, part: PartKey, how: Halt) -> None:
        if staging := self._staged.pop(part, None):
            staging.cancel()
            self._loop.call_soon(self._report, PartEnded(part, self.clock.wall(), None))
        else:
            self._node(part.rank).order(protocol.Stop(part, how))

    def warn(self, part: PartKey, number: int) -> None:
        """Pass an instance's warning signal on, if the part runs and can be reached now."""
        self._node(part.rank).order(protocol.Warn(part, number))

    def set_limit(self, part: PartKey, limit: TimeLimit) -> None:
        """Give the part another time limit, now or when its node is next reached."""
        if part in self._staged:
            self._staged_limits[part] = limit
        else:
            self._node(part.rank).order(protocol.SetLimit(part, limit))

    async def signal(self, deliveries: Iterable[Delivery]) -> dict[PartKey, Miss]:
        """Make the deliveries, and return why, for each part that has not got its signal."""
        misses: dict[PartKey, Miss] = {}
        by_node: dict[nodes.NodeHandle, dict[PartKey, Delivery]] = defaultdict(dict)

        async def ask(node: nodes.NodeHandle, own: Mapping[PartKey, Delivery]) -> None:
            failure: Miss = "silent" if node.session else "down"
            try:
                answer = await node.ask(protocol.SendSignals(list(own.values())))
                misses.update((part, miss) for part, miss in answer if part in own)
            except SkerryError:
                misses.update(dict.fromkeys(own, failure))

        async for each in TimeSlice().paced(deliveries):
            if each.part in self._staged:
                misses[each.part] = "starting"
            else:
                by_node[self._node(each.part.rank)][each.part] = each
        async with asyncio.TaskGroup() as asking:
            for number, (node, own) in enumerate(by_node.items(), 1):
                asking.create_task(ask(node, own))
                if not number % _PARTS_AT_ONCE:
                    await asyncio.sleep(0)
        return misses

    def pass_barrier(self, part: PartKey, number: int, pairs: dict[str, str]) -> None:
        self._node(part.rank).order(protocol.PassBarrier(part, number, Raw(self._pairs.of(pairs))))

    def forget(self, part: PartKey) -> None:
        if part in self._staged:
            self._staged.pop(part).cancel()
        if self._staged_limits:
            self._staged_limits.pop(part, None)
        self._remote.get(part.rank, self.local).forget(part)
        if part in self.output.parts:
            self.output.forget(part)

    def put_through(self, call: Call, peer: socket) -> bool:
        """Lead the socket to a console, or close it. Return whether the node can be reached."""
        node = self._node(PartKey(*call.key).rank)
        node.put_through(call, peer)
        return bool(node.session)

    async def empty_files(self, rank: int, uid: int, paths: Sequence[str]) -> None:
        """Empty them as that node sees them, and as that user. Faults show at the launch."""
        with contextlib.suppress(SkerryError):
            await self._ask_until_answered(rank, protocol.EmptyFiles(User.of(uid), paths))

    async def append_lines(self, rank: int | None, lines: Lines) -> None:
        """Append them on that node, or else on any that can. What none can write is left out."""
        for node in self._writers(rank, lines):
            with contextlib.suppress(SkerryError):
                failed = set(await node.ask(protocol.AppendLines(User.of(lines.uid), lines)))
                lines = lines._replace(files=[f for n, f in enumerate(lines.files) if n in failed])
            if not lines.files:
                return

    async def inspect(self, job: int) -> dict[PartKey, Live]:
        """Return the job's running parts, less those whose nodes do not answer in time."""

        async def ask(node: nodes.NodeHandle) -> dict[PartKey, Live]:
            with contextlib.suppress(SkerryError):
                parts = await node.ask(protocol.Inspect(job))
                return {k: live for k, live in parts if k in keys and self._node(k.rank) is node}
            return {}

        keys = set(open_parts(self._jobs[job])) if job in self._jobs else set()
        answers = await asyncio.gather(*map(ask, {self._node(key.rank) for key in keys}))
        return {key: live for answer in answers for key, live in answer.items()}

    async def _ask_until_answered(self, rank: int, request: Request[T]) -> T:
        """Ask again in each new session. Raises SkerryError if the node refuses, or is gone."""
        node = self._node(rank)
        while True:
            session = node.session
            try:
                return await node.ask(request)
            except SkerryError:
                is_gone = node.is_lost or self._node(rank) is not node
                if is_gone or (session and session is node.session):
                    raise
            await asyncio.sleep(_ASK_AGAIN_SECONDS)

    def _node(self, rank: int) -> nodes.NodeHandle:
        return self._remote.get(rank, self.local)

    def _split(self, launch: Launch, hostfile: str = "") -> list[NodeLaunch]:
        grants = launch.allocation.grants
        if grants[-1].rank not in self._remote:  # Agents' ranks come last.
            return split(launch, hostfile)
        own, held = self._registry.own_address, zip(grants, launch.hosts, strict=True)
        hosts = [Host(h.name, h.inventory, self._node(g.rank).address or own) for g, h in held]
        most = self._max_output
        return [
            replace(each, is_spooled=True, is_leased=self._is_leased(each.key), max_output=most)
            for each in split(replace(launch, hosts=tuple(hosts)), hostfile)
        ]

    def _split_to_adopt(self, launch: Launch, hostfile: str | None) -> dict[int, NodeLaunch]:
        """Return, by rank, the launches that need nothing to be done first."""
        if len(launch.hosts) == 1:  # whose tasks a hostfile cannot number otherwise
            launch = layout.without_hostfile(launch)
        elif hostfile is None and hostfile_path(launch):
            return {}
        elif output.shares_files(launch):  # to which other nodes may be writing already
            launch = replace(launch, appends=output.STREAMS)
        with contextlib.suppress(SkerryError):
            return {each.key.rank: each for each in self._split(launch, hostfile or "")}
        return {}

    async def _stage(self, launch: Launch, prepare: Prepare | None) -> None:
        """Read the job's hostfile and empty the files that its nodes share, and start it."""
        launch = await prepare() if prepare else launch
        try:
            launches = self._split(launch, await self._read_hostfile(launch))
            if output.shares_files(launch):
                await self._empty_shared_files(launches, launch.uid)
                launches = [replace(each, appends=output.STREAMS) for each in launches]
        except SkerryError as error:
            self._fail(launch, error)
            for key in launch.keys:
                del self._staged[key]
            return
        async for some in TimeSlice(_SLICE_SECONDS).batches(launches, _PARTS_AT_ONCE):
            self._start(some)
            for each in some:
                del self._staged[each.key]
                if limit := self._staged_limits.pop(each.key, None):
                    self.set_limit(each.key, limit)

    async def _read_hostfile(self, launch: Launch) -> str:
        """Return its text: from the job's node, or from the daemon's if the job has several."""
        if not (path := hostfile_path(launch)):
            return ""
        first, *others = launch.keys
        request = protocol.ReadFile(User.of(launch.uid), path)
        return await self._ask_until_answered(nodes.OWN_RANK if others else first.rank, request)

    async def _empty_shared_files(self, launches: Collection[NodeLaunch], uid: int) -> None:
        paths: dict[int, set[str]] = defaultdict(set)  # one errand for each machine
        for each in launches:
            due = output.lasting_files(each, output.streams_to_empty(each))
            paths[self._node(each.key.rank).rank] |= due
        await asyncio.gather(*(self.empty_files(r, uid, [*own]) for r, own in paths.items() if own))

    def _start(self, launches: Collection[NodeLaunch]) -> None:
        for each in launches:
            if each.is_spooled:
                self._collect_output(each.key, each)
            self._remote.get(each.key.rank, self.local).launch(each)

    def _fail(self, launch: Launch, error: SkerryError) -> None:
        keys, now = launch.keys, self.clock.wall()
        self._loop.call_soon(self._report, PartFailed(keys[0], now, "exec", str(error)))
        for key in keys:
            self._loop.call_soon(self._report, PartEnded(key, now, None))

    def _collect_output(self, key: PartKey, launch: NodeLaunch | None) -> None:
        most = self._max_output
        limit = output.kept_limit(launch.jobspec, most) if launch else Limit(most, False)
        remote = self._remote.get(key.rank)
        node = launch.host.name if launch else remote.name if remote else None
        self.output.expect(key, limit, node, is_here=not remote)

    def _is_leased(self, part: PartKey) -> bool:
        """Whether giving the part up may start it anew elsewhere, or frees more than its node."""
        # The daemon's own node is never out of touch with it.
        job = self._jobs.get(part.job) if part.rank in self._remote else None
        while job is not None:
            asked = job.attributes
            may_run_again = job.retried < asked.retry.times or asked.preemptible_after is not None
            if may_run_again or (job.allocation and job.allocation.pools):
                return True
            job = self._jobs.get(asked.parent)
        return False

    def _writers(self, rank: int | None, lines: Lines) -> Iterator[nodes.NodeHandle]:
        """Yield the nodes that may append to a job's file, the likeliest first."""
        is_head = self._runtime.role.is_head
        if rank is not None and rank in self._remote:
            yield self._remote[rank]
        if not is_head:
            yield self.local
        others = (node for node in self._remote.values() if node.session and node.rank != rank)
        yield from list(islice(others, _MOST_STAND_INS))
        # No job runs on a head, so other users must not get to write as its account.
        if is_head and (not os.geteuid() or lines.user == account(lines.uid)[0]):
            yield self.local
