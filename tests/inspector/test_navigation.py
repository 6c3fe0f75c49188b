"""Selection, addresses and live updates, in a real headless Chromium."""

import re
import time
from types import SimpleNamespace

import pytest

from support.client import Chat, build_binding_fields, user_message
from support.inspector_page import (
    get_address,
    get_selected_label,
    open_live_page,
    resend_edited_text,
    start_chat,
    wait_for_selected_cell,
)
from thinkcheck.cli.output.request_log import RequestLogger


def test_keyboard_navigates_the_grid_and_the_list(page, mock):
    Chat(mock, system="Another").add_turns(2)
    resend_edited_text(mock, "One", "Two")
    open_live_page(page, mock)
    page.focus("#follow")
    for _ in range(2):
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "grid"
    key_presses = [
        ("ArrowLeft", "text in request 4: same"),
        ("ArrowUp", "thinking in request 4: valid"),
        ("Home", "thinking in request 3: issued"),
        ("n", "text in request 5: edited, first change"),
    ]
    for key, expected in key_presses:
        page.keyboard.press(key)
        assert get_selected_label(page) == expected
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowDown")
    page.wait_for_selector("#heading >> text=intact")
    assert page.evaluate("document.activeElement.getAttribute('aria-current')") == "true"


def test_selection_persists_during_traffic_and_the_page_survives_a_reset(page, mock):
    chat = Chat(mock).add_turns(2)
    open_live_page(page, mock)
    page.click("[aria-label='thinking in request 1: issued']")
    chat.send(system="New")
    page.wait_for_selector("#heading >> text=broken")
    assert get_selected_label(page) == "thinking in request 1: issued"
    mock.reset()
    page.wait_for_selector("text=Point a client here")
    assert "Request 1 of this link is gone" in page.inner_text(".missing")
    Chat(mock).add_turns(2)
    page.wait_for_selector("nav .conversation >> text=intact")


def test_link_opens_its_request_in_its_workspace(page, mock):
    resend_edited_text(mock.in_workspace("café"), "One", "Two")
    resend_edited_text(mock, "Three", "Four")
    page.goto(f"{mock.url}/_thinkcheck/#in=caf%C3%A9&conversation=1&request=3")
    assert page.text_content("ins") == "Two"
    assert page.locator("nav .section .name").all_inner_texts() == ["Root workspace", "/w/café"]
    open_live_page(page, mock.in_workspace("café"))
    assert page.locator("nav .section .name").all_inner_texts() == ["/w/café"]


def test_clear_resets_every_listed_workspace_and_follows_the_next_run(page, mock):
    resend_edited_text(mock, "One", "Two")
    start_chat(mock.in_workspace("named"), "Other prompt")
    open_live_page(page, mock)
    page.click("nav >> text=Other prompt")
    page.click("#clear")
    page.wait_for_selector("text=Point a client here")
    assert page.locator("nav .conversation, .missing").count() == 0
    assert get_address(page) == {}
    assert (mock.report().requests, mock.in_workspace("named").report().requests) == (0, 0)
    start_chat(mock, "Fixed")
    wait_for_selected_cell(page, "Request 2, status 200")
    page.wait_for_selector("#verdict >> text=intact")
    with pytest.raises(AssertionError, match="before a reset"):
        mock.assert_intact()


def test_clear_on_the_page_of_a_workspace_resets_no_other(page, mock):
    clients = [mock, mock.in_workspace("a"), mock.in_workspace("b")]
    for client in clients:
        Chat(client).add_turns(1)
    open_live_page(page, clients[1])
    page.click("#clear")
    page.wait_for_selector(f"text={mock.url}/w/a ")
    assert [client.report().requests for client in clients] == [1, 0, 1]


