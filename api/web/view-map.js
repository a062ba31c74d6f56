// The first view: the nodes, and beside them those that need attention, and the jobs that wait or run.

import { get } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { HeatMap } from "./heat-map.js";
import * as text from "./job-text.js";
import { hueStyle, mark } from "./marks.js";
import { drainButton, nodeCard } from "./node-card.js";
import { link, variant } from "./route.js";
import { choice, empty, pager, panel } from "./widgets.js";

const NODES_A_PAGE = 12;
const AROUND_THE_MAP = 250; // pixels of height
const USERS_NAMED = 8;
const SHADINGS = { gpus: "GPUs", cores: "Cores", job: "Job", user: "User" };
const MOST = { waiting: 5, running: 10, troubled: 5 };
const WORST_FIRST = ["down", "degraded", "drained"];

export function mapView(page) {
  const go = (changes) => location.assign(variant(changes));
  const heat = new HeatMap(Math.max(innerHeight - AROUND_THE_MAP, 400), (node) => go({ node }));
  const nodes = () => page.cluster.layout.nodes;
  const isHeat = () =>
    (page.route.params.as ?? (nodes().length > NODES_A_PAGE ? "heat" : "nodes")) === "heat";
  let cards, jobs;

  /** The index of the first node in detail: on the page of the chosen one. */
  function first() {
    const index = nodes().findIndex((node) => node.name === page.route.params.node);
    return index < 0 ? 0 : index - (index % NODES_A_PAGE);
  }

  async function load() {
    const { node, instance } = page.route.params;
    const onPage = () => nodes().slice(first(), first() + NODES_A_PAGE);
    const name = isHeat() ? node : onPage().map((each) => each.name);
    const closer = isHeat() && h("button.plain", { onclick: () => go({ node: null }) }, "Close");
    const [details, listed] = await Promise.all([
      name ? get("ui/nodes", { name, instance }) : { nodes: [] },
      readSidebar(page),
    ]);
    cards = details.nodes.map((each) =>
      nodeCard(each, each.holders, [drainButton(page, each), closer]),
    );
    jobs = listed;
  }

  function heatMap() {
    const { total } = page.cluster.layout;
    const { node, by } = page.route.params;
    const shadings = Object.keys(SHADINGS).filter(
      (each) => each !== "gpus" || total.gpus + total.slices,
    );
    const shading = shadings.includes(by) ? by : shadings[0];
    const onkeydown = (event) => event.key === "Escape" && go({ node: null });
    const isUnknown = node && !page.cluster.layout.byName.has(node);
    return [
      choice(
        "Colour by",
        shadings.map((each) => [SHADINGS[each], each === shading, variant({ by: each })]),
      ),
      h(
        "div",
        { key: "heat", onkeydown },
        heat.show(page.cluster, shading, node),
        heatLegend(shading, page.cluster),
        node && h("div.dock", isUnknown ? empty(`There is no node “${node}”.`) : cards.slice(0, 1)),
      ),
    ];
  }

  function nodePages() {
    const step = (index) => nodes()[index] && (() => go({ node: nodes()[index].name }));
    const range = `${number(first() + 1)} to ${number(first() + cards.length)} of ${number(nodes().length)}`;
    const steps = [
      ["Previous", step(first() - NODES_A_PAGE)],
      ["Next", step(first() + NODES_A_PAGE)],
    ];
    const foot = nodes().length > NODES_A_PAGE && pager(range, steps);
    return [null, h("div", h("div.nodes", cards), nodeLegend(), foot)];
  }

  function draw() {
    const [shadings, body] = isHeat() ? heatMap() : nodePages();
    const find = {
      type: "search",
      placeholder: "Find a node",
      "aria-label": "Find a node",
      "aria-keyshortcuts": "/",
      onchange: (event) => go({ node: event.target.value.trim() }),
    };
    const forms = [
      ["Heat map", isHeat(), variant({ as: "heat" })],
      ["In detail", !isHeat(), variant({ as: "nodes" })],
    ];
    const tools = [
      shadings,
      nodes().length > NODES_A_PAGE && h("input", find),
      nodes().length > 1 && choice("Show", forms),
    ];
    return h("div.columns.overview", panel("Nodes", tools, body), sidebar(page, jobs));
  }

  return { title: () => "Map", load, draw, close: () => heat.close() };
}

/** A swatch is filled with the colour of its name, unless its class has a look of its own. */
function key(names, label) {
  const swatch = (name) => h("i.swatch", { class: name, style: `--fill:var(--${name})` });
  return h("li", h("span.swatches", names.split(" ").map(swatch)), label);
}

