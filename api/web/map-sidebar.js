// Beside the map: nodes that need attention, jobs that wait and why, and jobs that run.

import { get, jobPath } from "./api.js";
import { h } from "./dom.js";
import { joined, number, sentence } from "./format.js";
import * as text from "./job-text.js";
import { mark } from "./marks.js";
import { link, variant } from "./route.js";
import { empty, panel } from "./widgets.js";

const MOST = { waiting: 5, running: 10, troubled: 5 };
const WORST_FIRST = ["down", "degraded", "drained"];

export async function readSidebar({ cluster, route, me }) {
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
  // A list gives up on reasons that take long, and these few are what the view is for.
  const explained = (job) => (job.reason.code === "unexplained" ? get(jobPath(job.id)) : job);
  return { waiting: (await Promise.all(waiting.map(explained))).filter(text.isWaiting), running };
}

export function sidebar(page, { waiting, running }) {
  const { cluster } = page;
  const section = (title, state, total, items, none) =>
    panel(
      title,
      total > items.length && h("a", { href: link("jobs", { state }) }, `All ${number(total)}`),
      items.length ? h("ul.brief", items) : empty(none),
    );
  return h(
    "aside",
    troubles(cluster),
    section(
      "Waiting",
      "pending",
      cluster.waiting,
      waiting.map((job, index) => waitingItem(job, waiting[index - 1], page)),
      "No job waits.",
    ),
    section(
      "Running",
      "running",
      cluster.running,
      running.map((job) => runningItem(job, page.now())),
      "No job runs.",
    ),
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
    estimate && h("p.quiet", sentence(`it ${estimate}`)),
  );
}

function runningItem(job, now) {
  const where = joined([text.amounts(job.placement), text.whereabouts(job.placement)], " on ");
  return h(
    "li",
    { key: job.id, "data-job": job.id },
    headline(job, now, mark(job.id)),
    h("p.quiet.line", h("span.clipped", where), text.progressOf(job, now)),
  );
}

function headline(job, now, before, after) {
  const name = text.jobLink(job.id, h("bdi.clipped", job.name));
  return h(
    "p.line",
    before,
    name,
    after,
    h("span.user.quiet.clipped", job.user),
    h("span.quiet.last", text.elapsed(job, now)),
  );
}

/** Nodes that are out for the same reason are one entry. */
function troubles({ layout, trouble }) {
  const alike = new Map();
  for (const node of Object.keys(trouble).length ? layout.nodes : []) {
    if (!trouble[node.rank]) continue;
    const [condition, why] = trouble[node.rank];
    const key = `${condition} ${why}`;
    if (alike.has(key)) alike.get(key).others++;
    else alike.set(key, { name: node.name, others: 0, condition, why });
  }
  const sorted = [...alike.values()].sort(
    (a, b) => WORST_FIRST.indexOf(a.condition) - WORST_FIRST.indexOf(b.condition),
  );
  const items = sorted
    .slice(0, MOST.troubled)
    .map(({ name, others, condition, why }) =>
      h(
        "li",
        h(
          "p.line",
          h("a", { href: variant({ node: name }) }, name),
          others > 0 && h("span.quiet", `and ${number(others)} more`),
          h("span.badge.last", { class: condition === "down" ? "bad" : "warn" }, condition),
        ),
        h("p.reason", why),
      ),
    );
  const more =
    sorted.length > items.length &&
    h("span.quiet", `${number(sorted.length - items.length)} more causes`);
  return items.length > 0 && panel("Out of service", more, h("ul.brief", items));
}
