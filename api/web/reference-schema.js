// A JSON Schema as a tree of fields. Branches are made when opened, since a schema may hold itself.

import { h, render } from "./dom.js";
import { joined } from "./format.js";

export function schemaTree(reference, api) {
  const schema = resolved(reference, api);
  const rows = branchesOf(schema, api).map(([name, branch, isRequired]) => {
    const own = resolved(branch, api);
    const line = [
      h("code", name),
      h(
        "span.type",
        joined([
          typeOf(branch, api),
          isRequired && "required",
          own.default !== undefined && `default ${JSON.stringify(own.default)}`,
        ]),
      ),
      own.description && h("span", prose(own.description)),
    ];
    if (!branchesOf(own, api).length) return h("li", line);
    const ontoggle = ({ target }) => render(target.lastChild, schemaTree(branch, api));
    return h("li", h("details", { ontoggle }, h("summary", line), h("div")));
  });
  return rows.length > 0 && h("ul.schema", rows);
}

/** Text in which backticks mark code. */
export function prose(text = "") {
  return text
    .split("`")
    .map((part, index) => (index % 2 ? h("code", part) : part.replace(/(?<!\n)\n(?![\n-])/g, " ")));
}

function resolved(schema, api) {
  if (!schema?.$ref) return schema ?? {};
  const target = schema.$ref
    .split("/")
    .slice(1)
    .reduce((part, key) => part?.[key], api);
  return { ...resolved(target, api), ...schema, $ref: undefined };
}

function alternativesOf(schema) {
  return schema.anyOf ?? schema.oneOf ?? [];
}

function branchesOf(schema, api) {
  if (schema.properties) {
    return Object.entries(schema.properties).map(([name, field]) => [
      name,
      field,
      schema.required?.includes(name),
    ]);
  }
  if (schema.items) return branchesOf(resolved(schema.items, api), api);
  const deep = alternativesOf(schema).filter(
    (each) => resolved(each, api).properties || each.items,
  );
  if (deep.length === 1) return branchesOf(resolved(deep[0], api), api);
  return deep.map((each, index) => [index ? "or" : "either", each]);
}

function typeOf(reference, api) {
  const schema = resolved(reference, api);
  const values = schema.enum ?? (schema.const !== undefined && [schema.const]);
  if (values) return values.map((value) => JSON.stringify(value)).join(" | ");
  if (reference.$ref && (schema.properties || !schema.type))
    return reference.$ref.split("/").at(-1);
  if (schema.items) return `list of ${typeOf(schema.items, api)}`;
  const types = schema.type
    ? [schema.type].flat()
    : alternativesOf(schema).map((each) => typeOf(each, api));
  return [...new Set(types)].join(" | ") || "any";
}
