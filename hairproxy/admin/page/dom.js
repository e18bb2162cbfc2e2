// Builds nodes, and brings the page in line with them.

export const byId = (id) => document.getElementById(id);

const SVG_TAGS = ["svg", "path"];

// make("b.bad", { title }, ...children). Strings become text nodes, so nothing that a client or a
// worker sent is ever read as markup. Children that are null, false or "" are left out.
export function make(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...present(rest));
  return node;
}

const present = (children) => children.flat(Infinity).filter((one) => one || one === 0);

// A button that actions.js acts on. Its name says what it acts on, for those who cannot see the row.
export function button(text, action, target, name = `${text} ${target}`) {
  const about = { "data-action": action, "data-target": target, "aria-label": name };
  return make("button", about, text);
}

// Each cell carries its heading, for a phone, where rows are stacked. A row is [key, ...cells].
export function table(headings, rows) {
  const cell = (content, at) => make("td", { "data-heading": headings[at] }, content);
  return make(
    "table",
    make("thead", make("tr", headings.map((text) => make("th", text)))),
    make("tbody", rows.map(([key, ...cells]) => make("tr", { "data-key": key }, cells.map(cell)))),
  );
}

// Touches only what has changed, so that a selection, the focus and a click all outlive a redraw.
export function show(parent, ...children) {
  patchChildren(parent, make("div", children));
}

// Nodes are matched by their data-key, or else by their order among those of the same kind.
function keyed(parent) {
  const seen = new Map();
  return new Map([...parent.childNodes].map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${kind} ${seen.get(kind)}`, node];
  }));
}

function patchChildren(parent, model) {
  const [known, wanted] = [keyed(parent), keyed(model)];
  for (const [key, node] of known) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const node = known.get(key) ?? fresh;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (node !== fresh && !node.isEqualNode(fresh)) patch(node, fresh);
  }
}

function patch(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, model);
}
