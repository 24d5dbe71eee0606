"""LoRA on a frozen Llama under Hugging Face's Trainer, with gradient checkpointing."""

import random

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

PROGRAM = {
    "source": "peft",
    "traits": [
        "language_model",
        "loader_without_workers",
        "evaluates",
        "saves",
        "logs",
        "trainer",
        "accelerate",
        "frozen_backbone",
        "recomputes",
    ],
}


def made_up(rows):
    tokens = [random.choices(range(3, 512), k=48) for _ in range(rows)]
    return Dataset.from_dict({"input_ids": tokens, "labels": tokens})


config = LlamaConfig(
    vocab_size=512,
    hidden_size=64,
    intermediate_size=176,
    num_hidden_layers=3,
    num_attention_heads=4,
    use_cache=False,
)
lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05)
arguments = TrainingArguments(
    "out",
    max_steps=100_000,
    per_device_train_batch_size=8,
    learning_rate=2e-4,
    gradient_checkpointing=True,
    eval_strategy="steps",
    eval_steps=100,
    save_steps=200,
    save_total_limit=2,
    logging_steps=20,
    report_to="none",
    use_cpu=True,
)
model = get_peft_model(LlamaForCausalLM(config), lora)
Trainer(model, arguments, train_dataset=made_up(4000), eval_dataset=made_up(64)).train()
