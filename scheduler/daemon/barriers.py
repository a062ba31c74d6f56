"""PMI barriers that span nodes: the parts' keys and values are gathered, and handed to all.

A barrier is two rounds: an even one for the exchange, and an odd one that releases the tasks (see
`node.shepherd.pmi`). Nothing is stored. After a reconnection each part repeats its latest round,
with what it put; the parts are never more than one round apart, so that is enough. A job's ports
are exchanged in the same way, before its tasks start.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from skerry.scheduler.model.events import PartAtBarrier, PartEnded, PartFailed, PartKey, Report
from skerry.scheduler.node.shepherd.linux import describe
from skerry.scheduler.node.shepherd.protocol import (
    MPI_ABORT,
    MPI_FAILURE,
    PORT_ROUNDS,
    WHILE_OTHERS_WAIT,
)

Pass = Callable[[PartKey, int, dict[str, str]], None]


class Barriers:
    """Gathers the parts of each job of several nodes, and calls `pass_barrier` for each."""

    def __init__(self, pass_barrier: Pass, now: Callable[[], float]) -> None:
        self._pass, self._now = pass_barrier, now
        self._jobs: dict[int, _Gathering] = {}

    def expect(self, parts: Sequence[PartKey]) -> None:
        """Take a job's open parts, before they are launched or adopted."""
        if len(parts) > 1:
            self._jobs[parts[0].job] = _Gathering(parts, self._pass, self._now)

    def drop(self, job: int) -> None:
        """Forget an attempt that is over, although some part may never have reported its end."""
        self._jobs.pop(job, None)

    def on_report(self, report: Report) -> Sequence[Report]:
        """Return what the core is to be told in place of the report. No barrier is among it."""
        job, is_barrier = report.part.job, isinstance(report, PartAtBarrier)
        gathering = self._jobs.get(job)
        if gathering is None and is_barrier:  # the job's last open part
            gathering = self._jobs[job] = _Gathering([report.part], self._pass, self._now)
        if gathering is None or report.part not in gathering.open:
            return () if is_barrier else (report,)
        reports = list(gathering.on_report(report))
        if not gathering.open:
            self.drop(job)
        return reports


class _Gathering:
    def __init__(self, parts: Sequence[PartKey], release: Pass, now: Callable[[], float]) -> None:
        self.open, self._pass, self._now = set(parts), release, now
        self._parties = 0
        self._rounds: dict[int, dict[PartKey, dict[str, str]]] = {}  # whose latest each is
        self._passed = PORT_ROUNDS[0] - 1  # the latest round that is complete
        self._pairs: dict[str, str] = {}  # its outcome
        self._first_status: int | None = None
        self._has_failed = False
        # After a failure of MPI the job's status is the culprit's, however the others are killed.
        self._is_status_settled = False
        self._culprit: PartKey | None = None

    def on_report(self, report: Report) -> Iterator[Report]:
        if isinstance(report, PartAtBarrier):
            self._arrive(report)
        elif isinstance(report, PartEnded):
            yield self._end(report)
        else:
            if isinstance(report, PartFailed) and not self._has_failed:
                self._has_failed, self._culprit = True, report.part
                self._is_status_settled = report.type in (MPI_ABORT, MPI_FAILURE)
            yield report
        if self._rounds:
            yield from self._advance()

    def _arrive(self, report: PartAtBarrier) -> None:
        self._leave(report.part)
        if not report.number % 2:  # A late repeat may be of a barrier with other parties.
            self._parties = report.parties
        self._rounds.setdefault(report.number, {})[report.part] = report.pairs
        if report.number == self._passed:  # it has missed the answer
            self._pass(report.part, report.number, self._pairs)

    def _end(self, report: PartEnded) -> PartEnded:
        self.open.remove(report.part)
        self._leave(report.part)
        if self._first_status is None:
            self._first_status = report.status
        if self._is_status_settled and report.part != self._culprit:
            return replace(report, status=None)
        return report

    def _leave(self, part: PartKey) -> None:
        for number, arrived in list(self._rounds.items()):
            arrived.pop(part, None)
            if not arrived:
                del self._rounds[number]

    def _advance(self) -> Iterator[PartFailed]:
        for number in sorted(self._rounds):
            arrived, ahead = self._rounds[number], self._rounds.get(number + 1, {})
            if number <= self._passed:
                continue
            if number % 2:
                if ahead or len(arrived) == len(self.open):
                    self._complete(number, {})
            elif len(arrived) + len(ahead) == self._parties:
                puts = sorted((arrived | ahead).items())
                self._complete(number, {k: v for _, pairs in puts for k, v in pairs.items()})
            elif len(self.open) < self._parties and not self._has_failed:
                yield self._absence(next(iter(arrived)))
                return

    def _complete(self, number: int, pairs: dict[str, str]) -> None:
        self._passed, self._pairs = number, pairs
        for part in self._rounds[number]:
            self._pass(part, number, pairs)

    def _absence(self, waiting: PartKey) -> PartFailed:
        self._has_failed = self._is_status_settled = True
        deed = "exited" if self._first_status is None else describe(self._first_status)
        return PartFailed(waiting, self._now(), MPI_FAILURE, f"a task {deed} {WHILE_OTHERS_WAIT}")
