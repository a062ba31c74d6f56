"""All of the node's parts: handles the daemon's requests, and collects the reports for it."""

import contextlib
import math
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import assert_never

from . import channel, errands, limits, linux, protocol
from .cleanup import Command, command_in, remove_all
from .failure import SHORTAGES, unexpected
from .health import shortage_of
from .home import Home
from .journal import NO_RECORD, Begun, Ended
from .lease import Watchdog
from .linux import Exit, now
from .part import Node, Part, State
from .proctrack import ProcessTable, Tags
from .protocol import NODE_UNFIT, Follow, Key, NodeRequest, Plan, Reply, Report, Unknown
from .successors import Successors

# Seconds for which news that frees no resources may wait for company. A short job's start and end
# then wake the daemon once, and its journal records share a write with the next job's.
_LULL = 0.01
_BUSY_LULL = 0.02  # the same while successors wait, whose ends free nothing either
_STARTS_PER_TURN = 8  # so that a burst of launches delays no exit or time limit for long
_ROUND = 0.5  # the least seconds between looks at the memory of running parts
_LONGEST_ROUND = 5.0  # Other hosts watch its claim for twice as long.
_TOO_YOUNG = 0.1  # a younger part is not worth that look
_ROUND_SHARE = 0.01  # the most of a CPU that the looks may take


