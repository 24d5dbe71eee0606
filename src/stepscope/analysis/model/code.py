"""Whose code a sampled frame is, and what a stack is doing."""

import re
import sys
from enum import Enum, auto
from functools import lru_cache

from stepscope.analysis.model.digest import Place
from stepscope.store.samples import Frame

Stack = tuple[Frame, ...]

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_STANDARD = re.compile(r"/lib(?:64)?/python[\d.]+t?/|^<frozen ")
_GENERATED = re.compile(r"^<eval_with_key|/torchinductor_")
_RUNTIME = {"functorch", "stepscope", "torch", "torch_npu", "triton", "typing_extensions", "wrapt"}
# They compute with no GIL, as operators do, but are never the model.
NUMERIC_LIBRARIES = {"PIL", "cv2", "librosa", "numpy", "pandas", "scipy", "skimage", "sklearn"}
_WELL_KNOWN = """
accelerate albumentations apex boto3 botocore clearml comet_ml composer datasets deepspeed
diffusers einops evaluate fsspec h5py httpx huggingface_hub hydra ignite kornia lightning
lightning_fabric lightning_utilities loguru matplotlib megatron mlflow mmcv mmengine monai neptune
omegaconf peft pyarrow pytorch_lightning ray requests rich safetensors sentencepiece soundfile
tensorboard tensorboardX tiktoken timm tokenizers torchaudio torchdata torchmetrics torchvision
tqdm transformer_engine transformers trl urllib3 wandb webdataset yaml
"""
_LIBRARIES = NUMERIC_LIBRARIES | set(_WELL_KNOWN.split())
_ANONYMOUS = re.compile(r"<(listcomp|dictcomp|setcomp|genexpr)>$")
_WRAPPER = re.compile(r"<locals>|_call_impl$|^wrapper$|^decorate_context$")


class Origin(Enum):
    # Python's standard library, torch, and what they generate.
    RUNTIME = auto()
    LIBRARY = auto()
    # Installed, and not one that we know. It may be the user's own.
    PACKAGE = auto()
    USER = auto()


class Activity(Enum):
    MODEL = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    COMMUNICATION = auto()
    LOADER = auto()
    COMPILATION = auto()
    ANOMALY_DETECTION = auto()
    PROFILER = auto()
    # These four are not told by the stack alone.
    EVALUATION = auto()
    GARBAGE_COLLECTION = auto()
    WAITING_FOR_GIL = auto()
    WAITING_FOR_REQUESTS = auto()
    OTHER = auto()


COMPUTE = (Activity.MODEL, Activity.BACKWARD, Activity.OPTIMIZER)
# Matched against "module:function". The innermost counts, unless an outer one is final.
_MARKS = [
    (Activity.PROFILER, r"stepscope\.capture"),
    (Activity.ANOMALY_DETECTION, r"torch\.fx\.traceback:format_stack"),
    (Activity.COMPILATION, r"torch\._dynamo\.convert_frame|torch\._inductor\.compile_fx"),
    (Activity.LOADER, r"torch\.utils\.data\.(dataloader|_utils)|torchdata\."),
    (
        Activity.BACKWARD,
        r"torch\.autograd(\.graph)?:(backward|grad|_engine_run_backward)$"
        r"|stepscope\..*_run_backward$|megatron\..*:custom_backward$",
    ),
    (Activity.COMMUNICATION, r"torch\.distributed\.distributed_c10d"),
    (
        Activity.OPTIMIZER,
        r"torch\.optim\.|torch\.nn\.utils\.clip_grad|torch\..*grad_scaler|torch\..*zero_grad$",
    ),
    (
        Activity.MODEL,
        r"torch\.nn\.modules\.module:.*_call_impl$|torch\._functorch\._aot|torch\._inductor"
        r"|.*[.:]forward$",
    ),
]
_MARK_PATTERNS = [(activity, re.compile(pattern)) for activity, pattern in _MARKS]
# Built from modules, but no part of a model.
_NOT_A_MODEL = re.compile(r"torchmetrics\.|torch(vision|audio)\.transforms|kornia\.augmentation")
_CALLS_HOOKS = re.compile(
    r"torch\.nn\.modules\.module:.*inner$|torch\.autograd(\.graph)?:\w*backward$|torch\.utils\.hooks:"
)
_SERVERS = {"asyncio", "socketserver"}
_WAITS = {"threading", "queue", "selectors", "concurrent", "multiprocessing"}


