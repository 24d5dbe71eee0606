"""What a driver needs. A driver starts one public program, unmodified, on tiny made-up data."""

import os
import runpy
import sys
from pathlib import Path

# "cpu", or "sim" for the simulated device.
DEVICE = os.environ.get("YARDSTICK_DEVICE", "cpu")


def checkout(repository):
    """Of "owner/name", which is expected in $YARDSTICK_SOURCES/owner+name."""
    return Path(os.environ["YARDSTICK_SOURCES"], repository.replace("/", "+"))


def run_script(path, *arguments):
    """Runs it as `python PATH ARGUMENTS` would."""
    sys.argv = [str(path), *map(str, arguments)]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(str(path), run_name="__main__")
