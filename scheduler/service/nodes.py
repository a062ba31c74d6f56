"""Use cases about hardware: what is on the nodes, and draining, rescanning or removing one."""

import asyncio
from collections.abc import Iterator, Sequence
from math import inf

from skerry.jobspec import hostlist, idset, jobid
from skerry.jobspec.errors import quote
from skerry.jobspec.rset import ResourceSet
from skerry.scheduler.core.job_table import JobTable
from skerry.scheduler.daemon.daemon import Daemon
from skerry.scheduler.fleet.hub.hub import Hub
from skerry.scheduler.fleet.hub.router import Router
from skerry.scheduler.graph import rset
from skerry.scheduler.graph.jgf import writer as jgf
from skerry.scheduler.host.time_slice import TimeSlice
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.model.events import NodeDrained
from skerry.scheduler.model.views import nodes as views
from skerry.scheduler.model.views.jobs import ProcessesView
from skerry.scheduler.service import job_view, listing
from skerry.scheduler.service.errors import NotFoundError
from skerry.scheduler.service.permissions import Caller, Lookup


class NodeService:
    """Shows and changes nodes. An `instance` is named by the id of the job that owns it."""

    def __init__(
        self, daemon: Daemon, table: JobTable, hub: Hub, router: Router, lookup: Lookup
    ) -> None:
        self._daemon, self._table, self._hub, self._lookup = daemon, table, hub, lookup
        self._router = router

    async def resources(
        self, caller: Caller | None, instance: str | None
    ) -> views.ResourceListingView:
        """Return the listing of an instance. That of the top one may be open to anyone."""
        owner = self._lookup.instance(caller, instance)
        queue = self._table.require_instance(owner).scheduler.view
        resources, overview = queue.resources.copy(), None if owner else self._hub.overview()
        time_slice = TimeSlice()
        nodes = [node async for node in time_slice.paced(listing.node_views(resources))]
        await time_slice.pause_if_long()
        found = listing.of_nodes(nodes, resources, rehearsal=self._hub.rehearsal)
        found["policies"] = {"match": resources.matcher.policy, "queue": queue.policy}
        if overview is None:
            found["instance"] = jobid.encode(owner)
        else:
            await time_slice.pause_if_long()
            listing.add_overview(found, overview)
        await time_slice.pause_if_long()
        return found

    async def resource_set(self, caller: Caller | None, instance: str | None) -> ResourceSet:
        resources = self._resources(self._lookup.instance(caller, instance))
        return await asyncio.to_thread(rset.encode, resources.cluster)

    def graph(self, caller: Caller | None, instance: str | None) -> dict[str, Iterator[object]]:
        """Return the graph's `nodes` and `edges`, to be read in that order, and made then."""
        graph = jgf.Graph(self._resources(self._lookup.instance(caller, instance)).cluster)
        return {"nodes": graph.vertices(), "edges": graph.edges()}

    def instance(self, caller: Caller, instance: str | None) -> views.InstanceView:
        owner = self._lookup.instance(caller, instance)
        nodes = self._resources(owner).cluster.nodes
        path, end = self._lookup.path_to(owner), self._table.end_of(owner)
        return {
            "id": jobid.encode(owner) if owner else None,
            "name": self._table.active[owner].name if owner else None,
            "depth": len(path),
            "path": jobid.encode_all(path),
            "expiration": None if end == inf else end,
            "nodes": hostlist.encode([node.name for node in nodes]),
            "rehearsal": self._hub.rehearsal,
        }

    def node(self, caller: Caller, name: str, instance: str | None) -> views.NodeWithJobsView:
        if not (found := self.nodes(caller, [name], instance)):
            raise _no_such_node(name)
        found[0]["rehearsal"] = self._hub.rehearsal
        return found[0]

    def nodes(
        self, caller: Caller, names: Sequence[str], instance: str | None
    ) -> list[views.NodeWithJobsView]:
        """Return these nodes, each with the jobs on it. Unknown names are left out."""
        owner = self._lookup.instance(caller, instance)
        resources = self._resources(owner)
        return [
            {**listing.of_node(resources, rank), "holders": list(self._holders(owner, name))}
            for name in names
            if (rank := resources.cluster.rank_of(name)) is not None
        ]

    async def processes(self, caller: Caller, id: str) -> ProcessesView:
        """Ask the job's nodes where its processes are, and what they have used."""
        job = self._lookup.owned_job(caller, id)
        parts = await self._router.inspect(job.id) if job.state in job_view.RUNNING else {}
        nodes = self._table.cluster.nodes
        found = (job_view.process_views(nodes[p.rank].name, parts[p]) for p in sorted(parts))
        return {
            "placement": job.public["placement"],
            "processes": [process for of_a_part in found for process in of_a_part],
            "usage": job_view.usage_so_far(job.public["usage"], parts),
            "rehearsal": self._hub.rehearsal,
        }

    async def drain(self, caller: Caller, name: str, reason: str | None) -> views.NodeView:
        rank = self._rank_to(caller, "drain", name)
        await self._daemon.apply(NodeDrained(rank, reason or "no reason was given"))
        return listing.of_node(self._resources(0), rank)

    async def undrain(self, caller: Caller, name: str) -> views.NodeView:
        await self._hub.undrain(rank := self._rank_to(caller, "undrain", name))
        return listing.of_node(self._resources(0), rank)

    async def rescan(self, caller: Caller, name: str) -> views.NodeView:
        await self._hub.rescan(rank := self._rank_to(caller, "rescan", name))
        return listing.of_node(self._resources(0), rank)

    async def remove(self, caller: Caller, name: str) -> views.NodeView:
        """Return the node as it was. Its state is "removed", or "down" while jobs still end."""
        node = listing.of_node(self._resources(0), self._rank_to(caller, "remove", name))
        if await self._hub.remove(node["rank"]):
            return {**node, "state": "removed", "reason": None}
        why = "it is removed once the jobs that had a part there have ended"
        return {**node, "state": "down", "reason": why}

    def _rank_to(self, caller: Caller, verb: str, name: str) -> int:
        """Return the rank of a node that the caller, who must be an admin, is about to change."""
        caller.require_admin(f"{verb} a node")
        if (rank := self._resources(0).cluster.rank_of(name)) is None:
            raise _no_such_node(name)
        return rank

    def _resources(self, owner: int) -> ReadOnlyResources:
        return self._table.require_instance(owner).scheduler.view.resources

    def _holders(self, owner: int, name: str, depth: int = 0) -> Iterator[views.HolderView]:
        """Yield the jobs on a node, each before those of its instance. Any user may see this."""
        if self._table.instance(owner) is None:
            return
        resources = self._resources(owner)
        if (rank := resources.cluster.rank_of(name)) is None:
            return
        inventory = resources.cluster.nodes[rank].inventory
        for job, allocation in resources.holders(rank):
            attributes, grant = self._table.active[job].attributes, allocation.grant_on(rank)
            gpus: list[views.HeldGpuView] = [{"id": gpu} for gpu in idset.mask_ids(grant.gpus)]
            gpus += [{"id": gpu, "share": size} for gpu, size in grant.gpu_shares]
            slices = inventory.slices if grant.slices else []
            yield {
                "id": jobid.encode(job),
                "name": self._table.active[job].name,
                "user": attributes.user,
                "cpus": idset.encode(inventory.cpus_of(grant.cores)),
                "gpus": gpus,
                "mig": [{"uuid": slices[each][1].uuid} for each in idset.mask_ids(grant.slices)],
                "nested": attributes.nested,
                "depth": depth,
            }
            if attributes.nested:
                yield from self._holders(job, name, depth + 1)


def _no_such_node(name: str) -> NotFoundError:
    return NotFoundError(f"there is no node {quote(name)}; /v1/resources lists them")
