// A node as it is wired, with each core, GPU, slice and share marked by the job that holds it.
//
// A holder is a part of a placement (`cpus`, `gpus`, `mig`) with its job's `id`, `name` and `user`.
// Of two that hold the same, the later is in the earlier's instance, and is the one shown.

import { h } from "./dom.js";
import { ids, joined, number, size } from "./format.js";
import { hueStyle, initials } from "./marks.js";
import { layOut } from "./node-layout.js";
import { link } from "./route.js";

const LETTER_WIDTH = 5.9;
const OUT_OF_SERVICE = ["drained", "down", "busy"];
const MOST_LABELLED = 6;

/** The drawing and its natural width. */
export function nodeDiagram(node, holders) {
  const { sockets, gpus, wires, width, height } = layOut(node);
  const [links, linksHeight] = linksBelow(gpus, height);
  const byCpu = new Map(holders.flatMap((holder) => ids(holder.cpus).map((cpu) => [cpu, holder])));
  const usable = new Set(ids(node.cpus));
  const drawCore = (core) => {
    const lost =
      !usable.has(core.cpu) && node.excluded.find((each) => ids(each.cpus).includes(core.cpu));
    const why = lost
      ? `excluded: ${lost.why}`
      : node.state !== "up" && `${node.state}: ${node.reason}`;
    const holder = byCpu.get(core.cpu);
    const text = holder ? initials(holder.id) : !why && core.id;
    const about = `Core ${core.id} · CPUs ${core.cpus}`;
    return part("core", core, { holder, why, about }, label(core, text));
  };
  const drawing = h(
    "svg.diagram",
    {
      viewBox: `-1 -1 ${width + 2} ${height + linksHeight + 2}`,
      role: "img",
      "aria-label": `How ${node.name} is wired`,
    },
    sockets.map((socket) => drawSocket(socket, drawCore)),
    wires.map(drawWire),
    links,
    gpus.map((box) => drawGpu(box, node, holders)),
  );
  return [drawing, width];
}

function drawSocket(socket, drawCore) {
  const frame = (kind, box, title, memory) => [
    h("rect", { class: kind, ...bounds(box), rx: 5 }),
    h("text.title", { x: box.x + 8, y: box.y + 14 }, title),
    memory > 0 && h("text.title.end", { x: box.x + box.width - 8, y: box.y + 14 }, size(memory)),
  ];
  const name = `Socket ${socket.id}`;
  const [only, second] = socket.domains;
  return [
    second
      ? [
          frame("socket", socket, name),
          socket.domains.map((each) => frame("numa", each, `NUMA ${each.id}`, each.memory)),
        ]
      : frame("socket", socket, `${name} · NUMA ${only.id}`, only.memory),
    socket.domains.map((domain) => domain.cores.map(drawCore)),
  ];
}

function drawWire({ path, x, y, bridge }) {
  const box = { x: x - 5, y: y - 2.5, width: 10, height: 5, rx: 1.5 };
  return [
    h("path.wire", { d: path }),
    bridge && h("rect.bridge", { ...box, "data-tip": `PCI bridge ${bridge}` }),
  ];
}

function drawGpu(box, node, holders) {
  const { gpu } = box;
  const summary = joined([`GPU ${gpu.id}`, gpu.model, gpu.memory && size(gpu.memory)]);
  const about = joined([summary, gpu.pci_bus_id, gpu.uuid], "\n");
  const why = outage(gpu, node);
  const users = holders.flatMap((holder) =>
    holder.gpus.filter((each) => each.id === gpu.id).map(({ share }) => ({ holder, share })),
  );
  const whole = users.findLast(
    (user) => !user.share && user.holder.depth === users.at(-1).holder.depth,
  );
  const pieces = gpu.mig_mode ? slicesOf(box, node, holders) : whole ? [] : sharesOf(gpu, users);
  const isWide = box.width > 80;
  const memory = gpu.mig_mode ? "MIG" : gpu.memory && size(gpu.memory);
  const title = [
    h("text.name", { x: box.x + 6, y: box.y + 14 }, box.width > 50 ? `GPU ${gpu.id}` : gpu.id),
    isWide && h("text.title.end", { x: box.x + box.width - 6, y: box.y + 14 }, memory),
  ];
  if (pieces.length) return [part("gpu divided", box, { why, about }, title), divide(box, pieces)];
  const holder = whole?.holder;
  const idle = why ? gpu.state : gpu.mig_mode ? "no slices" : node.isPast ? "" : "free";
  const text = holder ? joined([initials(holder.id), isWide && holder.name], " ") : idle;
  const corner = { x: box.x + 6, y: box.y + box.height - 10 };
  const below = h("text.user", corner, clipped(text, box.width - 10));
  const tip = joined([about, !why && gpu.reason], "\n");
  return part("gpu", box, { holder, why, about: tip }, title, below);
}

