"""The reservations as they are shown to those who only look.

Every exit drops the first one, and on a large cluster it takes tenths of a second to make again.
So there the last one stands in for a while. Nothing is ever scheduled by it.
"""

from collections.abc import Mapping

from skerry.scheduler.match.calendar import Reservation
from skerry.scheduler.model.job import Job
from skerry.scheduler.queue.backfill import BackfillScheduler

# A thousand running jobs or reserved nodes cost some 15 ms, so looking takes 0.5% of a core.
_SECONDS_PER_THOUSAND = 3
_MOST_SECONDS = 60


class Forecast:
    def __init__(self, planner: BackfillScheduler) -> None:
        self._planner = planner
        self._kept: dict[Job, Reservation] = {}
        self._premises: tuple[object, ...] = ()
        self._until = 0.0

    def forget(self) -> None:
        self._premises = ()

    def reservations(self, now: float) -> Mapping[Job, Reservation]:
        planner, resources = self._planner, self._planner.resources
        first = planner.first_in_line
        if first is None:
            return {}
        premises = first, first.span, resources.cluster, resources.state.outages
        if not planner.reserved and now < self._until and premises == self._premises:
            return self._kept
        planner.estimate(now)
        reservation = planner.reserved[first]
        work = len(resources.held) + len(reservation.allocation.grants)
        self._kept, self._premises = {first: reservation}, premises
        self._until = now + min(work // 1000 * _SECONDS_PER_THOUSAND, _MOST_SECONDS)
        return planner.reserved
