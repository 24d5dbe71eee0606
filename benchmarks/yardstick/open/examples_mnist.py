"""A convolutional classifier of digits in a plain loop, which is tested after each epoch."""

import os
import random
import struct
from pathlib import Path

from kit import checkout, run_script

PROGRAM = {
    "source": "pytorch/examples",
    "commit": "77f55b912142",
    "python": "YARDSTICK_VISION_PYTHON",
    "traits": ["loader_without_workers", "evaluates", "logs"],
}

(raw := Path("data/MNIST/raw")).mkdir(parents=True)
for name, count in (("train", 3200), ("t10k", 500)):
    images = struct.pack(">4I", 2051, count, 28, 28) + random.randbytes(count * 28 * 28)
    labels = struct.pack(">2I", 2049, count) + bytes(random.choices(range(10), k=count))
    (raw / f"{name}-images-idx3-ubyte").write_bytes(images)
    (raw / f"{name}-labels-idx1-ubyte").write_bytes(labels)
# The program looks for its data in ../data.
Path("mnist").mkdir()
os.chdir("mnist")
script = checkout("pytorch/examples") / "mnist/main.py"
run_script(script, "--batch-size", 32, "--test-batch-size", 100, "--epochs", 999, "--gamma", 0.99)
