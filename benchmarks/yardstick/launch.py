"""Runs a driver with its planted fault, if any: `launch.py DRIVER`."""

import sys
from pathlib import Path

import kit
import planted
from programs import described

planted.plant(described(Path(sys.argv[1])))
kit.run_script(sys.argv[1])
