// One job: why it waits or ended, where it is, what it uses and prints, and what is nested in it.

import { get, getText, jobPath, post } from "./api.js";
import { confirmed } from "./dialog.js";
import { h } from "./dom.js";
import { joined, sentence } from "./format.js";
import { Output } from "./job-output.js";
import { attemptsPanel, detailsPanel, eventsPanel, usagePanel } from "./job-panels.js";
import { jobTable } from "./job-table.js";
import * as text from "./job-text.js";
import { mark } from "./marks.js";
import { nodeCard } from "./node-card.js";
import { PlacementMap } from "./placement.js";
import { link } from "./route.js";
import { choice, empty, loading, panel } from "./widgets.js";

const MOST_NESTED = 20;
const USAGE_MS = 3000;

export function jobView(page) {
  const { id } = page.route;
  const map = new PlacementMap(page);
  let job, ties, nested, attempts, events, live, closest;
  let stream = "stdout";
  let output = null;
  let isClosed = false;

  async function load() {
    const fresh = await get(jobPath(id));
    const isOpen = page.maySeeInside(fresh);
    const { name, user } = fresh;
    [ties, nested, attempts, events, live, closest] = await Promise.all([
      ties ?? get(`ui/jobs/${fresh.id}/ties`),
      fresh.nested && get("v1/jobs", { instance: fresh.id, tree: true, limit: MOST_NESTED }),
      isOpen && fresh.attempt > (fresh.t_run ? 1 : 0) && get(jobPath(id, "attempts")),
      isOpen && getText(jobPath(id, "eventlog")).then(eventsPanel),
      isOpen && text.isRunning(fresh) ? get(jobPath(id, "processes")) : null,
      text.isWaiting(fresh) && fresh.reason.node && closestPanel(fresh),
      map.load({ id: fresh.id, name, user, isPast: !text.isRunning(fresh) }, fresh.placement),
    ]);
    job = fresh;
    if (isOpen && job.attempt && !output && !isClosed) follow(stream);
  }

  function follow(wanted) {
    output?.close();
    stream = wanted;
    output = new Output(
      job.id,
      stream,
      () => Boolean(job.result || job[`${wanted}_path`]),
      page.redraw,
    );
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
    return h(
      "section.panel.job-head",
      h(
        "header",
        job.placement.length > 0 && mark(job.id),
        h("h1.clipped", h("bdi", job.name)),
        h("code.quiet", job.id),
        text.stateOf(phase),
        h("span.quiet", text.elapsed(job, page.now())),
        text.progressOf(job, page.now()),
        h(
          "div.tools",
          job.nested &&
            job.state === "RUN" &&
            h("a.button", { href: link("map", { instance: job.id }) }, "Open its instance"),
          mayChange &&
            text.isWaiting(job) &&
            h("button", { onclick: () => change(holding) }, label),
          mayChange && h("button.danger", { onclick: cancel }, "Cancel"),
        ),
      ),
      job.reason &&
        h(
          "div.verdict",
          { class: phase },
          h("p", text.reasonOf(job.reason)),
          estimate && h("p.quiet", sentence(`it ${estimate}`)),
        ),
    );
  }

  function outputPanel() {
    if (!page.maySeeInside(job)) {
      return panel(
        "Output",
        null,
        empty(`Only ${job.user} and admins may see its command, output and event log.`),
      );
    }
    if (!output)
      return panel("Output", null, empty(job.result ? "It never ran." : "It has not started."));
    const streams = ["stdout", "stderr"].map((name) => [
      name,
      name === stream,
      () => (follow(name), page.redraw()),
    ]);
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

  function nestedPanel() {
    const all =
      nested.next &&
      job.state === "RUN" &&
      h("a", { href: link("jobs", { instance: job.id, tree: true }) }, "All of them");
    const tools = all || (nested.next && h("span.quiet", `the last ${MOST_NESTED}`));
    return panel(
      "Nested jobs",
      tools,
      nested.jobs.length
        ? jobTable(nested.jobs, page.now())
        : empty("No job has been submitted to its instance."),
    );
  }

  function draw() {
    const where = joined([text.amounts(job.placement), text.whereabouts(job.placement)], " on ");
    const main = [
      job.placement.length > 0 && panel("Placement", h("span.quiet", where), map.draw()),
      closest,
      nested && nestedPanel(),
      attempts && attemptsPanel(attempts.attempts),
      outputPanel(),
    ];
    const side = [detailsPanel(job, ties), job.t_run && usagePanel(job, live), events];
    return [heading(), h("div.job", h("div", main), h("aside", side))];
  }

  function close() {
    isClosed = true;
    output?.close();
    map.close();
  }

  return { title: () => job.name, load, draw, close, idleMs: () => (live ? USAGE_MS : undefined) };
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
