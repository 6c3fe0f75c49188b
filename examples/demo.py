"""Check the example agent twice: without and with its bug."""

import os
import subprocess
import sys
from pathlib import Path

AGENT = os.path.relpath(Path(__file__).with_name("agent.py"))


def check_agent(title, *arguments):
    print(f"\n== {title}\n", flush=True)
    scenarios = [argument for name in sys.argv[1:] for argument in ("--scenario", name)]
    options = [*scenarios, "--tool", "lookup", "--jobs", "2"]
    command = [sys.executable, "-m", "thinkcheck.cli", "run", *options, "--", sys.executable, AGENT, *arguments]
    return subprocess.run(command).returncode


correct_status = check_agent("A correct agent")
broken_status = check_agent("The same agent, with today's date in its system prompt", "--dated")
if (correct_status, broken_status) != (0, 1):
    sys.exit(f"Expected exit statuses 0 and 1, got {correct_status} and {broken_status}.")
