"""What the inspector displays, in a real headless Chromium."""

import json
import re
from pathlib import Path

import pytest

from support.client import (
    HEADERS,
    LOOKUP,
    MODEL,
    THINK,
    Chat,
    post_messages,
    text_block,
    thinking_block,
    user_message,
    without_thinking,
)
from support.inspector_page import (
    get_selected_label,
    open_live_page,
    open_saved_page,
    resend_edited_text,
    start_chat,
    wait_for_selected_cell,
)
from support.pipeline import handle_request
from thinkcheck import cassettes
from thinkcheck.cli.output.results import Result
from thinkcheck.mockserver import MockServer
from thinkcheck.pipeline import journal

COOKBOOK = Path(__file__).parents[2] / "docs" / "cookbook.md"
MARKUP = '</script><img src=x onerror="window.hacked=1"><b id=mine>/*data*/ <!--'


def test_finding_and_its_diff_appear_without_a_reload(page, mock):
    open_live_page(page, mock)
    chat = Chat(mock)
    chat.add_turn(THINK, text_block("Owls\u200b hunt at night."))
    chat.add_turn()
    page.wait_for_selector("#verdict >> text=intact")
    chat.messages[1]["content"][1]["text"] = "Owls hunt at dusk."
    chat.send()
    page.wait_for_selector("#detail >> text=text-edited")
    assert page.title() == "✕ broken · thinkcheck"
    assert get_selected_label(page) == "text in request 3: edited, first change"
    assert page.locator(".before del").all_text_contents() == ["U+200B", "night"]
    assert page.locator(".after ins").all_text_contents() == ["dusk"]
    assert page.text_content(".after") == "Owls hunt at dusk."
    assert page.locator("[aria-label^='thinking in request 3']").all_inner_texts() == ["✓ valid", "! stale"]
    assert "Fix: keep the model's text as received" in page.inner_text(".card")
    assert "Basis: documented" in page.inner_text(".card")
    page.click("text=Raw response")
    page.wait_for_selector("details >> text=bound to a different conversation")


def test_identical_looking_texts_show_their_code_points(page, mock):
    resend_edited_text(mock, "caf\u00e9", "cafe\u0301")
    open_live_page(page, mock)
    assert (page.text_content("del"), page.text_content("ins")) == ("cafU+00E9", "cafeU+0301")


@pytest.mark.parametrize("is_saved", [False, True], ids=["live", "saved"])
def test_markup_is_displayed_as_text(page, mock, tmp_path, is_saved):
    chat = Chat(mock, system=MARKUP, tools=[LOOKUP | {"description": MARKUP}])
    chat.messages = [user_message(MARKUP)]
    chat.add_turn(thinking_block(MARKUP), text_block(MARKUP))
    chat.send(system=f"{MARKUP}<i>")
    if is_saved:
        result = Result(MARKUP, mock.report(), MARKUP, MARKUP, workspace=mock.workspace, command=MARKUP, rerun=MARKUP)
        open_saved_page(page, tmp_path, [result])
        assert page.locator(".run pre").all_text_contents() == [MARKUP] * 3
    else:
        open_live_page(page, mock)
    page.click("text=Raw request")
    page.wait_for_selector("details >> text=onerror")
    assert page.text_content("h2") == page.text_content("nav .conversation .name") == MARKUP
    assert page.text_content("ins") == "<i>"
    assert page.locator("img, #mine, i").count() == 0
    assert page.evaluate("window.hacked") is None


def test_page_follows_the_color_scheme(page, mock):
    open_live_page(page, mock)
    brightness = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert int(page.evaluate(brightness)) > 200
    page.emulate_media(color_scheme="dark")
    assert int(page.evaluate(brightness)) < 50


def test_500_turns_open_at_the_finding_and_render_only_visible_cells(page, mock):
    messages = [user_message("Go")]
    for turn in range(500):
        if turn == 400:
            messages[-2] = without_thinking(messages[-2])
        body = json.dumps({"model": MODEL, "max_tokens": 4096, "messages": messages}).encode()
        content = json.loads(handle_request(mock.workspace, HEADERS.items(), body).body)["content"]
        messages += [{"role": "assistant", "content": content}, user_message(f"Turn {turn}")]
    open_live_page(page, mock)
    assert get_selected_label(page) == "thinking in request 401: lost, first change"
    assert page.get_attribute("#grid", "aria-colcount") == "501"
    assert page.locator(".cell").count() < 1000
    page.focus("#grid")
    page.keyboard.press("Control+End")
    assert get_selected_label(page) == "text in request 500: issued"


