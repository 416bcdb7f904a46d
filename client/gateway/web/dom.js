// The page is built from nodes and never from markup, so no name or answer can become an element.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text. Attributes and children that are false or missing are left out. */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (isPresent(child)) node.append(child);
  }
  return node;
}

export function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export function icon(name) {
  const drawing = svg("svg", { "aria-hidden": "true" });
  drawing.append(svg("use", { href: `web/icons.svg#${name}` }));
  return drawing;
}

export function iconButton(name, label, action, attributes = {}) {
  const common = { type: "button", class: "icon", "aria-label": label, title: label, "data-action": action };
  return element("button", { ...common, ...attributes }, icon(name));
}

/** Handle the buttons in `parent` by their `data-action`. A button's own listener would not survive `update`. */
export function onActions(parent, handlers) {
  parent.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    if (button && !isRepeatedClick(event)) handlers[button.dataset.action]?.(button);
  });
}

/** The second half of a double click lands on whatever the first half has put in the button's place. */
export const isRepeatedClick = (event) => event.detail > 1;

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

/** Show a message in `node`, or hide the node if there is none. */
export function showMessage(node, message) {
  node.hidden = !message;
  update(node, message ? withCommands(message) : null);
}

/** A message of shardctl's, whose commands stand between backticks. */
export function withCommands(message) {
  return message.split(/`([^`]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

/** A line of `facts` that wraps between them, and not inside one. */
export function unbroken(line) {
  return line.split(/(?<=·) /).map((fact, index) => [index > 0 && " ", element("span", { class: "fact" }, fact)]);
}

/** Give `parent` these children, keeping the nodes that it can: selections, focus and animations live in them. */
export function update(parent, ...children) {
  updateChildren(parent, element("div", {}, children));
}

function updateChildren(parent, model) {
  const wanted = [...model.childNodes];
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (!old.isEqualNode(fresh)) updateNode(old, fresh);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function updateNode(old, fresh) {
  if (old instanceof Text) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
}

function isPresent(value) {
  return value !== false && value !== null && value !== undefined;
}
