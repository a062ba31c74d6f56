// A new job, from a form or as a jobspec. As it is typed, the daemon checks it and tries it for size.

import { get, post, spentMs } from "./api.js";
import { h } from "./dom.js";
import { joined, moment, sentence } from "./format.js";
import { amounts, reasonOf, whereabouts } from "./job-text.js";
import { PlacementMap } from "./placement.js";
import { link } from "./route.js";
import { asYaml, editor, selectLine } from "./submit-editor.js";
import { fieldOf, formFields, shortForm } from "./submit-form.js";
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
    return h(
      "div.submit",
      panel(
        "New job",
        choice("Write it as", forms),
        h("form", { onsubmit, onkeydown }, fields, foot),
      ),
      panel(
        "Would it fit?",
        null,
        h("div", { id: "outlook", role: "status" }, verdict(outlook)),
        outlook.placement && map.draw(),
      ),
    );
  }

  return { title: () => "Submit", load, draw, close: () => map.close() };
}

async function examine(text, instance) {
  let read = { errors: [], warnings: [] };
  try {
    read = await post("ui/draft", text);
    if (!read.jobspec) return { ...read, status: "invalid" };
    return {
      ...read,
      ...(await post("v1/fit", { jobspecs: [read.jobspec] }, { query: { instance } })).results[0],
    };
  } catch (refusal) {
    if (refusal.status !== 422 && refusal.status !== 413) throw refusal;
    const faults = refusal.problem.errors ?? [{ pointer: "", message: refusal.message }];
    return {
      ...read,
      status: "invalid",
      errors: faults.map((each) => ({ ...each, pointer: each.pointer.replace("/jobspecs/0", "") })),
    };
  }
}

function verdict({ status, placement, reason, errors, warnings }) {
  if (!status) return empty("Type a jobspec to see.");
  const [phase, title] = VERDICTS[status];
  return h(
    "div.verdict",
    { class: phase },
    h("p", h("b.state", { class: phase }, title)),
    placement && h("p", joined([amounts(placement), whereabouts(placement)], " on ")),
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
