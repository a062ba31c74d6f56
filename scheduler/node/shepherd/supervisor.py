"""All of the node's parts: obeys the daemon's messages, and collects the reports for it."""

import contextlib
import math
import signal
import time
from collections import ChainMap, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from . import descriptors, processes
from .aftermath import command_in, remove_all
from .carrier import Carrier
from .cgroups import Cgroups
from .errands import Errand
from .failure import SHORTAGES, unexpected
from .forking import fork
from .health import Health, in_words
from .home import Home
from .journal import NO_RECORD
from .lease import Deadline
from .mounts import Mounts
from .part import Part
from .pmi import Switchboard
from .processes import Exit, now
from .protocol import NODE_UNFIT, Key, Message, Plan
from .strays import Census
from .tags import Tags
from .tmpdir import Directories
from .warden import Warden

# Seconds for which news that frees no resources may wait for company. A short job's start and end
# then wake the daemon once, and its journal records share a write with the next job's.
_LULL = 0.01
_STARTS_PER_TURN = 8  # so that a burst of launches delays no exit or time limit for long
_ROUND = 0.5  # the least seconds between looks at the memory of running parts
_LONGEST_ROUND = 5.0  # Other hosts watch its claim for twice as long.
_SETTLED = 0.1  # a younger part is not worth that look
_ROUND_SHARE = 0.01  # the most of a CPU that the looks may take


