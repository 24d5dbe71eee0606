"""A beta-VAE under its package's training pipeline, which validates and saves by the epoch."""

import torch
from pythae.models import BetaVAE, BetaVAEConfig
from pythae.pipelines import TrainingPipeline
from pythae.trainers import BaseTrainerConfig

PROGRAM = {
    "source": "pythae",
    "needs": ["pythae"],
    "traits": ["loader_without_workers", "evaluates", "saves", "logs"],
}

images = torch.rand(13_824, 1, 28, 28).pow(4)
config = BaseTrainerConfig(
    output_dir="model",
    num_epochs=9999,
    learning_rate=1e-3,
    per_device_train_batch_size=128,
    per_device_eval_batch_size=128,
    steps_saving=5,
)
model = BetaVAE(BetaVAEConfig(input_dim=(1, 28, 28), latent_dim=16, beta=2.0))
pipeline = TrainingPipeline(model=model, training_config=config)
pipeline(train_data=images[:12_800], eval_data=images[12_800:])
