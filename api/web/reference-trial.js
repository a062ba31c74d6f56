// Trying a route from /docs, with the token that the main page has.

import { address, send } from "./api.js";
import { h, render } from "./dom.js";

const MOST_CHARACTERS = 100_000;
const LONGEST_MS = 10_000; // Some replies are streams without an end.

export function trial(route) {
  const parameters = route.parameters ?? [];
  const [media] = Object.values(route.requestBody?.content ?? {});
  const example = media?.example ?? Object.values(media?.examples ?? {})[0]?.value ?? {};
  const onsubmit = (event) => {
    event.preventDefault();
    const typed = new FormData(event.target);
    const given = (place) =>
      Object.fromEntries(
        parameters
          .filter((each) => each.in === place && typed.get(`${place} ${each.name}`))
          .map((each) => [each.name, typed.get(`${place} ${each.name}`)]),
      );
    const path = route.path
      .slice(1)
      .replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(given("path")[name]));
    const request = {
      method: route.method,
      query: given("query"),
      headers: given("header"),
      body: typed.get("body"),
    };
    const command = h("details", h("summary", "With curl"), h("pre", curl(path, request)));
    run(path, request, (...shown) =>
      render(event.target.lastChild, h("div.reply", shown), command),
    );
  };
  return h(
    "form.trial",
    { onsubmit },
    parameters.map((each) =>
      h(
        "label",
        h("code", each.name),
        h("input", {
          name: `${each.in} ${each.name}`,
          required: each.required,
          autocomplete: "off",
        }),
      ),
    ),
    media &&
      h("textarea", {
        name: "body",
        rows: 9,
        spellcheck: "false",
        "aria-label": "Body",
        value: JSON.stringify(example, null, 2),
      }),
    h("button.primary", "Send"),
    h("div.reply", { role: "status" }),
  );
}

async function run(path, request, show) {
  let [status, text] = ["Sending…", ""];
  const update = (note) =>
    show(
      h("p", h("b", status), note && ` ${note}`),
      text && h("pre", { tabindex: 0 }, indented(text)),
    );
  update();
  try {
    const reply = await send(path, { ...request, signal: AbortSignal.timeout(LONGEST_MS) });
    status = `${reply.status} ${reply.statusText}`;
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let chunk; !(chunk = await reader.read()).done;) {
      text = (text + chunk.value).slice(0, MOST_CHARACTERS);
      if (text.length === MOST_CHARACTERS)
        return reader.cancel().then(() => update("(only its beginning)"));
      update();
    }
    update();
  } catch (error) {
    update(
      error.name === "TimeoutError"
        ? `(stopped after ${LONGEST_MS / 1000} s)`
        : `(${error.message})`,
    );
  }
}

function indented(text) {
  try {
    return JSON.stringify(JSON.parse(text), null, 2);
  } catch {
    return text;
  }
}

function curl(path, { method, query, headers, body }) {
  const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;
  const words = [
    `curl${method === "GET" ? "" : ` -X ${method}`} ${quoted(address(path, query).href)}`,
    '-H "Authorization: Bearer $SKERRY_TOKEN"',
    ...Object.entries(headers).map(([name, value]) => `-H ${quoted(`${name}: ${value}`)}`),
    ...(body ? [`--data-binary ${quoted(body)}`] : []),
  ];
  return words.join(" \\\n  ");
}
