"""A cluster at a glance: a cell for each node, or for each few, and what is wrong in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from typing import TYPE_CHECKING

from skerry.api.cli.render.screen import DIM, GREEN, RED, YELLOW, Screen, Span, Word, prose, run_of
from skerry.api.text.resource_text import exclusion_text, whole_gpus, withheld_as
from skerry.jobspec import hostlist

if TYPE_CHECKING:
    from skerry.scheduler.model.views.nodes import NodeView


_MOST_ROWS = 18
_WORD = 16  # cells between spaces
_LABEL = 16  # at most
_MOST_TROUBLES = 10
_MOST_NAMED = 60  # characters of a hostlist
_TROUBLES = {  # the worst first
    "down": (Span("X", RED), "down"),
    "drained": (Span("D", YELLOW), "drained"),
    "degraded": (Span("!", YELLOW), "GPU out"),
}


def draw(nodes: Sequence[NodeView], screen: Screen) -> Iterator[str]:
    label = min(max(len(node["name"]) for node in nodes), _LABEL)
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


def troubles(nodes: Sequence[NodeView], screen: Screen) -> Iterator[str]:
    """Yield a line for each trouble, with the nodes that have it."""
    names: dict[tuple[int, str, str], list[str]] = defaultdict(list)
    for node in nodes:
        for trouble in dict.fromkeys(_troubles_of(node)):
            names[trouble].append(node["name"])
    ranked = sorted(names.items(), key=lambda item: (item[0][0], -len(item[1])))
    for (_, what, why), hosts in ranked[:_MOST_TROUBLES]:
        words = [Span(named(hosts) + ":", RED if what == "down" else YELLOW), *prose(why)]
        yield from screen.flow(words, f"{what:9} ")
    if rest := ranked[_MOST_TROUBLES:]:
        yield from screen.flow(prose(f"and {len(rest):,} more, which --details lists"))


def named(hosts: Sequence[str]) -> str:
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
