"""PyTorch Geometric's GCN on one whole citation graph, which is evaluated after each step."""

import pickle
import shutil
from pathlib import Path

import numpy as np
from kit import checkout, run_script

PROGRAM = {
    "source": "pyg-team/pytorch_geometric",
    "commit": "5c6461b2305a",
    "traits": ["evaluates", "logs"],
}

NODES, LABELLED, FIRST_TESTED = 2700, 140, 1700
generator = np.random.default_rng(0)
features = (generator.random((NODES, 500)) < 0.03).astype("float32")
labels = np.eye(7)[generator.integers(7, size=NODES)]
parts = {"graph": dict(enumerate(generator.integers(NODES, size=(NODES, 4)).tolist()))}
for name, rows in (("x", features), ("y", labels)):
    parts[name] = rows[:LABELLED]
    parts[f"all{name}"], parts[f"t{name}"] = rows[:FIRST_TESTED], rows[FIRST_TESTED:]
(raw := Path("data/Planetoid/Cora/raw")).mkdir(parents=True)
for name, part in parts.items():
    (raw / f"ind.cora.{name}").write_bytes(pickle.dumps(part))
(raw / "ind.cora.test.index").write_text("".join(f"{n}\n" for n in range(FIRST_TESTED, NODES)))
# The program keeps its data beside its own folder, so a copy is run.
Path("examples").mkdir()
script = shutil.copy(checkout("pyg-team/pytorch_geometric") / "examples/gcn.py", "examples")
run_script(Path(script).absolute(), "--epochs", 99_999)
