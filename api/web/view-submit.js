// A new job, from a form or as a jobspec. As it is typed, the daemon checks it and tries it for size.

import { get, post, spentMs } from "./api.js";
import { h } from "./dom.js";
import { moment, sentence } from "./format.js";
import { placementOf, reasonOf } from "./job-text.js";
import { PlacementMap } from "./placement.js";
import { link } from "./route.js";
import { choice, empty, panel } from "./widgets.js";

const TYPING_MS = 250;
const COSTLY_MS = 100; // of the daemon's time, as when it must first reserve thousands of nodes
const COSTLY_LASTS_MS = 60_000;
const VERDICTS = {
  fits: ["completed", "It would start now"],
  busy: ["waiting", "It would wait"],
  unsatisfiable: ["failed", "It can never run here"],
  invalid: ["failed", "It is not valid"],
};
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
const MOST_NUMBERED = 2000;

// It outlasts the view, so that a job can be changed a little and submitted again.
const draft = { isText: false, values: {}, text: "", written: "" };

export function submitView(page) {
  const { instance } = page.route.params;
  const map = new PlacementMap(page);
  const body = () => (draft.isText ? draft.text : JSON.stringify(shortForm(draft.values)));
  let outlook, queues, typing;
  let goodUntil = 0;
  let key = newKey(); // so that a second click, or a retry after a lost reply, makes no second job

  async function load() {
    const asked = body();
    if (asked === outlook?.asked && performance.now() < goodUntil) return;
    const spentBefore = spentMs;
    queues ??= (await get("v1/queues", { instance })).queues.map((queue) => queue.name);
    const found = asked.trim() ? await examine(asked, instance) : { errors: [], warnings: [] };
    await map.load({ id: "++", name: "this job", isDraft: true }, found.placement ?? [], instance);
    outlook = { ...found, asked };
    goodUntil = spentMs - spentBefore > COSTLY_MS ? performance.now() + COSTLY_LASTS_MS : 0;
  }

  function change(changes) {
    Object.assign(draft, changes);
    key = newKey();
    clearTimeout(typing);
    typing = setTimeout(page.refresh, TYPING_MS);
    page.redraw();
  }

  /** The editor starts from the form, unless it holds something of the user's own. */
  async function openEditor() {
    if (!draft.isText && [draft.written, ""].includes(draft.text)) {
      const short = shortForm(draft.values);
      const { jobspec } = await post("ui/draft", short);
      draft.text = draft.written = `${asYaml(jobspec ?? short)}\n`;
    }
    change({ isText: true });
  }

  function obstacle() {
    if (page.me.role === "read-only") return "This token is read-only.";
    if (!(draft.isText ? draft.text : draft.values.command)?.trim())
      return `Type a ${draft.isText ? "jobspec" : "command"} first.`;
    const isRefused =
      outlook.asked === body() && ["invalid", "unsatisfiable"].includes(outlook.status);
    return isRefused ? `${VERDICTS[outlook.status][1]}.` : null;
  }

  function onsubmit(event) {
    event.preventDefault();
    if (obstacle()) return;
    page.act(async () => {
      const job = await post("v1/jobs", body(), {
        query: { instance },
        headers: { "Idempotency-Key": key },
      });
      location.assign(link(`jobs/${job.id}`));
    });
  }

  function draw() {
    const offered = { ...page.cluster.layout.total, queues: queues.length > 0 && queues };
    const fields = draft.isText
      ? editor(draft.text, outlook.errors, (text) => change({ text }))
      : formFields(draft.values, outlook.errors, offered, (name, value) =>
          change({ values: { ...draft.values, [name]: value } }),
        );
    const forms = [
      ["Form", !draft.isText, () => change({ isText: false })],
      ["Jobspec", draft.isText, () => page.act(openEditor)],
    ];
    const onkeydown = (event) =>
      event.key === "Enter" && (event.ctrlKey || event.metaKey) && onsubmit(event);
    const hint = obstacle() ?? (draft.isText ? "Ctrl+Enter submits." : "The command is run by sh.");
    const foot = h(
      "footer.pager",
      h("span.quiet", hint),
      h("button.primary", { disabled: Boolean(obstacle()) }, "Submit"),
    );
    const form = h("form", { onsubmit, onkeydown }, fields, foot);
    const status = h("div", { id: "outlook", role: "status" }, verdict(outlook));
    return h(
      "div.columns.submit",
      panel("New job", choice("Write it as", forms), form),
      panel("Would it fit?", null, status, outlook.placement && map.draw()),
    );
  }

  return { title: () => "Submit", load, draw, close: () => map.close() };
}

