"""Where a job's output goes."""

import os
import pwd
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePath
from typing import Literal

from skerry.jobspec import jobid, template
from skerry.jobspec.model import Jobspec, Stream

StreamName = Literal["stdout", "stderr"]

# Bytes a stream, and the most that output.limit can ask for.
KEPT_LIMIT = 16 << 30
_SHARDS = 251  # a prime, as the low bits of job ids are mostly zero


def kept_path(state_dir: Path, job: int, stream: StreamName) -> Path:
    """The file for output that is not redirected. It exists once the job has written to it."""
    return Path(f"{kept_stem(state_dir, job)}.{stream}")


def kept_stem(state_dir: Path, job: int) -> str:
    return f"{state_dir}/output/{job % _SHARDS}/{job}"


def redirected_path(
    jobspec: Jobspec, job: int, stream: StreamName, uid: int, counts: Sequence[int] | None = None
) -> str | None:
    """The file that a stream is sent to, or None if it is kept.

    Tags that differ between nodes or tasks stay as written, and so do the job's size and its
    number of nodes without `counts`, its tasks on each node.
    """
    options: Stream = getattr(jobspec.shell, stream)
    if options.path is None:
        return None
    path = template.expand(options.path, job_tags(jobspec, job, counts))
    if path.startswith("{{tmpdir}}"):
        return path
    return str(PurePath(working_directory(jobspec, uid), path))


def job_tags(jobspec: Jobspec, job: int, counts: Sequence[int] | None) -> dict[str, str]:
    f58 = jobid.encode(job)
    forms = {"": f58, ".f58": f58, ".f58plain": f58, ".dec": str(job)}
    forms |= {".hex": jobid.to_hex(job), ".dothex": jobid.to_dothex(job)}
    tags = {name + form: text for name in ("id", "jobid") for form, text in forms.items()}
    tags["name"] = jobspec.name
    if counts:
        tags |= {"nnodes": str(len(counts)), "size": str(sum(counts)), "ntasks": str(sum(counts))}
    return tags


def working_directory(jobspec: Jobspec, uid: int) -> str:
    return jobspec.cwd or account(uid)[1]


@cache
def account(uid: int) -> tuple[str, str]:
    """The name and home of the account that runs the user's jobs."""
    if os.geteuid():  # only root runs jobs as others
        uid = os.geteuid()
    try:
        entry = pwd.getpwuid(uid)
        name, home = entry.pw_name, entry.pw_dir
    except KeyError:  # as is common in a container
        name, home = str(uid), ""
    # A service account may have no home but the one that its daemon was given.
    given = os.environ.get("HOME", "")
    if home in ("", "/nonexistent") and uid == os.geteuid() and given.startswith("/"):
        home = given
    return name, home or "/"
