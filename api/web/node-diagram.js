// A node as it is wired, with each core, GPU, slice and share marked by the job that holds it.
//
// A holder is a part of a placement (`cpus`, `gpus`, `mig`) with its job's `id`, `name` and `user`.
// Of two that hold the same, the later is in the earlier's instance, and is the one shown.

import { h } from "./dom.js";
import { joined, size } from "./format.js";
import { ids } from "./idset.js";
import { hueStyle, initials } from "./marks.js";
import { layOut } from "./node-layout.js";
import { linksBelow } from "./node-links.js";
import { link } from "./route.js";

const LETTER_WIDTH = 5.9;
const OUT_OF_SERVICE = ["drained", "down", "busy"];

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
    return part(
      "core",
      core,
      { holder, why, about: `Core ${core.id} · CPUs ${core.cpus}` },
      label(core, text),
    );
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
  const about = joined(
    [
      joined([`GPU ${gpu.id}`, gpu.model, gpu.memory && size(gpu.memory)]),
      gpu.pci_bus_id,
      gpu.uuid,
    ],
    "\n",
  );
  const why = outage(gpu, node);
  const users = holders.flatMap((holder) =>
    holder.gpus.filter((each) => each.id === gpu.id).map(({ share }) => ({ holder, share })),
  );
  const whole = users.findLast(
    (user) => !user.share && user.holder.depth === users.at(-1).holder.depth,
  );
  const pieces = gpu.mig_mode ? slicesOf(box, node, holders) : whole ? [] : sharesOf(gpu, users);
  const isWide = box.width > 80;
  const title = [
    h("text.name", { x: box.x + 6, y: box.y + 14 }, box.width > 50 ? `GPU ${gpu.id}` : gpu.id),
    isWide &&
      h(
        "text.title.end",
        { x: box.x + box.width - 6, y: box.y + 14 },
        gpu.mig_mode ? "MIG" : gpu.memory && size(gpu.memory),
      ),
  ];
  if (pieces.length) return [part("gpu divided", box, { why, about }, title), divide(box, pieces)];
  const holder = whole?.holder;
  const idle = why ? gpu.state : gpu.mig_mode ? "no slices" : node.isPast ? "" : "free";
  const text = holder ? joined([initials(holder.id), isWide && holder.name], " ") : idle;
  const below = h(
    "text.user",
    { x: box.x + 6, y: box.y + box.height - 10 },
    clipped(text, box.width - 10),
  );
  return part(
    "gpu",
    box,
    { holder, why, about: joined([about, !why && gpu.reason], "\n") },
    title,
    below,
  );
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
    const own = {
      x,
      y: box.y + 20,
      width: Math.max(piece.weight * unit - 2, 1),
      height: box.height - 24,
    };
    x += piece.weight * unit;
    const tag = piece.holder && initials(piece.holder.id);
    const texts = [
      joined([tag, piece.text], " "),
      tag || piece.text.replace(/\.\d+gb.*| free/, ""),
    ];
    return part(
      "piece",
      own,
      piece,
      label(
        own,
        texts.find((text) => text.length * LETTER_WIDTH <= own.width),
      ),
    );
  });
}

function outage(device, node) {
  return (
    OUT_OF_SERVICE.includes(device.state) && `${device.state}: ${device.reason ?? node.reason}`
  );
}

function part(kind, box, { holder, why, about }, ...inside) {
  const shape = h("rect", { ...bounds(box), rx: kind.startsWith("gpu") ? 5 : 2.5 });
  const props = {
    class: [kind, why && "out"],
    "data-tip": joined([about, why, holder && holding(holder)], "\n"),
  };
  if (!holder) return h("g", props, shape, inside);
  props.class = [
    kind,
    "held",
    holder.nested && "lent",
    holder.isAside && "aside",
    holder.isDraft && "draft",
  ];
  const href = !holder.isDraft && link(`jobs/${holder.id}`);
  const style = holder.isDraft ? null : hueStyle(holder.id);
  return h("a", { ...props, href, tabindex: -1, style, "data-job": holder.id }, shape, inside);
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