def test_page_reports_evicted_requests(page, mock, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BODIES", 1)
    monkeypatch.setattr(journal, "MAX_RECORDS", 3)
    Chat(mock).add_turns(5)
    open_live_page(page, mock)
    assert "2 earlier requests evicted" in page.inner_text("#heading")
    page.click("[aria-label='Request 3, status 200']")
    page.click("text=Raw request")
    page.wait_for_selector("details >> text=Evicted")


def test_invalid_request_is_shown_with_its_finding(page, mock):
    post_messages(mock, [user_message("Hi")], surprise=1)
    open_live_page(page, mock)
    assert "field-unknown" in page.inner_text(".card")


def test_cross_origin_page_cannot_read_or_reset(chromium, mock):
    Chat(mock).add_turns(2)
    with MockServer() as other, chromium.new_page() as page:
        page.goto(f"{other.url}/_thinkcheck/health")
        outcomes = page.evaluate(
            """url => Promise.allSettled([
                fetch(`${url}/_thinkcheck/journal`).then(response => response.text()),
                fetch(`${url}/_thinkcheck/reset`, {method: "POST", mode: "no-cors"}).then(response => response.json()),
            ]).then(results => results.map(result => result.status))""",
            mock.url,
        )
    assert outcomes == ["rejected", "rejected"]
    assert mock.report().requests == 2


def test_empty_page_shows_the_base_url_and_the_dummy_key(page, mock):
    open_live_page(page, mock)
    expected = f"export ANTHROPIC_BASE_URL={mock.url} ANTHROPIC_API_KEY=thinkcheck-dummy-key"
    assert page.inner_text("#detail pre") == expected


def test_empty_page_suggests_no_dummy_key_while_recording(page, mock, tmp_path):
    with cassettes.record(tmp_path / "cassette.json", mock.url) as recorder:
        open_live_page(page, recorder)
        assert page.inner_text("#detail pre") == f"export ANTHROPIC_BASE_URL={recorder.url}"
        Chat(recorder).add_turns(1)


def build_long_prompt(digit):
    """Return 9 KB of text with `digit` in three places, the first two 320 words apart."""
    words = [f"word{index}" for index in range(1150)]
    words[10], words[331], words[700] = f"limit {digit}", f"retries {digit + 2}", f"day {digit + 4}"
    return " ".join(words)


def test_distant_changes_in_a_long_prompt_are_marked_separately(page, mock):
    Chat(mock, system=build_long_prompt(1)).add_turns(1).send(system=build_long_prompt(2))
    open_live_page(page, mock)
    assert page.locator("del").all_text_contents() == ["1", "3", "5"]
    assert page.locator("ins").all_text_contents() == ["2", "4", "6"]
    assert len(page.inner_text(".comparison")) < 1500


def test_changed_text_is_visible_in_a_small_window(page, mock):
    page.set_viewport_size({"width": 800, "height": 700})
    start_chat(mock, "A long prompt. " * 9, 12, system=build_long_prompt(1)).send(system=build_long_prompt(2))
    start_chat(mock, "A long prompt. " * 9)
    open_live_page(page, mock)
    assert page.is_visible(".later-run")
    for selector in ("#selected-cell", "del", "ins"):
        box = page.locator(selector).first.bounding_box()
        assert 0 < box["y"] < box["y"] + box["height"] < 700
        assert 0 < box["x"] < box["x"] + box["width"] < 800


def test_changed_credential_is_named_but_not_shown(page, mock):
    Chat(mock, system=f"Use sk-ant-api03-{'A' * 30}").add_turns(1).send(system=f"Use sk-ant-api03-{'B' * 30}")
    open_live_page(page, mock)
    assert "A credential differs." in page.inner_text(".comparison")
    assert "AAAA" not in page.content()
    assert "BBBB" not in page.content()


def test_legend_has_every_symbol_of_the_manual(page, mock):
    Chat(mock).add_turns(1)
    open_live_page(page, mock)
    assert {text[0] for text in page.locator("#legend .state").all_inner_texts()} == set("●○✓·!↓✕≠⇅+−?")


def test_each_inconclusive_conversation_gives_its_own_reason(page, mock):
    start_chat(mock, "One turn", 1)
    start_chat(mock, "No thinking", model="claude-haiku-4-5")
    start_chat(mock, "Intact")
    open_live_page(page, mock)
    assert page.locator(".reason").count() == 0
    for title, expected in [("One turn", "Send a second turn"), ("No thinking", "No reply had thinking")]:
        page.click(f"nav >> text={title}")
        page.wait_for_selector(f".reason >> text={expected}")


def test_raw_view_and_selection_load_after_a_reconnect(page, mock):
    start_chat(mock, "First")
    start_chat(mock, "Second")
    open_live_page(page, mock)
    page.route("**/inspector/*", lambda route: route.abort())
    page.click("text=Raw request")
    page.wait_for_selector("details >> text=not responding")
    page.unroute("**/inspector/*")
    page.wait_for_selector("details >> text=Second")
    page.route("**/inspector/*", lambda route: route.abort())
    page.click("nav >> text=First")
    page.wait_for_selector("#connection >> text=not responding")
    page.unroute("**/inspector/*")
    wait_for_selected_cell(page, "Request 2, status 200")
    page.wait_for_selector("details >> text=First")


def test_conversation_with_a_suspected_loss_is_not_intact(page, mock):
    chat = Chat(mock, tools=[LOOKUP]).add_turns(2)
    chat.send([user_message("Edited"), *map(without_thinking, chat.messages[1:])])
    report = mock.report()
    assert (report.reason_code, report.blocks_checked) == ("suspected-loss", 1)
    open_live_page(page, mock)
    assert page.inner_text("#heading .badge") == "? inconclusive"
    assert page.inner_text(".reason") == report.reason.replace("`", "")


def test_recipe_opens_in_the_page_and_stays_open_during_traffic(page, mock):
    Chat(mock, tools=[LOOKUP]).add_turns(1).send(tools=[LOOKUP, LOOKUP | {"name": "plot"}])
    open_live_page(page, mock)
    assert "thinkcheck explain tools-changed" in page.inner_text(".card")
    page.click(".card button")
    title = page.inner_text("#dialog-title")
    assert mock.report().findings[0].recipe == f"docs/cookbook.md#{title.lower().replace(' ', '-')}"
    section = COOKBOOK.read_text("utf-8").partition(f"## {title}\n")[2].partition("\n## ")[0]
    assert page.locator("dialog pre").all_text_contents() == re.findall(r"```python\n(.*?)\n```", section, re.DOTALL)
    assert page.locator("dialog th").all_text_contents() == ["Tool", "Send", "Beta"]
    resend_edited_text(mock, "One", "Two")
    page.wait_for_selector(".card >> text=text-edited")
    assert page.inner_text("#dialog-title") == title
    page.keyboard.press("Escape")
    assert not page.is_visible("dialog")


def test_page_shows_what_was_not_exercised(page, mock):
    start_chat(mock, "Streamed", 0).send(stream=True)
    start_chat(mock, "Unstreamed", tools=[LOOKUP | {"name": "plot"}])
    open_live_page(page, mock)
    assert page.inner_text(".thinking-count") == "It resent 1 thinking block."
    assert page.locator("#gaps b").all_inner_texts() == ["tool plot", "streaming", "display"]
    page.click("[aria-label='Request 2, status 200']")
    assert "did not exercise the prefix check" in page.inner_text(".thinking-count")
    page.click("header >> text=2 not exercised")
    assert page.locator("dialog b").all_inner_texts() == ["tool plot", "display"]
    assert "--tool" in page.inner_text("dialog")


def test_each_request_shows_its_cache_hit_or_miss(page, mock):
    chat = start_chat(mock, "Long prompt. " * 2000, cache_control={"type": "ephemeral"}, tools=[LOOKUP])
    chat.add_turn(tool_choice={"type": "none"})
    chat.send(cache_control=None)
    usage = mock.journal()[1].response.body["usage"]
    open_live_page(page, mock)
    assert page.locator(".head .cache").all_text_contents() == ["cache write", "cache hit", "cache miss", "–"]
    page.click("[aria-label='Request 2, status 200, cache hit']")
    assert page.inner_text(".cache-result") == (
        f"Cache hit: {usage['cache_read_input_tokens']:,} tokens read through messages.0.content.0, "
        f"{usage['cache_creation_input_tokens']:,} written, {usage['input_tokens']:,} uncached."
    )
    page.click("[aria-label='Request 3, status 200, cache miss']")
    assert "that request 2 cached could not be read, because tool_choice" in page.inner_text(".cache-result")
