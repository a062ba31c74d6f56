// The NVLink or xGMI links between a node's GPUs, drawn below them.

import { h } from "./dom.js";
import { number } from "./format.js";

const MOST_LABELLED = 6;

/** The drawing, and the height that it adds. */
export function linksBelow(boxes, top) {
  const byId = new Map(boxes.map((box) => [box.gpu.id, box]));
  const links = boxes.flatMap((from) =>
    from.gpu.links
      .filter((link) => link.gpu > from.gpu.id && byId.has(link.gpu))
      .map((link) => ({ from, to: byId.get(link.gpu), bandwidth: link.bandwidth })),
  );
  if (!links.length) return [null, 0];
  const speeds = links.map((link) => link.bandwidth);
  const [least, most] = [Math.min(...speeds), Math.max(...speeds)];
  const kind = boxes[0].gpu.vendor === "amd" ? "xGMI" : "NVLink";
  const isAllToAll = links.length === (boxes.length * (boxes.length - 1)) / 2;
  if (isAllToAll && boxes.length > (least === most ? 3 : 8)) {
    const speed = least === most ? rate(most) : `${rate(least)} to ${rate(most)}`;
    return [fabric(boxes, top, `${kind} between every pair · ${speed}`), 28];
  }
  const depths = links.map(({ from, to }) => 3 + 1.25 * Math.sqrt(Math.abs(from.x - to.x)));
  const arcs = links.map(({ from, to, bandwidth }, index) => {
    const [a, b, y] = [middle(from), middle(to), top + depths[index] / 0.75];
    const d = `M${a} ${top}C${a} ${y} ${b} ${y} ${b} ${top}`;
    const label = { x: (a + b) / 2, y: top + depths[index] + 3 };
    return h(
      "g.link",
      { "data-tip": `${kind} between GPU ${from.gpu.id} and GPU ${to.gpu.id}\n${rate(bandwidth)}` },
      h("path", { d, "stroke-width": 0.6 + (1.6 * bandwidth) / most }),
      links.length <= MOST_LABELLED && h("text.centred", label, `${kind} ${rate(bandwidth)}`),
    );
  });
  return [arcs, Math.max(...depths) + 7];
}

function fabric(boxes, top, label) {
  const left = Math.min(...boxes.map((box) => box.x));
  const right = Math.max(...boxes.map((box) => box.x + box.width));
  return h(
    "g.link.fabric",
    h("path", { d: boxes.map((box) => `M${middle(box)} ${top}v10`).join(""), "stroke-width": 2 }),
    h("rect", { x: left, y: top + 10, width: right - left, height: 17, rx: 8.5 }),
    h("text.centred", { x: (left + right) / 2, y: top + 22 }, label),
  );
}

function middle(box) {
  return box.x + box.width / 2;
}

function rate(megabytes) {
  return `${number(Math.round(megabytes / 1000))} GB/s`;
}
