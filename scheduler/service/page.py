"""What the web page shows beyond the API: its map, its timeline, and more about a job.

On the timeline, runs that are alike share a bar, and "alike" is taken more loosely until the bars
are few enough.
"""

import zlib
from functools import lru_cache
from itertools import islice
from math import inf
from weakref import WeakKeyDictionary

import orjson

from skerry.jobspec import jobid
from skerry.jobspec.idset import to_mask
from skerry.jobspec.workflow import JOB_SCHEMES
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon.metrics import usable_in
from skerry.scheduler.fleet.hub.hub import Hub
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.match.reservation_table import Reservation
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.model.cluster import Cluster, Node
from skerry.scheduler.model.job import AFTER_ARRAY, Job
from skerry.scheduler.model.views import page as views
from skerry.scheduler.model.views.page import Bar, Kind
from skerry.scheduler.queue.size import Size, size_of
from skerry.scheduler.queue.view import QueueView
from skerry.scheduler.service.permissions import Caller, Lookup
from skerry.scheduler.store import usage
from skerry.scheduler.store.reader import Reader

_MOST_NAMED = 50

# How many runs the timeline looks at. Each takes a few microseconds.
_MOST_ENDED = 3000
_MOST_RUNNING = 30_000
_MOST_RESERVED = 100
_BATCH = 2000  # between which other requests may be answered

_NODES_WITH_A_ROW = 32  # A larger cluster has a row for each user instead.
_ENOUGH_BARS = {"node": 150, "user": 60}
_MOST_BARS = 500
# Whether names must be equal, and into how many steps the time is cut within which times must be.
_LIKENESSES = ((True, 100), (True, 20), (False, 20), (False, 6))

_encoded = lru_cache(maxsize=1 << 14)(jobid.encode)  # Most jobs were there the last time too.


class PageService:
    """Answers the page. Every reply stays small, whatever the size of the cluster or of a job."""

    def __init__(
        self, table: JobTable, reader: Reader, hub: Hub, clock: Clock, lookup: Lookup
    ) -> None:
        self._table, self._reader, self._hub = table, reader, hub
        self._clock, self._lookup = clock, lookup
        # Open pages share these. Each is made again only when what it shows has changed.
        self._layouts: WeakKeyDictionary[Cluster, views.LayoutView] = WeakKeyDictionary()
        self._loads: WeakKeyDictionary[QueueView, tuple[int, views.LoadView]] = WeakKeyDictionary()

    async def map(self, caller: Caller, instance: str | None, known_layout: str) -> views.MapView:
        """Return the instance's map, without its layout if that has the digest `known_layout`."""
        owner, table = self._lookup.instance(caller, instance), self._table
        queue = self._table.require_instance(owner).scheduler.view
        if (cluster := queue.resources.cluster) not in self._layouts:
            self._layouts[cluster] = layout_of(cluster)
            await TimeSlice().pause()  # On a large cluster, this and the load take a slice each.
            return await self.map(caller, instance, known_layout)
        layout = self._layouts[cluster]
        if queue not in self._loads or self._loads[queue][0] != queue.revision:
            self._loads[queue] = queue.revision, self._load(queue.resources, layout)
        if owner:
            active = len(table.nested[owner].jobs)
        else:
            active = len(table.active) - sum(len(each.jobs) for each in table.nested.values())
        running, first = len(queue.resources.held), queue.first_in_line
        return {
            **self._loads[queue][1],
            "layout": None if layout["digest"] == known_layout else layout,
            "running": running,
            "waiting": active - running,
            "next": jobid.encode(first.id) if first else None,
            "now": self._clock.wall(),
            "rehearsal": self._hub.rehearsal,
        }

    async def timeline(
        self, caller: Caller, instance: str | None, seconds: float
    ) -> views.TimelineView:
        """Return what has run in the last `seconds`, what runs and what is reserved."""
        owner, now = self._lookup.instance(caller, instance), self._clock.wall()
        queue = self._table.require_instance(owner).scheduler.view
        time_slice, resources, active = TimeSlice(), queue.resources, self._table.active
        nodes = resources.cluster.nodes
        is_named = len(nodes) <= _NODES_WITH_A_ROW
        rows, db = "node" if is_named else "user", self._reader.db
        bars, known_since = usage.ended_since(db, owner, now - seconds, _MOST_ENDED, named=is_named)

        def add(job: Job, phase: str, on: int, size: Size, start: float, end: float) -> None:
            names = tuple(node.name for node in nodes if on >> node.rank & 1) if on else ()
            about = job.id, job.name, job.attributes.user, phase, names
            bars.append(Bar(*about, start, end, size.cores, size.gpus, end - start))

        for job, kept in islice(queue.reservations(now).items(), _MOST_RESERVED):
            if kept.start < inf:
                size = _size_of(kept, resources.cluster)
                add(job, "reserved", kept.nodes if is_named else 0, size, kept.start, kept.end)
        running = list(islice(resources.held, _MOST_RUNNING))
        unseen = len(resources.held) - len(running)
        async for some in time_slice.batches(running, _BATCH):
            for id in filter(resources.held.__contains__, some):  # Some may have ended meanwhile.
                times = active[id].t_run or 0, queue.end_of(id)
                on = to_mask(grant.rank for grant in resources.held[id].grants) if is_named else 0
                add(active[id], "running", on, queue.size_of(id), *times)
        for by_name, steps in _LIKENESSES:
            if len(bars) > _ENOUGH_BARS[rows]:
                bars = await _merged(bars, seconds / steps, time_slice, by_name=by_name)
        bars.sort(key=lambda each: -each.cores)
        for each in bars[:_MOST_BARS]:
            each.id = jobid.encode(int(each.id))
        return {
            "rows": rows,
            "gpus": sum(len(node.inventory.gpus) for node in nodes),
            "bars": bars[:_MOST_BARS],
            "known_since": known_since,
            "left_out": unseen + sum(each.runs for each in bars[_MOST_BARS:]),
        }

    def ties(self, caller: Caller, id: str) -> views.TiesView:
        """Return a job's dependencies and group, which its reason tells anyone while it waits."""
        job, reader = self._lookup.any_job(caller, id), self._reader
        awaited = reader.dependencies(job.jobspec_id) if job.attributes.depends else []
        first = job.attributes.submission_id
        members = reader.group_members(first, _MOST_NAMED) if job.attributes.together else []
        return {
            "dependencies": [
                {"scheme": scheme, "job": jobid.encode(int(value))}
                if scheme in (*JOB_SCHEMES, AFTER_ARRAY)
                else {"scheme": scheme, "time": value or None}
                for scheme, value in awaited[:_MOST_NAMED]
            ],
            "more_dependencies": len(awaited[_MOST_NAMED:]),
            "group": jobid.encode_all(members),
        }

    def _load(self, resources: ReadOnlyResources, layout: views.LayoutView) -> views.LoadView:
        rows, kinds = [], layout["kinds"]
        jobs: dict[int, int] = {}
        for rank, kind in enumerate(layout["kind"]):
            for job, _ in resources.holders(rank):
                held = _held(resources, rank, kinds[kind])
                rows.append((rank, *held, jobs.setdefault(job, len(jobs))))
                break
        left = resources.state.free_pools()
        return {
            "held": rows,
            "jobs": list(map(_encoded, jobs)),
            "users": [self._table.active[job].attributes.user for job in jobs],
            "free": resources.state.totals()._asdict(),
            "pools": [
                (pool.type, left[f"/{resources.cluster.name}:{pool.type}"], pool.amount, pool.unit)
                for pool in resources.cluster.pools
            ],
            "trouble": _trouble(resources),
        }


