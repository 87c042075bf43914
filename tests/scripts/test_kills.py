import os
import subprocess
import sys
from pathlib import Path


def test_a_command_that_was_killed_can_simply_be_repeated():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tests.support.killed_commands", "2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("survived\n"), done.stderr[-3000:]
