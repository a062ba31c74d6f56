"""One part's state machine. `State` and `TRANSITIONS` are its map, and `Part` runs it.

Two things can happen in any state that has processes, and so are no states. The part can be asked
to stop, which sends its `stop_signal` and later SIGKILL; and a lapsed lease can freeze it.
"""

import contextlib
import ctypes
import math
import mmap
import os
import signal
import time
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from functools import partial
from typing import assert_never

from . import archive, channel, errands, limits, mps, pmi, proctrack, protocol, spawn
from .alarms import Alarms, TimeLimit
from .cgroups import Cgroups, PartCgroup
from .cleanup import COMMAND_SECONDS, Cleanup, Command, TempDirectories
from .failure import LaunchError, SpawnFailed, spawn_failure
from .forking import Forks, Mailbox, become, fork
from .health import TRIAL_FORKS, NodeHealth
from .home import Home
from .lease import PartLease, mind
from .linux import Exit, Poller, Process, cpus_of, describe, kill_and_reap, now
from .meter import UsageMeter
from .mounts import Mounts
from .output import FLUSH_SECONDS, WRAP_UP, Descriptors, Dropped, OutputPump, Streams, size_of
from .ports import Ports
from .protocol import NODE_UNFIT, Barrier, Failed, FailureType, Key, Plan, Report
from .switchboard import PartConsoles, Switchboard, answer, refuse

_POLL = 0.1  # seconds between looks at a draining part
_LINGER = 0.1  # lets a background filter such as tee finish before it is told to stop
# Killed before the daemon knows why, MPI tasks would break their peers, which might be heard first.
_DAEMON_FIRST = 1.0
_LAST_CHANCE = 5  # the attempt from which a job that exhausts its node is to blame
_NAMED_LEFTOVERS = 5


class State(IntEnum):
    """Where a part is in its life. It only moves down this list."""

    WAITING = auto()  # It has no process yet.
    STARTING = auto()  # A starter is opening its files and starting its tasks.
    RUNNING = auto()  # A task lives.
    AWAITING_JOBS = auto()  # An instance's script has exited, and the daemon judges its jobs.
    CLEANING = auto()  # Its cleanup command runs, and runs again until it succeeds.
    DRAINING = auto()  # What its tasks left behind is signalled.
    FLUSHING = auto()  # Its last output is written.
    KEEPING = auto()  # The files that it is to keep are copied.
    REMOVING = auto()  # Its temporary directory is removed.
    ENDED = auto()


TRANSITIONS: dict[State, set[State]] = {
    State.WAITING: {
        State.STARTING,
        State.RUNNING,  # The shepherd has started its tasks itself.
        State.CLEANING,  # It is inherited from a shepherd that died.
        State.FLUSHING,  # It has no tasks, could start none, or was stopped first.
    },
    State.STARTING: {State.RUNNING, State.CLEANING, State.DRAINING},  # at the starter's exit
    State.RUNNING: {State.AWAITING_JOBS, State.CLEANING, State.DRAINING},  # at the last task's
    State.AWAITING_JOBS: {State.CLEANING},  # when it is passed or stopped
    State.CLEANING: {State.DRAINING},
    State.DRAINING: {State.FLUSHING},
    State.FLUSHING: {State.KEEPING, State.REMOVING},
    State.KEEPING: {State.REMOVING},
    State.REMOVING: {State.ENDED},
}
_WITH_TASKS = {State.STARTING, State.RUNNING}
_WORKING = {*_WITH_TASKS, State.AWAITING_JOBS}
_WITH_PROCESSES = {*_WORKING, State.CLEANING, State.DRAINING}


class Node:
    """What the parts of one shepherd share, and the work that they leave for its next turn."""

    def __init__(
        self,
        home: Home,
        report: Callable[["Part", Report], None],
        has_successor: Callable[[Key], bool],
    ) -> None:
        self.report, self.has_successor = report, has_successor
        self.parts: dict[Key, Part] = {}  # those that have not ended
        self.children: dict[int, Part] = {}  # by pid
        self.forks: Forks = {}
        self.reapings = 0  # how often any children have been reaped
        self.to_inspect: dict[Part, None] = {}
        self.next_alarm = math.inf
        self.tmpdirs = TempDirectories()
        self.health = NodeHealth(home, self.parts, self.tmpdirs)
        self.cgroups = Cgroups(home.directory)
        self.mounts = Mounts()
        self.pipes, self.pmi_sockets = Poller(), Poller(pmi.SOCKETS_PER_TURN)
        self.home, self.switchboard = home, Switchboard(self.forks, self.pipes)
        self.lease = ctypes.c_double.from_buffer(mmap.mmap(-1, 8))  # its end, shared with minders

    def wake_by(self, deadline: float) -> None:
        self.next_alarm = min(self.next_alarm, deadline)

    def detach(self, work: Callable[[], None]) -> None:
        """Run the work in a fork whose end nothing waits for."""
        self.forks[fork(work)] = lambda: None


