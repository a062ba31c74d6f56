"""The reason for a request that does not fit.

The sentence has four sections, of which the last two may be empty:
what it needs; what there is; who holds the rest and what is excluded; the other nodes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import or_

from skerry.jobspec import idset, jobid, size
from skerry.jobspec.constraint import Constraint
from skerry.jobspec.errors import likely, quote
from skerry.jobspec.idset import mask_ids
from skerry.jobspec.model import Request
from skerry.scheduler.discovery.recording import explain as explain_exclusion
from skerry.scheduler.match.bits import ascending
from skerry.scheduler.match.compiled import CompiledRequest
from skerry.scheduler.match.refusal import Basis, Refusal, closest_host
from skerry.scheduler.match.request import DEVICE
from skerry.scheduler.match.resources import ReadOnlyResources
from skerry.scheduler.match.shortfall import Shortfall
from skerry.scheduler.match.state import ReadOnlyState
from skerry.scheduler.match.topology import eligible
from skerry.scheduler.model.allocation import MPS_CLIENT, Allocation, Grant, clients_of
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import MPS_CLIENTS, Exclusion, Gpu
from skerry.scheduler.model.reason import Excluded, Reason, ReasonCode
from skerry.scheduler.queue.view import QueueView
from skerry.scheduler.why import words

Held = tuple[int | str, Allocation]  # by a job's id, or by the name of a job that is only tried
Holders = Callable[[int | None], Iterable[Held]]  # the jobs on one node, or anywhere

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
    "reserved": ("is reserved", "are reserved"),
    "withdrawn": ("has parts out of service", "have parts out of service"),
    "constraint": ("fails its constraint", "fail its constraint"),
    "too_small": ("is too small", "are too small"),
    "gpu_filter": ("has other GPUs", "have other GPUs"),
    "locality": ("cannot keep a slot local", "cannot keep a slot local"),
    "search_limit": ("has too many arrangements to try", "have too many arrangements to try"),
}
_PLACES = ("slot", "socket", "numanode")  # counted only where there is room for their contents
_WITHOUT_NUMBERS = {
    "together": "each part of the request fits, but not all of them at once",
    "search_limit": "the request can be arranged in too many ways to try them all; simplify it",
}
_DRIVER_LIMIT = (
    "CUDA shows a process one MIG slice of each GPU instance, and before driver R570 one slice and "
    "nothing else, so ask for a slot for each"
)
_NEEDS_MPS = "a GPU in exclusive-process mode is shared only if the daemon is started with --mps"
_UNIFIED = "its GPU has no memory of its own, so GPU memory counts as the node's"
_NODE_TYPES = ("node", "socket", "numanode", "core", "gpu", "memory", "mig", "gpu-memory")
_MOST_LISTED = 6
_MOST_CONSTRAINT_CHARACTERS = 120
_MOST_HOLDERS = 3
_MOST_EXAMINED = 500  # a full cluster can run a hundred thousand jobs
_MOST_GRANTS = 5_000  # after which no further job is examined: each may be on every node


def why_never(request: Request, queue: QueueView) -> Reason | None:
    """Return why the request does not fit the empty cluster, or None if it does."""
    resources, cluster = queue.resources, queue.resources.cluster
    # As in Flux, naming a host that is not here is a mistake even if others would do.
    for host in request.constraint.hostnames() if request.constraint else ():
        if cluster.rank_of(host) is None:
            known = words.node_names(cluster, cluster.working_ranks) or "none"
            said = f"its constraint names the host {quote(host)}, but the nodes here are {known}"
            return {"code": "unsatisfiable", "cause": "constraint", "host": host, "message": said}
    if resources.matcher.can_ever_fit(request):
        return None
    if request.members:
        return _why_never_together(request, queue)
    return Shortages(resources).why_short(request)


class Shortages:
    """Explains shortages while the resources stay as they are, and keeps what those share."""

    def __init__(self, resources: ReadOnlyResources) -> None:
        self.resources = resources
        self._holdings: dict[tuple[str, Basis], Holding] = {}
        self._blocked: dict[Request, Reason | None] = {}
        self._outages: dict[int, list[str]] = {}

    def why_short(
        self, request: Request, state: ReadOnlyState | None = None, partners: Sequence[Held] = ()
    ) -> Reason | None:
        """Return why the request does not fit now, or None. `state` has the `partners` placed."""
        resources = self.resources

        def holders(rank: int | None) -> Iterable[Held]:
            there = (
                p for p in partners if rank is None or any(g.rank == rank for g in p[1].grants)
            )
            return chain(there, resources.holders(rank))

        refusal = resources.matcher.diagnose(request, state or resources.state)
        if refusal is None:
            return None
        return Shortage(request, refusal, self, holders if partners else None).reason()

    def why_blocked(self, request: Request) -> Reason | None:
        """Return what `why_short` does, for a job that many others are behind."""
        if request not in self._blocked:
            self._blocked[request] = self.why_short(request)
        return self._blocked[request]

    def holding(self, resource: str, basis: Basis) -> "Holding":
        if (resource, basis) not in self._holdings:
            holders, state = self.resources.holders, self.resources.state
            self._holdings[resource, basis] = Holding(holders, resource, basis, state)
        return self._holdings[resource, basis]

    def out_of_service(self, ranks: int) -> list[str]:
        """Return a clause for those of the nodes that are down, and one for the drained rest."""
        if ranks not in self._outages:
            resources = self.resources
            down = ranks & idset.to_mask(resources.down)
            parts = (down, "down", resources.down), (ranks ^ down, "drained", resources.drained)
            self._outages[ranks] = [self._clause(*part) for part in parts if part[0]]
        return self._outages[ranks]

    def _clause(self, ranks: int, state: str, reasons: Mapping[int, str]) -> str:
        cluster = self.resources.cluster
        whys = [reasons.get(rank, "out of service") for rank in ascending(ranks)]
        first = cluster.nodes[next(ascending(ranks))].name
        why = whys[0] if len(set(whys)) == 1 else f"{first}: {whys[0]}"
        verb = "is" if len(whys) == 1 else "are"
        return f"{words.node_names(cluster, ranks)} {verb} {state} ({why})"


def _why_never_together(group: Request, queue: QueueView) -> Reason:
    sizes = [queue.sizes.least(member) for member in group.members]
    cores, gpus = sum(size.cores for size in sizes), sum(size.gpus for size in sizes)
    needs = words.quantity("core", cores)
    needs += f" and {words.number(gpus)} GPU{'' if gpus == 1 else 's'}" if gpus else ""
    where = "no one node" if group.same_node else "not even the empty cluster"
    message = f"its {len(sizes)} jobs need {needs} at once, and {where} has room for them all"
    reason: Reason = {"code": "unsatisfiable", "cause": "together", "message": message}
    resources, compiled = queue.resources, queue.resources.matcher.compile(group)
    if not group.same_node or not isinstance(compiled, CompiledRequest):
        return reason
    if (closest := closest_host(compiled, resources.state.cluster_index)) is None:
        return reason
    node, (resource, wanted, available, _) = resources.cluster.nodes[closest[0]], closest[1]
    message += f"; {node.name} has {words.quantity(resource, words.at_most(resource, available))}"
    if resource not in ("core", "gpu"):  # Else the sentence has said how much they need.
        message += f", of {words.bare(resource, words.more_than(resource, wanted, available))}"
    excluded = [each for each in node.inventory.excluded if each.resource == resource == "core"]
    if count := sum(each.count for each in excluded):
        whys = words.series(list(dict.fromkeys(each.why for each in excluded)))
        message += f", and {count} more that {words.verb('core', count)} excluded ({whys})"
    reason |= {"resource": resource, "requested": wanted, "available": available, "per": "node"}
    return reason | {"node": node.name, "message": message}


class Shortage:
    """Puts the matcher's refusal into words."""

    def __init__(
        self, request: Request, refusal: Refusal, shared: Shortages, holders: Holders | None
    ) -> None:
        """`holders` are who is to be named, if not simply the jobs that run."""
        resources, self._shared = shared.resources, shared
        self._request, self._refusal, self._resources = request, refusal, resources
        self._cluster = resources.cluster
        self._working = resources.cluster.working_ranks.bit_count()
        nearest = refusal.nearest
        self._counts_nodes = refusal.resource == "node"
        self._groups = sum(each.group.type == refusal.resource for each in self._cluster.regions)
        # A lack of nodes is explained by what the node that comes closest lacks.
        self._rank = nearest.rank if nearest else None
        self._overall = Shortfall(refusal.resource, refusal.wanted, refusal.available, refusal.per)
        self._lacking = nearest.shortfall if nearest else self._overall
        self._scarce = self._lacking.resource
        self._is_about_gpus = self._scarce.startswith(("gpu", "mig"))
        basis = Basis() if refusal.never else refusal.basis
        if holders:
            self._holding = Holding(holders, self._scarce, basis, resources.state)
        else:
            self._holding = shared.holding(self._scarce, basis)
        self._excluded_on, self._exclusions = self._find_exclusions()

    def reason(self) -> Reason:
        refusal = self._refusal
        is_out_of_service = refusal.cause in ("drained", "withdrawn")
        code: ReasonCode = "resources_unavailable" if is_out_of_service else "resources_busy"
        counts = {"needed": refusal.nodes_needed, "fitting": refusal.nodes_fitting}
        return {
            "code": "unsatisfiable" if refusal.never else code,
            "cause": refusal.cause,
            "resource": refusal.resource,
            "requested": refusal.wanted,
            "available": refusal.available,
            "per": refusal.per,
            "node": self._closest(),
            "nodes": counts | refusal.nodes,
            "held_by": self._holding.largest,
            "excluded": list(map(self._as_data, self._exclusions)),
            "estimated_start": None,
            "message": self._sentence(),
        }

    def _as_data(self, one: Exclusion) -> Excluded:
        node, cpus = self._name(self._excluded_on), idset.encode(one.cpus)
        return Excluded(node=node, resource=one.resource, count=one.count, cpus=cpus, why=one.why)

    def _closest(self) -> str | None:
        """Return the closest node; or, if only drained or down ones are lacking, the first."""
        drained = self._refusal.ranks.get("drained", 0) if not self._refusal.basis.ranks else 0
        rank = next(ascending(drained), None) if self._rank is None else self._rank
        return None if rank is None else self._name(rank)

    def _sentence(self) -> str:
        refusal = self._refusal
        if not self._cluster.working_ranks:
            return "no node has joined yet, and the daemon's own runs no jobs (--head)"
        if refusal.cause == "unknown_type":
            return _unknown_type(self._cluster, refusal.resource, refusal.per)
        if refusal.cause in _WITHOUT_NUMBERS:
            return _WITHOUT_NUMBERS[refusal.cause]
        is_local = self._rank is not None
        where = " on the node" if is_local and self._measure() else ""
        held = self._holding.describe(on_one_node=is_local, where=where)
        details = [held, *self._exclusion_clauses()]
        if self._scarce == "memory" and self._rank is not None and not refusal.never:
            details.append(self._resources.memory_out(self._rank))
        supply = self._supply()
        if detail := words.series([clause for clause in details if clause], ", and "):
            supply = f"{supply}: {detail}"
        rival = None
        if refusal.rival:
            rank, resource = refusal.rival
            rival = f"{self._name(rank)} has more, but {words.too_little(resource)}"
        clauses = self.need(), supply, rival, self._other_nodes(), self._alternatives()
        return "; ".join(filter(None, clauses))

    def need(self) -> str:
        """Return the sentence's first section, such as "needs 4 cores on one node"."""
        refusal = self._refusal
        need = f"{'one of its parts ' * refusal.is_of_one_chunk}needs {self._wanted(self._overall)}"
        if refusal.per == "node" and refusal.nodes_needed > 1:
            need += f" on each of {refusal.nodes_needed:,} nodes"
        elif not self._counts_nodes and not self._groups:
            need += f" {_WHERE.get(refusal.per, f'in one {refusal.per}')}"
        if self._request.constraint and "constraint" in refusal.ranks:
            text, most = _expression(self._request.constraint), _MOST_CONSTRAINT_CHARACTERS
            need += f" with the constraint '{text[:most]}{'...' * (len(text) > most)}'"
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
        found = self._found()
        if self._rank is None:
            everyone, counted = self._cluster.working_ranks, refusal.basis.ranks
            if counted & everyone in (0, everyone):
                return f"the cluster has {found}"
            return f"the nodes that could take it have {found}"
        if self._working == 1:
            return f"{self._name(self._rank)} has {found}"
        return f"{self._name(self._rank)} comes closest, with {found}"

    def _supply_of_nodes(self, amount: str) -> str:
        refusal, lacking = self._refusal, self._lacking
        if refusal.never and not refusal.ranks and refusal.available == self._working:
            return f"the cluster has {amount}"
        supply = f"{amount} can take it{'' if refusal.never else ' now'}"
        if self._rank is None:
            return supply
        if lacking.resource == "node":
            return f"{supply}, and {self._name(self._rank)} is in use"
        found = self._found(f" of the {self._wanted(lacking)}")
        return f"{supply}, and {self._name(self._rank)} has {found}"

    def _found(self, of_what: str = "") -> str:
        resource = self._scarce
        amount = words.bare(resource, words.at_most(resource, self._lacking.available)) + of_what
        if resource in _PLACES:
            return f"room for {amount}{self._measure()}"
        return f"{amount}{'' if self._refusal.never else ' free'}{self._measure()}"

    def _measure(self) -> str:
        """Return how an amount was counted, where that is not simply all that there is."""
        lacking = self._lacking
        if lacking.per == "process":
            return "" if self._refusal.never and not self._counts_nodes else " for one process"
        if lacking.per not in ("node", "cluster"):
            return " in the best place"
        if lacking.resource == MPS_CLIENT:
            return " where a share has room"
        if lacking.resource != "gpu-memory":
            return ""
        share = self._refusal.basis.key[1]
        if lacking.per == "cluster" or lacking.available >= share > 0:
            return f" in shares of {words.bare('gpu-memory', share)}"
        assert self._rank is not None, "a node's numbers have a node"
        gpus = self._cluster.nodes[self._rank].inventory.gpus
        return " on any one GPU" if len(gpus) > 1 else ""

    def _find_exclusions(self) -> tuple[int, list[Exclusion]]:
        """Return a rank and its exclusions of the scarce resource, the closest node's if any."""
        kinds = ("gpu", "mig") if self._is_about_gpus else ("core", "cpu")
        if self._is_about_gpus or self._scarce in ("core", "slot"):
            refusal = self._refusal
            others = refusal.basis.ranks
            if refusal.never:  # Any node might have been large enough without them.
                others = (1 << len(self._cluster.nodes)) - 1 & ~refusal.ranks.get("constraint", 0)
            ranks = [] if self._rank is None else [self._rank]
            for rank in chain(ranks, ascending(others and others & self._with_exclusions(kinds))):
                excluded = self._resources.exclusions(rank) + self._outages(rank)
                if found := [each for each in excluded if each.resource in kinds]:
                    return rank, found
        return 0, []

    def _with_exclusions(self, kinds: tuple[str, str]) -> int:
        """Return the nodes that have such resources left out, by discovery or since."""
        devices, are_gpus = self._resources.state.outages.devices, self._is_about_gpus
        since = idset.to_mask(rank for rank, out in devices.items() if out[are_gpus])
        return reduce(or_, (self._cluster.excluding.get(kind, 0) for kind in kinds), since)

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
            f"{e.devices[0]} is {e.why}" if e in outages else explain_exclusion(e, node.inventory)
            for e in self._exclusions
        ]
        if clauses and self._excluded_on != self._rank:
            clauses[0] = f"on {node.name}, {clauses[0]}"
        return clauses

    def _other_nodes(self) -> str | None:
        ranks, total = self._refusal.ranks, self._working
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
            clauses += self._shared.out_of_service(drained)
        return "; ".join(clauses) or None

    def _alternatives(self) -> str | None:
        cluster = self._cluster
        if self._refusal.never and "gpu_filter" in self._refusal.ranks:
            models = (f"{g.model or 'an unknown model'} ({_memory_of(g)})" for g in _gpus(cluster))
            return f"the GPUs here are {_listed(models)}"
        if self._refusal.per == "process":
            return _DRIVER_LIMIT
        if self._scarce == MPS_CLIENT:
            return f"each share is a client of MPS, which takes {MPS_CLIENTS} on one GPU"
        if self._scarce == "memory" and self._rank is not None:
            gpus = cluster.nodes[self._rank].inventory.gpus
            return _UNIFIED if any(gpu.unified_memory for gpu in gpus) else None
        if self._scarce == "gpu-memory" and not self._resources.matcher.mps:
            return _NEEDS_MPS if any(gpu.exclusive_process for gpu in _gpus(cluster)) else None
        if not (self._refusal.never and self._is_about_gpus):
            return None
        profiles = _listed(f"mig-{mig.profile}" for gpu in _gpus(cluster) for mig in gpu.slices)
        advice = " (ask for one, or start the daemon with --mig-as-gpu)" * (self._scarce == "gpu")
        return f"the MIG slices on offer are {profiles}{advice}" if profiles else None

    def _name(self, rank: int) -> str:
        return self._cluster.nodes[rank].name

    def _wanted(self, lacking: Shortfall) -> str:
        resource, wanted, available, _ = lacking
        amount = words.quantity(resource, words.more_than(resource, wanted, available))
        if not (gpu := self._request.gpu) or not self._is_about_gpus or resource == "node":
            return amount
        model = f"model {quote(gpu.model)}" if gpu.model else ""
        memory = f"at least {size.describe(gpu.min_memory)}" if gpu.min_memory else ""
        return f"{amount} ({', '.join(filter(None, [model, memory]))})"


