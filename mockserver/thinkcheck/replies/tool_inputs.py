"""Generate values that are valid for a JSON schema, for tool arguments and structured output.

Real tools run with these values, so they are harmless and readable wherever the schema allows.
hypothesis-jsonschema handles the constraints that fixed values cannot satisfy, such as `pattern`.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from thinkcheck.wire.codec import JSON, decode_json, encode_json

_VALUES_BY_FORMAT = {
    "date": "2026-01-02",
    "date-time": "2026-01-02T03:04:05Z",
    "time": "03:04:05Z",
    "duration": "PT1S",
    "email": "thinkcheck@example.invalid",
    "hostname": "example.invalid",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uri": "https://example.invalid/thinkcheck",
    "url": "https://example.invalid/thinkcheck",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "uuid4": "00000000-0000-4000-8000-000000000000",
}
# Keys that some stores and serializers reorder, remove or treat as reserved.
_FREE_FORM_OBJECT: JSON = {"z": None, "cache_control": {}, "signature": "", "__proto__": [], "10": 1.5, "2": True}
_MAX_DEPTH = 12
_MAX_SIZE = 10_000
_VARIANT_COUNT = 8


class UnsatisfiableSchemaError(Exception):
    """No valid value was found."""


def generate_value(schema: JSON, variant: int = 0, text: str = "", number: float | None = None) -> Any:
    """Return a value that is valid for `schema`, or raise `UnsatisfiableSchemaError`.

    `variant` selects among valid values. A non-empty `text` is used for strings, with `number` for numbers,
    and also fills optional properties.
    """
    data = _generate_json(encode_json(schema), variant % _VARIANT_COUNT, text, number)
    if data is None:
        raise UnsatisfiableSchemaError
    return decode_json(data)


def generate_invalid_object(schema: JSON, valid_object: JSON) -> JSON | None:
    """Return an object that violates `schema`, derived from `valid_object`, or None if none was found."""
    import jsonschema
    from referencing import Registry

    # A missing argument comes first, since it is the least likely to reach the body of a real tool.
    candidates: list[JSON] = [{"thinkcheck_unknown": "thinkcheck"}, {}]
    for name in schema.get("properties", ()):
        candidates += [valid_object | {name: []}, valid_object | {name: "thinkcheck"}]
    with suppress(Exception):  # The schema is user input, and can be invalid in any way.
        validator = jsonschema.Draft202012Validator(schema, registry=Registry[Any]())
        return next(candidate for candidate in candidates if not validator.is_valid(candidate))
    return None


# These pure functions are cached per process: a search can take a second, and each test starts a new server.
@lru_cache(maxsize=1024)
def _generate_json(encoded_schema: bytes, variant: int, text: str, number: float | None) -> bytes | None:
    import jsonschema
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012

    # An empty registry prevents a remote `$ref` from being fetched.
    schema, registry = decode_json(encoded_schema), Registry[Any]()
    for candidate_text in dict.fromkeys([text, ""]):
        with suppress(Exception):  # The schema is user input, and can be invalid in any way.
            resolver = registry.resolver_with_root(DRAFT202012.create_resource(schema))
            builder = _ValueBuilder(resolver.lookup, variant, candidate_text, number if candidate_text else None)
            value = builder.build_value(schema, 0)
            validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
            if validator(schema, registry=registry).is_valid(value):
                return encode_json(value)
    return _search_json(encoded_schema)


@lru_cache(maxsize=256)
def _search_json(encoded_schema: bytes) -> bytes | None:
    """Return the first value that hypothesis-jsonschema generates for the schema, as JSON, or None."""
    from hypothesis import HealthCheck, Phase, find, settings
    from hypothesis_jsonschema import from_schema

    search_settings = settings(
        database=None,
        derandomize=True,
        max_examples=50,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    try:
        return encode_json(find(from_schema(decode_json(encoded_schema)), lambda _: True, settings=search_settings))
    except Exception:
        return None


@dataclass(slots=True)
class _ValueBuilder:
    """Builds a likely valid value from the common keywords of a schema. The caller validates it."""

    resolve_reference: Callable[[str], Any]
    variant: int
    text: str
    number: float | None
    value_count: int = 0

    def build_value(self, schema: Any, depth: int) -> Any:
        self.value_count += 1
        if depth > _MAX_DEPTH or self.value_count > _MAX_SIZE:
            raise UnsatisfiableSchemaError
        schema = self._flatten_schema(schema if isinstance(schema, dict) else {})
        if "const" in schema:
            return schema["const"]
        if choices := schema.get("enum") or (not self.text and schema.get("examples")):
            return choices[self.variant % len(choices)]
        if options := schema.get("anyOf") or schema.get("oneOf"):
            siblings = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
            # Beyond half the maximum depth, prefer null, which ends a recursive schema.
            option = min(options, key=lambda option: (option == {"type": "null"}) != (depth > _MAX_DEPTH // 2))
            return self.build_value({"allOf": [siblings, option]}, depth + 1)
        type_names = schema.get("type") or ("object" if "properties" in schema else "string")
        match type_names if isinstance(type_names, str) else min(type_names, key=lambda type_name: type_name == "null"):
            case "object":
                return self._build_object(schema, depth)
            case "array":
                return self._build_array(schema, depth)
            case "string":
                return self._build_string(schema)
            case "integer" | "number" as type_name:
                return self._build_number(schema, type_name == "integer")
            case "boolean":
                return schema.get("default", False)
        return None

    def _flatten_schema(self, schema: JSON) -> JSON:
        """Return `schema` with its `allOf` and `$ref` subschemas merged into it."""
        parts = list(schema.get("allOf", ()))
        if "$ref" in schema:
            parts.append(self.resolve_reference(schema["$ref"]).contents)
        merged = {key: value for key, value in schema.items() if key not in ("allOf", "$ref")}
        for part in map(self._flatten_schema, parts):
            combined = {
                "properties": part.get("properties", {}) | merged.get("properties", {}),
                "required": part.get("required", []) + merged.get("required", []),
            }
            merged = part | merged | {key: value for key, value in combined.items() if value}
        return merged

    def _build_object(self, schema: JSON, depth: int) -> JSON:
        properties = schema.get("properties", {})
        if self.text and not properties and schema.get("additionalProperties") is True:
            return _FREE_FORM_OBJECT | {"text": self.text}
        names = [*(properties if self.text and depth < 4 else ()), *schema.get("required", ())]
        return {name: self.build_value(properties.get(name), depth + 1) for name in dict.fromkeys(names)}

    def _build_array(self, schema: JSON, depth: int) -> list[Any]:
        prefix = schema.get("prefixItems", [])
        length = min(max(schema.get("minItems", 0), len(prefix), depth < 4), schema.get("maxItems", _MAX_SIZE))
        item_schemas = (prefix[index] if index < len(prefix) else schema.get("items") for index in range(length))
        return [self.build_value(item_schema, depth + 1) for item_schema in item_schemas]

    def _build_string(self, schema: JSON) -> str:
        if schema.get("format") in _VALUES_BY_FORMAT:
            return _VALUES_BY_FORMAT[schema["format"]]
        text = self.text or f"thinkcheck-{self.variant + 1}"
        return text.ljust(min(schema.get("minLength", 0), _MAX_SIZE), "x")[: schema.get("maxLength")]

    def _build_number(self, schema: JSON, is_integer: bool) -> float:
        low: Any = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf))
        high: Any = schema.get("maximum", schema.get("exclusiveMaximum", math.inf))
        value = self.variant + (1.5 if self.text and not is_integer else 1) if self.number is None else self.number
        if not low < value < high:
            value = low + 1 if math.isinf(high) else high - 1 if math.isinf(low) else (low + high) / 2
        return math.ceil(value) if is_integer else value
