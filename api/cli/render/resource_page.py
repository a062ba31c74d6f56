"""What `resources` and `discover` print for people: totals, maps, and tables of the details."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from skerry.api.cli.render import heat_map, node_map
from skerry.api.cli.render.screen import DIM, YELLOW, Screen, prose
from skerry.api.text import resource_text
from skerry.api.text.arguments import Options

if TYPE_CHECKING:
    from skerry.scheduler.model.views.nodes import NodeView, ResourceListingView


_MOST_DRAWN = 4  # nodes, or in a larger cluster, kinds of node


def add_arguments(parser: Options) -> None:
    parser.add_argument(
        "--details",
        action=argparse.BooleanOptionalAction,
        help="add tables of UUIDs, links and more (default: except on a terminal)",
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
        blocks += [heat_map.draw(nodes, screen), heat_map.troubles(nodes, screen)]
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
    names = [node["name"] for node in others]
    return f"; wired like {heat_map.named(names)}" if names else ""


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
