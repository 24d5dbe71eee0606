"""A scikit-learn grid search over a tabular classifier, which fits a new network for each fold."""

import numpy as np
import torch
from kit import DEVICE
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNetClassifier
from torch import nn

PROGRAM = {
    "source": "skorch",
    "needs": ["skorch"],
    "device": "sim",
    "traits": ["sweep", "loader_without_workers", "evaluates", "logs"],
}


class Classifier(nn.Sequential):
    def __init__(self, width=64, dropout=0.1):
        first = nn.Linear(100, width), nn.ReLU(), nn.Dropout(dropout)
        super().__init__(*first, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))


rows, labels = make_classification(24_000, 100, n_informative=20, random_state=0)
network = NeuralNetClassifier(
    Classifier,
    criterion=nn.CrossEntropyLoss,
    optimizer=torch.optim.Adam,
    max_epochs=5,
    batch_size=256,
    device=DEVICE,
    iterator_train__shuffle=True,
)
grid = {"lr": np.geomspace(1e-4, 1e-2, 20).tolist(), "module__dropout": [0.1, 0.2, 0.3, 0.5]}
search = GridSearchCV(network, grid, cv=3, scoring="accuracy", error_score="raise", verbose=2)
search.fit(rows.astype(np.float32), labels)
