"""An image classifier on folders of JPEG files, with meters, validation and checkpoints."""

from pathlib import Path

import numpy as np
from kit import checkout, run_script
from PIL import Image

PROGRAM = {
    "source": "pytorch/examples",
    "commit": "77f55b912142",
    "python": "YARDSTICK_VISION_PYTHON",
    "traits": ["reads_files", "loader_with_workers", "evaluates", "saves", "logs"],
}

generator = np.random.default_rng(0)
for split, count in (("train", 60), ("val", 4)):
    for label in range(6):
        (folder := Path("data", split, f"n{label}")).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(256, size=(96, 96, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{index}.jpg")
script = checkout("pytorch/examples") / "imagenet/main.py"
options = ["--arch", "shufflenet_v2_x0_5", "--batch-size", 2, "--workers", 1, "--lr", 0.001]
run_script(script, "data", *options, "--epochs", 999, "--no-accel")
