"""Models and data that the jobs share."""

import io
import os
import random
import string

import numpy as np
import torch
from PIL import Image
from torch import nn

os.environ["TOKENIZERS_PARALLELISM"] = "false"
VOCABULARY = 512


class TextModel(nn.Module):
    def __init__(self, extra=None, width=128):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.extra = extra or nn.Identity()
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.extra(self.encoder(self.embedding(tokens))))


def image_model():
    def block(a, b):
        return nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)

    blocks = (*block(3, 32), *block(32, 64), *block(64, 64))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def tokens(rows=8):
    return torch.randint(VOCABULARY, (rows, 64))


def text(words):
    return " ".join("".join(random.choices(string.ascii_lowercase, k=6)) for _ in range(words))


def jpeg(side):
    file = io.BytesIO()
    Image.fromarray(np.random.randint(0, 255, (side, side, 3), np.uint8)).save(file, "JPEG")
    return file.getvalue()


def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")


class Cached(torch.utils.data.Dataset):
    def __init__(self, length=100_000):
        self.rows, self.length = tokens(256), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.rows[index % 256]
