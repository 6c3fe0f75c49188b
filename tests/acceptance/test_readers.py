"""Parsers raise only their own errors, whatever the input."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fuzzing.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=150)
@given(seed=st.integers(0, 2**32))
def test_damaged_input(name, seed):
    TARGETS[name](Random(seed).randbytes(64))
