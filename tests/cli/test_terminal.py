"""`thinkcheck serve` as its terminal shows it."""

import contextlib
import json
import os
import re
import signal
import subprocess
from types import SimpleNamespace

import pytest

from support.cli import THINKCHECK
from support.client import Chat, post_messages, send_request, user_message, without_thinking

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e"


@contextlib.contextmanager
def serving(*arguments, terminal=False, **variables):
    """Its `read_until` waits for some output, and `stop` gives all of it."""
    reader, writer = os.openpty() if terminal else os.pipe()
    environment = os.environ | {"NO_COLOR": "", "TERM": "xterm"} | variables
    command = [*THINKCHECK, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=environment) as process, open(reader) as output:
        os.close(writer)
        output.reconfigure(newline="\n")
        lines = []

        def read_until(words):
            with contextlib.suppress(OSError):  # The way that a terminal ends.
                while line := output.readline():
                    lines.append(line.replace("\r\n", "\n"))
                    if words and words in line:
                        break
            return "".join(lines)

        def stop():
            process.send_signal(signal.SIGINT)
            return read_until(None)

        try:
            url = read_until("listening").split()[-1]
            yield SimpleNamespace(url=url, process=process, output=output, read_until=read_until, stop=stop)
        finally:
            process.kill()


def test_a_line_for_each_request_and_each_finding_once_as_it_happens():
    with serving("--allow", "lost") as server:
        assert f"export ANTHROPIC_BASE_URL={server.url} ANTHROPIC_API_KEY=" in server.read_until("Inspector")
        chat = Chat(server).add_turns(2)
        chat.send(system="New")
        assert "Fix: render `system` once" in server.read_until("Inspect: ")
        chat.send(system="Newer")
        chat.send(list(map(without_thinking, chat.messages)))
        send_request(f"{server.url}/v2/wrong?key=SECRET")
        send_request(f"{server.url}/_thinkcheck/reset", "POST")
        Chat(server).add_turns(1).send(system="New")
        live = server.stop().partition("\nthinkcheck: ")[0]
    assert re.findall(r"^[\d:]{8} +(.*)", live.replace("  claude-opus-5-5", ""), re.MULTILINE) == [
        "#1    200",
        "#2    200  1 thinking block resent",
        "#3    400  rejected system-changed",
        "#4    400  rejected system-changed",
        "#5    200  allowed: lost thinking-dropped",
        "404  GET /v2/wrong",
        "reset",
        "#1    200",
        "#2    400  rejected system-changed",
    ]
    assert re.findall(r"rejected  system-changed  in request (\d)", live) == ["3", "2"]


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_only_our_own_colours_reach_the_terminal(terminal, no_color, coloured):
    with serving(terminal=terminal, NO_COLOR=no_color) as server:
        Chat(server).add_turns(1).send(system=ESCAPES)
        post_messages(server, [user_message("Hi")], model=ESCAPES)
        post_messages(server, [user_message("Hi")], model=f"claude-opus-9{ESCAPES}")
        post_messages(server, [user_message("Hi")], **{ESCAPES: 1})
        send_request(f"{server.url}/%1b[2J", "POST")
        output = server.stop()
    plain = re.sub(r"\x1b\[\d+m", "", output)
    assert (plain != output) == coloured
    assert r"\u001b[2J" in plain
    assert plain.replace("\n", "").isprintable()


def test_the_report_and_the_exit_status_cover_every_workspace(tmp_path):
    with serving("--json", tmp_path / "report.json", "--html", tmp_path / "report.html") as server:
        Chat(server).add_turns(2)
        Chat(SimpleNamespace(url=f"{server.url}/w/mine")).add_turns(1).send(system="Mine")
        output = server.stop()
        assert server.process.wait() == 1
    assert re.search(r"serve\nthinkcheck: intact.*/w/mine\nthinkcheck: broken.*Verdict: broken", output, re.DOTALL)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], [each["name"] for each in report["workspaces"]]) == ("broken", ["serve", "/w/mine"])
    assert '"name":"/w/mine"' in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("closed", [False, True], ids=["unread", "closed"])
def test_output_that_nobody_reads_holds_up_neither_requests_nor_the_exit(closed, tmp_path):
    with serving("--json", tmp_path / "report.json") as server:
        if closed:
            server.output.close()
        for _ in range(400):  # More than a pipe holds.
            assert send_request(f"{server.url}/{'x' * 200}").status == 404
        Chat(server).add_turns(2)
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "intact"


def test_serve_without_requests_writes_a_single_report(tmp_path):
    with serving("--json", tmp_path / "report.json") as server:
        server.stop()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["reason_code"], "workspaces" in report) == ("no-requests", False)
