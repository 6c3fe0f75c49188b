"""The location of recorded traffic from public projects, which is third-party work outside this repository."""

import os
from pathlib import Path

import pytest

CORPUS = Path(os.environ.get("THINKCHECK_CORPUS") or Path(__file__).parents[3] / "shared" / "corpus")

# With THINKCHECK_CORPUS set, as in CI, a missing corpus fails these tests instead of skipping them.
needs_corpus = pytest.mark.skipif(
    not CORPUS.is_dir() and not os.environ.get("THINKCHECK_CORPUS"), reason="set THINKCHECK_CORPUS to the recordings"
)
