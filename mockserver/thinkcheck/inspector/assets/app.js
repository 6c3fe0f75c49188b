// Loads the data, tracks the selection, and renders the page.

const POLL_MS = 400;

async function fetchJson(path, query, options) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, options);
  if (!response.ok) throw new Error(`${path}: ${response.status}`);
  return response.json();
}

/** A section with an `owner` has that section's requests, and its own findings. */
function getSavedData(resource, name, number) {
  const index = sections.findIndex((section) => section.name === name);
  const data = savedReport[resource][index][number];
  const { owner } = sections[index];
  const shared = owner !== null && getSavedData(resource, owner, number);
  if (!shared) return data;
  return resource === "raw" ? shared : { ...data, rows: shared.rows, order: shared.order, columns: shared.columns };
}

/** Load the "conversation" or the "raw" exchange with `number` in the section `name`. */
async function loadData(resource, name, number) {
  if (savedReport) return getSavedData(resource, name, number);
  return fetchJson(`${name && `/w/${encodeURIComponent(name)}`}/_thinkcheck/inspector/${resource}`, { number });
}

let sections = [];
// The revision of `sections`. An empty one makes the server send them again.
let revision = "";
// See address.js. While `followCheckbox` is checked, each update replaces it.
let selection = parseAddress();
// What is on screen: the result of `resolveSelection`, with its `section` and `conversation`.
let view = {};
let renderCount = 0;
const followCheckbox = getById("follow");
const list = new ListView(getById("list"), selectTarget);
const grid = new GridView(getById("grid"), selectCell);

/** Show a selection that the user made. `historyMode` is as for `writeAddress`. */
function selectTarget(newSelection, historyMode) {
  selection = newSelection;
  followCheckbox.checked = false;
  writeAddress(selection, false, historyMode);
  loadSelection(historyMode === "repeat" ? "repeat" : "replace", "center").catch(showOffline);
}

/** Select a cell of the conversation on screen. Without a `row`, select the default row of the request. */
function selectCell({ request, row }, historyMode, alignment = "nearest") {
  const { section, conversation } = view;
  const block = row === null ? "" : conversation.rows[row]?.key;
  selection = { in: section.name, conversation: view.selection.conversation, request, block };
  followCheckbox.checked = false;
  renderCount++;
  renderSelection(section, conversation, historyMode, alignment);
}

/** Select the latest failure, or else the latest request. A saved page opens at its first result, the worst. */
function getDefaultSelection() {
  const candidates = savedReport ? sections.slice(0, 1) : sections;
  const summaries = candidates.flatMap(({ name, conversations }) => conversations.map((item) => ({ name, ...item })));
  const broken = summaries.filter((summary) => summary.verdict === "broken");
  // The finding or failure that determines the status may belong to no conversation.
  const section = candidates.find(({ status }) => (savedReport ? status !== "intact" : status === "broken"));
  if (section && !broken.length) return { in: section.name };
  const summary = savedReport
    ? summaries[0]
    : (broken.sort((a, b) => b.failure_time - a.failure_time)[0] ?? summaries.sort((a, b) => b.time - a.time)[0]);
  return { in: summary?.name ?? sections[0]?.name ?? "", conversation: summary?.conversation };
}

/** Load the conversation of `selection`, and render it unless the selection has changed meanwhile. */
async function loadSelection(historyMode, alignment) {
  const renderId = ++renderCount;
  const section = sections.find(({ name }) => name === selection.in);
  // An invalid request joins a conversation once it is retried, which can be after its link was printed.
  const entry = section?.findings.find(([, { request }]) => request === selection.request);
  if (entry && selection.conversation === 0) selection.conversation = entry[2];
  const number = selection.conversation;
  list.markSelection(getListKey(selection.in, number));
  const data = section && Number.isSafeInteger(number) ? await loadData("conversation", section.name, number) : null;
  await waitForPointer(false);
  if (renderId !== renderCount) return;
  const conversation = data?.summary ? new Conversation(data) : null;
  renderSelection(section, conversation, historyMode, alignment);
}

