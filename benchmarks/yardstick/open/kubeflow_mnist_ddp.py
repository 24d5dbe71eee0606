"""Kubeflow's FashionMNIST classifier under DDP on two ranks, which is tested after each epoch."""

import os
import random
import struct
from pathlib import Path

from kit import checkout, run_script

PROGRAM = {
    "source": "kubeflow/training-operator",
    "commit": "25b8a5b57b3d",
    "ranks": 2,
    "python": "YARDSTICK_VISION_PYTHON",
    "needs": ["tensorboardX"],
    "traits": ["loader_without_workers", "evaluates", "logs"],
}

# Each rank has its own copy of the same data, as it would in a pod of its own.
home, generator = Path(f"rank{os.environ['RANK']}"), random.Random(0)
(raw := home / "data/FashionMNIST/raw").mkdir(parents=True)
for name, count in (("train", 12_800), ("t10k", 2000)):
    images = struct.pack(">4I", 2051, count, 28, 28) + generator.randbytes(count * 28 * 28)
    labels = struct.pack(">2I", 2049, count) + bytes(generator.choices(range(10), k=count))
    (raw / f"{name}-images-idx3-ubyte").write_bytes(images)
    (raw / f"{name}-labels-idx1-ubyte").write_bytes(labels)
# The program looks for its data in ../data.
(home / "mnist").mkdir()
os.chdir(home / "mnist")
script = checkout("kubeflow/training-operator") / "examples/pytorch/mnist/mnist.py"
run_script(script, "--backend", "gloo", "--epochs", 999)
