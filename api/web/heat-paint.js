// Painting the heat map. Load is a matter of lightness and trouble of shape, so neither needs colour.

import { conditionOf } from "./cluster.js";
import { HUES, toneOf } from "./marks.js";

const STEPS = 5;
const SIGN_COLOURS = { down: "on-down", drained: "on-drained", degraded: "warn", head: "quiet" };

/** `shading` is "cores", "gpus", "job", "user", or a set of the names that are to stand out. */
export function paintHeat(canvas, layout, cluster, shading) {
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
