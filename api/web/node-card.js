// One node: its state, its diagram, what is excluded from it, and the jobs on it.

import { post } from "./api.js";
import { confirmed } from "./dialog.js";
import { h } from "./dom.js";
import { count, joined, size } from "./format.js";
import { mark } from "./marks.js";
import { nodeDiagram } from "./node-diagram.js";
import { link } from "./route.js";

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
      h("span.quiet.hardware", { "data-tip": joined(hardware) }, joined(hardware)),
      condition === "head" && h("span.quiet", node.reason),
      node.properties.map((property) => h("span.badge", property)),
      h("div.tools", tools),
    ),
    condition !== "head" && node.reason && h("p.why", node.reason),
    !isHead && h("div.scrolls", diagram),
    h(
      "ul.notes",
      node.excluded.map(exclusion),
      node.gpus.map(gpuNote),
      node.warnings.map((text) => h("li.why", text)),
    ),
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
  const onclick = async () => {
    const reason = await confirmed({
      title: `Drain ${node.name}?`,
      text,
      field: "Reason",
      yes: "Drain",
    });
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
  return (
    reason &&
    h("li.why", `GPU ${id}${["drained", "busy"].includes(state) ? ` is ${state}` : ""}: ${reason}`)
  );
}

function holderList(holders) {
  const items = holders.slice(0, MOST_HOLDERS).map((holder) =>
    h(
      "li",
      { key: holder.id, class: holder.isAside && "aside" },
      h(
        "a",
        {
          href: link(`jobs/${holder.id}`),
          "data-job": holder.id,
          "data-tip": joined([holder.name, holder.id, holder.user, `CPUs ${holder.cpus}`]),
        },
        holder.depth > 0 && h("span.quiet", { "aria-label": "nested" }, "↳".repeat(holder.depth)),
        mark(holder.id),
        h("bdi.clipped", holder.name),
      ),
    ),
  );
  const more = holders.length - MOST_HOLDERS;
  return items.length > 0 && h("ul.holders", items, more > 0 && h("li.quiet", `and ${more} more`));
}
