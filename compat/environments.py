"""One pinned environment per client, built in a cache directory outside the checkout."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

COMPAT_DIRECTORY = Path(__file__).resolve().parent
LOCK_DIRECTORY = COMPAT_DIRECTORY / "locks"
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE_DIRECTORY = Path(os.environ.get("THINKCHECK_COMPAT_CACHE") or _USER_CACHE / "thinkcheck-compat").resolve()
_PYTHON_VERSION = (COMPAT_DIRECTORY.parent / ".python-version").read_text().strip()
_NODE_VERSION = 26


class SetupError(Exception):
    """A client could not be installed or started."""


class Environment(NamedTuple):
    #: Each is `name==version`. The first is the client itself.
    pins: tuple[str, ...]
    is_node: bool = False

    @property
    def package(self) -> str:
        return self.pins[0].partition("==")[0].partition("[")[0]

    @property
    def version(self) -> str:
        return self.pins[0].partition("==")[2]

    @property
    def name(self) -> str:
        return f"{self.package.lstrip('@').replace('/', '-')}-{self.version}"

    @property
    def lock_file(self) -> Path:
        return LOCK_DIRECTORY / f"{self.name}.{'json' if self.is_node else 'txt'}"

    @property
    def directory(self) -> Path:
        return CACHE_DIRECTORY / "environments" / self.name

    @property
    def interpreter(self) -> Path:
        return find_node() if self.is_node else self.directory / "bin" / "python"

    def write_lock(self) -> None:
        """Resolve `pins` and write `lock_file`, without registry URLs."""
        if self.is_node:
            self.directory.mkdir(parents=True, exist_ok=True)
            (self.directory / "package-lock.json").unlink(missing_ok=True)
            self._run_npm("install", "--package-lock-only", "--omit-lockfile-registry-resolved")
            shutil.copy(self.directory / "package-lock.json", self.lock_file)
        else:
            options = ["--quiet", "--no-header", "--no-annotate", "--python-version", _PYTHON_VERSION]
            self.lock_file.write_text(_run_command("uv", "pip", "compile", *options, "-", stdin="\n".join(self.pins)))

    def install_packages(self) -> None:
        """Install `lock_file` into `directory`, unless it is already installed."""
        installed_lock = self.directory / "built-from"
        if installed_lock.exists() and installed_lock.read_bytes() == self.lock_file.read_bytes():
            return
        if self.is_node:
            self.directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.lock_file, self.directory / "package-lock.json")
            self._run_npm("ci")
        else:
            _run_command("uv", "venv", "--quiet", "--clear", "--python", _PYTHON_VERSION, self.directory)
            _run_command("uv", "pip", "sync", "--quiet", "--python", self.interpreter, self.lock_file)
        shutil.copy(self.lock_file, installed_lock)

    def _run_npm(self, *arguments: str) -> None:
        dependencies = dict(pin.split("==") for pin in self.pins)
        (self.directory / "package.json").write_text(json.dumps({"name": "agent", "dependencies": dependencies}))
        _run_command(
            "npm", *arguments, "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", cwd=self.directory
        )


@cache
def find_node() -> Path:
    """Return the Node.js on PATH if it is recent enough. Otherwise install one from conda-forge."""
    if system_node := shutil.which("node"):
        major_version = int(_run_command(system_node, "--version").lstrip("v").partition(".")[0])
        if major_version >= _NODE_VERSION:
            return Path(system_node)
    node = CACHE_DIRECTORY / "node" / "bin" / "node"
    if not node.exists():
        if not shutil.which("micromamba"):
            raise SetupError(
                f"The JavaScript clients need Node.js {_NODE_VERSION} or later, or micromamba to install it."
            )
        _run_command(
            "micromamba", "create", "-y", "-p", CACHE_DIRECTORY / "node", "-c", "conda-forge", f"nodejs={_NODE_VERSION}"
        )
    return node


def _run_command(*command: str | Path, stdin: str = "", cwd: Path | None = None) -> str:
    """Run `command` and return its standard output. Raise `SetupError` if it fails."""
    try:
        process = subprocess.run(command, input=stdin, cwd=cwd, capture_output=True, text=True)
    except FileNotFoundError:
        raise SetupError(f"The suite requires `{command[0]}` on PATH.") from None
    if process.returncode:
        raise SetupError(f"`{' '.join(map(str, command))}` failed:\n{process.stderr}")
    return process.stdout
