// A text area with line numbers, which marks the lines that are at fault.

import { h } from "./dom.js";

const MOST_NUMBERED = 2000;

export function editor(text, faults, changed) {
  const atFault = new Set(faults.map((fault) => fault.line));
  const lines = text.split("\n").length;
  const numbers = Array.from({ length: Math.min(lines, MOST_NUMBERED) }, (_, index) =>
    h("li", { class: atFault.has(index + 1) && "at-fault" }, index + 1),
  );
  const area = h("textarea", {
    id: "jobspec",
    value: text,
    rows: Math.max(lines + 1, 18),
    wrap: "off",
    spellcheck: "false",
    placeholder: "A Flux jobspec or its short form, in YAML or JSON",
    "aria-label": "Jobspec",
    "aria-invalid": faults.length > 0,
    "aria-describedby": "outlook",
    oninput: (event) => changed(event.target.value),
  });
  return h("div.editor", h("ol", { "aria-hidden": true }, numbers), area);
}

export function selectLine(line) {
  const area = document.getElementById("jobspec");
  const lines = area.value.split("\n").slice(0, line);
  const end = lines.join("\n").length;
  area.focus();
  area.setSelectionRange(end - lines.at(-1).trimStart().length, end);
}

/** JSON's values as block YAML, with quotes wherever a string could be read as anything else. */
export function asYaml(value, indent = "") {
  const isBlock = (item) =>
    item &&
    typeof item === "object" &&
    Object.values(item).some((each) => !Array.isArray(item) || typeof each === "object");
  const plain = (item) =>
    /^[a-z_][\w-]*$/i.test(item) &&
    !/^(y|n|yes|no|on|off|true|false|null)$/i.test(item) &&
    typeof item === "string"
      ? item
      : JSON.stringify(item);
  const inline = (item) => (Array.isArray(item) ? `[${item.map(plain).join(", ")}]` : plain(item));
  const deeper = `${indent}  `;
  const lines = Object.entries(value).map(([key, item]) => {
    if (Array.isArray(value))
      return `${indent}- ${isBlock(item) ? asYaml(item, deeper).trimStart() : inline(item)}`;
    return `${indent}${plain(key)}:${isBlock(item) ? `\n${asYaml(item, deeper)}` : ` ${inline(item)}`}`;
  });
  return lines.join("\n");
}