@lru_cache(1 << 16)
def origin(frame: Frame) -> Origin:
    if frame.module in ("__main__", "__mp_main__"):
        return Origin.USER
    if package(frame) in _RUNTIME or is_generated(frame) or frame.file == "<string>":
        return Origin.RUNTIME
    if _INSTALLED.match(frame.file):
        return Origin.LIBRARY if package(frame) in _LIBRARIES else Origin.PACKAGE
    return Origin.RUNTIME if _STANDARD.search(frame.file) else Origin.USER


def package(frame: Frame) -> str:
    return frame.module.partition(".")[0]


def is_generated(frame: Frame) -> bool:
    return _GENERATED.search(frame.file) is not None


def is_anonymous(frame: Frame) -> bool:
    return _ANONYMOUS.search(frame.function) is not None


def is_a_wrapper(frame: Frame) -> bool:
    return _WRAPPER.search(frame.function) is not None


def is_a_layer(frame: Frame) -> bool:
    return frame.function.endswith("forward") and not _NOT_A_MODEL.match(frame.module)


def is_a_wait(stack: Stack) -> bool:
    """For another thread or process."""
    return bool(stack) and package(stack[-1]) in _WAITS


def listens(stack: Stack) -> bool:
    """As a server does between its requests."""
    accepts = bool(stack) and stack[-1].module == "socket" and stack[-1].function.endswith("accept")
    return accepts or (is_a_wait(stack) and any(package(f) in _SERVERS for f in stack[-3:]))


def hook_depth(stack: Stack) -> int | None:
    """Where a hook of the user's begins, that a module or autograd has called."""
    for index in range(len(stack) - 1, 0, -1):
        caller, frame = stack[index - 1 : index + 1]
        if is_a_layer(frame) or frame.function.endswith("backward"):
            return None
        by_torch = _CALLS_HOOKS.match(f"{caller.module}:{caller.function}")
        if by_torch and origin(frame) is Origin.USER:
            return index
    return None


def function_of(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def place(frame: Frame) -> Place:
    """The file is given from its package on."""
    parts = _INSTALLED.sub("", frame.file).split("/")
    depth = frame.module.count(".") + 1 + (parts[-1] == "__init__.py")
    name = frame.function.rpartition("<locals>.")[2]
    return Place(_valid(name), _valid("/".join(parts[-depth:])), frame.line)


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


@lru_cache(1 << 14)
def activity(stack: Stack) -> Activity:
    found = Activity.OTHER
    for frame in stack:
        mark = _mark(frame)
        if frame.function == "<module>" and package(frame) == "torch":
            break  # To import the compiler is not to compile.
        if mark in (Activity.PROFILER, Activity.ANOMALY_DETECTION, Activity.COMPILATION):
            return mark
        if found is Activity.LOADER:
            continue
        if _NOT_A_MODEL.match(frame.module) and not _in_a_forward(stack, frame):
            return Activity.OTHER
        if found is Activity.OPTIMIZER and "closure" in frame.function.lower():
            found = Activity.OTHER
        elif mark is not None and (found, mark) != (Activity.BACKWARD, Activity.MODEL):
            found = mark
    return found


def _in_a_forward(stack: Stack, frame: Frame) -> bool:
    return any(outer.function.endswith("forward") for outer in stack[: stack.index(frame)])


@lru_cache(1 << 16)
def _mark(frame: Frame) -> Activity | None:
    if origin(frame) is Origin.RUNTIME and package(frame) in sys.stdlib_module_names:
        return None  # Such as the `forward` of fractions.
    name = f"{frame.module}:{frame.function}"
    return next((activity for activity, pattern in _MARK_PATTERNS if pattern.match(name)), None)
