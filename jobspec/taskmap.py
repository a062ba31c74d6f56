"""Task maps (RFC 34): which node, counted from 0 within the job, runs each task.

Here a map is a list with one node for each task rank. Its compact form is a list of
`[first node, nodes, tasks per node, repeat]` blocks.
"""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import orjson

from skerry.jobspec import idset, limits
from skerry.jobspec.errors import FormatError, quote

_PMI_BLOCK = r"\(([0-9]{1,9}),([0-9]{1,9}),([0-9]{1,9})\)"


def encode(task_nodes: Sequence[int]) -> list[list[int]]:
    sweeps: list[list[int]] = []
    for node, stretch in groupby(task_nodes):
        tasks = len(list(stretch))
        if sweeps and sweeps[-1][0] + sweeps[-1][1] == node and sweeps[-1][2] == tasks:
            sweeps[-1][1] += 1
        else:
            sweeps.append([node, 1, tasks])
    return [[*sweep, len(list(repeats))] for sweep, repeats in groupby(sweeps)]


def to_pmi(task_nodes: Sequence[int]) -> str:
    """Return the value of `PMI_process_mapping` (RFC 13)."""
    blocks = encode(task_nodes)
    sweeps = "".join(f",({first},{nodes},{each})" * repeat for first, nodes, each, repeat in blocks)
    return f"(vector{sweeps})" if blocks else ""


def decode(blocks: Any) -> list[int]:
    """Expand the blocks, bare or wrapped as `{"version": 1, "map": blocks}`."""
    if isinstance(blocks, dict) and blocks.get("version") == 1:
        blocks = blocks.get("map")
    if not isinstance(blocks, list) or not all(map(_is_block, blocks)):
        raise FormatError("a task map is a list of [first node, nodes, tasks per node, repeat]")
    _check_size(sum(nodes * each * repeat for _, nodes, each, repeat in blocks))
    task_nodes = []
    for first, nodes, each, repeat in blocks:
        task_nodes += [node for node in range(first, first + nodes) for _ in range(each)] * repeat
    return task_nodes


def parse(text: str) -> list[int]:
    """Read the blocks as JSON, a PMI mapping, or each node's task ranks as in `0,2;1,3`."""
    compact = "".join(text.split())
    if re.fullmatch(rf"\(vector(?:,{_PMI_BLOCK})++\)", compact):
        return decode([[*map(int, block), 1] for block in re.findall(_PMI_BLOCK, compact)])
    if not compact.startswith(("[[", "{")):
        return _parse_ranks_by_node(compact)
    try:
        return decode(orjson.loads(compact))
    except orjson.JSONDecodeError:
        raise FormatError(f"the task map {quote(text)} is not valid JSON") from None


def _parse_ranks_by_node(text: str) -> list[int]:
    _check_size(text.count(";") + text.count(","))
    runs = sorted(
        (first, last, node)
        for node, ranks in enumerate(text.split(";"))
        for first, last in idset.decode_runs(ranks)
    )
    task_nodes: list[int] = []
    for first, last, node in runs:
        if first != len(task_nodes):
            raise FormatError(f"the task map {quote(text)} must name each task rank from 0 once")
        _check_size(last + 1)
        task_nodes += [node] * (last - first + 1)
    return task_nodes


def _is_block(block: Any) -> bool:
    return (
        isinstance(block, list)
        and len(block) == 4
        and all(type(number) is int for number in block)
        and 0 <= block[0] <= limits.IDS
        and min(block[1:]) > 0
    )


def _check_size(tasks: int) -> None:
    if tasks > limits.TASKS:
        raise FormatError(f"the task map has more than the limit of {limits.TASKS} tasks")
