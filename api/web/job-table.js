// Jobs as rows, each with its reason beside it.

import { h } from "./dom.js";
import { moment, span } from "./format.js";
import * as text from "./job-text.js";
import { mark } from "./marks.js";
import { table } from "./widgets.js";

export function jobTable(jobs, now) {
  const hasQueues = jobs.some((job) => job.queue);
  const queue = hasQueues ? ["Queue"] : [];
  const columns = ["Id", "Name", "State", "User", ...queue, "Submitted", "Time", "Where, or why"];
  const rows = jobs.map((job) => {
    const name = [text.isRunning(job) && mark(job.id), h("bdi.clipped", job.name), badges(job)];
    const limit = `${text.isWaiting(job) ? ", asks" : " of"} ${span(job.duration)}`;
    const time = [
      text.elapsed(job, now),
      !job.result && job.duration > 0 && h("span.quiet", limit),
    ];
    return h(
      "tr",
      { key: job.id },
      h("td", text.jobLink(job.id)),
      h("td", h("div.job-name", name)),
      h("td", text.stateOf(text.phaseOf(job))),
      h("td", job.user),
      hasQueues && h("td", job.queue),
      h("td.quiet", moment(job.t_submit)),
      h("td.time", time, text.progressOf(job, now)),
      h("td.account", account(job, now)),
    );
  });
  return table(columns, rows, "jobs");
}

function badges(job) {
  const labels = [
    job.nested && "instance",
    job.instance && "nested",
    job.group && "group",
    job.attempt > 1 && `attempt ${job.attempt}`,
    ...job.tags.slice(0, 2).map((tag) => `#${tag}`),
  ];
  return labels.filter(Boolean).map((label) => h("span.badge.clipped", label));
}

function account(job, now) {
  const estimate = text.estimateOf(job, now);
  if (job.reason) return [text.reasonOf(job.reason), estimate && h("span.quiet", ` · ${estimate}`)];
  return h("span.quiet", text.placementOf(job.placement));
}
