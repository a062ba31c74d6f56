// A cell for each node, on one canvas that is painted only when something has changed.
// Cells are in blocks, one for each rack or run of ranks. Load is a matter of lightness and
// trouble of shape, so neither needs colour.

import { conditionOf, describeNode } from "./cluster.js";
import { h, render } from "./dom.js";
import { HUES, toneOf } from "./marks.js";
import { theme } from "./theme.js";
import { showTip } from "./tooltip.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const PITCHES = [28, 22, 18, 15, 13, 11, 10, 9, 8, 7, 6];
const LABEL = 16;
const GAP = 12;
const LEAST_RACK = 4; // nodes, on average; smaller racks would be all label
const LEAST_BLOCK_WIDTH = 64;
const STEPS = 5;
const SIGN_COLOURS = { down: "on-down", drained: "on-drained", degraded: "warn", head: "quiet" };

export class HeatMap {
  #element = Object.assign(document.createElement("div"), { className: "heat" });
  #canvas = document.createElement("canvas");
  #resizes = new ResizeObserver(() => requestAnimationFrame(() => this.#update()));
  #height;
  #shown = null;
  #painted = [];
  #layout = null;
  #cursor = null;
  #openedCell = null;
  #readout = "Choose a node to open it.";

  /** It tries to stay within `height`. `open` is called with the name of a node that is chosen. */
  constructor(height, open) {
    this.#height = height;
    const pointed = (event) => cellAt(this.#layout, event.offsetX, event.offsetY);
    Object.assign(this.#canvas, {
      tabIndex: 0,
      role: "application",
      ariaLabel: "Heat map of the nodes. The arrow keys move, and Enter opens a node.",
      onpointermove: (event) => {
        const cell = pointed(event);
        const tip = cell && describeNode(this.#shown.cluster, cell.node).join("\n");
        showTip(tip, event.clientX, event.clientY);
        this.#cursor = cell ?? this.#cursor;
        this.#drawRings();
      },
      onclick: (event) => pointed(event) && open(pointed(event).node.name),
      onfocus: () => this.#moveTo(this.#cursor ?? this.#layout.cells[0]),
      onkeydown: (event) => {
        if (event.key === "Enter") open(this.#cursor.node.name);
        if (!Object.hasOwn(ARROWS, event.key)) return;
        event.preventDefault();
        this.#moveTo(neighbour(this.#layout, this.#cursor, ARROWS[event.key]));
        this.#element.querySelector(".cursor").scrollIntoView({ block: "nearest" });
      },
    });
    this.#resizes.observe(this.#element);
  }

  show(cluster, shading, opened) {
    this.#shown = { cluster, shading, opened };
    this.#update();
    return this.#element;
  }

  close() {
    this.#resizes.disconnect();
  }

  #update() {
    const width = this.#element.clientWidth;
    if (!width || !this.#shown) return;
    const { cluster, shading, opened } = this.#shown;
    const wanted = [cluster.layout, width, cluster, shading, theme(), devicePixelRatio];
    const firstChange = wanted.findIndex((value, index) => value !== this.#painted[index]);
    this.#painted = wanted;
    if (firstChange === 0 || firstChange === 1) {
      this.#layout = layOutHeat(cluster.layout.nodes, width, this.#height);
      this.#cursor = this.#cellOf(this.#cursor?.node.name) ?? this.#layout.cells[0];
    }
    if (firstChange >= 0) paintHeat(this.#canvas, this.#layout, cluster, shading);
    this.#openedCell = this.#cellOf(opened);
    this.#drawRings();
  }

  #cellOf(name) {
    return name && this.#layout.cells.find((cell) => cell.node.name === name);
  }

  #moveTo(cell) {
    this.#cursor = cell;
    this.#readout = describeNode(this.#shown.cluster, cell.node).join(" · ");
    this.#drawRings();
  }

  #drawRings() {
    const ring = (kind, cell) => {
      const style = cell && `translate:${cell.x}px ${cell.y}px;width:${this.#layout.side}px`;
      return cell && h("i.ring", { class: kind, style });
    };
    const rings = [ring("cursor", this.#cursor), ring("opened", this.#openedCell)];
    const readout = h("p.readout.quiet.clipped", { "aria-live": "polite" }, this.#readout);
    render(this.#element, this.#canvas, rings, readout);
  }
}

/** With the largest cells at which it is no higher than `height`, or else the smallest. */
function layOutHeat(nodes, width, height) {
  const groups = racksOf(nodes) ?? runsOf(nodes, nodes.length <= 640 ? 32 : 128);
  let layout;
  for (const pitch of PITCHES) {
    layout = arrange(groups, pitch, width);
    if (layout.height <= height && layout.blockWidth <= width) break;
  }
  return layout;
}

function arrange(groups, pitch, width) {
  const largest = groups.reduce((most, group) => Math.max(most, group.nodes.length), 1);
  const columns = Math.min(largest, largest > 64 ? 16 : largest % 8 && !(largest % 9) ? 9 : 8);
  const blockWidth = Math.max(columns * pitch, LEAST_BLOCK_WIDTH);
  const across = Math.max(Math.floor((width + GAP) / (blockWidth + GAP)), 1);
  const stride =
    groups.length > across && across > 1 ? (width - blockWidth) / (across - 1) : blockWidth + GAP;
  const cells = [];
  const labels = [];
  let [top, height] = [0, 0];
  groups.forEach((group, index) => {
    if (index && index % across === 0) top = height + GAP / 2;
    const left = Math.floor((index % across) * stride);
    labels.push({ text: group.label, x: left, y: top + LABEL - 5, width: blockWidth });
    group.nodes.forEach((node, place) => {
      const y = top + LABEL + Math.floor(place / columns) * pitch;
      cells.push({ node, x: left + (place % columns) * pitch, y });
      height = Math.max(height, y + pitch);
    });
  });
  return { cells, labels, pitch, side: pitch - (pitch > 12 ? 2 : 1), blockWidth, width, height };
}

function cellAt({ cells, pitch }, x, y) {
  return cells.find(
    (cell) => x >= cell.x && x < cell.x + pitch && y >= cell.y && y < cell.y + pitch,
  );
}

/** The nearest cell in that direction, across the gaps between blocks. */
function neighbour({ cells }, from, [dx, dy]) {
  let [best, least] = [from, Infinity];
  for (const cell of cells) {
    const ahead = (cell.x - from.x) * dx + (cell.y - from.y) * dy;
    const distance = ahead + 100 * Math.abs((cell.x - from.x) * dy + (cell.y - from.y) * dx);
    if (ahead > 0 && distance < least) [best, least] = [cell, distance];
  }
  return best;
}

function racksOf(nodes) {
  const racks = new Map();
  for (const node of nodes) {
    if (!racks.has(node.rack))
      racks.set(node.rack, { label: node.rack?.split("/").at(-1) ?? "no rack", nodes: [] });
    racks.get(node.rack).nodes.push(node);
  }
  return racks.size > 1 && racks.size * LEAST_RACK <= nodes.length ? [...racks.values()] : null;
}

function runsOf(nodes, length) {
  return Array.from({ length: Math.ceil(nodes.length / length) }, (_, index) => {
    const run = nodes.slice(index * length, (index + 1) * length);
    return { label: run[0].name, nodes: run };
  });
}

/** `shading` is "cores", "gpus", "job", "user", or a set of the names that are to stand out. */
function paintHeat(canvas, layout, cluster, shading) {
  const { cells, labels, side, width, height } = layout;
  const scale = devicePixelRatio;
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const style = getComputedStyle(document.body);
  const colours = new Map();
  const colour = (name) =>
    colours.get(name) ?? colours.set(name, style.getPropertyValue(`--${name}`)).get(name);
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);

  const byFill = new Map();
  const troubled = [];
  for (const cell of cells) {
    const [condition] = conditionOf(cluster, cell.node);
    if (condition !== "up") troubled.push([cell, condition]);
    const isOut = condition === "down" || condition === "drained";
    const fill =
      isOut && !shading.has?.(cell.node.name) ? condition : fillOf(cell.node, cluster, shading);
    if (!byFill.has(fill)) byFill.set(fill, []);
    byFill.get(fill).push(cell);
  }
  for (const [fill, alike] of byFill) {
    pen.fillStyle =
      typeof fill === "number" ? `oklch(${colour("job-solid")} ${HUES[fill]})` : colour(fill);
    for (const { x, y } of alike) pen.fillRect(x, y, side, side);
  }
  for (const [cell, condition] of troubled) sign(pen, cell, side, condition, colour);
  pen.fillStyle = colour("quiet");
  pen.font = `10px ${style.fontFamily}`;
  for (const label of labels) pen.fillText(label.text, label.x, label.y, label.width);
}

function fillOf(node, cluster, shading) {
  const held = cluster.held.get(node.rank);
  if (shading instanceof Set) return shading.has(node.name) ? "heat-5" : held ? "line" : "heat-0";
  if (!held) return "heat-0";
  if (shading === "job" || shading === "user") return toneOf(held[shading]);
  const share =
    shading === "gpus"
      ? (held.gpus + held.slices) / (node.gpus + node.slices)
      : held.cores / node.cores;
  return `heat-${share >= 1 ? STEPS : Math.ceil((share || 0) * (STEPS - 1))}`;
}

function sign(pen, { x, y }, side, condition, colour) {
  const [near, far] = [side * 0.18, side * 0.82];
  pen.beginPath();
  pen.lineWidth = Math.max(side / 9, 1.4);
  pen.strokeStyle = colour(SIGN_COLOURS[condition]);
  if (condition === "head") {
    pen.moveTo(x + near, y + side / 2);
    pen.lineTo(x + far, y + side / 2);
  } else if (condition === "degraded") {
    pen.arc(x + side / 2, y + side / 2, side / 3.6, 0, 2 * Math.PI);
    pen.fillStyle = colour("panel");
    pen.fill();
  } else {
    pen.moveTo(x + near, y + far);
    pen.lineTo(x + far, y + near);
  }
  if (condition === "down") {
    pen.moveTo(x + near, y + near);
    pen.lineTo(x + far, y + far);
  }
  pen.stroke();
}
