"""Run thinkcheck's commands on one client, and save their reports."""

import hashlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from string import Template
from typing import Any

from clients import FEATURE_SCENARIOS, Agent, Client, Proxy
from environments import CACHE_DIRECTORY, COMPAT_DIRECTORY, SetupError

from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import get_environment_changes

FORMAT_VERSION = 1
SEED, MAX_EXAMPLES = 1, 25
_SEARCH_OPTIONS = ("--seed", str(SEED), "--max-examples", str(MAX_EXAMPLES))
_FUZZ_FLAGS = ("--stream",)
_NLTK_DATA = CACHE_DIRECTORY / "nltk"
_LITELLM_FILES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
OFFLINE_VARIABLES = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_FILES},
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it reads any .env that it finds.
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "AGNO_TELEMETRY": "false",
    "MASTRA_TELEMETRY_DISABLED": "1",
    "MASTRA_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "NLTK_DATA": str(_NLTK_DATA),
    "PYTHONPATH": str(COMPAT_DIRECTORY / "offline"),
    "NODE_OPTIONS": f"--require {json.dumps(str(COMPAT_DIRECTORY / 'offline' / 'loopback.cjs'), ensure_ascii=False)}",
}
# Clients inherit only these, so that they receive no API key or tracing endpoint.
_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "TMPDIR")

#: The record of one thinkcheck command: its `command`, the agent's `file` and `flags`, and its `report`.
Run = dict[str, Any]


def get_results_directory(client: Client) -> Path:
    return CACHE_DIRECTORY / "results" / client.name


def _compute_fingerprint(client: Client) -> str:
    """Return a hash of the settings, lock file and agent files of `client`."""
    agent_files = (client.file, client.features_file) if isinstance(client, Agent) else (client.file,)
    files = [client.environment.lock_file, *(COMPAT_DIRECTORY / "agents" / name for name in agent_files if name)]
    settings = repr((client, SEED, MAX_EXAMPLES)).encode()
    return hashlib.sha256(b"".join([settings, *map(Path.read_bytes, files)])).hexdigest()


def load_saved_runs(client: Client) -> list[Run] | None:
    """Return the saved runs of `client`, or None if they are missing or have a different fingerprint."""
    path = get_results_directory(client) / "runs.json"
    saved = json.loads(path.read_bytes()) if path.exists() else {}
    is_current = saved.get("format") == FORMAT_VERSION and saved.get("fingerprint") == _compute_fingerprint(client)
    return saved["runs"] if is_current else None


def run_client(client: Client, cold: bool = False) -> list[Run]:
    """Install and run `client`, and save and return its runs. `cold` disables the fork server."""
    client.environment.install_packages()
    # Pipecat downloads a tokenizer on import unless this directory exists. Only speech needs its content.
    (_NLTK_DATA / "tokenizers" / "punkt_tab").mkdir(parents=True, exist_ok=True)
    directory = get_results_directory(client)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    runs = list(_run_proxy(client) if isinstance(client, Proxy) else _run_agent(client, cold))
    saved = {"format": FORMAT_VERSION, "fingerprint": _compute_fingerprint(client), "runs": runs}
    (directory / "runs.json").write_text(json.dumps(saved))
    return runs


def _build_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ} | OFFLINE_VARIABLES


def _run_thinkcheck(client: Client, label: str, arguments: Sequence[str], environment: dict[str, str]) -> Any:
    """Run thinkcheck with `arguments` and return its JSON report. Save the report and the output under `label`."""
    directory = get_results_directory(client)
    report_path, log_path = directory / f"{label}.json", directory / f"{label}.txt"
    command = [sys.executable, "-m", "thinkcheck.cli", arguments[0], "--json", str(report_path), *arguments[1:]]
    with log_path.open("wb") as log_file:
        subprocess.run(command, cwd=directory, env=environment, stdout=log_file, stderr=log_file)
    if not report_path.exists():
        raise SetupError(f"thinkcheck wrote no report. See {log_path}.")
    return json.loads(report_path.read_bytes())


