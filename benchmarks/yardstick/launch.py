"""Runs a driver with its planted fault, if any: `launch.py DRIVER`."""

import sys

import kit
import planted

planted.plant()
kit.run_script(sys.argv[1])
