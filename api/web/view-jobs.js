// The job list, with filters and paging.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, number, span } from "./format.js";
import { jobTable } from "./job-table.js";
import { link, variant } from "./route.js";
import { choice, empty, pager, panel, table } from "./widgets.js";

const PAGE = 50;
const STATES = {
  "": "All",
  active: "Active",
  running: "Running",
  pending: "Waiting",
  inactive: "Ended",
};
const FIELDS = { name: "Name", user: "User", tag: "Tag", id: "Id" };
const FILTERS = ["state", "queue", ...Object.keys(FIELDS)];

export function jobsView(page) {
  let listing, queues;
  const newer = new Map(); // for each cursor, the one that led to it
  const go = (changes) => location.assign(variant({ cursor: null, ...changes }));

  async function load() {
    const { params } = page.route;
    const query = Object.fromEntries(
      [...FILTERS, "cursor", "tree", "instance"].map((name) => [name, params[name]]),
    );
    const asking = get("v1/jobs", { ...query, limit: PAGE }).catch((refusal) => {
      if (refusal.status !== 422) throw refusal;
      return { jobs: [], fault: refusal.message }; // such as an id that is none
    });
    const rules =
      queues?.length === 0 ? { queues } : get("v1/queues", { instance: params.instance });
    [listing, { queues }] = await Promise.all([asking, rules]);
    if (listing.next) newer.set(listing.next, params.cursor);
  }

  function filters(params) {
    const fields = Object.entries(FIELDS).map(([name, label]) =>
      h("input", {
        type: "search",
        placeholder: label,
        "aria-label": label,
        "aria-keyshortcuts": name === "name" && "/",
        value: params[name] ?? "",
        onchange: (event) => go({ [name]: event.target.value.trim() }),
        oninput: (event) => event.target.value || go({ [name]: null }),
      }),
    );
    const states = Object.entries(STATES).map(([state, label]) => [
      label,
      state === (params.state ?? ""),
      variant({ state, cursor: null }),
    ]);
    const tree = {
      type: "checkbox",
      checked: Boolean(params.tree),
      onchange: (event) => go({ tree: event.target.checked }),
    };
    return [choice("State", states), fields, h("label.tick", h("input", tree), "Nested jobs too")];
  }

  function nothing(params) {
    if (listing.fault) return empty(listing.fault);
    if (FILTERS.some((name) => params[name]) || params.cursor) {
      const all = h("a", { href: link("jobs") }, "Show all jobs");
      return empty("No job matches. Names, users and tags must be exact. ", all);
    }
    const submit = h("a", { href: link("submit") }, "Submit one");
    return empty("No jobs yet. ", submit, ", or try ", h("code", "skerry run hostname"), ".");
  }

  function draw() {
    const { params } = page.route;
    const { jobs, next } = listing;
    const steps = [
      ["Newer", params.cursor && (() => go({ cursor: newer.get(params.cursor) }))],
      ["Older", next && (() => go({ cursor: next }))],
    ];
    return [
      queues.length > 0 && queueTable(queues, params.queue),
      panel(
        "Jobs",
        filters(params),
        jobs.length ? jobTable(jobs, page.now()) : nothing(params),
        jobs.length > 0 && pager(`${count(jobs.length, "job")}, newest first`, steps),
      ),
    ];
  }

  return { title: () => "Jobs", load, draw };
}

function queueTable(queues, chosen) {
  const rule = ([name, most]) =>
    name === "duration" ? span(most) : `${(name === "grace" ? span : number)(most)} ${name}`;
  const rules = (amounts) => Object.entries(amounts).map(rule).join(", ") || "—";
  const rows = queues.map((queue) => {
    const isChosen = queue.name === chosen;
    const href = variant({ queue: !isChosen && queue.name, cursor: null });
    const badges = [
      queue.default && h("span.badge", "default"),
      isChosen && h("span.badge.on", "listed below"),
    ];
    return h(
      "tr",
      h("td", h("a", { href, "aria-current": isChosen }, queue.name), " ", badges),
      [number(queue.running), number(queue.waiting)].map((value) => h("td", value)),
      [rules(queue.limits), rules(queue.caps)].map((value) => h("td.quiet", value)),
    );
  });
  const columns = ["Queue", "Running", "Waiting", "Limit on a job", "Cap on all its jobs"];
  return panel("Queues", null, table(columns, rows));
}
