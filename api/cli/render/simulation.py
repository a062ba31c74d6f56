"""A simulation's results: a table and a timeline for a terminal, and the same as an SVG."""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from itertools import accumulate
from math import ceil
from typing import Any, NamedTuple

from rich.console import Console

from skerry.api.text import columns, counted, printable, shortened, width_of
from skerry.jobspec import duration, idset
from skerry.scheduler.simulation.replay import Run, Schedule, gpu_fractions
from skerry.scheduler.simulation.study import Curve, Study, tally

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

# The SVG's measures, in pixels, and its colours.
_WIDTH, _LEFT, _PLOT, _EDGE = 1100, 150, 920, 20
_LINE_HEIGHT = 17
_CHARACTER = 7.3  # the width of one, in the monospace font
_HEIGHTS = {"cores": 140, "gpus": 70, "waiting": 50}
_AREAS = {"cores": "#4477aa", "gpus": "#228833", "waiting": "#cc6677"}
_JOB_COLOURS = ("#77aadd", "#ee8866", "#eedd88", "#ffaabb", "#99ddff", "#44bb99", "#bbcc33")
_MOST_NODE_LINES = 16
_STYLE = (
    "text{font:12px 'DejaVu Sans Mono',Menlo,Consolas,monospace;fill:#222;white-space:pre;"
    "pointer-events:none}.policy{font-size:14px;font-weight:bold}.end{text-anchor:end}"
    ".middle{text-anchor:middle}.scale{fill:#666;font-size:10px}line{stroke:#d5d5d5}"
    ".edged{stroke:#fff;stroke-width:.6}g:hover rect{fill:#555}"
)


class _Glyphs(NamedTuple):
    levels: str
    waiting: str
    axis: str
    tick: str


_BLOCKS = _Glyphs(" ▁▂▃▄▅▆▇█", "·", "─", "┬")
_ASCII = _Glyphs(" _.:-=+*#", ".", "-", "+")


def report(study: Study, *, per_job: bool) -> Iterator[str]:
    """Yield the lines for a terminal."""
    console = Console()
    glyphs = _ASCII if console.options.ascii_only else _BLOCKS
    for line in _preamble(study):
        yield from textwrap.wrap(line, console.width, subsequent_indent=" " * 9)
    yield ""
    yield from _table(study)
    draw = _job_lines if per_job or len(study.trace.jobs) <= _FEW_JOBS else _load_lines
    yield from map(str.rstrip, draw(study, console.width, glyphs))


def _preamble(study: Study) -> Iterator[str]:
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
    yield from map(_skip_line, tally(study.trace.skipped))
    under: dict[str, list[str]] = {}
    for schedule in study.schedules:
        for line in map(_skip_line, tally(schedule.skipped)):
            under.setdefault(line, []).append(_label(study, schedule))
    for line, labels in under.items():
        yield line if len(labels) == len(study.schedules) else f"{', '.join(labels)}: {line}"


def _skip_line(skips: dict[str, Any]) -> str:
    which = "1 job:" if skips["jobs"] == 1 else f"{skips['jobs']:,} jobs such as"
    detail = f": {skips['detail']}" if skips["detail"] else ""
    return f"{which} job {skips['first']}, which {skips['why']}{detail}"


def _label(study: Study, schedule: Schedule) -> str:
    """Return a schedule's name, with its match policy unless all have the default."""
    if all(each.match_policy == "pack" for each in study.schedules):
        return schedule.queue_policy
    return f"{schedule.queue_policy}/{schedule.match_policy}"


def _table(study: Study) -> list[str]:
    gpus = bool(study.capacity.gpus)
    rows: list[tuple[str, ...]] = [
        ("", "CORES", "GPUS" * gpus, "MEAN", "MEDIAN", "95TH", "MAX", "BOUNDED", ""),
        ("POLICY", "USED", "USED" * gpus, "WAIT", "WAIT", "WAIT", "WAIT", "SLOWDOWN", "MAKESPAN"),
    ]
    for schedule, summary in zip(study.schedules, study.summaries, strict=True):
        used, wait = summary["utilisation"], summary["wait"]
        uses = _percent(used["cores"]), _percent(used["gpus"]) * gpus
        waits = (duration.describe(wait[key]) for key in ("mean", "median", "p95", "max"))
        slowdown = f"{summary['bounded_slowdown']['mean']:,.2f}"
        makespan = duration.describe(summary["makespan"])
        rows.append((_label(study, schedule), *uses, *waits, slowdown, makespan))
    return columns(rows)


