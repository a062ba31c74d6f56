"""The reason for a request that does not fit.

The sentence has four parts, of which the last two may be empty:
what it needs; what there is; who holds the rest and what is excluded; the other nodes.
"""

from collections.abc import Mapping

from skerry.jobspec import idset
from skerry.jobspec.model import Request
from skerry.jobspec.wording import quote
from skerry.scheduler.discovery.inventory import MPS_CLIENTS, Exclusion
from skerry.scheduler.discovery.listing import explain as explain_exclusion
from skerry.scheduler.match.allocation import MPS_CLIENT
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.refusal import Refusal
from skerry.scheduler.reason import Reason
from skerry.scheduler.resources import Resources
from skerry.scheduler.why import holders, offer, words
from skerry.scheduler.why.holders import Holders

_WHERE = {
    "node": "on one node",
    "socket": "in one socket",
    "numanode": "in one NUMA node",
    "neighbourhood": "near one GPU",
    "cluster": "in all",
}
# What is said of one node, and of several.
_NODES_THAT = {
    "busy": ("is busy", "are busy"),
    "exclusive": ("is held whole", "are held whole"),
    "withdrawn": ("has parts out of service", "have parts out of service"),
    "constraint": ("fails its constraint", "fail its constraint"),
    "too_small": ("is too small", "are too small"),
    "gpu_filter": ("has other GPUs", "have other GPUs"),
    "locality": ("cannot keep a slot local", "cannot keep a slot local"),
    "search_limit": ("has too many arrangements to try", "have too many arrangements to try"),
}
_WITHOUT_NUMBERS = {
    "together": "each part of the request fits, but not all of them at once",
    "search_limit": "the request can be arranged in too many ways to try them all; simplify it",
}
_DRIVER_LIMIT = (
    "CUDA shows a process one MIG slice of each GPU instance, and before driver R570 one slice and "
    "nothing else, so ask for a slot for each"
)
_UNIFIED = "its GPU has no memory of its own, so GPU memory counts as the node's"


def unknown_host(request: Request, resources: Resources) -> Reason | None:
    """As in Flux, naming a host that is not here is a mistake even if others would do."""
    cluster = resources.cluster
    for host in request.constraint.hostnames() if request.constraint else ():
        if cluster.rank_of(host) is None:
            known = words.node_names(cluster, cluster.working_ranks) or "none"
            message = f"its constraint names the host {quote(host)}, but the nodes here are {known}"
            return {
                "code": "unsatisfiable",
                "cause": "constraint",
                "host": host,
                "message": message,
            }
    return None


