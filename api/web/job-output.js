// The end of a job's output, growing while the job runs.

import { ask } from "./api.js";

const POLL_MS = 700;
const KEPT_CHARACTERS = 200_000;
// Terminal escapes would only be clutter here.
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))/g;

export class Output {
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
      // An outage is the page's to report; we try again.
      const isThrough =
        !document.hidden &&
        (await this.#read(path, stream, changed).then(
          () => true,
          () => false,
        ));
      if (isLast && isThrough) return;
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
  #show(text) {
    const node = this.element.firstChild ?? this.element.appendChild(new Text());
    if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
    else node.data = text;
  }
}

/** A progress bar that rewrites its line leaves only its last state. */
function asOnATerminal(text) {
  const lines = text.replace(ESCAPES, "").split("\n");
  return lines.map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");
}
