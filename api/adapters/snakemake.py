"""Snakemake's executor plugin for `--executor skerry`."""

import asyncio
import os
import re
import shlex
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Optional

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase
from snakemake_interface_executor_plugins.utils import encode_target_jobs_cli_args

from skerry.jobspec.errors import SkerryError

if TYPE_CHECKING:
    from skerry.api.submit import Document

_LOGS = Path(".snakemake", "skerry_logs")
_SECONDS_BETWEEN_CHECKS = 0.5  # one cheap call covers all jobs

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # they go in the environment, where `ps` shows none
    auto_deploy_default_storage_provider=False,
)


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    """The options that Snakemake offers as `--skerry-...`."""

    url: Optional[str] = field(  # noqa: UP045  Snakemake cannot read `str | None`
        default=None,
        metadata={"help": "The daemon's address (default: SKERRY_URL, or the local socket)."},
    )


class Executor(RemoteExecutor):
    """Submits each of Snakemake's jobs, under a tag of the run's own."""

    def __post_init__(self) -> None:
        from skerry.api.adapters.common import Scheduler

        self._tag = f"snakemake-{os.urandom(4).hex()}"
        self._makers: dict[str, str] = {}  # the job that makes each file
        try:
            self._scheduler = Scheduler(self.executor_settings.url, self.logger.warning)
            self._scheduler.client.whoami()
        except SkerryError as error:
            raise WorkflowError(f"Skerry: {error}") from None
        self.logger.info(f"To list this run's jobs: skerry jobs --tag {self._tag}")
        _LOGS.mkdir(exist_ok=True)

    def get_job_args(self, job: Any) -> str:
        arguments: str = super().get_job_args(job)
        # Snakemake quotes with repr(), which lets the shell into a name that has an apostrophe.
        for text in *encode_target_jobs_cli_args(job.get_target_spec()), *job.get_wait_for_files():
            arguments = arguments.replace(repr(str(text)), shlex.quote(str(text)))
        # "all" would count the CPUs in sight: twice the cores with SMT, and any in a rehearsal.
        return f"{arguments} --cores {job.threads}" if self.cores == "all" else arguments

    def run_job(self, job: Any) -> None:
        script = self.get_jobscript(job)
        self.write_jobscript(job, script)
        try:
            status = self._scheduler.submit(self._jobspec(job, script), tags=[self._tag])
        except SkerryError as error:
            self.report_job_error(SubmittedJobInfo(job), msg=f"Not submitted to Skerry: {error}. ")
            return
        self._makers |= dict.fromkeys(job.output, status.id)
        self.logger.info(f"Job {job.jobid} is Skerry's {status.id} (log: {_log(job, status.id)}).")
        if status.why:
            self.logger.info(status.why)
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=status.id))

    def _jobspec(self, job: Any, script: str) -> "Document":
        from skerry.api.adapters import common

        # What depends on an input is "<TBD>" until that exists.
        resources = {name: value for name, value in job.resources.items() if str(value) != "<TBD>"}

        def count(name: str) -> int | None:
            return common.count(name, resources.get(name))

        def text(name: str) -> str | None:
            return str(resources[name]) if resources.get(name) else None

        gpus = count("gpu") or count("gpus") or count("nvidia_gpu") or 0
        tasks = count("tasks") or count("nodes") or 1
        cores = max(job.threads, count("cpus_per_task") or 1)
        # With --default-resources every rule has a mem_mb.
        megabytes = (count("mem_mb_per_cpu") or 0) * cores * tasks or count("mem_mb")
        if not (gpus or text("gpu_memory") or text("mig")):
            _check_that_no_gpu_is_meant(dict(job.resources.items()))
        earlier = {self._makers[file] for file in job.input if file in self._makers}
        is_early = self.workflow.remote_execution_settings.immediate_submit
        return common.jobspec(
            common.literal([script]),
            nested=tasks > 1,
            queue=text("queue"),
            nodes=count("nodes") or None,
            tasks=tasks,
            cores=cores,
            memory=f"{-(-megabytes // tasks)}MB" if megabytes else None,
            gpus=gpus,
            gpu_model=text("gpu_model"),
            gpu_memory=text("gpu_memory"),
            mig=text("mig"),
            duration=common.walltime(resources.get("runtime")),
            dependencies=[("afterok", each) for each in sorted(earlier) if is_early],
            name=job.name[:255],
            cwd=str(Path.cwd()),
            environment=os.environ | self.envvars(),
            shell_options={"output": {"stdout": common.to_file(_log(job, "{{id}}"))}},
        )

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        if not active_jobs:  # the first check may come before __post_init__
            return
        by_id = {info.external_jobid: info for info in active_jobs}
        try:
            statuses = list(self._scheduler.statuses(list(by_id)))
        except SkerryError as error:
            raise WorkflowError(f"Cannot check the jobs tagged {self._tag}: {error}") from None
        for status in statuses:
            info = by_id[status.id]
            if not status.has_ended:
                yield info
            elif status.state == "COMPLETED":
                self.report_job_success(info)
            else:
                if info.job.attempt <= info.job.restart_times:
                    self._scheduler.acknowledge(status.id)
                log = _log(info.job, status.id)
                self.report_job_error(info, msg=f"{status.why}. ", aux_logs=[log])

    async def sleep(self) -> None:
        await asyncio.sleep(min(self.next_seconds_between_status_checks, _SECONDS_BETWEEN_CHECKS))

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        # By tag, since the list lacks the jobs that are being checked or submitted just now.
        client = self._scheduler.client
        try:
            if client.has_tag(self._tag):
                client.cancel_many(tag=self._tag)
        except SkerryError as error:
            self.logger.error(f"Cannot cancel the jobs tagged {self._tag}: {error}")


def _check_that_no_gpu_is_meant(resources: dict[str, Any]) -> None:
    """Refuse a rule that asks for a GPU in vain: it would often run all the same, on the CPU."""
    for name in "gpu", "gpus", "nvidia_gpu", "gpu_memory", "mig":
        if str(resources.get(name)) == "<TBD>":
            raise SkerryError(f"{name} depends on an input that does not exist yet")
    for name in "gres", "slurm_extra":
        if re.search(r"(^|--gres[= ]|,)gpu\b|--gpus", str(resources.get(name))):
            raise SkerryError(f"{name} asks only Slurm for GPUs; give the rule `gpu` too")


def _log(job: Any, job_id: str) -> str:
    from skerry.api.adapters.common import file_stem

    return str(_LOGS / f"{file_stem(job.name)}.{job_id}.log")
