"""The options that each model accepts, and cache markers."""

import pytest

from support.api import (
    EFFORT_BETA,
    HELLO,
    get_bad_request_message,
    get_rejection,
    get_types,
    tool_result_block,
    tool_use_block,
    with_cache_marker,
)
from support.client import LOOKUP, assistant_message, post_messages, system_message, text_block, user_message
from support.verdicts import get_findings, get_note_causes

ADAPTIVE, DISABLED, BETWEEN_TOOLS = {"type": "adaptive"}, {"type": "disabled"}, {"type": "between_tools"}
ENABLED = {"type": "enabled", "budget_tokens": 1024}
THINKING_BY_LETTER = {"A": ADAPTIVE, "E": ENABLED, "D": DISABLED, "B": BETWEEN_TOOLS}

# Models, the thinking types that they accept, and their capabilities: thinks by default, accepts a forced tool,
# system messages or per-message effort, summarizes thinking by default, has a small output limit.
MODEL_TABLE = [
    ("opus-5-6 sonnet-5-6 fable-5-2 mythos-5-2 fable-5-1 mythos-5-1 opus-5-5", "A", "thinks system effort"),
    ("sonnet-5-5", "AB", "thinks system effort"),
    ("haiku-5-5 opus-5", "AD", "thinks forced system effort"),
    ("fable-5 mythos-5", "A", "thinks forced system"),
    ("sonnet-5", "AD", "thinks forced"),
    ("opus-4-8", "AD", "forced system"),
    ("opus-4-7", "AD", "forced"),
    ("opus-4-6 sonnet-4-6", "AED", "forced summarized"),
    ("opus-4-5 haiku-4-5 haiku-4-5-20251001", "ED", "forced summarized small"),
]
for_each_model = pytest.mark.parametrize(
    ("model", "thinking_types", "capabilities"),
    [
        (f"claude-{name}", thinking_types, capabilities)
        for names, thinking_types, capabilities in MODEL_TABLE
        for name in names.split()
    ],
)

USE_ADAPTIVE = (
    ' is not supported for this model. Use "thinking.type.adaptive" and "output_config.effort" '
    "to control thinking behavior."
)
ANY_TOOL, NAMED_TOOL = {"type": "any"}, {"type": "tool", "name": "lookup"}
AUTOMATIC_CACHING = {"type": "ephemeral"}


@pytest.mark.rule("A28", "A29")
@for_each_model
def test_thinking_types_and_defaults_match_model_table(mock, model, thinking_types, capabilities):
    responses = {
        key: post_messages(mock, HELLO, model=model, thinking=value) for key, value in THINKING_BY_LETTER.items()
    }
    assert {key: response.status for key, response in responses.items()} == {
        key: 200 if key in thinking_types else 400 for key in THINKING_BY_LETTER
    }
    assert bool(responses[thinking_types[0]].content[0]["thinking"]) == ("summarized" in capabilities)
    assert get_types(post_messages(mock, HELLO, model=model).content) == (
        ["thinking", "text"] if "thinks" in capabilities else ["text"]
    )


@pytest.mark.rule("A14", "A28", "A30", "A49")
@for_each_model
def test_capabilities_match_model_table(mock, model, thinking_types, capabilities):
    assert get_rejection(post_messages(mock, HELLO, model=model, tools=[LOOKUP], tool_choice=ANY_TOOL)) == (
        None if "forced" in capabilities else 'tool_choice: type "tool" and "any" are not supported for this model.'
    )
    assert get_rejection(post_messages(mock, [*HELLO, system_message("Be brief.")], model=model)) == (
        None if "system" in capabilities else "role 'system' is not supported on this model"
    )
    effort = post_messages(
        mock, [*HELLO, system_message([], output_config={"effort": "low"})], model=model, betas=[EFFORT_BETA]
    )
    assert effort.status == (200 if "effort" in capabilities else 400)
    max_output_tokens = 64_000 if "small" in capabilities else 128_000
    responses = [post_messages(mock, HELLO, model=model, max_tokens=max_output_tokens + excess) for excess in (0, 1)]
    assert [response.status for response in responses] == [200, 400]


