"""An LSTM language model in a plain loop, which validates and saves after each epoch."""

import random
from pathlib import Path

from kit import checkout, run_script

PROGRAM = {
    "source": "pytorch/examples",
    "commit": "77f55b912142",
    "traits": ["language_model", "saves"],
}

words = [f"w{number}" for number in range(400)]
Path("data").mkdir()
for name, lines in (("train", 2500), ("valid", 400), ("test", 50)):
    text = "\n".join(" ".join(random.choices(words, k=20)) for _ in range(lines))
    Path("data", f"{name}.txt").write_text(text)
script = checkout("pytorch/examples") / "word_language_model/main.py"
run_script(script, "--data", "data", "--emsize", 64, "--nhid", 64, "--epochs", 999)
