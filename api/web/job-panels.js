// The parts of a job's view that only show what was read.

import { h } from "./dom.js";
import { clock, joined, moment, number, size, span } from "./format.js";
import * as text from "./job-text.js";
import { link } from "./route.js";
import { empty, facts, panel, table } from "./widgets.js";

const MOST_EVENTS = 200;

export function detailsPanel(job, ties) {
  const filter = (name, value) => h("a", { href: link("jobs", { [name]: value }) }, value);
  const list = (items) => items.length > 0 && h("div.wraps", items);
  const dependencies = ties.dependencies.map(({ scheme, job: other, time }) =>
    h("span", scheme, " ", other && text.jobLink(other), time && moment(time)),
  );
  if (ties.more_dependencies)
    dependencies.push(h("span.quiet", `and ${number(ties.more_dependencies)} more`));
  const rows = [
    ["Command", job.command && h("code.command", job.command.map(quoted).join(" "))],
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
  return panel(
    "Details",
    null,
    facts(rows),
    h(
      "ul.notes",
      job.warnings.map((warning) => h("li.why", warning)),
    ),
  );
}

export function usagePanel(job, live) {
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
    return h(
      "tr",
      [process.command, process.pid, process.node, process.cpus, gpus?.join(", ")].map((value) =>
        h("td", value),
      ),
    );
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

export function attemptsPanel(attempts) {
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
  return panel(
    "Attempts",
    null,
    table(["Attempt", "Result", "Started", "Ran for", "Where", "Why it ended"], rows),
  );
}

export function eventsPanel(log) {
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
  return panel(
    "Event log",
    lines.length > MOST_EVENTS && h("span.quiet", `the last ${MOST_EVENTS}`),
    h("ol.events", rows),
  );
}

function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}
