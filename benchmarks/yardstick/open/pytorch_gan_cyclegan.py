"""CycleGAN in a plain loop with three optimizers, on two folders of images."""

import os
from pathlib import Path

import numpy as np
from kit import checkout, run_script
from PIL import Image

PROGRAM = {
    "source": "eriklindernoren/PyTorch-GAN",
    "commit": "36d3c77e5ff2",
    "python": "YARDSTICK_VISION_PYTHON",
    "passes_in_a_step": 3,
    "traits": ["reads_files", "loader_with_workers", "saves", "logs"],
}

random = np.random.default_rng(0)
for split, count in (("train", 300), ("test", 10)):
    for domain in "AB":
        (folder := Path("data/monet2photo", split, domain)).mkdir(parents=True)
        for number in range(count):
            colours = random.integers(256, size=(6, 6, 3), dtype=np.uint8)
            Image.fromarray(colours).resize((48, 24)).save(folder / f"{number}.jpg")
# The program looks for its data two folders up.
os.makedirs("implementations/cyclegan")
os.chdir("implementations/cyclegan")
script = checkout("eriklindernoren/PyTorch-GAN") / "implementations/cyclegan/cyclegan.py"
size = ["--img_height", 16, "--img_width", 32, "--n_residual_blocks", 1]
run_script(script, *size, "--n_cpu", 1, "--checkpoint_interval", 1)
