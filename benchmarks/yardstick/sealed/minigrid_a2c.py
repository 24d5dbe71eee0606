"""Advantage actor-critic with memory on a grid world, with one environment in a second process."""

import sys

import minigrid  # noqa: F401 (it registers the environments)
from kit import checkout, run_script

PROGRAM = {
    "source": "lcswillems/rl-starter-files",
    "commit": "317da04a9a6f",
    "needs": ["torch-ac", "minigrid", "tensorboardX"],
    "traits": ["rollouts", "saves", "logs"],
}

sys.path.insert(0, str(root := checkout("lcswillems/rl-starter-files")))
options = ["--algo", "a2c", "--env", "MiniGrid-DoorKey-5x5-v0", "--model", "DoorKey", "--procs", 2]
options += ["--frames-per-proc", 8, "--recurrence", 4, "--log-interval", 10, "--save-interval", 200]
run_script(root / "scripts/train.py", *options)
