"""PSI/J's executor for `JobExecutor.get_instance("skerry")`."""

import builtins
import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from psij import (
    InvalidJobException,
    Job,
    JobExecutor,
    JobExecutorConfig,
    JobState,
    JobStatus,
    ResourceSpecV1,
    SubmitException,
)

from skerry import api
from skerry.jobspec.errors import SkerryError

if TYPE_CHECKING:
    from skerry.api.adapters.common import Status
    from skerry.api.submit import Document

_log = logging.getLogger(__name__)

_STATES = {
    "WAITING": JobState.QUEUED,
    "RUNNING": JobState.ACTIVE,
    "COMPLETED": JobState.COMPLETED,
    "CANCELED": JobState.CANCELED,
}
_CUSTOM = ("gpu_model", "gpu_memory", "gpu_affinity", "mig", "urgency")

# PSIJ_NODEFILE names the node of each process. Across nodes, only a nested job can learn them.
_NODEFILE = """\
export PSIJ_NODEFILE="$SKERRY_JOB_TMPDIR/nodefile.$SKERRY_TASK_RANK"
if [ "$SKERRY_JOB_NNODES" = 1 ]; then
    for ((i = 0; i < {processes}; i++)); do echo "$SKERRY_NODE"; done >"$PSIJ_NODEFILE"
else
    {across_nodes}
fi
"""


