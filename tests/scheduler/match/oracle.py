"""A slow matcher that walks the graph and tries everything. It shares no code with the real one.

It knows only whether a request fits, with its ranges at their least.
"""

from collections import Counter
from itertools import combinations, combinations_with_replacement, product
from typing import NamedTuple

import networkx as nx

from skerry.jobspec.count import Count
from skerry.jobspec.idset import mask_ids
from skerry.jobspec.model import Resource

GB = 2**30
CONTAINERS = ("cluster", "rack", "node", "socket", "numanode")
ONE_CORE = Resource("core", Count(1, 1))


class Leaf(NamedTuple):
    type: str
    amount: int
    scope: object
    claims: tuple  # the exclusive vertices that it is in
    process: object  # the same for leaves that are listed side by side


class World:
    """Every vertex of a cluster, and a ledger of who holds what."""

    def __init__(self, cluster, *, mps=0):
        """`mps` is how many shares of a GPU it takes, if it is on."""
        self.cluster, self.mps = cluster, mps
        self.graph = graph = nx.DiGraph()
        for path, vertex in cluster.graph.nodes.items():
            graph.add_node(path, **vertex)
        graph.add_edges_from(cluster.graph.edges)
        self.root = next(iter(cluster.graph))
        self.paths = {v["rank"]: path for path, v in cluster.graph.nodes.items() if "rank" in v}
        self.sizes = {p: v["pool"].amount for p, v in cluster.graph.nodes.items() if "pool" in v}
        for rank, path in self.paths.items():
            self._add_node(rank, path)
        self.below = {vertex: nx.descendants(graph, vertex) for vertex in graph}
        self.held, self.drawn = set(), Counter()
        self.withdrawn, self.drained = set(), set()

    def _add_node(self, rank, path):
        shape, graph = self.cluster.shapes[rank].graph, self.graph
        for parent, child, kind in shape.edges(data="kind"):
            if kind == "contains":
                graph.add_node((rank, *child), type=child[0], rank=rank, **shape.nodes[child])
                graph.add_edge(path if parent[0] == "node" else (rank, *parent), (rank, *child))
        node = self.cluster.nodes[rank]
        self.sizes[rank, "memory"] = sum(node.inventory.numa_memory)
        self.sizes |= {(rank, pool.type): pool.amount for pool in node.pools}
        self.sizes |= {(rank, "gpu", gpu.id): gpu.memory for gpu in node.inventory.gpus}
        self.sizes |= {(rank, f"gpu{gpu.id}:mps-client"): self.mps for gpu in node.inventory.gpus}

    def entries(self, allocation):
        whole, amounts = set(), Counter(dict(allocation.pools))
        for grant in allocation.grants:
            rank = grant.rank
            for kind, mask in ("core", grant.cores), ("gpu", grant.gpus), ("mig", grant.slices):
                whole |= {(rank, kind, number) for number in mask_ids(mask)}
            if grant.exclusive:
                whole.add(self.paths[rank])
            amounts[rank, "memory"] += grant.memory
            amounts.update({(rank, "gpu", gpu): size for gpu, size in grant.gpu_shares})
            for name, amount in grant.pools:
                amounts[rank, "memory" if name == "gpu:unified-memory" else name] += amount
        return whole, +amounts

    def take(self, allocation):
        whole, amounts = self.entries(allocation)
        assert whole <= set(self.graph), "granted what does not exist"
        assert not whole & self.held, "booked twice"
        for grant in allocation.grants:
            assert self.paths[grant.rank] not in self.held, "shares an exclusive node"
            assert not grant.exclusive or self.is_idle(self.paths[grant.rank])
        self.held |= whole
        self.drawn += amounts
        assert all(amount <= self.sizes[key] for key, amount in self.drawn.items()), "overdrawn"
        assert not self.held & set(self.drawn), "a GPU is both shared and whole"

    def release(self, allocation):
        whole, amounts = self.entries(allocation)
        self.held -= whole
        self.drawn -= amounts

    def hold_all_but(self, allocation):
        whole, amounts = self.entries(allocation)
        devices = {v for v, kind in self.graph.nodes(data="type") if kind in ("core", "gpu", "mig")}
        parents = {v for v in devices if v[1] == "gpu" and self.graph.nodes[v]["gpu"].mig_mode}
        out = {v for v in devices if self.is_withdrawn(v)}
        self.held = devices - whole - set(amounts) - parents - out
        spare = {key: size - amounts[key] for key, size in self.sizes.items()}
        for rank, _, number in (v for v in devices - set(amounts) if v[1] == "gpu"):
            del spare[rank, f"gpu{number}:mps-client"]  # or no node would be idle
        self.drawn = +Counter({k: n for k, n in spare.items() if k not in devices or k in amounts})

    def of_type(self, kind, scope):
        found = (v for v in self.below[scope] | {scope} if self.graph.nodes[v]["type"] == kind)
        return sorted((v for v in found if v != scope or kind == "cluster"), key=str)

    def rank(self, vertex):
        return self.graph.nodes[vertex].get("rank")

    def memory_in(self, vertex):
        return sum(self.graph.nodes[pool]["size"] for pool in self.of_type("memory", vertex))

    def is_withdrawn(self, vertex):
        return bool(self.withdrawn & {vertex, *self.graph.pred[vertex]})

    def is_idle(self, vertex):
        inside = self.below[vertex] | {vertex}
        ranks = {self.rank(each) for each in self.of_type("node", vertex)}
        if self.graph.nodes[vertex]["type"] == "node":
            ranks = {self.rank(vertex)}
        amounts = {key for key in self.drawn if isinstance(key, tuple)}
        return not inside & (self.held | amounts) and not any(key[0] in ranks for key in amounts)

    def fits(self, request, *, idle_nodes_only=False):
        usable = {
            node.rank
            for node in self.cluster.nodes
            for path in [self.paths[node.rank]]
            if node.rank not in self.drained and path not in self.held
            if not idle_nodes_only or self.is_idle(path)
            if not request.constraint
            or request.constraint.matches(node.rank, node.name, node.properties)
        }
        walk = _Walk(self, usable, request.gpu)
        pending = [(each, self.root, (), False, False, object()) for each in request.resources]
        return any(walk.fills(*choice) for choice in walk.choices(pending, (), (), ()))


