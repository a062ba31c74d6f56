// What ran, what runs and what is reserved, against the clock.

import { get } from "./api.js";
import { h } from "./dom.js";
import { clock, count, day, joined, moment, number, span } from "./format.js";
import { phaseLabel, stateOf } from "./job-text.js";
import { hueStyle } from "./marks.js";
import { link, variant } from "./route.js";
import { lanesOf, steps, ticksOf } from "./timeline-layout.js";
import { choice, empty, panel } from "./widgets.js";

const SPANS = { "5m": 300, "30m": 1800, "2h": 7200, "12h": 43200, "2d": 172800, "7d": 604800 };
const ROOMY_LANES = 36; // With more in all, bars are too thin for a name.
const LANE = { roomy: 20, thinnest: 3, inAll: 720 };

export function timelineView(page) {
  const chosen = () => (Object.hasOwn(SPANS, page.route.params.span ?? "") ? page.route.params.span : "30m");
  let chart;

  async function load() {
    const seconds = SPANS[chosen()];
    const reply = await get("ui/timeline", { seconds, instance: page.route.params.instance });
    chart = reply.runs.length ? draft(reply, page.cluster, seconds) : empty("Nothing ran in this time, and nothing is reserved.");
  }

  function draw() {
    const spans = Object.keys(SPANS).map((name) => [name, name === chosen(), variant({ span: name })]);
    return panel("Timeline", [h("span.quiet", "Look back"), choice("Look back", spans)], chart);
  }

  return { title: () => "Timeline", load, draw, idleMs: () => 5000 };
}

function draft({ runs, by_node, known_since, more_running }, { now, layout }, seconds) {
  const lastStart = Math.max(now, ...runs.map((run) => run.start));
  const [from, to] = [now - seconds, now + Math.min(Math.max(seconds / 2, (lastStart - now) * 1.3), 2 * seconds)];
  const at = (time) => (100 * (Math.min(Math.max(time, from), to) - from)) / (to - from);
  const shown = runs.filter((run) => run.start < to).map((run) => ({ ...run, left: at(run.start), right: at(run.end ?? to) }));
  const names = by_node ? layout.nodes.filter((node) => node.cores).map((node) => node.name) : [...new Set(shown.map((run) => run.user))].sort();
  const rows = names.map((name) => ({ name, ...lanesOf(shown.filter((run) => (by_node ? run.nodes.includes(name) : run.user === name))) }));
  const lanes = rows.reduce((sum, row) => sum + row.lanes, 0);
  const lane = lanes <= ROOMY_LANES ? LANE.roomy : Math.max(Math.floor(LANE.inAll / lanes), LANE.thinnest);
  const ticks = ticksOf(from, to);
  const label = (time) => (seconds > 86400 ? `${day(time)} ` : "") + clock(time, { seconds: false });
  const graph = (kind, title) => !more_running && layout.total[kind] > 0 && loadRow(title, shown, kind, layout.total[kind], at(known_since ?? from));
  const left = [
    known_since && `Runs that ended before ${moment(known_since)} are left out.`,
    more_running && `${number(more_running)} more jobs run, none on more nodes than these.`,
    runs.length > shown.length && `${count(runs.length - shown.length, "reservation")} further ahead; look back further to see ahead further.`,
  ];
  return [
    h(
      "div.timeline",
      { style: `--lane:${lane}px`, class: lane < 14 && "thin" },
      h("div.row.axis", h("span"), h("div.track", ticks.map((time) => Math.abs(at(time) - at(now)) > 3 && h("span", { style: `left:${at(time)}%` }, label(time))), h("b", { style: `left:${at(now)}%` }, "now"))),
      h("div.rules", ticks.map((time) => h("i", { style: `left:${at(time)}%` })), h("i.now", { style: `left:${at(now)}%` })),
      graph("cores", "Cores in use"),
      !layout.total.slices && graph("gpus", "GPUs in use"),
      rows.map((row) => h("div.row", { key: row.name }, h("span.clipped", row.name), h("div.track", { style: `height:${row.lanes * lane}px` }, row.bars.map(bar)))),
    ),
    h("ul.legend", ["running", "reserved", "completed", "failed", "timeout", "canceled"].map((phase) => h("li", stateOf(phase))), h("li.last", joined(left, " "))),
  ];
}

function bar(run) {
  const { id, name, phase, start, end, left, right } = run;
  const times = `${moment(start)} to ${end ? `${moment(end)} (${span(end - start)}${phase === "running" ? " at most" : ""})` : "no limit"}`;
  const size = joined([count(run.cores, "core"), run.gpus && count(run.gpus, "GPU"), run.attempt > 1 && `attempt ${run.attempt}`]);
  const tip = `${name} (${id}), ${run.user}\n${phaseLabel(phase)}: ${times}\n${size}`;
  const hue = phase === "running" || phase === "reserved" ? hueStyle(id) : "";
  const style = `left:${left}%;width:${right - left}%;top:calc(${run.lane} * var(--lane));${hue}`;
  const props = { key: `${id} ${run.attempt}`, href: link(`jobs/${id}`), class: phase, style, "data-tip": tip, "data-job": id, "aria-label": tip };
  return h("a.run", props, h("bdi.state", { class: phase }, name));
}

function loadRow(title, runs, kind, total, from) {
  const points = steps(runs, kind).map(([x, amount]) => `H${Math.max(x, from)}V${1 - Math.min(amount / total, 1)}`);
  const area = h("svg", { viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": true }, h("path", { d: `M${from} 1${points.join("")}H100V1Z` }));
  return h("div.row.load", h("span", title, h("small.quiet", `of ${number(total)}`)), h("div.track", area));
}
