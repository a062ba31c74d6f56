// How a job is told from others: by a colour, and without colour by the end of its id.

import { h } from "./dom.js";

export const HUES = [235, 60, 150, 330, 195, 95, 290, 25, 170, 260, 120, 355];
const REMEMBERED = 50_000;
const tones = new Map();
let dealt = 0;

/** An index into HUES. They are dealt in turn, so the first dozen jobs all differ. */
export function toneOf(name) {
  if (!tones.has(name)) {
    if (tones.size >= REMEMBERED) tones.delete(tones.keys().next().value);
    tones.set(name, dealt++ % HUES.length);
  }
  return tones.get(name);
}

export function hueStyle(id) {
  return `--hue:${HUES[toneOf(id)]}`;
}

export function initials(id) {
  return id.slice(-2);
}

export function mark(id) {
  return h("span.mark", { style: hueStyle(id), "aria-hidden": true }, initials(id));
}
