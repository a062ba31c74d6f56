"""Turns a node's launch into a plan, so that the shepherd has nothing left to decide."""

import base64
import stat
import tempfile
from collections.abc import Callable, Sequence
from math import inf
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec.model import Jobspec, Stream
from skerry.jobspec.ports import port_variable
from skerry.scheduler.model.job import USUAL_EXIT_TIMEOUT
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.accounts import other_group, other_user, working_directory
from skerry.scheduler.node.launch import output, pmi
from skerry.scheduler.node.launch.binding import bind_tasks, devices_in, gpu_variables
from skerry.scheduler.node.launch.cache import cached
from skerry.scheduler.node.launch.containment import Enforcer
from skerry.scheduler.node.launch.environment import (
    THREAD_COUNTS,
    has_pipes_for_all,
    part_environment,
    set_defaults,
    set_regardless,
)
from skerry.scheduler.node.launch.layout import whole
from skerry.scheduler.node.launch.output import Templates
from skerry.scheduler.node.shepherd.channel import ABSENCE_SECONDS
from skerry.scheduler.node.shepherd.cleanup import new_tmpdir
from skerry.scheduler.node.shepherd.protocol import KeepPlan, Plan, Sink, TaskPlan, port_stand_in

# Adds one concern to a plan, or raises SkerryError to fail the job. Other plans may hold the same
# lists and task variables, so it replaces those rather than change them.
LaunchHook = Callable[[Plan, NodeLaunch], None]

_LEAST_KEPT = 1000  # files that a node may keep, however many the job has


class PlanSettings(NamedTuple):
    """What the node itself contributes to each plan."""

    state_dir: Path
    pinned: bool
    grace: float
    kept_limit: int
    hooks: Sequence[LaunchHook] = ()
    enforcer: Enforcer | None = None


def plan_for(launch: NodeLaunch, settings: PlanSettings) -> Plan:
    """Return the part's plan. Raises SkerryError if the part cannot run as the job asks."""
    most = settings.kept_limit if launch.max_output is None else launch.max_output
    plan = _common_cached(launch.jobspec, launch.uid, settings.grace, most).copy()
    plan["tmpdir"] = new_tmpdir(tempfile.gettempdir(), settings.state_dir)
    if launch.jobspec.scratch:
        plan["cwd"] = plan["tmpdir"]
    if launch.warnings:
        plan["warnings"] = list(launch.warnings)
    if launch.is_leased:
        plan["lease"] = True
    if settings.enforcer and (bounds := settings.enforcer.bounds(launch)) is not None:
        plan["bounds"] = bounds
    if output.has_other_writers(launch) and has_pipes_for_all(launch):
        plan["by_line"] = True
    _add_tasks(plan, launch, settings)
    if launch.variables:  # It is an on-end job, and a missing directory may be its very news.
        plan["may_lack_cwd"] = True
        set_regardless(plan, launch.variables)
    if launch.jobspec.ports:
        _add_ports(plan, launch)
    if launch.jobspec.keep and plan["tasks"]:
        plan["keep"] = _keep(plan, launch, settings.state_dir)
    _add_consoles(plan, launch)
    if bootstrap := launch.layout.bootstrap:
        pmi.apply(plan, launch, bootstrap)
    for hook in settings.hooks:
        hook(plan, launch)
    if streams := output.streams_to_empty(launch):
        sinks = (task[name] for task in plan["tasks"] for name in streams)
        plan["truncate"] = sorted({sink["path"] for sink in sinks if not sink["kept"]})
    return plan


def add_file(plan: Plan, path: str, data: bytes, mode: int = 0o600) -> None:
    """Have the shepherd write a file in the part's temporary directory. Harmless if repeated."""
    file = path, stat.S_IFREG | mode, base64.b64encode(data).decode(), None
    if file not in (files := plan.get("files", [])):
        plan["files"] = [*files, file]  # a copy, as the jobspec's are shared


def _common(jobspec: Jobspec, uid: int, grace: float, most: int) -> Plan:
    """Return what the plans of all of a user's jobs of one jobspec have in common."""
    shell, limit = jobspec.shell, output.kept_limit(jobspec, most)
    plan: Plan = {
        "tasks": [],
        "environments": [],
        "tmpdir": "",
        "cwd": working_directory(jobspec, uid),
        "grace": grace,
        "kept_limit": (limit.size, limit.is_own),
    }
    if jobspec.files:
        plan["files"] = [
            (file.path, file.mode, base64.b64encode(file.data).decode(), file.mtime)
            for file in jobspec.files
        ]
    if jobspec.duration:
        plan["duration"] = jobspec.duration
    if jobspec.grace is not None:
        plan["own_grace"] = jobspec.grace
    if shell.exit_timeout is None:
        plan["exit_timeout"], plan["spares_success"] = USUAL_EXIT_TIMEOUT, True
    elif shell.exit_timeout < inf:
        plan["exit_timeout"] = shell.exit_timeout
    if shell.exit_on_error:
        plan["exit_on_error"] = True
    if jobspec.nested:
        plan["has_instance"] = True
    if shell.rlimits:
        plan["rlimits"] = list(shell.rlimits)
    if shell.umask is not None:
        plan["umask"] = shell.umask
    if group := other_group(jobspec, uid):
        plan["group"] = group
    if user := other_user(uid):
        plan["user"] = user
    return plan


