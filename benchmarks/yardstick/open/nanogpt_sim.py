"""nanoGPT on the simulated device, with gradient accumulation."""

import pickle
from pathlib import Path

import numpy as np
from kit import DEVICE, checkout, run_script

PROGRAM = {
    "source": "karpathy/nanoGPT",
    "commit": "3adf61e154c3",
    "device": "sim",
    "passes_in_a_step": 2,
    "traits": ["language_model", "reads_files", "logs"],
}

(data := Path("data/letters")).mkdir(parents=True)
for name, tokens in (("train", 200_000), ("val", 20_000)):
    np.random.randint(65, size=tokens, dtype=np.uint16).tofile(data / f"{name}.bin")
(data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65}))
source = checkout("karpathy/nanoGPT")
# The program looks for this in the current directory.
Path("configurator.py").symlink_to(source / "configurator.py")
# `torch.save` fails on the simulated device, and each evaluation but the first saves, so the second
# comes only after a recording has ended.
run_script(
    source / "train.py",
    *f"--device={DEVICE} --compile=False --dtype=float32 --dataset=letters".split(),
    *["--n_layer=2", "--n_head=2", "--n_embd=32", "--block_size=32", "--batch_size=4"],
    *["--gradient_accumulation_steps=2", "--eval_interval=10000", "--eval_iters=10"],
    "--log_interval=10",
)
