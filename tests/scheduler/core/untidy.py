"""Seeded histories on untidy clusters, with a diary of all that a recount needs."""

import random
from dataclasses import replace
from math import inf
from typing import NamedTuple

from skerry.jobspec.constraint import Constraint
from skerry.jobspec.model import GpuFilter
from skerry.scheduler.model.cluster import Cluster, Group, Node, Pool
from skerry.scheduler.model.events import (
    Ceded,
    GpuDrained,
    NodeCameUp,
    NodeDrained,
    NodeUndrained,
    NodeWentDown,
)
from skerry.scheduler.model.inventory import Exclusion
from skerry.scheduler.queue.groups import joint_request
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import GB, gpu, machine, request

MB = 2**20
LENT_MEMORY = 2 * GB  # by a node that lends its CPU 0
PROFILES = ("1g.5gb", "2g.10gb")


class Wish(NamedTuple):
    """A request in plain numbers. Only a `flat` one can be judged by counting."""

    each: dict  # of one slot; memory and gpu-memory are in bytes
    slots: int
    nodes: int  # 0 if it names none
    is_exclusive: bool
    is_flat: bool


def any_machine(rng):
    sockets = rng.choice([1, 2])
    plain = machine(rng.choice([4, 8, 12, 16]), sockets=sockets)
    each, gpus = len(plain.cores) // sockets, []
    memory = rng.choice([8 * GB, 16 * GB - 40 * MB, 32 * GB])
    for number in range(rng.choice([0, 1, 2, 4, 4])):
        first = each * rng.randrange(sockets)
        fields = {
            "near_cores": tuple(range(first, first + each)),
            "model": rng.choice(["Ash", "Ash", "Elm"]),
            "memory": rng.choice([8 * GB, 16 * GB - 40 * MB]),
            "exclusive_process": rng.random() < 0.1,
        }
        gpus.append(gpu(number, *rng.choices(PROFILES, k=rng.choice([0, 0, 0, 3])), **fields))
    if rng.random() < 0.15:
        gpus = [gpu(0, model="Oak", memory=memory, unified_memory=True)]
    excluded = [Exclusion("core", 2, "reserved by --reserve-cpus", cpus=(40, 41))]
    return replace(
        plain,
        gpus=tuple(gpus),
        numa_memory=(memory // sockets,) * sockets,
        excluded=tuple(excluded * (rng.random() < 0.3)),
    )


def any_cluster(rng):
    kinds = [any_machine(rng) for _ in range(3)]
    nodes = (
        Node(
            f"node{rank}",
            rank,
            rng.choice(kinds),
            frozenset(rng.choice([["fast"], ["fast"], []])),
            rng.choice([(Pool("ssd", 4),), (Pool("ssd", 2),), ()]) if rank else (Pool("ssd", 3),),
            (Group("rack", f"rack{rank // 2}"),),
        )
        for rank in range(rng.choice([1, 2, 3, 4, 5]))
    )
    return Cluster(nodes, pools=[Pool("license", 3)])


def any_wish(rng, taste):
    """Each history has a taste for one kind of device, so that its jobs compete for that."""
    each = {"core": rng.choice([1, 1, 1, 2, 3, 5])}
    devices = {
        "none": {},
        "whole": {"gpu": rng.choice([1, 1, 2, 3, 4])},
        "shares": {"gpu-memory": rng.choice([1, 1, 3, 5, 16]) * GB},
        "slices": {rng.choice(["mig", *(f"mig-{profile}" for profile in PROFILES)]): 1},
    }
    each |= devices[rng.choice([*devices, "whole", taste, taste, taste])]
    each |= rng.choice([{}, {}, {"memory": rng.choice([1500 * MB, 4 * GB, 7 * GB, 16 * GB])}])
    each |= rng.choice([{}] * 6 + [{"ssd": rng.randint(1, 3)}])
    leaves = ",".join(
        f"{kind}[{amount // MB}MB]" if kind.endswith("memory") else f"{kind}[{amount}]"
        for kind, amount in each.items()
    )
    slots, nodes = rng.choice([1, 1, 1, 2, 3]), rng.choice([0, 0, 0, 1, 1, 2, 3])
    is_exclusive = bool(nodes) and rng.random() < 0.2
    text = flat = f"slot[{slots}]>({leaves})"
    if nodes:
        text = flat = f"node[{nodes}]{'x' * is_exclusive}>{text}"
    options = rng.choice(
        [{}] * 5
        + [{"gpu": GpuFilter(rng.choice(["Ash", "Elm"]))}] * 2
        + [{"constraint": Constraint("properties", (), ("fast",))}]
    )
    if rng.random() < 0.25:
        text = rng.choice(
            [
                f"slot[{slots}]>({leaves},license[{rng.randint(1, 2)}])",
                f"node>socket[{min(slots, 2)}]>slot>({leaves})",
                f"rack[{min(slots, 2)}]>{text}",
                f"{text},node>slot:other>core[2]",
                f"slot[{slots}-4]>({leaves})",
            ]
        )
    elif rng.random() < 0.08:
        options = options | {"locality_required": True}
    is_flat = text == flat and "locality_required" not in options
    return request(text, **options), Wish(each, slots, nodes, is_exclusive, is_flat)


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.caps = rng.choice([{}] * 5 + [{"cores": 12, "gpus": 2}, {"jobs": 4}])
        self.queue_caps = rng.choice([{}] * 5 + [{"gpus": 3}])
        rules = {"caps": {"*": self.caps}, "queues": {"main": {"caps": self.queue_caps}}}
        self.taste = rng.choice(["none", "whole", "shares", "slices"])
        self.mig_as_gpu = rng.random() < (0.5 if self.taste == "slices" else 0.1)
        self.mps = rng.random() < (0.7 if self.taste == "shares" else 0.1)
        self.bench = Bench(
            any_cluster(rng),
            rng.choice(["easy", "easy", "easy", "fcfs", "conservative", "conservative"]),
            rng.choice(["pack", "pack", "low"]),
            rules if self.caps or self.queue_caps else None,
            mig_as_gpu=self.mig_as_gpu,
            mps=self.mps,
        )
        self.wishes = {}  # by request
        self.drained, self.down = set(), set()  # nodes' names
        self.gpus_out, self.cpus_out = set(), set()  # (node's name, id)

    def jobs(self):
        """Those of one submission, and its ties."""
        rng, bench = self.rng, self.bench
        owners = [owner for owner, nest in bench.table.nested.items() if not nest.is_closed]
        parent = rng.choice(owners) if owners and rng.random() < 0.4 else 0
        shared = {"parent": parent, "user": rng.choice(["ada", "ada", "bob"])}
        shared |= {"queue": None if parent else "main", "urgency": rng.choice([16] * 6 + [8, 20])}
        ties = rng.choice(
            [{}] * 9 + [{"together": "anywhere"}, {"together": "same-node"}, {"max_running": 2}]
        )
        jobs = []
        for _ in range(rng.randint(2, 3) if ties or rng.random() < 0.2 else 1):
            for _ in range(rng.choice([1, 6, 6, 6])):  # Most are to fit, or little would run.
                wanted, self.wishes[wanted] = any_wish(rng, self.taste)
                if not bench.table.instance(parent).explainer.why_never(wanted):
                    break
            limit = rng.choice([0, 30, 100, 100, 5390])
            own = {"nested": rng.random() < 0.1, "grace": rng.choice([None] * 4 + [20])}
            jobs.append(bench.job(wanted, limit, **own, **shared))
        return jobs, ties

    def refusals(self, jobs, ties):
        """Each job, or stand-in for the group, that screening would refuse, with the reason."""
        explainer = self.bench.table.instance(jobs[0].attributes.parent).explainer
        refused = [(job, why) for job in jobs if (why := explainer.why_refused(job))]
        if "together" in ties and not refused:
            joint = joint_request([job.request for job in jobs], ties["together"])
            group = replace(jobs[0], request=joint)
            refused = [(group, why)] if (why := explainer.why_refused(group)) else []
        return refused

    def drift(self):
        """Time may pass, and something may leave service or come back."""
        rng, bench = self.rng, self.bench
        if rng.random() < 0.15:
            bench.advance(bench.now + rng.choice([10, 40]))
            over = [job for job in bench.running if (job.expiration or inf) <= bench.now]
            bench.finish(*over[rng.random() < 0.3 :])  # One may overrun.
            bench.let_stop()
        if len(bench.waiting) > 5:
            bench.cancel(rng.choice(bench.waiting))
        if rng.random() > 0.15:
            return
        node = rng.choice(bench.resources.cluster.nodes)
        name, rank, gpus = node.name, node.rank, node.inventory.gpus
        match rng.choice(["drain", "down", "gpu", "gpu", "core", "mend", "mend", "mend"]):
            case "drain":
                self.drained.add(name)
                bench.tell(NodeDrained(rank, "a bad fan"))
            case "down":
                self.down.add(name)
                bench.tell(NodeWentDown(rank, "silent"))
            case "gpu" if gpus:
                broken = rng.choice(gpus)
                self.gpus_out.add((name, broken.id))
                bench.tell(GpuDrained(rank, broken.uuid, "hot"))
            case "core":
                self.cpus_out.add((name, 0))
                bench.tell(Ceded(rank, (0,), LENT_MEMORY, "lent"))
            case "mend":
                self.drained.discard(name)
                self.down.discard(name)
                self.gpus_out = {each for each in self.gpus_out if each[0] != name}
                bench.tell(NodeUndrained(rank), NodeCameUp(rank))
