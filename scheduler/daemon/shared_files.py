"""Output files that several jobs of one submission name: emptied once, and then appended to."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from skerry.jobspec.model import Jobspec
from skerry.scheduler.model.job import Job, JobState
from skerry.scheduler.model.parts import Launch, Lines, Runner
from skerry.scheduler.node.launch.plan import output_files


@dataclass(slots=True)
class _File:
    """One name. With a tag such as {{node.name}} it stands for several paths."""

    jobs: int  # those that have yet to end
    is_in_doubt: bool = False  # some may have written to it before a restart
    begun: set[str] = field(default_factory=set)
    # By path, why jobs ended before any began. Emptying it must not lose these lines.
    reasons: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class SharedFiles:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._files: dict[int, _File] = {}

    def restore(self, active: Iterable[Job], from_backup: Container[int]) -> None:
        """A file is still to be emptied only if all of its jobs are yet to be granted anything."""
        left, untried = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
        for job in active:
            for file in _files_of(job):
                left[file] += 1
                untried[file] += not job.attempt and job.id not in from_backup
        for (number, jobs), count in left.items():
            self._files[number] = _File(count, is_in_doubt=untried[number, jobs] < jobs)

    async def prepare(self, job: Job, launch: Launch) -> None:
        """Returns once no file that the job shares will be emptied any more."""
        for stream, number, jobs in job.attributes.shared_files:
            file = self._files.setdefault(number, _File(jobs))
            if file.is_in_doubt:
                continue
            by_rank = output_files(launch, [stream])
            async with file.turn:
                fresh = {
                    rank: new for rank, paths in by_rank.items() if (new := paths - file.begun)
                }
                if not launch.jobspec.shell.append:
                    await self._empty(job, launch, fresh, file)
                if job.state is not JobState.RUN or job.attempt != launch.attempt:
                    return  # Its node may have been lost with the file as it was.
                file.begun.update(*fresh.values())

    def keep(self, job: Job, paths: Sequence[str], line: str) -> None:
        """The line is about to be appended to those files."""
        for number, _ in _files_of(job):
            if (file := self._files.get(number)) and not file.is_in_doubt:
                for path in set(paths) - file.begun:
                    file.reasons[path].append(line)

    def job_ends(self, job: Job) -> None:
        for number, jobs in _files_of(job):
            file = self._files.setdefault(number, _File(jobs))
            file.jobs -= 1
            if not file.jobs:
                del self._files[number]

    async def _empty(
        self, job: Job, launch: Launch, by_rank: dict[int, set[str]], file: _File
    ) -> None:
        runner = self._runner
        await asyncio.gather(*(runner.empty_files(r, job.uid, [*p]) for r, p in by_rank.items()))
        for rank, paths in by_rank.items():
            if files := [(path, file.reasons[path]) for path in paths & file.reasons.keys()]:
                lines = no_lines(job, launch.jobspec)._replace(files=files)
                await runner.append_lines(rank, lines)


def no_lines(job: Job, jobspec: Jobspec) -> Lines:
    """With all that makes a new file like one that the job would have made."""
    return Lines(job.uid, job.attributes.user, jobspec.shell.group, jobspec.shell.umask, ())


def _files_of(job: Job) -> set[tuple[int, int]]:
    """Once each, although both streams may name one."""
    return {(file.number, file.jobs) for file in job.attributes.shared_files}
