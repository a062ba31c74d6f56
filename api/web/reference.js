// The page at /docs: every route of the OpenAPI document, each of which can be tried.

import { get } from "./api.js";
import { h, render } from "./dom.js";
import { prose, schemaTree } from "./reference-schema.js";
import { trial } from "./reference-trial.js";
import { installTheme, themeButton } from "./theme.js";
import { token } from "./token.js";
import { empty, loading, panel } from "./widgets.js";

const opened = new Map(); // each route's contents, made when it is first opened
let content = loading;
let search = "";

function redraw() {
  const bar = h(
    "header.bar",
    h("a.brand", { href: "./" }, h("img", { src: "web/icon.svg", alt: "" }), "Skerry"),
    h(
      "nav",
      h("a", { href: "docs", "aria-current": "page" }, "API"),
      h("a", { href: "openapi.json" }, "openapi.json"),
    ),
    h("div.tools", !token() && h("a", { href: "./" }, "Sign in to try routes"), themeButton()),
  );
  render(document.getElementById("app"), bar, h("main.reference", content()));
}

function listing(api) {
  const routes = Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, about]) => ({
      path,
      method: method.toUpperCase(),
      ...about,
    })),
  );
  const found = routes.filter((route) =>
    `${route.method} ${route.path} ${route.summary} ${route.description}`
      .toLowerCase()
      .includes(search),
  );
  const tagOf = (route) => route.tags?.[0] ?? "other";
  const section = (tag) => {
    const entries = found.filter((route) => tagOf(route) === tag).map((route) => entry(route, api));
    return h("div", { key: tag }, panel(tag, null, entries));
  };
  const oninput = (event) => {
    search = event.target.value.toLowerCase();
    redraw();
  };
  return [
    h(
      "header",
      h("div", h("h1", `${api.info.title} ${api.info.version}`), h("p.quiet", api.info.summary)),
      h("input.last", {
        type: "search",
        placeholder: "Find a route",
        "aria-label": "Find a route",
        oninput,
      }),
    ),
    api.info.description && h("p.intro", prose(api.info.description)),
    found.length ? [...new Set(found.map(tagOf))].map(section) : empty("No route matches."),
  ];
}

function entry(route, api) {
  const key = `${route.method} ${route.path}`;
  const ontoggle = () => {
    if (!opened.has(key)) opened.set(key, details(route, api));
    redraw();
  };
  const summary = h(
    "summary",
    h("span.method", { class: route.method }, route.method),
    h("code", route.path),
    h("span.quiet.clipped", route.summary),
  );
  return h("details.route", { key, ontoggle }, summary, opened.get(key));
}

function details(route, api) {
  const shapes = (content) =>
    Object.entries(content ?? {}).map(([type, { schema, example }]) => [
      h("code.quiet", type),
      schema && schemaTree(schema, api),
      example &&
        h(
          "details.example",
          h("summary", "Example"),
          h("pre", typeof example === "string" ? example : JSON.stringify(example, null, 2)),
        ),
    ]);
  const parameters = {
    properties: Object.fromEntries(
      (route.parameters ?? []).map((each) => [
        each.name,
        { description: each.description, ...each.schema },
      ]),
    ),
  };
  const replies = Object.entries(route.responses).map(([status, reply]) =>
    h(
      "details",
      { open: status.startsWith("2") },
      h("summary", h("b", status), " ", prose(reply.description)),
      shapes(reply.content),
    ),
  );
  return h(
    "div.about",
    h(
      "div",
      route.description && h("p.intro", prose(route.description)),
      route.parameters && [h("h3", "Parameters"), schemaTree(parameters, api)],
      route.requestBody && [h("h3", "Body"), shapes(route.requestBody.content)],
      [h("h3", "Replies"), replies],
    ),
    trial(route),
  );
}

installTheme(redraw);
redraw();
content = await get("openapi.json").then(
  (api) => () => listing(api),
  (refusal) => () => empty(`The OpenAPI document cannot be read: ${refusal.message}.`),
);
redraw();
