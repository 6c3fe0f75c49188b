// The raw request and response of the selected column.

const EVICTED_MESSAGE = "Evicted: the journal keeps the bodies of only the latest requests.";
// Which raw panels are open. This persists when the selection changes.
const rawOpen = { request: false, response: false };

function renderRawPanels(column, loadRaw) {
  return ["request", "response"].map((side) => {
    const text = createElement("pre", { tabindex: 0 });
    const node = createElement("details.raw", createElement("summary", { "data-key": side }, `Raw ${side}`), text);
    let isLoaded = false;
    node.loadText = async () => {
      if (!node.open || isLoaded) return;
      isLoaded = true;
      try {
        const raw = await loadRaw(column.request);
        const firstLine = side === "request" ? `POST ${raw?.route}` : `${column.status ?? "No response"}`;
        // After a reset, another request has this number.
        const isAvailable = raw?.time === column.time;
        setChildren(
          text,
          isAvailable ? renderText(`${firstLine}\n${raw[side]}`) : createElement("span.muted", EVICTED_MESSAGE),
        );
      } catch {
        isLoaded = false;
        setChildren(text, createElement("span.muted", "The server is not responding. Retrying…"));
      }
    };
    node.addEventListener("toggle", () => {
      rawOpen[side] = node.open;
      node.loadText();
    });
    node.open = rawOpen[side];
    return node;
  });
}

/** Load each open panel whose last attempt failed. */
function retryRawPanels() {
  for (const node of document.querySelectorAll("details.raw")) node.loadText();
}