_common_cached = cached(_common, 32, by_id=1)


def _add_tasks(plan: Plan, launch: NodeLaunch, settings: PlanSettings) -> None:
    if launch.is_spooled:
        kept = plan["spool"] = output.spool_stem(settings.state_dir, launch.key)
    else:
        kept = output.kept_stem(settings.state_dir, launch.key.job)
    shell, templates = launch.jobspec.shell, Templates(launch, plan["tmpdir"])
    plan["tasks"], plan["environments"] = [], []
    positions: dict[int, int] = {}  # of each task entry's environment
    for index, binding in enumerate(bind_tasks(launch, "gpus" in plan.get("bounds", ()))):
        entry = launch.jobspec.tasks[binding.entry]
        if binding.entry not in positions:
            positions[binding.entry] = len(positions)
            plan["environments"].append(part_environment(launch, binding.entry, plan["tmpdir"]))
        task: TaskPlan = {
            "rank": binding.rank,
            "argv": [templates.expand(word, index) for word in entry.command],
            "environment": positions[binding.entry],
            "variables": binding.variables,
            "cpus": binding.cpus if settings.pinned else None,
            "stdin": shell.stdin and templates.expand(shell.stdin, index),
            "stdout": _sink(shell.stdout, "stdout", kept, templates, index),
            "stderr": _sink(shell.stderr, "stderr", kept, templates, index),
        }
        plan["tasks"].append(task)
        if binding.threads:
            set_defaults(plan, task, dict.fromkeys(THREAD_COUNTS, str(binding.threads)))


def _add_ports(plan: Plan, launch: NodeLaunch) -> None:
    names, layout = launch.jobspec.ports, launch.layout
    parties = layout.nodes if layout.size > 1 else 1
    plan["ports"] = {"names": list(names), "picks": 0 in layout.ranks, "parties": parties}
    set_regardless(plan, {port_variable(name): port_stand_in(name) for name in names})


def _keep(plan: Plan, launch: NodeLaunch, state_dir: Path) -> KeepPlan:
    layout, templates = launch.layout, Templates(launch, plan["tmpdir"])
    patterns = (
        templates.expand(each, index)
        for each in launch.jobspec.keep
        for index in range(len(layout.ranks) if "{{task" in each else 1)
    )
    spool = plan.get("spool")
    return {
        "patterns": list(dict.fromkeys(patterns)),
        "archive": f"{spool}.files" if spool else str(output.archive_path(state_dir, launch.key)),
        "most": max(output.KEPT_FILES // layout.nodes, _LEAST_KEPT),
        "node": launch.host.name,
        "has_peers": layout.nodes > 1,
        "is_first": 0 in layout.ranks,
    }


def _add_consoles(plan: Plan, launch: NodeLaunch) -> None:
    shell, grant = launch.jobspec.shell, launch.grant
    if launch.jobspec.detach_timeout is not None:
        plan["detach_timeout"] = launch.jobspec.detach_timeout
    if shell.terminal and 0 in launch.layout.ranks:
        plan["terminal"] = shell.terminal
    elif shell.sent_stdin:
        is_typed, size = shell.sent_stdin == "typed", launch.layout.size
        plan["stdin"] = {"is_typed": is_typed, "readers": size, "patience": ABSENCE_SECONDS}
    if len(plan["tasks"]) > 1 and (grant.gpus or grant.slices):  # Each may be shown only some.
        held = devices_in(whole(grant), inventory := launch.host.inventory)
        unhidden = held if "gpus" in plan.get("bounds", ()) else None
        plan["guest_variables"] = gpu_variables(held, inventory, shell.gpu_uuids, unhidden)


def _sink(stream: Stream, name: str, kept: str, templates: Templates, index: int) -> Sink:
    # Opened as written, these two would be the shepherd's own streams.
    if stream.path is None or stream.path in output.OWN_STREAMS:
        name = stream.path.removeprefix("/dev/") if stream.path else name
        return {"path": f"{kept}.{name}", "kept": True, "label": stream.label}
    return {"path": templates.expand(stream.path, index), "kept": False, "label": stream.label}
