"""timm's ImageNet script: a small ResNet, with mixup and an average of its weights."""

from pathlib import Path

import numpy as np
from kit import checkout, run_script
from PIL import Image

PROGRAM = {
    "source": "huggingface/pytorch-image-models",
    "commit": "aa4b5850c154",
    "python": "YARDSTICK_VISION_PYTHON",
    "traits": ["reads_files", "loader_with_workers", "evaluates", "saves", "logs"],
}

data = Path("data")
random = np.random.default_rng(0)
for split, count in (("train", 250), ("validation", 20)):
    for label in range(10):
        (folder := data / split / f"class{label}").mkdir(parents=True)
        for number in range(count):
            colours = random.integers(256, size=(6, 6, 3), dtype=np.uint8)
            Image.fromarray(colours).resize((48, 48)).save(folder / f"{number}.jpg")
script = checkout("huggingface/pytorch-image-models") / "train.py"
model = ["--model", "test_resnet", "--num-classes", 10, "--img-size", 32, "--model-ema"]
loader = ["--data-dir", data, "--batch-size", 16, "--workers", 1, "--no-prefetcher", "--mixup", 0.2]
run_script(script, *model, *loader, "--device", "cpu", "--epochs", 999, "--output", "out")
