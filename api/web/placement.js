// Where one job is, was or would be: its nodes in detail, and among all the others.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { HeatMap } from "./heat-map.js";
import { nodeCard } from "./node-card.js";
import { link } from "./route.js";

const IN_DETAIL = 2;
const HEAT_HEIGHT = 200;

export class PlacementMap {
  #page;
  #heat;
  #cards = [];
  #names = new Set();
  #opened = null;

  constructor(page) {
    this.#page = page;
    this.#heat = new HeatMap(HEAT_HEIGHT, (node) => {
      if (!this.#names.has(node)) return location.assign(link("map", { node }));
      this.#opened = node;
      page.refresh();
    });
  }

  /** `job` has an `id`, a `name` and a `user`, and may have `isDraft` or `isPast`. */
  async load(job, placement, instance) {
    const opened = placement.findIndex((part) => part.node === this.#opened);
    const shown = placement.slice(Math.max(opened, 0)).slice(0, IN_DETAIL);
    const parts = new Map(shown.map((part) => [part.node, part]));
    const nodes = parts.size
      ? (await get("ui/nodes", { name: [...parts.keys()], instance })).nodes
      : [];
    this.#names = new Set(placement.map((part) => part.node));
    this.#cards = nodes.map((node) => {
      const own = { ...parts.get(node.name), ...job, depth: 0 };
      if (job.isPast) return nodeCard({ ...node, isPast: true }, [own]);
      const holders = withOthersAside(node.holders, job.id);
      return nodeCard(node, job.isDraft ? [...holders, own] : holders);
    });
  }

  draw() {
    const more = this.#names.size - this.#cards.length;
    const isWide = this.#names.size > IN_DETAIL;
    const note = isWide
      ? `And ${count(more, "node")} more; choose one above to see it.`
      : `${count(more, "node")} of the job cannot be shown here.`;
    return [
      isWide && this.#heat.show(this.#page.cluster, this.#names, this.#opened),
      h("div.nodes", this.#cards),
      more > 0 && h("p.footnote", note),
    ];
  }

  close() {
    this.#heat.close();
  }
}

/** The job and those in its instance stand out. */
function withOthersAside(holders, id) {
  let within = null;
  return holders.map((holder) => {
    if (within !== null && holder.depth <= within) within = null;
    if (holder.id === id) within = holder.depth;
    return { ...holder, isAside: within === null };
  });
}