@pytest.mark.rule("A28")
def test_unsupported_effort_level_is_rejected(mock):
    assert post_messages(mock, HELLO, model="claude-opus-4-7", output_config={"effort": "xhigh"}).status == 200
    assert get_bad_request_message(
        post_messages(mock, HELLO, model="claude-opus-4-6", output_config={"effort": "xhigh"})
    ) == ("This model does not support effort level 'xhigh'. Supported levels: high, low, max, medium.")


@pytest.mark.rule("A29")
@pytest.mark.parametrize(
    ("model", "thinking", "expected_error"),
    [
        ("opus-5-5", ENABLED, '"thinking.type.enabled"' + USE_ADAPTIVE),
        ("opus-5-5", DISABLED, '"thinking.type.disabled"' + USE_ADAPTIVE),
        ("opus-5-5", BETWEEN_TOOLS, '"thinking.type.between_tools" is not supported for this model.'),
        ("haiku-4-5", ADAPTIVE, "adaptive thinking is not supported on this model"),
        (
            "sonnet-5-5",
            DISABLED,
            'To turn thinking off on this model, send "thinking": {"type": "between_tools"} instead of '
            '{"type": "disabled"}. The model does not think before responding. The short updates it writes '
            "between tool calls come back as thinking blocks.",
        ),
        (
            "sonnet-5-5",
            BETWEEN_TOOLS | {"display": "omitted"},
            "thinking.between_tools.display: Extra inputs are not permitted",
        ),
    ],
)
def test_unsupported_thinking_type_is_rejected(mock, model, thinking, expected_error):
    assert (
        get_bad_request_message(post_messages(mock, HELLO, model=f"claude-{model}", thinking=thinking))
        == expected_error
    )


@pytest.mark.rule("A29")
@pytest.mark.parametrize("effort", ["xhigh", "max"])
@pytest.mark.parametrize(
    ("name", "thinking_off"), [("sonnet-5-5", BETWEEN_TOOLS), ("haiku-5-5", DISABLED), ("opus-5", DISABLED)]
)
def test_highest_efforts_require_thinking(mock, name, thinking_off, effort):
    def get_error(thinking, level, model=f"claude-{name}"):
        return get_rejection(
            post_messages(mock, HELLO, model=model, thinking=thinking, output_config={"effort": level})
        )

    assert get_error(thinking_off, effort) == (
        f"output_config.effort '{effort}' is not supported when thinking is disabled on this model. "
        "Use effort 'high' or below, or enable thinking."
    )
    assert [
        get_error(thinking_off, "high"),
        get_error(ADAPTIVE, effort),
        get_error(DISABLED, effort, "claude-opus-4-8"),
    ] == [None] * 3


@pytest.mark.rule("A29")
def test_updates_display_requires_beta(mock):
    thinking = ADAPTIVE | {"display": "updates"}
    assert post_messages(mock, HELLO, thinking=thinking, betas=["thinking-display-updates-2026-08-18"]).status == 200
    assert get_bad_request_message(post_messages(mock, HELLO, thinking=thinking)) == (
        "thinking.adaptive.display: Input should be 'summarized', 'omitted'"
    )


@pytest.mark.rule("A30")
@pytest.mark.parametrize("tool_choice", [ANY_TOOL, NAMED_TOOL])
def test_forced_tool_call_has_no_thinking(mock, tool_choice):
    fields = {"tools": [LOOKUP], "tool_choice": tool_choice}
    assert get_types(post_messages(mock, HELLO, model="claude-haiku-5-5", **fields).content) == ["tool_use"]
    assert get_bad_request_message(
        post_messages(mock, HELLO, model="claude-haiku-4-5", thinking=ENABLED, **fields)
    ) == ("Thinking may not be enabled when tool_choice forces tool use.")


@pytest.mark.rule("A30")
@pytest.mark.parametrize(("tool_choice", "last_block_type"), [("auto", "tool_use"), ("none", "text")])
def test_auto_and_none_tool_choices_keep_thinking(mock, tool_choice, last_block_type):
    response = post_messages(mock, HELLO, tools=[LOOKUP], tool_choice={"type": tool_choice})
    assert get_types(response.content) == ["thinking", last_block_type]


