// What ran, what runs and what is reserved, against the clock.

import { get } from "./api.js";
import { h } from "./dom.js";
import { clock, count, day, joined, moment, number, span } from "./format.js";
import { phaseLabel, stateOf } from "./job-text.js";
import { hueStyle } from "./marks.js";
import { link, variant } from "./route.js";
import { choice, empty, panel } from "./widgets.js";

const SPANS = { "5m": 300, "30m": 1800, "2h": 7200, "12h": 43200, "2d": 172800, "7d": 604800 };
const LANE = { roomy: 20, named: 15, thinnest: 4, inAll: 1000 }; // pixels
const TICK = { plain: 50, withDay: 100 }; // pixels that a label needs
const BESIDE_THE_TRACK = 200; // pixels
const PHASES = ["running", "reserved", "completed", "failed", "timeout", "canceled"];
const TICK_SECONDS = [60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
const DAY = 86400;
const MOST_TICKS = 12;
const SLACK = 0.05; // A job starts a moment before the one that made room for it is recorded as ended.

export function timelineView(page) {
  const chosen = () =>
    Object.hasOwn(SPANS, page.route.params.span ?? "") ? page.route.params.span : "30m";
  let chart;

  async function load() {
    const seconds = SPANS[chosen()];
    const reply = await get("ui/timeline", { seconds, instance: page.route.params.instance });
    chart = reply.bars.length
      ? chartOf(reply, page.cluster, seconds)
      : empty("Nothing ran in this time, and nothing is reserved.");
  }

  function draw() {
    const spans = Object.keys(SPANS).map((name) => [
      name,
      name === chosen(),
      variant({ span: name }),
    ]);
    return panel("Timeline", [h("span.quiet", "Look back"), choice("Look back", spans)], chart);
  }

  return { title: () => "Timeline", load, draw, idleMs: () => 5000 };
}

function chartOf(reply, { now, layout }, seconds) {
  const lastStart = Math.max(now, ...reply.bars.map((bar) => bar.start));
  const ahead = Math.min(Math.max(seconds / 2, (lastStart - now) * 1.3), 2 * seconds);
  const [from, to] = [now - seconds, now + ahead];
  const at = (time) => (100 * (Math.min(Math.max(time, from), to) - from)) / (to - from);
  const bars = reply.bars
    .filter((bar) => bar.start < to)
    .map((bar) => ({ ...bar, left: at(bar.start), right: at(bar.end ?? to) }));
  const rows = rowsOf(bars, reply.rows, layout);
  const lanes = rows.reduce((sum, row) => sum + row.lanes, 0);
  const lane = Math.min(Math.max(Math.floor(LANE.inAll / lanes), LANE.thinnest), LANE.roomy);
  const graph = (kind, total, title) =>
    !reply.left_out &&
    total > 0 &&
    loadRow(title, steps(bars, kind), total, at(reply.known_since ?? from));
  const drawRow = (row) => {
    const track = h("div.track", { style: `height:${row.lanes * lane}px` }, row.bars.map(drawBar));
    return h("div.row", { key: row.name }, h("span.clipped", row.name), track);
  };
  const phases = PHASES.map((phase) => h("li", stateOf(phase)));
  const omissions = [
    reply.known_since && `Runs that ended before ${moment(reply.known_since)} are left out.`,
    reply.left_out && `${count(reply.left_out, "more run")} cannot be shown.`,
    reply.bars.length > bars.length && "More is reserved further ahead; choose a longer time.",
  ];
  return [
    h(
      "div.timeline",
      { style: `--lane:${lane}px`, class: lane < LANE.named && "thin" },
      axis(from, to, at, now),
      graph("cores", layout.total.cores, "Cores in use"),
      graph("gpus", reply.gpus, "GPUs in use"),
      rows.map(drawRow),
    ),
    h("ul.legend", phases, h("li.last", joined(omissions, " "))),
  ];
}

function rowsOf(bars, kind, layout) {
  const isByNode = kind === "node";
  const names = isByNode
    ? layout.nodes.filter((node) => node.cores).map((node) => node.name)
    : [...new Set(bars.map((bar) => bar.user))].sort();
  const isIn = (bar, name) => (isByNode ? bar.nodes.includes(name) : bar.user === name);
  return names.map((name) => ({ name, ...lanesOf(bars.filter((bar) => isIn(bar, name))) }));
}

function axis(from, to, at, now) {
  const hasDays = now - from > 86400;
  const room = Math.max((innerWidth - BESIDE_THE_TRACK) / (hasDays ? TICK.withDay : TICK.plain), 2);
  const ticks = ticksOf(from, to, room);
  const place = (time) => ({ style: `left:${at(time)}%` });
  const label = (time) => joined([hasDays && day(time), clock(time, { seconds: false })], " ");
  const width = 100 / room; // of a label, in percent
  const clear = ticks.filter(
    (time) => Math.abs(at(time) - at(now)) > 0.7 * width && at(time) < 100 - width / 3,
  );
  const rules = ticks.map((time) => h("i", place(time)));
  const labels = clear.map((time) => h("span", place(time), label(time)));
  return [
    h("div.row.axis", h("span"), h("div.track", labels, h("b", place(now), "now"))),
    h("div.rules", rules, h("i.now", place(now))),
  ];
}

function drawBar({ id, name, user, phase, start, end, cores, gpus, runs, left, right, lane }) {
  const isOne = runs === 1;
  const title = isOne ? name : name === null ? count(runs, "job") : `${name} × ${number(runs)}`;
  const size = joined([count(cores, "core"), gpus && count(gpus, "GPU")], ", ");
  const length = end && `${span(end - start)}${phase === "running" ? " at most" : ""}`;
  const tip = [
    `${title}${isOne ? ` (${id})` : ""}, ${user}`,
    `${phaseLabel(phase)}: ${moment(start)}${end ? ` to ${moment(end)} (${length})` : ", with no limit"}`,
    isOne ? size : `${size} in all`,
  ].join("\n");
  const hue = phase === "running" || phase === "reserved" ? hueStyle(id) : "";
  const props = {
    key: `${id} ${phase === "reserved" || start}`,
    href: isOne ? link(`jobs/${id}`) : link("jobs", { user, name }),
    class: phase,
    style: `left:${left}%;width:${right - left}%;top:calc(${lane} * var(--lane));${hue}`,
    "data-tip": tip,
    "data-job": id,
    "aria-label": tip,
  };
  const label = h("span.state", { class: phase }, h("bdi", title), h("span.size", size));
  return h("a.run", props, label);
}

function loadRow(title, amounts, total, from) {
  const height = (amount) => (1 - Math.min(amount / total, 1)).toFixed(4);
  const outline = amounts.map(([x, amount]) => `H${Math.max(x, from)}V${height(amount)}`);
  const area = h("path", { d: `M${from} 1${outline.join("")}H100V1Z` });
  const stretched = { viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": true };
  const name = h("span", title, h("small.quiet", `of ${number(total)}`));
  return h("div.row.load", name, h("div.track", h("svg", stretched, area)));
}

/** Each run goes in the first lane that is free by then. `left` and `right` are percentages. */
function lanesOf(runs) {
  const ends = [];
  const bars = runs
    .toSorted((a, b) => a.start - b.start)
    .map((run) => {
      const free = ends.findIndex((end) => end <= run.left + SLACK);
      const lane = free < 0 ? ends.length : free;
      ends[lane] = run.right;
      return { ...run, lane };
    });
  return { bars, lanes: Math.max(ends.length, 1) };
}

/** How much of `kind` is held from each position on. */
function steps(runs, kind) {
  const changes = runs.flatMap((run) => {
    // The runs that share a bar may have taken turns.
    const atOnce = run.seconds / run.runs / (run.end - run.start);
    const amount = run[kind] * (run.runs > 1 && run.end ? atOnce || 0 : 1);
    return [
      [run.left, amount],
      [run.right, -amount],
    ];
  });
  let held = 0;
  return changes.sort((a, b) => a[0] - b[0]).map(([x, change]) => [x, (held += change)]);
}

/** Round times on the local clock, and no more than there is `room` for. */
function ticksOf(from, to, room) {
  const least = (to - from) / Math.min(room, MOST_TICKS);
  const step = TICK_SECONDS.find((each) => each >= least) ?? Math.ceil(least / DAY) * DAY;
  const zone = new Date(from * 1000).getTimezoneOffset() * 60;
  const first = Math.ceil((from - zone) / step) * step + zone;
  return Array.from({ length: Math.ceil((to - first) / step) }, (_, index) => first + index * step);
}
