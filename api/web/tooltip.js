// Shows `data-tip` under the pointer or the focus, and lights up all that is one `data-job`.

const GAP = 14;
const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });
let litJob = null;

export function showTip(text, x, y) {
  tip.hidden = !text;
  if (!text) return;
  if (tip.textContent !== text) tip.textContent = text;
  // In percentages of its own size, which to measure would cost a layout at every move.
  const left = `max(0px, min(${x + GAP}px, 100vw - 100% - ${GAP}px))`;
  const top = y < 0.75 * innerHeight ? `${y + GAP}px` : `calc(${y - GAP}px - 100%)`;
  tip.style.translate = `${left} ${top}`;
}

export function installTooltip() {
  tip.role = "tooltip";
  document.body.append(tip);
  addEventListener("pointermove", (event) => point(event.target, event.clientX, event.clientY));
  addEventListener("focusin", ({ target }) => {
    const box = target.getBoundingClientRect();
    if (target.matches(":focus-visible")) point(target, box.left, box.bottom - GAP / 2);
  });
  for (const name of ["hashchange", "scroll", "keydown"]) addEventListener(name, hide, true);
  document.documentElement.addEventListener("pointerleave", hide);
}

function point(target, x, y) {
  if (target instanceof HTMLCanvasElement) return; // It knows best what is where.
  showTip(target.closest?.("[data-tip]")?.dataset.tip, x, y);
  light(target.closest?.("[data-job]")?.dataset.job);
}

function hide() {
  showTip(null);
  light(undefined);
}

function light(job) {
  if (job === litJob) return;
  litJob = job;
  for (const each of document.querySelectorAll("[data-job]")) {
    each.toggleAttribute("data-lit", each.dataset.job === job);
  }
}
