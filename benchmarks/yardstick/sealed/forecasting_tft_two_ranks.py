"""A Temporal Fusion Transformer that forecasts many series, under Lightning on two ranks."""

import lightning
import numpy as np
import pandas as pd
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from pytorch_forecasting import GroupNormalizer, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.metrics import QuantileLoss

PROGRAM = {
    "source": "pytorch-forecasting",
    "needs": ["pytorch-forecasting"],
    "ranks": 2,
    "traits": ["lightning", "loader_without_workers", "evaluates", "saves", "logs"],
}

shops, days = (each.ravel() for each in np.indices((32, 150)))
sales = 10 + shops + 3 * np.sin(days) + np.random.default_rng(0).normal(size=len(days))
table = pd.DataFrame({"shop": shops.astype(str), "day": days, "sales": sales})
training = TimeSeriesDataSet(
    table[table.day < 144],
    time_idx="day",
    target="sales",
    group_ids=["shop"],
    max_encoder_length=24,
    max_prediction_length=6,
    static_categoricals=["shop"],
    time_varying_known_reals=["day"],
    time_varying_unknown_reals=["sales"],
    target_normalizer=GroupNormalizer(groups=["shop"]),
    add_relative_time_idx=True,
)
validation = TimeSeriesDataSet.from_dataset(training, table, predict=True, stop_randomization=True)
model = TemporalFusionTransformer.from_dataset(
    training, hidden_size=16, attention_head_size=2, loss=QuantileLoss(), optimizer="adam"
)
trainer = lightning.Trainer(
    max_epochs=9999,
    accelerator="cpu",
    devices=2,
    strategy="ddp_find_unused_parameters_true",
    gradient_clip_val=0.1,
    callbacks=[LearningRateMonitor()],
    logger=TensorBoardLogger("logs"),
)
trainer.fit(
    model,
    training.to_dataloader(train=True, batch_size=16),
    validation.to_dataloader(train=False, batch_size=16),
)
