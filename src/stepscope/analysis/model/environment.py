"""What differs between two environments, and which ranks differ from their peers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from stepscope.store.samples import Settings
from stepscope.util.wording import counted, named_ranks

Environment = Mapping[str, str]


class SettingDifference(Struct):
    name: str
    # None for a variable that is not set.
    before: str | None
    after: str | None


def differences(before: Environment, after: Environment) -> list[SettingDifference]:
    """Lists the settings that differ.

    A variable that is missing is not set. Anything else that is missing is only not known.
    """
    names = sorted({*before, *after}, key=lambda name: (not _is_a_variable(name), name))
    return [
        SettingDifference(name, before.get(name), after.get(name))
        for name in (names if before and after else [])
        if before.get(name) != after.get(name)
        if _is_a_variable(name) or (name in before and name in after)
    ]


def odd_ranks(by_rank: Mapping[int, Environment]) -> Iterator[tuple[list[int], str]]:
    """Gives the ranks that do not have the commonest value of something, and says how."""
    known = {rank: each for rank, each in sorted(by_rank.items()) if each}
    told = defaultdict(list)
    for name in sorted({name for each in known.values() for name in each}):
        values = {r: e.get(name) for r, e in known.items() if name in e or _is_a_variable(name)}
        usual = Counter(values.values()).most_common(1)[0][0]
        for odd in sorted(set(values.values()) - {usual}, key=str):
            ranks = tuple(rank for rank, value in values.items() if value == odd)
            told[ranks].append(f"{name} is {shown(odd)}, against {shown(usual)}")
    for ranks, clauses in told.items():
        verb = "differs from its" if len(ranks) == 1 else "differ from their"
        yield list(ranks), f"{named_ranks(ranks).capitalize()} {verb} peers: {'; '.join(clauses)}."


def shown(value: str | None) -> str:
    return "not set" if value is None else value or "empty"


def _is_a_variable(name: str) -> bool:
    return name.isupper()


# Settings that are known to cost time, and the kinds of finding as which that time would show.


_OF_COLLECTIVES = ("exposed_communication", "small_collectives")
_OF_THE_HOST = ("launch_bound", "small_operators", "unfused_optimizer")
_IDLE_CORES = 4


class Suspect(NamedTuple):
    name: str
    effect: str
    shows_as: tuple[str, ...] = ()


# Each has the values that cost time, what they do, and how that shows.
_VARIABLES = {
    "TORCH_DISTRIBUTED_DEBUG": ("DETAIL", "checks each collective through gloo", _OF_COLLECTIVES),
    "NCCL_DEBUG": ("TRACE", "logs each collective", _OF_COLLECTIVES),
    "NCCL_IB_DISABLE": ("1", "keeps NCCL off InfiniBand", _OF_COLLECTIVES),
    "NCCL_P2P_DISABLE": ("1", "keeps NCCL off NVLink", _OF_COLLECTIVES),
    "HCCL_DETERMINISTIC": ("TRUE|STRICT", "rules out HCCL's faster algorithms", _OF_COLLECTIVES),
    "ASCEND_GLOBAL_LOG_LEVEL": ("0|1", "makes CANN log each launch", _OF_THE_HOST),
    "TASK_QUEUE_ENABLE": ("0", "launches on the training thread", _OF_THE_HOST),
    "ONEDNN_VERBOSE": ("[12]|ALL", "prints each operator", _OF_THE_HOST),
    "MKL_VERBOSE": ("[12]", "prints each product", _OF_THE_HOST),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": ("1", "frees each tensor in the driver", ("driver_calls",)),
    "NVIDIA_TF32_OVERRIDE": ("0", "turns TF32 off", ("float32_products",)),
}


def suspect_variables(known: Mapping[str, str]) -> Iterator[Suspect]:
    for name, (values, effect, shows_as) in _VARIABLES.items():
        if re.fullmatch(values, known.get(name, "").upper()):
            yield Suspect(f"{name}={known[name]}", effect, shows_as)


def suspects_in(settings: Settings) -> Iterator[Suspect]:
    yield from suspect_variables(known := settings.environment)
    if known.get("logging level") == "DEBUG":
        yield Suspect("Python's logging at DEBUG", "lets every library write all", ("logging",))
    if (
        settings.device != "CPU"
        and "torch.use_deterministic_algorithms(True)" in settings.debug_modes
    ):
        name = "torch.use_deterministic_algorithms(True)"
        yield Suspect(name, "picks slower kernels", ("slow_operator",))
    is_exact = known.get("torch.get_float32_matmul_precision()") == "highest"
    if settings.device == "CUDA" and is_exact and set(settings.dtypes) == {"float32"}:
        effect = (
            "slows float32 products outside autocast; a capture with --shapes tells by how much"
        )
        yield Suspect("TF32 off", effect)
    threads = settings.torch_threads * settings.local_ranks
    usable = min(settings.cores, settings.quota_cores or settings.cores)
    if settings.device == "CPU" and usable >= max(2 * threads + 1, threads + _IDLE_CORES):
        yield Suspect(
            f"{counted(settings.torch_threads, 'torch thread')} a rank",
            f"leaves most of its {usable:g} cores unused; see OMP_NUM_THREADS",
        )
