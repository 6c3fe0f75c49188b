import re
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.cli import THINKCHECK, run_thinkcheck
from support.client import post_messages, send_request, text_block, user_message
from thinkcheck.mockserver import MockServer

YAML_HEADER = "format: thinkcheck-script\nversion: 1\nreplies:\n"
JSON_TEMPLATE = '{\n\t"format": "thinkcheck-script",\n\t"version": 1,\n\t"replies": [\n\t\t%s\n\t]\n}\n'


def format_script(text, times="always"):
    return f"{YAML_HEADER}  - times: {times}\n    content: [{{type: text, text: {text}}}]\n"


def get_reply_text(mock):
    return post_messages(mock, [user_message("Hi")]).content[-1]["text"]


def test_file_is_reloaded_and_an_invalid_edit_keeps_the_last_valid_version(tmp_path):
    path = tmp_path / "script.yaml"
    path.write_text(format_script("one"))
    with MockServer(script_file=path) as mock:
        assert get_reply_text(mock) == "one"
        path.write_text(format_script("two"))
        assert get_reply_text(mock) == "two"
        path.write_text(format_script("three").replace("times", "tiems"))
        assert get_reply_text(mock) == "two"
        path.unlink()
        assert get_reply_text(mock) == "two"
        path.write_text(format_script("four"))
        assert get_reply_text(mock) == "four"
    invalid_note, missing_note = mock.report().notes
    assert (invalid_note.cause, invalid_note.request) == ("script-invalid", 3)
    assert "script.yaml:4: " in invalid_note.message
    assert "No such file" in missing_note.message


def test_use_counts_are_per_workspace_and_queued_replies_take_precedence(tmp_path):
    path = tmp_path / "script.yaml"
    path.write_text(format_script("file", times=1))
    with MockServer(script_file=path) as mock:
        mock.script({"content": [text_block("queued")]})
        assert [get_reply_text(mock), get_reply_text(mock), get_reply_text(mock.in_workspace("other"))] == [
            "queued",
            "file",
            "file",
        ]
        assert get_reply_text(mock) != "file"
        mock.reset()
        assert get_reply_text(mock) == "file"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("s.yml", format_script("café")), ("s.json", JSON_TEMPLATE % '{"content": [{"type": "text", "text": "café"}]}')],
)
def test_file_with_bom_and_crlf_is_read(tmp_path, encoding, name, content):
    (tmp_path / name).write_text(content, encoding, newline="\r\n")
    with MockServer(script_file=tmp_path / name) as mock:
        assert get_reply_text(mock) == "café"


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("s.yaml", f"{YAML_HEADER}  - content: []\n    when:\n      modle: x\n", r"s.yaml:6: .*Did you mean `model`\?"),
        ("s.yaml", f"{YAML_HEADER}  - content: []\n  - error: {{status: 418}}\n", "s.yaml:5: `status` must be one of"),
        ("s.yaml", f"{YAML_HEADER}  - content: [\n  - x: y\n", "s.yaml:5: this is not YAML"),
        ("s.yaml", YAML_HEADER.replace("1", "2"), "s.yaml:2: .*needs a newer thinkcheck"),
        ("s.yaml", "", "a script has the keys"),
        ("s.yaml", f"{YAML_HEADER}  - &a [*a, *a]\n", "more than 1000000 values"),
        ("s.yaml", format_script("caf\xe9"), "s.yaml:5: this is not UTF-8"),
        ("s.json", JSON_TEMPLATE % '{"delay": "long"}', r"s.json:5: .* at `\$.replies\[0\].delay`"),
        ("s.json", JSON_TEMPLATE % '{"delay" 1}', "s.json:5: this is not JSON"),
        pytest.param("s.json", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_invalid_file_is_reported_with_its_line_number(tmp_path, name, content, expected_error):
    (tmp_path / name).write_text(content, "latin-1")
    with pytest.raises(ValueError, match=expected_error):
        MockServer(script_file=tmp_path / name)


def test_documented_example_loads(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "scripting.md").read_text("utf-8")
    (tmp_path / "script.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    with MockServer(script_file=tmp_path / "script.yaml") as mock:
        assert post_messages(mock, [user_message("How is the weather?")]).content[-1]["input"] == {"word": "rain"}


def test_serve_prints_errors_and_reloads_when_the_file_is_saved(tmp_path):
    path, temporary_path = tmp_path / "script.yaml", tmp_path / "draft"
    assert run_thinkcheck("serve", "--port", 0, "--script-file", path).returncode == 2
    path.write_text(format_script("one"))
    command = [*THINKCHECK, "serve", "--port", "0", "--script-file", "script.yaml"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            mock = SimpleNamespace(url=server.stdout.readline().split()[-1])
            for content, expected_line, text in (
                ("a: [", "script.yaml:1: ", "one"),
                (format_script("two"), "Reloaded", "two"),
            ):
                temporary_path.write_text(content)
                temporary_path.replace(path)
                assert any(line.startswith(expected_line) for line in server.stdout)
                assert get_reply_text(mock) == text
            send_request(f"{mock.url}/_thinkcheck/replies", "POST", b'[{"cut_off": "text"}]')
            get_reply_text(mock)
            server.send_signal(signal.SIGINT)
            assert re.search(r"#3 .* the mock truncated its reply", server.stdout.read())
        finally:
            server.kill()
