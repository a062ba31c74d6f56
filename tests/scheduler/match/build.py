"""Machines, clusters and requests for the tests, in few words."""

import re
from functools import cache

from skerry.jobspec.count import Count
from skerry.jobspec.idset import encode_mask
from skerry.jobspec.model import Request, Resource
from skerry.scheduler.discovery.machine import read_topology
from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.match.state import State
from skerry.scheduler.model.cluster import Cluster, Group, Node
from skerry.scheduler.model.inventory import Core, Gpu, Inventory, MigSlice
from tests.needs import shared

GB = 2**30
_VERTEX = re.compile(r"([\w.-]+)(?::(\w+))?(?:\[(\d+)(?:(-)(\d*))?(?:\*(\d+))?([A-Z]+)?\])?([xs]?)")


def request(text, **options):
    """`node[2]x>slot:label>(core[1-8*2],memory[512MB])`; x is exclusive and s is shared."""
    resources, rest = _siblings(text.replace(" ", ""))
    assert not rest, rest
    return Request(resources, **options)


def _siblings(text):
    resource, text = _vertex(text)
    if not text.startswith(","):
        return (resource,), text
    others, text = _siblings(text[1:])
    return (resource, *others), text


def _vertex(text):
    found = _VERTEX.match(text)
    kind, label, least, dash, most, factor, unit, mark = found.groups()
    least = int(least or 1)
    count = Count(least, (int(most) if most else None) if dash else least)
    if factor:
        count = count._replace(operator="*", operand=int(factor))
    children, text = (), text[found.end() :]
    if text.startswith(">("):
        children, text = _siblings(text[2:])
        text = text[1:]
    elif text.startswith(">"):
        child, text = _vertex(text[1:])
        children = (child,)
    label = label or ("task" if kind == "slot" else None)
    return Resource(kind, count, children, label, {"x": True, "s": False}.get(mark), unit), text


def machine(cores=4, gpus=0, *, sockets=1, numas=1, memory=16):
    """Cores, GPUs and GB are for the whole machine, and `numas` for each socket."""
    each = cores // (sockets * numas)
    return Inventory(
        tuple(Core(n, (n,), n // (each * numas), n // each) for n in range(cores)),
        tuple(
            gpu(n, near_cores=tuple(range(first, first + each)))
            for n in range(gpus)
            for first in [n * sockets * numas // gpus * each]
        ),
        (memory * GB // (sockets * numas),) * (sockets * numas),
    )


def gpu(number, *profiles, **fields):
    """A profile may name its GPU instance: `1c.3g.20gb@2`."""
    slices = tuple(
        MigSlice(f"MIG-{number}-{n}", profile, gpu_instance=int(instance or 100 + n))
        for n, text in enumerate(profiles)
        for profile, _, instance in [text.partition("@")]
    )
    usual = {"uuid": f"GPU-{number}", "model": "NVIDIA A100", "memory": 40 * GB}
    usual |= {"slices": slices, "mig_mode": bool(slices)}
    return Gpu(number, "nvidia", number, **usual | fields)


def with_gpus(*gpus, cores=8, driver=None):
    return Inventory(machine(cores).cores, gpus, (64 * GB,), nvidia_driver=driver)


@cache
def recorded(name):
    return read_topology(shared(f"topologies/{name}").read_bytes())


def cluster(*inventories):
    return Cluster.of((f"node{rank}", each) for rank, each in enumerate(inventories))


def copies(inventory, count):
    return cluster(*[inventory] * count)


def racks(inventory, count, nodes, *, rack_pools=(), **options):
    return Cluster(
        (
            Node(f"node{rank}", rank, inventory, ancestors=(Group("rack", name, rack_pools),))
            for rank in range(count * nodes)
            for name in [f"rack{rank // nodes}"]
        ),
        **options,
    )


class Scene:
    """A cluster that is being filled."""

    def __init__(self, nodes, policy="pack", **options):
        self.cluster = nodes if isinstance(nodes, Cluster) else cluster(nodes)
        self.matcher = Matcher(self.cluster, policy, **options)
        self.state = State(self.cluster)

    def match(self, text, **options):
        return self.matcher.match(request(text, **options), self.state, mix=self.state.mix)

    def start(self, text, **options):
        allocation = self.match(text, **options)
        assert allocation is not None, self.why(text, **options)
        self.state.take(allocation)
        return allocation

    def grant(self, text, **options):
        (grant,) = self.start(text, **options).grants
        return grant

    def why(self, text, **options):
        return self.matcher.diagnose(request(text, **options), self.state)

    def ever(self, text, **options):
        return self.matcher.can_ever_fit(request(text, **options))


def cores_by_rank(allocation):
    return {grant.rank: encode_mask(grant.cores) for grant in allocation.grants}
