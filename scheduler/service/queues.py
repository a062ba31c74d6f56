"""Use cases about sharing the cluster: the queues with their rules, and what users have used."""

from collections import Counter
from math import inf

from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.model.views import queues as views
from skerry.scheduler.queue.rules import Caps, Limits
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.service.queries import UsageFilter
from skerry.scheduler.store import usage
from skerry.scheduler.store.store import Store

_BATCH = 5000  # jobs; a millisecond or two


class QueueService:
    """Reports on the queues and the usage of an instance, by default the caller's own."""

    def __init__(self, table: JobTable, store: Store, lookup: Lookup) -> None:
        self._table, self._store, self._lookup = table, store, lookup

    async def queues(self, caller: Caller, instance: str | None = None) -> views.QueuesView:
        """Return the named queues and the caps on users. A nested instance has neither."""
        owner = self._lookup.instance(caller, instance)
        rules = self._table.require_instance(owner).scheduler.view.rules
        jobs = list(self._table.active.values()) if rules.queues else []
        counts = Counter[tuple[str | None, bool]]()
        async for some in TimeSlice().batches(jobs, _BATCH):
            counts.update((job.attributes.queue, job.allocation is None) for job in some)
        queues: list[views.QueueSummaryView] = [
            {
                "name": queue.name,
                "default": queue.is_default,
                "requires": list(queue.requires),
                "defaults": {"duration": queue.duration} if queue.duration else {},
                "limits": _limits_view(queue.limits),
                "caps": _caps_view(queue.caps or Caps()),
                "waiting": counts[queue.name, True],
                "running": counts[queue.name, False],
            }
            for queue in rules.queues.values()
        ]
        user_caps = {user: _caps_view(caps) for user, caps in rules.user_caps.items()}
        return {"queues": queues, "user_caps": user_caps}

    async def usage(self, caller: Caller, wanted: UsageFilter) -> views.UsageReportView:
        """Return the core-hours and GPU-hours held in a span of time, by running jobs too."""
        owner, now = self._lookup.instance(caller, wanted.instance), self._store.timebase.now()
        until = now if wanted.until is None else min(wanted.until, now)
        query = usage.UsageQuery(wanted.since or 0.0, until, wanted.by, wanted.user, owner)
        totals = await usage.add_up(self._store.database, query)
        entries: list[views.UsageTotalView] = [
            {
                "name": name,
                "jobs": total.jobs,
                "core_hours": total.core_seconds / 3600,
                "gpu_hours": total.gpu_seconds / 3600,
            }
            for name, total in sorted(totals.items(), key=lambda item: -item[1].core_seconds)
        ]
        return {"since": wanted.since, "until": until, "by": wanted.by, "usage": entries}


def _caps_view(caps: Caps) -> views.CapsView:
    view: views.CapsView = {}
    for key in "jobs", "cores", "gpus":
        if (most := getattr(caps, key)) < inf:
            view[key] = most
    return view


def _limits_view(limits: Limits) -> views.LimitsView:
    view: views.LimitsView = {}
    for key in "duration", "nodes", "cores", "gpus", "grace", "detach_timeout":
        if (most := getattr(limits, key)) < inf:
            view[key] = most
    return view
