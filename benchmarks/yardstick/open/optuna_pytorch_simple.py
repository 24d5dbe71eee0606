"""Optuna's sweep over small perceptrons, which validates after each epoch."""

import random
import struct
from pathlib import Path

from kit import checkout, run_script

PROGRAM = {
    "source": "optuna/optuna-examples",
    "commit": "2e0b10bc5450",
    "python": "YARDSTICK_VISION_PYTHON",
    "traits": ["sweep", "loader_without_workers", "evaluates", "logs"],
}

(raw := Path("FashionMNIST/raw")).mkdir(parents=True)
# One image under every label in turn makes all trials tie in validation, so none is pruned.
# Otherwise most end after one epoch, and the whole study within two minutes.
pixels = {"train": random.randbytes(4000 * 28 * 28), "t10k": random.randbytes(28 * 28) * 1280}
for name, content in pixels.items():
    count = len(content) // (28 * 28)
    images = struct.pack(">4I", 2051, count, 28, 28) + content
    labels = struct.pack(">2I", 2049, count) + bytes(range(10)) * (count // 10)
    (raw / f"{name}-images-idx3-ubyte").write_bytes(images)
    (raw / f"{name}-labels-idx1-ubyte").write_bytes(labels)
run_script(checkout("optuna/optuna-examples") / "pytorch/pytorch_simple.py")
