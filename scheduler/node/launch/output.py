"""Where a job's output goes."""

import posixpath
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path, PurePath
from typing import Literal, TypeGuard

from skerry.jobspec import jobid, template
from skerry.jobspec.model import Jobspec, Stream
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import SharedFile
from skerry.scheduler.model.parts import Launch, NodeLaunch
from skerry.scheduler.node.accounts import working_directory
from skerry.scheduler.node.shepherd.output import Limit

StreamName = Literal["stdout", "stderr"]
STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
SPOOL = "spool"
OWN_STREAMS = ("/dev/stdout", "/dev/stderr")  # As paths, these name the job's kept output.

# Bytes a stream, and the most that output.limit can ask for.
KEPT_LIMIT = 16 << 30
_SHARDS = 251  # a prime, as the low bits of job ids are mostly zero
_OWN_TO_A_NODE = {"node.id", "node.name", "task.id", "task.rank", "taskid", "tmpdir"}
_OWN_TO_A_JOB = {tag for tag in template.KNOWN_TAGS if tag.split(".")[0] in ("id", "jobid")}


def kept_path(state_dir: Path, job: int, stream: StreamName) -> Path:
    """The file for output that is not redirected. It exists once the job has written to it."""
    return Path(f"{kept_stem(state_dir, job)}.{stream}")


def kept_stem(state_dir: Path, job: int) -> str:
    return f"{state_dir}/output/{job % _SHARDS}/{job}"


def spool_stem(state_dir: Path, part: PartKey) -> str:
    """Where a part's kept output waits, if it has to be brought together with other nodes'."""
    return f"{state_dir}/{SPOOL}/{part.job}.{part.attempt}.{part.rank}"


def bring_over(part: PartKey, former: Path, state_dir: Path) -> None:
    """Links a part's output into the state directory from one that it still writes to."""
    stems = [(spool_stem(root, part), kept_stem(root, part.job)) for root in (former, state_dir)]
    for (old_stem, new_stem), stream in product(zip(*stems, strict=True), STREAMS):
        old, new = Path(f"{old_stem}.{stream}").resolve(), Path(f"{new_stem}.{stream}")
        with suppress(OSError):
            new.parent.parent.mkdir(0o700, exist_ok=True)
            new.parent.mkdir(0o700, exist_ok=True)
            if old == new:
                continue
            if old.exists():
                new.unlink(missing_ok=True)  # An older copy.
            try:
                new.hardlink_to(old)
            except OSError:  # It is on another disk, or is made at the first write.
                new.symlink_to(old)


def replace_links(jobs: Iterable[int], state_dir: Path) -> None:
    """With copies, once nothing writes to those jobs' output. This may take long."""
    for job, stream in product(jobs, STREAMS):
        link = kept_path(state_dir, job, stream)
        copy = link.with_name(f"{link.name}.new")
        with suppress(OSError):
            if link.is_symlink():
                try:
                    shutil.copy(link, copy)
                    copy.replace(link)
                except FileNotFoundError:  # It would show whatever anyone puts there later.
                    link.unlink()
                finally:
                    copy.unlink(missing_ok=True)


def kept_limit(jobspec: Jobspec, most: int) -> Limit:
    own = jobspec.shell.output_limit
    return Limit(most, False) if own is None or own > most else Limit(own, True)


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
    shape = (len(counts), sum(counts)) if counts else None
    path = template.expand(options.path, job_tags(jobspec, job, shape))
    if path.startswith("{{tmpdir}}"):
        return path
    return str(PurePath(working_directory(jobspec, uid), path))


def is_lasting(path: str | None) -> TypeGuard[str]:
    """Whether a stream's path names a file that outlives the job."""
    return path is not None and path not in OWN_STREAMS and "{{tmpdir}}" not in path


def first_file(jobspec: Jobspec, job: int, stream: StreamName) -> str | None:
    """That of its first task, if it can be told without a grant. It may be relative to a home."""
    path = getattr(jobspec.shell, stream).path
    tags = job_tags(jobspec, job, None)
    tags |= dict.fromkeys(("node.id", "task.id", "task.rank", "taskid"), "0")
    tags |= dict.fromkeys(("task.index", "task.localid"), "0")
    if not is_lasting(path) or template.tags(path) - tags.keys():
        return None
    return str(PurePath(jobspec.cwd or "", template.expand(path, tags)))


def job_tags(jobspec: Jobspec, job: int, shape: tuple[int, int] | None) -> dict[str, str]:
    """`shape` is the job's numbers of nodes and of tasks."""
    f58 = jobid.encode(job)
    forms = {"": f58, ".f58": f58, ".f58plain": f58, ".dec": str(job)}
    forms |= {".hex": jobid.to_hex(job), ".dothex": jobid.to_dothex(job)}
    tags = {name + form: text for name in ("id", "jobid") for form, text in forms.items()}
    tags["name"] = jobspec.name
    if shape:
        tags |= {"nnodes": str(shape[0]), "size": str(shape[1]), "ntasks": str(shape[1])}
    return tags


def due(launch: Launch | NodeLaunch) -> list[StreamName]:
    """The streams whose files are to be emptied as it starts."""
    shell = launch.jobspec.shell
    if shell.append or not (shell.stdout.path or shell.stderr.path):
        return []
    return [name for name in STREAMS if getattr(shell, name).path and name not in launch.appends]


def is_shared(launch: Launch) -> bool:
    """Whether any of those files may be named by several of its nodes."""
    paths = (getattr(launch.jobspec.shell, name).path for name in due(launch))
    return any(not _OWN_TO_A_NODE & template.tags(path) for path in paths)


class Collisions:
    """Finds the files that several jobs of one submission name."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._uses: dict[str, list[tuple[int, StreamName]]] = defaultdict(list)

    def add(self, position: int, jobspec: Jobspec) -> None:
        """It stands for every job from this position until the next."""
        for name in STREAMS:
            path = getattr(jobspec.shell, name).path
            if is_lasting(path) and not _OWN_TO_A_JOB & template.tags(path):
                path = template.expand(path, {"name": jobspec.name})
                path = posixpath.normpath(posixpath.join(jobspec.cwd or "", path))
                self._uses[path].append((len(self._starts), name))
        self._starts.append(position)

    def among(self, count: int) -> dict[int, tuple[SharedFile, ...]]:
        """By the positions that were added, given how many jobs there are."""
        starts = [*self._starts, count]
        shared: dict[int, tuple[SharedFile, ...]] = defaultdict(tuple)
        for uses in self._uses.values():
            jobs = sum([starts[run + 1] - starts[run] for run in dict(uses)])
            if jobs > 1:
                number = secrets.randbits(63)
                for run, name in uses:
                    shared[starts[run]] += (SharedFile(name, number, jobs),)
        return dict(shared)
