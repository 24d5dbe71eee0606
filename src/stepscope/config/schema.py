"""`profiler_config.json`: torch_npu's keys and defaults, plus ours."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from stepscope.config.model import Activity, ClosePath, Detail
from stepscope.store import remote
from stepscope.util.wording import did_you_mean

# Field types that read `"true"`, `"5"` and any letter case, and name what they refuse.


MAX_RANK = 1_000_000


def any_case(literal: Any, aliases: Mapping[str, str] | None = None) -> BeforeValidator:
    names = get_args(literal)
    spellings = {name: name for name in names} | dict(aliases or {})
    by_folded = {spelling.lower(): name for spelling, name in spellings.items()}

    def match(value: object) -> str:
        if isinstance(value, str) and (name := by_folded.get(value.strip().lower())):
            return name
        raise ValueError(f"expected one of {', '.join(names)}.{did_you_mean(value, names)}")

    return BeforeValidator(match)


def _flag(value: object) -> object:
    words = {"true": True, "yes": True, "on": True, "1": True}
    words |= {"false": False, "no": False, "off": False, "0": False}
    word = str(value).strip().lower()
    if word not in words:
        raise ValueError(f"expected true or false.{did_you_mean(value, ['true', 'false'])}")
    return words[word]


def flag_or(word: str) -> BeforeValidator:
    def read(value: object) -> object:
        if str(value).strip().lower() == word:
            return word
        try:
            return _flag(value)
        except ValueError:
            hint = did_you_mean(value, ["true", "false", word])
            raise ValueError(f'expected true, false or "{word}".{hint}') from None

    return BeforeValidator(read)


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number.")
    if isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}\.000\s*", value):
        raise ValueError("expected a number with no separators.")
    return value.strip() if isinstance(value, str) else value


def _list(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int) else value


def parse_ranks(value: object) -> object:
    """Parses ranks as a list or a text, where `2-5` stands for a run of them."""
    items = _list(value)
    if not isinstance(items, list):
        return items
    ranks: list[object] = []
    for item in items:
        span = re.fullmatch(r"\s*(\d{1,9})\s*-\s*(\d{1,9})\s*", item) if type(item) is str else None
        if span is None:
            ranks.append(item)
        elif int(span[1]) <= int(span[2]) <= MAX_RANK - len(ranks):
            ranks.extend(range(int(span[1]), int(span[2]) + 1))
        else:
            raise ValueError(f"expected a rising range of ranks up to {MAX_RANK}, such as 2-5.")
    return ranks


Flag = Annotated[bool, BeforeValidator(_flag)]
AS_NUMBER = BeforeValidator(_number)
AS_LIST = BeforeValidator(_list)
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)
Count = Annotated[int, Field(ge=0, le=10**15), AS_NUMBER]
PositiveCount = Annotated[int, Field(ge=1, le=10**15), AS_NUMBER]
PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False), AS_NUMBER]


class Section(BaseModel):
    """An immutable JSON object that refuses unknown keys and reads null as "the default"."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if not cls._is_null(key, value)}

    @classmethod
    def _is_null(cls, key: str, value: object) -> bool:
        if key not in cls.model_fields:
            return False
        if isinstance(value, str) and cls.model_fields[key].default is None:
            return value.strip().lower() in ("none", "null")
        return value is None


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]


class Accepted(Section):
    """A finding that neither leads a report nor alerts."""

    kind: Text = Field(description="The finding's kind, as in the report's JSON.")
    place: Text | None = Field(
        None, description="A function, a file, a module or a rank. Default: anywhere."
    )
    why: Text | None = Field(None, description="Shown beside it.")


Level = Literal["Level0", "Level1", "Level2", "Level_none"]
Metric = Literal[
    "AiCoreNone",
    "PipeUtilization",
    "ArithmeticUtilization",
    "Memory",
    "MemoryL0",
    "MemoryUB",
    "ResourceConflictRatio",
    "L2Cache",
    "MemoryAccess",
]
Export = Literal["text", "db"]
HostSystem = Literal["cpu", "mem", "disk", "network", "osrt", "numa"]

