"""Calls a test module's function in a fresh Python process."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def call_in_fresh_process(function, *arguments, **environment):
    """The arguments and the result travel as JSON. The process has the tests' own devices."""
    code = (
        f"import json, sys, tests.conftest, {function.__module__} as module\n"
        f"print(json.dumps(module.{function.__name__}(*json.loads(sys.argv[1]))))"
    )
    # A proxy would capture the connections between processes on this machine.
    inherited = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    finished = subprocess.run(
        [sys.executable, "-c", code, json.dumps(arguments, default=str)],
        cwd=ROOT,
        env=inherited | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])