class Supervisor:
    """Decides which parts start and which are stale. `turn` does all the work that is due."""

    def __init__(self, home: Home) -> None:
        self.outbox: list[Reply] = []
        self.reserve = limits.Reserve()
        self._successors = Successors(self._return)
        self.node = Node(home, self._report, self._successors.follows)
        self._parts, self._health = self.node.parts, self.node.health
        self._home, self._journal = home, home.journal
        self._tags = Tags(home.directory.parent)
        self._lease_ends = 0.0
        self._watchdog = Watchdog(self.node.forks, self._make_round_soon)
        self._start_by = math.inf  # Later, the daemon may have taken launches back.
        self._reported_trouble: str | None = None
        self._is_swept = True  # of what dead shepherds have left without a record
        self._is_childless = True
        self._queue: deque[tuple[Part, Plan]] = deque()
        self._parked: list[tuple[Part, Plan]] = []  # until the daemon is heard from
        self._to_retry: set[Part] = set()
        self._claimed: set[Key] = set()  # named by the daemon that is connected
        self._stale: set[Key] = set()
        self._lull_ends = self._next_round = math.inf
        self._held: list[Report] = []  # those that can wait
        why = self._journal.doubt or "the shepherd process that ran it was killed"
        for record in self._journal.records.values():
            if isinstance(record, Begun):
                self._add(record.key, record.tag).inherit(record.tmpdir, record.cleanup, why)

    def close(self) -> None:
        self._watchdog.dismiss()
        self._journal.flush()
        self._home.claim(has_jobs=False)
        self.node.cgroups.close()

    # Requests

    def on_disconnection(self) -> None:
        self._journal.is_attended, self._reported_trouble = False, None
        self._make_round_soon()
        self._claimed.clear()
        self._successors.clear()
        self._held.clear()
        self.outbox.clear()

    def handle(self, request: protocol.Request | Unknown) -> None:
        if isinstance(request, protocol.Forget):
            self._forget(request.key)
        elif isinstance(request, protocol.SuccessorRequest):
            self._handle_for_successor(request)
        elif isinstance(request, (protocol.Launch, protocol.Adopt)):
            self._claim(request)
        elif isinstance(request, Unknown):
            print(f"rejected the unknown request {request.what}", file=sys.stderr)
            self.outbox.append(protocol.Rejected(request.what))
        elif isinstance(request, NodeRequest):
            self._handle_for_node(request)
        elif part := self._parts.get(request.key):
            self._handle_for_part(part, request)
        else:  # Whatever is asked of a successor that waits, it is no longer wanted.
            self._successors.give_back(request.key)

    def _handle_for_part(self, part: Part, order: protocol.Order) -> None:
        match order:
            case protocol.Stop(_, signum, least_grace):
                part.stop(signum, least_grace)
            case protocol.Warn(_, signum):
                part.warn_listeners(signum)
            case protocol.Limit(_, seconds, warnings):
                part.limit.set(seconds, warnings)
            case protocol.Kill(_, kind, note):
                part.fail(kind, note)
                part.kill()
            case protocol.Disown():
                if part.lease:
                    part.kill()
            case protocol.Pass(_, number, pairs):
                part.pass_barrier(number, pairs)
            case _:
                assert_never(order)

    def _handle_for_node(self, request: NodeRequest) -> None:
        match request:
            case protocol.Open():
                self._open(request)
            case protocol.Adopted():
                self._journal.dispel_doubt()
                for key in {*self._parts, *self._journal.records} - self._claimed:
                    self._forget(key)
                self._unpark()
                self._is_swept = False
                self._make_round_soon()
            case protocol.Renew(until):
                self._renew(until)
            case protocol.Check(until):
                self._start_by = until
                self._health.check()
                self.node.cgroups.keep_record(self._home.directory)
                self._report_health(answers_check=True)
                self._unpark()
            case protocol.GiveUp():
                for part in self._parts.values():
                    part.give_up_cleanup()
            case protocol.Inspect(number, jobs):
                table, live = self._process_table(), []
                asked = (one for key, one in self._parts.items() if jobs is None or key[0] in jobs)
                with contextlib.suppress(OSError):
                    live = [part.describe(table) for part in asked if part.has_processes]
                self._release_reports()
                self.outbox.append(protocol.Answer(number, live))
            case protocol.Signal():
                self._signal(request)
            case protocol.Errand():
                errands.start(request, self.node.forks, self.outbox.append)
            case _:
                assert_never(request)

    def _signal(self, request: protocol.Signal) -> None:
        if self._lease_ends <= now():
            self._freeze()  # The watchdog may have, and SIGCONT must not undo that.
        table, misses = self._process_table(), list[protocol.Miss | None]()
        for (job, attempt, rank), signum, is_warning in request.deliveries:
            part = self._parts.get((job, attempt, rank))
            try:
                misses.append(part.take_signal(signum, is_warning, table) if part else "ended")
            except OSError:
                misses.append("silent")
        self._release_reports()
        self.outbox.append(protocol.Signaled(request.number, misses))

    def take_call(self, call: channel.Call, fd: int) -> None:
        """Lead a caller's socket to its console, which may have outlived the part."""
        if not self.node.switchboard.connect(call, fd) and (part := self._parts.get(call.key)):
            part.take_call(call, fd)

    def _open(self, request: protocol.Open) -> None:
        journal, cgroups = self._journal, self.node.cgroups
        former_state = str(self._home.directory.parent)
        self._home.move_to(Path(request.directory))
        self._tags = Tags(self._home.directory.parent, request.lineage)
        self.node.tmpdirs.mark, self._health.temporary = request.mark, Path(request.temporary)
        if journal.doubt:
            self._tags.kill_abandoned()
        with contextlib.suppress(OSError):  # The first check will say what is wrong.
            journal.doubt_if_deleted()
        journal.is_attended = True
        ended = list(journal.records.keys() - self._parts.keys())
        abilities = cgroups.open() if request.contains else {}
        details = abilities, ended, former_state, bool(cgroups.instances), journal.lacks_successors
        self.outbox.append(protocol.Opened([*self._parts, *ended], bool(journal.doubt), *details))

    def _renew(self, until: float) -> None:
        if had_lapsed := self._lease_ends <= now():
            self._freeze()  # The watchdog may have, and what was given up must not go on.
        self._lease_ends = until
        self.node.wake_by(until)
        if had_lapsed and now() < until:
            for part in list(self._parts.values()):
                self._guard(part, part.thaw)

    def _freeze(self) -> None:
        for part in list(self._parts.values()):
            part.freeze(self._lease_ends)

    # Starting and forgetting parts

    def _add(self, key: Key, tag: int) -> Part:
        part = self._parts[key] = Part(self.node, key, tag)
        return part

    def _claim(self, request: protocol.Launch | protocol.Adopt) -> None:
        """Repeat the reports of a part that is known, and admit one that is not."""
        key, plan = request
        self._claimed.add(key)
        self._stale.discard(key)
        if part := self._parts.get(key):
            self.outbox += [*part.reports, part.barrier] if part.barrier else part.reports
        elif isinstance(record := self._journal.records.get(key), Ended):
            self.outbox += record.reports
        elif plan is None or (self._journal.doubt and isinstance(request, protocol.Adopt)):
            self._add(key, self._tags.of(key)).inherit("", None, self._journal.doubt or NO_RECORD)
        elif isinstance(plan, str):
            self._add(key, self._tags.of(key)).fail("exec", plan)
        else:
            part = self._add(key, self._tags.of(key, leased="lease" in plan))
            if "ports" in plan and plan["ports"]["parties"] > 1:
                part.share_ports(plan, partial(self._queue.append, (part, plan)))
            else:
                self._queue.append((part, plan))

    def _start(self, part: Part, plan: Plan) -> None:
        if part.stop_signal:
            return
        if not self._is_wanted(part, plan):
            self._parked.append((part, plan))
            return
        health, needed = self._health, limits.descriptors_for(plan)
        if len(plan["tasks"]) > 1 and needed > limits.descriptor_budget():
            note = f"its {len(plan['tasks']):,} tasks on this node need {needed:,} open files"
            part.fail("exec", f"{note}, and the limit is {limits.most_files():,} (ulimit -Hn)")
            return
        command = command_in(plan) if "cleanup" in plan else None
        if health.admits(needed):
            try:
                if "lease" in plan:
                    self._watchdog.start(self._lease_ends, self._tags)
                self._journal.begin(Begun(part.key, part.tree.tag, plan["tmpdir"], command))
            except OSError as error:
                health.mark_unfit(health.cannot_write(error))
        if health.trouble:
            part.fail(NODE_UNFIT, health.trouble)
        elif self._is_wanted(part, plan):  # The write may have hung.
            self._begin(part, plan, command)
        else:
            self._parked.append((part, plan))

    def _begin(self, part: Part, plan: Plan, command: Command | None) -> None:
        part.descriptors = limits.descriptors_for(plan)
        self._health.descriptors += part.descriptors
        self._successors.note_begin(part.key)
        try:
            part.start(plan, command)
        finally:
            # With only one grant to serve it stays there, and is spared a move for the next job.
            if len(self._parts) > 1 or not self._successors.follows(part.key):
                linux.affinity.restore()

    def _is_wanted(self, part: Part, plan: Plan) -> bool:
        """Return whether no daemon can have given the part up."""
        is_claimed = part.key in self._claimed or not self._journal.is_attended
        return is_claimed and self._may_start(plan)

    def _may_start(self, plan: Plan) -> bool:
        if (moment := now()) >= self._start_by:
            return False
        if "lease" in plan:
            return moment < min(self._lease_ends, self.node.lease.value)
        return not 0 < self._lease_ends <= moment  # Only agents have one.

    def _unpark(self) -> None:
        self._queue += self._parked
        self._parked.clear()

    def _forget(self, key: Key) -> None:
        self._claimed.discard(key)
        self._successors.give_back(key)
        self._successors.close(key)
        if key in self._parts:
            # Its cores may be handed out at any moment, so it gets no grace.
            self._stale.add(key)
            self._parts[key].abandon()
        else:
            self._journal.forget(key)

    # Successors

    def _handle_for_successor(self, request: protocol.SuccessorRequest) -> None:
        key, journal = request.key, self._journal
        if isinstance(request, Follow):
            first = self._parts.get(request.after)
            self._successors.add(request, is_queued=bool(first and first.state is State.WAITING))
        elif isinstance(request, protocol.Recall):
            self._successors.give_back(key)
            self._release_reports()
        elif key in self._parts or key in journal.records or journal.lacks_successors:
            self._claim(protocol.Adopt(key, None))
        else:
            self._return(protocol.Returned(key, 0))

    def _begin_successors(self) -> None:
        """Begin those that are ready. One sync of the journal serves them all."""
        successors, journal = self._successors, self._journal
        batch = successors.ready[:_STARTS_PER_TURN]
        del successors.ready[:_STARTS_PER_TURN]
        records = {follow.key: self._record_of(follow) for follow in batch if self._admits(follow)}
        try:
            if records:
                journal.begin_durably(*records.values())
            is_on_disk = True
        except OSError:  # An ordinary launch will find what is wrong.
            is_on_disk = False
        for follow in batch:
            record = records.get(follow.key)
            if record and is_on_disk and self._is_due(follow):  # The sync may have hung.
                self._begin_successor(follow, record)
                continue
            if record:
                journal.forget(follow.key)
                journal.flush()
            successors.give_back(follow.key)

    def _admits(self, follow: Follow) -> bool:
        needed, journal = limits.descriptors_for(follow.plan), self._journal
        if journal.doubt or follow.key in self._parts or follow.key in journal.records:
            return False
        if len(follow.plan["tasks"]) > 1 and needed > limits.descriptor_budget():
            return False
        try:
            if "lease" in follow.plan:
                self._watchdog.start(self._lease_ends, self._tags)
            return self._is_due(follow) and self._health.admits(needed)
        except OSError:
            return False

    def _is_due(self, follow: Follow) -> bool:
        return self._successors.is_in_time(follow) and self._may_start(follow.plan)

    def _record_of(self, follow: Follow) -> Begun:
        key, _, plan, _ = follow
        tag = self._tags.of(key, leased="lease" in plan)
        return Begun(key, tag, plan["tmpdir"], command_in(plan))

    def _begin_successor(self, follow: Follow, record: Begun) -> None:
        self._successors.take(follow)
        self._claimed.add(follow.key)
        part, at = self._add(follow.key, record.tag), time.time()
        self._guard(part, self._begin, part, follow.plan, record.cleanup)
        if not part.reports:
            self._report(part, protocol.Began(part.key, at))
        if not self._successors.follows(part.key):  # An agent is sent the next only after this.
            self._release_reports()

    def _return(self, returned: protocol.Returned) -> None:
        self._release_reports()
        self.outbox.append(returned)

    # Reports

    def _report(self, part: Part, report: Report) -> None:
        key, kind = part.key, type(report)
        if kind is not protocol.Barrier:
            part.reports.append(report)
        if self._health.trouble != self._reported_trouble:  # first, or the job would come again
            self._report_health(answers_check=False)
        if key in self._claimed:
            self._held.append(report)
            if not self._can_wait(report):
                self._release_reports()
        if kind is protocol.Ended:
            self._successors.note_end(key, is_well=not part.stop_signal)
            del self._parts[key]
            self._health.descriptors -= part.descriptors
            self.node.to_inspect.pop(part, None)
            self._journal.end(key, part.reports)
            if key in self._stale:
                self._stale.remove(key)
                self._journal.forget(key)

    def _can_wait(self, report: Report) -> bool:
        """Return whether no core would idle for want of the report. A part has about two."""
        if type(report) is not protocol.Ended:
            return type(report) in (protocol.Started, protocol.Began)
        successors = self._successors
        return successors.follows(report.key) and len(self._held) < 2 * len(successors.waiting)

    def _report_health(self, *, answers_check: bool) -> None:
        self._reported_trouble = self._health.trouble
        self.outbox.append(protocol.Health(self._health.trouble, answers_check))

    def _release_reports(self) -> None:
        self.outbox += self._held
        self._held.clear()

    # The turn

    def idle_seconds(self) -> float:
        """Return the seconds until `turn` has work, unless a child or the daemon brings any."""
        if self._queue or self.node.to_inspect or self._successors.ready:
            return 0
        moment, alarm = now(), min(self.node.next_alarm, self._successors.next_due)
        left = min(alarm, self._lull_ends, self._next_round, moment + 3600) - moment
        return left if left > 0 else 0

    def turn(self) -> None:
        node = self.node
        for _ in range(min(len(self._queue), _STARTS_PER_TURN)):
            part, plan = self._queue.popleft()
            self._guard(part, self._start, part, plan)
        self._reap()
        if (moment := now()) >= node.next_alarm:
            self._ring(moment)
        if moment >= self._next_round:
            with contextlib.suppress(OSError):
                self._make_round(moment)
        if node.to_inspect and self._health.trouble:
            with self.reserve.lent():
                self._inspect()
        elif node.to_inspect:
            self._inspect()
        if self._successors.ready:
            self._begin_successors()
        node.tmpdirs.remove_spares()  # before their parts' ends are sent
        self._successors.expire(moment)
        if self._lease_ends:  # Only now, when what had to be frozen or killed has been.
            self._publish_lease(moment)
        if self._next_round == math.inf and (self._parts or not node.cgroups.is_tidy):
            self._next_round = moment + _ROUND
        if moment >= self._lull_ends:
            self._lull_ends = math.inf
            linux.affinity.restore()
            self._release_reports()
            self._journal.flush()
            node.pipes.watch_deferred()
        elif self._lull_ends == math.inf and (
            self._held or self._journal.unwritten or node.pipes.deferred
        ):
            # All busy shepherds of the node report at the same moments, and so share a commit.
            lull = _BUSY_LULL - moment % _BUSY_LULL if self._successors.waiting else _LULL
            self._lull_ends = moment + lull

    def _publish_lease(self, moment: float) -> None:
        if self.node.lease.value != self._lease_ends:
            self.node.lease.value = self._lease_ends
            self._unpark()
        self._watchdog.update(self._lease_ends if moment < self._lease_ends else math.inf)

    def _guard(self, part: Part, action: Callable[..., None], *arguments: object) -> None:
        """Run the action so that whatever goes wrong with one part costs no other."""
        try:
            action(*arguments)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in SHORTAGES:
                self._health.mark_unfit(shortage_of(error.errno))
            elif part.state is not State.ENDED:
                part.fail("exec", unexpected(error), signal.SIGKILL)
            self._to_retry.add(part)
            self.node.wake_by(now() + _ROUND)

    def _reap(self) -> None:
        children = self.node.children
        ended, any_left = linux.reap(children)
        self._is_childless = not any_left
        if not ended:
            return
        self.node.reapings += 1
        # Starters go first, as they name the tasks that have come to us with their exit.
        for pid in sorted(ended, key=self._is_starter, reverse=True) if len(ended) > 1 else ended:
            if part := children.pop(pid, None):
                self._guard(part, part.on_exit, pid, ended[pid])
            elif pid in self.node.forks:
                self.node.forks.pop(pid)()
            else:
                self._on_orphan_exit(ended[pid])

    def _is_starter(self, pid: int) -> bool:
        return pid in self.node.children and self.node.children[pid].tree.starter == pid

    def _on_orphan_exit(self, end: Exit) -> None:
        for part in self._parts.values():
            if part.tree.tag == end.tag:
                part.meter.add(end)
            if part.has_processes and not part.tree.is_working:
                part.inspect_soon()

    def _ring(self, moment: float) -> None:
        self.node.next_alarm = self._lease_ends if moment < self._lease_ends else math.inf
        if moment >= self._lease_ends:
            self._freeze()
        for part in list(self._parts.values()):
            if part in self._to_retry:
                part.inspect_soon()
            if not part.is_frozen:
                self._guard(part, part.alarms.ring, moment)
        self._to_retry.clear()

    def _make_round_soon(self) -> None:
        self._next_round = now()

    def _make_round(self, moment: float) -> None:
        self._next_round = moment + _ROUND  # in case this one fails
        self._home.claim(has_jobs=bool(self._parts) and not self._journal.is_attended)
        before, table, parts = time.process_time(), self._process_table(), self._parts.values()
        for part in parts:
            if part.has_processes and moment - part.tree.began > _TOO_YOUNG:
                part.measure(table)
                part.collect_events()
        if not any(part.tree.why_lost for part in parts):  # Their cleanup comes first.
            self.node.cgroups.tidy()
            self._sweep()
        if any(part.lease for part in parts):  # in case it has been killed
            self._watchdog.start(self._lease_ends, self._tags)
        pause = min(max(_ROUND, (time.process_time() - before) / _ROUND_SHARE), _LONGEST_ROUND)
        self._next_round = moment + pause if parts else math.inf

    def _sweep(self) -> None:
        if self._is_swept:
            return
        self.node.cgroups.sweep()
        try:
            if abandoned := self.node.tmpdirs.abandoned(self._health.temporary):
                self.node.detach(partial(remove_all, abandoned))
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
        self._is_swept = True

    def _inspect(self) -> None:
        parts, self.node.to_inspect, table = self.node.to_inspect, {}, None
        for part in parts:
            if part.tree.why_lost or not self._is_childless:
                self._guard(part, part.inspect, table := table or self._process_table())
            else:
                self._guard(part, part.inspect, None)

    def _process_table(self) -> ProcessTable:
        return ProcessTable(
            trees=lambda: [part.tree for part in self._parts.values()],
            is_awaited=lambda pid: pid in self.node.children or pid in self.node.forks,
            left_behind=self.node.cgroups.left_behind,
        )
