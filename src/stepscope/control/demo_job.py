"""An ordinary training script with an ordinary fault, for `stepscope demo` to profile."""

import random
from collections import Counter
from string import ascii_lowercase

import torch


class Tokens:
    def __init__(self) -> None:
        self.words = ["".join(random.choices(ascii_lowercase, k=2)) for _ in range(120_000)]

    def __len__(self) -> int:
        return len(self.words) - 65

    def __getitem__(self, index: int) -> torch.Tensor:
        # The fault: the vocabulary is built again for every item.
        ids = {word: n for n, (word, _) in enumerate(Counter(self.words).most_common(256))}
        return torch.tensor([ids.get(word, 0) for word in self.words[index : index + 65]])


def main() -> None:
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(256, 128),
        torch.nn.TransformerEncoder(layer, 2),
        torch.nn.Linear(128, 256),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(100):
        for tokens in torch.utils.data.DataLoader(Tokens(), batch_size=16, shuffle=True):
            tokens = tokens.to(device)
            logits = model(tokens[:, :-1])
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main()