function heatLegend(shading, { users }) {
  const load = [key("heat-1 heat-2 heat-3 heat-4", "partly in use"), key("heat-5", "full")];
  const named = shading === "user" ? [...new Set(users)].slice(0, USERS_NAMED) : [];
  const user = named.map((name) => h("li", h("i.swatch.held", { style: hueStyle(name) }), name));
  return h(
    "ul.legend",
    key("heat-0", "idle"),
    { user, job: key("held", "by its oldest job") }[shading] ?? load,
    [key("drained", "drained"), key("down", "down")],
    [key("degraded", "a part is out of service"), key("head", "head")],
  );
}

function nodeLegend() {
  return h(
    "ul.legend",
    [key("free", "free"), key("held", "held, with the end of the job’s id")],
    [key("lent", "idle in a nested instance"), key("out", "excluded or out of service")],
  );
}

async function readSidebar({ cluster, route, me }) {
  const list = async (wanted, query) =>
    wanted ? (await get("v1/jobs", { instance: route.params.instance, ...query })).jobs : [];
  const mayMissOwn = cluster.waiting > MOST.waiting && me.role !== "admin";
  const [newest, own, running] = await Promise.all([
    list(cluster.waiting, { state: "pending", limit: MOST.waiting }),
    list(mayMissOwn, { state: "pending", user: me.user, limit: MOST.waiting }),
    list(cluster.running, { state: "running", limit: MOST.running }),
  ]);
  const known = newest.filter((job) => job.id === cluster.next);
  const next = known.length
    ? known
    : await list(cluster.next, { id: cluster.next, state: "pending" });
  const byId = new Map([...next, ...own, ...newest].map((job) => [job.id, job]));
  const waiting = [...byId.values()].slice(0, MOST.waiting);
  return { waiting: waiting.filter(text.isWaiting), running };
}

function sidebar(page, { waiting, running }) {
  const { cluster } = page;
  const section = (title, state, total, items, none) => {
    const all = h("a", { href: link("jobs", { state }) }, `All ${number(total)}`);
    return panel(
      title,
      total > items.length && all,
      items.length ? h("ul.brief", items) : empty(none),
    );
  };
  const waits = waiting.map((job, index) => waitingItem(job, waiting[index - 1], page));
  const runs = running.map((job) => runningItem(job, page.now()));
  return h(
    "aside",
    troubles(cluster),
    section("Waiting", "pending", cluster.waiting, waits, "No job waits."),
    section("Running", "running", cluster.running, runs, "No job runs."),
  );
}

function waitingItem(job, above, page) {
  const estimate = text.estimateOf(job, page.now());
  return h(
    "li",
    { key: job.id },
    headline(job, page.now(), null, job.id === page.cluster.next && h("span.badge.on", "next")),
    job.reason.message === above?.reason.message
      ? h("p.quiet", "For the same reason")
      : h("p.reason", text.reasonOf(job.reason)),
    estimate && h("p.quiet", `It ${estimate}`),
  );
}

function runningItem(job, now) {
  const where = text.placementOf(job.placement);
  return h(
    "li",
    { key: job.id, "data-job": job.id },
    headline(job, now, mark(job.id)),
    h("p.quiet.line", h("span.clipped", where), text.progressOf(job, now)),
  );
}

function headline(job, now, before, after) {
  const name = text.jobLink(job.id, h("bdi.clipped", job.name));
  const user = h("span.user.quiet.clipped", job.user);
  return h("p.line", before, name, after, user, h("span.quiet.last", text.elapsed(job, now)));
}

/** Nodes that are out for the same reason are one entry. */
function troubles({ layout, trouble }) {
  const alike = new Map();
  for (const node of Object.keys(trouble).length ? layout.nodes : []) {
    if (!trouble[node.rank]) continue;
    const [condition, why] = trouble[node.rank];
    const cause = `${condition} ${why}`;
    if (alike.has(cause)) alike.get(cause).others++;
    else alike.set(cause, { name: node.name, others: 0, condition, why });
  }
  const sorted = [...alike.values()].sort(
    (a, b) => WORST_FIRST.indexOf(a.condition) - WORST_FIRST.indexOf(b.condition),
  );
  const items = sorted.slice(0, MOST.troubled).map(({ name, others, condition, why }) => {
    const line = h(
      "p.line",
      h("a", { href: variant({ node: name }) }, name),
      others > 0 && h("span.quiet", `and ${number(others)} more`),
      h("span.badge.last", { class: condition === "down" ? "bad" : "warn" }, condition),
    );
    return h("li", line, h("p.reason", why));
  });
  const more =
    sorted.length > items.length &&
    h("span.quiet", `${number(sorted.length - items.length)} more causes`);
  return items.length > 0 && panel("Out of service", more, h("ul.brief", items));
}
