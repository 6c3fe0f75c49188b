"""Render the page as one file. A live page fetches its data from the server, and a saved page embeds it."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from itertools import accumulate, chain, zip_longest
from typing import NamedTuple

from msgspec import Raw
from msgspec.json import decode
from msgspec.structs import replace

from thinkcheck.findings import Report
from thinkcheck.findings.coverage import Gaps
from thinkcheck.inspector.grid import Grid
from thinkcheck.inspector.recipes import load_recipes
from thinkcheck.inspector.views import CommandRun, RawExchange, ReportView, Section, merge_report_gaps
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.wire.codec import encode_json

_SCRIPTS = (
    "text.js",
    "states.js",
    "address.js",
    "pointer.js",
    "grid.js",
    "comparison.js",
    "raw.js",
    "dialog.js",
    "detail.js",
    "list.js",
    "app.js",
)
_STATUS_ORDER = ("broken", "failed", "inconclusive", "intact", "skipped")
# The number of characters of raw requests and responses in a saved page, and the limit for its passed results.
_RAW_BUDGET, _PASSED_RAW_BUDGET = 4_000_000, 1_000_000


class PageSection(NamedTuple):
    """One result of a command."""

    name: str
    status: str
    reason: str
    report: Report
    workspace: Workspace | None
    run: CommandRun | None = None


class _PageEntry(NamedTuple):
    """One section of a saved page, as JSON."""

    status: str
    gaps: Gaps
    section: Raw
    conversations: Raw
    raw: Raw


@cache
def _load_template() -> tuple[str, str]:
    """Return the HTML with its script and style inlined, and the content security policy that allows them."""
    assets = files(__package__) / "assets"
    html, style, *scripts = ((assets / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS))
    script = "\n".join(scripts)
    hashes = [base64.b64encode(hashlib.sha256(source.encode()).digest()).decode() for source in (script, style)]
    policy = (
        f"default-src 'none'; script-src 'sha256-{hashes[0]}'; style-src 'sha256-{hashes[1]}'; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    return html.replace("/*style*/", style).replace("/*script*/", script), policy


def render_live_page(dummy_key: str | None) -> tuple[bytes, dict[str, str]]:
    """Return the page and its response headers. The page tells the user to export `dummy_key`, if there is one."""
    template, policy = _load_template()
    policy += "; connect-src 'self'"
    return _fill_template(template, policy, {"dummy_key": dummy_key}), {
        "content-type": "text/html; charset=utf-8",
        "content-security-policy": f"{policy}; frame-ancestors 'none'",
        "referrer-policy": "no-referrer",
    }


def render_saved_page(verdict: str, results: Iterable[PageSection]) -> bytes:
    """Return a page that shows `results`, the broken ones first, and needs no server."""
    return render_page_parts(verdict, [encode_page_part(results, _RAW_BUDGET)])


def render_page_parts(verdict: str, parts: Iterable[bytes]) -> bytes:
    """Return a page that shows the results of `encode_page_part`, which other processes may have encoded."""
    entries = [entry for part in parts for entry in decode(part, type=list[_PageEntry])]
    entries.sort(key=lambda entry: _STATUS_ORDER.index(entry.status))
    raw_lengths = accumulate((len(entry.raw) for entry in entries), initial=0)
    report = {
        "verdict": verdict,
        "not_exercised": merge_report_gaps([entry.gaps for entry in entries]),
        "sections": [entry.section for entry in entries],
        "conversation": [entry.conversations for entry in entries],
        # Each part has its own budget, which counts characters before they are escaped as JSON.
        "raw": [
            entry.raw if length < 2 * _RAW_BUDGET else {} for entry, length in zip(entries, raw_lengths, strict=False)
        ],
    }
    return _fill_template(*_load_template(), {"report": report})


def encode_page_part(results: Iterable[PageSection], raw_budget: int) -> bytes:
    """Return the page's data for `results`, with about `raw_budget` characters of raw requests and responses."""
    views, sections, conversations = [], [], []
    name_counts: Counter[str] = Counter()
    # For each workspace, the name of its first section and the grids that only that section stores.
    owners: dict[Workspace | None, tuple[str, dict[int, Grid]]] = {}
    for result in sorted(results, key=lambda result: _STATUS_ORDER.index(result.status)):
        # An address identifies a section by its name.
        name_counts[result.name] += 1
        name = result.name if name_counts[result.name] == 1 else f"{result.name} ({name_counts[result.name]})"
        owner_name, grids = owners.setdefault(result.workspace, (name, {})) if result.workspace else (name, {})
        views.append(view := ReportView(result.report, result.workspace))
        section = view.build_section(name, result.status, result.reason)
        sections.append(replace(section, run=result.run, owner=None if owner_name == name else owner_name))
        details = {}
        for number in (summary.conversation for summary in section.conversations):
            detail, grid = view.build_conversation(number, grids.get(number))
            details[number] = replace(detail, rows=[], order=[], columns=[]) if number in grids else detail
            if owner_name == name:
                grids[number] = grid
        conversations.append(details)
    raw_exchanges = _select_raw_exchanges(views, sections, raw_budget)
    entries = zip(views, sections, conversations, raw_exchanges, strict=True)
    return encode_json([(section.status, view.report.gaps, section, *data) for view, section, *data in entries])


def _fill_template(template: str, policy: str, data: dict[str, object]) -> bytes:
    # With `<` escaped, no text in a conversation can close the element that contains the data.
    escaped_data = encode_json(data | {"recipes": load_recipes()}).replace(b"<", b"\\u003c")
    return template.replace("/*policy*/", policy).encode().replace(b"/*data*/", escaped_data)


def _select_raw_exchanges(
    views: list[ReportView], sections: list[Section], budget: int
) -> list[dict[int, RawExchange]]:
    """Return each view's exchanges by number, within `budget`. Only the first section of a workspace has any.

    The requests with findings come first, and then the latest of each section, the passed sections last.
    """
    indexes = {section.name: index for index, section in enumerate(sections)}
    failing_requests = [
        (indexes[section.owner or section.name], finding.request)
        for section in sections
        for category, finding, *_ in section.findings
        if category == "failing"
    ]
    passed: list[list[tuple[int, int]]] = []
    not_passed: list[list[tuple[int, int]]] = []
    for index, (view, section) in enumerate(zip(views, sections, strict=True)):
        if section.owner is None:
            requests = [(index, number) for number in reversed(view.records)]
            (passed if section.status in ("intact", "skipped") else not_passed).append(requests)
    exchanges: list[dict[int, RawExchange]] = [{} for _ in views]
    for groups, limit in (([failing_requests], budget), (not_passed, budget), (passed, _PASSED_RAW_BUDGET)):
        budget = min(budget, limit)
        for index, number in filter(None, chain.from_iterable(zip_longest(*groups))):
            if budget > 0 and number not in exchanges[index] and (exchange := views[index].build_raw_exchange(number)):
                exchanges[index][number] = exchange
                budget -= len(exchange.request) + len(exchange.response)
    return exchanges
