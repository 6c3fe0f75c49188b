import os
import shutil

import pytest

_BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="package")
def chromium():
    """THINKCHECK_BROWSER names the browser. Once it is set, as in CI, these tests fail instead of skipping.

    It is closed with this package, since Playwright's event loop would conflict with async tests.
    """
    requested_browser = os.environ.get("THINKCHECK_BROWSER")
    skip_or_fail = pytest.fail if requested_browser else pytest.skip
    names = ["chromium", "chromium-browser"] if requested_browser in (None, "", "1") else [requested_browser]
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        skip_or_fail(f"{names[0]} is not installed")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        skip_or_fail("playwright is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_BROWSER_FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="package")
def shared_page(chromium):
    """Opening a window costs more than most tests do."""
    return chromium.new_page()


@pytest.fixture
def page(shared_page):
    """A blank page on which a script error, or anything that the content security policy blocks, fails the test."""
    errors = []

    def record_console_error(message):
        if message.type == "error" and "Failed to load" not in message.text:
            errors.append(message.text)

    listeners = {"pageerror": lambda error: errors.append(str(error)), "console": record_console_error}
    for event, listener in listeners.items():
        shared_page.on(event, listener)
    shared_page.set_viewport_size({"width": 1280, "height": 800})
    shared_page.emulate_media(color_scheme="light")
    yield shared_page
    shared_page.unroute_all()
    shared_page.goto("about:blank")
    for event, listener in listeners.items():
        shared_page.remove_listener(event, listener)
    assert not errors
