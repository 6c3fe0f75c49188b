"""The time that the inspector takes to show conversations of 20 and 500 turns."""

import gc
import json
import shutil
import urllib.request

from timing import measure_median_ms, print_table, time_call
from workload import issue_conversation, send_request

from thinkcheck.cli.output.results import Result, render_html
from thinkcheck.mockserver import MockServer

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def measure_row(turn_count: int) -> list:
    with MockServer() as mock:
        request = issue_conversation(turn_count, mock.workspace)
        gc.collect()

        def fetch_views(_: object) -> None:
            for route in ("overview", "conversation?number=1"):
                OPENER.open(f"{mock.url}/_thinkcheck/inspector/{route}").read()

        first_view_ms = measure_median_ms(fetch_views, [0])
        send_request(mock.workspace, json.dumps(request | {"system": "Changed."}).encode())
        update_ms = measure_median_ms(fetch_views, [0])
        page, html_seconds = time_call(lambda: render_html([Result("serve", mock.report(), workspace=mock.workspace)]))
        return [
            turn_count,
            first_view_ms,
            update_ms,
            *measure_browser_ms(mock.url),
            html_seconds * 1000,
            len(page) / 1e6,
        ]


def measure_browser_ms(url: str) -> list:
    """Return the milliseconds that Chromium takes to open the inspector at `url`, and to handle a key press."""
    if not (chromium := shutil.which("chromium")):
        return ["no Chromium"] * 2
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"{url}/_thinkcheck/")
        open_ms = page.wait_for_function("() => document.getElementById('selected-cell') && performance.now()")
        key_press_script = """() => {
            const grid = document.getElementById("grid"), startTime = performance.now();
            grid.dispatchEvent(new KeyboardEvent("keydown", {key: "PageDown"}));
            return grid.offsetHeight && performance.now() - startTime;
        }"""
        return [float(open_ms.json_value()), float(sorted(page.evaluate(key_press_script) for _ in range(21))[10])]


if __name__ == "__main__":
    header = ["Turns", "First view, ms", "Update, ms", "Page opens, ms", "Key press, ms", "`--html`, ms", "MB"]
    print_table(header, map(measure_row, (20, 500)))
