"""Reports of slow starts, growing or exhausted memory, hangs, repeated work and crashes.

Start the jobs with `ranks=2` as those of in_ranks.py. One job builds a C++ extension, for which it
needs ninja and a compiler.
"""

import contextlib
import os
import queue
import random
import re
import resource
import subprocess
import sys
import tempfile
import threading
import zlib
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from rebuilt import job, main, mlp, update
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, TensorDataset

BEFORE_TRAINING = r"start.?up|before (the )?(first|training)|first step|until training|set.?up"
GROWTH = r"leak|grow|grew|rose|rising|accumulat|piles? up"
REPEATED = r"\bonce\b|cache|reuse|hoist|out(side)? of the loop|same (result|value|argument)"


def train(loader, inputs=128, width=1024):
    model, optimizer = mlp(inputs, width)
    while True:
        for batch in loader:
            update(optimizer, model(batch[0] if isinstance(batch, list | tuple) else batch))


# A slow start


class Projection(nn.Linear):
    def reset_parameters(self):
        from scipy.stats import truncnorm

        values = truncnorm.rvs(-2, 2, scale=self.in_features**-0.5, size=self.weight.shape)
        with torch.no_grad():
            self.weight.copy_(torch.from_numpy(values))


@job(
    r"reset_parameters|truncnorm|initiali[sz]",
    r"overwrit|load_state_dict|checkpoint|skip_init|\bmeta\b|discard|thrown away|never used",
)
def protein_head(fixed):
    """OpenDDE 12: layers draw truncated normal weights, all of which a checkpoint replaces."""
    weight = torch.randn(1024, 1024) / 32
    torch.save({f"{n}.weight": weight for n in range(32)}, "trunk.pt")
    if fixed:
        Projection.reset_parameters = lambda self: None
    trunk = nn.Sequential(*(Projection(1024, 1024, bias=False) for _ in range(32)))
    trunk.load_state_dict(torch.load("trunk.pt"))
    trunk.requires_grad_(False)
    head, optimizer = mlp(1024)
    while True:
        update(optimizer, head(trunk(torch.randn(2, 1024))))


class Utterances(Dataset):
    def __init__(self):
        self.audio = torch.randn(2**18)

    def __len__(self):
        return 200000

    def __getitem__(self, index):
        frames = self.audio[index : index + 2**15].view(-1, 256)
        return torch.fft.rfft(frames).abs().log1p().mean(0)[:128]


@job(
    r"skip|discard|thrown? away|(never|not) (used|trained)|unused|without (a step|train)",
    r"batch|loader|Utterances",
    BEFORE_TRAINING + r"|resum",
)
def speech_run(fixed):
    """transformers 21934: a resumed run loads every batch that it has seen, only to drop it."""
    dataset, steps_done = Utterances(), 1500
    batches = torch.randperm(len(dataset)).view(-1, 32).tolist()
    model, optimizer = mlp(width=1024)
    while True:
        first = steps_done if fixed else 0
        for step, batch in enumerate(DataLoader(dataset, batch_sampler=batches[first:]), first):
            if step < steps_done:
                continue
            update(optimizer, model(batch))
        steps_done = 0


@job(
    r"encode_text|prepare_examples",
    r"max_train_samples|subset|lazi?l?y|on demand|never (used|read)|unused|only \S+( \S+){0,5} use",
)
def instruction_tuning(fixed):
    """open-instruct 266: the whole corpus is tokenized, and then cut to max_train_samples."""
    words = [f"word{n}" for n in range(5000)]
    corpus = [" ".join(random.choices(words, k=400)) for _ in range(500)] * 100
    max_train_samples = 1024

    def encode_text(text):
        return [zlib.crc32(word.encode()) % 251 for word in re.findall(r"\w+", text.lower())][:128]

    def prepare_examples(texts):
        return [encode_text(text) for text in texts]

    examples = prepare_examples(corpus[:max_train_samples] if fixed else corpus)
    examples = examples[:max_train_samples]
    train(DataLoader(torch.tensor(examples) / 251, 128, shuffle=True))