def _percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _charts(study: Study) -> list[tuple[Curve, str, int | None]]:
    """Return the curves to draw, with their titles and any fixed tops of their scales."""
    drawn: list[tuple[Curve, str, int | None]] = [("cores", "Cores in use", study.capacity.cores)]
    if study.uses_gpus:
        drawn.append(("gpus", "GPUs in use", study.capacity.gpus))
    return [*drawn, ("waiting", "Jobs waiting", None)]


def _load_lines(study: Study, width: int, glyphs: _Glyphs) -> Iterator[str]:
    labels = [_label(study, schedule) for schedule in study.schedules]
    margin = max(map(len, labels)) + 2
    steps = max(width - margin, _NARROWEST)
    for kind, title, capacity in _charts(study):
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
        key = tuple(f"{run.job.id} {run.start} {_holding(run)}" for run in schedule.runs)
        alike.setdefault(key, []).append(_label(study, schedule))
        drawn[key] = schedule.runs
    # One set of columns for all, so that they share the axis.
    names = columns((_job_label(run), _holding(run)) for runs in drawn.values() for run in runs)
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


def _job_label(run: Run) -> str:
    return shortened(printable(f"{run.job.id} {run.job.name}".strip()), _LABEL_WIDTH)


def _holding(run: Run) -> str:
    gpus = f", {round(run.gpus, 2):g} GPU{'' if run.gpus == 1 else 's'}" if run.gpus else ""
    return counted(run.cores, "core") + gpus


def _ticks(horizon: float, most: int) -> list[float]:
    """Return round times from 0, which divide the axis into at most `most` intervals."""
    step = next((step for step in _ROUND_TIMES if step * most >= horizon), horizon)
    return [step * number for number in range(int(horizon / step) + 1)]


