"""What `resources` and `discover` print for people: totals, maps, and tables of the details."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import ceil
from typing import TYPE_CHECKING

from skerry.api.cli.render import node_map
from skerry.api.cli.render.screen import DIM, GREEN, RED, YELLOW, Screen, Span, Word, prose, run_of
from skerry.api.text import resource_text
from skerry.api.text.arguments import Option
from skerry.jobspec import hostlist

if TYPE_CHECKING:
    from skerry.scheduler.model.views.nodes import NodeView, ResourceListingView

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

DETAILS = Option(
    "--details",
    "add tables of UUIDs and links, which are not wrapped (default: except on a terminal)",
    action=argparse.BooleanOptionalAction,
)


def print_cluster(
    args: argparse.Namespace,
    listing: ResourceListingView,
    with_jobs: Callable[[NodeView], NodeView] | None = None,
) -> None:
    """Print the totals and maps of a cluster. `with_jobs` adds `holders` to a node."""
    screen, nodes = Screen.of_stdout(), listing["nodes"]
    blocks: list[Iterable[str]] = [_wrapped(resource_text.heading(listing), screen)]
    drawn = [(node, "") for node in nodes]
    if len(nodes) > _MOST_DRAWN:
        blocks += [heat_map(nodes, screen), trouble_lines(nodes, screen)]
        kinds = sorted(resource_text.kinds_of(nodes), key=len, reverse=True)[:_MOST_DRAWN]
        drawn = [(first, _likeness(others)) for first, *others in kinds]
    blocks += _maps(
        [(with_jobs(node) if with_jobs else node, note) for node, note in drawn], screen
    )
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
    marks = node_map.Marks()
    maps = [list(node_map.draw(node, marks, screen, note)) for node, note in drawn]
    return [*maps, marks.key(screen)]


def _likeness(others: list[NodeView]) -> str:
    return f"; wired like {_named([node['name'] for node in others])}" if others else ""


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
            yield 2, resource_text.withheld_as(gpu), f"GPU {gpu['id']}: {gpu['reason']}"
    for exclusion in node["excluded"]:
        yield 3, "excluded", resource_text.exclusion_text(exclusion)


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
    devices = resource_text.whole_gpus(node) + node["mig"]
    taken = sum(device["state"] != "free" for device in devices)
    used = cores["total"] - cores["free"]
    return max(used / (cores["total"] or 1), taken / (len(devices) or 1))
