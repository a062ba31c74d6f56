// Requests to the daemon. Every address is relative, so a proxy may serve it under any path.

import { token } from "./token.js";

const ROOT = new URL("..", import.meta.url);
const TIMEOUT_MS = 30_000;

/** The CPU time that the daemon has spent on this page. */
export let spentMs = 0;

export class Refusal extends Error {
  constructor(status, problem) {
    super(problem.detail ?? `the reply had status ${status}`);
    this.status = status;
    this.problem = problem;
  }

  /** Whether it came from the network or a proxy, and not from the daemon. */
  get isOutage() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

function address(path, query = {}) {
  const url = new URL(path, ROOT);
  for (const [name, values] of Object.entries(query)) {
    for (const value of [values].flat()) {
      if ((value ?? "") !== "") url.searchParams.append(name, value);
    }
  }
  return url;
}

export function jobPath(id, ...rest) {
  return ["v1/jobs", encodeURIComponent(id), ...rest].join("/");
}

/** The reply, if its status is good. Otherwise it throws a Refusal. */
export async function ask(path, { query, headers, secret = token(), ...options } = {}) {
  const bearer = secret && { Authorization: `Bearer ${secret}` };
  const reply = await fetch(address(path, query), {
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
    headers: { "X-Skerry-Page": "1", ...bearer, ...headers },
    ...options,
  }).catch(unanswered);
  spentMs += Number(reply.headers.get("X-Cpu-Ms"));
  if (reply.ok) return reply;
  throw new Refusal(reply.status, await reply.json().catch(() => ({})));
}

export async function get(path, query) {
  return (await ask(path, { query })).json().catch(unanswered);
}

export async function getText(path) {
  return (await ask(path)).text().catch(unanswered);
}

export async function post(path, body, options) {
  const text = typeof body === "object" ? JSON.stringify(body) : body;
  return (await ask(path, { method: "POST", body: text, ...options })).json().catch(unanswered);
}

function unanswered() {
  throw new Refusal(0, { detail: "the daemon does not answer" });
}
