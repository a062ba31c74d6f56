"""All that a request asks of one node, compiled."""

from collections import Counter
from typing import NamedTuple

from skerry.jobspec.model import GpuFilter
from skerry.scheduler.match.layout import DOMAIN_TYPES
from skerry.scheduler.match.need import WHOLE, Need, is_device
from skerry.scheduler.match.ranges import Needs, ranges_in
from skerry.scheduler.match.selection import Picks

GPU_OR_SLICE = "gpu|mig"  # what a lone `gpu` means with mig_as_gpu

# (type, bytes in each share or else 0) -> how many
Amounts = dict[tuple[str, int], int]
CORE, GPU, MIG, MEMORY = ("core", 0), ("gpu", 0), ("mig", 0), ("memory", 0)
DEVICE = GPU_OR_SLICE, 0


class Terms(NamedTuple):
    """What applies to a whole request."""

    picks: Picks
    gpu: GpuFilter | None
    mig_as_gpu: bool
    mps: bool  # through it, even a GPU in exclusive-process mode can be shared
    whole_nodes: bool


class Box:
    """A slot, socket, NUMA node or node: its own leaves, and the boxes in it."""

    def __init__(self, need: Need, terms: Terms) -> None:
        self.type, self.label, self.exclusive = need.type, need.label, need.exclusive
        self.count, self.local = need.count.min, need.local
        self.boxes: list[Box] = []
        self.whole = False
        own: Counter[tuple[str, int]] = Counter()
        for child in need.children:
            if child.type == "slot" or child.type in DOMAIN_TYPES:
                self.boxes.append(Box(child, terms))
            elif child.type == WHOLE:
                self.whole = True
                own[CORE] += 1
            elif child.type == "gpu-memory":
                own[child.type, child.amount] += 1
            else:
                own[child.type, 0] += child.amount
        # CUDA may show a process only one slice, so several GPUs always means whole ones.
        if terms.mig_as_gpu and own[GPU] == 1:
            own[DEVICE] = own.pop(GPU)
        self.cores, self.memory = own[CORE], own[MEMORY]
        self.devices = sorted(((key, n) for key, n in own.items() if is_any_device(key)), key=_turn)
        self.total: Amounts = _implied(own)  # of one instance, and all that is in it
        # Here and below: the slices that are asked for beside other devices, with those devices.
        self.bundles: list[Amounts] = []
        if MIG in self.total and sum(count for _, count in self.devices) > 1:
            self.bundles.append(_implied(dict(self.devices)))
        for box in self.boxes:
            self.bundles += box.bundles
            for key, amount in box.total.items():
                self.total[key] = self.total.get(key, 0) + amount * box.count
        self.needs_devices = any(map(is_any_device, self.total))
        # The domains and local slots in it, looking through other slots, with their numbers.
        self.confined: list[tuple[Box, int]] = []
        for box in self.boxes:
            if box.type in DOMAIN_TYPES or box.local:
                self.confined.append((box, box.count))
            else:
                self.confined += [(inner, count * box.count) for inner, count in box.confined]


class Load:
    """Compared by identity, so that it is a cheap key for memoised placements."""

    def __init__(self, needs: Needs, exclusive: bool, terms: Terms) -> None:
        self.needs = needs
        self.terms = terms
        self.exclusive = exclusive or terms.whole_nodes
        self.ranges = tuple(ranges_in(needs))
        self.box = Box(Need("node", children=needs), terms)
        total = self.box.total
        self.cores, self.gpus = total.get(CORE, 0), total.get(GPU, 0)
        self.plain = None if self.exclusive or self.ranges else _plain_slot(self.box)
        self.pools = tuple(
            sorted(
                (key[0], amount)
                for key, amount in total.items()
                if key not in (CORE, MEMORY) and not is_any_device(key)
            )
        )


def _plain_slot(node: Box) -> Box | None:
    """The slot, if the load is only equal slots of cores, whole GPUs and memory, as most are."""
    if len(node.boxes) != 1 or node.cores or node.devices or node.confined:
        return None
    slot = node.boxes[0]
    if slot.boxes or slot.whole or slot.label is None or node.total.keys() - {CORE, GPU, MEMORY}:
        return None
    return slot


def is_any_device(key: tuple[str, int]) -> bool:
    return key == DEVICE or is_device(key[0])


def _turn(item: tuple[tuple[str, int], int]) -> tuple[int, int]:
    """The choosier go first: a profile before any slice, and large shares before small."""
    kind, size = item[0]
    return {"gpu": 1, "gpu-memory": 2, "mig": 3, GPU_OR_SLICE: 4}.get(kind, 0), -size


def _implied(own: Amounts) -> Amounts:
    """A slice of one profile also counts as a slice."""
    total = dict(own)
    for (kind, _), count in own.items():
        if kind.startswith("mig-"):
            total[MIG] = total.get(MIG, 0) + count
    return total
