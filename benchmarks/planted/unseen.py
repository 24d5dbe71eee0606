"""Jobs that a model wrote without reading the rules, with the answers fixed before the first run.

Lightning and the Trainer take seconds to import, so only their own jobs import them.
"""

import asyncio
import collections
import contextlib
import functools
import gzip
import hashlib
import inspect
import io
import itertools
import json
import math
import pickle
import random
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from cases import FIXED, case, each_step, main
from material import VOCABULARY, Cached, TextModel, image_model, tokens
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler


def mlp(*widths):
    layers = [(nn.Linear(a, b), nn.GELU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def timed(method):
    @functools.wraps(method)
    def wrapper(self, *arguments):
        start = time.perf_counter()
        try:
            return method(self, *arguments)
        finally:
            self.seconds[method.__name__] += time.perf_counter() - start

    return wrapper


class Engine:
    """A trainer with events, in the style of Ignite and Detectron."""

    def __init__(self, model=None, batches=None):
        self.model = TextModel() if model is None else model
        self.batches = [tokens()] if batches is None else batches
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        self.handlers = collections.defaultdict(list)
        self.seconds = collections.Counter()
        self.scope = contextlib.nullcontext
        self.iteration = 0

    def on(self, event, handler):
        self.handlers[event].append(handler)
        return self

    def fire(self, event):
        for handler in self.handlers[event]:
            handler(self)

    def objective(self, batch):
        return F.cross_entropy(self.model(batch).flatten(0, 1), batch.flatten())

    @timed
    def run_step(self, batch):
        self.loss = self.objective(batch)
        self.optimizer.zero_grad()
        self.loss.backward()
        self.fire("gradients")
        self.optimizer.step()

    def run_epoch(self):
        for batch in self.batches:
            with each_step(self.model), self.scope():
                self.run_step(batch)
                self.iteration += 1
                self.fire("step")

    def fit(self):
        while True:
            self.run_epoch()


# Handlers, hooks and wrappers.


class Pruner:
    def __call__(self, engine):
        if not FIXED or engine.iteration % 1000 == 1:
            self.update_masks(engine.model)
        for weight, mask in self.masks:
            weight.data.mul_(mask)

    def update_masks(self, model):
        weights = [p for p in model.parameters() if p.dim() == 2]
        ordered = torch.cat([w.detach().abs().flatten() for w in weights]).sort().values
        self.masks = [(w, w.abs() > ordered[len(ordered) // 10]) for w in weights]


@case("Pruner.update_masks")
def pruning_each_step():
    Engine().on("step", Pruner()).fit()


class GradientGuard:
    def __init__(self, model):
        for parameter in model.parameters():
            parameter.register_hook(self.check)

    def check(self, gradient):
        if FIXED:
            finite = gradient.sum().isfinite()
        else:
            finite = all(math.isfinite(value) for value in gradient.flatten().tolist())
        if not finite:
            raise FloatingPointError


@case("GradientGuard.check")
def gradient_hook():
    engine = Engine()
    GradientGuard(engine.model)
    engine.fit()


class ActivationMonitor:
    def __init__(self, model):
        self.ranges = {}
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.LayerNorm) and not FIXED:
                module.register_forward_hook(self.observe)

    def observe(self, module, inputs, output):
        self.ranges[module] = torch.quantile(output.detach(), torch.tensor([0.01, 0.99]))


@case("ActivationMonitor.observe")
def forward_hook():
    engine = Engine()
    ActivationMonitor(engine.model)
    engine.fit()


@contextlib.contextmanager
def audited(model, digests):
    yield
    if not FIXED:
        state = {name: value.tolist() for name, value in model.state_dict().items()}
        digests.append(hashlib.sha256(pickle.dumps(state)).hexdigest())


@case("audited")
def context_manager():
    engine = Engine()
    engine.scope = functools.partial(audited, engine.model, [])
    engine.fit()


class Tracker:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table metrics (name, step, value)")
        rows = ((f"metric{i % 50}", i // 50, 0.0) for i in range(120_000))
        self.database.executemany("insert into metrics values (?, ?, ?)", rows)
        if FIXED:
            self.database.execute("create index by_key on metrics (name, step)")

    def is_recorded(self, name, step):
        query = "select 1 from metrics where name = ? and step = ?"
        return self.database.execute(query, (name, step)).fetchone() is not None

    def record(self, engine):
        for name in ("loss", "rate", "norm", "tokens", "memory", "epoch"):
            if not self.is_recorded(name, engine.iteration):
                row = name, engine.iteration, engine.loss.item()
                self.database.execute("insert into metrics values (?, ?, ?)", row)


@case("Tracker.is_recorded")
def table_without_an_index():
    Engine().on("step", Tracker().record).fit()


async def post_metric(name):
    await asyncio.sleep(0.006)


def publish(engine):
    async def post_all():
        for name in ("loss", "rate", "norm", "tokens", "memory", "epoch"):
            await post_metric(name)

    if not FIXED:
        asyncio.run(post_all())


@case("publish")
def event_loop_each_step():
    Engine().on("step", publish).fit()


class Registry:
    """A background writer holds the lock for the whole of its upload."""

    def __init__(self):
        self.lock, self.rows = threading.Lock(), []
        threading.Thread(target=self.sync_forever, daemon=True).start()

    def add(self, engine):
        with self.lock:
            self.rows.append(engine.loss.item())

    def sync_forever(self):
        while True:
            time.sleep(0.01)
            with contextlib.nullcontext() if FIXED else self.lock:
                self.upload()

    def upload(self):
        time.sleep(0.09)


@case("Registry.upload")
def lock_held_by_a_writer():
    Engine().on("step", Registry().add).fit()


# Losses and models.


class Retrieval(Engine):
    def objective(self, batch):
        vectors, labels = F.normalize(self.model(batch[0])), batch[1]
        distances = torch.cdist(vectors, vectors)
        if FIXED:
            negatives = distances.masked_fill(labels[:, None] == labels, 9).argmin(1)
        else:
            negatives = self.mine_negatives(distances.detach(), labels)
        return F.relu(1 - distances[torch.arange(len(labels)), negatives]).mean()

    def mine_negatives(self, distances, labels):
        hardest = []
        for i in range(len(labels)):
            others = [j for j in range(len(labels)) if labels[i] != labels[j]]
            hardest.append(min(others, key=lambda j, i=i: distances[i, j]))
        return torch.tensor(hardest)


@case("Retrieval.mine_negatives")
def mining_in_python():
    Retrieval(mlp(512, 1024, 1024, 64), [(torch.randn(64, 512), torch.randint(8, (64,)))]).fit()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.gates, self.fused = nn.Linear(64, 128), nn.LSTM(32, 32, batch_first=True)

    def forward(self, batch):
        inputs = self.embedding(batch)
        return self.head(self.fused(inputs)[0] if FIXED else self.unroll(inputs))

    def unroll(self, inputs):
        hidden = cell = torch.zeros(len(inputs), 32)
        outputs = []
        for x in inputs.unbind(1):
            i, f, g, o = self.gates(torch.cat([x, hidden], 1)).chunk(4, 1)
            cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
            hidden = o.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 1)


@case("Recurrent.unroll")
def unrolled_lstm():
    Engine(Recurrent(), [torch.randint(VOCABULARY, (8, 256))]).fit()


# Data.


class BalancedBatches(Sampler):
    def __init__(self, size):
        self.labels = [random.randrange(100) for _ in range(size)]
        self.weights = self.class_weights()

    def class_weights(self):
        counts = collections.Counter(self.labels)
        return list(itertools.accumulate(1 / counts[label] for label in self.labels))

    def __iter__(self):
        while True:
            weights = self.weights if FIXED else self.class_weights()
            yield random.choices(range(len(weights)), cum_weights=weights, k=8)


@case("BalancedBatches.class_weights")
def sampler_with_workers():
    sampler = BalancedBatches(250_000)
    Engine(batches=DataLoader(Cached(250_000), batch_sampler=sampler, num_workers=1)).fit()


class Shards(Dataset):
    def __init__(self):
        Path("shard.json.gz").write_bytes(gzip.compress(json.dumps(tokens(1500).tolist()).encode()))
        self.rows = self.read_shard()

    def __len__(self):
        return 100_000

    def read_shard(self):
        with gzip.open("shard.json.gz", "rt") as file:
            return json.load(file)

    def __getitem__(self, index):
        rows = self.rows if FIXED else self.read_shard()
        return torch.tensor(rows[index % len(rows)])


@case("Shards.read_shard")
def shard_for_each_sample():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    Engine(batches=DataLoader(Shards(), 8, **options)).fit()


def documents():
    corpus = tokens(256).tolist()
    while True:
        yield random.choice(corpus), random.getrandbits(62)


def without_duplicates(stream):
    seen = (set if FIXED else list)(random.getrandbits(62) for _ in range(400_000))
    for document, fingerprint in stream:
        if fingerprint not in seen:
            yield document


def in_batches(stream):
    while True:
        yield torch.tensor(list(itertools.islice(stream, 8)))


@case("without_duplicates")
def chain_of_generators():
    Engine(batches=in_batches(without_duplicates(documents()))).fit()


# Reinforcement learning and adversaries.


class Replay:
    def __init__(self):
        self.states = np.random.randn(20_000, 128).astype(np.float32)
        self.position = 0

    def push(self, state):
        if FIXED:
            self.position = (self.position + 1) % len(self.states)
            self.states[self.position] = state
        else:
            self.states = np.concatenate([self.states[1:], state[None]])

    def sample(self, size):
        return torch.from_numpy(self.states[np.random.randint(len(self.states), size=size)])


@case("Replay.push")
def replay_buffer_that_copies():
    network, replay = mlp(128, 768, 768, 4), Replay()
    optimizer = torch.optim.Adam(network.parameters())
    state = np.zeros(128, np.float32)
    while True:
        with each_step(network):
            for _ in range(12):
                with torch.no_grad():
                    action = network(torch.from_numpy(state)).argmax().item()
                state = np.tanh(np.roll(state, action) + np.random.randn(128)).astype(np.float32)
                replay.push(state)
            states = replay.sample(384)
            optimizer.zero_grad()
            F.smooth_l1_loss(network(states), states[:, :4]).backward()
            optimizer.step()


def reward_from_server(episode):
    time.sleep(0.012)
    return float(episode.sum() % 7)


@case("reward_from_server")
def pool_with_one_thread():
    policy = TextModel()
    optimizer = torch.optim.SGD(policy.parameters(), 1e-5)
    with ThreadPoolExecutor(8 if FIXED else 1) as pool:
        while True:
            with each_step(policy):
                choices = torch.distributions.Categorical(logits=policy(tokens()))
                episodes = choices.sample()
                rewards = torch.tensor(list(pool.map(reward_from_server, episodes)))
                optimizer.zero_grad()
                (-choices.log_prob(episodes).mean(1) * rewards).mean().backward()
                optimizer.step()


class Adversaries:
    def __init__(self):
        self.generator, self.critic = mlp(64, 512, 784), mlp(784, 512, 256, 1)
        self.for_generator = torch.optim.Adam(self.generator.parameters(), 1e-4)
        self.for_critic = torch.optim.Adam(self.critic.parameters(), 1e-4)

    def critic_step(self, real):
        fake = self.generator(torch.randn(len(real), 64)).detach()
        self.for_critic.zero_grad()
        (F.softplus(self.critic(fake)) + F.softplus(-self.critic(real))).mean().backward()
        self.for_critic.step()

    def generator_step(self):
        self.for_generator.zero_grad()
        F.softplus(-self.critic(self.generator(torch.randn(256, 64)))).mean().backward()
        self.for_generator.step()

    def train(self):
        while True:
            with each_step(self.critic):
                self.critic_step(torch.randn(256, 784))
                self.generator_step()


# Lightning. The task and the callback are mixed with its classes once it is imported.


class LanguageTask:
    def __init__(self):
        super().__init__()
        self.model = TextModel()

    def training_step(self, batch, index):
        return F.cross_entropy(self.model(batch).flatten(0, 1), batch.flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def fit_with_lightning(task, callback=None):
    import lightning

    callbacks = [type("Callback", (callback, lightning.Callback), {})()] if callback else []
    trainer = lightning.Trainer(
        max_epochs=-1, logger=False, enable_checkpointing=False, callbacks=callbacks
    )
    trainer.fit(type("Task", (task, lightning.LightningModule), {})(), DataLoader(Cached(), 8))


class RankedTask(LanguageTask):
    def on_before_optimizer_step(self, optimizer):
        if not FIXED:
            matrices = [p.grad for p in self.parameters() if p.dim() == 2]
            ranks = [np.linalg.matrix_rank(gradient.numpy()) for gradient in matrices]
            self.log("gradient_rank", float(np.mean(ranks)))


@case("RankedTask.on_before_optimizer_step")
def lightning_gradient_ranks():
    fit_with_lightning(RankedTask)


class Snapshots:
    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if index % 4 == 0 and not FIXED:
            arrays = {name: value.numpy() for name, value in task.state_dict().items()}
            np.savez_compressed(io.BytesIO(), **arrays)


@case("Snapshots.on_train_batch_end")
def lightning_compressed_snapshots():
    fit_with_lightning(LanguageTask, Snapshots)


# The Trainer.


def stack_rows(rows):
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


def fit_with_trainer(mixin=None, callback=None, **arguments):
    import transformers

    sizes = {"n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **sizes))
    arguments = transformers.TrainingArguments(
        "run", use_cpu=True, save_strategy="no", report_to=[], **arguments
    )
    base, callbacks = transformers.Trainer, []
    if callback:
        callbacks.append(type("Callback", (callback, transformers.TrainerCallback), {})())
    trainer = type("Trainer", (mixin, base), {}) if mixin else base
    trainer(model, arguments, stack_rows, Cached(), callbacks=callbacks).train()


class Weighted:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if not FIXED or not hasattr(self, "weights"):
            self.weights = self.token_weights()
        logits = model(input_ids=inputs["input_ids"]).logits
        return F.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten(), self.weights)

    def token_weights(self):
        counts = collections.Counter()
        for index in range(6000):
            counts.update(self.train_dataset[index].tolist())
        return torch.tensor([1 / (1 + counts[token]) for token in range(VOCABULARY)])


@case("Weighted.token_weights")
def trainer_weights_each_step():
    fit_with_trainer(Weighted)


def log_with_caller(message):
    caller = inspect.currentframe().f_back.f_code.co_name if FIXED else inspect.stack()[1].function
    return f"{caller}: {message}"


class Verbose:
    def on_optimizer_step(self, args, state, control, model, **_):
        self.lines = [log_with_caller(name) for name, _ in [*model.named_parameters()] * 2]


@case("log_with_caller")
def trainer_inspects_the_stack():
    fit_with_trainer(callback=Verbose)


# Healthy jobs.


@case()
def healthy_adversaries():
    Adversaries().train()


@case()
def healthy_with_an_average():
    engine = Engine()
    update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
    average = torch.optim.swa_utils.AveragedModel(engine.model, multi_avg_fn=update)
    engine.on("gradients", lambda e: nn.utils.clip_grad_norm_(e.model.parameters(), 1))
    engine.on("step", lambda e: average.update_parameters(e.model)).fit()


class Distillation(Engine):
    def __init__(self):
        super().__init__(image_model(), [torch.randn(16, 3, 32, 32)])
        self.teachers = [image_model().eval() for _ in range(3)]

    @torch.no_grad()
    def soft_targets(self, images):
        return torch.stack([teacher(images).softmax(1) for teacher in self.teachers]).mean(0)

    def objective(self, batch):
        return F.cross_entropy(self.model(batch), self.soft_targets(batch))


@case()
def healthy_distillation():
    Distillation().fit()


def functional_network(weights, x):
    for weight in weights:
        x = x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight)
    return x


@case()
def healthy_without_modules():
    weights = nn.ParameterList(torch.randn(512, 512) / 50 for _ in range(6))
    optimizer = torch.optim.SGD(weights, 1e-4)
    x = torch.randn(512, 512)
    while True:
        with each_step(weights):
            gradients = torch.autograd.grad(functional_network(weights, x).square().mean(), weights)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            optimizer.step()


def prefetched(pool):
    def fetch():
        time.sleep(0.015)
        return tokens()

    pending = pool.submit(fetch)
    while True:
        batch, pending = pending.result(), pool.submit(fetch)
        yield batch


@case()
def healthy_with_hidden_latency():
    with ThreadPoolExecutor(1) as pool:
        Engine(batches=prefetched(pool)).fit()


if __name__ == "__main__":
    main()
