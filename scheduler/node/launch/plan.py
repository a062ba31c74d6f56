"""Turns a node's launch into a plan, so that the shepherd has nothing left to decide."""

import base64
import tempfile
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from math import inf
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec import idset, template
from skerry.jobspec.model import Stream
from skerry.scheduler.model.job import USUAL_EXIT_TIMEOUT
from skerry.scheduler.model.parts import NodeLaunch
from skerry.scheduler.node.accounts import other_group, other_user, working_directory
from skerry.scheduler.node.launch import environment, layout, output, pmi
from skerry.scheduler.node.launch.binding import bind_tasks
from skerry.scheduler.node.launch.containment import Enforcer
from skerry.scheduler.node.shepherd.cleanup import new_tmpdir
from skerry.scheduler.node.shepherd.protocol import Plan, Sink, TaskPlan

# Adds one concern to a plan. It may raise SkerryError to fail the job.
LaunchHook = Callable[[Plan, NodeLaunch], None]


class Settings(NamedTuple):
    """What the node itself contributes to each plan."""

    state_dir: Path
    pinned: bool
    grace: float
    kept_limit: int
    hooks: Sequence[LaunchHook] = ()
    enforcer: Enforcer | None = None


def plan_for(launch: NodeLaunch, settings: Settings) -> Plan:
    """Returns the part's plan. Raises SkerryError if the part cannot run as the job asks."""
    plan = _without_tasks(launch, settings)
    _add_submitter(plan, launch)
    if settings.enforcer and (bounds := settings.enforcer.bounds(launch)) is not None:
        plan["bounds"] = bounds
    _add_tasks(plan, launch, settings)
    if bootstrap := launch.layout.bootstrap:
        pmi.apply(plan, launch, bootstrap)
    for hook in settings.hooks:
        hook(plan, launch)
    if streams := output.due(launch):
        sinks = (task[name] for task in plan["tasks"] for name in streams)
        plan["truncate"] = sorted({sink["path"] for sink in sinks if not sink["kept"]})
    return plan


def lasting_files(launch: NodeLaunch, streams: Collection[str]) -> set[str]:
    """Returns the files of those streams that outlive the part. A path may be relative."""
    jobspec, templates = launch.jobspec, _Templates(launch, "")
    paths = filter(output.is_lasting, (getattr(jobspec.shell, name).path for name in streams))
    return {
        str(Path(jobspec.cwd or "", templates.expand(path, index)))
        for path in paths
        for index in range(len(launch.layout.ranks))
    }


def _without_tasks(launch: NodeLaunch, settings: Settings) -> Plan:
    jobspec, shell, most = launch.jobspec, launch.jobspec.shell, launch.max_output
    limit = output.kept_limit(jobspec, settings.kept_limit if most is None else most)
    plan: Plan = {
        "tasks": [],
        "environments": [],
        "tmpdir": new_tmpdir(tempfile.gettempdir(), settings.state_dir),
        "cwd": working_directory(jobspec, launch.uid),
        "grace": settings.grace,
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
    if launch.warnings:
        plan["warnings"] = list(launch.warnings)
    if launch.is_leased:
        plan["lease"] = True
    if shell.exit_timeout is None:
        plan["exit_timeout"], plan["spares_success"] = USUAL_EXIT_TIMEOUT, True
    elif shell.exit_timeout < inf:
        plan["exit_timeout"] = shell.exit_timeout
    if shell.exit_on_error:
        plan["exit_on_error"] = True
    if jobspec.nested:
        plan["has_instance"] = True
    return plan


def _add_submitter(plan: Plan, launch: NodeLaunch) -> None:
    shell = launch.jobspec.shell
    if shell.rlimits:
        plan["rlimits"] = list(shell.rlimits)
    if shell.umask is not None:
        plan["umask"] = shell.umask
    if group := other_group(launch.jobspec, launch.uid):
        plan["group"] = group
    if user := other_user(launch.uid):
        plan["user"] = user


def _add_tasks(plan: Plan, launch: NodeLaunch, settings: Settings) -> None:
    if launch.is_spooled:
        kept = plan["spool"] = output.spool_stem(settings.state_dir, launch.key)
    else:
        kept = output.kept_stem(settings.state_dir, launch.key.job)
    shell, templates = launch.jobspec.shell, _Templates(launch, plan["tmpdir"])
    positions: dict[int, int] = {}  # of each task entry's environment
    for index, binding in enumerate(bind_tasks(launch, "gpus" in plan.get("bounds", ()))):
        entry = launch.jobspec.tasks[binding.entry]
        if binding.entry not in positions:
            positions[binding.entry] = len(positions)
            variables = environment.part_environment(launch, plan["tmpdir"], entry.environment)
            plan["environments"].append(variables)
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
            environment.set_defaults(plan, task, environment.thread_variables(binding.threads))


class _Templates:
    """Fills in tags such as {{id}} and {{task.rank}} for the tasks of one part."""

    def __init__(self, launch: NodeLaunch, tmpdir: str) -> None:
        self._launch, self._tmpdir = launch, tmpdir

    def expand(self, text: str, index: int) -> str:
        if "{{" not in text:
            return text
        rank = str(self._launch.layout.ranks[index])
        own = dict.fromkeys(("task.id", "task.rank", "taskid"), rank)
        own |= dict.fromkeys(("task.index", "task.localid"), str(index))
        return template.expand(text, self._tags | own)

    @cached_property
    def _tags(self) -> dict[str, str]:
        launch, tasks, held = self._launch, self._launch.layout, layout.whole(self._launch.grant)
        return output.job_tags(launch.jobspec, launch.key.job, (tasks.nodes, tasks.size)) | {
            "tmpdir": self._tmpdir,
            "node.id": str(tasks.node),
            "node.name": launch.host.name,
            "node.cores": idset.encode_mask(held.cores),
            "node.gpus": idset.encode_mask(held.gpus),
            "node.ncores": str(held.cores.bit_count()),
            "node.ngpus": str(held.gpus.bit_count()),
        }


def _sink(stream: Stream, name: str, kept: str, templates: _Templates, index: int) -> Sink:
    # Opened as written, these two would be the shepherd's own streams.
    if stream.path is None or stream.path in output.OWN_STREAMS:
        name = stream.path.removeprefix("/dev/") if stream.path else name
        return {"path": f"{kept}.{name}", "kept": True, "label": stream.label}
    return {"path": templates.expand(stream.path, index), "kept": False, "label": stream.label}