class Shortage:
    def __init__(
        self, request: Request, refusal: Refusal, resources: Resources, holding: Holders
    ) -> None:
        self._request, self._refusal, self._resources = request, refusal, resources
        self._cluster = resources.cluster
        nearest = refusal.nearest
        self._counts_nodes = refusal.resource == "node"
        self._groups = sum(
            region.group.type == refusal.resource for region in self._cluster.regions
        )
        # A lack of nodes is explained by what the node that comes closest lacks.
        is_local = nearest and (refusal.per != "cluster" or self._counts_nodes)
        self._rank = nearest.rank if nearest and is_local else None
        self._scarce = nearest.shortfall.resource if nearest and is_local else refusal.resource
        # Where every node in service could take it, no job is in its way.
        is_unheld = refusal.never or (
            self._counts_nodes and not nearest and refusal.cause != "busy"
        )
        self._holding = holders.find(
            (lambda _: ()) if is_unheld else holding, self._scarce, self._rank
        )
        self._excluded_on, self._exclusions = self._find_exclusions()

    def reason(self) -> Reason:
        refusal = self._refusal
        return {
            "code": self._code(),
            "cause": refusal.cause,
            "resource": refusal.resource,
            "requested": refusal.wanted,
            "available": refusal.available,
            "per": refusal.per,
            "node": None if self._rank is None else self._name(self._rank),
            "nodes": {"needed": refusal.nodes_needed, "fitting": refusal.nodes_fitting}
            | refusal.nodes,
            "held_by": self._holding.largest,
            "excluded": [
                {
                    "resource": e.resource,
                    "count": e.count,
                    "cpus": idset.encode(e.cpus),
                    "why": e.why,
                }
                for e in self._exclusions
            ],
            "estimated_start": None,
            "message": self._sentence(),
        }

    def _code(self) -> str:
        if self._refusal.never:
            return "unsatisfiable"
        is_out_of_service = self._refusal.cause in ("drained", "withdrawn")
        return "resources_unavailable" if is_out_of_service else "resources_busy"

    def _sentence(self) -> str:
        refusal = self._refusal
        if not self._cluster.working_ranks:
            return "no node has joined yet, and the daemon's own runs no jobs (--head)"
        if refusal.cause == "unknown_type":
            return offer.unknown_type(self._cluster, refusal.resource, refusal.per)
        if refusal.cause in _WITHOUT_NUMBERS:
            return _WITHOUT_NUMBERS[refusal.cause]
        held = holders.describe(self._holding, self._scarce, on_one_node=self._rank is not None)
        details = [held, *self._exclusion_clauses()]
        supply = self._supply()
        if detail := words.series([clause for clause in details if clause], ", and "):
            supply = f"{supply}: {detail}"
        parts = [self.need(), supply, self._other_nodes(), self._alternatives()]
        return "; ".join(filter(None, parts))

    def need(self) -> str:
        refusal = self._refusal
        need = f"needs {words.quantity(refusal.resource, refusal.wanted)}"
        if self._request.gpu and self._is_about_gpus():
            need += offer.wanted_gpus(self._request.gpu)
        if refusal.per == "node" and refusal.nodes_needed > 1:
            need += f" on each of {refusal.nodes_needed:,} nodes"
        elif not self._counts_nodes and not self._groups:
            need += f" {_WHERE.get(refusal.per, f'in one {refusal.per}')}"
        if self._request.constraint and "constraint" in refusal.ranks:
            need += f" with the constraint '{offer.constraint_text(self._request.constraint)}'"
        return need

    def _supply(self) -> str:
        refusal = self._refusal
        amount = words.bare(refusal.resource, refusal.available)
        if self._counts_nodes:
            return self._supply_of_nodes(amount)
        if self._groups:
            if refusal.available == self._groups:
                return f"the cluster has {amount}"
            return f"{amount} of the {self._groups:,} can take it{'' if refusal.never else ' now'}"
        free = "" if refusal.never else " free"
        if self._rank is None:
            is_limited = "constraint" in refusal.ranks or "too_small" in refusal.ranks
            holder = "the nodes that could take it have" if is_limited else "the cluster has"
            return f"{holder} {amount}{free}"
        if self._cluster.working_ranks.bit_count() == 1:
            return f"{self._name(self._rank)} has {amount}{free}"
        return f"{self._name(self._rank)} comes closest, with {amount}{free}"

    def _supply_of_nodes(self, amount: str) -> str:
        refusal, nearest = self._refusal, self._refusal.nearest
        if refusal.never and not refusal.ranks:
            return f"the cluster has {amount}"
        supply = f"{amount} can take it{'' if refusal.never else ' now'}"
        if nearest is None:
            return supply
        lacking, name = nearest.shortfall, self._name(nearest.rank)
        if lacking.resource == "node":
            return f"{supply}, and {name} is in use"
        if lacking.wanted == 1:
            free = "" if refusal.never else " free"
            return f"{supply}, and {name} has no{free} {words.noun(lacking.resource)}"
        wanted = words.quantity(lacking.resource, lacking.wanted)
        found = words.bare(lacking.resource, lacking.available)
        return f"{supply}, and {name} has {found} of the {wanted}{'' if refusal.never else ' free'}"

    def _find_exclusions(self) -> tuple[int, list[Exclusion]]:
        """Those of the scarce resource: on the nearest node, else on the first that has any."""
        kinds = ("gpu", "mig") if self._is_about_gpus() else ("core", "cpu")
        if self._is_about_gpus() or self._scarce in ("core", "slot"):
            everywhere = self._rank is None or self._refusal.never
            ranks = [] if self._rank is None else [self._rank]
            for rank in [*ranks, *(range(len(self._cluster.nodes)) if everywhere else ())]:
                excluded = self._resources.exclusions(rank) + self._outages(rank)
                if found := [each for each in excluded if each.resource in kinds]:
                    return rank, found
        return 0, []

    def _outages(self, rank: int) -> list[Exclusion]:
        outages = {} if self._refusal.never else self._resources.gpu_outages(rank)
        return [
            Exclusion("gpu", 1, f"{outage.state}: {outage.why}", devices=(f"GPU {gpu}",))
            for gpu, outage in outages.items()
        ]

    def _exclusion_clauses(self) -> list[str]:
        node = self._cluster.nodes[self._excluded_on]
        outages = self._outages(node.rank)
        clauses = [
            f"{each.devices[0]} is {each.why}"
            if each in outages
            else explain_exclusion(each, node.inventory)
            for each in self._exclusions
        ]
        if clauses and self._excluded_on != self._rank:
            clauses[0] = f"on {node.name}, {clauses[0]}"
        return clauses

    def _other_nodes(self) -> str | None:
        ranks, total = self._refusal.ranks, self._cluster.working_ranks.bit_count()
        tally = [
            f"{count:,} {_NODES_THAT[cause][count > 1]}"
            for cause, count in sorted(self._refusal.nodes.items(), key=lambda item: -item[1])
            if cause != "drained"
        ]
        clauses = [f"of {total:,} nodes, {words.series(tally)}"] if tally and total > 1 else []
        if clauses and total in self._refusal.nodes.values():
            clauses = [f"all {total:,} nodes {tally[0].partition(' ')[2]}"]
        drained = ranks.get("drained", 0)
        if not drained and self._refusal.cause == "drained":  # as when a rack is not whole
            drained = self._resources.state.outages.nodes
        if drained:
            down = drained & idset.to_mask(self._resources.down)
            clauses += self._out_of_service(down, "down", self._resources.down)
            clauses += self._out_of_service(drained & ~down, "drained", self._resources.drained)
        return "; ".join(clauses) or None

    def _out_of_service(self, ranks: int, state: str, reasons: Mapping[int, str]) -> list[str]:
        if not ranks:
            return []
        whys = [reasons.get(rank, "out of service") for rank in ascending(ranks)]
        why = whys[0] if len(set(whys)) == 1 else f"{self._name(next(ascending(ranks)))}: {whys[0]}"
        verb = "is" if len(whys) == 1 else "are"
        return [f"{words.node_names(self._cluster, ranks)} {verb} {state} ({why})"]

    def _alternatives(self) -> str | None:
        if self._refusal.never and self._refusal.cause == "gpu_filter":
            return offer.gpu_models(self._cluster)
        if self._refusal.per == "process":
            return _DRIVER_LIMIT
        if self._scarce == MPS_CLIENT:
            return f"each share is a client of MPS, which takes {MPS_CLIENTS} on one GPU"
        if self._scarce == "memory" and self._rank is not None:
            gpus = self._cluster.nodes[self._rank].inventory.gpus
            unified = _UNIFIED if any(gpu.unified_memory for gpu in gpus) else None
            ceded = None if self._refusal.never else self._resources.memory_out(self._rank)
            return f"on {self._name(self._rank)}, {ceded}" if ceded else unified
        if self._scarce == "gpu-memory" and not self._resources.matcher.mps:
            return offer.unshareable_gpus(self._cluster)
        if self._refusal.never and self._is_about_gpus():
            return offer.slices(self._cluster, self._scarce)
        return None

    def _is_about_gpus(self) -> bool:
        return self._scarce.startswith(("gpu", "mig"))

    def _name(self, rank: int) -> str:
        return self._cluster.nodes[rank].name
