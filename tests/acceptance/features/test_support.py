"""docs/support.md against the installed SDK: everything that it can send is modeled or accepted."""

import re
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import pytest
from anthropic.types import AnthropicBetaParam, Model
from anthropic.types.beta import BetaContentBlockParam, BetaMessageParam, BetaToolUnionParam
from anthropic.types.beta.message_count_tokens_params import MessageCountTokensParams
from anthropic.types.beta.message_create_params import MessageCreateParamsBase

from support.client import post_messages, user_message
from support.features import MCP, OWLS
from thinkcheck.wire import betas, schema
from thinkcheck.wire.models import find_model
from thinkcheck.wire.tool_definitions import CLIENT_FAMILIES, SERVER_FAMILIES, get_tool_family

PAGE = (Path(__file__).parents[3] / "docs" / "support.md").read_text("utf-8")
# The SDK takes these as parameters and sends them as headers.
HEADER_PARAMETERS = {"betas", "user_profile_id", "workspace_id"}


def get_literals(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {value for member in get_args(annotation) for value in get_literals(member)}


def get_fields(sdk_type):
    if hasattr(sdk_type, "model_fields"):
        return {field.alias or name: field.annotation for name, field in sdk_type.model_fields.items()}
    return get_type_hints(sdk_type)


def get_union_members(union):
    return (
        [leaf for member in get_args(union) if member is not None for leaf in get_union_members(member)]
        if get_origin(union)
        else [union]
    )


def get_tagged_types(union):
    sdk_types = [sdk_type for sdk_type in get_union_members(union) if isinstance(sdk_type, type)]
    return [(tag, sdk_type) for sdk_type in sdk_types for tag in get_literals(get_fields(sdk_type)["type"])]


def get_documented_names(heading):
    """Return the names in the table under `heading`."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    return {
        name for cell in re.findall(r"^\|[^|]*\|([^|]*)\|$", section, re.M) for name in re.findall(r"`([^`]+)`", cell)
    }


SDK_NAMES = {
    "Models": get_literals(Model),
    "Request fields": (get_fields(MessageCreateParamsBase).keys() | get_fields(MessageCountTokensParams).keys())
    - HEADER_PARAMETERS,
    "Block types": {tag for tag, _ in get_tagged_types(BetaContentBlockParam)},
    "Tools": {get_tool_family({"type": tag}) for tag, _ in get_tagged_types(BetaToolUnionParam)},
}
MOCK_NAMES = {
    "Models": {
        name for name in get_documented_names("Models") if (model := find_model(name)) and not model.guessed_from
    },
    "Request fields": set(schema.Body.__struct_fields__),
    "Block types": set(schema.BLOCK_TYPES),
    "Tools": {*CLIENT_FAMILIES, *SERVER_FAMILIES},
}


@pytest.mark.parametrize("heading", SDK_NAMES)
def test_table_covers_sdk_and_matches_mock(heading):
    assert len(SDK_NAMES[heading]) > 10
    assert SDK_NAMES[heading] - get_documented_names(heading) == set()
    assert get_documented_names(heading) == MOCK_NAMES[heading]


def test_sdk_betas_are_known_and_modeled_betas_are_documented():
    assert len(get_literals(AnthropicBetaParam)) > 30
    assert get_literals(AnthropicBetaParam) - betas.KNOWN == set()
    modeled_betas = {value for name, value in vars(betas).items() if name.isupper() and isinstance(value, str)}
    assert get_documented_names("Betas") == (modeled_betas | set(betas.MCP)) & betas.KNOWN


def test_schema_has_every_sdk_message_and_block_field():
    schema_fields = {
        struct.__struct_config__.tag: set(struct.__struct_encode_fields__) for struct in get_args(schema.Block)
    }
    request_types = [
        (tag, sdk_type)
        for tag, sdk_type in get_tagged_types(BetaContentBlockParam)
        if not hasattr(sdk_type, "model_fields")
    ]
    assert {
        (tag, name)
        for tag, sdk_type in request_types
        for name in get_fields(sdk_type).keys() - schema_fields[tag] - {"type"}
    } == set()
    assert {name for sdk_type in get_union_members(BetaMessageParam) for name in get_fields(sdk_type)} <= set(
        schema.Message.__struct_fields__
    )


@pytest.mark.parametrize("tool_type", sorted({tag for tag, _ in get_tagged_types(BetaToolUnionParam)} - {"custom"}))
def test_every_sdk_tool_is_served(mock, tool_type):
    sdk_fields = get_fields(dict(get_tagged_types(BetaToolUnionParam))[tool_type])
    tool = {"type": tool_type} | dict(zip(["name"], get_literals(sdk_fields.get("name")), strict=False))
    fields = (
        {"tools": [tool | {"mcp_server_name": "owls"}], "mcp_servers": [OWLS]}
        if tool_type == "mcp_toolset"
        else {"tools": [tool]}
    )
    assert post_messages(mock, [user_message("Hi")], betas=[MCP], **fields).status == 200
