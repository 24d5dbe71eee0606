"""A character transformer in a plain loop on the simulated device, which samples as it trains."""

import random
from pathlib import Path

import torch
from kit import DEVICE, checkout, run_script

PROGRAM = {
    "source": "karpathy/makemore",
    "commit": "988aa59e4d8f",
    "device": "sim",
    "traits": [
        "language_model",
        "generates_text",
        "loader_with_workers",
        "evaluates",
        "saves",
        "logs",
    ],
}


def save(state, path):
    """`torch.save` fails on the simulated device, where it copies storages to the host."""
    torchs_save({name: tensor.cpu() for name, tensor in state.items()}, path)


torchs_save, torch.save = torch.save, save
syllables = [first + second for first in "bdklmnrst" for second in "aeiou"]
names = ("".join(random.choices(syllables, k=random.randint(2, 4))) for _ in range(5000))
Path("names.txt").write_text("\n".join(names))
model = ["--n-layer", 2, "--n-head", 2, "--n-embd", 24]
script = checkout("karpathy/makemore") / "makemore.py"
run_script(script, "--device", DEVICE, "--num-workers", 1, *model)
