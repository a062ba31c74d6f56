// A cell for each node, on one canvas that is painted only when something has changed.

import { describeNode } from "./cluster.js";
import { h, render } from "./dom.js";
import { cellAt, layOutHeat, neighbour } from "./heat-layout.js";
import { paintHeat } from "./heat-paint.js";
import { theme } from "./theme.js";
import { showTip } from "./tooltip.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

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
        showTip(
          cell && describeNode(this.#shown.cluster, cell.node).join("\n"),
          event.clientX,
          event.clientY,
        );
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
    const ring = (kind, cell) =>
      cell &&
      h("i.ring", {
        class: kind,
        style: `translate:${cell.x}px ${cell.y}px;width:${this.#layout.side}px`,
      });
    const readout = h("p.readout", { "aria-live": "polite" }, this.#readout);
    render(
      this.#element,
      this.#canvas,
      ring("cursor", this.#cursor),
      ring("opened", this.#openedCell),
      readout,
    );
  }
}
