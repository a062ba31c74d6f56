"""Measuring several things in turn, so that a noisy machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Figures = dict[str, float]


def milliseconds(action: Callable[[], object], times: int = 200) -> float:
    """The median."""
    samples = []
    for _ in range(times):
        start = time.perf_counter()
        action()
        samples.append(time.perf_counter() - start)
    return 1000 * statistics.median(samples)


def medians(cases: Mapping[str, Callable[[], float | None]], rounds: int = 5) -> Figures:
    """A case that returns None cannot run here, and is left out."""
    samples = [{name: case() for name, case in cases.items()} for _ in range(rounds)]
    found = {name: [value for one in samples if (value := one[name])] for name in cases}
    return {name: statistics.median(values) for name, values in found.items() if values}


def report(title: str, figures: Figures, *baselines: str) -> None:
    print(title)
    for name, value in figures.items():
        others = [other for other in baselines if other in figures and name not in baselines]
        ratios = ", ".join(f"{value / figures[other]:.2f}x {other}" for other in others)
        print(f"  {name:<28} {value:>10,.{0 if value >= 100 else 2}f}  {ratios}", flush=True)
