// When to read from the daemon again.
//
// The event stream only says that something changed. Events cost the daemon time, so in a flood
// of them we hang up until the next reading; and each reading earns it a rest in proportion.

import { ask, spentMs } from "./api.js";

const REST_PER_MS_SPENT = 40;
const REST_MS = { least: 1000, most: 20_000 };
const CREDIT_MS = 10_000; // of rest that a quiet page saves up, to show the next changes at once
const GATHER_MS = 150; // a job's events come several at a time
const FLOOD_BYTES = 24_000;
const OPENING_MS = 2000; // a proxy that buffers never lets the stream begin
const SILENCE_MS = 40_000; // the daemon says something every 15 s
const RETRY_MS = [500, 1000, 2000, 3000, 5000];

export class Live {
  #stream = null;
  #heardAt = 0;
  #heardBytes = 0;
  #hasNews = false;
  #isUrgent = false;
  #isStopped = false;
  #wake = () => {};

  /** `read` says whether it got through; `idleMs` gives the longest time between readings. */
  constructor(read, idleMs) {
    document.addEventListener("visibilitychange", this.now);
    this.#run(read, idleMs);
  }

  now = () => {
    this.#isUrgent = true;
    this.#wake();
  };

  stop() {
    document.removeEventListener("visibilitychange", this.now);
    this.#isStopped = true;
    this.#hangUp();
    this.now();
  }

  async #run(read, idleMs) {
    let restedAt = -Infinity;
    let failures = 0;
    for (let isFirst = true; !this.#isStopped; isFirst = false) {
      const wasAskedFor = this.#isUrgent || isFirst;
      this.#isUrgent = false;
      if (document.hidden && !isFirst) {
        this.#hangUp(); // A browser has only six connections to a host, for all its tabs.
        await this.#pause(REST_MS.most);
        continue;
      }
      await this.#listen();
      this.#hasNews = false;
      this.#heardBytes = 0;
      const spentBefore = spentMs;
      if (!(await read())) {
        this.#hangUp();
        await this.#pause(RETRY_MS[failures++] ?? RETRY_MS.at(-1));
        continue;
      }
      failures = 0;
      const now = performance.now();
      const earned = (spentMs - spentBefore) * REST_PER_MS_SPENT;
      const rest = Math.min(Math.max(earned, REST_MS.least), REST_MS.most);
      restedAt = Math.max(restedAt, now - CREDIT_MS) + (wasAskedFor ? 0 : rest);
      await this.#pause(restedAt - now);
      await this.#pause(idleMs(), () => this.#hasNews);
      await this.#pause(GATHER_MS);
    }
  }

  async #listen() {
    if (performance.now() - this.#heardAt > SILENCE_MS) this.#hangUp();
    if (this.#stream) return;
    const stream = (this.#stream = new AbortController());
    this.#heardAt = performance.now();
    await new Promise((opened) => {
      setTimeout(opened, OPENING_MS);
      this.#follow(stream, opened)
        .catch(() => {}) // The next reading finds out what is wrong.
        .finally(() => {
          if (this.#stream === stream) this.#hangUp();
          opened();
          this.#tell();
        });
    });
  }

  async #follow({ signal }, opened) {
    const reply = await ask("v1/events", { query: { tree: true }, signal });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    opened();
    while (this.#heardBytes < FLOOD_BYTES) {
      const { value, done } = await reader.read();
      if (done) return;
      this.#heardAt = performance.now();
      this.#heardBytes += value.length;
      if (value.includes("{")) this.#tell(); // Keep-alives hold no JSON.
    }
  }

  #tell() {
    this.#hasNews = true;
    this.#wake();
  }

  #hangUp() {
    this.#stream?.abort();
    this.#stream = null;
    this.#heardBytes = 0;
  }

  #pause(ms, isOver = () => false) {
    return new Promise((resolve) => {
      const timer = setTimeout(resolve, ms);
      this.#wake = () => {
        if (!this.#isUrgent && !isOver()) return;
        clearTimeout(timer);
        resolve();
      };
      this.#wake();
    });
  }
}