def test_rerun_is_listed_first_with_its_time(page, mock):
    start_chat(mock, "Same prompt").send(system="New")
    start_chat(mock, "Same prompt")
    records = mock.workspace.journal.records
    for record in list(records)[:3]:
        record.time -= 2 * 24 * 3600 + 60
    rerun_time, first_time = (time.strftime("%H:%M:%S", time.localtime(records[index].time)) for index in (3, 0))
    open_live_page(page, mock)
    assert page.locator("nav .conversation .badge").all_text_contents() == ["✓ intact", "✕ broken"]
    times = page.locator("nav time").all_text_contents()
    assert times[0] == rerun_time
    assert re.fullmatch(rf".+ {first_time}", times[1]), "a time of another day has its date"
    assert page.inner_text("#heading time") == times[1]
    assert page.inner_text(".later-run") == f"A later run of this prompt started at {rerun_time} ✓ intact"
    page.click(".later-run a")
    wait_for_selected_cell(page, "Request 5, status 200")


def test_following_goes_to_the_latest_failure_in_any_conversation(page, mock):
    first, second = start_chat(mock, "First", system="A"), start_chat(mock, "Second", system="A")
    open_live_page(page, mock)
    first.send(system="B")
    wait_for_selected_cell(page, "system in request 5: edited, first change")
    second.send(system="B")
    wait_for_selected_cell(page, "system in request 6: edited, first change")
    first.send(system="C")  # The report counts this as another occurrence of the first finding.
    wait_for_selected_cell(page, "system in request 7: edited, first change")
    second.send([user_message("Edited"), *second.messages[1:]])
    start_chat(mock, "Correct")
    page.wait_for_selector("nav >> text=Correct")
    wait_for_selected_cell(page, "text in request 8: edited, first change")


def test_click_is_not_lost_when_traffic_arrives_between_press_and_release(chromium, mock, request):
    page = chromium.new_page()  # A fake clock cannot be removed from the shared page.
    request.addfinalizer(page.close)
    start_chat(mock, "Target")
    busy_chat = start_chat(mock, "Busy")
    page.clock.install()
    open_live_page(page, mock)
    target = page.locator("nav .conversation", has_text="Target")
    element = target.element_handle()
    target.hover()
    page.mouse.down()
    busy_chat.add_turn()
    start_chat(mock, "Inserted above")
    # Advance the page's timers, and let any poll that they start complete.
    for _ in range(5):
        page.clock.run_for(1000)
        page.evaluate("fetch('inspector/overview')")
    page.mouse.up()
    wait_for_selected_cell(page, "Request 2, status 200")
    page.wait_for_selector("nav >> text=Inserted above")
    assert element.evaluate("node => node.isConnected && node.ariaCurrent") == "true"


def test_address_identifies_the_finding_and_the_block(page, mock):
    chat = start_chat(mock, "Prompt", system="A")
    chat.send([user_message("Edited"), *chat.messages[1:]], system="B")
    open_live_page(page, mock)
    request_time = str(int(mock.workspace.journal.records[2].time * 1000))
    request = {"in": "", "conversation": "1", "request": "3", "time": request_time}
    assert get_address(page) == request | {"block": "system", "finding": "system-changed"}
    page.click(".card >> text=message-edited")
    wait_for_selected_cell(page, "text in request 3: edited")
    assert get_address(page) == request | {"block": "messages.0.content.0", "finding": "message-edited"}
    page.click("[aria-label='Request 3, status 400, with a finding']")
    header_url = page.evaluate("location.href")
    page.locator("[aria-label='thinking in request 3: stale']").last.click()
    assert get_address(page)["block"] == "messages.3.content.0"
    page.reload()
    assert page.inner_text(".block h3 code") == "messages.3.content.0"
    page.goto("about:blank")
    page.goto(header_url)
    assert get_selected_label(page) == "Request 3, status 400, with a finding"


def test_address_distinguishes_the_blocks_of_two_branches(page, mock):
    chat = start_chat(mock, "Prompt", 1)
    chat.send()
    chat.send([*chat.messages[:2], user_message("Another branch")])
    open_live_page(page, mock)
    page.click("[aria-label='text in request 3: sent']")
    page.reload()
    assert "Another branch" in page.inner_text(".comparison")


