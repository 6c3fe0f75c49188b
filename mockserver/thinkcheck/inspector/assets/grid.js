// The grid. Only the visible cells are in the DOM, so rendering time does not depend on its size.

const ROW_HEIGHT = 24;
const HEAD_HEIGHT = 44;
const CACHE_LINE_HEIGHT = 16;
const WIDE_CELL = 104;
const NARROW_CELL = 40;

class GridView {
  constructor(node, onSelect) {
    this.node = node;
    this.onSelect = onSelect;
    this.sheet = node.appendChild(createElement("div.sheet", { role: "rowgroup" }));
    node.addEventListener(
      "scroll",
      () => this.renderedScrollPosition !== `${node.scrollLeft},${node.scrollTop}` && this.renderCells(),
    );
    node.addEventListener("keydown", (event) => this.handleKey(event));
    // Not `click`, since new traffic can replace a cell between `mousedown` and `mouseup`.
    node.addEventListener("mousedown", (event) => {
      const cell = event.target.closest(".cell")?.cell;
      if (!cell || event.button !== 0) return;
      event.preventDefault();
      node.focus({ preventScroll: true });
      onSelect(cell, "push");
    });
    new ResizeObserver(
      () => this.conversation && !node.hidden && this.showConversation(this.conversation, this.cell),
    ).observe(node);
  }

  showConversation(conversation, cell, alignment) {
    Object.assign(this, { conversation, cell });
    this.node.setAttribute("aria-rowcount", conversation.order.length + 1);
    this.node.setAttribute("aria-colcount", conversation.columns.length + 1);
    this.updateLayout();
    if (alignment) this.scrollToSelection(alignment);
    this.renderCells();
  }

  updateLayout() {
    const { node, sheet } = this;
    const { columns, order } = this.conversation;
    this.labelWidth = Math.round(Math.min(400, node.clientWidth * 0.42));
    this.cellWidth = this.labelWidth + columns.length * WIDE_CELL <= node.clientWidth ? WIDE_CELL : NARROW_CELL;
    this.headHeight = HEAD_HEIGHT + (this.conversation.usesCache ? CACHE_LINE_HEIGHT : 0);
    sheet.style.setProperty("--head", `${this.headHeight}px`);
    sheet.classList.toggle("narrow", this.cellWidth === NARROW_CELL);
    sheet.style.setProperty("--label", `${this.labelWidth}px`);
    sheet.style.setProperty("--cell", `${this.cellWidth}px`);
    sheet.style.width = `${this.labelWidth + columns.length * this.cellWidth}px`;
    sheet.style.height = `${this.headHeight + order.length * ROW_HEIGHT}px`;
  }

  /** The column index and row index of the selected cell. The header is row -1. */
  get selectedIndexes() {
    const { columns, positions } = this.conversation;
    const x = columns.findIndex((column) => column.request === this.cell.request);
    return [x, positions.get(this.cell.row) ?? -1];
  }

  /** Scroll the selected cell into view. `alignment` is "nearest" or "center". */
  scrollToSelection(alignment) {
    const { node, cellWidth } = this;
    const [x, y] = this.selectedIndexes;
    const getScrollOffset = (offset, start, size, viewportSize) => {
      if (start >= offset && start + size <= offset + viewportSize && alignment === "nearest") return offset;
      if (alignment === "center")
        return start + size <= viewportSize ? 0 : start - Math.floor(viewportSize / 2 / size) * size;
      return start < offset ? start : start + size - viewportSize;
    };
    node.scrollLeft = getScrollOffset(node.scrollLeft, x * cellWidth, cellWidth, node.clientWidth - this.labelWidth);
    if (y >= 0)
      node.scrollTop = getScrollOffset(node.scrollTop, y * ROW_HEIGHT, ROW_HEIGHT, node.clientHeight - this.headHeight);
    else if (alignment === "center") node.scrollTop = node.scrollHeight;
  }

  renderCells() {
    const { node, conversation } = this;
    this.renderedScrollPosition = `${node.scrollLeft},${node.scrollTop}`;
    const getVisibleIndexes = (start, viewportSize, size, total) => {
      const first = Math.max(0, Math.floor(start / size) - 3);
      const end = Math.min(total, Math.ceil((start + viewportSize) / size) + 3);
      return Array.from({ length: Math.max(0, end - first) }, (_, offset) => first + offset);
    };
    const columnIndexes = getVisibleIndexes(
      node.scrollLeft,
      node.clientWidth - this.labelWidth,
      this.cellWidth,
      conversation.columns.length,
    );
    const rowIndexes = getVisibleIndexes(node.scrollTop, node.clientHeight, ROW_HEIGHT, conversation.order.length);
    setChildren(
      this.sheet,
      this.renderHeader(columnIndexes),
      rowIndexes.map((y) => this.renderRow(y, columnIndexes)),
    );
    if (getById("selected-cell")) node.setAttribute("aria-activedescendant", "selected-cell");
    else node.removeAttribute("aria-activedescendant");
  }

