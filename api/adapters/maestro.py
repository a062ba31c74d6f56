"""Maestro's script adapter for `batch: {type: skerry}`."""

import json
import logging
import math
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from maestrowf.abstracts.enums import CancelCode, JobStatusCode, State, SubmissionCode
from maestrowf.abstracts.interfaces import SchedulerScriptAdapter
from maestrowf.interfaces.script import CancellationRecord, SubmissionRecord
from maestrowf.utils import make_safe_path

from skerry import api
from skerry.jobspec.errors import SkerryError, likely

if TYPE_CHECKING:
    from skerry.api.adapters.common import Scheduler, Status
    from skerry.api.submit import Document

_log = logging.getLogger(__name__)

# As Maestro's Flux adapter has them.
_URGENCIES = {"held": 0, "minimal": 1, "low": 9, "medium": 16, "high": 24, "expedited": 31}
_STATES = {
    "WAITING": "QUEUED",
    "RUNNING": "RUNNING",
    "COMPLETED": "FINISHED",
    "FAILED": "FAILED",
    "CANCELED": "CANCELLED",
    "TIMEOUT": "TIMEDOUT",
    "UNKNOWN": "UNKNOWN",
}
_BATCH_KEYS = {"type", "shell", "url", "queue", "launcher_args", "host", "bank"}
_COUNTS = ("nodes", "procs", "cores per task", "gpus")


@cache
def _scheduler(url: str | None) -> "Scheduler":
    """Return a lasting client, which rides out a restart. Maestro makes an adapter each round."""
    from skerry.api.adapters.common import Scheduler

    return Scheduler(url, _log.warning)


class SkerryScriptAdapter(SchedulerScriptAdapter):
    """Submits each scheduled step of a study as a job, by default with a nested instance."""

    key = "skerry"
    extension = "skerry.sh"
    # Maestro's own reaches to the last bracket on the line, which may be the command's.
    launcher_regex = re.compile(r"\$\(LAUNCHER\)\[(?P<alloc>[^]\n]*)\]")

    def __init__(self, **batch: Any) -> None:
        super().__init__(**batch)
        self._batch = batch
        self._url = batch.get("url")

    def get_header(self, step: Any) -> str:
        return f"#!{self._exec}"

    def get_parallelize_command(self, procs: Any, nodes: Any = None, **run: Any) -> str:
        if not run.get("nested", True):
            return ""  # the script is itself the tasks
        flags = {"-N": nodes, "-n": procs, "-c": run.get("cores per task"), "-g": run.get("gpus")}
        if not procs and _is_packable(run):
            flags["-n"] = nodes
        words = [f"{flag}{str(value).strip()}" for flag, value in flags.items() if value]
        if _exclusive(run, "launcher"):
            words.append("--exclusive")
        return shlex.join(["skerry", "run", *words, *_options(self._batch.get("launcher_args"))])

    def _substitute_parallel_command(self, step_cmd: str, **run: Any) -> str:
        # Maestro's own fails on counts that are parameters or unset, and on both forms at once.
        run |= _counts(run)
        if self.launcher_regex.search(step_cmd):
            if not run.get("nested", True):
                raise ValueError("$(LAUNCHER)[...] needs a nested step: remove `nested: false`")
            most = {name: run[name] or math.inf for name in ("nodes", "procs")}
            step_cmd = super()._substitute_parallel_command(step_cmd, **run | most)
        return step_cmd.replace(self.launcher_var, self.get_parallelize_command(**run))

    def _write_script(self, ws_path: str, step: Any) -> tuple[bool, str, str | None]:
        def write(name: str, command: str) -> str:
            path: str = make_safe_path(ws_path, f"{name}.{self.extension}")
            Path(path).write_text(f"{self.get_header(step)}\n\n{command}\n", encoding="utf-8")
            return path

        is_scheduled, command, restart = self.get_scheduler_command(step)
        restart_path = write(f"{step.name}.restart", restart) if restart else None
        return is_scheduled, write(step.name, command), restart_path

    def submit(
        self,
        step: Any,
        path: str,
        cwd: str,
        job_map: object = None,
        env: Mapping[str, str] | None = None,
    ) -> Any:
        try:
            scheduler = _scheduler(self._url)
            for name in self._batch.keys() - _BATCH_KEYS | step.run.keys() & {"reservation", "qos"}:
                if meant := likely(name, _BATCH_KEYS - {"host", "bank"}):
                    raise SkerryError(f"batch: unknown key {name!r}; did you mean {meant!r}?")
                if self._batch.get(name) or step.run.get(name):
                    scheduler.warn_once(f"'{name}' has no effect with Skerry")
            jobspec = self._jobspec(step, path, cwd, env or os.environ)
            job = scheduler.submit(jobspec, self.get_priority(step.run.get("priority", "medium")))
        except SkerryError as error:
            _log.error("Step '%s' was not submitted: %s", step.real_name, error)
            return SubmissionRecord(SubmissionCode.ERROR, 1)
        _log.info("Step '%s': %s", step.real_name, job.why or f"submitted as {job.id}")
        return SubmissionRecord(SubmissionCode.OK, 0, job.id)

    def _jobspec(self, step: Any, path: str, cwd: str, env: Mapping[str, str]) -> "Document":
        from skerry.api.adapters import common

        run, counts = step.run, _counts(step.run)
        stem = common.file_stem(step.name)
        output = {f"std{end}": common.to_file(stem + ".{{id}}." + end) for end in ("out", "err")}
        return common.jobspec(
            common.literal([str(Path(path).absolute())]),
            nested=bool(run.get("nested", True)),
            queue=self._batch.get("queue"),
            nodes=counts["nodes"] or None,
            tasks=counts["procs"] or (counts["nodes"] if _is_packable(run) else None),
            cores=counts["cores per task"] or 1,
            gpus=counts["gpus"] or 0,
            exclusive=bool(_exclusive(run, "allocation")),
            duration=common.walltime(_as_written(run.get("walltime"), Path(cwd).absolute())),
            name=step.real_name[:255],
            cwd=str(Path(cwd).absolute()),
            environment=env,
            shell_options={"output": output},
        )

    def get_priority(self, priority: str | float) -> int:
        if isinstance(priority, str):
            return _URGENCIES[priority.lower()]
        return math.ceil(priority * _URGENCIES["expedited"])

    def check_jobs(self, joblist: list[str]) -> tuple[Any, dict[str, Any]]:
        try:
            statuses = list(_scheduler(self._url).statuses(joblist))
        except SkerryError as error:
            if not joblist:
                return JobStatusCode.OK, {}  # local steps need no daemon
            _log.error("Cannot check the jobs: %s", error)
            is_passing = isinstance(error, api.UnreachableError)  # ERROR would abort the study
            return JobStatusCode.NOJOBS if is_passing else JobStatusCode.ERROR, {}
        for status in statuses:
            if status.why:
                _log.warning("%s", status.why)
            if status.is_lost or status.state == "TIMEOUT":  # Maestro restarts it, or fails.
                _scheduler(self._url).acknowledge(status.id)
        return JobStatusCode.OK, {status.id: self._state(status) for status in statuses}

    def _state(self, status: "Status") -> Any:
        return State.HWFAILURE if status.is_lost else State[_STATES[status.state]]

    def cancel_jobs(self, joblist: list[str]) -> Any:
        try:
            _scheduler(self._url).client.cancel_many(joblist)
        except SkerryError as error:
            _log.error("Cannot cancel the jobs: %s", error)
            return CancellationRecord(CancelCode.ERROR, 1)
        return CancellationRecord(CancelCode.OK, 0)