function slicesOf({ slices }, node, holders) {
  return slices.map((slice) => ({
    weight: Number(/(\d+)g/.exec(slice.profile)?.[1] ?? 1),
    text: slice.profile,
    about: `MIG slice ${slice.profile}\n${slice.uuid}`,
    why: outage(slice, node),
    holder: holders.findLast((holder) => holder.mig.some((each) => each.uuid === slice.uuid)),
  }));
}

/** The innermost shares; what is left belongs to the job around them, if it has the whole GPU. */
function sharesOf(gpu, users) {
  const top = Math.min(...users.filter((user) => user.share).map((user) => user.holder.depth));
  const shares = users.filter((user) => user.share && user.holder.depth === top);
  const left = shares.reduce((rest, user) => rest - user.share, gpu.memory);
  const rest = { holder: users.findLast((user) => !user.share)?.holder, share: left };
  return [...shares, ...(shares.length && left > 0 ? [rest] : [])].map(({ holder, share }) => ({
    weight: share,
    text: holder ? size(share) : `${size(share)} free`,
    about: `${size(share)} of GPU ${gpu.id}`,
    holder,
  }));
}

function divide(box, pieces) {
  const unit = (box.width - 6) / pieces.reduce((sum, piece) => sum + piece.weight, 0);
  let x = box.x + 4;
  return pieces.map((piece) => {
    const width = Math.max(piece.weight * unit - 2, 1);
    const own = { x, y: box.y + 20, width, height: box.height - 24 };
    x += piece.weight * unit;
    const tag = piece.holder && initials(piece.holder.id);
    const long = joined([tag, piece.text], " ");
    const short = tag || piece.text.replace(/\.\d+gb.*| free/, "");
    const fitting = [long, short].find((text) => text.length * LETTER_WIDTH <= width);
    return part("piece", own, piece, label(own, fitting));
  });
}

function outage(device, node) {
  return (
    OUT_OF_SERVICE.includes(device.state) && `${device.state}: ${device.reason ?? node.reason}`
  );
}

function part(kind, box, { holder, why, about }, ...inside) {
  const shape = h("rect", { ...bounds(box), rx: kind.startsWith("gpu") ? 5 : 2.5 });
  const props = { "data-tip": joined([about, why, holder && holding(holder)], "\n") };
  if (!holder) return h("g", { ...props, class: [kind, why && "out"] }, shape, inside);
  const { id, nested, isAside, isDraft } = holder;
  props.class = [kind, "held", nested && "lent", isAside && "aside", isDraft && "draft"];
  const own = !isDraft && { href: link(`jobs/${id}`), style: hueStyle(id) };
  return h("a", { ...props, ...own, tabindex: -1, "data-job": id }, shape, inside);
}

function holding({ id, name, user, nested, isDraft }) {
  if (isDraft) return "The new job would get this.";
  return `${name} (${id}), ${user}${nested ? "\nidle within its nested instance" : ""}`;
}

function label(box, text) {
  return h("text.centred", { x: box.x + box.width / 2, y: box.y + box.height / 2 + 3.4 }, text);
}

function clipped(text, width) {
  const letters = [...text];
  const room = Math.floor(width / LETTER_WIDTH);
  return letters.length > room ? `${letters.slice(0, room - 1).join("")}…` : text;
}

function bounds({ x, y, width, height }) {
  return { x, y, width, height };
}

/** The NVLink or xGMI links between the GPUs, drawn below them, and the height that they add. */
function linksBelow(boxes, top) {
  const byId = new Map(boxes.map((box) => [box.gpu.id, box]));
  const links = boxes.flatMap((from) =>
    from.gpu.links
      .filter((each) => each.gpu > from.gpu.id && byId.has(each.gpu))
      .map((each) => ({ from, to: byId.get(each.gpu), bandwidth: each.bandwidth })),
  );
  if (!links.length) return [null, 0];
  const speeds = links.map((each) => each.bandwidth);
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
    const at = { x: (a + b) / 2, y: top + depths[index] + 3 };
    return h(
      "g.link",
      { "data-tip": `${kind} between GPU ${from.gpu.id} and GPU ${to.gpu.id}\n${rate(bandwidth)}` },
      h("path", { d, "stroke-width": 0.6 + (1.6 * bandwidth) / most }),
      links.length <= MOST_LABELLED && h("text.centred", at, `${kind} ${rate(bandwidth)}`),
    );
  });
  return [arcs, Math.max(...depths) + 7];
}

function fabric(boxes, top, text) {
  const left = Math.min(...boxes.map((box) => box.x));
  const right = Math.max(...boxes.map((box) => box.x + box.width));
  return h(
    "g.link.fabric",
    h("path", { d: boxes.map((box) => `M${middle(box)} ${top}v10`).join(""), "stroke-width": 2 }),
    h("rect", { x: left, y: top + 10, width: right - left, height: 17, rx: 8.5 }),
    h("text.centred", { x: (left + right) / 2, y: top + 22 }, text),
  );
}

function middle(box) {
  return box.x + box.width / 2;
}

function rate(megabytes) {
  return `${number(Math.round(megabytes / 1000))} GB/s`;
}
