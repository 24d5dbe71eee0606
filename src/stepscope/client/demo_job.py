"""An ordinary training script, for `stepscope demo` to profile."""

import torch


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(256, 128),
        torch.nn.TransformerEncoder(layer, 2),
        torch.nn.Linear(128, 256),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    texts = torch.utils.data.TensorDataset(torch.randint(256, (4096, 65)))
    for _ in range(100):
        for (tokens,) in torch.utils.data.DataLoader(texts, batch_size=16, shuffle=True):
            tokens = tokens.to(device)
            logits = model(tokens[:, :-1])
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main()
