// Keys that work everywhere: a digit for each view, and "/" for its search field.

export function installKeys() {
  addEventListener("keydown", (event) => {
    const isTaken = event.target.closest?.("input, textarea, select, dialog");
    if (isTaken || event.ctrlKey || event.metaKey || event.altKey) return;
    const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
    if (!target) return;
    event.preventDefault();
    target.focus();
    target.click();
  });
}
