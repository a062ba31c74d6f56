"""Runs parts on this machine: plans each launch, and passes it to a shepherd of the pool.

Parts that run here without being on the daemon's record are *strangers*. They are left to finish,
and meanwhile the node starts nothing, since nobody knows what they hold.
"""

import asyncio
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial, wraps
from math import inf
from pathlib import Path
from socket import socket
from typing import Concatenate, ParamSpec

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model import events, parts
from skerry.scheduler.model.events import FailureType, PartKey, Report
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.job import USUAL_GRACE
from skerry.scheduler.model.parts import USUAL_HALT, Containment, Halt, Lines, Live, NodeLaunch
from skerry.scheduler.model.views.nodes import Enforcement
from skerry.scheduler.node.accounts import account, other_user
from skerry.scheduler.node.client import Place, ShepherdClient, ShepherdPool, silence_of
from skerry.scheduler.node.launch.containment import Enforcer
from skerry.scheduler.node.launch.output import KEPT_LIMIT
from skerry.scheduler.node.launch.plan import LaunchHook, PlanSettings, plan_for
from skerry.scheduler.node.runner import Runner
from skerry.scheduler.node.shepherd import linux, protocol
from skerry.scheduler.node.shepherd.channel import Call
from skerry.scheduler.node.shepherd.protocol import Plan
from skerry.scheduler.node.shepherd.switchboard import refuse

_ANSWER_SECONDS = 3.0
ERRAND_SECONDS = 20.0  # then a file is taken to be out of reach

_P = ParamSpec("_P")


