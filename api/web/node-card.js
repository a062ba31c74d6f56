// One node: its state, its diagram, what is excluded from it, and the jobs on it.

import { post } from "./api.js";
import { h } from "./dom.js";
import { count, joined, size } from "./format.js";
import { mark } from "./marks.js";
import { nodeDiagram } from "./node-diagram.js";
import { link } from "./route.js";
import { confirmed } from "./widgets.js";

const NOUNS = { core: "core", cpu: "CPU", gpu: "GPU", mig: "MIG slice" };
const MOST_HOLDERS = 12;
const MOST_SWATCHES = 8;

export function nodeCard(node, holders, tools) {
  const [diagram, width] = nodeDiagram(node, holders);
  const isHead = !node.topology.groups.length;
  const condition = node.state === "up" ? isHead && "head" : node.state;
  const models = [...new Set(node.gpus.map((gpu) => gpu.model))];
  const hardware = [
    !isHead && count(node.cores.total, "core"),
    node.memory && size(node.memory),
    ...models.map(
      (model) => `${node.gpus.filter((gpu) => gpu.model === model).length} × ${model ?? "GPU"}`,
    ),
    ...node.pools.map(
      (pool) => `${pool.type} ${pool.free} of ${joined([pool.total, pool.unit], " ")} free`,
    ),
  ];
  const warnings = node.warnings.map((text) => h("li.why", text));
  return h(
    "article.node",
    {
      key: node.name,
      "aria-label": node.name,
      class: condition,
      style: `--width:${Math.max(width, 260)}px;--drawn:${width}px`,
    },
    h(
      "header",
      h("h3", node.name),
      condition &&
        h("span.badge", { class: { down: "bad", drained: "warn" }[condition] }, condition),
      h("span.quiet.clipped.hardware", { "data-tip": joined(hardware) }, joined(hardware)),
      condition === "head" && h("span.quiet", node.reason),
      node.properties.map((property) => h("span.badge", property)),
      h("div.tools", tools),
    ),
    condition !== "head" && node.reason && h("p.why", node.reason),
    !isHead && h("div.scrolls", diagram),
    h("ul.notes", node.excluded.map(exclusion), node.gpus.map(gpuNote), warnings),
    holderList(holders.filter((holder) => !holder.isDraft)),
  );
}

export function drainButton(page, node) {
  if (page.me.role !== "admin" || page.instance || !node.cores.total) return null;
  const path = `v1/nodes/${encodeURIComponent(node.name)}`;
  if (node.state === "drained" || node.gpus.some((gpu) => gpu.state === "drained")) {
    return h("button.plain", { onclick: () => page.act(() => post(`${path}/undrain`)) }, "Undrain");
  }
  const text = "No more jobs will start there. Those that run carry on.";
  const question = { title: `Drain ${node.name}?`, text, field: "Reason", yes: "Drain" };
  const onclick = async () => {
    const reason = await confirmed(question);
    if (reason !== null) page.act(() => post(`${path}/drain`, reason ? { reason } : {}));
  };
  return h("button.plain", { onclick }, "Drain");
}

function exclusion({ resource, count: amount, cpus, devices, why, advice }) {
  const which = cpus ? `CPUs ${cpus}` : devices.join(", ");
  const swatches = Array.from({ length: Math.min(amount, MOST_SWATCHES) }, () => h("i.swatch.out"));
  return h(
    "li.excluded",
    { tabindex: 0, "data-tip": joined([`Excluded: ${why}`, which, advice], "\n") },
    h("span.swatches", swatches),
    `${count(amount, NOUNS[resource])} excluded: ${why}`,
  );
}

function gpuNote({ id, state, reason }) {
  const outage = ["drained", "busy"].includes(state) ? ` is ${state}` : "";
  return reason && h("li.why", `GPU ${id}${outage}: ${reason}`);
}

function holderList(holders) {
  const items = holders.slice(0, MOST_HOLDERS).map(({ id, name, user, cpus, depth, isAside }) => {
    const tip = joined([name, id, user, `CPUs ${cpus}`]);
    const nesting = depth > 0 && h("span.quiet", { "aria-label": "nested" }, "↳".repeat(depth));
    const props = { href: link(`jobs/${id}`), "data-job": id, "data-tip": tip };
    const anchor = h("a", props, nesting, mark(id), h("bdi.clipped", name));
    return h("li", { key: id, class: isAside && "aside" }, anchor);
  });
  const more = holders.length - MOST_HOLDERS;
  return items.length > 0 && h("ul.holders", items, more > 0 && h("li.quiet", `and ${more} more`));
}
