// The first view: the nodes, and beside them what waits and why.

import { get } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { HeatMap } from "./heat-map.js";
import { readSidebar, sidebar } from "./map-sidebar.js";
import { hueStyle } from "./marks.js";
import { drainButton, nodeCard } from "./node-card.js";
import { variant } from "./route.js";
import { choice, empty, pager, panel } from "./widgets.js";

const NODES_A_PAGE = 12;
const AROUND_THE_MAP = 250; // pixels of height
const USERS_NAMED = 8;
const SHADINGS = { gpus: "GPUs", cores: "Cores", job: "Job", user: "User" };

export function mapView(page) {
  const go = (changes) => location.assign(variant(changes));
  const heat = new HeatMap(Math.max(innerHeight - AROUND_THE_MAP, 400), (node) => go({ node }));
  const nodes = () => page.cluster.layout.nodes;
  const isHeat = () =>
    (page.route.params.as ?? (nodes().length > NODES_A_PAGE ? "heat" : "nodes")) === "heat";
  let cards, jobs;

  /** The index of the first node in detail: on the page of the chosen one. */
  function first() {
    const index = Math.max(
      nodes().findIndex((node) => node.name === page.route.params.node),
      0,
    );
    return index - (index % NODES_A_PAGE);
  }

  async function load() {
    const { node, instance } = page.route.params;
    const name = isHeat()
      ? node
      : nodes()
          .slice(first(), first() + NODES_A_PAGE)
          .map((each) => each.name);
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
    return [
      null,
      h(
        "div",
        h("div.nodes", cards),
        nodeLegend(),
        nodes().length > NODES_A_PAGE && pager(range, ...steps),
      ),
    ];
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
    return h("div.overview", panel("Nodes", tools, body), sidebar(page, jobs));
  }

  return { title: () => "Map", load, draw, close: () => heat.close() };
}

function key(swatches, label) {
  return h(
    "li",
    h(
      "span.swatches",
      swatches.split(" ").map((name) => h(`i.swatch.${name}`)),
    ),
    label,
  );
}

function heatLegend(shading, { users }) {
  const load = [key("heat-1 heat-2 heat-3 heat-4", "partly in use"), key("heat-5", "full")];
  const named = shading === "user" ? [...new Set(users)].slice(0, USERS_NAMED) : [];
  const user = named.map((name) => h("li", h("i.swatch.held", { style: hueStyle(name) }), name));
  return h(
    "ul.legend",
    key("heat-0", "idle"),
    { user, job: key("held", "by its oldest job") }[shading] ?? load,
    [
      key("drained", "drained"),
      key("down", "down"),
      key("degraded", "a part is out of service"),
      key("head", "head"),
    ],
  );
}

function nodeLegend() {
  return h(
    "ul.legend",
    [key("free", "free"), key("held", "held, with the end of the job’s id")],
    [key("lent", "idle in a nested instance"), key("out", "excluded or out of service")],
  );
}
