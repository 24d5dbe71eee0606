"""An ordinary Hugging Face fine-tuning script. Prints its losses as hexadecimal floats."""

import this
from codecs import decode

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

set_seed(0)
name = "distilbert/distilgpt2"
tokens = AutoTokenizer.from_pretrained(name)(decode(this.s, "rot13"))["input_ids"]
texts = [{"input_ids": tokens[i : i + 16], "labels": tokens[i : i + 16]} for i in range(128)]
arguments = TrainingArguments(
    "checkpoints",
    max_steps=30,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(AutoModelForCausalLM.from_pretrained(name), arguments, train_dataset=texts)
trainer.train()
with open("losses", "w") as file:
    print(*(entry["loss"].hex() for entry in trainer.state.log_history[:-1]), file=file)
