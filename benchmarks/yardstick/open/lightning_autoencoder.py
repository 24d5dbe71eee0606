"""Lightning's MNIST autoencoder, which validates, draws samples and saves after each epoch."""

import struct
from pathlib import Path

import numpy as np
from kit import checkout, run_script

PROGRAM = {
    "source": "Lightning-AI/pytorch-lightning",
    "commit": "7f0c3436cd3f",
    "python": "YARDSTICK_VISION_PYTHON",
    "needs": ["jsonargparse[signatures]"],
    "traits": ["loader_without_workers", "evaluates", "saves", "logs", "lightning"],
}

# The program splits exactly 60,000 images, and downloads nothing if these files are there.
(raw := Path("data/MNIST/raw")).mkdir(parents=True)
for name, count in (("train", 60_000), ("t10k", 100)):
    images = struct.pack(">4i", 2051, count, 28, 28) + np.random.bytes(count * 28 * 28)
    (raw / f"{name}-images-idx3-ubyte").write_bytes(images)
    (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + bytes(count))
# It looks for them in `data`, and in `Datasets` two folders above its own, so it starts by a link.
Path("Datasets").symlink_to("data")
(script := Path("pytorch/basics/autoencoder.py").absolute()).parent.mkdir(parents=True)
examples = checkout("Lightning-AI/pytorch-lightning") / "examples"
script.symlink_to(examples / "pytorch/basics/autoencoder.py")
run_script(script, "--data.batch_size=256", "--trainer.max_epochs=999")