def _size_of(reservation: Reservation, cluster: Cluster) -> Size:
    parts = [(size_of(sample, cluster), times) for sample, times in reservation.samples()]
    cores, gpus = sum(size.cores * n for size, n in parts), sum(size.gpus * n for size, n in parts)
    return Size(cores=cores, gpus=gpus)


def layout_of(cluster: Cluster) -> views.LayoutView:
    kinds: dict[Kind, int] = {}
    layout: views.LayoutView = {
        "names": [None if node.is_vacant else node.name for node in cluster.nodes],
        "racks": [_rack(node) for node in cluster.nodes],
        "kind": [kinds.setdefault(_kind(node), len(kinds)) for node in cluster.nodes],
        "kinds": list(kinds),
        "digest": "",
    }
    layout["digest"] = f"{zlib.crc32(orjson.dumps(layout)):x}"
    return layout


def _rack(node: Node) -> str | None:
    """Return the path of the node's rack, or else of its smallest group. Names repeat by row."""
    types = [group.type for group in node.ancestors]
    depth = types.index("rack") + 1 if "rack" in types else None
    return "/".join(group.name for group in node.ancestors[:depth]) or None


def _kind(node: Node) -> Kind:
    return *usable_in(node.inventory), bool(node.inventory.excluded)


def _held(resources: ReadOnlyResources, rank: int, kind: Kind) -> tuple[int, ...]:
    """Return how many of the node's cores, GPUs and slices jobs hold."""
    state = resources.state
    if rank not in state.outages.devices:
        cores, gpus, slices = state.index.free[rank].offered()
        return kind[0] - cores.bit_count(), kind[1] - gpus.bit_count(), kind[2] - slices.bit_count()
    # What is withdrawn is not free, yet nobody holds it.
    return tuple(mask.bit_count() for mask in resources.masks_held(rank))


def _trouble(resources: ReadOnlyResources) -> dict[str, tuple[str, str]]:
    found = {}
    for rank in resources.state.outages.devices:
        whys = [f"GPU {id}: {outage.why}" for id, outage in resources.gpu_outages(rank).items()]
        whys += [f"cores {lost.why}" for lost in resources.cores_out(rank)]
        found[rank] = "degraded", "; ".join(whys)
    found |= {rank: ("drained", why) for rank, why in resources.drained.items()}
    found |= {rank: ("down", why) for rank, why in resources.down.items()}
    all_nodes = resources.cluster.nodes
    return {str(rank): each for rank, each in found.items() if not all_nodes[rank].is_vacant}


async def _merged(
    bars: list[Bar], step: float, time_slice: TimeSlice, *, by_name: bool
) -> list[Bar]:
    """Return the bars, with those that are alike added into the first of them."""
    merged: dict[object, Bar] = {}
    async for some in time_slice.batches(bars, _BATCH):
        for bar in some:
            times = bar.start // step, bar.end < inf and bar.end // step
            likeness = bar.user, bar.phase, bar.nodes, times, by_name and bar.name
            if (into := merged.setdefault(likeness, bar)) is not bar:
                into.name = into.name if into.name == bar.name else None
                into.start, into.end = min(into.start, bar.start), max(into.end, bar.end)
                into.cores += bar.cores
                into.gpus += bar.gpus
                into.seconds += bar.seconds
                into.runs += bar.runs
    return list(merged.values())
