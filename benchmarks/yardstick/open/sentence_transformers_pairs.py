"""A sentence encoder that learns from pairs with in-batch negatives, on Hugging Face's Trainer."""

import random

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, BertTokenizer

PROGRAM = {
    "source": "sentence-transformers",
    "needs": ["sentence-transformers"],
    "traits": ["trainer", "loader_without_workers", "evaluates", "saves", "logs"],
}

words = [f"w{number}" for number in range(1000)]
tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained("base")
size = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
BertModel(BertConfig(vocab_size=len(tokens), num_attention_heads=2, **size)).save_pretrained("base")


def pairs(count):
    passages = [random.choices(words, k=random.randint(15, 40)) for _ in range(count)]
    questions = [" ".join(random.sample(passage, 8)) for passage in passages]
    return Dataset.from_dict({"anchor": questions, "positive": list(map(" ".join, passages))})


model = SentenceTransformer("./base", local_files_only=True)
arguments = SentenceTransformerTrainingArguments(
    "out",
    num_train_epochs=200,
    per_device_train_batch_size=16,
    per_device_eval_batch_size=16,
    batch_sampler="no_duplicates",
    eval_strategy="steps",
    eval_steps=200,
    save_steps=200,
    save_total_limit=2,
    logging_steps=50,
    report_to="tensorboard",
)
SentenceTransformerTrainer(
    model=model,
    args=arguments,
    train_dataset=pairs(4000),
    eval_dataset=pairs(200),
    loss=MultipleNegativesRankingLoss(model),
).train()
