"""One part's life.

    waiting -> starting -> running -> draining -> cleaning -> ended

It drains from when its last task has exited until its last process is gone; that of an instance's
script runs on until the daemon dismisses it. While it runs, a lapsed lease can freeze it.
"""

import contextlib
import math
import signal
import time
from functools import partial
from typing import Protocol

from . import (
    deadlines,
    health,
    limits,
    mps,
    pmi,
    postscript,
    signalling,
    spawn,
    starter,
    tmpdir,
    users,
)
from .aftermath import COMMAND_SECONDS, Aftermath, Command, command_in
from .alarms import Alarms
from .carrier import Carrier
from .cgroups import Cgroups
from .failure import as_event
from .forking import Mailbox, fork
from .group import Group
from .lease import Deadline, Leash
from .mounts import Mounts
from .outcome import Outcome
from .outflow import FLUSH_SECONDS, Outflow
from .processes import Exit, Process, describe, now
from .protocol import FROZEN, NODE_LOST, NODE_UNFIT, Key, Message, Plan
from .relay import Dropped
from .streams import Streams
from .usage import Meter

_POLL = 0.1  # seconds between looks at a draining part
_LINGER = 0.1  # lets a background filter such as tee finish before it is told to stop
# Killed before the daemon knows why, MPI tasks would break their peers, which might be heard first.
_DAEMON_FIRST = 1.0
_LAST_CHANCE = 5  # the attempt from which a job that exhausts its node is to blame


class Owner(Protocol):
    directories: tmpdir.Directories
    mounts: Mounts
    carrier: Carrier
    cgroups: Cgroups
    switchboard: pmi.Switchboard
    health: health.Health
    lease: Deadline
    parts: "dict[Key, Part]"

    def watch(self, pid: int, part: "Part") -> None: ...
    def unwatch(self, pid: int) -> None: ...
    def detach(self, pid: int) -> None: ...
    def wake_by(self, deadline: float) -> None: ...
    def inspect_soon(self, part: "Part") -> None: ...
    def report(self, part: "Part", message: Message) -> None: ...
    def report_barrier(self, part: "Part") -> None: ...


