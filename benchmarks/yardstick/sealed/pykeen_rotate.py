"""Knowledge-graph embeddings with negative sampling, ranked on held-out triples now and then."""

import os
from pathlib import Path

import numpy as np

PROGRAM = {
    "source": "pykeen",
    "needs": ["pykeen"],
    "traits": ["loader_without_workers", "evaluates", "saves", "logs"],
}

# The package makes its folders as it is imported.
os.environ["PYSTOW_HOME"] = str(Path("home").absolute())

from pykeen.pipeline import pipeline  # noqa: E402
from pykeen.triples import TriplesFactory  # noqa: E402

numbers = np.random.default_rng(0).integers((1000, 12, 1000), size=(20_000, 3))
triples = np.array([(f"e{head}", f"r{link}", f"e{tail}") for head, link, tail in numbers])
factory = TriplesFactory.from_labeled_triples(triples)
training, testing, validation = factory.split([0.98, 0.01, 0.01], random_state=0)
pipeline(
    training=training,
    testing=testing,
    validation=validation,
    model="RotatE",
    model_kwargs={"embedding_dim": 64},
    negative_sampler_kwargs={"num_negs_per_pos": 16},
    training_kwargs={"num_epochs": 9999, "batch_size": 256},
    stopper="early",
    stopper_kwargs={"frequency": 5, "patience": 999},
    evaluation_kwargs={"batch_size": 32},
    result_tracker="csv",
    device="cpu",
    random_seed=0,
)
