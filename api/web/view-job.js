// One job: why it waits or ended, where it is, what it uses and prints, and what is nested in it.

import { ask, get, getText, jobPath, post } from "./api.js";
import { h } from "./dom.js";
import { clock, joined, moment, number, size, span } from "./format.js";
import { jobTable } from "./job-table.js";
import * as text from "./job-text.js";
import { mark } from "./marks.js";
import { nodeCard } from "./node-card.js";
import { PlacementMap } from "./placement.js";
import { link } from "./route.js";
import { choice, confirmed, empty, facts, loading, panel, table } from "./widgets.js";

const MOST_NESTED = 20;
const MOST_FILES = 50;
// A link could not carry the token, so the page holds a file whole before it is saved.
const MOST_SAVED_BYTES = 256 << 20;
const USAGE_MS = 3000;
const MOST_EVENTS = 200;
const POLL_MS = 700;
const KEPT_CHARACTERS = 200_000;
// Terminal escapes would only be clutter here.
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))/g;

export function jobView(page) {
  const { id } = page.route;
  const map = new PlacementMap(page);
  let job, ties, nested, attempts, events, live, closest, kept;
  let stream = "stdout";
  let output = null;
  let isClosed = false;

  async function load() {
    const fresh = await get(jobPath(id));
    const isOpen = page.maySeeInside(fresh);
    const { name, user } = fresh;
    [ties, nested, attempts, events, live, closest, kept] = await Promise.all([
      ties ?? get(`ui/jobs/${fresh.id}/ties`),
      fresh.nested && get("v1/jobs", { instance: fresh.id, tree: true, limit: MOST_NESTED }),
      isOpen && fresh.attempt > (fresh.t_run ? 1 : 0) && get(jobPath(id, "attempts")),
      isOpen && getText(jobPath(id, "eventlog")).then(eventsPanel),
      isOpen && text.isRunning(fresh) ? get(jobPath(id, "processes")) : null,
      text.isWaiting(fresh) && fresh.reason.node && closestPanel(fresh),
      isOpen && fresh.result && (kept || get(jobPath(id, "files"), { limit: MOST_FILES })),
      map.load({ id: fresh.id, name, user, isPast: !text.isRunning(fresh) }, fresh.placement),
    ]);
    job = fresh;
    if (isOpen && job.attempt && !output && !isClosed) follow(stream);
  }

  function follow(wanted) {
    output?.close();
    stream = wanted;
    const isOver = () => Boolean(job.result || job[`${wanted}_path`]);
    output = new Output(job.id, stream, isOver, page.redraw);
  }

  async function cancel() {
    const consequence = text.isRunning(job)
      ? "Its tasks get SIGTERM, then SIGKILL."
      : "It will not run.";
    const question = { title: `Cancel ${job.id}?`, yes: "Cancel the job", no: "Keep it" };
    const more = job.nested && "The jobs in its instance are canceled too.";
    if ((await confirmed({ ...question, text: joined([consequence, more], " ") })) !== null)
      change("cancel");
  }

  function change(verb) {
    return page.act(() => post(jobPath(id, verb)));
  }

  function heading() {
    const mayChange = page.mayChange(job) && !job.result;
    const [holding, label] = job.urgency === 0 ? ["release", "Release"] : ["hold", "Hold"];
    const estimate = text.estimateOf(job, page.now());
    const phase = text.phaseOf(job);
    const inside = { href: link("map", { instance: job.id }) };
    const tools = [
      job.nested && job.state === "RUN" && h("a.button", inside, "Open its instance"),
      mayChange && text.isWaiting(job) && h("button", { onclick: () => change(holding) }, label),
      mayChange && h("button.danger", { onclick: cancel }, "Cancel"),
    ];
    const header = h(
      "header",
      job.placement.length > 0 && mark(job.id),
      h("h1.clipped", h("bdi", job.name)),
      h("code.quiet", job.id),
      text.stateOf(phase),
      h("span.quiet", text.elapsed(job, page.now())),
      text.progressOf(job, page.now()),
      h("div.tools", tools),
    );
    const when = estimate && h("p.quiet", `It ${estimate}`);
    const why =
      job.reason && h("div.verdict", { class: phase }, h("p", text.reasonOf(job.reason)), when);
    return h("section.panel.job-head", header, why);
  }

  function outputPanel() {
    const none = (why) => panel("Output", null, empty(why));
    if (!page.maySeeInside(job))
      return none(`Only ${job.user} and admins may see its command, output and event log.`);
    if (!output) return none(job.result ? "It never ran." : "It has not started.");
    const show = (name) => () => (follow(name), page.redraw());
    const streams = ["stdout", "stderr"].map((name) => [name, name === stream, show(name)]);
    const cut =
      output.isCut &&
      h("span.quiet", "This is the end of it; ", h("code", `skerry logs ${job.id}`), " has all.");
    return panel("Output", [cut, choice("Stream", streams)], outputBody());
  }

  function outputBody() {
    const path = job[`${stream}_path`];
    if (path) return empty("It goes to ", h("code", path));
    if (!output.isRead) return loading();
    return output.isEmpty
      ? empty(job.result ? `It wrote nothing to ${stream}.` : `Nothing on ${stream} yet.`)
      : output.element;
  }

  function filesPanel() {
    const rows = kept.files.map((file) => {
      const onclick = () => page.act(() => save(job.id, file.path));
      const label = { "aria-label": `Download ${file.path}` };
      const button = file.size <= MOST_SAVED_BYTES && h("button", { onclick, ...label }, "Download");
      const values = [h("code", h("bdi", file.path)), size(file.size), file.node, button];
      const cells = values.map((value) => h("td", value));
      return h("tr", cells);
    });
    const all = ` gets all: ${number(kept.total)}, of ${size(kept.size)}`;
    const hint = h("span.quiet", h("code", `skerry fetch ${job.id}`), all);
    return panel("Kept files", hint, table(["Path", "Size", "Node", "Save"], rows));
  }

  function nestedPanel() {
    const all = h("a", { href: link("jobs", { instance: job.id, tree: true }) }, "All of them");
    const more = job.state === "RUN" ? all : h("span.quiet", `the last ${MOST_NESTED}`);
    const body = nested.jobs.length
      ? jobTable(nested.jobs, page.now())
      : empty("No job has been submitted to its instance.");
    return panel("Nested jobs", nested.next && more, body);
  }

  function draw() {
    const where = text.placementOf(job.placement);
    const main = [
      job.placement.length > 0 && panel("Placement", h("span.quiet", where), map.draw()),
      closest,
      nested && nestedPanel(),
      attempts && attemptsPanel(attempts.attempts),
      kept?.total > 0 && filesPanel(),
      outputPanel(),
    ];
    const side = [detailsPanel(job, ties), job.t_run && usagePanel(job, live), events];
    return [heading(), h("div.columns.job", h("div", main), h("aside", side))];
  }

  function close() {
    isClosed = true;
    output?.close();
    map.close();
  }

  return { title: () => job.name, load, draw, close, idleMs: () => (live ? USAGE_MS : undefined) };
}

