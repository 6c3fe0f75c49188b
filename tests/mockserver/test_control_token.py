"""`serve --host`: beyond loopback, the control routes require a token. 127.0.0.2 stands in for a public address."""

import base64
import contextlib
import http.client
import os
import re
import signal
import subprocess
import sys

import pytest

from support.cli import THINKCHECK, run_thinkcheck
from support.client import Chat
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.http.control import ROUTES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="127.0.0.2 is a loopback address only on Linux")
HOST = "127.0.0.2"


def get_response(url, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request(method, path, headers=headers)
        return connection.getresponse()


@pytest.fixture
def exposed():
    with MockServer(host=HOST) as server:
        yield server


@pytest.mark.parametrize("prefix", ["", "/w/one"])
def test_every_control_route_but_health_requires_the_token(exposed, prefix):
    Chat(exposed).add_turns(2)
    for method, path in ROUTES:
        response = get_response(exposed.url, f"{prefix}/_thinkcheck{path}", method, host="localhost")
        assert response.status == (200 if path == "/health" else 401), path
    exposed.assert_intact()


@pytest.mark.parametrize("authorization", ["Bearer", "Bearer wrong", "Bearer é", "Basic é", "Basic !", "Basic Og=="])
def test_wrong_token_is_rejected_with_a_challenge(exposed, authorization):
    response = get_response(exposed.url, "/_thinkcheck/report", authorization=authorization)
    assert (response.status, response.headers["www-authenticate"]) == (401, 'Basic realm="thinkcheck"')


def test_token_is_accepted_with_any_host_but_not_from_another_origin(exposed):
    password = base64.b64encode(f"anyone:{exposed.control_token}".encode()).decode()
    for authorization in (f"Bearer {exposed.control_token}", f"Basic {password}"):
        headers = {"authorization": authorization, "host": "mock:8787"}
        assert get_response(exposed.url, "/_thinkcheck/report", **headers).status == 200
        assert get_response(exposed.url, "/_thinkcheck/reset", "POST", origin="http://a.test", **headers).status == 403


def test_unknown_api_route_gets_the_404_of_the_api(exposed):
    assert get_response(exposed.url, "/v1/complete", "POST", host="mock:8787").status == 404


@pytest.mark.parametrize(("host", "has_token"), [("0.0.0.0", True), ("::", True), ("localhost", False), ("::1", False)])
def test_token_is_generated_for_an_address_other_than_loopback(host, has_token):
    assert bool(MockServer(host=host).control_token) == has_token


@pytest.mark.parametrize("configured_token", ["", "configured-secret"])
def test_serve_prints_only_a_generated_token(configured_token):
    command = [*THINKCHECK, "serve", "--host", HOST, "--port", "0"]
    environment = os.environ | {"THINKCHECK_CONTROL_TOKEN": configured_token}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            banner = "".join(process.stdout.readline() for _ in range(5))
            url, token = re.search(r"http\S+", banner)[0], configured_token or banner.split()[-1]
            assert get_response(url, "/_thinkcheck/report").status == 401
            assert get_response(url, "/_thinkcheck/report", authorization=f"Bearer {token}").status == 200
            assert "configured-secret" not in banner
        finally:
            process.send_signal(signal.SIGINT)


def test_host_that_is_no_address_is_a_usage_error():
    result = run_thinkcheck("serve", "--host", "")
    assert result.returncode == 2
    assert "must be an IP address" in result.stderr
