"""One node drawn as it is wired, with a mark for the job on each core, GPU, share and slice."""

import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from skerry.api.cli.render.screen import (
    BOLD,
    DIM,
    JOB_COLOURS,
    RED,
    YELLOW,
    Screen,
    Span,
    Word,
    prose,
    run_of,
)
from skerry.api.client.transport import Json
from skerry.api.text import counted
from skerry.api.text.resource_text import exclusion_text, withheld_as
from skerry.jobspec import idset, size

_FREE, _EXCLUDED, _OUT = Span(".", DIM), Span("x", DIM), Span("!", RED)
_HELD, _UNKNOWN, _OTHERS = Span("#"), Span("?"), Span("+")
_MEANINGS = {
    _FREE: "free",
    _HELD: "held",
    _UNKNOWN: "free or held (a token shows which)",
    _OTHERS: "further jobs",
    _OUT: "out of service",
    _EXCLUDED: "excluded",
}
_LETTERS = string.ascii_uppercase + string.ascii_lowercase.replace("x", "")
_BAR = 8  # cells of a GPU
_CORES_IN_A_WORD = 4
_LABEL = 12


class _Part(NamedTuple):
    label: str
    words: list[Word]
    children: Sequence["_Part"] = ()


class Marks:
    """A job has one mark on all the nodes of a page."""

    def __init__(self) -> None:
        self._jobs: dict[str, tuple[Span, Json]] = {}
        self._used: set[Span] = set()

    def of(self, holder: Json) -> Span:
        if holder["id"] not in self._jobs:
            if (number := len(self._jobs)) == len(_LETTERS):
                return self.use(_OTHERS)
            mark = Span(_LETTERS[number], JOB_COLOURS[number % len(JOB_COLOURS)])
            self._jobs[holder["id"]] = mark, holder
        return self._jobs[holder["id"]][0]

    def use(self, mark: Span) -> Span:
        self._used.add(mark)
        return mark

    def key(self, screen: Screen) -> Iterator[str]:
        for mark, job in self._jobs.values():
            nesting = ", in a nested instance" if job["depth"] else ""
            nesting += ", owns an instance" if job["nested"] else ""
            about = prose(f"{job['name']} ({job['user']}{nesting})")
            yield from screen.flow([mark, f" {job['id']} ", *about], rest="")
        yield from screen.flow(
            [mark, Span(f" {meaning}  ")]
            for mark, meaning in _MEANINGS.items()
            if mark in self._used
        )


def draw(node: Json, marks: Marks, screen: Screen, note: str = "") -> Iterator[str]:
    """`node` has `holders` only if the caller may know of jobs."""
    title: list[Word] = [Span(node["name"], BOLD), *prose(f" {_summary(node)}{note}")]
    yield from screen.flow(title)
    yield from _branches(_Drawing(node, marks).parts(), "", screen)


def _branches(parts: Sequence[_Part], margin: str, screen: Screen) -> Iterator[str]:
    tee, corner, stem = ("├─ ", "└─ ", "│  ") if screen.has_unicode else ("|- ", "`- ", "|  ")
    for part in parts:
        twig, below = (corner, "   ") if part is parts[-1] else (tee, stem)
        label = f"{part.label:{_LABEL}} " if part.label else ""
        onward = (stem if part.children and label else "").ljust(len(label))
        yield from screen.flow(part.words, margin + twig + label, margin + below + onward)
        yield from _branches(part.children, margin + below, screen)


def _summary(node: Json) -> str:
    whole = [gpu for gpu in node["gpus"] if not gpu["mig_mode"]]
    amounts = [f"{node['cores']['free']} of {counted(node['cores']['total'], 'core')}"]
    for devices, noun in (whole, "GPU"), (node["mig"], "slice"):
        if devices:
            free = sum(device["state"] == "free" for device in devices)
            amounts.append(f"{free} of {counted(len(devices), noun)}")
    return f"{', '.join(amounts)} free"


