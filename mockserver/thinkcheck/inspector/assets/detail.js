// The details of the selection: its findings, its request, and the run of the command that produced it.

/** `link` is the address that selects the finding. With `hasComparison`, the page shows its values elsewhere. */
function renderFinding([category, finding, , , explainCommand], link, isSelected, hasComparison = false) {
  const [summary, ...otherLines] = finding.message.split("\n");
  const values = hasComparison ? [] : otherLines.filter((line) => line.startsWith(" "));
  const requestText = finding.request > 0 && `in request ${finding.request}`;
  const repeatText = finding.occurrences > 1 && ` and ${finding.occurrences - 1} more`;
  return createElement(
    `article.card.${category}`,
    { "aria-current": isSelected },
    createElement(
      "h3",
      createElement("span.badge", category === "failing" && "✕ ", category === "allowed" && "allowed: ", finding.kind),
      " ",
      renderLink(link, createElement("code", finding.cause)),
      " ",
      createElement("span.muted", requestText, repeatText),
    ),
    createElement("p", renderMessage(summary)),
    values.length > 0 && createElement("pre", values.map((line) => line.slice(2)).join("\n")),
    otherLines.filter((line) => !line.startsWith(" ")).map((line) => createElement("p", renderMessage(line))),
    finding.fix && createElement("p.fix", createElement("b", "Fix: "), renderMessage(finding.fix)),
    finding.recipe && renderRecipeLine(finding.recipe),
    createElement(
      "div.muted",
      finding.basis && createElement("p", `Basis: ${finding.basis} (rule ${finding.rule})`),
      createElement("p", "Details: ", createElement("code", explainCommand)),
    ),
  );
}

function renderLink(selection, ...children) {
  const href = formatAddress(selection);
  return createElement("a", { href, "data-key": href }, children);
}

function renderRequestDetail({ selection, conversation, cell, finding }, loadRaw) {
  const column = conversation.getColumn(cell.request);
  const { hasComparison, node } = renderBlockPanel(conversation, column, cell.row);
  const entries = conversation.getFindings(column);
  const cards = entries.map((entry) => {
    const link = { ...selection, block: null, finding: entry[1].cause };
    const isCompared = entries.length === 1 ? hasComparison : conversation.findChangedRow(column, entry) !== undefined;
    return renderFinding(entry, link, entry === finding && entries.length > 1, isCompared);
  });
  const time = renderTime(column.time);
  const attributes = [column.status ?? "no response", column.model, column.streamed && "streamed"];
  return [
    createElement("div.panels", node, cards.length > 0 && createElement("div.cards", cards)),
    createElement(
      "p.facts",
      createElement("b", `Request ${column.request}`),
      " ",
      createElement("span.muted", renderText(attributes.filter(Boolean).join(" · ")), time && [" · ", time]),
    ),
    renderResentThinking(column),
    column.cache && renderCacheResult(column.cache),
    renderRawPanels(column, loadRaw),
  ];
}

function renderResentThinking({ thinking_count: count }) {
  if (count === null) return null;
  const text = count
    ? `It resent ${formatCount(count, "thinking block")}.`
    : "It resent no thinking block, so it did not exercise the prefix check.";
  return createElement("p.thinking-count", text);
}

function renderCacheResult(cache) {
  const { miss, hit_path: hitPath } = cache;
  const outcome = getCacheOutcome(cache);
  return createElement(
    "p.cache-result",
    createElement(`b.cache.${outcome}`, outcome === "none" ? "Nothing cached" : `Cache ${outcome}`),
    `: ${formatCount(cache.read_tokens, "token")} read`,
    hitPath && [" through ", createElement("code", hitPath)],
    `, ${cache.write_tokens.toLocaleString("en")} written, ${cache.uncached_tokens.toLocaleString("en")} uncached.`,
    miss && [
      ` ${formatCount(miss.token_count, "token")} that request ${miss.previous_request} cached could not be read, because `,
      renderMessage(miss.summary),
      miss.path && [" (", createElement("code", miss.path), ")"],
      ".",
    ],
  );
}

/** Render the findings of a section, or of a conversation whose requests were all evicted. */
function renderReportDetail({ section, conversation, finding }) {
  const cards = (conversation ?? section).findings.map((entry) =>
    renderFinding(entry, getFindingSelection(section.name, entry), entry === finding),
  );
  return [
    cards.length > 0 && createElement("div.cards", cards),
    !conversation &&
      section.omitted_finding_count > 0 &&
      createElement("p.muted", `The report has ${section.omitted_finding_count} more.`),
  ];
}

function renderCommandRun({ command, failure, output }) {
  return createElement(
    "dl.run",
    renderShellLine("Command", command),
    failure && [
      createElement("dt", "Output"),
      createElement(
        "dd",
        createElement("p", failure, !output && " No output was captured."),
        output && createElement("pre.output", { tabindex: 0 }, output),
      ),
    ],
  );
}

const renderShellLine = (name, line) => [createElement("dt", name), createElement("dd", renderCopyable(line))];

function renderCopyable(text) {
  const node = createElement("pre", text);
  const button = createElement("button", "Copy");
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(node);
    // Without a secure context there is no clipboard, and the text stays selected.
    await navigator.clipboard?.writeText(text).catch(() => {});
  });
  return createElement("div.copyable", node, button);
}

function renderConnectionHelp() {
  const url = location.origin + location.pathname.replace(/\/_thinkcheck\/$/, "");
  const keyAssignment = pageData.dummy_key ? ` ANTHROPIC_API_KEY=${pageData.dummy_key}` : "";
  return [
    createElement("p", "Point a client here, and its conversations appear as they happen:"),
    renderCopyable(`export ANTHROPIC_BASE_URL=${url}${keyAssignment}`),
    !pageData.dummy_key && createElement("p.muted", "The client keeps its own API key."),
  ];
}
