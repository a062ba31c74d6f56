"""Turns a launch into a plan for each node, so that the shepherd has nothing left to decide."""

import base64
import os
import tempfile
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from skerry.jobspec import idset, template
from skerry.jobspec.model import Stream, Task
from skerry.scheduler.node import affinity, environment, layout, output
from skerry.scheduler.node.devices import gpu_variables
from skerry.scheduler.node.interface import Launch
from skerry.scheduler.node.ranks import task_ranks
from skerry.scheduler.node.shepherd.protocol import Plan, Sink, TaskPlan
from skerry.scheduler.node.shepherd.streams import OUTPUTS

# Opened as written, the two devices would be the shepherd's own streams.
_KEPT_NAMES: dict[str | None, output.StreamName | None] = {
    None: None,
    "/dev/stdout": "stdout",
    "/dev/stderr": "stderr",
}


class Settings(NamedTuple):
    state_dir: Path
    pinned: bool
    grace: float
    kept_limit: int


def plans_for(launch: Launch, settings: Settings) -> list[Plan]:
    """One for each grant. Raises SkerryError if the job cannot be laid out."""
    job = _Job(launch, settings)
    plans = [_Part(job, node).plan() for node in range(len(launch.hosts))]
    shell = launch.jobspec.shell
    if not shell.append and (shell.stdout.path or shell.stderr.path):
        _assign_truncation(plans, launch)
    return plans


def _assign_truncation(plans: list[Plan], launch: Launch) -> None:
    """A file is truncated once, by the first part that names it, before any later part starts."""
    seen: set[str] = set()
    previous = None
    for plan, grant in zip(plans, launch.allocation.grants, strict=True):
        sinks = (task[name] for task in plan["tasks"] for name in OUTPUTS)
        paths = {sink["path"] for sink in sinks if not sink["kept"]}
        plan["truncate"] = sorted(paths - seen)
        seen |= paths
        if previous is not None:
            plan["after"] = previous
        previous = grant.rank


class _Job:
    def __init__(self, launch: Launch, settings: Settings) -> None:
        self.launch = launch
        self.settings = settings
        self.crews = layout.lay_out(launch.jobspec, launch.allocation, launch.hosts)
        self.counts = [sum(crew.size for crew in node) for node in self.crews]
        self.size = sum(self.counts)
        self.cwd = output.working_directory(launch.jobspec, launch.uid)
        self.ranks = task_ranks(launch.jobspec, self.counts, launch.hosts, self.cwd)
        self.kept_stem = output.kept_stem(settings.state_dir, launch.job)
        self.common = self._common()

    @cached_property
    def tags(self) -> dict[str, str]:
        return output.job_tags(self.launch.jobspec, self.launch.job, self.counts)

    def _common(self) -> Plan:
        jobspec, shell = self.launch.jobspec, self.launch.jobspec.shell
        limit = shell.output_limit
        plan: Plan = {
            "tasks": [],
            "environments": [],
            "tmpdir": "",
            "cwd": self.cwd,
            "grace": self.settings.grace,
            "kept_limit": self.settings.kept_limit if limit is None else limit,
        }
        if jobspec.files:
            plan["files"] = [
                (file.path, file.mode, base64.b64encode(file.data).decode(), file.mtime)
                for file in jobspec.files
            ]
        if shell.rlimits:
            plan["rlimits"] = list(shell.rlimits)
        if limit is not None:
            plan["output_limit"] = limit
        if jobspec.duration:
            plan["duration"] = jobspec.duration
        if shell.signal:
            plan["signal"] = shell.signal
        if shell.exit_timeout is not None:
            plan["exit_timeout"] = shell.exit_timeout
        if shell.exit_on_error:
            plan["exit_on_error"] = True
        return plan


class _Part:
    def __init__(self, job: _Job, node: int) -> None:
        self._job = job
        self._node = node
        self._shell = job.launch.jobspec.shell
        self._grant = job.launch.allocation.grants[node]
        self._host = job.launch.hosts[node]
        self._tmpdir = f"{tempfile.gettempdir()}/skerry-job-{os.urandom(8).hex()}"

    def plan(self) -> Plan:
        job, shell = self._job, self._shell
        crews = job.crews[self._node]
        cpus = affinity.task_cpus(shell.cpu_affinity, crews, self._grant, self._host)
        devices = affinity.task_devices(shell.gpu_affinity, crews, self._grant, self._host)
        plan = job.common.copy()
        plan["tmpdir"], plan["tasks"], plan["environments"] = self._tmpdir, [], []
        entry = None
        for crew in crews:
            if crew.task is not entry:
                entry = crew.task
                plan["environments"].append(self._environment(entry))
            for index in range(len(plan["tasks"]), len(plan["tasks"]) + crew.size):
                task = self._task(crew.task, index, len(plan["environments"]) - 1)
                task["cpus"] = cpus[index] if job.settings.pinned else None
                task["variables"] |= gpu_variables(
                    devices[index], self._host.inventory, shell.gpu_uuids
                )
                plan["tasks"].append(task)
        return plan

    def _environment(self, entry: Task) -> dict[str, str]:
        return environment.part_environment(
            self._job.launch, self._host, self._job.size, self._tmpdir, entry.environment
        )

    def _task(self, entry: Task, index: int, environment_index: int) -> TaskPlan:
        rank = self._job.ranks[self._node][index]
        return {
            "rank": rank,
            "argv": [self._expand(word, index) for word in entry.command],
            "environment": environment_index,
            "variables": environment.rank_variables(rank, index),
            "cpus": None,
            "stdin": self._shell.stdin and self._expand(self._shell.stdin, index),
            "stdout": self._sink(self._shell.stdout, "stdout", index),
            "stderr": self._sink(self._shell.stderr, "stderr", index),
        }

    def _sink(self, stream: Stream, name: output.StreamName, index: int) -> Sink:
        if stream.path in _KEPT_NAMES:
            name = _KEPT_NAMES[stream.path] or name
            return {"path": f"{self._job.kept_stem}.{name}", "kept": True, "label": stream.label}
        return {"path": self._expand(stream.path, index), "kept": False, "label": stream.label}

    def _expand(self, text: str, index: int) -> str:
        if "{{" not in text:
            return text
        rank = str(self._job.ranks[self._node][index])
        own = dict.fromkeys(("task.id", "task.rank", "taskid"), rank)
        own |= dict.fromkeys(("task.index", "task.localid"), str(index))
        return template.expand(text, self._tags | own)

    @cached_property
    def _tags(self) -> dict[str, str]:
        held = layout.whole(self._grant)
        return self._job.tags | {
            "tmpdir": self._tmpdir,
            "node.id": str(self._node),
            "node.name": self._host.name,
            "node.cores": idset.encode_mask(held.cores),
            "node.gpus": idset.encode_mask(held.gpus),
            "node.ncores": str(held.cores.bit_count()),
            "node.ngpus": str(held.gpus.bit_count()),
        }
