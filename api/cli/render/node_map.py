"""One node drawn as it is wired, with a mark for the job on each core, GPU, share and slice."""

from __future__ import annotations

import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, cast

from skerry.api.cli.render import screen as styles
from skerry.api.cli.render.screen import DIM, RED, Screen, Span, Word, prose, run_of
from skerry.api.text import counted
from skerry.api.text.resource_text import exclusion_text, pool_use, whole_gpus, withheld_as
from skerry.jobspec import idset, size

if TYPE_CHECKING:
    from skerry.scheduler.model.views.nodes import (
        GpuView,
        HolderView,
        MigSliceView,
        NodeView,
        NodeWithJobsView,
    )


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


class _Branch(NamedTuple):
    label: str
    words: list[Word]
    children: Sequence[_Branch] = ()


class Marks:
    """The marks of jobs. A job has one mark on all the nodes of a page."""

    def __init__(self) -> None:
        self._jobs: dict[str, tuple[Span, HolderView]] = {}
        self._used: set[Span] = set()

    def of(self, holder: HolderView) -> Span:
        if holder["id"] not in self._jobs:
            if (number := len(self._jobs)) == len(_LETTERS):
                return self.use(_OTHERS)
            mark = Span(_LETTERS[number], styles.JOB_COLOURS[number % len(styles.JOB_COLOURS)])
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


def draw(node: NodeView, marks: Marks, screen: Screen, note: str = "") -> Iterator[str]:
    """Yield a node's map. `node` has `holders` only if the caller may know of jobs."""
    title: list[Word] = [Span(node["name"], styles.BOLD), *prose(f" {_summary(node)}{note}")]
    yield from screen.flow(title)
    yield from _branches(_Drawing(node, marks).branches(), "", screen)


def _branches(branches: Sequence[_Branch], margin: str, screen: Screen) -> Iterator[str]:
    tee, corner, stem = ("├─ ", "└─ ", "│  ") if screen.has_unicode else ("|- ", "`- ", "|  ")
    for branch in branches:
        twig, below = (corner, "   ") if branch is branches[-1] else (tee, stem)
        label = f"{branch.label:{_LABEL}} " if branch.label else ""
        onward = (stem if branch.children and label else "").ljust(len(label))
        yield from screen.flow(branch.words, margin + twig + label, margin + below + onward)
        yield from _branches(branch.children, margin + below, screen)


def _summary(node: NodeView) -> str:
    amounts = [f"{node['cores']['free']} of {counted(node['cores']['total'], 'core')}"]
    for devices, noun in (whole_gpus(node), "GPU"), (node["mig"], "slice"):
        if devices:
            free = sum(device["state"] == "free" for device in devices)
            amounts.append(f"{free} of {counted(len(devices), noun)}")
    return f"{', '.join(amounts)} free"


