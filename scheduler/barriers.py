"""PMI barriers that span nodes: the parts' keys and values are gathered, and handed to all."""

from collections.abc import Mapping

from skerry.scheduler.job import Job
from skerry.scheduler.node.interface import PartAtBarrier, PartEnded, Runner


class Barriers:
    def __init__(self, runner: Runner, active: Mapping[int, Job]) -> None:
        self._runner = runner
        self._active = active
        self._arrived: dict[tuple[int, int], dict[int, PartAtBarrier]] = {}

    def arrive(self, report: PartAtBarrier) -> None:
        part, job = report.part, self._active.get(report.part.job)
        if job is None or job.attempt != part.attempt or not job.open_ranks:
            return
        arrived = self._arrived.setdefault(part[:2], {})
        arrived[part.rank] = report
        if arrived.keys() >= job.open_ranks:
            del self._arrived[part[:2]]
            pairs = {key: value for each in arrived.values() for key, value in each.pairs.items()}
            for each in arrived.values():
                self._runner.pass_barrier(each.part, each.number, pairs)

    def part_ends(self, report: PartEnded) -> None:
        """Called before the core hears of it."""
        if self._arrived:
            self._arrived.pop(report.part[:2], None)