def _once_open(
    method: Callable[Concatenate["LocalRunner", _P], None],
) -> Callable[Concatenate["LocalRunner", _P], None]:
    """Put calls off until every shepherd has said what it has, and so which is to be told."""

    @wraps(method)
    def call(self: "LocalRunner", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        if self._backlog is None:
            method(self, *args, **kwargs)
        else:
            self._backlog.append(partial(method, self, *args, **kwargs))

    return call


class LocalRunner(Runner):
    """The Runner for real processes.

    `grace` is the time between asking a job to stop and killing it, by default.
    `inventory` is this machine's, and tells `enforcement` which GPUs there are to hide.
    `on_trouble` is called when `trouble` or `strangers` may have changed.
    """

    def __init__(
        self,
        state_dir: Path,
        runtime_dir: Path,
        *,
        pinned: bool,
        lineage: str | None = None,
        containment: Containment = "off",
        inventory: Inventory | None = None,
        grace: float = USUAL_GRACE,
        kept_limit: int = KEPT_LIMIT,
        hooks: Sequence[LaunchHook] = (),
        shepherds: int | None = None,
        device_root: Path = Path("/"),
        is_recorded: Callable[[PartKey], bool] = lambda _: True,
        on_trouble: Callable[[], None] = lambda: None,
    ) -> None:
        state_dir = state_dir.resolve()
        self._settings = PlanSettings(state_dir, pinned, grace, kept_limit, hooks)
        super().__init__()
        self.is_recorded, self._on_trouble = is_recorded, on_trouble
        self._containment = containment
        self._contains = pinned and containment != "off"
        self._inventory, self._device_root = inventory, device_root
        lineage = lineage or os.urandom(8).hex()  # see shepherd/home.py
        first = Place(state_dir / "shepherd", runtime_dir.absolute(), self._contains, lineage)
        self._pool = ShepherdPool(first, shepherds, self._on_report, on_trouble)
        self._obstacle: str | None = None  # to its opening
        self._backlog: list[Callable[[], None]] | None = None

    async def open(self, report: Callable[[Report], None], *, waits: bool = False) -> None:
        self._report = report
        self._is_silent = asyncio.get_running_loop().create_future()
        opening = self._pool.start_task(self._open())
        try:
            await asyncio.wait([opening, self._is_silent], return_when=asyncio.FIRST_COMPLETED)
            if opening.done() or waits:
                await opening
                self._set_obstacle(None)
            else:
                self._backlog = []
                self._pool.start_task(self._catch_up(opening))
        except BaseException:
            await self.close()
            raise

    @property
    def trouble(self) -> str | None:
        if self._obstacle:
            return self._obstacle
        if self._pool.twins:
            return (
                f"process {min(self._pool.twins.values())} runs jobs on this machine from the same "
                "records; stop it, and then restart this one"
            )
        if count := len({key.job for key in self.strangers}):
            jobs = f"{count:,} jobs that the daemon has no record of still run"
            what = jobs if count > 1 else "a job that the daemon has no record of still runs"
            return f"{what} there; wait, or end what runs with `skerry undrain`"
        return next((client.trouble for client in self._pool.clients if client.trouble), None)

    @_once_open
    def launch(self, launch: NodeLaunch) -> None:
        plan = self._plan(launch)
        self._client_for(launch, plan).launch(launch.key, plan)

    def hand_over(self, launch: NodeLaunch, after: PartKey) -> None:
        key, plan = launch.key, self._plan(launch) if self._backlog is None else "it is not open"
        # Another shepherd than its predecessor's refuses it, and so gets the grant's next job.
        if isinstance(plan, str) or not self._client_for(launch, plan).hand_over(key, plan, after):
            self._return(key)

    def recall(self, part: PartKey) -> None:
        self._send(protocol.Recall(part))

    @_once_open
    def reclaim(self, part: PartKey) -> None:
        self._pool.client_to_adopt(part, is_successor=True).send(protocol.Reclaim(part))

    @_once_open
    def adopt(self, part: PartKey, launch: NodeLaunch | None, started: float | None) -> None:
        if part in self.strangers:
            self.strangers.remove(part)
            self._on_trouble()
        plan = self._plan(launch) if launch and started is None else None
        self._pool.client_to_adopt(part).send(protocol.Adopt(part, plan))

    def inherited(self) -> list[PartKey]:
        return [key for client in self._pool.clients for key in client.handshake.parts]

    @_once_open
    def adopted(self) -> None:
        for client in filter(lambda client: client.is_connected, self._pool.clients):
            ended = map(tuple, client.handshake.opened.ended)
            unclaimed = client.handshake.parts.difference(ended, client.parts)
            self.spare([key for key in unclaimed if not self.is_recorded(key)])
        self._pool.broadcast(protocol.Adopted())

    def spare(self, strangers: Collection[PartKey]) -> None:
        """Let the parts finish. A leased one is killed: another daemon may be about to run it."""
        for key in strangers:
            client = self._pool.client_to_adopt(key)
            client.send(protocol.Adopt(key, None))
            client.send(protocol.Disown(key))
        if not self.strangers.issuperset(strangers):
            self.strangers.update(strangers)
            self._on_trouble()

    @_once_open
    def clear(self) -> None:
        for key in self.strangers:
            self.stop(key)
        self._pool.broadcast(protocol.GiveUp())

    def renew_lease(self, until: float) -> None:
        """Set when the shepherds freeze the leased parts, whatever has become of this process."""
        self._pool.renewal = protocol.Renew(until)
        self._pool.broadcast(self._pool.renewal)

    def stop(self, part: PartKey, how: Halt = USUAL_HALT) -> None:
        self._send(protocol.Stop(part, how.signal, how.least_grace))

    def warn(self, part: PartKey, number: int) -> None:
        self._send(protocol.Warn(part, number))

    def set_limit(self, part: PartKey, limit: parts.TimeLimit) -> None:
        self._send(protocol.Limit(part, *limit))

    async def signal(self, deliveries: Sequence[parts.Delivery]) -> dict[PartKey, parts.Miss]:
        unknown: parts.Miss = "ended" if self._backlog is None else "down"
        misses = {each.part: unknown for each in deliveries}

        async def ask(client: ShepherdClient) -> None:
            own = [each for each in deliveries if each.part in client.parts]
            found: Sequence[parts.Miss | None]
            if client.handshake.is_outdated:
                found = ["outdated"] * len(own)
            elif not (own and client.is_connected):
                found = ["down"] * len(own)
            else:
                done = await client.ask(protocol.Signal(0, own), _ANSWER_SECONDS)
                found = (
                    done.misses if isinstance(done, protocol.Signaled) else ["silent"] * len(own)
                )
            for each, miss in zip(own, found, strict=True):
                if miss:
                    misses[each.part] = miss
                else:
                    misses.pop(each.part, None)

        await asyncio.gather(*map(ask, self._pool.clients))
        return misses

    def kill(self, part: PartKey, kind: FailureType, note: str) -> None:
        """Fail the part, with no grace. One that a shepherd of an older release has runs on."""
        self._send(protocol.Kill(part, kind, note))

    def forget(self, part: PartKey) -> None:
        self._send(protocol.Forget(part))

    def pass_barrier(self, part: PartKey, number: int, pairs: dict[str, str]) -> None:
        self._send(protocol.Pass(part, number, pairs))

    def put_through(self, call: Call, peer: socket) -> None:
        with peer:
            # Each is given it, as a console may have outlived its part. The others close theirs.
            for client in self._pool.clients:
                if not client.handshake.is_outdated:
                    client.put_through(call, peer)
                elif call.key in client.parts:
                    refuse(peer.fileno(), "the job was started by an earlier release")

    async def inspect(self, jobs: Collection[int] | None = None) -> dict[PartKey, Live]:
        question = protocol.Inspect(0, None if jobs is None else list(jobs))
        busy = (client for client in self._pool.clients if client.is_connected and client.parts)
        answers = await asyncio.gather(*(client.ask(question, _ANSWER_SECONDS) for client in busy))
        live = {}
        for answer in answers:
            for key, found, usage in answer.parts if isinstance(answer, protocol.Answer) else ():
                processes = tuple(parts.Process(pid, name, (*cpus,)) for pid, name, cpus in found)
                live[PartKey(*key)] = Live(processes, events.Usage(*usage))
        return live

    async def read(self, hostfile: str, uid: int) -> str:
        hostfile = _from_home(uid, hostfile)
        done = await self._run_errand(protocol.Errand(other_user(uid), read=hostfile))
        if done.error:
            raise SkerryError(f"cannot read the hostfile {hostfile!r}: {done.error}")
        return done.text

    async def empty_files(self, uid: int, paths: Sequence[str]) -> None:
        absolute = [_from_home(uid, path) for path in paths]
        await self._run_errand(protocol.Errand(other_user(uid), empty=absolute))

    async def append(self, lines: Lines) -> list[int]:
        files = [(_from_home(lines.uid, path), text) for path, text in lines.files]
        errand = protocol.Errand(other_user(lines.uid), lines.group, lines.umask, append=files)
        done = await self._run_errand(errand)
        return list(range(len(files)) if done.error else done.unwritten)

    def enforcement(self) -> Enforcement:
        if enforcer := self._settings.enforcer:
            return enforcer.describe(self._inventory)
        if self._contains:
            return parts.unenforced("its shepherd has not answered yet")
        off = self._containment == "off"
        return parts.unenforced("containment is off" if off else "a rehearsal is not contained")

    async def close(self) -> None:
        await self._pool.close()

    async def _open(self) -> None:
        await self._pool.open(self._on_silence, minds_twins=self._settings.pinned)
        if self._contains:
            enforcer = Enforcer(self._pool.current[0].handshake.opened.abilities, self._device_root)
            self._settings = self._settings._replace(enforcer=enforcer)
        states = self.enforcement().items()
        lacking = "; ".join(f"{kind}: {one['how']}" for kind, one in states if not one["enforced"])
        if lacking and self._containment == "required":
            raise SkerryError(
                f"containment is required, but is not possible for {lacking}. "
                "With --containment auto, jobs run with what can be enforced"
            )

    def _on_silence(self, pid: int) -> None:
        self._set_obstacle(silence_of(pid))
        if not self._is_silent.done():
            self._is_silent.set_result(None)

    def _set_obstacle(self, why: str | None) -> None:
        if why != self._obstacle:
            self._obstacle = why
            self._on_trouble()

    async def _catch_up(self, opening: asyncio.Task[None]) -> None:
        try:
            await opening
        except (SkerryError, OSError) as error:
            self._set_obstacle(f"{error}; mend that, and restart the daemon")
            return
        backlog, self._backlog = self._backlog, None
        for call in backlog or ():
            call()
        self._set_obstacle(None)

    @_once_open
    def _send(self, request: protocol.PartRequest) -> None:
        for client in self._pool.clients:
            if request.key in client.parts:
                client.send(request)

    async def _run_errand(self, errand: protocol.Errand) -> protocol.ErrandDone:
        able = (one for one in self._pool.clients if not one.handshake.is_outdated)
        client, renewal = next((one for one in able if one.is_connected), None), self._pool.renewal
        # Once the lease has lapsed, the daemon may have let others write to those files.
        until = min(linux.now() + ERRAND_SECONDS, renewal.until if renewal else inf)
        errand, seconds = errand._replace(until=until), ERRAND_SECONDS + _ANSWER_SECONDS
        done = await client.ask(errand, seconds) if client else None
        silence = protocol.ErrandDone(0, "the shepherd did not answer")
        return done if isinstance(done, protocol.ErrandDone) else silence

    def _on_report(self, report: Report) -> None:
        if report.part not in self.strangers:
            self._report(report)
        elif isinstance(report, events.PartAtBarrier) and report.is_scripts_end:
            self.stop(report.part)  # No daemon would ever dismiss it.
        elif isinstance(report, events.PartEnded):
            self.strangers.remove(report.part)
            self.forget(report.part)
            self._on_trouble()

    def _client_for(self, launch: NodeLaunch, plan: Plan | str) -> ShepherdClient:
        # An instance's cgroup is one shepherd's, so all jobs that share its limit go to the first.
        shares_limit = not isinstance(plan, str) and "instances" in plan.get("bounds", ())
        return self._pool.current[0] if shares_limit else self._pool.client_to_launch(launch.grant)

    def _plan(self, launch: NodeLaunch) -> Plan | str:
        """Return the part's plan, or why it cannot run."""
        try:
            return plan_for(launch, self._settings)
        except SkerryError as error:
            return str(error)


def _from_home(uid: int, path: str) -> str:
    return str(Path(account(uid)[1], path))
