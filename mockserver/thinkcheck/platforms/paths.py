"""Rewrite paths into a translated request, so that they index the request as it was sent."""

import re
from dataclasses import dataclass, field

# The first alternative skips quoted strings, which are the user's text.
_PATH = re.compile(
    r'"(?:[^"\\]|\\.)*"'
    r"|(?<![\w.])(?P<list>messages\.[0-9]{1,9}\.content|tools|system)\.(?P<index>[0-9]{1,9})(?P<suffix>(?:\.\w+)*)"
    r"|`(?P<field>tools|tool_choice|max_tokens|anthropic-beta)`"
)
_LEADING_FIELD = re.compile(r"[\w-]+(?=(?:\.\w+)*(?:: |\Z))")


@dataclass(slots=True)
class PathMap:
    """The ledger keeps one for each request, so it must not refer to the request's content."""

    # The original path of each renamed top-level field.
    fields: dict[str, str] = field(default_factory=dict)
    # For each list whose items moved, the original path of each item, or its original index in the same list.
    items: dict[str, tuple[int | str, ...]] = field(default_factory=dict)
    # The original form of each renamed path within a list item.
    suffixes: dict[str, str] = field(default_factory=dict)

    def map_paths(self, text: str) -> str:
        """Return `text` with each path replaced by the original one."""
        text = _PATH.sub(self._replace_path, text)
        if (match := _LEADING_FIELD.match(text)) and match[0] in self.fields:
            return self.fields[match[0]] + text[match.end() :]
        return text

    def _replace_path(self, match: re.Match[str]) -> str:
        if match["field"]:
            return f"`{self.fields.get(match['field'], match['field'])}`"
        if not match["list"]:
            return match[0]
        item_paths, index, suffix = self.items.get(match["list"], ()), int(match["index"]), match["suffix"]
        item_path = item_paths[index] if index < len(item_paths) else index
        if isinstance(item_path, int):
            item_path = f"{self.fields.get(match['list'], match['list'])}.{item_path}"
        renamed = max((name for name in self.suffixes if f"{suffix}.".startswith(f"{name}.")), key=len, default="")
        return item_path + self.suffixes.get(renamed, "") + suffix[len(renamed) :]
