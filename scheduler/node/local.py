"""Runs jobs on this machine, through the shepherds of the state directory.

Shepherds of the node's lineage are taken in from wherever its state was before a move or a restore.
Parts that run here without being on the daemon's record are *strangers*. They are left to finish,
and meanwhile the node starts nothing, since nobody knows what they hold.

One shepherd is enough until launches come faster than it can start them: it moves to each task's
core, and waits there behind the task. More are then started, and share the launches by core.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from functools import partial, wraps
from math import inf
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.model.events import PartAtBarrier, PartEnded, PartKey, Report, Usage
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.model.job import USUAL_GRACE
from skerry.scheduler.model.parts import (
    USUAL_HALT,
    Containment,
    Halt,
    Lines,
    Live,
    NodeLaunch,
    Process,
    unenforced,
)
from skerry.scheduler.model.views.nodes import Enforcement
from skerry.scheduler.node.accounts import account, other_user
from skerry.scheduler.node.client import ShepherdClient
from skerry.scheduler.node.contact import BusyError, Place, connect, reach_shepherd, silence_of
from skerry.scheduler.node.containment import Enforcer
from skerry.scheduler.node.launch import victims
from skerry.scheduler.node.launch.output import KEPT_LIMIT, bring_over
from skerry.scheduler.node.launch.plan import LaunchHook, Settings, plan_for
from skerry.scheduler.node.shepherd import journal, names, processes
from skerry.scheduler.node.shepherd.protocol import Plan

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 3.0
ERRAND_SECONDS = 20.0  # then a file is taken to be out of reach
_MOST_SHEPHERDS = 6  # together they outrun the daemon
_MOST_DIRECTORIES = 4 * _MOST_SHEPHERDS  # Upgrades and moves add to them.
_TWIN_SECONDS = 1.0
_RUSH, _RUSH_SECONDS = 50, 0.5  # so many launches in so short a time call for them all

_P = ParamSpec("_P")


def _once_open(
    method: Callable[Concatenate["LocalRunner", _P], None],
) -> Callable[Concatenate["LocalRunner", _P], None]:
    """Until every shepherd has said what it has, nobody knows which of them to tell."""

    @wraps(method)
    def call(self: "LocalRunner", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        if self._backlog is None:
            method(self, *args, **kwargs)
        else:
            self._backlog.append(partial(method, self, *args, **kwargs))

    return call


class LocalRunner:
    """A Runner. `grace` is the time between asking a job to stop and killing it, by default.

    `inventory` is this machine's, and tells `enforcement` which GPUs there are to hide.
    `on_trouble` is called when `trouble` or `strangers` may have changed.
    """

    def __init__(
        self,
        state_dir: Path,
        runtime_dir: Path,
        *,
        pinned: bool,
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
        self._settings = Settings(state_dir, pinned, grace, kept_limit, hooks)
        self.lineage = os.urandom(8).hex()  # See names.py. It can be set until `open`.
        self.strangers: set[PartKey] = set()
        self._twins: dict[str, int] = {}  # daemons of this lineage, by their shepherds' addresses
        self.is_recorded, self._on_trouble = is_recorded, on_trouble
        self._runtime_dir = runtime_dir.absolute()
        self._containment = containment
        self._contains = pinned and containment != "off"
        self._inventory = inventory
        self._device_root = device_root
        self._most_shepherds = shepherds or min(_MOST_SHEPHERDS, len(os.sched_getaffinity(0)))
        self._clients: list[ShepherdClient] = []
        self._current: list[ShepherdClient] = []  # those that understand today's plans
        self._chores: set[asyncio.Task[None]] = set()
        self._rush_ends = self._tally_began = 0.0
        self._tally = 0
        self._lease_ends: float | None = None
        self._obstacle: str | None = None  # to its opening
        self._backlog: list[Callable[[], None]] | None = None

    async def open(self, report: Callable[[Report], None], *, waits: bool = False) -> None:
        """Unless it `waits`, a shepherd that does not answer is left to be the node's trouble."""
        self._report = report
        self._loop = asyncio.get_running_loop()
        self._is_silent = self._loop.create_future()
        opening = self._start_chore(self._open())
        try:
            await asyncio.wait([opening, self._is_silent], return_when=asyncio.FIRST_COMPLETED)
            if opening.done() or waits:
                await opening
                self._set_obstacle(None)
            else:
                self._backlog = []
                self._start_chore(self._catch_up(opening))
        except BaseException:
            await self.close()
            raise

    @property
    def trouble(self) -> str | None:
        """Why the node can start nothing. It may be shown to anyone."""
        if self._obstacle:
            return self._obstacle
        if self._twins:
            return (
                f"process {min(self._twins.values())} runs jobs on this machine from the same "
                "records; stop it, and then restart this one"
            )
        if count := len({key.job for key in self.strangers}):
            jobs = f"{count:,} jobs that the daemon has no record of still run"
            return (
                f"{jobs if count > 1 else 'a job that the daemon has no record of still runs'} "
                "there; wait, or end what runs with `skerry undrain`"
            )
        return next((client.trouble for client in self._clients if client.trouble), None)

    @_once_open
    def launch(self, launch: NodeLaunch) -> None:
        self._client_for(launch).launch(launch.key, self._plan(launch))

    @_once_open
    def adopt(self, part: PartKey, launch: NodeLaunch | None, started: float | None) -> None:
        # If no shepherd knows the part, any that has doubts must say so.
        client = self._client_with(part)
        if part in self.strangers:
            self.strangers.remove(part)
            self._on_trouble()
        # An outdated shepherd is asked only if it has a claim, and would misread today's plan.
        may_start = started is None and not client.is_outdated
        client.adopt(part, self._plan(launch) if launch and may_start else None)

    def inherited(self) -> list[PartKey]:
        """The parts that the shepherds had when they were opened."""
        return [PartKey(*key) for client in self._clients for key in client.introduction.parts]

    @_once_open
    def adopted(self) -> None:
        for client in filter(lambda client: client.is_connected, self._clients):
            unclaimed = map(PartKey._make, client.introduction.running - client.parts.keys())
            self.spare([key for key in unclaimed if not self.is_recorded(key)])
        for client in self._clients:
            client.adopted()

    def spare(self, strangers: Collection[PartKey]) -> None:
        """A leased one is killed all the same: another daemon may be about to run it again."""
        for key in strangers:
            client = self._client_with(key)
            client.adopt(key, None)
            client.disown(key)
        if not self.strangers.issuperset(strangers):
            self.strangers.update(strangers)
            self._on_trouble()

    @_once_open
    def clear(self) -> None:
        """On an admin's word, ends the strangers and gives up on containers that will not go."""
        for key in self.strangers:
            self.stop(key)
        for client in self._clients:
            client.give_up_cleanups()

    def renew_lease(self, until: float) -> None:
        """The shepherds freeze the leased parts then, whatever has become of this process."""
        self._lease_ends = until
        for client in self._clients:
            client.renew_lease(until)

    @_once_open
    def stop(self, part: PartKey, how: Halt = USUAL_HALT) -> None:
        for client in self._clients:
            client.stop(part, how)

    @_once_open
    def warn(self, part: PartKey, number: int) -> None:
        for client in self._clients:
            client.warn(part, number)

    @_once_open
    def kill(self, part: PartKey, kind: str, note: str) -> None:
        """Fails the part, with no grace. One that a shepherd of an older release has runs on."""
        for client in self._clients:
            client.kill(part, kind, note)

    @_once_open
    def forget(self, part: PartKey) -> None:
        for client in self._clients:
            client.forget(part)

    @_once_open
    def pass_barrier(self, part: PartKey, number: int, pairs: dict[str, str]) -> None:
        for client in self._clients:
            client.pass_barrier(part, number, pairs)

    async def inspect(self, jobs: Collection[int] | None = None) -> dict[PartKey, Live]:
        wanted = None if jobs is None else list(jobs)
        busy = (client for client in self._clients if client.is_connected and client.parts)
        questions = [client.ask("inspect", wanted, seconds=_ANSWER_SECONDS) for client in busy]
        return {
            PartKey(*key): Live(
                tuple(Process(pid, name, tuple(cpus)) for pid, name, cpus in found), Usage(*usage)
            )
            for parts in await asyncio.gather(*questions)
            for key, found, usage in parts or ()
        }

    async def read(self, hostfile: str, uid: int) -> str:
        """As that user. Raises SkerryError if it cannot be read."""
        text, why_not = await self._run_errand(uid, "read", hostfile)
        if text is None:
            raise SkerryError(f"cannot read the hostfile {hostfile!r}: {why_not}")
        return str(text)

    async def empty_files(self, rank: int, uid: int, paths: Sequence[str]) -> None:
        await self._run_errand(uid, "empty", [_from_home(uid, path) for path in paths])

    async def append_lines(self, rank: int | None, lines: Lines) -> None:
        await self.append(lines)

    async def append(self, lines: Lines) -> list[int]:
        """Returns the positions of the files that could not be written."""
        files = [(_from_home(lines.uid, path), text) for path, text in lines.files]
        failed, _ = await self._run_errand(
            lines.uid, "append", files, lines.umask, group=lines.group
        )
        return list(range(len(files)) if failed is None else failed)

    def enforcement(self) -> Enforcement:
        if enforcer := self._settings.enforcer:
            return enforcer.describe(self._inventory)
        if self._contains:
            return unenforced("its shepherd has not answered yet")
        off = self._containment == "off"
        return unenforced("containment is off" if off else "a rehearsal is not contained")

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        if self._chores:
            await asyncio.wait(self._chores)
        for client in self._clients:
            await client.close()

    async def _open(self) -> None:
        listening = names.listening()
        known = [
            n
            for n in range(_MOST_DIRECTORIES)
            if _is_in_use(self._directory(n), listening)
            or journal.trace_of(self._directory(n)).exists()
        ]
        for _ in range(max(known, default=0) + 1):
            await self._reach(self._add_client())
        await self._take_in_kin()
        self._bring_output_over()
        if all(client.is_outdated for client in self._clients):
            journal.lay_out(self._directory(len(self._clients)))
            await self._reach(self._add_client())
        self._current = [client for client in self._clients if not client.is_outdated]
        self._current.sort(key=lambda client: not client.introduction.has_instances)
        if self._contains:
            enforcer = Enforcer(self._current[0].introduction.abilities, self._device_root)
            self._settings = self._settings._replace(enforcer=enforcer)
        self._check_containment()

    async def _reach(self, client: ShepherdClient) -> None:
        await client.open(await reach_shepherd(client.place, self._on_silence))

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

    async def _run_errand(self, uid: int, *errand: object, group: str | None = None) -> Any:
        """Its result and None, or None and why it failed."""
        able = (one for one in self._clients if one.is_connected and not one.is_outdated)
        # Once the lease has lapsed, the daemon may have let others write to those files.
        until = min(processes.now() + ERRAND_SECONDS, self._lease_ends or inf)
        question = until, other_user(uid), group, *errand
        client = next(able, None)
        seconds = ERRAND_SECONDS + _ANSWER_SECONDS
        answer = client and await client.ask("errand", *question, seconds=seconds)
        return answer or (None, "the shepherd did not answer")

    def _check_containment(self) -> None:
        lacking = [
            f"{kind}: {state['how']}"
            for kind, state in self.enforcement().items()
            if not state["enforced"]
        ]
        if lacking and self._containment == "required":
            raise SkerryError(
                f"containment is required, but is not possible for {'; '.join(lacking)}. "
                "With --containment auto, jobs run with what can be enforced"
            )

    def _directory(self, number: int) -> Path:
        return self._settings.state_dir / (f"shepherd-{number + 1}" if number else "shepherd")

    def _next_place(self) -> Place:
        directory = self._directory(len(self._clients))
        return Place(directory, self._runtime_dir, self._contains, self.lineage)

    async def _take_in_kin(self) -> None:
        for address in names.among(names.listening(), names.of_lineage(self.lineage)):
            try:
                if connection := await connect(address, self._next_place(), self._on_silence):
                    await self._add_client().open(connection)
            except BusyError as error:
                if error.pid != os.getpid() and self._settings.pinned:
                    self._twins[address] = error.pid
        if self._twins:
            self._on_trouble()
            self._start_chore(self._outwait_twins())

    def _bring_output_over(self) -> None:
        for client in self._clients:
            former, state = client.introduction.former_state, self._settings.state_dir
            if former and Path(former) != state and Path(former).is_dir():
                for key in client.introduction.parts:
                    bring_over(PartKey(*key), Path(former), state)

    async def _outwait_twins(self) -> None:
        while not self._twins.keys().isdisjoint(names.listening()):
            await asyncio.sleep(_TWIN_SECONDS)
        self._twins.clear()
        self._on_trouble()

    def _hear(self, report: Report) -> None:
        if report.part not in self.strangers:
            self._report(report)
        elif isinstance(report, PartAtBarrier) and report.is_scripts_end:
            self.stop(report.part)  # No daemon would ever dismiss it.
        elif isinstance(report, PartEnded):
            self.strangers.remove(report.part)
            self.forget(report.part)
            self._on_trouble()

    def _client_with(self, part: PartKey) -> ShepherdClient:
        def claim(client: ShepherdClient) -> tuple[object, ...]:
            return (
                part in client.parts,
                client.introduction.claim_to([part]),
                not client.is_outdated,
            )

        return max((one for one in self._clients if hasattr(one, "introduction")), key=claim)

    def _add_client(self) -> ShepherdClient:
        client = ShepherdClient(self._loop, self._next_place(), self._hear, self._on_trouble)
        client.renew_lease(self._lease_ends)
        self._clients.append(client)
        self._current.append(client)
        return client

    def _client_for(self, launch: NodeLaunch) -> ShepherdClient:
        if self._most_shepherds > 1 and not self._shares_limit(launch) and self._is_rushed():
            grant = launch.grant
            client = self._current[(grant.rank + grant.cores.bit_length()) % len(self._current)]
            if client.is_connected:
                return client
        return self._current[0]

    def _shares_limit(self, launch: NodeLaunch) -> bool:
        """An instance's cgroup is one shepherd's, so all such jobs go to the first."""
        if not (launch.owners and self._contains):
            return False
        node_memory = sum(launch.host.inventory.numa_memory)
        return bool(victims.shared_limits(victims.claims_of(launch), node_memory))

    def _is_rushed(self) -> bool:
        self._tally += 1
        now = time.monotonic()
        if self._tally == _RUSH:
            if now - self._tally_began < _RUSH_SECONDS:
                self._rush_ends = now + _RUSH_SECONDS
                if fresh := range(len(self._current), self._most_shepherds):
                    self._start_chore(self._reinforce([self._add_client() for _ in fresh]))
            self._tally, self._tally_began = 0, now
        return now < self._rush_ends

    async def _reinforce(self, clients: list[ShepherdClient]) -> None:
        try:
            for client in clients:
                journal.lay_out(client.place.directory)
                client.adopted()
                await client.open(await reach_shepherd(client.place, lambda _: None))
        except (SkerryError, OSError) as error:
            log.warning("cannot start another shepherd: %s", error)

    def _start_chore(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        chore = self._loop.create_task(work)
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)
        return chore

    def _plan(self, launch: NodeLaunch) -> Plan | str:
        """Returns the part's plan, or why it cannot run."""
        try:
            return plan_for(launch, self._settings)
        except SkerryError as error:
            return str(error)


def _is_in_use(directory: Path, listening: list[str]) -> bool:
    return directory.exists() or bool(names.among(listening, names.of_directory(directory)))


def _from_home(uid: int, path: str) -> str:
    return str(Path(account(uid)[1], path))
