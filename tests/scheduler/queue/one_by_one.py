"""The oracle for parking: every job is tried for itself, and again after every reset."""

from skerry.scheduler.queue.parking import Parking
from skerry.scheduler.queue.size import ROUNDING


class OneByOne(Parking):
    def __init__(self, *books):
        super().__init__(*books)
        self.tried = {}  # the parked jobs, each with the cap that withholds it, if one does

    def reset(self, *, at_caps_too):
        self.tried.clear()
        super().reset(at_caps_too=True)

    def for_room(self, job, *_):
        self._pass_over(job)

    for_service = for_time = for_other_nodes = for_room

    def for_equals(self, job):
        for segment in self._pending._segments.values():
            for other in segment.jobs:
                if other and other.request == job.request and self._pending.is_open(other):
                    self._pass_over(other)

    def for_deadline(self, job, *_):
        self._pending.park(self._pending.only(job))

    for_preemption = for_deadline

    def for_cap(self, job, violation, *, may_last):
        scope, resource, *_, behind = violation
        self._quotas.note_waiting(job, violation)
        if behind and behind is self._quotas.first_at(scope, resource):
            self._quotas.note_behind(scope, resource, [(job.urgency, job.attributes.user)])
        self._pass_over(job, (scope, resource))
        self._stopped_by[scope] = {}
        return False

    def look_back(self, job):
        pending = self._pending
        for scope, resource, cap, spare in self._quotas.open_to(job):
            first = job
            for other, stop in self.tried.items():
                if other not in pending or pending.is_open(other):
                    continue
                caps = self._quotas.caps_on(other)
                checks = [(each, name) for each, own in caps for name in own._fields]
                if (scope, resource) not in checks:
                    continue
                if stop and checks.index(stop) < checks.index((scope, resource)):
                    continue
                wanted = getattr(self._sizes.least(other.request), resource)
                if (
                    spare + ROUNDING < wanted <= cap
                    and wanted
                    and pending.goes_before(other, first)
                ):
                    first = other
            if first is not job:
                pending.unpark(pending.only(first))
                return True
        return False

    def _lift(self, scope):
        for job, stop in list(self.tried.items()):
            if stop and stop[0] == scope and job in self._pending:
                del self.tried[job]
                self._pending.unpark(self._pending.only(job))
        super()._lift(scope)

    def _pass_over(self, job, stop=None):
        self.tried[job] = stop
        self._pending.park(self._pending.only(job))
