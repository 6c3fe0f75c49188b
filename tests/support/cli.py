import subprocess
import sys
from pathlib import Path

THINKCHECK = [sys.executable, "-m", "thinkcheck.cli"]
AGENT = [sys.executable, str(Path(__file__).with_name("command_agent.py"))]


def run_thinkcheck(*arguments, **options):
    return subprocess.run([*THINKCHECK, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)
