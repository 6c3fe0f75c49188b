"""Serializers. Each takes a list of messages, and returns it after a round trip."""

import json
import re


def correct(messages):
    return json.loads(json.dumps(messages, sort_keys=True))


def copy_name(source, target):
    """Give `target` the name and module of `source`, and return it. `functools.wraps` would also copy the signature."""
    target.__name__, target.__qualname__, target.__module__ = source.__name__, source.__name__, source.__module__
    return target


def map_replies(transform):
    """Return a serializer that applies `transform` to the content of each assistant message."""

    def round_trip(messages):
        return [
            message | {"content": transform(message["content"])} if message["role"] == "assistant" else message
            for message in correct(messages)
        ]

    return copy_name(transform, round_trip)


def map_blocks(block_type):
    """Like `map_replies`, for a function that transforms each block of `block_type`."""

    def create_serializer(transform):
        def transform_content(blocks):
            return [transform(block) if block["type"] == block_type else block for block in blocks]

        return map_replies(copy_name(transform, transform_content))

    return create_serializer


@map_replies
def filter_empty_thinking(content):
    return [block for block in content if block["type"] != "thinking" or block["thinking"]]


@map_blocks("thinking")
def omit_empty_fields(block):
    return {key: value for key, value in block.items() if value}


@map_blocks("thinking")
def omit_signature(block):
    return {"type": "thinking", "thinking": block["thinking"]}


@map_replies
def drop_thinking_before_calls(content):
    calls_tool = any(block["type"] == "tool_use" for block in content)
    return [block for block in content if not (calls_tool and block["type"] == "thinking")]


@map_replies
def drop_redacted_thinking(content):
    return [block for block in content if block["type"] != "redacted_thinking"]


@map_replies
def drop_unknown_blocks(content):
    return [block for block in content if block["type"] in ("thinking", "redacted_thinking", "text", "tool_use")]


@map_replies
def group_blocks_by_type(content):
    return sorted(content, key=lambda block: "thinking" not in block["type"])


@map_replies
def keep_last_thinking(content):
    overwritten = [block for block in content if block["type"] == "thinking"][:-1]
    return [block for block in content if block not in overwritten]


@map_replies
def duplicate_thinking(content):
    has_call = content[-1]["type"] == "tool_use" and content[0]["type"] == "thinking"
    return content[:1] + content if has_call else content


@map_blocks("thinking")
def trim_thinking_text(block):
    return block | {"thinking": block["thinking"].rstrip()}


def mask_secrets(messages):
    # The pattern of a provider's key. Only long signatures are likely to match.
    return json.loads(re.sub(r"AK[A-Za-z0-9]{18}", "REDACTED", json.dumps(messages)))


@map_replies
def mark_thinking_for_caching(content):
    return (
        [content[0] | {"cache_control": {"type": "ephemeral"}}, *content[1:]] if "thinking" in content[0] else content
    )


@map_blocks("text")
def trim_text(block):
    return block | {"text": block["text"].strip()}


def round_large_integers(messages):
    return json.loads(json.dumps(messages), parse_int=lambda digits: int(float(digits)))


def shorten_tool_ids(messages):
    return json.loads(re.sub(r'"toolu_01(\w{9})\w*"', r'"\1"', json.dumps(messages)))


@map_replies
def insert_placeholder_thinking(content):
    placeholder = {"type": "thinking", "thinking": "Using a tool.", "signature": "skip_validation"}
    types = {block["type"] for block in content}
    return [placeholder, *content] if "tool_use" in types and not types & {"thinking", "redacted_thinking"} else content


@map_blocks("thinking")
def convert_thinking_to_text(block):
    return {"type": "text", "text": f"<thinking>{block['thinking']}</thinking>"} if block["thinking"] else block