async function save(id, path) {
  const names = path.split("/");
  const reply = await ask(jobPath(id, "files", ...names.map(encodeURIComponent)), { signal: null });
  // Its type is the reply's, application/octet-stream, so no browser shows it as a page.
  const href = URL.createObjectURL(await reply.blob());
  Object.assign(document.createElement("a"), { href, download: names.at(-1) }).click();
  URL.revokeObjectURL(href);
}

/** The node that a waiting job's reason speaks of, with the jobs that are in its way. */
async function closestPanel({ reason, instance }) {
  const { nodes } = await get("ui/nodes", { name: reason.node, instance }).catch((refusal) => {
    if (refusal.isOutage) throw refusal;
    return { nodes: [] }; // Its instance has just ended, or is not this token's.
  });
  const cards = nodes.map((node) => nodeCard(node, node.holders));
  return cards.length > 0 && panel("The node that comes closest", null, h("div.nodes", cards));
}

function detailsPanel(job, ties) {
  const filter = (name, value) => h("a", { href: link("jobs", { [name]: value }) }, value);
  const list = (items) => items.length > 0 && h("div.wraps", items);
  const dependencies = ties.dependencies.map(({ scheme, job: other, time }) =>
    h("span", scheme, " ", other && text.jobLink(other), time && moment(time)),
  );
  if (ties.more_dependencies)
    dependencies.push(h("span.quiet", `and ${number(ties.more_dependencies)} more`));
  const ports = Object.entries(job.ports).map(([name, { node, port }]) =>
    h("span", `${name} at `, h("code", `${node}:${port}`)),
  );
  const rows = [
    ["Command", job.command && h("code.command", job.command.map(quoted).join(" "))],
    ["Ports", list(ports)],
    ["User", filter("user", job.user)],
    ["Queue", job.queue && filter("queue", job.queue)],
    ["Tags", list(job.tags.map((tag) => filter("tag", tag)))],
    ["In the instance of", job.instance && text.jobLink(job.instance)],
    ["Depends on", list(dependencies)],
    ["Starts with", list(ties.group.filter((id) => id !== job.id).map((id) => text.jobLink(id)))],
    ["Urgency", job.urgency],
    ["Time limit", job.duration ? span(job.duration) : "none"],
    ["Submitted", moment(job.t_submit)],
    ["Started", job.t_run && `${moment(job.t_run)}, after ${span(job.t_run - job.t_submit)}`],
    ["Must end by", text.isRunning(job) && job.expiration && moment(job.expiration)],
    ["Ended", job.t_inactive && moment(job.t_inactive)],
    ["Exit code", job.exit_code],
    ["Tasks", job.ntasks],
  ];
  const warnings = job.warnings.map((warning) => h("li.why", warning));
  return panel("Details", null, facts(rows), h("ul.notes", warnings));
}

