"""A simulation's results for a terminal: a table, and a timeline."""

import textwrap
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any, NamedTuple

from rich.console import Console

from skerry.api.text import columns, counted, printable, shortened, width_of
from skerry.jobspec import duration
from skerry.scheduler.simulation import measures
from skerry.scheduler.simulation.replay import Run, Schedule
from skerry.scheduler.simulation.study import Study

_FEW_JOBS = 20  # up to this many get a line each
_NARROWEST = 30  # columns of a timeline, however narrow the terminal
_LABEL_WIDTH = 24
_TICK_ROOM = 10  # columns from one label on the axis to the next
_ROUND_TIMES = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12)),
    *(86400 * days * 10**power for power in range(14) for days in (1, 2, 5)),
)


class _Glyphs(NamedTuple):
    levels: str
    waiting: str
    axis: str
    tick: str


_BLOCKS = _Glyphs(" ▁▂▃▄▅▆▇█", "·", "─", "┬")
_ASCII = _Glyphs(" _.:-=+*#", ".", "-", "+")


def report(study: Study, *, per_job: bool) -> Iterator[str]:
    console = Console()
    glyphs = _ASCII if console.options.ascii_only else _BLOCKS
    for line in preamble(study):
        yield from textwrap.wrap(line, console.width, subsequent_indent=" " * 9)
    yield ""
    yield from table(study)
    draw = _job_lines if per_job or len(study.trace.jobs) <= _FEW_JOBS else _load_lines
    yield from map(str.rstrip, draw(study, console.width, glyphs))


def preamble(study: Study) -> Iterator[str]:
    nodes, cores, gpus = study.capacity
    trace = [counted(len(study.trace.jobs), "job")]
    if study.load != 1:
        trace.append(f"arriving {study.load:g} times as fast")
    if study.time_limits == "none":
        trace.append("no time limits")
    elif study.time_limits != "recorded":
        trace.append(f"time limits of {study.time_limits:g}x the run time")
    cluster = [counted(nodes, "node"), counted(cores, "core"), *[counted(gpus, "GPU")][:gpus]]
    rows = [
        ("Trace", f"{study.source}: {', '.join(trace)}"),
        ("Cluster", f"{study.origin}: {', '.join(cluster)}"),
        *(("Skipped", line) for line in _skipped(study)),
        *(("Note", note) for note in study.trace.notes),
    ]
    return (f"{heading:<9}{printable(text)}" for heading, text in rows)


def _skipped(study: Study) -> Iterator[str]:
    yield from map(_skip_line, measures.tally(study.trace.skipped))
    under: dict[str, list[str]] = {}
    for schedule in study.schedules:
        for line in map(_skip_line, measures.tally(schedule.skipped)):
            under.setdefault(line, []).append(label(study, schedule))
    for line, labels in under.items():
        yield line if len(labels) == len(study.schedules) else f"{', '.join(labels)}: {line}"


def _skip_line(skips: dict[str, Any]) -> str:
    which = "1 job:" if skips["jobs"] == 1 else f"{skips['jobs']:,} jobs such as"
    detail = f": {skips['detail']}" if skips["detail"] else ""
    return f"{which} job {skips['first']}, which {skips['why']}{detail}"


def label(study: Study, schedule: Schedule) -> str:
    """Return a schedule's name, with its match policy unless all have the default."""
    if all(each.match_policy == "pack" for each in study.schedules):
        return schedule.queue_policy
    return f"{schedule.queue_policy}/{schedule.match_policy}"


def table(study: Study) -> list[str]:
    gpus = bool(study.capacity.gpus)
    rows = [
        ("", "CORES", "GPUS" * gpus, "MEAN", "MEDIAN", "95TH", "MAX", "BOUNDED", ""),
        ("POLICY", "USED", "USED" * gpus, "WAIT", "WAIT", "WAIT", "WAIT", "SLOWDOWN", "MAKESPAN"),
    ]
    for schedule, summary in zip(study.schedules, study.summaries, strict=True):
        used, wait = summary["utilisation"], summary["wait"]
        rows.append(
            (
                label(study, schedule),
                _percent(used["cores"]),
                _percent(used["gpus"]) * gpus,
                duration.describe(wait["mean"]),
                duration.describe(wait["median"]),
                duration.describe(wait["p95"]),
                duration.describe(wait["max"]),
                f"{summary['bounded_slowdown']['mean']:,.2f}",
                duration.describe(summary["makespan"]),
            )
        )
    return columns(rows)


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def charts(study: Study) -> list[tuple[measures.Curve, str, int | None]]:
    """Return the curves to draw, with their titles and any fixed tops of their scales."""
    drawn: list[tuple[measures.Curve, str, int | None]] = [
        ("cores", "Cores in use", study.capacity.cores)
    ]
    if study.uses_gpus:
        drawn.append(("gpus", "GPUs in use", study.capacity.gpus))
    return [*drawn, ("waiting", "Jobs waiting", None)]