class Supervisor:
    def __init__(self, home: Home) -> None:
        self.outbox: list[Message] = []
        self.parts: dict[Key, Part] = {}  # those that have not ended
        self._home, self._journal = home, home.journal
        self.reserve = descriptors.Reserve()
        self.directories = Directories()
        self.health = Health(home, self.parts, self.directories)
        self.mounts = Mounts()
        self.carrier = Carrier()
        self.switchboard = Switchboard()
        self.cgroups = Cgroups(home.directory)
        self._tags = Tags(home.directory.parent)
        self._lease_ends = 0.0
        self.lease = Deadline()  # the same, as minders are to see it
        self._warden = Warden()
        self._start_by = math.inf  # Later, the daemon may have taken launches back.
        self._former = ""  # the state directory that it was in
        self._told: str | None = None  # the trouble that the daemon knows of
        self._is_swept = True  # of what dead shepherds have left without a record
        self._detached: dict[int, None] = {}  # by pid
        self._errands: dict[int, Errand] = {}  # by pid
        self._children: dict[int, Part] = {}
        self._childless = True
        self._queue: deque[tuple[Part, Plan]] = deque()
        self._parked: list[tuple[Part, Plan]] = []  # until the daemon is heard from
        self._followers: dict[Key, tuple[Part, Plan]] = {}  # by the part that each waits for
        self._to_inspect: dict[Part, None] = {}
        self._to_retry: dict[Part, None] = {}
        self._claimed: set[Key] = set()  # named by the daemon that is connected
        self._stale: set[Key] = set()
        self._next_alarm = math.inf
        self._lull_ends = math.inf
        self._next_round = math.inf
        self._held: list[Message] = []  # reports that can wait
        why = self._journal.doubt or "the shepherd process that ran it was killed"
        for key, (kind, _, *details) in self._journal.records.items():
            if kind == "begun":
                self._add(key, details[0]).inherit(details[1], details[2], why)

    def on_connection_change(self) -> None:
        self._journal.is_attended, self._told = False, None
        self._next_round = now()
        self._claimed.clear()
        self._held.clear()
        self.outbox.clear()

    def obey(self, message: Message) -> None:
        match message:
            case ["launch", key, plan]:
                if not self._claim(tuple(key)):
                    self._launch(tuple(key), plan)
            case ["forget", key]:
                self._forget(tuple(key))
            case ["stop" | "warn" | "kill" | "disown" | "pass" as verb, key, *details]:
                if part := self.parts.get(tuple(key)):
                    _obey_for(part, [verb, *details])
            case ["adopt", key, plan]:
                if not self._claim(tuple(key)):
                    self._adopt_unknown(tuple(key), plan)
            case _:
                self._obey_for_all(message)

    def _obey_for_all(self, message: Message) -> None:
        match message:
            case ["adopted"]:
                self._journal.dispel_doubt()
                for key in {*self.parts, *self._journal.records} - self._claimed:
                    self._forget(key)
                self._unpark()
                self._is_swept, self._next_round = False, now()
            case ["renew", until]:
                self._renew(until)
            case ["check", until]:
                self._start_by = until
                self.health.check()
                self.cgroups.keep_record(self._home.directory)
                self._tell_health(answers=True)
                self._unpark()
            case ["give up"]:
                for part in self.parts.values():
                    part.give_up_cleanup()
            case _:
                self._serve_node(message)

    def _serve_node(self, message: Message) -> None:
        match message:
            case ["settle", directory, lineage, temporary, mark]:
                self.directories.mark = mark
                self._settle(Path(directory), lineage, Path(temporary))
            case ["open", contain]:
                with contextlib.suppress(OSError):
                    self._journal.heed_cleaning()
                self._journal.is_attended = True
                keys, doubt = list({*self.parts, *self._journal.records}), bool(self._journal.doubt)
                abilities = self.cgroups.open() if contain else {}
                details = list(self.parts), self._former, bool(self.cgroups.instances)
                self.outbox.append(["opened", keys, doubt, abilities, *details])
            case ["inspect", number, jobs]:
                live = []
                with contextlib.suppress(OSError):
                    live = self._live(jobs)
                self._release_reports()
                self.outbox.append(["answer", number, live])
            case ["errand", number, *details]:
                try:
                    errand = Errand(number, *details)
                except OSError as error:
                    self.outbox.append(["answer", number, [None, error.strerror]])
                else:
                    self._errands[errand.pid] = errand

    def _settle(self, directory: Path, lineage: str, temporary: Path) -> None:
        self._former = str(self._home.directory.parent)
        self._home.move_to(directory)
        self._tags = Tags(directory.parent, lineage)
        self.health.temporary = temporary
        if self._journal.doubt:
            self._tags.kill_abandoned()

    def _renew(self, until: float) -> None:
        if had_lapsed := self._lease_ends <= now():
            self._freeze()  # The warden may have, and what was given up must not go on.
        self._lease_ends = until
        self.wake_by(until)
        if had_lapsed and now() < until:
            for part in list(self.parts.values()):
                self._guard(part, part.thaw)

    def _freeze(self) -> None:
        for part in list(self.parts.values()):
            part.freeze(self._lease_ends)

    def _unpark(self) -> None:
        self._queue += self._parked
        self._parked.clear()

    def _tell_health(self, *, answers: bool = False) -> None:
        if answers or self.health.trouble != self._told:
            self._told = self.health.trouble
            self.outbox.append(["health", self._told, answers])

    def _guard(self, part: Part, action: Callable[..., None], *arguments: object) -> None:
        """Whatever goes wrong with one part costs no other."""
        try:
            action(*arguments)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in SHORTAGES:
                self.health.fall_ill(in_words(error.errno))
            elif part.key in self.parts:
                part.fail("exec", unexpected(error), signal.SIGKILL)
            self._to_retry[part] = None
            self.wake_by(now() + _ROUND)

    def patience(self) -> float | None:
        """Seconds until `turn` has something to do, unless a child or the daemon stirs."""
        if self._queue or self._to_inspect:
            return 0
        deadline = min(self._next_alarm, self._lull_ends, self._next_round)
        return max(0, deadline - now()) if deadline < math.inf else None

    def turn(self) -> None:
        for _ in range(min(len(self._queue), _STARTS_PER_TURN)):
            part, plan = self._queue.popleft()
            self._guard(part, self._start, part, plan)
        self._reap()
        if (moment := now()) >= self._next_alarm:
            self._ring(moment)
        if moment >= self._next_round:
            self._next_round = moment + _ROUND
            self._home.claim(has_jobs=bool(self.parts) and not self._journal.is_attended)
            with contextlib.suppress(OSError):
                self._make_round(moment)
        if self._to_inspect:
            with self.reserve.lent() if self.health.trouble else contextlib.nullcontext():
                self._inspect()
        # Only now, when what had to be frozen or killed has been.
        if self.lease.at != self._lease_ends:
            self.lease.at = self._lease_ends
            self._unpark()
        self._warden.tell(self._lease_ends if moment < self._lease_ends else math.inf)
        if self._next_round == math.inf and (self.parts or not self.cgroups.is_tidy):
            self._next_round = moment + _ROUND
        if moment >= self._lull_ends:
            self._lull_ends = math.inf
            self._release_reports()
            self._journal.flush()
            self.carrier.watch()
        elif self._lull_ends == math.inf and (
            self._held or self._journal.unwritten or self.carrier.unwatched
        ):
            self._lull_ends = moment + _LULL

    def _ring(self, moment: float) -> None:
        self._next_alarm = self._lease_ends if moment < self._lease_ends else math.inf
        if moment >= self._lease_ends:
            self._freeze()
        for part in list(self.parts.values()):
            if part in self._to_retry:
                self.inspect_soon(part)
            if not part.is_frozen:
                self._guard(part, part.alarms.ring, moment)
        self._to_retry.clear()

    def close(self) -> None:
        self._warden.dismiss()
        self._journal.flush()
        self._home.claim(has_jobs=False)
        self.directories.clear()
        self.cgroups.close()

    def watch(self, pid: int, part: Part) -> None:
        self._children[pid] = part

    def unwatch(self, pid: int) -> None:
        del self._children[pid]

    def detach(self, pid: int) -> None:
        """A fork that belongs to no part, and whose end nothing waits for."""
        self._detached[pid] = None

    def wake_by(self, deadline: float) -> None:
        self._next_alarm = min(self._next_alarm, deadline)

    def inspect_soon(self, part: Part) -> None:
        self._to_inspect[part] = None

    def report(self, part: Part, message: Message) -> None:
        key = part.key
        part.reports.append(message)
        self._tell_health()  # first, or the job would be sent here again
        if key in self._claimed:
            self._held.append(message)
            if message[0] != "started":
                self._release_reports()
        if key in self._followers:
            self._queue.append(self._followers.pop(key))
        if message[0] == "ended":
            del self.parts[key]
            self.health.budget.held -= part.descriptors
            self._to_inspect.pop(part, None)
            self._journal.end(key, part.reports)
            if key in self._stale:
                self._stale.remove(key)
                self._journal.forget(key)

    def report_barrier(self, part: Part) -> None:
        if part.key in self._claimed and part.barrier:
            self._held.append(part.barrier)
            self._release_reports()

    def _census(self) -> Census:
        helpers = {self._warden.pid: None, **self._detached}
        known = ChainMap[int, Any](self._children, self._errands, helpers)
        return Census(self.parts.values(), known, self.cgroups.left_behind)

    def _make_round(self, moment: float) -> None:
        before, census = time.process_time(), self._census()
        for part in self.parts.values():
            if part.has_processes and not part.inherited and moment - part.began > _SETTLED:
                _measure(part, census)
                part.check_output()
        if not any(part.inherited for part in self.parts.values()):  # their cleanup comes first
            self.cgroups.tidy()
            self._sweep()
        if any(part.leash for part in self.parts.values()):  # in case it has been killed
            self._warden.hire(self._lease_ends, self._tags)
        pause = min(max(_ROUND, (time.process_time() - before) / _ROUND_SHARE), _LONGEST_ROUND)
        self._next_round = moment + pause if self.parts else math.inf

    def _sweep(self) -> None:
        if self._is_swept:
            return
        self.cgroups.sweep()
        try:
            if abandoned := self.directories.abandoned(self.health.temporary):
                self.detach(fork(partial(remove_all, abandoned)))
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
        self._is_swept = True

    def _live(self, jobs: list[int] | None) -> list[Message]:
        census = self._census()
        return [
            [key, *_describe(part, census)]
            for key, part in self.parts.items()
            if part.has_processes and (jobs is None or key[0] in jobs)
        ]

    def _release_reports(self) -> None:
        self.outbox += self._held
        self._held.clear()

    def _add(self, key: Key, tag: int | None = None) -> Part:
        self.parts[key] = Part(self, key, tag or self._tags.of(key))
        return self.parts[key]

    def _claim(self, key: Key) -> bool:
        """Repeats the part's reports. Returns whether it is known."""
        self._claimed.add(key)
        self._stale.discard(key)
        if part := self.parts.get(key):
            self.outbox += [*part.reports, part.barrier] if part.barrier else part.reports
        elif key in self._journal.records:
            self.outbox += self._journal.records[key][2]
        else:
            return False
        return True

    def _adopt_unknown(self, key: Key, plan: Plan | str | None) -> None:
        if plan and not self._journal.doubt:
            self._launch(key, plan)
        else:
            self._add(key).inherit("", None, self._journal.doubt or NO_RECORD)

    def _launch(self, key: Key, plan: Plan | str) -> None:
        if isinstance(plan, str):
            self._add(key).fail("exec", plan)
            return
        part = self._add(key, self._tags.of(key, leased="lease" in plan))
        leader = self.parts.get((key[0], key[1], plan.get("after", -1)))
        if leader and not leader.reports:
            self._followers[leader.key] = part, plan
        else:
            self._queue.append((part, plan))

    def _start(self, part: Part, plan: Plan) -> None:
        if part.stop_signal:
            return
        health, needed = self.health, descriptors.needed_by(plan)
        if not self._is_wanted(part, plan):
            self._parked.append((part, plan))
            return
        if needed > health.budget.size and len(plan["tasks"]) > 1:
            note = f"its {len(plan['tasks']):,} tasks on this node need {needed:,} open files"
            part.fail("exec", f"{note}, and the limit is {health.budget.limit:,} (ulimit -Hn)")
            return
        if health.admits(plan):
            try:
                if "lease" in plan:
                    self._warden.hire(self._lease_ends, self._tags)
                self._journal.begin(part.key, part.tag, plan["tmpdir"], command_in(plan))
            except OSError as error:
                health.fall_ill(health.cannot_write(error))
        if health.trouble:
            part.fail(NODE_UNFIT, health.trouble)
        elif self._is_wanted(part, plan):  # The write may have hung.
            part.descriptors = needed
            health.budget.held += needed
            part.start(plan)
        else:
            self._parked.append((part, plan))

    def _is_wanted(self, part: Part, plan: Plan) -> bool:
        """Whether no daemon can have given the part up."""
        if self._journal.is_attended and part.key not in self._claimed:
            return False
        if "lease" in plan:
            return now() < min(self._start_by, self._lease_ends, self.lease.at)
        return now() < min(self._start_by, self._lease_ends or math.inf)  # Only agents have one.

    def _forget(self, key: Key) -> None:
        self._claimed.discard(key)
        if key in self.parts:
            # Its cores may be handed out at any moment, so it gets no grace.
            self._stale.add(key)
            self.parts[key].kill()
        else:
            self._journal.forget(key)

    def _reap(self) -> None:
        ended, any_left = processes.reap(self._children)
        self._childless = not any_left
        if not ended:
            return
        # Starters go first, as they name the tasks that have come to us with their exit.
        starters = [pid for pid in ended if (p := self._children.get(pid)) and p.starter == pid]
        for pid in dict.fromkeys([*starters, *ended]):
            if part := self._children.pop(pid, None):
                self._guard(part, part.on_exit, pid, ended[pid])
            elif errand := self._errands.pop(pid, None):
                self.outbox.append(errand.answer())
            elif pid in self._detached:
                del self._detached[pid]
            elif pid == self._warden.pid:
                self._warden.on_exit()
                self._next_round = now()
            else:
                self._on_orphan_exit(ended[pid])

    def _on_orphan_exit(self, end: Exit) -> None:
        for part in self.parts.values():
            if part.tag == end.tag:
                part.meter.add(end)
            if part.has_processes and not part.working:
                self.inspect_soon(part)

    def _inspect(self) -> None:
        census = self._census()
        parts, self._to_inspect = self._to_inspect, {}
        for part in parts:
            self._guard(part, self._inspect_part, part, census)

    def _inspect_part(self, part: Part, census: Census) -> None:
        worth_a_look = part.has_processes and (part.inherited or not self._childless)
        part.inspect(census.members(part) if worth_a_look else [])


def _obey_for(part: Part, message: Message) -> None:
    match message:
        case ["stop", *how]:
            part.stop(*how)
        case ["warn", signum]:
            part.pass_on_warning(signum)
        case ["kill", kind, note]:
            part.fail(kind, note)
            part.kill()
        case ["disown"] if part.leash:
            part.kill()
        case ["pass", number, pairs]:
            part.pass_barrier(number, pairs)


def _measure(part: Part, census: Census) -> None:
    resident = part.group.resident() if part.group else None
    if resident is None:
        resident = sum(one.memory for one in census.members(part))
    part.meter.sample(resident)
    part.check_memory()


def _describe(part: Part, census: Census) -> Message:
    """Its processes, and its usage so far."""
    _measure(part, census)
    members = census.members(part)
    if part.has_containers:
        members = list({one.pid: one for one in (*members, *census.contained(part))}.values())
    cpu_seconds = part.meter.cpu_seconds + sum(one.cpu_seconds for one in members)
    found = [[one.pid, one.name, processes.cpus_of(one.pid)] for one in members if not one.dead]
    return [found, [cpu_seconds, part.meter.peak_memory]]
