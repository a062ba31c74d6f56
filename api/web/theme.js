// Light or dark: as the system has it, until the user chooses.

import { h } from "./dom.js";

const KEY = "skerry theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export function theme() {
  return localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light");
}

export function installTheme(redraw) {
  document.documentElement.dataset.theme = theme();
  system.onchange = () => {
    installTheme(redraw);
    redraw();
  };
}

export function themeButton() {
  const other = theme() === "dark" ? "light" : "dark";
  const onclick = () => {
    if ((other === "dark") === system.matches) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, other);
    system.onchange();
  };
  const label = `Switch to the ${other} theme`;
  return h("button.plain.theme", { onclick, "aria-label": label, "data-tip": label });
}
