"""When the allocation ends, as the system that granted it says."""

import re
import time
from collections.abc import Mapping

from skerry.api.client.rest import RestClient
from skerry.api.start.asking import ask
from skerry.api.start.launchers import slurm_step
from skerry.api.text import say
from skerry.jobspec.errors import SkerryError

_NO_LIMIT = 2**31 - 1  # seconds; Flux says "none" with this or a larger number
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


def find_end(environ: Mapping[str, str], time_limit: float | None) -> float | None:
    """The earliest, since allocations nest. In seconds since the epoch."""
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


def _slurm(environ: Mapping[str, str]) -> list[float]:
    # Not SLURM_JOB_END_TIME: older versions lack it, and it misses a limit that was changed.
    job, now = environ["SLURM_JOB_ID"], time.time()
    own = {name: value for name, value in environ.items() if not name.startswith("SQUEUE_")}
    # The first task of an array has the array's id, so other tasks may be listed too.
    rows = ask(own, "squeue", "--noheader", f"--jobs={job}", "--format=%A %L").splitlines()
    left = [_slurm_seconds(text) for id, text in map(str.split, rows) if id == job]
    if step := slurm_step(environ):
        row = ask(own, "squeue", "--noheader", f"--steps={job}.{step}", "--format=%l %M").split()
        if row and (limit := _slurm_seconds(row[0])) is not None:
            left.append(limit - (_slurm_seconds(row[1]) or 0))
    return [now + seconds for seconds in left if seconds is not None]


def _slurm_seconds(text: str) -> int | None:
    """None for UNLIMITED, NOT_SET and the like."""
    if not (match := _SLURM_TIME.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _lsf(environ: Mapping[str, str]) -> list[float]:
    job, index = environ["LSB_JOBID"], environ.get("LSB_JOBINDEX", "0")
    which = job if index == "0" else f"{job}[{index}]"
    plain = {**environ, "LSB_HMS_TIME_FORMAT": "N"}  # whatever the user or lsf.conf prefers
    left = ask(plain, "bjobs", "-noheader", "-o", "time_left", which)
    if left == "-":
        return []
    # L marks a run limit. With E or X the time follows from an estimate, which ends no job.
    if not (match := re.fullmatch(r"(\d+):(\d+) +L", left)):
        raise SkerryError(f"bjobs shows {left!r:.80}, which is no run limit")
    return [time.time() + (int(match[1]) * 60 + int(match[2])) * 60]


def _flux(environ: Mapping[str, str]) -> list[float]:
    left = float(ask(environ, "flux", "job", "timeleft"))
    return [time.time() + left] if left < _NO_LIMIT else []


def _skerry(environ: Mapping[str, str]) -> list[float]:
    job = RestClient(environ["SKERRY_URL"], environ.get("SKERRY_TOKEN")).job(
        environ["SKERRY_JOB_ID"]
    )
    return [job["expiration"]] if job["expiration"] else []


_SYSTEMS = {
    ("SLURM_JOB_ID",): _slurm,
    ("LSB_JOBID",): _lsf,
    ("FLUX_URI",): _flux,
    ("SKERRY_JOB_ID", "SKERRY_URL"): _skerry,
}
