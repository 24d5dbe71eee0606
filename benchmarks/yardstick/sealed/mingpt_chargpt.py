"""A character-level GPT under a small trainer with callbacks, which samples and saves at times."""

import random
import string
import sys
from pathlib import Path

from kit import checkout, run_script

PROGRAM = {
    "source": "karpathy/minGPT",
    "commit": "37baab71b9ab",
    "traits": ["language_model", "generates_text", "loader_with_workers", "saves", "logs"],
}

words = ["".join(random.choices(string.ascii_lowercase, k=5)) for _ in range(300)]
Path("input.txt").write_text("O God, O God! " + " ".join(random.choices(words, k=20_000)))
sys.path.insert(0, str(root := checkout("karpathy/minGPT")))
options = {"model.model_type": None, "model.n_layer": 2, "model.n_head": 2, "model.n_embd": 48}
options |= {"data.block_size": 32, "trainer.batch_size": 16, "trainer.num_workers": 1}
run_script(
    root / "projects/chargpt/chargpt.py", *(f"--{name}={value}" for name, value in options.items())
)
