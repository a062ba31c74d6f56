// A question that must be answered before something is done.

import { h, render } from "./dom.js";

/** Resolves to null if declined, else to what was typed into the `field`, if there is one. */
export function confirmed({ title, text, yes, no = "Back", field }) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  const onsubmit = (event) => {
    event.preventDefault();
    dialog.close("yes");
  };
  dialog.ariaLabel = title;
  render(
    dialog,
    h(
      "form",
      { onsubmit },
      h("h2", title),
      h("p", text),
      field && h("label.field", h("span", field), h("input", { autocomplete: "off" })),
      h(
        "div.tools",
        h("button", { type: "button", onclick: () => dialog.close() }, no),
        h("button.danger", yes),
      ),
    ),
  );
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      resolve(dialog.returnValue ? (dialog.querySelector("input")?.value ?? "") : null);
      dialog.remove();
    };
  });
}
