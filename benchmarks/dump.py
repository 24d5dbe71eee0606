"""Converting dumps, beside a plain file copy and the vendor's layout converters.

The vendor's side reads the file, converts, cuts the padding and calls `np.save`, as msaccucmp does.
Needs the test set-up: VENDOR_WHEELS=.venv/vendor python benchmarks/dump.py
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import HERE, print_machine, print_table

from stepscope import AsyncDumpConverter

sys.path.append(str(HERE.parent / "tests/support"))
from dumps import tensor, vendor_converter, write

ROUNDS = 9
# Name, files, layout, stored shape, original shape, what the vendor converts it to, and changes.
CASES = [
    ("ND, unchanged", 1, "ND", (8192, 16384), (8192, 16384), None, {}),
    ("ND, 1,000 files of 1 MB", 1000, "ND", (512, 1024), (512, 1024), None, {}),
    ("ND, 5,000 files of 16 kB", 5000, "ND", (64, 128), (64, 128), None, {}),
    ("ND, bfloat16 to float32", 1, "ND", (8192, 16384), (8192, 16384), None, {"data_type": 27}),
    ("NHWC", 1, "NHWC", (128, 56, 56, 256), (128, 56, 56, 256), "NCHW", {}),
    ("NC1HWC0", 1, "NC1HWC0", (128, 16, 56, 56, 16), (128, 250, 56, 56), "NCHW", {}),
    ("NC1HWC0, large images", 1, "NC1HWC0", (4, 4, 640, 640, 16), (4, 64, 640, 640), "NCHW", {}),
    ("NDC1HWC0", 1, "NDC1HWC0", (16, 16, 8, 56, 56, 16), (16, 128, 16, 56, 56), "NCDHW", {}),
    ("FRACTAL_NZ", 1, "FRACTAL_NZ", (688, 512, 16, 16), (8190, 11000), "ND", {}),
    ("FRACTAL_Z", 1, "FRACTAL_Z", (128 * 9, 256, 16, 16), (4090, 2048, 3, 3), "NCHW", {}),
]
PEAK = """
import re, sys, stepscope
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
converter = stepscope.AsyncDumpConverter(sys.argv[1], sys.argv[2])
before = peak()
converter.convert_files()
print(peak() - before)
"""


def measure(folder, files, layout, stored, original, target, changes):
    values = np.random.default_rng(0).integers(0, 2**14, stored, np.uint16).view(np.float16)
    one, out = tensor(values, layout, original, **changes), folder / "out"
    paths = [write(folder / f"in/Op.op{number}.1.1.1", [one]) for number in range(files)]
    convert = target and vendor_converter(layout, target)

    def copy():
        for path in paths:
            shutil.copyfile(path, out / path.name)

    def ours():
        assert not AsyncDumpConverter(folder / "in", out).convert_files().failed

    def vendor():
        array = np.fromfile(paths[0], np.float16, offset=paths[0].stat().st_size - values.nbytes)
        result = convert(stored, original, array)
        np.save(out / "v.npy", result[:, : original[1]] if layout == "NC1HWC0" else result)

    times = {way: [] for way in (copy, ours, *[vendor] * bool(target))}
    for _ in range(ROUNDS):
        for way, seconds in times.items():
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            began = time.perf_counter()
            way()
            seconds.append(time.perf_counter() - began)
    peak = subprocess.check_output([sys.executable, "-c", PEAK, folder / "in", out])

    def against(peer):
        ratios = (a / b for a, b in zip(times[ours], times[peer], strict=True))
        return f"{statistics.median(ratios):.2f}"

    return (
        f"{values.nbytes * files / 1e6:.0f}",
        f"{statistics.median(times[ours]):.2f}",
        against(copy),
        against(vendor) if target else "",
        f"{int(peak) / values.nbytes:.2f}" if files == 1 else "",
    )


def rows():
    for name, *case in CASES:
        if not sys.argv[1:] or name in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                yield name, *measure(Path(folder), *case)


print_machine()
print_table(("Layout", "MB", "s", "to a copy", "to the vendor", "memory to the tensor"), rows())
