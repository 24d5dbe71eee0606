"""The settings of the job that make a remedy specific."""

import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from time import time_ns
from typing import Any

from stepscope.job import patching
from stepscope.job.backends.training_calls import patch_next_batch
from stepscope.job.patching import Patch
from stepscope.job.step_selection import selection
from stepscope.store.samples import Loader, Settings
from stepscope.util.redaction import without_secrets
from stepscope.util.signal_errors import ignoring

# The versions, variables and switches that bear on a job's speed. It keeps no secret.


_VARIABLES = re.compile(
    r"(ACL|ASCEND|CUBLAS|CUDA|CUDNN|DNNL|FI|GLOO|GOMP|HCCL|HIP|HSA|KMP|MALLOC|MKL|NCCL|NVTE|OMP"
    r"|ONEDNN|OPENBLAS|PYTORCH|RCCL|TORCH|TORCHDYNAMO|TORCHINDUCTOR|TRITON|UCX)_\w+"
    r"|COMBINED_ENABLE|CPU_AFFINITY_CONF|LD_PRELOAD|NVIDIA_TF32_OVERRIDE|PYTHON(DEVMODE|MALLOC)"
    r"|TASK_QUEUE_ENABLE|TOKENIZERS_PARALLELISM"
)
# These differ between ranks or launches by design.
_PLACES = re.compile(r"_(DEVICES|ID|IP|PORT|FILE|DIR|PATH|ADDR|HOSTID)$|^KMP_(INIT_AT|DUPLICATE)")
_PACKAGES = """accelerate datasets deepspeed flash_attn lightning numpy peft PIL pytorch_lightning
timm tokenizers torch torch_npu torchvision transformer_engine transformers triton trl xformers"""
_SWITCHES: dict[str, Callable[[Any], object]] = {
    "torch.get_num_threads()": lambda t: t.get_num_threads(),
    "torch.get_default_dtype()": lambda t: t.get_default_dtype(),
    "torch.get_float32_matmul_precision()": lambda t: t.get_float32_matmul_precision(),
    "torch.are_deterministic_algorithms_enabled()": lambda t: t._C._get_deterministic_algorithms(),
    "torch.is_anomaly_enabled()": lambda t: t.is_anomaly_enabled(),
    "torch.backends.cudnn.enabled": lambda t: t._C._get_cudnn_enabled(),
    "torch.backends.cudnn.benchmark": lambda t: t._C._get_cudnn_benchmark(),
    "torch.backends.cudnn.deterministic": lambda t: t._C._get_cudnn_deterministic(),
    "torch.backends.mkldnn.enabled": lambda t: t._C._get_mkldnn_enabled(),
    "torch.backends.cuda.flash_sdp_enabled()": lambda t: t._C._get_flash_sdp_enabled(),
    "torch.backends.cuda.mem_efficient_sdp_enabled()": (
        lambda t: t._C._get_mem_efficient_sdp_enabled()
    ),
    "torch.version.cuda": lambda t: t.version.cuda,
}


def environment_of_this_process() -> dict[str, str]:
    found = variables(dict(os.environ)) | {"python": sys.version.split()[0]}
    for name in _PACKAGES.split():
        # Not by getattr, which would wake a package that loads itself lazily.
        version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
        if isinstance(version, str):
            found[name.lower()] = str(version)
    if (logging := sys.modules.get("logging")) is not None:
        found["logging level"] = str(logging.getLevelName(logging.root.level))
    for name, read in _SWITCHES.items():
        with ignoring(AttributeError, RuntimeError):
            found[name] = str(read(sys.modules.get("torch")))
    return found


def variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: without_secrets(name, value)
        for name, value in sorted(environ.items())
        if _VARIABLES.fullmatch(name) and not _PLACES.search(name)
    }


_DEBUG_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "ASCEND_LAUNCH_BLOCKING": "1",
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "TORCHDYNAMO_DISABLE": "1",
    "TORCH_COMPILE_DISABLE": "1",
}


def of_the_training_thread(device: str, local_ranks: int) -> Settings:
    torch = sys.modules.get("torch")
    modes = [
        f"{n}={on}" for n, on in _DEBUG_VARIABLES.items() if os.environ.get(n, "").upper() == on
    ]
    switches = {
        "a debugger or a coverage tool (sys.settrace)": sys.gettrace() is not None,
        "tracemalloc": "tracemalloc" in sys.modules and sys.modules["tracemalloc"].is_tracing(),
        "torch.use_deterministic_algorithms(True)": torch
        and torch.are_deterministic_algorithms_enabled(),
        "torch.backends.mkldnn.enabled = False": torch and not torch._C._get_mkldnn_enabled(),
    }
    return Settings(
        device=device,
        torch_threads=1 if torch is None else torch.get_num_threads(),
        cores=len(os.sched_getaffinity(0)),
        quota_cores=None,
        local_ranks=local_ranks,
        dtypes={},
        native_dtypes=[],
        debug_modes=modes + [name for name, on in switches.items() if on],
        environment=environment_of_this_process(),
    )


def detects_anomalies() -> bool:
    """Tells whether anomaly detection is on.

    A job may have it on for only a part of each step, so this is asked with every sample.
    """
    torch = sys.modules.get("torch")
    return torch is not None and torch.is_anomaly_enabled()


def dtypes() -> dict[str, int]:
    """Returns how many values of each kind the optimizer that counts the steps has."""
    return {str(dtype).removeprefix("torch."): size for dtype, size in _sizes_by("dtype").items()}


def device_of_the_parameters() -> Any:
    """Gives None where no optimizer counts the steps."""
    sizes = _sizes_by("device")
    return max(sizes, key=sizes.__getitem__, default=None)


def _sizes_by(attribute: str) -> Counter[Any]:
    sizes: Counter[Any] = Counter()
    optimizer = selection.driver and selection.driver.reference()
    if optimizer is not None:
        # So that no tensor subclass of the job's runs any code.
        with sys.modules["torch"]._C.DisableTorchFunction():
            for group in list(vars(optimizer).get("param_groups", ())):
                for tensor in list(group["params"]):
                    sizes[getattr(tensor, attribute)] += tensor.numel()
    return sizes


class Loaders:
    """The settings of the DataLoaders that the job draws from while it is sampled."""

    def __init__(self) -> None:
        self.seen: dict[tuple[Any, ...], Loader] = {}

    def watch(self, undo: ExitStack) -> None:
        patch_next_batch(undo, self._wrap)

    def _wrap(self, applied: Patch) -> Callable[[Any], Any]:
        original = applied.original

        @patching.never_compiled
        @functools.wraps(original)
        def next_batch(iterator: Any) -> Any:
            if patching.is_tracing() or not applied.on:
                return original(iterator)
            began = time_ns()
            batch = original(iterator)
            patching.outside_compiler(self._note, iterator, began)
            return batch

        return next_batch

    def _note(self, iterator: Any, began_ns: int) -> None:
        with ignoring(AttributeError, TypeError):  # A subclass need not have torch's attributes.
            settings = (
                type(iterator._dataset).__name__,
                int(iterator._num_workers),
                int(getattr(iterator, "_prefetch_factor", None) or 0) or None,
                bool(iterator._persistent_workers),
                bool(iterator._pin_memory),
            )
            loader = self.seen.get(settings) or self.seen.setdefault(settings, Loader(*settings))
            loader.batches += 1
            workers = getattr(iterator, "_workers", ())
            if workers and workers[0].pid not in loader.pids:
                loader.pids += [worker.pid for worker in workers]
            if workers and iterator._num_yielded == 1:
                loader.first_waits_ns.append((began_ns, time_ns()))