def _unknown_type(cluster: Cluster, resource: str, parent: str) -> str:
    pools = [pool for node in cluster.nodes for pool in node.pools]
    pools += [pool for region in cluster.regions for pool in region.group.pools]
    groups = {region.group.type for region in cluster.regions}
    known = {*_NODE_TYPES, *groups, *(pool.type for pool in pools)}
    if resource in known or resource.startswith("mig-"):
        return f"needs a {quote(resource)} inside a {quote(parent)}, where there is none"
    guess = likely(resource, known)
    hint = f"did you mean {guess!r}?" if guess else f"it has {', '.join(sorted(known))}"
    return f"needs a resource of type {quote(resource)}, which this cluster does not have; {hint}"


def _expression(constraint: Constraint) -> str:
    """Return the constraint in the language of --requires."""
    if constraint.operator == "properties":
        return " and ".join(name.replace("^", "not ") for name in constraint.values)
    if constraint.operator in ("hostlist", "ranks"):
        prefix = "host" if constraint.operator == "hostlist" else "rank"
        return f"{prefix}:{','.join(constraint.values)}"
    terms = [f"({text})" if " " in text else text for text in map(_expression, constraint.operands)]
    if constraint.operator == "not":
        return f"not {terms[0]}" if len(terms) == 1 else f"not ({' and '.join(terms)})"
    return f" {constraint.operator} ".join(terms)