def test_back_and_forward_return_to_each_selection(page, mock):
    start_chat(mock, "Correct")
    resend_edited_text(mock, "One", "Two")
    open_live_page(page, mock)
    labels = ["text in request 5: edited, first change", "thinking in request 4: valid", "Request 2, status 200"]
    page.click(f"[aria-label='{labels[1]}']")
    page.click("nav >> text=Correct")
    wait_for_selected_cell(page, labels[2])
    for move, index in [(page.go_back, 1), (page.go_back, 0), (page.go_forward, 1), (page.go_forward, 2)]:
        move()
        wait_for_selected_cell(page, labels[index])


def test_reload_keeps_following_but_a_copied_link_does_not(page, mock):
    resend_edited_text(mock, "One", "Two")
    open_live_page(page, mock)
    link = page.evaluate("location.href")
    page.reload()
    resend_edited_text(mock, "Three", "Four")
    wait_for_selected_cell(page, "text in request 6: edited, first change")
    page.goto("about:blank")
    page.goto(link)
    wait_for_selected_cell(page, "text in request 3: edited, first change")
    assert not page.is_checked("#follow")


def test_link_from_the_log_does_not_open_the_same_numbers_of_a_later_run(page, mock):
    lines = []
    printer = SimpleNamespace(offer_line=lambda format_line: lines.append(format_line()))
    mock.registry.listener = RequestLogger(printer, ())
    resend_edited_text(mock, "One", "Two")
    open_live_page(page, mock, re.search(r"Inspect: /_thinkcheck/(\S+)", "\n".join(lines))[1])
    assert page.text_content("ins") == "Two"
    mock.reset()
    resend_edited_text(mock, "Three", "Four")
    page.reload()
    assert "Request 3 of this link is gone" in page.inner_text(".missing")
    assert not page.is_visible("#grid")
    assert page.locator("ins, .card, nav [aria-current]").count() == 0
    page.click("text=Show the latest")
    assert page.text_content("ins") == "Four"


def test_link_says_which_part_of_its_target_is_missing(page, mock):
    resend_edited_text(mock, "One", "Two")
    open_live_page(page, mock)
    cases = [
        ("in=other&conversation=1", "Workspace /w/other", False),
        ("in=&conversation=9", "Conversation 9", False),
        ("in=&conversation=1&request=9", "Request 9", False),
        ("in=&conversation=1&request=3&block=<b>tools", "Block <b>tools", True),
        ("in=&conversation=1&request=3&finding=tools-changed", "Finding tools-changed", True),
    ]
    for fragment, expected, has_grid in cases:
        page.goto(f"{mock.url}/_thinkcheck/#{fragment}")
        page.locator(".missing", has_text=f"{expected} of this link").wait_for()
        assert page.is_visible("#grid") == has_grid


def test_link_finds_a_request_that_joined_a_conversation_later(page, mock):
    resend_edited_text(mock, "One", "Two")
    open_live_page(page, mock, "#in=&conversation=0&request=3")
    wait_for_selected_cell(page, "text in request 3: edited, first change")


def test_finding_in_the_report_links_to_its_block(page, mock):
    resend_edited_text(mock, "One", "Two")
    open_live_page(page, mock, "#in=")
    page.click(".card >> text=text-edited")
    wait_for_selected_cell(page, "text in request 3: edited, first change")


def test_n_and_p_work_without_the_focus_and_skip_repeated_findings(page, mock):
    chat = start_chat(mock, "Prompt", system="A", **build_binding_fields("drop_block"))
    for system in "BBCC":
        chat.add_turn(system=system)
    open_live_page(page, mock)
    assert get_address(page)["request"] == "5"
    page.keyboard.press("p")
    assert get_address(page)["request"] == "3"
    page.focus("nav .conversation")
    page.keyboard.press("n")
    assert get_address(page)["request"] == "5"
