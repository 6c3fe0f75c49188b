"""The names of the features that generated conversations can contain."""

from collections.abc import Collection, Iterable

from thinkcheck.common.config_validation import suggest_name
from thinkcheck.wire.models import find_model

THINKING_FEATURES = ("thinking_text", "empty_thinking", "redacted_thinking")
SYSTEM_FEATURES = ("system_messages", "clear_at", "turn_effort", "tool_changes")
_REPLY_FEATURES = ("several_thinking", "several_texts", "blank_text", "tool_use", "parallel_calls")
_VALUE_FEATURES = ("awkward_text", "long_text", "control_characters", "awkward_json", "large_integers")
#: The features that lengthen a turn, each with the features that it requires.
TURN_FEATURES = {
    "pause_turn": {"server_tools"},
    "programmatic_calls": {"server_tools", "tool_use"},
    "async_tools": {"tool_use"},
}
#: The features that only the Messages format can express, apart from `SYSTEM_FEATURES`.
BLOCK_FEATURES = (
    *("citations", "server_tools", "mcp", "images", "documents", "cache_control", "compaction", "fallback"),
    *("context_edits", "resumption", *TURN_FEATURES),
)
#: docs/fuzzing.md describes each feature.
FEATURES = (*THINKING_FEATURES, *_REPLY_FEATURES, *BLOCK_FEATURES, *SYSTEM_FEATURES, *_VALUE_FEATURES, "threads")


def select_names(
    valid_names: Collection[str], category: str, only: Iterable[str] | None, without: Iterable[str] = ()
) -> frozenset[str]:
    """Return `only`, or all `valid_names` if it is None, minus `without`. Raise `ValueError` for an unknown name."""
    included, excluded = (
        frozenset([names] if isinstance(names, str) else names)
        for names in (valid_names if only is None else only, without)
    )
    for name in sorted((included | excluded).difference(valid_names)):
        raise ValueError(f"There is no {category} {name!r}. {suggest_name(name, valid_names)}")
    return included - excluded


def select_features(
    only: Iterable[str] | None, without: Iterable[str], model_id: str | None = None, *, large_integers: bool = False
) -> frozenset[str]:
    """Return the features that `only` and `without` select, minus those that the model `model_id` lacks.

    The feature `large_integers` is selected only by that parameter, or by its name in `only`.
    """
    included = select_names(FEATURES, "feature", only, ["large_integers"] if only is None else [])
    features = select_names(FEATURES, "feature", included | ({"large_integers"} if large_integers else set()), without)
    features -= {name for name, required in TURN_FEATURES.items() if not required <= features}
    if features.isdisjoint(THINKING_FEATURES):
        raise ValueError(f"`only` and `without` must keep at least one of: {', '.join(THINKING_FEATURES)}.")
    if model_id is None:
        return features
    model = find_model(model_id)
    if model is None or "adaptive" not in model.thinking_types:
        raise ValueError(f"{model_id!r} is not a model with adaptive thinking, such as claude-opus-5-5.")
    model_features = ("system_messages", "turn_effort", "compaction", "async_tools")
    return features - {name for name in model_features if not getattr(model, name)}
