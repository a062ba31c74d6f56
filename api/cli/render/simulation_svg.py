"""A simulation as one self-contained SVG: the table, then a panel for each policy.

A short trace is drawn job by job, each on the cores and GPUs that it held. A long one is drawn as
the amounts in use. All panels share their scales, so that they can be compared by eye.
"""

import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from itertools import accumulate
from math import ceil

from skerry.api.cli.render import simulation_text as words
from skerry.api.text import printable
from skerry.jobspec import duration, idset
from skerry.scheduler.simulation.measures import Curve
from skerry.scheduler.simulation.replay import Run, Schedule, gpu_parts
from skerry.scheduler.simulation.study import Study

_WIDTH, _LEFT, _PLOT, _EDGE = 1100, 150, 920, 20
_LINE = 17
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


def draw(study: Study) -> str:
    picture = _Picture(study)
    for line in words.preamble(study):
        picture.write(textwrap.wrap(line, int(_PLOT / _CHARACTER), subsequent_indent=" " * 9))
    picture.write(["", *words.table(study)])
    for schedule in study.schedules:
        picture.add_panel(schedule)
    height = picture.y + _EDGE
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" xml:space="preserve">',
            f"<title>{_escaped(study.source)}</title>",
            f"<style>{_STYLE}</style>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *picture.elements,
            "</svg>\n",
        ]
    )


class _Picture:
    """The SVG's elements so far. The next is drawn below `y`."""

    def __init__(self, study: Study) -> None:
        self.elements: list[str] = []
        self.y = _EDGE
        self._study = study
        self._ticks = words.ticks(study.horizon, 12)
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
            self.y += _LINE
            self._text(_EDGE, self.y, line)

    def add_panel(self, schedule: Schedule) -> None:
        self.y += 2 * _LINE + 6
        self._text(_EDGE, self.y, words.label(self._study, schedule), "policy")
        for kind, title, capacity in words.charts(self._study):
            self.y += 10
            top = capacity or self._most_waiting
            self._frame(title, top, _HEIGHTS[kind])
            if kind != "waiting" and schedule.runs[0].grants:
                self._jobs(schedule.runs, kind, top)
            else:
                self._area(self._study.curve(schedule, kind, _PLOT), kind, top)
            self.y += _HEIGHTS[kind]
        self.y += _LINE
        for time in self._ticks:
            self._text(self._x(time), self.y, duration.describe(time), "middle")

    def _frame(self, title: str, top: int, height: int) -> None:
        bottom = self.y + height
        self.elements.append(_rect(_LEFT, self.y, _PLOT, height, 'fill="#f4f4f4"'))
        for time in self._ticks:
            self.elements.append(_line(self._x(time), self.y, self._x(time), bottom))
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
            boxes = [
                ((last - first + 1) * row, bottom - (last + 1) * row)
                for first, last in idset.runs(self._rows(run, kind))
            ]
            if not boxes:
                continue
            self.elements.append(f'<g fill="{colour}"><title>{_escaped(_story(run))}</title>')
            for height, y in boxes:
                edged = 'class="edged"' if min(width, height) > 3 else ""
                self.elements.append(_rect(x, y, width, height, edged))
            (height, y), name = max(boxes), words.job_label(run)
            if height >= 12 and width >= len(name) * _CHARACTER + 2:
                self._text(x + width / 2, y + height / 2 + 4, name, "middle")
            self.elements.append("</g>")
        if self._study.capacity.nodes <= _MOST_NODE_LINES:
            for first in self._first_rows[kind]:
                y = bottom - first * row
                self.elements.append(_line(_LEFT + _PLOT, y, _LEFT + _PLOT + 8, y))

    def _rows(self, run: Run, kind: Curve) -> Iterator[int]:
        """Yield a run's cores or GPUs, numbered through the whole cluster."""
        for grant in run.grants:
            first = self._first_rows[kind][grant.rank]
            if kind == "cores":
                yield from (first + core for core in idset.mask_ids(grant.cores))
            else:
                inventory = self._study.cluster.nodes[grant.rank].inventory
                held = gpu_parts(grant, inventory)
                yield from (row for row, gpu in enumerate(inventory.gpus, first) if gpu.id in held)

    def _x(self, time: float) -> float:
        return _LEFT + time / self._study.horizon * _PLOT

    def _text(self, x: float, y: float, text: str, style: str = "") -> None:
        self.elements.append(
            f'<text x="{x:.1f}" y="{y:.1f}" class="{style}">{_escaped(text)}</text>'
        )


def _story(run: Run) -> str:
    job = run.job
    who = f"{job.id} {job.name}".strip() + (f" of user {job.user}" if job.user else "")
    submit, wait, ran = map(duration.describe, (job.submit, run.wait, job.run_time))
    return f"job {who}: {words.holding(run)}; arrived at {submit}, waited {wait}, ran {ran}"


def _rect(x: float, y: float, width: float, height: float, attributes: str) -> str:
    return f'<rect x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}" {attributes}/>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _escaped(text: str) -> str:
    """Escape text for XML, which cannot hold control characters even as references."""
    return escape(printable(text))
