"""Load JSON and YAML as plain data, within limits on nesting and alias expansion. No YAML tag runs code."""

import codecs
import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

YamlVersion = Literal["1.1", "1.2"]

MAX_YAML_DEPTH = 500
MAX_ALIASED_VALUES = 5_000_000
MAX_ALIASED_CHARACTERS = 64 << 20

_TAG = "tag:yaml.org,2002:"
# YAML 1.2, except for spellings that no emitter uses for a number and that PyYAML leaves unquoted as strings:
# `089`, `0o17`, `1e3`. So files of both versions load correctly.
_YAML_1_2_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]*)|0x[0-9a-fA-F]+",
    "float": (
        r"(?:[-+]?[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+][0-9]+)?|-?[1-9](?:\.[0-9]+)?e(?:[-+][0-9]+|[1-9][0-9]{1,2})"
        r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)"
    ),
    "merge": r"<<",
}


class DocumentError(ValueError):
    """A document cannot be loaded. The message never quotes a line, which could contain a credential."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(f"{problem} (line {line})" if line else problem)
        self.problem, self.line = problem, line


def decode_text(data: bytes, *, final: bool = True) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. Unless `final`, `data` may end inside a character."""
    try:
        return codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data, final)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(f"this is not {error.encoding.upper()} text; save the file as UTF-8", line) from None


def load_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DocumentError(f"this is not JSON: {error.msg} at column {error.colno}", error.lineno) from None
    except RecursionError:
        raise DocumentError("the document is nested too deeply") from None


def load_yaml(text: str, version: YamlVersion, max_aliased_values: int = MAX_ALIASED_VALUES) -> list[Any]:
    """Return the documents in `text`. `version` selects how unquoted scalars such as `no` and `010` resolve."""
    import yaml  # Slow to import, and not needed for JSON.

    loader = _create_loader(version)
    try:
        _check_yaml_limits(text, loader, max_aliased_values)
        return list(yaml.load_all(text, loader))
    except DocumentError:
        raise
    except yaml.MarkedYAMLError as error:
        # libyaml reports the end of an unterminated last line as the start of a further line.
        line = min(error.problem_mark.line, text.count("\n")) + 1 if error.problem_mark else None
        raise DocumentError(f"this is not YAML that is safe to load: {error.problem}", line) from None
    except yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError:
        raise DocumentError("this is not YAML: it has a forbidden character, or a value invalid for its type") from None
    except RecursionError:
        raise DocumentError("the document is nested too deeply") from None


def _check_yaml_limits(text: str, loader: Any, max_aliased_values: int) -> None:
    """Measure the event stream, since libyaml composes nodes recursively in C and PyYAML copies merged mappings."""
    import yaml

    value_count = character_count = aliased_values = aliased_characters = 0
    # The anchor of each open collection, and both counts at its start.
    open_collections: list[tuple[str | None, int, int]] = []
    anchor_sizes: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.ScalarEvent):
            value_count += 1
            character_count += len(event.value)
            anchor_sizes[event.anchor] = (1, len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count, character_count))
            value_count += 1
            # An alias inside its own anchor expands without end.
            anchor_sizes[event.anchor] = (max_aliased_values + 1, 0)
            if len(open_collections) > MAX_YAML_DEPTH:
                raise DocumentError(f"the document is nested too deeply; the limit is {MAX_YAML_DEPTH} levels")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_values, start_characters = open_collections.pop()
            anchor_sizes[anchor] = (value_count - start_values, character_count - start_characters)
        elif isinstance(event, yaml.AliasEvent):
            values, characters = anchor_sizes.get(event.anchor, (0, 0))
            value_count, aliased_values = value_count + values, aliased_values + values
            character_count, aliased_characters = character_count + characters, aliased_characters + characters
            if aliased_values > max_aliased_values:
                raise DocumentError(f"the YAML aliases expand to more than {max_aliased_values} values")
            if aliased_characters > MAX_ALIASED_CHARACTERS:
                raise DocumentError(f"the YAML aliases expand to more than {MAX_ALIASED_CHARACTERS >> 20} MB of text")


@cache
def _create_loader(version: YamlVersion) -> Any:
    """Return a safe loader class that resolves scalars as YAML `version` does, and reads vcrpy's Python tags."""
    import yaml

    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    if version == "1.2":
        loader.yaml_implicit_resolvers = {}
        for name, pattern in _YAML_1_2_SCALARS.items():
            loader.add_implicit_resolver(_TAG + name, re.compile(rf"(?:{pattern})\Z"), None)
    else:
        # YAML 1.1 would read the time `12:00` as the base-60 number 720.
        time_resolver = (_TAG + "str", re.compile(r"[-+]?[0-9]+:"))
        loader.yaml_implicit_resolvers = {
            initial: [time_resolver, *resolvers] for initial, resolvers in loader.yaml_implicit_resolvers.items()
        }

    def construct_first_item(key: str) -> Any:
        return lambda self, node: (self.construct_mapping(node, deep=True).get(key) or [None])[0]

    for name in ("python/str", "python/unicode"):
        loader.add_constructor(_TAG + name, yaml.SafeLoader.construct_yaml_str)
    loader.add_constructor(_TAG + "python/tuple", lambda self, node: self.construct_sequence(node, deep=True))
    # vcrpy pickles a request body that is a file or an iterator.
    loader.add_constructor(_TAG + "python/object/new:_io.BytesIO", construct_first_item("state"))
    loader.add_constructor(_TAG + "python/object/apply:builtins.iter", construct_first_item("args"))
    loader.add_constructor("!binary", yaml.SafeLoader.construct_yaml_binary)  # Ruby's spelling
    return loader


def find_line(text: str, path: Sequence[str | int]) -> int | None:
    """Return the line of the value at `path` in a YAML or JSON document that has already loaded."""
    import yaml

    try:
        node = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    except yaml.YAMLError, RecursionError:
        return None
    closest = node
    for step in path:
        if isinstance(node, yaml.MappingNode):
            closest, node = next((pair for pair in reversed(node.value) if pair[0].value == step), (closest, None))
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            closest = node = node.value[step]
    return int(closest.start_mark.line) + 1 if closest else None
