"""Runs the commands of a guide, which are the lines after "$ " in its `console` blocks."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from harness import ROOT

_BLOCK = re.compile(r"^```console\n(.*?)^```", re.M | re.S)


def commands_in(page):
    """Gives each with the output that the page shows for it."""
    text = "".join(_BLOCK.findall(page.read_text()))
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M)


def run(page, folder):
    """In one shell, as a reader would. Gives each command's output, and stops if one fails."""
    (folder / "examples").symlink_to(ROOT / "examples")
    commands = [command for command, _ in commands_in(page)]
    lines = [f"exec > {number}.out\n{command}" for number, command in enumerate(commands)]
    environ = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = ["bash", "-ec", "\n".join([*lines, "wait"])]
    with subprocess.Popen(script, cwd=folder, env=environ, start_new_session=True) as shell:
        try:
            assert shell.wait(280) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    return [(folder / f"{number}.out").read_text() for number in range(len(commands))]
