import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

# pytester unloads the modules that a test imports, and PyYAML's C extension does not work after a second import.
import yaml  # noqa: F401


@pytest.fixture(autouse=True)
def use_released_helpers(monkeypatch):
    """Resolve `agent` and `cookbook` to the modules of release 0.1.0."""
    for path in (Path(__file__).parent / "v0_1" / "helpers").glob("*.py"):
        spec = spec_from_file_location(path.stem, path)
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
        monkeypatch.setitem(sys.modules, path.stem, module)
