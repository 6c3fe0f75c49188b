import os

import pytest
from hypothesis import HealthCheck, settings

from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import get_environment_changes

settings.register_profile(
    "thinkcheck", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("thinkcheck")


@pytest.fixture(autouse=True, scope="session")
def no_real_credentials():
    """Replace the credentials and base URLs in the developer's environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in get_environment_changes("http://127.0.0.1:9", os.environ).items():
            if value is None:
                patch.delenv(name)
            else:
                patch.setenv(name, value)
        patch.setenv("OTEL_SDK_DISABLED", "true")
        yield


@pytest.fixture
def mock():
    """A mock whose findings do not fail the test, unlike the plugin's `messages_api`."""
    with MockServer(tools=["lookup"]) as server:
        yield server
