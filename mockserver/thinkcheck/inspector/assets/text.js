// The scripts are joined into one module, in the order that page.py lists them.
// Everything from a conversation goes into text nodes; nothing is ever parsed as markup.

const getById = (id) => document.getElementById(id);

// From page.py. A saved page has a `report`, and a live page fetches its data.
const pageData = JSON.parse(getById("data").textContent);
const savedReport = pageData.report;

/** `createElement("p.note", {title: "…"}, "text", child)`. Children that are null or false are skipped. */
function createElement(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(children.shift())) node.setAttribute(key, value);
  }
  return setChildren(node, children);
}

function setChildren(node, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) fragment.append(child);
  node.replaceChildren(fragment);
  return node;
}

/** Replace the children of `node`, and restore the keyboard focus to the child with the same `data-key`. */
function replaceContent(node, children) {
  const key = node.contains(document.activeElement) && document.activeElement.dataset.key;
  setChildren(node, children);
  if (key)
    [...node.querySelectorAll("[data-key]")].find((child) => child.dataset.key === key)?.focus({ preventScroll: true });
}

/** Fill `node` from `render` only if `inputs` changed, since that resets its scroll position and selected text. */
function renderIfChanged(node, inputs, render) {
  const encodedInputs = JSON.stringify(inputs);
  if (node.encodedInputs !== encodedInputs) replaceContent(node, render());
  node.encodedInputs = encodedInputs;
}

/** Render the local time as the request log does, with its date unless that is today. A saved page shows none. */
function renderTime(seconds) {
  if (savedReport || !seconds) return null;
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const text = `${isToday ? "" : `${date.toLocaleDateString()} `}${date.toTimeString().slice(0, 8)}`;
  return createElement("time", { datetime: date.toISOString() }, text);
}

const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

const INVISIBLE = /((?![ \n])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;
const INVISIBLE_OR_WHITESPACE = /([\p{C}\p{Z}\p{M}\p{Default_Ignorable_Code_Point}\u2800])/u;
const INVISIBLE_OR_NON_ASCII = /([^!-~])/u;
const SYMBOLS = { "\n": "↵", "\t": "→", "\r": "CR", " ": "·" };

/** Return the nodes of `text`, with a symbol for each character that `pattern` captures. */
function renderText(text, pattern = INVISIBLE) {
  return text.split(pattern).map((part, index) => {
    if (index % 2 === 0) return part;
    const code = `U+${part.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
    const symbol = createElement(
      SYMBOLS[part] && part !== "\r" ? "span.whitespace" : "span.invisible",
      { title: code },
      SYMBOLS[part] ?? code,
    );
    return [symbol, part === "\n" && "\n", part === " " && createElement("wbr")];
  });
}

/** Return the nodes of a thinkcheck message, with each name in backticks as a `code` element. */
const renderMessage = (text) =>
  text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? createElement("code", part) : part));
