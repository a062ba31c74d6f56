// Small pieces that several views use.

import { h, render } from "./dom.js";

export const brand = [h("img", { src: "web/icon.svg", alt: "" }), "Skerry"];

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
  const items = known.map(([name, value]) => [h("dt", name), h("dd", value)]);
  return h("dl.facts", items);
}

export function table(columns, rows, className) {
  const names = columns.map((name) => h("th", { scope: "col" }, name));
  const head = h("tr", names);
  return h("div.scrolls", h("table", { class: className }, h("thead", head), h("tbody", rows)));
}

/** Each step is `[label, what to do]`, and is disabled if there is nothing to do. */
export function pager(text, steps) {
  const buttons = steps.map(([label, onclick]) =>
    h("button", { disabled: !onclick, onclick }, label),
  );
  return h("footer.pager", h("span.quiet", text), buttons);
}

/** Asks a question. Resolves to null if declined, else to what was typed into its `field`, if any. */
export function confirmed({ title, text, yes, no = "Back", field }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  const onsubmit = (event) => {
    event.preventDefault();
    dialog.close("yes");
  };
  dialog.ariaLabel = title;
  const input = field && h("label.field", h("span", field), h("input", { autocomplete: "off" }));
  const back = h("button", { type: "button", onclick: () => dialog.close() }, no);
  const buttons = h("div.tools", back, h("button.danger", yes));
  render(dialog, h("form", { onsubmit }, h("h2", title), h("p", text), input, buttons));
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      resolve(dialog.returnValue ? (dialog.querySelector("input")?.value ?? "") : null);
      dialog.remove();
    };
  });
}
