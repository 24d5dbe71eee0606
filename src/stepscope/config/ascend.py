"""torch_npu's `experimental_config`."""

from typing import Annotated, Literal

from pydantic import Field

from stepscope.config.values import AS_LIST, AS_NUMBER, Flag, Section, any_case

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