def _counts(run: Mapping[str, Any]) -> dict[str, int | None]:
    from skerry.api.adapters.common import count

    return {name: count(name, run.get(name)) for name in _COUNTS}


def _as_written(walltime: object, workspace: Path) -> object:
    """Return a walltime as the study's file has it. YAML reads a bare 1:30:00 as 5400 minutes."""
    if not str(walltime).isdigit():
        return walltime
    root = next((each for each in workspace.parents if (each / "batch.info").exists()), None)
    spellings = _spellings(root).get(str(walltime), set()) if root else set()
    clocks = [each for each in spellings if ":" in each]
    if clocks and len(clocks) < len(spellings):
        raise SkerryError(
            f"YAML reads {clocks[0]} as {walltime}, which the study has too; put it in quotes"
        )
    return f"{walltime}s" if clocks else walltime


@cache
def _spellings(root: Path) -> dict[str, set[str]]:
    """Return the ways in which each whole number is written in the study."""
    found = defaultdict(set)
    for path in root.glob("*.y*ml"):
        with suppress(OSError, yaml.YAMLError):  # another file, which a step has put there
            for token in yaml.scan(path.read_bytes()):
                if isinstance(token, yaml.ScalarToken) and re.fullmatch("[0-9:]+", token.value):
                    value = yaml.safe_load(token.value) if token.plain else token.value
                    found[str(value)].add(token.value)
    return found


def _is_packable(run: Mapping[str, Any]) -> bool:
    """Return whether others may use a step's nodes. With `nodes` alone, it takes whole ones."""
    amounts = run.get("cores per task") or run.get("gpus")
    return bool(amounts) or _exclusive(run, "allocation") is False


def _exclusive(run: Mapping[str, Any], of: str) -> bool | None:
    given = run.get("exclusive")
    value = (given if isinstance(given, dict) else {"allocation": given}).get(of)
    return None if value in (None, "") else str(value).lower() in ("true", "yes", "1")


def _options(given: Mapping[str, Any] | None) -> Iterator[str]:
    """Yield flags for `{label-io: , setopt: {gpu-affinity: per-task}}`, as Flux's adapter does."""
    for name, value in (given or {}).items():
        flag = f"-{name}" if len(name) == 1 else f"--{name}"
        if isinstance(value, dict):
            for key, each in value.items():
                text = each if isinstance(each, str) else json.dumps(each)
                yield from (flag, key if each is None else f"{key}={text}")
        elif value is None or value is True:
            yield flag
        elif value is not False:
            yield f"{flag}{value}" if len(name) == 1 else f"{flag}={value}"
