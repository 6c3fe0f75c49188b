"""The text of a finding: its layout, escaping, truncation and redaction."""

import pytest

from support.client import LOOKUP, THINK, Chat, build_binding_fields, text_block, tool_call, user_message
from thinkcheck.mockserver import MockServer


def report_system_change(mock, old_system, new_system):
    Chat(mock, system=old_system).add_turns(1).send(system=new_system)
    return str(mock.report())


def test_finding_has_heading_diff_consequence_fix_and_basis():
    with MockServer(scenario="interleaved") as mock:
        chat = Chat(mock, tools=[LOOKUP])
        first, text, second, call = chat.add_turn(THINK, text_block("Checking."), THINK, tool_call())
        chat.messages[1]["content"] = [first, second, text, call]
        chat.send(stream=True)
    assert str(mock.report().findings[0]) == (
        "rejected  blocks-regrouped  in request 2 (scenario interleaved, streamed)\n"
        "  messages.1 came back in another order\n"
        '    issued    thinking#1  text "Checking."  thinking#2  tool_use\n'
        '    returned  thinking#1  thinking#2  text "Checking."  tool_use\n'
        "  The API answers 400.\n"
        "  Fix: keep a turn's content as one ordered list.\n"
        "  Basis: documented (rule B43)\n"
        "  Details: thinkcheck explain blocks-regrouped"
    )


@pytest.mark.parametrize(
    ("new_system", "expected"),
    [
        ("a\u200b b", r'"a\u200b b"'),
        ("a\u00a0b", r'"a\u00a0b"'),
        ("a\r\nb", r'"a\r\nb"'),
        ("a\x1b[2J\u202eb", r'"a\u001b[2J\u202eb"'),
        ("a b\ufe0f", r'"a b\ufe0f"'),
    ],
)
def test_invisible_characters_are_escaped(mock, new_system, expected):
    assert expected in report_system_change(mock, "a b", new_system)


def test_equivalent_unicode_forms_are_escaped(mock):
    message = report_system_change(mock, "caf\u00e9", "cafe\u0301")
    assert r'"caf\u00e9"' in message
    assert r'"cafe\u0301"' in message


def test_long_values_are_truncated_around_difference(mock):
    message = report_system_change(mock, "x" * 50_000 + "Monday" + "y" * 50_000, "x" * 50_000 + "Friday" + "y" * 50_000)
    assert "xMondayy" in message
    assert "xFridayy" in message
    assert len(message) < 700


def test_keys_with_underscore_prefix_are_compared(mock):
    chat = Chat(mock, tools=[LOOKUP])
    chat.add_turn(THINK, tool_call(__proto__="a"))[1]["input"]["__proto__"] = "b"
    chat.send()
    assert 'input.__proto__: "b"' in str(mock.report())


def test_deeply_nested_difference_is_reported(mock):
    def nest_value(leaf):
        for _ in range(190):
            leaf = {"a": leaf}
        return leaf

    chat = Chat(mock, tools=[LOOKUP])
    chat.add_turn(THINK, tool_call(deep=nest_value(1)))[1]["input"]["deep"] = nest_value(2)
    chat.send()
    assert mock.report().findings[0].cause == "tool-input-rewritten"


def test_report_contains_no_credential(mock):
    key = "sk-ant-api03-" + "Ab1_" * 20
    chat = Chat(mock, headers={"x-api-key": key}, **build_binding_fields("drop_block"))
    chat.messages = [user_message(f"My key is {key}.")]
    chat.add_turn()
    chat.messages[0] = user_message(f"My key was {key[:-1]}.")
    chat.send()
    chat.send(**{key: 1})
    report = mock.report()
    assert len(report.findings) == 2
    assert "Ab1_" not in f"{report} {report.to_dict()}"


def test_control_characters_in_client_names_are_escaped(mock):
    Chat(mock).send([user_message("Hi")], **{"\x1b]0;title\x07": 1})
    with MockServer(scenario="parallel-calls") as other:
        Chat(other, tools=[{"type": "bash_20250124", "name": "bash"}], betas=["a\tb"]).add_turn()
    for report in (mock.report(), other.report()):
        assert str(report).replace("\n", "").isprintable()


def test_request_api_key_of_any_format_is_redacted(mock):
    key = "gw-7f3a9c1e5b2d8046"
    chat = Chat(mock, headers={"x-api-key": key}, system=f"KEY={key}").add_turns(1)
    chat.send(system="KEY=")
    assert '"KEY=[credential]"' in str(mock.report())
