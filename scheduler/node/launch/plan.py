"""Turns a launch into a plan for each node, so that the shepherd has nothing left to decide."""

import base64
import tempfile
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from math import inf
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec import idset, template
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Stream, Task
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import USUAL_EXIT_TIMEOUT
from skerry.scheduler.model.parts import Launch, NodeTaskLayout
from skerry.scheduler.node.accounts import other_group, other_user, working_directory
from skerry.scheduler.node.containment import Enforcer
from skerry.scheduler.node.launch import environment, layout, output, truncation
from skerry.scheduler.node.launch.binding import Seating, TaskBinding, node_seats
from skerry.scheduler.node.launch.hooks import rendezvous
from skerry.scheduler.node.launch.ranks import hostfile_path
from skerry.scheduler.node.shepherd import tmpdir
from skerry.scheduler.node.shepherd.protocol import Plan, Sink, TaskPlan

_seating = Seating()


# Changes the plan for the launch's grant of that index. It may raise SkerryError to fail the job.
LaunchHook = Callable[[Plan, Launch, int], None]


class Settings(NamedTuple):
    state_dir: Path
    pinned: bool
    grace: float
    kept_limit: int
    amendments: Sequence[LaunchHook] = ()
    enforcer: Enforcer | None = None
    spools: bool = False  # whether the jobs' kept output is on another node


def plans_for(launch: Launch, settings: Settings, hostfile: str = "") -> list[Plan]:
    """One for each grant. Raises SkerryError if the job cannot be laid out."""
    job = _Job(launch, settings, hostfile)
    plans = [_Part(job, node).plan() for node in range(len(launch.hosts))]
    for amend in settings.amendments:
        for node, plan in enumerate(plans):
            amend(plan, launch, node)
    if truncation.due(launch):
        _assign_truncation(plans, launch)
    return plans


def output_files(launch: Launch, streams: Collection[str]) -> dict[int, set[str]]:
    """By rank, where those streams last. A path may be relative to the user's home there."""
    jobspec = launch.jobspec
    paths = list(filter(output.is_lasting, (getattr(jobspec.shell, name).path for name in streams)))
    if not paths:
        return {}
    if not launch.share and hostfile_path(launch):  # It only deals the same numbers differently.
        shell = jobspec.shell._replace(taskmap=None)
        launch = launch._replace(jobspec=jobspec._replace(shell=shell))
    try:
        job = _Job(launch, Settings(Path(), pinned=False, grace=0, kept_limit=0), "")
    except SkerryError:
        return {}
    return {
        grant.rank: {str(Path(jobspec.cwd or "", path)) for path in _Part(job, node).expand(paths)}
        for node, grant in enumerate(launch.allocation.grants)
    }


def _redirections(plan: Plan, streams: Collection[output.StreamName]) -> set[str]:
    sinks = (task[name] for task in plan["tasks"] for name in streams)
    return {sink["path"] for sink in sinks if not sink["kept"]}


def _assign_truncation(plans: list[Plan], launch: Launch) -> None:
    """A file is truncated once, by the first part that names it, before any later part starts."""
    seen: set[str] = set()
    previous = None
    for plan, grant in zip(plans, launch.allocation.grants, strict=True):
        paths = _redirections(plan, truncation.due(launch))
        plan["truncate"] = sorted(paths - seen)
        seen |= paths
        if previous is not None:
            plan["after"] = previous
        previous = grant.rank


class _Job:
    def __init__(self, launch: Launch, settings: Settings, hostfile: str) -> None:
        self.launch = launch
        self.settings = settings
        self.cwd = working_directory(launch.jobspec, launch.uid)
        enforcer = settings.enforcer
        self.bounds = [
            enforcer.bounds(launch, node) if enforcer else None for node in range(len(launch.hosts))
        ]
        hiding = [bounds is not None and "gpus" in bounds for bounds in self.bounds]
        self.meeting: rendezvous.BootstrapInfo | None = None
        if share := launch.share:
            self._take_share(share, hiding[0])
        else:
            self.seats = _seating.seats(launch, hostfile, hiding)
            self.first_node, self.nodes = 0, len(self.seats)
            self.size = sum(map(len, self.seats))
            if self.size > 1 or launch.jobspec.shell.pmi or launch.jobspec.shell.torch:
                ranks = [[seat.rank for seat in seats] for seats in self.seats]
                self.meeting = rendezvous.meeting_of(launch, ranks)
        if share or settings.spools:
            key = PartKey(launch.job, launch.attempt, launch.allocation.grants[0].rank)
            self.kept_stem = output.spool_stem(settings.state_dir, key)
        else:
            self.kept_stem = output.kept_stem(settings.state_dir, launch.job)
        self.common = self._common()
        if share or settings.spools:
            self.common["spool"] = self.kept_stem

    def _take_share(self, share: NodeTaskLayout, hiding: bool) -> None:
        entries = self.launch.jobspec.tasks
        crews = [layout.TaskGroup(entries[entry], size, slot) for entry, size, slot in share.crews]
        self.seats = [node_seats(self.launch, 0, crews, list(share.ranks), hiding)]
        self.first_node, self.nodes, self.size = share.node, share.nodes, share.size
        self.meeting = rendezvous.BootstrapInfo(*share.meeting) if share.meeting else None

    @cached_property
    def tags(self) -> dict[str, str]:
        return output.job_tags(self.launch.jobspec, self.launch.job, (self.nodes, self.size))

    def _common(self) -> Plan:
        jobspec, shell = self.launch.jobspec, self.launch.jobspec.shell
        most = self.launch.max_output
        limit = output.kept_limit(jobspec, self.settings.kept_limit if most is None else most)
        plan: Plan = {
            "tasks": [],
            "environments": [],
            "tmpdir": "",
            "cwd": self.cwd,
            "grace": self.settings.grace,
            "kept_limit": (limit.size, limit.is_own),
        }
        if jobspec.files:
            plan["files"] = [
                (file.path, file.mode, base64.b64encode(file.data).decode(), file.mtime)
                for file in jobspec.files
            ]
        self._add_submitter(plan)
        if jobspec.duration:
            plan["duration"] = jobspec.duration
        if jobspec.grace is not None:
            plan["own_grace"] = jobspec.grace
        if self.launch.warnings:
            plan["warnings"] = list(self.launch.warnings)
        if shell.exit_timeout is None:
            plan["exit_timeout"], plan["spares_success"] = USUAL_EXIT_TIMEOUT, True
        elif shell.exit_timeout < inf:
            plan["exit_timeout"] = shell.exit_timeout
        if shell.exit_on_error:
            plan["exit_on_error"] = True
        if jobspec.nested:
            plan["has_instance"] = True
        return plan

    def _add_submitter(self, plan: Plan) -> None:
        jobspec, shell = self.launch.jobspec, self.launch.jobspec.shell
        if shell.rlimits:
            plan["rlimits"] = list(shell.rlimits)
        if shell.umask is not None:
            plan["umask"] = shell.umask
        if group := other_group(jobspec, self.launch.uid):
            plan["group"] = group
        if user := other_user(self.launch.uid):
            plan["user"] = user


