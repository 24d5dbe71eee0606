"""Whose code a frame is, and how a report names it."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import lru_cache

from msgspec import Struct

from stepscope.store.samples import Frame
from stepscope.util.stderr import as_unicode

Stack = tuple[Frame, ...]
# A file and a name.
Function = tuple[str, str]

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
# These are built from modules, but are no part of a model.
NOT_A_MODEL = re.compile(r"torchmetrics\.|torch(vision|audio)\.transforms|kornia\.augmentation")


class Place(Struct, frozen=True):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


class Origin(Enum):
    # Python's standard library, torch, and what they generate.
    RUNTIME = auto()
    LIBRARY = auto()
    # It is installed, and is not one that we know. It may be the user's own.
    PACKAGE = auto()
    USER = auto()


@lru_cache(1 << 16)
def origin(frame: Frame) -> Origin:
    if frame.module in ("__main__", "__mp_main__") and "/ray/_private/" not in frame.file:
        return Origin.USER
    if package(frame) in _RUNTIME or is_generated(frame) or frame.file == "<string>":
        return Origin.RUNTIME
    if _INSTALLED.match(frame.file):
        is_known = package(frame) in _LIBRARIES or frame.module == "__main__"
        return Origin.LIBRARY if is_known else Origin.PACKAGE
    return Origin.RUNTIME if _STANDARD.search(frame.file) else Origin.USER


def interface_name(frame: Frame) -> str:
    """Returns "module:function" for code whose names are an interface, and otherwise nothing.

    A framework that runs from a checkout counts too, but not a lone `evaluate.py` of the user's.
    """
    is_a_checkout = package(frame) in _LIBRARIES and "." in frame.module
    is_known = is_a_checkout or origin(frame) in (Origin.RUNTIME, Origin.LIBRARY)
    return f"{frame.module}:{frame.function}" if is_known else ""


def package(frame: Frame) -> str:
    return frame.module.partition(".")[0]


def method(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def is_generated(frame: Frame) -> bool:
    return _GENERATED.search(frame.file) is not None


def is_anonymous(frame: Frame) -> bool:
    return _ANONYMOUS.search(frame.function) is not None


def is_a_wrapper(frame: Frame) -> bool:
    return _WRAPPER.search(frame.function) is not None


def is_a_layer(frame: Frame) -> bool:
    """Tells the frames that torch's modules call. Ask it only of a stack that is in the model."""
    return method(frame) == "forward" and not NOT_A_MODEL.match(frame.module)


def function_of(frame: Frame) -> Function:
    return frame.file, frame.function


def without_ours(stack: Iterable[Frame]) -> Stack:
    return tuple(frame for frame in stack if package(frame) != "stepscope")


def with_modules(frames: Iterable[Frame]) -> Stack:
    """Adds the module to each installed frame of which only the file is known."""

    def complete(frame: Frame) -> Frame:
        if frame.module or not _INSTALLED.match(frame.file):
            return frame
        path = _INSTALLED.sub("", frame.file).removesuffix(".py").removesuffix("/__init__")
        return Frame(frame.function, frame.file, frame.line, path.replace("/", "."))

    return tuple(map(complete, frames))


def place(frame: Frame) -> Place:
    """Names a frame as a report does. The file is given from its package on."""
    parts = _INSTALLED.sub("", frame.file).split("/")
    depth = frame.module.count(".") + 1 + (parts[-1] == "__init__.py")
    name = frame.function.rpartition("<locals>.")[2]
    return Place(as_unicode(name), as_unicode("/".join(parts[-depth:])), frame.line)


# The user's own places in one stack.


def where(frames: Sequence[Frame]) -> list[Place]:
    """Gives the innermost three that are the user's, or else a library's."""
    named = [frame for frame in with_modules(frames) if not is_anonymous(frame)]
    for wanted in (Origin.USER, Origin.PACKAGE, Origin.LIBRARY):
        if own := [place(frame) for frame in named if origin(frame) is wanted]:
            return list(dict.fromkeys(own[::-1]))[:3]
    return []


def at(frames: Sequence[Frame]) -> str:
    """Gives words such as " in load (data.py:17), inside Queue.get", or nothing."""
    if not (places := where(frames)):
        return ""
    inner = place(with_modules(frames[-1:])[0])
    return f" in {places[0]}" + (
        f", inside {inner.function}" if inner.file != places[0].file else ""
    )


# What code beside training is for, going by the libraries that it calls.


class Purpose(Enum):
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    GENERATION = "generation"
    REWARD = "reward"
    WEIGHT_TRANSFER = "weight_transfer"
    LOGGING = "logging"
    DATA = "data_loading"


_CALLS = {
    Purpose.CHECKPOINT: r"(?!.*:.*(load|maybe))(torch\.serialization:|safetensors"
    r"|torch\.distributed\.checkpoint|.*save_pretrained$|.*(save|dump|write)_(checkpoint|ckpt|model))",
    Purpose.EVALUATION: r"(?!torch\.|.*maybe)\w+\..*[:._](evaluate|evaluation|validate|validation)"
    r"(_loop|_step|_epoch)?$|.*:_?Evaluation_?Loop\.",
    Purpose.GENERATION: r"(transformers|trl)\.generation\..*[.:]generate(_batch)?$",
    Purpose.REWARD: r"trl\..*[.:](_calculate_rewards|get_reward)$",
    Purpose.WEIGHT_TRANSFER: r"trl\..*[.:](sync_weights|_move_model_to_vllm)$",
    Purpose.LOGGING: r"(logging|loguru|mlflow|tensorboardX?|tqdm|wandb"
    r"|torch\.utils\.tensorboard)\b",
    Purpose.DATA: r"(datasets|webdataset|albumentations|torch\.utils\.data"
    r"|torchvision\.(datasets|transforms))\b|numpy\..*memmap|PIL\.Image:open$"
    r"|(numpy|pandas|pyarrow|librosa|soundfile|torchaudio|torchvision\.io)\b.*[.:](load|read|decode)",
}
# Python itself gives these their meaning.
_ITERATES = ("__next__", "__iter__", "__getitem__")


@lru_cache(1 << 16)
def purpose(frame: Frame) -> Purpose | None:
    if not (name := interface_name(frame)):
        return Purpose.DATA if method(frame) in _ITERATES else None
    return next((each for each, pattern in _CALLS.items() if re.match(pattern, name)), None)


def purposes(stack: Stack) -> set[Purpose]:
    return set(filter(None, map(purpose, stack)))


def has_no_gradients(stack: Stack) -> bool:
    """Sees torch.no_grad and its kin as decorators. As a `with`, they leave no frame."""
    return any(interface_name(frame).endswith("decorate_context") for frame in stack)
