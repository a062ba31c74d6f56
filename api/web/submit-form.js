// The submit form's fields, and the short form that they stand for.

import { h } from "./dom.js";

const FIELDS = [
  { key: "command", label: "Command", hint: "python train.py --epochs 3", across: 4 },
  { key: "name", label: "Name", hint: "the command’s", across: 2 },
  { key: "cwd", label: "Directory", hint: "your home", across: 2 },
  { key: "tasks", label: "Tasks", hint: "1", isCount: true },
  { key: "nodes", label: "Nodes", hint: "any", isCount: true },
  { key: "duration", label: "Time limit", hint: "such as 30m" },
  { key: "retries", label: "Retries", hint: "0", isCount: true },
  { heading: "For each task" },
  { key: "cores", label: "Cores", hint: "1", isCount: true },
  { key: "memory", label: "Memory", hint: "such as 8GB" },
  { key: "gpus", label: "GPUs", hint: "0", isCount: true, needs: "gpus" },
  { key: "gpu_memory", label: "Or a GPU share", hint: "such as 10GB", needs: "gpus" },
  { key: "mig", label: "MIG slice", hint: "any, or 1g.10gb", needs: "slices" },
  { heading: "When" },
  { key: "dependencies", label: "Dependencies", hint: "such as afterok:ID singleton", across: 2 },
  { key: "queue", label: "Queue", hint: "the default", needs: "queues", across: 2 },
];

/** What is typed wrongly is passed on as it is, for the daemon to say why. */
export function shortForm(values) {
  const job = {};
  for (const { key, isCount } of FIELDS) {
    const typed = values[key]?.trim();
    if (typed) job[key] = isCount && Number.isFinite(Number(typed)) ? Number(typed) : typed;
  }
  if (job.dependencies) job.dependencies = job.dependencies.split(/[\s,]+/).filter(Boolean);
  const program = job.command?.split(/\s/).find((word) => word && !word.includes("="));
  // Without a command yet, it can still be told whether the resources fit.
  return {
    name: program?.split("/").at(-1) || "job",
    ...job,
    command: ["sh", "-c", job.command ?? "true"],
  };
}

export function fieldOf(fault) {
  return FIELDS.find(({ key }) => key && key === fault.pointer.split("/")[1]);
}

/** `offered` says which of the things that fields need are there. */
export function formFields(values, faults, offered, changed) {
  const shown = FIELDS.filter(({ needs, key }) => !needs || offered[needs] || values[key]);
  const items = shown.map((field) => {
    const { heading, key, label, hint, across = 1, isCount } = field;
    if (heading) return h("h3", heading);
    const input = h("input", {
      name: key,
      value: values[key] ?? "",
      placeholder: hint,
      inputmode: isCount && "numeric",
      list: key === "queue" && "queues",
      autocomplete: "off",
      spellcheck: "false",
      "aria-invalid": faults.some((fault) => fieldOf(fault) === field),
      "aria-describedby": "outlook",
      oninput: (event) => changed(key, event.target.value),
    });
    return h("label.field", { key, style: `grid-column:span ${across}` }, h("span", label), input);
  });
  const queues = h(
    "datalist",
    { id: "queues" },
    (offered.queues || []).map((name) => h("option", name)),
  );
  return h("div.fields", items, queues);
}
