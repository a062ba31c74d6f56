"""A job's output files: where they are, and who empties one that several nodes or jobs name.

Whether nodes share a file system is unknown. So each node that is about to write empties its view
of the file, and only then does any of them start, appending.
"""

import os
import posixpath
import secrets
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import Final, Literal, TypeGuard

from skerry.jobspec import idset, jobid, template
from skerry.jobspec.errors import SkerryError
from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.job import SharedFile
from skerry.scheduler.model.parts import Launch, NodeLaunch
from skerry.scheduler.node.accounts import working_directory
from skerry.scheduler.node.launch.layout import split, whole, without_hostfile
from skerry.scheduler.node.shepherd.output import SPOOLED, Limit

StreamName = Literal["stdout", "stderr"]
STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
ARCHIVE: Final = 2  # its number among a part's spooled streams
SPOOL = "spool"
OWN_STREAMS = ("/dev/stdout", "/dev/stderr")  # As paths, these name the job's kept output.

# Bytes a stream, and the most that output.limit can ask for.
KEPT_LIMIT = 16 << 30
KEPT_FILES = 100_000  # of one job. The daemon holds their names while it serves them.
_SHARDS = 251  # a prime, as the low bits of job ids are mostly zero
_OWN_TO_A_NODE = {"node.id", "node.name", "task.id", "task.rank", "taskid", "tmpdir"}
_OWN_TO_A_JOB = {tag for tag in template.KNOWN_TAGS if tag.split(".")[0] in ("id", "jobid")}


def kept_path(state_dir: Path, job: int, stream: StreamName) -> Path:
    """Return the file for output that is not redirected. It exists once the job has written."""
    return Path(f"{kept_stem(state_dir, job)}.{stream}")


def kept_stem(state_dir: Path, job: int) -> str:
    return f"{state_dir}/output/{job % _SHARDS}/{job}"


def archive_directory(state_dir: Path, job: int) -> Path:
    return state_dir / "files" / str(job)


def archive_path(state_dir: Path, part: PartKey) -> Path:
    return archive_directory(state_dir, part.job) / f"{part.attempt}.{part.rank}"


def archived_parts(state_dir: Path, job: int) -> list[PartKey]:
    """Return the job's parts that have kept files, in order."""
    try:
        names = [file.name.partition(".") for file in archive_directory(state_dir, job).iterdir()]
    except FileNotFoundError:
        return []
    return sorted(PartKey(job, int(a), int(rank)) for a, _, rank in names if (a + rank).isdecimal())


def settle_archive(state_dir: Path, part: PartKey) -> None:
    """Flush the part's archive, and then delete those of earlier attempts. This may take long."""
    with archive_path(state_dir, part).open("rb") as archive:
        os.fsync(archive)
    with suppress(OSError):  # Retention deletes them too.
        for earlier in archived_parts(state_dir, part.job):
            if earlier.attempt < part.attempt:
                archive_path(state_dir, earlier).unlink(missing_ok=True)


def destination(state_dir: Path, part: PartKey, stream: int) -> Path:
    """Return where the daemon keeps one of a part's spooled streams."""
    if stream == ARCHIVE:
        return archive_path(state_dir, part)
    return kept_path(state_dir, part.job, STREAMS[stream])


def spool_stem(state_dir: Path, part: PartKey) -> str:
    """Return where a part's kept output waits to be brought together with other nodes'."""
    return f"{state_dir}/{SPOOL}/{part.job}.{part.attempt}.{part.rank}"


def bring_over(part: PartKey, former: Path, state_dir: Path) -> None:
    """Link a part's output into the state directory from one that it still writes to."""

    def files(root: Path) -> Iterator[Path]:
        for stream, name in enumerate(SPOOLED):
            yield from (Path(f"{spool_stem(root, part)}.{name}"), destination(root, part, stream))

    for old, new in zip(map(Path.resolve, files(former)), files(state_dir), strict=True):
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
    """Replace links to those jobs' output with copies, once nothing writes. This may take long."""
    for job in jobs:
        for stream in STREAMS:
            _replace_link(kept_path(state_dir, job, stream))
        with suppress(OSError):
            for part in archived_parts(state_dir, job):
                _replace_link(archive_path(state_dir, part))


def _replace_link(link: Path) -> None:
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
    """Return the file that a stream is sent to, or None if it is kept.

    Tags that differ between nodes or tasks stay as written, and so do the job's size and its
    number of nodes without `counts`, its tasks on each node.
    """
    if (path := getattr(jobspec.shell, stream).path) is None:
        return None
    shape = (len(counts), sum(counts)) if counts else None
    path = template.expand(path, _job_tags(jobspec, job, shape))
    if path.startswith("{{tmpdir}}"):
        return path
    return str(PurePath(working_directory(jobspec, uid), path))


def is_lasting(path: str | None) -> TypeGuard[str]:
    """Return whether a stream's path names a file that outlives the job."""
    return path is not None and path not in OWN_STREAMS and "{{tmpdir}}" not in path


def first_file(jobspec: Jobspec, job: int, stream: StreamName) -> str | None:
    """Return the first task's file, if that needs no grant. It may be relative to a home."""
    path = getattr(jobspec.shell, stream).path
    tags = _job_tags(jobspec, job, None) | _task_tags(0, 0) | {"node.id": "0"}
    if not is_lasting(path) or template.tags(path) - tags.keys():
        return None
    return str(PurePath(jobspec.cwd or "", template.expand(path, tags)))