async function examine(text, instance) {
  let read = { errors: [], warnings: [] };
  try {
    read = await post("ui/draft", text);
    if (!read.jobspec) return { ...read, status: "invalid" };
    const fit = await post("v1/fit", { jobspecs: [read.jobspec] }, { query: { instance } });
    return { ...read, ...fit.results[0] };
  } catch (refusal) {
    if (refusal.status !== 422 && refusal.status !== 413) throw refusal;
    const faults = refusal.problem.errors ?? [{ pointer: "", message: refusal.message }];
    const within = (fault) => ({ ...fault, pointer: fault.pointer.replace("/jobspecs/0", "") });
    return { ...read, status: "invalid", errors: faults.map(within) };
  }
}

function verdict({ status, placement, reason, errors, warnings }) {
  if (!status) return empty("Type a jobspec to see.");
  const [phase, title] = VERDICTS[status];
  return h(
    "div.verdict",
    { class: phase },
    h("p", h("b.state", { class: phase }, title)),
    placement && h("p", placementOf(placement)),
    reason && h("p", reasonOf(reason)),
    reason?.estimated_start && h("p.quiet", `It should start by ${moment(reason.estimated_start)}`),
    errors.map((fault) => h("p", place(fault), fault.message)),
    warnings.map((fault) => h("p.why", place(fault), sentence(fault.message))),
  );
}

function place(fault) {
  if (!draft.isText) return fieldOf(fault) && h("b", `${fieldOf(fault).label}: `);
  const line =
    fault.line && h("button.link", { onclick: () => selectLine(fault.line) }, `Line ${fault.line}`);
  return [line, line && " ", fault.pointer && [h("code", fault.pointer), ": "]];
}

function newKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-"); // randomUUID needs HTTPS
}

/** What is typed wrongly is passed on as it is, for the daemon to say why. */
function shortForm(values) {
  const job = {};
  for (const { key, isCount } of FIELDS) {
    const typed = values[key]?.trim();
    if (typed) job[key] = isCount && Number.isFinite(Number(typed)) ? Number(typed) : typed;
  }
  if (job.dependencies) job.dependencies = job.dependencies.split(/[\s,]+/).filter(Boolean);
  const program = job.command?.split(/\s/).find((word) => word && !word.includes("="));
  const name = program?.split("/").at(-1) || "job";
  // Without a command yet, it can still be told whether the resources fit.
  return { name, ...job, command: ["sh", "-c", job.command ?? "true"] };
}

function fieldOf(fault) {
  return FIELDS.find(({ key }) => key && key === fault.pointer.split("/")[1]);
}

/** `offered` says which of the things that fields need are there. */
function formFields(values, faults, offered, changed) {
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
  const queues = (offered.queues || []).map((name) => h("option", name));
  return h("div.fields", items, h("datalist", { id: "queues" }, queues));
}

/** A text area with line numbers, which marks the lines that are at fault. */
function editor(text, faults, changed) {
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

function selectLine(line) {
  const area = document.getElementById("jobspec");
  const lines = area.value.split("\n").slice(0, line);
  const end = lines.join("\n").length;
  area.focus();
  area.setSelectionRange(end - lines.at(-1).trimStart().length, end);
}

/** JSON's values as block YAML, with quotes wherever a string could be read as anything else. */
function asYaml(value, indent = "") {
  const isBlock = (item) =>
    item &&
    typeof item === "object" &&
    Object.values(item).some((each) => !Array.isArray(item) || typeof each === "object");
  const isWord = (item) => /^(?!(y|n|yes|no|on|off|true|false|null)$)[a-z_][\w-]*$/i.test(item);
  const plain = (item) => (typeof item === "string" && isWord(item) ? item : JSON.stringify(item));
  const inline = (item) => (Array.isArray(item) ? `[${item.map(plain).join(", ")}]` : plain(item));
  const deeper = `${indent}  `;
  const lines = Object.entries(value).map(([key, item]) => {
    if (Array.isArray(value))
      return `${indent}- ${isBlock(item) ? asYaml(item, deeper).trimStart() : inline(item)}`;
    return `${indent}${plain(key)}:${isBlock(item) ? `\n${asYaml(item, deeper)}` : ` ${inline(item)}`}`;
  });
  return lines.join("\n");
}