function usagePanel(job, live) {
  const usage = live?.usage ?? job.usage;
  const known = (value, format) => value !== null && format(value);
  const rows = [
    ["CPU time", known(usage.cpu_seconds, span)],
    ["Peak memory", known(usage.peak_memory, size)],
    ["GPU utilisation", known(usage.gpu_utilisation, (percent) => `${Math.round(percent)}%`)],
    ["Peak GPU memory", known(usage.peak_gpu_memory, size)],
  ];
  const processes = (live?.processes ?? []).slice(0, 20).map((process) => {
    const gpus = process.gpus?.map((gpu) =>
      joined([gpu.id, gpu.memory && `(${size(gpu.memory)})`], " "),
    );
    const values = [process.command, process.pid, process.node, process.cpus, gpus?.join(", ")];
    const cells = values.map((value) => h("td", value));
    return h("tr", cells);
  });
  return panel(
    "Usage",
    null,
    rows.some(([, value]) => value)
      ? facts(rows)
      : empty(job.result ? "Nothing was measured." : "Nothing has been measured yet."),
    processes.length > 0 && table(["Process", "Pid", "Node", "CPUs", "GPUs"], processes),
  );
}

function attemptsPanel(attempts) {
  const rows = attempts.map((each) =>
    h(
      "tr",
      h("td", each.attempt),
      h("td", text.stateOf(each.result?.toLowerCase() ?? "running")),
      h("td.quiet", moment(each.t_run)),
      h("td", each.t_end && span(each.t_end - each.t_run)),
      h("td", text.whereabouts(each.placement)),
      h("td.account", each.reason && text.reasonOf(each.reason)),
    ),
  );
  const columns = ["Attempt", "Result", "Started", "Ran for", "Where", "Why it ended"];
  return panel("Attempts", null, table(columns, rows));
}

function eventsPanel(log) {
  const lines = log.trim().split("\n");
  const rows = lines.slice(-MOST_EVENTS).map((line) => {
    const { timestamp, name, context = {} } = JSON.parse(line);
    const details = Object.entries(context).map(
      ([key, value]) => `${key}=${JSON.stringify(value)}`,
    );
    return h(
      "li",
      h("span.quiet", { "data-tip": new Date(timestamp * 1000).toISOString() }, clock(timestamp)),
      h("b", name),
      h("code.quiet", details.join(" ")),
    );
  });
  const cut = lines.length > MOST_EVENTS && h("span.quiet", `the last ${MOST_EVENTS}`);
  return panel("Event log", cut, h("ol.events", rows));
}

function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** The end of a job's output, growing while the job runs. */
class Output {
  element = Object.assign(document.createElement("pre"), {
    className: "output",
    tabIndex: 0,
    ariaLabel: "Output",
  });
  isCut = false;
  isRead = false;
  #text = "";
  #offset = 0;
  #decoder = new TextDecoder();
  #isClosed = false;

  /** It reads until `isOver()`, and once more. */
  constructor(id, stream, isOver, changed) {
    this.#follow(`ui/jobs/${id}/tail`, stream, isOver, changed);
  }

  get isEmpty() {
    return !this.#text;
  }

  close() {
    this.#isClosed = true;
  }

  async #follow(path, stream, isOver, changed) {
    while (!this.#isClosed) {
      const isLast = isOver();
      try {
        if (!document.hidden) {
          await this.#read(path, stream, changed);
          if (isLast) return;
        }
      } catch {} // An outage is the page's to report; we try again.
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  async #read(path, stream, changed) {
    const reply = await ask(path, { query: { stream, after: this.#offset } });
    const bytes = await reply.arrayBuffer();
    if (this.#isClosed || (this.isRead && !bytes.byteLength)) return;
    const offset = Number(reply.headers.get("X-Offset"));
    const hasSkipped = offset > this.#offset;
    const whole = (hasSkipped ? "" : this.#text) + this.#decoder.decode(bytes, { stream: true });
    this.#text = whole.slice(-KEPT_CHARACTERS);
    this.#offset = offset + bytes.byteLength;
    this.isCut ||= hasSkipped || whole.length > KEPT_CHARACTERS;
    this.isRead = true;
    const { scrollHeight, scrollTop, clientHeight } = this.element;
    this.#show(asOnATerminal(this.#text));
    changed();
    if (scrollHeight - scrollTop - clientHeight < 8)
      this.element.scrollTop = this.element.scrollHeight;
  }

  /** Appending keeps what the user has selected. */
  #show(shown) {
    const node = this.element.firstChild ?? this.element.appendChild(new Text());
    if (shown.startsWith(node.data)) node.appendData(shown.slice(node.length));
    else node.data = shown;
  }
}

/** A progress bar that rewrites its line leaves only its last state. */
function asOnATerminal(written) {
  const lines = written.replace(ESCAPES, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}
