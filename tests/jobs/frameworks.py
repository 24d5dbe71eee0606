"""Unmodified training under common frameworks: `frameworks.py NAME`. Each makes 12 updates."""

import gc
import os
import sys

import torch
import torch.distributed as dist

UPDATES = 12


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))


def batches(count):
    return torch.utils.data.DataLoader(torch.randn(4 * count, 8), batch_size=4)


def train(model, optimizer):
    for batch in batches(UPDATES):
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()
        optimizer.step()


def in_group(wrap, make_optimizer=torch.optim.AdamW):
    dist.init_process_group("gloo")
    model = wrap(network())
    train(model, make_optimizer(model.parameters()))
    # torch itself can deadlock if the model holds the last reference to the group.
    del model
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


def ddp():
    in_group(torch.nn.parallel.DistributedDataParallel)


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    in_group(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    in_group(
        torch.nn.parallel.DistributedDataParallel,
        lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.AdamW),
    )


def worker(rank):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2"}
    ddp()


def spawn():
    torch.multiprocessing.start_processes(worker, nprocs=2, start_method="spawn")


def fork():
    torch.multiprocessing.start_processes(worker, nprocs=2, start_method="fork")


def in_backward():
    model = network()
    optimizers = {parameter: torch.optim.AdamW([parameter]) for parameter in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    for batch in batches(UPDATES):
        model(batch).pow(2).mean().backward()


def compiled():
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    model = torch.compile(network())
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step = torch.compile(optimizer.step)
    train(model, optimizer)


def fit(module, batch_count, **options):
    import lightning

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet, **options).fit(
        module, batches(batch_count)
    )


def lightning():
    from lightning import LightningModule

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return self.network(batch).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    fit(Model(), 2 * UPDATES, accumulate_grad_batches=2)


def lightning_gan():
    from lightning import LightningModule

    class Gan(LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = torch.nn.Linear(8, 8), network()

        def training_step(self, batch):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(sign * self.critic(self.generator(batch)).mean())
                optimizer.step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.generator.parameters()), torch.optim.AdamW(
                self.critic.parameters()
            )

    fit(Gan(), UPDATES)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    ends = {"bos_token_id": None, "eos_token_id": None}
    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, **ends))


def trainer(resume=None, updates=UPDATES):
    from transformers import Trainer, TrainingArguments

    texts = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    options = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2, "optim": "sgd"}
    arguments = TrainingArguments("out", max_steps=updates, report_to=[], use_cpu=True, **options)
    Trainer(language_model(), arguments, train_dataset=texts).train(resume)


def resumed_trainer():
    trainer(resume=True, updates=2 * UPDATES)


def generate():
    language_model().generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=UPDATES)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    parts = model, torch.optim.AdamW(model.parameters()), batches(2 * UPDATES)
    model, optimizer, loader = accelerator.prepare(*parts)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).pow(2).mean())
            optimizer.step()
            optimizer.zero_grad()


def deepspeed():
    import deepspeed

    model = network()
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    config |= {"zero_optimization": {"stage": int(os.environ["ZERO_STAGE"])}}
    # With two groups, ZeRO calls its optimizer twice for each update.
    groups = [{"params": layer.parameters()} for layer in (model[0], model[2])]
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[
        0
    ]
    for batch in batches(2 * UPDATES):
        engine.backward(engine(batch).pow(2).mean())
        engine.step()


def ray():
    import tempfile

    import local_ray
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer, prepare_model

    def loop():
        model = prepare_model(network())
        train(model, torch.optim.AdamW(model.parameters()))

    with tempfile.TemporaryDirectory() as folder:
        local_ray.start(folder, num_cpus=3)
        config = RunConfig(storage_path=folder)
        TorchTrainer(loop, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
        ray.shutdown()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