def _load_lines(study: Study, width: int, glyphs: _Glyphs) -> Iterator[str]:
    labels = [label(study, schedule) for schedule in study.schedules]
    margin = max(map(len, labels)) + 2
    steps = max(width - margin, _NARROWEST)
    for kind, title, capacity in charts(study):
        curves = [study.curve(schedule, kind, steps) for schedule in study.schedules]
        top = capacity or max(ceil(max(map(max, curves))), 1)
        yield ""
        yield f"{title} ({glyphs.levels[-1]} is {top:,})"
        for name, means in zip(labels, curves, strict=True):
            yield name.ljust(margin) + "".join(_level(mean / top, glyphs) for mean in means)
    yield from _axis(study.horizon, margin, steps, glyphs)


def _level(fraction: float, glyphs: _Glyphs) -> str:
    """Return the glyph for a fraction. Only zero is blank."""
    return glyphs.levels[max(round(fraction * (len(glyphs.levels) - 1)), fraction > 0)]


def _job_lines(study: Study, width: int, glyphs: _Glyphs) -> Iterator[str]:
    alike: dict[tuple[str, ...], list[str]] = {}
    drawn: dict[tuple[str, ...], Sequence[Run]] = {}
    for schedule in study.schedules:
        key = tuple(f"{run.job.id} {run.start} {holding(run)}" for run in schedule.runs)
        alike.setdefault(key, []).append(label(study, schedule))
        drawn[key] = schedule.runs
    # One set of columns for all, so that they share the axis.
    names = columns((job_label(run), holding(run)) for runs in drawn.values() for run in runs)
    margin = max(map(width_of, names)) + 2
    steps = max(width - margin, _NARROWEST)
    padded = (name + " " * (margin - width_of(name)) for name in names)
    for key, runs in drawn.items():
        yield ""
        yield f"{', '.join(alike[key])}  ({glyphs.waiting} waits, {glyphs.levels[-1]} runs)"
        for run in runs:
            yield next(padded) + _bar(run, steps, study.horizon, glyphs)
        yield from _axis(study.horizon, margin, steps, glyphs)


def _bar(run: Run, steps: int, horizon: float, glyphs: _Glyphs) -> str:
    submit, start, end = (round(t / horizon * steps) for t in (run.job.submit, run.start, run.end))
    start = min(start, steps - 1)
    running = glyphs.levels[-1] * max(end - start, 1)
    return (glyphs.waiting * (start - submit)).rjust(start) + running


def job_label(run: Run) -> str:
    return shortened(printable(f"{run.job.id} {run.job.name}".strip()), _LABEL_WIDTH)


def holding(run: Run) -> str:
    gpus = f", {round(run.gpus, 2):g} GPU{'' if run.gpus == 1 else 's'}" if run.gpus else ""
    return counted(run.cores, "core") + gpus


def ticks(horizon: float, most: int) -> list[float]:
    """Return round times from 0, which divide the axis into at most `most` intervals."""
    step = next((step for step in _ROUND_TIMES if step * most >= horizon), horizon)
    return [step * number for number in range(int(horizon / step) + 1)]


def _axis(horizon: float, margin: int, steps: int, glyphs: _Glyphs) -> Iterator[str]:
    line, labels = [glyphs.axis] * steps, ""
    for time in ticks(horizon, steps // _TICK_ROOM):
        column, text = round(time / horizon * steps), duration.describe(time)
        if column + len(text) <= steps:
            line[column] = glyphs.tick
            labels = labels.ljust(column) + text
    yield " " * margin + "".join(line)
    yield " " * margin + labels