class SkerryJobExecutor(JobExecutor):
    """Submits PSI/J's jobs, and reports their states from a thread."""

    def __init__(self, url: str | None = None, config: Any = None) -> None:
        from skerry.api.adapters.common import Scheduler

        super().__init__(url=url, config=config or JobExecutorConfig())
        self._scheduler = Scheduler(url, _log.warning)

    def submit(self, job: Any) -> None:
        spec = self._check_job(job)
        try:
            jobspec, urgency = self._jobspec(job, spec)
        except (SkerryError, ValueError, InvalidJobException) as error:
            job.executor = None  # so that it can be mended and submitted again
            raise InvalidJobException(str(error), error) from None
        try:
            status = self._scheduler.submit(jobspec, urgency)
        except SkerryError as error:
            job.executor = None
            if isinstance(error, api.RefusedError) and error.status == 422:
                raise InvalidJobException(str(error), error) from None
            is_transient = isinstance(error, api.UnreachableError)
            raise SubmitException(str(error), error, is_transient) from None
        job._native_id = status.id
        self._report(job, status)
        self._scheduler.watch(status.id, partial(self._report, job))

    def cancel(self, job: Any) -> None:
        if job.native_id is None:
            raise SubmitException("The job has not been submitted.")
        with _as_submit_exception():
            self._scheduler.client.cancel_many([job.native_id])

    def list(self) -> builtins.list[str]:
        client = self._scheduler.client
        with _as_submit_exception():
            active = client.jobs(state="active", user=client.whoami()["user"])
        return [job["id"] for job in active["jobs"]]

    def attach(self, job: Any, native_id: str) -> None:
        from skerry.jobspec import jobid

        if job.status.state != JobState.NEW or job.executor is not None:
            raise InvalidJobException("Only a new job can be attached.")
        try:
            job._native_id = jobid.encode(jobid.decode(str(native_id)))
        except SkerryError as error:
            raise InvalidJobException(str(error), error) from None
        with _as_submit_exception():
            self._scheduler.client.whoami()  # with no daemon, the job would seem to fail
        job.executor = self
        self._scheduler.watch(job.native_id, partial(self._report, job))

    def _report(self, job: Any, status: "Status") -> None:
        if status.state == "RUNNING" or status.exit_code is not None:
            self._set_job_status(job, JobStatus(JobState.ACTIVE))  # also if it was too quick to see
        state = _STATES.get(status.state, JobState.FAILED)
        if state == JobState.FAILED:  # PSI/J leaves it to the program what to make of that.
            self._scheduler.acknowledge(status.id)
        details = {"exit_code": status.exit_code, "message": status.why or None}
        self._set_job_status(job, JobStatus(state, **details))

    def _jobspec(self, job: Any, spec: Any) -> tuple["Document", int | None]:
        from skerry.api.adapters import common

        if not spec.executable:
            raise SkerryError("the job has no executable")
        wanted, attributes = spec.resources, spec.attributes
        # Counted anew, since PSI/J does not when a field is assigned to.
        layout = ResourceSpecV1(wanted.node_count, wanted.process_count, wanted.processes_per_node)
        processes, nodes = layout.computed_process_count, layout.computed_node_count
        has_launcher = bool(spec.launcher or spec.pre_launch or spec.post_launch)
        is_laid_out = wanted.node_count or wanted.processes_per_node or wanted.exclusive_node_use
        custom = _custom_attributes(attributes)
        urgency = common.count("skerry.urgency", custom.get("urgency"))
        if attributes.reservation_id:
            self._scheduler.warn_once("reservation_id has no effect with Skerry")

        if has_launcher:
            command, options = self._launch_command(job, layout, custom), {}
            ask = f"skerry run -N{nodes} -n{processes} /bin/sh -c 'echo $SKERRY_NODE'"
            across_nodes = f'{ask} | sort >"$PSIJ_NODEFILE"'
        else:
            command, options = _command(spec), _streams(spec)
            options["gpu-affinity"] = custom.get("gpu_affinity", "on")
            across_nodes = "unset PSIJ_NODEFILE"
        script = _NODEFILE.format(processes=processes, across_nodes=across_nodes)
        inherited = os.environ if spec.inherit_environment else {}
        return common.jobspec(
            ["/bin/bash", "-c", f"{script}exec -- {common.shell_words(command)}"],
            nested=has_launcher and processes > 1,
            queue=attributes.queue_name,
            nodes=nodes if is_laid_out or has_launcher else None,
            tasks=processes,
            cores=wanted.cpu_cores_per_process or 1,
            gpus=wanted.gpu_cores_per_process,
            memory=-(-wanted.memory // processes) if wanted.memory else None,
            exclusive=wanted.exclusive_node_use,
            duration=attributes.duration.total_seconds() if attributes.duration else 0,
            name=(Path(spec.name).name if spec.name == spec.executable else spec.name)[:255],
            cwd=str(Path(spec.directory or "").expanduser().absolute()),
            environment={**inherited, **(spec.environment or {})},
            gpu_model=custom.get("gpu_model"),
            gpu_memory=custom.get("gpu_memory"),
            mig=custom.get("mig"),
            shell_options=options,
        ), urgency

    def _launch_command(self, job: Any, layout: Any, custom: dict[str, str]) -> builtins.list[str]:
        """Return the command of a PSI/J launcher, which runs once and opens the job's files."""
        from skerry.api.adapters import common

        spec = copy.copy(job.spec)
        spec.resources, wanted = layout, spec.resources
        if not spec.launcher and layout.computed_process_count > 1:
            flags = {
                "--nodes": layout.computed_node_count,
                "--ntasks": layout.computed_process_count,
                "--cores-per-task": wanted.cpu_cores_per_process,
                "--gpus-per-task": wanted.gpu_cores_per_process,
                "--gpu-mem": custom.get("gpu_memory"),
                "--mig": custom.get("mig"),
                "--setopt=gpu-affinity": custom.get("gpu_affinity"),
                "--input": spec.stdin_path,
            }
            options = [f"{flag}={value}" for flag, value in flags.items() if value]
            spec.arguments = ["run", *options, "--", *common.literal(_command(spec))]
            spec.executable = "skerry"
        stand_in = Job(spec)
        stand_in._id = job.id
        launcher = self._get_launcher(spec.launcher or "single")
        return [str(word) for word in launcher.get_launch_command(stand_in)]


@contextmanager
def _as_submit_exception() -> Iterator[None]:
    try:
        yield
    except SkerryError as error:
        raise SubmitException(str(error), error) from None


def _command(spec: Any) -> list[str]:
    return [str(word) for word in (spec.executable, *(spec.arguments or ()))]


def _streams(spec: Any) -> "Document":
    from skerry.api.adapters.common import to_file

    paths = {"stdout": spec.stdout_path, "stderr": spec.stderr_path}
    # Left unsaid, stderr would follow stdout into its file.
    output = {name: to_file(str(path)) if path else {"type": "kvs"} for name, path in paths.items()}
    stdin = {"input": {"stdin": to_file(str(spec.stdin_path))}} if spec.stdin_path else {}
    return {"output": output, **stdin}


def _custom_attributes(attributes: Any) -> dict[str, str]:
    found = {}
    for key, value in (attributes.custom_attributes or {}).items():
        owner, _, name = key.partition(".")
        if owner != "skerry":
            continue
        if name not in _CUSTOM:
            known = ", ".join(f"skerry.{each}" for each in _CUSTOM)
            raise SkerryError(f"unknown custom attribute {key!r}; expected one of {known}")
        found[name] = str(value)
    return found