class Part:
    """A job's attempt on this node.

    Exits move it through the working states. From CLEANING on, `inspect` does.
    """

    def __init__(self, node: Node, key: Key, tag: int) -> None:
        self.key = key
        self.state = State.WAITING
        self.stop_signal = 0
        self.tree = proctrack.ProcessTree(tag)
        self.reports: list[Report] = []
        self.barrier: Barrier | None = None
        self.descriptors = 0  # of the node's budget
        self.lease: PartLease | None = None
        self.meter = UsageMeter()
        self.alarms = Alarms(node.wake_by)
        self.limit = TimeLimit(self.alarms, self._on_time_limit, self._on_warning_due)
        self._node = node
        self._plan: Plan  # unless it never starts
        self._cgroup: PartCgroup | None = None
        self._pmi: pmi.Server | None = None
        self._ports: Ports | None = None
        self._mailbox: Mailbox[spawn.Event] | None = None
        self._consoles: PartConsoles | None = None  # once it needs any
        callbacks = self._warn, self._hand_output_over, self.alarms.set_once
        self._output = OutputPump(node.pipes, *callbacks)
        self._cleanup = Cleanup()
        self._has_harsh_limits = False
        self._has_spawned = False  # a task or a starter
        self._memory_checked_at = -1  # by the count of reapings
        self._first_missed: int | None = None  # the rank whose exit armed the exit timeout
        self._stopped_at = 0.0
        self._is_signal_due = False
        self._has_leftovers = False  # Its tasks ended by themselves, and others ran on.
        self._warnings_due: list[int] = []
        self._status: int | None = None  # the greatest wait status so far, or a culprit's
        self._has_culprit = False
        self._notes: dict[str, None] = {}
        self._postscript = ""
        self._keeps_files = False  # once a task has started
        self._keeper = 0  # the pid of the fork that copies them

    @property
    def has_processes(self) -> bool:
        """Whether any of its processes may exist."""
        return self.state in _WITH_PROCESSES

    @property
    def is_frozen(self) -> bool:
        return bool(self.lease and self.lease.frozen_at and not self.stop_signal)

    def inspect_soon(self) -> None:
        self._node.to_inspect[self] = None

    def _enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"{self.key}: {self.state.name} to {state.name}"
        if self._consoles and state not in _WORKING and self.state <= State.AWAITING_JOBS:
            self._consoles.hang_up()
        self.state, self.tree.is_working = state, state in _WORKING

    def _advance(self) -> None:
        """Leave the working states if the starter and all tasks are gone."""
        tree = self.tree
        if not (tree.tasks or tree.starter) and self.state in _WITH_TASKS:
            self._enter(State.CLEANING if self._cleanup.command else State.DRAINING)
        if not tree.is_working:
            self.inspect_soon()

    def _watch(self, pid: int) -> int:
        self._node.children[pid] = self
        return pid

    def _note(self, note: str) -> None:
        """Keep a warning for the part's last report."""
        self._notes[note] = None

    def _warn(self, note: str, is_loss: bool = False) -> None:
        """Report a warning at once, unless it has been reported."""
        if (report := protocol.Noted(self.key, note, is_loss)) not in self.reports:
            self._node.report(self, report)

    # WAITING and STARTING

    def share_ports(self, plan: Plan, then: Callable[[], None]) -> None:
        """Call `then` once all of the job's nodes know its ports."""
        self._plan, self._ports = plan, Ports(plan["ports"])
        try:
            self._ports.share(self._reach_barrier, then)
        except Exception as error:
            self._on_spawn_failure(spawn_failure(error), by_starter=False)

    def start(self, plan: Plan, cleanup: Command | None) -> None:
        self._plan, self.tree.began = plan, now()
        if not self.limit.is_set:  # A new one may have come while it waited.
            self.limit.set(plan.get("duration", 0), plan.get("warnings", ()))
        self._output.spool = plan.get("spool")
        self._cleanup.command = cleanup
        if "lease" in plan:
            self.lease = PartLease()
        if not plan["tasks"]:
            self._on_start(time.time(), self.tree.began)
            self.inspect_soon()
            return
        events: list[spawn.Event] = []
        streams = Streams(plan)
        try:
            self._prepare(streams)
            self._spawn(streams, events.append)
        except Exception as error:
            events.append(spawn_failure(error))
        finally:
            self._output.add(streams.take_channels())
            streams.close()
        if not self.tree.starter:
            for event in events:
                self._on_event(event, by_starter=False)
            if not self._has_spawned:  # No container was made.
                self._cleanup.command = None
                self.inspect_soon()
        else:
            self.limit.count_from(self.tree.began, is_starting=True)

    def inherit(self, tmpdir: str, command: Command | None, why: str) -> None:
        """Kill whatever is left of a part whose fate is unknown, and then report it lost."""
        self.tree.tmpdir, self.tree.why_lost, self._cleanup.command = tmpdir, why, command
        if tmpdir:  # Its cleanup command looks in there.
            with contextlib.suppress(OSError):
                self._node.tmpdirs.hold(tmpdir)
        self._enter(State.CLEANING)
        self.kill()

    def _prepare(self, streams: Streams) -> None:
        plan, node = self._plan, self._node
        if "ports" in plan:
            self._ports = self._ports or Ports(plan["ports"])
            self._ports.pick()
            self._ports.fill_in(plan["tasks"])
        node.tmpdirs.make(plan["tmpdir"])
        self.tree.tmpdir = plan["tmpdir"]
        if "bounds" in plan:
            self._cgroup = node.cgroups.take(plan["bounds"])
            self.tree.cgroup_pids = self._cgroup.pids
        streams.open_kept()
        if "terminal" in plan:
            streams.give(0, self._own_consoles().open_terminal(self._on_abandoned), 0, 1, 2)
        elif "stdin" in plan:
            for task in plan["tasks"]:
                streams.give(task["rank"], self._own_consoles().new_stdin(), 0)
            self.alarms.set(self._on_no_caller, plan["stdin"]["patience"])
        if "pmi" in plan:
            callbacks = self._reach_barrier, self._on_pmi_failure, self.alarms.set_once
            self._pmi = pmi.Server(plan["pmi"], node.pmi_sockets, *callbacks)
            self._pmi.connect([task["rank"] for task in plan["tasks"]], streams.add_socket)
        if self.lease and self._cleanup.command and "pause" in plan:
            minding = partial(mind, plan, self._cleanup.command, node.lease, os.getpid())
            self.lease.minder = self._watch(fork(minding))

    def _spawn(self, streams: Streams, post: spawn.Post) -> None:
        rlimits: limits.Limits = {}
        if "rlimits" in self._plan:
            rlimits = limits.resolve(self._plan["rlimits"], self._note)
            self._has_harsh_limits = limits.are_harsh(rlimits)
        spawner = spawn.Spawner(self._plan, streams, rlimits, self._cgroup, self._node.cgroups)
        limits.set_tag(self.tree.tag)
        try:
            if not self._has_harsh_limits and spawner.can_run_in_place(self._node.mounts):
                spawner.run_in_place(post)
            else:
                self._mailbox = Mailbox(spawn.EVENTS)
                self.tree.starter = self._watch(spawner.fork_starter(self._mailbox))
                self._has_spawned = True
                self._enter(State.STARTING)
        finally:
            limits.set_tag(None)

    def collect_events(self) -> None:
        """Read what its starter and its output helpers have posted, unless it is starting."""
        if self._mailbox and not self.tree.starter:
            for event in self._mailbox.collect():
                self._on_event(event, by_starter=True)

    def _on_event(self, event: spawn.Event | protocol.Unknown, *, by_starter: bool) -> None:
        match event:
            case spawn.TaskSpawned():
                pid, rank, at, clock = event
                self.tree.tasks[self._watch(pid)] = rank
                if self.lease:
                    self.lease.tie(pid)
                if len(self.tree.tasks) == 1:
                    self._has_spawned = True
                    self._enter(State.RUNNING)
                    self._on_start(at, clock)
            case spawn.HelperForked(pid):
                self._output.helpers.add(self._watch(pid))
            case spawn.Note(note):
                self._note(note)
            case Dropped(note, is_loss):
                self._warn(note, is_loss)
            case spawn.Lacking(note):  # The node can run other jobs, and so stays up.
                self.fail(NODE_UNFIT, note)
            case SpawnFailed():
                self._on_spawn_failure(event, by_starter)
            case protocol.Unknown(what):
                raise ValueError(f"a fork posted {what}")
            case _:
                assert_never(event)

    def _on_start(self, at: float, clock: float) -> None:
        """Report the start, and arm the time limit and its warnings."""
        self._node.health.has_worked = True
        self._keeps_files = "keep" in self._plan
        ports = self._ports.picked if self._ports else None
        self._node.report(self, protocol.Started(self.key, at, ports))
        self.limit.count_from(clock)

    def _on_spawn_failure(self, failure: SpawnFailed, by_starter: bool) -> None:
        """Fail the job, or if the fault is the node's, mark the node unfit."""
        others = (one for one in self._node.parts.values() if one is not self)
        has_exhausted_node = len(self.tree.tasks) >= TRIAL_FORKS and (
            self.key[1] >= _LAST_CHANCE or not any(one.has_processes for one in others)
        )
        why = None
        if failure.errno and not has_exhausted_node:
            is_limited = "user" in self._plan or self._has_harsh_limits
            is_limited |= bool(self._cgroup and self._cgroup.is_limited)
            blame = partial(self._node.health.blame, by_starter=by_starter, is_limited=is_limited)
            why = blame(self.key[0], self._plan, failure.errno)
        if why:
            self._node.health.mark_unfit(why)
        if why or failure.bad_cpus:
            self._report_failure(NODE_UNFIT, why or failure.note, failure.bad_cpus)
            self.stop(signal.SIGKILL)
        else:
            self._status = failure.status
            self.fail("exec", failure.note)

    # RUNNING and AWAITING_JOBS

    def on_exit(self, pid: int, end: Exit) -> None:
        """Handle the exit of a child that the part has had watched."""
        try:
            self._check_memory()
            if pid in self.tree.tasks:
                self.meter.add(end)
                self._on_task_exit(self.tree.tasks.pop(pid), end.status)
            elif self._consoles and pid in self._consoles.guests:
                self.meter.add(end)
                self._consoles.on_guest_exit(pid, end.status)
            else:
                self._on_fork_exit(pid, end.status)
        finally:  # Even after a fault, the part must not wait for a process that is gone.
            self._advance()

    def _on_fork_exit(self, pid: int, status: int) -> None:
        if pid == self.tree.starter:
            self.tree.starter = 0
            self.collect_events()
            if not (status or self.tree.tasks):  # No container was made; the engine may be down.
                self._cleanup.command = None
            if status and not self.stop_signal:
                self.fail("exec", f"the process that starts its tasks {describe(status)}")
        elif pid in self._output.helpers:
            self._output.helpers.remove(pid)
            self.collect_events()
            if status:
                self._warn("some output was not written", is_loss=True)
        elif pid == self._keeper:
            self._keeper = 0
            self.collect_events()
            if status:
                self._warn(f"{archive.LOST}: copying them stalled, or was killed", is_loss=True)
        elif self.lease and pid == self.lease.minder:
            self.lease.minder = 0
            if self.tree.is_working:
                note = "its containers could not be paused while its node was out of touch"
                self.fail(protocol.NODE_LOST, note, signal.SIGKILL)
        elif pid == self._cleanup.pid:
            self._cleanup.on_exit(status, self._warn)

    def _on_task_exit(self, rank: int, status: int) -> None:
        if not self._has_culprit:
            self._status = max(status, self._status or 0)
        if self._pmi:
            self._pmi.on_exit(rank, status)
        if self._consoles and not (self.tree.tasks and (rank or "stdin" in self._plan)):
            self._consoles.end_own()
        if self.stop_signal:
            return
        if self._plan.get("has_instance"):
            self._enter(State.AWAITING_JOBS)
            self._reach_barrier(0, {"status": str(status)}, 0)
        elif self.tree.tasks and status and self._plan.get("exit_on_error"):
            self.fail("exit-on-error", f"task {rank} {describe(status)}, with exit-on-error set")
        elif self.tree.tasks and self._first_missed is None and "exit_timeout" in self._plan:
            may_be_missed = status or (self._pmi and self._pmi.is_used)
            if may_be_missed or not self._plan.get("spares_success"):
                self._first_missed = rank
                self.alarms.set(self._on_exit_timeout, self._plan["exit_timeout"])

    def _on_exit_timeout(self) -> None:
        if self.state is State.RUNNING and not self.stop_signal:
            when = f"{self._plan['exit_timeout']:g} s after task {self._first_missed} exited"
            self.fail("exit-timeout", f"other tasks still ran {when} (see exit-timeout)")

    def _on_time_limit(self) -> None:
        if self.stop_signal:
            return
        if self.state is State.STARTING:
            self.fail("timeout", "its time ran out while it waited to open its files")
        elif self.state is State.RUNNING:
            note = f"reached its time limit of {self.limit.seconds:g} s"
            self.fail("timeout", note, signal.SIGALRM)
        elif self.state is State.AWAITING_JOBS:
            self.fail(protocol.WAIT_TIMEOUT, "", signal.SIGALRM)

    def _on_warning_due(self, signum: int, is_own: bool) -> None:
        # A script that died of a warning would have its instance's jobs canceled.
        if not is_own or "has_instance" in self._plan:
            self.warn_listeners(signum)
        elif not self.stop_signal:  # The warning might kill a task that is saving.
            self.tree.signal_tasks(signum)

    def warn_listeners(self, signum: int) -> None:
        """Send a warning that is meant for a whole instance to the processes that await it."""
        if self.state is State.RUNNING and not self.stop_signal:
            self._warnings_due.append(signum)
            self.inspect_soon()

    def take_signal(
        self, signum: int, is_warning: bool, table: proctrack.ProcessTable
    ) -> protocol.Miss | None:
        """Send a user's signal, or return why not. Raises OSError if no process can be listed."""
        if self.state < State.RUNNING:
            return "starting"
        if not self.tree.tasks:
            return "ended"
        if self.lease and self.lease.frozen_at:
            return "frozen"
        if is_warning:
            self._warnings_due.append(signum)
            self.inspect_soon()
        elif signum in (signal.SIGSTOP, signal.SIGCONT):
            self.tree.pause_or_continue(self._processes(table), signum)
        else:
            self.tree.signal_tasks(signum)
        return None

    def _processes(self, table: proctrack.ProcessTable) -> list[Process]:
        """Return its members, and the processes that a container engine runs for it."""
        contained = table.contained(self.tree) if self._cleanup.command else ()
        return list({one.pid: one for one in (*table.members(self.tree), *contained)}.values())

    def _send_to_listeners(self, members: list[Process], signum: int) -> None:
        def work() -> None:
            become(self._plan.get("user"), self._plan.get("group"))
            proctrack.to_listeners(members, self.tree.tasks, signum)

        try:
            self._node.detach(work)
        except OSError:  # A warning that may kill is better than none.
            self.tree.signal_tasks(signum)

    def _reach_barrier(self, number: int, pairs: dict[str, str], parties: int) -> None:
        self.barrier = Barrier(self.key, number, pairs, parties)
        self._node.report(self, self.barrier)

    def pass_barrier(self, number: int, pairs: dict[str, str]) -> None:
        if number in protocol.PORT_ROUNDS:
            if self._ports:
                self._ports.pass_barrier(number, pairs)
        elif self.barrier and not self.barrier.parties:
            self.barrier, self._postscript = None, pairs["words"]
            self._stop_awaiting_jobs()
        elif self._pmi:
            self._pmi.pass_barrier(number, pairs)

    def _stop_awaiting_jobs(self) -> None:
        if self.state is State.AWAITING_JOBS:
            self._enter(State.CLEANING)
        self.inspect_soon()

    def _hand_output_over(self) -> None:
        with contextlib.suppress(OSError):  # The shepherd then goes on copying the output.
            mailbox = self._mailbox = self._mailbox or Mailbox(spawn.EVENTS)
            self._watch(self._output.hand_over(mailbox.fd, mailbox.post))

    def measure(self, table: proctrack.ProcessTable) -> None:
        """Sample its memory, and fail it if the kernel has killed a process for want of any."""
        if self._cgroup and self._cgroup.memory:
            self.meter.sample(self._cgroup.memory.resident())
        else:
            self.meter.sample(sum(one.memory for one in table.members(self.tree)))
        self._check_memory()

    def describe(self, table: proctrack.ProcessTable) -> protocol.LivePart:
        """Return its usage and its processes, with those that a container engine runs for it."""
        self.measure(table)
        members = self._processes(table)
        cpu_seconds = self.meter.cpu_seconds + sum(one.cpu_seconds for one in members)
        living = [(one.pid, one.name, cpus_of(one.pid)) for one in members if not one.dead]
        return self.key, living, (cpu_seconds, self.meter.peak_memory)

    def _check_memory(self) -> None:
        self._memory_checked_at = self._node.reapings
        if self._cgroup and not self.stop_signal and (found := self._cgroup.out_of_memory()):
            note, peak = found
            self.meter.sample(peak)
            self.fail("oom", note)

    # Clients' calls, in the working states

    def take_call(self, call: channel.Call, fd: int) -> None:
        """Open the console that the call is for. If it is too soon, the caller tries again."""
        opening = call.opening
        if self.state <= State.STARTING or self.is_frozen:
            return
        try:
            if call.is_for_job:
                if self._consoles:
                    self._consoles.open_stdin(self._on_abandoned)
            elif not self.tree.is_working or self.stop_signal:
                raise LaunchError("the job is ending")
            elif opening.client in self._own_consoles().clients:
                raise LaunchError("it has ended while the connection was broken")
            elif call.port:
                self._own_consoles().open_port(opening, call.port)
            else:
                self._own_consoles().open_command(opening, partial(self._start_guest, opening))
        except (LaunchError, OSError) as error:
            refuse(fd, error)
        else:
            if not self._node.switchboard.connect(call, fd):
                answer(fd, channel.End())

    def _own_consoles(self) -> PartConsoles:
        if not self._consoles:
            state = self._node.home.directory.parent
            self._consoles = PartConsoles(self._node.switchboard, self.key, self._plan, state)
            self.tree.guests = self._consoles.guests
        return self._consoles

    def _start_guest(self, opening: channel.Open, streams: Descriptors) -> int:
        plan, cgroups = self._plan, self._node.cgroups
        rlimits = limits.resolve(plan.get("rlimits", ()), self._note)
        spawner = spawn.Spawner(plan, Streams(plan), rlimits, self._cgroup, cgroups)
        limits.set_tag(self.tree.tag)
        try:
            return self._watch(spawner.fork_guest(opening.command, opening.term, streams))
        finally:
            limits.set_tag(None)

    def _on_no_caller(self) -> None:
        self._own_consoles().open_stdin(self._on_abandoned, is_late=True)

    def _on_abandoned(self) -> None:
        if self.stop_signal or not self.tree.is_working:
            return
        if "terminal" in self._plan:
            seconds = self._own_consoles().patience
            note = f"nobody came back to its terminal within {seconds:g} s (see --detach-timeout)"
            self.fail("abandoned", note, signal.SIGHUP)
        else:
            note = "its stdin broke off: its client did not come back, or its node had no room"
            self.fail("abandoned", note)

    # Failing, stopping and freezing, in any state

    def fail(self, kind: FailureType, note: str, signum: int = signal.SIGTERM) -> None:
        """Stop the part. Only its first failure is reported."""
        self._report_failure(kind, note)
        self.stop(signum)

    def _on_pmi_failure(self, kind: FailureType, note: str, status: int | None) -> None:
        if self.stop_signal:
            return
        if status is not None:  # It stands, however the other tasks are killed.
            self._status, self._has_culprit = status, True
        self._report_failure(kind, note)
        self.alarms.set(self.stop, _DAEMON_FIRST if self._plan["pmi"]["parties"] > 1 else 0)

    def _report_failure(self, kind: FailureType, note: str, bad_cpus: Sequence[int] = ()) -> None:
        if not any(isinstance(report, Failed) for report in self.reports):
            self._node.report(self, Failed(self.key, time.time(), kind, note, bad_cpus))

    def stop(self, signum: int = signal.SIGTERM, least_grace: float = 0) -> None:
        """Signal the part, and kill it after its grace. A repeat can only give it more time."""
        if not self.stop_signal:
            self.stop_signal, self._stopped_at, self._is_signal_due = signum, now(), True
            if self.has_processes:
                self.alarms.set(self.kill, self._plan.get("own_grace", self._plan["grace"]))
            self._stop_awaiting_jobs()
        if self._stopped_at + least_grace > self.alarms.get(self.kill, math.inf):
            self.alarms.set(self.kill, self._stopped_at + least_grace - now())

    def kill(self) -> None:
        self.stop_signal = signal.SIGKILL
        self._stop_awaiting_jobs()

    def abandon(self) -> None:
        """Kill a part of which nothing is wanted any more, not even its files."""
        self._keeps_files = False
        if self._keeper:
            os.kill(self._keeper, signal.SIGKILL)
        self.kill()

    def _signal(self, members: list[Process]) -> None:
        if self.stop_signal != signal.SIGKILL:
            # Without its MPS server, a task that is asked to stop could not save the GPU's state.
            members = [one for one in members if one.name != mps.SHORT_NAME]
        # Leftovers may have been work for which a script forgot to wait.
        is_news = self._has_leftovers and self._is_signal_due
        if is_news and (names := sorted({one.name for one in members if not one.dead})):
            listed = ", ".join(names[:_NAMED_LEFTOVERS]) + ", ..." * (len(names) > _NAMED_LEFTOVERS)
            self._note(f"what its tasks left running in the background was killed: {listed}")
        self._is_signal_due = False
        self.tree.signal_tasks(self.stop_signal)
        # A cleanup command may need the others, as Podman needs a container's monitor.
        if not self._cleanup.command:
            self.tree.signal_strays(members, self.stop_signal)

    def freeze(self, since: float) -> None:
        if self.lease and self.has_processes and not self.lease.frozen_at:
            self.lease.frozen_at = since
            if self.tree.is_working and not self.stop_signal:
                self._warn(protocol.FROZEN)
            self.inspect_soon()

    def thaw(self) -> None:
        if self.lease and self.is_frozen:
            self.alarms.postpone(seconds := self.lease.thaw())
            self.limit.postpone(seconds)

    def _dismiss_minder(self, lease: PartLease) -> None:
        if lease.minder:
            kill_and_reap(lease.minder)
            del self._node.children[lease.minder]
            lease.minder = 0

    # CLEANING to ENDED. Each state's step returns whether the state is over.

    def inspect(self, table: proctrack.ProcessTable | None) -> None:
        """Send the signals that are due, and move on as far as it can. No table, no processes."""
        members = table.members(self.tree) if table and self.state in _WITH_PROCESSES else []
        while self._warnings_due:
            self._send_to_listeners(members, self._warnings_due.pop())
        if self.lease and self.lease.frozen_at:
            if self.tree.is_working and not self.stop_signal:
                if self.lease.freezer.freeze(members):
                    self.inspect_soon()
                return
            self.stop_signal = signal.SIGKILL  # Its next attempt may have begun.
            self._dismiss_minder(self.lease)
        if not self.tree.is_working:
            self._wind_up(members)
        elif self.stop_signal == signal.SIGKILL:
            self._signal(members)
            self.alarms.set(self.inspect_soon, _POLL)
        elif self._is_signal_due:
            self._signal(members)
        # Else its grace would be of no use. Sent first, this would make Podman's client fork a
        # helper to pass it on, and miss the other signal when that kills the helper.
        is_in_grace = self.stop_signal not in (0, signal.SIGKILL)
        if self.tree.is_paused and is_in_grace and members and table:
            self.tree.pause_or_continue(self._processes(table), signal.SIGCONT)

    def _wind_up(self, members: list[Process]) -> None:
        if self.state is State.CLEANING and self._clean(members):
            self._enter(State.DRAINING)
        if self.state is State.WAITING or (self.state is State.DRAINING and self._drain(members)):
            self._enter(State.FLUSHING)
            self._close_streams()
        if self.state is State.FLUSHING and self._flush():
            self._enter(State.KEEPING if self._keeps_files and self._keep() else State.REMOVING)
        if self.state is State.KEEPING and not self._keeper:
            self._enter(State.REMOVING)
        if self.state is State.REMOVING and self._remove_tmpdir():
            self._end()

    def _clean(self, members: list[Process]) -> bool:
        cleanup = self._cleanup
        if cleanup.start_command(self._warn):
            self.alarms.set(partial(cleanup.abandon, self._watch(cleanup.pid)), COMMAND_SECONDS)
        elif not (cleanup.command or cleanup.pid):
            return True
        elif not cleanup.pid:
            self.alarms.set(self.inspect_soon, cleanup.due - now())
        if cleanup.failures or (self.lease and self.lease.frozen_at):
            self.tree.signal_strays(members, signal.SIGKILL)
        return False

    def give_up_cleanup(self) -> None:
        if self._cleanup.command and self._cleanup.failures:
            self._cleanup.command = None
            self._note("an admin gave up removing its containers")
            self.inspect_soon()

    def _drain(self, members: list[Process]) -> bool:
        if not members:
            if self._memory_checked_at != self._node.reapings:  # A process may have died since.
                self._check_memory()
            return True
        if all(one.name == mps.SHORT_NAME for one in members):
            self.stop_signal = signal.SIGKILL
        if self.stop_signal:
            self._signal(members)
        elif self.stop not in self.alarms:
            self._has_leftovers = "cleanup" not in self._plan
            self.alarms.set(self.stop, _LINGER)
        self.alarms.set(self.inspect_soon, _POLL)
        return False

    def _close_streams(self) -> None:
        self.alarms.clear()
        if self._pmi:
            self._pmi.close()
            self._pmi = None
        self._output.drain()
        if self._output.helpers:
            grace, signal_helpers = self._plan["grace"], self._output.signal_helpers
            self.alarms.set(partial(signal_helpers, WRAP_UP), max(grace, 1.0))
            self.alarms.set(signal_helpers, grace + FLUSH_SECONDS)

    def _flush(self) -> bool:
        if self._postscript and not self._output.helpers:
            words, self._postscript = self._postscript, ""
            with contextlib.suppress(OSError):
                self._output.helpers.add(self._watch(errands.fork_postscript(self._plan, words)))
                self.alarms.set(self._output.signal_helpers, COMMAND_SECONDS)
        return not self._output.helpers

    def _keep(self) -> bool:
        """Begin to copy its files, and return whether that is under way."""
        try:
            mailbox = self._mailbox = self._mailbox or Mailbox(spawn.EVENTS)
            self._keeper = self._watch(archive.fork_keeper(self._plan, mailbox.fd, mailbox.post))
            self._mind_keeper()
        except OSError as error:
            self._warn(f"{archive.LOST}: {error.strerror}", is_loss=True)
        if self._plan["keep"]["has_peers"]:  # Or it would pass for a task that outlasts theirs.
            self._node.report(self, protocol.Exited(self.key))
        return bool(self._keeper)

    def _mind_keeper(self, size_before: int = -1) -> None:
        """Kill it once its archive stands still. A file server may hang, or its user stop it."""
        size = size_of(self._plan["keep"]["archive"])
        if size != size_before:
            self.alarms.set(partial(self._mind_keeper, size), FLUSH_SECONDS)
        elif self._keeper:
            os.kill(self._keeper, signal.SIGKILL)

    def _remove_tmpdir(self) -> bool:
        node, tmpdir = self._node, self.tree.tmpdir
        if tmpdir and not self._cleanup.pid:
            if node.has_successor(self.key) and node.tmpdirs.keep_spare(tmpdir):
                return True
            if not node.health.trouble:  # Else descriptors may be short.
                node.tmpdirs.pin(tmpdir)
            if self._cleanup.start_removal(tmpdir, self._note):
                self._watch(self._cleanup.pid)
            else:
                node.tmpdirs.let_go(tmpdir)
        return not self._cleanup.pid

    def _end(self) -> None:
        if self._cgroup:
            age = now() - self.tree.began
            self._node.cgroups.give_back(self._cgroup, age, was_stopped=bool(self.stop_signal))
        if self._mailbox:
            self._mailbox.close()
        if self._ports:
            self._ports.close()
        if self.lease:
            self._dismiss_minder(self.lease)
            self.lease.close()
        if self.tree.why_lost:
            self.fail("lost", self.tree.why_lost)
        usage = (self.meter.cpu_seconds, self.meter.peak_memory) if self._has_spawned else None
        notes, spooled = list(self._notes), self._output.spooled()
        self._enter(State.ENDED)
        ended = protocol.Ended(self.key, time.time(), self._status, notes, usage, spooled)
        self._node.report(self, ended)
        self.alarms.clear()  # These refer back to the part, which would wait for a collection.
        del self._output, self.limit
