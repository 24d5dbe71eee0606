"""A config that has been validated, as plain data, which is all that the job gets of it.

`schema.py` has the meaning, the limits and the default of each key.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from stepscope.store.outcome import FOR_ANOTHER_ROLE


@dataclass(frozen=True)
class Choice:
    """How a window is recorded and closed, and why."""

    # As status and manifests name it.
    profiler: str
    activities: tuple[str, ...]
    close_path: Literal["fast", "stock"]
    close_reason: str
    notes: tuple[str, ...] = ()

    @property
    def close(self) -> dict[str, str]:
        return {"path": self.close_path, "reason": self.close_reason}


# The profiler's switches, under the names that torch and torch_npu both use.


# In the order in which torch's ProfilerConfig takes them.
SWITCHES = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")


Activity = Literal["CPU", "CUDA", "NPU"]
Detail = Literal["full", "light"]
ClosePath = Literal["auto", "fast", "stock"]

AS_SOON_AS_POSSIBLE = -1
ENDLESS_DISK_CAP_MB = 10_240
_UNTIL_TIME_IS_UP = 10**9
_TRIGGERS = ("slowdown", "drift", "memory_growth")
_WATCH_KEYS: tuple[str, ...] = (
    "watch",
    "triggers",
    "slow_step_factor",
    "hang_s",
    "step_log_mb",
    "device_time",
    "accept",
)


@dataclass(frozen=True)
class Config:
    start_step: int
    warmup: int
    active: int
    seconds: float | None
    repeat: int | None
    every: int | None
    is_rank: bool
    rank_list: list[int]
    role: str | None
    activities: list[Activity]
    detail: Detail
    record_shapes: bool
    profile_memory: bool
    with_stack: bool
    with_flops: bool
    with_modules: bool
    cprofile: bool
    numerics: bool | Literal["watch"]
    save_tensors: bool
    sample_s: float
    metadata: dict[str, Any]
    experimental_config: dict[str, Any]
    prof_dir: str
    out: str | None
    gzip: bool
    analyse: bool
    async_mode: bool
    max_disk_mb: float | None
    max_memory_mb: float | None
    max_window_s: float
    close: ClosePath
    watch: bool
    device_time: bool
    triggers: dict[str, Any]
    slow_step_factor: float
    hang_s: float
    step_log_mb: float
    accept: list[dict[str, Any]]
    # The keys that the user set, in their clean form, and those that differ from their defaults.
    given: dict[str, Any]
    changed: dict[str, Any]

    def with_values(self, **values: Any) -> "Config":
        """Returns a copy with those values, which are not validated."""
        return replace(self, given=self.given | values, **values)

    @property
    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _KEYS}

    @property
    def changed_ascend_options(self) -> list[str]:
        return list(self.changed.get("experimental_config", ()))

    @property
    def trigger_factors(self) -> dict[str, float]:
        """Returns the factors of the triggers that are on."""
        return {name: factor for name in _TRIGGERS if (factor := self.triggers[name])}

    @property
    def is_only_for_the_watch(self) -> bool:
        return bool(self.changed) and self.changed.keys() <= set(_WATCH_KEYS)

    @property
    def sets_the_watch(self) -> bool:
        return not self.given.keys().isdisjoint(_WATCH_KEYS)

    def changes_only_the_watch(self, earlier: "Config") -> bool:
        changed = {name for name in _KEYS if getattr(self, name) != getattr(earlier, name)}
        return bool(changed) and changed.issubset(_WATCH_KEYS)

    @property
    def watches_numerics(self) -> bool:
        return self.numerics == "watch"

    @property
    def most_steps(self) -> int:
        return _UNTIL_TIME_IS_UP if self.seconds or self.watches_numerics else self.active

    @property
    def switches(self) -> dict[str, bool]:
        """Returns the switches as the profiler gets them.

        A light window has no operators for them to describe.
        """
        return {name: self.detail == "full" and getattr(self, name) for name in SWITCHES}

    @property
    def ignored_switches(self) -> list[str]:
        """Says which switches a light window ignores, if any."""
        names = [name for name, on in self.switches.items() if getattr(self, name) and not on]
        return (
            [f"a light window has no operators, so it ignores {', '.join(names)}"] if names else []
        )

    @property
    def length(self) -> int:
        return self.warmup + self.active

    @property
    def period(self) -> int:
        return self.every or self.length

    @property
    def asks_for_a_series(self) -> bool:
        return self.start_step != 0 and self.window_count != 1

    @property
    def window_count(self) -> int | None:
        """Returns the number of windows, or None if they go on until the file changes."""
        if self.repeat is None:
            return None if self.every else 1
        return self.repeat or None

    @property
    def disk_cap_mb(self) -> float | None:
        """Returns the most that the captures may take.

        An endless series must not fill the disk that the job saves its checkpoints on.
        """
        return self.max_disk_mb or (ENDLESS_DISK_CAP_MB if self.window_count is None else None)

    def selects(self, rank: int) -> bool:
        return not self.is_rank or rank in self.rank_list

    def why_not_for(self, role: str | None) -> str | None:
        return None if self.role in (None, role) else f"{FOR_ANOTHER_ROLE} {self.role}"


_KEYS = [each.name for each in fields(Config) if each.name not in ("given", "changed")]


@dataclass(frozen=True)
class Request:
    """What every way of asking for a profile ends in."""

    id: str
    config: Config
    origin: str
    start_step: int
    # Its step was still ahead when it was accepted elsewhere, so a late rank joins in late.
    agreed: bool = False
    # The trace goes to this name in prof_dir, rather than into a capture folder.
    file_name: str | None = None
    # Why the watch asked for it.
    trigger: dict[str, Any] | None = None
    # False when its window is refused or already served, and only its watch settings count.
    opens: bool = True
    # It comes between the windows of the config's series, which goes on.
    interjects: bool = False
    # For a process that takes no steps: the window is one, and its stacks are sampled elsewhere.
    without_steps: bool = False

    def at(self, step: int) -> "Request":
        return replace(self, start_step=step, agreed=True)
