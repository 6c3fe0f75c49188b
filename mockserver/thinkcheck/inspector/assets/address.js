// The selection, and its address in the URL fragment.
//
// A selection has the name of its section (`in`), and any of: `conversation`, `request`, `block` (a row's key),
// `finding` (a cause) and `time`. Request numbers restart after a reset, so `time` has the time of the request in
// milliseconds. The `Inspect:` lines of the request log use the same format.

const TEXT_PARAMETERS = ["in", "block", "finding"];
const PARAMETERS = ["in", "conversation", "request", "block", "finding", "time"];
// Browsers limit the rate of history updates, and a held key exceeds it.
const KEY_REPEAT_DELAY_MS = 150;

const toMilliseconds = (seconds) => Math.floor(seconds * 1000);

function formatAddress(selection) {
  const entries = PARAMETERS.map((name) => [name, selection[name]]).filter(([, value]) => value != null);
  return `#${new URLSearchParams(entries)}`;
}

/** Return the selection that the URL fragment describes, or null. An invalid number is NaN, which matches nothing. */
function parseAddress() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const entries = PARAMETERS.filter((name) => parameters.has(name)).map((name) => {
    const value = parameters.get(name);
    return [name, TEXT_PARAMETERS.includes(name) ? value : /^\d+$/.test(value) ? Number(value) : NaN];
  });
  return entries.length ? { in: "", ...Object.fromEntries(entries) } : null;
}

let addressTimer;

/**
 * Write the address of `selection`. `mode` is "push" for a new history entry, "replace", or "repeat" for a held key.
 * The history state has `isFollowing`, so that it persists across a reload, but is not part of a copied link.
 */
function writeAddress(selection, isFollowing, mode) {
  clearTimeout(addressTimer);
  // A bookmark of the empty page must follow findings too.
  const address = isFollowing && selection.conversation == null ? "" : formatAddress(selection);
  const url = location.pathname + location.search + address;
  if (mode === "repeat")
    addressTimer = setTimeout(writeAddress, KEY_REPEAT_DELAY_MS, selection, isFollowing, "replace");
  else if (mode === "push" && address !== location.hash) history.pushState({ isFollowing }, "", url);
  else if (address !== location.hash || history.state?.isFollowing !== isFollowing)
    history.replaceState({ isFollowing }, "", url);
}

/** Return the selection of a `FindingEntry`. One that has no request in the journal is shown in its section. */
function getFindingSelection(sectionName, [, finding, conversation, time]) {
  if (!time) return { in: sectionName, finding: finding.cause };
  return {
    in: sectionName,
    conversation,
    request: finding.request,
    finding: finding.cause,
    time: toMilliseconds(time),
  };
}

/**
 * Resolve `selection` against its `section` and `conversation`, either of which may be null.
 *
 * Return the completed `selection` with its `cell` and `finding`. If part of its target does not exist, the selection
 * is unchanged and `missing` names that part. If no part exists, `isGone` is true.
 */
function resolveSelection(selection, section, conversation, prefersLatest) {
  const getGoneResult = (missing) => ({ selection, missing, isGone: true });
  if (!section)
    return getGoneResult(
      savedReport ? `Result “${selection.in}”` : `Workspace ${selection.in ? `/w/${selection.in}` : "/"}`,
    );
  const findByCause = (entries) => entries.find(([, { cause }]) => cause === selection.finding);
  const missingFinding = `Finding ${selection.finding}`;
  if (selection.conversation == null) {
    const finding = findByCause(section.findings);
    return { selection, finding, missing: selection.finding && !finding && missingFinding };
  }
  const name = selection.request == null ? `Conversation ${selection.conversation}` : `Request ${selection.request}`;
  if (!conversation) return getGoneResult(name);
  const column =
    selection.request == null
      ? conversation.getDefaultColumn(prefersLatest)
      : conversation.getColumn(selection.request);
  const time = toMilliseconds(column?.time ?? 0);
  if ((!column && selection.request != null) || (selection.time ?? time) !== time) return getGoneResult(name);
  if (!column) return { selection: { ...selection, time }, finding: findByCause(conversation.findings) };

  const entries = conversation.getFindings(column);
  const namedFinding = findByCause(entries);
  // An empty `block` selects the header of a column that has a default row.
  const namedRow = selection.block === "" ? null : conversation.rowsByKey.get(selection.block);
  const defaultRow = conversation.getDefaultRow(column, namedFinding);
  const row = namedRow === undefined ? defaultRow : namedRow;
  const finding = namedFinding ?? conversation.getFindingForRow(column, row);
  const cell = { request: column.request, row };
  if (selection.block && namedRow === undefined)
    return { selection, cell, finding, missing: `Block ${selection.block}` };
  if (selection.finding && !namedFinding) return { selection, cell, finding, missing: missingFinding };
  const block = row === null ? (defaultRow === null ? null : "") : conversation.rows[row].key;
  return {
    selection: { ...selection, request: column.request, block, finding: finding?.[1].cause, time },
    cell,
    finding,
  };
}
