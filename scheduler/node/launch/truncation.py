"""Who empties an output file that several nodes or jobs name.

Whether nodes share a file system is unknown. So each node that is about to write empties its view
of the file, and only then does any of them start, appending.
"""

import posixpath
import secrets
from collections import defaultdict

from skerry.jobspec import template
from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.job import SharedFile
from skerry.scheduler.model.parts import Launch, NodeLaunch
from skerry.scheduler.node.launch.output import STREAMS, StreamName, is_lasting

_OWN_TO_A_NODE = {"node.id", "node.name", "task.id", "task.rank", "taskid", "tmpdir"}
_OWN_TO_A_JOB = {tag for tag in template.KNOWN_TAGS if tag.split(".")[0] in ("id", "jobid")}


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
