// Each state has a symbol and a name, so that none depends on color. The letters are those of grid.py.

const STATES = {
  i: { name: "issued", symbol: "●", description: "It was issued in the reply to this request." },
  n: { name: "sent", symbol: "○", description: "The client sent it for the first time." },
  k: { name: "same", symbol: "·", description: "It was resent unchanged." },
  v: { name: "valid", symbol: "✓", description: "It was resent with its prefix unchanged." },
  u: { name: "unchecked", symbol: "?", description: "The request was rejected before this block was checked." },
  e: { name: "edited", symbol: "≠", description: "It was resent with changes." },
  m: { name: "moved", symbol: "⇅", description: "It was resent at another position." },
  a: { name: "inserted", symbol: "+", description: "It was inserted among blocks that had been sent or issued." },
  r: { name: "removed", symbol: "−", description: "The client omitted it." },
  s: { name: "stale", symbol: "!", description: "Its prefix has changed since it was issued." },
  d: { name: "dropped", symbol: "↓", description: "The API drops it, so the model never sees it." },
  l: { name: "lost", symbol: "✕", description: "Its turn was resent without it." },
};
const VERDICT_SYMBOLS = { intact: "✓", broken: "✕", inconclusive: "?", failed: "?", skipped: "−" };

const renderBadge = (verdict) => createElement(`span.badge.${verdict}`, `${VERDICT_SYMBOLS[verdict]} ${verdict}`);
const renderState = (state) =>
  createElement(`span.state.${state.name}`, state.symbol, createElement("span.word", ` ${state.name}`));
const renderLegendItem = (state) => Object.assign(renderState(state), { title: state.description });
/** A request that read less than it could have is a miss, even if it read something. */
const getCacheOutcome = (cache) =>
  cache.miss ? "miss" : cache.read_tokens ? "hit" : cache.write_tokens ? "write" : "none";
const isThinking = (row) => row.kind.endsWith("thinking");

/** A `ConversationDetail` from views.py, with lookup methods. */
class Conversation {
  constructor(data) {
    Object.assign(this, data);
    this.order = data.order.filter((id) => data.rows[id]);
    this.positions = new Map(this.order.map((id, position) => [id, position]));
    this.usesCache = this.columns.some((column) => column.cache);
    // Ids change when a grid is rebuilt, so an address has a key: the row's path, and its request if that is ambiguous.
    this.rowsByKey = new Map();
    this.rows.forEach((row, id) => {
      if (!row) return;
      row.key = this.rowsByKey.has(row.path) ? `${row.path}~${row.request}` : row.path;
      this.rowsByKey.set(row.key, id);
    });
  }

  getColumn(request) {
    return this.columns.find((column) => column.request === request);
  }

  getState(column, id) {
    column.letters ??= column.cells.replace(/(\D)(\d+)/g, (_, letter, length) => letter.repeat(length));
    const letter = column.letters[id];
    return STATES[isThinking(this.rows[id]) && letter === "k" ? "v" : letter];
  }

  getFindings(column) {
    return (this.finding_indexes[column.request] ?? []).map((index) => this.findings[index]);
  }

  hasFailure(column) {
    return this.getFindings(column).some(([category]) => category === "failing");
  }

  /** Return true if the request has a change or failure of its own, and does not merely repeat an earlier one. */
  hasNewChange(column) {
    const isNewFailure = ([category, finding]) =>
      category === "failing" && (finding.request === column.request || column.status >= 400);
    return column.first_change?.[0] === column.request || this.getFindings(column).some(isNewFailure);
  }

  /** Return the nearest column after or before `request` that has a new change. */
  findChangedColumn(request, isForward) {
    return isForward
      ? this.columns.find((column) => column.request > request && this.hasNewChange(column))
      : this.columns.findLast((column) => column.request < request && this.hasNewChange(column));
  }

  /** Return the column of the first or the latest failure, or else that of the latest request. */
  getDefaultColumn(prefersLatest) {
    const failing = this.columns.filter((column) => this.hasFailure(column));
    const latest = prefersLatest ? failing.findLast((column) => this.hasNewChange(column)) : null;
    return latest ?? failing[0] ?? this.columns.at(-1);
  }

  /** Return the row of the finding `entry` if it has a change, or else that of the first change. The header is null. */
  getDefaultRow(column, entry) {
    // Without a change, the finding's path may still identify a block.
    const path = (entry ?? this.getFindings(column)[0])?.[1].path;
    const findPresentRow = () => this.order.find((id) => this.getState(column, id) && this.isAtPath(column, id, path));
    return (
      (entry && this.findChangedRow(column, entry)) ??
      column.first_change?.[1] ??
      (path ? findPresentRow() : null) ??
      null
    );
  }

  findChangedRow(column, [, { path }]) {
    return this.order.find((id) => column.changes[id] && this.isAtPath(column, id, path));
  }

  /** Return the entry of the finding at row `id`, or else the first one of the request. */
  getFindingForRow(column, id) {
    const entries = this.getFindings(column);
    return entries.find(([, { path }]) => id !== null && this.isAtPath(column, id, path)) ?? entries[0];
  }

  /** Return true if `path` is the path of row `id`, or of its message, or of one of its fields. */
  isAtPath(column, id, path) {
    const rowPath = column.changes[id]?.path ?? this.rows[id].path;
    return `${rowPath}.`.startsWith(`${path}.`) || path.startsWith(`${rowPath}.`);
  }
}
