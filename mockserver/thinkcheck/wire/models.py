"""The model table (A28, B95, B96)."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    thinking_types: tuple[str, ...] = ("adaptive",)
    default_thinking: str = "adaptive"
    default_display: str = "omitted"
    # The accounts for which a prefix mismatch is a 400 by default. "never" means that the model has no check.
    enforced_for: Literal["everyone", "new accounts", "never"] = "never"
    account_bound: bool = False
    # Every model reads its own blocks, those of the base group, and those of the models in `also_reads`.
    base_group: bool = False
    also_reads: tuple[str, ...] = ()
    # Whether a changed MCP tool list fails this model's blocks (B29).
    mcp_list_check: Literal["checked", "ignored", "unknown"] = "checked"
    default_effort: str = "high"
    high_effort_needs_thinking: bool = False
    xhigh_effort: bool = True
    forced_tools: bool = True
    system_messages: bool = False
    turn_effort: bool = False
    compaction: bool = True
    async_tools: bool = True
    # Otherwise a reply gets a resumption token only directly after a server tool's call or result (R9).
    pauses_anywhere: bool = True
    prefill: bool = False
    # Which values of `temperature`, `top_p` and `top_k` it accepts (A31).
    sampling: Literal["defaults", "restricted", "any"] = "defaults"
    # Whether the lower limits on strict tools and their parameters apply (A24).
    limits_strict_schemas: bool = True
    # The shortest prefix that the prompt cache stores (C8).
    min_cache_tokens: int = 512
    # Whether it reads the thinking of finished turns (C15).
    keeps_thinking: bool = True
    window: int = 1_000_000
    output_cap: int = 128_000
    # Whether a beta raises `output_cap` in a batch (A94).
    extended_batch_output: bool = False
    lifecycle: Literal["active", "deprecated", "retired"] = "active"
    # For an id that is not in the table, the listed model whose behaviour is assumed.
    guessed_from: str | None = None

    @property
    def checks_prefix(self) -> bool:
        return self.enforced_for != "never"

    def reads(self, producer: Model) -> bool:
        """Return True if this model can read the thinking blocks of `producer` (B96)."""
        return producer.base_group or producer.name == self.name or producer.name in self.also_reads


def _expand_names(short_names: str) -> tuple[str, ...]:
    return tuple(f"claude-{name}" for name in short_names.split())


_CHECKING = Model("", enforced_for="new accounts", forced_tools=False, system_messages=True, turn_effort=True)
_NEWEST = replace(_CHECKING, enforced_for="everyone", account_bound=True)
_V5_6 = replace(_NEWEST, default_effort="medium", limits_strict_schemas=False)
_V5_5 = replace(_CHECKING, mcp_list_check="unknown", extended_batch_output=True)
_SMALL_5_5 = replace(_V5_5, account_bound=True, high_effort_needs_thinking=True)
_V5 = Model("", ("adaptive", "disabled"), extended_batch_output=True)
_V4_7 = replace(
    _V5, default_thinking="disabled", base_group=True, async_tools=False, pauses_anywhere=False, min_cache_tokens=2048
)
_V4_6 = replace(
    _V4_7, thinking_types=("adaptive", "enabled", "disabled"), default_display="summarized", sampling="restricted"
)
_V4_5 = replace(
    _V4_6,
    thinking_types=("enabled", "disabled"),
    compaction=False,
    prefill=True,
    min_cache_tokens=4096,
    window=200_000,
    output_cap=64_000,
    extended_batch_output=False,
)
_READ_BY_5 = _expand_names("fable-5 mythos-5 mythos-preview opus-5")
_READ_BY_5_1 = _expand_names("fable-5-1 mythos-5-1 fable-5 mythos-5 opus-5 opus-5-5")
_READ_BY_5_2 = _READ_BY_5_1 + _expand_names("fable-5-2 mythos-5-2 sonnet-5-5 haiku-5-5")
_READ_BY_5_6 = _expand_names("opus-5 opus-5-5 sonnet-5-5 haiku-5-5")

_ROWS = {
    "opus-5-6": replace(_V5_6, also_reads=_READ_BY_5_6 + _expand_names("sonnet-5-6 fable-5-2 mythos-5-2")),
    "sonnet-5-6": replace(_V5_6, also_reads=_READ_BY_5_6),
    "fable-5-2 mythos-5-2": replace(_NEWEST, also_reads=_READ_BY_5_2),
    "mythos-5-1": replace(_CHECKING, enforced_for="everyone", also_reads=_READ_BY_5_1, mcp_list_check="unknown"),
    "fable-5-1": replace(_CHECKING, also_reads=_READ_BY_5_1, mcp_list_check="ignored"),
    "opus-5-5": replace(
        _V5_5,
        also_reads=_expand_names("opus-5 sonnet-5-5 haiku-5-5"),
        mcp_list_check="ignored",
        default_effort="medium",
    ),
    "sonnet-5-5": replace(
        _SMALL_5_5, thinking_types=("adaptive", "between_tools"), also_reads=_expand_names("haiku-5-5")
    ),
    "haiku-5-5": replace(_SMALL_5_5, thinking_types=_V5.thinking_types, default_effort="medium", forced_tools=True),
    "fable-5 mythos-5": Model("", also_reads=_READ_BY_5, system_messages=True),
    "mythos-preview": Model("", ("adaptive", "enabled"), min_cache_tokens=2048),
    "opus-5": replace(_V5, high_effort_needs_thinking=True, system_messages=True, turn_effort=True),
    "sonnet-5": replace(_V5, base_group=True, min_cache_tokens=1024),
    "opus-4-8": replace(_V5, default_thinking="disabled", base_group=True, system_messages=True, min_cache_tokens=1024),
    "opus-4-7": _V4_7,
    "opus-4-6": replace(_V4_6, xhigh_effort=False, min_cache_tokens=4096),
    "sonnet-4-6": replace(_V4_6, min_cache_tokens=1024),
    "opus-4-5": replace(_V4_5, lifecycle="deprecated"),
    "sonnet-4-5": replace(_V4_5, sampling="any", lifecycle="retired", min_cache_tokens=1024, keeps_thinking=False),
    "haiku-4-5": replace(_V4_5, keeps_thinking=False),
}
MODELS = {name: replace(row, name=name) for names, row in _ROWS.items() for name in _expand_names(names)}
_SNAPSHOTS = {
    dated_id: dated_id.rpartition("-")[0]
    for dated_id in _expand_names("opus-4-5-20251101 sonnet-4-5-20250929 haiku-4-5-20251001")
}

_FAMILY = "(?P<family>opus|sonnet|haiku|fable|mythos)"
_VERSION = r"(?P<major>[0-9]{1,2})(?:-(?P<minor>[0-9]{1,2}))?"
_SUFFIX = r"(?:-[0-9]{8}|-latest|-preview)?"
_ID_PATTERNS = (
    re.compile(f"claude-{_FAMILY}-{_VERSION}{_SUFFIX}"),
    re.compile(f"claude-{_VERSION}-{_FAMILY}{_SUFFIX}"),
)


def _parse_release(model_id: str) -> tuple[str, int, int] | None:
    """Return the family, major version and minor version in `model_id`."""
    for pattern in _ID_PATTERNS:
        if match := pattern.fullmatch(model_id):
            return match["family"], int(match["major"]), int(match["minor"] or 0)
    return None


_RELEASES = sorted((release, name) for name in MODELS if (release := _parse_release(name)))


class ModelRegistry(NamedTuple):
    """The model table, with the ids that the `models` setting adds."""

    aliases: Mapping[str, str]

    def find_model(self, model_id: str) -> Model | None:
        return find_model(self.aliases.get(model_id, model_id))

    def get_model_name(self, model_id: str) -> str:
        """Return the name under which signatures record `model_id`."""
        model = self.find_model(model_id)
        return model.name if model else model_id


def is_listed(model_id: str) -> bool:
    return model_id in MODELS or model_id in _SNAPSHOTS


def find_model(model_id: str) -> Model | None:
    """Return the model for `model_id`. An unlisted id of a known family behaves like the nearest listed model."""
    if model := MODELS.get(_SNAPSHOTS.get(model_id, model_id)):
        return model
    if (requested := _parse_release(model_id)) is None:
        return None
    family = [(release, name) for release, name in _RELEASES if release[0] == requested[0]]
    release, name = max((entry for entry in family if entry[0] <= requested), default=family[0])
    nearest = MODELS[name]
    if release == requested:
        return replace(nearest, guessed_from=name)
    return replace(
        nearest, name=model_id, also_reads=(name, *nearest.also_reads), lifecycle="active", guessed_from=name
    )


def checks_prefix(model_id: str) -> bool:
    model = find_model(model_id)
    return model is not None and model.checks_prefix
