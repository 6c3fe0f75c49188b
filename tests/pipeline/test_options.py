"""An invalid option raises an error that names the option and its value."""

import re

import pytest

from thinkcheck.pipeline.options import PipelineOptions


@pytest.mark.parametrize(
    ("option", "value", "expected"),
    [
        ("account", "alow", "'alow'"),
        ("betas", ["a", 7], "got 7"),
        ("strict_betas", "yes", "got 'yes'"),
        ("trigger_tokens", -1, "got -1"),
        ("models", ["house"], "got ['house']"),
        ("models", {"house": "gpt"}, "'gpt'"),
        ("urls", {"https://example.invalid/a": 1}, "type int"),
    ],
)
def test_error_names_option_and_value(option, value, expected):
    with pytest.raises((TypeError, ValueError), match=f"`{option}`.*{re.escape(expected)}"):
        PipelineOptions(**{option: value})


@pytest.mark.parametrize(("option", "value"), [("api_keys", [b"SECRET"]), ("accounts", ["SECRET"]), ("urls", "SECRET")])
def test_error_omits_value_that_may_be_credential(option, value):
    with pytest.raises(TypeError, match=f"`{option}`") as error:
        PipelineOptions(**{option: value})
    assert "SECRET" not in str(error.value)
