"""Times the matcher, beside Fluxion's `resource-query` if that is on PATH, and prints a table.

    python -m benchmarks.match [--nodes N] [--runs N] [WORD...]

docs/performance.md has the method and the results.
"""

import argparse
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

from benchmarks import match_fluxion as fluxion
from benchmarks import match_skerry as skerry
from benchmarks import match_work as work
from benchmarks.match_work import Outcome, Work
from skerry.jobspec import parser as jobspec_parser

_SMALL_MATCHES = 2_000
_SCALES = 16, 11_136


class Case(NamedTuple):
    name: str
    work: Work
    target: int | None  # how many times faster than Fluxion
    repeats_requests: bool = True


def cases(nodes: int) -> Iterator[Case]:
    for name, ask in work.SMALL.items():
        yield Case(name, work.filling(ask, nodes, _SMALL_MATCHES), 5)
    yield Case("64 whole nodes", work.filling(work.WIDE, nodes, nodes // work.WIDE.nodes), 10)
    yield Case("A reservation, among 1,000", work.reserving(nodes), 5)
    yield Case("The random mix", work.churning(nodes), 3)
    yield Case("A request never seen before", work.novel(nodes), None, repeats_requests=False)


def compare(case: Case, runs: int, with_peer: bool) -> None:
    ours, uncached, theirs = [], [], []
    for _ in range(runs):
        ours.append(skerry.run(case.work))
        # A limit of 0 turns off the cache of parsed `resources` sections.
        with patch.object(jobspec_parser, "_SHARED_BYTES", 0):
            uncached.append(skerry.run(case.work))
        if with_peer:
            theirs.append(fluxion.run(case.work))
    times = _cpu_each(ours) if case.repeats_requests else None, _cpu_each(uncached)
    target = f"{case.target}x" if case.target else ""
    name, peer = case.name + _refusals("Skerry", ours[0]), None
    if theirs:
        name += _refusals("Fluxion", theirs[0])
        # Its timer is a wall clock, so leave out the time that other processes took from it.
        quickest = map(min, zip(*(run.seconds for run in theirs), strict=True))
        peer = min(fmean(quickest), _cpu_each(theirs))
    cells = (_against(each, peer) if each else "" for each in times)
    _row(name, _microseconds(peer) if peer else "", *cells, target)


def compare_memory(nodes: int, with_peer: bool) -> None:
    def of_skerry(size: int) -> int:
        return int(subprocess.check_output([sys.executable, "-m", skerry.__name__, str(size)]))

    def of_fluxion(size: int) -> int:
        with fluxion.started(size) as peer:
            peer.perform([work.SMALL["1 core"].jobspec()], reserving=False)
            return skerry.resident_bytes(peer.process.pid)

    ours, theirs = of_skerry(nodes), of_fluxion(nodes) if with_peer else 0
    growth = max(ours - of_skerry(1), 1), theirs and theirs - of_fluxion(1)
    rows = ("Memory for the graph", growth, "10x"), ("Memory of the process", (ours, theirs), "")
    for name, (own, peer), target in rows:
        ratio = f" ({peer / own:.1f}x)" if peer else ""
        _row(name, f"{peer / 1e6:.0f} MB" if peer else "", f"{own / 1e6:.0f} MB{ratio}", "", target)


def compare_scales(runs: int) -> None:
    _header("", *(f"{nodes:,} nodes" for nodes in _SCALES), "Ratio (target: 1.5 at most)")
    for name, ask in work.SMALL.items():
        works = [work.filling(ask, nodes, _SMALL_MATCHES) for nodes in _SCALES]
        rounds = [[skerry.run(each) for each in works] for _ in range(runs)]
        small, large = map(_cpu_each, zip(*rounds, strict=True))
        _row(name, _microseconds(small), _microseconds(large), f"{large / small:.2f}")


def _cpu_each(runs: Sequence[Outcome]) -> float:
    return min(run.cpu_seconds for run in runs) / len(runs[0].granted)


def _refusals(who: str, outcome: Outcome) -> str:
    refused = outcome.granted.count(False)
    return f" ({who} refuses {refused:,} of {len(outcome.granted):,})" if refused else ""


def _against(seconds: float, peer: float | None) -> str:
    return _microseconds(seconds) + (f" ({peer / seconds:.1f}x)" if peer else "")


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs"


def _header(*cells: str) -> None:
    print()
    _row(*cells)
    print("|---" * len(cells) + "|")


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only rows so named, such as mix or scale")
    parser.add_argument("--nodes", type=int, default=4_608)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    if options.nodes < work.WIDE.nodes or options.runs < 1:
        parser.error(f"it needs at least {work.WIDE.nodes} nodes and one run")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the peer is stopped too

    def is_wanted(name: str) -> bool:
        return any(word.lower() in name.lower() for word in options.words or [""])

    if not (with_peer := shutil.which(fluxion.PROGRAM) is not None):
        print(f"{fluxion.PROGRAM} is not on PATH, so Skerry runs alone", file=sys.stderr)
    columns = "Fluxion `first`", "Skerry `pack`", "With no parse cache", "Target"
    _header(f"{options.nodes:,} nodes", *columns)
    for case in cases(options.nodes):
        if is_wanted(case.name):
            compare(case, options.runs, with_peer)
    if is_wanted("memory"):
        compare_memory(options.nodes, with_peer)
    if is_wanted("scale"):
        compare_scales(options.runs)


if __name__ == "__main__":
    main()