class _Drawing:
    def __init__(self, node: Json, marks: Marks) -> None:
        self._node, self._marks = node, marks
        self._idle = _FREE if node["state"] == "up" else _OUT
        self._by_cpu: dict[int, Json] = {}
        self._by_slice: dict[str, Json] = {}
        self._by_gpu: dict[int, Json] = {}
        self._shares: dict[int, list[tuple[Json, int]]] = defaultdict(list)
        # A nested job comes after the job that owns its instance, and covers it.
        for holder in node.get("holders", ()):
            marks.of(holder)
            self._by_cpu |= dict.fromkeys(idset.decode(holder["cpus"]), holder)
            self._by_slice |= {piece["uuid"]: holder for piece in holder["mig"]}
            for gpu in holder["gpus"]:
                if "share" in gpu:
                    self._shares[gpu["id"]].append((holder, gpu["share"]))
                else:
                    self._by_gpu[gpu["id"]] = holder

    def parts(self) -> list[_Part]:
        node = self._node
        parts = []
        if node["reason"]:
            style = "" if node["state"] == "up" else RED
            parts.append(_Part("", prose(f"{node['state']}: {node['reason']}", style)))
        if node["properties"]:
            parts.append(_Part("properties", prose(", ".join(node["properties"]))))
        parts += self._sockets()
        parts += [_Part("links", prose(line)) for line in _links(node["gpus"])]
        for pool in node["pools"]:
            amount = f"{pool['free']:,} of {pool['total']:,} {pool['unit'] or ''}".rstrip()
            parts.append(_Part("", prose(f"{pool['type']}: {amount} free")))
        for exclusion in node["excluded"]:
            cells = _in_words([self._marks.use(_EXCLUDED)] * min(exclusion["count"], _BAR * 2))
            advice = prose(f"({exclusion['advice']})", DIM) if exclusion["advice"] else []
            words = [*cells, *prose(f" {exclusion_text(exclusion)}", YELLOW), *advice]
            parts.append(_Part("excluded", words))
        return parts

    def _sockets(self) -> list[_Part]:
        """A GPU hangs from the smallest part that has all the cores near it."""
        topology = self._node["topology"]
        domains: dict[tuple[int, int], dict[int, str]] = defaultdict(dict)
        places = [
            ((g["socket"], g["numa"]), cpus) for g in topology["groups"] for cpus in g["cores"]
        ]
        for core, (place, cpus) in enumerate(places):
            domains[place][core] = cpus
        gpus: dict[tuple[int, ...], list[_Part]] = defaultdict(list)
        for gpu in self._node["gpus"]:
            near = {places[core][0] for core in idset.decode(gpu["near_cores"])} or set(domains)
            sockets = tuple({socket for socket, _ in near})
            where = min(near) if len(near) == 1 else sockets if len(sockets) == 1 else ()
            gpus[where].append(self._gpu(gpu))
        parts = []
        for socket, own in groupby(sorted(domains), lambda place: place[0]):
            inside = [self._numa(place, domains[place], gpus[place]) for place in own]
            title = Span(f"socket {socket}", BOLD)
            if len(inside) == 1:
                parts.append(inside[0]._replace(words=[title, "", *inside[0].words]))
            else:
                parts.append(_Part("", [title], inside + gpus[socket,]))
        return parts + gpus[()]

    def _numa(self, place: tuple[int, int], cores: dict[int, str], gpus: list[_Part]) -> _Part:
        memory = self._node["topology"]["numa_memory"]
        threads = [idset.decode(cpus) for cpus in cores.values()]
        about = f"NUMA {place[1]}" + (f"  {size.describe(memory[place[1]])}" if memory else "")
        cpus = f" CPUs {idset.encode(cpu for each in threads for cpu in each)}"
        offered = set(idset.decode(self._node["cpus"]))
        cells = _in_words([self._core(each[0], offered) for each in threads])
        ids = idset.encode(cores)
        label = f"cores {ids}" if len(ids) <= _LABEL else counted(len(cores), "core")
        return _Part("", [about, Span(cpus, DIM)], [_Part(label, cells), *gpus])

    def _core(self, cpu: int, offered: set[int]) -> Span:
        cores = self._node["cores"]
        if cpu in self._by_cpu:
            return self._marks.of(self._by_cpu[cpu])
        if cpu not in offered:
            return self._marks.use(_EXCLUDED)
        if "holders" in self._node or self._idle is _OUT or cores["free"] == cores["total"]:
            return self._marks.use(self._idle)
        return self._marks.use(_UNKNOWN if cores["free"] else _HELD)

    def _gpu(self, gpu: Json) -> _Part:
        about: list[Word] = [f" {gpu['model'] or 'unknown model'}"]
        about += [f" {size.describe(gpu['memory'])}"] if gpu["memory"] else []
        about += [Span(f" {gpu['pci_bus_id']}", DIM)] if gpu["pci_bus_id"] else []
        if gpu["mig_mode"]:
            slices = [piece for piece in self._node["mig"] if piece["gpu"] == gpu["id"]]
            cells, inside = [Span("MIG".center(_BAR))], [_Part("slices", self._slices(slices))]
        else:
            cells, inside = self._whole_gpu(gpu)
        if gpu["reason"]:
            inside.insert(0, _Part("", prose(f"{withheld_as(gpu)}: {gpu['reason']}", RED)))
        return _Part(f"GPU {gpu['id']}", [[Span("["), *run_of(cells), Span("]")], *about], inside)

    def _slices(self, slices: list[Json]) -> list[Word]:
        marks = (self._device(piece, self._by_slice.get(piece["uuid"])) for piece in slices)
        return [
            [Span("["), mark, Span(f" {piece['profile']}]")]
            for mark, piece in zip(marks, slices, strict=True)
        ]

    def _whole_gpu(self, gpu: Json) -> tuple[list[Span], list[_Part]]:
        owner, shares = self._by_gpu.get(gpu["id"]), self._shares[gpu["id"]]
        if gpu["state"] != "shared" and not shares:
            return [self._device(gpu, owner)] * _BAR, []
        held = [(self._marks.of(holder), amount) for holder, amount in shares]
        words: list[Word] = [[mark, Span(f" {size.describe(n)} ")] for mark, n in held]
        rest = self._marks.of(owner) if owner else self._marks.use(self._idle)
        if "memory_free" in gpu:
            words.append([rest, Span(f" {size.describe(gpu['memory_free'])} left")])
            held = held or [(self._marks.use(_HELD), gpu["memory"] - gpu["memory_free"])]
        cells: list[Span] = []
        so_far = 0
        for mark, amount in held:
            so_far += amount
            cells += [mark] * max(round(_BAR * so_far / (gpu["memory"] or so_far)) - len(cells), 1)
        return (cells + [rest] * _BAR)[:_BAR], [_Part("shares", words)]

    def _device(self, device: Json, holder: Json | None) -> Span:
        if holder:
            return self._marks.of(holder)
        return self._marks.use({"free": _FREE, "allocated": _HELD}.get(device["state"], _OUT))


def _in_words(cells: list[Span]) -> list[Word]:
    starts = range(0, len(cells), _CORES_IN_A_WORD)
    return [run_of(cells[start : start + _CORES_IN_A_WORD]) for start in starts]


def _links(gpus: list[Json]) -> Iterator[str]:
    """For each speed, the GPUs that are all joined to each other, and the pairs that are left."""
    peers: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for gpu in gpus:
        for link in gpu["links"]:
            peers[link["bandwidth"]][gpu["id"]] |= {gpu["id"], link["gpu"]}
            peers[link["bandwidth"]][link["gpu"]] |= {gpu["id"], link["gpu"]}
    for speed, joined in sorted(peers.items(), reverse=True):
        groups = []
        for id, own in sorted(joined.items()):
            if len(own) <= 2 or any(joined[peer] != own for peer in own):
                groups += [f"{id}={peer}" for peer in sorted(own) if peer > id]
            elif id == min(own):
                groups.append(f"{idset.encode(own)} all to all")
        yield f"{speed / 1000:g} GB/s between GPUs {', '.join(groups)}"