# torch_npu also takes the names that CANN has for the metrics.
_CANN_METRICS = {
    "ACL_AICORE_NONE": "AiCoreNone",
    "ACL_AICORE_PIPE_UTILIZATION": "PipeUtilization",
    "ACL_AICORE_ARITHMETIC_UTILIZATION": "ArithmeticUtilization",
    "ACL_AICORE_MEMORY_BANDWIDTH": "Memory",
    "ACL_AICORE_L0B_AND_WIDTH": "MemoryL0",
    "ACL_AICORE_MEMORY_UB": "MemoryUB",
    "ACL_AICORE_RESOURCE_CONFLICT_RATIO": "ResourceConflictRatio",
    "ACL_AICORE_L2_CACHE": "L2Cache",
    "ACL_AICORE_MEMORY_ACCESS": "MemoryAccess",
}


class ExperimentalConfig(Section):
    """Options of the Ascend profiler, with torch_npu's meanings. Ignored on other devices."""

    profiler_level: Annotated[Level, any_case(Level)] = "Level0"
    aic_metrics: Annotated[Metric, any_case(Metric, _CANN_METRICS)] = "AiCoreNone"
    l2_cache: Flag = False
    op_attr: Flag = False
    record_op_args: Flag = False
    msprof_tx: Flag = False
    mstx: Flag = False
    sys_io: Flag = False
    sys_interconnection: Flag = False
    data_simplification: Flag = True
    gc_detect_threshold: Annotated[float, Field(ge=0, allow_inf_nan=False), AS_NUMBER] | None = None
    export_type: Annotated[tuple[Annotated[Export, any_case(Export)], ...], AS_LIST] = ("text",)
    host_sys: Annotated[tuple[Annotated[HostSystem, any_case(HostSystem)], ...], AS_LIST] = ()
    mstx_domain_include: Annotated[tuple[str, ...], AS_LIST] = ()
    mstx_domain_exclude: Annotated[tuple[str, ...], AS_LIST] = ()


Factor = Annotated[float, Field(ge=1.05, le=1000), AS_NUMBER]


class Triggers(Section):
    """Automatic captures. Each trigger is off until it is given a factor."""

    slowdown: Factor | None = Field(
        None, description="Steps are this many times slower than usual."
    )
    drift: Factor | None = Field(None, description="Steps have slowly become this much slower.")
    memory_growth: Factor | None = Field(None, description="Memory has grown by this factor.")
    cooldown_s: Annotated[float, Field(ge=0, allow_inf_nan=False), AS_NUMBER] = Field(
        600, description="Least time between two automatic captures."
    )
    max_captures: Count = Field(5, description="Most automatic captures in one run.")


_TRACE_KEYS = {
    "baseTimeNanoseconds",
    "deviceProperties",
    "displayTimeUnit",
    "distributedInfo",
    "schemaVersion",
    "stepscope",
    "traceEvents",
    "traceName",
}


