"""The daemon's Runner once it has agents: each part goes by its rank to its own node.

A job that stays on the daemon's own nodes is passed straight on. Of any other, even the part that
runs here is spooled, so that its output file has a single writer.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from pydantic import TypeAdapter

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.fleet import launch_codec
from skerry.scheduler.fleet.hub.output import Receipts
from skerry.scheduler.fleet.hub.registry import NodeRegistry
from skerry.scheduler.fleet.hub.remote_node import Part, RemoteNode
from skerry.scheduler.fleet.protocol import ProtocolError, checked
from skerry.scheduler.fleet.spool import SpoolSender
from skerry.scheduler.model.events import PartEnded, PartFailed, PartKey, PartNoted, Report
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.parts import USUAL_HALT, Halt, Launch, Lines, Live, NodeLaunch
from skerry.scheduler.model.views.nodes import Enforcement
from skerry.scheduler.node.accounts import account
from skerry.scheduler.node.launch import output, truncation
from skerry.scheduler.node.launch.plan import lasting_files
from skerry.scheduler.node.launch.ranks import hostfile_path
from skerry.scheduler.node.launch.split import split, without_hostfile
from skerry.scheduler.node.local import ERRAND_SECONDS, LocalRunner
from skerry.scheduler.node.shepherd.output import Dropped, Limit
from skerry.scheduler.options import Options

_INSPECT_SECONDS = 8.0  # the node may wait 3 for its shepherd, and 3 for its GPUs
_ASK_AGAIN_SECONDS = 0.5
_MOST_STAND_INS = 2  # agents that are asked for a file which may be on no node but another
_OF_THE_NODE = ("exec", "lost", "oom")  # failures that another node might not have had


class Router:
    def __init__(
        self,
        local: LocalRunner,
        roll: NodeRegistry,
        jobs: Mapping[int, Job],
        state: Path,
        options: Options,
    ) -> None:
        self._local, self._roll, self._members = local, roll, roll.by_rank
        self._jobs, self._kept_limit, self._is_head = jobs, options.max_output, options.head
        self._receipts = Receipts(state)
        self._shipper = SpoolSender(state, self._keep_own_output)
        self._documents = launch_codec.Documents()
        self._own_parts: dict[PartKey, Part] = {}  # those that are spooled
        self._staged: dict[PartKey, asyncio.Task[None]] = {}  # that no node has been told to start
        self._pairs: tuple[object, orjson.Fragment] = None, orjson.Fragment(b"{}")
        self._live: TypeAdapter[Any] = TypeAdapter(list[tuple[PartKey, Live]])
        self._positions = TypeAdapter(list[int])
        self._loop = asyncio.get_running_loop()

    async def open(self, report: Callable[[Report], None]) -> None:
        self._report = report
        await self._local.open(self._hear_own)

    def launch(self, launch: Launch) -> None:
        if hostfile_path(launch) or (len(launch.hosts) > 1 and truncation.is_shared(launch)):
            self._staged |= dict.fromkeys(launch.keys, self._loop.create_task(self._stage(launch)))
        else:
            try:
                self._hand_out(self._split(launch))
            except SkerryError as error:
                self._fail(launch.keys, str(error))

    def adopt(self, parts: Sequence[PartKey], launch: Launch | None, started: float | None) -> None:
        shares = self._shares_to_adopt(launch) if launch else {}
        for key in parts:
            own = shares.get(key.rank)
            if own and not own.is_spooled:
                self._local.adopt(key, own, started)
                continue
            # One node's start says nothing of another's. Each shepherd's journal will tell.
            may_start = own is not None and (started is None or own.layout.nodes > 1)
            part = self._add(key, own, may_start=may_start)
            if key.rank not in self._members:
                self._local.adopt(key, own if part.may_start else None, None)

    def adopted(self) -> None:
        remote = (key for member in self._members.values() for key in member.parts)
        self._receipts.keep_only({*self._own_parts, *remote})
        self._shipper.discard_all_but(self._own_parts)
        self._local.adopted()

    def stop(self, part: PartKey, how: Halt = USUAL_HALT) -> None:
        if staging := self._staged.pop(part, None):
            staging.cancel()
            self._loop.call_soon(self._report, PartEnded(part, time.time(), None))
        elif (member := self._members.get(part.rank)) is None:
            self._local.stop(part, how)
        elif part in member.parts:
            member.parts[part].halt = how
            member.send("stop", part, how)

    def warn(self, part: PartKey, number: int) -> None:
        if (member := self._members.get(part.rank)) is None:
            self._local.warn(part, number)
        elif part in member.parts:
            member.send("warn", part, number)

    def forget(self, part: PartKey) -> None:
        self._receipts.forget(part)
        if staging := self._staged.pop(part, None):
            staging.cancel()
        elif (member := self._members.get(part.rank)) is None:
            self._local.forget(part)
            if self._own_parts.pop(part, None):
                self._shipper.discard(part)
        elif member.parts.pop(part, None):
            member.send("forget", part)

    def pass_barrier(self, part: PartKey, number: int, pairs: dict[str, str]) -> None:
        if (member := self._members.get(part.rank)) is None:
            self._local.pass_barrier(part, number, pairs)
        elif part in member.parts:
            if self._pairs[0] is not pairs:
                self._pairs = pairs, orjson.Fragment(orjson.dumps(pairs))
            member.parts[part].passed = number, self._pairs[1]
            member.send("pass", part, number, self._pairs[1])

    async def empty_files(self, rank: int, uid: int, paths: Sequence[str]) -> None:
        if (member := self._members.get(rank)) is None:
            await self._local.empty_files(rank, uid, paths)
        while member and self._members.get(rank) is member and not member.is_lost:
            link = member.link
            with contextlib.suppress(SkerryError):
                await member.ask("empty", launch_codec.user_of(uid), paths, seconds=None)
            if link and link is member.link:  # It has answered, or refused.
                return
            await asyncio.sleep(_ASK_AGAIN_SECONDS)

    async def append_lines(self, rank: int | None, lines: Lines) -> None:
        for member in self._writers(rank, lines):
            failed = await self._append_on(member, lines)
            left = [file for position, file in enumerate(lines.files) if position in failed]
            if not left:
                return
            lines = lines._replace(files=left)

    async def inspect(self, jobs: Collection[int] | None = None) -> dict[PartKey, Live]:
        questions = [
            self._inspect(member, keys)
            for member in self._members.values()
            if (keys := [key for key in member.parts if jobs is None or key.job in jobs])
        ]
        answers = await asyncio.gather(self._local.inspect(jobs), *questions)
        return {key: live for answer in answers for key, live in answer.items()}

    def enforcement(self) -> Enforcement:
        return self._local.enforcement()

    async def close(self) -> None:
        for staging in self._staged.values():
            staging.cancel()
        await self._local.close()
        self._shipper.reset()
        self._receipts.close()

    def brief(self, member: RemoteNode, running: Collection[PartKey]) -> None:
        """Tells an agent, at the start of its session, all that it may have missed."""
        for key, part in member.parts.items():
            order = self._order(part)
            may_start = part.may_start and not part.halt
            offsets = self._receipts.offsets(key)
            member.send("adopt", key, offsets, order, may_start, data=self._document(part))
            if part.halt:
                member.send("stop", key, part.halt)
            if part.passed:
                member.send("pass", key, *part.passed)
        unclaimed = (key for key in running if key not in member.parts)
        member.send("adopted", [key for key in unclaimed if not self._local.is_recorded(key)])

    def hear(self, member: RemoteNode, report: Report) -> None:
        """An agent is believed only about its own parts."""
        if part := member.parts.get(report.part):
            self._pass_on(part, report, member.name)

    def keep_output(
        self, member: RemoteNode, key: PartKey, stream: int, at: int, data: bytes
    ) -> None:
        if (part := member.parts.get(key)) and not part.has_ended:
            if at != self._receipts.offsets(key)[stream]:
                raise ProtocolError("it sent output out of order")
            self._keep(key, part, stream, data)
        member.send("credit", len(data))

    def _split(self, launch: Launch, hostfile: str = "") -> list[NodeLaunch]:
        if launch.allocation.grants[-1].rank not in self._members:  # Agents' ranks come last.
            return split(launch, hostfile)
        launches = split(self._with_addresses(launch), hostfile)
        return [each._replace(is_spooled=True, max_output=self._kept_limit) for each in launches]

    def _with_addresses(self, launch: Launch) -> Launch:
        hosts = []
        for grant, host in zip(launch.allocation.grants, launch.hosts, strict=True):
            member = self._members.get(grant.rank)
            address = member.row.address if member else ""
            hosts.append(host._replace(address=address or self._roll.own_address))
        return launch._replace(hosts=tuple(hosts))

    def _shares_to_adopt(self, launch: Launch) -> dict[int, NodeLaunch]:
        """By rank. Without its hostfile a job is only taken back as far as it has started."""
        if len(launch.hosts) == 1:
            launch = without_hostfile(launch)
        elif hostfile_path(launch):
            return {}
        elif truncation.is_shared(launch):
            launch = launch._replace(appends=output.STREAMS)
        with contextlib.suppress(SkerryError):
            return {each.key.rank: each for each in self._split(launch)}
        return {}

    async def _stage(self, launch: Launch) -> None:
        try:
            path = hostfile_path(launch)
            shares = self._split(launch, await self._local.read(path, launch.uid) if path else "")
            if len(shares) > 1 and truncation.is_shared(launch):
                await asyncio.gather(*map(self._truncate, shares))
                shares = [each._replace(appends=output.STREAMS) for each in shares]
        except SkerryError as error:
            self._fail(launch.keys, str(error))
        else:
            self._hand_out(shares)
        for key in launch.keys:
            del self._staged[key]

    async def _truncate(self, share: NodeLaunch) -> None:
        if paths := lasting_files(share, truncation.due(share)):
            await self.empty_files(share.key.rank, share.uid, list(paths))

    def _writers(self, rank: int | None, lines: Lines) -> Iterator[RemoteNode | None]:
        """The nodes to try, in order. None is the daemon's own."""
        others = (one for one in self._members.values() if one.link and one.rank != rank)
        if rank in self._members:
            yield self._members[rank]
        if not self._is_head:
            yield None
        yield from list(islice(others, _MOST_STAND_INS))
        # No job runs on a head, so other users must not get to write as its account.
        if self._is_head and (not os.geteuid() or lines.user == account(lines.uid)[0]):
            yield None

    async def _append_on(self, member: RemoteNode | None, lines: Lines) -> Container[object]:
        if member is None:
            return await self._local.append(lines)
        question = "append", launch_codec.user_of(lines.uid), lines.group, lines.umask, lines.files
        with contextlib.suppress(SkerryError):
            answer = await member.ask(*question, seconds=2 * ERRAND_SECONDS)
            return set(checked(self._positions, answer, "answer"))
        return range(len(lines.files))

    def _hand_out(self, launches: Sequence[NodeLaunch]) -> None:
        for launch in launches:
            key = launch.key
            if not launch.is_spooled:
                self._local.launch(launch)
                continue
            part = self._add(key, launch, may_start=True)
            if member := self._members.get(key.rank):
                member.send("launch", key, self._order(part), data=self._document(part))
            else:
                self._local.launch(launch)

    def _add(self, key: PartKey, launch: NodeLaunch | None, *, may_start: bool) -> Part:
        member = self._members.get(key.rank)
        most = self._kept_limit
        limit = output.kept_limit(launch.jobspec, most) if launch else Limit(most, False)
        digest = self._roll.digest_for(member, launch.host.inventory) if member and launch else ""
        is_leased = member is not None and _must_not_linger(self._jobs.get(key.job), self._jobs)
        if launch and is_leased:
            launch = launch._replace(is_leased=True)
        part = Part(launch, digest, may_start, limit, is_leased)
        if member:
            member.parts[key] = part
        else:
            self._own_parts[key] = part
            self._shipper.follow(key, self._receipts.offsets(key))
        return part

    def _order(self, part: Part) -> orjson.Fragment | None:
        return launch_codec.write(part.launch, part.digest) if part.launch else None

    def _document(self, part: Part) -> bytes:
        return self._documents.of(part.launch.jobspec) if part.launch else b""

    def _fail(self, keys: Sequence[PartKey], why: str) -> None:
        now = time.time()
        self._loop.call_soon(self._report, PartFailed(keys[0], now, "exec", why))
        for key in keys:
            self._loop.call_soon(self._report, PartEnded(key, now, None))

    def _hear_own(self, report: Report) -> None:
        part = self._own_parts.get(report.part)
        if part is None:
            self._report(report)
            return
        name = part.launch.host.name if part.launch else ""
        if isinstance(report, PartEnded):
            self._shipper.finish(report.part, partial(self._pass_on, part, report, name))
        else:
            self._pass_on(part, report, name)

    def _pass_on(self, part: Part, report: Report, node: str) -> None:
        if part.has_ended:
            return
        if isinstance(report, PartEnded):
            part.has_ended = True
            if not any(dropped.is_loss for dropped in part.dropped):
                for dropped in self._receipts.missing(report.part, report.spooled, part.kept_limit):
                    self._tell_of(report.part, part, dropped)
        elif isinstance(report, PartFailed) and report.type in _OF_THE_NODE and node:
            report = replace(report, note=f"on {node}, {report.note}")
        part.may_start = False
        self._report(report)

    def _keep_own_output(self, key: PartKey, stream: int, _: int, data: bytes) -> None:
        self._keep(key, self._own_parts[key], stream, data)
        self._loop.call_soon(self._shipper.credit, len(data))

    def _keep(self, key: PartKey, part: Part, stream: int, data: bytes) -> None:
        if dropped := self._receipts.append(key, stream, data, part.kept_limit):
            self._tell_of(key, part, dropped)

    def _tell_of(self, key: PartKey, part: Part, dropped: Dropped) -> None:
        if dropped not in part.dropped:
            part.dropped.add(dropped)
            self._report(PartNoted(key, *dropped))  # At once, or a restart would forget the gap.

    async def _inspect(self, member: RemoteNode, keys: list[PartKey]) -> dict[PartKey, Live]:
        try:
            answer = await member.ask("inspect", keys, seconds=_INSPECT_SECONDS)
            return {key: live for key, live in checked(self._live, answer, "answer") if key in keys}
        except SkerryError:
            return {}


def _must_not_linger(job: Job | None, jobs: Mapping[int, Job]) -> bool:
    """Whether giving it up may start it anew elsewhere, or frees something beyond its nodes."""
    while job is not None:
        terms = job.attributes
        may_run_again = job.retried < terms.retry.times or terms.preemptible_after is not None
        if may_run_again or (job.allocation and job.allocation.pools):
            return True
        job = jobs.get(terms.parent)
    return False
