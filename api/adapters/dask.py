"""A dask-jobqueue cluster. Each worker is a task, with cores and GPUs of its own."""

import asyncio
import logging
import math
import os
import re
import shlex
import stat
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import parse_bytes
from dask_jobqueue.core import Job, JobQueueCluster
from distributed.deploy.adaptive import Adaptive
from distributed.deploy.local import nprocesses_nthreads
from distributed.deploy.spec import ProcessInterface
from distributed.security import Security

from skerry.api.adapters import common
from skerry.api.submit import Document
from skerry.api.submit.batch_script import Script
from skerry.api.text.job_text import has_ended_badly
from skerry.jobspec.errors import SkerryError

__all__ = ["SkerryCluster"]

_log = logging.getLogger(__name__)

_TLS_CONFIG = "distributed.comm.tls."
_ROLES = ("scheduler", "worker", "client")
_OPENSSL = (
    *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
    *("-nodes", "-keyout", "-", "-subj", "/CN=dask-internal", "-days", "3650"),
)
_BEGIN = "-----BEGIN CERTIFICATE-----"
_OWN_KEY = "the cluster's own"  # as a job's `security`: it travels in the job's files
_OWN_SETTINGS = ("url", "queue", "walltime", "gpus", "gpu-model", "gpu-memory", "mig")
_UNSET = (
    *("cores", "memory", "processes", "python", "interface", "log-directory"),
    *("local-directory", "shared-temp-directory", "extra", "env-extra", "job-extra"),
)
_DEFAULTS = dict.fromkeys(_OWN_SETTINGS + _UNSET) | {
    "name": "dask-worker",
    "death-timeout": 60,
    "shebang": "#!/usr/bin/env bash",
    "worker-command": "distributed.cli.dask_worker",
    "worker-extra-args": [],
    "job-script-prologue": [],
}
dask.config.update_defaults({"jobqueue": {"skerry": _DEFAULTS}})

# Dask's monitor takes the "-1" of a job without GPUs for a GPU's number, and fails to start.
if os.environ.get("CUDA_VISIBLE_DEVICES") == "-1":
    dask.config.set({"distributed.diagnostics.nvml": False})


@cache
def _scheduler_at(url: str | None) -> common.Scheduler:
    return common.Scheduler(url, _log.warning)


