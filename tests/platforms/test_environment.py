"""The environment directs the cloud SDKs to the mock, and hides a developer's credentials from them."""

import json
import os
import sys
from pathlib import Path

import boto3
import google.auth
import pytest
from botocore.exceptions import ProfileNotFound
from google.auth.transport.requests import Request

from support.cli import run_thinkcheck
from support.platforms import create_agent
from thinkcheck.mockserver.environment import DUMMY_KEY, get_environment_changes

# The `loopback_only` fixture does not apply to a subprocess, so the command has its own guard.
COMMAND = """
import os, sys

def exit_unless_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        if (arguments[1][0] if event == "socket.connect" else arguments[0]) != "127.0.0.1":
            os._exit(9)

sys.addaudithook(exit_unless_loopback)
sys.path.insert(0, sys.argv[1])
from support.platforms import create_agent

for platform in ("bedrock", "converse", "mantle", "vertex", "foundry"):
    client = create_agent(platform, stream=True)
    client.add_turn(), client.add_turn()
"""


@pytest.fixture
def developer_environment(tmp_path, monkeypatch):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws" / "config").write_text(
        "[profile work]\naws_access_key_id = real\naws_secret_access_key = real\n"
    )
    for name in ("AWS_CONFIG_FILE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": str(tmp_path), "AWS_PROFILE": "work", "AWS_USE_FIPS_ENDPOINT": "true"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")


def test_boto3_gets_dummy_credentials_and_cannot_open_a_profile(developer_environment, mock, use_mock_environment):
    use_mock_environment(mock)
    session = boto3.Session()
    assert session.get_credentials().secret_key == DUMMY_KEY
    assert session.client("bedrock-runtime").meta.endpoint_url == mock.url
    with pytest.raises(ProfileNotFound):
        boto3.Session(profile_name="work")


def test_google_default_credentials_get_their_token_from_the_mock(developer_environment, mock, use_mock_environment):
    use_mock_environment(mock)
    credentials, project = google.auth.default()
    headers = {}
    credentials.before_request(Request(), "POST", mock.url, headers)
    assert (headers["authorization"], bool(project)) == (f"Bearer {DUMMY_KEY}", True)


def test_developer_settings_do_not_override_the_mock_url(developer_environment, messages_api):
    client = create_agent("converse")
    client.add_turn()
    client.add_turn()
    messages_api.assert_intact()


def test_configured_region_and_project_are_kept():
    current = {"AWS_REGION": "eu-west-1", "GOOGLE_CLOUD_PROJECT": "mine", "CLOUD_ML_REGION": "eu"}
    merged = current | get_environment_changes("http://127.0.0.1:1", current)
    names = ("AWS_REGION", "AWS_DEFAULT_REGION", "ANTHROPIC_VERTEX_PROJECT_ID", "CLOUD_ML_REGION")
    assert [merged[name] for name in names] == ["eu-west-1", "eu-west-1", "mine", "eu"]


def test_run_directs_every_sdk_to_the_mock(tmp_path):
    command = [sys.executable, "-c", COMMAND, Path(__file__).parents[1]]
    options = ["--scenario", "interleaved", "--tool", "lookup", "--json", tmp_path / "report.json"]
    (temporary_directory := tmp_path / "tmp").mkdir()
    result = run_thinkcheck(
        "run", *options, "--", *command, env={"PATH": os.environ["PATH"], "TMPDIR": str(temporary_directory)}
    )
    assert result.returncode == 0, result.stdout
    assert json.loads((tmp_path / "report.json").read_text())["requests"] == 10
    assert not list(temporary_directory.iterdir())
