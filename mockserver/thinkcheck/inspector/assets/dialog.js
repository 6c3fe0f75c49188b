// The dialog, which shows a recipe or what was not exercised. New traffic does not change it.

function renderDialogButton(label, title, render) {
  const button = createElement("button.link", { "aria-haspopup": "dialog", "data-key": title }, label);
  button.addEventListener("click", () => {
    setChildren(getById("dialog-title"), title);
    setChildren(getById("dialog-content"), render());
    getById("dialog").showModal();
    getById("dialog-content").scrollTop = 0;
  });
  return button;
}

/** Render the line for a finding's `recipe`, such as `docs/cookbook.md#fork`. */
function renderRecipeLine(reference) {
  const [title, blocks] = pageData.recipes[reference.split("#").at(-1)] ?? [];
  const button = title && renderDialogButton(title, title, () => blocks.map(renderRecipeBlock));
  return createElement("p", createElement("b", "Recipe: "), button ?? reference);
}

function renderRecipeBlock([kind, content]) {
  const renderItems = (tag, texts) => texts.map((text) => createElement(tag, renderMessage(text)));
  if (kind === "code") return renderCopyable(content);
  if (kind === "list") return createElement("ul", renderItems("li", content));
  if (kind !== "table") return createElement(kind === "heading" ? "h3" : "p", renderMessage(content));
  const rows = content.map((cells, index) => createElement("tr", renderItems(index ? "td" : "th", cells)));
  return createElement("table", rows);
}

/** Render `NotExercised` items, with one line for each hint. */
function renderGaps(gaps) {
  const items = [...Map.groupBy(gaps, ({ hint }) => hint)].map(([hint, group]) => {
    const names = group.map(({ kind, name }) => (kind === "tool" ? `tool ${name}` : name));
    return createElement("li", createElement("b", renderText(names.join(", "))), ": ", renderMessage(hint));
  });
  return createElement("ul.gaps", items);
}

getById("dialog-close").addEventListener("click", () => getById("dialog").close());
