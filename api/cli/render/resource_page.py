"""What `resources` and `discover` print for people: totals, maps, and tables of the details."""

from __future__ import annotations

import argparse
import string
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from math import ceil
from typing import TYPE_CHECKING, NamedTuple, cast

from skerry.api.cli.render import screen as styles
from skerry.api.cli.render.screen import DIM, GREEN, RED, YELLOW, Screen, Span, Word, prose, run_of
from skerry.api.text import counted, resource_text
from skerry.api.text.arguments import Option
from skerry.api.text.resource_text import exclusion_text, pool_use, whole_gpus, withheld_as
from skerry.jobspec import hostlist, idset, size

if TYPE_CHECKING:
    from skerry.scheduler.model.views import nodes as views
    from skerry.scheduler.model.views.nodes import GpuView, HolderView, MigSliceView, NodeView

_MOST_DRAWN = 4  # nodes, or in a larger cluster, kinds of node
_MOST_ROWS = 18
_WORD = 16  # cells between spaces
_LONGEST_LABEL = 16
_MOST_TROUBLES = 10
_MOST_NAMED = 60  # characters of a hostlist
_TROUBLES = {  # the worst first
    "down": (Span("X", RED), "down"),
    "drained": (Span("D", YELLOW), "drained"),
    "degraded": (Span("!", YELLOW), "GPU out"),
}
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

DETAILS = Option(
    "--details",
    "add tables of UUIDs and links, which are not wrapped (default: except on a terminal)",
    action=argparse.BooleanOptionalAction,
)


def print_cluster(
    args: argparse.Namespace,
    listing: views.ResourceListingView,
    with_jobs: Callable[[NodeView], NodeView] | None = None,
) -> None:
    """Print the totals and maps of a cluster. `with_jobs` adds `holders` to a node."""
    screen, nodes = Screen.of_stdout(), listing["nodes"]
    blocks: list[Iterable[str]] = [_wrapped(resource_text.heading(listing), screen)]
    drawn = [(node, "") for node in nodes]
    if len(nodes) > _MOST_DRAWN:
        blocks += [heat_map(nodes, screen), trouble_lines(nodes, screen)]
        kinds = sorted(resource_text.kinds_of(nodes), key=len, reverse=True)[:_MOST_DRAWN]
        alike = [(first, [node["name"] for node in others]) for first, *others in kinds]
        drawn = [(node, f"; wired like {_named(names)}" if names else "") for node, names in alike]
    blocks += _maps([(with_jobs(n) if with_jobs else n, note) for n, note in drawn], screen)
    if with_jobs and len(nodes) > _MOST_DRAWN:
        hint = f"To see other nodes, name them: skerry resources {nodes[-1]['name']}"
        blocks.append(screen.flow(prose(hint, DIM)))
    rows = resource_text.enforcement(listing)
    if _wants_details(args):
        blocks.append(resource_text.details(nodes, rows))
    else:
        blocks.append(_wrapped([f"{what} {state}: {how}" for what, state, how in rows], screen))
    _print([*blocks, _warnings(listing["warnings"], screen)])


def print_nodes(args: argparse.Namespace, nodes: list[NodeView]) -> None:
    screen = Screen.of_stdout()
    notice = [resource_text.REHEARSAL_NOTICE] if any(node["rehearsal"] for node in nodes) else []
    blocks = [_wrapped(notice, screen), *_maps([(node, "") for node in nodes], screen)]
    if _wants_details(args):
        blocks.append(resource_text.details(nodes))
    warnings = dict.fromkeys(warning for node in nodes for warning in node["warnings"])
    _print([*blocks, _warnings(warnings, screen)])


def _maps(drawn: list[tuple[NodeView, str]], screen: Screen) -> list[Iterable[str]]:
    marks = Marks()
    maps = [list(node_map(node, marks, screen, note)) for node, note in drawn]
    return [*maps, marks.key(screen)]


