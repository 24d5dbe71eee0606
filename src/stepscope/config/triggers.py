"""The `triggers` section: when the watch asks for a window by itself."""

from typing import Annotated

from pydantic import Field

from stepscope.config.values import AS_NUMBER, Count, Section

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
