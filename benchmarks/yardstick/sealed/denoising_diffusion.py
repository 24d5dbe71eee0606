"""A denoising U-Net under its package's trainer, with accumulation and an average of weights."""

from pathlib import Path

import numpy as np
from denoising_diffusion_pytorch import GaussianDiffusion, Trainer, Unet
from PIL import Image

PROGRAM = {
    "source": "denoising-diffusion-pytorch",
    "needs": ["denoising-diffusion-pytorch"],
    "python": "YARDSTICK_VISION_PYTHON",
    "passes_in_a_step": 2,
    "traits": ["accelerate", "reads_files", "loader_with_workers", "saves", "logs"],
}

generator = np.random.default_rng(0)
Path("images").mkdir()
for index in range(1600):
    pixels = generator.integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(f"images/{index}.png")
model = Unet(dim=8, dim_mults=(1, 2), attn_heads=2, attn_dim_head=8)
diffusion = GaussianDiffusion(model, image_size=16, timesteps=1000, sampling_timesteps=20)
Trainer(
    diffusion,
    "images",
    train_batch_size=8,
    gradient_accumulate_every=2,
    train_num_steps=700_000,
    save_and_sample_every=200,
    num_samples=4,
    calculate_fid=False,
).train()
