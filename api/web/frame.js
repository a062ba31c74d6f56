// What surrounds every view: the bar at the top, the cluster's totals, and notices.

import { h } from "./dom.js";
import { joined, moment, number } from "./format.js";
import { link } from "./route.js";
import { themeButton } from "./theme.js";
import { brand } from "./widgets.js";

const TABS = { map: "Map", jobs: "Jobs", timeline: "Timeline", submit: "Submit" };
const REHEARSAL = "Some or all of this hardware is simulated.";

export function frame(page, key, content) {
  const lost = `The daemon does not answer; trying again.${page.readAt ? ` This is how things stood at ${moment(page.readAt)}.` : ""}`;
  const skip = () => document.querySelector("main").focus();
  const dismiss = () => Object.assign(page, { notice: null }).redraw();
  return [
    h("button.skip", { onclick: skip }, "Skip to the content"),
    bar(page),
    page.isLost && h("p.banner", { role: "alert" }, lost),
    page.notice &&
      h("p.banner", { role: "alert" }, page.notice, h("button", { onclick: dismiss }, "Dismiss")),
    page.instance && instanceTrail(page.instance),
    page.cluster && totals(page),
    h("main", { key, tabindex: -1, class: page.isLost && "stale" }, content),
  ];
}

function bar(page) {
  const tabs = Object.entries(TABS).map(([view, label], index) => {
    const props = { href: link(view), "aria-current": view === page.route.view && "page" };
    return h("a", { ...props, "aria-keyshortcuts": index + 1 }, label);
  });
  const status = page.isLost ? "Disconnected" : page.readAt ? "Live" : "Connecting";
  return h(
    "header.bar",
    h("a.brand", { href: link("map", { instance: null }) }, brand),
    h("nav", { "aria-label": "Views" }, tabs),
    h(
      "div.tools",
      page.cluster?.rehearsal && h("span.badge.warn", { "data-tip": REHEARSAL }, "Rehearsal"),
      h("span.connection", { role: "status", class: status.toLowerCase() }, status),
      page.me && h("span.quiet", joined([page.me.user, page.me.role !== "user" && page.me.role])),
      h("a.plain", { href: "docs" }, "API"),
      themeButton(),
      h("button.plain", { onclick: () => page.signOut() }, "Sign out"),
    ),
  );
}

function instanceTrail({ path, id, name }) {
  const step = (instance, label) => h("a", { href: link("map", { instance }) }, label);
  const owner = h("a", { href: link(`jobs/${id}`, { instance: null }) }, name, " ", h("code", id));
  return h(
    "nav.trail",
    { "aria-label": "Instances" },
    step(null, "Whole cluster"),
    path.slice(0, -1).map((outer) => step(outer, outer)),
    h("span", "the instance of ", owner),
  );
}

function totals({ cluster, isLost }) {
  const { total, nodes } = cluster.layout;
  const conditions = Object.values(cluster.trouble).map(([condition]) => condition);
  const troubles = ["down", "drained", "degraded"].map((wanted) => {
    const amount = conditions.filter((condition) => condition === wanted).length;
    const tone = wanted === "down" ? "bad" : "warn";
    return amount > 0 && h("span.badge", { class: tone }, `${number(amount)} ${wanted}`);
  });
  const meter = (kind, label) =>
    total[kind] > 0 && gauge(label, cluster.used[kind], cluster.free[kind], total[kind]);
  const jobs = (label, state, amount) =>
    h("a.total", { href: link("jobs", { state }) }, figure(label, amount));
  return h(
    "section.panel.totals",
    { "aria-label": "Totals", class: isLost && "stale" },
    h("div.total", figure("Nodes", nodes.length, troubles)),
    meter("cores", "Cores in use"),
    meter("gpus", "GPUs in use"),
    meter("slices", "MIG slices in use"),
    cluster.pools.map(([type, free, amount, unit]) =>
      gauge(joined([type, unit && `(${unit})`, "in use"], " "), amount - free, free, amount),
    ),
    jobs("Running", "running", cluster.running),
    jobs("Waiting", "pending", cluster.waiting),
  );
}

function figure(label, amount, after) {
  return [h("span.label", label), h("span", h("b", number(amount)), after)];
}

function gauge(label, used, free, total) {
  const out = Math.max(total - used - free, 0);
  const tip = joined([
    `${number(used)} in use`,
    `${number(free)} free`,
    out && `${number(out)} out of service`,
  ]);
  const part = (name, amount) => h(`i.${name}`, { style: `width:${(100 * amount) / total}%` });
  return h(
    "div.total.wide",
    { "data-tip": tip },
    figure(label, used, h("span.quiet", ` of ${number(total)}`)),
    h("span.meter", { role: "img", "aria-label": tip }, part("used", used), part("out", out)),
  );
}
