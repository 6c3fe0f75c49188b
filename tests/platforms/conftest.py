import os
import socket

import pytest

from thinkcheck.mockserver.environment import get_environment_changes


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fail any lookup of, or connection to, an address other than loopback before it is made."""
    attempts = []

    def wrap_with_guard(original, get_host):
        def call_if_loopback(*arguments, **options):
            if (host := get_host(arguments)) not in ("127.0.0.1", b"127.0.0.1"):
                attempts.append(host)
                pytest.fail(f"The test tried to reach {host!r}.")
            return original(*arguments, **options)

        return call_if_loopback

    for name in ("getaddrinfo", "gethostbyname"):
        monkeypatch.setattr(socket, name, wrap_with_guard(getattr(socket, name), lambda arguments: arguments[0]))
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(
            socket.socket, name, wrap_with_guard(getattr(socket.socket, name), lambda arguments: arguments[1][0])
        )
    yield
    # A library may have caught the failure, or raised it on another thread.
    assert not attempts


@pytest.fixture
def use_mock_environment(monkeypatch):
    """A function that sets the plugin's environment for a mock, without failing the test on its findings."""

    def set_environment(mock):
        for name, value in get_environment_changes(mock.url, os.environ).items():
            if value is None:
                monkeypatch.delenv(name)
            else:
                monkeypatch.setenv(name, value)

    return set_environment