def _axis(horizon: float, margin: int, steps: int, glyphs: _Glyphs) -> Iterator[str]:
    line, labels = [glyphs.axis] * steps, ""
    for time in _ticks(horizon, steps // _TICK_ROOM):
        column, text = round(time / horizon * steps), duration.describe(time)
        if column + len(text) <= steps:
            line[column] = glyphs.tick
            labels = labels.ljust(column) + text
    yield " " * margin + "".join(line)
    yield " " * margin + labels


def as_svg(study: Study) -> str:
    """Return a self-contained SVG: the table, then a panel for each policy, all to one scale.

    A short trace is drawn job by job, each on the cores and GPUs that it held. A long one is drawn
    as the amounts in use.
    """
    picture = _Picture(study)
    for line in _preamble(study):
        picture.write(textwrap.wrap(line, int(_PLOT / _CHARACTER), subsequent_indent=" " * 9))
    picture.write(["", *_table(study)])
    for schedule in study.schedules:
        picture.add_panel(schedule)
    height = picture.y + _EDGE
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" xml:space="preserve">',
        f"<title>{_escaped(study.source)}</title>",
        f"<style>{_STYLE}</style>",
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    return "\n".join([*head, *picture.elements, "</svg>\n"])


class _Picture:
    """The SVG's elements so far. The next is drawn below `y`."""

    def __init__(self, study: Study) -> None:
        self.elements: list[str] = []
        self.y = _EDGE
        self._study = study
        self._ticks = _ticks(study.horizon, 12)
        self._positions = {job.id: number for number, job in enumerate(study.trace.jobs)}
        longest_queue = max(max(study.curve(each, "waiting", _PLOT)) for each in study.schedules)
        self._most_waiting = max(ceil(longest_queue), 1)
        machines = [node.inventory for node in study.cluster.nodes]
        self._first_rows = {  # of each node, and then the total
            kind: [0, *accumulate(len(getattr(machine, kind)) for machine in machines)]
            for kind in ("cores", "gpus")
        }

    def write(self, lines: Sequence[str]) -> None:
        for line in lines:
            self.y += _LINE_HEIGHT
            self._text(_EDGE, self.y, line)

    def add_panel(self, schedule: Schedule) -> None:
        self.y += 2 * _LINE_HEIGHT + 6
        self._text(_EDGE, self.y, _label(self._study, schedule), "policy")
        for kind, title, capacity in _charts(self._study):
            self.y += 10
            top = capacity or self._most_waiting
            self._frame(title, top, _HEIGHTS[kind])
            if kind != "waiting" and schedule.runs[0].grants:
                self._jobs(schedule.runs, kind, top)
            else:
                self._area(self._study.curve(schedule, kind, _PLOT), kind, top)
            self.y += _HEIGHTS[kind]
        self.y += _LINE_HEIGHT
        for time in self._ticks:
            self._text(self._x(time), self.y, duration.describe(time), "middle")

    def _frame(self, title: str, top: int, height: int) -> None:
        bottom = self.y + height
        self.elements.append(_rect(_LEFT, self.y, _PLOT, height, 'fill="#f4f4f4"'))
        for time in self._ticks:
            self.elements.append(_svg_line(self._x(time), self.y, self._x(time), bottom))
        self._text(_EDGE, self.y + height / 2 + 4, title)
        self._text(_LEFT - 4, self.y + 8, f"{top:,}", "scale end")
        self._text(_LEFT - 4, bottom, "0", "scale end")

    def _area(self, means: Sequence[float], kind: Curve, top: int) -> None:
        bottom, scale = self.y + _HEIGHTS[kind], _HEIGHTS[kind] / top
        steps = "".join(f"V{bottom - mean * scale:.1f}h1" for mean in means)
        path = f"M{_LEFT} {bottom}{steps}V{bottom}z"
        self.elements.append(f'<path d="{path}" fill="{_AREAS[kind]}"/>')

    def _jobs(self, runs: Sequence[Run], kind: Curve, top: int) -> None:
        bottom, row = self.y + _HEIGHTS[kind], _HEIGHTS[kind] / top
        for run in runs:
            x, width = self._x(run.start), max(self._x(run.end) - self._x(run.start), 0.5)
            colour = _JOB_COLOURS[self._positions[run.job.id] % len(_JOB_COLOURS)]
            spans = idset.runs(self._rows(run, kind))
            boxes = [((last - first + 1) * row, bottom - (last + 1) * row) for first, last in spans]
            if not boxes:
                continue
            self.elements.append(f'<g fill="{colour}"><title>{_escaped(_story(run))}</title>')
            for height, y in boxes:
                edged = 'class="edged"' if min(width, height) > 3 else ""
                self.elements.append(_rect(x, y, width, height, edged))
            (height, y), name = max(boxes), _job_label(run)
            if height >= 12 and width >= len(name) * _CHARACTER + 2:
                self._text(x + width / 2, y + height / 2 + 4, name, "middle")
            self.elements.append("</g>")
        if self._study.capacity.nodes <= _MOST_NODE_LINES:
            for first in self._first_rows[kind]:
                y = bottom - first * row
                self.elements.append(_svg_line(_LEFT + _PLOT, y, _LEFT + _PLOT + 8, y))

    def _rows(self, run: Run, kind: Curve) -> Iterator[int]:
        """Yield a run's cores or GPUs, numbered through the whole cluster."""
        for grant in run.grants:
            first = self._first_rows[kind][grant.rank]
            if kind == "cores":
                yield from (first + core for core in idset.mask_ids(grant.cores))
            else:
                inventory = self._study.cluster.nodes[grant.rank].inventory
                held = gpu_fractions(grant, inventory)
                yield from (row for row, gpu in enumerate(inventory.gpus, first) if gpu.id in held)

    def _x(self, time: float) -> float:
        return _LEFT + time / self._study.horizon * _PLOT

    def _text(self, x: float, y: float, text: str, style: str = "") -> None:
        attributes = f'x="{x:.1f}" y="{y:.1f}" class="{style}"'
        self.elements.append(f"<text {attributes}>{_escaped(text)}</text>")


def _story(run: Run) -> str:
    job = run.job
    who = f"{job.id} {job.name}".strip() + (f" of user {job.user}" if job.user else "")
    submit, wait, ran = map(duration.describe, (job.submit, run.wait, job.run_time))
    return f"job {who}: {_holding(run)}; arrived at {submit}, waited {wait}, ran {ran}"


def _rect(x: float, y: float, width: float, height: float, attributes: str) -> str:
    return f'<rect x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}" {attributes}/>'


def _svg_line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _escaped(text: str) -> str:
    """Escape text for XML, which cannot hold control characters even as references."""
    return escape(printable(text))