@pytest.mark.rule("A30")
@pytest.mark.parametrize(
    ("tools", "tool_choice", "expected_error"),
    [
        ([LOOKUP | {"name": "other"}], NAMED_TOOL, "Tool 'lookup' not found in provided tools"),
        ([], ANY_TOOL, "tool_choice.any may only be specified while providing tools"),
        ([{"type": "browser_toolset_20260801"}], {"type": "tool", "name": "navigate"}, None),
    ],
)
def test_forced_tool_must_be_declared(mock, tools, tool_choice, expected_error):
    mock.script({"content": [{"type": "tool_use", "name": "navigate"}]})
    assert (
        get_rejection(post_messages(mock, HELLO, model="claude-haiku-5-5", tools=tools, tool_choice=tool_choice))
        == expected_error
    )


@pytest.mark.rule("A31")
@pytest.mark.parametrize(
    ("model", "fields", "expected_error"),
    [
        ("opus-4-7", {"temperature": 1}, None),
        ("opus-5-5", {"temperature": 1.0}, None),
        ("opus-5-5", {"top_p": 0.99}, None),
        ("opus-4-7", {"temperature": 0}, "`temperature` is deprecated for this model."),
        ("opus-5-5", {"temperature": 0.5}, "`temperature` is deprecated for this model."),
        ("opus-5-5", {"top_p": 0.5}, "`top_p` is deprecated for this model."),
        ("opus-5-5", {"top_k": 0}, "`top_k` is deprecated for this model."),
        ("opus-4-6", {"temperature": 0, "top_k": 5}, None),
        ("opus-4-6", {"temperature": 1, "thinking": ENABLED}, None),
        ("sonnet-4-5", {"temperature": 0, "top_p": 0.5}, None),
        ("sonnet-4-6", {"temperature": -5}, "temperature: range: 0..1"),
        ("3-5-haiku-latest", {"top_p": -1, "top_k": -1}, None),
    ],
)
def test_sampling_parameters_are_validated_per_model(mock, model, fields, expected_error):
    assert get_rejection(post_messages(mock, HELLO, model=f"claude-{model}", **fields)) == expected_error


@pytest.mark.rule("A31")
@pytest.mark.parametrize("name", ["opus-4-5", "opus-4-6", "sonnet-4-6", "haiku-4-5"])
@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"temperature": 1, "top_p": 1}, 400),
        ({"top_p": 0.5, "top_k": 5}, 200),
        ({"thinking": DISABLED, "top_k": 5}, 200),
        ({"thinking": ENABLED, "top_k": 5}, 400),
        ({"thinking": ENABLED, "top_p": 0.94}, 400),
        ({"thinking": ENABLED, "top_p": 0.95}, 200),
        ({"thinking": ENABLED, "top_p": 1}, 200),
    ],
)
def test_4_5_and_4_6_models_restrict_sampling_combinations(mock, name, fields, status):
    assert post_messages(mock, HELLO, model=f"claude-{name}", **fields).status == status


@pytest.mark.rule("A14")
@pytest.mark.parametrize(
    "fields",
    [
        {"stream": True},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
        {"thinking": ENABLED, "betas": ["interleaved-thinking-2025-05-14"]},
        {"tools": [LOOKUP], "tool_choice": ANY_TOOL},
    ],
)
def test_zero_max_tokens_is_rejected_with_options_that_need_output(mock, fields):
    statuses = [
        post_messages(mock, HELLO, model="claude-opus-4-6", max_tokens=count, **fields).status for count in (0, 1)
    ]
    assert statuses == [400, 200]


@pytest.mark.rule("A11")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sonnet-4-5", ["retired-model"]),
        ("sonnet-4-5-20250929", ["retired-model"]),
        ("opus-4-5", []),
        ("sonnet-4-20250514", ["unknown-model"]),
    ],
)
def test_retired_model_is_served_with_a_note(mock, name, expected):
    assert post_messages(mock, HELLO, model=f"claude-{name}").status == 200
    assert (get_findings(mock), get_note_causes(mock)) == ([], expected)