def _gpus(cluster: Cluster) -> Iterable[Gpu]:
    return (gpu for shape in dict.fromkeys(cluster.shapes) for gpu in shape.inventory.gpus)


def _memory_of(gpu: Gpu) -> str:
    return size.describe(gpu.memory) if gpu.memory else "memory unknown"


def _listed(repeating: Iterable[str]) -> str:
    items = list(dict.fromkeys(repeating))
    more = [f"{len(items) - _MOST_LISTED} more"] if len(items) > _MOST_LISTED else []
    return words.series(items[:_MOST_LISTED] + more)


class Holding:
    """Adds up what jobs hold of just the things that a refusal counted, in the same unit."""

    def __init__(self, holders: Holders, resource: str, basis: Basis, state: ReadOnlyState) -> None:
        self._resource, self._basis, self._state = resource, basis, state
        regions = state.cluster_index.region_types
        self._is_a_place = resource in ("slot", "node", "socket", "numanode", *regions)
        self._is_above_nodes = bool(basis.ranks >> state.cluster_index.pool_rank & 1)
        self._sum = 0
        self._shared: set[tuple[int, int]] = set()  # (rank, GPU): one GPU, however many shares
        amounts, grants = list[tuple[float, int | str]](), 0
        self._unexamined = ""  # what is said of the jobs beyond those, if there are any
        for number, (job, held) in enumerate(self._jobs(holders)):
            if number > _MOST_EXAMINED or grants > _MOST_GRANTS:
                self._unexamined = "many other jobs" if number > _MOST_EXAMINED else "others"
                break
            grants += len(held.grants) if basis.ranks.bit_count() > 1 else 1
            amounts += [(amount, job)] if (amount := self._count(held)) else []
        first = sorted(amounts, key=lambda pair: -pair[0])[:_MOST_HOLDERS]
        self.largest = [job if isinstance(job, str) else jobid.encode(job) for _, job in first]
        self._others = len(amounts) - len(first)

    def describe(self, *, on_one_node: bool, where: str) -> str | None:
        """Return a clause such as "24 are held by f2B7xYz", or None if no job holds any."""
        if not self.largest:
            return None
        resource, others, amount = self._resource, self._others, self._sum + len(self._shared)
        more = self._unexamined or (others and words.quantity("other job", others))
        jobs = words.series([*self.largest, more] if more else self.largest)
        if self._unexamined or self._is_a_place:  # Then what they hold is not one number.
            is_the_node = resource == "node" and on_one_node
            return f"{'it runs' if is_the_node else 'the rest is held by'} {jobs}"
        verb = words.verb(resource, amount)
        return f"{words.bare(resource, amount)}{where} {verb} held by {jobs}"

    def _jobs(self, holders: Holders) -> Iterator[Held]:
        if self._is_above_nodes:
            yield from (held for held in holders(None) if held[1].pools)
            return
        seen = set()
        for held in chain.from_iterable(map(holders, ascending(self._basis.ranks))):
            if held[0] not in seen:
                seen.add(held[0])
                yield held

    def _count(self, allocation: Allocation) -> float:
        """Count one job, and return how much it holds."""
        if self._is_above_nodes:
            suffix = f":{self._resource}"
            amount = sum(amount for vertex, amount in allocation.pools if vertex.endswith(suffix))
            self._sum += amount
            return amount
        if (ranks := self._basis.ranks).bit_count() == 1:
            return self._add(allocation.grant_on(ranks.bit_length() - 1))
        return sum(self._add(grant) for grant in allocation.grants if ranks >> grant.rank & 1)

    def _add(self, grant: Grant) -> float:
        resource, options = self._resource, self._basis.options
        free = self._state.index.free[grant.rank]
        topo = free.topo
        if grant.exclusive:  # It also keeps others from what has come back into service since.
            cores, gpus, slices = free.emptied().offered()
            cores, gpus, slices = grant.cores | cores, grant.gpus | gpus, grant.slices | slices
            grant = grant._replace(cores=cores, gpus=gpus, slices=slices)
        usable = eligible(topo, options and options.gpu, bool(options and options.mps))
        fraction = 0.0
        if resource == "core" or self._is_a_place:
            amount = grant.cores.bit_count()
        elif resource == "memory":
            amount = grant.node_memory
        elif resource == "gpu":
            amount = (grant.gpus & usable.gpus).bit_count()
            if self._basis.key == DEVICE:
                amount += (grant.slices & usable.slices).bit_count()
            for gpu, share in grant.gpu_shares:
                if usable.gpus >> gpu & 1:
                    self._shared.add((grant.rank, gpu))
                    fraction += share / (topo.gpu[gpu].memory or share)
        elif resource == "gpu-memory":
            whole = mask_ids(grant.gpus & usable.shareable)
            amount = sum(topo.gpu[gpu].memory or 0 for gpu in whole)
            amount += sum(share for gpu, share in grant.gpu_shares if usable.shareable >> gpu & 1)
        elif resource == MPS_CLIENT:
            pools = dict(grant.pools)
            amount = sum(pools.get(clients_of(gpu), 0) for gpu in mask_ids(usable.through_mps))
        elif resource == "mig" or resource.startswith("mig-"):
            slices = usable.slices if resource == "mig" else usable.profiles.get(resource, 0)
            amount = (grant.slices & slices).bit_count()
        else:
            amount = dict(grant.pools).get(resource, 0)
        self._sum += amount
        return amount + fraction
