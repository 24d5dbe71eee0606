"""Jobs under Hugging Face's Trainer."""

import time

import torch
from cases import FIXED, case, main
from material import VOCABULARY, Cached, text, tokenizer
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainerCallback, TrainingArguments


def collate(rows):
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


def train(collator=collate, callbacks=(), **options):
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 512}
    model = BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    usual = {"save_strategy": "no", "report_to": [], "use_cpu": True, "max_steps": 10**6}
    arguments = TrainingArguments("results", **usual | options)
    data = {"train_dataset": Cached(), "eval_dataset": Cached(320)}
    Trainer(model, arguments, data_collator=collator, callbacks=list(callbacks), **data).train()


class TokenizingCollator:
    def __init__(self):
        self.tokenizer, self.text = tokenizer(), text(20 if FIXED else 1200)

    def __call__(self, rows):
        options = {"truncation": True, "max_length": 64, "padding": "max_length"}
        ids = self.tokenizer([self.text] * len(rows), return_tensors="pt", **options)["input_ids"]
        return collate(list(ids % VOCABULARY))


@case("TokenizingCollator.__call__")
def trainer_collator():
    train(TokenizingCollator())


class Upload(TrainerCallback):
    def on_step_end(self, *_, **__):
        time.sleep(0 if FIXED else 0.04)


@case("Upload.on_step_end")
def trainer_callback():
    train(callbacks=[Upload()])


@case(kind="evaluation")
def trainer_evaluation():
    train(eval_strategy="no" if FIXED else "steps", eval_steps=10)


@case(kind="checkpoint")
def trainer_checkpoints():
    train(save_strategy="no" if FIXED else "steps", save_steps=1, save_total_limit=1)


@case()
def healthy_trainer():
    train(logging_steps=10)


@case()
def healthy_trainer_with_checkpointing():
    train(gradient_checkpointing=True, gradient_accumulation_steps=2, dataloader_num_workers=1)


if __name__ == "__main__":
    main()