function renderSelection(section, conversation, historyMode, alignment) {
  const previous = view;
  view = { section, conversation, ...resolveSelection(selection, section, conversation, !savedReport) };
  selection = view.selection;
  // An update must not interrupt the delay of a held key, or scroll a grid whose selection has not moved.
  const hasMoved = formatAddress(selection) !== formatAddress(previous.selection ?? {});
  if (hasMoved || historyMode) writeAddress(selection, followCheckbox.checked, historyMode ?? "replace");
  list.markSelection(view.isGone ? null : getListKey(selection.in, selection.conversation));
  replaceContent(getById("heading"), !view.isGone && renderHeading());
  replaceContent(getById("notices"), renderNotices());
  if (section?.name !== previous.section?.name || selection.conversation !== previous.selection?.conversation)
    document.querySelector("main").scrollTop = 0;
  getById("grid").hidden = getById("below-grid").hidden = !view.cell;
  if (view.cell) grid.showConversation(conversation, view.cell, hasMoved && (alignment ?? "center"));
  renderDetail();
}

function renderHeading() {
  const { section, conversation } = view;
  if (!conversation) {
    const name = createElement("h2", renderText(getSectionName(section)));
    return [name, renderBadge(section.status), createElement("span.muted", section.coverage)];
  }
  const { summary, evicted_request_count: evictedCount } = conversation;
  return [
    createElement("h2", renderText(getConversationName(summary))),
    renderBadge(summary.verdict),
    renderTime(summary.start_time),
    createElement(
      "span.muted",
      formatCoverage(summary),
      evictedCount > 0 && `; ${formatCount(evictedCount, "earlier request")} evicted`,
    ),
  ];
}

/** Render what the user should read first: a missing target, the reason for the status, and a later run. */
function renderNotices() {
  const { section, conversation, missing, isGone } = view;
  const summary = !isGone && conversation?.summary;
  const reason = summary ? summary.reason : !isGone && section.reason !== section.run?.failure && section.reason;
  const laterRun = !savedReport && summary?.title && findLaterRun(section, summary);
  const getOwner = ({ owner, name }) => owner ?? name;
  const sharingNames = sections
    .filter((other) => summary && other !== section && other.status !== "skipped")
    .filter((other) => getOwner(other) === getOwner(section))
    .map(({ name }) => name);
  return [
    missing && renderMissingNotice(),
    reason && !isEmpty() && createElement("p.notice.reason", renderMessage(reason)),
    sharingNames.length > 0 &&
      createElement("p.muted.shared", "These requests also tested ", renderText(sharingNames.join(", ")), "."),
    laterRun &&
      createElement(
        "p.later-run",
        renderLink(
          { in: section.name, conversation: laterRun.conversation },
          "A later run of this prompt started at ",
          renderTime(laterRun.start_time),
        ),
        " ",
        renderBadge(laterRun.verdict),
      ),
  ];
}

function findLaterRun(section, summary) {
  const runs = section.conversations.filter(
    ({ title, start_time }) => title === summary.title && start_time > summary.time,
  );
  return runs.sort((a, b) => b.start_time - a.start_time)[0];
}

function renderMissingNotice() {
  const explanation = savedReport
    ? "is not in this report. The link may be from another run."
    : view.isGone
      ? "is gone. It was cleared or evicted, or the server was restarted."
      : "is no longer part of this request or report.";
  const button = createElement(
    "button",
    { "data-key": "default" },
    savedReport ? "Show the first result" : "Show the latest",
  );
  button.addEventListener("click", () => startFollowing("push"));
  return createElement(
    "p.notice.missing",
    { role: "alert" },
    renderText(view.missing),
    ` of this link ${explanation} `,
    button,
  );
}

const isEmpty = () =>
  !savedReport && sections.every((section) => !section.conversations.length && !section.findings.length);

