"""The page's map: a few numbers for every node."""

import zlib
from collections.abc import Mapping
from functools import lru_cache
from weakref import WeakKeyDictionary

import orjson

from skerry.jobspec import jobid
from skerry.scheduler.daemon.metrics import usable_in
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.model.cluster import Cluster, Node
from skerry.scheduler.model.job import Job
from skerry.scheduler.model.views.page import Kind, LayoutView, LoadView
from skerry.scheduler.queue.view import QueueView

_encoded = lru_cache(maxsize=1 << 14)(jobid.encode)  # Most jobs were there the last time too.


class MapCache:
    """The maps that open pages share. Each is made again only when what it shows has changed."""

    def __init__(self, active: Mapping[int, Job]) -> None:
        self._active = active
        self._layouts: WeakKeyDictionary[Cluster, LayoutView] = WeakKeyDictionary()
        self._loads: WeakKeyDictionary[QueueView, tuple[int, LoadView]] = WeakKeyDictionary()

    def of(self, queue: QueueView) -> tuple[LayoutView, LoadView]:
        cluster = queue.resources.cluster
        if cluster not in self._layouts:
            self._layouts[cluster] = layout_of(cluster)
        layout = self._layouts[cluster]
        if queue not in self._loads or self._loads[queue][0] != queue.revision:
            self._loads[queue] = queue.revision, self._load(queue.resources, layout)
        return layout, self._loads[queue][1]

    def _load(self, resources: ReadOnlyResources, layout: LayoutView) -> LoadView:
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
            "users": [self._active[job].attributes.user for job in jobs],
            "free": resources.state.totals()._asdict(),
            "pools": [
                (pool.type, left[f"/{resources.cluster.name}:{pool.type}"], pool.amount, pool.unit)
                for pool in resources.cluster.pools
            ],
            "trouble": _trouble(resources),
        }


def layout_of(cluster: Cluster) -> LayoutView:
    kinds: dict[Kind, int] = {}
    layout: LayoutView = {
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
        cores, gpus, slices = state.index.stocks[rank].offered()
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
