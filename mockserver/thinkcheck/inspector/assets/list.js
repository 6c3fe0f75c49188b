// The list of workspaces or results, each with its conversations.

/** A saved page has the names of its results, and a live page those of workspaces. */
const getSectionName = ({ name }) => (savedReport ? name : name ? `/w/${name}` : "Root workspace");

function getConversationName(summary) {
  return summary.conversation ? summary.title || `Conversation ${summary.conversation}` : "Outside any conversation";
}

const formatCoverage = (summary) =>
  `${formatCount(summary.request_count, "request")}, ${formatCount(summary.blocks_checked, "thinking block")} checked`;

const getListKey = (sectionName, conversation) => `${sectionName}/${conversation ?? ""}`;

/** Keeps one element per item across updates, so that the focus, a hover and a pending key press persist. */
class ListView {
  constructor(node, onSelect) {
    this.node = node;
    this.onSelect = onSelect;
    this.items = new Map();
    node.addEventListener("click", (event) => {
      const button = event.target.closest("button");
      if (button) onSelect(button.selection, "push");
    });
    node.addEventListener("keydown", (event) => this.handleKey(event));
  }

  showSections(sections) {
    const previousItems = this.items;
    this.items = new Map();
    const addItem = (name, key, selection, ...children) => {
      const node = previousItems.get(key) ?? createElement(name);
      const content = createElement("div", children);
      if (content.textContent !== node.textContent) node.replaceChildren(...content.childNodes);
      this.items.set(key, Object.assign(node, { selection }));
    };
    for (const section of sections) {
      const name = createElement("span.name", renderText(getSectionName(section)));
      addItem("button.section", getListKey(section.name), { in: section.name }, name, renderBadge(section.status));
      // A live list is ordered by start, so that an item keeps its position when its conversation continues or breaks.
      const summaries = savedReport
        ? section.conversations
        : section.conversations.toSorted((a, b) => b.conversation - a.conversation);
      for (const summary of summaries) {
        const { conversation } = summary;
        const key = getListKey(section.name, conversation);
        addItem("button.conversation", key, { in: section.name, conversation }, renderSummary(summary));
      }
      const omissions = [
        section.omitted_conversation_count > 0 &&
          `${formatCount(section.omitted_conversation_count, "more conversation")} not shown`,
        section.evicted_request_count > 0 && `${formatCount(section.evicted_request_count, "older request")} evicted`,
      ].filter(Boolean);
      if (omissions.length) addItem("p.muted", getListKey(section.name, "omitted"), null, omissions.join("; "));
    }
    for (const [key, node] of previousItems) if (!this.items.has(key)) node.remove();
    let nextNode = this.node.firstChild;
    for (const node of this.items.values()) {
      if (node === nextNode) nextNode = node.nextSibling;
      else this.node.insertBefore(node, nextNode);
    }
    this.markSelection(this.selectedKey);
  }

  /** Mark the item with `key`, and scroll to it if it was not the selected one. */
  markSelection(key) {
    const selectedNode = this.items.get(key);
    const focusableNode = selectedNode ?? this.node.firstChild;
    for (const node of this.node.querySelectorAll("button")) {
      node.ariaCurrent = node === selectedNode ? "true" : null;
      node.tabIndex = node === focusableNode ? 0 : -1;
    }
    if (key !== this.selectedKey) selectedNode?.scrollIntoView({ block: "nearest" });
    this.selectedKey = key;
  }

  handleKey(event) {
    const buttons = [...this.node.querySelectorAll("button")];
    const index = buttons.indexOf(document.activeElement);
    const next = buttons[{ ArrowUp: index - 1, ArrowDown: index + 1, Home: 0, End: buttons.length - 1 }[event.key]];
    if (!next || event.altKey || event.metaKey) return;
    event.preventDefault();
    next.focus();
    this.onSelect(next.selection, event.repeat ? "repeat" : "push");
  }
}

const renderSummary = (summary) => [
  createElement("span.name", renderText(getConversationName(summary))),
  renderTime(summary.start_time),
  createElement(
    "span.outcome",
    renderBadge(summary.verdict),
    " ",
    createElement("span.muted", summary.causes.join(", ") || formatCount(summary.request_count, "request")),
  ),
];