function renderDetail() {
  const { section, conversation, cell, isGone } = view;
  const column = cell && conversation.getColumn(cell.request);
  const inputs = isGone
    ? null
    : column
      ? [column.time, conversation.getFindings(column)]
      : (conversation ?? section).findings;
  renderIfChanged(getById("detail"), [selection, inputs, isEmpty()], () => [
    cell
      ? renderRequestDetail(view, (number) => loadData("raw", section.name, number))
      : !isGone && renderReportDetail(view),
    isEmpty() && renderConnectionHelp(),
  ]);
  const gaps = isGone ? [] : (conversation ?? section).not_exercised;
  const gapsTitle = `Not exercised in this ${conversation ? "conversation" : savedReport ? "result" : "workspace"}`;
  renderIfChanged(
    getById("gaps"),
    [gapsTitle, gaps],
    () => gaps.length > 0 && [createElement("h3", gapsTitle), renderGaps(gaps)],
  );
  const run = !isGone && section.run;
  renderIfChanged(getById("rerun"), run, () => run?.rerun && renderShellLine("Rerun", run.rerun));
  renderIfChanged(getById("run"), run, () => run && renderCommandRun(run));
  if (!cell) document.querySelector(".card[aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

function renderVerdict() {
  const statuses = sections.map((section) => section.status).filter((status) => status !== "skipped");
  const intact = statuses.length > 0 && statuses.every((status) => status === "intact");
  const verdict = savedReport?.verdict ?? (statuses.includes("broken") ? "broken" : intact ? "intact" : "inconclusive");
  renderIfChanged(getById("verdict"), verdict, () => renderBadge(verdict));
  document.title = `${VERDICT_SYMBOLS[verdict]} ${verdict} · thinkcheck`;
}

function updateSections({ sections: newSections, not_exercised: gaps }) {
  sections = newSections;
  renderIfChanged(
    getById("not-exercised"),
    gaps,
    () =>
      gaps.length > 0 &&
      renderDialogButton(`${gaps.length} not exercised`, "Not exercised by any conversation", () => renderGaps(gaps)),
  );
  if (followCheckbox.checked) selection = getDefaultSelection();
  renderVerdict();
  list.showSections(sections);
  return loadSelection();
}

function startFollowing(historyMode) {
  followCheckbox.checked = true;
  selection = getDefaultSelection();
  loadSelection(historyMode).catch(showOffline);
}

async function clearWorkspaces() {
  // With the page's own referrer policy, a browser may send `Origin: null`, which the server rejects.
  await fetchJson("inspector/clear", {}, { method: "POST", referrerPolicy: "same-origin" });
  followCheckbox.checked = true;
  writeAddress({}, true, "push");
  await refreshSections();
}

function showConnection(text, state) {
  renderIfChanged(getById("connection"), text, () => createElement(`span.${state}`, text));
}

function showOffline(error) {
  if (!(error instanceof TypeError)) console.error(error);
  // Whatever failed to load is loaded again with the next response.
  revision = "";
  showConnection("○ The server is not responding. Retrying…", "offline");
}

let refreshCount = 0;

/** Fetch and render the sections if they have changed. Return the milliseconds that the server took. */
async function refreshSections() {
  await waitForPointer(true);
  const [refreshId, startTime] = [++refreshCount, performance.now()];
  const overview = await fetchJson("inspector/overview", { revision });
  const overviewTime = performance.now() - startTime;
  await waitForPointer(true);
  if (refreshId !== refreshCount) return overviewTime;
  const updateStartTime = performance.now();
  revision = overview.revision;
  if (overview.sections) await updateSections(overview);
  showConnection("● live", "muted");
  retryRawPanels();
  return overviewTime + performance.now() - updateStartTime;
}

async function pollServer(previousDuration = 0) {
  const duration = (await refreshSections().catch(showOffline)) ?? 0;
  // Back off in proportion to the response time, but not for one slow response, such as the first diff.
  const delay = Math.min(10_000, 3 * Math.min(duration, previousDuration));
  setTimeout(pollServer, Math.max(POLL_MS, delay), duration);
}

function handlePageKey(event) {
  if (
    !view.cell ||
    getById("dialog").open ||
    event.altKey ||
    event.ctrlKey ||
    event.metaKey ||
    !["n", "p"].includes(event.key)
  )
    return;
  const column = view.conversation.findChangedColumn(view.cell.request, event.key === "n");
  if (column) selectCell({ request: column.request }, event.repeat ? "repeat" : "push", "center");
  event.preventDefault();
}

addEventListener("keydown", handlePageKey);
// It also occurs for a link within the page, and for an edit of the fragment.
addEventListener("popstate", () => {
  const target = parseAddress();
  if (target) selectTarget(target, "replace");
  else if (sections.length) startFollowing("replace");
});
followCheckbox.addEventListener("change", () =>
  followCheckbox.checked ? startFollowing("push") : selectTarget(view.selection ?? { in: "" }, "replace"),
);
getById("clear").addEventListener("click", () => clearWorkspaces().catch(showOffline));
setChildren(getById("legend"), Object.values(STATES).map(renderLegendItem), createElement("span.tag", "first change"));
getById("controls").hidden = Boolean(savedReport);
followCheckbox.checked = !selection || Boolean(history.state?.isFollowing);
if (savedReport) updateSections(savedReport);
else pollServer();
