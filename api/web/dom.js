// Describing elements, and bringing the document in line with a description.
// Elements are changed in place, so focus, selection and scrolling survive an update.
// A string only ever becomes a text node or an attribute's value, never markup.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked"]);
const described = new WeakMap();

/** `h("a.quiet", {href}, "text")`. A child may be a list, a DOM node, or nothing (null, false). */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const props = rest[0]?.constructor === Object && !rest[0].tag ? { ...rest.shift() } : {};
  props.class = [classes, props.class].flat().filter(Boolean).join(" ") || null;
  return { tag, props, children: rest.flat(Infinity) };
}

export function render(parent, ...children) {
  const old = [...parent.childNodes];
  const keyed = new Map(old.map((node) => [described.get(node)?.props.key, node]));
  const wanted = children.flat(Infinity).map((child, index) => {
    const key = child?.props?.key;
    const before = key === undefined ? old[index] : keyed.get(key);
    keyed.delete(key);
    return update(parent, before, child);
  });
  const kept = new Set(wanted);
  for (const node of old) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(parent, node, child) {
  if (child instanceof Node) return child;
  if (!child?.tag) {
    // Nothing is an empty text, so that what follows it keeps its position.
    const text = child === null || child === undefined || child === false ? "" : String(child);
    if (!(node instanceof Text)) return new Text(text);
    if (node.data !== text) node.data = text;
    return node;
  }
  let before = node && described.get(node);
  if (before === child) return node;
  if (before?.tag !== child.tag || before.props.key !== child.props.key) {
    const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
    node = isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
    before = { props: {} };
  }
  described.set(node, child);
  render(node, child.children);
  for (const name in { ...before.props, ...child.props }) {
    if (child.props[name] !== before.props[name]) set(node, name, child.props[name]);
  }
  return node;
}

function set(element, name, value) {
  if (name === "key") return;
  // A handler's result is dropped, or one that happened to be false would cancel the event.
  if (name.startsWith("on")) element[name] = value ? (event) => void value(event) : null;
  else if (name === "style") element.style.cssText = value ?? "";
  else if (PROPERTIES.has(name)) {
    if (element[name] !== value) element[name] = value ?? "";
  } else if (value === null || value === undefined || value === false)
    element.removeAttribute(name);
  else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}
