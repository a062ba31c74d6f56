// Shows `data-tip` under the pointer or the focus, and lights up all that is one `data-job`.

const GAP = 14;
const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });
let litJob = null;

export function showTip(text, x, y) {
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  const left = Math.min(x + GAP, innerWidth - tip.offsetWidth - GAP);
  const fitsBelow = y + GAP + tip.offsetHeight < innerHeight;
  tip.style.translate = `${Math.max(left, 0)}px ${fitsBelow ? y + GAP : y - GAP - tip.offsetHeight}px`;
}

export function installTooltip() {
  tip.role = "tooltip";
  document.body.append(tip);
  // While capturing, so that an element's own handler has the last word.
  addEventListener(
    "pointermove",
    (event) => point(event.target, event.clientX, event.clientY),
    true,
  );
  addEventListener("focusin", ({ target }) => {
    const box = target.getBoundingClientRect();
    if (target.matches(":focus-visible")) point(target, box.left, box.bottom - GAP / 2);
  });
  for (const name of ["hashchange", "scroll", "keydown"]) addEventListener(name, hide, true);
  document.documentElement.addEventListener("pointerleave", hide);
}

function point(target, x, y) {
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
