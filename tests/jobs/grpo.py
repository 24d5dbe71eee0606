"""TRL's GRPO on a tiny model with random weights: `grpo.py STEPS_PER_GENERATION FAULT`."""

import sys
import time

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

steps_per_generation, fault = int(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
words = ["<pad>", "<end>", *map(str, range(500))]
vocabulary = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
vocabulary.pre_tokenizer = pre_tokenizers.Whitespace()


def check_answers(completions, **_):
    if fault == "reward":
        time.sleep(2)
    return [float(text.count("1")) for text in completions]


GRPOTrainer(
    model=GPT2LMHeadModel(GPT2Config(vocab_size=len(words), n_embd=64, n_layer=2, n_head=2)),
    processing_class=PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<end>"
    ),
    reward_funcs=check_answers,
    train_dataset=Dataset.from_dict({"prompt": [f"{n % 500} 2 3" for n in range(4000)]}),
    args=GRPOConfig(
        output_dir="trained",
        max_steps=40 * steps_per_generation,
        per_device_train_batch_size=4,
        num_generations=4,
        steps_per_generation=steps_per_generation,
        max_completion_length=96,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    ),
).train()
