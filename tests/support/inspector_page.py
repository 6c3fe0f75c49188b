"""Helpers for tests of the inspector in a browser."""

from urllib.parse import parse_qsl, urlsplit

from support.client import Chat, text_block, thinking_block, user_message
from thinkcheck.cli.output.results import render_html


def open_live_page(page, mock, fragment=""):
    page.goto(f"{mock.url}/_thinkcheck/{fragment}")
    page.wait_for_selector("#connection >> text=live")


def open_saved_page(page, directory, results):
    (directory / "page.html").write_bytes(render_html(results))
    page.goto((directory / "page.html").as_uri())


def get_selected_label(page):
    return page.get_attribute("#selected-cell", "aria-label")


def wait_for_selected_cell(page, label):
    page.wait_for_selector(f"#selected-cell[aria-label='{label}']")


def get_address(page):
    """Return the parameters in the URL fragment."""
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment, keep_blank_values=True))


def start_chat(mock, prompt, turn_count=2, **fields):
    chat = Chat(mock, **fields)
    chat.messages = [user_message(prompt)]
    return chat.add_turns(turn_count)


def resend_edited_text(mock, issued, resent):
    """Send three requests. The last has `resent` instead of the text `issued` of the first reply."""
    chat = Chat(mock)
    chat.add_turn(thinking_block("First"), text_block(issued))
    chat.add_turn()
    chat.messages[1]["content"][1]["text"] = resent
    assert chat.send().status == 400
    return chat
