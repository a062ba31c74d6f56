"""What the page's map shows: a few numbers for every node, and everything about a few nodes."""

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import orjson

from skerry.jobspec import idset, jobid
from skerry.scheduler import listing
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.daemon.metrics import usable_in
from skerry.scheduler.match.resources import Resources
from skerry.scheduler.model.allocation import Grant
from skerry.scheduler.model.cluster import Cluster, Node
from skerry.scheduler.model.inventory import Inventory
from skerry.scheduler.queue.backfill import BackfillScheduler

Json = dict[str, Any]

_encoded = lru_cache(maxsize=1 << 14)(jobid.encode)  # Most jobs were there the last time too.

# Open pages share the work: each is made again only when what it shows has changed.
_layouts: WeakKeyDictionary[Cluster, Json] = WeakKeyDictionary()
_loads: WeakKeyDictionary[BackfillScheduler, tuple[tuple[int, int], Json]] = WeakKeyDictionary()


def overview(daemon: Daemon, owner: int, known_layout: str) -> Json:
    planner, roster = daemon.realm(owner).scheduler, daemon.core.table
    cluster = planner.resources.cluster
    if cluster not in _layouts:
        _layouts[cluster] = _layout(cluster)
    layout, version = _layouts[cluster], (planner.view.revision, daemon.core.node_changes)
    if planner not in _loads or _loads[planner][0] != version:
        _loads[planner] = version, _load(daemon, planner.resources, layout["kind"], layout["kinds"])
    if owner:
        active = len(roster.nested[owner].jobs)
    else:
        active = len(roster.active) - sum(len(nest.jobs) for nest in roster.nested.values())
    running, first = len(planner.resources.held), planner.view.first_in_line
    return {
        "layout": None if layout["digest"] == known_layout else layout,
        **_loads[planner][1],
        "running": running,
        "waiting": active - running,
        "next": first and jobid.encode(first.id),
    }


def nodes(daemon: Daemon, owner: int, names: Sequence[str]) -> list[Json]:
    """As /v1/resources has them, with their holders. Unknown names are left out."""
    resources = daemon.realm(owner).scheduler.resources
    return [
        listing.node_entry(resources, rank) | {"holders": list(_holders(daemon, owner, name))}
        for name in names
        if (rank := resources.cluster.rank_of(name)) is not None
    ]


def _layout(cluster: Cluster) -> Json:
    """Lists by rank. A node's kind is its cores, whole GPUs and slices, and whether it has more."""
    kinds: dict[tuple[int, int, int, bool], int] = {}
    layout: Json = {
        "names": [None if node.is_vacant else node.name for node in cluster.nodes],
        "racks": [_rack(node) for node in cluster.nodes],
        "kind": [kinds.setdefault(_kind(node.inventory), len(kinds)) for node in cluster.nodes],
    }
    layout["kinds"] = list(kinds)
    return layout | {"digest": f"{zlib.crc32(orjson.dumps(layout)):x}"}


def _rack(node: Node) -> str | None:
    """The path of its rack, or else of its smallest group. Names repeat from row to row."""
    types = [group.type for group in node.ancestors]
    depth = types.index("rack") + 1 if "rack" in types else None
    return "/".join(group.name for group in node.ancestors[:depth]) or None


def _kind(inventory: Inventory) -> tuple[int, int, int, bool]:
    return *usable_in(inventory), bool(inventory.excluded)


def _load(
    daemon: Daemon, resources: Resources, kind: list[int], kinds: list[tuple[int, int, int, bool]]
) -> Json:
    """For each node in use: its rank, the cores, GPUs and slices held, and its oldest job."""
    rows = []
    jobs: dict[int, int] = {}
    for rank, own in enumerate(kind):
        for job, _ in resources.holders(rank):
            held = _held(resources, rank, kinds[own])
            rows.append((rank, *held, jobs.setdefault(job, len(jobs))))
            break
    active, left = daemon.core.active, resources.state.free_pools()
    return {
        "held": rows,
        "jobs": list(map(_encoded, jobs)),
        "users": [active[job].attributes.user for job in jobs],
        "free": resources.state.totals()._asdict(),
        "pools": [
            (pool.type, left[f"/{resources.cluster.name}:{pool.type}"], pool.amount, pool.unit)
            for pool in resources.cluster.pools
        ],
        "trouble": _trouble(resources),
    }


def _held(resources: Resources, rank: int, kind: tuple[int, int, int, bool]) -> tuple[int, ...]:
    state = resources.state
    if rank not in state.outages.devices:
        cores, gpus, slices = state.index.stocks[rank].offered()
        return kind[0] - cores.bit_count(), kind[1] - gpus.bit_count(), kind[2] - slices.bit_count()
    # What is withdrawn is not free, yet nobody holds it.
    return tuple(mask.bit_count() for mask in resources.masks_held(rank))


def _trouble(resources: Resources) -> dict[str, tuple[str, str]]:
    """By rank: the worst that is wrong, and why."""
    found = {}
    for rank in resources.state.outages.devices:
        whys = [f"GPU {id}: {outage.why}" for id, outage in resources.gpu_outages(rank).items()]
        whys += [f"cores {lost.why}" for lost in resources.cores_out(rank)]
        found[rank] = "degraded", "; ".join(whys)
    found |= {rank: ("drained", why) for rank, why in resources.drained.items()}
    found |= {rank: ("down", why) for rank, why in resources.down.items()}
    all_nodes = resources.cluster.nodes
    return {str(rank): each for rank, each in found.items() if not all_nodes[rank].is_vacant}


def _holders(daemon: Daemon, owner: int, name: str, depth: int = 0) -> Iterator[Json]:
    """Each before the jobs in its instance. Anyone who may list jobs may see all of this."""
    realm = daemon.core.table.instance(owner)
    if not realm or (rank := realm.scheduler.resources.cluster.rank_of(name)) is None:
        return
    resources = realm.scheduler.resources
    for job, allocation in resources.holders(rank):
        terms = daemon.core.active[job].attributes
        about = {"id": jobid.encode(job), "name": terms.name, "user": terms.user}
        part = _physical(allocation.grant_on(rank), resources.cluster.nodes[rank])
        yield about | part | {"nested": terms.nested, "depth": depth}
        if terms.nested:
            yield from _holders(daemon, job, name, depth + 1)


def _physical(grant: Grant, node: Node) -> Json:
    """In the fields of a job's placement that mean the same in every instance."""
    slices = [piece for _, piece in node.inventory.slices]
    return {
        "cpus": idset.encode(node.inventory.cpus_of(grant.cores)),
        "gpus": [{"id": gpu} for gpu in idset.mask_ids(grant.gpus)]
        + [{"id": gpu, "share": size} for gpu, size in grant.gpu_shares],
        "mig": [{"uuid": slices[number].uuid} for number in idset.mask_ids(grant.slices)],
    }
