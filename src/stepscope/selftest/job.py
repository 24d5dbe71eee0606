"""An ordinary training script. It starts afresh every ten steps, so that runs can be compared.

It notes what the self-test compares in `rank<R>.jsonl`, and ends when there is a file `stop`.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Any

import torch
import torch.distributed as dist

ROUND = 10
_COMMUNICATION = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl", "xpu": "xccl"}


def find_device() -> str:
    with suppress(ImportError):
        import torch_npu  # noqa: F401 - it adds torch.npu

    kinds = ["npu", "cuda"]
    with suppress(AttributeError, RuntimeError):
        kinds.append(torch.accelerator.current_accelerator().type)
    return next((k for k in kinds if hasattr(torch, k) and getattr(torch, k).is_available()), "cpu")


def width_for(device: str) -> int:
    """Picks a width at which a product of two square matrices takes a few milliseconds."""
    matrix, seconds = torch.ones(256, 256, device=device), []
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix).sum().item()
        seconds.append(time.perf_counter() - began)
    return 128 if min(seconds) > 0.01 else 4096


@contextmanager
def _timed_on_the_device(runtime: Any, notes: IO[str]) -> Iterator[None]:
    start, end = (runtime.Event(enable_timing=True) for _ in range(2))
    start.record()
    yield
    end.record()
    end.synchronize()
    print(json.dumps({"passes_us": 1000 * start.elapsed_time(end)}), file=notes)


def main() -> None:
    device, rank = find_device(), int(os.environ.get("RANK", 0))
    runtime = None if device == "cpu" else getattr(torch, device)
    torch.set_num_threads(1)
    if runtime is not None:
        runtime.set_device(rank)
    width = 384 if runtime is None else width_for(device)
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers).to(device)
    if "RANK" in os.environ:
        dist.init_process_group(_COMMUNICATION.get(device))
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with open(f"rank{rank}.jsonl", "w", buffering=1) as notes:
        name = getattr(runtime, "get_device_name", lambda: device)()
        count = 1 if runtime is None else runtime.device_count()
        about = {"device": device, "name": name, "count": count, "torch": torch.__version__}
        print(json.dumps({"about": about}), file=notes)
        while not _must_stop(device):
            torch.manual_seed(0)
            for weight in model.parameters():
                torch.nn.init.normal_(weight, std=0.02)
            for _ in range(ROUND):
                batch = torch.randn(width, width, device=device)
                optimizer.zero_grad()
                with nullcontext() if runtime is None else _timed_on_the_device(runtime, notes):
                    model(batch).square().mean().backward()
                optimizer.step()
                print(json.dumps({"stepped_us": 1e6 * time.perf_counter()}), file=notes)
            last = torch.cat([weight.detach().flatten()[:4096] for weight in model.parameters()])
            digest = hashlib.sha256(repr(last.tolist()).encode()).hexdigest()
            print(json.dumps({"weights": digest}), file=notes)
    if dist.is_initialized():
        dist.destroy_process_group()


def _must_stop(device: str) -> bool:
    stop = torch.tensor(float(os.path.exists("stop")), device=device)
    if dist.is_initialized():
        dist.all_reduce(stop)
    return bool(stop)


if __name__ == "__main__":
    main()
