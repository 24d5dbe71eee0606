"""The file we leave in an empty control folder, and the schema for editors."""

import json
from typing import Any

from stepscope.config.schema import ConfigSchema
from stepscope.config.switches import SWITCHES

_SHOWN = (
    "version",
    "start_step",
    "warmup",
    "active",
    "prof_dir",
    "detail",
    *SWITCHES,
    "cprofile",
    "gzip",
    "analyse",
    "async_mode",
    "is_rank",
    "rank_list",
    "metadata",
    "watch",
    "hang_s",
    "triggers",
    "experimental_config",
)


def template(*, on_ascend: bool = False) -> bytes:
    """Plain JSON with no comments, so that any script can load it, edit it and save it."""
    defaults = ConfigSchema.model_validate({}).model_dump(mode="json")
    if not on_ascend:
        defaults["experimental_config"] = {}
    return (json.dumps({key: defaults[key] for key in _SHOWN}, indent=2) + "\n").encode()


def is_a_template(content: bytes) -> bool:
    return content in (template(), template(on_ascend=True))


def schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | ConfigSchema.model_json_schema() | {"title": "stepscope profiler_config.json"}