def create_strict_tools(tool_count, properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return [{"name": f"tool_{index}", "input_schema": schema, "strict": True} for index in range(tool_count)]


@pytest.mark.rule("A24")
@pytest.mark.parametrize(
    ("tools", "status_on_5_6"),
    [
        (create_strict_tools(21, {}), 200),
        (create_strict_tools(256, {}), 200),
        (create_strict_tools(257, {}), 400),
        (create_strict_tools(1, {f"p{index}": {"type": "string"} for index in range(25)}), 200),
        (create_strict_tools(17, {"p": {"type": ["string", "null"]}}), 200),
    ],
)
def test_5_6_models_limit_only_the_number_of_strict_tools(mock, tools, status_on_5_6):
    expected = {"opus-5-6": status_on_5_6, "sonnet-5-6": status_on_5_6, "opus-5-5": 400, "fable-5-2": 400}
    assert {
        name: post_messages(mock, HELLO, model=f"claude-{name}", tools=tools).status for name in expected
    } == expected


@pytest.mark.rule("A31")
def test_default_temperature_with_default_top_p_is_rejected(mock):
    assert get_bad_request_message(post_messages(mock, HELLO, temperature=1, top_p=0.99)).endswith(
        "is deprecated for this model."
    )


@pytest.mark.rule("A31")
@pytest.mark.parametrize(("model", "thinking"), [("claude-opus-5-5", ADAPTIVE), ("claude-haiku-4-5", ENABLED)])
def test_temperature_must_be_1_with_thinking(mock, model, thinking):
    assert get_bad_request_message(
        post_messages(mock, HELLO, model=model, thinking=thinking, temperature=0.5)
    ).startswith("`temperature` may only be set to 1 when thinking is enabled or in adaptive mode")


@pytest.mark.rule("A32")
def test_more_than_four_cache_markers_are_rejected(mock):
    fields = {"tools": [with_cache_marker(LOOKUP)], "system": [with_cache_marker(text_block("Be brief."))]}
    messages = [
        user_message([with_cache_marker(text_block("Hi"))]),
        assistant_message([tool_use_block("a")]),
        user_message([tool_result_block("a", content=[with_cache_marker(text_block("x"))])]),
    ]
    limit_error = "A maximum of 4 blocks with cache_control may be provided. Found 5."
    assert post_messages(mock, messages, **fields).status == 200
    fifth_marker = user_message([with_cache_marker(text_block("Hi"))])
    assert get_bad_request_message(post_messages(mock, [*messages, fifth_marker], **fields)) == limit_error
    assert (
        get_bad_request_message(post_messages(mock, [*messages, *HELLO], cache_control=AUTOMATIC_CACHING, **fields))
        == limit_error
    )


@pytest.mark.rule("A32")
@pytest.mark.parametrize(
    ("ttls", "path"),
    [
        (("1h", "1h", "5m"), None),
        (("1h", None, None), None),
        (("5m", "1h", "5m"), "system.0"),
        (("1h", None, "1h"), "messages.0.content.0"),
    ],
)
def test_1h_ttl_must_precede_5m_ttl(mock, ttls, path):
    tool, prompt, question = map(
        with_cache_marker, (LOOKUP, text_block("Be brief."), text_block("Hi")), ttls, strict=True
    )
    assert get_rejection(post_messages(mock, [user_message([question])], tools=[tool], system=[prompt])) == (
        path
        and f"{path}.cache_control.ttl: a ttl='1h' cache_control block must not come after a ttl='5m' cache_control "
        "block. Note that blocks are processed in the following order: `tools`, `system`, `messages`."
    )


@pytest.mark.rule("A32")
def test_cache_marker_on_empty_text_is_rejected(mock):
    expected_error = "cache_control cannot be set for empty text blocks"
    content = [text_block("Hi"), with_cache_marker(text_block(""))]
    assert get_bad_request_message(post_messages(mock, [user_message(content)])) == expected_error
    assert (
        get_bad_request_message(post_messages(mock, HELLO, system=[with_cache_marker(text_block(""))]))
        == expected_error
    )


@pytest.mark.rule("A32")
@pytest.mark.parametrize(("ttl", "status"), [(None, 200), ("5m", 200), ("1h", 400)])
def test_top_level_cache_marker_must_match_ttl_of_last_block(mock, ttl, status):
    messages = [user_message([with_cache_marker(text_block("Hi"), ttl)])]
    assert post_messages(mock, messages, cache_control=AUTOMATIC_CACHING).status == status
