"""TRL's GRPOTrainer, which samples short completions from a small Qwen2 for each step."""

import random

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM
from trl import GRPOConfig, GRPOTrainer

PROGRAM = {
    "source": "trl",
    "traits": [
        "language_model",
        "generates_text",
        "rollouts",
        "loader_without_workers",
        "saves",
        "logs",
        "trainer",
        "accelerate",
        "recomputes",
    ],
}


def distinct_letters(completions, **_):
    return [float(len(set(completion))) for completion in completions]


words = [f"w{number}" for number in range(253)]
vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *words])}
splitter = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
)
config = Qwen2Config(
    vocab_size=len(vocabulary),
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
    eos_token_id=1,
)
Qwen2ForCausalLM(config).save_pretrained("model")
prompts = [" ".join(random.choices(words, k=random.randint(6, 12))) for _ in range(2000)]
arguments = GRPOConfig(
    "out",
    max_steps=100_000,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=8,
    gradient_checkpointing=True,
    logging_steps=10,
    save_steps=200,
    save_total_limit=2,
    report_to="none",
    use_cpu=True,
    bf16=False,
)
GRPOTrainer(
    "model",
    reward_funcs=distinct_letters,
    args=arguments,
    train_dataset=Dataset.from_dict({"prompt": prompts}),
    processing_class=tokenizer,
).train()