def _run_agent(agent: Agent, cold: bool) -> Iterator[Run]:
    fuzz_arguments = ["fuzz", *_SEARCH_OPTIONS, "--max-time", "600"]
    tool_options = [f"--tool={name}" for name in agent.tools]
    for file, scenarios in ((agent.file, agent.scenarios), (agent.features_file, FEATURE_SCENARIOS)):
        if not file:
            continue
        run_arguments = ["run", *(argument for name in scenarios for argument in ("--scenario", name))]
        with _prepare_agent_command(agent, file, cold) as command:
            for flags in agent.flag_sets:
                is_fuzzed = agent.is_reference and flags == _FUZZ_FLAGS
                for subcommand in (run_arguments, fuzz_arguments) if is_fuzzed else (run_arguments,):
                    label = f"{subcommand[0]}-{Path(file).stem}{''.join(flags)}"
                    arguments = [*subcommand, *tool_options, "--timeout", "180", "--", *command, *flags]
                    report = _run_thinkcheck(agent, label, arguments, _build_environment())
                    yield {"command": subcommand[0], "file": file, "flags": list(flags), "report": report}


@contextmanager
def _prepare_agent_command(agent: Agent, file: str, cold: bool) -> Iterator[list[str]]:
    """Yield the command that runs `file`. For a Python agent, start a fork server first unless `cold` is set."""
    path, interpreter = COMPAT_DIRECTORY / "agents" / file, str(agent.environment.interpreter)
    if agent.environment.is_node:
        # Node.js resolves packages relative to the script.
        path = Path(shutil.copy(path, agent.environment.directory))
    if agent.environment.is_node or cold:
        yield [interpreter, str(path)]
        return
    fork_server_path, log_path = str(COMPAT_DIRECTORY / "fork_server.py"), get_results_directory(agent) / "imports.txt"
    # A library that read its base URL on import would call this mock, and its result would be inconclusive.
    with tempfile.TemporaryDirectory() as directory, MockServer() as idle_mock, log_path.open("ab") as log_file:
        address = f"{directory}/socket"
        with subprocess.Popen(
            [interpreter, fork_server_path, "serve", address, str(path)],
            cwd=directory,
            env=_build_environment_for_url(idle_mock.url),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log_file,
        ) as server:
            if b"ready\n" not in server.stdout:
                raise SetupError(f"{file} cannot import its libraries. See {log_path}.")
            yield [sys.executable, "-IS", fork_server_path, "start", address]


def _build_environment_for_url(url: str) -> dict[str, str]:
    return _build_environment() | get_environment_changes(url, {})


def _configure_proxy(proxy: Proxy, port: str, upstream_url: str) -> tuple[list[str | Path], list[str]]:
    """Return the command that starts `proxy` on `port`, and the headers that each request to it needs."""
    directory, config = proxy.environment.directory, COMPAT_DIRECTORY / "agents" / proxy.file
    if proxy.environment.package == "litellm":
        return [directory / "bin" / "litellm", "--config", config, "--host", "127.0.0.1", "--port", port], []
    script = directory / "node_modules" / proxy.environment.package / "build" / "start-server.js"
    headers = Template(config.read_text(encoding="utf-8")).substitute(upstream_url=upstream_url)
    return [proxy.environment.interpreter, script, "--headless", f"--port={port}"], headers.splitlines()


def _run_proxy(proxy: Proxy) -> Iterator[Run]:
    """Start `proxy`, and yield the run of `thinkcheck proxy` against it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as proxy_socket,
        socket.create_server(("127.0.0.1", 0)) as upstream_socket,
    ):
        proxy_port, upstream_port = str(proxy_socket.getsockname()[1]), str(upstream_socket.getsockname()[1])
    key_variable = {"THINKCHECK_PROXY_KEY": f"sk-{secrets.token_hex()}"}
    upstream_url = f"http://127.0.0.1:{upstream_port}"
    server_command, headers = _configure_proxy(proxy, proxy_port, upstream_url)
    arguments = ["proxy", f"http://127.0.0.1:{proxy_port}", "--port", upstream_port, "--front", proxy.api_format]
    arguments += ["--wait", "300", *_SEARCH_OPTIONS, *(f"--without={name}" for name in proxy.excluded_features)]
    arguments += [f"--header={header}" for header in headers]
    with (
        (get_results_directory(proxy) / "server.txt").open("wb") as log_file,
        subprocess.Popen(
            server_command,
            cwd=get_results_directory(proxy),
            env=_build_environment_for_url(upstream_url) | key_variable,
            stdout=log_file,
            stderr=log_file,
        ) as server,
    ):
        try:
            report = _run_thinkcheck(proxy, "proxy", arguments, _build_environment() | key_variable)
        finally:
            server.kill()
    yield {"command": "proxy", "file": proxy.file, "flags": [], "report": report}