class SkerryJob(Job):
    """One Skerry job, whose tasks are Dask workers."""

    config_name = "skerry"
    has_ended = False

    def __init__(
        self, scheduler: str, name: str, config_name: str | None = None, **options: Any
    ) -> None:
        def take(key: str) -> Any:
            given = options.pop(key.replace("-", "_"), None)
            configured = dask.config.get(f"jobqueue.{config_name or 'skerry'}.{key}", None)
            return configured if given is None else given

        self._settings = settings = {key: take(key) for key in _OWN_SETTINGS}
        cores, memory = common.count("cores", take("cores")), take("memory")
        if not cores or not memory:
            raise ValueError("say what each job has, as in SkerryCluster(cores=8, memory='24GB')")
        gpus = common.count("gpus", settings["gpus"]) or 0
        is_on_gpu = bool(gpus or settings["mig"] or settings["gpu-memory"])
        usual = gpus or 1 if is_on_gpu else nprocesses_nthreads(cores)[0]
        workers = common.count("processes", take("processes")) or usual
        if gpus % workers or cores < workers:
            raise ValueError(
                f"{workers} processes cannot each have their own part of {cores} cores and "
                f"{gpus} GPUs; the processes must divide the GPUs, and need a core each"
            )
        if settings["gpu-model"] and settings["gpus"] is None and not is_on_gpu:
            raise ValueError("gpu_model chooses among GPUs; say how many with gpus, or gpus=0")
        self._gpus_each = gpus // workers
        self._memory_each = parse_bytes(memory) // workers

        extra = list(take("worker-extra-args") or ())
        if is_on_gpu and not any("--resources" in str(word) for word in extra):
            extra += ["--resources", f"GPU={self._gpus_each or 1}"]
        self._files: Document = {}
        exports: list[str] = []
        if options.get("security") is _OWN_KEY:
            options["security"] = None
            scheduler = "tls://" + scheduler.rpartition("://")[2]  # It may be a `contact_address`.
            self._files, exports = _key_files()
        # The base class writes one worker's command, by joining these as they stand.
        super().__init__(
            scheduler=shlex.quote(scheduler),
            name=shlex.quote(str(name)) + ("-$SKERRY_TASK_RANK" if workers > 1 else ""),
            config_name=config_name,
            cores=cores // workers,
            memory=self._memory_each,
            processes=1,
            python=take("python") or shlex.quote(sys.executable),
            local_directory=_with_variables(take("local-directory") or "$SKERRY_JOB_TMPDIR"),
            worker_extra_args=extra,
            **options,
        )
        self._job_script_prologue: list[str] = [*exports, *(self._job_script_prologue or ())]
        if self.job_extra_directives:
            raise ValueError("job_extra_directives has no meaning with Skerry")
        self.name, self.job_header = name, ""
        self.worker_processes, self.worker_cores = workers, cores
        self.worker_memory = parse_bytes(memory)
        self._variables = {} if is_on_gpu else {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
        self._scheduler = _scheduler_at(settings["url"])

    def jobspec(self) -> Document:
        options: Document = {"cpu-affinity": "per-task", "gpu-affinity": "per-task"}
        options["exit-timeout"] = "none"  # one worker may retire before the others
        options["pmi"] = "off"  # nor are they the ranks of one program
        if self.log_directory is not None:
            log = Path(self.log_directory, common.file_stem(self.job_name) + "-{{id}}.log")
            options["output"] = {"stdout": common.to_file(str(log))}
        jobspec = common.jobspec(
            ["{{tmpdir}}/script"],
            queue=self._settings["queue"],
            nodes=1,
            tasks=self.worker_processes,
            cores=self.worker_process_threads,
            memory=f"{-(-self._memory_each // 2**20)}MB",
            gpus=self._gpus_each,
            gpu_model=self._settings["gpu-model"],
            gpu_memory=self._settings["gpu-memory"],
            mig=self._settings["mig"],
            duration=common.walltime(self._settings["walltime"]),
            name=self.job_name,
            cwd=str(Path.cwd()),
            environment=os.environ | self._variables,
            shell_options=options,
        )
        script = Script("script", self.job_script()).as_file()
        jobspec["attributes"]["system"]["files"] = {**self._files, "script": script}
        return jobspec

    def check(self) -> None:
        """Raise now if the job can never run, which `scale` could only log later."""
        [fit] = self._scheduler.client.fit([self.jobspec()])["results"]
        if fit["status"] == "unsatisfiable" and fit["reason"]:
            raise SkerryError(f"a job of this cluster can never run: {fit['reason']['message']}")

    async def start(self) -> None:
        # In a thread, since Dask's scheduler shares this loop and must go on during an outage.
        status = await asyncio.to_thread(self._scheduler.submit, self.jobspec())
        self.job_id = status.id
        self._on_status(status)
        self._scheduler.watch(status.id, self._on_status)
        await ProcessInterface.start(self)

    async def close(self) -> None:
        await ProcessInterface.close(self)
        if self.job_id:
            try:
                await asyncio.to_thread(self._cancel)
            except RuntimeError:  # no thread starts once Python is exiting
                self._cancel()

    def _cancel(self) -> None:
        try:
            jobs = self._scheduler.client.cancel_many([self.job_id])["jobs"]
        except SkerryError as error:
            _log.warning("Cannot cancel %s: %s", self.job_id, error)
            return
        # Dask gives a dead worker's tasks to others, or else raises in the program.
        if jobs and has_ended_badly(jobs[0]):
            self._scheduler.acknowledge(self.job_id)

    def _on_status(self, status: common.Status) -> None:
        self.has_ended = status.has_ended
        if status.why and self.status.name != "closed":
            logs = f" (see `skerry logs {status.id}`)"
            has_logs = status.exit_code is not None and self.log_directory is None
            _log.warning("%s: %s%s", self.name, status.why, logs if has_logs else "")


class SkerryCluster(JobQueueCluster):
    """Runs Dask's workers as Skerry jobs: `SkerryCluster(cores=8, memory="32GB", gpus=2)`.

    `cores`, `memory` and `gpus` are those of one job, and its `processes` split them. By default
    there is one process for each GPU. Beside dask-jobqueue's options it takes `gpu_model`,
    `gpu_memory` and `mig` (all for each process), `walltime`, `queue` and `url`. Dask's ports take
    only a key of this program's, unless `security` or `protocol` is given.
    """

    job_cls = SkerryJob

    def __init__(self, n_workers: int = 0, **options: Any) -> None:
        chosen = options.get("protocol") or (options.get("scheduler_options") or {}).get("protocol")
        chosen = chosen or dask.config.get("distributed.comm.require-encryption", None)
        self._has_own_key = options.get("security") is None and not chosen
        if self._has_own_key:
            options["security"] = _own_security()
        elif options.get("security") is False:
            options["security"] = None
        super().__init__(**options)
        job = self._dummy_job
        if job.worker_processes > 1:  # the base class names them only if `processes` is passed
            self.new_spec["group"] = [f"-{rank}" for rank in range(job.worker_processes)]
        if n_workers:
            self.scale(n_workers)

    def scale(
        self, n: int | None = None, jobs: int = 0, memory: Any = None, cores: int | None = None
    ) -> Any:
        # Dask cannot tell which jobs of several workers still wait, and may keep those instead.
        suffixes, job = self.new_spec.get("group", ()), self._dummy_job
        kept = max(
            jobs if n is None else math.ceil(n / job.worker_processes),
            math.ceil(parse_bytes(memory or 0) / job.worker_memory),
            math.ceil((cores or 0) / job.worker_cores),
        )
        here = self.observed
        for name in reversed(list(self.worker_spec) if suffixes else ()):
            if len(self.worker_spec) > kept and here.isdisjoint(name + each for each in suffixes):
                del self.worker_spec[name]
        return super().scale(jobs=kept)

    def adapt(self, *arguments: Any, **options: Any) -> Any:
        if "group" in self.new_spec and not arguments:
            options.setdefault("Adaptive", _WholeJobs)
        return super().adapt(*arguments, **options)

    def _get_worker_security(self, security: Any) -> Any:
        # dask-jobqueue would write the key into the working directory.
        return _OWN_KEY if self._has_own_key else super()._get_worker_security(security)

    async def _start(self) -> None:
        await asyncio.to_thread(self._dummy_job.check)
        await super()._start()

    async def _correct_state_internal(self) -> None:
        # Dask retires a leaving job's workers by the job's name, finds none, and loses their data.
        leaving = self.workers.keys() - self.worker_spec.keys()
        names = [f"{job}{suffix}" for job in leaving for suffix in self.new_spec.get("group", [""])]
        if names and self.worker_spec:
            await self.scheduler_comm.retire_workers(names=names)
        await super()._correct_state_internal()


def _with_variables(path: object) -> str:
    """Quote a path as one word for a shell, which expands only `$TMPDIR` and the like in it."""
    pieces = re.split(r"(\$\w+|\$\{\w+\})", os.path.expanduser(str(path)))  # noqa: PTH111
    quoted = (f'"{piece}"' if odd % 2 else shlex.quote(piece) for odd, piece in enumerate(pieces))
    return "".join(piece for piece in quoted if piece != "''")


class _WholeJobs(Adaptive):
    """Dask's `adapt` for jobs of several workers, which come and go only together.

    Dask's own counts workers. Wanting one, it starts a job of two, finds one too many, cancels the
    job, and begins again. Nor does it replace such a job when it ends.
    """

    def __init__(self, cluster: Any, **options: Any) -> None:
        self._suffixes: list[str] = cluster.new_spec["group"]
        self._have_worked: set[str] = set()
        options.setdefault("worker_key", lambda worker: _job_of(worker.name))
        super().__init__(cluster, **options)

    async def safe_target(self) -> int:
        workers: int = await super().safe_target()
        return workers + -workers % len(self._suffixes)

    async def recommendations(self, target: int) -> Any:
        await self._forget_ended_jobs()
        advice = await super().recommendations(target)
        if advice["status"] == "down":
            spare = (len(self.plan) - target) // len(self._suffixes)
            jobs = sorted(set(map(_job_of, advice["workers"])))[:spare]
            advice["workers"] = [job + suffix for job in jobs for suffix in self._suffixes]
        return advice

    async def _forget_ended_jobs(self) -> None:
        """Let Dask resubmit ended jobs. One whose workers never came would only fail again."""
        jobs = self.cluster.workers
        active = {name for name, job in jobs.items() if not job.has_ended}
        ended = [jobs.pop(name) for name in self._have_worked - active if name in jobs]
        self._have_worked = active & self._have_worked.union(map(_job_of, self.observed))
        for job in ended:
            await job.close()


def _job_of(worker: object) -> str:
    return str(worker).rpartition("-")[0]


@cache
def _own_security() -> Security:
    """Return a TLS key that only this program and its jobs have.

    Without TLS, whoever reaches one of Dask's ports can run code as the cluster's user.
    """
    key, certificate = _new_key()
    settings = {"ca-file": certificate}
    for role in _ROLES:
        settings |= {f"{role}.key": key, f"{role}.cert": certificate}
    named = {_TLS_CONFIG + name: text for name, text in settings.items()}
    if not dask.config.get(_TLS_CONFIG + "ca-file", None):
        dask.config.set(named)  # so that Client(cluster.scheduler_address) connects
    with dask.config.set(named):
        return Security(require_encryption=True)


def _new_key() -> tuple[str, str]:
    with suppress(ImportError):
        made = Security.temporary()
        return made.tls_worker_key, made.tls_worker_cert
    try:
        printed = subprocess.run(_OPENSSL, check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise SkerryError(
            "no key can be made for Dask's ports: install `cryptography` or `openssl`, or pass "
            "security=False if all who can reach them may act as you"
        ) from None
    key, begin, rest = printed.partition(_BEGIN)
    return key, begin + rest


def _key_files() -> tuple[Document, list[str]]:
    """Return the key's files for a job, and the lines by which its workers find them.

    Workers get the client's key too, for tasks that submit tasks.
    """
    files, lines = {}, []
    for name in "ca-file", "worker.key", "worker.cert", "client.key", "client.cert":
        text = getattr(_own_security(), "tls_" + name.replace("-", "_").replace(".", "_"))
        files[name] = {"mode": stat.S_IFREG | 0o600, "encoding": "utf-8", "data": text}
        variable = "DASK_" + (_TLS_CONFIG + name).upper().replace(".", "__").replace("-", "_")
        lines.append(f'export {variable}="$SKERRY_JOB_TMPDIR/{name}"')
    return files, lines