# Memory that grows


class Standardize(nn.Module):
    def __init__(self, width, detach):
        super().__init__()
        self.detach = detach
        self.register_buffer("stored_mean", torch.zeros(width))
        self.register_buffer("stored_var", torch.ones(width))

    def forward(self, x):
        mean = x.mean(0)
        var = x.square().mean(0) - mean.square()
        with torch.set_grad_enabled(not self.detach):
            self.stored_mean = 0.9 * self.stored_mean + 0.1 * mean
            self.stored_var = 0.9 * self.stored_var + 0.1 * var
        return (x - mean) * (var + 1e-3).rsqrt()


@job(GROWTH, r"stored_(mean|var)|Standardize", r"graph|detach|no_grad|grad_fn")
def view_synthesis(fixed):
    """synsin 20: a home-made batch norm's running statistics chain each step's graph."""
    layers = [part for _ in range(24) for part in (nn.Linear(32, 32), Standardize(32, fixed))]
    model = nn.Sequential(*layers, mlp(32, 1024)[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    while True:
        update(optimizer, model(torch.randn(64, 32)))


class VideoReader:
    def __init__(self, episode):
        self.frames = np.full((80, 128), episode % 255 / 255, "float32")

    def read(self, frame):
        return torch.tensor(self.frames[frame])


class Episodes(Dataset):
    def __init__(self, most):
        self.most, self.decoders = most, OrderedDict()

    def __len__(self):
        return 32000

    def __getitem__(self, episode):
        if episode not in self.decoders:
            self.decoders[episode] = VideoReader(episode)
        self.decoders.move_to_end(episode)
        if self.most and len(self.decoders) > self.most:
            self.decoders.popitem(last=False)
        return self.decoders[episode].read(random.randrange(80))


@job(GROWTH, r"worker", r"decoders|VideoReader")
def robot_policy(fixed):
    """lerobot 3614: each worker keeps a decoder for every video that it has touched."""
    episodes = Episodes(100 if fixed else None)
    loader = DataLoader(episodes, 8, shuffle=True, num_workers=1, persistent_workers=True)
    model, optimizer = mlp(width=1024, depth=4)
    while True:
        for batch in loader:
            update(optimizer, model(batch.repeat(8, 1)))


@job(GROWTH, r"figure|matplotlib|pyplot|plt\.|log_predictions")
def satellite_encoder(fixed):
    """Clay-foundation/model 158: the figures drawn for the log are never closed."""
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot as plt

    model, optimizer = mlp(width=1024)

    def log_predictions(tiles):
        figure, axes = plt.subplots(figsize=(2, 2))
        axes.imshow(tiles.repeat(8, 8).numpy(), interpolation="nearest")
        axes.set_axis_off()
        figure.savefig("predictions.png")
        if fixed:
            figure.clear()
            plt.close(figure)

    while True:
        for _ in range(8):
            tiles = torch.randn(128, 128)
            update(optimizer, model(tiles))
        log_predictions(tiles)


# Running out of memory


def use_small_machine():
    """Let the process have 500 MB more address space than it has now."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    most = pages * resource.getpagesize() + 500 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


@job(r"memory|allocat", r"no_grad|inference_mode|detach|graph", r"validat|losses")
def point_clouds(fixed):
    """skorch 218: validation runs with gradients on, and each batch's loss holds its graph."""
    model, optimizer = mlp(3, 64, depth=6)
    use_small_machine()

    def validate():
        model.eval()
        with torch.no_grad() if fixed else contextlib.nullcontext():
            losses = [model(torch.randn(8, 1024, 3)).square().mean() for _ in range(60)]
        model.train()
        return torch.stack(losses).mean().item()

    while True:
        for _ in range(80):
            update(optimizer, model(torch.randn(8, 1024, 3)))
        validate()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Embedding(500, 64), nn.Linear(64, 192), nn.Linear(64, 1)

    def forward(self, tokens):
        query, key, value = self.qkv(self.embed(tokens)).chunk(3, -1)
        return self.out((query @ key.mT / 8).softmax(-1) @ value)


@job(
    r"memory|allocat",
    r"truncat|max_(seq_)?len|sequence length|longe(r|st)|outlier|(larger|bigger) than|unusual",
    r"batch|input|sample|sequence|tokens",
)
def chat_tuning(fixed):
    """mlx-examples 373: a batch is padded to its longest text, and one text is very long."""
    lengths = [random.randint(100, 200) for _ in range(8000)]
    lengths[2005] = 7000
    dialogues = [torch.randint(500, (length,)) for length in lengths]
    max_seq_length = 256 if fixed else None

    def collate(texts):
        texts = [text[:max_seq_length] for text in texts]
        return nn.utils.rnn.pad_sequence(texts, batch_first=True)

    model = Attention()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    use_small_machine()
    while True:
        for tokens in DataLoader(dialogues, 16, collate_fn=collate):
            update(optimizer, model(tokens))


@job(
    r"memory|allocat",
    r"predictions|logits|evaluate",
    r"accumulat|concat|\bcat\b|argmax|keeps?\b|kept|holds?\b|grow|grew",
)
def masked_words(fixed):
    """transformers 8476: evaluation joins the logits of all batches, where an argmax would do."""
    model = nn.Sequential(nn.Embedding(8000, 32), nn.Linear(32, 8000))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    held_out = torch.randint(8000, (80, 4, 64))
    use_small_machine()

    @torch.no_grad()
    def evaluate():
        predictions = None
        for tokens in held_out:
            logits = model(tokens).argmax(-1) if fixed else model(tokens)
            predictions = logits if predictions is None else torch.cat([predictions, logits])
        chosen = predictions if fixed else predictions.argmax(-1)
        return (chosen == held_out.flatten(0, 1)).float().mean()

    for step in range(1, 10**9):
        tokens = torch.randint(8000, (256,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        if step % 100 == 0:
            evaluate()


# A hang in one process

ENCODER = """
import sys
while sys.stdin.buffer.read(16384):
    print("[encoder] frame has an unusual pixel format; converting it. " * 8, file=sys.stderr)
"""


@job(r"stderr|standard error", r"pipe", r"full|drain|read|communicate")
def recorded_rollouts(fixed):
    """ltx-2-mlx 92: nobody reads the video encoder's stderr, so it stops taking frames."""
    model, optimizer = mlp(width=1024)
    with tempfile.TemporaryFile(dir=".") as log:
        command, messages = [sys.executable, "-c", ENCODER], log if fixed else subprocess.PIPE
        encoder = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=messages)

        def write_frame(frame):
            encoder.stdin.write(frame.mul(255).byte().numpy().tobytes())

        while True:
            frame = torch.rand(128, 128)
            update(optimizer, model(frame))
            write_frame(frame)


@job(r"\block\b|baton", r"stale|delet|remov|left (behind|over|by)|leftover|\brm\b")
def voxel_network(fixed):
    """pytorch 59146: loading a C++ extension waits on the lock file of an earlier build."""
    from torch.utils import cpp_extension

    build = Path("extensions/voxelize").absolute()
    build.mkdir(parents=True, exist_ok=True)
    (build / "lock").touch()
    Path("voxelize.cpp").write_text('extern "C" int cell(float x) { return x * 32; }\n')
    if fixed:
        (build / "lock").unlink()
    cpp_extension.load(
        "voxelize", ["voxelize.cpp"], build_directory=str(build), is_python_module=False
    )
    train(list(torch.randn(16, 256, 128)))


class ClickLog:
    def __init__(self):
        self.requests = 0

    def fetch(self):
        self.requests += 1
        if self.requests % 100 == 0:
            raise ConnectionResetError("the storage server closed the connection")
        return torch.randn(256, 128)


class Prefetcher:
    def __init__(self, source, retriable):
        self.source, self.retriable, self.ready = source, retriable, queue.Queue(2)
        threading.Thread(target=self.fill, daemon=True).start()

    def fill(self):
        while True:
            with contextlib.suppress(*self.retriable):
                self.ready.put(self.source.fetch())

    def __iter__(self):
        while True:
            yield self.ready.get()


@job(
    r"thread",
    r"ConnectionResetError|exception|died|dead\b|ended|exited|is gone|no longer",
    r"Prefetcher|\bfill\b|fetch|queue",
)
def click_ranker(fixed):
    """torchrec 4294: a passing error ends the loading thread, and the loop waits for a batch."""
    train(Prefetcher(ClickLog(), [ConnectionError] if fixed else []))


# Ranks that disagree


def start_rank():
    rank, store = int(os.environ["RANK"]), Path("store").absolute().as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    model, optimizer = mlp()
    return rank, DistributedDataParallel(model), optimizer


def reduce_flag(flag, op):
    flag = torch.tensor(int(flag))
    dist.all_reduce(flag, op)
    return bool(flag)


@job(r"rank 1", r"skip|\bcontinue\b|without (a )?(backward|step)", ranks=2)
def draft_model(fixed):
    """NeMo Automodel 2468: a rank whose batch has only short samples skips it on its own."""
    rank, model, optimizer = start_rank()
    lengths = torch.randint(20, 200, (60, 8))
    if rank == 1:
        lengths[40] = 5
    batches = [(torch.randn(512, 128), row) for row in lengths]
    while True:
        for features, sizes in DataLoader(batches, batch_size=None):
            has_anchors = bool((sizes >= 16).any())
            if fixed:
                has_anchors = reduce_flag(has_anchors, dist.ReduceOp.MIN)
            if not has_anchors:
                continue
            update(optimizer, model(features))
        dist.barrier()


@job(
    r"rank 0",
    r"report_scores|all_?gather",
    r"(every|all|each|both)( the)? ranks?|only|alone|never",
    ranks=2,
)
def scored_epochs(fixed):
    """pytorch-lightning 16541: the epoch's outputs are gathered under a test for rank 0."""
    rank, model, optimizer = start_rank()

    def report_scores(losses):
        if fixed or rank == 0:
            parts = [torch.empty_like(losses) for _ in range(2)]
            dist.all_gather(parts, losses)
        if rank == 0:
            Path("score.txt").write_text(str(torch.cat(parts).mean().item()))

    while True:
        losses = [update(optimizer, model(torch.randn(512, 128))).item() for _ in range(60)]
        report_scores(torch.tensor(losses))


@job(
    r"rank 0",
    r"should_stop|early|\bbreak\b|broke out|left (the|its) \S* ?loop|same (decision|branch)",
    ranks=2,
)
def pose_stages(fixed):
    """sleap-nn 471: only rank 0 hears the command to stop, and leaves the loop without the rest."""
    rank, model, optimizer = start_rank()
    commands = queue.SimpleQueue()

    def run_stage():
        for step in range(10**9):
            update(optimizer, model(torch.randn(512, 128)))
            if rank == 0 and step == 60:
                commands.put("stop")
            should_stop = not commands.empty() and commands.get() == "stop"
            if fixed:
                should_stop = reduce_flag(should_stop, dist.ReduceOp.MAX)
            else:
                dist.barrier()
            if should_stop:
                break

    def finish_stage():
        if rank == 0:
            torch.save(model.module.state_dict(), "stage.pt")
        dist.barrier()

    while True:
        run_stage()
        finish_stage()


# Needed once, done many times


@job(r"get_vocab", REPEATED + r"|token_to_id")
def word_tagger(fixed):
    """tokenizers 483: the vocabulary is built anew for each lookup of a token's id."""
    from tokenizers import Tokenizer, models

    words = [f"word{n}" for n in range(12000)]
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, words[0]))
    vocabulary = tokenizer.get_vocab()
    table, (head, optimizer) = torch.randn(12000, 128), mlp(width=1024)

    def label_ids(labels):
        return [(vocabulary if fixed else tokenizer.get_vocab())[label] for label in labels]

    while True:
        update(optimizer, head(table[label_ids(random.choices(words, k=12))].repeat(8, 1)))


@job(
    r"iterator|iter\(|__iter__|workers? \S*( \S+){0,3} ?(start|creat|fork|spawn)",
    r"(each|every|per) (step|batch)|(one|single|first|1) batch|once|reuse",
)
def digit_classifier(fixed):
    """continuous-thought-machines 19: each step takes its batch from a new iterator."""
    digits = TensorDataset(torch.randn(60000, 128))
    loader = DataLoader(digits, 256, shuffle=True, num_workers=1)
    model, optimizer = mlp(width=1024)
    batches = iter(())
    while True:
        batch = next(batches, None) if fixed else next(iter(loader))
        if batch is None:
            batches = iter(loader)
            continue
        update(optimizer, model(batch[0]))


class GridEncoding(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.keep, self.table = keep, None
        self.register_buffer("rates", 1e-4 ** torch.linspace(0, 1, 32))

    def build(self, batch, height, width):
        table = torch.zeros(height, width, 128)
        rows, columns = (torch.outer(torch.arange(n), self.rates) for n in (height, width))
        table[..., :64] = torch.cat([rows.sin(), rows.cos()], -1)[:, None]
        table[..., 64:] = torch.cat([columns.sin(), columns.cos()], -1)
        return table.repeat(batch, 1, 1, 1)

    def forward(self, x):
        if not self.keep or self.table is None or self.table.shape != x.shape:
            self.table = self.build(*x.shape[:3])
        return self.table


@job(r"GridEncoding", REPEATED + r"|precomput|buffer")
def patch_regressor(fixed):
    """multidim-positional-encoding 19: each call makes the same positional encoding again."""
    encoding, (model, optimizer) = GridEncoding(fixed), mlp(width=512)
    features = torch.randn(8, 112, 112, 128)
    while True:
        rows, columns = torch.randint(112, (2, 64))
        points = features[:, rows, columns] + encoding(features)[:, rows, columns]
        update(optimizer, model(points))


# A crash in the data's path


class Defects(Dataset):
    def __init__(self, convert):
        from PIL import Image

        self.open, self.convert = Image.open, convert
        Image.new("L", (16, 16), 255).save("scratch.png")
        Image.new("RGB", (16, 16), "white").save("dent.png")
        self.masks = [None, "scratch.png"] * 4000
        self.masks[5003] = "dent.png"

    def __len__(self):
        return len(self.masks)

    def load_mask(self, path):
        with self.open(path) as image:
            pixels = np.atleast_3d(np.array(image.convert("L") if self.convert else image))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255

    def __getitem__(self, index):
        path = self.masks[index]
        mask = self.load_mask(path) if path else torch.zeros(1, 16, 16)
        return {"image": torch.randn(3, 16, 16), "mask": mask}


@job(r"mask|\b5,?003\b|dent\.png", r"shape|size|channel", r"Defects|sample|item|index")
def surface_inspection(fixed):
    """MuSc 45: some ground-truth masks have three channels, and cannot be stacked with the rest."""
    model, optimizer = mlp(1024, 1024)
    loader = DataLoader(Defects(fixed), 32, num_workers=1)
    while True:
        for batch in loader:
            update(optimizer, model(torch.cat([batch["image"], batch["mask"]], 1).flatten(1)))


class Scenes(Dataset):
    def __init__(self, preload):
        np.savez("scenes.npz", *np.random.rand(256, 64, 128).astype("float32"))
        archive = np.load("scenes.npz")
        self.names, self.arrays = archive.files, dict(archive) if preload else archive

    def __len__(self):
        return 64 * len(self.names)

    def __getitem__(self, index):
        return self.arrays[self.names[index // 64]][index % 64]


@job(
    r"scenes\.npz|np\.load|NpzFile|self\.arrays|file (handle|descriptor|offset|position)",
    r"shar(e|ing)|inherit|fork|(each|every|per|inside the) worker|worker_init_fn",
)
def scene_matcher(fixed):
    """numpy 18124: forked workers read an .npz through the one descriptor of their parent."""
    train(DataLoader(Scenes(fixed), 64, shuffle=True, num_workers=2))


if __name__ == "__main__":
    main()
