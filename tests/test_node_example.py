"""The Node.js recipe in examples/node passes an intact agent, and fails a broken one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from thinkcheck.mockserver import MockServer

EXAMPLE = Path(__file__).parents[1] / "examples" / "node"
pytestmark = pytest.mark.skipif(
    not (EXAMPLE / "node_modules").is_dir(), reason="run `npm install --prefix examples/node` first"
)


def run_node_tests(directory, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "npm_config_update_notifier": "false"} | variables
    return subprocess.run(["npm", "test"], cwd=directory, env=environment, capture_output=True, text=True, timeout=120)


def test_intact_agent_passes():
    result = run_node_tests(EXAMPLE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "pass 2" in result.stdout


def test_agent_that_drops_thinking_fails_with_the_finding(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules"))
    (tmp_path / "node_modules").symlink_to(EXAMPLE / "node_modules")
    agent = tmp_path / "agent.js"
    agent.write_text(agent.read_text().replace('"assistant", content', '"assistant", content: content.slice(1)'))
    with MockServer(control_token="secret") as mock:
        result = run_node_tests(tmp_path, THINKCHECK_URL=mock.url, THINKCHECK_CONTROL_TOKEN="secret")
    assert result.returncode == 1
    assert "fail 2" in result.stdout
    assert "thinking-dropped" in result.stdout
    assert not any(mock.registry.workspaces)
