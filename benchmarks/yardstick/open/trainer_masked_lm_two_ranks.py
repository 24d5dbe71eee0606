"""A BERT that learns masked words under Hugging Face's Trainer, on two ranks."""

import random

from datasets import Dataset
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

PROGRAM = {
    "source": "transformers",
    "ranks": 2,
    "traits": [
        "language_model",
        "loader_without_workers",
        "evaluates",
        "saves",
        "logs",
        "trainer",
        "accelerate",
    ],
}


def made_up(rows):
    lines = [" ".join(random.choices(words, k=random.randint(24, 46))) for _ in range(rows)]
    return Dataset.from_dict(dict(tokenizer(lines, return_special_tokens_mask=True)))


# Both ranks must make the same data.
set_seed(0)
words = [f"w{number}" for number in range(507)]
tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
tokenizer = BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
config = BertConfig(
    vocab_size=len(tokens),
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=64,
)
arguments = TrainingArguments(
    "out",
    max_steps=100_000,
    per_device_train_batch_size=8,
    eval_strategy="steps",
    eval_steps=100,
    save_steps=200,
    save_total_limit=2,
    logging_steps=20,
    report_to="none",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
)
Trainer(
    BertForMaskedLM(config),
    arguments,
    data_collator=DataCollatorForLanguageModeling(tokenizer),
    train_dataset=made_up(3000),
    eval_dataset=made_up(128),
    processing_class=tokenizer,
).train()
