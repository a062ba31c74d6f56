"""The allocation that `skerry start` runs in: when it ends, and what Slurm grants of this host.

Unless a site configures it, Slurm binds nothing and hides nothing: a job sees the whole node, and
must keep to its own cores, GPUs and memory by itself.
"""

import contextlib
import math
import re
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from skerry.api.client.rest import RestClient
from skerry.api.start.launchers import World, slurm_step
from skerry.api.text import say
from skerry.jobspec import hostlist, idset
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery import cgroups, sysfs
from skerry.scheduler.discovery.hardware import Cpus
from skerry.scheduler.discovery.host import Host

_HOLDING = re.compile(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES\w*=(.*)$", re.MULTILINE)
_GPU_INDICES = re.compile(r"\bgpu[^(,]*\(IDX:([\d,-]+)\)")
_MEGABYTE = 1 << 20

_claims: list[socket.socket] = []  # held until this process ends
_NO_LIMIT = 2**31 - 1  # seconds; Flux says "none" with this or a larger number
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_ANSWER_SECONDS = 20


class _Record(NamedTuple):
    """The Slurm controller's record of the job on this node."""

    cores: list[Cpus]
    cpus_per_core: int  # a site may count cores or threads as CPUs
    memory: int  # megabytes; 0 where Slurm does not allot it
    gpus: list[int]
    node_has_gpus: bool  # as far as Slurm knows


class SlurmJob:
    """What a Slurm job has of this host.

    The controller is asked only what the variables leave open, since all ranks start at once.
    """

    def __init__(self, environ: Mapping[str, str], world: World, host: Host) -> None:
        self.id = environ["SLURM_JOB_ID"]
        self.error: str | None = None  # why the controller could not tell
        self._environ, self._host = environ, host
        self._machine = [core.cpus for core in sysfs.read(self._host).cores]
        # Another launcher's ranks have the variables of its helpers' step, or of another host.
        self._is_step = slurm_step(environ) is not None and world.launcher in ("srun", None)
        self._is_told = self._is_step or world.launcher is None
        ranks = environ.get("SLURM_GTIDS", "") if world.launcher == "srun" else ""
        self._ranks_here = len(ranks.split(","))

    @classmethod
    def around(cls, environ: Mapping[str, str], world: World) -> "SlurmJob | None":
        # The id alone is what an outer Skerry leaves to its jobs, having kept to the grant itself.
        is_inside = "SLURM_CPUS_ON_NODE" in environ or "SLURM_JOB_NODELIST" in environ
        return cls(environ, world, Host()) if is_inside and "SLURM_JOB_ID" in environ else None

    def cpus(self) -> Cpus:
        """Return this rank's CPUs. Raises SkerryError if the job has nothing of this host."""
        mask, count = self._host.affinity, self._number("SLURM_CPUS_ON_NODE")
        cpuset = cgroups.cpuset(self._host, "cpus") or frozenset().union(*self._machine)
        is_confined = len(_within(self._machine, cpuset)) < len(self._machine)
        is_bound = is_confined or (self._is_step and self._environ.get("SLURM_CPU_BIND_LIST"))
        has_all = self._is_told and count >= sum(map(len, self._machine))
        if has_all or (is_bound and len(_within(self._machine, mask)) <= count):
            return mask
        if record := self._record:
            # A launcher that knows nothing of Slurm may have bound us to another job's cores.
            cores = _within(record.cores, mask) or _within(record.cores, cpuset)
            per_core, job_cores = record.cpus_per_core, len(record.cores)
        else:
            cores = _within(self._machine, mask)
            per_core, job_cores = max(map(len, self._machine)), len(self._machine)
        if not cores:
            return mask
        if count and (self._is_step or not record) and count < job_cores * per_core:
            wanted = math.ceil(count / per_core)
            cores = _claim(cores, wanted, self._ranks_here, self._number("SLURM_LOCALID"))
        return frozenset().union(*cores)

    def gpus(self, visible: Sequence[int]) -> Sequence[int]:
        """Return those of the visible GPUs' indices that are the job's."""
        listed = self._environ.get("SLURM_STEP_GPUS" if self._is_step else "SLURM_JOB_GPUS", "")
        granted = [int(index) for index in re.findall(r"\d+", listed)]
        count = len(granted) or self._number("SLURM_GPUS_ON_NODE")
        if not visible or (self._is_told and len(visible) <= count):
            return visible
        if record := self._record:
            if not record.node_has_gpus and not count:
                is_chosen = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & self._environ.keys()
                return visible if is_chosen or len(record.cores) >= len(self._machine) else []
            if not self._is_step and record.gpus:
                granted, count = record.gpus, len(record.gpus)
        if len(visible) <= count:
            return visible
        return [index for index in visible if index in granted]

    def memory(self) -> int | None:
        """Return the job's memory on this host in bytes, if Slurm allots any."""
        amounts = [self._number("SLURM_MEM_PER_NODE")]
        for each, count in ("CPU", "SLURM_CPUS_ON_NODE"), ("GPU", "SLURM_GPUS_ON_NODE"):
            amounts.append(self._number(f"SLURM_MEM_PER_{each}") * self._number(count))
        # An srun that makes its own allocation may set none of them.
        if not (self._is_told and any(amounts)) and self._record and self._record.memory:
            amounts = [self._record.memory]
        return min(filter(None, amounts), default=0) * _MEGABYTE or None

    def _number(self, name: str) -> int:
        text = self._environ.get(name, "")
        return int(text) if text.isdecimal() else 0

    @cached_property
    def _record(self) -> _Record | None:
        try:
            holdings = self._holdings()
        except (SkerryError, ValueError) as error:
            self.error = str(error)
            return None
        host = socket.gethostname()
        names = [host, host.partition(".")[0]]
        names.insert(0 if self._is_step else 2, self._environ.get("SLURMD_NODENAME", ""))
        node = next((name for name in names if name in holdings), None)
        if node is None:
            raise SkerryError(
                f"Slurm job {self.id} has nothing of {host}; run `srun skerry start`, "
                "or unset SLURM_JOB_ID to use this host all the same"
            )
        try:
            return self._read_record(node, *holdings[node])
        except (SkerryError, ValueError) as error:
            self.error = str(error)
            return None

    def _holdings(self) -> dict[str, Sequence[str]]:
        # An array's id lists all of its tasks. A heterogeneous job's components are all ours.
        shown = self._show("job", self.id).split("\n\n")
        ours = {f"JobId={self.id}", f"HetJobId={self.id}"}
        own = "\n".join(each for each in shown if ours.intersection(each.split()[:3]))
        if not (rows := _HOLDING.findall(own)):
            raise SkerryError("scontrol lists no CPU_IDs")
        return {node: held for nodes, *held in rows for node in hostlist.decode(nodes)}

    def _read_record(self, node: str, cpu_ids: str, memory: str, gres: str) -> _Record:
        shown = self._show("node", node)
        sockets, per_socket, threads, cpus = (
            int(_field(shown, name))
            for name in ("Sockets", "CoresPerSocket", "ThreadsPerCore", "CPUTot")
        )
        # Slurm numbers cores in hwloc's order. A site may have declared each thread a core.
        units = self._machine
        if sockets * per_socket > len(units):
            units = [frozenset([cpu]) for core in units for cpu in sorted(core)]
        places = dict.fromkeys(id // threads % len(units) for id in idset.decode(cpu_ids))
        return _Record(
            cores=[units[place] for place in places],
            cpus_per_core=max(1, cpus // (sockets * per_socket)),
            memory=int(memory),
            gpus=[index for each in _GPU_INDICES.findall(gres) for index in idset.decode(each)],
            node_has_gpus="gpu" in _field(shown, "Gres"),
        )

    def _show(self, kind: str, name: str) -> str:
        own = {k: v for k, v in self._environ.items() if not k.startswith("SCONTROL_")}
        return _ask(own, "scontrol", "--details", "show", kind, name)


def _field(shown: str, name: str) -> str:
    found = re.search(rf"\s{name}=(\S+)", shown)
    return found[1] if found else ""


def _within(cores: Sequence[Cpus], cpus: Cpus) -> list[Cpus]:
    return [core & cpus for core in cores if core & cpus]


def _claim(cores: Sequence[Cpus], count: int, ranks: int, rank: int) -> list[Cpus]:
    """Return a rank's portion of so many cores, where Slurm does not say which.

    Other instances on the host choose in the same way, so each marks its choice with a socket's
    name, which goes when its holder does.
    """
    due = max(1, len(range(rank % ranks, count, ranks)))
    won: list[Cpus] = []
    for core in cores:
        if len(won) < due:
            with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
                mark = stack.enter_context(socket.socket(socket.AF_UNIX))
                mark.bind(f"\0skerry-start-cpu-{min(core)}")
                stack.pop_all()
                _claims.append(mark)
                won.append(core)
    # If all are marked, Slurm has let steps overlap, or has more ranks here than cores.
    return [*won, *(core for core in cores if core not in won)][:due]


def find_end(environ: Mapping[str, str], time_limit: float | None) -> float | None:
    """Return the earliest end of the allocations around this process, in epoch seconds."""
    ends = [time.time() + time_limit] if time_limit else []
    for variables, ends_of in _SYSTEMS.items():
        if all(map(environ.get, variables)):
            try:
                ends += ends_of(environ)
            except (SkerryError, OSError, ValueError) as error:
                if not time_limit:
                    say(
                        f"cannot tell when the allocation in {variables[0]} ends ({error}); "
                        "say it with --time-limit"
                    )
    return min(ends, default=None)


def _slurm_ends(environ: Mapping[str, str]) -> list[float]:
    # Not SLURM_JOB_END_TIME: older versions lack it, and it misses a limit that was changed.
    job, now = environ["SLURM_JOB_ID"], time.time()
    own = {name: value for name, value in environ.items() if not name.startswith("SQUEUE_")}
    # The first task of an array has the array's id, so other tasks may be listed too.
    rows = _ask(own, "squeue", "--noheader", f"--jobs={job}", "--format=%A %L").splitlines()
    left = [_slurm_seconds(text) for id, text in map(str.split, rows) if id == job]
    if step := slurm_step(environ):
        row = _ask(own, "squeue", "--noheader", f"--steps={job}.{step}", "--format=%l %M").split()
        if row and (limit := _slurm_seconds(row[0])) is not None:
            left.append(limit - (_slurm_seconds(row[1]) or 0))
    return [now + seconds for seconds in left if seconds is not None]


def _slurm_seconds(text: str) -> int | None:
    """Parse one of Slurm's durations. Returns None for UNLIMITED, NOT_SET and the like."""
    if not (match := _SLURM_TIME.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _lsf_ends(environ: Mapping[str, str]) -> list[float]:
    job, index = environ["LSB_JOBID"], environ.get("LSB_JOBINDEX", "0")
    which = job if index == "0" else f"{job}[{index}]"
    plain = {**environ, "LSB_HMS_TIME_FORMAT": "N"}  # whatever the user or lsf.conf prefers
    left = _ask(plain, "bjobs", "-noheader", "-o", "time_left", which)
    if left == "-":
        return []
    # L marks a run limit. With E or X the time follows from an estimate, which ends no job.
    if not (match := re.fullmatch(r"(\d+):(\d+) +L", left)):
        raise SkerryError(f"bjobs shows {left!r:.80}, which is no run limit")
    return [time.time() + (int(match[1]) * 60 + int(match[2])) * 60]


def _flux_ends(environ: Mapping[str, str]) -> list[float]:
    left = float(_ask(environ, "flux", "job", "timeleft"))
    return [time.time() + left] if left < _NO_LIMIT else []


def _skerry_ends(environ: Mapping[str, str]) -> list[float]:
    client = RestClient(environ["SKERRY_URL"], environ.get("SKERRY_TOKEN"))
    job = client.job(environ["SKERRY_JOB_ID"])
    return [job["expiration"]] if job["expiration"] else []


_SYSTEMS = {
    ("SLURM_JOB_ID",): _slurm_ends,
    ("LSB_JOBID",): _lsf_ends,
    ("FLUX_URI",): _flux_ends,
    ("SKERRY_JOB_ID", "SKERRY_URL"): _skerry_ends,
}


def _ask(environ: Mapping[str, str], *command: str) -> str:
    """Return a command's output. Raises SkerryError if it fails, is missing or hangs."""
    try:
        done = subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SkerryError(str(error)) from error
    if done.returncode:
        raise SkerryError(done.stderr.strip()[-200:] or f"{command[0]} failed")
    return done.stdout.strip()
