"""A denoising diffusion model under Accelerate, with a moving average, samples and checkpoints."""

import json
import os
from pathlib import Path

import numpy as np
from kit import checkout, run_script
from PIL import Image

PROGRAM = {
    "source": "huggingface/diffusers",
    "commit": "58eb52c0803e",
    "python": "YARDSTICK_VISION_PYTHON",
    "needs": ["pandas==2.2.3", "pyarrow==21.0.0"],
    "traits": ["reads_files", "loader_without_workers", "evaluates", "saves", "logs", "accelerate"],
}

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("cache").absolute())}
Path("images").mkdir()
for number in range(400):
    pixels = np.random.randint(256, size=(24, 24, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(f"images/{number}.png")
unet = {
    "sample_size": 16,
    "layers_per_block": 1,
    "block_out_channels": [16, 32],
    "norm_num_groups": 8,
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
}
Path("unet.json").write_text(json.dumps(unet))
examples = checkout("huggingface/diffusers") / "examples"
run_script(
    examples / "unconditional_image_generation/train_unconditional.py",
    *["--train_data_dir", "images", "--model_config_name_or_path", "unet.json"],
    *["--resolution", 16, "--random_flip", "--train_batch_size", 4, "--num_epochs", 999],
    *["--use_ema", "--eval_batch_size", 4, "--ddpm_num_inference_steps", 20],
    *["--output_dir", "out", "--checkpoints_total_limit", 2],
)