  renderHeader(columnIndexes) {
    const cells = columnIndexes.map((x) => {
      const column = this.conversation.columns[x];
      const hasFailure = this.conversation.hasFailure(column);
      const status = column.status ?? "none";
      const cacheOutcome = column.cache ? getCacheOutcome(column.cache) : "none";
      const description = [
        `Request ${column.request}, status ${status}`,
        column.cache && `cache ${cacheOutcome}`,
        hasFailure && "with a finding",
      ]
        .filter(Boolean)
        .join(", ");
      const number = createElement("b", createElement("span.word", "request "), column.request);
      const cellNode = this.renderCell(
        "columnheader",
        x,
        null,
        description,
        number,
        createElement("span", hasFailure && "✕", hasFailure && createElement("span.word", " "), `${status}`),
        this.conversation.usesCache &&
          createElement(
            `span.cache.${cacheOutcome}`,
            cacheOutcome === "none" ? "–" : [createElement("span.word", "cache "), cacheOutcome],
          ),
      );
      cellNode.classList.toggle("failing", hasFailure);
      return cellNode;
    });
    const corner = createElement("div.label", { role: "columnheader", "aria-colindex": 1 }, "Blocks, by turn");
    return createElement("div.row.head", { role: "row", "aria-rowindex": 1 }, corner, cells);
  }

  renderRow(y, columnIndexes) {
    const { conversation } = this;
    const id = conversation.order[y];
    const row = conversation.rows[id];
    const startsTurn = conversation.rows[conversation.order[y - 1]]?.turn !== row.turn;
    const index = row.path.split(".")[1];
    const label = createElement(
      "div.label",
      { role: "rowheader", "aria-colindex": 1, title: row.path },
      createElement("span.index", startsTurn && index),
      createElement("span.role", startsTurn && row.role),
      index && createElement(isThinking(row) ? "span.kind.thinking" : "span.kind", row.kind),
      createElement("span.preview", renderText(row.label)),
    );
    const cells = columnIndexes.map((x) => {
      const column = conversation.columns[x];
      const state = conversation.getState(column, id);
      const isFirstChange = column.first_change?.[0] === column.request && column.first_change[1] === id;
      const description = `${row.kind} in request ${column.request}: ${state?.name ?? "absent"}${isFirstChange ? ", first change" : ""}`;
      const cellNode = this.renderCell("gridcell", x, id, description, state && renderState(state));
      cellNode.classList.toggle("first", isFirstChange);
      return cellNode;
    });
    const node = createElement(
      startsTurn ? "div.row.turn-start" : "div.row",
      { role: "row", "aria-rowindex": y + 2 },
      label,
      cells,
    );
    node.style.top = `${this.headHeight + y * ROW_HEIGHT}px`;
    return node;
  }

  renderCell(role, x, row, description, ...children) {
    const { request } = this.conversation.columns[x];
    const node = createElement(
      "div.cell",
      { role, "aria-colindex": x + 2, "aria-label": description, title: description },
      children,
    );
    node.cell = { request, row };
    node.style.left = `${this.labelWidth + x * this.cellWidth}px`;
    node.classList.toggle("current", request === this.cell.request);
    if (request === this.cell.request && row === this.cell.row) {
      node.id = "selected-cell";
      node.setAttribute("aria-selected", true);
    }
    return node;
  }

  handleKey(event) {
    if (event.altKey || event.metaKey || (event.ctrlKey && !["Home", "End"].includes(event.key))) return;
    const { columns, order } = this.conversation;
    const [x, y] = this.selectedIndexes;
    const pageRowCount = Math.max(1, Math.floor((this.node.clientHeight - this.headHeight) / ROW_HEIGHT) - 1);
    const target = {
      ArrowLeft: [x - 1, y],
      ArrowRight: [x + 1, y],
      ArrowUp: [x, y - 1],
      ArrowDown: [x, y + 1],
      PageUp: [x, y - pageRowCount],
      PageDown: [x, y + pageRowCount],
      Home: [0, event.ctrlKey ? -1 : y],
      End: [Infinity, event.ctrlKey ? Infinity : y],
    }[event.key];
    if (!target) return;
    event.preventDefault();
    const column = columns[Math.max(0, Math.min(columns.length - 1, target[0]))];
    const cell = { request: column.request, row: order[Math.min(order.length - 1, target[1])] ?? null };
    this.onSelect(cell, event.repeat ? "repeat" : "push");
  }
}
