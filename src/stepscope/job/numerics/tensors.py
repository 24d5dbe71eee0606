"""Reads a job's tensors, and leaves no trace on them, on autograd or on the job's own modes."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from math import inf, isfinite, isnan, nan, sqrt
from typing import Any

import torch

from stepscope.store.numerics import Size, TensorSummary, number

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# By the integer type of the same width.
_FLOATS = {
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}
_MOST_PARTS = 32
# Counting makes a temporary, which must not be what runs the job out of memory.
_MOST_COUNTED = 1 << 26
_SAMPLED = 1024
_SAVED_AS = {torch.float16: "<f2", torch.float32: "<f4", torch.float64: "<f8"}


@contextmanager
def unseen() -> Iterator[None]:
    """Hides our operators from the job's modes and from autograd.

    Selective checkpointing counts the operators that its dispatch mode sees.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def can_be_read_now() -> bool:
    """Tells whether values can be read: not while torch records operators to run them later."""
    functorch: Any = torch._C._functorch
    return not torch._C._get_tracing_state() and functorch.peek_interpreter_stack() is None


def local(value: Any) -> Any:
    """Gives the dense floats that this rank holds of it, or None. FSDP frees a tensor's storage."""
    if type(value).__name__ == "DTensor":
        value = value._local_tensor
    if type(value) not in _PLAIN or value.dtype not in _FLOATS or value.is_meta or value.is_nested:
        return None
    value = value._values() if value.is_sparse else value
    if value.layout is not torch.strided or not value.numel() or value._is_zerotensor():
        return None
    is_wrapped = torch._C._functorch.is_legacy_batchedtensor(value)
    return None if is_wrapped or not value.untyped_storage().nbytes() else value


def within(value: Any, depth: int = 2) -> list[Any]:
    """Gives the tensors in nested tuples, lists and dictionaries, and runs none of their code."""
    if issubclass(kind := type(value), torch.Tensor):
        return [value]
    if depth and issubclass(kind, tuple | list):
        parts: Iterable[Any] = (list if issubclass(kind, list) else tuple).__iter__(value)
    elif depth and issubclass(kind, dict):
        parts = dict.values(value)
    else:
        return []
    return [tensor for part in islice(parts, _MOST_PARTS) for tensor in within(part, depth - 1)]


def is_finite(tensor: Any) -> bool:
    """Tells whether all values are finite. A sum is quickest, but can overflow by itself."""
    return isfinite(tensor.sum().item()) or all(map(isfinite, (tensor.amin(), tensor.amax())))


def norms(tensors: Sequence[Any]) -> list[float]:
    """Waits once for each device. A norm is infinite or NaN only if an element is."""
    found = numbers(torch._foreach_norm(list(tensors))) if tensors else []
    return [
        norm if isfinite(norm) or not is_finite(tensor) else torch.finfo(tensor.dtype).max
        for norm, tensor in zip(found, tensors, strict=True)
    ]


def numbers(scalars: Sequence[Any]) -> list[float]:
    alike, found = defaultdict(list), [nan] * len(scalars)
    for index, scalar in enumerate(scalars):
        alike[scalar.device, scalar.dtype].append(index)
    for indices in alike.values():
        for index, value in zip(
            indices, torch.stack([scalars[each] for each in indices]).tolist(), strict=True
        ):
            found[index] = value
    return found


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Extremes:
    """A tensor's least and largest element, which stay on its device until `fetch`."""

    def __init__(self, label: str, tensor: Any) -> None:
        self.summary = TensorSummary(label, list(tensor.shape), dtype_name(tensor), nan, nan)
        self.least = self.most = nan
        self._on_the_device: tuple[Any, ...] = tuple(torch.aminmax(tensor))

    @staticmethod
    def fetch(waiting: Sequence["Extremes"]) -> None:
        waiting = [each for each in waiting if each._on_the_device]
        values = iter(numbers([end for each in waiting for end in each._on_the_device]))
        for each in waiting:
            each.least, each.most, each._on_the_device = next(values), next(values), ()
            each.summary.least, each.summary.most = number(each.least), number(each.most)

    @property
    def oddity(self) -> str:
        if isnan(self.least) or isnan(self.most):
            return "nan"
        return "inf" if self.most == inf else "-inf" if self.least == -inf else ""

    def count(self, tensor: Any) -> None:
        if tensor.numel() > _MOST_COUNTED:
            return
        tests = {"nan": tensor.isnan, "inf": tensor.isposinf, "-inf": tensor.isneginf}
        counts = {name: int(test().count_nonzero()) for name, test in tests.items()}
        counts["zero"] = tensor.numel() - int(tensor.count_nonzero())
        counts["negative"] = int((tensor < 0).count_nonzero()) - counts["-inf"]
        self.summary.counts = counts
        self.summary.least = number(tensor.nan_to_num(inf, inf, inf).amin().item())
        self.summary.most = number(tensor.nan_to_num(-inf, -inf, -inf).amax().item())


def size_of(tensor: Any) -> Size:
    least, most = torch.aminmax(tensor)
    largest, limits = abs(max(-least.item(), most.item())), torch.finfo(tensor.dtype)
    norm = torch.linalg.vector_norm(tensor).item()
    if isfinite(largest) and not isfinite(norm):
        norm = largest * torch.linalg.vector_norm(sample_of(tensor) / largest).item()
        norm *= sqrt(max(tensor.numel() / _SAMPLED, 1))
    rms = number(norm / sqrt(tensor.numel()))
    return Size(dtype_name(tensor), rms, number(largest), limits.max, limits.tiny)


def digest(tensor: Any) -> int:
    """Sums the bits, which is exact in any order. A wider sum would copy the tensor."""
    bits = tensor.detach().view(_FLOATS[tensor.dtype])
    if bits.is_contiguous() and bits.element_size() == 2 and bits.numel() % 2 == 0:
        bits = bits.view(-1).view(torch.int32) if bits.storage_offset() % 2 == 0 else bits
    return int(bits.sum(dtype=bits.dtype))


def sample_of(tensor: Any) -> Any:
    """Copies evenly spread elements to the host. A whole copy would double the weights."""
    count = tensor.numel()
    places = torch.arange(min(count, _SAMPLED), device=tensor.device)
    return tensor.take(places * count // len(places)).cpu().double()


def as_npy(tensor: Any) -> bytes:
    """Encodes a tensor as a .npy file.

    NumPy has no bfloat16, so that is widened, as the dump converter does.
    """
    dtype = tensor.dtype if tensor.dtype in _SAVED_AS else torch.float32
    data = bytearray(tensor.numel() * torch.finfo(dtype).bits // 8)
    torch.frombuffer(data, dtype=dtype).view(tensor.shape).copy_(tensor.cpu())
    fields = {"descr": _SAVED_AS[dtype], "fortran_order": False, "shape": tuple(tensor.shape)}
    header = repr(fields).encode()
    header += b" " * (-(len(header) + 11) % 64) + b"\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + data