def _wants_details(args: argparse.Namespace) -> bool:
    return not sys.stdout.isatty() if args.details is None else bool(args.details)


def _wrapped(lines: Iterable[str], screen: Screen, style: str = "") -> Iterator[str]:
    for line in lines:
        # In a pipe a sentence stays whole, for grep.
        wide = screen if sys.stdout.isatty() else screen._replace(width=sys.maxsize)
        yield from wide.flow(prose(line, style))


def _warnings(warnings: Iterable[str], screen: Screen) -> Iterator[str]:
    return _wrapped((f"warning: {warning}" for warning in warnings), screen, YELLOW)


def _print(blocks: Iterable[Iterable[str]]) -> None:
    print("\n\n".join(filter(None, ("\n".join(block) for block in blocks))))


def heat_map(nodes: Sequence[NodeView], screen: Screen) -> Iterator[str]:
    """Yield a cluster at a glance: a cell for each node, or for each few."""
    label = min(max(len(node["name"]) for node in nodes), _LONGEST_LABEL)
    words = max((screen.width - label - 1) // (_WORD + 1), 1)
    per_row = _WORD << words.bit_length() - 1
    per_cell = 1 << (ceil(len(nodes) / per_row / _MOST_ROWS) - 1).bit_length()
    ramp = "·▁▂▃▄▅▆▇█" if screen.has_unicode else ".123456789#"
    cells = [_cell(nodes[i : i + per_cell], ramp) for i in range(0, len(nodes), per_cell)]
    for first in range(0, len(cells), per_row):
        name = nodes[first * per_cell]["name"][-label:]
        row = [run_of(cells[i : i + _WORD]) for i in range(first, first + per_row, _WORD)]
        yield from screen.flow(filter(None, row), f"{name:{label}}  ")
    key: list[Word] = [f"{'A node' if per_cell == 1 else f'{per_cell} nodes'} a cell: "]
    key += [[Span(ramp[0], DIM), Span(" idle ")], [Span(ramp[1:], GREEN), Span(" in use ")]]
    key += [[mark, Span(f" {meaning} ")] for mark, meaning in _TROUBLES.values() if mark in cells]
    yield from screen.flow(key)


def trouble_lines(nodes: Sequence[NodeView], screen: Screen) -> Iterator[str]:
    """Yield a line for each trouble, with the nodes that have it."""
    names: dict[tuple[int, str, str], list[str]] = defaultdict(list)
    for node in nodes:
        for trouble in dict.fromkeys(_troubles_of(node)):
            names[trouble].append(node["name"])
    ranked = sorted(names.items(), key=lambda item: (item[0][0], -len(item[1])))
    for (_, what, why), hosts in ranked[:_MOST_TROUBLES]:
        words = [Span(_named(hosts) + ":", RED if what == "down" else YELLOW), *prose(why)]
        yield from screen.flow(words, f"{what:9} ")
    if rest := ranked[_MOST_TROUBLES:]:
        yield from screen.flow(prose(f"and {len(rest):,} more, which --details lists"))


def _named(hosts: Sequence[str]) -> str:
    text = hostlist.encode(hosts)
    return text if len(text) <= _MOST_NAMED else f"{hosts[0]} and {len(hosts) - 1:,} more"


def _troubles_of(node: NodeView) -> Iterator[tuple[int, str, str]]:
    if node["state"] != "up":
        yield int(node["state"] != "down"), node["state"], node["reason"] or ""
    for gpu in node["gpus"]:
        if gpu["reason"]:
            yield 2, withheld_as(gpu), f"GPU {gpu['id']}: {gpu['reason']}"
    for exclusion in node["excluded"]:
        yield 3, "excluded", exclusion_text(exclusion)


def _cell(nodes: Sequence[NodeView], ramp: str) -> Span:
    states = {_state(node) for node in nodes}
    for state, (mark, _) in _TROUBLES.items():
        if state in states:
            return mark
    load = sum(map(_load, nodes)) / len(nodes)
    # The first and the last mark are kept for wholly idle and wholly full.
    step = len(ramp) - 1 if load == 1 else ceil(load * (len(ramp) - 2))
    return Span(ramp[step], GREEN if step else DIM)


def _state(node: NodeView) -> str:
    is_degraded = node["state"] == "up" and any(gpu["reason"] for gpu in node["gpus"])
    return "degraded" if is_degraded else node["state"]


def _load(node: NodeView) -> float:
    """Return the fraction in use of the node's cores or of its devices, whichever is more."""
    cores = node["cores"]
    devices = whole_gpus(node) + node["mig"]
    taken = sum(device["state"] != "free" for device in devices)
    used = cores["total"] - cores["free"]
    return max(used / (cores["total"] or 1), taken / (len(devices) or 1))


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
        used = (mark for mark in _MEANINGS if mark in self._used)
        yield from screen.flow([mark, Span(f" {_MEANINGS[mark]}  ")] for mark in used)


def node_map(node: NodeView, marks: Marks, screen: Screen, note: str = "") -> Iterator[str]:
    """Yield a node's map. `node` has `holders` only if the caller may know of jobs."""
    amounts = [f"{node['cores']['free']} of {counted(node['cores']['total'], 'core')}"]
    for devices, noun in (whole_gpus(node), "GPU"), (node["mig"], "slice"):
        if devices:
            free = sum(device["state"] == "free" for device in devices)
            amounts.append(f"{free} of {counted(len(devices), noun)}")
    summary = prose(f" {', '.join(amounts)} free{note}")
    yield from screen.flow([Span(node["name"], styles.BOLD), *summary])
    yield from _branches(_Drawing(node, marks).branches(), "", screen)


def _branches(branches: Sequence[_Branch], margin: str, screen: Screen) -> Iterator[str]:
    tee, corner, stem = ("├─ ", "└─ ", "│  ") if screen.has_unicode else ("|- ", "`- ", "|  ")
    for branch in branches:
        twig, below = (corner, "   ") if branch is branches[-1] else (tee, stem)
        label = f"{branch.label:{_LABEL}} " if branch.label else ""
        onward = (stem if branch.children and label else "").ljust(len(label))
        yield from screen.flow(branch.words, margin + twig + label, margin + below + onward)
        yield from _branches(branch.children, margin + below, screen)


class _Drawing:
    def __init__(self, node: NodeView, marks: Marks) -> None:
        self._node, self._marks = node, marks
        self._idle = _FREE if node["state"] == "up" else _OUT
        self._by_cpu: dict[int, HolderView] = {}
        self._by_slice: dict[str, HolderView] = {}
        self._by_gpu: dict[int, HolderView] = {}
        self._shares: dict[int, list[tuple[HolderView, int]]] = defaultdict(list)
        # A nested job comes after the job that owns its instance, and covers it.
        for holder in cast("views.NodeWithJobsView", node).get("holders", ()):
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
        groups = self._node["topology"]["groups"]
        domains: dict[tuple[int, int], dict[int, str]] = defaultdict(dict)
        places = [((g["socket"], g["numa"]), cpus) for g in groups for cpus in g["cores"]]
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
            slices = [self._slice(each) for each in self._node["mig"] if each["gpu"] == gpu["id"]]
            cells, inside = [Span("MIG".center(_BAR))], [_Branch("slices", slices)]
        else:
            cells, inside = self._whole_gpu(gpu)
        if gpu["reason"]:
            inside.insert(0, _Branch("", prose(f"{withheld_as(gpu)}: {gpu['reason']}", RED)))
        return _Branch(f"GPU {gpu['id']}", [[Span("["), *run_of(cells), Span("]")], *about], inside)

    def _slice(self, piece: MigSliceView) -> Word:
        mark = self._device(piece, self._by_slice.get(piece["uuid"]))
        return [Span("["), mark, Span(f" {piece['profile']}]")]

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