class Part:
    def __init__(self, owner: Owner, key: Key, tag: int) -> None:
        self._owner = owner
        self.key = key
        self.tag = tag
        self.tmpdir = ""
        self.began = math.inf
        self._has_forked = False
        self._has_harsh_limits = False
        self.tasks: dict[int, int] = {}  # the ranks of the living, by pid
        self.starter = 0
        self.inherited = False  # from a shepherd that died
        self.signalled: set[signalling.Identity] = set()
        self.stop_signal = 0
        self.reports: list[Message] = []
        self.pmi: pmi.Server | None = None
        self.barrier: Message | None = None  # its latest report of one
        self._plan: Plan
        self.descriptors = 0  # of the budget
        self.leash: Leash | None = None
        self.group: Group | None = None
        self.meter = Meter()
        self._outflow = Outflow(owner.carrier)
        self._aftermath = Aftermath()
        self.awaits_jobs = False  # of its instance, now that its script has exited
        self._postscript = ""
        self._drained = False
        self._mailbox: Mailbox | None = None
        self._signal_due = False
        self._has_leftovers = False  # its tasks ended by themselves, and others ran on
        self._warnings_due: list[int] = []
        self._stopped_at = 0.0
        self._is_stay_limited = False
        self._failed = False
        self._lost = ""
        self._outcome = Outcome()
        self.alarms = Alarms(owner.wake_by)

    @property
    def working(self) -> bool:
        return bool(self.tasks or self.starter or (self.awaits_jobs and not self.stop_signal))

    @property
    def has_processes(self) -> bool:
        """Whether any may exist."""
        return (self._has_forked or self.inherited) and not self._drained

    @property
    def has_containers(self) -> bool:
        return bool(self._aftermath.command)

    @property
    def is_frozen(self) -> bool:
        return bool(self.leash and self.leash.frozen_at and not self.stop_signal)

    def start(self, plan: Plan) -> None:
        self._plan = plan
        self.began = now()
        self._aftermath.command = command_in(plan)
        if "lease" in plan:
            self.leash = Leash()
        if not plan["tasks"]:
            self._hear([["started", time.time(), self.began]])
            return
        events: list[Message] = []
        streams = Streams(plan)
        try:
            self._owner.directories.make(plan["tmpdir"])
            self.tmpdir = plan["tmpdir"]
            if "bounds" in plan:
                self.group = self._owner.cgroups.take(plan["bounds"])
            streams.open_kept()
            if "pmi" in plan:
                self.pmi = pmi.Server(self, self._owner.switchboard, plan["pmi"])
                self.pmi.connect([task["rank"] for task in plan["tasks"]], streams.add_socket)
            if self.leash and self.leash.post_minder(plan, command_in(plan), self._owner.lease):
                self._owner.watch(self.leash.minder, self)
            self._spawn(streams, events.append)
        except Exception as error:
            events.append(as_event(error))
        finally:
            self._outflow.carry(streams.take_channels(), self._on_drop, self._relay_output)
            streams.close()
        if not self.starter:
            self._hear(events, by_starter=False)
        else:
            deadlines.limit_start(self, plan)

    def _spawn(self, streams: Streams, tell: spawn.Tell) -> None:
        plan, owner = self._plan, self._owner
        wanted, notes = limits.sort_out(plan.get("rlimits", ()))
        self._outcome.notes += notes
        self._has_harsh_limits = limits.are_harsh(wanted)
        group, guard = self.group, owner.cgroups.guard
        wanted_score = group.bounds.get("oom_score") if group else None
        score = guard.score_for(wanted_score, group.instances if group else ())
        own_limits = limits.apply(limits.of_tag(self.tag))
        try:
            is_quick = not self._has_harsh_limits and starter.is_quick(plan, owner.mounts)
            if is_quick and starter.is_safe(plan, group, guard):
                direct = owner.cgroups.spawns_directly
                with guard.lending(score):
                    starter.start_here(plan, streams, group, direct, wanted, tell)
            else:
                self._mailbox = Mailbox()
                pid = starter.fork_starter(plan, streams, group, score, wanted, self._mailbox)
                self.starter = self._watch(pid)
        finally:
            limits.apply(own_limits)

    def inherit(self, directory: str, command: Command | None, why: str) -> None:
        """Kills whatever is left of a part whose fate is unknown, and then reports it lost."""
        self.inherited = True
        self.tmpdir = directory
        if directory:  # Its cleanup command looks in there.
            with contextlib.suppress(OSError):
                self._owner.directories.hold(directory)
        self._aftermath.command = command
        self._lost = why
        self.kill()

    def _watch(self, pid: int) -> int:
        self._owner.watch(pid, self)
        self._has_forked = True
        return pid

    def _hear(self, events: list[Message], *, by_starter: bool = True) -> None:
        for event in events:
            match event:
                case ["task", pid, rank]:
                    self.tasks[self._watch(pid)] = rank
                    self._tie(pid)
                case ["started", at, clock]:
                    self._owner.health.note_start()
                    self._owner.report(self, ["started", self.key, at])
                    deadlines.limit_run(self, self._plan, now() - clock)
                case ["relay", pid]:
                    self._outflow.relays.add(self._watch(pid))
                case ["note", note]:
                    self._outcome.note(note)
                case ["dropped", *dropped]:
                    self._on_drop(Dropped(*dropped))
                case ["lacks", note]:  # It can run other jobs, and so stays up.
                    self.fail(NODE_UNFIT, note)
                case ["failed", note, status, bad_cpus, code]:
                    why = self._blame_node(code, by_starter)
                    if why or bad_cpus:
                        self.fail(NODE_UNFIT, why or note, signal.SIGKILL, bad_cpus)
                    else:
                        self._outcome.status = status
                        self.fail("exec", note)
        if not self._has_forked:
            self._aftermath.command = None
        if not self.working:
            self._owner.inspect_soon(self)

    def _blame_node(self, code: int | None, by_starter: bool) -> str | None:
        """If a launch that failed with that errno is the node's fault, it falls ill. Says why."""
        others = (one for one in self._owner.parts.values() if one is not self)
        has_exhausted_it = len(self.tasks) >= health.TRIAL_FORKS and (
            self.key[1] >= _LAST_CHANCE or not any(one.has_processes for one in others)
        )
        if not code or has_exhausted_it:
            return None
        is_limited = bool(
            "user" in self._plan or self._has_harsh_limits or (self.group and self.group.is_limited)
        )
        why = self._owner.health.blame(
            self.key[0], self._plan, code, by_starter=by_starter, is_limited=is_limited
        )
        if why:
            self._owner.health.fall_ill(why)
        return why

    def _tie(self, task: int) -> None:
        if self.leash:
            with contextlib.suppress(OSError):  # It has exited, or no descriptor is left.
                self.leash.tie(task)

    def freeze(self, since: float) -> None:
        if self.leash and self.has_processes and not self.leash.frozen_at:
            self.leash.frozen_at = since
            if self.working and not self.stop_signal:
                self._warn(FROZEN)
            self._owner.inspect_soon(self)

    def thaw(self) -> None:
        if self.leash and self.is_frozen:
            self.alarms.put_off(self.leash.let_go())

    def _dismiss_minder(self, leash: Leash) -> None:
        if pid := leash.dismiss_minder():
            self._owner.unwatch(pid)

    def _warn(self, note: str, is_loss: bool = False) -> None:
        """Unlike the outcome's notes, this is shown at once."""
        if (report := ["noted", self.key, note, is_loss]) not in self.reports:
            self._owner.report(self, report)

    def _on_drop(self, dropped: Dropped) -> None:
        self._warn(*dropped)

    def check_output(self) -> None:
        if self._outflow.relays and self.tasks and not self.starter:
            self._collect()

    def _relay_output(self) -> None:
        with contextlib.suppress(OSError):
            self._mailbox = self._mailbox or Mailbox()
            self._outflow.relays.add(self._watch(self._outflow.start_relay(self._mailbox)))

    def check_memory(self) -> None:
        if self.group and not self.stop_signal and (found := self.group.out_of_memory()):
            note, peak = found
            self.meter.sample(peak)
            self.fail("oom", note)

    def on_exit(self, pid: int, end: Exit) -> None:
        status = end.status
        self.check_memory()
        if pid in self.tasks:
            self.meter.add(end)
            self._on_task_exit(self.tasks.pop(pid), status)
        elif pid == self.starter:
            self.starter = 0
            self._collect()
            if not (status or self.tasks):  # No container was made, and the engine may be down.
                self._aftermath.command = None
            if status and not self.stop_signal:
                self.fail("exec", f"the process that starts its tasks {describe(status)}")
        elif pid in self._outflow.relays:
            self._outflow.relays.remove(pid)
            self._collect()
            if status:
                self._warn("some output was not written", is_loss=True)
        elif self.leash and pid == self.leash.minder:
            self.leash.minder = 0
            if self.working:
                note = "its containers could not be paused while its node was out of touch"
                self.fail(NODE_LOST, note, signal.SIGKILL)
        elif pid == self._aftermath.pid:
            self._aftermath.on_exit(status, self._warn)
        if not self.working:
            self._owner.inspect_soon(self)

    def _collect(self) -> None:
        if self._mailbox:
            self._hear(self._mailbox.collect())

    def _on_task_exit(self, rank: int, status: int) -> None:
        self._outcome.add_exit(status)
        if self.pmi:
            self.pmi.on_exit(rank, status)
        if self._plan.get("has_instance") and not self.stop_signal:
            self.awaits_jobs = True
            self.reach_barrier(0, {"status": str(status)}, 0)
        if not self.tasks or self.stop_signal:
            return
        if status and self._plan.get("exit_on_error"):
            self.fail("exit-on-error", f"task {rank} {describe(status)}, with exit-on-error set")
        elif not self._is_stay_limited:
            may_be_missed = bool(status or (self.pmi and self.pmi.is_used))
            self._is_stay_limited = deadlines.limit_stay(
                self, self._plan, rank, may_be_missed=may_be_missed
            )

    def reach_barrier(self, number: int, pairs: dict[str, str], parties: int) -> None:
        self.barrier = ["barrier", self.key, number, pairs, parties]
        self._owner.report_barrier(self)

    def pass_barrier(self, number: int, pairs: dict[str, str]) -> None:
        if self.awaits_jobs:
            self.awaits_jobs, self.barrier, self._postscript = False, None, pairs["words"]
            self._owner.inspect_soon(self)
        elif self.pmi:
            self.pmi.pass_barrier(number, pairs)

    def blame(self, kind: str, note: str, status: int | None = None) -> None:
        if self.stop_signal:
            return
        if status is not None:
            self._outcome.settle(status)
        self._report_failure(kind, note, [])
        self.alarms.set(self.stop, _DAEMON_FIRST if self._plan["pmi"]["parties"] > 1 else 0)

    def fail(
        self, kind: str, note: str, signum: int = signal.SIGTERM, bad_cpus: list[int] | None = None
    ) -> None:
        self._report_failure(kind, note, bad_cpus or [])
        self.stop(signum)

    def _report_failure(self, kind: str, note: str, bad_cpus: list[int]) -> None:
        if not self._failed:
            self._failed = True
            self._owner.report(self, ["failed", self.key, time.time(), kind, note, bad_cpus])

    def stop(self, signum: int = signal.SIGTERM, least_grace: float = 0) -> None:
        if not self.stop_signal:
            self.stop_signal, self._stopped_at = signum, now()
            self._signal_due = True
            if self.has_processes:
                self.alarms.set(self.kill, self._plan.get("own_grace", self._plan["grace"]))
            self._owner.inspect_soon(self)
        if self._stopped_at + least_grace > self.alarms.get(self.kill, math.inf):
            self.alarms.set(self.kill, self._stopped_at + least_grace - now())

    def kill(self) -> None:
        self.stop_signal = signal.SIGKILL
        self._owner.inspect_soon(self)

    def inspect(self, members: list[Process]) -> None:
        """Moves on, given those of the part's processes that are left."""
        while self._warnings_due:
            self._warn_listeners(members, self._warnings_due.pop())
        if self.leash and self.leash.frozen_at:
            if self.working and not self.stop_signal:
                if self.leash.freezer.freeze(members):
                    self._owner.inspect_soon(self)
                return
            self.stop_signal = signal.SIGKILL  # Its next attempt may have begun.
            self._dismiss_minder(self.leash)
        if not self.working and self._runs_cleanup():
            if self._aftermath.failures or (self.leash and self.leash.frozen_at):
                signalling.to_strays(members, (), signal.SIGKILL, self.signalled)
            return
        if not members and not self.working:
            self._finish()
            return
        # Without its MPS server, a task that is asked to stop could not save what is on the GPU.
        others = [one for one in members if one.name != mps.SHORT_NAME]
        if not (others or self.working):
            self.stop_signal = signal.SIGKILL
        if self.stop_signal == signal.SIGKILL or self._signal_due or not self.working:
            self._signal(members if self.stop_signal == signal.SIGKILL else others)
        if self.stop_signal == signal.SIGKILL or not self.working:
            self.alarms.set(self._look_again, _POLL)
        if not (self.stop_signal or self.working or self.stop in self.alarms):
            self._has_leftovers = "cleanup" not in self._plan
            self.alarms.set(self.stop, _LINGER)

    def _signal(self, members: list[Process]) -> None:
        if not self.stop_signal:
            return
        if self._has_leftovers and self._signal_due:
            self._outcome.note_leftovers([each.name for each in members if not each.dead])
        self._signal_due = False
        signalling.to_tasks(self.tasks, self.stop_signal)
        # A cleanup command may need the others, as Podman needs a container's monitor.
        if not self._aftermath.command:
            signalling.to_strays(members, self.tasks, self.stop_signal, self.signalled)

    def send_warning(self, signum: int) -> None:
        """A signal that the job itself asked for."""
        if "has_instance" in self._plan:  # A script that died of it would have its jobs canceled.
            self.pass_on_warning(signum)
        elif not self.stop_signal:  # It might kill a task that is saving.
            signalling.to_tasks(self.tasks, signum)

    def pass_on_warning(self, signum: int) -> None:
        """One that is meant for a whole instance."""
        if self.tasks and not self.stop_signal:
            self._warnings_due.append(signum)
            self._owner.inspect_soon(self)

    def _warn_listeners(self, members: list[Process], signum: int) -> None:
        def work() -> None:
            uid, group = self._plan.get("user"), self._plan.get("group")
            users.become(uid, users.group_id(group, uid) if group else None)
            signalling.to_listeners(members, self.tasks, signum)

        try:
            self._owner.detach(fork(work))
        except OSError:  # A warning that may kill is better than none.
            signalling.to_tasks(self.tasks, signum)

    def _finish(self) -> None:
        if not self._drained:
            self.check_memory()  # for a process that outlived the tasks
            self._drained = True
            self.alarms.clear()
            if self.pmi:
                self.pmi.close()
                self.pmi = None
            self._outflow.drain()
            if self._outflow.relays:
                self.alarms.set(self._outflow.wrap_up, max(self._plan["grace"], 1.0))
                self.alarms.set(self._outflow.abandon, self._plan["grace"] + FLUSH_SECONDS)
        if self._postscript and not self._outflow.relays:
            words, self._postscript = self._postscript, ""
            with contextlib.suppress(OSError):
                self._outflow.relays.add(self._watch(postscript.start(self._plan, words)))
                self.alarms.set(self._outflow.abandon, COMMAND_SECONDS)
        if self.began < math.inf and "spool" in self._plan:
            self._outflow.measure(self._plan["spool"])
        if self._outflow.relays or self._removes_tmpdir():
            return
        self.alarms.clear()  # they refer back to the part
        if self.group:
            self._owner.cgroups.give_back(self.group, now() - self.began, bool(self.stop_signal))
        if self._mailbox:
            self._mailbox.close()
        if self.leash:
            self._dismiss_minder(self.leash)
            self.leash.close()
        if self._lost:
            self.fail("lost", self._lost)
        ran = self._has_forked and not self.inherited
        usage = [self.meter.cpu_seconds, self.meter.peak_memory] if ran else None
        ending = self._outcome.status, self._outcome.notes, usage, self._outflow.spooled
        self._owner.report(self, ["ended", self.key, time.time(), *ending])

    def _runs_cleanup(self) -> bool:
        aftermath = self._aftermath
        if aftermath.start_command(self._warn):
            self.alarms.set(partial(aftermath.abandon, self._watch(aftermath.pid)), COMMAND_SECONDS)
        elif aftermath.command and not aftermath.pid:
            self.alarms.set(self._look_again, aftermath.due - now())
        return bool(aftermath.command or aftermath.pid)

    def give_up_cleanup(self) -> None:
        if self._aftermath.command and self._aftermath.failures:
            self._aftermath.command = None
            self._outcome.note("an admin gave up removing its containers")
            self._owner.inspect_soon(self)

    def _removes_tmpdir(self) -> bool:
        if not self.tmpdir:
            return False
        owner = self._owner
        is_plain = not self.inherited and "user" not in self._plan
        is_reusable = is_plain and owner.mounts.is_local(self.tmpdir.rpartition("/")[0])
        spares = owner.directories if is_reusable else None
        if self._aftermath.start_removal(self.tmpdir, spares, self._outcome.note):
            self._watch(self._aftermath.pid)
        elif not self._aftermath.pid:
            owner.directories.let_go(self.tmpdir)
        return bool(self._aftermath.pid)

    def _look_again(self) -> None:
        self._owner.inspect_soon(self)
