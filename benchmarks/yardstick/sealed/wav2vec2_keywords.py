"""Keyword spotting with a head on a frozen wav2vec 2.0, from WAV files, under the Trainer."""

from pathlib import Path

import numpy as np
import transformers
from scipy.io import wavfile

PROGRAM = {
    "source": "transformers",
    "traits": [
        "trainer",
        "frozen_backbone",
        "reads_files",
        "loader_without_workers",
        "evaluates",
        "saves",
        "logs",
    ],
}

RATE, KEYWORDS = 16_000, 8
generator = np.random.default_rng(0)
extractor = transformers.Wav2Vec2FeatureExtractor()


class Clips:
    def __init__(self, name, count):
        Path(name).mkdir()
        self.paths = [Path(name, f"{index}.wav") for index in range(count)]
        for path in self.paths:
            length = generator.integers(RATE // 2, RATE)
            wavfile.write(path, RATE, generator.integers(-9000, 9000, length, dtype=np.int16))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        rate, samples = wavfile.read(self.paths[index])
        (values,) = extractor(samples / 2**15, sampling_rate=rate).input_values
        return {"input_values": values, "label": index % KEYWORDS}


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(axis=1) == result.label_ids).mean()}


config = transformers.Wav2Vec2Config(
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=128,
    conv_dim=[32] * 7,
    num_conv_pos_embeddings=16,
    num_labels=KEYWORDS,
)
model = transformers.Wav2Vec2ForSequenceClassification(config)
model.freeze_feature_encoder()
model.freeze_base_model()
arguments = transformers.TrainingArguments(
    "spotter",
    per_device_train_batch_size=8,
    num_train_epochs=9999,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=2,
    logging_steps=10,
    report_to="none",
    use_cpu=True,
)
transformers.Trainer(
    model,
    arguments,
    train_dataset=Clips("train", 1200),
    eval_dataset=Clips("test", 64),
    processing_class=extractor,
    compute_metrics=accuracy,
).train()
