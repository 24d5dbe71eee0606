"""What code beside training is for, going by the libraries that it calls."""

import re
from enum import Enum
from functools import lru_cache

from stepscope.classify.frames import Stack, interface_name, method
from stepscope.store.samples import Frame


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
