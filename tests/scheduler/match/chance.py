"""Small random clusters and requests."""

from dataclasses import replace

from skerry.jobspec.constraint import Constraint
from skerry.jobspec.model import GpuFilter
from skerry.scheduler.model.cluster import Cluster, Group, Node, Pool
from tests.scheduler.match.build import GB, gpu, machine, request


def any_machine(rng):
    sockets, numas = rng.choice([(1, 1), (2, 1), (2, 1), (1, 2), (2, 2)])
    each = rng.randint(1, 3)
    plain = machine(each * sockets * numas, sockets=sockets, numas=numas, memory=8)
    gpus = []
    for number in rng.sample(range(5), rng.choice([0, 1, 2, 2, 3])):
        first = each * rng.randrange(sockets * numas)
        kinds = ["1g.5gb", "2g.10gb", "1g.5gb@1", "2g.10gb@1"]
        profiles = rng.choices(kinds, k=rng.choice([0, 0, 0, 2, 3]))
        fields = {
            "near_cores": rng.choice([tuple(range(first, first + each))] * 4 + [()]),
            "model": rng.choice(["A100", "A100", "H100"]),
            "memory": rng.choice([8, 16]) * GB,
            "exclusive_process": rng.random() < 0.15,
        }
        if not profiles and rng.random() < 0.3:
            fields |= {"unified_memory": True, "memory": 8 * GB}
        gpus.append(gpu(number, *profiles, **fields))
    gpus.sort(key=lambda each: each.id)
    return replace(plain, gpus=tuple(gpus), nvidia_driver=rng.choice(["535.54", "580.65", None]))


def any_cluster(rng):
    kinds = [any_machine(rng) for _ in range(rng.randint(1, 3))]
    nodes = (
        Node(
            f"node{rank}",
            rank,
            rng.choice(kinds),
            frozenset(rng.choice([["fast"], []])),
            rng.choice([(Pool("ssd", 4),), ()]),
            (Group("rack", f"rack{rank // 2}"),),
        )
        for rank in range(rng.randint(1, 4))
    )
    return Cluster(nodes, pools=[Pool("license", 3)])


def any_request(rng):
    labels = iter(range(100))

    def count(*choices):
        least = rng.choice(choices)
        return f"[{least}-{least + rng.randint(1, 3)}]" if rng.random() < 0.08 else f"[{least}]"

    def mark():
        return rng.choice(["", "", "", "x", "s"])

    def leaves():
        extras = [
            *[f"gpu{count(1, 1, 2)}"] * 3,
            f"memory{count(1, 2, 4)}",
            rng.choice(["mig", "mig-1g.5gb", "mig-2g.10gb", "mig,mig-1g.5gb", "mig[2]"]),
            f"gpu-memory[{rng.choice([1, 3, 5, 10])}]",
            f"ssd{count(1, 2)}",
        ]
        chosen = list(dict.fromkeys(rng.sample(extras, rng.choice([0, 0, 0, 1, 1, 2]))))
        return ",".join(chosen + [f"core{count(1, 1, 2, 3)}"] * (not chosen or rng.random() < 0.8))

    def slot(inside):
        return f"slot:s{next(labels)}{count(1, 1, 1, 2)}>({inside})"

    def domain(inside):
        vertex = f"{rng.choice(['socket', 'numanode'])}{count(1, 1, 2)}{mark()}"
        return f"{vertex}>({inside})" if inside else vertex

    def in_node():
        return rng.choice(
            [lambda: slot(leaves())] * 6
            + [
                lambda: slot(domain(leaves())),
                lambda: slot(domain("")),
                lambda: slot(f"{leaves()},{slot(leaves())}"),
            ]
        )()

    def node(inside):
        vertex = f"node{count(1, 1, 2)}{mark()}"
        return f"{vertex}>({inside})" if inside else vertex

    def in_rack():
        return rng.choice(
            [in_node, lambda: node(in_node())] * 3
            + [
                lambda: node(f"{in_node()},{in_node()}"),
                lambda: node(domain(slot(leaves()))),
                lambda: slot(node(leaves())),
                lambda: slot(node("")),
                lambda: slot(node(in_node())),
            ]
        )()

    text = rng.choice(
        [in_rack] * 5
        + [lambda: f"{in_rack()},{in_rack()}"] * 2
        + [
            lambda: f"rack{count(1, 1, 2)}{mark()}>({in_rack()})",
            lambda: f"rack[1]{mark()}>({in_rack()}),{in_rack()}",
            lambda: slot(f"{leaves()},license"),
            lambda: f"license[2],{in_rack()}",
        ]
    )()
    options = rng.choice(
        [{}] * 6
        + [{"gpu": GpuFilter(min_memory=3 * GB)}]  # which every GPU and slice has
        + [{"constraint": Constraint("properties", (), ("fast",))}, {"gpu": GpuFilter("A100")}]
    )
    return text, request(text, **options)