class ConfigSchema(Section):
    """A request to profile a running job."""

    json_schema: str | None = Field(None, alias="$schema", description="For editors; ignored.")
    version: Annotated[int, Field(ge=1, le=1), AS_NUMBER] = Field(1, description="File format.")

    start_step: Annotated[int, Field(ge=-1, le=10**15), AS_NUMBER] = Field(
        0, description="0: no window. -1: as soon as possible. N: once N steps have finished."
    )
    warmup: Count = Field(0, description="Steps dropped before recording.")
    active: PositiveCount = Field(1, description="Steps recorded.")
    seconds: Annotated[float, Field(gt=0, le=10**6), AS_NUMBER] | None = Field(
        None, description="Record whole steps for this long, whatever active is."
    )
    repeat: Count | None = Field(
        None, description="Number of windows; 0 is no limit. Default: 1, or 0 with every."
    )
    every: PositiveCount | None = Field(
        None, description="Steps from one window's start to the next. Default: warmup + active."
    )
    is_rank: Flag = Field(False, description="Capture only the ranks in rank_list.")
    rank_list: Annotated[tuple[Count, ...], BeforeValidator(parse_ranks)] = Field(
        (), description="Counts only when is_rank is true."
    )
    role: Annotated[str, Field(min_length=1, max_length=60)] | None = Field(
        None, description="Capture only the processes with this role."
    )

    activities: Annotated[tuple[Annotated[Activity, any_case(Activity)], ...], AS_LIST] = Field(
        (), description="Default: the CPU and the accelerator in use."
    )
    detail: Annotated[Detail, any_case(Detail)] = Field(
        "full", description="light records phases, user ranges and kernels, but no CPU operators."
    )
    record_shapes: Flag = Field(False, description="Record the shapes of operator inputs.")
    profile_memory: Flag = Field(False, description="Record tensor allocations.")
    with_stack: Flag = Field(False, description="Record Python calls.")
    with_flops: Flag = Field(False, description="Estimate floating-point operations.")
    with_modules: Flag = Field(False, description="Record the module hierarchy.")
    cprofile: Flag = Field(False, description="Also save a cProfile of the recorded steps.")
    numerics: Annotated[bool | Literal["watch"], flag_or("watch")] = Field(
        False, description="Look at values, not time. watch goes on until the first bad step."
    )
    save_tensors: Flag = Field(False, description="With numerics, save the first bad inputs.")
    sample_s: Annotated[float, Field(ge=0, le=3600), AS_NUMBER] = Field(
        4, description="After a shorter window, go on sampling Python stacks for this long."
    )
    metadata: dict[str, Any] = Field({}, description="Entries copied into the trace.")
    experimental_config: ExperimentalConfig = ExperimentalConfig()

    prof_dir: str = Field(
        "./", description="Output folder, relative to where the job started, or a URL."
    )
    out: str | None = Field(None, description="Takes prof_dir's place for this request alone.")
    gzip: Flag = Field(False, description="Compress the trace (CPU and CUDA).")
    analyse: Flag = Field(False, description="Parse the result in a child process.")
    async_mode: Flag = Field(False, description="Report the capture as saved before it is parsed.")
    max_disk_mb: PositiveNumber | None = Field(
        None, description="Refuse new windows once the captures in prof_dir take this much."
    )
    max_memory_mb: PositiveNumber | None = Field(
        None, description="Memory budget of a window. Default: a share of what is free."
    )
    max_window_s: PositiveNumber = Field(600, description="Time limit of a window, beyond seconds.")
    close: Annotated[ClosePath, any_case(ClosePath)] = Field(
        "auto", description="Force the fast or the stock way of closing a window."
    )

    watch: Flag = Field(True, description="Keep a record of every step.")
    device_time: Flag = Field(
        True, description="Also time phases on the device. Set to true to time every step."
    )
    triggers: Triggers = Triggers.model_validate({})
    slow_step_factor: Factor = Field(2, description="Sample the stack of a step this much slower.")
    hang_s: Annotated[float, Field(ge=1, allow_inf_nan=False), AS_NUMBER] = Field(
        300, description="Write all stacks when no step comes for this long."
    )
    step_log_mb: PositiveNumber = Field(
        64, description="Size cap of a process's or node's step log."
    )

    accept: Annotated[tuple[Accepted, ...], ONE_OR_MORE] = Field(
        (), max_length=200, description="Findings that neither lead a report nor alert."
    )

    @field_validator("prof_dir", "out")
    @classmethod
    def _usable_path(cls, path: str | None) -> str | None:
        if path is None:
            return None
        path = path.strip()
        if not path.replace("\u00a0", " ").isprintable() or len(path) > 3000:
            raise ValueError("expected a path under 3000 characters, with no control character.")
        if remote.is_url(path) and (why := remote.why_unusable(path)):
            raise ValueError(f"{why}.")
        return path or "./"

    @field_validator("metadata")
    @classmethod
    def _fits_in_a_trace(cls, metadata: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(_TRACE_KEYS & metadata.keys()):
            raise ValueError(f'the trace itself uses the name "{taken[0]}". Pick another.')
        try:
            text = json.dumps(metadata, allow_nan=False, ensure_ascii=False, indent=0).encode()
        except (ValueError, RecursionError):
            raise ValueError("expected finite numbers and valid Unicode text.") from None
        if len(text) > 50 << 10 or _depth(metadata) > 32:
            raise ValueError("expected at most 50 KiB, nested at most 32 deep.")
        return metadata

    @model_validator(mode="after")
    def _windows_do_not_overlap(self) -> "ConfigSchema":
        if self.every and self.every < self.warmup + self.active:
            raise ValueError(
                f'"every" is {self.every}, expected at least warmup + active, '
                f"which is {self.warmup + self.active}."
            )
        if self.seconds and self.repeat not in (None, 1) and not self.every:
            raise ValueError('"repeat" with "seconds" needs "every", the steps between two starts.')
        return self

    @model_validator(mode="after")
    def _numerics_fit(self) -> "ConfigSchema":
        if self.save_tensors and not self.numerics:
            raise ValueError('"save_tensors" needs "numerics".')
        if self.numerics == "watch" and (self.every or self.repeat not in (None, 1)):
            raise ValueError('"numerics": "watch" is one long window, with no "every" or "repeat".')
        return self


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [x for item in containers for x in (item.values() if type(item) is dict else item)]
    return depth
