// The selected block: its state, and its issued and resent values.

/** Split the `Segment`s of word_diff.py before each omission of equal text, so that the two sides stay aligned. */
function splitIntoHunks(segments) {
  const hunks = [[]];
  segments.forEach((segment, index) => {
    const [kind, , omittedLength] = segment;
    if (kind === "same" && omittedLength && index > 0 && index < segments.length - 1) hunks.push([]);
    hunks.at(-1).push(segment);
  });
  return hunks;
}

const renderGap = ([kind, , length]) =>
  createElement("span.gap", `… ${formatCount(length, `${kind === "same" ? "equal" : kind} character`)} …`);

function renderHunk(hunk, absentSide) {
  const sides = [
    ["before", "del", hunk.filter(([kind]) => kind !== "added")],
    ["after", "ins", hunk.filter(([kind]) => kind !== "removed")],
  ];
  const [before, after] = sides.map(([, , segments]) => segments.map(([, text]) => text).join(""));
  const looksIdentical = before.normalize("NFKC") === after.normalize("NFKC");
  // Show symbols for whitespace where it may be the only difference, but not within a sentence.
  const getPattern = (text) =>
    looksIdentical
      ? INVISIBLE_OR_NON_ASCII
      : /\S\s+\S/.test(text) && text.length > 12
        ? INVISIBLE
        : INVISIBLE_OR_WHITESPACE;
  return sides.map(([side, tag, segments]) => {
    const nodes = segments.map((segment) => {
      const [kind, text, omittedLength] = segment;
      if (omittedLength) return renderGap(segment);
      return kind === "same" ? renderText(text) : createElement(tag, renderText(text, getPattern(text)));
    });
    return createElement(`pre.${side}`, side === absentSide ? createElement("span.muted", "(absent)") : nodes);
  });
}

function renderFieldChange({ name, segments, absent }) {
  const hunks = splitIntoHunks(segments);
  const rows = hunks.map((hunk, index) =>
    index
      ? [createElement("div.field", renderGap(hunk[0])), renderHunk(hunk.slice(1), absent)]
      : renderHunk(hunk, absent),
  );
  return [
    createElement("div.field", renderText(name), hunks.length > 1 && ` (changed in ${hunks.length} passages)`),
    segments.length ? rows : renderRemark("A credential differs."),
  ];
}

const renderRemark = (text) => createElement("p.remark.muted", text);

function renderTurn(conversation, ids, changedId, side) {
  const lines = ids.map((id) => {
    const { kind, label } = conversation.rows[id];
    const thinkingIds = conversation.order.filter((otherId) => {
      const row = conversation.rows[otherId];
      return row.turn === conversation.rows[id].turn && isThinking(row);
    });
    const name = thinkingIds.length > 1 && thinkingIds.includes(id) ? `${kind}#${thinkingIds.indexOf(id) + 1}` : kind;
    const tag = id !== changedId ? "span" : side === "before" ? "del" : "ins";
    return createElement("div.line", createElement(tag, createElement("b", name), " ", renderText(label)));
  });
  return createElement(`pre.${side}`, lines.length ? lines : createElement("span.muted", "(absent)"));
}

function renderComparison(conversation, column, id) {
  const row = conversation.rows[id];
  const change = column.changes[id];
  const [before, after] = row.role === "assistant" ? ["Issued", "Resent"] : ["Sent before", "Sent"];
  let body = (change.fields ?? []).map(renderFieldChange);
  if (change.omitted_field_count)
    body.push(renderRemark(`${formatCount(change.omitted_field_count, "more field")} changed.`));
  if (change.before || change.after) {
    body = ["before", "after"].map((side) => renderTurn(conversation, change[side] ?? [], id, side));
  } else if (!body.length) {
    const { name } = conversation.getState(column, id);
    const renderSide = (side, absent) =>
      createElement(`pre.${side}`, absent ? createElement("span.muted", "(absent)") : renderText(row.excerpt));
    body = [renderSide("before", name === "inserted"), renderSide("after", name === "removed" || name === "lost")];
    if (name === "edited") body = renderRemark("The difference is in a credential, or is nested too deeply to show.");
  }
  return createElement(
    "div.comparison",
    createElement("h4", `− ${before}`),
    createElement("h4", `+ ${after} in request ${column.request}`),
    body,
  );
}

/** Return the column and row of the change that explains a cell, if there is one. */
function findExplainingChange(conversation, column, id) {
  const name = id === null ? null : conversation.getState(column, id)?.name;
  if (column.changes[id]) return [column, id];
  if (name === "lost" || name === "removed") {
    const earlier = conversation.columns.findLast((other) => other.request < column.request && other.changes[id]);
    return earlier && [earlier, id];
  }
  if (column.first_change && (id === null || name === "stale" || name === "dropped")) {
    const origin = conversation.getColumn(column.first_change[0]);
    return origin && [origin, column.first_change[1]];
  }
  return null;
}

function renderBlockPanel(conversation, column, id) {
  const cause = findExplainingChange(conversation, column, id);
  const renderPath = (owner, row) => createElement("code", owner.changes[row]?.path ?? conversation.rows[row].path);
  const parts = [];
  if (id !== null) {
    const row = conversation.rows[id];
    const state = conversation.getState(column, id);
    const first = column.first_change?.[0] === column.request && column.first_change[1] === id;
    const unreadable = state?.name === "dropped" && column.has_unreadable_thinking && !column.first_change;
    parts.push(
      createElement(
        "h3",
        state && renderState(state),
        " ",
        renderPath(column, id),
        " ",
        first && createElement("span.tag", "first change"),
      ),
      createElement(
        "p.muted",
        state?.description ?? "It is not part of this request.",
        unreadable && " This model or account cannot read it.",
        state?.name === "edited" && !cause && " Only the first changes of a request are compared; see its raw text.",
      ),
    );
    if (!cause) {
      const origin = row.request
        ? `${row.is_issued ? "Issued" : "First sent"} in request ${row.request}`
        : "As first seen";
      parts.push(
        createElement(
          "div.comparison.single",
          createElement("h4", origin),
          createElement("pre", renderText(row.excerpt)),
        ),
      );
    }
  }
  if (cause) {
    if (cause[1] !== id) parts.push(createElement("p", "The first change is at ", renderPath(...cause), "."));
    parts.push(renderComparison(conversation, ...cause));
  }
  return { hasComparison: Boolean(cause), node: parts.length > 0 && createElement("div.block", parts) };
}
