"""A self-attentive recommender in a plain loop, fed by sampler processes of its own."""

import random
from pathlib import Path

from kit import DEVICE, checkout, run_script

PROGRAM = {
    "source": "pmixer/SASRec.pytorch",
    "commit": "fde8a9c08feb",
    "device": "sim",
    "traits": ["logs"],
}

# It first saves after 20 epochs, which the simulated device cannot do, so the epochs are long.
Path("data").mkdir()
with Path("data/shop.txt").open("w") as file:
    for user in range(1, 20_001):
        for item in random.sample(range(1, 501), random.randint(5, 20)):
            print(user, item, file=file)
script = checkout("pmixer/SASRec.pytorch") / "python/main.py"
options = ["--dataset", "shop", "--train_dir", "default", "--device", DEVICE, "--num_epochs", 9999]
run_script(script, *options, "--batch_size", 16, "--maxlen", 20, "--hidden_units", 32)
