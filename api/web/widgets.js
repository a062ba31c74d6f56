// Small pieces that several views use.

import { h } from "./dom.js";

export function panel(title, tools, ...body) {
  const head = h("header", h("h2", title), h("div.tools", tools));
  return h("section.panel", { "aria-label": title }, head, body);
}

export function empty(...text) {
  return h("p.empty", text);
}

export function loading() {
  return h("p.empty.loading", { role: "status" }, "Loading…");
}

/** Each option is `[label, is chosen, an address or what to do]`. */
export function choice(label, options) {
  const items = options.map(([text, isChosen, action]) =>
    typeof action === "string"
      ? h("a", { href: action, "aria-current": isChosen }, text)
      : h("button", { type: "button", onclick: action, "aria-pressed": String(isChosen) }, text),
  );
  return h("div.choice", { role: "group", "aria-label": label }, items);
}

/** Rows of `[name, value]`; those without a value are left out. */
export function facts(rows) {
  const known = rows.filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    known.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

export function table(columns, rows, className) {
  const head = h(
    "tr",
    columns.map((name) => h("th", { scope: "col" }, name)),
  );
  return h("div.scrolls", h("table", { class: className }, h("thead", head), h("tbody", rows)));
}

export function pager(text, [earlier, earlierAction], [later, laterAction]) {
  const button = (label, onclick) =>
    h("button", { disabled: !onclick, onclick: onclick || null }, label);
  return h(
    "footer.pager",
    h("span.quiet", text),
    button(earlier, earlierAction),
    button(later, laterAction),
  );
}
