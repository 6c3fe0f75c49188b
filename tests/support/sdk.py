"""The official SDK as a client of the mock, and as a validator of its responses."""

import json
from functools import cache

import anthropic
import pydantic


@cache
def get_shared_client():
    """Return a cached client, because creating one loads the certificate store, which is slow."""
    return anthropic.Anthropic(api_key="dummy", base_url="http://127.0.0.1:9", max_retries=0)


def create_client(mock):
    return get_shared_client().with_options(base_url=mock.url)


@cache
def get_type_adapter(annotation):
    return pydantic.TypeAdapter(annotation)


def find_unknown_fields(value):
    """Return the names of the fields in `value` that its SDK models do not declare, at any depth."""
    if isinstance(value, pydantic.BaseModel):
        return [*(value.model_extra or ()), *find_unknown_fields(list(value.__dict__.values()))]
    return [name for item in value for name in find_unknown_fields(item)] if isinstance(value, list) else []


def assert_strictly_valid(annotation, value):
    """Assert that `value` matches the SDK type `annotation` without coercion or unknown fields."""
    assert find_unknown_fields(get_type_adapter(annotation).validate_json(json.dumps(value), strict=True)) == []