def _has(resources, *types):
    return any(each.type in types or _has(each.children, *types) for each in resources)


def _gives_cores(resources):
    return any(
        each.type in ("core", "slot")
        or (each.type in CONTAINERS and not each.children)
        or _gives_cores(each.children)
        for each in resources
    )


def _with_core(resources):
    if _gives_cores(resources):
        return resources
    for position, each in enumerate(resources):
        if each.type in CONTAINERS:
            cored = each._replace(children=_with_core(each.children))
            return (*resources[:position], cored, *resources[position + 1 :])
    return (*resources, ONE_CORE)


class _Walk:
    def __init__(self, world, usable, gpu_filter):
        self.world, self.usable, self.filter = world, usable, gpu_filter

    def choices(self, pending, counted, claimed, leaves):
        """Every way to give the request's containers real vertices."""
        if not pending:
            yield claimed, leaves
            return
        (resource, scope, claims, exclusive, in_slot, process), *rest = pending
        kind, count = resource.type, resource.count.min
        if kind == "slot":
            for inner in self._slots(resource, scope, claims):
                yield from self.choices(inner + rest, counted, claimed, leaves)
        elif kind in CONTAINERS:
            exclusive = exclusive if resource.exclusive is None else resource.exclusive
            children = resource.children
            if (in_slot and kind == "node") or (not children and (exclusive or in_slot)):
                children = _with_core(children)
            options = [v for v in self.world.of_type(kind, scope) if self._is_open(v, exclusive)]
            for chosen in combinations([v for v in options if v not in counted], count):
                inner = [
                    (child, vertex, within, exclusive, in_slot, own)
                    for vertex in chosen
                    for within, own in [((*claims, vertex) if exclusive else claims, object())]
                    for child in children
                ]
                more = tuple((vertex, claims) for vertex in chosen if exclusive)
                yield from self.choices(inner + rest, counted + chosen, claimed + more, leaves)
        else:
            scope = self.world.root if kind == "license" else scope
            leaf = Leaf(kind, count, scope, claims, process)
            yield from self.choices(rest, counted, claimed, (*leaves, leaf))

    def _slots(self, slot, scope, claims):
        world, children, count = self.world, slot.children, slot.count.min
        homes = [[scope] * count]
        if not _has(children, "node", "rack"):
            children = _with_core(children)
            if world.rank(scope) is None:
                nodes = [node for node in world.of_type("node", scope) if self._is_open(node)]
                homes = combinations_with_replacement(nodes, count)
        for scopes in homes:
            slots = [(home, object()) for home in scopes]
            yield [(c, home, claims, True, True, own) for home, own in slots for c in children]

    def _is_open(self, vertex, exclusive=False):
        world = self.world
        if world.rank(vertex) is not None:
            return world.rank(vertex) in self.usable and (not exclusive or world.is_idle(vertex))
        ranks = {world.rank(node) for node in world.of_type("node", vertex)}
        return not exclusive or (ranks <= self.usable and world.is_idle(vertex))

    def fills(self, claimed, leaves):
        world = self.world
        vertices = [vertex for vertex, _ in claimed]
        for vertex, outer in claimed:
            if any(vertex in world.below[other] and other not in outer for other in vertices):
                return False

        def offered(leaf, kind):
            closed = [other for other in vertices if other not in leaf.claims]
            return [
                vertex
                for vertex in world.of_type(kind, leaf.scope)
                if vertex not in world.held and not world.is_withdrawn(vertex)
                if not any(vertex in world.below[other] for other in closed)
            ]

        return (
            self._amounts_suffice(claimed, leaves)
            and _can_pair([offered(x, "core") for x in _each(leaves, "core")])
            and self._slices_suffice(leaves, offered)
            and self._gpus_suffice(leaves, offered)
        )

    def _amounts_suffice(self, claimed, leaves):
        world, wanted = self.world, Counter()
        domains = [vertex for vertex, _ in claimed if isinstance(vertex, tuple)]
        for vertex, outer in claimed:
            if vertex in domains and not set(outer) & set(domains):
                wanted[vertex[0], "memory"] += world.memory_in(vertex)
        memory = [leaf for leaf in leaves if leaf.type == "memory"]
        for leaf in memory:
            if not set(leaf.claims) & set(domains):
                wanted[world.rank(leaf.scope), "memory"] += leaf.amount * GB
            inside = world.below[leaf.scope] | {leaf.scope}
            if sum(x.amount for x in memory if x.scope in inside) * GB > world.memory_in(
                leaf.scope
            ):
                return False
        for leaf in leaves:
            if leaf.type == "ssd":
                wanted[world.rank(leaf.scope), "ssd"] += leaf.amount
            elif leaf.type == "license":
                wanted[f"{world.root}:license"] += leaf.amount
        return all(world.drawn[key] + n <= world.sizes.get(key, 0) for key, n in wanted.items())

    def _slices_suffice(self, leaves, offered):
        world, wishes = self.world, _each(leaves, "mig")
        options = [self._slices(leaf, offered(leaf, "mig")) for leaf in wishes]
        if not _can_pair(options):
            return False
        devices = Counter(x.process for x in _each(leaves, "gpu") + wishes)
        devices.update(x.process for x in leaves if x.type == "gpu-memory")
        inventories = [world.cluster.nodes[world.rank(x.scope)].inventory for x in wishes]
        for leaf, inventory in zip(wishes, inventories, strict=True):
            if devices[leaf.process] > 1 and (inventory.nvidia_driver or "999") < "570":
                return False

        def can_go_on(done, used):
            if done == len(wishes):
                return True
            instances = [(g.id, s.gpu_instance) for g in inventories[done].gpus for s in g.slices]
            return any(
                can_go_on(done + 1, used | {vertex, seen})
                for vertex in options[done]
                for seen in [(wishes[done].process, instances[vertex[2]])]
                if not {vertex, seen} & used
            )

        return can_go_on(0, frozenset())

    def _slices(self, leaf, vertices):
        nodes = self.world.graph.nodes
        return [
            vertex
            for vertex in vertices
            if leaf.type in ("mig", f"mig-{nodes[vertex]['profile']}")
            if self._qualifies(next(iter(self.world.graph.pred[vertex])))
        ]

    def _qualifies(self, vertex):
        model = self.filter and self.filter.model
        return not model or model in self.world.graph.nodes[vertex]["gpu"].model

    def _gpus_suffice(self, leaves, offered):
        world, nodes = self.world, self.world.graph.nodes

        def gpus(leaf):
            found = offered(leaf, "gpu")
            return [v for v in found if self._qualifies(v) and not nodes[v]["gpu"].mig_mode]

        shares = [leaf for leaf in leaves if leaf.type == "gpu-memory"]
        hosts = [
            [v for v in gpus(share) if world.mps or not nodes[v]["gpu"].exclusive_process]
            for share in shares
        ]
        for choice in product(*hosts):
            drawn = world.drawn.copy()
            for share, host in zip(shares, choice, strict=True):
                drawn[host] += share.amount * GB
            if any(drawn[host] > world.sizes[host] for host in choice):
                continue
            clients = Counter((rank, f"gpu{number}:mps-client") for rank, _, number in choice)
            if world.mps and any(world.drawn[key] + n > world.mps for key, n in clients.items()):
                continue
            options = [[v for v in gpus(leaf) if v not in drawn] for leaf in _each(leaves, "gpu")]
            sizes = [(host, share.amount * GB) for share, host in zip(shares, choice, strict=True)]
            if _can_pair(options) and self._unified_memory_suffices(leaves, sizes, options):
                return True
        return False

    def _unified_memory_suffices(self, leaves, shares, options):
        world, least = self.world, self.filter.min_memory if self.filter else 0
        for whole in product(*options) if least else [()]:
            wanted = Counter()
            for leaf in leaves:
                wanted[world.rank(leaf.scope)] += leaf.amount * GB * (leaf.type == "memory")
            for vertex, size in shares + [(vertex, least) for vertex in whole]:
                wanted[vertex[0]] += size * world.graph.nodes[vertex]["gpu"].unified_memory
            if len(set(whole)) == len(whole) and all(
                world.drawn[rank, "memory"] + size <= world.sizes[rank, "memory"]
                for rank, size in (+wanted).items()
            ):
                return True
        return False


def _each(leaves, kind):
    found = (x for x in leaves if x.type == kind or (kind == "mig" and x.type.startswith("mig-")))
    return [leaf for leaf in found for _ in range(leaf.amount)]


def _can_pair(options):
    """Whether each can have a different one of its options."""
    if not all(options):
        return False
    graph = nx.Graph((wish, vertex) for wish, each in enumerate(options) for vertex in each)
    return len(nx.bipartite.maximum_matching(graph, range(len(options)))) == 2 * len(options)