class _Part:
    def __init__(self, job: _Job, node: int) -> None:
        self._job = job
        self._node = node
        self._shell = job.launch.jobspec.shell
        self._grant = job.launch.allocation.grants[node]
        self._host = job.launch.hosts[node]
        self._tmpdir = tmpdir.new_name(tempfile.gettempdir(), job.settings.state_dir)

    def plan(self) -> Plan:
        seats, entries = self._job.seats[self._node], self._job.launch.jobspec.tasks
        used = list(dict.fromkeys([seat.entry for seat in seats]))
        plan = self._job.common.copy()
        plan["tmpdir"] = self._tmpdir
        if (bounds := self._job.bounds[self._node]) is not None:
            plan["bounds"] = bounds
        plan["environments"] = [self._environment(entries[entry]) for entry in used]
        plan["tasks"] = [
            self._task(seat, index, used.index(seat.entry)) for index, seat in enumerate(seats)
        ]
        for task, seat in zip(plan["tasks"], seats, strict=True):
            if seat.threads:
                environment.set_defaults(plan, task, environment.thread_variables(seat.threads))
        if meeting := self._job.meeting:
            rendezvous.amend(plan, self._job.launch, meeting, self._job.first_node + self._node)
        return plan

    def expand(self, paths: Collection[str]) -> set[str]:
        """For each of its tasks."""
        tasks = range(len(self._job.seats[self._node]))
        return {self._expand(path, index) for path in paths for index in tasks}

    def _environment(self, entry: Task) -> dict[str, str]:
        variables = environment.part_environment(
            self._job.launch, self._host, self._job.size, self._tmpdir, entry.environment
        )
        if self._job.launch.share:
            variables["SKERRY_JOB_NNODES"] = variables["FLUX_JOB_NNODES"] = str(self._job.nodes)
        return variables

    def _task(self, seat: TaskBinding, index: int, environment_index: int) -> TaskPlan:
        command = self._job.launch.jobspec.tasks[seat.entry].command
        return {
            "rank": seat.rank,
            "argv": [self._expand(word, index) for word in command],
            "environment": environment_index,
            "variables": seat.variables,
            "cpus": seat.cpus if self._job.settings.pinned else None,
            "stdin": self._shell.stdin and self._expand(self._shell.stdin, index),
            "stdout": self._sink(self._shell.stdout, "stdout", index),
            "stderr": self._sink(self._shell.stderr, "stderr", index),
        }

    def _sink(self, stream: Stream, name: str, index: int) -> Sink:
        # Opened as written, these two would be the shepherd's own streams.
        if stream.path is None or stream.path in output.OWN_STREAMS:
            name = stream.path.removeprefix("/dev/") if stream.path else name
            return {"path": f"{self._job.kept_stem}.{name}", "kept": True, "label": stream.label}
        return {"path": self._expand(stream.path, index), "kept": False, "label": stream.label}

    def _expand(self, text: str, index: int) -> str:
        if "{{" not in text:
            return text
        rank = str(self._job.seats[self._node][index].rank)
        own = dict.fromkeys(("task.id", "task.rank", "taskid"), rank)
        own |= dict.fromkeys(("task.index", "task.localid"), str(index))
        return template.expand(text, self._tags | own)

    @cached_property
    def _tags(self) -> dict[str, str]:
        held = layout.whole(self._grant)
        return self._job.tags | {
            "tmpdir": self._tmpdir,
            "node.id": str(self._job.first_node + self._node),
            "node.name": self._host.name,
            "node.cores": idset.encode_mask(held.cores),
            "node.gpus": idset.encode_mask(held.gpus),
            "node.ncores": str(held.cores.bit_count()),
            "node.ngpus": str(held.gpus.bit_count()),
        }
