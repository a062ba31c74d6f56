// A job's state, size and times, in a few words each.

import { h } from "./dom.js";
import { count, ids, joined, moment, sentence, span } from "./format.js";
import { link } from "./route.js";

const LABELS = {
  waiting: "Waiting",
  held: "Held",
  depend: "Dependent",
  running: "Running",
  cleanup: "Ending",
  completed: "Completed",
  failed: "Failed",
  canceled: "Canceled",
  timeout: "Timed out",
  reserved: "Reserved",
};

export const isWaiting = (job) => job.state === "SCHED" || job.state === "DEPEND";
export const isRunning = (job) => job.state === "RUN" || job.state === "CLEANUP";

export function phaseOf(job) {
  if (job.state === "SCHED") return job.urgency === 0 ? "held" : "waiting";
  return job.state === "RUN" ? "running" : (job.result ?? job.state).toLowerCase();
}

export function phaseLabel(phase) {
  return LABELS[phase] ?? phase;
}

/** A sign and a word, so that it needs no colour. */
export function stateOf(phase) {
  return h("span.state", { class: phase }, phaseLabel(phase));
}

export function jobLink(id, ...text) {
  return h("a", { href: link(`jobs/${id}`), "data-job": id }, text.length ? text : h("code", id));
}

/** Its sentence, with a link for each job that its fields name. */
export function reasonOf({ message, held_by, behind, waiting_for }) {
  const named = [held_by, behind, waiting_for?.map((each) => each.job)].flat();
  const words = sentence(message).split(/\b(f[1-9A-Za-z]+)\b/);
  return words.map((word, index) => (index % 2 && named.includes(word) ? jobLink(word) : word));
}

export function estimateOf(job, now) {
  const start = isWaiting(job) && job.reason?.estimated_start;
  return start
    ? `should start by ${moment(start)}${start > now + 1 ? `, in ${span(start - now)}` : ""}`
    : null;
}

const counted = new WeakMap(); // A placement may have thousands of nodes, and is drawn every second.

/** Such as "8 cores, 1 GPU on node3". */
export function placementOf(placement) {
  if (!counted.has(placement)) {
    const gpus = placement.flatMap((part) => part.gpus);
    const shares = gpus.filter((gpu) => gpu.share).length;
    const amounts = [
      [placement.reduce((total, part) => total + ids(part.cores).length, 0), "core"],
      [gpus.length - shares, "GPU"],
      [shares, "GPU share"],
      [placement.flatMap((part) => part.mig).length, "slice"],
    ].map(([amount, noun]) => amount && count(amount, noun));
    counted.set(placement, joined([joined(amounts, ", "), whereabouts(placement)], " on "));
  }
  return counted.get(placement);
}

export function whereabouts(placement) {
  return placement.length > 2
    ? count(placement.length, "node")
    : placement.map((part) => part.node).join(", ");
}

/** How long it has waited, or has run. */
export function elapsed(job, now) {
  if (isWaiting(job)) return span(Math.floor(now - job.t_submit));
  if (!job.t_run) return null;
  return span(job.t_inactive ? job.t_inactive - job.t_run : Math.floor(now - job.t_run));
}

/** How much of its time limit is gone. */
export function progressOf(job, now) {
  if (!isRunning(job) || !job.expiration) return null;
  const share = Math.min((now - job.t_run) / (job.expiration - job.t_run), 1);
  const tip = `Its limit is reached at ${moment(job.expiration)}`;
  const used = h("i.used", { style: `width:${(100 * share).toFixed(1)}%` });
  return h("span.meter", { "data-tip": tip }, used);
}
