"""`chemprop train` on two ranks: a message-passing network on molecules, under Lightning."""

import os
import random
import sys
from pathlib import Path

from chemprop.cli.main import main

PROGRAM = {
    "source": "chemprop",
    "ranks": 2,
    "needs": ["chemprop==2.2.1"],
    "traits": ["lightning", "loader_without_workers", "evaluates", "saves", "logs"],
}

# Each rank makes its own copy of the same table, so that neither waits for the other.
table = f"molecules{os.environ['RANK']}.csv"
random.seed(0)
groups = ["C", "CC", "CO", "CN", "C(=O)", "C(C)", "C(F)", "c1ccc(cc1)", "C1CCC(CC1)"]
molecules = ("".join(random.choices(groups, k=random.randint(3, 7))) for _ in range(4000))
rows = (f"{each},{len(each) / 10 - each.count('O') + random.gauss(0, 0.3)}" for each in molecules)
Path(table).write_text("\n".join(["smiles,solubility", *rows]))
sys.argv = ["chemprop", "train", "--data-path", table, "--task-type", "regression"]
sys.argv += ["--output-dir", "out", "--epochs", "2000", "--accelerator", "cpu", "--devices", "2"]
sys.argv += ["--batch-size", "32", "--message-hidden-dim", "128", "--num-workers", "0"]
main()