class _Drawing:
    def __init__(self, node: NodeView, marks: Marks) -> None:
        self._node, self._marks = node, marks
        self._idle = _FREE if node["state"] == "up" else _OUT
        self._by_cpu: dict[int, HolderView] = {}
        self._by_slice: dict[str, HolderView] = {}
        self._by_gpu: dict[int, HolderView] = {}
        self._shares: dict[int, list[tuple[HolderView, int]]] = defaultdict(list)
        # A nested job comes after the job that owns its instance, and covers it.
        for holder in cast("NodeWithJobsView", node).get("holders", ()):
            marks.of(holder)
            self._by_cpu |= dict.fromkeys(idset.decode(holder["cpus"]), holder)
            self._by_slice |= {piece["uuid"]: holder for piece in holder["mig"]}
            for gpu in holder["gpus"]:
                if "share" in gpu:
                    self._shares[gpu["id"]].append((holder, gpu["share"]))
                else:
                    self._by_gpu[gpu["id"]] = holder

    def branches(self) -> list[_Branch]:
        node = self._node
        branches = []
        if node["reason"]:
            style = "" if node["state"] == "up" else RED
            branches.append(_Branch("", prose(f"{node['state']}: {node['reason']}", style)))
        if node["properties"]:
            branches.append(_Branch("properties", prose(", ".join(node["properties"]))))
        branches += self._sockets()
        branches += [_Branch("links", prose(line)) for line in _links(node["gpus"])]
        branches += [_Branch("", prose(f"{p['type']}: {pool_use([p])}")) for p in node["pools"]]
        for exclusion in node["excluded"]:
            cells = _in_words([self._marks.use(_EXCLUDED)] * min(exclusion["count"], _BAR * 2))
            advice = prose(f"({exclusion['advice']})", DIM) if exclusion["advice"] else []
            words = [*cells, *prose(f" {exclusion_text(exclusion)}", styles.YELLOW), *advice]
            branches.append(_Branch("excluded", words))
        return branches

    def _sockets(self) -> list[_Branch]:
        """Return the sockets. A GPU hangs from the smallest branch with all the cores near it."""
        topology = self._node["topology"]
        domains: dict[tuple[int, int], dict[int, str]] = defaultdict(dict)
        places = [
            ((g["socket"], g["numa"]), cpus) for g in topology["groups"] for cpus in g["cores"]
        ]
        for core, (place, cpus) in enumerate(places):
            domains[place][core] = cpus
        gpus: dict[tuple[int, ...], list[_Branch]] = defaultdict(list)
        for gpu in self._node["gpus"]:
            near = {places[core][0] for core in idset.decode(gpu["near_cores"])} or set(domains)
            sockets = tuple({socket for socket, _ in near})
            where = min(near) if len(near) == 1 else sockets if len(sockets) == 1 else ()
            gpus[where].append(self._gpu(gpu))
        branches = []
        for socket, own in groupby(sorted(domains), lambda place: place[0]):
            inside = [self._numa(place, domains[place], gpus[place]) for place in own]
            title = Span(f"socket {socket}", styles.BOLD)
            if len(inside) == 1:
                branches.append(inside[0]._replace(words=[title, "", *inside[0].words]))
            else:
                branches.append(_Branch("", [title], inside + gpus[socket,]))
        return branches + gpus[()]

    def _numa(self, place: tuple[int, int], cores: dict[int, str], gpus: list[_Branch]) -> _Branch:
        memory = self._node["topology"]["numa_memory"]
        threads = [idset.decode(cpus) for cpus in cores.values()]
        about = f"NUMA {place[1]}" + (f"  {size.describe(memory[place[1]])}" if memory else "")
        cpus = f" CPUs {idset.encode(cpu for each in threads for cpu in each)}"
        offered = set(idset.decode(self._node["cpus"]))
        cells = _in_words([self._core(each[0], offered) for each in threads])
        ids = idset.encode(cores)
        label = f"cores {ids}" if len(ids) <= _LABEL else counted(len(cores), "core")
        return _Branch("", [about, Span(cpus, DIM)], [_Branch(label, cells), *gpus])

    def _core(self, cpu: int, offered: set[int]) -> Span:
        cores = self._node["cores"]
        if cpu in self._by_cpu:
            return self._marks.of(self._by_cpu[cpu])
        if cpu not in offered:
            return self._marks.use(_EXCLUDED)
        if "holders" in self._node or self._idle is _OUT or cores["free"] == cores["total"]:
            return self._marks.use(self._idle)
        return self._marks.use(_UNKNOWN if cores["free"] else _HELD)

    def _gpu(self, gpu: GpuView) -> _Branch:
        about: list[Word] = [f" {gpu['model'] or 'unknown model'}"]
        about += [f" {size.describe(gpu['memory'])}"] if gpu["memory"] else []
        about += [Span(f" {gpu['pci_bus_id']}", DIM)] if gpu["pci_bus_id"] else []
        if gpu["mig_mode"]:
            slices = [piece for piece in self._node["mig"] if piece["gpu"] == gpu["id"]]
            cells, inside = [Span("MIG".center(_BAR))], [_Branch("slices", self._slices(slices))]
        else:
            cells, inside = self._whole_gpu(gpu)
        if gpu["reason"]:
            inside.insert(0, _Branch("", prose(f"{withheld_as(gpu)}: {gpu['reason']}", RED)))
        return _Branch(f"GPU {gpu['id']}", [[Span("["), *run_of(cells), Span("]")], *about], inside)

    def _slices(self, slices: list[MigSliceView]) -> list[Word]:
        marks = (self._device(piece, self._by_slice.get(piece["uuid"])) for piece in slices)
        return [
            [Span("["), mark, Span(f" {piece['profile']}]")]
            for mark, piece in zip(marks, slices, strict=True)
        ]

    def _whole_gpu(self, gpu: GpuView) -> tuple[list[Span], list[_Branch]]:
        owner, shares = self._by_gpu.get(gpu["id"]), self._shares[gpu["id"]]
        if gpu["state"] != "shared" and not shares:
            return [self._device(gpu, owner)] * _BAR, []
        held = [(self._marks.of(holder), amount) for holder, amount in shares]
        words: list[Word] = [[mark, Span(f" {size.describe(n)} ")] for mark, n in held]
        rest = self._marks.of(owner) if owner else self._marks.use(self._idle)
        if "memory_free" in gpu:
            words.append([rest, Span(f" {size.describe(gpu['memory_free'])} left")])
            held = held or [(self._marks.use(_HELD), (gpu["memory"] or 0) - gpu["memory_free"])]
        cells: list[Span] = []
        so_far = 0
        for mark, amount in held:
            so_far += amount
            cells += [mark] * max(round(_BAR * so_far / (gpu["memory"] or so_far)) - len(cells), 1)
        return (cells + [rest] * _BAR)[:_BAR], [_Branch("shares", words)]

    def _device(self, device: GpuView | MigSliceView, holder: HolderView | None) -> Span:
        if holder:
            return self._marks.of(holder)
        return self._marks.use({"free": _FREE, "allocated": _HELD}.get(device["state"], _OUT))


def _in_words(cells: list[Span]) -> list[Word]:
    starts = range(0, len(cells), _CORES_IN_A_WORD)
    return [run_of(cells[start : start + _CORES_IN_A_WORD]) for start in starts]


def _links(gpus: list[GpuView]) -> Iterator[str]:
    """Yield, for each speed, the GPUs that are all joined to each other, and the other pairs."""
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