def output_files(launch: Launch, streams: Collection[str]) -> dict[int, set[str]]:
    """Return, by rank, the files of those streams that outlive the job.

    A path may be relative to the user's home on that node.
    """
    try:
        launches = split(without_hostfile(launch))  # It only deals the same numbers differently.
    except SkerryError:
        return {}
    return {each.key.rank: paths for each in launches if (paths := lasting_files(each, streams))}


def lasting_files(launch: NodeLaunch, streams: Collection[str]) -> set[str]:
    """Return the files of those streams that outlive the part. A path may be relative."""
    jobspec, templates = launch.jobspec, Templates(launch, "")
    paths = filter(is_lasting, (getattr(jobspec.shell, name).path for name in streams))
    return {
        str(Path(jobspec.cwd or "", templates.expand(path, index)))
        for path in paths
        for index in range(len(launch.layout.ranks))
    }


class Templates:
    """Fills in tags such as {{id}} and {{task.rank}} for the tasks of one part."""

    def __init__(self, launch: NodeLaunch, tmpdir: str) -> None:
        self._launch, self._tmpdir = launch, tmpdir

    def expand(self, text: str, index: int) -> str:
        if "{{" not in text:
            return text
        rank = self._launch.layout.ranks[index]
        return template.expand(text, self._tags | _task_tags(rank, index))

    @cached_property
    def _tags(self) -> dict[str, str]:
        launch, tasks, held = self._launch, self._launch.layout, whole(self._launch.grant)
        return _job_tags(launch.jobspec, launch.key.job, (tasks.nodes, tasks.size)) | {
            "tmpdir": self._tmpdir,
            "node.id": str(tasks.node),
            "node.name": launch.host.name,
            "node.cores": idset.encode_mask(held.cores),
            "node.gpus": idset.encode_mask(held.gpus),
            "node.ncores": str(held.cores.bit_count()),
            "node.ngpus": str(held.gpus.bit_count()),
        }


def _task_tags(rank: int, index: int) -> dict[str, str]:
    tags = dict.fromkeys(("task.id", "task.rank", "taskid"), str(rank))
    return tags | dict.fromkeys(("task.index", "task.localid"), str(index))


def _job_tags(jobspec: Jobspec, job: int, shape: tuple[int, int] | None) -> dict[str, str]:
    """Return the tags of a whole job. `shape` is its numbers of nodes and of tasks."""
    f58 = jobid.encode(job)
    forms = {"": f58, ".f58": f58, ".f58plain": f58, ".dec": str(job)}
    forms |= {".hex": jobid.to_hex(job), ".dothex": jobid.to_dothex(job)}
    tags = {name + form: text for name in ("id", "jobid") for form, text in forms.items()}
    tags["name"] = jobspec.name
    if shape:
        tags |= {"nnodes": str(shape[0]), "size": str(shape[1]), "ntasks": str(shape[1])}
    return tags


def has_other_writers(launch: NodeLaunch) -> bool:
    """Return whether a task's files may be written by other tasks, of any job."""
    return launch.layout.size > 1 or bool(launch.appends) or launch.jobspec.shell.append


def streams_to_empty(launch: Launch | NodeLaunch) -> list[StreamName]:
    """Return the streams whose files are to be emptied as the job starts."""
    shell = launch.jobspec.shell
    if shell.append or not (shell.stdout.path or shell.stderr.path):
        return []
    return [name for name in STREAMS if getattr(shell, name).path and name not in launch.appends]


def shares_files(launch: Launch) -> bool:
    """Return whether several of the job's nodes may name one file that is to be emptied."""
    if len(launch.hosts) == 1:
        return False
    shell, names = launch.jobspec.shell, streams_to_empty(launch)
    return any(not _OWN_TO_A_NODE & template.tags(getattr(shell, name).path) for name in names)


class Collisions:
    """Finds the files that several jobs of one submission name."""

    def __init__(self) -> None:
        self._uses: list[tuple[str, int, StreamName]] = []
        self._jobs: dict[str, int] = {}

    def add(self, position: int, jobspec: Jobspec, copies: int) -> None:
        """Note the jobspec of so many jobs from this position on."""
        stdout, stderr = jobspec.shell.stdout.path, jobspec.shell.stderr.path
        first = _file_of_any_copy(jobspec, stdout)
        second = first if stderr == stdout else _file_of_any_copy(jobspec, stderr)
        if first:
            self._uses.append((first, position, "stdout"))
            self._jobs[first] = self._jobs.get(first, 0) + copies
        if second:
            self._uses.append((second, position, "stderr"))
            if second != first:
                self._jobs[second] = self._jobs.get(second, 0) + copies

    def shared(self) -> Iterator[tuple[int, SharedFile]]:
        """Yield each use of a file that several jobs name, with its jobspec's position."""
        numbers: dict[str, int] = defaultdict(lambda: secrets.randbits(63))
        for path, position, name in self._uses:
            if (jobs := self._jobs[path]) > 1:
                yield position, SharedFile(name, numbers[path], jobs)


def _file_of_any_copy(jobspec: Jobspec, path: str | None) -> str | None:
    """Return the file that a stream's path names, unless no other job can name it too."""
    if not is_lasting(path) or ("{{" in path and _OWN_TO_A_JOB & template.tags(path)):
        return None
    path = template.expand(path, {"name": jobspec.name})
    return posixpath.normpath(posixpath.join(jobspec.cwd, path) if jobspec.cwd else path)
