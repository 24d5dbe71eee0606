"""Textual inversion under Accelerate: one embedding learns through a frozen diffusion model."""

import string
from pathlib import Path

import numpy as np
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from kit import checkout, run_script
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

PROGRAM = {
    "source": "huggingface/diffusers",
    "commit": "58eb52c0803e",
    "python": "YARDSTICK_VISION_PYTHON",
    "traits": [
        "accelerate",
        "frozen_backbone",
        "reads_files",
        "loader_without_workers",
        "saves",
        "logs",
    ],
}

tokens = ["<|startoftext|>", "<|endoftext|>"]
tokens += [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
vocabulary = {token: index for index, token in enumerate(tokens)}
CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77).save_pretrained("base/tokenizer")
text = CLIPTextConfig(
    vocab_size=len(tokens),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    bos_token_id=0,
    eos_token_id=1,
)
CLIPTextModel(text).save_pretrained("base/text_encoder")
DDPMScheduler().save_pretrained("base/scheduler")
AutoencoderKL(
    down_block_types=["DownEncoderBlock2D"] * 3,
    up_block_types=["UpDecoderBlock2D"] * 3,
    block_out_channels=[8, 16, 16],
    norm_num_groups=4,
).save_pretrained("base/vae")
UNet2DConditionModel(
    down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
    up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
    block_out_channels=[16, 32],
    layers_per_block=1,
    norm_num_groups=4,
    cross_attention_dim=32,
    attention_head_dim=2,
).save_pretrained("base/unet")
Path("images").mkdir()
random = np.random.default_rng(0)
for number in range(6):
    colours = random.integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((96, 96)).save(f"images/{number}.jpg")
script = checkout("huggingface/diffusers") / "examples/textual_inversion/textual_inversion.py"
inputs = ["--pretrained_model_name_or_path", "base", "--train_data_dir", "images"]
concept = ["--placeholder_token", "<toy>", "--initializer_token", "a"]
size = ["--resolution", 32, "--train_batch_size", 2, "--max_train_steps", 50_000]
run_script(script, *inputs, *concept, *size, "--output_dir", "out")
